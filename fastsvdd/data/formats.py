"""Finds the files that paths stand for, and opens each with its format's reader. The shortest readers are here too."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from fastsvdd.data.cells import to_arrow
from fastsvdd.data.delimited import LONGEST_LINE, read_delimited
from fastsvdd.data.images import FOREIGN_SUFFIXES, images_in, printable, visible_files
from fastsvdd.data.images import SUFFIXES as IMAGE_SUFFIXES
from fastsvdd.data.schema import Schema, listed, name_key
from fastsvdd.data.sources import Batch, Source, source_of
from fastsvdd.data.text import UNPACKERS, is_pipe, pieces_of
from fastsvdd.runtime.reporting import warn

_SHEETS, _PARQUET, _ARRAYS = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq"), (".npy", ".npz")
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", *_SHEETS, *_PARQUET, *_ARRAYS, *UNPACKERS)
_BATCH_VALUES = 1 << 19
_IMAGES_AT_ONCE = 64
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Files:
    """Files and folders, with whatever the user has said of how they are written. The path "-" is standard input."""

    given: Sequence[str | os.PathLike[str]]
    encoding: str = "utf-8-sig"
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    sheet: str | None = None

    @cached_property
    def paths(self) -> list[str]:
        """Each path, or the tables below it in the order of their paths. A folder of images stays as it is."""
        found = ((_tables_in(Path(path)) if Path(path).is_dir() else []) or [os.fspath(path)] for path in self.given)
        return list(chain(*found))

    def expected_rows(self) -> int:
        """About how many rows the Parquet and plain CSV files among them hold."""
        total = 0
        for path in filter(Path.is_file, map(Path, self.paths)):
            if path.suffix.lower() in _PARQUET:
                import pyarrow.parquet

                with suppress(pa.ArrowException):  # Reading it will say what is wrong.
                    total += pyarrow.parquet.read_metadata(path).num_rows
            elif path.suffix.lower() in (".csv", ".tsv"):
                with path.open("rb") as file:
                    top = file.read(_BATCH_VALUES)
                total += path.stat().st_size * top.count(b"\n") // (len(top) or 1)
        return total

    def open(self, path: str, usual: Schema, live: bool = False) -> Source:
        """Opens one of the ``paths``. With ``live``, a pipe's rows are handed on as they come."""
        suffix = Path(path).suffix.lower()
        try:
            if Path(path).is_dir() or suffix in IMAGE_SUFFIXES:
                source = _read_images(path)
            elif suffix in _SHEETS:
                from fastsvdd.data.sheets import read_sheet

                source = read_sheet(path, self.sheet, self.header, self.decimal, usual)
            elif suffix in (*_PARQUET, *_ARRAYS):
                source = _read_parquet(path) if suffix in _PARQUET else _read_arrays(path)
            else:
                source = self._read_text(path, usual, live and is_pipe(path))
        except (zipfile.BadZipFile, pa.ArrowInvalid, KeyError, SyntaxError, EOFError) as error:
            raise ValueError(f"{path} is not a whole {suffix} file: {error}") from error
        source.decimal, source.lengths = source.decimal or self.decimal, usual.list_lengths
        return source

    def _read_text(self, path: str, usual: Schema, live: bool) -> Source:
        name = "standard input" if path == "-" else path
        pieces = pieces_of(path, name, self.encoding, live)
        first = next(filter(None, pieces), "")
        if path.lower().endswith(_JSON) or re.match(r'\s*(\[\s*)?\{\s*"', first):
            if live and first.lstrip().startswith("{") and usual.accepts.logs:
                return _follow_json(name, chain([first], pieces), usual)
            return _read_json(name, first + "".join(pieces))
        source = read_delimited(name, chain([first], pieces), self.separator, self.header, usual, live)
        source.is_live = live
        return source


def _tables_in(folder: Path) -> list[str]:
    """The list is empty if there are more images, as there are beside a list of labels."""
    files = sorted(visible_files(folder))
    # Writers keep their markers, logs and unfinished parts under such names.
    aside = {path for path in files if any(part.startswith(("_", "~$")) for part in path.relative_to(folder).parts)}
    tables = [str(path) for path in files if path.suffix.lower() in _TABLES and path not in aside]
    if len(tables) < sum(path.suffix.lower() in IMAGE_SUFFIXES | FOREIGN_SUFFIXES for path in files):
        return []
    if not tables:
        raise ValueError(f"{folder} holds neither images nor tables ({', '.join(_TABLES)}).")
    # Of those that are set aside only tables are named, and of the others all but tables and models.
    if others := [printable(p) for p in files if (p.suffix.lower() in _TABLES) == (p in aside) and p.suffix != ".svdd"]:
        warn(f"Files that are not read, unless you name them as DATA: {listed(others)}.")
    return tables


