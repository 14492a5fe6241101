"""Decides what each column of a table is: a number, a category, or something that no detector should judge."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data import cells
from fastsvdd.data.counters import counts_upward
from fastsvdd.runtime.array_ops import LARGEST_VALUE

NUMBER, CATEGORY = "number", "category"
TIME, IDENTIFIER, FREE_TEXT, EMPTY, RESULT = "time", "identifier", "free text", "empty", "a result"
NESTED = "lists or structs"
RESULTS = ("anomaly_score", "p_value", "is_anomaly", "top_reason")  # Columns that an earlier run has added.

_MOST_ROWS = 200_000  # The first so many rows show whether values repeat or count upward.
_FEW = 20  # Fewer values than this show no pattern.
_ROWS_OF_ONE_THING = 10  # An order or a visit has up to about so many rows. A shop or a machine has more.
_IDENTIFYING_WORDS = {"id", "uuid", "guid", "key", "index", "idx", "no", "nr", "number", "#"}
_DOCUMENTS = {"order", "invoice", "ticket", "transaction", "receipt", "serial", "row"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "month", "period", "at"}
_CODE = r"^(0\d{3,}|\d{16,})$"  # As a number it would lose its first zeros or its last digits.
_LEAST_DATE = 1e7  # A date that is written as one number has at least eight digits.
_DATE_DIGITS = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d\d){0,3}$"
_MONTH_DIGITS = r"^(19|20)\d\d(0[1-9]|1[0-2])$"
_DAY_COUNT = r"^[34]\d{4}([.,]\d+)?$"  # A spreadsheet's days since 1900, from 1982 to 2036.


class Role(NamedTuple):
    kind: str  # NUMBER, CATEGORY, or why the column is not a feature.
    unit: str = ""  # What is written beside each number, such as "%" or "$".

    @property
    def is_feature(self) -> bool:
        return self.kind in (NUMBER, CATEGORY)


def name_key(name: str) -> str:
    """Names match whatever their letter case, spacing or accents."""
    letters = (letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return " ".join("".join(letters).casefold().replace("_", " ").split()).rstrip(".")


def spread(name: str, column: pa.Array) -> list[tuple[str, pa.Array]]:
    """The column as named plain columns: a struct's fields, the places in equally long lists of numbers, or itself."""
    kind = column.type
    if pa.types.is_struct(kind):
        fields = zip(kind, column.flatten(), strict=True)
        return [part for field, values in fields for part in spread(f"{name}.{field.name}", values)]
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.unique(pc.list_value_length(column)).drop_null().to_pylist()
        if len(lengths) == 1 and lengths[0] and cells.is_numeric(column.values):
            return [(f"{name}[{at}]", pc.list_element(column, at)) for at in range(lengths[0])]
    return [(name, column)]


def role_of(name: str, column: pa.Array, mark: str | None = None) -> Role:
    """The column's role, from its name and its cells. Its name is "" if the table's other columns alone have names."""
    if name in RESULTS:
        return Role(RESULT)
    kind, words = column.type, _words_in(name)
    if pa.types.is_duration(kind):
        return Role(NUMBER)
    if pa.types.is_temporal(kind):
        return Role(TIME)
    if column.null_count == len(column):
        return Role(EMPTY)
    if pa.types.is_nested(kind):
        return Role(NESTED)
    if not (cells.is_text(column) or cells.is_numeric(column) or pa.types.is_dictionary(kind)):
        return Role("binary")
    if pa.types.is_floating(kind) and not _TIME_WORDS.intersection(words) and _are_below(column, _LEAST_DATE):
        return _role_of_numbers(name, words, column, ".", "")  # No spelling could say otherwise, and text is slow.
    if not len(sample := cells.sample_of(column)):
        return Role(EMPTY)
    plain = cells.are_plain_numbers(sample)
    if _are_times(sample, words, plain):
        return Role(TIME)

    numeric = plain or cells.matches(sample, cells.NUMBER_LIKE + r"|(?i)^([+-]?inf(inity)?|true|false)$").mean() >= 0.5
    units = cells.units_in(sample) if numeric and not plain and cells.is_text(column) else []
    if numeric and len(units) > 1 and cells.matches(sample, f"^[^{cells.LETTER}$%]*$").mean() > 0.5:
        units = []  # A few cells with letters among plain numbers are stray words.
    declared = pa.types.is_dictionary(kind) and not cells.is_text(column)
    mark = mark or ("." if plain else cells.decimal_mark([sample]) if numeric else None) or "."
    if numeric and len(units) <= 1 and not declared and (pa.types.is_floating(kind) or not are_codes(sample)):
        return _role_of_numbers(name, words, column, mark, "".join(units))
    role = _role_of_labels(words, column)
    if role.kind == FREE_TEXT and numeric:
        return Role("numbers with several units" if units else IDENTIFIER)
    return role


