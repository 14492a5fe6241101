"""Chooses the views of a series, and learns from training what each one usually shows.

The numbers here were chosen on two thirds of the series in benchmarks/test_series.py.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastsvdd.methods.series.views import DISTANCE_KINDS, Bridging, Term, View
from fastsvdd.runtime.array_ops import Centers, fingerprints
from fastsvdd.runtime.reporting import progress

PATTERN_WINDOWS = [2**power for power in range(3, 10)]  # From 8 to 512 steps.
LEVEL_WINDOWS = (1, 8, 32, 128)
_WINDOWS_PER_CHANGE = 8  # A change compares a window's mean with that of the rest of a reach this many times as long.

REACHES_TO_RANK = 3  # A view exists if training holds its reach this many times,
WINDOWS_TO_ALARM = 14  # and can raise an incident if training holds its window this many times.

_FLOOR = 0.05  # The share of what a channel usually does that never counts as anomalous, however clean training is.
_LEAST_SPREAD = 1e-3  # In standard deviations of the channel.
_WANDERING_SHARE = 0.1  # A level wanders if it remembers its past for this share of a run.
_MOST_CORRELATED = 2048  # Longer series are thinned before their correlations are measured.

# A mean over several steps has light tails, so the same ratio is better evidence from it than from the others.
_MEAN_WEIGHT, _TEXTURE_WEIGHT = 1.4, 0.9
_SAMPLING_UNCERTAINTY = 3.5  # Times the relative error of a spread that is measured on few independent windows.

# Training has seen only a part of what a wandering channel does. That matters least for a single step, and most for
# the shape of a long window.
_WANDERING_UNCERTAINTY, _WANDERING_SURPRISE_UNCERTAINTY, _UNSEEN_SHAPES_UNCERTAINTY = 2.1, 1.3, 30.0

# Rare events of one view must not raise the threshold for all the others. So its highest peaks in training, one for
# this many steps, may average no more than a limit.
_STEPS_PER_EXTREME, _HIGHEST_EXTREME = 120, 4.0
_STEPS_APART = 64  # Peaks that are nearer than this are one, and a shorter memory is no wandering.

# Peaks that are a channel's habit will come again, so the highest must stay below a pager's threshold. Such are the
# flips of a switch, the tails of noise, and pulses: many peaks that have nearly the same height.
_HIGHEST_HABIT, _SAME_HEIGHT = 1.5, 0.8
OFTEN = 8  # What training has this many times is a habit.
_HEAVY_TAIL, _EVEN_PEAKS = 3.0, 1.05  # Gaussian noise has 2.2 for the first. Student's t₃ has 3.5 and 1.1.

_MOST_CENTERS = {"shape": 2048, "texture": 512}
_CENTERS_PER_STEP = 64  # A short window has few possible shapes.
_FEW_SIGNALS = 4  # With more, each gets fewer centres: their errors average out, and the work adds up.
_RARE_SHARE = 0.25  # These are the windows furthest from a random choice, since rare patterns are normal too.

LAGS = 8
MOST_PARTNERS = 4
MOST_STEPS = 20_000  # A sample of this size fixes a few coefficients well enough.
RIDGE = 1e-3  # Relative to the mean square of the predictors.
MOST_UNEXPLAINED = 0.5  # The share of a channel's variance that a relation may leave.
LEAST_GAIN = 0.1  # A further partner must remove this share of what is left.


@dataclass
class TrainingSeries:
    """The steps of all training runs, one after another, with rows of NaN between them that no window crosses."""

    steps: np.ndarray
    bridging: Sequence[Bridging]
    channel_of: Sequence[int]  # For each column.
    signals: int  # The number of signals. Later columns hold departures from a season, and get no shapes.
    longest_run: int
    predicted: set[int]  # The columns that get a view of surprises.

    @cached_property
    def length(self) -> int:
        """The steps that have a value."""
        return int(np.isfinite(self.steps).any(axis=1).sum())

    def describe(self, view: View, ends: np.ndarray) -> np.ndarray:
        return view.describe(self.steps, self.bridging, ends)

    def values(self, view: View) -> np.ndarray:
        """The values of a view that needs no centres."""
        return self.describe(view, view.ends(len(self.steps)))[:, 0]


def learn_views(series: TrainingSeries, seed: int, verbose: bool | None) -> tuple[tuple[View, ...], np.ndarray]:
    """The views, and their values on the training steps, as ``Views.measure`` lays them out.

    No value has the help of a centre that overlaps its window.
    """
    views, values = [], []
    related = relations(series.steps[:, : series.signals])
    with progress("fitting", len(series.channel_of), verbose) as advance:
        for column in range(len(series.channel_of)):
            signal, random = _Signal(series, column), np.random.default_rng(seed)  # The columns' order must not matter.
            for view in signal.candidate_views(related.get(column, [])):
                if view.kind in DISTANCE_KINDS:
                    view, held_out = with_centers(view, series, random)
                else:
                    held_out = series.values(view)
                if np.isfinite(held_out).sum() * view.stride >= view.window:
                    views.append(signal.scaled(view, held_out))
                    values.append(held_out)
            advance(1)
    return tuple(views), np.concatenate([np.empty(0, np.float32), *values])


class _Signal:
    """One column of the training steps."""

    def __init__(self, series: TrainingSeries, column: int) -> None:
        self._series, self._column = series, column
        self._seen = series.steps[:, column][np.isfinite(series.steps[:, column])]
        self._most_reach = min(series.longest_run, series.length // REACHES_TO_RANK)
        self._varies = len(self._seen) > 0 and np.ptp(self._seen) > _LEAST_SPREAD
        self._wanders = self._varies and self._has_long_memory(self._view("level", 1))
        is_switch = self._varies and np.isin(self._seen, (self._seen.min(), self._seen.max())).all()
        self._is_switch, self._has_heavy_tails = is_switch, _has_heavy_tails(self._seen)

    def candidate_views(self, relation: list[Term]) -> Iterator[View]:
        """The views that suit the column, and that training is long enough for."""
        if not self._varies:
            yield self._view("level", 1)._replace(is_steady=True)
            return
        views = list(self._level_views())
        if self._column in self._series.predicted and (self._wanders or self._column < self._series.signals):
            views.append(self._view("surprise", 1, *surprise(self._series.steps[:, self._column], self._column)))
        if self._column < self._series.signals:
            floor = _FLOOR * float(np.abs(np.diff(self._seen)).mean()) + _LEAST_SPREAD
            views += [self._view("shape", window) for window in PATTERN_WINDOWS]
            views += [self._view("texture", window)._replace(floor=floor) for window in PATTERN_WINDOWS]
        for window in LEVEL_WINDOWS if relation else ():
            views.append(self._view("relation", window, *(term._replace(width=window) for term in relation)))
        yield from (view for view in views if view.reach <= self._most_reach)

    def scaled(self, view: View, values: np.ndarray) -> View:
        """The view with its middle, spread and weight, given its values in training."""
        length = self._series.length
        low, middle, high = np.percentile(values[np.isfinite(values)], [1, 50, 99]).tolist()
        if view.centers is not None:
            spread = high - middle + _FLOOR * float(np.sqrt(view.centers.var(axis=0).sum()))
        else:
            middle = middle / 2 if view.kind == "change" else middle  # A drift that comes to rest is normal too.
            spread = max(high - middle, middle - low) + _FLOOR
        spread += _LEAST_SPREAD
        ratios = np.nan_to_num(values - middle) / spread
        starts = np.arange(0, len(ratios), max(_STEPS_APART, 2 * view.reach) // view.stride)
        peaks = np.sort(np.maximum.reduceat(np.abs(ratios) if view.centers is None else ratios, starts))
        extreme = float(peaks[-1 - length // _STEPS_PER_EXTREME :].mean())
        # Noise of finite variance has no peak this far above its usual ones. That is a fault, and must blind nothing.
        is_noise = self._has_heavy_tails and peaks[-1] < np.median(peaks) * math.sqrt(len(peaks))
        is_habit = is_noise or self._is_switch or np.sum(peaks > _SAME_HEIGHT * peaks[-1]) >= OFTEN
        weight = self._alarm_weight(
            view, values, peaks[-1] / _HIGHEST_HABIT if is_habit else extreme / _HIGHEST_EXTREME
        )
        return view._replace(middle=middle, spread=spread, extreme=extreme, weight=float(weight))

    def _view(self, kind: str, window: int, *terms: Term) -> View:
        """Without terms, the view is of the column's last ``window`` steps."""
        return View(kind, self._series.channel_of[self._column], window, terms or (Term(self._column, 0, window),))

    def _level_views(self) -> Iterator[View]:
        """A column that drifts in training is judged by its changes, and one that mostly drifts by them alone."""
        levels = [self._view("level", window) for window in LEVEL_WINDOWS if window <= self._most_reach]
        drifts = self._wanders or any(map(self._has_long_memory, levels[1:])) or self._moves_slowly(levels[-1])
        if not self._wanders:
            yield from (view._replace(is_steady=not drifts) for view in levels)
        for window in LEVEL_WINDOWS[1:] if drifts else ():
            reach = min(_WINDOWS_PER_CHANGE * window, PATTERN_WINDOWS[-1])
            earlier = Term(self._column, window, reach - window, -1.0)
            yield self._view("change", window, Term(self._column, 0, window), earlier)

    def _has_long_memory(self, level: View) -> bool:
        memory = _correlation_time(self._series.values(level)) * level.stride
        return memory > max(4 * level.window, _WANDERING_SHARE * self._series.longest_run, _STEPS_APART)

    def _moves_slowly(self, level: View) -> bool:
        """Whether the means of neighbouring windows have a correlation above a half."""
        means, apart = self._series.values(level), level.window // level.stride
        differences = means[apart:] - means[:-apart]
        differences = differences[np.isfinite(differences)]
        return len(differences) > 0 and bool(np.mean(differences**2) < np.nanvar(means))

    def _alarm_weight(self, view: View, values: np.ndarray, least_divisor: float) -> float:
        """The weight falls where training says little about the spread, or has peaks that are far beyond it."""
        length = self._series.length
        if view.window > PATTERN_WINDOWS[0] and view.window * WINDOWS_TO_ALARM > length:
            return 0.0
        is_distance = view.kind in DISTANCE_KINDS
        memory = view.window if is_distance else _correlation_time(values) * view.stride
        uncertainty = 1 + _SAMPLING_UNCERTAINTY * math.sqrt(memory / length)
        if self._wanders:
            uncertainty += is_distance * _UNSEEN_SHAPES_UNCERTAINTY * view.window / length
            uncertainty *= _WANDERING_SURPRISE_UNCERTAINTY if view.kind == "surprise" else _WANDERING_UNCERTAINTY
        is_mean = view.kind in ("level", "change") and view.window > 1
        weight = _MEAN_WEIGHT if is_mean else _TEXTURE_WEIGHT if view.kind == "texture" else 1.0
        return weight / max(uncertainty, least_divisor)


