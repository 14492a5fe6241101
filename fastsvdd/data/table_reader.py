"""Turns the cells of a file, a frame or dicts into a model's rows, by the model's schema."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data import cells, roles
from fastsvdd.data.rows import Log, Times
from fastsvdd.data.schema import (
    CATEGORY,
    NUMBER,
    UNSEEN,
    Field,
    Labels,
    Schema,
    key_of,
    label_of,
    listed,
    machine_key,
)
from fastsvdd.data.sources import Batch, Source
from fastsvdd.data.times import TimeReader, joined, lone_time
from fastsvdd.runtime.array_ops import LARGEST_VALUE
from fastsvdd.runtime.reporting import warn

_LABELS: dict[str, float] = {"1": 1, "true": 1, "yes": 1, "anomaly": 1, "0": 0, "false": 0, "no": 0, "normal": 0}
_LABELS |= dict.fromkeys(cells.GAPS, np.nan)
_SUMMARY = re.compile(r"(?i)\s*((grand |sub-? ?)?totals?|sum|average|mean)\W*(\(.*\))?")
_ROUNDING = 1e-3  # A total may be so far from the sum of rounded cells, as a share of it.
# Among small whole numbers, a row may be the sum of a few others by chance. It is then not far above the largest of
# them. This is the least logarithm of that ratio, added over the columns.
_CLEAR_TOTAL = 2
_FEW_WORDS = 10  # More words than this, if they also outnumber the first numbers, show another kind of column.
_ROWS_READ, _FEWEST_ROWS = 5000, 30  # Of a table, to learn whether it mixes series.
_BETWEEN = pa.scalar("\0", cells.TEXT)
_CALENDAR = re.compile(r"(?i)day|dow|hour|month|quarter|season|shift|phase|step")  # These take turns in one series.


@dataclass
class TableReader:
    """Reads the batches of one source.

    A word among numbers is an error if the reader is ``strict``. Otherwise it is a gap, and the first gets a warning.
    """

    schema: Schema
    source: Source
    strict: bool = False
    needs_all: bool = True  # Otherwise a column that the source lacks is empty.
    label: str | None = None  # The name of a column that is no data.
    _has_warned = False

    def __post_init__(self) -> None:
        source = self.source
        self._fields = [*self.schema.features] or [Field("")] * self.schema.channels
        self.positions: list[Any] = positions_in(source, self.schema, self._fields, self.label)
        if self.needs_all and None in self.positions:
            missing = [field.name for field, at in zip(self._fields, self.positions, strict=True) if at is None]
            raise ValueError(
                f"{source.path} lacks the model's columns {listed(missing)}. It has {listed(source.names)}."
            )

    def name(self, at: int) -> str:
        """That of a feature: the model's, or if it has none the source's."""
        return self._fields[at].name or self.source.names[self.positions[at]]

    def written(self, batch: Batch, at: int) -> pa.Array:
        """A feature's cells."""
        return self.source.column(batch, self.positions[at])

    def values(self, batch: Batch) -> np.ndarray:
        """The features in float64, with NaN for a gap and a code for a category."""
        if max(self.positions) < len(batch.row):  # A lone row of plain values needs no Arrow.
            row = [batch.row[position] for position in self.positions]
            for at, labels in self.schema.categories.items():
                row[at] = labels.code(row[at], self.schema.accepts.gaps) if type(row[at]) is str else None
            if {float, int}.issuperset(map(type, row)):
                return np.array([row], np.float64)
        values = self.features(batch)
        for at in np.flatnonzero(~np.isfinite(values).all(axis=0)).tolist():
            if at not in self.schema.categories:
                self._report_words(batch, at, values[:, at])
        return values

    def mark(self, batch: Batch) -> str | None:
        """The decimal mark, if anything shows it. All columns of numbers have a say."""
        numbers = (self.written(batch, at) for at, field in enumerate(self._fields) if field.role != CATEGORY)
        return self.source.mark_for(numbers, self.schema)

    def features(self, batch: Batch) -> np.ndarray:
        """As ``values``, but it says nothing of words."""
        mark, values = self.mark(batch) or ".", np.empty((len(batch), len(self._fields)), order="F")
        for at, (field, own) in enumerate(zip(self._fields, values.T, strict=True)):
            column = self.written(batch, at)
            if field.role == CATEGORY:
                own[:] = cells.mapped(column, partial(field.labels.code, gaps_allowed=self.schema.accepts.gaps))
                continue
            own[:] = cells.read_numbers(column, mark, field.unit)
            if not field.unit and np.isnan(own).all() and self._begins_with_words(batch, column, own):
                unit = units[0] if len(units := cells.units_in(cells.sample_of(column))) == 1 else ""
                self._fields[at], own[:] = field._replace(unit=unit), cells.read_numbers(column, mark, unit)
        return values

    def log(self, batch: Batch, clock: TimeReader) -> Log:
        """The features with their times and machines. A row with the wrong number of cells is empty."""
        if len(broken := batch.broken.nonzero()[0]):
            place = self.source.place(batch.lines[broken[0]])
            warn(f"{place} is garbled, or has another number of cells than the rest. Such rows count as empty.")
            batch = batch.emptied(broken)
        batch, times = self._timed(batch, clock) if self.schema.time else (batch, None)
        log = Log(self.values(batch), times)
        if not (names := self.schema.machine):
            return log
        columns = [self.source.column(batch, self._position_of(name)) for name in names]
        which = keys_in(*columns)[1]
        rows = np.unique(which, return_index=True)[1]
        firsts = [
            [cell.strip() if isinstance(cell, str) else cell for cell in column.take(rows).to_pylist()]
            for column in columns
        ]
        machines = [*zip(*firsts, strict=True)] if names[1:] else firsts[0]
        return log._replace(machines=machines, machine_of=which if machines[1:] else None)

    def _position_of(self, name: str) -> int:
        at = positions_in(self.source, self.schema, [Field(name)], self.label)[0]
        # The times may have moved between a column and the index since the fit.
        found = clocks_in(self.source) if at is None and [name] == self.schema.time else [at]
        return found[0] if len(found) == 1 and found[0] is not None else self.source.require(name)

    def _timed(self, batch: Batch, clock: TimeReader) -> tuple[Batch, Times]:
        """The batch and its times. A row that has something else there, such as the header once more, is emptied."""
        source, positions = self.source, list(map(self._position_of, self.schema.time))
        if batch.row and not positions[1:] and (lone := lone_time(batch.row[positions[0]])):
            return batch, lone
        column = joined(columns := [source.column(batch, at) for at in positions]) or columns[0]
        times = clock.read(column)
        if not len(words := cells.words_in(column, ~np.isfinite(times.ticks))):
            return batch, times
        fault = (
            f"{source.place(batch.lines[words[0]])}: column {self.schema.time[0]!r} has {column[words[0]].as_py()!r}, "
            "which cannot be read as a time."
        )
        if self.strict or not source.is_file or (len(words) == len(batch) and not source.is_live):
            raise ValueError(f"{fault} Correct it, or convert the column to times or numbers.")
        warn(f"{fault} Such rows count as empty.")
        return batch.emptied(words), times

    def _begins_with_words(self, batch: Batch, column: pa.Array, values: np.ndarray) -> bool:
        """Whether the column is written otherwise than in training. A few words, or later ones, are only faults."""
        words = cells.words_in(column, np.isnan(values) & ~batch.broken)
        return len(words) > max(_FEW_WORDS, (values == values).sum()) and batch.lines[0] == self.source.first.lines[0]

    def _report_words(self, batch: Batch, at: int, values: np.ndarray) -> None:
        source, column, unit = self.source, self.written(batch, at), self._fields[at].unit
        is_unread = ~np.isfinite(values) if self.strict and source.is_file else np.isnan(values)
        for row in cells.words_in(column, is_unread & ~batch.broken)[:1]:
            fault = (
                f"{source.place(batch.lines[row])}: column {self.name(at)!r} holds numbers{unit and ' in '}{unit}, "
                f"but here has {str(column[row])[:80]!r}."
            )
            if self.strict or (self._begins_with_words(batch, column, values) and not source.is_live):
                raise ValueError(
                    f"{fault} Correct or empty the cell, fit without the column (--exclude, columns=), or fit with it "
                    "as a category (--categorical, or a frame's categorical type)."
                )
            if not self._has_warned:
                warn(f"{fault} Such cells count as empty.")
            self._has_warned = True