def are_codes(sample: pa.Array) -> bool:
    """Whether these trimmed cells are digits that name something, such as postal codes or account numbers."""
    return bool(cells.matches(sample, _CODE).any() and cells.matches(sample, r"^\d{4,}$").mean() > 0.9)


def _words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|#", name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def _is_named_as_identifier(words: list[str]) -> bool:
    if not words or words == ["unnamed"]:  # pandas writes its index without a name, and reads that as "Unnamed: 0".
        return True
    return words[-1] in _IDENTIFYING_WORDS or words[0] == "id" or (len(words) == 1 and words[0] in _DOCUMENTS)


def _are_below(column: pa.Array, bound: float) -> bool:
    """Whether the column starts with some numbers, and none of them reaches the bound."""
    values = column[:_MOST_ROWS].to_numpy(zero_copy_only=False)
    return bool(np.fmax.reduce(values) < bound)


def _are_times(sample: pa.Array, words: list[str], plain: bool) -> bool:
    spellings = [_DATE_DIGITS] if plain else [cells.TIME_LIKE, _DATE_DIGITS]
    if _TIME_WORDS.intersection(words):
        spellings += [_MONTH_DIGITS, cells.UNIX_TIME]
    if {"date", "datetime", "timestamp"}.intersection(words):
        spellings.append(_DAY_COUNT)
    return any(cells.matches(sample, spelling).mean() > 0.8 for spelling in spellings)


def _role_of_numbers(name: str, words: list[str], column: pa.Array, mark: str, unit: str) -> Role:
    values = cells.read_numbers(column[:_MOST_ROWS], mark, unit)[0]
    values = values[~np.isnan(values)]
    if unit or len(values) < 3 or not (np.abs(values) < LARGEST_VALUE).all():
        return Role(NUMBER, unit)
    whole = bool((values == values.round()).all())
    if whole and (words or not name) and _is_named_as_identifier(words):
        distinct = len(np.unique(values))
        rising = bool((np.diff(values) >= 0).all())
        # "Air quality index" and "room number" are no identifiers, unless they behave as one.
        sure = not words or "id" in words
        if distinct > 0.9 * len(values) or (
            rising and distinct > _FEW and len(values) <= _ROWS_OF_ONE_THING * distinct
        ):
            return Role(IDENTIFIER)
        if sure and words:
            return Role(IDENTIFIER if _role_of_labels(words, column).kind != CATEGORY else CATEGORY)
    return Role(IDENTIFIER if counts_upward(values) or counts_upward(values[::-1]) else NUMBER)


def _role_of_labels(words: list[str], column: pa.Array) -> Role:
    labels = pc.utf8_lower(cells.without_gaps(column)).drop_null().dictionary_encode()
    rows, distinct = len(labels), len(labels.dictionary)
    named = bool(words) and _is_named_as_identifier(words)
    if 2 * distinct > rows:
        one_word = cells.matches(labels.dictionary[: cells.SAMPLE_CELLS], r"^\S*\d\S*$").all()
        return Role(IDENTIFIER if named or (one_word and distinct > 0.9 * rows) else FREE_TEXT)
    if distinct > _FEW and rows <= _ROWS_OF_ONE_THING * distinct:
        codes = labels.indices.to_numpy()
        in_runs = np.count_nonzero(np.diff(codes)) < 1.1 * distinct  # Each value passes, and later rows bring new ones.
        none_is_common = np.bincount(codes).max() <= 3 * _ROWS_OF_ONE_THING
        if none_is_common and (in_runs or named):
            return Role(IDENTIFIER)
    return Role(CATEGORY)
