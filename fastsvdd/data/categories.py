"""Finds the values of a frame's text columns, and gives each a code."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastsvdd.runtime.distributed import Group

UNSEEN = -1  # The code of a value that training never saw.
GAP_WORDS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"))  # As keys. pandas reads them as NaN.
_ALWAYS_FEW = 20  # More values than this are categories only if each appears in two rows on average.
_MANY = 256  # More values than this are categories only if they do not look like numbers, dates or serial numbers.
_ACCENTS = re.compile("[\u0300-\u036f]")
_WHOLE_NUMBER = re.compile(r"^(-?)0*(\d+)(?:[.,]0+)?$")
_NUMBER_OR_DATE = re.compile(r"(?i)[-+\d\s.,:/etz]*\d[-+\d\s.,:/etz]*|.*\b(19|20)\d\d\b.*")


def key_of(label: str) -> str:
    """Labels that differ only in letter case, spacing or accents are one category, and so are 3, 03 and 3.0."""
    plain = label if label.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", label))
    return _WHOLE_NUMBER.sub(r"\1\2", " ".join(plain.casefold().replace("_", " ").split()))


class Labels(tuple[str, ...]):
    """The known values of a categorical column. A value's code is its position."""

    def extended(self, found: Iterable[str], gaps_allowed: bool) -> "Labels":
        """These labels, and after them one spelling of each new value, so that every code keeps its meaning."""
        new = {key_of(label): label.strip() for label in sorted(found, reverse=True)}
        unwanted = GAP_WORDS if gaps_allowed else ()
        added = [new[key] for key in sorted(new) if key not in self._codes_by_key and key not in unwanted]
        return Labels([*self, *added]) if added else self

    def codes(self, column: nw.Series[Any], gaps_allowed: bool) -> np.ndarray:
        """Each cell's code as a float, with NaN for an empty cell."""
        if nw.dependencies.is_pyarrow_chunked_array(cells := column.to_native()):  # Arrow finds the distinct ones.
            encoded = cells.combine_chunks().dictionary_encode()
            found = encoded.dictionary.to_pylist()
            known = [np.nan if value is None else self._code(label_of(value), gaps_allowed) for value in found]
            return np.array([*known, np.nan])[encoded.indices.cast("int64").fill_null(-1).to_numpy()]
        gaps = column.is_null().to_numpy()
        values = column.drop_nulls().to_list()
        by_value = {value: self._code(label_of(value), gaps_allowed) for value in set(values)}
        codes = np.full(len(column), np.nan)
        codes[~gaps] = np.fromiter(map(by_value.__getitem__, values), np.float64, len(values))
        return codes

    def _code(self, label: str, gaps_allowed: bool) -> float:
        if (code := self._codes_by_label.get(label)) is not None:
            return code
        key = key_of(label)
        return self._codes_by_key.get(key, np.nan if gaps_allowed and key in GAP_WORDS else UNSEEN)

    @cached_property
    def _codes_by_label(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self)}

    @cached_property
    def _codes_by_key(self) -> dict[str, int]:
        return {key_of(label): code for code, label in enumerate(self)}


Categories = dict[int, Labels]  # By the position of their column.


def label_of(value: Any) -> str:
    """A value as text. 3.0 is written as 3, since one empty cell turns a pandas column of integers into floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def distinct_labels(column: nw.Series[Any]) -> set[str]:
    return set(map(label_of, column.drop_nulls().unique().to_list()))


def find_categories(columns: dict[int, nw.Series[Any]], gaps_allowed: bool, group: Group) -> Categories:
    """The values of these text columns, over every rank's rows. Text that cannot be a category is an error."""
    mine = {position: _TextColumn(column) for position, column in columns.items()}
    shards = group.gather(mine)
    categories = {}
    for position in sorted({position for shard in shards for position in shard}):
        parts = [shard[position] for shard in shards if position in shard]
        labels = set().union(*(part.labels for part in parts))
        if not any(part.is_declared for part in parts):
            _require_recurring(parts, sorted(labels))
        categories[position] = Labels().extended(labels, gaps_allowed)
    return categories


def is_number(label: str) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True


class _TextColumn:
    """What the other ranks need to know of a column."""

    def __init__(self, column: nw.Series[Any]) -> None:
        self.name, self.rows, self.labels = column.name, len(column), distinct_labels(column)
        self.is_declared = column.dtype in (nw.Categorical, nw.Enum)
        self.runs = 0  # Of equal neighbours. They are counted only where `_require_recurring` needs them.
        if len(self.labels) > _MANY and not self.is_declared:
            values = column.drop_nulls().to_numpy()
            self.runs = 1 + int((values[1:] != values[:-1]).sum())


def _require_recurring(parts: list[_TextColumn], labels: list[str]) -> None:
    """Refuses text whose values later rows will not share. As a category, it would make all of them strange."""
    unique = len(labels) > max(_ALWAYS_FEW, sum(part.rows for part in parts) // 2)
    if not unique and len(labels) <= _MANY:
        return
    name, sample = parts[0].name, labels[:: 1 + len(labels) // 1000]
    cure = "If its values are categories, give it a categorical type."
    if sum(map(is_number, sample)) > len(sample) / 2:
        stray = next((f", and also {label!r}" for label in labels if not is_number(label)), "")
        raise ValueError(f"Column {name!r} holds numbers written as text{stray}. Convert it to numbers. {cure}")
    never_returns = 0 < sum(part.runs for part in parts) < 1.1 * len(labels)
    if unique or never_returns or sum(bool(_NUMBER_OR_DATE.fullmatch(label)) for label in sample) > 0.9 * len(sample):
        raise ValueError(
            f"Column {name!r} has {len(labels):,} different values (such as {labels[0]!r}), and looks like free text, "
            f"dates or identifiers. Drop it. {cure}"
        )
