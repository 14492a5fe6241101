"""Turns a table as it comes into coordinates, in which one unit means about the same in every column."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from fastsvdd.data.encoding import rows_as_rare
from fastsvdd.data.schema import Column
from fastsvdd.runtime import native

T = TypeVar("T")
DURATION = "duration"  # The role of the time between two time columns.

_LARGEST = 1e250  # Sums of such values do not overflow.
_MANY_ROWS = 16_384  # A longer column is measured on a sample. On a shorter one, threads only wait for each other.
_LINEAR_UNITS = 2  # Farther from the median than so many units, a column's scale turns logarithmic.
_BINS_A_UNIT = 32  # Of the histogram from which tail shares are read.
_COMMON_SHARE = 0.03  # Only such categories get a coordinate. The others count by their rarity.
_RARE_SHARE = 0.05  # A kind of cell is rare if it and all rarer kinds together make less than this share.
_RARITY_UNITS = 0.8  # For each factor of e below that share. One typo in 6,000 rows is then like a value 5 units out.
_FILLED, _EMPTY, _WORD = range(3)  # The kinds of cell among numbers.


def in_threads(work: Callable[[Any], T], items: Iterable[Any], rows: int) -> list[T]:
    """For NumPy's and Arrow's loops over so many rows, which each run on one core."""
    if rows < _MANY_ROWS:
        return list(map(work, items))
    with ThreadPoolExecutor(native.threads()) as threads:
        return list(threads.map(work, items))


def _lower_quantile(values: np.ndarray, share: float) -> float:
    """``np.quantile`` takes longer to read its arguments than a short column takes to sort."""
    place = int(share * (len(values) - 1))
    return float(np.partition(values, place)[place])


def _rarities(counts: np.ndarray) -> np.ndarray:
    """The distance that each kind of cell adds, from their counts. The more rows share a kind, the less it adds."""
    shares = rows_as_rare(counts).clip(1) / counts.sum()
    return (_RARITY_UNITS * np.log(_RARE_SHARE / shares)).clip(0).astype(np.float32)


class NumberColumn:
    """Centred on its median, in units of its mean deviation, and logarithmic far out."""

    def __init__(self, column: Column) -> None:
        self.name, self._column, values = column.name, column, column.values
        gaps, is_finite = np.isnan(values), np.isfinite(values)
        finite = values if is_finite.all() else values[is_finite] if is_finite.any() else np.zeros(1)
        sample = finite[:: 1 + len(finite) // _MANY_ROWS].clip(-_LARGEST, _LARGEST)
        self._range = np.clip([finite.min(), finite.max()], -_LARGEST, _LARGEST)
        self.median = _lower_quantile(sample, 0.5)
        # Wild values are cut off. With the root, a column that is mostly one value is scaled as by its deviation.
        deviations = np.abs(sample[sample != self.median] - self.median)
        share = max(len(deviations), 1) / len(sample)
        if not len(deviations):
            deviations = np.array([self._range[1] - self._range[0] or 1])
        usual = np.minimum(deviations, _lower_quantile(deviations, 0.99)).mean()
        self.unit = max(float(usual * share**0.5), 1 / _LARGEST)

        with np.errstate(over="ignore"):
            scaled = ((values - self.median) / (self.unit * _LINEAR_UNITS)).astype(np.float32).clip(-1e15, 1e15)
        scaled[gaps] = 0
        # This is the inverse hyperbolic sine. Without AVX-512, NumPy's own takes ten times as long.
        self.coordinates = np.copysign(np.log(np.abs(scaled) + np.sqrt(scaled * scaled + 1)), scaled) * _LINEAR_UNITS
        self.kinds = gaps.astype(np.int8)
        self.kinds[list(column.words)] = _WORD
        self.rarities = _rarities(np.bincount(self.kinds))
        self.rarities[_FILLED] = 0

    def surprises(self) -> np.ndarray:
        """For each cell, −log of the share of cells that lie at least as far out on its side."""
        bins = np.rint(self.coordinates * _BINS_A_UNIT).astype(np.intp)
        bins -= bins.min()
        counts = np.bincount(bins)
        tails = np.minimum(counts.cumsum(), counts[::-1].cumsum()[::-1]).clip(1)
        return np.log(len(bins) / tails).astype(np.float32)[bins]

    def values(self, rows: np.ndarray) -> list[Any]:
        numbers = self._column.values[rows]
        values = self._in_python(numbers)
        for at in np.flatnonzero(np.isnan(numbers)):
            values[at] = self._column.words.get(rows[at])
        return values

    def values_at(self, coordinates: np.ndarray) -> list[Any]:
        units = self.median / self.unit + np.sinh(coordinates.astype(float) / _LINEAR_UNITS) * _LINEAR_UNITS
        return self._in_python((units.round(4) * self.unit).clip(*self._range))  # Rounding keeps a 0 exact.

    def _in_python(self, numbers: np.ndarray) -> list[Any]:
        if self._column.is_duration:
            return [timedelta(seconds=seconds) for seconds in np.nan_to_num(numbers)]
        return numbers.tolist()


class CategoryColumn:
    """Its kinds are its values, the commonest first. A gap is a value too."""

    def __init__(self, column: Column) -> None:
        self.name, labels = column.name, [None, *(column.labels or ())]
        codes = np.nan_to_num(column.values, nan=-1).astype(np.intp) + 1
        counts = np.bincount(codes)
        order = np.argsort(-counts, kind="stable")
        self.kinds, self.rarities = np.argsort(order).astype(np.int32)[codes], _rarities(counts[order])
        self._labels = np.array(labels, object)[order]
        self.common = (counts >= _COMMON_SHARE * len(codes)).sum()

    def values(self, rows: np.ndarray) -> list[Any]:
        return self.values_at(self.kinds[rows])

    def values_at(self, kinds: np.ndarray) -> list[Any]:
        return self._labels[kinds.astype(np.intp)].tolist()


@dataclass
class Table:
    """The columns that are judged."""

    numbers: list[NumberColumn]
    categories: list[CategoryColumn]
    roles: dict[Any, str]  # Of all columns.

    @classmethod
    def of(cls, columns: list[Column], roles: dict[Any, str]) -> "Table":
        durations = _durations([column for column in columns if column.role == "time"])
        numbers = [column for column in columns if column.role == "number"] + durations
        categories = [column for column in columns if column.role == "category"]
        length = len(columns[0].values) if columns else 0
        # In this order, the result does not depend on the order of the columns.
        return cls(
            sorted(
                in_threads(NumberColumn, numbers, length),
                key=lambda column: (column.median, column.unit, str(column.name)),
            ),
            sorted(in_threads(CategoryColumn, categories, length), key=lambda column: str(column.name)),
            roles | {column.name: DURATION for column in durations},
        )

    @property
    def columns(self) -> list[Any]:
        return [*self.numbers, *self.categories]

    def __len__(self) -> int:
        return len(self.columns[0].kinds)

    def cells(self, rows: np.ndarray | slice) -> np.ndarray:
        """The numbers' coordinates, and then the categories' kinds."""
        parts = [column.coordinates[rows] for column in self.numbers] + [each.kinds[rows] for each in self.categories]
        return np.array(parts, np.float32).T.copy()

    def coordinates(self, cells: np.ndarray) -> np.ndarray:
        """The numbers, and then an indicator for each common category."""
        if not self.categories:
            return cells
        numbers, kinds = np.hsplit(cells, [len(self.numbers)])
        indicators = (
            own[:, None] == range(column.common) for column, own in zip(self.categories, kinds.T, strict=True)
        )
        coordinates = np.hstack([numbers, *indicators])
        return coordinates if coordinates.size else 0 * cells  # Distances need a coordinate.


def _durations(times: list[Column]) -> list[Column]:
    """The time from each time column to the next later one. Times without a date pair only with each other."""
    durations = []
    usual = [
        (np.median(known.astype(np.int64)), str(name), values)
        for name, _, values, *_ in times
        if len(known := values[~np.isnat(values)])
    ]
    for (_, start, starts), (_, end, ends) in pairwise(sorted(usual, key=lambda each: each[:2])):
        lengths = ends - starts
        dateless = [np.nanmax(values) < np.datetime64("1900-01-02") for values in (starts, ends)]
        if dateless[0] == dateless[1] and not np.isnat(lengths).all():
            name, day = f"{end} - {start}", np.timedelta64(1, "D")
            if dateless[0]:  # Midnight may lie between them, so it is the shorter way round.
                if np.nanmedian(lengths % day / day) > 0.5:
                    name, lengths = f"{start} - {end}", -lengths
                lengths = lengths % day
            durations.append(Column(name, "number", lengths / np.timedelta64(1, "s"), is_duration=True))
    return durations
