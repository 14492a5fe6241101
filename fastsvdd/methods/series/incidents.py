"""Turns one machine's scores and gaps into incidents, a stretch of rows after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.scorer import Paging
from fastsvdd.methods.series.views import running_maximum

ANOMALY, MISSING = "anomaly", "missing data"
_NORMAL_EDGE = 1.0  # The score, and the blame, at the edge of normal data.
_ONSET = 8  # For this fraction of the quiet rows a fault is still coming into the windows, and nothing replaces it.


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
    ending : "recovered", "new baseline", "replaced", "end of log" or None
        It is None while the incident is open. "new baseline" means that the change has stayed.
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
    ending: str | None = None


Position = tuple[int, Any]  # A row's position and time.


@dataclass(eq=False)
class OpenIncident:
    """A saved watch holds these fields, and those of ``IncidentTracker``, by name."""

    kind: str
    first: Position
    raised: int
    blame: dict[int, float]  # By channel.
    peak: float = 0.0
    waits_for: set[int] = field(default_factory=set)  # The channels that are still silent.
    age: int = 0  # The number of the machine's row at which a silence was raised, or an anomaly was last in alarm.
    last_alarm: Position | None = None
    opened: int = 0  # The number of the machine's row at which an anomaly was raised.
    ending: str = "recovered"  # Unless something else closes it.

    def report(
        self, last: Position | None, series: Any, names: Sequence[Any], threshold: float, paging: Paging
    ) -> Incident:
        most = max(self.blame.values())
        least = min(most, max(_NORMAL_EDGE, min(paging.blamed_share * most, paging.clear_blame * threshold)))
        channels = [names[at] for at in sorted(self.blame, key=lambda at: -self.blame[at]) if self.blame[at] >= least]
        (first, start), (last_row, end) = self.first, last or (None, None)
        return Incident(
            first, last_row, self.raised, start, end, series, channels, self.peak, self.kind, last and self.ending
        )


Change = tuple[OpenIncident, Position | None]  # An incident and its last row, or None if it is still open.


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

    def update(
        self,
        stretch: Stretch,
        outputs: np.ndarray,
        holes: list[int],
        threshold: float,
        longest_silence: np.ndarray,
        paging: Paging,
    ) -> list[Change]:
        """Returns the incidents that these rows close or open. ``outputs`` are those of ``Views.score``."""
        known = self.open_incidents
        closed = [*self._anomalies(stretch, outputs, threshold, paging), *self._silences(stretch, longest_silence)]
        for row in holes:
            after, everything = self._position(stretch, row), dict.fromkeys(range(len(longest_silence)), 1.0)
            closed.append((OpenIncident(MISSING, self._position(stretch, row - 1), after[0], everything), after))
        self.previous = self._position(stretch, len(stretch.rows) - 1)
        self.rows_seen += len(stretch.rows)
        return closed + [(ongoing, None) for ongoing in self.open_incidents if ongoing not in known]

    @property
    def open_incidents(self) -> list[OpenIncident]:
        return [self.anomaly, *self.silences] if self.anomaly else self.silences.copy()

    def _position(self, stretch: Stretch, row: int) -> Position:
        if row < 0:
            assert self.previous is not None
            return self.previous
        return int(stretch.rows[row]), stretch.time_at(row)

    def _anomalies(self, stretch: Stretch, outputs: np.ndarray, threshold: float, paging: Paging) -> Iterator[Change]:
        """An incident is raised at the threshold, and dated from where the score rose halfway to it."""
        count, calm = outputs.shape[1], min(threshold, (threshold + _NORMAL_EDGE) / 2)
        if float(outputs[0].max()) <= calm:
            self.rise = None
            yield from self._closed_by(count, paging)
            return
        scores = outputs[0].astype(np.float64)
        is_calm, in_alarm = scores <= calm, scores > threshold
        before_rise = np.flatnonzero(is_calm | in_alarm)

        def rise_to(row: int) -> Position:
            if earlier := int(np.searchsorted(before_rise, row)):
                return self._position(stretch, int(before_rise[earlier - 1]) + 1)
            return self.rise or self._position(stretch, 0)

        cuts = np.flatnonzero(scores[1:] > paging.worse * scores[:-1]) + 1  # Only at a jump can a worse incident begin.
        for begin, end in pairwise(np.union1d(runs_of(in_alarm), cuts).astype(int).tolist()):
            if not in_alarm[begin]:
                continue
            yield from self._closed_by(begin, paging)
            ongoing, age = self.anomaly, self.rows_seen + begin
            if (
                ongoing
                and scores[begin] > paging.worse * ongoing.peak
                and age - ongoing.opened > paging.quiet_rows // _ONSET
            ):
                ongoing.ending = "replaced"
                yield ongoing, ongoing.last_alarm
                ongoing = None
            ongoing = self.anomaly = ongoing or OpenIncident(
                ANOMALY, rise_to(begin), int(stretch.rows[begin]), {}, opened=age
            )
            ongoing.age, ongoing.last_alarm = self.rows_seen + end - 1, self._position(stretch, end - 1)
            ongoing.peak = max(ongoing.peak, float(scores[begin:end].max()))
            # A baseline takes a lasting change in at the last row that is in alarm.
            has_lasted = ongoing.age - ongoing.opened > 2 * paging.quiet_rows
            ongoing.ending = "new baseline" if has_lasted and 2 * outputs[1, end - 1] > threshold else "recovered"
            for channel, blame in enumerate(outputs[2:, begin:end].max(axis=1).tolist()):
                ongoing.blame[channel] = max(blame, ongoing.blame.get(channel, 0.0))
        self.rise = None if is_calm[-1] or in_alarm[-1] else rise_to(count - 1)
        yield from self._closed_by(count, paging)

    def _closed_by(self, rows: int, paging: Paging) -> Iterator[Change]:
        """The open anomaly, if it has been quiet for long enough after the first ``rows`` of this stretch."""
        if (ongoing := self.anomaly) and self.rows_seen + rows - 1 - ongoing.age >= paging.quiet_rows:
            self.anomaly = None
            yield ongoing, ongoing.last_alarm

    def _silences(self, stretch: Stretch, longest: np.ndarray) -> Iterator[Change]:
        """Channels that fall silent at about the same time share an incident, which lasts until all are back."""
        is_empty = np.isnan(stretch.values)
        if not self.silent_since and not is_empty.any():
            return
        rows = np.arange(len(is_empty))[:, None]
        # For each cell, the row after its channel's last value. It is negative if that was in an earlier stretch.
        begins = np.maximum.accumulate(np.where(is_empty, -self.silent_rows, rows + 1))
        lengths = rows + 1 - begins
        is_silent = lengths > longest

        def since(row: int, channel: int) -> Position:
            begin = int(begins[row, channel])
            return self.silent_since[channel] if begin < 0 else self._position(stretch, begin)

        changes = np.argwhere(np.diff(is_silent, axis=0, prepend=[self.silent_rows > longest])).tolist()
        for row, begins_here, channel in sorted((row, is_silent[row, at], at) for row, at in changes):
            age = self.rows_seen + row
            if begins_here:
                if not self.silences or age - self.silences[-1].age > longest[channel]:
                    self.silences.append(
                        OpenIncident(MISSING, since(row, channel), int(stretch.rows[row]), {}, age=age)
                    )
                self.silences[-1].blame[channel] = 1.0
                self.silences[-1].waits_for.add(channel)
                continue
            ongoing = next(each for each in self.silences if channel in each.waits_for)
            ongoing.waits_for.remove(channel)
            if not ongoing.waits_for:
                self.silences.remove(ongoing)
                yield ongoing, self._position(stretch, row - 1)
        self.silent_since = {channel: since(-1, channel) for channel in np.flatnonzero(is_empty[-1]).tolist()}
        self.silent_rows = lengths[-1].copy()


def runs_of(flags: np.ndarray) -> list[list[int]]:
    """The beginning and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def inside_scores(scores: np.ndarray, quiet_rows: int) -> np.ndarray:
    """For each row, the highest threshold at which it lies between the first and the last alarm of an incident."""
    # That is the least, over the windows of `quiet_rows` that hold the row, of the window's highest score.
    highest = running_maximum(np.pad(scores, quiet_rows - 1), quiet_rows)
    return -running_maximum(-highest, quiet_rows)
