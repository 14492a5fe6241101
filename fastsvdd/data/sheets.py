"""Workbooks. A cell that holds a number stays that number, however the text around it is spelled."""

import re
import zipfile
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fastsvdd.data import cells
from fastsvdd.data.header import TOP_ROWS, find_header
from fastsvdd.data.schema import Schema, listed
from fastsvdd.data.sources import Batch, Source
from fastsvdd.runtime.reporting import warn

_MOST_CELLS = 1 << 26  # In the rectangle from A1 to the farthest value, all of which calamine holds in memory.
_FILLED = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</)')
# A program that cannot compute a formula stores no value for it, or stores 0 and asks for a computation on opening.
_FORMULA = rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b[^>]*?(?:/>|>[^<]*</f>)(?:<v ?/>|<v>%b</v>)?</c>'


def read_sheet(path: str, name: str | None, header: bool | None, decimal: str | None, usual: Schema) -> Source:
    try:
        grid = _grid(path, name)
    except CalamineError as error:
        raise ValueError(f"{path} is not a whole {Path(path).suffix} file: {error}") from error
    if not (lines := [at for at, row in enumerate(grid) if row.count(None) < len(row)]):
        raise ValueError(f"{path} is empty.")
    columns = [column for column in zip(*(grid[at] for at in lines), strict=True) if set(column) != {None}]
    numbers, broken = np.add(lines, 1), np.zeros(len(lines), bool)
    top = [cells.as_text(cells.to_arrow(column[:TOP_ROWS], ".")) for column in columns]
    names, start = find_header(path, Batch(top, numbers[:TOP_ROWS], broken[:TOP_ROWS]), header, usual)
    if start == len(lines):
        raise ValueError(f"{path} has a header but no rows.")
    decimal = decimal or cells.decimal_mark(cells.text_among(column[start:]) for column in columns) or usual.decimal
    arrays = [cells.to_arrow(column[start:], decimal or ".") for column in columns]
    return Source(path, names, iter([Batch(arrays, numbers[start:], broken[start:])]), decimal=decimal)


def _grid(path: str, name: str | None) -> list[list[Any]]:
    """The values of the named sheet, or of the first visible one, from its cell A1 on."""
    with CalamineWorkbook.from_path(path) as book:
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        names = [sheet.name for sheet in sheets]
        visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible] or names
        if name is None and len(visible) > 1:
            warn(f"Reading the sheet {visible[0]!r}. --sheet chooses another.")
        if (name := name or "".join(visible[:1])) not in names:
            raise ValueError(f"{path} has no sheet {name!r}. It has {listed(names)}.")
        if zipfile.is_zipfile(path):
            _check_markup(path, names.index(name) + 1)
        sheet = book.get_sheet_by_name(name, load_merged_cells=not path.lower().endswith(".ods"))
    grid = [[_plain(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, right) in getattr(sheet, "merged_cell_ranges", None) or ():
        rows = grid[top : bottom + 1]
        if rows and len(rows[0]) - rows[0].count(None) > 1:  # A title that spans the table stays one cell.
            for row in rows:
                row[left : right + 1] = rows[0][left : left + 1] * len(row[left : right + 1])
    return grid


def _plain(cell: Any) -> Any:
    """Blank text is empty. calamine gives midnight as a date, and Arrow would then cut its column's times to dates."""
    if type(cell) is date:
        return datetime.combine(cell, time())
    return None if isinstance(cell, str) and not cell.strip() else cell


def _check_markup(path: str, number: int) -> None:
    """Refuses what calamine would read as an empty cell, or could not hold. Programs number their sheets in order."""
    with zipfile.ZipFile(path) as archive:
        for part in filter(re.compile(r"xl/worksheets/[^/]*\.xml").fullmatch, archive.namelist()):
            markup = archive.read(part)
            letters, rows = zip(*_FILLED.findall(markup), (b"A", b"1"), strict=True)
            last = max(set(letters), key=lambda each: (len(each), each))
            width = sum((letter - ord("@")) * 26**place for place, letter in enumerate(last[::-1]))
            if width * (height := max(map(int, rows))) > _MOST_CELLS:
                raise ValueError(
                    f"{path} has values as far out as {last.decode()}{height}. Clear them, or save a .csv."
                )
            if part.endswith(f"/sheet{number}.xml"):
                zero = b"0?" * (b"fullCalcOnLoad" in archive.read("xl/workbook.xml"))
                if formula := re.search(_FORMULA % zero, markup):
                    raise ValueError(
                        f"{path}, cell {formula[1].decode()}: a formula has no stored value. "
                        "Open the file in a spreadsheet program and save it, which computes them."
                    )
