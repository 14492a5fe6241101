"""Reads numbers and times as people spell them in the cells of an Arrow column."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data.categories import GAP_WORDS

GAPS = (*sorted(GAP_WORDS), "nat", "-", "?")  # These stand for an empty cell among numbers or times.
SAMPLE_CELLS = 2000  # So many cells of a column show how it is spelled.

_SPACES = " \u00a0\u202f"
_GROUPING = f"'\u2019{_SPACES}"  # These can only ever stand between thousands.
_DIGITS = rf"(\d{{1,3}}([.,{_GROUPING}]\d\d)*([.,{_GROUPING}]\d{{3}})+|\d+|[.,]\d+)([.,]\d*)?([eE][+-]?\d+)?"
# Only money has its unit in front. Any other letters there make a name, as in "M1" or "zone 4".
_MONEY = r"([A-Z]{0,2}\p{Sc}|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|ZAR|SGD|HKD|Rs\.?|kr\.?)"
LETTER = r"A-Za-z\x{a1}-\x{10ffff}"  # Or a sign such as € or °. A pattern with \p{L} takes milliseconds to compile.
_UNIT = rf"[{LETTER}$%][{LETTER}/]{{0,7}}"
_SIGN = rf"[(+\-−]?[{_SPACES}]*"
NUMBER_LIKE = rf"^\s*{_SIGN}({_MONEY}[{_SPACES}]*{_SIGN})?{_DIGITS}[{_SPACES}]*({_UNIT})?[)\-]?\s*$"

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_DATE = "|".join(
    [
        rf"[12]\d{{3}}[-/.](0?[1-9]|1[0-2])[-/.]{_DAY}",
        rf"{_DAY}[-/.]{_DAY}[-/.][12]\d{{3}}",
        rf"({_DAY}[-/]{_DAY}[-/]|[0-3]\d\.[01]\d\.)\d\d",  # With dots it must be padded, as a version is not.
        rf"{_DAY}\w{{0,2}}[- ./]*{_MONTH}([- .,/]*\d{{2,4}})?",
        rf"{_MONTH}[- /]+\d{{1,4}}\w{{0,2}}(,? \d{{2,4}})?",
        r"[12]\d{3}[-/ ]?(W\d\d|Q[1-4])|[12]\d{3}[-/][01]\d|[01]\d/[12]\d{3}",
    ]
)
_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?"
TIME_LIKE = rf"(?i)^\s*([a-z]+,? )?(({_DATE})([ T,_]+\d.*)?|{_CLOCK}|\d{{8}}T\d+Z?)\s*$"
UNIX_TIME = r"^1\d{9}(\d{3}){0,3}([.,]\d+)?$|^1(\.\d+)?e\+(9|12|15|18)$"  # From 2001 to 2033, in s, ms, µs or ns.

_DATE_SPELLINGS = (
    *("%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d-%b-%y"),  # These come first, since %Y would take 24 for the year 24.
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%d-%b", "%Y-%m", ""),
)
_CLOCK_SPELLINGS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")


def is_text(column: pa.Array) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_numeric(column: pa.Array) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(column.type) for test in tests)


def as_text(column: pa.Array) -> pa.Array:
    """The cells as ``large_string``, whatever their type."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary).take(column.indices)
    if is_text(column) or is_numeric(column) or pa.types.is_temporal(column.type):
        return column.cast(pa.large_string())
    return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.large_string())


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def without_gaps(column: pa.Array) -> pa.Array:
    """The cells as trimmed text, with null for each word that stands for an empty cell."""
    cells = pc.utf8_trim_whitespace(as_text(column))
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(GAPS, cells.type)), None, cells)