def _read_json(name: str, text: str) -> Source:
    """An object on each line, or one list of objects."""
    import pyarrow.json

    def parsed(times: list[str]) -> pa.Table:
        """Arrow would drop the offsets of the ``times``, so they stay text."""
        kinds = pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(times, pa.large_string())))
        return pyarrow.json.read_json(
            pa.py_buffer(text.encode()), pyarrow.json.ReadOptions(block_size=LONGEST_LINE), kinds
        )

    try:
        table = parsed([])
        if times := [column.name for column in table.schema if pa.types.is_timestamp(column.type)]:
            table = parsed(times).select(table.column_names)
        if len({*map(name_key, table.column_names)}) < table.num_columns:
            raise pa.ArrowInvalid
    except pa.ArrowInvalid:  # Arrow takes no list, no column of several types, and no name in several spellings.
        try:
            lines = [text] if text.lstrip().startswith("[") else filter(str.strip, text.split("\n"))
            table = [
                dict(row) for each in map(json.loads, lines) for row in (each if isinstance(each, list) else [each])
            ]
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} cannot be read as JSON with an object for each row: {error}") from error
    if not len(table) or not (source := source_of(table, Schema())).header:
        raise ValueError(f"{name} is empty.")
    return Source(name, source.header, iter([Batch.numbered(list(source.first.columns))]))


def _follow_json(name: str, pieces: Iterator[str], usual: Schema) -> Source:
    """A live log of JSON lines. It has the training table's columns, of which any line may lack some."""
    header = [field.name for field in usual.fields] + [*usual.long_columns]

    def batches(before: int = 0) -> Iterator[Batch]:
        for piece in filter(None, pieces):
            rows = [_object_in(line) for line in piece.split("\n")[:-1]]
            batch = Batch.numbered([to_arrow([row.get(name_key(key)) for row in rows]) for key in header], before)
            batch.broken[:], before = [not row for row in rows], before + len(rows)
            yield batch

    return Source(name, header, batches(), "line", is_live=True)


def _object_in(line: str) -> dict[str, Any]:
    try:
        return {name_key(key): value for key, value in json.loads(line).items()}
    except (ValueError, AttributeError):
        return {}


def _read_parquet(path: str) -> Source:
    """Folders such as ``plant=north`` on its path add a column each, as a partitioned table means them to."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)  # Or it reads whole row groups.
    names = ["" if name.startswith("__index_level_") else name for name in file.schema_arrow.names]
    if not file.metadata.num_rows or not names:
        raise ValueError(f"{path} has no rows.")
    folders = (unquote(folder).partition("=") for folder in Path(path).parts[:-1])
    keys = {key: value for key, _, value in folders if value and key not in names}

    values = [pa.scalar(None if value == _NO_PARTITION else value, pa.large_string()) for value in keys.values()]
    parts = (
        [*map(to_arrow, part.columns), *(pa.repeat(value, len(part)) for value in values)]
        for part in file.iter_batches(max(1, _BATCH_VALUES // len(names)))
    )
    return Source(path, [*names, *keys], _numbered(parts))


def _numbered(parts: Iterable[list[pa.Array]]) -> Iterator[Batch]:
    before = 0
    for columns in parts:
        yield Batch.numbered(columns, before)
        before += len(columns[0])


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
    size = max(1, _BATCH_VALUES * len(data) // data.size)

    parts = (
        [
            pa.array(column[first : first + size].astype(column.dtype.newbyteorder("=")), from_pandas=True)
            for column in columns
        ]
        for first in range(0, len(data), size)
    )
    header = [*([""] * (len(columns) - len(beside)) if data.ndim < 3 else ["index"]), *beside]
    return Source(path, header, _numbered(parts), beside=len(beside), stack=data if data.ndim > 2 else None)


def _read_images(path: str) -> Source:
    """Each image is a row, whose one column is its path below the folder."""
    photographs, folder = images_in(path), Path(path) if Path(path).is_dir() else Path(path).parent
    names = pa.array([printable(Path(each).relative_to(folder)) for each in photographs], pa.large_string())
    parts = ([names[first : first + _IMAGES_AT_ONCE]] for first in range(0, len(names), _IMAGES_AT_ONCE))
    return Source(path, ["file"], _numbered(parts), "image", stack=photographs)
