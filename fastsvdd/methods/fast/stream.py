"""``FastSVDD.partial_fit``: a function from a model and new rows to a model. docs/streams.md describes it.

New rows are scored first. Those that are not far out are added to the moments, which is exact. An even sample of the
whole stream sets the threshold, and gives a new preparation and new features if the old ones no longer suit the rows.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from fastsvdd.core import splits
from fastsvdd.core.calibration import scores_needed
from fastsvdd.core.dependence import find_dependent_rows, neighbour_lag
from fastsvdd.core.model import Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import ArrayRows
from fastsvdd.data.training import Training, evenly_spread
from fastsvdd.methods.fast import method
from fastsvdd.methods.fast.learned_rows import LearnedRows, solved
from fastsvdd.methods.fast.method import Settings
from fastsvdd.methods.fast.scorer import FastSphere, Moments, Sample
from fastsvdd.nn.features import distinct_points, k_means
from fastsvdd.runtime.reporting import warn

# Rows are judged in blocks of this size, and the threshold is set anew once one part in as many of the model is new.
_BLOCK = 32
_FAR_IN_A_BURST = 4  # A block with so many far rows is a burst. With 2% of lone faults, one block in 250 is.
_LASTING = (1000, 4000)  # A burst has lasted after a quarter of the model's rows, within these bounds.
_ROWS_TO_REFIT = 4096  # The size of the sample, unless the rate needs more or the rows are very wide.
_MOST_VALUES = 1 << 23  # In the sample, and read at a time: 64 MB.
# Far rows count in calibration up to this multiple of `tail_share`, which is three times what normal rows bring.
# Without them the threshold would creep down, and with all of them faults would raise it.
_FAR_ROWS_COUNTED = 0.3
# A fit's rows may score so many times the later rows' mean. More directions add to their scores, so those vary less.
_FIT_MEAN_SCORE = 1.2
_MOST_FIT_WEIGHT = 8  # As a multiple of the later rows' weight: see `_balance`.


def begun(training: Training, settings: Settings) -> Model:
    """A model that is fitted on these rows as the whole stream so far, and keeps a sample of them."""
    fitted = training if len(training) > 1 else training.subset(np.zeros(2, int))  # A fit needs two rows.
    model, learned = method.fit(fitted, settings)
    update = _Update(model, training, settings)
    update.change(seen=0, fit_rows=0)
    for chunk in training.rows.chunks(update.most_rows):
        rows = training.rows.host(chunk)
        update.offer(rows, np.arange(len(rows)), learned.weights[chunk] > 0)
    return update.model


def continued(model: Model, new: Training, settings: Settings) -> Model:
    """The model after these rows too."""
    update = _Update(model, new, settings)
    update.remember_fit()
    rows = update.stream.waiting
    for chunk in new.rows.chunks(update.most_rows):
        rows = np.concatenate([rows, new.rows.host(chunk)])
        while len(rows) >= np.clip(update.memory // _BLOCK, 1, _BLOCK):  # Fewer are not worth a new factorisation.
            # Later rows are judged by a model that has learned the earlier ones.
            rows = rows[update.add(rows[: max(update.stream.seen, _BLOCK)]) :]
    update.change(waiting=rows.copy())
    return update.model


class _Update:
    """The steps of one call of ``partial_fit``. Each replaces parts of the model with new ones."""

    def __init__(self, model: Model, new: Training, settings: Settings) -> None:
        assert isinstance(model.scorer, FastSphere)
        self.preparation, self.sphere, self.calibration = model.preparation, model.scorer, model.calibration
        self.stream, self.new, self.settings = model.scorer.stream, new, settings
        self.rate, self.horizon = method.sampling_rate(settings), method.horizon(settings)
        self.half_life = settings.half_life or math.inf
        wanted = max(_ROWS_TO_REFIT, scores_needed(self.rate, splits.ENOUGH_ALARMS))
        self.most_rows = max(1, _MOST_VALUES // new.rows.width)
        self.capacity = max(scores_needed(self.rate), min(wanted, self.most_rows))

    @property
    def model(self) -> Model:
        return Model(self.preparation, replace(self.sphere, stream=self.stream), self.calibration)

    @property
    def memory(self) -> float:
        """About how many rows the model rests on."""
        return min(self.stream.seen, self.half_life)

    def change(self, **changes: object) -> None:
        self.stream = replace(self.stream, **changes)  # type: ignore[arg-type]

    def remember_fit(self) -> None:
        """A ``fit`` keeps no rows, so its moments and calibration scores have to stand for them."""
        if self.stream.fit_rows and self.stream.fit_moments is None:
            moments, scores = self.sphere.moments * (self.stream.fit_rows / self.stream.seen), self.calibration.scores
            # `blurred` added the same variance in all directions, and real rows do not have it.
            blur = float(torch.linalg.eigvalsh(torch.from_numpy(moments.scatter))[0])
            moments = replace(moments, scatter=moments.scatter - blur * np.eye(len(moments.mean)))
            scores = np.array([self.calibration.threshold]) if scores is None else scores
            scores = scores / self._unseen_mean_score(moments)
            self.change(fit_moments=moments, fit_scores=scores, fit_centers=self.sphere.centers)

    def add(self, rows: np.ndarray) -> int:
        """Takes in the rows up to the one at which a burst has lasted, or all of them. Returns their number."""
        stage = self._stage()
        far, in_burst, has_lasted = self._screen(rows)
        rows, trusted = rows[: len(far)], ~(far | in_burst)
        if self.settings.nu:
            distances = self._learned(np.concatenate([self.stream.sample.rows, rows])).plain_distances()
            trusted &= distances[-len(rows) :] <= method.cutoff(distances, self.settings.nu)
        fading = np.exp2(-np.arange(len(rows), -1, -1) / self.half_life)
        self._learn(rows, trusted * fading[1:], max(fading[0], 1e-12))
        self.offer(rows, np.flatnonzero(~in_burst), trusted)
        scores = self.calibration.scores
        if has_lasted:
            self._accept_held_rows()
        elif self._stage() > stage and (scores is None or len(scores) <= self.stream.seen):
            self._review()  # But a caller's larger calibration stays until the stream has as many rows.
        return len(rows)

    def offer(self, rows: np.ndarray, index: np.ndarray, weights: np.ndarray) -> None:
        """Counts the rows as seen, and lets those at ``index`` compete for a place in the sample."""
        first, sample = self.stream.seen, self.stream.sample
        self.change(seen=first + len(rows))
        if len(sample.rows) < self.capacity:  # Until the sample is first thinned, its rows follow each other.
            lag = neighbour_lag(ArrayRows(np.concatenate([sample.rows, rows])), np.random.default_rng(self.stream.seed))
            self.change(run=max(1, min(8 * lag, self.capacity // 8)))
        index = index[self._kept(first + index)]
        self._join_sample(Sample(rows[index], first + index, weights[index]))

    def _screen(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """Which rows are far out, which are in a burst, and whether a burst has lasted. It holds the burst's rows.

        A few learned faults are enough to hide later ones. The verdicts end where a burst has lasted.
        """
        stream, far = self.stream, self._are_far(rows)
        positions = stream.seen + np.arange(len(rows))
        blocks = positions // _BLOCK
        in_burst = (np.bincount(blocks - blocks[0], far) >= _FAR_IN_A_BURST)[blocks - blocks[0]]
        to_hold, encoding = in_burst.copy(), self.preparation.encoding
        if encoding is not None and far.any():  # A new category or gap that keeps coming back is a change too.
            to_hold[far] |= encoding.surprise(rows[far]).reshape(far.sum(), -1).max(axis=1) > 1

        # A burst has lasted once it has disturbed so many blocks among twice as many.
        known = min(stream.seen - _BLOCK * len(stream.disturbed), self.half_life)  # Without the burst's own rows.
        patience = max(2, round(min(known, np.clip(known / 4, *_LASTING)) / _BLOCK))
        disturbed = np.union1d(stream.disturbed, blocks[to_hold])
        latest = disturbed[patience - 1 :]
        lasted = latest[latest - disturbed[: len(latest)] < 2 * patience]
        count = max(1, blocks.searchsorted(lasted[0], "right")) if len(lasted) else len(rows)

        expired, index = blocks[count - 1] - 2 * patience, np.flatnonzero(to_hold[:count])[-self.capacity :]
        held = stream.held + Sample(rows[index], positions[index], np.ones(len(index)))
        held = held[held.positions // _BLOCK > expired][-self.capacity :]
        self.change(held=held, disturbed=disturbed[disturbed > expired])
        return far[:count], in_burst[:count], len(lasted) > 0

    def _accept_held_rows(self) -> None:
        held = self.stream.held
        warn(
            "The stream has shifted: its rows were strange for so long that they are now learned. If the new rows "
            "were faults, go back to a saved model."
        )
        self.change(held=held[:0], disturbed=held.positions[:0])
        self._join_sample(held)
        is_outgrown = self._widen_ranges(held.rows)
        if is_outgrown and self.stream.fit_rows:
            warn(
                "The new rows lie outside the range of the first fit, whose features stay, so small faults among them "
                "may pass. Fit anew on all rows, or use partial_fit from the start."
            )
        self._learn(held.rows, self._fading(held))
        self._review(is_outgrown)

    def _review(self, is_outgrown: bool = False) -> None:
        """Sets the threshold from the sample, or fits anew on it if it stands for all rows and that is needed."""
        sample, seen = self.stream.sample, self.stream.seen
        far = sample.weights == 0
        if (~far).sum() < 2:
            return
        far[far] = self._are_far(sample.rows[far])
        allowed = 1 + int(_FAR_ROWS_COUNTED * method.tail_share(self.rate) * len(far))
        counted = ~far | (far.cumsum() % (far.sum() // allowed + 1) == 0)
        is_outgrown |= self._widen_ranges(sample.rows[~far])
        if self.stream.fit_rows and seen - self.stream.fit_rows >= self.horizon:  # The fit has faded.
            self.change(fit_rows=0, fit_moments=None, fit_scores=None, fit_centers=None)
            is_outgrown = True

        is_whole = seen <= min(self.capacity, self.horizon)
        is_large = self.capacity >= min(_ROWS_TO_REFIT, self.horizon)
        # Known anomalies are not kept, so the features that they were seen through must stay.
        if not (self.stream.fit_rows or self.sphere.known) and (is_whole or (is_outgrown and is_large)):
            self._refit(counted, far)
        if self.stream.fit_rows or not is_whole:
            self._balance()
            self._calibrate(self._after_new_centers(self.stream.sample[counted]), sample.rows[~far])

    def _refit(self, counted: np.ndarray, far: np.ndarray) -> None:
        """A new fit on the sample, in which the rows weigh as much in all as those that they stand for."""
        sample, weights = self.stream.sample[counted], np.zeros(len(counted))
        model, learned = method.fit(self._training(sample.rows), self.settings, ~far[counted], self.sphere.features)
        sphere = model.scorer
        assert isinstance(sphere, FastSphere)
        factor = self.sphere.moments.weight / sphere.moments.weight
        weights[counted] = factor * learned.weights / self._fading(sample)
        self.preparation, self.calibration = model.preparation, model.calibration
        self.sphere = replace(sphere, moments=sphere.moments * factor)
        self.change(sample=replace(self.stream.sample, weights=weights))

    def _after_new_centers(self, sample: Sample) -> Sample:
        """Gives wide rows new centres from most of the sample, beside a fit's. Returns the others, to calibrate."""
        if self.sphere.centers is None:
            return sample
        rest, held = splits.hold_out(self._training(sample.rows), self.rate)
        points = distinct_points(PreparedRows(rest, self.preparation).inputs().cpu(), self.sphere.hidden)
        centers = k_means(points, self.stream.seed)
        kept = centers[:0] if self.stream.fit_centers is None else self.stream.fit_centers
        self.sphere = replace(self.sphere, centers=np.concatenate([kept, centers]))
        return sample[held.positions]

    def _balance(self) -> None:
        """Gives an earlier ``fit``'s rows so much weight that they are flagged about as often as the later ones.

        The features were drawn for the fit's rows, and show more detail of them than of rows that lie elsewhere. At
        equal weights the fit's rows would therefore get most of the false alarms. A part's scores fall in proportion
        to its weight, as far as the other part does not overlap it.
        """
        fit = self.stream.fit_moments
        if fit is None or self.settings.half_life:
            return
        later = self.sphere.moments + fit * -1
        for _ in range(2):  # Where the parts overlap, one step goes only half of the way.
            factor = self._mean_score(fit) / (_FIT_MEAN_SCORE * self._mean_score(later))
            fit *= max(min(factor * fit.weight, _MOST_FIT_WEIGHT * later.weight), self.stream.fit_rows) / fit.weight
            self._solve(later + fit)
        self.change(fit_moments=fit)

    def _calibrate(self, sample: Sample, near: np.ndarray) -> None:
        """Sets the threshold from the sample and, in proportion to its weight, from an earlier ``fit``."""
        stream, settings = self.stream, self.settings
        learned = self._learned(sample.rows, sample.weights * self._fading(sample))
        dependent = find_dependent_rows(learned.training)
        dependent = dependent._replace(lag=min(dependent.lag, stream.run // 2))  # Neighbours share a run.
        measured = method.left_out_distances(learned, self.sphere, dependent, settings, sample.positions)
        fit = stream.fit_moments  # Its rows' scores have changed with the model, by as much as their mean has.
        earlier = np.zeros(1) if fit is None else stream.fit_scores * self._unseen_mean_score(fit)
        if fit and len(earlier) > 1:  # A fit without a rate has only its boundary.
            share, counts = fit.weight / self.sphere.moments.weight, [measured.shape[1], len(earlier)]
            measured = np.hstack([measured, [earlier, earlier, 0 * earlier]])
            weights, order = np.repeat(np.divide([1 - share, share], counts), counts), measured[0].argsort()
            measured = measured[:, order[splits.by_weight(np.arange(len(order)), weights[order])]]
        self.sphere, unseen_scores = method.with_unseen_scores(self.sphere, measured, settings)
        if settings.false_alarm_rate is None:  # Without the far rows: with a ν of 0, one would be the boundary.
            own = self._learned(near).rows
            self.calibration = method.own_boundary(own, self.sphere, settings.nu, method.cutoff(earlier, settings.nu))
        else:
            self.calibration = self.sphere.calibration(unseen_scores, self.rate)

    def _widen_ranges(self, rows: np.ndarray) -> bool:
        """Widens the preparation's ranges if these rows have outgrown them, and returns whether they had.

        Rows out of range have huge scores. As many as the rate allows would set the threshold, and hide all else.
        """
        if len(rows) < _BLOCK:
            return False

        def share_outside(preparation: Preparation) -> float:
            return float((preparation.prepare(rows)[1] > 0.1).mean())

        now, tolerated = share_outside(self.preparation), max(method.tail_share(self.rate) / 2, 4 / len(rows))
        if now <= tolerated:
            return False
        training = self._training(rows)
        # Some rows, such as those of rare categories, are out of range under their own preparation too.
        if now <= tolerated + 1.5 * share_outside(method.prepare(training, self.settings)):
            return False
        self.preparation = self.preparation.accepting(training)
        return True

    def _learn(self, rows: np.ndarray, weights: np.ndarray, fading: float = 1) -> None:
        self.change(fit_moments=self.stream.fit_moments and self.stream.fit_moments * fading)
        self._solve(self.sphere.moments * fading + self._learned(rows, weights).moments())

    def _solve(self, moments: Moments) -> None:
        self.sphere = solved(self.sphere, moments, method.ridge_for(self.settings, self.sphere), self.new.device)

    def _are_far(self, rows: np.ndarray) -> np.ndarray:
        scores = self.sphere.score_rows(ArrayRows(rows), self.preparation, self.new.device, self.new.verbose)
        return scores > max(self.sphere.far_limit, method.LEAST_FAR * self.calibration.threshold)

    def _join_sample(self, more: Sample) -> None:
        joined = self.stream.sample + more
        self.change(sample=joined[self._kept(joined.positions)])

    def _kept(self, positions: np.ndarray) -> np.ndarray:
        """Which of these rows the sample has room for. A run's draw is the same however the stream is cut."""
        recent = np.flatnonzero(self.stream.seen - positions <= self.horizon)
        draws = evenly_spread(positions[recent] // self.stream.run)
        return np.sort(recent[np.argsort(-draws, kind="stable")[: self.capacity]])

    def _stage(self) -> int:
        """A number that rises by one whenever one part in ``_BLOCK`` of the model is new."""
        return int(_BLOCK * (math.log(max(1, self.memory)) + self.stream.seen / self.half_life))

    def _fading(self, sample: Sample) -> np.ndarray:
        return np.exp2((sample.positions + 1 - self.stream.seen) / self.half_life)

    def _mean_score(self, moments: Moments) -> float:
        """Of rows with these moments: the trace of W (Σ + δδᵀ) Wᵀ, where δ is their mean's offset from the model's."""
        offset, matrix = moments.mean - self.sphere.moments.mean, torch.from_numpy(self.sphere.whitening).double()
        second_moment = torch.from_numpy(moments.scatter / moments.weight + np.outer(offset, offset))
        return max(float((matrix @ second_moment * matrix).sum()), 1e-12)

    def _unseen_mean_score(self, fit: Moments) -> np.ndarray:
        """Of fresh rows like the fit's."""
        score = self._mean_score(fit)
        return score * self.sphere.moments.growth_if_left_out(score, fit.weight / self.stream.fit_rows)

    def _training(self, rows: np.ndarray) -> Training:
        return replace(self.new, rows=ArrayRows(rows), total=len(rows))

    def _learned(self, rows: np.ndarray, weights: np.ndarray | float = 1) -> LearnedRows:
        prepared = PreparedRows(self._training(rows), self.preparation, self.settings.backbone is None)
        return LearnedRows(prepared, self.sphere.features, np.broadcast_to(weights, len(rows)))
