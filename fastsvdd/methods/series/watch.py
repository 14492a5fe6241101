"""Takes logs through a fitted model: a live one as its rows come, and a finished one in the same way."""

import os
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model, Scoring, Values, like
from fastsvdd.data.rows import Log
from fastsvdd.data.schema import key_of
from fastsvdd.methods.series.incidents import ANOMALY, Incident, IncidentTracker, OpenIncident, Position, inside_scores
from fastsvdd.methods.series.logs import LogReader, Stretch, stretches_of
from fastsvdd.methods.series.scorer import OnlineScorer, SeriesScorer
from fastsvdd.methods.series.steps import Aligner
from fastsvdd.runtime import files
from fastsvdd.runtime.reporting import progress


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
        """Returns, for each row, the share of normal rows whose ``alarm_score`` is at least as high."""
        model = self._fitted()
        return like(X, model.calibration.p_values(review(model, X, self.verbose).scores))

    def explain(self: Any, X: Any) -> Values:
        """Returns each channel's share in each row's ``alarm_score``. A row's shares sum to 1."""
        squares = review(self._fitted(), X, self.verbose).blame.astype(np.float64) ** 2 + np.finfo(np.float32).tiny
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
        assert isinstance(model.scorer, SeriesScorer)
        self._model, self._scorer, self._reader = model, model.scorer, LogReader(model.schema)
        self._threshold = model.calibration.threshold
        self._names = model.schema.names or range(model.schema.channels)
        self.rows_seen, self._machines = (0, {}) if resume is None else _read_state(resume, self._identity())

    def update(self, rows: Any) -> list[Incident]:
        """Takes the next rows, and returns the incidents that they opened or closed, in the order of their raising.

        An incident comes once with ``last=None`` when it opens, and once more when it closes. One that does both within
        a call comes only closed. ``series`` and ``raised`` identify it.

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
        # All rows are read before any is judged, so that a refused call leaves the watch as it was.
        incidents: list[Incident] = []
        for stretch in _stretches(self._scorer, runs, self.rows_seen):
            incidents += self.follow(stretch)[1]
            self.rows_seen += len(stretch.rows)
        return incidents and in_order_of_raising(incidents)

    @property
    def open_incidents(self) -> list[Incident]:
        """The incidents that are open now, with their channels and peaks so far."""
        return in_order_of_raising(
            self._incident(tracker, ongoing, None)
            for _, tracker in self._machines.values()
            for ongoing in tracker.open_incidents
        )

    def close(self) -> list[Incident]:
        """Ends every series, and returns the incidents that this closes. Later rows begin new series."""
        machines, self._machines = self._machines, {}
        return in_order_of_raising(
            self._incident(tracker, ongoing, ongoing.last_alarm or tracker.previous)._replace(ending="end of log")
            for _, tracker in machines.values()
            for ongoing in tracker.open_incidents
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state to ``path``, for ``SeriesDetector.watch(resume=path)``. The model is not part of it."""
        files.write(
            path, {"watch_of": self._identity(), "rows_seen": self.rows_seen, "machines": _encoded(self._machines)}
        )

    def follow(self, stretch: Stretch) -> tuple[np.ndarray, list[Incident]]:
        """For the package's own use: one machine's outputs from ``Views.score``, and its part of ``update``."""
        scorer = self._scorer
        if stretch.machine not in self._machines:
            tracker = IncidentTracker(stretch.label, np.zeros(len(self._names), np.int64))
            self._machines[stretch.machine] = OnlineScorer.start(scorer.views), tracker
        online, tracker = self._machines[stretch.machine]
        outputs, holes = online.score(scorer, stretch, self._threshold)
        # Empty lines of a log name no machine, so they cannot show that one has fallen silent.
        is_nameless = not stretch.machine and self._model.schema.machine
        silence = scorer.longest_silence + np.inf if is_nameless else scorer.longest_silence
        changed = tracker.update(stretch, outputs, holes, self._threshold, silence, scorer.paging)
        return outputs, [self._incident(tracker, *change) for change in changed]

    def _incident(self, tracker: IncidentTracker, ongoing: OpenIncident, last: Position | None) -> Incident:
        return ongoing.report(last, tracker.label, self._names, self._threshold, self._scorer.paging)

    def _identity(self) -> list[Any]:
        """What tells this watch's model from others. It leaves out the threshold, so that the rate may change."""
        return [self._model.digest, [view.spread for view in self._scorer.views.views]]


