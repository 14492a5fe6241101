"""Turns one machine's scores and gaps into incidents, a stretch of rows after another."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.data.schema import machine_key
from fastsvdd.methods.series.scorer import ScoredStretch
from fastsvdd.methods.series.steps import with_medians
from fastsvdd.methods.series.views import BLAME, running_maximum

ANOMALY, MISSING = "anomaly", "missing data"
RECOVERED = "recovered"
_NORMAL_EDGE = 1.0  # The score, and the blame, at the edge of normal data.
_ONSET = 8  # For this fraction of the quiet rows a fault is still coming into the windows, and nothing replaces it.
_CLEARLY = 1.5  # A lesser fault must be this many times the threshold to replace an incident.
_BURST = 8  # A burst lies this many times as far from the old level as the median of the rows around it.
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
    recurs: bool = False  # Whether bursts have held it open.

    def report(self, model: Model, series: Any, last: Position | None = None, ending: str | None = None) -> Incident:
        paging, most, names = model.scorer.paging, max(self.blame.values()), model.schema.names  # type: ignore[attr-defined]
        clear = min(paging.blamed_share * most, paging.clear_blame * model.calibration.threshold)
        named = [at for at, blame in self.blame.items() if blame >= min(most, max(_NORMAL_EDGE, clear))]
        channels = [names[at] if names else at for at in sorted(named, key=lambda at: -self.blame[at])]
        (first, start), (last_row, end), (value, expected) = self.first, last or (None, None), self.worst[2:]
        return Incident(
            first, last_row, self.raised, start, end, series, channels, self.peak, self.kind, value, expected, ending
        )

    def error(self, scored: ScoredStretch, row: int, channel: int) -> tuple[float, float]:
        """How far the channel is from what was expected at this row: as a ratio, and in its signal's scale.

        The view that finds it strangest decides. A prediction from the rows just before counts only until those are
        part of the incident, and goes first if it clearly failed.
        """
        steps, errors = scored.steps_until(row) - self.levels, [(0.0, 0.0)]
        for view in scored.scorer.step_views(channel):
            if view.kind != "surprise" or not self.last_alarm:
                error = sum(weight * steps[lag, column] for column, lag, _, weight in view.terms)
                errors.append((abs(error) / view.spread, error))
                if view.kind == "surprise" and errors[-1][0] > 2 * _NORMAL_EDGE:
                    return errors[-1]
        return max(errors)  # NaN is never the greater.

    def gives_way(self, blames: np.ndarray, age: int, scored: ScoredStretch) -> bool:
        """Whether a later row with this blame is another fault.

        It is if it is far worse than the leader has been, or far above the threshold in a channel that had no blame. So
        is a much lesser one in another channel, unless it is merely the fading end of this incident.
        """
        paging, top = scored.scorer.paging, int(blames.argmax())
        most, led = blames[top], self.blame.get(self.leader, np.inf)  # type: ignore[arg-type]
        is_rising = blames[self.leader or 0] < scored.threshold and most > self.blame.get(top, 0)
        return (
            most > paging.worse * max(scored.threshold, led)
            or np.delete(blames, [*self.blame]).max(initial=0) > paging.worse * scored.threshold
            or (
                top != self.leader
                and _CLEARLY * scored.threshold < most < led / paging.worse
                and (is_rising or age - self.age > paging.quiet_rows // _ONSET)
            )
        )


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

    def update(self, model: Model, scored: ScoredStretch) -> list[Incident]:
        """Returns the incidents that these rows close or open."""
        known, rows = self.open_incidents, len(scored.values)
        changes = [*self._anomalies(model, scored)]
        if self._has_a_name(model):
            changes += self._silences(scored)
        # A frozen clock, or empty rows, have already been reported when the hole behind them shows.
        reported = changes and [last for each, last, _ in changes if self._misses_all(each)]
        for row in sorted({0, *scored.holes}) if self.absence else scored.holes:
            before, after = self._position(scored, row - 1), self._position(scored, row)
            if self.absence or before not in reported:
                changes.append((self.absence or self._gap(before, after[0]), after, RECOVERED))
            self.absence = None
        self.previous, self.rows_seen = self._position(scored, rows - 1), self.rows_seen + rows
        changes += [(ongoing,) for ongoing in self.open_incidents if ongoing not in known]
        return [ongoing.report(model, self.label, *closing) for ongoing, *closing in changes]

    def overdue(self, model: Model, raised: int) -> Iterator[Incident]:
        """Opens an incident for the rows that have not come, unless there is one."""
        if self._has_a_name(model) and not any(map(self._misses_all, self.open_incidents)):
            self.absence = self._gap(self.previous, raised)
            yield self.absence.report(model, self.label)

    @property
    def open_incidents(self) -> list[OpenIncident]:
        return [*filter(None, (self.anomaly, *self.silences, self.absence))]

    def _has_a_name(self, model: Model) -> Any:
        """Empty lines of a log name no machine, so they cannot show that one has fallen silent."""
        return not model.schema.machine or machine_key(self.label)

    def _gap(self, first: Position, raised: int) -> OpenIncident:
        """The incident of a time without rows."""
        return OpenIncident(MISSING, first, raised, dict.fromkeys(range(len(self.silent_rows)), 1.0))

    def _misses_all(self, ongoing: OpenIncident) -> bool:
        return ongoing.kind == MISSING and len(ongoing.waits_for or ongoing.blame) == len(self.silent_rows)

    def _position(self, scored: ScoredStretch, row: int) -> Position:
        _, _, rows, _, times = scored.stretch
        return self.previous if row < 0 else (rows.item(row), times and times.at(row))

    def _anomalies(self, model: Model, scored: ScoredStretch) -> Iterator[Change]:
        """An incident is raised at the threshold, and dated from where the score rose halfway to it."""
        scores, threshold, paging = scored.outputs[0].astype(np.float64), scored.threshold, scored.scorer.paging
        is_high = scores > min(threshold, (threshold + _NORMAL_EDGE) / 2)
        for row in is_high.nonzero()[0].tolist():
            yield from self._closed_by(scored, row)
            here, age = self._position(scored, row), self.rows_seen + row
            self.rise = here if not self.rise or (row and not is_high[row - 1]) else self.rise
            if scores[row] <= threshold:
                continue
            blames, ongoing = scored.outputs[BLAME, row], self.anomaly
            most, top = blames.max(), int(blames.argmax())
            if ongoing and age - ongoing.opened <= paging.quiet_rows // _ONSET:
                ongoing.leader = ongoing.worst[0]
            elif ongoing and ongoing.gives_way(blames, age, scored):
                yield ongoing, ongoing.last_alarm, "replaced"
                ongoing = None
            if not ongoing:
                levels = with_medians(scored.steps_until(row)[1:], 0.0)[-1]
                ongoing = OpenIncident(ANOMALY, self.rise, here[0], {top: 0.0}, opened=age, leader=top, levels=levels)
            if most >= max(ongoing.blame.values()):
                ratio, error = ongoing.error(scored, row, top)
                if top != ongoing.worst[0] or ratio > ongoing.worst[1]:
                    ongoing.worst = top, ratio, *_value_and_expected(model, scored, row, top, error)
            for channel in np.flatnonzero(blames >= min(most, _NORMAL_EDGE)).tolist():
                ongoing.blame[channel] = max(blames.item(channel), ongoing.blame.get(channel, 0.0))
            ongoing.age, ongoing.last_alarm, ongoing.peak = age, here, max(ongoing.peak, scores.item(row))
            self.anomaly, self.rise = ongoing, None
        self.rise = self.rise if is_high[-1] else None
        yield from self._closed_by(scored, len(scores))

    def _closed_by(self, scored: ScoredStretch, rows: int) -> Iterator[Change]:
        """The open anomaly, if it has been quiet for long enough after the first ``rows`` of this stretch.

        It has not recovered if its channel is still far from where it was, or if it lasted and a baseline has moved.
        Bursts that keep coming, as in a crash loop, are no baseline: they hold it open.
        """
        scorer = scored.scorer
        while (ongoing := self.anomaly) and (row := ongoing.age + scorer.paging.quiet_rows - self.rows_seen) < rows:
            channel = max(ongoing.blame, key=ongoing.blame.__getitem__)
            has_lasted = ongoing.age - ongoing.opened > _BLOCKS_TO_ADAPT * scorer.views.rules["block_steps"]
            has_moved = 2 * has_lasted * scored.outputs[1, row] > scored.threshold
            since_alarm = (scored.steps_until(row) - ongoing.levels)[: scorer.paging.quiet_rows]
            away = np.abs(since_alarm[:, scorer.column_of(channel)])
            if has_moved and away.max() > _BURST * np.median(away):
                ongoing.age, ongoing.last_alarm = self.rows_seen + row, self._position(scored, row)
                ongoing.recurs = True
            else:
                self.anomaly = None
                is_still_far = ongoing.error(scored, row, channel)[0] > scored.threshold
                has_stayed = (has_moved and not ongoing.recurs) or is_still_far
                yield ongoing, ongoing.last_alarm, "new baseline" if has_stayed else RECOVERED

    def _silences(self, scored: ScoredStretch) -> Iterator[Change]:
        """Channels that fall silent at about the same time share an incident, which lasts until all are back."""
        is_empty = np.isnan(scored.values)
        if not (self.silent_since or scored.repeats or np.count_nonzero(is_empty)):
            return
        is_empty[[*scored.repeats]] = True
        longest = scored.scorer.longest_silence[scored.scorer.signals.row_of.get(scored.stretch.machine, -1)]
        rows = np.arange(len(is_empty))[:, None]
        # For each cell, the row after its channel's last value. It is negative if that was in an earlier stretch.
        begins = np.maximum.accumulate(np.where(is_empty, -self.silent_rows, rows + 1))
        lengths = rows + 1 - begins
        is_silent = lengths > longest

        def since(row: int, channel: int) -> Position:
            begin = int(begins[row, channel])
            return self.silent_since[channel] if begin < 0 else self._position(scored, begin)

        for row, channel in np.argwhere(np.diff(is_silent, axis=0, prepend=[self.silent_rows > longest])).tolist():
            age = self.rows_seen + row
            if is_silent[row, channel]:
                if not self.silences or age - self.silences[-1].age > longest[channel]:
                    opened = OpenIncident(MISSING, since(row, channel), scored.stretch.rows.item(row), {}, age=age)
                    self.silences = [*self.silences, opened]
                self.silences[-1].blame[channel] = 1.0
                self.silences[-1].waits_for.add(channel)
                continue
            ongoing = next(each for each in self.silences if channel in each.waits_for)
            ongoing.waits_for.remove(channel)
            if not ongoing.waits_for:
                self.silences.remove(ongoing)
                yield ongoing, self._position(scored, row - 1), RECOVERED
        self.silent_since = {channel: since(-1, channel) for channel in np.flatnonzero(is_empty[-1]).tolist()}
        self.silent_rows = lengths[-1].copy()


def _value_and_expected(model: Model, scored: ScoredStretch, row: int, channel: int, error: float) -> tuple[Any, Any]:
    """In the channel's own units. A channel of states is expected to be in its commonest one."""
    signals, column, value = scored.scorer.signals, scored.scorer.column_of(channel), scored.values.item(row, channel)
    if np.isnan(value):
        return None, None
    if states := model.schema.categories.get(channel):
        return (*states, "a new state")[int(value)], states[int(signals.state_of[column])]
    machine = scored.stretch.machine
    return value, signals.in_units(signals.of(scored.values[[row]], machine)[0, column] - error, machine, column).item()


def inside_scores(scores: np.ndarray, quiet_rows: int) -> np.ndarray:
    """For each row, the highest threshold at which it lies between the first and the last alarm of an incident."""
    # That is the least, over the windows of `quiet_rows` that hold the row, of the window's highest score.
    highest = running_maximum(np.pad(scores, quiet_rows - 1), quiet_rows)
    return -running_maximum(-highest, quiet_rows)
