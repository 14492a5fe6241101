"""Excel workbooks. A cell that holds a number stays that number, however the text around it is spelled."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd.cli import say
from fastsvdd.data.cells import decimal_mark
from fastsvdd.data.header import TOP_ROWS, find_header
from fastsvdd.data.sources import Batch, Layout, Source, listed

# Reading a sheet row by row, as a large one must be read, shows neither of these.
_MERGED = re.compile(rb'<mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_NO_VALUE = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b[^>]*?(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')


def read_sheet(path: str, name: str | None, header: bool | None, decimal: str | None, usual: Layout) -> Source:
    grid = _grid(path, name)
    lines = [at + 1 for at, row in enumerate(grid) if any(cell is not None for cell in row)]
    if not lines:
        raise ValueError(f"{path} is empty.")
    columns = [column for column in zip(*(grid[line - 1] for line in lines), strict=True) if set(column) != {None}]
    top = Batch.numbered([_as_text(column[:TOP_ROWS], ".") for column in columns], 0)
    names, start = find_header(path, top, header, usual)
    if start == len(lines):
        raise ValueError(f"{path} has a header but no rows.")
    columns = [column[start:] for column in columns]
    texts = (pa.array([cell for cell in column if isinstance(cell, str)], pa.string()) for column in columns)
    decimal = decimal or decimal_mark(texts) or usual.decimal
    arrays = [_as_array(column, decimal or ".") for column in columns]
    batch = Batch(arrays, np.array(lines[start:]), np.zeros(len(lines) - start, bool))
    return Source(path, names, iter([batch]), decimal=decimal)


def _grid(path: str, name: str | None) -> list[list[Any]]:
    """The values of the named sheet, or of the first visible one, in rows of one length."""
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.utils import range_boundaries

    reader = ExcelReader(path, read_only=True, data_only=True)
    reader.read()
    with reader.archive as archive:
        book = reader.wb
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
        if name is not None and name not in book.sheetnames:
            raise ValueError(f"{path} has no sheet {name!r}. It has {listed(book.sheetnames)}.")
        sheet = visible[0] if name is None else book[name]
        if name is None and len(visible) > 1:
            say(f"Reading the sheet {sheet.title!r}. --sheet chooses another.")
        markup = archive.read(
            next(part.target for each, part in reader.parser.find_sheets() if each.name == sheet.title)
        )
        if formula := _NO_VALUE.search(markup):
            raise ValueError(
                f"{path}, cell {formula[1].decode()}: a formula has no stored value. "
                "Open the file in a spreadsheet program and save it, which computes them."
            )
        sheet.reset_dimensions()  # Some programs record them wrongly.
        grid = [[None if str(cell).isspace() or cell == "" else cell for cell in row] for row in sheet.values]
    width = max(map(len, grid), default=0)
    for row in grid:
        row += [None] * (width - len(row))
    for merged in _MERGED.findall(markup):
        left, top, right, bottom = range_boundaries(merged.decode())
        rows = grid[top - 1 : bottom] if left <= width else []
        if rows and sum(cell is not None for cell in rows[0]) > 1:  # A title that spans the table stays one cell.
            for row in rows:
                row[left - 1 : right] = [rows[0][left - 1]] * (min(right, width) - left + 1)
    return grid


def _as_array(column: tuple[Any, ...], mark: str) -> pa.Array:
    kinds = set(map(type, column)) - {type(None)}
    try:
        return (
            pa.array(column)
            if kinds == {int, float} or (len(kinds) == 1 and str not in kinds)
            else _as_text(column, mark)
        )
    except (OverflowError, pa.ArrowInvalid):
        return _as_text(column, mark)


def _as_text(column: tuple[Any, ...], mark: str) -> pa.Array:
    """A number among text is spelled with the mark by which that text will be read."""
    spelled = (repr(cell).replace(".", mark) if isinstance(cell, float) else cell for cell in column)
    return pa.array([None if cell is None else str(cell) for cell in spelled], pa.large_string())
