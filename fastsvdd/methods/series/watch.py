"""Takes logs through a fitted model: a live one as its rows come, and a finished one in the same way."""

import math
import os
from collections.abc import Iterable, Iterator
from copy import deepcopy
from datetime import date, datetime, timedelta
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model, Scoring, Values, like
from fastsvdd.data.rows import Times
from fastsvdd.data.schema import key_of
from fastsvdd.methods.series.incidents import ANOMALY, Incident, IncidentTracker, OpenIncident, inside_scores
from fastsvdd.methods.series.logs import LogReader, Stretch, all_stretches, places_in, stretches_of
from fastsvdd.methods.series.scorer import OnlineScorer, ScoredStretch
from fastsvdd.methods.series.steps import Aligner, with_days
from fastsvdd.methods.series.views import BLAME, rank_steps
from fastsvdd.runtime import files
from fastsvdd.runtime.reporting import progress, warn


class SeriesMethods(Scoring):
    """What a fitted model of a series does, without scikit-learn. A subclass supplies ``_fitted()`` and ``verbose``."""

    def incidents(self, X: Any) -> list[Incident]:
        """Returns what goes on a pager, in the order in which it would. No incident is raised by a later row."""
        return self._review(X).incidents

    def watch(self, resume: str | os.PathLike[str] | None = None) -> "Watch":
        """Returns a watch, which takes rows as they come. ``resume`` is a file that ``Watch.save`` wrote."""
        return Watch(self._fitted(), resume)

    def anomaly_score(self, X: Any) -> Values:
        """Returns each row's score, for ranking. Higher is more anomalous. It looks both ways in time."""
        return like(X, rank_rows(self._fitted(), X, self.verbose))

    def alarm_score(self, X: Any) -> Values:
        """Returns each row's score that looks only back. ``threshold_`` and ``p_value`` refer to it."""
        return like(X, self._review(X).scores)

    def is_anomaly(self, X: Any) -> Values:
        """Returns whether each row lies inside an incident of the kind "anomaly"."""
        return like(X, self._review(X).is_inside)

    def p_value(self, X: Any) -> Values:
        """Returns, for each row, the share of normal rows whose ``alarm_score`` is at least as high.

        It is NaN for a new machine's first rows, which are not judged.
        """
        found = self._review(X)
        return like(X, np.where(found.is_judged, self._fitted().calibration.p_values(found.scores), np.nan))

    def explain(self, X: Any) -> Values:
        """Returns each channel's share in each row's ``alarm_score``. A row's shares sum to 1."""
        squares = np.square(self._review(X).outputs[BLAME].T, dtype=np.float64) + np.finfo(np.float32).tiny
        return like(X, squares / squares.sum(axis=1, keepdims=True))

    def _review(self, X: Any) -> "Review":
        return review(self._fitted(), X, self.verbose)


