"""Why a row is strange: a column, its value, and the value that was expected there."""

import math
from collections import UserList
from datetime import timedelta
from typing import Any, NamedTuple


class Reason(NamedTuple):
    """As text it reads like ``fare 52.0, expected about 3.5``."""

    column: Any  # Its name, or its position if it has none.
    value: Any  # None for an empty cell.
    expected: Any  # The value that would make the row most normal, given its other columns.

    def __str__(self) -> str:
        column = self.column if isinstance(self.column, str) else f"column {self.column}"
        return f"{column} {self.comparison()}"

    def comparison(self) -> str:
        """The text without the column's name."""
        value = "empty" if self.value is None else _whole_seconds(self.value)
        if isinstance(self.expected, float):
            return f"{value}, expected about {_rounded(self.expected, self.value)}"
        if isinstance(self.expected, timedelta):
            return f"{value}, expected about {_whole_seconds(self.expected)}"
        return f"{value}, expected {'empty' if self.expected is None else self.expected}"


class Reasons(UserList[Reason]):
    """A row's reasons. polars would refuse a plain list that mixes numbers, text and durations."""

    def __str__(self) -> str:
        return "; ".join(map(str, self))


def _whole_seconds(value: Any) -> Any:
    if not isinstance(value, timedelta):
        return value
    seconds = value.total_seconds()
    return f"{'-' * (seconds < 0)}{timedelta(seconds=round(abs(seconds))) if abs(seconds) > 10 else abs(value)}"


def _rounded(expected: float, value: Any) -> str:
    """Three digits, or as many more as show two of the difference from the value."""
    if isinstance(value, float) and abs(expected) < min(0.01, abs(value) / 1000):
        return "0"
    ratio = abs(expected / (value - expected)) if isinstance(value, float) and value != expected else 0
    text = f"{expected:.{2 + math.ceil(math.log10(ratio)) if 10 < ratio < math.inf else 3}g}"
    return f"{float(text):.15g}" if "e+" in text else text
