"""``FastSVDD.partial_fit``: a function from a model and new rows to a model. docs/streams.md describes it."""

import math
from dataclasses import replace

import numpy as np

from fastsvdd.fast import method
from fastsvdd.fast.backbones import Embedding
from fastsvdd.fast.learned_rows import LearnedRows
from fastsvdd.fast.method import Settings
from fastsvdd.fast.scorer import FastSphere
from fastsvdd.fast.screening import BLOCK, Screened, screen
from fastsvdd.fast.stream import LEARNED, SET_ASIDE, STRANGE, Stream
from fastsvdd.inputs.rows import ArrayRows, Rows
from fastsvdd.inputs.training import Training
from fastsvdd.model import Model
from fastsvdd.preparation.prepared import PreparedRows
from fastsvdd.runtime.warning import warn
from fastsvdd.thresholds.calibration import scores_needed
from fastsvdd.thresholds.splits import ENOUGH_ALARMS
from fastsvdd.thresholds.twins import find_twins, neighbour_lag

_MOST_VALUES_KEPT = 1 << 23  # In the sample: 64 MB.
_MOST_ROWS_SCREENED = 1 << 17  # At a time, so that later rows are judged by a model that has learned earlier ones.
_ROWS_TO_JUDGE = 200
_CHANGE_TO_REVIEW = 32  # The threshold is set anew once a thirty-second of the model is new.
_GO_BACK = "If the new rows were faults, go back to a saved model."


def begun(training: Training, settings: Settings, strange: np.ndarray | None = None, old: Model | None = None) -> Model:
    """A model that is fitted on these rows as the whole stream so far, and keeps a sample of them."""
    rows, trusted = training.rows, None if strange is None or strange.all() or not strange.any() else ~strange
    if len(rows) == 1:  # A fit needs two rows.
        training = _with_rows(training, rows.subset(np.zeros(2, np.intp)))
    backbone = _sphere(old).features if old else None  # Its weights may have come from a file.
    learned = method.choose_features(training, settings, trusted, backbone if isinstance(backbone, Embedding) else None)
    sphere, unseen_scores = method.solve(learned, settings)
    model = Model(learned.rows.preparation, sphere, method.calibrate(learned, sphere, unseen_scores, settings))

    status = np.full(len(rows), LEARNED) if learned.trusted is None else np.where(learned.trusted, LEARNED, SET_ASIDE)
    status = status[: len(rows)] if trusted is None else np.where(trusted, status, STRANGE)
    empty = replace(sphere.stream, seen=0, reviewed=len(rows), is_whole=True)
    model = _with_stream(model, _extended(empty, rows, status, np.ones(len(rows), bool), settings))
    return (
        model
        if old is None
        else replace(old, preparation=model.preparation, scorer=model.scorer, calibration=model.calibration)
    )


