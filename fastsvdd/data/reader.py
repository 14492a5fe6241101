"""The one way in: turns whatever a caller passes as ``X`` into rows. Only tables and paths make it import pyarrow."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.batches import Batches, Reservoir, gathered
from fastsvdd.data.images import SUFFIXES, ImageRows, images_in, names_photographs
from fastsvdd.data.rows import FEW, ArrayRows, Rows, SparseRows, as_floats, is_frame, is_sparse, joined_rows, read_array
from fastsvdd.data.schema import (
    CLOCK,
    EMPTY,
    MACHINE,
    Accepts,
    Field,
    Schema,
    is_counter,
    listed,
    name_key,
    require_known_layout,
)
from fastsvdd.runtime.array_ops import CHUNK_VALUES
from fastsvdd.runtime.distributed import Group
from fastsvdd.runtime.native import is_tensor
from fastsvdd.runtime.parameters import require_integer
from fastsvdd.runtime.reporting import warn

_NUMBERS = Schema("sliding_windows", accepts=Accepts(categories=False))


class Read(NamedTuple):
    """Training data that is already read. ``fit`` takes it as ``X``."""

    schema: Schema
    rows: Any  # `Rows`, or for a series a `Log` for each run.


class NamedWindows(np.ndarray):
    """An array that remembers its channels' names, as long as it is cut along its first two axes alone."""

    columns: list[str] | None = None

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        keys = key if isinstance(key, tuple) else (key,)
        if isinstance(part, NamedWindows) and len(keys) < part.ndim == 3 and not any(each is ... for each in keys):
            part.columns = self.columns
        return part


def tables_in(X: Any) -> Any:
    """The frames, records, dicts or paths that ``X`` stands for. Plain arrays and lists of images stand for none."""
    if type(X) is Batches:
        return X.items if X.are_tables else []
    if isinstance(X, np.ndarray):
        return [X] if X.dtype.names else []
    first = X[0] if isinstance(X, list | tuple) and X else X
    if (isinstance(first, Mapping) and not is_sparse(first)) or is_frame(X) or isinstance(X, str | os.PathLike):
        return [X]
    is_path = isinstance(first, str | os.PathLike) and os.path.isfile(first)  # noqa: PTH113  Path raises on long text.
    return list(X) if is_path and Path(first).suffix.lower() not in (*SUFFIXES, "") else []


def names_of(X: Any) -> list[str] | None:
    """A frame's column names, or those of its windows. It is None if none is text, as in a frame made from an array."""
    columns: Any = X.column_names if hasattr(type(X), "column_names") else getattr(X, "columns", None)
    names = columns.tolist() if hasattr(columns, "tolist") else columns or []
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else None


