"""A table, or a piece of one, in memory, from which a schema is learned."""

import os
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastsvdd.data import cells, roles
from fastsvdd.data.batches import in_pieces, sample_rows
from fastsvdd.data.formats import Files
from fastsvdd.data.rows import Log, joined_rows
from fastsvdd.data.schema import (
    CATEGORY,
    CLOCK,
    EMPTY,
    MACHINE,
    NESTED,
    NUMBER,
    TIME,
    Column,
    Field,
    Labels,
    Schema,
    listed,
)
from fastsvdd.data.sources import Batch, Source, joined_column, source_of
from fastsvdd.data.table_reader import (
    TableReader,
    machine_column,
    positions_in,
    read_log,
    role_in,
    summary_in,
    widened,
)
from fastsvdd.data.times import PLAIN_NUMBERS, TimeReader, joined
from fastsvdd.runtime.reporting import warn

_MOST_LATER_LABELS = 1 << 16  # Later rows add no values to a column with so many, so that memory is bounded.


class Choices(NamedTuple):
    """Names of columns whose roles the user has chosen."""

    columns: Sequence[Any] = ()  # The only ones to use.
    exclude: Sequence[Any] = ()
    categorical: Sequence[Any] = ()
    time: Any = None
    machine: Any = None
    channel: Any = None  # Of a long table.


