"""Turns a table as it comes into coordinates, in which one unit means about the same in every column."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any, TypeVar

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import torch

from fastsvdd.data import cells, roles
from fastsvdd.data.categories import GAP_WORDS, key_of
from fastsvdd.data.roles import Role
from fastsvdd.data.rows import read_array
from fastsvdd.runtime import native

T = TypeVar("T")
DURATION = "duration"  # The role of the time between two time columns.

_LARGEST = 1e250  # Sums of such values do not overflow.
_SAMPLE_ROWS = 16_384
_FEWEST_THREADED_ROWS = 16_384  # On fewer, the threads only wait for each other's turn in the interpreter.
_LINEAR_UNITS = 2  # Farther from the median than so many units, a column's scale turns logarithmic.
_BINS_A_UNIT, _BINS = 32, 2048  # Of the histogram from which tail shares are read.
_COMMON_SHARE, _MOST_COMMON = 0.03, 12  # Only such categories get a coordinate. The others count by their rarity.
_RARE_SHARE = 0.05  # A kind of cell is rare if it and all rarer kinds together make less than this share.
_RARITY_UNITS = 0.8  # For each factor of e below that share. One typo in 6,000 rows is then like a value 5 units out.
_FILLED, _EMPTY, _WORD = range(3)


def in_threads(work: Callable[[Any], T], items: Iterable[Any], rows: int) -> list[T]:
    """For NumPy's and Arrow's loops over so many rows, which each run on one core."""
    if rows < _FEWEST_THREADED_ROWS:
        return list(map(work, items))
    with ThreadPoolExecutor(native.threads()) as threads:
        return list(threads.map(work, items))


def _lower_quantile(values: np.ndarray, share: float) -> float:
    """``np.quantile`` takes longer to read its arguments than a short column takes to sort."""
    place = int(share * (len(values) - 1))
    return float(np.partition(values, place)[place])


def _arrow_columns(X: Any) -> list[tuple[Any, pa.Array]]:
    """Each column of a frame, an Arrow table or a matrix, with its name or position."""
    if nw.dependencies.is_pandas_dataframe(X):
        return [(name, _from_python(column)) for name, column in X.items()]
    if nw.dependencies.is_polars_dataframe(X):
        X = X.to_arrow()
    if isinstance(X, pa.Table):
        return [(name, column.combine_chunks()) for name, column in zip(X.column_names, X.columns, strict=True)]
    if isinstance(X, np.ndarray) and X.dtype.kind in "OU" and X.ndim == 2:
        return list(enumerate(map(_from_python, X.T)))
    values = read_array(X).host()
    if values.ndim not in (1, 2):
        raise ValueError(f"X must be a table of rows and columns, but has shape {values.shape}.")
    values = values if values.ndim == 2 else values[:, None]
    by_column = np.empty(values.shape[::-1], values.dtype)
    blocks = (slice(first, first + 4096) for first in range(0, len(values), 4096))  # These fit the cache.
    in_threads(lambda rows: np.copyto(by_column[:, rows], values[rows].T), blocks, len(values))
    return [(at, pa.array(column)) for at, column in enumerate(by_column)]


def _from_python(values: Any) -> pa.Array:
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Numbers and words are mixed.
        column = pa.array([str(value) for value in values])
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _rarities(counts: np.ndarray) -> np.ndarray:
    """The distance that each kind of cell adds, from their counts. The more rows share a kind, the less it adds."""
    ordered = np.sort(counts)
    as_rare = ordered.cumsum()[np.searchsorted(ordered, counts, "right") - 1]
    return (_RARITY_UNITS * np.log(_RARE_SHARE * counts.sum() / as_rare.clip(1))).clip(0).astype(np.float32)


class NumberColumn:
    """Centred on its median, in units of its mean deviation, and logarithmic far out."""

    def __init__(self, name: Any, written: pa.Array, mark: str = ".", unit: str = "") -> None:
        self.name, self._written, self._spelling = name, written, (mark, unit)
        values, words = cells.read_numbers(written, mark, unit)
        self.gaps = np.isnan(values)
        finite = (values if np.isfinite(values).all() else values[np.isfinite(values)]).clip(-_LARGEST, _LARGEST)
        sample = finite[:: 1 + len(finite) // _SAMPLE_ROWS] if len(finite) else np.zeros(1)
        self._range = (finite.min(), finite.max()) if len(finite) else (0, 0)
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
        scaled[self.gaps] = 0
        self.coordinates = np.copysign(np.log(np.abs(scaled) + np.sqrt(scaled * scaled + 1)), scaled) * _LINEAR_UNITS
        self.kinds = self.gaps.astype(np.int8) + words
        self.rarities = _rarities(np.array([np.count_nonzero(self.kinds == kind) for kind in (_FILLED, _EMPTY, _WORD)]))
        self.rarities[_FILLED] = 0

    def surprises(self) -> np.ndarray:
        """For each cell, −log of the share of cells that lie at least as far out on its side."""
        bins = (self.coordinates * _BINS_A_UNIT + (_BINS + 1) / 2).clip(0, _BINS - 1).astype(np.intp)
        counts = np.bincount(bins, minlength=_BINS)
        tails = np.minimum(counts.cumsum(), counts[::-1].cumsum()[::-1]).clip(1)
        return np.log(len(bins) / tails).astype(np.float32)[bins]

    def values(self, rows: np.ndarray) -> list[Any]:
        written = self._written.take(rows)
        numbers, words = cells.read_numbers(written, *self._spelling)
        values = self._in_python(numbers)
        for at in np.flatnonzero(np.isnan(numbers)):
            values[at] = written[at].as_py() if words[at] else None
        return values

    def values_at(self, coordinates: np.ndarray) -> list[Any]:
        numbers = self.median + np.sinh(coordinates.astype(float).round(4) / _LINEAR_UNITS) * _LINEAR_UNITS * self.unit
        return self._in_python(numbers.clip(*self._range))

    def _in_python(self, numbers: np.ndarray) -> list[Any]:
        if pa.types.is_duration(self._written.type):
            return [timedelta(seconds=seconds) for seconds in np.nan_to_num(numbers)]
        return numbers.tolist()


class CategoryColumn:
    """Its kinds are its values, the commonest first. Case and spacing do not matter, and a gap is a value too."""

    def __init__(self, name: Any, written: pa.Array) -> None:
        self.name = name
        spellings = cells.as_text(written).fill_null("").dictionary_encode()
        labels = [None if key_of(label) in GAP_WORDS else label.strip() for label in spellings.dictionary.to_pylist()]
        _, firsts, keys = np.unique(np.array([key_of(label or "") for label in labels], object), True, True)
        codes = keys[spellings.indices.to_numpy()]
        counts = np.bincount(codes)
        order = np.argsort(-counts, kind="stable")
        self.kinds, self.rarities = np.argsort(order).astype(np.int32)[codes], _rarities(counts[order])
        self._labels = np.array(labels, object)[firsts[order]]
        self.common = min(_MOST_COMMON, int((counts >= _COMMON_SHARE * len(codes)).sum()))

    def values(self, rows: np.ndarray) -> list[Any]:
        return self.values_at(self.kinds[rows])

    def values_at(self, kinds: np.ndarray) -> list[Any]:
        return self._labels[kinds.astype(np.intp)].tolist()


@dataclass
class Table:
    """The columns that are judged. A row's coordinates are its numbers, and then an indicator for each common value."""

    numbers: list[NumberColumn]
    categories: list[CategoryColumn]
    roles: dict[Any, str]  # Of all columns.

    @classmethod
    def read(cls, X: Any) -> "Table":
        columns = [
            (name if part_name == str(name) else part_name, part)
            for name, column in _arrow_columns(X)
            for part_name, part in roles.spread(str(name), column)
        ]
        mark = cells.decimal_mark(column for _, column in columns) or "."
        found = in_threads(lambda each: roles.role_of(str(each[0]), each[1], mark), columns, _length(columns))
        return cls.of([(name, column, role) for (name, column), role in zip(columns, found, strict=True)], mark)

    @classmethod
    def of(cls, columns: list[tuple[Any, pa.Array, Role]], mark: str) -> "Table":
        def read(name: Any, column: pa.Array, role: Role) -> tuple[str, Any]:
            if role.kind == roles.NUMBER:
                return role.kind, NumberColumn(name, column, mark, role.unit)
            if role.kind == roles.TIME:
                return role.kind, (name, cells.TimeReader().read(column))
            return role.kind, CategoryColumn(name, column) if role.kind == roles.CATEGORY else None

        found = in_threads(lambda each: read(*each), columns, _length(columns))
        numbers, categories, times = (
            [column for kind, column in found if kind == wanted]
            for wanted in (roles.NUMBER, roles.CATEGORY, roles.TIME)
        )
        durations = _durations(times)
        # In this order, the result does not depend on the order of the columns.
        return cls(
            sorted(numbers + durations, key=lambda column: (column.median, column.unit, str(column.name))),
            sorted(categories, key=lambda column: str(column.name)),
            {name: role.kind for name, _, role in columns} | {column.name: DURATION for column in durations},
        )

    @property
    def columns(self) -> list[Any]:
        return [*self.numbers, *self.categories]

    def __len__(self) -> int:
        return len(self.columns[0].kinds)

    def coordinates(self, rows: np.ndarray | slice) -> torch.Tensor:
        parts = [column.coordinates[rows] for column in self.numbers]
        parts += [column.kinds[rows] == kind for column in self.categories for kind in range(column.common)]
        return torch.from_numpy(np.array(parts or [0 * self.columns[0].kinds[rows]], np.float32)).T


def _length(columns: list[Any]) -> int:
    return len(columns[0][1]) if columns else 0


def _durations(times: list[tuple[Any, np.ndarray]]) -> list[NumberColumn]:
    """The time from each time column to the next later one. Times without a date pair only with each other."""
    durations = []
    usual = [
        (np.median(known.astype(np.int64)), str(name), values)
        for name, values in times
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
            durations.append(NumberColumn(name, pa.array(lengths, from_pandas=True)))
    return durations
