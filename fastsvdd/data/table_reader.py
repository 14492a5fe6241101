"""Turns the cells of a file, a frame or dicts into a model's rows, by the model's schema."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa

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
    name_key,
)
from fastsvdd.data.sources import Batch, Source
from fastsvdd.data.times import TimeReader, joined, lone_time
from fastsvdd.runtime.reporting import warn

_LABELS = {"1": 1, "true": 1, "yes": 1, "anomaly": 1, "0": 0, "false": 0, "no": 0, "normal": 0}
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_FEW_WORDS = 10  # More words than this, if they also outnumber the first numbers, show another kind of column.
_ROWS_READ, _FEWEST_ROWS = 5000, 30  # Of a table, to learn whether it mixes series.
_CALENDAR = re.compile(r"(?i)day|dow|hour|month|quarter|season|shift|phase|step")  # These take turns in one series.


class TableReader:
    """Reads the batches of one source.

    A word among numbers is an error if the reader is ``strict``. Otherwise it is a gap, and the first gets a warning.
    ``label`` names a column that is no data.
    """

    def __init__(
        self, schema: Schema, source: Source, strict: bool = False, needs_all: bool = True, label: str | None = None
    ) -> None:
        self._schema, self._source, self._strict, self._label = schema, source, strict, label
        self._fields = schema.features or [Field("")] * schema.channels
        self.positions: list[Any] = positions_in(source, schema, self._fields, label)
        if needs_all and None in self.positions:
            missing = [field.name for field, at in zip(self._fields, self.positions, strict=True) if at is None]
            raise ValueError(
                f"{source.path} lacks the model's columns {listed(missing)}. It has {listed(source.names)}."
            )
        self._units = [field.unit for field in self._fields]
        self._has_warned = False

    def name(self, at: int) -> str:
        """That of a feature: the model's, or if it has none the source's."""
        return self._fields[at].name or self._source.names[self.positions[at]]

    def values(self, batch: Batch) -> np.ndarray:
        """The features in float64, with NaN for a gap and a code for a category."""
        if max(self.positions) < len(batch.row):  # A lone row of plain values needs no Arrow.
            row = [batch.row[position] for position in self.positions]
            for at, labels in self._schema.categories.items():
                row[at] = labels.code(row[at], self._schema.accepts.gaps) if type(row[at]) is str else None
            if {float, int}.issuperset(map(type, row)):
                return np.array([row], np.float64)
        values = np.empty((len(batch), len(self._fields)), order="F")
        for at, (column, words) in enumerate(self.features(batch)):
            values[:, at] = column
            if (words := words & ~batch.broken).any():
                self._report_words(batch, at, words, column)
            if self._strict and self._source.is_file and len(lines := batch.lines[np.isinf(column)]):
                raise ValueError(f"{self._source.place(lines[0])}: column {self.name(at)!r} is infinite.")
        return values

    def mark(self, batch: Batch) -> str | None:
        """The decimal mark, if anything shows it. All columns of numbers have a say."""
        numeric = (position for at, position in enumerate(self.positions) if at not in self._schema.categories)
        return self._source.mark_for((self._source.column(batch, position) for position in numeric), self._schema)

    def features(self, batch: Batch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each feature's values, and where it has words among numbers."""
        mark = self.mark(batch) or "."
        for at, field in enumerate(self._fields):
            column = self._source.column(batch, self.positions[at])
            if field.role == CATEGORY:
                found, which = cells.distinct(column)
                codes = np.array([field.labels.code(value, self._schema.accepts.gaps) for value in found], np.float64)
                yield codes[which], np.zeros(len(batch), bool)
                continue
            values, words = cells.read_numbers(column, mark, self._units[at])
            if not field.unit and self._begins_with_words(batch, words, values) and np.isnan(values).all():
                self._units[at] = units[0] if len(units := cells.units_in(cells.sample_of(column))) == 1 else ""
                values, words = cells.read_numbers(column, mark, self._units[at])
            yield values, words

    def log(self, batch: Batch, clock: TimeReader) -> Log:
        """The features with their times and machines. A row with the wrong number of cells is empty."""
        schema, source = self._schema, self._source
        if np.count_nonzero(batch.broken):
            place = source.place(batch.lines[batch.broken.argmax()])
            warn(f"{place} is garbled, or has another number of cells than the rest. Such rows count as empty.")
            batch = batch.emptied(batch.broken)
        times, unread = self._times(batch, clock) if schema.time else (None, batch.broken)
        if np.count_nonzero(unread):
            batch = batch.emptied(unread)
        log = Log(self.values(batch), times)
        if not schema.machine:
            return log
        found, which = combinations([source.column(batch, self._position_of(name)) for name in schema.machine])
        places: dict[str, tuple[int, Any]] = {}  # By the key that all spellings of a machine's name share.
        machine_of = [places.setdefault(machine_key(label), (len(places), label))[0] for label in found]
        machines = [label for _, label in places.values()]
        return log._replace(machines=machines, machine_of=np.take(machine_of, which) if machines[1:] else None)

    def _position_of(self, name: str) -> int:
        at = positions_in(self._source, self._schema, [Field(name)], self._label)[0]
        # The times may have moved between a column and the index since the fit.
        found = clocks_in(self._source) if at is None and [name] == self._schema.time else [at]
        return found[0] if len(found) == 1 and found[0] is not None else self._source.require(name)

    def _times(self, batch: Batch, clock: TimeReader) -> tuple[Times, Any]:
        """Also where a file has something else, such as its header once more."""
        source, positions = self._source, list(map(self._position_of, self._schema.time))
        if positions[0] < len(batch.row) and not positions[1:] and (lone := lone_time(batch.row[positions[0]])):
            return lone, False
        column = joined(columns := [source.column(batch, at) for at in positions]) or columns[0]
        times, unread = clock.read(column)
        if np.count_nonzero(unread):
            row = int(unread.argmax())
            fault = (
                f"{source.place(batch.lines[row])}: column {self._schema.time[0]!r} has {column[row].as_py()!r}, which "
                "cannot be read as a time."
            )
            if self._strict or not source.is_file or (unread.all() and not source.is_live):
                raise ValueError(f"{fault} Correct it, or convert the column to times or numbers.")
            warn(f"{fault} Such rows count as empty.")
        return times, unread

    def _begins_with_words(self, batch: Batch, words: np.ndarray, values: np.ndarray) -> bool:
        """Whether the column is written otherwise than in training. A few words, or later ones, are only faults."""
        count = int(np.count_nonzero(words))
        return count > _FEW_WORDS and batch.lines[0] == self._source.first.lines[0] and count > (values == values).sum()

    def _report_words(self, batch: Batch, at: int, words: np.ndarray, values: np.ndarray) -> None:
        source, row, unit = self._source, int(words.argmax()), self._units[at] and f" in {self._units[at]}"
        cell = str(source.column(batch, self.positions[at])[row])[:80]
        fault = (
            f"{source.place(batch.lines[row])}: column {self.name(at)!r} holds numbers{unit}, but here has {cell!r}."
        )
        if self._strict or (self._begins_with_words(batch, words, values) and not source.is_live):
            raise ValueError(
                f"{fault} Correct or empty the cell, fit without the column (--exclude, columns=), or fit with it as "
                "a category (--categorical, or a frame's categorical type)."
            )
        if not self._has_warned:
            warn(f"{fault} Such cells count as empty.")
        self._has_warned = True


