"""Turns pandas, polars and Arrow tables into numbers: NaN for an empty cell, and a code for a category."""

import importlib
from contextlib import suppress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe, is_pyarrow_table

from fastsvdd.data.categories import Categories, is_number, label_of


def is_frame(X: Any) -> bool:
    return type(X) is not np.ndarray and (is_pandas_dataframe(X) or is_polars_dataframe(X) or is_pyarrow_table(X))


def column_names(frame: Any) -> list[str] | None:
    """The frame's column names, or None if none is a string, as when it was made from an array."""
    if not is_pandas_dataframe(frame):
        return list(frame.columns if is_polars_dataframe(frame) else frame.column_names)
    names = frame.columns.tolist()
    return [str(name) for name in names] if any(isinstance(name, str) for name in names) else None


def with_columns_of(frame: Any, values: np.ndarray, library: str) -> Any:
    """The values as a pandas or polars frame with that frame's column names, and in pandas its index."""
    module = importlib.import_module(library)
    if library == "polars":
        return module.DataFrame(values, column_names(frame), orient="row")
    if is_pandas_dataframe(frame):
        return module.DataFrame(values, frame.index, frame.columns)
    return module.DataFrame(values, columns=column_names(frame))


def text_columns(frame: Any) -> dict[int, nw.Series[Any]]:
    """The columns that hold text or categories, by position."""
    if _plain_numbers(frame[:1]) is not None and not (is_pandas_dataframe(frame) and "category" in [*frame.dtypes]):
        return {}
    return {position: column for position, column in enumerate(_columns(frame)) if _numbers(column) is None}


def read_frame(frame: Any, categories: Categories, gaps_allowed: bool = False) -> np.ndarray:
    """The frame as a matrix. Columns outside ``categories`` must hold numbers, which may be written as text."""
    if not categories and (values := _plain_numbers(frame)) is not None:
        return values
    columns = _columns(frame)
    values = np.empty((len(frame), len(columns)), order="F")
    for position, column in enumerate(columns):
        labels = categories.get(position)
        values[:, position] = _parsed(column) if labels is None else labels.codes(column, gaps_allowed)
    return values


def _plain_numbers(frame: Any) -> np.ndarray | None:
    """The whole frame in one step, which is usually possible and far quicker."""
    if is_pyarrow_table(frame) or (is_polars_dataframe(frame) and not all(kind.is_numeric() for kind in frame.dtypes)):
        return None
    values = frame.to_numpy()
    return values if values.dtype.kind in "fiub" else None


def _columns(frame: Any) -> list[nw.Series[Any]]:
    return list(nw.from_native(frame, eager_only=True).iter_columns())


def _numbers(column: nw.Series[Any]) -> np.ndarray | None:
    """The column as floats, or None if it holds text or categories."""
    dtype: Any = column.dtype
    if dtype.is_integer() and not column.null_count():  # Arrow refuses to round a large integer.
        return column.to_numpy().astype(np.float64)
    if dtype.is_numeric() or dtype == nw.Boolean:
        return column.cast(nw.Float64).to_numpy().astype(np.float64, copy=False)
    if dtype in (nw.Categorical, nw.Enum):
        return None
    values = np.full(len(column), np.nan)
    if column.null_count() == len(column):  # A column without a value takes whatever type its reader chose.
        return values
    if dtype == nw.String:
        return None
    if dtype == nw.Object:
        gaps = column.is_null().to_numpy()
        present = column.to_numpy()[~gaps]
        if any(isinstance(value, str) for value in present):
            return None
        with suppress(TypeError, ValueError):
            values[~gaps] = [float(value) for value in present]
            return values
        dtype = type(present[0]).__name__
    raise ValueError(
        f"Column {column.name!r} holds {dtype} values, and not numbers or categories. Drop it, or turn it into "
        "numbers: for a date, the hour or the day of the week."
    )


def _parsed(column: nw.Series[Any]) -> np.ndarray:
    """The column as floats, even if they are written as text."""
    if (values := _numbers(column)) is not None:
        return values
    gaps = column.is_null().to_numpy()
    labels = ["nan" if gap else label_of(value) for value, gap in zip(column.to_list(), gaps, strict=True)]
    if (row := next((row for row, label in enumerate(labels) if not is_number(label)), None)) is not None:
        raise ValueError(
            f"Column {column.name!r} must hold numbers, but holds text or categories ({labels[row]!r} in row {row}). "
            "Convert it, or fit a model that takes it as a category."
        )
    return np.fromiter(map(float, labels), np.float64, len(labels))
