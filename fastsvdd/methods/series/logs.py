"""Splits what a caller passes into runs, has them read, and puts each machine's rows in the order of time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.reader import Read, chosen_columns, read_rows, tables_in, warn_of_left_out
from fastsvdd.data.rows import ArrayRows, Log, Times, is_frame, read_array
from fastsvdd.data.schema import Schema, machine_key
from fastsvdd.methods.series.steps import in_order

FEWEST_ROWS = 100  # The fewest that show a rate of 1%.


class Stretch(NamedTuple):
    """One machine's rows of one run, in the order of their times."""

    machine: str  # Its key, which is the same for every spelling of its name.
    label: Any  # The machine as the log names it.
    rows: np.ndarray  # Their positions in X.
    values: np.ndarray
    times: Times | None


def learn_logs(blank: Schema, X: Any, time: Any, by: Any, channel: Any, columns: Any) -> Read:
    """The schema of healthy logs, and a ``Log`` for each run."""
    if isinstance(X, Read):
        return X
    if not (runs := _runs_in(X)):
        raise ValueError(f"{blank.owner} needs at least {FEWEST_ROWS} rows, but X has none.")
    if isinstance(runs[0], np.ndarray):
        if any(each is not None for each in (time, by, channel, columns)):
            raise TypeError(
                "time=, by=, channel= and columns= name columns, so X must be a pandas, polars or Arrow table."
            )
        schema = replace(blank, row_shape=runs[0].shape[1:])
        return Read(schema, LogReader(schema).read(runs))
    from fastsvdd.data.tables import Choices, Table, as_names

    table = Table.read(runs, blank, as_names(time) + as_names(by))
    schema = table.learn(blank, Choices(chosen_columns(columns), time=time, machine=by, channel=channel))
    warn_of_left_out(schema)
    return Read(schema, table.for_training(schema))


class LogReader:
    """Reads later logs by a model's schema."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def read(self, X: Any) -> list[Log]:
        """A ``Log`` for each run that has rows. ``X`` may be one already."""
        if isinstance(X, Log):
            return [X]
        logs: list[Log] = []
        for run in _runs_in(X, self._schema):
            logs += [self._of_array(run)] if isinstance(run, np.ndarray) else self.tables.read(run)
        for log in logs:
            if np.count_nonzero(np.isinf(log.values)):  # It is quicker than `any` on one row.
                self._schema.require_finite(ArrayRows(log.values))
        return logs

    @cached_property
    def tables(self) -> Any:
        from fastsvdd.data.tables import LogTables

        return LogTables(self._schema)

    def _of_array(self, run: np.ndarray) -> Log:
        if (schema := self._schema).time or schema.machine:
            needed = " and ".join(map(repr, schema.time + schema.machine))
            raise TypeError(f"The model was fitted with {needed}, so X must be a table that has the same.")
        return Log(read_rows(schema, run).host().astype(np.float64, copy=False))


def stretches_of(log: Log, first_row: int = 0) -> Iterator[Stretch]:
    """Each machine's rows of one run, whose rows are counted from ``first_row``."""
    values, times, machines, machine_of, group_ends = log
    by_machine = [np.arange(len(values))]
    if machine_of is not None:
        by_machine = np.split(np.argsort(machine_of, kind="stable"), np.cumsum(np.bincount(machine_of))[:-1])
    ends = None if group_ends is None else np.unique(group_ends)
    for label, rows in zip(machines, by_machine, strict=False):
        if not len(rows):
            continue
        own = times and (times if machine_of is None else times.take(rows)).filled()
        if own and (order := in_order(own)) is not None:
            rows, own = rows[order], own.take(order)
        positions = rows if ends is None else ends[rows]
        yield Stretch(machine_key(label), label, positions + first_row, values.take(rows, 0), own)


def all_stretches(logs: list[Log]) -> Iterator[Stretch]:
    """Rows are counted through the runs."""
    for log, first in zip(logs, _first_rows(logs), strict=False):
        yield from stretches_of(log, first)


def sources_of(logs: list[Log]) -> np.ndarray:
    """For each row of X, the position of the row whose results it has: its own, unless the table is long."""
    own = (np.arange(len(log.values)) if log.group_ends is None else log.group_ends for log in logs)
    return np.concatenate(list(map(np.add, own, _first_rows(logs))))


def _first_rows(logs: list[Log]) -> np.ndarray:
    return np.cumsum([0, *(log.rows_in_table for log in logs)])


def _runs_in(X: Any, schema: Schema | None = None) -> list[Any]:
    """The runs that have rows, each as a matrix or a table. A model of several channels takes a vector for one row."""
    if (type(X) is np.ndarray and X.ndim == 2) or is_frame(X):  # First, because a watch gets these a row at a time.
        return [X] if len(X) else []
    is_row, names = schema is not None and schema.channels > 1, schema and schema.names
    first = X[0] if isinstance(X, list | tuple) and X else None
    if is_frame(first) or len(getattr(first, "shape", ())) > is_row:
        return [run for part in X for run in _runs_in(part, schema)]
    if tables := tables_in(X):
        return tables
    if hasattr(X, "to_frame"):  # A pandas or polars series is one row, or one channel whatever its name.
        if names and set(names) <= set(getattr(X, "index", ())[:4096]):
            return [X.to_dict()]
        return _runs_in(X.to_frame(names[0] if names else X.name or (0 if hasattr(X, "index") else "value")))
    values = read_array(np.reshape(X, 1) if np.isscalar(X) else X).host()
    if values.ndim > 3:
        raise ValueError(
            f"X must be a vector, a table of steps and channels, or a list of such, but has shape {values.shape}."
        )
    if values.ndim == 1 and names and not is_row:  # A lone channel needs no name.
        return [{names[0]: values}]
    values = values if values.ndim > 1 else values[None] if is_row else values[:, None]
    return [run for run in (values if values.ndim == 3 else [values]) if len(run)]