def read_log(schema: Schema, source: Source, batch: Batch, clock: TimeReader, strict: bool = False) -> Log:
    """As ``TableReader.log``, but the table may be a long one."""
    if not schema.long_columns:
        return TableReader(schema, source, strict).log(batch, clock)
    source, group_ends = widened(schema, source, batch, Labels(field.name for field in schema.features))
    return TableReader(schema, source, strict).log(source.first, clock)._replace(group_ends=group_ends)


def widened(schema: Schema, source: Source, batch: Batch, channels: Labels) -> tuple[Source, np.ndarray]:
    """A long table's rows as one for each time and machine, with a column for each channel. Also ``Log.group_ends``."""
    keys, rows = schema.time + schema.machine, np.arange(len(batch))
    named, values, *shared = (source.column(batch, source.require(name)) for name in [*schema.long_columns, *keys])
    np.maximum.at(ends := np.zeros_like(rows), group := keys_in(pa.array(batch.broken), *shared)[1], rows)
    last, wide_row = np.unique(ends[group], return_inverse=True)
    codes = cells.mapped(named, partial(channels.code, gaps_allowed=True))
    if unknown := list(map(str, named.filter(codes == UNSEEN).unique())):
        warn(f"The model does not watch these channels of {source.path}: {listed(unknown)}.")
    row_of = np.full((len(channels) + 1, len(last)), -1)  # The last row takes the unknown channels.
    row_of[np.fmax(codes, UNSEEN).astype(int), wide_row] = rows
    columns = [*(each.take(last) for each in shared), *(values.take(pa.array(at, mask=at < 0)) for at in row_of[:-1])]
    wide = Batch(columns, batch.lines[last], batch.broken[last])
    return replace(source, header=[*keys, *channels], batches=iter([wide]), beside=0), ends[group]


