"""Notices columns that only count upward."""

import numpy as np

from fastsvdd.data.rows import Rows
from fastsvdd.data.schema import Schema
from fastsvdd.runtime.array_ops import LARGEST_VALUE
from fastsvdd.runtime.reporting import warn

_FEWEST_ROWS = 20
_ROWS_READ = 256
_FIRST_VALUES = 1 << 18  # The steps between neighbouring rows are measured among so many values.
_RISING, _FALLING = 0.8, 0.02  # The shares of a counter's steps that at least rise, and at most fall.
_UNIX_TIME = 1e9


def warn_of_counters(schema: Schema, rows: Rows) -> None:
    """Warns of identifiers and clocks: every later row lies beyond their training range."""
    if len(rows) < _FEWEST_ROWS or len(rows.shape) != 2:
        return
    glance = rows.host(np.arange(_FEWEST_ROWS) * (len(rows) - 1) // (_FEWEST_ROWS - 1))
    if (glance[1:] > glance[:-1]).sum(axis=0).max() < _RISING * (_FEWEST_ROWS - 2):
        return
    positions = np.unique(np.linspace(0, len(rows) - 1, _ROWS_READ).astype(np.intp))
    values = np.clip(rows.host(positions), -LARGEST_VALUE, LARGEST_VALUE).astype(np.float64)
    rising = (values[1:] > values[:-1]).sum(axis=0)
    falling = (values[1:] < values[:-1]).sum(axis=0)
    is_rising = (rising >= _RISING * len(values)) & (falling <= _FALLING * len(values))
    if not (columns := [column for column in np.flatnonzero(is_rising) if column not in schema.categories]):
        return
    first_rows = rows.host(slice(0, _FIRST_VALUES // rows.width + _FEWEST_ROWS))
    for column in columns:
        first = first_rows[:, column].astype(np.float64)
        if counts_upward(first[~np.isnan(first)].clip(-LARGEST_VALUE, LARGEST_VALUE)):
            warn(
                f"X's {schema.describe(int(column))} only counts upward, like an identifier or a time. Later rows "
                "will lie beyond its training range and raise false alarms. Drop it, unless the rows are merely sorted "
                "by it."
            )


def counts_upward(values: np.ndarray) -> bool:
    """Whether the values count upward, as against being a measurement by which the rows were sorted.

    The steps between sorted measurements are uneven: their deviation is at least their mean, and whole ones often tie.
    """
    steps = np.diff(values)
    if len(values) < _FEWEST_ROWS:
        return bool((steps == 1).all())
    if (steps < 0).mean() > 0.05 or not (steps > 0).any():
        return False
    if (steps > 0).mean() < 0.9:  # Only a counter gives each of many values the same number of rows.
        runs = np.diff(np.flatnonzero(steps))
        return len(runs) >= _FEWEST_ROWS and bool((runs == np.median(runs)).mean() > 0.9)
    forward = steps[steps > 0]
    usual = np.minimum(forward, np.quantile(forward, 0.95))  # A pause or a new series of numbers does not count.
    ties_expected = len(steps) / (2 * usual.mean())
    return bool(
        usual.std() < 0.6 * usual.mean()
        or values.min() > _UNIX_TIME  # Events may come at any pace.
        or ((steps % 1 == 0).all() and ties_expected > 10 and (steps == 0).sum() < 0.1 * ties_expected)
    )
