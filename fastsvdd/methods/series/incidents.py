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
_BURST = 8  # A burst lies this many times as far from the old level as the median of the rows around it, or as noise.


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
    age: int = 0  # The number of the machine's row at which a silence was raised, or an anomaly was last in alarm.
    opened: int = 0  # That at which an anomaly was raised.
    peak: float = 0.0
    waits_for: set[int] = field(default_factory=set)  # The channels that are still silent.
    last_alarm: Position | None = None
    levels: Any = 0.0  # Each column's median before it.
    worst: tuple[Any, ...] = (None, 0.0, None, None)  # A channel, its ratio there, its value and the expected one.
    size: float = np.inf  # The distance between those two, in the signal's scale.

    @property
    def channels(self) -> list[int]:
        """The most to blame first."""
        return sorted(self.blame, key=self.blame.__getitem__, reverse=True)

    def report(self, model: Any, series: Any, last: Any = (None, None), ending: str | None = None) -> Incident:
        paging, most, names = model.scorer.paging, max(self.blame.values()), model.schema.names
        nearly, clear = max(_NORMAL_EDGE, paging.blamed_share * most), paging.clear_blame * model.calibration.threshold
        followers = model.scorer.followers(self.channels[0])  # A wild value breaks the relations of sound channels too.
        channels = [
            names[at] if names else at
            for at in self.channels
            if self.blame[at] >= min(most, nearly, np.inf if at in followers else clear)
        ]
        rows, times = zip(self.first, last, strict=True)
        fields = *rows, self.raised, *times, series, channels, self.peak, self.kind, *self.worst[2:], ending
        return Incident._make(fields)

    def error(self, scored: ScoredStretch, row: int, channel: int) -> tuple[float, float]:
        """How far the channel is from what was expected at this row: as a ratio, and in its signal's scale.

        The view that finds it strangest decides. A prediction from the rows just before counts only until those are
        part of the incident.
        """
        steps, errors = scored.steps_until(row) - self.levels, [(0.0, 0.0)]
        for view in scored.scorer.step_views(channel):
            if view.kind != "surprise" or not self.last_alarm:
                error = sum(weight * steps[lag, column] for column, lag, _, weight in view.terms)
                errors.append((abs(error) / view.spread, error))
        return max(errors)  # NaN is never the greater.

    def gives_way(self, blames: dict[int, float], age: int, scored: ScoredStretch) -> bool:
        """Whether a later row with this blame is another fault.

        It is if a channel is far worse than it has been. So is a much lesser fault in another channel than the leader,
        unless it is merely the fading end of this incident.
        """
        paging, leader = scored.scorer.paging, self.channels[0]
        onset = paging.quiet_rows // _ONSET
        return age - self.opened > onset and any(
            blame > paging.worse * max(scored.threshold, had := self.blame.get(channel, 0))
            or (
                channel != leader
                and _CLEARLY * scored.threshold < blame < self.blame[leader] / paging.worse
                and (age - self.age > onset or (blame > had and blames.get(leader, 0) < scored.threshold))
            )
            for channel, blame in blames.items()
        )


