"""Takes logs through a fitted model: a live one as its rows come, and a finished one in the same way."""

import os
from collections.abc import Iterable, Iterator
from copy import deepcopy
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model, Scoring, Values, like
from fastsvdd.data.rows import Log, Times
from fastsvdd.data.schema import key_of
from fastsvdd.methods.series.incidents import ANOMALY, Incident, IncidentTracker, OpenIncident, inside_scores
from fastsvdd.methods.series.logs import LogReader, Stretch, all_stretches, sources_of, stretches_of
from fastsvdd.methods.series.scorer import OnlineScorer, Scored
from fastsvdd.methods.series.steps import Aligner
from fastsvdd.methods.series.views import BLAME
from fastsvdd.runtime import files
from fastsvdd.runtime.reporting import progress, warn


class SeriesMethods(Scoring):
    """What a fitted model of a series does, without scikit-learn. A subclass supplies ``_fitted()`` and ``verbose``."""

    def incidents(self: Any, X: Any) -> list[Incident]:
        """Returns what goes on a pager, in the order in which it would. No incident is raised by a later row."""
        return review(self._fitted(), X, self.verbose).incidents

    def watch(self: Any, resume: str | os.PathLike[str] | None = None) -> "Watch":
        """Returns a watch, which takes rows as they come. ``resume`` is a file that ``Watch.save`` wrote."""
        return Watch(self._fitted(), resume)

    def anomaly_score(self: Any, X: Any) -> Values:
        """Returns each row's score, for ranking. Higher is more anomalous. It looks both ways in time."""
        return like(X, rank_rows(self._fitted(), X, self.verbose))

    def alarm_score(self: Any, X: Any) -> Values:
        """Returns each row's score that looks only back. ``threshold_`` and ``p_value`` refer to it."""
        return like(X, review(self._fitted(), X, self.verbose).scores)

    def is_anomaly(self: Any, X: Any) -> Values:
        """Returns whether each row lies inside an incident of the kind "anomaly"."""
        return like(X, review(self._fitted(), X, self.verbose).is_inside)

    def p_value(self: Any, X: Any) -> Values:
        """Returns, for each row, the share of normal rows whose ``alarm_score`` is at least as high.

        It is NaN for a new machine's first rows, which are not judged.
        """
        found = review(model := self._fitted(), X, self.verbose)
        return like(X, np.where(found.is_judged, model.calibration.p_values(found.scores), np.nan))

    def explain(self: Any, X: Any) -> Values:
        """Returns each channel's share in each row's ``alarm_score``. A row's shares sum to 1."""
        squares = (
            review(self._fitted(), X, self.verbose).outputs[BLAME].T.astype(np.float64) ** 2 + np.finfo(np.float32).tiny
        )
        return like(X, squares / squares.sum(axis=1, keepdims=True))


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
        self._machines = {key_of(name): own for name, own in _decoded(state.get("machines", _encoded({}))).items()}
        # A long table's last time of each machine, while some channels have yet to come. And the two latest times.
        self._held, self._last_times = _decoded(state.get("rest", _encoded([{}, []])))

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
        return self.follow(runs[0]) if runs else []

    def tick(self, now: Any) -> list[Incident]:
        """Opens and returns an incident of missing data for each machine whose rows are newly overdue at ``now``.

        ``now`` is a time like those of the log, in the same zone. The machine's next row closes the incident.
        """
        if not self._scorer.clock:
            raise TypeError("Only a model that was fitted on a log with times can tell that rows are overdue.")
        return self._tick(dict.fromkeys(self._machines, self._reader.tables.tick_of(now)))

    def wait(self, waited: dict[str, float]) -> list[Incident]:
        """For the package's own use: a tick by how long ago, in microseconds, each machine's last rows came."""
        return self._tick(
            {name: online.stepper.latest + waited.get(name, 0) for name, (online, _) in self._machines.items()}
        )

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
        incidents = [each for each in self._advance(self._held.values(), 0, {}) if each.ending]
        self._tick(dict.fromkeys(self._machines, min(self._last_times, default=np.nan)))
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

    def follow(self, log: Log, on_scored: Any = None) -> list[Incident]:
        """For the package's own use: ``update``. With ``on_scored``, which gets each ``Scored``, the log is whole."""
        stretches, held = stretches_of(log, self.rows_seen), self._held.copy()
        if log.group_ends is not None and not on_scored:
            stretches = _completed(stretches, held)
        return self._advance(stretches, log.rows_in_table, held, on_scored)

    def _advance(self, stretches: Iterable[Stretch], rows: int, held: Any, on_scored: Any = None) -> list[Incident]:
        scorer, last_times, incidents = self._scorer, self._last_times, list[Incident]()
        changed: dict[str, Any] = {}
        for stretch in stretches:
            online, tracker = (
                changed.get(stretch.machine) or self._machines.get(stretch.machine) or self._start(stretch)
            )
            if stretch.times:
                last_times = sorted(last_times + [each for each in stretch.times.ticks[-2:].tolist() if each == each])[
                    -2:
                ]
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

    def _start(self, stretch: Stretch) -> tuple[OnlineScorer, IncidentTracker]:
        if rows := stretch.machine and self._scorer.unjudged_rows(stretch.machine):
            warn(f"Training never saw {stretch.label!r}. Its first {rows} rows set its baseline, and are not judged.")
        views = self._scorer.views
        return OnlineScorer.start(views), IncidentTracker(stretch.label, np.zeros(views.channels, np.int64))

    def _tick(self, times: dict[str, float]) -> list[Incident]:
        clock, incidents = self._scorer.clock, []
        for machine, now in times.items() if clock else ():
            online, tracker = self._machines[machine]
            silence = clock.open_time(now - online.stepper.latest, now + online.stepper.offset)
            if silence > clock.longest_interval and not tracker.absence and tracker.has_a_name(self._model):
                tracker.absence = tracker.gap(tracker.previous, self.rows_seen - 1)
                incidents.append(tracker.absence.report(self._model, tracker.label))
        return in_order_of_raising(incidents)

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
    return sorted(incidents, key=lambda incident: (incident.raised, incident.kind, incident.first))


