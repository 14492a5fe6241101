"""Decides which of a table's columns are features."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.cli.reading.cells import as_text, looks_like_times, matches
from fastsvdd.cli.reading.source import Batch, Source, name_key
from fastsvdd.preparation.counters import is_counter
from fastsvdd.preparation.encoding import MOST_INDICATORS as MOST_CATEGORIES

RESULTS = ("anomaly_score", "p_value", "is_anomaly", "top_reason")
NUMBER, CATEGORY = "number", "category"
_WITH_UNIT = r"^\s*(-?[$€£¥] ?-?\d[\d.,]*|[+-]?\d[\d.,' \x{a0}\x{202f}]*[^\d]{0,6})\s*$"


@dataclass
class Choices:
    """The positions of the columns that the user named."""

    only: Collection[int] = ()
    excluded: Collection[int] = ()
    categorical: Collection[int] = field(default_factory=tuple)


def roles_of(source: Source, batch: Batch, choices: Choices) -> list[str]:
    """For each column NUMBER, CATEGORY, or why it is not a feature."""
    names = source.names

    def role(at: int) -> str:
        if at in choices.excluded:
            return "excluded"
        if at in choices.categorical:
            return CATEGORY
        if at not in choices.only and (choices.only or at >= len(names) - source.beside):
            return "not chosen"
        if names[at] in RESULTS and at not in choices.only:
            return "a result"
        found = _role_by_contents(
            source, batch.columns[at], names[at], unnamed=source.has_header and not source.header[at].strip()
        )
        if at not in choices.only or found in (NUMBER, CATEGORY):
            return found
        if found == "identifier":
            return NUMBER
        raise ValueError(
            f"Column {names[at]!r} cannot be a feature ({found}). If it has few values, pass --categorical."
        )

    return [role(at) for at in range(len(names))]


def _role_by_contents(source: Source, column: pa.Array, name: str, unnamed: bool) -> str:
    if looks_like_times(column):
        return "time"
    values, words = source.numbers.read(column, name)
    numbers = values[~np.isnan(values)]
    if words.sum() > len(numbers):
        distinct = pc.count_distinct(pc.utf8_lower(pc.utf8_trim_whitespace(as_text(column)))).as_py()
        if distinct <= min(MOST_CATEGORIES, (len(column) - column.null_count) / 2):
            return CATEGORY
        cells = as_text(column).drop_null()
        if (with_unit := matches(cells, _WITH_UNIT)).mean() > 0.8:
            raise ValueError(
                f"Column {name!r} holds numbers with a unit or spaces, such as "
                f"{cells[int(with_unit.argmax())].as_py()!r}. "
                "Save them as plain numbers, or pass --exclude."
            )
        return "free text"
    if not len(numbers):
        return "empty"
    return "identifier" if not words.any() and _identifies(numbers, name, unnamed) else NUMBER


def _identifies(numbers: np.ndarray, name: str, unnamed: bool) -> bool:
    if not np.isfinite(numbers).all() or len(numbers) < 3:
        return False
    if (numbers == numbers.round()).all() and (unnamed or name_key(name).split()[-1:] in (["id"], ["index"])):
        return len(np.unique(numbers[:100_000])) > 0.9 * min(len(numbers), 100_000)
    if numbers.min() > 1e9 and named_as_time(name):
        return True
    if len(numbers) < 20:
        return bool((np.diff(numbers) == 1).all())
    steps = np.diff(numbers)
    ordered = numbers if (steps > 0).mean() > 0.9 else numbers[::-1] if (steps < 0).mean() > 0.9 else None
    return ordered is not None and is_counter(ordered, np.arange(len(ordered)))


def named_as_time(name: str) -> bool:
    return any(word in name_key(name) for word in ("time", "date", "epoch"))
