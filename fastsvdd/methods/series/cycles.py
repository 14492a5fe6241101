"""What recurs by the day or the week in a log: seasons, and jobs that keep a timetable."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

HOUR, DAY = 3600e6, 86400e6  # In microseconds, which a float64 holds exactly for centuries.
WEEK = 7 * DAY
_MOST_BINS = {DAY: 288, WEEK: 672}  # Five minutes of a day, and a quarter of an hour of a week.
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
        if (bins := min(most, round(period / step))) < 2:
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


SLOT = HOUR / 12  # What recurs is found to five minutes.
_JITTER = np.arange(-2, 3)  # In slots, before and after the usual time.
_NEARLY_ALWAYS = 0.9


def slots_of(local_times: Any) -> Any:
    """Each time's place in its week."""
    return local_times % WEEK // SLOT


def recurring_slots(local_times: np.ndarray, happens: np.ndarray) -> list[float]:
    """The slots of the week near which something happens on nearly every day, or in nearly every week, and twice."""
    slots = local_times // SLOT
    seen, week = np.unique(slots), np.arange(WEEK / SLOT)
    near, is_usual = np.isin(seen, slots[happens, None] + _JITTER), np.zeros(len(week), bool)
    for period in _MOST_BINS:
        count = int(period / SLOT)
        hits, cycles = (np.bincount(seen.astype(np.int64) % count, weights, count) for weights in (near, None))
        is_usual |= np.resize(hits >= np.maximum(2, _NEARLY_ALWAYS * cycles), len(week))
    return np.unique((week[is_usual, None] + _JITTER) % len(week)).tolist()


ROWS_TO_SEE_A_RATE = 64
RARE_JUMP = 1.5  # Times the 99th percentile of the changes. What is more frequent is normal for the views anyway.
_LESSER_JOBS = 4  # Jumps count down to this fraction of the largest ones.


class Job(NamedTuple):
    """The abrupt changes of one machine's channel that keep to a timetable, as those of a backup or a shift do."""

    machine: str
    channel: int
    slots: list[float]  # When one is due.
    edge: float  # A change above this is no noise.
    usual: float  # The channel's median.
    size: float  # From there to its furthest value in those slots.

    @classmethod
    def learn(cls, machine: str, channel: int, values: np.ndarray, local_times: np.ndarray) -> "Job | None":
        is_known = np.isfinite(values + local_times)
        values, local_times = values[is_known], local_times[is_known]
        if len(jumps := np.abs(np.diff(values, prepend=values[:1]))) < ROWS_TO_SEE_A_RATE:
            return None
        edge = RARE_JUMP * np.quantile(jumps, 0.99)
        happens = jumps > max(edge, np.sort(jumps)[-_LESSER_JOBS] / _LESSER_JOBS)
        slots = recurring_slots(local_times, happens)
        is_due = np.isin(slots_of(local_times), slots)
        # A channel that also jumps at other times has no job: hiding those at one hour would hide faults with them.
        if np.sum(happens & is_due) <= _NEARLY_ALWAYS * happens.sum():
            return None
        away = values[is_due] - (usual := np.median(values))
        return cls(machine, channel, slots, edge, usual, away[np.abs(away).argmax()])
