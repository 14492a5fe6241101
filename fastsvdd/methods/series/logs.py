"""Splits what a caller passes into runs, has them read, and puts each machine's rows in the order of time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.reader import Read, chosen_columns, read_rows, tables_in, warn_of_left_out
from fastsvdd.data.rows import Log, Times, is_frame, read_array
from fastsvdd.data.schema import Schema, machine_key
from fastsvdd.methods.series.steps import in_order, with_days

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
        self.schema = schema

    def read(self, X: Any) -> list[Log]:
        """A ``Log`` for each run that has rows. ``X`` may be one already."""
        if isinstance(X, Log):
            return [X]
        logs: list[Log] = []
        for run in _runs_in(X, self.schema):
            if not isinstance(run, np.ndarray):
                logs += self.tables.read(run)
            elif needed := self.schema.time + self.schema.machine:
                raise TypeError(
                    f"The model was fitted with {str(needed)[1:-1]}, so X must be a table that has the same."
                )
            else:
                logs.append(Log(np.asarray(read_rows(self.schema, run).host(), np.float64)))
        return logs

    @cached_property
    def tables(self) -> Any:
        from fastsvdd.data.tables import LogTables

        return LogTables(self.schema)


def stretches_of(log: Log, first_row: int, latest: Any = lambda machine: np.nan) -> Iterator[Stretch]:
    """Each machine's rows of one run, which count from ``first_row``. ``latest`` gives a machine's time before it."""
    values, times, machines, machine_of, group_ends = log
    positions = (
        np.arange(first_row, first_row + len(values)) if group_ends is None else first_row + np.unique(group_ends)
    )
    by_machine: Any = [slice(None)]
    if machine_of is not None:
        by_machine = np.split(np.argsort(machine_of, kind="stable"), np.cumsum(np.bincount(machine_of))[:-1])
    for label, rows in zip(machines, by_machine, strict=False):
        if not len(positions[rows]):
            continue
        machine, own = machine_key(label), times and (times if machine_of is None else times.take(rows)).filled()
        own = own and with_days(own, latest(machine))
        if own and np.count_nonzero(own.ticks[1:] < own.ticks[:-1]):
            order, timed = in_order(own)
            rows, own = np.arange(len(values))[rows][order], own.take(timed)
        yield Stretch(machine, label, positions[rows], values[rows], own)


def all_stretches(logs: list[Log]) -> list[Stretch]:
    """Those of each machine in turn. Rows are counted through the runs."""
    return sorted(chain(*map(stretches_of, logs, _first_rows(logs))), key=attrgetter("machine"))


def places_in(stretches: list[Stretch], logs: list[Log]) -> np.ndarray:
    """For each row of X, its place among the rows of all the stretches. Rows of a long table share theirs."""
    if not logs:
        raise ValueError("X has no rows: there is nothing to score.")
    rows = np.concatenate([stretch.rows for stretch in stretches])
    places = np.bincount(rows, np.arange(len(rows))).astype(np.int64)
    for log, first in zip(logs, _first_rows(logs), strict=False):
        if log.group_ends is not None:
            places[first : first + log.rows_in_table] = places[first + log.group_ends]
    return places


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
