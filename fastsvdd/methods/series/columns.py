"""Finds a log's columns by name, whichever library holds it."""

from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe

from fastsvdd.data.cells import is_numeric
from fastsvdd.data.frames import column_names
from fastsvdd.data.roles import TIME, role_of
from fastsvdd.methods.series.times import holds_times

INDEX = ""  # The name of a pandas index that has none.


class Columns:
    """A frame's columns by name, with a pandas index among them if it holds times or machines."""

    def __init__(self, frame: Any, by: str | None) -> None:
        self._index: Any = None
        if is_pandas_dataframe(frame):
            if frame.index.nlevels > 1 or (by is not None and frame.index.name == by):
                frame = frame.reset_index()
            else:
                self._index = frame.index
        self._frame = frame
        self.names = column_names(frame) or [str(name) for name in frame.columns]
        self.positions = {name: at for at, name in enumerate(self.names)}
        # A watch is often given one row, whose cells are far quicker to take all at once than by column.
        self._cells = _cells_of_row(frame) if len(frame) == 1 else None
        if len(self.positions) < len(self.names):
            repeated = next(name for at, name in enumerate(self.names) if self.positions[name] != at)
            raise ValueError(f"X has several columns named {repeated!r}. Rename all but one.")

    @property
    def time_index(self) -> list[str]:
        """The index's name, if it holds times."""
        is_time = self._index is not None and (self._index.dtype.kind in "Mm" or hasattr(self._index, "to_timestamp"))
        return [str(self._index.name or INDEX)] if is_time and self._index.name not in self.positions else []

    def column(self, name: str) -> pa.Array:
        if name in self.positions:
            at, frame = self.positions[name], self._frame
            if self._cells is not None and isinstance(cell := self._cells[at], str | datetime) and cell == cell:
                return pa.array([cell])
            column = frame.iloc[:, at] if is_pandas_dataframe(frame) else frame[self.names[at]]
        elif self._index is not None and (name == self._index.name or name in self.time_index):
            column = self._index
        else:
            raise ValueError(f"X has no column {name!r}. It has {', '.join(map(repr, self.names))}.")
        return _as_arrow(column)

    def times(self, name: str) -> pa.Array:
        """The times may have moved between a column and the index since the fit."""
        if name not in self.positions and (name == INDEX or self.time_index):
            name = next(iter(self.time_index or [own for own in self.names if self.kind_of(own) == TIME]), "time")
        return self.column(name)

    def kind_of(self, name: str) -> str | None:
        """A column of numbers is a channel unless it holds the times, even if it counts upward."""
        column = self.column(name)
        if holds_times(name, column):
            return TIME
        return None if is_numeric(column) else role_of(name, column).kind

    def numbers_of_one_row(self, names: list[str]) -> np.ndarray | None:
        """These columns as a matrix, if the frame has one row, in which they are all plain finite numbers or NaN."""
        if self._cells is None or not all(name in self.positions for name in names):
            return None
        cells = [self._cells[self.positions[name]] for name in names]
        return (
            np.array([cells], np.float64)
            if all(isinstance(cell, float | int) and abs(cell) != np.inf for cell in cells)
            else None
        )

    def select(self, names: list[str]) -> Any:
        positions = [self.positions[name] for name in names]
        if is_pandas_dataframe(self._frame):
            return self._frame.take(positions, axis=1)
        return self._frame.select(names) if isinstance(self._frame, pa.Table) else self._frame[:, positions]


def _cells_of_row(frame: Any) -> list[Any]:
    if is_pandas_dataframe(frame):
        return frame.to_numpy(object)[0].tolist()
    return list(frame.row(0)) if is_polars_dataframe(frame) else [column[0].as_py() for column in frame.columns]


def _as_arrow(column: Any) -> pa.Array:
    if hasattr(column, "to_arrow"):
        column = column.to_arrow()
    elif not isinstance(column, pa.ChunkedArray):
        values = column.array.to_timestamp() if hasattr(column.array, "to_timestamp") else column
        try:
            column = pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # A pandas column may mix numbers and text.
            column = pa.array(column.astype("string"), from_pandas=True)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
