"""What recurs by the day or the week in a log: seasons, and jobs that keep a timetable."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.rows import NEARLY_ALL

HOUR, DAY = 3600e6, 86400e6  # In microseconds, which a float64 holds exactly for centuries.
WEEK, SLOT = 7 * DAY, HOUR / 12  # What recurs is found to five minutes.
ROWS_TO_SEE_A_RATE = 64
_MOST_UNEXPLAINED = 0.6  # The share of a signal's variance that a season may leave, on days that it has not seen.
_LEAST_COVERED = 0.8  # The share of the rows whose time another day must have.


def _timetables(bins: int) -> Iterator[np.ndarray]:
    """For each of a week's bins, the number that it shares with the same time on the days that are alike.

    Either all days are alike, or the working days and the weekend each are, or every day of the week is its own kind.
    """
    days, times = np.divmod(np.arange(7 * bins), bins)
    is_weekend = days // 2 == 1  # Times count from a Thursday.
    return (kind * bins + times for kind in (0, is_weekend, days))


class Season(NamedTuple):
    column: int
    period: float
    profile: np.ndarray  # At evenly spaced times of the period. It is NaN where training had no rows.
    start: float = 0.0  # The first of those times.

    def expected(self, local_times: np.ndarray) -> np.ndarray:
        positions = (local_times - self.start) / self.period * len(self.profile)
        whole = np.floor(np.nan_to_num(positions) + 1e-6).astype(np.int64)
        earlier, later = self.profile[np.array([whole, whole + 1]) % len(self.profile)]
        return earlier + np.nan_to_num(later - earlier) * (positions - whole)


@np.errstate(all="ignore")
def learn_season(
    column: int, values: np.ndarray, local_times: np.ndarray, step: float
) -> tuple[Season, np.ndarray] | None:
    """The season that predicts the values best, if any does well, and each row's departure from the other days."""
    known = np.isfinite(values + local_times)
    times, seen, bins = local_times[known], values[known], round(DAY / np.clip(step, SLOT, DAY))
    if not len(times):
        return None
    start, best, least_error = np.median(times % (DAY / bins)), None, _MOST_UNEXPLAINED
    cells = np.rint((times - start) / DAY * bins).astype(np.int64)
    own = np.unique(cells, return_inverse=True)[1]
    for timetable in _timetables(bins):
        shared = timetable[cells % len(timetable)]
        total = partial(np.bincount, shared, minlength=len(timetable))
        # A trend is no part of the season. It is measured between the rows that share a bin.
        elapsed = times - (total(times) / total())[shared]
        level = seen - (times - times.mean()) * np.sum(elapsed * seen) / np.sum(elapsed**2 + 1)
        others = np.divide(*(total(each)[shared] - np.bincount(own, each)[own] for each in (level, None)))
        errors = (level - others)[np.isfinite(others)]
        if len(errors) > _LEAST_COVERED * len(level) and (error := np.mean(errors**2) / level.var()) < least_error:
            departures = values.copy()
            departures[known] -= others
            best, least_error = (Season(column, WEEK, (total(level) / total())[timetable], start), departures), error
    return best


def slots_of(local_times: Any) -> Any:
    """Each time's place in its week."""
    return local_times % WEEK // SLOT


def recurring_slots(local_times: np.ndarray, happens: np.ndarray, jitter: int = 2) -> list[int]:
    """The slots of the week near which something happens on nearly all days of a kind.

    That must be two days at least, and more where a wide jitter makes a coincidence likely.
    """
    slots, shifts, is_usual = (local_times // SLOT).astype(np.int64), range(-jitter, jitter + 1), np.False_
    seen = np.unique(slots)
    near = np.isin(seen, slots[happens, None] + shifts)
    for timetable in _timetables(round(DAY / SLOT)):
        week = len(timetable)
        hits, days = (np.bincount(timetable[seen % week], weights, week)[timetable] for weights in (near, None))
        is_usual = is_usual | (hits >= np.maximum(1 + jitter / 2, NEARLY_ALL * days))
    return np.unique((np.argwhere(is_usual) + shifts) % week).tolist()


_JITTERS = (2, 6)  # In slots: ten minutes, or half an hour for a job whose length varies.
_LESSER_JOBS = 4  # Jumps count down to this fraction of the largest ones.
_LARGER_RUN = 1.5  # A run of a job may be this many times the size of any in training.


class Job(NamedTuple):
    """The abrupt changes of one machine's channel that keep to a timetable, as those of a backup or a shift do."""

    machine: str
    channel: int
    slots: list[int]  # When one is due.
    edge: float  # A change above this is no noise.
    usual: float  # The channel's median.
    size: float  # From there to its furthest value in those slots.
    least: float = 0.0  # A smaller change is not the job having run.

    @classmethod
    def learn(cls, machine: str, channel: int, values: np.ndarray, local_times: np.ndarray) -> "Job | None":
        is_known = np.isfinite(values + local_times)
        values, local_times = values[is_known], local_times[is_known]
        if len(values) < ROWS_TO_SEE_A_RATE:
            return None
        jumps, slots = np.abs(np.diff(values, prepend=values[0])), slots_of(local_times)
        edge = 2 * np.quantile(jumps, 0.95)
        least = max(2 * edge, np.sort(jumps)[-_LESSER_JOBS] / _LESSER_JOBS)
        happens = jumps > least
        due = max(
            (recurring_slots(local_times, happens, jitter) for jitter in _JITTERS),
            key=lambda due: np.isin(slots[happens], due).sum(),
        )
        # A channel that often jumps at other times has no job: hiding the jumps of one hour would hide faults too.
        is_due = np.isin(slots, due)
        if np.sum(happens & is_due) <= 2 * np.sum(happens & ~is_due) or is_due.mean() > 1 / _LESSER_JOBS:
            return None
        away = values[is_due] - (usual := np.median(values))
        return cls(machine, channel, due, edge, usual, max(away, key=abs), least)

    def hide(self, rows: np.ndarray, local_times: np.ndarray, state: Any = None) -> tuple[float, bool | None]:
        """Empties the cells in which the job runs. If it is skipped, the first row after its time loses its size.

        The state, which it also returns, is the last value before that time, and whether the job is still awaited, or
        None at other times.
        """
        is_due = np.isin(slots_of(local_times), self.slots)
        before, is_awaited = state or (self.usual, False)
        cuts = np.flatnonzero(np.diff(is_due)) + 1
        for part, is_its_time in zip(np.split(rows[:, self.channel], cuts), is_due[[0, *cuts]], strict=True):
            if is_its_time:
                away = np.abs(part - before)
                is_awaited = is_awaited is not False and not (away > max(self.edge, self.least)).any()
                part[(away > self.edge) & (away < _LARGER_RUN * abs(self.size))] = np.nan
            else:
                before = np.append(before, part[np.isfinite(part)])[-1]
                part[0] -= self.size if is_awaited else 0
                is_awaited = None
        return before, is_awaited