def learn_schema(
    blank: Schema, X: Any, ranks: Group, columns: Any = None, reservoir: Reservoir | None = None
) -> tuple[Schema, Rows]:
    """Completes a schema that has only an owner and what it accepts. Also returns this rank's rows.

    Tables and batches pass through the ``reservoir`` a piece at a time. Their first piece decides the columns' roles.
    """
    owner, accepts, table, expected = blank.owner, blank.accepts, None, 0
    later: Any
    if isinstance(X, Read):
        return replace(
            X.schema, owner=owner, row_shape=X.rows.shape[1:], accepts=replace(accepts, categories=True)
        ), X.rows
    given = X = gathered(_own_share(X, ranks), 4 if accepts.any_size else 1, lazily=True)
    if type(X) is Batches and not X.are_tables:
        later, expected = X.pieces(X.items), len(X.indices)
        X = np.concatenate([*later]) if accepts.any_size else next(later, X.first)
    if not accepts.any_size and (items := tables_in(X)):
        from fastsvdd.data.formats import Files
        from fastsvdd.data.tables import Choices, Table

        if columns is not None or not is_frame(X):  # Only with a plain frame is there a scikit-learn to follow.
            blank = replace(blank, accepts=replace(accepts, categories=True))
        if isinstance(items, list) and isinstance(items[0], str | os.PathLike):
            items = [Files(items)]
            expected = items[0].expected_rows()
        table = next(later := Table.pieces(items, blank))
        if accepts.sequences_and_images and table.stack is not None:
            X, table = table.stack, None
    if columns is not None and table is None and length_hint(X, 1):
        raise TypeError("columns= names the columns of a table, so X must be a frame, dicts or the path of a table.")
    if not isinstance(X, Rows) and (
        accepts.any_size or (accepts.sequences_and_images and table is None and names_photographs(X))
    ):
        X = ImageRows.for_training(X, accepts.any_size)
    if isinstance(X, ImageRows):  # The first rank's photographs decide how all are read.
        row_shape, levels = ranks.gather((X.row_shape, X.levels))[0]
        return replace(blank, row_shape=row_shape, levels=levels), replace(X, row_shape=row_shape, levels=levels)

    shape: tuple[int, ...]
    if table is not None:
        shape, own = (len(table), len(table.first.header)), table.learn(blank, Choices(chosen_columns(columns)))
    else:
        rows, names = _rows_of(X, blank), names_of(X)
        shape = rows.shape
        own = replace(blank, row_shape=shape[1:], fields=tuple(map(Field, names or ())), has_header=bool(names) or None)
    if shape[:1] != (0,):
        require_known_layout(owner, shape, not (accepts.sequences_and_images or isinstance(X, Rows)))
    if not (schemas := [schema for count, schema in ranks.gather((shape[0], own)) if count]):
        raise ValueError(f"X has no rows (0 sample(s), shape={shape}): there is nothing to fit.")
    schema = _merged(schemas)
    pieces: Any = ()
    if not shape[0]:
        rows = ArrayRows(np.empty((0, *schema.row_shape)))
    elif table is None:
        _warn_of_counters(schema, rows)
        if type(given) is Batches:
            pieces = ((schema, values, None) for values in chain([X], later))
    elif (
        is_frame(X)
        and names_of(X) == schema.names
        and len(X) == len(table)
        and (values := _plain_numbers(schema, X)) is not None
    ):
        rows = ArrayRows(as_floats(values))  # A frame has its columns together, and a fit reads rows.
    else:
        pieces = ((each, values, None) for _, each, values in table.continued(later, schema))
    schema, sampled = (reservoir or Reservoir()).fill(schema, pieces, ranks, expected)
    if pieces and table is None:
        sampled.batches, sampled.dtype = given, np.asarray(given.first).dtype
    own, schema = schema, _merged(ranks.gather(schema))
    for at, labels in own.categories.items():  # Each rank has numbered the categories of its later pieces by itself.
        if labels != schema.categories[at]:
            column, codes = sampled.values[:, at], [schema.categories[at].code(label, False) for label in labels]
            column[column >= 0] = np.take(codes, column[column >= 0].astype(int))
    warn_of_left_out(schema)
    return schema, rows if sampled is None else sampled


def _own_share(X: Any, ranks: Group) -> Any:
    """If all ranks were given the same files, this one's part of them. Otherwise ``X`` is its own already."""
    if ranks.size == 1:
        return X
    from fastsvdd.data.formats import Files

    paths = []
    if isinstance(items := tables_in(X), list) and items and isinstance(items[0], str | os.PathLike):
        paths = Files(items).paths
        paths = images_in(X) if Path(paths[0]).is_dir() else paths
    files = [(path, Path(path).stat().st_size) for path in paths]
    if ranks.gather(files) != [files] * ranks.size or not paths:
        return X
    return np.array_split(paths, ranks.size)[ranks.rank].tolist()


def chosen_columns(columns: Any) -> Sequence[Any]:
    """The names in ``fit``'s ``columns``."""
    names = [] if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if columns is not None and not names:
        raise ValueError("columns must name at least one column.")
    return names


