"""Reads numbers, and recognises times, as people spell them in the cells of an Arrow column."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data.rows import FEW, as_array
from fastsvdd.data.schema import GAP_WORDS, label_of
from fastsvdd.runtime.native import is_tensor

GAPS = (*sorted(GAP_WORDS), "nat", "-nan", "-", "?")  # These stand for an empty cell among numbers or times.
TEXT = pa.large_string()
SAMPLE_CELLS = 2000  # So many cells of a column show how it is spelled.

_FLOAT = pa.float64()
_NULLS = ("None", "nan", "<NA>", "NaT")  # How Python, NumPy and pandas print theirs.
_SPACES = " \u00a0\u202f"
_GROUPING = f"'\u2019{_SPACES}"  # These can only ever stand between thousands.
_DIGITS = rf"(\d{{1,3}}([.,{_GROUPING}]\d\d)*([.,{_GROUPING}]\d{{3}})+|\d+|[.,]\d+)([.,]\d*)?([eE][+-]?\d+)?"
# Only money has its unit in front. Any other letters there make a name, as in "M1" or "zone 4".
_MONEY = r"([A-Z]{0,2}\p{Sc}|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|ZAR|SGD|HKD|Rs\.?|kr\.?)"
LETTER = r"A-Za-z\x{a1}-\x{10ffff}"  # Or a sign such as € or °. A pattern with \p{L} takes milliseconds to compile.
_UNIT = rf"[{LETTER}$%][{LETTER}/]{{0,7}}"
_FACTORS = {"k", "m", "b", "bn", "cr", "dr"}  # Where only some cells have these, the others are in another unit.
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
DATE_DIGITS = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d\d){0,3}$"


def to_arrow(values: Any, mark: str | None = None) -> pa.Array:
    """A column of any library, or a list of Python values, as one Arrow array.

    Values of several types become text. A number among them is spelled with the decimal mark of the others.
    """
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    elif hasattr(getattr(values, "array", None), "to_timestamp"):  # pandas' periods.
        values = values.array.to_timestamp()
    elif hasattr(values, "cat") and values.cat.categories.dtype.kind == "O":  # They may be intervals, or of two types.
        values = pa.array(values.map(label_of, "ignore"), from_pandas=True).dictionary_encode()
    elif getattr(values, "ndim", 1) > 1:  # A vector for each row.
        values = list(values)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            if any(map(is_tensor, values)):
                return to_arrow(list(map(without_torch, values)))
            mark = mark or decimal_mark([text_among(values)]) or "."
            spelled = (_spelled(cell, mark) if isinstance(cell, float) else cell for cell in values)
            values = pa.array([None if str(cell) in _NULLS else str(cell) for cell in spelled], TEXT)
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values.cast(TEXT) if values.type == pa.string_view() else values


def _spelled(number: float, mark: str) -> str:
    """Three decimals get a fourth, so that nothing takes their mark for one between thousands."""
    return re.sub(r"\.\d{3}$", r"\g<0>0", label_of(number)).replace(".", mark)


def without_torch(value: Any) -> Any:
    """A tensor as NumPy's array or scalar. Any other value stays as it is."""
    return as_array(value)[()] if is_tensor(value) else value


def text_among(values: Iterable[Any]) -> pa.Array:
    return pa.array([cell for cell in values if isinstance(cell, str)], TEXT)


def distinct(column: pa.Array) -> tuple[list[Any], np.ndarray]:
    """The column's different values, of which None may be one, and which of them each row has."""
    if pa.types.is_dictionary(column.type):
        column = to_arrow(column.dictionary).take(column.indices)
    elif pa.types.is_nested(column.type) or column.type == pa.null():
        column = as_text(column)
    encoded = column.dictionary_encode("encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def mapped(column: pa.Array, number_of: Callable[[Any], float]) -> np.ndarray:
    """A number for each cell. Each different value is asked for once."""
    found, which = distinct(column)
    return np.array(list(map(number_of, found)), np.float64)[which]


def is_text(column: pa.Array) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), TEXT, pa.string_view())


def is_numeric(column: pa.Array) -> bool:
    kind, types = column.type, pa.types
    return types.is_floating(kind) or types.is_integer(kind) or types.is_decimal(kind) or types.is_boolean(kind)


