"""Chooses the views of a series, and learns from training what each one usually shows.

The numbers here were chosen on two thirds of the series in benchmarks/test_series.py.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from fastsvdd.methods.series.views import DISTANCE_KINDS, Bridging, Term, View
from fastsvdd.runtime.array_ops import Centers

PATTERN_WINDOWS = [2**power for power in range(3, 10)]  # From 8 to 512 steps.
LEVEL_WINDOWS = (1, 8, 32, 128)
_WINDOWS_PER_CHANGE = 8  # A change compares a window's mean with that of the rest of a reach this many times as long.

_REACHES_TO_RANK = 3  # A view exists if training holds its reach this many times,
_WINDOWS_TO_ALARM = 13  # and can raise an incident if the steps that it can judge hold its window this many times.

_FLOOR = 0.05  # The share of what a channel usually does that never counts as anomalous, however clean training is.
_LEAST_SPREAD = 1e-3  # In standard deviations of the channel.
_WANDERING_SHARE = 0.1  # A level wanders if it remembers its past for this share of a run.
_MOST_CORRELATED = 2048  # Longer series are thinned before their correlations are measured.
_LONG_TRAINING = 1000  # Fewer steps say too little of a range, or of the tails of noise.
_RECORD_SPREAD = 0.3  # Of half the range. So a pager's threshold lies about a third of the range beyond it.

_MEAN_WEIGHT = 1.4  # A mean over several steps has light tails, so the same ratio is better evidence from it.
_SAMPLING_UNCERTAINTY = 3.5  # Times the relative error of a spread that is measured on few independent windows.
_UNSEEN_SHAPES = 30.0  # A wandering channel has shown few of its long shapes. This is times their share of training.

# Rare events of one view must not raise the threshold for all the others. So its highest peaks in training, one for
# this many steps, may average no more than a limit.
_STEPS_PER_EXTREME, _HIGHEST_EXTREME = 120, 4.0
_STEPS_APART = 64  # Peaks that are nearer than this are one, and a shorter memory is no wandering.

# Peaks that are a channel's habit will come again, so the highest must stay below a pager's threshold. Such are the
# tails of noise, and pulses: many peaks that have nearly the same height.
_HIGHEST_HABIT, _SAME_HEIGHT = 1.5, 0.8
OFTEN = 8  # What training has this many times is a habit.
_HEAVY_TAIL, _EVEN_PEAKS = 3.0, 1.05  # Gaussian noise has 2.2 for the first. Student's t₃ has 3.5 and 1.1.

_MOST_CENTERS = {"shape": 2048, "texture": 512}
_CENTERS_PER_STEP = 64  # A short window has few possible shapes.
_FEW_SIGNALS = 4  # With more, each gets fewer centres: their errors average out, and the work adds up.

_LAGS = 8
_MOST_PARTNERS = 4
_RIDGE = 1e-3  # Relative to the mean square of the predictors.
_LEAST_GAIN = 0.1  # A further partner must remove this share of the variance that is left.


@dataclass
class TrainingSeries:
    """The steps of all training runs, one after another, with rows of NaN between them that no window crosses."""

    steps: np.ndarray
    bridging: Sequence[Bridging]
    signals: int  # The number of signals. Later columns hold departures from a season, and get no shapes.
    length: int  # The steps that have a value.
    longest_run: int
    seed: int

    def learn_views(
        self, column: int, channel: int, relation: list[Term], is_predicted: bool
    ) -> Iterator[tuple[View, np.ndarray]]:
        """The views that suit a column and that training is long enough for, each with its values in training.

        No value has the help of a centre that overlaps its window.
        """
        own, views = self.steps[:, column], []
        seen, most_reach = own[np.isfinite(own)], min(self.longest_run, self.length // _REACHES_TO_RANK)

        def add(kind: str, window: int, *terms: Term, **fields: Any) -> None:
            """Without terms, the view is of the column's last ``window`` steps."""
            if (view := View(kind, channel, window, terms or [Term(column, 0, window)], **fields)).reach <= most_reach:
                views.append(view)

        if not len(seen):
            return
        changes, half_range, wanders, resolution = np.abs(np.diff(seen)), np.ptp(seen) / 2, False, 0.0
        if half_range <= _LEAST_SPREAD:
            add("level", 1, is_steady=True)
        else:
            # A switch, or a coarse sensor, rests on one value most of the time. Its usual step is never anomalous.
            resolution = 0.0 if np.median(changes) else np.median(changes[changes > 0])
            # A column that drifts in training is judged by its changes too, and one that wanders has no normal level.
            for window in LEVEL_WINDOWS:
                add("level", window)
            longest = views[-1]
            memory = _correlation_time(own) / max(_WANDERING_SHARE * self.longest_run, _STEPS_APART)
            wanders = memory > 1
            drifts = wanders or _correlation_time(self._values(longest)) * longest.stride > 2 * longest.window
            views = [level._replace(is_steady=not drifts) for level in views if not wanders]
            for window in LEVEL_WINDOWS[1:] if drifts else ():
                earlier = min(_WINDOWS_PER_CHANGE * window, PATTERN_WINDOWS[-1]) - window
                add("change", window, Term(column, 0, window), Term(column, window, earlier, -1.0))
            if self.length > _LONG_TRAINING:
                # A random walk, with the longest memory, soon leaves the range that it has shown.
                spread = max(_RECORD_SPREAD * half_range * max(1, memory**2 / 2), resolution)
                add("record", 1, middle=seen.min() + half_range, spread=spread, slack=half_range / spread)
            if is_predicted and (wanders or column < self.signals):
                add("surprise", 1, *surprise(own, column))
            floor = _FLOOR * changes.mean() + _LEAST_SPREAD + resolution
            for kind, window in product(DISTANCE_KINDS, PATTERN_WINDOWS) if column < self.signals else ():
                add(kind, window, floor=floor)
            for window in LEVEL_WINDOWS if relation else ():
                add("relation", window, *(term._replace(width=window) for term in relation))

        random, has_heavy_tails = np.random.default_rng(self.seed), _has_heavy_tails(seen)  # Alike for every column.
        for view in views:
            view, values = (
                self._with_centers(view, random) if view.kind in DISTANCE_KINDS else (view, self._values(view))
            )
            if np.isfinite(values).sum() * view.stride >= view.window:
                yield view if view.slack else self._scaled(view, values, wanders, has_heavy_tails, resolution), values

    def _values(self, view: View) -> np.ndarray:
        """Those of a view that needs no centres."""
        return view.describe(self.steps, self.bridging, view.ends(len(self.steps)))[:, 0]

    def _with_centers(self, view: View, random: np.random.Generator) -> tuple[View, np.ndarray]:
        """The view with centres, and each due window's distance to the nearest centre that does not overlap it."""
        most = _MOST_CENTERS[view.kind] // math.ceil(math.sqrt(self.signals / _FEW_SIGNALS))
        count, ends = min(most, _CENTERS_PER_STEP * view.window), view.ends(len(self.steps))
        # A later log may begin at any phase of a cycle, and evenly spaced windows might show only some of them.
        ends -= random.integers(view.stride, size=len(ends))
        windows = view.describe(self.steps, self.bridging, ends)
        chosen = random.choice(len(self.steps), min(len(self.steps), count * 3 // 4), replace=False)
        for _ in range(2):
            center_ends = np.unique(chosen)
            centers = view.describe(self.steps, self.bridging, center_ends)
            kept = np.isfinite(centers).all(axis=1)
            overlapping = center_ends[kept].searchsorted(ends[:, None] + [1 - view.window, view.window])
            distances = np.sqrt(Centers(centers[kept]).distances(windows, overlapping), dtype=np.float32)
            distances[np.isinf(distances)] = np.nan
            # Rare patterns are normal too, so the windows furthest from that random choice join it.
            chosen = np.append(chosen, ends[np.argsort(-distances, kind="stable")[: count // 4]])
        return view._replace(centers=centers[kept]), distances

    def _scaled(self, view: View, values: np.ndarray, wanders: bool, has_heavy_tails: bool, resolution: float) -> View:
        """The view with its middle, spread and weight, given its values in training."""
        ordered = np.sort(values[np.isfinite(values)])
        length = len(ordered) * view.stride
        low, middle, high = np.interp([0.01, 0.5, 0.99], np.linspace(0, 1, len(ordered)), ordered)
        if view.centers is not None:
            spread = high - middle + _FLOOR * np.sqrt(view.centers.var(axis=0).sum())
            memory: float = view.window
        else:
            middle /= 1 + (view.kind == "change")  # A drift that comes to rest is normal too.
            spread = max(high - middle, middle - low) + _FLOOR
            memory = _correlation_time(values) * view.stride
        spread = float(spread + _LEAST_SPREAD)
        ratios = np.fmax(np.abs(values - middle) if view.centers is None else values - middle, 0) / spread
        peaks = np.sort(_block_maxima(ratios, max(_STEPS_APART, 2 * view.reach) // view.stride))
        extreme = peaks[-1 - self.length // _STEPS_PER_EXTREME :].mean()

        # The weight falls where training says little about the spread, or has peaks that are far beyond it. Noise of
        # finite variance has no peak very far above its usual ones: that is a fault, and must blind nothing.
        is_noise = has_heavy_tails and peaks[-1] < np.median(peaks) * math.sqrt(len(peaks))
        is_habit = is_noise or resolution or np.sum(peaks > _SAME_HEIGHT * peaks[-1]) >= OFTEN
        uncertainty = 1 + _SAMPLING_UNCERTAINTY * math.sqrt(memory / length)
        if wanders and view.kind != "surprise":  # Training has seen only a part of what such a channel does.
            uncertainty = 2 * (uncertainty + (view.centers is not None) * _UNSEEN_SHAPES * view.window / length)
        weight = _MEAN_WEIGHT if view.kind in ("level", "change") and view.window > 1 else 1
        weight /= max(
            uncertainty, resolution / spread, peaks[-1] / _HIGHEST_HABIT if is_habit else extreme / _HIGHEST_EXTREME
        )
        can_alarm = view.window <= max(PATTERN_WINDOWS[0], length / _WINDOWS_TO_ALARM)
        return view._replace(middle=middle, spread=spread, extreme=extreme, weight=weight * can_alarm)


def _block_maxima(values: np.ndarray, length: int) -> np.ndarray:
    return np.maximum.reduceat(values, range(0, len(values), length))


def _has_heavy_tails(values: np.ndarray) -> bool:
    """Whether the noise has far more large errors than Gaussian noise, spread evenly and not in bursts."""
    if len(errors := np.abs(np.diff(values, 2))) < _LONG_TRAINING:
        return False
    usual, large = np.percentile(errors, [75, 99])
    return large > _HEAVY_TAIL * usual > 0 and np.median(_block_maxima(errors, 2 * _STEPS_APART)) > _EVEN_PEAKS * large


def _correlation_time(values: np.ndarray) -> float:
    """How many consecutive values count as one independent value."""
    skip, known = math.ceil(len(values) / _MOST_CORRELATED), np.isfinite(values)
    centered = np.where(known, values - values.sum(where=known, dtype=np.float64) / max(1, known.sum()), 0)[::skip]
    sums = np.fft.irfft(np.abs(np.fft.rfft(centered, 2 * _MOST_CORRELATED)) ** 2)
    correlated = sums[: np.argmax(sums < _FLOOR * sums[0])]
    return skip * (2 * correlated.sum() / sums[0] - 1) if len(correlated) else 1


def surprise(values: np.ndarray, column: int) -> list[Term]:
    """The error in predicting a step's change from the changes before it. Neither a level nor a trend affects it."""
    changes = np.lib.stride_tricks.sliding_window_view(np.diff(values), _LAGS)[:, ::-1]
    changes, of_changes = changes[np.isfinite(changes).all(axis=1)], [1.0]
    if len(changes) >= 2 * _LAGS:  # Otherwise no change is predicted.
        of_changes = _error_weights(changes, _RIDGE * changes.var() + 1e-30)
    return [Term(column, lag, 1, weight) for lag, weight in enumerate(np.convolve(of_changes, [1, -1]).tolist())]


def relations(steps: np.ndarray) -> dict[int, list[Term]]:
    """For each channel of which a few others predict over half of the variance, the error of that prediction.

    Two channels that merely drift at the same time look related. So a relation counts only if, learned on either half
    of the steps, it holds on the other.
    """
    if steps.shape[1] < 2:  # A lone channel's variance would wake NumPy's threads, which then spin against ours.
        return {}
    steps, found = np.nan_to_num(steps), {}  # A missing value counts as the mean, which only weakens relations.
    covariance = np.cov(steps.T) + _RIDGE * np.eye(steps.shape[1])
    for channel in range(len(covariance)):
        columns = [channel, *_best_partners(covariance, channel)]
        halves = np.array_split(steps[:, columns], 2)
        gain = sum(
            other[:, 0].var() / 2 - np.mean(((other - half.mean(axis=0)) @ _error_weights(half, _RIDGE)) ** 2)
            for half, other in (halves, halves[::-1])
        )
        if gain > 0:
            weights = _error_weights(steps[:, columns], _RIDGE)
            found[channel] = [Term(column, 0, 1, weight) for column, weight in zip(columns, weights, strict=True)]
    return found


def _best_partners(covariance: np.ndarray, channel: int) -> list[int]:
    """The channels that predict this one, each chosen for what it adds to those before it."""
    partners: list[int] = []
    for _ in range(_MOST_PARTNERS):
        known = covariance[partners]
        fitted = np.linalg.solve(known[:, partners], known)
        left = np.maximum(covariance.diagonal() - np.sum(fitted * known, axis=0), _RIDGE)
        gains = (covariance[channel] - known[:, channel] @ fitted) ** 2 / left
        gains[channel] = 0
        if gains.max() <= _LEAST_GAIN * left[channel]:
            break
        partners.append(int(gains.argmax()))
    return partners


def _error_weights(rows: np.ndarray, ridge: float) -> list[float]:
    """The weights of the error in predicting the first column from the others, by ridge regression."""
    precision = np.linalg.inv(np.cov(rows.T) + ridge * np.eye(rows.shape[1]))[0]
    return (precision / precision[0]).tolist()
