"""What a signal usually is at each time of the day or the week."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsvdd.methods.series.times import DAY

_MOST_BINS = {DAY: 288, 7 * DAY: 672}  # Five minutes of a day, and a quarter of an hour of a week.
_FEWEST_BINS = 4
_MOST_UNEXPLAINED = 0.6  # The share of a signal's variance that a season may leave, on cycles that it has not seen.
_LEAST_COVERED = 0.8  # The share of the rows whose time another cycle must have.


class Season(NamedTuple):
    column: int
    period: float
    profile: np.ndarray  # At evenly spaced times of the period. It is NaN where training had no rows.

    def expected(self, local_times: np.ndarray) -> np.ndarray:
        return _between(self.profile[None], 0, local_times / self.period * len(self.profile))


def learn_season(
    column: int, values: np.ndarray, local_times: np.ndarray, step: float
) -> tuple[Season, np.ndarray] | None:
    """The daily or weekly season that predicts the values best, if either does well.

    With it comes what each row is expected to be, going by the other days or weeks alone.
    """
    known = np.isfinite(values) & np.isfinite(local_times)
    if known.sum() < 2 or np.ptp(local_times[known]) < DAY:
        return None
    local_times = np.where(known, local_times, local_times[known][0])
    elapsed = (local_times - local_times[known].mean()) / local_times[known].std()
    level = values - elapsed * np.mean((elapsed * values)[known])  # A trend is no part of the season.
    best, least_error = None, _MOST_UNEXPLAINED * float(level[known].var())
    for period, most in _MOST_BINS.items():
        if (bins := min(most, round(period / step))) < _FEWEST_BINS:
            continue
        positions = local_times / period * bins
        cycles, slots = np.divmod(np.rint(positions).astype(np.int64), bins)
        cycles = np.unique(cycles, return_inverse=True)[1]
        cells, shape = (cycles * bins + slots)[known], (cycles.max() + 1, bins)
        counts = np.bincount(cells, minlength=shape[0] * bins).reshape(shape)
        sums = np.bincount(cells, level[known], shape[0] * bins).reshape(shape)
        with np.errstate(invalid="ignore", divide="ignore"):
            profile = sums.sum(axis=0) / counts.sum(axis=0)
            others = counts.sum(axis=0) - counts
            expected = _between(np.where(others > 0, (sums.sum(axis=0) - sums) / others, np.nan), cycles, positions)
        errors = (level - expected)[known]
        if np.isfinite(errors).mean() >= _LEAST_COVERED and (error := float(np.nanmean(errors**2))) < least_error:
            best, least_error = (Season(column, period, profile), expected), error
    return best


def _between(profiles: np.ndarray, which: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
    """The profiles between their bins. They wrap around."""
    bins, whole = profiles.shape[1], np.floor(np.nan_to_num(positions) + 1e-6)
    earlier, later = (profiles[which, (whole.astype(np.int64) + ahead) % bins] for ahead in (0, 1))
    return earlier + np.nan_to_num(later - earlier) * (positions - whole)


def departures(signals: np.ndarray, seasons: Sequence[Season], expected: Sequence[np.ndarray]) -> np.ndarray:
    """The signals, and after them a column for each season: its signal minus what was expected."""
    return np.column_stack(
        [signals, *(signals[:, own.column] - usual for own, usual in zip(seasons, expected, strict=True))]
    )
