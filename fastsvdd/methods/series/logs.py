"""Reads logs as they come: finds the times and the machines, and puts each machine's rows in order."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from narwhals.dependencies import is_into_series, is_pandas_series

from fastsvdd.data.categories import label_of
from fastsvdd.data.cells import TimeReader
from fastsvdd.data.frames import column_names, is_frame
from fastsvdd.data.roles import FREE_TEXT, IDENTIFIER, TIME
from fastsvdd.data.rows import read_array
from fastsvdd.data.schema import Schema
from fastsvdd.methods.series.columns import Columns
from fastsvdd.methods.series.steps import in_order
from fastsvdd.methods.series.times import Times, read_times
from fastsvdd.runtime.reporting import warn


class Stretch(NamedTuple):
    """One machine's rows of one run, in the order of their times."""

    machine: str
    label: Any  # The machine as the log names it.
    rows: np.ndarray  # Their positions in X.
    values: np.ndarray
    times: Times | None

    def time_at(self, row: int) -> Any:
        return None if self.times is None else self.times.at(row)


class LogFormat(NamedTuple):
    """The columns that are no channels."""

    time: str | None = None
    by: str | None = None
    zone: str | None = None  # Of the training data's times.

    @classmethod
    def learn(cls, run: Any, time: Any, by: Any) -> tuple["LogFormat", Any]:
        """The format of a run, and its channels."""
        time, by = (None if name is None else str(name) for name in (time, by))
        if not is_frame(run):
            if time is not None or by is not None:
                raise TypeError("time= and by= name columns, so X must be a pandas, polars or Arrow table.")
            return cls(), run
        table = Columns(run, by)
        kinds = {name: table.kind_of(name) for name in table.names if name not in (time, by)}
        if time is None:
            found = [name for name, kind in kinds.items() if kind == TIME] + table.time_index
            if len(found) > 1:
                raise ValueError(
                    f"X has several columns of times: {', '.join(map(repr, found))}. Choose one with time=."
                )
            time = found[0] if found else None
        if unused := [f"{name!r} ({kind})" for name, kind in kinds.items() if kind in (FREE_TEXT, IDENTIFIER)]:
            warn(f"SeriesDetector leaves out {', '.join(unused)}.")
        if not (channels := [name for name, kind in kinds.items() if kind not in (TIME, FREE_TEXT, IDENTIFIER)]):
            raise ValueError(f"X has no channel to watch, but only {', '.join(map(repr, table.names))}.")
        if by is not None:
            table.column(by)
        zone = None if time is None else getattr(table.column(time).type, "tz", None)
        return cls(time, by, zone), table.select(channels)

    def channels_of(self, run: Any, names: list[str] | None) -> Any:
        """A run's columns of these names, in their order. Without names, all but the time and the machine."""
        if not is_frame(run):
            if self.time is not None or self.by is not None:
                needed = " and ".join(repr(name or "its index") for name in (self.time, self.by) if name is not None)
                raise TypeError(f"The model was fitted with {needed}, so X must be a table that has the same.")
            return run
        if (given := column_names(run)) == names:
            return run
        table = Columns(run, self.by)
        if names is None or given is None:
            return table.select([name for name in table.names if name not in (self.time, self.by)])
        if missing := [name for name in names if name not in table.positions]:
            raise ValueError(f"X lacks {', '.join(map(repr, missing))}, which the model was fitted with.")
        return table.select(names)

    def values_of(self, run: Any, schema: Schema) -> np.ndarray:
        """The channels as float64, with codes for states."""
        rows = schema.read(self.channels_of(run, schema.names))
        values = rows.host()
        if np.isinf(values).any():
            schema.require_finite(rows)
        return values.astype(np.float64, copy=False)

    def read(self, run: Any, schema: Schema, first_row: int, reader: TimeReader) -> Iterator[Stretch]:
        """The stretches of a run that must have the training data's columns."""
        table, values = Columns(run, self.by) if is_frame(run) else None, None
        if table is not None and schema.names and not schema.categories:
            values = table.numbers_of_one_row(schema.names)
        return self.stretches(table, self.values_of(run, schema) if values is None else values, first_row, reader)

    def stretches(
        self, table: Columns | None, values: np.ndarray, first_row: int, reader: TimeReader
    ) -> Iterator[Stretch]:
        """A run's rows by machine. ``first_row`` is its position in X."""
        if table is None or (self.time is None and self.by is None):
            yield Stretch("", None, np.arange(first_row, first_row + len(values)), values, None)
            return
        times = None if self.time is None else read_times(self.time, table.times(self.time), self.zone, reader)
        machines = [(None, None)] if self.by is None else _by_machine(table.column(self.by))
        for label, chosen in machines:
            rows = np.arange(len(values)) if chosen is None else chosen
            own = times if times is None else (times if chosen is None else times.take(chosen)).filled()
            if own is not None and (order := in_order(own)) is not None:
                rows, own = rows[order], own.take(order)
            yield Stretch("" if label is None else label_of(label), label, rows + first_row, values[rows], own)


def runs_in(X: Any, schema: Schema | None = None) -> list[Any]:
    """The runs, each as a frame or a matrix. A model of several channels takes a vector for one row."""
    is_row = schema is not None and schema.channels > 1
    if type(X) is np.ndarray and X.ndim == 2:
        return [X]
    if isinstance(X, list | tuple) and len(X) and isinstance(X[0], Mapping):
        return [pa.Table.from_pylist(list(X))]
    if isinstance(X, list | tuple) and len(X) and hasattr(X[0], "shape") and len(X[0].shape):
        if is_frame(X[0]) or len(X[0].shape) > 1 or not is_row:
            return [run for part in X for run in runs_in(part, schema)]
    elif is_frame(X):
        return [X]
    elif isinstance(X, Mapping):
        return [pa.table(dict(X)) if np.ndim(next(iter(X.values()), 0)) else pa.Table.from_pylist([dict(X)])]
    elif is_pandas_series(X) and schema is not None and schema.names and set(schema.names) <= set(X.index[:4096]):
        return [X.to_frame().T.infer_objects()]
    elif is_into_series(X):
        # A series has one channel, whatever its name.
        name = X.name if schema is None else schema.names[0] if schema.names else 0
        return [
            X.to_frame(name) if is_pandas_series(X) else np.asarray(X)[:, None] if not name else pa.table({name: X})
        ]
    values = read_array(np.reshape(X, 1) if np.isscalar(X) else X).host()
    if values.ndim == 1 and schema is not None and schema.names and not is_row:  # A lone channel needs no name.
        return [pa.table({schema.names[0]: values})]
    if values.ndim > 3:
        raise ValueError(
            f"X must be a vector, a table of steps and channels, or a list of such, but has shape {values.shape}."
        )
    return (
        list(values)
        if values.ndim == 3
        else [values if values.ndim == 2 else values[None] if is_row else values[:, None]]
    )


def _by_machine(column: pa.Array) -> list[tuple[Any, np.ndarray | None]]:
    """Each machine with its rows, or with None if all rows are its."""
    if len(column) == 1:
        return [(column[0].as_py(), None)]
    plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    encoded = (plain.cast(pa.large_string()) if plain.type == pa.string_view() else plain).dictionary_encode("encode")
    codes = encoded.indices.to_numpy()
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return list(zip(encoded.dictionary.to_pylist(), groups, strict=True))