@dataclass
class Table:
    """All rows of one or more files, frames or dicts, in memory. The first names the columns."""

    parts: list[tuple[Source, Batch]]

    @classmethod
    def read(cls, items: Iterable[Any], usual: Schema, index_names: Sequence[Any] = ()) -> "Table":
        """Each item is a path, ``Files``, or what ``source_of`` takes."""
        return cls([(source, Batch.joined(source)) for source in _sources(items, usual, index_names)])

    @classmethod
    def pieces(cls, items: Iterable[Any], usual: Schema) -> Iterator["Table"]:
        """As ``read``, but a bounded number of rows at a time. Images and sequences stay whole."""
        first = next(sources := _sources(items, usual))
        size = sample_rows(len(first.names)) if first.stack is None else sys.maxsize
        for piece in in_pieces(((source, batch) for source in chain([first], sources) for batch in source), size):
            by_source = groupby(piece, itemgetter(0))
            yield cls([(source, Batch.joined(batch for _, batch in parts)) for source, parts in by_source])

    @property
    def first(self) -> Source:
        return self.parts[0][0]

    def __len__(self) -> int:
        return sum(len(batch) for _, batch in self.parts)

    def part_numbers(self) -> np.ndarray:
        """For each row, the position of its file."""
        return np.arange(len(self.parts)).repeat([len(batch) for _, batch in self.parts])

    def lines(self) -> np.ndarray:
        return np.concatenate([batch.lines for _, batch in self.parts])

    def place(self, row: int) -> str:
        return self.parts[self.part_numbers()[row]][0].place(self.lines()[row])

    @property
    def stack(self) -> Any:
        """The images or sequences, if that is what the files hold."""
        stacks = [source.stack for source, _ in self.parts]
        if all(isinstance(stack, list) for stack in stacks):
            return [*chain(*stacks)]
        if len(stacks) > 1 and (holders := [source for source, _ in self.parts if source.stack is not None]):
            raise ValueError(f"{holders[0].path} holds images or sequences, so it must be the only DATA.")
        return stacks[0]

    @cached_property
    def columns(self) -> list[pa.Array]:
        """The first file's columns as they were written, each continued by those of the other files."""
        written = _as_written(self.first, Schema())
        return self._columns_of(written, written.fields)

    def learn(self, blank: Schema, choices: Choices) -> Schema:
        """Adds this table's fields and spellings to a schema that so far has only an owner and what it accepts."""
        if self.stack is not None:
            raise ValueError(f"{blank.owner} takes tables, but {self.first.path} holds images or sequences.")
        schema = _as_written(self.first, blank)
        if not blank.accepts.categories:
            return schema
        fields = list(self._fields(blank, choices))
        if blank.accepts.logs:
            fields, schema = self._with_clock(fields, schema, choices)
        schema = schema.with_fields(fields)
        if choices.channel is not None:
            return self._learn_long(blank, schema, choices.channel)
        for source, batch in self.parts:
            if schema.features and not schema.decimal:
                schema = replace(schema, decimal=TableReader(schema, source, needs_all=False).mark(batch))
        return self.extended(schema, most=np.inf)

    def extended(self, schema: Schema, empty: Container[Field] = (), most: float = _MOST_LATER_LABELS) -> Schema:
        """The schema with this table's categories after the known ones, in each column that has fewer than ``most``.

        The ``empty`` fields have counted as numbers so far. Their first cells may show a category or a unit. Columns
        that the schema lacks are added too, as left out.
        """
        changed = {}
        growing = [
            each for each in schema.features if each in empty or (each.role == CATEGORY and len(each.labels) < most)
        ]
        for field, column in zip(growing, self._columns_of(schema, growing), strict=True):
            role, unit = roles.role_of(field.name, column) if field in empty else (CATEGORY, "")
            found = cells.distinct(column)[0] if role == CATEGORY else ()
            if schema.uses(role):
                changed[field] = Field(field.name, role, unit, field.labels.extended(found, schema.accepts.gaps))
        named = (name for source, _ in self.parts if source.has_header and schema.has_header for name in source.names)
        return replace(schema, fields=tuple(map(changed.get, schema.fields, schema.fields))).with_later_columns(
            named, "file" if self.first.is_file else "batch"
        )

    def continued(self, later: Iterable["Table"], schema: Schema) -> Iterator[tuple["Table", Schema, np.ndarray]]:
        """This piece and the later ones, each with the schema so far and its rows for training.

        This one is emptied when the next is asked for.
        """
        is_empty = np.array([field.role == NUMBER for field in schema.features], bool)
        for table in chain([self], later):
            if table is not self and schema.accepts.categories:
                schema = table.extended(schema, {*compress(schema.features, is_empty)})
            values = joined_rows([log.values for log in table.for_training(schema)])
            is_empty &= np.isnan(values).all(0)
            yield table, schema, values
            vars(self).clear()  # It is large, and the caller still has it.
        pa.default_memory_pool().release_unused()

    def for_training(self, schema: Schema) -> list[Log]:
        """Each file's rows. Every cell must be sound."""
        if not schema.features:
            raise ValueError(f"{self.first.path} has no column to learn from: {listed(schema.left_out)}.")
        self.require_whole_rows()
        clock, logs = TimeReader(schema.date_spellings, schema.zone), []
        for source, batch in self.parts:
            logs.append(log := read_log(schema, source, batch, clock, strict=True))
            # A log may well have a machine that is the sum of the others.
            if not schema.machine and (summary := summary_in(source, batch, log.values)):
                raise ValueError(f"{summary} Remove it.")
            if log.times and not schema.long_columns:
                _require_one_series(schema, source, batch, log)
        return logs

    def broken_rows(self) -> np.ndarray:
        return np.flatnonzero(np.concatenate([batch.broken for _, batch in self.parts]))

    def require_whole_rows(self) -> None:
        if len(broken := self.broken_rows()):
            raise ValueError(f"{self.place(broken[0])} has another number of cells than the rest.")

    def judged(self, blank: Schema, choices: Choices) -> tuple["Table", Schema, list[Column], dict[Any, str]]:
        """For ``find_outliers``: the table without summaries, its schema, the columns to judge, and all roles."""
        schema, values, parts = self.learn(blank, choices), [], []
        for source, batch in self.parts:
            values.append(TableReader(schema, source, needs_all=False).features(batch))
            if summary := summary_in(source, batch, values[-1]):
                warn(f"{summary} It is left out.")
            parts.append((source, batch[:-1] if summary else batch))
            source.above = 0, 0
        if len(table := Table(parts)) < len(self):  # A summary's words may have changed a role.
            return table.judged(blank, choices)

        source, columns, features = self.first, [], iter(joined_rows(values).T)
        names = source.names if source.is_file else [*source.header, *source.parts]
        for name, field, written in zip(names, schema.fields, self.columns, strict=False):
            if field.role == TIME or schema.uses(field.role):
                own = TimeReader().dates(written) if field.role == TIME else next(features)
                words = {row: written[row].as_py() for row in cells.words_in(written, np.isnan(own)).tolist()}
                columns.append(Column(name, field.role, own, field.labels, words, pa.types.is_duration(written.type)))
        wholes = set(source.parts.values())
        found = {name: schema.fields[at].role for at, name in enumerate(names) if at not in wholes}
        return self, schema, columns, found

    def _columns_of(self, schema: Schema, fields: Sequence[Field]) -> list[pa.Array]:
        by_part = (
            [source.column(batch, at) for at in positions_in(source, schema, fields)] for source, batch in self.parts
        )
        return list(map(joined_column, zip(*by_part, strict=True)))

    def _fields(self, blank: Schema, choices: Choices) -> Iterator[Field]:
        source = self.first
        only, excluded, categorical = map(self._positions, choices[:3])
        for at, (name, column) in enumerate(zip(source.names, self.columns, strict=True)):
            role, unit = (CATEGORY, "") if at in categorical else role_in(source, at, column)
            if role in (EMPTY, NUMBER) and cells.is_text(column) and len(source.first) > len(self):
                role, unit = role_in(source, at, source.column(source.first, at))  # A frame's later words are at hand.
            role = NUMBER if role == EMPTY and blank.accepts.streams else role
            if role == NESTED and at in source.parts.values():
                pass  # Its parts stand for it.
            elif at in excluded:
                role = "excluded"
            elif blank.accepts.logs and at not in only and roles.is_clock(name, column, role):
                role = TIME
            elif at not in only | categorical and (only or source.is_beside(at)):
                role = "not chosen"
            elif at in only and not blank.uses(role) and role != NESTED:
                are_numbers = len(cells.words_in(column, np.isnan(cells.read_numbers(column)))) < len(column)
                if not are_numbers and role != roles.IDENTIFIER:
                    cure = "pass --categorical" if source.is_file else "give it a categorical type"
                    raise ValueError(f"Column {name!r} cannot be a feature ({role}). If it has few values, {cure}.")
                role = NUMBER if are_numbers else CATEGORY
            if blank.uses(role):
                source.find(name)  # This refuses a name that two columns have.
            yield Field(name, role, unit)

    def _learn_long(self, blank: Schema, long: Schema, channel: Any) -> Schema:
        """The schema of the wide table that this one stands for."""
        at = self.first.require(channel)
        values = [each.name for each in long.features if each.role != CATEGORY and each.name != self.first.names[at]]
        if len(values) != 1 or not long.time:
            raise ValueError(
                f"A long table needs a column of times and one of values, but {self.first.path} has "
                f"{len(long.time)} and {len(values)}. Name them with time= and columns=, or --time and --columns."
            )
        long = replace(long, long_columns=[self.first.names[at], *values])
        channels = Labels().extended(cells.distinct(self.columns[at])[0], gaps_allowed=True)
        sources = (widened(long, *part, channels)[0] for part in self.parts)
        wide = Table([(each, each.first) for each in sources])
        return replace(wide.learn(blank, Choices(time=long.time, machine=long.machine)), long_columns=long.long_columns)

    def _with_clock(self, fields: list[Field], schema: Schema, choices: Choices) -> tuple[list[Field], Schema]:
        """Marks a log's columns of times and of machines, and learns how the times are written."""
        source = self.first
        times, machines = ([source.require(name) for name in as_names(given)] for given in choices[3:5])
        found = [at for at, field in enumerate(fields) if field.role == TIME and at not in machines]
        # Neither of a date and a time of day will do alone.
        if not times or (set(times) < set(found) and joined([self.columns[at] for at in found])):
            times = found
        column = joined(columns := [self.columns[at] for at in times])
        if times[1:] and not column:
            names, option = listed([fields[at].name for at in times]), "--time" if source.is_file else "time="
            raise ValueError(f"{source.path} has several columns of times: {names}. Choose one with {option}.")
        chosen = dict.fromkeys(times, CLOCK) | dict.fromkeys(machines, MACHINE)
        fields = [field._replace(role=chosen.get(at, field.role)) for at, field in enumerate(fields)]
        schema = replace(schema, machine_order=[fields[at].name for at in machines])
        if not times:
            return fields, schema
        are_dates = (reader := TimeReader()).read(column or columns[0]).local is not None
        spellings = reader.date_spellings if are_dates else PLAIN_NUMBERS
        return fields, replace(schema, date_spellings=spellings, zone=getattr(columns[0].type, "tz", None))

    def _positions(self, given: Sequence[Any]) -> set[int]:
        """An item is a name, or several with commas between. A list or a struct stands for its parts too."""
        source = self.first
        names = [name for each in given for name in (str(each).split(",") if source.find(each) is None else [each])]
        named = set(map(source.require, names))
        return {at for at in range(len(source.names)) if at in named or source.whole_of(at) in named}


