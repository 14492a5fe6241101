"""Turns the times of a machine's rows into the steps of a series."""

from typing import NamedTuple

import numpy as np

from fastsvdd.methods.series.times import DAY, HOUR, Times
from fastsvdd.runtime.reporting import warn

SHORT_GAP = 6  # So many steps can always be missing without an incident.
_USUAL_GAPS = 3  # A hole is so many times longer than nearly all of training's intervals.
_ROWS_TO_SEE_A_RATE = 64
_SUMMER_TIME_MONTHS = (3, 4, 9, 10, 11)


class Pace(NamedTuple):
    """For each row: the time since the row before it, and what follows from that."""

    skipped: np.ndarray  # The steps without a row before it. More than SHORT_GAP stand for any longer break.
    is_after_hole: np.ndarray
    is_repeat: np.ndarray  # Its step already has a row.
    latest: float  # The time of the last row that moved the clock.


class Clock(NamedTuple):
    step: float  # The usual time between rows. It is 0 if most rows share their time with others.
    is_regular: bool  # Whether a longer interval means that rows were lost.
    longest_interval: float  # A longer one is a hole.

    @classmethod
    def learn(cls, runs: list[np.ndarray]) -> "Clock":
        """From the sorted times of each run."""
        intervals = np.concatenate([np.diff(ticks) for ticks in runs])
        forward = intervals[intervals > 0]
        if not len(forward):
            raise ValueError("All rows of a series have the same time. Name the right column with time=, or drop it.")
        step = float(np.median(forward))
        # Jitter moves the median, so the mean of the intervals near it is the better measure.
        single = forward[np.abs(forward / step - 1) < 0.5]
        step = float(single.mean()) if len(single) else step
        in_steps = forward / step
        is_regular = bool(np.mean(np.abs(in_steps - in_steps.round().clip(1)) < 0.15) > 0.8)
        longest = max((SHORT_GAP + 1.5) * step, _USUAL_GAPS * float(np.quantile(forward, 0.99, method="lower")))
        return cls(step if len(forward) > len(intervals) / 2.5 else 0.0, is_regular, longest)

    def warn_if_unlike(self, times: Times) -> None:
        """Windows are counted in steps, so another rate of rows makes every shape strange."""
        if len(times.ticks) < _ROWS_TO_SEE_A_RATE or not self.step:
            return
        intervals = np.diff(times.ticks[: 64 * _ROWS_TO_SEE_A_RATE])
        if (intervals > 0).any() and not 0.55 < (ratio := np.median(intervals[intervals > 0]) / self.step) < 1.8:
            warn(f"The rows of X lie {ratio:.2g} times as far apart as those of the training data. Resample them.")

    def pace(self, times: Times, latest: float) -> Pace:
        """For rows in order, which follow one at the time ``latest``, or NaN if they follow none."""
        ticks = np.where(np.isnan(times.ticks), latest, times.ticks)
        before = np.concatenate([[latest], ticks[:-1]])
        intervals = ticks - before
        if times.is_naive and (np.abs(intervals - self.step) > HOUR / 2).any():
            intervals = intervals - HOUR * clock_changes(before, ticks, self.step)
        # Only a watch meets rows that are older than one it has had. Much older ones start the series afresh.
        if is_late := -self.longest_interval <= intervals[0] < 0:
            ticks = np.maximum(ticks, latest)
            intervals = np.diff(ticks, prepend=latest)
        skipped = np.zeros(len(ticks), np.int64)
        if self.step and self.is_regular:
            skipped = np.fmin(np.fmax(intervals / self.step - 0.75, 0), SHORT_GAP).astype(np.int64)
        skipped[np.abs(intervals) > self.longest_interval] = SHORT_GAP + 1
        is_repeat = intervals == 0 if self.step or is_late else np.zeros(len(ticks), bool)
        return Pace(skipped, intervals > self.longest_interval, is_repeat, float(ticks[-1]))


def in_order(times: Times) -> np.ndarray | None:
    """The order of one machine's rows in time, or None if they are in it. The autumn's repeated hour stays as it is."""
    ticks = times.ticks
    if len(ticks) < 2 or not ((intervals := np.diff(ticks)) < 0).any():
        return None
    turns_back = np.zeros(len(ticks), np.int64)
    if times.is_naive and np.mean(intervals < 0) < 0.25:  # In shuffled rows, such a jump is chance.
        turns_back[1:] = np.cumsum(clock_changes(ticks[:-1], ticks[1:], float(np.nanmedian(np.abs(intervals)))) < 0)
    return np.lexsort((np.nan_to_num(ticks, nan=-np.inf), turns_back))


def clock_changes(before: np.ndarray, after: np.ndarray, step: float) -> np.ndarray:
    """1 where summer time seems to begin between two local times, −1 where it seems to end, and 0 elsewhere.

    That is a jump of one hour, early on a Sunday in spring or autumn.
    """
    jumps = (after - before - step) / HOUR
    changes = np.where(np.abs(np.abs(jumps) - 1) <= max(step / 2, 1e6) / HOUR, np.sign(jumps), 0) * (step <= HOUR)
    at = np.flatnonzero(changes)
    days, hours = np.divmod(after[at], DAY)
    months = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    is_sunday = days % 7 == 3  # Times count from a Thursday.
    is_on_the_hour = hours % HOUR <= max(1.5 * step, 1e6)
    changes[at] *= is_sunday & is_on_the_hour & (hours < 5 * HOUR) & np.isin(months, _SUMMER_TIME_MONTHS)
    return changes
