"""Recognises columns that only count upward or downward. Every later row lies beyond their training range."""

import numpy as np

from fastsvdd.data.rows import FEW, Rows
from fastsvdd.runtime.array_ops import CHUNK_VALUES

_UNIX_TIME = 1e9  # From 2001 to 2033, its seconds, milliseconds and so on begin with a 1.


def counters_in(rows: Rows) -> list[int]:
    """The positions of a matrix's counters."""
    if len(rows) < FEW:
        return []
    glance = rows.host(np.arange(FEW) * (len(rows) - 1) // (FEW - 1))
    if not len(rising := np.flatnonzero((glance[1:] > glance[:-1]).sum(axis=0) > FEW * 3 // 4)):
        return []
    first_rows = rows.host(slice(CHUNK_VALUES // rows.width + FEW))
    return [column for column in rising.tolist() if is_counter(first_rows[:, column].astype(np.float64))]


def is_counter(values: np.ndarray) -> bool:
    """Whether the values count, as against being a measurement by which the rows were sorted.

    The steps between sorted measurements are uneven: their deviation is at least their mean, and whole ones often tie.
    """
    rises, falls = np.count_nonzero(values[1:] > values[:-1]), np.count_nonzero(values[1:] < values[:-1])
    if FEW * min(rises, falls) > len(values) or len(values := values[np.abs(values) < 1e30]) < FEW:
        return False
    steps = np.diff(values if rises > falls else values[::-1])
    if (steps > 0).mean() < 0.9:  # Only a counter gives each of many values the same number of rows.
        runs = np.diff(np.flatnonzero(steps))
        return len(runs) >= FEW and bool((runs == max(2, np.median(runs))).mean() > 0.9)
    forward = steps[steps > 0]
    usual = np.minimum(forward, np.quantile(forward, 0.95))  # A pause or a new series of numbers does not count.
    ties_expected = len(steps) / (2 * usual.mean())
    return bool(
        usual.std() < 0.6 * usual.mean()
        or (np.median(values) > _UNIX_TIME and np.log10(np.median(values) / 2) % 3 > np.log10(500))  # At any pace.
        or (not np.median(steps % 1) and ties_expected > 10 * max(1, (steps == 0).sum()))
    )
