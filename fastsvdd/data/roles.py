"""Decides what each column of a table is: a number, a category, or something that a detector leaves out."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data import cells
from fastsvdd.data.rows import FEW, NEARLY_ALL
from fastsvdd.data.schema import CATEGORY, COUNTER, EMPTY, NESTED, NUMBER, TIME, is_counter, name_key

IDENTIFIER, FREE_TEXT, RESULT = "identifier", "free text", "a result"
RESULTS = ("anomaly_score", "p_value", "is_anomaly", "top_reason")  # Columns that an earlier run has added.

_MOST_ROWS = 200_000  # The first so many rows show whether numbers repeat or count upward.
_ROWS_OF_ONE_THING = 10  # An order or a visit has up to about so many rows. A shop or a machine has more.
_IDENTIFYING_WORDS = {"id", "uuid", "guid", "key", "index", "idx", "no", "nr", "number", "#"}
_DOCUMENTS = {"order", "invoice", "ticket", "transaction", "receipt", "serial", "row"}
_DATE_WORDS = {"date", "datetime", "timestamp"}
_TIME_WORDS = {*_DATE_WORDS, "time", "ts", "epoch", "month", "period", "at"}
_NAMES_OF_A_CLOCK = ("time", "timestamp", "t", "seconds")
_LEAST_DATE = 1e7  # A date that is written as one number has at least eight digits.
# These are times only under a name that says so: 202601, Unix times, and a spreadsheet's days from 1982 to 2036.
_TIMES_BY_NAME = (
    (_TIME_WORDS, rf"^(19|20)\d\d(0[1-9]|1[0-2])$|{cells.UNIX_TIME}"),
    (_DATE_WORDS, r"^[34]\d{4}([.,]\d+)?$"),
)


def role_of(name: str | None, column: pa.Array, mark: str | None = None) -> tuple[str, str]:
    """The column's role and its unit. Its name is "" if only the other columns have names, and None if none has."""
    kind, words = column.type, None if name is None else _words_in(name)
    if name in RESULTS:
        return RESULT, ""
    if column.null_count == len(column):
        return EMPTY, ""
    if pa.types.is_dictionary(kind):  # Whoever made the table has declared it a category.
        return CATEGORY, ""
    if pa.types.is_temporal(kind):
        return NUMBER if pa.types.is_duration(kind) else TIME, ""
    if not ((is_numeric := cells.is_numeric(column)) or cells.is_text(column)):
        return NESTED if pa.types.is_nested(kind) else "binary", ""
    if _TIME_WORDS.isdisjoint(words or ()) and (is_numeric or _are_plain(column, mark)):
        values = cells.read_numbers(column[:_MOST_ROWS])
        if np.fmax.reduce(values) < _LEAST_DATE:  # No spelling could say otherwise, and patterns are slow.
            return _role_of_numbers(words, column, values), ""
    return _role_by_spelling(words, column, mark)


def is_clock(name: str, column: pa.Array, role: str) -> bool:
    """Whether the column could be a log's times: dates, or rising numbers under a name such as "time"."""
    if role not in (NUMBER, COUNTER) or name_key(name) not in _NAMES_OF_A_CLOCK:
        return role == TIME
    steps = np.diff(cells.read_numbers(column, cells.decimal_mark([column]) or "."))
    return bool((steps > 0).sum() > NEARLY_ALL * (np.abs(steps) > 0).sum())


def _are_plain(texts: pa.Array, mark: str | None) -> bool:
    """Whether the cells of a short column are all numbers as Python spells them."""
    is_short = len(texts) <= cells.SAMPLE_CELLS and mark != ","
    return is_short and cells.are_plain_numbers(texts) and not cells.matches(texts, r"^0\d").any()


def _are_codes(sample: pa.Array) -> bool:
    """Whether these cells are digits that would lose their first zeros or their last digits as numbers."""
    have_zeros = cells.matches(sample, r"^0\d{3,}$").sum() > 1
    return cells.matches(sample, r"^\d{4,}$" if have_zeros else r"^\d{16,}$").mean() > NEARLY_ALL


