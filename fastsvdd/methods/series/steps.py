"""Turns a machine's rows into the steps of a series: scaled signals, on a clock."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.rows import DATELESS, Times
from fastsvdd.data.scaling import inverse_scale_of, measure
from fastsvdd.data.schema import UNSEEN, Categories, key_of
from fastsvdd.methods.series.cycles import DAY, HOUR, ROWS_TO_SEE_A_RATE, SLOT, WEEK, recurring_slots, slots_of
from fastsvdd.runtime.reporting import warn
from fastsvdd.runtime.values import Value

_MOST_STATES = 16  # Of one channel. Rarer ones get no signal of their own.
_LARGEST = 1e15  # Sums of such values, and their squares, fit a float32.


@dataclass(frozen=True, eq=False)
class Signals(Value):
    """A channel of numbers is one signal. A channel of states has one for each state, and one for unseen states."""

    channel_of: np.ndarray  # For each signal.
    state_of: np.ndarray  # The code at which the signal is 1, or NaN for a channel of numbers.
    machines: Any  # Their keys.
    mean: np.ndarray  # A row for each machine, and a last one for any other.
    inverse_scale: np.ndarray

    @classmethod
    def learn(cls, values: dict[str, np.ndarray], categories: Categories) -> "Signals":
        """From each machine's rows."""
        pairs = [
            (channel, state)
            for channel, column in enumerate(np.concatenate([*values.values()]).T)
            for state in (_watched_states(column) if channel in categories else [np.nan])
        ]
        channel_of, state_of = map(np.array, zip(*pairs, strict=True))
        scales = [[*map(_scale, _signals(rows, channel_of, state_of).T)] for rows in values.values()]
        mean, inverse_scale, step = np.array(scales).transpose(2, 0, 1)
        # A signal that is empty on one machine takes its scale from the others. So does one that is constant there,
        # unless their least step is smaller: a busy machine's noise must not hide a quiet one's first errors.
        least = np.fmin.reduce(step)
        is_constant = np.isinf(step) & np.isfinite(least)
        inverse_scale = with_medians(np.where(is_constant, np.nan, inverse_scale), 1.0)
        np.maximum(inverse_scale[:-1], 1 / least, out=inverse_scale[:-1], where=is_constant)
        return cls(channel_of, state_of, list(values), with_medians(mean, 0.0), inverse_scale)

    @np.errstate(over="ignore")
    def of(self, values: np.ndarray, machine: str) -> np.ndarray:
        row = self.row_of.get(machine, -1)
        signals = _signals(values, self.channel_of, self.state_of) if len(self.channel_of) > values.shape[1] else values
        return np.minimum(np.maximum((signals - self.mean[row]) * self.inverse_scale[row], -_LARGEST), _LARGEST)

    def in_units(self, scaled: Any, machine: str, column: int) -> Any:
        """The way back, for one signal. It is rounded, so that a zero stays one."""
        at = self.row_of.get(machine, -1), column
        return np.round(scaled + self.mean[at] * self.inverse_scale[at], 9) / self.inverse_scale[at]

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {key_of(machine): row for row, machine in enumerate(self.machines)}


def _watched_states(codes: np.ndarray) -> list[float]:
    """The commonest first. Of two states, one says all."""
    counts = Counter(codes[codes >= 0].tolist())
    return [*dict(counts.most_common(1 if len(counts) == 2 else _MOST_STATES)), float(UNSEEN)]


def _signals(values: np.ndarray, channel_of: np.ndarray, state_of: np.ndarray) -> np.ndarray:
    spread = values[:, channel_of]
    return np.where(np.isnan(spread + state_of), spread, spread == state_of)


def _scale(signal: np.ndarray) -> tuple[float, ...]:
    """The mean, the inverse of the scale, and the least step between two values, which is infinite for a constant."""
    if not len(seen := signal[np.isfinite(signal), None]):
        return np.nan, np.nan, np.nan
    measured = measure(seen)
    return measured.mean[0], inverse_scale_of(measured)[0], np.diff(np.unique(seen)).min(initial=np.inf)