def read_log(schema: Schema, source: Source, batch: Batch, clock: TimeReader, strict: bool = False) -> Log:
    """As ``TableReader.log``, but the table may be a long one."""
    group_ends = None
    if schema.long_columns:
        source, group_ends = widened(schema, source, batch, [field.name for field in schema.features])
        batch = source.first
    log = TableReader(schema, source, strict).log(batch, clock)
    return log if group_ends is None else log._replace(group_ends=group_ends)


def widened(schema: Schema, source: Source, batch: Batch, channels: list[str]) -> tuple[Source, np.ndarray]:
    """A long table's rows as one for each time and machine, with a column for each channel. Also ``Log.group_ends``."""
    keys, rows = schema.time + schema.machine, np.arange(len(batch))
    named, values, *shared = (source.column(batch, source.require(name)) for name in [*schema.long_columns, *keys])
    group = np.unique([batch.broken, *(cells.distinct(each)[1] for each in shared)], axis=1, return_inverse=True)[1]
    np.maximum.at(ends := np.zeros_like(rows), group := group.ravel(), rows)
    last, wide_row = np.unique(ends[group], return_inverse=True)
    found, which = cells.distinct(named)
    codes = np.nan_to_num([*map(partial(Labels(channels).code, gaps_allowed=True), found)], nan=UNSEEN).astype(int)
    if unknown := [str(name) for name, code in zip(found, codes, strict=True) if name and code == UNSEEN]:
        warn(f"The model does not watch these channels of {source.path}: {listed(unknown)}.")
    row_of = np.full((len(channels) + 1, len(last)), -1)  # The last row takes the unknown channels.
    row_of[codes[which], wide_row] = rows
    columns = [*(each.take(last) for each in shared), *(values.take(pa.array(at, mask=at < 0)) for at in row_of[:-1])]
    wide = Batch(columns, batch.lines[last], batch.broken[last])
    return replace(source, header=keys + channels, batches=iter([wide]), beside=0), ends[group]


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


