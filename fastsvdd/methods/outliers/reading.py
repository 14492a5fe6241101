"""Reads a table as it comes into the columns that ``Table.of`` takes."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from fastsvdd.data import cells, roles
from fastsvdd.data.categories import GAP_WORDS, key_of
from fastsvdd.data.roles import Role
from fastsvdd.data.rows import read_array
from fastsvdd.data.schema import Column
from fastsvdd.methods.outliers.columns import in_threads


def read_columns(X: Any) -> tuple[list[Column], dict[Any, str]]:
    """The columns of numbers, categories and times, and the roles of all columns."""
    columns = [
        (name if part_name == str(name) else part_name, part)
        for name, column in _arrow_columns(X)
        for part_name, part in roles.spread(str(name), column)
    ]
    mark = cells.decimal_mark(column for _, column in columns) or "."
    found = in_threads(lambda each: roles.role_of(str(each[0]), each[1], mark), columns, _length(columns))
    return convert_columns([(name, column, role) for (name, column), role in zip(columns, found, strict=True)], mark)


def convert_columns(columns: list[tuple[Any, pa.Array, Role]], mark: str) -> tuple[list[Column], dict[Any, str]]:
    def convert(name: Any, written: pa.Array, role: Role) -> Column | None:
        if role.kind == roles.NUMBER:
            values, words = cells.read_numbers(written, mark, role.unit)
            texts = {row: written[row].as_py() for row in np.flatnonzero(words).tolist()}
            return Column(name, role.kind, values, words=texts, is_duration=pa.types.is_duration(written.type))
        if role.kind == roles.TIME:
            return Column(name, role.kind, cells.TimeReader().read(written))
        return _category(name, written) if role.kind == roles.CATEGORY else None

    found = in_threads(lambda each: convert(*each), columns, _length(columns))
    return [column for column in found if column], {name: role.kind for name, _, role in columns}


def _category(name: Any, written: pa.Array) -> Column:
    spellings = cells.as_text(written).fill_null("").dictionary_encode()
    labels = ["" if key_of(label) in GAP_WORDS else label.strip() for label in spellings.dictionary.to_pylist()]
    _, firsts, keys = np.unique(np.array([key_of(label) for label in labels], object), True, True)
    codes = np.where(np.array(labels, object) == "", np.nan, keys)[spellings.indices.to_numpy()]
    return Column(name, roles.CATEGORY, codes, [labels[at] for at in firsts])


def _length(columns: list[Any]) -> int:
    return len(columns[0][1]) if columns else 0


def _arrow_columns(X: Any) -> list[tuple[Any, pa.Array]]:
    """Each column of a frame, an Arrow table or a matrix, with its name or position."""
    if nw.dependencies.is_pandas_dataframe(X):
        return [(name, _from_python(column)) for name, column in X.items()]
    if nw.dependencies.is_polars_dataframe(X):
        X = X.to_arrow()
    if isinstance(X, pa.Table):
        return [(name, column.combine_chunks()) for name, column in zip(X.column_names, X.columns, strict=True)]
    if isinstance(X, np.ndarray) and X.dtype.kind in "OU" and X.ndim == 2:
        return list(enumerate(map(_from_python, X.T)))
    values = read_array(X).host()
    if values.ndim not in (1, 2):
        raise ValueError(f"X must be a table of rows and columns, but has shape {values.shape}.")
    values = values if values.ndim == 2 else values[:, None]
    by_column = np.empty(values.shape[::-1], values.dtype)
    blocks = (slice(first, first + 4096) for first in range(0, len(values), 4096))  # These fit the cache.
    in_threads(lambda rows: np.copyto(by_column[:, rows], values[rows].T), blocks, len(values))
    return [(at, pa.array(column)) for at, column in enumerate(by_column)]


def _from_python(values: Any) -> pa.Array:
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Numbers and words are mixed.
        column = pa.array([str(value) for value in values])
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
