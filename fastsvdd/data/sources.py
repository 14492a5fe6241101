"""What every reader is given, and what it gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd.data import cells
from fastsvdd.data.roles import Role, name_key, spread

BATCH_VALUES = 1 << 20


@dataclass
class Layout:
    """How a model's training file was written. It settles what a later file leaves open."""

    names: list[str] = field(default_factory=list)  # Of all its columns, features or not.
    header: bool | None = None  # None if that is not known.
    separator: str | None = None
    decimal: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)

    @property
    def features(self) -> list[str]:
        return [name for name in self.names if Role(self.roles.get(name, "")).is_feature]


@dataclass
class Batch:
    columns: list[pa.Array]  # As they were written. An empty cell is null.
    lines: np.ndarray  # Where each row is in its file, counting from 1.
    broken: np.ndarray  # True for a row with too few or too many cells.
    parts: dict[str, pa.Array] = field(default_factory=dict)  # Of its lists and structs, once they were asked for.

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Batch":
        columns = [column[chosen] if isinstance(chosen, slice) else column.take(chosen) for column in self.columns]
        return Batch(columns, self.lines[chosen], self.broken[chosen])

    @classmethod
    def numbered(cls, columns: list[pa.Array], first: int) -> "Batch":
        return cls(columns, first + 1 + np.arange(len(columns[0])), np.zeros(len(columns[0]), bool))

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        columns = [joined_column(parts) for parts in zip(*(batch.columns for batch in batches), strict=True)]
        lines, broken = (
            np.concatenate([part.lines for part in batches]),
            np.concatenate([part.broken for part in batches]),
        )
        return cls(columns, lines, broken)


def parts_in(header: list[str], batch: Batch) -> dict[str, int]:
    """``Source.parts`` for a file that starts with this batch."""
    named = enumerate(zip(header, batch.columns, strict=True))
    return {
        part: at for at, (name, column) in named for part, _ in spread(name.strip(), column) if part != name.strip()
    }


def joined_column(parts: Sequence[pa.Array]) -> pa.Array:
    """The parts in one array. If their types have nothing in common, it holds text."""
    try:
        tables = [pa.table({"cells": part}) for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")["cells"].combine_chunks()
    except pa.ArrowException:
        return pa.concat_arrays([cells.as_text(part) for part in parts])


@dataclass
class Source:
    """One file, or one folder of images, that is open for reading."""

    path: str
    header: list[str]  # As it was written. A column may have no name.
    batches: Iterator[Batch]
    unit: str = "row"  # What `Batch.lines` counts.
    separator: str | None = None
    decimal: str | None = None  # The decimal mark, once the user or a cell has made it plain.
    usual_decimal: str | None = None  # The training file's, which holds until then.
    beside: int = 0  # So many of the last columns came beside the data, as labels do, and are no features.
    stack: Any = None  # Images or sequences, one for each row. The columns then only describe them.
    live: bool = False  # Whether a batch is whatever has come through a pipe so far.
    parts: dict[str, int] = field(default_factory=dict)  # The position of the list or struct that has each part.

    @property
    def has_header(self) -> bool:
        return any(self.header[: len(self.header) - self.beside])

    @cached_property
    def names(self) -> list[str]:
        """Those of the header's columns, and after them those of the parts of its lists and structs."""
        return [*(name.strip() or f"column_{at + 1}" for at, name in enumerate(self.header)), *self.parts]

    def column(self, batch: Batch, position: int) -> pa.Array:
        """The cells of the column at this position in ``names``."""
        if position < len(self.header):
            return batch.columns[position]
        name = self.names[position]
        whole = self.parts[name]
        if name not in batch.parts:
            batch.parts.update(spread(self.names[whole], batch.columns[whole]))
        if name not in batch.parts and batch.columns[whole].null_count < len(batch):
            raise ValueError(
                f"{self.place(batch.lines[0])} or later: the lists in {self.names[whole]!r} change length."
            )
        return batch.parts.get(name, pa.nulls(len(batch)))

    @cached_property
    def _positions(self) -> dict[tuple[bool, str], list[int]]:
        positions = defaultdict(list)
        for at, name in enumerate(self.names):
            positions[True, name].append(at)
            positions[False, name_key(name)].append(at)
        return positions

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def find(self, name: str) -> int | None:
        """The position of the column of exactly that name, or else of one that differs in case, spacing or accents."""
        found = self._positions.get((True, name)) or self._positions.get((False, name_key(name)), [])
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        return found[0] if found else None

    def require(self, name: str) -> int:
        if (position := self.find(name)) is None:
            raise ValueError(f"{self.path} has no column {name!r}. It has {listed(self.names)}.")
        return position

    def mark_for(self, columns: Sequence[pa.Array]) -> str:
        """The decimal mark for these columns of numbers. Once cells have made it plain, it holds for the whole file."""
        self.decimal = self.decimal or cells.decimal_mark(columns)
        if mark := self.decimal or self.usual_decimal:
            return mark
        for sample in map(cells.sample_of, filter(cells.is_text, columns)):
            if (unclear := cells.matches(sample, r"^[+-]?[1-9]\d{0,2},\d{3}(\D|$)")).any():
                if self.separator != ";":
                    raise ValueError(
                        f"In {self.path}, the comma of {sample[int(unclear.argmax())]} may mark decimals or thousands. "
                        "Pass --decimal , or --decimal ."
                    )
                self.usual_decimal = ","
        return self.usual_decimal or "."


def listed(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