class Watch:
    """The state of a log that is being followed. ``SeriesDetector.watch`` makes one.

    It keeps the model and the threshold that the detector had then. Its memory grows with the number of machines, and
    not with the rows. One thread at a time may update it.

    Attributes
    ----------
    rows_seen : int
        The position that the next row will have.
    """

    def __init__(self, model: Model, resume: str | os.PathLike[str] | None = None) -> None:
        self._model, self._reader = model, LogReader(model.schema)
        self._scorer: Any = model.scorer
        state = {} if resume is None else files.read(resume)[1]
        if state and "watch_of" not in state:
            raise ValueError(f"{resume} holds a model, and not the state of a watch.")
        if state and state["watch_of"] != self._identity():
            raise ValueError(f"{resume} is the state of another model's watch. Begin a new watch with this model.")
        self.rows_seen = state.get("rows_seen", 0)
        self._machines = {key_of(name): own for name, own in _decoded(state.get("machines", {})).items()}
        # A long table's last time of each machine, while some channels have yet to come. And the two latest times.
        self._held, self._last_times = _decoded(state.get("rest", ({}, [])))

    def update(self, rows: Any) -> list[Incident]:
        """Takes the next rows, and returns the incidents that they opened or closed, in the order of their raising.

        An incident comes once with ``last=None`` when it opens, and once more when it closes. One that does both within
        a call comes only closed. ``series``, ``kind`` and ``raised`` identify it. A call that is refused or interrupted
        leaves the watch as it was.

        Parameters
        ----------
        rows : table, array, or one row
            With the training data's columns. One row may also be a dict, a vector of the channels or a number.
        """
        runs = self._reader.read(rows)
        if len(runs) > 1:
            raise TypeError(
                "A watch follows one run. Give each run a watch of its own, or update it with one at a time."
            )
        if not runs:
            return []
        stretches, held = stretches_of(log := runs[0], self.rows_seen, self._latest), self._held.copy()
        return self.advance(
            stretches if log.group_ends is None else _completed(stretches, held), log.rows_in_table, held
        )

    def tick(self, now: Any) -> list[Incident]:
        """Opens and returns an incident of missing data for each machine whose rows are newly overdue at ``now``.

        ``now`` is a time like those of the log, in the same zone. The machine's next row closes the incident.
        """
        if not self._scorer.clock:
            raise TypeError("Only a model that was fitted on a log with times can tell that rows are overdue.")
        ticks = np.array([self._reader.tables.tick_of(now)])
        return self.overdue(
            with_days(Times(ticks, ticks, True, None), max(self._last_times, default=np.nan)).ticks[0], {}
        )

    def overdue(self, now: float, waited: dict[str, float]) -> list[Incident]:
        """For the package's own use: ``tick`` at that time, or later by how long some machines have been waited for."""
        clock, incidents = self._scorer.clock, []
        for machine, (online, tracker) in self._machines.items() if clock else ():
            latest = online.stepper.latest
            silence = max(now - latest, waited.get(machine, 0))
            is_overdue = clock.open_time(silence, latest + silence + online.stepper.offset) > clock.longest_interval
            if is_overdue and tracker.has_a_name(self._model):
                opened = tracker.miss_rows(tracker.previous, self.rows_seen - 1)
                incidents += [opened.report(self._model, tracker.label)] if opened else []
        return in_order_of_raising(incidents)

    @property
    def open_incidents(self) -> list[Incident]:
        """The incidents that are open now, with their channels and peaks so far."""
        return in_order_of_raising(
            ongoing.report(self._model, tracker.label)
            for _, tracker in self._machines.values()
            for ongoing in tracker.open_incidents
        )

    def close(self) -> list[Incident]:
        """Ends every series, and returns the incidents that this closes. Later rows begin new series.

        It first ticks at the log's second latest time, which one wild time cannot move.
        """
        incidents = [each for each in self.advance(self._held.values(), 0, {}) if each.ending]
        self.overdue(min(self._last_times, default=np.nan), {})
        machines, self._machines, self._last_times = self._machines, {}, []
        incidents += (
            ongoing.report(self._model, tracker.label, ongoing.last_alarm or tracker.previous, "end of log")
            for _, tracker in machines.values()
            for ongoing in tracker.open_incidents
        )
        return in_order_of_raising(incidents)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state to ``path``, for ``SeriesDetector.watch(resume=path)``. The model is not part of it."""
        state = {"machines": _encoded(self._machines), "rest": _encoded([self._held, self._last_times])}
        files.write(path, {"watch_of": self._identity(), "rows_seen": self.rows_seen, **state})

    def advance(self, stretches: Iterable[Stretch], rows: int, held: Any, on_scored: Any = None) -> list[Incident]:
        """For the package's own use: ``update`` with so many rows. ``on_scored`` gets each ``ScoredStretch``."""
        scorer, last_times, incidents = self._scorer, self._last_times, list[Incident]()
        changed: dict[str, Any] = {}
        for stretch in stretches:
            online, tracker = (
                changed.get(stretch.machine) or self._machines.get(stretch.machine) or self._start(stretch)
            )
            if stretch.times:
                last_times = sorted(filter(math.isfinite, last_times + stretch.times.ticks[-2:].tolist()))[-2:]
            online, scored = online.score(scorer, stretch, self._model.calibration.threshold)
            tracker = deepcopy(tracker) if tracker.open_incidents else IncidentTracker(**vars(tracker))
            incidents += tracker.update(self._model, scored)
            changed[stretch.machine] = online, tracker
            if on_scored:
                on_scored(scored)
        # Nothing has changed until here, and Python handles no Ctrl-C between these statements.
        self.rows_seen, self._held, self._last_times = self.rows_seen + rows, held, last_times
        self._machines |= changed
        return incidents and in_order_of_raising(incidents)

    def _latest(self, machine: str) -> float:
        return self._machines[machine][0].stepper.latest if machine in self._machines else np.nan

    def _start(self, stretch: Stretch) -> tuple[OnlineScorer, IncidentTracker]:
        if rows := stretch.machine and self._scorer.unjudged_rows(stretch.machine):
            warn(f"Training never saw {stretch.label!r}. Its first {rows} rows set its baseline, and are not judged.")
        views = self._scorer.views
        return OnlineScorer.start(views), IncidentTracker(stretch.label, np.zeros(views.channels, np.int64))

    def _identity(self) -> list[Any]:
        """What tells this watch's model from others. It leaves out the threshold, so that the rate may change."""
        return [self._model.digest, [view.spread for view in self._scorer.views.views]]


