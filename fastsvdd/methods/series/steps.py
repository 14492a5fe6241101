"""Turns a machine's rows into the steps of a series: scaled signals, on a clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.counters import FEW
from fastsvdd.data.rows import Times
from fastsvdd.data.scaling import inverse_scale_of, measure
from fastsvdd.data.schema import UNSEEN, Categories, key_of
from fastsvdd.methods.series.cycles import (
    DAY,
    HOUR,
    RARE_JUMP,
    ROWS_TO_SEE_A_RATE,
    SLOT,
    WEEK,
    Job,
    recurring_slots,
    slots_of,
)
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.reporting import warn
from fastsvdd.runtime.values import Value

_MOST_STATES = 16  # Of one channel. Rarer ones get no signal of their own.
_LARGEST = 1e15  # Sums of such values, and their squares, fit a float32.


@dataclass(frozen=True, eq=False)
class Signals(Value):
    """A channel of numbers is one signal. A channel of states has one for each state, and one for unseen states."""

    channel_of: np.ndarray  # For each signal.
    state_of: np.ndarray  # The code at which the signal is 1, or NaN for a channel of numbers.
    machines: list[str]
    mean: np.ndarray  # A row for each machine, and a last one for any other.
    inverse_scale: np.ndarray

    @classmethod
    def learn(cls, values: dict[str, np.ndarray], categories: Categories) -> "Signals":
        """From each machine's rows."""
        everything = np.concatenate(list(values.values()))
        pairs: list[tuple[int, float]] = []
        for channel, column in enumerate(everything.T):
            if channel in categories:
                codes, counts = np.unique(column[np.isfinite(column)], return_counts=True)
                common = codes[np.argsort(-counts, kind="stable")][: 1 if len(codes) == 2 else _MOST_STATES]
                pairs += [(channel, code) for code in (*common, UNSEEN)]
            else:
                pairs.append((channel, np.nan))
        channel_of, state_of = np.array([at for at, _ in pairs]), np.array([code for _, code in pairs], np.float64)
        scales = [[_scale(signal) for signal in _signals(rows, channel_of, state_of).T] for rows in values.values()]
        mean, inverse_scale, varies = np.array(scales).transpose(2, 0, 1)
        # A signal that is constant or empty on one machine takes its scale from the others.
        inverse_scale[(varies == 0) & varies.any(axis=0)] = np.nan
        return cls(channel_of, state_of, list(values), with_medians(mean, 0.0), with_medians(inverse_scale, 1.0))

    def of(self, values: np.ndarray, machine: str) -> np.ndarray:
        row = self.row_of.get(machine, -1)
        signals = _signals(values, self.channel_of, self.state_of) if self._has_states else values
        with np.errstate(over="ignore"):
            scaled = (signals - self.mean[row]) * self.inverse_scale[row]
        return np.minimum(np.maximum(scaled, -_LARGEST, out=scaled), _LARGEST, out=scaled)  # Quicker than clip.

    def less(self, values: np.ndarray, machine: str, column: int, error: Any) -> Any:
        """One signal of these rows less a scaled error, in its channel's own units."""
        row = self.row_of.get(machine, -1)
        return (self.of(values, machine)[:, column] - error) / self.inverse_scale[row, column] + self.mean[row, column]

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {key_of(machine): row for row, machine in enumerate(self.machines)}

    @cached_property
    def _has_states(self) -> bool:
        return bool(np.isfinite(self.state_of).any())

    @classmethod
    def restore(cls, state: State) -> "Signals":
        channel_of = require_array(state, "channel_of", (None,), np.int64)
        shape = (len(state["machines"]) + 1, len(channel_of))
        scales = [require_array(state, name, shape) for name in ("mean", "inverse_scale")]
        return cls(channel_of, require_array(state, "state_of", shape[1:]), state["machines"], *scales)


def _signals(values: np.ndarray, channel_of: np.ndarray, state_of: np.ndarray) -> np.ndarray:
    spread = values[:, channel_of]
    return np.where(np.isnan(state_of) | np.isnan(spread), spread, spread == state_of)


def _scale(signal: np.ndarray) -> tuple[float, float, bool]:
    """The mean, the inverse of the scale, and whether the signal varies."""
    if not len(seen := signal[np.isfinite(signal)]):
        return np.nan, np.nan, False
    measured = measure(seen[:, None])
    return measured.mean[0], inverse_scale_of(measured)[0], measured.deviation[0] > 0


def with_medians(by_machine: np.ndarray, default: float) -> np.ndarray:
    """Fills the gaps with each signal's median over the machines, and appends a row of those."""
    usual = np.ma.median(np.ma.masked_invalid(by_machine), axis=0).filled(default)
    return np.vstack([np.where(np.isnan(by_machine), usual, by_machine), usual])


