"""Turns one machine's scores and gaps into incidents, a stretch of rows after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.methods.series.logs import Stretch

ANOMALY, MISSING = "anomaly", "missing data"
QUIET_ROWS = 64  # An anomaly closes after so many rows without an alarm, so that a fault is not reported in pieces.
_NORMAL_EDGE = 1.0  # The score, and the blame, at the edge of normal data.
_BLAMED_SHARE = 0.7  # A channel is named if it has this share of the blame of the one most to blame,
_CLEAR_BLAME = 3.0  # or if it alone has so many times the threshold.


class Incident(NamedTuple):
    """A stretch of one series in which something was wrong.

    Attributes
    ----------
    first, last : int
        The positions of its first and last rows. ``last`` is None while a watch has it open.
    raised : int
        The position of the row at which it became known.
    start, end : time or None
        The times of the first and last rows, if the log has times.
    series : object
        Its value in the ``by`` column, or None.
    channels : list
        Their names or positions, the most to blame first.
    peak : float
        Its highest score, on the scale of ``threshold_``. It is 0 for missing data.
    kind : "anomaly" or "missing data"
    """

    first: int
    last: int | None
    raised: int
    start: Any
    end: Any
    series: Any
    channels: list[Any]
    peak: float
    kind: str


Position = tuple[int, Any]  # A row's position and time.


@dataclass(eq=False)
class OpenIncident:
    """An incident that is open."""

    kind: str
    first: Position
    raised: int
    blame: dict[int, float]  # By channel.
    peak: float = 0.0
    waits_for: set[int] = field(default_factory=set)  # The channels that are still silent.
    age: int = 0  # The number of the machine's row at which a silence was raised, or an anomaly was last in alarm.
    last_alarm: Position | None = None


@dataclass
class IncidentTracker:
    """Its state is all that it needs of earlier rows, so the incidents do not depend on how the rows are cut."""

    label: Any
    silent_rows: np.ndarray  # For each channel, the empty cells since its last value.
    rows_seen: int = 0
    previous: Position | None = None
    rise: Position | None = None  # Where the score began to be high, if it still is.
    anomaly: OpenIncident | None = None
    silences: list[OpenIncident] = field(default_factory=list)
    silent_since: dict[int, Position] = field(default_factory=dict)

    def read(
        self, stretch: Stretch, outputs: np.ndarray, holes: np.ndarray, threshold: float, longest_silence: np.ndarray
    ) -> list[tuple[OpenIncident, Position]]:
        """Returns the cases that these rows close, with their last rows. ``outputs`` are those of ``Views.score``."""
        closed = [*self._anomalies(stretch, outputs, threshold), *self._silences(stretch, longest_silence)]
        for row in holes.tolist():
            after, everything = self._position(stretch, row), dict.fromkeys(range(len(longest_silence)), 1.0)
            closed.append((OpenIncident(MISSING, self._position(stretch, row - 1), after[0], everything), after))
        self.previous = self._position(stretch, len(stretch.rows) - 1)
        self.rows_seen += len(stretch.rows)
        return closed

    @property
    def open_incidents(self) -> list[OpenIncident]:
        return [self.anomaly, *self.silences] if self.anomaly else self.silences

    def incident(self, case: OpenIncident, last: Position | None, names: Sequence[Any], threshold: float) -> Incident:
        most = max(case.blame.values())
        least = min(most, max(_NORMAL_EDGE, min(_BLAMED_SHARE * most, _CLEAR_BLAME * threshold)))
        channels = [names[at] for at in sorted(case.blame, key=lambda at: -case.blame[at]) if case.blame[at] >= least]
        (first, start), (last_row, end) = case.first, last or (None, None)
        return Incident(first, last_row, case.raised, start, end, self.label, channels, case.peak, case.kind)

    def _position(self, stretch: Stretch, row: int) -> Position:
        if row < 0:
            assert self.previous is not None
            return self.previous
        return int(stretch.rows[row]), stretch.time_at(row)

    def _anomalies(
        self, stretch: Stretch, outputs: np.ndarray, threshold: float
    ) -> Iterator[tuple[OpenIncident, Position]]:
        """An incident is raised at the threshold, and dated from where the score rose halfway to it."""
        count, calm = outputs.shape[1], min(threshold, (threshold + _NORMAL_EDGE) / 2)
        if float(outputs[0].max()) <= calm:
            self.rise = None
            yield from self._closed_by(count)
            return
        scores = outputs[0].astype(np.float64)
        is_calm, in_alarm = scores <= calm, scores > threshold
        before_rise = np.flatnonzero(is_calm | in_alarm)

        def rise_to(row: int) -> Position:
            if earlier := int(np.searchsorted(before_rise, row)):
                return self._position(stretch, int(before_rise[earlier - 1]) + 1)
            return self.rise or self._position(stretch, 0)

        for begin, end in runs_of(in_alarm):
            yield from self._closed_by(begin)
            case = self.anomaly = self.anomaly or OpenIncident(ANOMALY, rise_to(begin), int(stretch.rows[begin]), {})
            case.age, case.last_alarm = self.rows_seen + end - 1, self._position(stretch, end - 1)
            case.peak = max(case.peak, float(scores[begin:end].max()))
            for channel, blame in enumerate(outputs[2:, begin:end].max(axis=1).tolist()):
                case.blame[channel] = max(blame, case.blame.get(channel, 0.0))
        self.rise = None if is_calm[-1] or in_alarm[-1] else rise_to(count - 1)
        yield from self._closed_by(count)

    def _closed_by(self, rows: int) -> Iterator[tuple[OpenIncident, Position]]:
        """The open anomaly, if it has been quiet for long enough after so many rows of this stretch."""
        if (case := self.anomaly) and case.last_alarm and self.rows_seen + rows - 1 - case.age >= QUIET_ROWS:
            self.anomaly = None
            yield case, case.last_alarm

    def _silences(self, stretch: Stretch, longest: np.ndarray) -> Iterator[tuple[OpenIncident, Position]]:
        """Channels that fall silent at about the same time share an incident, which lasts until all are back."""
        is_empty = np.isnan(stretch.values)
        if not self.silent_since and not is_empty.any():
            return
        events: list[tuple[int, bool, int, Position | None]] = []
        for channel in sorted({*np.flatnonzero(is_empty.any(axis=0)).tolist(), *self.silent_since}):
            events += self._silence_events(stretch, channel, is_empty[:, channel], longest[channel])
        for row, _, channel, since in sorted(events, key=lambda event: event[:3]):
            age = self.rows_seen + row
            if since is not None:
                if not self.silences or age - self.silences[-1].age > longest[channel]:
                    self.silences.append(OpenIncident(MISSING, since, int(stretch.rows[row]), {}, age=age))
                self.silences[-1].blame[channel] = 1.0
                self.silences[-1].waits_for.add(channel)
                continue
            case = next(case for case in self.silences if channel in case.waits_for)
            case.waits_for.remove(channel)
            if not case.waits_for:
                self.silences.remove(case)
                yield case, self._position(stretch, row - 1)

    def _silence_events(
        self, stretch: Stretch, channel: int, is_empty: np.ndarray, longest: float
    ) -> Iterator[tuple[int, bool, int, Position | None]]:
        """The rows at which the channel's silence becomes too long, with where it began, and at which it ends."""
        earlier, since = int(self.silent_rows[channel]), self.silent_since.pop(channel, None)
        self.silent_rows[channel] = 0
        if earlier > longest and not is_empty[0]:
            yield 0, False, channel, None
        runs = np.array(runs_of(is_empty), np.int64).reshape(-1, 2)
        runs[runs[:, 0] == 0, 0] = -earlier
        for begin, end in runs[(runs[:, 1] - runs[:, 0] > longest) | (runs[:, 1] == len(is_empty))].tolist():
            first = since if begin < 0 else self._position(stretch, begin)
            assert first is not None
            if 0 <= begin + longest < end:
                yield begin + int(longest), True, channel, first
            if end == len(is_empty):
                self.silent_rows[channel], self.silent_since[channel] = end - begin, first
            else:
                yield end, False, channel, None


def runs_of(flags: np.ndarray) -> list[list[int]]:
    """The beginning and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def inside_scores(scores: np.ndarray) -> np.ndarray:
    """For each row, the highest threshold at which it lies between the first and the last alarm of an incident."""
    from scipy.ndimage import grey_closing  # Only here, because a watch does not need it.

    return grey_closing(np.pad(scores, QUIET_ROWS), QUIET_ROWS)[QUIET_ROWS:-QUIET_ROWS]
