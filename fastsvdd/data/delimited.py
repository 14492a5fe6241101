"""CSV and its relatives. Arrow splits them into cells, all of which stay text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastsvdd.data.cells import matches, to_arrow
from fastsvdd.data.header import TOP_ROWS, find_header, without_empty_rows
from fastsvdd.data.schema import Schema
from fastsvdd.data.sources import Batch, Source

LONGEST_LINE = 1 << 24
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'(?<![^\n,;\t|])"(?:[^"]|"")*+"')  # A quotation mark counts only at the start of a cell.
_TOP_CHARACTERS = 1 << 16


def read_delimited(
    name: str, pieces: Iterator[str], separator: str | None, header: bool | None, usual: Schema, live: bool = False
) -> Source:
    """It reads only as far as the first row of data, so that a live pipe's first row need not wait for others."""
    if separator is not None and (len(separator := separator.replace("\\t", "\t")) != 1 or not separator.isascii()):
        raise ValueError(f"--separator must be one ASCII character, but is {separator!r}.")
    text, top = "", None
    for piece in chain(filter(None, pieces), [""]):
        text += piece
        if lines := _top_lines(text):
            chosen = separator or _separator_in(lines, usual)
            splitter = _Splitter(name, chosen, lines, live)
            top = without_empty_rows(splitter.split(text))
            names, start = find_header(name, top, header, usual, more_to_come=bool(piece))
            if start < len(top):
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
        yield from filter(len, map(without_empty_rows, map(splitter.split, later)))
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


def _whole_row(separator: str, closing: str = '"') -> str:
    """The pattern of a row whose quotation marks are all in their places."""
    cell = rf'(?:"(?:[^"]|"")*+{closing} *|(?!")[^\n{re.escape(separator)}]*+)'
    return f"{cell}(?:{re.escape(separator)}{cell})*+"


class _Splitter:
    """Splits one piece of text after another into rows, and counts their lines."""

    def __init__(self, name: str, separator: str, top_lines: list[str], is_live: bool) -> None:
        self._name, self._separator, self._before, self._is_live = name, separator, 0, is_live
        self.unfinished = b""  # A row that a piece has cut off inside a quoted cell.
        self._width = _usual_count(top_lines, separator)[1] + 1
        # Lines may end in a separator that the header lacks, or the other way round.
        full = [line for line in top_lines if line.count(separator) + 1 == self._width]
        self._fewest = max(self._width - 1, *(line.rstrip(separator + " ").count(separator) + 1 for line in full))

    def split(self, text: str) -> Batch:
        if self._is_live:
            text, self.unfinished = self._mended(self.unfinished.decode() + text), b""
        data, self.unfinished = self.unfinished + text.encode(), b""
        if b'"' not in data:
            batch = self._rows(data)
            batch.lines += self._before
            self._before += len(batch)
            return batch
        # This ending is a row of its own, or else it closes an open quotation. Either way the last row is left out.
        batch = self._rows(data + b'x"' + self._separator.encode() * (self._width - 1) + b"\n")
        if len(batch) != data.count(b"\n") + 1:
            spans = 1 + np.sum(
                [pc.count_substring(column, "\n").fill_null(0).to_numpy() for column in batch.columns], 0
            )
            batch.lines, lines = np.cumsum(spans) - spans + 1, data.split(b"\n")
            for row in np.flatnonzero(spans[:-1] > 1):
                self._require_closed(lines[batch.lines[row] - 1 : batch.lines[row + 1] - 1], batch.lines[row])
            self.unfinished = b"\n".join(lines[batch.lines[-1] - 1 :])
        batch.lines += self._before
        self._before = batch.lines[-1] - 1
        if len(self.unfinished) > LONGEST_LINE:
            self.finish()
        return batch[:-1]

    def finish(self) -> None:
        if self.unfinished:
            raise ValueError(f"{self._name}, line {self._before + 1}: a quotation mark is never closed.")

    def _mended(self, text: str) -> str:
        """Gives each line with a stray quotation mark or a bad byte too many cells, so that it stops no pipe.

        A quotation that is open at the end waits for one more piece, which is empty if the pipe has paused.
        """

        def spoiled(line: str) -> str:
            return line and line.replace('"', "") + self._separator * self._width + "?"

        if "\ufffd" in text:
            text = re.sub("(?m)^.*\ufffd.*", lambda line: spoiled(line[0]), text)
        if '"' not in text:
            return text
        waiting = "(?!^)" * bool(self.unfinished) + _whole_row(self._separator, r'(?:"|\Z)')
        pattern = rf"((?:{_whole_row(self._separator)}\n)*+(?:{waiting}\Z)?)(.*)"
        return re.sub(pattern, lambda found: found[1] + spoiled(found[2]), text)

    def _require_closed(self, lines: list[bytes], first: int) -> None:
        """A stray quotation mark would swallow the rows up to the next one."""
        if not re.fullmatch(_whole_row(self._separator), b"\n".join(lines).decode()):
            raise ValueError(f"{self._name}, line {self._before + first}: a quotation mark is out of place.")

    def _rows(self, data: bytes) -> Batch:
        """All rows, numbered from 1. Cells beyond the usual number are kept in the last one."""
        uneven: dict[int, str] = {}

        def set_aside(row: Any) -> str:
            uneven[row.number] = row.text
            return "skip"

        names = [str(at) for at in range(self._width)]
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator, ignore_empty_lines=False, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        even = Batch.numbered(list(map(to_arrow, table.columns)))
        if not uneven:
            return even
        *columns, broken = zip(*map(self._evened, uneven.values()), strict=True)
        odd = Batch([pa.array(each, pa.large_string()) for each in columns], np.array([*uneven]), np.array(broken))
        even.lines = np.delete(np.arange(len(even) + len(odd)), odd.lines - 1) + 1
        batch = Batch.joined([even, odd])
        return batch[batch.lines.argsort()]

    def _evened(self, text: str) -> list[Any]:
        """The usual number of cells, and after them whether the row is broken."""
        pattern = '{0}(?:"((?:[^"]|"")*+)"?)?([^{0}]*)'.format(re.escape(self._separator))
        cells = [quoted.replace('""', '"') + rest for quoted, rest in re.findall(pattern, self._separator + text)]
        if is_long := bool("".join(cells[self._width :]).strip()):
            cells[self._width - 1] = " | ".join(cells[self._width - 1 :])
        kept = [cell or None for cell in cells + [""] * self._width][: self._width]
        return [*kept, is_long or len(cells) < self._fewest]
