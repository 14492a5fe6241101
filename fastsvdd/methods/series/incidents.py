"""Turns one machine's scores and gaps into incidents, a stretch of rows after another."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.data.schema import machine_key
from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.scorer import Scored
from fastsvdd.methods.series.steps import with_medians
from fastsvdd.methods.series.views import BLAME, running_maximum

ANOMALY, MISSING = "anomaly", "missing data"
RECOVERED = "recovered"
_NORMAL_EDGE = 1.0  # The score, and the blame, at the edge of normal data.
_ONSET = 8  # For this fraction of the quiet rows a fault is still coming into the windows, and nothing replaces it.
_BLOCKS_TO_ADAPT = 4  # No baseline has taken in an incident that was shorter.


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
    value, expected : float, str or None
        The first channel's value at its worst row, and what would have been normal there. A counter's are its rise for
        one step. Missing data has neither.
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
    value: Any = None
    expected: Any = None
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
    leader: int | None = None  # The channel that was most to blame at its onset.
    levels: Any = 0.0  # Each column's median before it.
    worst: tuple[Any, ...] = (None, 0.0, None, None)  # A channel, its ratio there, its value and the expected one.

    def report(self, model: Model, series: Any, last: Position | None = None, ending: str | None = None) -> Incident:
        paging, most, names = model.scorer.paging, max(self.blame.values()), model.schema.names  # type: ignore[attr-defined]
        clear = min(paging.blamed_share * most, paging.clear_blame * model.calibration.threshold)
        named = [at for at, blame in self.blame.items() if blame >= min(most, max(_NORMAL_EDGE, clear))]
        channels = [names[at] if names else at for at in sorted(named, key=lambda at: -self.blame[at])]
        (first, start), (last_row, end), (value, expected) = self.first, last or (None, None), self.worst[2:]
        return Incident(
            first, last_row, self.raised, start, end, series, channels, self.peak, self.kind, value, expected, ending
        )

    def error(self, scorer: Any, scored: Scored, row: int, channel: int) -> tuple[float, float]:
        """How far the channel is from what was expected at this row: as a ratio, and in its signal's scale.

        The view that finds it strangest decides. A prediction from the rows just before counts only until those are
        part of the incident, and goes first if it clearly failed.
        """
        steps, errors = _steps_until(scorer, scored, row)[::-1] - self.levels, [(0.0, 0.0)]
        for view in scorer.views.of_single_steps(channel, scorer.column_of(channel)):
            if view.kind != "surprise" or not self.last_alarm:
                error = sum(weight * steps[lag, column] for column, lag, _, weight in view.terms)
                errors.append((abs(error) / view.spread, error))
                if view.kind == "surprise" and errors[-1][0] > 2 * _NORMAL_EDGE:
                    return errors[-1]
        return max(errors)  # NaN is never the greater.


def _steps_until(scorer: Any, scored: Scored, row: int) -> np.ndarray:
    """The row's step, after as many earlier ones as a watch keeps."""
    step = row if isinstance(scored.step_of_row, slice) else scored.step_of_row[row]
    return scored.steps[step + 1 : step + 1 + scorer.views.history]


Change = tuple[Any, ...]  # An incident, and if it is closed its last row and its ending.