Changes = Iterator[tuple[Any, ...]]  # Incidents that close, each with its last row and its ending.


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
    absence: OpenIncident | None = None  # Of all rows. The next one closes it.

    def update(self, model: Model, scored: ScoredStretch) -> list[Incident]:
        """Returns the incidents that these rows close or open."""
        known, rows, changes = self.open_incidents, len(scored.values), [*self._anomalies(model, scored)]
        has_gaps = scored.holes or scored.repeats or np.count_nonzero(np.isnan(scored.values))
        if (has_gaps or self.absence or self.silent_since) and self.has_a_name(model):
            changes += self._gaps(scored)
        self.previous, self.rows_seen = self._position(scored, rows - 1), self.rows_seen + rows
        changes += [(ongoing,) for ongoing in self.open_incidents if ongoing not in known]
        return [ongoing.report(model, self.label, *closing) for ongoing, *closing in changes]

    def miss_rows(self, after: Position, raised: int) -> OpenIncident | None:
        """Opens and returns an incident for rows that have not come, unless all channels are missing already."""
        blame = dict.fromkeys(range(len(self.silent_rows)), 1.0)
        if self.absence or any(each.waits_for == {*blame} for each in self.silences):
            return None
        self.absence = OpenIncident(MISSING, after, raised, blame)
        return self.absence

    @property
    def open_incidents(self) -> list[OpenIncident]:
        return [*filter(None, (self.anomaly, *self.silences, self.absence))]

    def has_a_name(self, model: Model) -> Any:
        """Empty lines of a log name no machine, so they cannot show that one has fallen silent."""
        return not model.schema.machine or machine_key(self.label)

    def _position(self, scored: ScoredStretch, row: int) -> Position:
        _, _, rows, _, times = scored.stretch
        return self.previous if row < 0 else (rows.item(row), times and times.at(row))

    def _anomalies(self, model: Model, scored: ScoredStretch) -> Changes:
        """An incident is raised at the threshold, and dated from where the score rose halfway to it."""
        scores, threshold = scored.outputs[0].astype(np.float64), scored.threshold
        is_high = scores > min(threshold, (threshold + _NORMAL_EDGE) / 2)
        for row in is_high.nonzero()[0].tolist():
            yield from self._closed_by(scored, row)
            here, age = self._position(scored, row), self.rows_seen + row
            self.rise = here if not self.rise or (row and not is_high[row - 1]) else self.rise
            if scores[row] <= threshold:
                continue
            own, ongoing = scored.outputs[BLAME, row], self.anomaly
            most, top = own.max(), int(own.argmax())
            blames = {at: own.item(at) for at in np.flatnonzero(own >= min(most, _NORMAL_EDGE)).tolist()}
            if ongoing and ongoing.gives_way(blames, age, scored):
                yield ongoing, ongoing.last_alarm, "replaced"
                ongoing = None
            if not ongoing:
                levels = with_medians(scored.steps_until(row)[1:], 0.0)[-1]
                ongoing = OpenIncident(ANOMALY, self.rise, here[0], blames, opened=age, levels=levels)
            if most >= max(ongoing.blame.values()):
                ratio, error = ongoing.error(scored, row, top)
                if top != ongoing.worst[0] or ratio > ongoing.worst[1]:
                    ongoing.worst = top, ratio, *_value_and_expected(model, scored, row, top, error)
                    ongoing.size = abs(error)
            ongoing.blame |= {at: max(blame, ongoing.blame.get(at, 0)) for at, blame in blames.items()}
            ongoing.age, ongoing.last_alarm, ongoing.peak = age, here, max(ongoing.peak, scores.item(row))
            self.anomaly, self.rise = ongoing, None
        self.rise = self.rise if is_high[-1] else None
        yield from self._closed_by(scored, len(scores))

    def _closed_by(self, scored: ScoredStretch, rows: int) -> Changes:
        """The open anomaly, if it has been quiet for long enough after the first ``rows`` of this stretch.

        It has not recovered if its channel is still far from where it was, or if it lasted and a baseline has followed
        it. Bursts that keep coming, as in a crash loop, are no baseline: they hold it open.
        """
        quiet_rows = scored.scorer.paging.quiet_rows
        while (ongoing := self.anomaly) and (row := ongoing.age + quiet_rows - self.rows_seen) < rows:
            channel, has_lasted = ongoing.channels[0], ongoing.age - ongoing.opened > quiet_rows
            away = np.abs(scored.steps_until(row) - ongoing.levels)[:quiet_rows, scored.scorer.column_of(channel)]
            if has_lasted and 2 * away.max() > ongoing.size > _BURST * np.median(away):
                ongoing.age, ongoing.last_alarm = self.rows_seen + row, self._position(scored, row)
            else:
                self.anomaly = None
                change = max(2 * has_lasted * scored.outputs[1, row], ongoing.error(scored, row, channel)[0])
                yield ongoing, ongoing.last_alarm, "new baseline" if change > scored.threshold else RECOVERED

    def _gaps(self, scored: ScoredStretch) -> Changes:
        """Channels that fall silent at about the same time share an incident, which lasts until all are back."""
        is_empty, rows = np.isnan(scored.values), np.arange(len(scored.values))[:, None]
        is_empty[[*scored.repeats]] = True
        longest = scored.scorer.longest_silence[scored.scorer.signals.row_of.get(scored.stretch.machine, -1)]
        # For each cell, the row after its channel's last value. It is negative if that was in an earlier stretch.
        begins = np.maximum.accumulate(np.where(is_empty, -self.silent_rows, rows + 1))
        is_silent = rows + 1 - begins > longest

        def since(row: int, channel: int) -> Position:
            begin = begins[row, channel]
            return self.silent_since[channel] if begin < 0 else self._position(scored, begin)

        for row in sorted({0, *scored.holes, *np.diff(is_silent, axis=0).nonzero()[0] + 1}):
            before, here = self._position(scored, row - 1), self._position(scored, row)
            if row in scored.holes:
                self.miss_rows(before, here[0])
            if self.absence:
                yield self.absence, here, RECOVERED
            silent, age = set(np.flatnonzero(is_silent[row]).tolist()), self.rows_seen + row
            for ongoing in self.silences:
                ongoing.waits_for &= silent
                silent -= ongoing.waits_for
                if not ongoing.waits_for:
                    yield ongoing, before, RECOVERED
            self.absence, self.silences = None, [each for each in self.silences if each.waits_for]
            for channel in sorted(silent):
                if not self.silences or age - self.silences[-1].age > longest[channel]:
                    self.silences.append(OpenIncident(MISSING, since(row, channel), here[0], {}, age))
                self.silences[-1].blame[channel] = 1.0
                self.silences[-1].waits_for.add(channel)
        self.silent_since = {channel: since(-1, channel) for channel in np.flatnonzero(is_empty[-1]).tolist()}
        self.silent_rows = len(rows) - begins[-1]


def _value_and_expected(model: Model, scored: ScoredStretch, row: int, channel: int, error: float) -> tuple[Any, Any]:
    """In the channel's own units. A channel of states is expected to be in its commonest one."""
    signals, column, value = scored.scorer.signals, scored.scorer.column_of(channel), scored.values.item(row, channel)
    if np.isnan(value):
        return None, None
    if states := model.schema.categories.get(channel):
        return (*states, "a new state")[int(value)], states[int(signals.state_of[column])]
    own = signals.of(scored.values[[row]], machine := scored.stretch.machine)[0, column]
    skipped = np.nan_to_num(scored.steps_until(row)[0, column] - own)  # The step has lost the size of a skipped job.
    return value, signals.in_units(own - (skipped or error), machine, column).item()


def inside_scores(scores: np.ndarray, quiet_rows: int) -> np.ndarray:
    """For each row, the highest threshold at which it lies between the first and the last alarm of an incident."""
    # That is the least, over the windows of `quiet_rows` that hold the row, of the window's highest score.
    highest = running_maximum(np.pad(scores, quiet_rows - 1), quiet_rows)
    return -running_maximum(-highest, quiet_rows)