def in_order_of_raising(incidents: Iterable[Incident]) -> list[Incident]:
    return sorted(incidents, key=lambda incident: (incident.raised, incident.kind, incident.first))


# A file names each kind of record by its key here.
_RECORDS = {"Follower": OnlineScorer, "Stepper": Aligner, "Pager": IncidentTracker, "Case": OpenIncident}
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set)}


def _read_state(
    path: str | os.PathLike[str], identity: list[Any]
) -> tuple[int, dict[str, tuple[OnlineScorer, IncidentTracker]]]:
    state = files.read(path)[1]
    if "watch_of" not in state:
        raise ValueError(f"{path} holds a model, and not the state of a watch.")
    if state["watch_of"] != identity:
        raise ValueError(f"{path} is the state of another model's watch. Begin a new watch with this model.")
    return state["rows_seen"], {key_of(name): own for name, own in _decoded(state["machines"]).items()}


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
    return value if isinstance(value, np.ndarray | str | int | float | None) else str(value)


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
    """Arrays have a value, or a row, for each row of the logs."""

    scores: np.ndarray  # They look only back.
    blame: np.ndarray  # A column for each channel.
    is_inside: np.ndarray  # An incident of the kind "anomaly".
    incidents: list[Incident]
    stretches: list[Stretch]
    spans: list[list[tuple[int, int, Incident]]]  # Each stretch's incidents, with their first and last rows within it.

    def inside_scores(self, model: Any) -> np.ndarray:
        """The scores by which rows count towards the false alarm rate."""
        scores = np.empty(len(self.scores))
        for stretch in self.stretches:
            scores[stretch.rows] = inside_scores(self.scores[stretch.rows], model.scorer.paging.quiet_rows)
        return scores


def review(model: Model, X: Any, verbose: bool | None = False) -> Review:
    stretches = stretches_in(model, X)
    count, spans = sum(len(stretch.rows) for stretch in stretches), []
    scores, is_inside, order = np.empty(count), np.zeros(count, bool), np.empty(count, np.int64)
    blame = np.empty((count, model.schema.channels), np.float32)
    for stretch in _with_progress(stretches, verbose):
        watch = Watch(model)
        outputs, changed = watch.follow(stretch)
        scores[stretch.rows], blame[stretch.rows] = outputs[0], outputs[2:].T
        order[stretch.rows] = np.arange(len(stretch.rows))
        spans.append(
            [(order[each.first], order[each.last], each) for each in changed + watch.close() if each.last is not None]
        )
        for first, last, incident in spans[-1]:
            is_inside[stretch.rows[first : last + 1]] |= incident.kind == ANOMALY
    incidents = in_order_of_raising(incident for own in spans for _, _, incident in own)
    return Review(scores, blame, is_inside, incidents, stretches, spans)


def rank_rows(model: Model, X: Any, verbose: bool | None = False) -> np.ndarray:
    """Each row's score, looking both ways in time."""
    assert isinstance(model.scorer, SeriesScorer)
    stretches = stretches_in(model, X)
    scores = np.empty(sum(len(stretch.rows) for stretch in stretches))
    for stretch in _with_progress(stretches, verbose):
        scores[stretch.rows] = model.scorer.rank(stretch)
    return scores


def stretches_in(model: Model, X: Any) -> list[Stretch]:
    assert isinstance(model.scorer, SeriesScorer)
    if not (stretches := _stretches(model.scorer, LogReader(model.schema).read(X), 0)):
        raise ValueError("X has no rows: there is nothing to score.")
    return stretches


def _stretches(scorer: SeriesScorer, logs: list[Log], first_row: int) -> list[Stretch]:
    stretches = list(stretches_of(logs, first_row))
    for stretch in stretches:
        if scorer.clock and stretch.times:
            scorer.clock.warn_if_unlike(stretch.times)
    return stretches


def _with_progress(stretches: list[Stretch], verbose: bool | None) -> Iterator[Stretch]:
    with progress("scoring", sum(len(stretch.rows) for stretch in stretches), verbose) as advance:
        for stretch in stretches:
            yield stretch
            advance(len(stretch.rows))