@dataclass
class IncidentTracker:
    """Its state is all that it needs of earlier rows, so the incidents do not depend on how the rows are cut.

    Only its open incidents are changed in place, so without any a shallow copy keeps its state.
    """

    label: Any
    silent_rows: np.ndarray  # For each channel, the empty cells since its last value.
    rows_seen: int = 0
    previous: Any = None  # The last row's position.
    rise: Position | None = None  # Where the score began to be high, if it still is.
    anomaly: OpenIncident | None = None
    silences: list[OpenIncident] = field(default_factory=list)
    silent_since: dict[int, Position] = field(default_factory=dict)
    absence: OpenIncident | None = None  # Of all rows. A tick has raised it, and the next row closes it.

    def update(self, model: Model, scored: Scored) -> list[Incident]:
        """Returns the incidents that these rows close or open."""
        known, stretch, holes = self.open_incidents, scored.stretch, scored.holes
        changes = [*self._anomalies(model, scored)]
        if self.has_a_name(model):
            changes += self._silences(stretch, model.scorer.longest_silence)  # type: ignore[attr-defined]
        for row in sorted({0, *holes}) if self.absence else holes:
            after = self._position(stretch, row)
            changes.append((self.absence or self.gap(self._position(stretch, row - 1), after[0]), after, RECOVERED))
            self.absence = None
        self.previous = self._position(stretch, len(stretch.rows) - 1)
        self.rows_seen += len(stretch.rows)
        changes += [(ongoing,) for ongoing in self.open_incidents if ongoing not in known]
        return [ongoing.report(model, self.label, *closing) for ongoing, *closing in changes]

    def has_a_name(self, model: Model) -> bool:
        """Empty lines of a log name no machine, so they cannot show that one has fallen silent."""
        return bool(not model.schema.machine or machine_key(self.label))

    def gap(self, first: Position, raised: int) -> OpenIncident:
        """The incident of a time without rows."""
        return OpenIncident(MISSING, first, raised, dict.fromkeys(range(len(self.silent_rows)), 1.0))

    @property
    def open_incidents(self) -> list[OpenIncident]:
        return [*filter(None, (self.anomaly, *self.silences, self.absence))]

    def _position(self, stretch: Stretch, row: int) -> Position:
        return self.previous if row < 0 else (int(stretch.rows[row]), stretch.times and stretch.times.at(row))

    def _anomalies(self, model: Any, scored: Scored) -> Iterator[Change]:
        """An incident is raised at the threshold, and dated from where the score rose halfway to it."""
        scores, threshold, paging = (
            scored.outputs[0].astype(np.float64),
            model.calibration.threshold,
            model.scorer.paging,
        )
        is_high = scores > min(threshold, (threshold + _NORMAL_EDGE) / 2)
        for row in is_high.nonzero()[0].tolist():
            yield from self._closed_by(model, scored, row)
            here, age = self._position(scored.stretch, row), self.rows_seen + row
            self.rise = here if not self.rise or (row and not is_high[row - 1]) else self.rise
            if scores[row] <= threshold:
                continue
            blames, ongoing = scored.outputs[BLAME, row], self.anomaly
            most, top = float(blames.max()), int(blames.argmax())
            if ongoing and age - ongoing.opened <= paging.quiet_rows // _ONSET:
                ongoing.leader = ongoing.worst[0]
            elif ongoing and (
                most > paging.worse * max(threshold, ongoing.blame.get(ongoing.leader, np.inf))  # type: ignore[arg-type]
                or np.delete(blames, [*ongoing.blame]).max(initial=0) > paging.worse * threshold  # A quiet channel.
            ):
                yield ongoing, ongoing.last_alarm, "replaced"
                ongoing = None
            if not ongoing:
                levels = with_medians(_steps_until(model.scorer, scored, row)[:-1], 0.0)[-1]
                ongoing = OpenIncident(ANOMALY, self.rise, here[0], {top: 0.0}, opened=age, leader=top, levels=levels)
            if most >= max(ongoing.blame.values()):
                ratio, error = ongoing.error(model.scorer, scored, row, top)
                if top != ongoing.worst[0] or ratio > ongoing.worst[1]:
                    ongoing.worst = top, ratio, *_value_and_expected(model, scored, row, top, error)
            for channel in np.flatnonzero(blames >= min(most, _NORMAL_EDGE)).tolist():
                ongoing.blame[channel] = max(float(blames[channel]), ongoing.blame.get(channel, 0.0))
            ongoing.age, ongoing.last_alarm, ongoing.peak = age, here, max(ongoing.peak, float(scores[row]))
            self.anomaly, self.rise = ongoing, None
        self.rise = self.rise if is_high[-1] else None
        yield from self._closed_by(model, scored, len(scores))

    def _closed_by(self, model: Any, scored: Scored, rows: int) -> Iterator[Change]:
        """The open anomaly, if it has been quiet for long enough after the first ``rows`` of this stretch.

        It has not recovered if its channel is still far from where it was, or if it lasted and a baseline has moved.
        """
        scorer, threshold = model.scorer, model.calibration.threshold
        if (ongoing := self.anomaly) and (row := ongoing.age + scorer.paging.quiet_rows - self.rows_seen) < rows:
            self.anomaly = None
            has_lasted = ongoing.age - ongoing.opened > _BLOCKS_TO_ADAPT * scorer.views.rules["block_steps"]
            ratio = ongoing.error(scorer, scored, row, max(ongoing.blame, key=ongoing.blame.__getitem__))[0]
            has_stayed = max(ratio, 2 * has_lasted * scored.outputs[1, row]) > threshold
            yield ongoing, ongoing.last_alarm, "new baseline" if has_stayed else RECOVERED

    def _silences(self, stretch: Stretch, longest: np.ndarray) -> Iterator[Change]:
        """Channels that fall silent at about the same time share an incident, which lasts until all are back."""
        is_empty = np.isnan(stretch.values)
        if not self.silent_since and not np.count_nonzero(is_empty):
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
                    opened = OpenIncident(MISSING, since(row, channel), int(stretch.rows[row]), {}, age=age)
                    self.silences = [*self.silences, opened]
                self.silences[-1].blame[channel] = 1.0
                self.silences[-1].waits_for.add(channel)
                continue
            ongoing = next(each for each in self.silences if channel in each.waits_for)
            ongoing.waits_for.remove(channel)
            if not ongoing.waits_for:
                self.silences.remove(ongoing)
                yield ongoing, self._position(stretch, row - 1), RECOVERED
        self.silent_since = {channel: since(-1, channel) for channel in np.flatnonzero(is_empty[-1]).tolist()}
        self.silent_rows = lengths[-1].copy()


def _value_and_expected(model: Any, scored: Scored, row: int, channel: int, error: float) -> tuple[Any, Any]:
    """In the channel's own units. A channel of states is expected to be in its commonest one."""
    signals, column, value = model.scorer.signals, model.scorer.column_of(channel), scored.values[row, channel]
    if np.isnan(value):
        return None, None
    if states := model.schema.categories.get(channel):
        return (*states, "a new state")[int(value)], states[int(signals.state_of[column])]
    return float(value), signals.less(scored.values[[row]], scored.stretch.machine, column, error).item()


def inside_scores(scores: np.ndarray, quiet_rows: int) -> np.ndarray:
    """For each row, the highest threshold at which it lies between the first and the last alarm of an incident."""
    # That is the least, over the windows of `quiet_rows` that hold the row, of the window's highest score.
    highest = running_maximum(np.pad(scores, quiet_rows - 1), quiet_rows)
    return -running_maximum(-highest, quiet_rows)
