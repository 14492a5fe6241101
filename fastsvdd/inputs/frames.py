"""Turns pandas and polars frames into numbers: NaN for an empty cell, and a code for a category."""

import importlib
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe

from fastsvdd.distributed import Group

Categories = dict[int, list[str]]  # The known values of each categorical column, by its position.

UNSEEN = -1  # The code of a value that training never saw.
MOST_CATEGORIES = 256
_ALWAYS_FEW = 20  # More values than this are categories only if each appears in two rows on average.


def is_frame(X: Any) -> bool:
    return is_pandas_dataframe(X) or is_polars_dataframe(X)


def column_names(frame: Any) -> list[str] | None:
    """The frame's column names, or None if none is a string, as when it was made from an array."""
    names = frame.columns if is_polars_dataframe(frame) else frame.columns.tolist()
    return [str(name) for name in names] if any(isinstance(name, str) for name in names) else None


def with_columns_of(frame: Any, values: np.ndarray, library: str) -> Any:
    """The values as a pandas or polars frame with that frame's column names, and in pandas its index."""
    module = importlib.import_module(library)
    if library == "polars":
        return module.DataFrame(values, column_names(frame), orient="row")
    return module.DataFrame(values, getattr(frame, "index", None), frame.columns)


def find_categories(frame: Any, names: list[str] | None, group: Group) -> Categories:
    """The values of every category and text column, over all of the group's frames. None is an empty shard."""
    found: dict[int, set[str]] = {}
    declared = set()
    for position, column in enumerate([] if frame is None else _columns(frame)):
        if _numbers(column) is None:
            found[position] = set(_labels(column.drop_nulls().unique().head(4 * MOST_CATEGORIES)))
            if column.dtype in (nw.Categorical, nw.Enum):
                declared.add(position)

    shards = group.gather((0 if frame is None else len(frame), found, declared))
    rows = sum(count for count, _, _ in shards)
    declared = declared.union(*(positions for _, _, positions in shards))
    categories: Categories = {}
    for position in sorted({position for _, values, _ in shards for position in values}):
        values = sorted(set().union(*(values.get(position, ()) for _, values, _ in shards)))
        most = MOST_CATEGORIES if position in declared else min(MOST_CATEGORIES, max(_ALWAYS_FEW, rows // 2))
        _require_few(names[position] if names else position, values, most)
        categories[position] = values
    return categories


def extend_categories(frame: Any, categories: Categories) -> Categories:
    """The categories, with the frame's new values at their ends, so that every code keeps its meaning."""
    extended = dict(categories)
    for position, column in enumerate(_columns(frame)):
        if known := categories.get(position):
            new = set(_labels(column.drop_nulls().unique().head(4 * MOST_CATEGORIES))) - set(known)
            extended[position] = [*known, *sorted(new)][:MOST_CATEGORIES]
    return extended


def read_frame(frame: Any, categories: Categories) -> np.ndarray:
    """The frame as a matrix. Columns outside ``categories`` must hold numbers."""
    if not categories and (values := _plain_numbers(frame)) is not None:
        return values
    columns = _columns(frame)
    values = np.empty((len(frame), len(columns)), order="F")
    for position, column in enumerate(columns):
        values[:, position] = _codes(column, categories[position]) if position in categories else _numeric(column)
    return values


def _plain_numbers(frame: Any) -> np.ndarray | None:
    """The whole frame in one step, which is usually possible and far quicker."""
    if is_polars_dataframe(frame) and not all(dtype.is_numeric() for dtype in frame.dtypes):
        return None
    values = frame.to_numpy()
    return values if values.dtype.kind in "fiub" else None


def _columns(frame: Any) -> list[nw.Series[Any]]:
    return list(nw.from_native(frame, eager_only=True).iter_columns())


def _numbers(column: nw.Series[Any]) -> np.ndarray | None:
    """The column as floats, or None if it holds text or categories."""
    dtype: Any = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        return column.cast(nw.Float64).to_numpy().astype(np.float64, copy=False)
    if dtype in (nw.Categorical, nw.Enum):
        return None
    gaps = column.is_null().to_numpy()
    values = np.full(len(column), np.nan)
    if gaps.all():  # A column without a value takes whatever type its reader fancied.
        return values
    if dtype == nw.String:
        return None
    if dtype == nw.Object:
        present = column.to_numpy()[~gaps]
        if any(isinstance(value, str) for value in present):
            return None
        try:
            values[~gaps] = [float(value) for value in present]
        except (TypeError, ValueError):
            dtype = type(present[0]).__name__
        else:
            return values
    raise ValueError(
        f"Column {column.name!r} holds {dtype} values, and not numbers or categories. Drop it, or turn it into "
        "numbers: for a date, the hour or the day of the week."
    )


def _numeric(column: nw.Series[Any]) -> np.ndarray:
    values = _numbers(column)
    if values is not None:
        return values
    gaps = column.is_null().to_numpy()
    if gaps.all():
        return np.full(len(column), np.nan)
    labels = _labels(column)
    words = (row for row in np.flatnonzero(~gaps) if not _is_number(labels[row]))
    row = next(words, int(np.argmin(gaps)))
    raise ValueError(
        f"Column {column.name!r} must hold numbers, but holds text or categories ({labels[row]!r} in row {row}). "
        "Convert it, or fit FastSVDD or DeepSVDD with it as a category."
    )


def _labels(column: nw.Series[Any]) -> list[str]:
    """Values as text. 3.0 is written as 3, since one empty cell turns a pandas column of integers into floats."""
    return [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in column.to_list()]


def _codes(column: nw.Series[Any], known: list[str]) -> np.ndarray:
    code_of = {label: code for code, label in enumerate(known)}
    gaps = column.is_null().to_numpy()
    present = column.filter(~gaps) if gaps.any() else column
    distinct = present.unique()
    by_value = dict(zip(distinct.to_list(), (code_of.get(label, UNSEEN) for label in _labels(distinct)), strict=True))
    codes = np.full(len(column), np.nan)
    codes[~gaps] = np.fromiter(map(by_value.__getitem__, present.to_list()), np.float64, len(present))
    return codes


def _is_number(label: str) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True


def _require_few(name: str | int, values: list[str], most: int) -> None:
    if len(values) <= most:
        return
    words = [value for value in values if not _is_number(value)]
    if len(words) < len(values) / 2:
        stray = f", and also {words[0]!r}" if words else ""
        raise ValueError(f"Column {name!r} holds numbers written as text{stray}. Convert it to numbers.")
    raise ValueError(
        f"Column {name!r} has more than {most} different values (such as {words[0]!r}), so it is free text, dates or "
        "identifiers, and not a category. Drop it, or group its values."
    )
