"""Finds the rows that depend on each other: those of a group, copies, and neighbours in time.

A row looks more normal than a fresh one to a model that has seen a row which depends on it, so calibration leaves
dependent rows out together.
"""

from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.rows import FEW, ArrayRows, Rows, SparseRows, as_array
from fastsvdd.data.training import Training
from fastsvdd.runtime.array_ops import CHUNK_VALUES, LARGEST_VALUE, fingerprint_terms, fingerprints
from fastsvdd.runtime.native import is_tensor

_MOST_COPIES = (4, 32)  # The bounds of the number of equal rows that can still be one observation.
_LIKE_CHANCE = 0.1  # Ties are by chance if it explains at least this share of the distinct rows that have any.
_LONGEST_LAG = 512
_ANCHORS = 512
_NEAR = 0.75  # Rows are alike while they differ by less than this share of what rows far apart do.
_COPY = 0.2  # Rows that differ by less than this share of that limit may be one observation, and others a small class.
_FEW_PLACES = 8  # Shorter runs of such rows are taken for one observation, and longer ones may be a class.
_STANDARD_ERRORS = 3  # By which a later row must be farther than the next one, for rows to be taken as in time.


class DependentRows(NamedTuple):
    families: np.ndarray | None  # Rows with one number go together, on any rank. None if every row is alone.
    number: int  # Of families. They are numbered from 0: copies in the order of their first rows.
    lag: int  # The rows within so many places of a row go with it too.


def find_dependent_rows(training: Training, find_copies: bool = True) -> DependentRows:
    if training.groups is not None:
        known = np.unique(training.ranks.join(np.unique(training.groups)))
        return DependentRows(np.searchsorted(known, training.groups), len(known), 0)
    families, count = _copies(training) if find_copies else (None, training.total)
    return DependentRows(families, count, neighbour_lag(training.rows, training.sampler))


def _copies(training: Training) -> tuple[np.ndarray | None, int]:
    """Numbers the rows so that one observation that was stored several times has one number."""
    own = training.rows.fingerprints()
    if is_tensor(own) and training.ranks.size == 1 and len(own.unique()) == len(own):
        return None, len(own)  # Nothing had to leave the GPU.
    prints = training.ranks.join(as_array(own))
    ordered = np.sort(prints)
    if (ordered[1:] != ordered[:-1]).all():
        return None, len(prints)
    _, first, pattern, counts = np.unique(prints, return_index=True, return_inverse=True, return_counts=True)
    # This is above 1 if the table was repeated. The counts of a few distinct rows may share a factor by chance.
    repeats = np.gcd.reduce(counts) if len(counts) >= FEW else 1
    if _ties_by_chance(training, len(counts)) > _LIKE_CHANCE * (counts > repeats).mean():
        most = repeats  # Fresh rows will tie as well.
    else:  # A row with far more copies than the others is a real mode.
        most = max(repeats, np.clip(2 * np.quantile(counts, 0.9), *_MOST_COPIES))
    if most == 1:
        return None, len(prints)
    leaders = np.where(counts[pattern] <= most, first[pattern], np.arange(len(prints)))
    numbers = np.cumsum(leaders == np.arange(len(prints))) - 1
    start = training.ranks.before(len(training))
    return numbers[leaders[start : start + len(training)]], int(numbers[-1]) + 1


