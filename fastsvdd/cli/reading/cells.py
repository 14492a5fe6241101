"""Numbers and times, as they are spelled in cells."""

import re
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
NUMBER_LIKE = r"^\s*[+\-−]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?\s*$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
TIME_LIKE = (
    rf"(?i)^\s*(\w+,? )?(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}([ T,].*)?"
    rf"|\d\d?[- .]+{_MONTH}[- .,]+\d\d.*|{_MONTH}\.? \d\d?\w*,? \d\d.*"
    r"|\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?|\d{4}-\d\d|\d{8}T\d+Z?)\s*$"
)
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.large_string())
    return column.cast(pa.large_string())


def matches(column: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(column, pattern).fill_null(False).to_numpy(zero_copy_only=False)


class Numbers:
    """Reads one file's numbers. Its decimal mark is that of the first cells which can have only one."""

    def __init__(self, mark: str | None = None, likely: str | None = None) -> None:
        self._mark, self._likely = mark, likely

    def notice(self, columns: list[pa.Array]) -> None:
        if self._mark is None and (texts := [as_text(column) for column in columns if is_text(column)]):
            cells = pc.utf8_trim_whitespace(pa.concat_arrays(texts))
            points, commas = (
                (matches(cells, _spelling(mark)) & ~matches(cells, _spelling(other))).sum()
                for mark, other in (".,", ",.")
            )
            self._mark = "," if commas > points else "." if points else None

    def read(self, column: pa.Array, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The values, with NaN for a gap or a word, and where the words are."""
        if not is_text(column) and not _holds_numbers(column.type):
            column = as_text(column)
        if not is_text(column) or self._mark != ",":
            try:
                return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), np.zeros(len(column), bool)
            except pa.ArrowInvalid:
                self.notice([column])
        cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(column)), "−", "-")
        mark = self._mark or self._unclear_mark(cells, name)
        numeric = matches(cells, _spelling(mark) + "|^[+-]?inf(inity)?$")
        plain = pc.replace_substring(pc.replace_substring(cells, "," if mark == "." else ".", ""), ",", ".")
        values = pc.if_else(numeric, plain, None).cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        values[matches(cells, "^true$")], values[matches(cells, "^false$")] = 1, 0
        gaps = pc.is_in(cells.fill_null(""), pa.array(GAPS, cells.type)).to_numpy(zero_copy_only=False)
        return values, np.isnan(values) & ~gaps

    def _unclear_mark(self, cells: pa.Array, name: str) -> str:
        unclear = matches(cells, r"^[+-]?[1-9]\d{0,2},\d{3}$")
        if unclear.any() and not self._likely:
            cell = cells[int(unclear.argmax())].as_py()
            raise ValueError(
                f"In column {name!r}, the comma of {cell} may mark decimals or thousands. "
                "Pass --decimal , or --decimal ."
            )
        return "," if unclear.any() else "."


def _holds_numbers(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    )


def _spelling(mark: str) -> str:
    decimal, grouping = re.escape(mark), re.escape("," if mark == "." else ".")
    return rf"^[+-]?((\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)({decimal}\d*)?|{decimal}\d+)([eE][+-]?\d+)?$"


def looks_like_times(column: pa.Array) -> bool:
    if pa.types.is_temporal(column.type):
        return True
    cells = column.slice(0, 2000).drop_null()
    return is_text(column) and len(cells) > 0 and matches(cells, TIME_LIKE).mean() > 0.8


class Times:
    """Reads one column's times. Of the spellings that fit, it takes the one under which they move most smoothly."""

    def __init__(self) -> None:
        self._spellings = [date + clock for date, clock in product(_DATES, _CLOCKS)]

    def read(self, column: pa.Array) -> np.ndarray:
        """NaT where a cell cannot be read."""
        try:
            return column.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            cells = pc.utf8_trim_whitespace(as_text(column))
        cells = pc.replace_substring_regex(cells, r"(\d)T(\d)", r"\1 \2")
        cells = pc.replace_substring_regex(cells, r"(:\d\d)([.,]\d+)? ?(Z|UTC|[+-]\d\d:?\d\d)?$", r"\1")
        sample = cells.take(np.linspace(0, len(cells) - 1, 50).astype(int))
        unread = {spelling: self._parse(sample, spelling).null_count for spelling in self._spellings}
        self._spellings = [spelling for spelling, count in unread.items() if count == min(unread.values())][:3]
        readings = [self._parse(cells, spelling).to_numpy(zero_copy_only=False) for spelling in self._spellings]
        return min(readings, key=lambda times: (np.isnat(times).sum(), np.abs(np.diff(times[~np.isnat(times)])).sum()))

    @staticmethod
    def _parse(cells: pa.Array, spelling: str) -> pa.Array:
        return pc.strptime(cells, spelling, "us", error_is_null=True)