def as_text(column: pa.Array) -> pa.Array:
    """The cells as ``large_string``, whatever their type. A duration is written in seconds, as it is read."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary).take(column.indices)
    if pa.types.is_duration(column.type):
        column = pc.divide(column.cast(pa.duration("us"), safe=False).cast(pa.int64(), safe=False), 1e6)
    if is_text(column) or is_numeric(column) or pa.types.is_temporal(column.type):
        return column.cast(TEXT)
    return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], TEXT)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def without_gaps(column: pa.Array) -> pa.Array:
    """The cells as trimmed text, with null for each word that stands for an empty cell."""
    cells = pc.utf8_trim_whitespace(as_text(column))
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(GAPS, cells.type)), None, cells)


def sample_of(column: pa.Array, most: int = SAMPLE_CELLS) -> pa.Array:
    """Filled cells from all over the column, as trimmed text."""
    if len(column) > most:
        column = (as_text(column) if is_text(column) else column).drop_null()
        column = column.take(np.arange(0, len(column), 1 + len(column) // most))
    return without_gaps(column).drop_null()


def are_plain_numbers(sample: pa.Array) -> bool:
    """A quick test that spares most columns the patterns."""
    try:
        sample.cast(_FLOAT)
    except pa.ArrowInvalid:
        return False
    return True


def sample_across(columns: Iterable[pa.Array]) -> pa.Array:
    """One sample of all the columns that hold text."""
    return sample_of(
        pa.chunked_array(map(as_text, filter(is_text, columns)), TEXT).combine_chunks(), FEW * SAMPLE_CELLS
    )


def decimal_mark(columns: Iterable[pa.Array], few: int = FEW) -> str | None:
    """The mark that the text among these columns plainly has. Cells such as 1.500 and 1,500 show nothing.

    One cell alone may be a faulty one, so it decides how no more than ``few`` of those are read.
    """
    cells = sample_across(columns)
    if not are_plain_numbers(cells):
        cells = pc.replace_substring_regex(cells.filter(matches(cells, NUMBER_LIKE)), r"^\D*?([.,]?\d.*?)\D*$", r"\1")
    cells = cells.filter(matches(cells, "[.,]"))
    with_point, with_comma = (matches(cells, _spelling(mark)) for mark in ".,")
    points, commas = (with_point & ~with_comma).sum(), (with_comma & ~with_point).sum()
    if points + commas <= ((with_point & with_comma).sum() > few):
        return None
    return "," if commas > points else "."


def unclear(columns: Iterable[pa.Array], mark: str) -> str | None:
    """A cell in which this pattern of a mark may stand before decimals or between thousands."""
    sample = sample_across(columns)
    return next(map(str, sample.filter(matches(sample, rf"^[+-]?[1-9]\d{{0,2}}{mark}\d{{3}}([^\d.,]|$)"))), None)


def units_in(cells: pa.Array) -> list[str]:
    """The different units of those trimmed cells that are numbers. A rare one is only a faulty cell's."""
    units = pc.replace_substring_regex(cells.filter(matches(cells, NUMBER_LIKE)), rf"{_DIGITS}\)?-?|[(+\-−)]", "")
    written = Counter(pc.utf8_trim_whitespace(units).to_pylist())
    counts = Counter(unit.lower() for unit in written.elements())
    spellings = {unit.lower(): unit for unit, _ in reversed(written.most_common()) if unit or counts.keys() & _FACTORS}
    return [unit for key, unit in spellings.items() if counts[key] > max(len(cells) // FEW, len(cells) > 2)]


def read_numbers(column: pa.Array, mark: str = ".", unit: str = "") -> np.ndarray:
    """The values in float64, with NaN for a gap or a word. The unit may be left off."""
    if not is_numeric(column):
        mark = mark if is_text(column) else "."
        column = as_text(column)
    with suppress(pa.ArrowInvalid):  # Most columns need no more than a cast.
        quick = column
        if mark == "," and is_text(column):
            quick = pc.replace_substring(pc.replace_substring(column, ".", "!"), ",", ".")
        return np.asarray(quick if quick.type == _FLOAT else quick.cast(_FLOAT, safe=False))

    encoded = without_gaps(column).dictionary_encode(null_encoding="encode")  # Each spelling is read once.
    cells = pc.utf8_lower(encoded.dictionary)
    cells = pc.utf8_trim_whitespace(
        pc.replace_substring(cells, unit.lower(), "", max_replacements=1) if unit else cells
    )
    cells = pc.replace_substring_regex(
        cells, rf"^\([{_SPACES}]*(.*?)[{_SPACES}]*\)$|^(.*\d)-$|^[-−][{_SPACES}]*(.+)", r"-\1\2\3"
    )
    digits = pc.replace_substring(pc.replace_substring_regex(cells, _grouping(mark), ""), ",", ".")
    numbers = pc.if_else(matches(cells, _spelling(mark) + "|^[+-]?inf(inity)?$"), digits, None)
    values = numbers.cast(_FLOAT).to_numpy(zero_copy_only=False, writable=True)
    values[matches(cells, "^true$")], values[matches(cells, "^false$")] = 1, 0
    return values[encoded.indices]


def words_in(column: pa.Array, is_unread: np.ndarray) -> np.ndarray:
    """The positions of those unread cells that are not empty."""
    rows = np.flatnonzero(is_unread)
    return rows[without_gaps(column.take(rows)).is_valid()] if len(rows) else rows


def _grouping(mark: str) -> str:
    return f"[{',' if mark == '.' else '.'}{_GROUPING}]"


def _spelling(mark: str) -> str:
    """Numbers with this decimal mark. Groups of two before the last one are India's."""
    decimal, grouping = re.escape(mark), _grouping(mark)
    whole = rf"\d+|[1-9]\d{{0,2}}({grouping}\d\d)*({grouping}\d{{3}})+"
    return rf"^[+-]?(({whole})({decimal}\d*)?|{decimal}\d+)([eE][+-]?\d+)?$"