def continued(model: Model, new: Training, settings: Settings) -> Model:
    """The model after these rows too."""
    stream = _sphere(model).stream
    if len(stream.waiting) + len(new) < min(BLOCK, _memory(stream, settings) // 16):
        return _with_stream(model, replace(stream, waiting=np.concatenate([stream.waiting, new.rows.host()])))
    rows, done = new.rows.after(stream.waiting), 0
    while done < len(rows):
        part = rows.subset(np.arange(done, min(len(rows), done + _MOST_ROWS_SCREENED)))
        stream, capacity = _sphere(model).stream, _capacity(settings, rows.width)
        scores = model.scores(part, new.device, new.verbose)
        verdict = screen(model, stream, part, scores, settings.rate, _memory(stream, settings), capacity)
        count = len(verdict.strange)
        model = _taken_in(model, _with_rows(new, part.subset(np.arange(count))), verdict, settings)
        if verdict.has_lasted:
            warn(
                f"The stream has shifted: its rows have been strange for so long that they are now learned. {_GO_BACK}"
            )
            model = _after_shift(model, new, settings)
        done += count
    return model


def _taken_in(model: Model, new: Training, verdict: Screened, settings: Settings) -> Model:
    stream, status = verdict.stream, np.where(verdict.strange, STRANGE, LEARNED)
    if stream.is_whole:  # The warm-up: the scaling is not fixed while all rows are at hand.
        admitted = np.flatnonzero(verdict.admitted)
        strange = np.concatenate([stream.status, status[admitted]]) == STRANGE
        model = begun(_with_rows(new, new.rows.subset(admitted).after(stream.rows)), settings, strange, model)
        # The fit has numbered its rows from 0, without those that were not admitted.
        refitted, places = _sphere(model).stream, np.concatenate([stream.positions, stream.seen + admitted])
        stream = replace(
            refitted,
            positions=places[refitted.positions],
            seen=stream.seen + len(new),
            reviewed=stream.seen + len(new),
            **{name: getattr(stream, name) for name in ("held", "held_positions", "disturbed", "credit")},
        )
        return _with_stream(model, stream)

    learned = _through_features(model, new, settings, len(new) - 1, ~verdict.strange)
    if settings.nu:
        recent = _through_features(model, _with_rows(new, new.rows.after(stream.rows)), settings)
        distances = recent.plain_distances(recent.plain_center())
        status[(distances[-len(new) :] > method.cutoff(distances, settings.nu)) & ~verdict.strange] = SET_ASIDE
        learned = replace(learned, trusted=status == LEARNED)
    fading = max(0.5 ** (len(new) / (settings.half_life or math.inf)), 1e-12)
    model = _with_moments(
        model, learned, fading, _extended(stream, new.rows, status, verdict.admitted, settings), settings
    )
    stream = _sphere(model).stream
    is_due = stream.seen - stream.reviewed >= _memory(stream, settings) / _CHANGE_TO_REVIEW
    return _reviewed(model, new, settings) if is_due and not verdict.has_lasted else model


def _after_shift(model: Model, new: Training, settings: Settings) -> Model:
    """Learns the rows that were held back. If the scaling does not suit them, the model starts again."""
    before = _sphere(model).stream
    held, stream = _with_rows(new, ArrayRows(before.held)), before.with_held_rows_learned()
    if before.is_whole or _has_outgrown_scaling(model, held, settings):
        return begun(_with_rows(new, ArrayRows(stream.rows)), settings, stream.status == STRANGE, model)
    learned = _through_features(model, held, settings, before.seen - 1 - before.held_positions)
    return _reviewed(_with_moments(model, learned, 1, stream, settings), new, settings)


def _reviewed(model: Model, new: Training, settings: Settings) -> Model:
    """Scores the sample again, to check the scaling and to set the threshold."""
    sphere = _sphere(model)
    stream = replace(sphere.stream, reviewed=sphere.stream.seen)
    sample = _with_rows(new, ArrayRows(stream.rows))
    trusted = sample.subset(np.flatnonzero(stream.status != STRANGE))
    if len(trusted) >= min(_ROWS_TO_JUDGE, settings.half_life or math.inf) and _has_outgrown_scaling(
        model, trusted, settings
    ):
        warn(f"The stream has outgrown the range of its scaling, so the model starts again from its sample. {_GO_BACK}")
        return begun(sample, settings, stream.status == STRANGE, model)
    if not _sample_can_calibrate(model, stream, settings):
        return _with_stream(model, stream)

    learned = _through_features(model, sample, settings, stream.seen - 1 - stream.positions, stream.status == LEARNED)
    factor = sphere.moments.factor(settings.ridge_for(sphere.features), new.device)
    measured = method.left_out_distances(
        learned, sphere.moments, factor, find_twins(sample), settings, stream.positions
    )
    sphere, unseen_scores = method.with_unseen_scores(replace(sphere, stream=stream), measured, settings)
    if settings.false_alarm_rate is None:  # With a ν of 0, one strange row would be the boundary.
        rows = PreparedRows(trusted if len(trusted) else sample, model.preparation)
        return replace(model, scorer=sphere, calibration=method.own_boundary(rows, sphere, settings.nu))
    return replace(model, scorer=sphere, calibration=sphere.calibration(unseen_scores, settings.rate))


def _sample_can_calibrate(model: Model, stream: Stream, settings: Settings) -> bool:
    """After a ``fit`` the sample starts empty. The old threshold stays until it is as good, or that has gone stale."""
    old = _ROWS_TO_JUDGE if model.calibration.scores is None else len(model.calibration.scores)
    if len(stream.rows) < scores_needed(settings.rate) or (stream.status == STRANGE).mean() > 0.5:
        return False
    return bool(stream.seen - stream.positions[0] >= min(old, stream.seen / 5, settings.half_life or math.inf))


def _has_outgrown_scaling(model: Model, sample: Training, settings: Settings) -> bool:
    stream = _sphere(model).stream
    stretched, outside = method.shares_far_out(PreparedRows(sample, model.preparation))
    # By Chebyshev's inequality, under 3% of the rows that the scaling was learned on lie 6 deviations out.
    if settings.standardize is True and settings.backbone is None and stretched > 0.05 + stream.usual_stretch:
        return True
    # Rows out of range have huge scores. As many as the rate allows would set the threshold, and hide all else.
    return outside > 1.5 * stream.usual_excess + max(min(0.02, 0.7 * settings.rate), 4 / len(sample))


def _with_moments(model: Model, learned: LearnedRows, fading: float, stream: Stream, settings: Settings) -> Model:
    sphere = _sphere(model)
    moments = sphere.moments * fading + learned.moments()
    whitening = moments.factor(settings.ridge_for(sphere.features), learned.training.device).inverse()
    return replace(model, scorer=replace(sphere, moments=moments, whitening=whitening, stream=stream))


def _extended(stream: Stream, rows: Rows, status: np.ndarray, admitted: np.ndarray, settings: Settings) -> Stream:
    capacity = _capacity(settings, rows.width)
    if len(stream.rows) < capacity:  # Until the sample is first thinned, its rows follow each other.
        lag = neighbour_lag(rows.after(stream.rows), np.random.default_rng(stream.seed))
        stream = stream.with_runs_for(lag, capacity)
    return stream.extended(rows, status, admitted, capacity, settings.half_life or math.inf, settings.oldest)


def _through_features(
    model: Model, training: Training, settings: Settings, ages: np.ndarray | int = 0, trusted: np.ndarray | None = None
) -> LearnedRows:
    rows = PreparedRows(training, model.preparation)
    return LearnedRows(rows, _sphere(model).features, settings.half_life, trusted, ages)


def _capacity(settings: Settings, width: int) -> int:
    """The most rows in the sample: enough for the rate, as far as memory allows."""
    wanted = max(4096, scores_needed(settings.rate, ENOUGH_ALARMS))
    return max(scores_needed(settings.rate), min(wanted, _MOST_VALUES_KEPT // width))


def _memory(stream: Stream, settings: Settings) -> float:
    """About how many rows the model rests on."""
    return min(stream.seen, settings.half_life or math.inf)


def _sphere(model: Model) -> FastSphere:
    assert isinstance(model.scorer, FastSphere)
    return model.scorer


def _with_stream(model: Model, stream: Stream) -> Model:
    return replace(model, scorer=replace(_sphere(model), stream=stream))


def _with_rows(training: Training, rows: Rows) -> Training:
    return replace(training, rows=rows, total=len(rows))