def positions_in(source: Source, schema: Schema, fields: Sequence[Field], label: str | None = None) -> list[int | None]:
    """Where the source has each of the schema's fields. It goes by name, or by order unless both sides have names."""
    wanted, names = [field.name for field in fields], [field.name for field in schema.fields]
    is_same = source.own_names == names  # Then the parts of lists are not sought, which would read every column.
    # A frame's names may be numbers, such as wavelengths.
    if not is_same and (
        (source.has_header and schema.has_header) or (not source.is_file and set(wanted) <= set(source.own_names))
    ):
        return list(map(source.find, wanted))
    order: list[Any] = list(range(len(names if is_same else source.names)))
    if len(order) != len(names):
        order = [at for at in order if not source.is_beside(at) and (label is None or at != source.require(label))]
    if len(order) != len(names):  # It does not have all columns of the training table, so it must have the model's.
        names = [field.name for field in schema.features]
        if len(order) != schema.channels:
            order = [at for at in order if schema.uses(role_in(source, at, source.column(source.first, at))[0])]
        if len(order) != schema.channels:
            raise ValueError(
                f"The model has {schema.channels} columns and {source.path} seems to have {len(order)}. Without names "
                "on both sides they cannot be matched."
            )
    return order if names in (wanted, []) else list(map(dict(zip(names, order, strict=True)).get, wanted))


def role_in(source: Source, at: int, column: pa.Array) -> tuple[str, str]:
    """The role and the unit of one of the source's columns."""
    written = source.header[at] if at < len(source.header) else source.names[at]
    return roles.role_of(str(written).strip() if source.has_header else None, column, source.decimal)


def clocks_in(source: Source) -> list[int]:
    """The positions of the columns that could be the source's times."""
    columns = enumerate(source.first.columns)
    return [at for at, each in columns if roles.is_clock(source.names[at], each, role_in(source, at, each)[0])]


def keys_in(*columns: pa.Array) -> tuple[list[str], np.ndarray]:
    """The different keys that the rows have in these columns, and which of them each has. See ``machine_key``."""
    places: dict[str, int] = {}
    text = pc.binary_join_element_wise(*map(cells.as_text, columns), _BETWEEN, null_handling="replace")
    which = cells.mapped(text, lambda row: places.setdefault(machine_key(tuple(row.split("\0"))), len(places)))
    return list(places), which.astype(int)


