"""Chooses a file's reader by its suffix, and holds the readers that are a few lines over a library."""

import zipfile
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd.cli import say
from fastsvdd.cli.reading.cells import Numbers
from fastsvdd.cli.reading.delimited import read_delimited
from fastsvdd.cli.reading.grid import batch_of, table_in
from fastsvdd.cli.reading.images import read_images
from fastsvdd.cli.reading.source import BATCH_VALUES, Batch, Source, listed


def read_source(options: Namespace, row_shape: tuple[int, ...] | None = None) -> Source:
    """``row_shape`` is what a model expects. Images are resized to it."""
    path: str = options.data
    suffix = Path(path).suffix.lower()
    if Path(path).is_dir():
        return read_images(path, row_shape)
    if suffix in (".xls", ".ods"):
        raise ValueError(f"{path} is in a format that fastsvdd does not read. Save it as .xlsx or .csv.")
    try:
        if suffix in (".xlsx", ".xlsm"):
            return table_in(path, _sheet_batches(path, options.sheet), "row", Numbers(options.decimal))
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, Numbers(options.decimal))
        if suffix in (".npy", ".npz"):
            return _read_arrays(path)
    except (zipfile.BadZipFile, pa.ArrowInvalid, KeyError, SyntaxError, EOFError) as error:
        raise ValueError(f"{path} is not a whole {suffix} file: {error}") from error
    return read_delimited(path, options.encoding, options.separator, options.decimal)


def _sheet_batches(path: str, name: str | None) -> Iterator[Batch]:
    import openpyxl

    book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    if name is not None and name not in book.sheetnames:
        raise ValueError(f"{path} has no sheet {name!r}. It has {listed(book.sheetnames)}.")
    sheet = book.worksheets[0] if name is None else book[name]
    if name is None and len(book.worksheets) > 1:
        say(f"Reading the sheet {sheet.title!r}. --sheet chooses another.")
    sheet.reset_dimensions()  # Some programs record them wrongly.
    rows = (["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True))
    before = width = 0
    while part := list(islice(rows, 10_000)):
        width = width or max(map(len, part))
        yield batch_of(part, range(before + 1, before + 1 + len(part)), width, 0)
        before += len(part)
    book.close()


def _read_parquet(path: str, numbers: Numbers) -> Source:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, pre_buffer=False)
    names = ["" if name.startswith("__index_level_") else name for name in file.schema_arrow.names]
    if not file.metadata.num_rows or not names:
        raise ValueError(f"{path} has no rows.")

    def batches() -> Iterator[Batch]:
        before = 0
        for part in file.iter_batches(max(1, BATCH_VALUES // len(names))):
            columns = [
                column.dictionary_decode() if pa.types.is_dictionary(column.type) else column for column in part.columns
            ]
            yield Batch.numbered(
                [column.cast(pa.large_string()) if column.type == pa.string() else column for column in columns], before
            )
            before += len(part)

    return Source(path, names, batches(), numbers=numbers)


def _read_arrays(path: str) -> Source:
    """An .npz holds the data as its only array of several dimensions or as X. Its other vectors become columns."""
    try:
        loaded: Any = np.load(path, mmap_mode="r")
        arrays = {"X": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or holds Python objects and not plain arrays.") from error
    candidates = (
        [name for name in arrays if name.lower() == "x"]
        or [name for name in arrays if arrays[name].ndim > 1]
        or [*arrays]
    )
    if len(candidates) != 1:
        raise ValueError(f"{path} holds the arrays {listed(candidates)}. Name the one to read X.")
    data = arrays.pop(candidates[0])
    if data.dtype.kind not in "fiub" or not data.ndim or not data.size:
        raise ValueError(f"{path} must hold rows of numbers, but holds {data.dtype} with shape {data.shape}.")
    beside = {name: values for name, values in arrays.items() if values.shape == (len(data),)}
    columns = [*(data.reshape(len(data), -1).T if data.ndim < 3 else [np.arange(len(data))]), *beside.values()]
    size = max(1, BATCH_VALUES * len(data) // data.size)

    def part(column: np.ndarray, first: int) -> pa.Array:
        return pa.array(column[first : first + size].astype(column.dtype.newbyteorder("=")), from_pandas=True)

    batches = (
        Batch.numbered([part(column, first) for column in columns], first) for first in range(0, len(data), size)
    )
    header = [*([""] * (len(columns) - len(beside)) if data.ndim < 3 else ["index"]), *beside]
    return Source(path, header, batches, beside=len(beside), stack=data if data.ndim > 2 else None)