# A file names each kind of record by its key here.
_RECORDS = {"Follower": OnlineScorer, "Stepper": Aligner, "Pager": IncidentTracker, "Case": OpenIncident}
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set)} | {
    "Stretch": Stretch._make,
    "Times": Times._make,
}


def _encoded(value: Any) -> Any:
    """The value as nested dicts, in which the file can hold arrays. Each says what it was."""
    kind = _TAGS.get(type(value), type(value).__name__)
    if kind in _RECORDS:
        return {"is": kind, "parts": {name: _encoded(part) for name, part in vars(value).items()}}
    if isinstance(value, dict | list | tuple | set):
        parts = value.items() if isinstance(value, dict) else value
        return {"is": kind, "parts": {str(at): _encoded(part) for at, part in enumerate(parts)}}
    if isinstance(value, date):
        return {"is": "datetime" if isinstance(value, datetime) else "date", "text": value.isoformat()}
    if isinstance(value, timedelta):
        return {"is": "timedelta", "microseconds": value // timedelta(microseconds=1)}
    return value if isinstance(value, np.ndarray | np.number | str | int | float | None) else str(value)


def _decoded(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if (kind := node["is"]) == "timedelta":
        return timedelta(microseconds=node["microseconds"])
    if kind in ("date", "datetime"):
        return (date if kind == "date" else datetime).fromisoformat(node["text"])
    parts = {name: _decoded(part) for name, part in node["parts"].items()}
    if kind in _RECORDS:
        return _RECORDS[kind](**parts)
    return dict(parts.values()) if kind == "dict" else _COLLECTIONS[kind](parts.values())


class Review(NamedTuple):
    """Arrays have a value, or a column, for each row of the logs."""

    outputs: np.ndarray  # Of `Views.score`.
    scores: np.ndarray  # They look only back.
    inside_scores: np.ndarray  # By these, rows count towards the false alarm rate.
    is_judged: np.ndarray
    incident_of: np.ndarray  # The position of the row's incident of the kind "anomaly", or −1.
    incidents: list[Incident]
    spans: list[tuple[Stretch, list[tuple[int, int, Incident]]]]  # With each incident's first and last row within it.

    @property
    def is_inside(self) -> np.ndarray:
        return self.incident_of >= 0


def review(model: Model, X: Any, verbose: bool | None = False) -> Review:
    logs, sources = _logs_in(model, X)
    scorer: Any = model.scorer
    watch, count = Watch(model), len(sources)
    outputs, inside = np.zeros((BLAME.start + model.schema.channels, count), np.float32), np.empty(count)
    (owner, order, incident_of), is_judged = np.full((3, count), -1), np.ones(count, bool)
    spans: list[Any] = []

    def on_scored(scored: Scored) -> None:
        rows = scored.stretch.rows
        outputs[:, rows], inside[rows] = scored.outputs, inside_scores(scored.outputs[0], scorer.paging.quiet_rows)
        owner[rows], order[rows] = len(spans), np.arange(len(rows))
        is_judged[rows[: scorer.unjudged_rows(scored.stretch.machine)]] = False
        spans.append((scored.stretch, []))
        advance(len(rows))

    with progress("scoring", sum(len(log.values) for log in logs), verbose) as advance:
        changed = [each for log in logs for each in watch.follow(log, on_scored) + watch.close()]
    incidents = in_order_of_raising(each for each in changed if each.ending)
    for position, incident in enumerate(incidents):
        (stretch, own), (first, last) = spans[owner[incident.first]], order[[incident.first, incident.last]]
        own.append((first, last, incident))
        if incident.kind == ANOMALY:
            incident_of[stretch.rows[first : last + 1]] = position
    by_row = (each[..., sources] for each in (outputs, outputs[0].astype(np.float64), inside, is_judged, incident_of))
    return Review(*by_row, incidents, spans)  # type: ignore[call-arg, arg-type]


def rank_rows(model: Model, X: Any, verbose: bool | None = False) -> np.ndarray:
    """Each row's score, looking both ways in time."""
    logs, sources = _logs_in(model, X)
    scores = np.empty(len(sources))
    with progress("scoring", sum(len(log.values) for log in logs), verbose) as advance:
        for stretch in all_stretches(logs):
            scores[stretch.rows] = model.scorer.rank(stretch)  # type: ignore[attr-defined]
            advance(len(stretch.rows))
    return scores[sources]


def _logs_in(model: Model, X: Any) -> tuple[list[Log], np.ndarray]:
    if not (logs := LogReader(model.schema).read(X)):
        raise ValueError("X has no rows: there is nothing to score.")
    return logs, sources_of(logs)