def with_medians(by_machine: np.ndarray, default: float) -> np.ndarray:
    """Fills the gaps with each signal's median over the machines, and appends a row of those."""
    usual = np.ma.median(np.ma.masked_invalid(by_machine), axis=0).filled(default)
    return np.vstack([np.where(np.isnan(by_machine), usual, by_machine), usual])


SHORT_GAP = 6  # This many steps can always be missing without an incident.
USUAL_GAPS = 3  # Data is missing after this many times the length of training's long gaps.
_RATE_TOLERANCE = 1.8  # Just short of a rate that is doubled or halved.
_SECOND = 1e6  # Of ticks.
_SUMMER_TIME_MONTHS = (3, 4, 9, 10, 11)
_DATELESS_TICK = DATELESS.astype("datetime64[us]").astype(float)
_LONGEST_FALL = 2 * HOUR  # Late rows, and the end of summer time, set a clock back by less.
_SEARCHED = 8 * WEEK  # For hours without rows, either side of the middle of a run.


class Clock(NamedTuple):
    step: float  # The usual time between rows. It is 0 if most rows share their time with others.
    is_regular: bool  # Whether a longer interval means that rows were lost.
    longest_interval: float  # A longer one is a hole.
    closed: Sequence[float] = ()  # The slots of the week in which training had no rows, such as nights.
    is_local: bool = False  # Whether the log follows the time of day, so that no window may span a change of the clock.

    @classmethod
    def learn(cls, runs: Sequence[Any]) -> "Clock":
        """From the sorted times of each run."""
        intervals = np.concatenate([np.diff(run.ticks) for run in runs])
        forward = intervals[intervals > 0]
        if not len(forward):
            raise ValueError("All rows of a series have the same time. Name the right column with time=, or drop it.")
        # Jitter moves the median, so the mean of the intervals near it is the better measure.
        step = forward[np.abs(forward / np.quantile(forward, 0.5, method="lower") - 1) < 0.5].mean()
        is_regular = np.mean(np.abs(forward / step - np.rint(forward / step).clip(1)) < 0.15) > 0.8
        longest = (SHORT_GAP + 1.5) * step
        clock = cls(step * (len(forward) > len(intervals) / 2.5), is_regular, longest)
        if runs[0].local is not None:
            times = np.sort(np.concatenate([run.local for run in runs]))
            instants = np.nanmedian(times) + np.arange(-_SEARCHED, _SEARCHED, SLOT)
            instants = instants[(times[0] < instants) & (instants < np.nanmax(times))]
            in_hole = np.diff(times)[times.searchsorted(instants) - 1] > longest
            closed = recurring_slots(instants, in_hole)
            if closed and in_hole.mean() > 0.5:  # These are business hours, and one week of them shows no weekend.
                closed = sorted({*closed} | {*range(round(WEEK / SLOT))} - {*slots_of(instants)})
            clock = clock._replace(closed=closed)
            forward = np.concatenate([clock.open_time(np.diff(run.local), run.local[1:]) for run in runs])
        usual = np.quantile(forward[forward > 0], 0.99, method="lower")
        return clock._replace(longest_interval=max(longest, USUAL_GAPS * usual))

    def open_time(self, intervals: Any, local_ends: Any) -> Any:
        """What is left of the intervals without the hours in which no rows are due."""

        def closed_before(times: Any) -> Any:
            return (times // WEEK * len(self.closed) + np.searchsorted(self.closed, slots_of(times))) * SLOT

        return intervals - closed_before(local_ends) + closed_before(local_ends - intervals)


def runs_of(flags: np.ndarray) -> list[list[int]]:
    """The beginning and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def with_days(times: Any, latest: float) -> Times:
    """Times of day say nothing of their days. Among rows that are mostly in order, a long fall begins the next one.

    ``latest`` is the time of the row before these, or NaN.
    """
    if not 0 <= times.ticks[-1] - _DATELESS_TICK < DAY:
        return times
    intervals = np.diff(np.nan_to_num(times.ticks, nan=latest), prepend=latest)
    if np.sum(intervals < 0) > 2 + len(intervals) / 4:
        return times
    days = DAY * np.nancumsum((intervals + _LONGEST_FALL) // DAY)
    return times._replace(ticks=times.ticks - days, local=times.local - days)


def in_order(times: Times) -> tuple[np.ndarray, np.ndarray]:
    """The order of one machine's rows in time, and the rows whose times they get.

    Among rows that are mostly in order, the autumn's repeated hour stays as it is. So does a row whose time alone is
    far outside the others', as with a wrong year. It gets a neighbour's time.
    """
    ticks, rows = np.nan_to_num(times.ticks, nan=np.nanmin(times.ticks) - 1), np.arange(len(times.ticks))
    turns_back, intervals = 0 * rows, np.diff(times.ticks)
    if np.mean(intervals < 0) < 0.25:  # In shuffled rows, such jumps are chance.
        step = np.nanmedian(np.abs(intervals))
        middles = np.median([np.r_[-np.inf, ticks[:-1]], ticks, np.r_[ticks[1:], np.inf]], axis=0)
        for row in np.flatnonzero(
            np.abs(ticks - ticks.clip(middles.min(), middles.max())) > ROWS_TO_SEE_A_RATE * step
        ).tolist():
            warn(f"The time {times.at(row)} is far from those of the rows around it, so it counts as empty.")
            rows[row] = abs(row - 1)
        ticks = ticks[rows]
    if times.is_naive and np.sum(intervals < 0) <= 1 + len(intervals) / 4:  # A few rows do not show their step.
        turns_back[1:] = _early_on_a_sunday(ticks[1:], np.abs(intervals + HOUR) <= HOUR / 2).cumsum()
    order = np.lexsort((ticks, turns_back))
    return order, rows[order]


def clock_changes(before: np.ndarray, after: np.ndarray, step: float) -> np.ndarray:
    """1 where summer time seems to begin between two local times, −1 where it seems to end, and 0 elsewhere."""
    jumps = after - before - step
    is_an_hour = (np.abs(np.abs(jumps) - HOUR) <= max(step / 2, _SECOND)) & (step <= HOUR)
    is_on_the_hour = after % HOUR <= max(1.5 * step, _SECOND)
    return np.sign(jumps) * _early_on_a_sunday(after, is_an_hour & is_on_the_hour)


def _early_on_a_sunday(local_times: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Narrows the chosen times down to those at which clocks may change. Times count from a Thursday."""
    months = (times := local_times[chosen]).astype("datetime64[us]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    chosen[chosen] = ((times - 3 * DAY) % WEEK < 5 * HOUR) & np.isin(months, _SUMMER_TIME_MONTHS)
    return chosen


_MOST_OF_A_YEAR = 50 * WEEK
_SAME_READING = 3.0  # Within this many deviations, a second row for one step is the same reading, sent again.


class Aligned(NamedTuple):
    steps: np.ndarray  # With rows of NaN where the log has none.
    step_of_row: np.ndarray  # It is −1 for the step before these.
    holes: Any = ()  # The rows that follow a hole in the times.
    repeats: Any = ()  # The rows that bring nothing new.


@dataclass
class Aligner:
    """Puts one machine's rows on the steps of its clock. It remembers the last row, so the rows may be cut anywhere.

    Its fields are replaced and never changed in place, so a shallow copy keeps its state.
    """

    latest: float = np.nan  # The time of the last row that moved the clock.
    last_row: np.ndarray | None = None
    offset: float = 0.0  # From that time to the local one.
    counts: Any = np.nan  # Each counter's last value, and its time.
    waiting: dict[int, Any] = field(default_factory=dict)  # The state of `Job.hide`, by channel.
    has_leapt: bool = False  # Whether the last row's time was most of a year from the clock.

    def with_rates(self, values: np.ndarray, counters: list[int], times: Any, clock: Any) -> np.ndarray:
        """A copy with each counter's rise for one step. It has none after a hole, a change of the clock or a reset.

        A reset is a fall by more than is left.
        """
        values = values.copy()
        if not counters:
            return values
        counts, rows = values[:, counters], np.arange(1 + len(values))[:, None]
        known = np.empty((2, len(rows), len(counters)))  # Counts, and their times in steps.
        known[:, 0], known[0, 1:] = self.counts, counts
        known[1, 1:] = (
            times.ticks[:, None] / clock.step if times and clock.step else np.nan_to_num(known[1, 0]) + rows[1:]
        )
        known = np.take_along_axis(known, np.maximum.accumulate(np.isfinite(known[0]) * rows)[None], 1)
        self.counts = known[:, -1]
        with np.errstate(all="ignore"):
            rises, elapsed = np.diff(known, axis=1)
            rates = rises / elapsed
        if times:
            before = np.append(self.latest, times.ticks[:-1])
            has_jumped = times.is_naive * np.abs(clock_changes(before, times.ticks, clock.step)) > 0
            rates[has_jumped | (times.ticks - before > clock.longest_interval)] = np.nan
        is_reset = (counts >= 0) & (counts < -rises)
        values[:, counters] = np.where(np.isinf(rates) | (elapsed < 0) | is_reset, np.nan, rates)
        return values

    def align(self, rows: np.ndarray, times: Times | None, clock: Any, longest_bridge: int) -> Aligned:
        """A hole becomes more steps of NaN than the longest bridge, so that no window crosses it."""
        if not times:
            return Aligned(rows, np.arange(len(rows)))
        earlier, self.last_row, ticks = self.last_row, rows[-1:].copy(), times.ticks
        # A row that comes alone has no neighbours to show a wrong year. So its time needs the next row to confirm it.
        is_doubted, self.has_leapt = not self.has_leapt and len(rows) == 1, False
        local, offset = ticks if times.local is None else times.local, self.offset
        if len(rows) == 1 and 0 < ticks[0] - self.latest < 1.5 * clock.step and local[0] - ticks[0] == offset:
            self.latest = ticks[0]  # The next row of a live log has come on time.
            return Aligned(rows, np.arange(1))
        self.has_leapt = is_doubted and bool(abs(ticks[0] - self.latest) > _MOST_OF_A_YEAR)

        ticks = np.where(np.isnan(ticks) | self.has_leapt, self.latest, ticks)
        before = np.append(self.latest, ticks[:-1])
        intervals = ticks - before
        shifts = np.diff(local - times.ticks, prepend=offset) + 0 * intervals  # A series' first row has none.
        if times.is_naive:
            intervals -= (shifts := HOUR * clock_changes(before, ticks, clock.step))
        # Windows are counted in steps, so another rate of rows makes every shape anomalous.
        can_tell = clock.step and len(forward := intervals[intervals > 0]) >= ROWS_TO_SEE_A_RATE
        if can_tell and not 1 / _RATE_TOLERANCE < (ratio := np.median(forward) / clock.step) < _RATE_TOLERANCE:
            warn(f"The rows of X lie {ratio:.2g} times as far apart as those of the training data. Resample them.")
        # Only a watch meets rows that are older than one it has had. Much older ones start the series afresh.
        if is_late := -clock.longest_interval <= intervals[0] < 0:
            ticks = np.maximum(ticks, self.latest)
            intervals = np.diff(ticks, prepend=self.latest)
        self.latest, self.offset = ticks[-1], local[-1] - times.ticks[-1]

        skipped = np.zeros(len(rows), np.int64)  # The steps without a row, before each row.
        if clock.step and clock.is_regular:
            skipped[:] = np.fmin(np.fmax(intervals / clock.step - 0.75, 0), SHORT_GAP)
        is_break = (np.abs(intervals) > clock.longest_interval) | (clock.is_local * np.abs(shifts) > 0)
        skipped[is_break] = longest_bridge + 1
        is_repeat = (intervals == 0) & bool(clock.step or is_late)
        changes = np.diff(rows, axis=0, prepend=rows[:1] if earlier is None else earlier)
        is_step = ~is_repeat | (np.abs(changes) > _SAME_READING).any(axis=1)
        of_row = np.cumsum(skipped + is_step) - 1
        steps = np.full((of_row[-1] + 1, rows.shape[1]), np.nan)
        steps[of_row[is_step]] = rows[is_step]
        is_hole = clock.open_time(intervals, local) > clock.longest_interval
        return Aligned(steps, of_row, *(np.flatnonzero(each).tolist() for each in (is_hole, ~is_step)))