def warn_of_left_out(schema: Schema, known: Iterable[str] = ()) -> None:
    expected = (*known, *(f"({role})" for role in ("not chosen", CLOCK, MACHINE)))
    if names := [name for name in schema.left_out if not name.endswith(expected)]:
        warn(f"{schema.owner} leaves out {listed(names)}. To choose the columns yourself, pass columns=[...] to fit.")


def read_rows(schema: Schema, X: Any) -> Rows:
    """The rows of new data, which must have the columns that the model uses."""
    if isinstance(X, Rows):
        schema.require_shape(X.shape)
        return X
    if type(X) is not np.ndarray or X.dtype.names or len(schema.row_shape) == 3:
        if len(schema.row_shape) == 3 and (schema.reads_photographs or names_photographs(X)):
            return read_rows(schema, ImageRows.of(X, schema.row_shape, schema.levels))
        if items := tables_in(X):
            return _rows_of_tables(schema, X, items)
        if type(X) is Batches:
            X = np.vstack(X.items)
        elif (batches := gathered(X)) is not X:
            return read_rows(schema, batches)
    if schema.categories:
        names = ", ".join(map(schema.describe, schema.categories))
        raise TypeError(f"The model has categories ({names}), so X must be a pandas, polars or Arrow table, or dicts.")
    rows = _rows_of(X, schema)
    if rows.shape[1:] == (len(schema.fields),) != schema.row_shape:  # It also has the columns that were left out.
        positions = list(map(schema.fields.index, schema.features))
        rows = ArrayRows(rows.host()[:, positions])
        rows.origin = list(schema.fields), positions
    _compare_names(schema, X.columns if type(X) is NamedWindows else None, must_match=True)
    schema.require_shape(rows.shape)
    return rows


def with_categories_of(schema: Schema, X: Any) -> Schema:
    """The schema with the new values of ``X`` after each column's known categories. It warns of new columns."""
    if not schema.accepts.categories or not (items := tables_in(X)):
        return schema
    from fastsvdd.data.tables import Table

    extended = Table.read(items, schema).extended(schema)
    warn_of_left_out(extended, schema.left_out)
    return extended


def sliding_windows(X: Any, length: int) -> Any:
    """Every run of ``length`` rows of a series, as an N×T×C view of it. Window i ends at row i + length − 1.

    ``X`` has a row for each time and a column for each channel, or one dimension for a single channel. The
    windows of a frame keep its column names, which a model then checks.

    >>> sliding_windows(np.arange(4.0), 3)[:, :, 0]
    array([[0., 1., 2.],
           [1., 2., 3.]])
    """
    series: Any = (
        X if is_tensor(X) else np.asarray(X) if not is_frame(X) else learn_schema(_NUMBERS, X, Group())[1].host()
    )
    if series.ndim not in (1, 2):
        raise ValueError(f"A series must have a row for each time, but X has shape {tuple(series.shape)}.")
    require_integer("length", length, 1)
    if length > len(series):
        raise ValueError(f"A window of {length} rows does not fit in a series of {len(series)}.")
    series = series[:, None] if series.ndim == 1 else series
    if is_tensor(series):
        return series.unfold(0, length, 1).transpose(1, 2)
    windows = np.lib.stride_tricks.sliding_window_view(series, length, axis=0).swapaxes(1, 2)
    if not is_frame(X):
        return windows
    named = windows.view(NamedWindows)
    named.columns = names_of(X)
    return named


def _rows_of_tables(schema: Schema, X: Any, items: list[Any]) -> Rows:
    if is_frame(X):
        _compare_names(schema, names := names_of(X), must_match=not schema.accepts.categories)
        if not (len(X) and schema.accepts.categories and len(schema.row_shape) == 1):
            schema.require_shape(X.shape)
        if names == schema.names and (values := _plain_numbers(schema, X)) is not None:
            return ArrayRows(values)
    from fastsvdd.data.table_reader import TableReader, summary_in
    from fastsvdd.data.tables import Table

    table = Table.read(items, schema)
    if table.stack is not None:
        return read_rows(schema, table.stack)
    readers = [TableReader(schema, source, strict=not schema.accepts.gaps) for source, _ in table.parts]
    table.require_whole_rows()
    parts = []
    for reader, (source, batch) in zip(readers, table.parts, strict=True):
        parts.append(reader.values(batch))
        if source.is_file and (summary := summary_in(source, batch, parts[-1], schema.categories.values())):
            warn(f"{summary} It gets a score all the same.")
    rows = ArrayRows(joined_rows(parts))
    rows.origin = table.first.header, list(map(table.first.whole_of, readers[0].positions))
    schema.require_shape(rows.shape)
    return rows


