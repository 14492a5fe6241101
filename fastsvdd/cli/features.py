"""Finds a model's columns in a file, and turns each batch of the file's rows into an Arrow table of them."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastsvdd.cli import say
from fastsvdd.data import cells, roles
from fastsvdd.data.categories import key_of
from fastsvdd.data.sources import Batch, Layout, Source, listed

_LABELS = {"1": 1, "true": 1, "yes": 1, "anomaly": 1, "0": 0, "false": 0, "no": 0, "normal": 0}
_FEW_WORDS = 10  # More words than this, if they also outnumber a batch's numbers, show another kind of column.


@dataclass
class Features:
    source: Source
    names: list[str]  # The model's.
    positions: list[int]  # In the file, of each of them.
    categorical: Collection[int]  # Positions in ``names``.
    units: dict[str, str]
    strict: bool = False  # Whether a word among numbers is an error. Otherwise it is a gap, and the first is reported.
    words: int = 0  # How many such words there have been.

    @classmethod
    def matching(
        cls,
        source: Source,
        first: Batch,
        names: list[str] | int,
        categorical: Collection[int],
        usual: Layout,
        label: int | None = None,
    ) -> "Features":
        """Matches by name. Where the file or the model has no names (``names`` is then a count), it goes by order."""
        wanted = [] if isinstance(names, int) else names
        count = names if isinstance(names, int) else len(names)
        invented = all(re.fullmatch(r"column_\d+", name) for name in wanted)
        found = [source.find(name) for name in wanted]
        if source.has_header and not invented:
            if missing := [name for name, position in zip(wanted, found, strict=True) if position is None]:
                raise ValueError(
                    f"{source.path} lacks the model's columns {listed(missing)}. It has {listed(source.names)}."
                )
            positions = [position for position in found if position is not None]
        else:
            positions = _by_order(source, first, wanted, count, usual, label)
        return cls(source, wanted or [source.names[at] for at in positions], positions, categorical, dict(usual.units))

    def table(self, batch: Batch) -> pa.Table:
        """Numbers are float64, and categories are text."""
        columns = [self.source.column(batch, position) for position in self.positions]
        mark = self.source.mark_for([column for at, column in enumerate(columns) if at not in self.categorical])
        return pa.table(
            [
                cells.as_text(column).dictionary_encode()
                if at in self.categorical
                else pa.array(self._numbers(batch, name, column, mark), from_pandas=True)
                for at, (name, column) in enumerate(zip(self.names, columns, strict=True))
            ],
            names=self.names,
        )

    def _numbers(self, batch: Batch, name: str, column: pa.Array, mark: str) -> np.ndarray:
        values, words = cells.read_numbers(column, mark, self.units.get(name, ""))
        if words.any() and name not in self.units and np.isnan(values).all():  # The training file gave no unit.
            units = cells.units_in(cells.sample_of(column))
            if len(units) == 1:
                self.units[name] = units[0]
                return self._numbers(batch, name, column, mark)
        if not words.any() or not (count := int((words := words & ~batch.broken).sum())):
            return values
        row = int(words.argmax())
        unit = f" in {self.units[name]}" if name in self.units else ""
        fault = (
            f"{self.source.place(batch.lines[row])}: column {name!r} holds numbers{unit}, "
            f"but here has {str(column[row])[:80]!r}."
        )
        if self.strict or count > max(_FEW_WORDS, int((~np.isnan(values)).sum())):
            raise ValueError(f"{fault} Correct or empty the cell, or fit with --exclude or --categorical.")
        if not self.words:
            say(f"warning: {fault} Such cells count as empty.")
        self.words += count
        return values


def _by_order(
    source: Source, first: Batch, names: list[str], count: int, usual: Layout, label: int | None
) -> list[int]:
    positions = [at for at in range(len(source.names) - source.beside) if at != label]
    if len(usual.names) in (len(positions), len(source.names)):
        places = {name: at for at, name in enumerate(usual.names)}
        return [positions[places[name]] if len(usual.names) == len(positions) else places[name] for name in names]
    if len(positions) != count:
        positions = [at for at in positions if role_in(source, at, source.column(first, at)).is_feature]
    if len(positions) != count:
        raise ValueError(
            f"The model has {count} columns and {source.path} seems to have {len(positions)}. Without "
            "names on both sides they cannot be matched."
        )
    return positions


def role_in(source: Source, position: int, column: pa.Array) -> roles.Role:
    """The library's verdict on one of the file's columns."""
    unnamed = source.has_header and position < len(source.header) and not source.header[position].strip()
    return roles.role_of("" if unnamed else source.names[position], column, source.decimal or source.usual_decimal)


def distinct_keys(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """The column's different spellings as keys, with "" for a gap, and which of them each row has."""
    encoded = cells.as_text(column).fill_null("").dictionary_encode()
    return list(map(key_of, encoded.dictionary.to_pylist())), encoded.indices.to_numpy()


def read_labels(source: Source, batch: Batch, position: int) -> np.ndarray:
    """1 for an anomaly, 0 for a normal row, and NaN where it is not known."""
    labels, indices = distinct_keys(source.column(batch, position))
    for index, label in enumerate(labels):
        if label not in _LABELS and label not in cells.GAPS and (rows := (indices == index) & ~batch.broken).any():
            place = source.place(batch.lines[rows.argmax()])
            raise ValueError(f"{place}: a label must be 1 or 0, true or false, or anomaly or normal, but is {label!r}.")
    return np.array([_LABELS.get(label, np.nan) for label in labels], float)[indices]
