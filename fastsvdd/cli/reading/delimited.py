"""CSV and its relatives."""

import bz2
import csv
import gzip
import io
import lzma
import re
import sys
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv

from fastsvdd.cli.reading.cells import Numbers
from fastsvdd.cli.reading.grid import batch_of, table_in
from fastsvdd.cli.reading.source import Batch, Source

_FIRST_CHARACTERS, _BLOCK_CHARACTERS = 1 << 17, 1 << 23
_LONGEST_LINE = 1 << 24


def read_delimited(path: str, encoding: str, separator: str | None, decimal: str | None) -> Source:
    name = "standard input" if path == "-" else path
    blocks = _blocks(path, name, encoding)
    first = next(blocks, "")
    if "\0" in first:
        raise ValueError(f"{name} is not text in {encoding}. If it is UTF-16, pass --encoding utf-16.")
    separator = _separator_in(first) if separator is None else separator.replace("\\t", "\t")
    if len(separator) != 1:
        raise ValueError(f"--separator must be one character, but is {separator!r}.")
    numbers = Numbers(decimal, "," if separator == ";" else None)
    return table_in(name, _batches(name, first, blocks, separator), "line", numbers)


def _only_member(path: str) -> Any:
    archive = zipfile.ZipFile(path)
    members = [name for name in archive.namelist() if not name.startswith("__MACOSX") and not name.endswith("/")]
    if len(members) != 1:
        raise ValueError(f"{path} holds {len(members)} files. Unpack the one to read.")
    return archive.open(members[0])


_OPENERS: dict[str, Callable[[str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
}


def _blocks(path: str, name: str, encoding: str) -> Iterator[str]:
    """The text in pieces that end where a row does."""
    try:
        opener = _OPENERS.get(Path(path).suffix.lower(), lambda path: Path(path).open("rb"))  # noqa: SIM115
        with io.TextIOWrapper(sys.stdin.buffer if path == "-" else opener(path), encoding) as text:
            block = text.read(_FIRST_CHARACTERS) + "".join(text.readline(_LONGEST_LINE) for _ in range(50))
            while block:
                ends: list[str] = []
                quotes = block.count('"')
                while len(ends) < 1000 and (not ends or quotes % 2) and (line := text.readline(_LONGEST_LINE)):
                    if len(line) == _LONGEST_LINE:
                        raise ValueError(f"{name} has a line of more than {_LONGEST_LINE:,} characters.")
                    ends.append(line)
                    quotes += line.count('"')
                yield block + "".join(ends)
                block = text.read(_BLOCK_CHARACTERS)
    except UnicodeError as error:
        raise ValueError(
            f"{name} is not text in {encoding.removesuffix('-sig')}. Pass its encoding, "
            "such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (LookupError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile) as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


def _separator_in(text: str) -> str:
    lines = [line for line in re.sub(r'"[^"]*"', "x", text).splitlines() if line.strip()][-200:]
    # Beside tabs or semicolons, a comma between digits is a decimal mark. It would make more columns, and so win.
    if sum(";" in line or "\t" in line for line in lines) > 0.9 * len(lines):
        lines = [
            re.sub(r"(?<=\d),(?=\d)", ".", line) if re.search(r"\d[;\t]|[;\t]-?\d", line) else line for line in lines
        ]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as sample, duckdb.connect() as database:
        sample.write("\n".join(lines[len(lines) // 4 :]))
        sample.flush()
        try:
            query = (
                "SELECT Delimiter FROM sniff_csv(?, ignore_errors = true, all_varchar = true, max_line_size = 20000000)"
            )
            return str(database.execute(query, [sample.name]).fetchall()[0][0])
        except duckdb.Error:
            return ","


def _batches(name: str, first: str, blocks: Iterator[str], separator: str) -> Iterator[Batch]:
    rows, lines = _split(name, first, separator, 0)
    usual = Counter(len(row) for row in reversed(rows) if any(row)).most_common(1)
    if not usual:
        return
    width = usual[0][0]
    # Lines may end in a separator that the header lacks, or the other way round.
    fewest = max(len("".join("x" if cell else " " for cell in row).rstrip()) for row in rows if len(row) == width)
    yield batch_of(rows, lines, width, fewest)
    before = first.count("\n")
    for block in blocks:
        count = block.count("\n") + (not block.endswith("\n"))
        columns = _split_quickly(block, separator, width)
        if columns and len(columns[0]) == count:
            yield Batch.numbered(columns, before)
        else:  # Some rows are uneven, or span lines.
            yield batch_of(*_split(name, block, separator, before), width, fewest)
        before += count


def _split(name: str, text: str, separator: str, before: int) -> tuple[list[list[str]], np.ndarray]:
    csv.field_size_limit(_LONGEST_LINE)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    rows, ends = [], [0]
    try:
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {before + ends[-1] + 1}: a quotation mark is out of place ({error})."
        ) from error
    return rows, before + 1 + np.array(ends[:-1], np.int64)


def _split_quickly(text: str, separator: str, width: int) -> list[pa.Array] | None:
    names, data = [str(at) for at in range(width)], text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) // 2 + 1),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False, newlines_in_values='"' in text),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns]
