"""``FastSVDD.partial_fit``: a function from a model and new rows to a model. docs/streams.md describes it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastsvdd.core.calibration import Calibration, scores_needed
from fastsvdd.core.dependence import find_dependent_rows, neighbour_lag
from fastsvdd.core.model import Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.splits import ENOUGH_ALARMS
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import ArrayRows, Rows
from fastsvdd.data.training import Training
from fastsvdd.methods.fast import method
from fastsvdd.methods.fast.learned_rows import LearnedRows, solved
from fastsvdd.methods.fast.method import Settings
from fastsvdd.methods.fast.scorer import FastSphere
from fastsvdd.methods.fast.screening import BLOCK, Screened, screen
from fastsvdd.methods.fast.stream import LEARNED, SET_ASIDE, STRANGE, Stream
from fastsvdd.nn.features import Embedding
from fastsvdd.runtime.reporting import warn

_MOST_VALUES_KEPT = 1 << 23  # In the sample: 64 MB.
_MOST_ROWS_SCREENED = 1 << 17  # At a time, so that later rows are judged by a model that has learned earlier ones.
_ROWS_TO_JUDGE = 200
_MOST_STRETCHED = 0.05  # Of a column's values beyond 6 deviations. By Chebyshev's inequality, training had under 3%.
_MOST_OUTSIDE = 0.02  # Of the rows outside the widened range, beyond those that training had.
_FARTHEST_WIDENED = 20  # In deviations. Farther out, the old features could not tell the new rows apart.
_CHANGE_TO_REVIEW = 32  # The threshold is set anew once a thirty-second of the model is new.
_GO_BACK = "If the new rows were faults, go back to a saved model."


def begun(training: Training, settings: Settings) -> Model:
    """A model that is fitted on these rows as the whole stream so far, and keeps a sample of them."""
    return Model(*_fitted_anew(training, settings, np.zeros(len(training), bool), None))


def continued(model: Model, new: Training, settings: Settings) -> Model:
    """The model after these rows too."""
    update = _Update(model, new, settings)
    if len(update.stream.waiting) + len(new) < min(BLOCK, update.memory // 16):
        waiting = np.concatenate([update.stream.waiting, new.rows.host()])
        update.change_sphere(stream=replace(update.stream, waiting=waiting))
        return update.model
    rows, done = new.rows.after(update.stream.waiting), 0
    while done < len(rows):
        part = rows.subset(np.arange(done, min(len(rows), done + _MOST_ROWS_SCREENED)))
        scores = update.model.scores(part, new.device, new.verbose)
        verdict = screen(update.model, update.stream, part, scores, update.memory, _capacity(part, settings))
        part = part.subset(np.arange(len(verdict.strange)))
        if update.is_warming_up:
            update.warm_up(part, verdict)
        else:
            update.add(part, verdict)
        if verdict.has_lasted:
            warn(f"The stream has shifted: its rows were strange for so long that they are now learned. {_GO_BACK}")
            update.learn_held_rows()
        elif update.stream.seen - update.stream.reviewed >= update.memory / _CHANGE_TO_REVIEW:
            update.review()
        done += len(part)
    return update.model


@dataclass
class _Update:
    """The steps of one call of ``continued``. Each replaces ``model`` with a new one."""

    model: Model
    new: Training
    settings: Settings

    @property
    def sphere(self) -> FastSphere:
        assert isinstance(self.model.scorer, FastSphere)
        return self.model.scorer

    @property
    def stream(self) -> Stream:
        return self.sphere.stream

    @property
    def memory(self) -> float:
        """About how many rows the model rests on."""
        return min(self.stream.seen, self.settings.half_life or math.inf)

    @property
    def is_warming_up(self) -> bool:
        """Whether the sample has every row, and a new fit on it would not spoil the caller's larger calibration."""
        scores = self.model.calibration.scores
        return self.stream.is_whole and (scores is None or len(scores) <= max(2, self.stream.seen))

    def change_sphere(self, **changes: Any) -> None:
        self.model = replace(self.model, scorer=replace(self.sphere, **changes))

    def warm_up(self, rows: Rows, verdict: Screened) -> None:
        """While the sample still has every row, each call fits anew, so that the scaling is not fixed too soon."""
        before, admitted = verdict.stream, np.flatnonzero(verdict.admitted)
        strange = np.concatenate([before.status == STRANGE, verdict.strange[admitted]])
        self._start_again(rows.subset(admitted).after(before.rows), strange)
        # That fit has numbered its rows from 0, without those that were not admitted.
        places, seen = np.concatenate([before.positions, before.seen + admitted]), before.seen + len(rows)
        burst = {name: getattr(before, name) for name in ("held", "held_positions", "disturbed", "credit")}
        stream = replace(self.stream, positions=places[self.stream.positions], seen=seen, reviewed=seen, **burst)
        self.change_sphere(stream=stream)

    def add(self, rows: Rows, verdict: Screened) -> None:
        status = np.where(verdict.strange, STRANGE, LEARNED)
        if self.settings.nu:
            recent = self._through_features(rows.after(self.stream.rows))
            distances = recent.plain_distances()
            suspect = distances[-len(rows) :] > method.cutoff(distances, self.settings.nu)
            status[suspect & ~verdict.strange] = SET_ASIDE
        fading = max(0.5 ** (len(rows) / (self.settings.half_life or math.inf)), 1e-12)
        self._learn(self._through_features(rows, len(rows) - 1, status == LEARNED), fading)
        self.change_sphere(
            stream=_extended(replace(verdict.stream, is_whole=False), rows, status, verdict.admitted, self.settings)
        )

    def learn_held_rows(self) -> None:
        """Accepts a burst that has lasted."""
        before = self.stream
        self.change_sphere(stream=before.with_held_rows_learned())
        if before.is_whole or self._must_start_again(before.held):
            self._start_again(ArrayRows(self.stream.rows), self.stream.status == STRANGE)
        else:
            self._learn(self._through_features(ArrayRows(before.held), before.seen - 1 - before.held_positions))
            self.review()

    def review(self) -> None:
        """Scores the sample again, to check the scaling and to set the threshold."""
        self.change_sphere(stream=replace(self.stream, reviewed=self.stream.seen))
        stream, settings = self.stream, self.settings
        trusted = stream.rows[stream.status != STRANGE]
        if len(trusted) >= min(_ROWS_TO_JUDGE, settings.half_life or math.inf) and self._must_start_again(trusted):
            self._start_again(ArrayRows(stream.rows), stream.status == STRANGE)
        elif self._sample_can_calibrate():
            ages = stream.seen - 1 - stream.positions
            learned = self._through_features(ArrayRows(stream.rows), ages, stream.status == LEARNED)
            dependent = find_dependent_rows(learned.training)
            measured = method.left_out_distances(learned, self.sphere, dependent, settings, stream.positions)
            sphere, unseen_scores = method.with_unseen_scores(self.sphere, measured, settings)
            if settings.false_alarm_rate is None:  # With a ν of 0, one strange row would be the boundary.
                calibration = method.own_boundary(self._prepared(ArrayRows(trusted)), sphere, settings.nu)
            else:
                calibration = sphere.calibration(unseen_scores, settings.rate)
            self.model = replace(self.model, scorer=sphere, calibration=calibration)

    def _sample_can_calibrate(self) -> bool:
        """After a ``fit`` the sample starts empty. The old threshold stays until it is as good, or has gone stale."""
        stream, old = self.stream, self.model.calibration.scores
        if len(stream.rows) < scores_needed(self.settings.rate) or (stream.status == STRANGE).mean() > 0.5:
            return False
        enough = min(_ROWS_TO_JUDGE if old is None else len(old), stream.seen / 5, self.settings.half_life or math.inf)
        return bool(stream.seen - stream.positions[0] >= enough)

    def _must_start_again(self, rows: np.ndarray) -> bool:
        """Whether these rows need a new scaling. If that would forget a ``fit``, the ranges are only widened."""
        stream, prepared = self.stream, self._prepared(ArrayRows(rows))
        stretched, outside = method.shares_far_out(prepared)
        is_standardised = self.settings.standardize is True and self.settings.backbone is None
        is_stretched = is_standardised and stretched > _MOST_STRETCHED + stream.usual_stretch
        # Rows out of range have huge scores. As many as the rate allows would set the threshold, and hide all else.
        allowed = 1.5 * stream.usual_excess + max(min(_MOST_OUTSIDE, 0.7 * self.settings.rate), 4 / len(rows))
        if not is_stretched and outside <= allowed:
            return False
        would_forget = stream.seen - stream.positions[0] < 0.9 * self.memory
        is_remote = is_standardised and method.shares_far_out(prepared, _FARTHEST_WIDENED)[0] > _MOST_STRETCHED
        if would_forget and rows.ndim == 2 and not is_remote:
            self.model = replace(self.model, preparation=self.model.preparation.accepting(rows))
            return False
        forgetting = ", and forgets the rows of its fit" if would_forget else ""
        warn(f"The stream has outgrown its scaling, so the model starts again from its sample{forgetting}. {_GO_BACK}")
        return True

    def _start_again(self, rows: Rows, strange: np.ndarray) -> None:
        hidden = self.sphere.features  # A backbone stays, because its weights may have come from a file.
        backbone = hidden if isinstance(hidden, Embedding) else None
        preparation, sphere, calibration = _fitted_anew(_with_rows(self.new, rows), self.settings, strange, backbone)
        self.model = replace(self.model, preparation=preparation, scorer=sphere, calibration=calibration)

    def _learn(self, learned: LearnedRows, fading: float = 1) -> None:
        moments = self.sphere.moments * fading + learned.moments()
        ridge = self.settings.ridge_for(self.sphere.features)
        self.model = replace(self.model, scorer=solved(self.sphere, moments, ridge, self.new.device))

    def _prepared(self, rows: Rows) -> PreparedRows:
        return PreparedRows(_with_rows(self.new, rows), self.model.preparation)

    def _through_features(self, rows: Rows, ages: Any = 0, trusted: np.ndarray | None = None) -> LearnedRows:
        return LearnedRows(self._prepared(rows), self.sphere.features, self.settings.half_life, trusted, ages)


