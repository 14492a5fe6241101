"""Puts a table's numbers on common scales, and finds the cells that break a rule which nearly all rows keep."""

from collections.abc import Callable
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np

from fastsvdd.core.reasons import Reason, meant
from fastsvdd.data.encoding import rows_as_rare
from fastsvdd.data.rows import DATELESS
from fastsvdd.data.schema import CATEGORY, NUMBER, TIME, Column

Scale = Callable[[np.ndarray], np.ndarray]
DURATION = "duration"  # The role of the time between two time columns.
CELLS_AT_ONCE = 1 << 17  # So many fit the cache. A sample has as many, or else `_FEWEST_SAMPLED` rows.

_FEWEST_SAMPLED = 256
_LARGEST = 1e150  # Products and ratios of such values do not overflow.
_FARTHEST = 1e15  # In a column's units. Its square fits a float32.
_RARE_SHARE = 0.03  # Of the rows. A commoner category gets an indicator, and a rule has fewer exceptions.
_WILD_FACTOR, _USUAL_SHARE = 3, 0.85  # For a column's unit, deviations are cut off at this multiple of that quantile.
_LEAST_SHARE = 0.01  # A logarithmic scale turns linear among this share of a column's values, the nearest to 0.
_COMPARED_COLUMNS = 3  # Of those with the next lower medians, that may be a column's lower bound.
_COMPARED_CATEGORIES = 8  # Of the columns before it by name, with which a category's values are paired.
_COMMON = 35  # More than the categories that one column can have above `_RARE_SHARE`.
_DECIMALS = np.arange(5)
_SECOND, _DAY = np.timedelta64(1, "s"), np.timedelta64(1, "D")


def compressed(units: np.ndarray) -> np.ndarray:
    """The scale of distances: linear within two units of the median, and logarithmic far out."""
    # This is 2 asinh(units / 2). Without AVX-512, NumPy's own takes ten times as long.
    halves = np.abs(units) / 2
    return np.copysign(2 * np.log(halves + np.sqrt(halves * halves + 1)), units)


def _rarity(count: Any, expected: Any) -> Any:
    """The evidence against each of ``count`` exceptions, where ``expected`` would be no surprise.

    Errors seldom repeat, so it falls quickly with their count.
    """
    return np.log(np.maximum(expected / count, 1)) / np.sqrt(count)


@np.errstate(all="ignore")
def _are_finer(values: np.ndarray, decimals: Any) -> np.ndarray:
    """Whether they have more than so many decimals, beyond float32's rounding. A slipped point often leaves one."""
    shifted = values * 10.0**decimals
    return np.abs(shifted - np.rint(shifted)) > np.finfo(np.float32).eps * (1 + np.abs(shifted))


def _quantiles(sample: np.ndarray, share: float) -> np.ndarray:
    """Of each column, without its NaNs. It is 1 if nothing is left. ``np.nanquantile`` takes many times as long."""
    places = share * (np.isfinite(sample).sum(axis=0) - 1)
    return np.nan_to_num(np.sort(sample, axis=0)[places.astype(int), range(len(places))], nan=1)


def _sizes(values: np.ndarray) -> np.ndarray:
    """The absolute values, with NaN for 0."""
    return np.where(values, np.abs(values), np.nan)


def _standardiser(sample: np.ndarray, scale: Scale = np.asarray) -> Scale:
    """It puts each column on that scale, centres it on its median, and divides it by its mean deviation."""
    median = _quantiles(sample := scale(sample), 0.5)
    sizes = _sizes(sample - median)
    totals = np.nansum(np.minimum(sizes, _WILD_FACTOR * _quantiles(sizes, _USUAL_SHARE)), axis=0)
    # With this root, a column that is mostly one value is scaled as by its standard deviation.
    counts = np.sqrt(np.isfinite(sizes).sum(axis=0) * np.isfinite(sample).sum(axis=0) + 1)
    unit = np.where(totals, totals / counts, 1)
    return np.errstate(over="ignore")(
        lambda values: ((scale(values) - median) / unit).astype(np.float32).clip(-_FARTHEST, _FARTHEST)
    )


