"""Finds a row's twins: its copies, and its neighbours in time. A row that is scored by a model which has seen its twin
looks more normal than a fresh row would, so calibration leaves twins out together."""

import numpy as np

from fastsvdd.inputs.rows import Rows

_FEW_COPIES = 4
_PATTERNS_TO_JUDGE = 50
_LONGEST_GAP = 512
_ANCHORS = 512
_NEAR = 0.75  # Rows are near copies while they differ by less than this share of what rows far apart do.


def fingerprints(values: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row of a contiguous array, equal for equal rows of one dtype."""
    words = (values + 0).reshape(len(values), -1).view(np.uint32)  # Adding zero turns −0 into 0.
    multipliers = np.random.default_rng(0).integers(1 << 64, size=words.shape[1], dtype=np.uint64) | np.uint64(1)
    return np.einsum("ij,j->i", words, multipliers, dtype=np.uint64)


def are_accidents(copies: np.ndarray) -> np.ndarray:
    """Which patterns, given how many rows have each, are one observation that was stored several times.

    Many copies are a real mode: fresh rows will match it exactly, and leaving it out would let unseen patterns pass.
    The exception is a whole table that was repeated, which shows in a factor common to all counts.
    """
    repeats = int(np.gcd.reduce(copies)) if len(copies) >= _PATTERNS_TO_JUDGE else 1
    return copies <= _FEW_COPIES * repeats


def neighbour_gap(rows: Rows, rng: np.random.Generator) -> int:
    """How many rows on each side of a row are its twins: 0 unless the rows follow each other in time."""
    gap = _near_copies(rows, rng)
    return gap if len(rows.shape) != 3 or len(rows) < 2 else min(max(gap, _overlapping(rows)), len(rows) // 10)


def _overlapping(windows: Rows) -> int:
    """How many windows it takes to move on by a whole window."""
    first, second = windows.host(np.array([0, 1]))
    length = len(first)
    strides = (stride for stride in range(1, length) if np.array_equal(first[stride:], second[:-stride]))
    return -(-length // next(strides, length))


def _near_copies(rows: Rows, rng: np.random.Generator) -> int:
    """The distance in rows at which neighbours stop being alike.

    Rows a few places apart are compared with rows a fortieth of the table apart, and not with random ones. In a table
    that is merely sorted, both differ alike in every column but the sorted one, which is ignored.
    """
    farthest = min(len(rows) // 40, _LONGEST_GAP)
    if farthest < 2:
        return 0
    count = min(_ANCHORS, len(rows) - farthest, max(64, (1 << 17) // rows.width))
    anchors = np.sort(rng.choice(len(rows) - farthest, count, replace=False))

    def read(lag: int) -> np.ndarray:
        # Far below overflow, whatever is squared or summed below.
        return np.clip(rows.host(anchors + lag).reshape(count, -1), -1e30, 1e30).astype(np.float64)

    values = read(0)
    steps = np.diff(values, axis=0)
    deviations = np.sort(np.abs(values - rng.permutation(values)), axis=0)
    spread = np.where(deviations[count * 9 // 10] > 0, deviations[count * 9 // 10], deviations[-1])
    varied = (steps > 0).any(axis=0) & (steps < 0).any(axis=0) & (spread > 0)

    def difference(lag: int) -> float:
        changes = np.minimum(np.abs(read(lag) - values), spread)[:, varied] / spread[varied]
        return float(np.square(changes).sum())

    near, lag = _NEAR * difference(farthest), 1
    while lag < farthest and difference(lag) < near:
        lag += 1 + lag // 4
    return min(lag, farthest) - 1