def _completed(stretches: Iterable[Stretch], held: dict[str, Stretch]) -> Iterator[Stretch]:
    """A long table's rows of one time may come in several calls. They are held until all have come, or a later time."""
    for machine, label, rows, values, times in stretches:
        assert times
        if earlier := held.pop(machine, None):
            if earlier.times.ticks[0] == times.ticks[0]:  # type: ignore[union-attr]
                np.copyto(values[:1], earlier.values, where=np.isnan(values[:1]))
            else:
                yield earlier
        if (whole := len(rows) - np.isnan(values[-1]).any()) < len(rows):
            last = times.take(np.array([whole]))._replace(shown=[times.at(whole)])
            held[machine] = Stretch(machine, label, rows[whole:], values[whole:], last)
        if whole:
            yield Stretch(machine, label, rows[:whole], values[:whole], times.take(np.arange(whole)))


def in_order_of_raising(incidents: Iterable[Incident]) -> list[Incident]:
    return sorted(incidents, key=attrgetter("raised", "kind", "first"))


# A file names each kind of record by its key here.
_RECORDS = {"Follower": OnlineScorer, "Stepper": Aligner, "Pager": IncidentTracker, "Case": OpenIncident}
_FORMER_FIELDS = ("leader", "recurs")  # Files before format 5 have these too. Both follow from the other fields.
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}
_READERS: Any = {"list": list, "tuple": tuple, "set": set, "dict": dict, "Stretch": Stretch._make, "Times": Times._make}


def _encoded(value: Any) -> Any:
    """The value as nested dicts, in which the file can hold arrays. Each says what it was."""
    kind = _TAGS.get(type(value), type(value).__name__)
    if kind in _RECORDS | _READERS:
        parts = vars(value).items() if kind in _RECORDS else enumerate(value.items() if kind == "dict" else value)
        return {"is": kind, "parts": {str(name): _encoded(part) for name, part in parts}}
    if isinstance(value, date):
        return {"is": "datetime" if isinstance(value, datetime) else "date", "text": value.isoformat()}
    if isinstance(value, timedelta):
        return {"is": "timedelta", "microseconds": value // timedelta.resolution}
    return value if isinstance(value, np.ndarray | np.number | str | int | float | None) else str(value)


def _decoded(node: Any) -> Any:
    match node:
        case {"is": kind, "parts": encoded}:
            parts = {name: _decoded(part) for name, part in encoded.items() if name not in _FORMER_FIELDS}
            return _RECORDS[kind](**parts) if kind in _RECORDS else _READERS[kind](parts.values())
        case {"is": kind, "text": text}:
            return (date if kind == "date" else datetime).fromisoformat(text)
        case {"microseconds": count}:
            return count * timedelta.resolution
    return node


class Review(NamedTuple):
    """Arrays have a value, or a column, for each row of the logs."""

    outputs: np.ndarray  # Of `Views.score`.
    scores: np.ndarray  # They look only back.
    inside_scores: np.ndarray  # By these, rows count towards the false alarm rate.
    is_judged: np.ndarray
    incident_of: np.ndarray  # The position of the row's incident of the kind "anomaly", or −1.
    incidents: list[Incident]
    parts: list[ScoredStretch]
    places: np.ndarray  # The row's place among the rows of all parts.

    @property
    def is_inside(self) -> np.ndarray:
        return self.incident_of >= 0


def review(model: Any, X: Any, verbose: bool | None = False) -> Review:
    logs, watch, parts, changed = LogReader(model.schema).read(X), Watch(model), [], []

    def keep(scored: ScoredStretch) -> None:
        parts.append(scored)
        advance(len(scored.values))

    with progress("scoring", sum(len(log.values) for log in logs), verbose) as advance:
        for log in logs:
            changed += watch.advance(stretches_of(log, watch.rows_seen), log.rows_in_table, {}, keep) + watch.close()
    places = places_in([part.stretch for part in parts], logs)
    incidents, incident_of = in_order_of_raising(each for each in changed if each.ending), np.full(len(places), -1)
    for position, each in enumerate(incidents):
        if each.kind == ANOMALY:
            incident_of[places[each.first] : places[each.last] + 1] = position
    by_part = (
        (
            part.outputs,
            inside_scores(part.outputs[0], model.scorer.paging.quiet_rows).astype(np.float64),
            np.arange(len(part.values)) >= model.scorer.unjudged_rows(part.stretch.machine),
        )
        for part in parts
    )
    outputs, inside, is_judged = (np.hstack(each).take(places, -1) for each in zip(*by_part, strict=True))
    return Review(
        outputs, outputs[0].astype(np.float64), inside, is_judged, incident_of[places], incidents, parts, places
    )


def rank_rows(model: Any, X: Any, verbose: bool | None = False) -> np.ndarray:
    """Each row's score, looking both ways in time."""
    stretches, scores = all_stretches(logs := LogReader(model.schema).read(X)), []
    places = places_in(stretches, logs)
    with progress("scoring", len(stretches), verbose) as advance:
        for stretch in stretches:
            steps, of_row, *_ = model.scorer.steps(stretch, Aligner())[1]
            scores.append(rank_steps(model.scorer.views, steps)[of_row])
            advance(1)
    return np.concatenate(scores)[places]