class Table:
    """The columns that are judged: first ``width`` numbers, dates and durations, and then the categories."""

    def __init__(self, columns: list[Column], roles: dict[Any, str]) -> None:
        columns = sorted(columns, key=lambda column: str(column.name))
        times = [column for column in columns if column.role == TIME and not np.isnat(column.values).all()]
        durations = _durations(times)
        numbers = [column for column in columns if column.role == NUMBER] + durations + [*filter(_has_dates, times)]
        categories = [column for column in columns if column.role == CATEGORY]
        self.roles, self.width = roles | {column.name: DURATION for column in durations}, len(numbers)
        if not numbers + categories:
            found = ", ".join(f"{name} ({role})" for name, role in roles.items())
            raise ValueError(f"The table has no numbers or categories to judge. Its columns: {found or 'none'}.")
        if (count := len(columns[0].values)) < 3:
            raise ValueError(f"Finding outliers takes at least 3 rows, but the table has {count}.")

        self.sample_size = min(count, max(_FEWEST_SAMPLED, CELLS_AT_ONCE // len(columns)))
        self._values = list(map(_as_numbers, numbers + categories))
        sample = self.cells(np.linspace(0, count - 1, self.sample_size, dtype=int))[:, : self.width]
        sample = np.sort(sample.clip(-_LARGEST, _LARGEST), axis=0)
        # In the order of their medians, the result does not depend on the order in which the columns came.
        order = np.lexsort([np.nansum(sample, axis=0), _quantiles(sample, 0.5)])
        self.columns = [numbers[at] for at in order] + categories
        self._values[: self.width], sample = [self._values[at] for at in order], sample[:, order]

        self.linear = _standardiser(sample)  # On this scale a total is a linear function of its parts.
        # On this one a product is, and a tenth lies as far off as ten times.
        least = _quantiles(_sizes(sample), _LEAST_SHARE) + 1 / _LARGEST
        self.logarithmic = _standardiser(sample, lambda values: np.copysign(np.log(np.abs(values) / least + 1), values))
        self.steps = _quantiles(_sizes(np.diff(self.linear(sample), axis=0)), 0)  # The least between two of its values.

        self._common: list[tuple[int, ...]] = []
        self._numbered: list[np.ndarray] = []  # For each category so far, its common values from 1, and 0 for the rest.
        # The evidence against each cell from the rules that it breaks.
        self.rarities = np.zeros((count, len(self.columns)), np.float32, order="F")
        for at in range(self.width):
            self._find_odd_numbers(at, sample)
        for at in range(self.width, len(self.columns)):
            self._find_odd_categories(at)
        # Of each indicator: its column, its category, and a row that has it.
        self.indicated, self.codes, self.holders = np.array(self._common, int).reshape(-1, 3).T

    def __len__(self) -> int:
        return len(self.rarities)

    def _find_odd_categories(self, at: int) -> None:
        """Gives a rarity to a rare category, and to a common one that hardly ever goes with that of another column."""
        counts, most = np.bincount(values := self._values[at]), _RARE_SHARE * len(self)
        common = np.flatnonzero(counts >= min(most, counts[1:].max(initial=0)))[: _COMMON - 1]
        self._common += [(at, code, (values == code).argmax()) for code in common]
        rarities = _rarity(rows_as_rare(counts, counts).clip(1), most)[values]
        own = np.bincount(common, 1 + np.arange(len(common)), len(counts)).astype(np.int16)[values]
        for other in self._numbered[-_COMPARED_CATEGORIES:]:
            table = np.bincount(pairs := own * _COMMON + other, minlength=_COMMON**2).reshape(_COMMON, -1)
            expected = np.minimum(np.outer(table.sum(1), table.sum(0)) / len(self), most)
            expected[0] = expected[:, 0] = 0
            rarities = np.maximum(rarities, _rarity(table.clip(1), expected).take(pairs))
        self.rarities[:, at] = rarities
        self._numbered.append(own)

    def _find_odd_numbers(self, at: int, ordered: np.ndarray) -> None:
        """Gives a rarity to a rare gap, word or further decimal, and to two numbers in a rare order."""
        values, most, words = self._values[at], _RARE_SHARE * len(self), list(self.columns[at].words)
        self.rarities[words, at] = _rarity(len(words) or 1, most)
        # Each rule has a second column, which may be the same, and the rows that break it.
        decimals = (_are_finer(ordered[:, [at]], _DECIMALS).mean(axis=0) < _RARE_SHARE).argmax()
        rules = [(at, np.isnan(values)), (at, _are_finer(values, decimals))]
        rules += [(low, self._values[low] > values) for low in range(at)[-_COMPARED_COLUMNS:]]
        for other, is_broken in rules:
            if 0 < (count := np.count_nonzero(is_broken)) < most:
                # An order is no rule if the two columns' ranges alone would keep it.
                by_chance = 1 if other == at else ordered[:, at].searchsorted(ordered[:, other]).mean() / len(ordered)
                rarity = _rarity(count, min(most, by_chance * len(self)))
                self.rarities[np.flatnonzero(is_broken)[:, None], [other, at]] += rarity

    def cells(self, rows: np.ndarray | slice) -> np.ndarray:
        """The numbers, with NaN for a gap, and the categories' codes."""
        return np.array([values[rows] for values in self._values], float).T

    def points(self, cells: np.ndarray, scale: Scale) -> np.ndarray:
        """The numbers on that scale, and then an indicator for each common category. A NaN stays one."""
        indicators = 1 - np.sign(abs(cells[:, self.indicated] - self.codes))
        return np.hstack([scale(cells[:, : self.width]), indicators], dtype=np.float32)

    def reason(self, at: int, row: int, alike: int) -> Reason:
        """It expects the cell of the row that is ``alike``, or else a common category that is spelled much the same."""
        column = self.columns[at]
        value, expected = _written(column, row), _written(column, alike)
        if at >= self.width:
            common = {_written(column, holder) for holder in self.holders[self.indicated == at]} - {value, None}
            expected = meant(str(value), (*common,)) or expected
        return Reason(column.name, value, expected)


def _written(column: Column, row: int) -> Any:
    """A cell as Python's value. It is None if it is empty."""
    if np.isnan(value := column.values[row]):
        return column.words.get(row)
    if column.role == CATEGORY:
        return column.labels[int(value)]
    return timedelta(seconds=value) if column.is_duration else value.item()


def _as_numbers(column: Column) -> np.ndarray:
    """A gap is a category too. Times count from the year 1, so that their logarithms are nearly linear."""
    if column.role == CATEGORY:
        return np.nan_to_num(column.values + 1).astype(int)
    return (column.values - np.datetime64("0001")) / _SECOND if column.role == TIME else column.values


def _has_dates(times: Column) -> bool:
    return np.nanmax(times.values).astype("datetime64[D]") != DATELESS


def _durations(times: list[Column]) -> list[Column]:
    """The time from each time column to the next later one. Times without a date pair only with each other."""
    durations = []
    for start, end in pairwise(sorted(times, key=lambda column: np.nanmedian(_as_numbers(column)))):
        name, lengths = f"{end.name} - {start.name}", end.values - start.values
        if _has_dates(start) == _has_dates(end) and not np.isnat(lengths).all():
            if not _has_dates(start):  # Midnight may lie between them, so it is the shorter way round.
                if np.nanmedian(lengths % _DAY / _DAY) > 0.5:
                    name, lengths = f"{start.name} - {end.name}", -lengths
                lengths = lengths % _DAY
            durations.append(Column(name, NUMBER, lengths / _SECOND, is_duration=True))
    return durations
