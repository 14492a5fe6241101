"""CSV and its relatives. Arrow splits them into cells, all of which stay text."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fastsvdd.data.cells import TEXT, decimal_mark, matches, to_arrow
from fastsvdd.data.header import TOP_ROWS, find_header, without_empty_rows
from fastsvdd.data.rows import FEW
from fastsvdd.data.schema import Schema
from fastsvdd.data.sources import Batch, Source, doubts_points
from fastsvdd.runtime.reporting import warn

LONGEST_LINE = 1 << 24
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'(?<![^\n,;\t|])"(?:[^"]|"")*+"')  # A quotation mark counts only at the start of a cell.
# In these two, a comma stands for the separator. Only spaces may follow a quoted cell of several lines, or a stray
# quotation mark would swallow the rows up to the next one.
_CELL = r'(?>"(?:[^"\n]++|"")*+"[^\n,]*+|"(?:[^"]++|"")*+" *?(?![^\n,])|(?!")[^\n,]*+)'
_ONE_LINE_EACH = r'(?:[^"]*+(?<![^\n,"])"[^"\n]*+")*+[^"]*+'
_TOP_CHARACTERS = 1 << 16


def read_delimited(
    name: str, pieces: Iterator[str], separator: str | None, header: bool | None, usual: Schema, live: bool = False
) -> Source:
    """It reads only as far as the first row of data, so that a live pipe's first row need not wait for others."""
    if separator is not None and (len(separator := separator.replace("\\t", "\t")) != 1 or not separator.isascii()):
        raise ValueError(f"--separator must be one ASCII character, but is {separator!r}.")
    text, top = "", None
    for piece in chain(filter(None, pieces), [""]):
        earlier, text = text, text + piece
        if lines := _top_lines(text):
            chosen = separator or _separator_in(lines, usual)
            top = (splitter := _Splitter(name, chosen, lines, live, earlier)).split(piece)
            names, start = find_header(name, top, header, usual, more_to_come=bool(piece))
            # A pipe waits for a few rows to show its decimal mark, as a file's would.
            is_open = piece and len(top) < FEW and doubts_points(top.columns, chosen, usual)
            if start < len(top) and not (is_open and not decimal_mark(top.columns)):
                break
    else:
        if top is not None:
            splitter.finish()
        raise ValueError(f"{name} has a header but no rows." if top else f"{name} is empty.")
    if separator is None and (doubt := _doubt(names, start > 0, top[start:], usual)):
        raise ValueError(f"{name} is either {doubt}.")

    def batches(first: Batch) -> Iterator[Batch]:
        yield first
        later = (piece for piece in chain(pieces, [""] * live) if piece or splitter.unfinished)
        yield from filter(len, map(splitter.split, later))
        splitter.finish()

    return Source(name, names, batches(top[start:]), "line", chosen)


def _doubt(names: list[str], has_title: bool, rows: Batch, usual: Schema) -> str | None:
    """The two ways to read these rows, if nothing tells them apart."""
    last = rows.columns[-1].drop_null()
    if names == ["", ""] and has_title and matches(last, r"^\d+$").all():
        return "one column with decimal commas, or two without a header. Pass --separator ';' or add a header"
    is_open = len(names) == 1 != len(usual.fields) and (not names[0] or " " in names[0].strip())
    if is_open and 2 * matches(last, r"^[ \d.,eE+-]*\d +[\d.+-][ \d.,eE+-]*$").sum() > len(last):
        return "one column with spaces in its numbers, or several with spaces between. Pass --separator ';' or ' '"
    return None


def _top_lines(text: str) -> list[str]:
    """The first lines that hold something but a comment, with each quoted cell as one letter."""
    top = text[: max(_TOP_CHARACTERS, len(text) - len(text.split("\n", TOP_ROWS)[-1]))]
    lines = _QUOTED.sub("x", top).split("\n")[:-1]
    return [line for line in lines if line.strip(_SEPARATORS + " ") and not line.startswith("# ")][:TOP_ROWS]


def _usual_count(lines: list[str], separator: str) -> tuple[int, int]:
    """How many lines have the commonest number of separators, and that number."""
    counts = Counter(line.count(separator) for line in lines)
    return max((lines_with_it, count) for count, lines_with_it in counts.items())