class LogTables:
    """Reads a model's later logs. What one of them shows of the times' spelling holds for the next."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._clock = schema, TimeReader(schema.date_spellings, schema.zone)

    def tick_of(self, time: Any) -> float:
        if np.isnan(tick := self._clock.read(cells.to_arrow([time])).ticks[0]):
            raise ValueError(f"{time!r} cannot be read as a time.")
        return float(tick)

    def read(self, item: Any) -> list[Log]:
        parts = Table.read([item], self._schema, self._schema.time + self._schema.machine).parts
        return [read_log(self._schema, source, batch, self._clock) for source, batch in parts if len(batch)]


def _sources(items: Iterable[Any], usual: Schema, index_names: Sequence[Any] = ()) -> Iterator[Source]:
    """Opens one after the other. A later file is read as the first was."""
    for item in items:
        files = Files([item]) if isinstance(item, str | os.PathLike) else item
        for path in files.paths if isinstance(files, Files) else [None]:
            yield (source := source_of(item, usual, index_names) if path is None else files.open(path, usual))
            usual = usual if usual.row_shape else _as_written(source, usual)


def _require_one_series(schema: Schema, source: Source, batch: Batch, log: Log) -> None:
    """The first machine's rows must not be those of several machines or metrics."""
    assert log.times
    rows = np.arange(len(batch)) if log.machine_of is None else np.flatnonzero(log.machine_of == 0)
    ticks = log.times.ticks[rows := rows[np.argsort(log.times.ticks[rows], kind="stable")]]
    if (not schema.machine or not np.diff(ticks).all()) and (name := machine_column(source, batch[rows], ticks)):
        is_long = schema.channels - len(schema.categories) == 1
        raise ValueError(
            f"The rows of {source.path} are those of several series, which column {name!r} tells apart. Name the "
            "columns of machines with by=, or on the command line with --by."
            + " The table looks long: name the column of metrics with channel= or --channel."
            * is_long
        )


def as_names(given: Any) -> list[Any]:
    """None, one column's name, or several."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _as_written(source: Source, blank: Schema) -> Schema:
    """The schema that takes each of the source's columns for a number."""
    return replace(blank, has_header=source.has_header, separator=source.separator).with_fields(
        map(Field, source.names)
    )