def sample_of(column: pa.Array) -> pa.Array:
    """Filled cells from all over the column, as trimmed text."""
    if len(column) > SAMPLE_CELLS:
        column = as_text(column).drop_null() if is_text(column) else column.drop_null()
        column = column.take(np.arange(0, len(column), 1 + len(column) // SAMPLE_CELLS))
    return without_gaps(column).drop_null()


def are_plain_numbers(sample: pa.Array) -> bool:
    """A quick test that spares most columns the patterns."""
    try:
        sample.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """The mark that the text among these columns plainly has. Cells such as 1.500 and 1,500 show nothing."""
    samples = [sample_of(column) for column in columns if is_text(column)]
    cells = pa.concat_arrays([*samples, pa.array([], pa.large_string())])
    if are_plain_numbers(cells):
        return "." if (matches(cells, r"\.") & ~matches(cells, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")).any() else None
    cells = pc.replace_substring_regex(cells.filter(matches(cells, NUMBER_LIKE)), r"^\D*?([.,]?\d.*?)\D*$", r"\1")
    with_point, with_comma = (matches(cells, _spelling(mark)) for mark in ".,")
    points, commas = (with_point & ~with_comma).sum(), (with_comma & ~with_point).sum()
    return "," if commas > points else "." if points else None


def units_in(cells: pa.Array) -> list[str]:
    """The different units of those trimmed cells that are numbers, the commonest first."""
    units = pc.replace_substring_regex(cells.filter(matches(cells, NUMBER_LIKE)), rf"{_DIGITS}\)?-?|[(+\-−)]", "")
    counts = pc.value_counts(pc.utf8_trim_whitespace(units)).to_pylist()
    return [each["values"] for each in sorted(counts, key=lambda each: -each["counts"]) if each["values"]]


def read_numbers(column: pa.Array, mark: str = ".", unit: str = "") -> tuple[np.ndarray, np.ndarray]:
    """The values in float64, with NaN for a gap or a word, and where the words are. The unit may be left off."""
    if pa.types.is_duration(column.type):
        column = pc.divide(column.cast(pa.duration("us"), safe=False).cast(pa.int64()), 1e6)
    if not is_numeric(column):
        column = as_text(column)
    with suppress(pa.ArrowInvalid):  # Most columns need no more than a cast.
        quick = column
        if mark == "," and is_text(column):
            quick = pc.replace_substring(pc.replace_substring(column, ".", "!"), ",", ".")
        return quick.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), np.zeros(len(column), bool)

    encoded = without_gaps(column).dictionary_encode(null_encoding="encode")  # Each spelling is read once.
    cells = pc.utf8_lower(encoded.dictionary)
    cells = pc.utf8_trim_whitespace(
        pc.replace_substring(cells, unit.lower(), "", max_replacements=1) if unit else cells
    )
    cells = pc.replace_substring_regex(cells, rf"^\(\s*(.*?)\s*\)$|^(.*\d)-$|^[-−][{_SPACES}]*(.+)", r"-\1\2\3")
    digits = pc.replace_substring(pc.replace_substring_regex(cells, _grouping(mark), ""), ",", ".")
    numbers = pc.if_else(matches(cells, _spelling(mark) + "|^[+-]?inf(inity)?$"), digits, None)
    values = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    values[matches(cells, "^true$")], values[matches(cells, "^false$")] = 1, 0
    words, indices = np.isnan(values) & cells.is_valid().to_numpy(zero_copy_only=False), encoded.indices.to_numpy()
    return values[indices], words[indices]


def _grouping(mark: str) -> str:
    return f"[{',' if mark == '.' else '.'}{_GROUPING}]"


def _spelling(mark: str) -> str:
    """Numbers with this decimal mark. Groups of two before the last one are India's."""
    decimal, grouping = re.escape(mark), _grouping(mark)
    whole = rf"\d+|[1-9]\d{{0,2}}({grouping}\d\d)*({grouping}\d{{3}})+"
    return rf"^[+-]?(({whole})({decimal}\d*)?|{decimal}\d+)([eE][+-]?\d+)?$"


class TimeReader:
    """Reads one column's times, a batch after another.

    Where several spellings fit, as day/month and month/day may, it takes the one under which they move most smoothly.
    """

    def __init__(self) -> None:
        self._spellings = [(date + clock).strip() for date, clock in product(_DATE_SPELLINGS, _CLOCK_SPELLINGS)][:-1]

    def read(self, column: pa.Array) -> np.ndarray:
        """The times as ``datetime64[us]``, with NaT where a cell cannot be read. Those with a zone are in UTC."""
        if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
            column = without_gaps(column)
            if len(sample := sample_of(column)) and matches(sample, UNIX_TIME).mean() > 0.8:
                return _unix_times(column)
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                exact = column.cast(pa.timestamp("ns", zone)) if is_text(column) else column
                return exact.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
        cells = pc.replace_substring_regex(column, r"(\d)(T|, )(\d\d?:)", r"\1 \3")
        cells = pc.replace_substring_regex(cells, r"(:\d\d)([.,]\d+)? ?(Z|UTC|[+-]\d\d:?\d\d)?$", r"\1")
        sample = sample_of(cells)
        unread = {spelling: _parse(sample, spelling).null_count for spelling in self._spellings}
        if (fewest := min(unread.values())) < len(sample):
            self._spellings = [spelling for spelling, count in unread.items() if count == fewest]
        readings = [_parse(cells, spelling).to_numpy(zero_copy_only=False) for spelling in self._spellings[:3]]
        return min(readings, key=lambda times: (np.isnat(times).sum(), np.abs(np.diff(times[~np.isnat(times)])).sum()))


def _parse(cells: pa.Array, spelling: str) -> pa.Array:
    return pc.strptime(cells, spelling, "us", error_is_null=True)


def _unix_times(cells: pa.Array) -> np.ndarray:
    values = read_numbers(pc.replace_substring(cells, ",", "."))[0]
    values = np.where((values >= 1e9) & (values < 2e18), values, np.nan)
    return (values * 1000 ** (5 - np.log10(values) // 3)).astype("datetime64[us]")