def _separator_in(lines: list[str], usual: Schema) -> str:
    """The separator that most lines have equally often."""
    fitting = {
        each for each in {*_SEPARATORS, usual.separator or ","} if _usual_count(lines, each)[1] + 1 == len(usual.fields)
    }
    if fitting == {usual.separator}:  # No other gives as many columns as training had.
        return fitting.pop()
    # Beside tabs or semicolons, a comma between digits is a decimal mark.
    lines = [
        re.sub(r"(?<=\d),(?=\d)", ".", line) if re.search(r"\d[;\t|]|[;\t|]-?\d", line) else line for line in lines
    ]
    fits = {separator: fit for separator in _SEPARATORS if (fit := _usual_count(lines, separator))[1]}
    if len(usual.fields) == 1 and usual.decimal == "," and not any(re.search(r"[^\d\n],|,\D", line) for line in lines):
        fits.pop(",", None)
    return max(fits, key=fits.__getitem__, default=";")


class _Splitter:
    """Splits one piece of text after another into rows, and counts their lines."""

    def __init__(self, name: str, separator: str, top_lines: list[str], is_live: bool, unfinished: str) -> None:
        self._name, self._separator, self._before, self._is_live = name, separator, 0, is_live
        self.unfinished = unfinished  # From a row that a piece may have cut off inside a quoted cell.
        self._width = _usual_count(top_lines, separator)[1] + 1
        # Lines may end in a separator that the header lacks, or the other way round.
        full = [line for line in top_lines if line.count(separator) + 1 == self._width]
        self._fewest = max(self._width - 1, *(line.rstrip(separator + " ").count(separator) + 1 for line in full))

        between = re.escape(separator)
        cell = _CELL.replace(",", between)
        sound = "(?!.*\ufffd)" * is_live  # A live pipe's bad byte has become this character.
        self._cell, self._one_line_each = f"{between}({cell})", _ONE_LINE_EACH.replace(",", between)
        # A row with the usual number of cells, one with another number, or a line with a stray quotation mark.
        self._row = rf"{sound}(?:({cell}(?:{between}{cell}){{{self._width - 1}}})|({cell}(?:{between}{cell})*+))\n|.*\n"

    def split(self, piece: str) -> Batch:
        """The rows that the piece completes. An empty piece says that the pipe has paused."""
        waited, text, self.unfinished = len(self.unfinished), self.unfinished + piece, ""
        if "\ufffd" not in text and ('"' not in text or re.fullmatch(self._one_line_each, text)):
            with suppress(pa.ArrowInvalid):  # Most text needs no mending.
                batch = Batch.numbered(self._columns(text), self._before)
                self._before += len(batch)
                return without_empty_rows(batch)
        rows = [(0, *self._evened(""))]  # Arrow needs at least one.
        for found in re.finditer(self._row, text):
            if found[1] is not None:
                row = found[1], False
            elif found[2] is not None:
                row = self._evened(found[2])
            elif self._is_live and found.start() < waited:  # It has had one more piece to be closed in.
                row = self._evened(found[0].replace('"', ""))[0], True
            else:
                self.unfinished = text[found.start() :]
                break
            rows.append((self._before + 1, *row))
            self._before += (lines := found[0].count("\n"))
            if found[0].count(self._separator) >= lines * (self._width - 1) > 2 * (self._width - 1):
                warn(f"{self._name}, line {rows[-1][0]}: one quoted cell holds {lines} lines that look like rows.")
        if len(self.unfinished) > LONGEST_LINE:
            self.finish()
        numbers, texts, broken = zip(*rows, strict=True)
        return without_empty_rows(Batch(self._columns("\n".join(texts) + "\n"), np.array(numbers), np.array(broken)))

    def finish(self) -> None:
        if self.unfinished:
            raise ValueError(f"{self._name}, line {self._before + 1}: a quotation mark is stray, or never closed.")

    def _evened(self, row: str) -> tuple[str, bool]:
        """The row with the usual number of cells, of which the last keeps any others. Also whether it is broken."""
        cells, width = re.findall(self._cell, self._separator + row), self._width
        if is_long := bool("".join(cells[width:]).strip(' "')):
            cells[width - 1] = '"{}"'.format(" | ".join(cells[width - 1 :]).replace('"', ""))
        return self._separator.join((cells + [""] * width)[:width]), is_long or len(cells) < self._fewest

    def _columns(self, text: str) -> list[pa.Array]:
        names, data = [str(at) for at in range(self._width)], text.encode()
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, TEXT), null_values=[""], strings_can_be_null=True
            ),
        )
        return list(map(to_arrow, table.columns))