def only_counts(runs: list[np.ndarray]) -> bool:
    """Whether the values are a running total: they rise, and fall only at a rare reset, by more than is left."""
    known = [run[np.isfinite(run)] for run in runs]
    steps, after = np.concatenate(list(map(np.diff, known))), np.concatenate([run[1:] for run in known])
    return bool(np.sum(steps > 0) > FEW * np.sum(steps < 0).clip(1) and (np.abs(after) < -steps)[steps < 0].all())


SHORT_GAP = 6  # This many steps can always be missing without an incident.
_USUAL_GAPS = 3  # A hole is this many times longer than nearly all of training's intervals.
_RATE_TOLERANCE = 1.8  # Just short of a rate that is doubled or halved.
_SECOND = 1e6  # Of ticks.
_SUMMER_TIME_MONTHS = (3, 4, 9, 10, 11)
_WEEKS_SEARCHED = 8  # For hours without rows, either side of the middle of a run.


class Clock(NamedTuple):
    step: float  # The usual time between rows. It is 0 if most rows share their time with others.
    is_regular: bool  # Whether a longer interval means that rows were lost.
    longest_interval: float  # A longer one is a hole.
    closed: Sequence[float] = ()  # The slots of the week in which training had no rows, such as nights.

    @classmethod
    def learn(cls, runs: list[Times]) -> "Clock":
        """From the sorted times of each run."""
        intervals = np.concatenate([np.diff(run.ticks) for run in runs])
        forward = intervals[intervals > 0]
        if not len(forward):
            raise ValueError("All rows of a series have the same time. Name the right column with time=, or drop it.")
        step = float(np.median(forward))
        # Jitter moves the median, so the mean of the intervals near it is the better measure.
        single = forward[np.abs(forward / step - 1) < 0.5]
        step = float(single.mean()) if len(single) else step
        in_steps = forward / step
        is_regular = bool(np.mean(np.abs(in_steps - in_steps.round().clip(1)) < 0.15) > 0.8)
        longest = (SHORT_GAP + 1.5) * step
        clock = cls(step if len(forward) > len(intervals) / 2.5 else 0.0, is_regular, longest)
        if (dated := [run.local for run in runs if run.local is not None]) and forward.max() > longest:
            instants, in_hole = zip(*(_holes_in(times, longest) for times in dated), strict=True)
            clock = clock._replace(closed=recurring_slots(np.concatenate(instants), np.concatenate(in_hole)))
            forward = np.concatenate([clock.open_time(np.diff(times), times[1:]) for times in dated])
        usual = float(np.quantile(forward[forward > 0], 0.99, method="lower"))
        return clock._replace(longest_interval=max(longest, _USUAL_GAPS * usual))

    def open_time(self, intervals: Any, local_ends: Any) -> Any:
        """What is left of the intervals without the hours in which no rows are due."""

        def closed_before(times: Any) -> Any:
            return (times // WEEK * len(self.closed) + np.searchsorted(self.closed, slots_of(times))) * SLOT

        return (
            intervals - closed_before(local_ends) + closed_before(local_ends - intervals) if self.closed else intervals
        )

    def warn_if_unlike(self, times: Times) -> None:
        """Windows are counted in steps, so another rate of rows makes every shape anomalous."""
        if len(times.ticks) < ROWS_TO_SEE_A_RATE or not self.step:
            return
        intervals = np.diff(times.ticks)
        ratios = intervals[intervals > 0] / self.step
        if len(ratios) and not 1 / _RATE_TOLERANCE < (ratio := np.median(ratios)) < _RATE_TOLERANCE:
            warn(f"The rows of X lie {ratio:.2g} times as far apart as those of the training data. Resample them.")


def _holes_in(times: np.ndarray, longest: float) -> tuple[np.ndarray, np.ndarray]:
    """An instant in each slot that the times span, and whether it lies in a longer interval than that."""
    instants = np.nanmedian(times) + np.arange(-_WEEKS_SEARCHED * WEEK, _WEEKS_SEARCHED * WEEK, SLOT)
    instants = instants[(times[0] < instants) & (instants < times[-1])]
    return instants, np.diff(times)[np.searchsorted(times, instants) - 1] > longest


def runs_of(flags: np.ndarray) -> list[list[int]]:
    """The beginning and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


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
    changes = np.where(np.abs(np.abs(jumps) - 1) <= max(step / 2, _SECOND) / HOUR, np.sign(jumps), 0) * (step <= HOUR)
    at = np.flatnonzero(changes)
    days, hours = np.divmod(after[at], DAY)
    months = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    is_sunday = days % 7 == 3  # Times count from a Thursday.
    is_on_the_hour = hours % HOUR <= max(1.5 * step, _SECOND)
    changes[at] *= is_sunday & is_on_the_hour & (hours < 5 * HOUR) & np.isin(months, _SUMMER_TIME_MONTHS)
    return changes


_SAME_READING = 3.0  # Within this many deviations, a second row for one step is the same reading, sent again.


# The steps, with rows of NaN where the log has none; each row's step, which is −1 for the one before these; and the
# rows that follow a hole in the times.
Aligned = tuple[np.ndarray, np.ndarray | slice, list[int]]


@dataclass
class Aligner:
    """Puts one machine's rows on the steps of its clock. It remembers the last row, so the rows may be cut anywhere.

    Its fields are replaced and never changed in place, so a shallow copy keeps its state.
    """

    latest: float = np.nan  # The time of the last row that moved the clock.
    last_row: np.ndarray | None = None
    offset: float = 0.0  # From that time to the local one.
    counts: Any = np.nan  # Each counter's last value, and its time.
    waiting: dict[int, tuple[float, Any]] = field(default_factory=dict)  # See `without_job`.

    def with_rates(self, values: np.ndarray, times: Times | None, clock: Clock | None, counters: list[int]) -> Any:
        """The rows with each counter's rise for one step in its place. A reset has none, nor has a row after a hole."""
        known = np.empty((2, 1 + len(values), len(counters)))  # Counts, and their times in steps.
        known[:, 0], known[0, 1:] = self.counts, values[:, counters]
        known[1, 1:] = np.nan_to_num(known[1, 0]) + np.arange(1, len(values) + 1)[:, None]
        if times and clock and clock.step:
            known[1, 1:] = times.ticks[:, None] / clock.step
        last = np.maximum.accumulate(np.isfinite(known[0]) * np.arange(1 + len(values))[:, None])
        known = np.take_along_axis(known, last[None], 1)
        self.counts, values = known[:, -1], values.copy()
        with np.errstate(all="ignore"):
            rates = np.divide(*np.diff(known, axis=1))
        if times and clock:
            rates[np.diff(times.ticks, prepend=self.latest) > clock.longest_interval] = np.nan
        values[:, counters] = np.where((rates >= 0) & (rates < np.inf), rates, np.nan)
        return values

    def without_job(self, values: np.ndarray, local_times: np.ndarray, job: Job) -> np.ndarray:
        """The rows with empty cells where the job runs. If it is skipped, the first row after its time lacks its size.

        The state is the last value before that time, and whether the job is still awaited, or None at other times.
        """
        values, is_due = values.copy(), np.isin(slots_of(local_times), job.slots)
        before, is_awaited = self.waiting.get(job.channel, (job.usual, False))
        for begin, end in pairwise([0, *np.flatnonzero(np.diff(is_due)) + 1, len(values)]):
            part = values[begin:end, job.channel]
            if is_due[begin]:
                away = np.abs(part - before)
                is_awaited = is_awaited is not False and not (away > job.edge).any()
                part[(away > job.edge) & (away < RARE_JUMP * abs(job.size))] = np.nan
            else:
                before = np.append(before, part[np.isfinite(part)])[-1]
                part[0] -= job.size if is_awaited else 0
                is_awaited = None
        self.waiting = self.waiting | {job.channel: (before, is_awaited)}
        return values

    def align(self, rows: np.ndarray, times: Times | None, clock: Clock | None, longest_bridge: int) -> Aligned:
        """A hole becomes more steps of NaN than the longest bridge, so that no window crosses it."""
        if clock is None or times is None:
            return rows, slice(len(rows)), []
        earlier, self.last_row = self.last_row, rows[-1:].copy()
        if len(rows) == 1 and 0 < (tick := float(times.ticks[0])) - self.latest < 1.5 * clock.step:
            self.latest = tick  # The next row of a live log has come on time.
            return rows, slice(1), []

        clock.warn_if_unlike(times)
        ticks = np.where(np.isnan(times.ticks), self.latest, times.ticks)
        before = np.append(self.latest, ticks[:-1])
        intervals = ticks - before
        if times.is_naive:
            intervals -= HOUR * clock_changes(before, ticks, clock.step)
        # Only a watch meets rows that are older than one it has had. Much older ones start the series afresh.
        if is_late := -clock.longest_interval <= intervals[0] < 0:
            ticks = np.maximum(ticks, self.latest)
            intervals = np.diff(ticks, prepend=self.latest)
        self.latest, local = float(ticks[-1]), times.ticks if times.local is None else times.local
        self.offset = float(local[-1] - times.ticks[-1])

        skipped = np.zeros(len(rows), np.int64)  # The steps without a row, before each row.
        if clock.step and clock.is_regular:
            skipped[:] = np.fmin(np.fmax(intervals / clock.step - 0.75, 0), SHORT_GAP)
        skipped[np.abs(intervals) > clock.longest_interval] = longest_bridge + 1
        is_repeat = (intervals == 0) & bool(clock.step or is_late)
        changes = np.diff(rows, axis=0, prepend=rows[:1] if earlier is None else earlier)
        is_step = ~is_repeat | (np.abs(changes) > _SAME_READING).any(axis=1)
        of_row = np.cumsum(skipped + is_step) - 1
        steps = np.full((of_row[-1] + 1, rows.shape[1]), np.nan)
        steps[of_row[is_step]] = rows[is_step]
        return steps, of_row, np.flatnonzero(clock.open_time(intervals, local) > clock.longest_interval).tolist()