def summary_in(source: Source, batch: Batch, values: np.ndarray, known: Iterable[Labels] = ()) -> str | None:
    """Says so if the batch's last row sums up the source's others. ``values`` has its numbers.

    Half of them must add up. At the end of a file, a word such as "Total" will do too, if no other row has it and it
    is no ``known`` category.
    """
    if not len(batch):
        return None
    sums, largest = source.above
    is_tame = -LARGEST_VALUE < values.min(initial=0) <= values.max(initial=0) < LARGEST_VALUE
    numbers = values if is_tame else np.where(np.abs(values) < LARGEST_VALUE, values, 0)  # A copy takes thrice as long.
    last, others = np.abs(numbers[-1]), numbers[:-1]
    largest = np.fmax(largest, np.fmax(others.max(0, initial=0), -others.min(0, initial=0)))
    source.above = (sums := sums + numbers.sum(0)), np.fmax(largest, last)
    is_sum = np.abs(sums - 2 * numbers[-1]) < _ROUNDING * last
    adds_up = 2 * is_sum.sum() >= (last > 0).sum() and np.log(last[is_sum] / largest[is_sum]).sum() > _CLEAR_TOTAL
    is_named = source.first.lines[0] < batch.lines[-1] == source.last_line and any(
        _SUMMARY.fullmatch(word := str(column[-1]))
        and all(word not in each.columns[at][:-1].to_pylist() for each in (source.first, batch))
        and all(labels.code(word, False) == UNSEEN for labels in known)
        for at, column in enumerate(batch.columns)
        if cells.is_text(column)
    )
    return f"{source.place(batch.lines[-1])} is a summary of other rows, and not data." if adds_up or is_named else None


def read_labels(source: Source, batch: Batch, name: str | None) -> np.ndarray:
    """1 for an anomaly, 0 for a normal row, and NaN where it is not known, as it never is without a column's name."""
    if name is None:
        return np.full(len(batch), np.nan)
    column = source.column(batch, source.require(name))
    values = cells.mapped(column, lambda value: _LABELS.get(key_of(label_of(value)), -1))
    for row in np.flatnonzero((values < 0) & ~batch.broken):
        place, label = source.place(batch.lines[row]), str(column[row])
        raise ValueError(f"{place}: a label must be 1 or 0, true or false, or anomaly or normal, but is {label!r}.")
    return values


def machine_column(source: Source, batch: Batch, ticks: np.ndarray | None) -> str | None:
    """The name of a column that tells apart several series which take turns in the rows, if there is one."""
    if len(top := batch[:_ROWS_READ]) < _FEWEST_ROWS:
        return None
    share_a_time = np.diff(np.arange(len(top)) if ticks is None else ticks[: len(top)]) == 0
    has_shared_times, mark = share_a_time.mean() >= 0.3, cells.decimal_mark(top.columns) or "."
    kinds = [role_in(source, at, column)[0] for at, column in enumerate(top.columns)]
    numbers = [cells.read_numbers(top.columns[at], mark) for at, kind in enumerate(kinds) if kind == NUMBER]
    for name, column, kind in zip(source.own_names, top.columns, kinds, strict=True):
        if kind != CATEGORY and not (kind == NUMBER and has_shared_times):
            continue
        keys, codes = keys_in(column)
        changes = np.diff(codes) != 0
        if 5 * len(keys) > len(top) or changes.mean() < 0.4:
            continue
        if has_shared_times and changes[share_a_time].mean() > 0.99:
            return name
        # The values come in a fixed order, or some number moves far more smoothly within each of them.
        in_turn, order = (codes[len(keys) :] == codes[: -len(keys)]).mean() > 0.9, codes.argsort(kind="stable")
        is_smoother = any(2 * _usual_step(each[order]) < _usual_step(each) for each in numbers)
        if kind == CATEGORY and not _CALENDAR.search(name) and (in_turn or is_smoother):
            return name
    return None


def _usual_step(values: np.ndarray) -> Any:
    """That of rows whose machine changes, as it does in at least 40% of them. No wild cell decides it."""
    return np.quantile(np.nan_to_num(np.abs(np.diff(values))), 0.75)