def _plain_numbers(schema: Schema, X: Any) -> np.ndarray | None:
    """A pandas or polars frame in one step, if it holds just the model's numbers. That is far quicker."""
    if schema.categories or not hasattr(X, "to_numpy"):
        return None
    if schema.names is None and any(
        str(name) != field.name for name, field in zip(X.columns, schema.fields, strict=False)
    ):
        return None
    if X.shape[1] != schema.channels + (schema.spare_column and X.shape[1] > schema.channels):
        return None
    if not hasattr(X, "iloc") and not all(kind.is_numeric() for kind in X.dtypes):
        return None
    values = X.to_numpy()
    return values if values.dtype.kind in "fiub" else None


def _rows_of(X: Any, schema: Schema) -> Rows:
    rows = read_array(X)
    if isinstance(rows, SparseRows) and not schema.accepts.sparse:
        raise TypeError(f"{schema.owner} does not take sparse input. Pass X.toarray(), or use a kernel method.")
    return rows


def _merged(schemas: list[Schema]) -> Schema:
    """One schema for all ranks. The first on which a column is not empty decides its role, and all add categories."""
    first, *others = schemas
    for other in others:
        names = [[field.name for field in each.fields] or each.row_shape for each in (first, other)]
        if names[0] != names[1] and not (first.has_header and other.has_header):
            raise ValueError(f"The processes' columns differ: {names[0]} and {names[1]}.")
        if first.fields and len(first.row_shape) == 1:
            theirs = {name_key(field.name): field for field in other.fields}
            first = first.with_fields(
                its._replace(name=own.name)
                if own.role == EMPTY
                else own._replace(labels=own.labels.extended(its.labels, first.accepts.gaps))
                for own in first.fields
                for its in [theirs.get(name_key(own.name), own)]
            ).with_later_columns(field.name for field in other.fields)
    return first


def _warn_of_counters(schema: Schema, rows: Rows) -> None:
    """An array's columns get no roles, so a counter among them is learned."""
    if len(rows.shape) != 2 or isinstance(rows, SparseRows) or not schema.accepts.categories:
        return
    glance = rows.host(np.arange(FEW) * (len(rows) - 1) // (FEW - 1))
    rising = np.flatnonzero((glance[1:] > glance[:-1]).sum(axis=0) > FEW * 3 // 4).tolist()
    first_rows = rows.host(slice(CHUNK_VALUES // rows.width + FEW)) if rising else glance
    for column in rising:
        if is_counter(first_rows[:, column].astype(np.float64)):
            warn(
                f"X's {schema.describe(column)} only counts upward, like an identifier or a time. Later rows will lie "
                "beyond its training range and raise false alarms. Drop it, unless the rows are merely sorted by it."
            )


def _compare_names(schema: Schema, names: list[str] | None, must_match: bool) -> None:
    if names == schema.names:
        return
    # These are scikit-learn's words, so that callers' filters for its warnings apply.
    if names is None:
        warn(f"X does not have valid feature names, but {schema.owner} was fitted with feature names")
    elif schema.names is None:
        warn(f"X has feature names, but {schema.owner} was fitted without feature names")
    elif must_match:
        raise ValueError(
            f"X's columns differ from those at fit: it has {listed(names)}, where training had {listed(schema.names)}. "
            "Pass X[list(model.feature_names_in_)]."
        )