def _role_by_spelling(words: list[str] | None, column: pa.Array, mark: str | None) -> tuple[str, str]:
    if not len(sample := cells.sample_of(column)):
        return EMPTY, ""
    is_plain = cells.are_plain_numbers(sample)
    times = [cells.DATE_DIGITS] + [cells.TIME_LIKE] * (not is_plain)
    times += [spelling for names, spelling in _TIMES_BY_NAME if names.intersection(words or ())]
    if cells.matches(sample, "|".join(times)).mean() > 0.8:
        return TIME, ""

    if not is_plain:
        others = (~cells.matches(sample, cells.NUMBER_LIKE + r"|(?i)^([+-]?inf(inity)?|true|false)$")).sum()
        # Among few values, words that recur are more of them, as R is among gears.
        if others > len(sample) / 2 or (others > max(2, len(sample) // FEW) and len(sample.unique()) <= FEW):
            return _role_of_labels(words, column), ""
    units = [] if is_plain else cells.units_in(sample)
    if len(units) > 1 or _are_codes(sample):
        role = FREE_TEXT if "" in units else _role_of_labels(words, column)
        return role if role != FREE_TEXT else "numbers with several units" if units else IDENTIFIER, ""
    if units:
        return NUMBER, units[0]
    values = cells.read_numbers(column[:_MOST_ROWS], mark or cells.decimal_mark([sample]) or ".")
    return _role_of_numbers(words, column, values), ""


def _words_in(name: str) -> list[str]:
    """A name that has digits alone, such as a wavelength, is one word."""
    return re.findall(r"[^\W\d_]+|#", name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))) or name.split()


def _is_named_as_identifier(words: list[str] | None) -> bool:
    if words is None:
        return False
    if words in ([], ["unnamed"], ["index", "level"]):  # These stand for pandas' index, when it has no name.
        return True
    return words[-1] in _IDENTIFYING_WORDS or words[0] == "id" or (len(words) == 1 and words[0] in _DOCUMENTS)


def _role_of_numbers(words: list[str] | None, column: pa.Array, values: np.ndarray) -> str:
    known = values[np.isfinite(values)] if _is_named_as_identifier(words) else values[:0]
    if len(known) > 2 and (known % 1 == 0).mean() > NEARLY_ALL:
        # "Air quality index" and "room number" are no identifiers, unless they behave as one.
        distinct, is_rising = len(np.unique(known)), (known[1:] >= known[:-1]).mean() > NEARLY_ALL
        if distinct > NEARLY_ALL * len(known) or (is_rising and _have_few_rows_each(distinct, len(known))):
            return IDENTIFIER
        if words and "id" in words:
            return CATEGORY if _role_of_labels(words, column) == CATEGORY else IDENTIFIER
    return COUNTER if is_counter(values) else NUMBER


def _role_of_labels(words: list[str] | None, column: pa.Array) -> str:
    labels = pc.utf8_lower(cells.without_gaps(column)).drop_null().dictionary_encode()
    rows, distinct, is_named = len(labels), len(labels.dictionary), _is_named_as_identifier(words)
    if 2 * distinct > rows and (is_named or distinct > FEW):
        are_serials = cells.matches(labels.dictionary[: cells.SAMPLE_CELLS], r"^\S*\d\S*$").mean() > NEARLY_ALL
        return IDENTIFIER if is_named or (are_serials and distinct > NEARLY_ALL * rows) else FREE_TEXT
    if _have_few_rows_each(distinct, rows):
        codes = labels.indices.to_numpy()
        # Each value passes, and later rows bring new ones.
        are_in_runs = NEARLY_ALL * np.count_nonzero(np.diff(codes)) < distinct
        if np.bincount(codes).max() <= 3 * _ROWS_OF_ONE_THING and (are_in_runs or is_named):
            return IDENTIFIER
    return CATEGORY


def _have_few_rows_each(distinct: int, rows: int) -> bool:
    return distinct > FEW and rows <= _ROWS_OF_ONE_THING * distinct