def summary_in(source: Source, batch: Batch, schema: Schema) -> str | None:
    """Says so if the last row sums up the others: it alone has a word such as "Total", which is no known category."""
    is_end = len(batch) and source.first.lines[0] < batch.lines[-1] == source.last_line
    for at, column in enumerate(batch.columns if is_end else ()):
        last = (cells.is_text(column) and column[-1].as_py()) or ""
        if (
            name_key(last).rstrip(":") in _SUMMARIES
            and all(
                cells.as_text(each.columns[at]).index(last).as_py() in (-1, len(each) - 1)
                for each in (source.first, batch)
            )
            and all(labels.code(last, False) == UNSEEN for labels in schema.categories.values())
        ):
            return f"{source.place(batch.lines[-1])} is a summary ({last!r}), and not data."
    return None


def role_in(source: Source, at: int, column: pa.Array) -> tuple[str, str]:
    """The role and the unit of one of the source's columns."""
    written = source.header[at] if at < len(source.header) else source.names[at]
    return roles.role_of(str(written).strip() if source.has_header else None, column, source.decimal)


def clocks_in(source: Source) -> list[int]:
    """The positions of the columns that could be the source's times."""
    columns = enumerate(source.first.columns)
    return [at for at, each in columns if roles.is_clock(source.names[at], each, role_in(source, at, each)[0])]


def combinations(columns: list[pa.Array]) -> tuple[list[Any], np.ndarray]:
    """The different values of one column, or tuples of those of several, and which of them each row has."""
    found, codes = zip(*map(cells.distinct, columns), strict=True)
    labels = [[each.strip() if isinstance(each, str) else each for each in own] for own in found]
    if len(columns) == 1:
        return labels[0], codes[0]
    rows, which = np.unique(codes, axis=1, return_inverse=True)
    return [tuple(map(getitem, labels, row)) for row in rows.T], which.ravel()


def keys_in(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """The column's different keys, with "" for a gap, and which of them each row has."""
    found, which = cells.distinct(column)
    keys, places = np.unique(["" if value is None else key_of(label_of(value)) for value in found], return_inverse=True)
    return keys.tolist(), places[which]


def read_labels(source: Source, batch: Batch, name: str | None) -> np.ndarray:
    """1 for an anomaly, 0 for a normal row, and NaN where it is not known, as it never is without a column's name."""
    if name is None:
        return np.full(len(batch), np.nan)
    labels, which = keys_in(source.column(batch, source.require(name)))
    values = np.array([_LABELS.get(label, np.nan if label in cells.GAPS else -1) for label in labels], float)[which]
    for row in np.flatnonzero((values < 0) & ~batch.broken):
        place, label = source.place(batch.lines[row]), labels[which[row]]
        raise ValueError(f"{place}: a label must be 1 or 0, true or false, or anomaly or normal, but is {label!r}.")
    return values


def machine_column(source: Source, batch: Batch, ticks: np.ndarray | None) -> str | None:
    """The name of a column that tells apart several series which take turns in the rows, if there is one."""
    if len(top := batch[:_ROWS_READ]) < _FEWEST_ROWS:
        return None
    share_a_time = np.diff(np.arange(len(top)) if ticks is None else ticks[: len(top)]) == 0
    has_shared_times, mark = share_a_time.mean() >= 0.3, cells.decimal_mark(top.columns) or "."
    kinds = [role_in(source, at, column)[0] for at, column in enumerate(top.columns)]
    numbers = [cells.read_numbers(top.columns[at], mark)[0] for at, kind in enumerate(kinds) if kind == NUMBER]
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
        is_smoother = any(2 * _path(each[order]) < _path(each) for each in numbers)
        if kind == CATEGORY and not _CALENDAR.search(name) and (in_turn or is_smoother):
            return name
    return None


def _path(values: np.ndarray) -> float:
    """How far the values travel. The outer ones are clipped, so that no wild cell decides."""
    filled = values[np.isfinite(values)]
    return abs(np.diff(filled.clip(*np.percentile(filled, [5, 95], method="nearest")))).sum() if len(filled) else 0