def _fitted_anew(
    training: Training, settings: Settings, strange: np.ndarray, backbone: Embedding | None
) -> tuple[Preparation, FastSphere, Calibration]:
    """A fit whose stream has a sample of these rows. The ``strange`` ones count only in calibration."""
    rows, trusted = training.rows, ~strange if 0 < strange.sum() < len(strange) else None
    if len(rows) == 1:  # A fit needs two rows.
        training = _with_rows(training, rows.subset(np.zeros(2, np.intp)))
    learned = method.choose_features(training, settings, trusted, backbone)
    sphere, unseen_scores = method.solve(learned, settings)
    if settings.false_alarm_rate is None and trusted is not None:
        calibration = method.own_boundary(learned.rows.subset(np.flatnonzero(trusted)), sphere, settings.nu)
    else:
        calibration = method.calibrate(learned, sphere, unseen_scores, settings)

    status = np.full(len(rows), LEARNED)
    if learned.trusted is not None:
        status = np.where(learned.trusted[: len(rows)], LEARNED, np.where(strange, STRANGE, SET_ASIDE))
    empty = replace(sphere.stream, seen=0, reviewed=len(rows), is_whole=True)
    stream = _extended(empty, rows, status, np.ones(len(rows), bool), settings)
    return learned.rows.preparation, replace(sphere, stream=stream), calibration


def _extended(stream: Stream, rows: Rows, status: np.ndarray, admitted: np.ndarray, settings: Settings) -> Stream:
    capacity = _capacity(rows, settings)
    if len(stream.rows) < capacity:  # Until the sample is first thinned, its rows follow each other.
        lag = neighbour_lag(rows.after(stream.rows), np.random.default_rng(stream.seed))
        stream = stream.with_runs_for(lag, capacity)
    return stream.extended(rows, status, admitted, capacity, settings.half_life or math.inf, settings.oldest)


def _capacity(rows: Rows, settings: Settings) -> int:
    """The most rows in the sample: enough for the rate, as far as memory allows."""
    wanted = max(4096, scores_needed(settings.rate, ENOUGH_ALARMS))
    return max(scores_needed(settings.rate), min(wanted, _MOST_VALUES_KEPT // rows.width))


def _with_rows(training: Training, rows: Rows) -> Training:
    return replace(training, rows=rows, total=len(rows))