def _has_heavy_tails(values: np.ndarray) -> bool:
    """Whether the noise has far more large errors than Gaussian noise, spread evenly and not in bursts."""
    if len(errors := np.abs(np.diff(values, 2))) < _MOST_CORRELATED / 2:
        return False
    usual, large = np.percentile(errors, [75, 99])
    peaks = np.maximum.reduceat(errors, range(0, len(errors), 2 * _STEPS_APART))
    return bool(large > _HEAVY_TAIL * usual > 0 and np.median(peaks) > _EVEN_PEAKS * large)


def _correlation_time(values: np.ndarray) -> float:
    """How many consecutive values count as one independent value."""
    skip = -(-len(values) // _MOST_CORRELATED)
    values = values[::skip].astype(np.float64)
    if not (known := np.isfinite(values)).any():
        return 1.0
    centered = np.where(known, values - values[known].mean(), 0)
    sums = np.fft.irfft(np.abs(np.fft.rfft(centered, 2 * _MOST_CORRELATED)) ** 2)[: len(values)]
    if sums[0] <= 0:
        return 1.0
    correlations = sums / sums[0]
    return skip * max(1.0, 2 * float(correlations[: np.argmax(correlations < 0.05)].sum()) - 1)


def with_centers(view: View, series: TrainingSeries, random: np.random.Generator) -> tuple[View, np.ndarray]:
    """The view with centres, and each due window's distance to the nearest centre that does not overlap it."""
    count = min(
        _MOST_CENTERS[view.kind] // math.ceil(math.sqrt(series.signals / _FEW_SIGNALS)), _CENTERS_PER_STEP * view.window
    )
    steps, ends = len(series.steps), view.ends(len(series.steps))
    # A later log may begin at any phase of a cycle, and evenly spaced windows might show only some of them.
    ends -= random.integers(view.stride, size=len(ends))
    windows = series.describe(view, ends)

    def held_out(center_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centers = series.describe(view, center_ends)
        kept = _first_and_last_copies(centers)
        overlapping = np.searchsorted(center_ends[kept], ends[:, None] + [1 - view.window, view.window])
        distances = np.sqrt(Centers(centers[kept]).distances(windows, overlapping)).astype(np.float32)
        return centers[kept], np.where(np.isinf(distances), np.nan, distances)

    rare = int(_RARE_SHARE * count) if steps > count else 0
    chosen = np.sort(random.choice(steps, min(steps, count - rare), replace=False))
    centers, distances = held_out(chosen)
    if rare:
        centers, distances = held_out(np.union1d(chosen, ends[np.argsort(-distances, kind="stable")[:rare]]))
    return view._replace(centers=centers), distances


def _first_and_last_copies(rows: np.ndarray) -> np.ndarray:
    """The positions of the complete rows. Of equal rows two stay, so that one is left where the other overlaps."""
    complete = np.flatnonzero(np.isfinite(rows).all(axis=1))
    keys = fingerprints(rows)[complete]
    first, last = np.unique(keys, return_index=True)[1], np.unique(keys[::-1], return_index=True)[1]
    return np.union1d(complete[first], complete[::-1][last])


def surprise(values: np.ndarray, column: int) -> list[Term]:
    """The error in predicting a step's change from the changes before it. Neither a level nor a trend affects it."""
    changes = _sample(np.lib.stride_tricks.sliding_window_view(np.diff(values), LAGS)[:, ::-1])
    changes, of_changes = changes[np.isfinite(changes).all(axis=1)], np.ones(1)
    if len(changes) >= 2 * LAGS:  # Otherwise no change is predicted.
        covariance = np.cov(changes.T)
        of_changes = _error_weights(covariance, RIDGE * covariance[0, 0] + 1e-30)
    return [Term(column, lag, 1, weight) for lag, weight in enumerate(np.convolve(of_changes, [1, -1]).tolist())]


def relations(steps: np.ndarray) -> dict[int, list[Term]]:
    """For each channel that a few others predict well, the error of that prediction.

    Two channels that merely drift at the same time look related. So a relation counts only if, learned on either half
    of the steps, it holds on the other.
    """
    if steps.shape[1] < 2:  # A lone channel's variance would wake NumPy's threads, which then spin against ours.
        return {}
    sample, found = _sample(steps), {}
    whole, first, second = map(_Moments, (sample, *np.array_split(sample, 2)))
    for channel in range(steps.shape[1]):
        columns = [channel, *whole.best_partners(channel)]
        error = first.error(columns, second) + second.error(columns, first)
        if error < MOST_UNEXPLAINED * (first.covariance[channel, channel] + second.covariance[channel, channel]):
            weights = whole.weights(columns).tolist()
            found[channel] = [Term(column, 0, 1, weight) for column, weight in zip(columns, weights, strict=True)]
    return found


def _error_weights(covariance: np.ndarray, ridge: float) -> np.ndarray:
    """The weights of the error in predicting the first variable from the others, by ridge regression."""
    return np.r_[1, -np.linalg.solve(covariance[1:, 1:] + ridge * np.eye(len(covariance) - 1), covariance[1:, 0])]


class _Moments:
    """Means and covariances. A missing value counts as the mean, which only makes relations look weaker."""

    def __init__(self, steps: np.ndarray) -> None:
        known = np.isfinite(steps)
        self.mean = np.where(known, steps, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        centered = np.where(known, steps - self.mean, 0)
        self.covariance = centered.T @ centered / max(known.any(axis=1).sum(), 1)

    def best_partners(self, channel: int) -> list[int]:
        """The channels that predict this one, each chosen for what it adds to those before it."""
        partners: list[int] = []
        with_channel, variances = self.covariance[channel].copy(), self.covariance.diagonal() + RIDGE
        directions = np.empty((0, len(variances)))
        while len(partners) < MOST_PARTNERS:
            gains = with_channel**2 / np.maximum(variances, RIDGE)
            gains[[channel, *partners]] = 0
            best = int(gains.argmax())
            if gains[best] <= LEAST_GAIN * variances[channel]:
                break
            # One step of a Cholesky factorisation removes what the new partner explains.
            direction = (self.covariance[best] - directions[:, best] @ directions) / np.sqrt(variances[best])
            with_channel -= direction[channel] * direction
            variances -= direction**2
            directions = np.vstack([directions, direction])
            partners.append(best)
        return partners

    def weights(self, columns: list[int]) -> np.ndarray:
        return _error_weights(self.covariance[np.ix_(columns, columns)], RIDGE)

    def error(self, columns: list[int], learned_on: "_Moments") -> float:
        """The mean square error, on these steps, of the prediction that was learned on the others."""
        weights = learned_on.weights(columns)
        bias = weights @ (self.mean - learned_on.mean)[columns]
        return float(weights @ self.covariance[np.ix_(columns, columns)] @ weights + bias**2)


def _sample(rows: np.ndarray) -> np.ndarray:
    """Evenly spread rows. The spacing is irregular, so that it cannot keep time with a period of the series."""
    if len(rows) <= MOST_STEPS:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), MOST_STEPS, replace=False))]
