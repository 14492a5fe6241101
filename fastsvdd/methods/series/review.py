"""Goes through whole logs, as a watch would."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.data.cells import TimeReader
from fastsvdd.data.rows import ArrayRows
from fastsvdd.methods.series.incidents import ANOMALY, Incident, inside_scores
from fastsvdd.methods.series.logs import Stretch, runs_in
from fastsvdd.methods.series.scorer import SeriesScorer
from fastsvdd.methods.series.watch import Watch, in_order_of_raising
from fastsvdd.runtime.reporting import progress


class Review(NamedTuple):
    """Arrays have a value, or a row, for each row of the logs."""

    scores: np.ndarray  # They look only back.
    blame: np.ndarray  # A column for each channel.
    is_inside: np.ndarray  # An incident of the kind "anomaly".
    incidents: list[Incident]
    stretches: list[Stretch]

    def inside_scores(self) -> np.ndarray:
        """The scores by which rows count towards the false alarm rate."""
        scores = np.empty(len(self.scores))
        for stretch in self.stretches:
            scores[stretch.rows] = inside_scores(self.scores[stretch.rows])
        return scores


def review(model: Model, X: Any, verbose: bool | None = False) -> Review:
    stretches = stretches_in(model, X)
    count, incidents = sum(len(stretch.rows) for stretch in stretches), []
    scores, is_inside, order = np.empty(count), np.zeros(count, bool), np.empty(count, np.int64)
    blame = np.empty((count, model.schema.channels), np.float32)
    for stretch in _with_progress(stretches, verbose):
        watch = Watch(model)
        verdicts, changed = watch.follow(stretch)
        own = [incident for incident in changed if incident.last is not None] + watch.close()
        scores[stretch.rows], blame[stretch.rows] = verdicts[0], verdicts[2:].T
        order[stretch.rows] = np.arange(len(stretch.rows))
        for incident in own:
            if incident.kind == ANOMALY:
                is_inside[stretch.rows[order[incident.first] : order[incident.last] + 1]] = True
        incidents += own
    return Review(scores, blame, is_inside, in_order_of_raising(incidents), stretches)


def rank_rows(model: Model, X: Any, verbose: bool | None = False) -> np.ndarray:
    """Each row's score, looking both ways in time."""
    assert isinstance(model.scorer, SeriesScorer)
    stretches = stretches_in(model, X)
    scores = np.empty(sum(len(stretch.rows) for stretch in stretches))
    for stretch in _with_progress(stretches, verbose):
        scores[stretch.rows] = model.scorer.rank(stretch)
    return scores


def recalibrated(model: Model, X: Any, rate: float | None, verbose: bool | None = False) -> Model:
    """The model with a threshold from fresh normal logs."""
    found = review(model, X, verbose)
    digest = sum(ArrayRows(stretch.values).survey().digest for stretch in found.stretches) % 2**64
    return model.calibrated(found.inside_scores(), rate, digest)


def stretches_in(model: Model, X: Any) -> list[Stretch]:
    assert isinstance(model.scorer, SeriesScorer)
    if not (stretches := list(model.scorer.stretches(runs_in(X, model.schema), model.schema, 0, TimeReader()))):
        raise ValueError("X has no rows: there is nothing to score.")
    return stretches


def _with_progress(stretches: list[Stretch], verbose: bool | None) -> Iterator[Stretch]:
    with progress("scoring", sum(len(stretch.rows) for stretch in stretches), verbose) as advance:
        for stretch in stretches:
            yield stretch
            advance(len(stretch.rows))