def _ties_by_chance(training: Training, patterns: int) -> float:
    """About how many of so many distinct rows would equal a given one by chance.

    Rows that tie by chance are coarse enough to agree in single columns, and often in all columns but one.
    """
    sample = training.pooled_sample(max(16, min(4096, CHUNK_VALUES // training.rows.width)))
    sample = np.nan_to_num(sample.reshape(len(sample), -1), nan=-LARGEST_VALUE).clip(-LARGEST_VALUE, LARGEST_VALUE)
    prints, first = np.unique(fingerprints(sample), return_index=True)
    if (pairs := len(first) * (len(first) - 1) / 2) < 1:
        return np.inf
    ordered = np.sort(sample[first], axis=0)
    steps = np.diff(ordered, axis=0)
    finest = steps.min(axis=0, where=steps > 0, initial=np.inf)
    neighbours = ((steps > 0) & (steps < 1.5 * finest)).sum(axis=0)  # On the column's grid, if it has one.
    in_one = np.maximum(_equal_pairs(ordered), (neighbours - 1) / 2).clip(0) / pairs
    in_the_rest = _equal_pairs(np.sort(prints[:, None] - fingerprint_terms(sample[first]), axis=0)) / pairs
    # The first estimate holds however the columns depend on each other, unless one follows from the others.
    return float(patterns * max((in_the_rest * in_one / (1 - in_one).clip(0.1)).max(), in_one.prod()))


def _equal_pairs(ordered: np.ndarray) -> np.ndarray:
    """How many pairs of rows are equal in each sorted column."""
    places = np.arange(1, len(ordered))[:, None]
    return (places - np.maximum.accumulate(places * (ordered[1:] != ordered[:-1]), axis=0)).sum(axis=0)


def neighbour_lag(rows: Rows, rng: np.random.Generator) -> int:
    """How many rows on each side of a row depend on it: 0 unless the rows follow each other in time."""
    dense = _projected(rows) if isinstance(rows, SparseRows) else rows
    lag = _near_copies(dense, rng, _ANCHORS) and _near_copies(dense, rng, 8 * _ANCHORS)  # Few settle most tables.
    return lag if len(rows.shape) != 3 or len(rows) < 2 else min(max(lag, _overlapping(rows)), len(rows) // 10)


def _projected(rows: SparseRows) -> Rows:
    """A few random sums of each sparse row's values. Rows that are alike stay alike, at a cost that ignores zeros."""
    matrix, buckets = rows.matrix, 4099
    folded = type(matrix)((matrix.data, matrix.indices % buckets, matrix.indptr), (len(rows), buckets))
    return ArrayRows(folded @ np.random.default_rng(0).normal(size=(buckets, 8)))


def _overlapping(windows: Rows) -> int:
    """How many windows it takes to move on by a whole window."""
    first, second = windows.host(np.array([0, 1]))
    length = len(first)
    strides = (stride for stride in range(1, length) if np.array_equal(first[stride:], second[:-stride], True))
    return -(-length // next(strides, length))


def _sort_keys(steps: np.ndarray) -> np.ndarray:
    """The columns by which a table is sorted, from steps to later rows. A key moves one way while earlier keys tie."""

    def one_way(steps: np.ndarray) -> Any:
        return ~((steps > 0).any(axis=0) & (steps < 0).any(axis=0))

    keys = first = one_way(steps)
    tied = tied_at_first = steps[~(np.abs(steps[:, first]) > 0).any(axis=1)]
    while (moving := one_way(tied) & (np.abs(tied) > 0).any(axis=0)).any():
        keys, tied = keys | moving, tied[~(np.abs(tied[:, moving]) > 0).any(axis=1)]
    return keys if len(tied_at_first) - len(tied) >= FEW else first  # A few steps agree by chance.


def _near_copies(rows: Rows, rng: np.random.Generator, most_anchors: int) -> int:
    """The distance in rows at which neighbours stop being alike, if that is because they follow each other in time.

    Rows a few places apart are compared with rows a fortieth of the table apart, and not with random ones. In a table
    that is sorted by some columns, both differ alike in the others, and the sorted ones are ignored.
    """
    farthest = min(len(rows) // 40, _LONGEST_LAG)
    if farthest < 2:
        return 0
    choices = len(rows) - max(farthest, _FEW_PLACES)
    count = min(most_anchors, choices, max(64, CHUNK_VALUES // 4 // rows.width))
    anchors = np.sort(rng.choice(choices, count, replace=False))

    def read(lag: int) -> np.ndarray:
        # An empty cell stays NaN, and is passed over.
        return np.clip(rows.host(anchors + lag).reshape(count, -1), -LARGEST_VALUE, LARGEST_VALUE).astype(np.float64)

    values = read(0)
    steps = np.diff(values, axis=0)
    deviations = np.sort(np.fmax(np.abs(values - values[rng.permutation(count)]), 0), axis=0)
    spread = np.where(deviations[count * 9 // 10] > 0, deviations[count * 9 // 10], deviations[-1])
    varied = ~_sort_keys(np.concatenate([steps, read(1) - values])) & (spread > 0)

    def distances(lag: int, others: np.ndarray = values) -> np.ndarray:
        changes = np.minimum(np.abs(read(lag) - others), spread)[:, varied] / spread[varied]
        return np.square(np.fmax(changes, 0)).sum(axis=1)

    near, lag = _NEAR * distances(farthest).sum(), 0
    while lag + 1 < farthest and distances(lag + 1).sum() < near:
        lag += 1 + (lag + 1) // 4
    if not lag or most_anchors == _ANCHORS:  # So few can show that rows are unlike, but not why they are alike.
        return lag
    lag, to_next = min(lag, farthest - 1), distances(1)

    # Neighbours are alike in a table that is sorted by class too, but there the next row is no nearer than a later row
    # of the class. The tighter half of the triangles (row, next row, later row) lies within classes, and choosing them
    # by their perimeter favours no side. Three equal rows tell nothing.
    are_copies = np.quantile(to_next, 0.25) < _COPY * near / count  # Their run must have ended at the later row.
    later = max(_FEW_PLACES if are_copies else 2, lag // 2)
    to_later = distances(later)
    perimeters = to_next + to_later + distances(later, read(1))
    gains = (to_later - to_next)[perimeters <= np.quantile(perimeters, (1 + (perimeters == 0).mean()) / 2)]
    return lag if gains.sum() > _STANDARD_ERRORS * np.linalg.norm(gains) else 0
