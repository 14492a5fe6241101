"""Chooses the views of a series, and learns from training what each one usually shows.

The numbers here were chosen on two thirds of the series in benchmarks/test_series.py.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastsvdd.methods.series.views import DISTANCE_KINDS, Bridging, Term, View
from fastsvdd.runtime.array_ops import Centers

SHORTEST_PATTERN = 8
_PATTERN_WINDOWS = [SHORTEST_PATTERN * 2**power for power in range(7)]  # Up to 512 steps.
_LEVEL_WINDOWS = (1, SHORTEST_PATTERN, 32, 128)
_WINDOWS_TO_ALARM = 13  # A view can raise an incident if the steps that it can judge hold its window this many times.

_FLOOR = 0.05  # The share of what a channel usually does that never counts as anomalous, however clean training is.
_LEAST = 1e-3  # Relative to a standardised channel, so much is nothing: as a spread, or as the ridge of a regression.
_WANDERING_SHARE = 0.25  # A level wanders if this share of its variance lies between the quarters of a run.
_LONG_TRAINING = 1000  # Fewer steps say too little of a range, or of the tails of noise.
_RECORD_SPREAD = 0.15  # Of the range. So a pager's threshold lies about a third of the range beyond it.

_MEAN_WEIGHT = 1.4  # A mean over several steps has light tails, so the same ratio is better evidence from it.
_SAMPLING_UNCERTAINTY = 3.5  # Times the relative error of a spread that is measured on few independent windows.

_STEPS_APART = 64  # Peaks that are nearer than this are one, and no shorter block can show that a level wanders.

# Rare events of one view must not raise the threshold for all the others. So the higher half of its peaks in training
# may average no more than this.
_HIGHEST_EXTREME = 4.0

# Peaks that are a channel's habit will come again, so the highest must stay below a pager's threshold. Such are the
# tails of noise, and pulses: several peaks that have nearly the same height.
_HIGHEST_HABIT, _SAME_HEIGHT = 1.5, 0.8
OFTEN = 8  # What training has this many times is a habit.
_HEAVY_TAIL, _EVEN_PEAKS = 3.0, 1.05  # Gaussian noise has 2.2 for the first. Student's t₃ has 3.5 and 1.1.

_MOST_CENTERS = {"shape": 2048, "texture": 512}
_CENTERS_PER_STEP = 64  # A short window has few possible shapes.
_FEW_SIGNALS = 4  # With more, each gets fewer centres: their errors average out, and the work adds up.

_MOST_PARTNERS = 4
_LEAST_GAIN = 0.1  # A further partner must remove this share of the variance that is left.


@dataclass
class TrainingSeries:
    """The steps of all training runs, one after another, with rows of NaN between them that no window crosses."""

    steps: np.ndarray
    bridging: Bridging
    signals: int  # The number of signals. Later columns hold departures from a season, and get no shapes.
    longest_run: int
    lags: int  # Of a prediction.
    seed: int

    def learn_views(self, column: int, channel: int, relation: list[Term]) -> Iterator[tuple[View, np.ndarray]]:
        """The views that suit a column and that training is long enough for, each with its values in training.

        No value has the help of a centre that overlaps its window.
        """
        own, views = self.steps[:, column], []
        if not len(seen := own[np.isfinite(own)]):
            return

        def add(kind: str, window: int, *terms: Term, **fields: Any) -> None:
            """Without terms, the view is of the column's last ``window`` steps."""
            views.append(View(kind, channel, window, terms or [Term(column, 0, window)], **fields))

        changes, extent, resolution = np.abs(np.diff(seen)), np.ptp(seen), 0.0
        # A column that wanders has no normal level. One that drifts has, but averaging does not steady it.
        wanders = _share_between_blocks(seen, max(self.longest_run // 4, _STEPS_APART)) > _WANDERING_SHARE
        long, short = (_share_between_blocks(seen, windows[-1]) for windows in (_PATTERN_WINDOWS, _LEVEL_WINDOWS))
        drifts = wanders or 2 * long > short
        if extent <= _LEAST:
            add("level", 1, is_steady=True)
        else:
            # A switch, or a coarse sensor, rests on one value most of the time. Its usual step is never anomalous.
            resolution = 0.0 if np.median(changes) else np.median(changes[changes > 0])
            for window in _LEVEL_WINDOWS:
                if not wanders:
                    add("level", window, is_steady=not drifts)
                if drifts and window > 1:  # A window's mean is compared with that before it.
                    earlier = min(SHORTEST_PATTERN * window, _PATTERN_WINDOWS[-1]) - window
                    add("change", window, Term(column, 0, window), Term(column, window, earlier, -1.0))
                if relation:
                    add("relation", window, *(term._replace(width=window) for term in relation))
            # A range is a limit only if a random walk with such steps would have left it.
            if len(seen) > _LONG_TRAINING and extent < changes.mean() * math.sqrt(len(seen)):
                spread = max(_RECORD_SPREAD * extent, resolution)
                add("record", 1, middle=seen.min() + extent / 2, spread=spread, slack=extent / 2 / spread)
            if wanders or column < self.signals:
                add("surprise", 1, *surprise(own, column, self.lags))
            for kind, window in product(DISTANCE_KINDS, _PATTERN_WINDOWS) if column < self.signals else ():
                add(kind, window, floor=_FLOOR * changes.mean() + _LEAST + resolution)

        random = np.random.default_rng(self.seed)  # Alike for every column.
        traits = _Traits(wanders, resolution, _has_heavy_tails(seen), _has_regular_jumps(seen))
        for view in views:
            view, values = self._measured(view, random)
            if len(known := values[np.isfinite(values)]) * view.stride >= 2 * view.reach:
                yield view if view.slack else _scaled(view, known, traits), values

    def _measured(self, view: View, random: np.random.Generator) -> tuple[View, np.ndarray]:
        """The view with any centres, and its value at each step where it is due."""
        ends = np.arange(view.stride - 1, len(self.steps), view.stride)
        if view.kind not in DISTANCE_KINDS:
            return view, view.describe(self.steps, self.bridging, ends)[:, 0]
        most = _MOST_CENTERS[view.kind] // math.ceil(math.sqrt(self.signals / _FEW_SIGNALS))
        count = min(most, _CENTERS_PER_STEP * view.window)
        # A later log may begin at any phase of a cycle, and evenly spaced windows might show only some of them.
        ends -= random.integers(view.stride, size=len(ends))
        windows = view.describe(self.steps, self.bridging, ends)
        chosen = random.permutation(len(self.steps))[: count * 3 // 4]
        for _ in range(2):
            centers = view.describe(self.steps, self.bridging, chosen := np.unique(chosen))
            kept = np.isfinite(centers).all(axis=1)
            overlapping = chosen[kept].searchsorted(ends[:, None] + [1 - view.window, view.window])
            distances = np.sqrt(Centers(centers[kept]).distances(windows, overlapping), dtype=np.float32)
            distances[np.isinf(distances)] = np.nan
            # Rare patterns are normal too, so the windows furthest from that random choice join it.
            chosen = np.append(chosen, ends[np.argsort(-distances, kind="stable")[: count // 4]])
        return view._replace(centers=centers[kept]), distances


class _Traits(NamedTuple):
    """What a column is like in training."""

    wanders: bool
    resolution: float  # Its usual step, if it mostly rests on one value.
    has_heavy_tails: bool
    has_regular_jumps: bool


def _scaled(view: View, values: np.ndarray, traits: _Traits) -> View:
    """The view with its middle, spread and weight, given its values in training."""
    length = len(values) * view.stride
    low, middle, high = np.quantile(values, [0.01, 0.5, 0.99]).tolist()
    size = 1 if view.centers is None else math.sqrt(view.centers.var(axis=0).sum())
    spread = max(high - middle, middle - low) + _FLOOR * size + _LEAST
    block = max(_STEPS_APART, 2 * view.reach) // view.stride
    peaks = np.sort(_by_block(np.maximum, np.abs(values - middle), block)) / spread
    extreme = peaks[-1 - length // (2 * _STEPS_APART) :].mean()

    # The weight falls where training says little about the spread, or has peaks that are far beyond it. Noise of
    # finite variance has no peak very far above its usual ones: that is a fault, and must blind nothing.
    is_noise = traits.has_heavy_tails and peaks[-1] < np.median(peaks) * math.sqrt(len(peaks))
    is_often = np.sum(peaks > _SAME_HEIGHT * peaks[-1]) >= OFTEN
    is_habit = is_noise or is_often or traits.resolution or traits.has_regular_jumps
    # So many steps count as one independent value. The more they are, the more the means of blocks differ.
    memory = max(view.window, _share_between_blocks(values, block) * block * view.stride * (view.centers is None))
    uncertainty = 1 + _SAMPLING_UNCERTAINTY * math.sqrt(memory / length)
    if traits.wanders and view.kind != "surprise":  # Training has seen only a part of what such a channel does.
        uncertainty *= 2
    weight = _MEAN_WEIGHT if view.kind in ("level", "change") and view.window > 1 else 1
    excess = peaks[-1] / _HIGHEST_HABIT if is_habit else extreme / _HIGHEST_EXTREME
    # A coarse sensor may flicker by a step, but it is news if it stays at a value that it only touched in training.
    step = traits.resolution / (math.sqrt(view.window) if view.centers is None else 1)
    weight /= max(uncertainty, excess, step / spread)
    can_alarm = view.window <= max(SHORTEST_PATTERN, length / _WINDOWS_TO_ALARM)
    return view._replace(middle=middle, spread=spread, extreme=extreme, weight=weight * can_alarm)


def _by_block(operation: np.ufunc, values: np.ndarray, length: int) -> np.ndarray:
    return operation.reduceat(values, range(0, len(values), length))


def _share_between_blocks(values: np.ndarray, length: int) -> float:
    """The share of the variance that lies between the means of blocks."""
    sums = _by_block(np.add, values - values.mean(), length)
    return np.sum(sums**2) / length / len(values) / (values.var() + _LEAST)


def _has_heavy_tails(values: np.ndarray) -> bool:
    """Whether the noise has far more large errors than Gaussian noise, spread evenly and not in bursts."""
    if len(errors := np.abs(np.diff(values, 2))) < _LONG_TRAINING:
        return False
    usual, large = np.percentile(errors, [75, 99])
    is_even = np.median(_by_block(np.maximum, errors, 2 * _STEPS_APART)) > _EVEN_PEAKS * large
    return is_even and large > _HEAVY_TAIL * usual > 0


def _has_regular_jumps(values: np.ndarray) -> bool:
    """Whether the largest changes in one direction come at about even intervals, as refills and weekly jobs do."""
    changes = np.diff(values, prepend=values[0])
    jumps = _by_block(np.maximum, changes * np.sign(changes.max() + changes.min() or 1), _STEPS_APART)
    largest = np.flatnonzero(jumps > max(jumps.max() / 2, 2 * np.median(jumps)))
    intervals = np.diff(largest, prepend=-1, append=len(jumps))
    return len(largest) > 2 and intervals.max() < 2 * intervals[1:-1].min()


def surprise(values: np.ndarray, column: int, lags: int) -> list[Term]:
    """The error in predicting a step's change from the changes before it. Neither a level nor a trend affects it."""
    changes = np.nan_to_num(sliding_window_view(np.diff(values), lags)[:, ::-1])
    covariance = np.cov(changes.T)
    precision = np.linalg.inv(covariance + (_LEAST * covariance[0, 0] + 1e-30) * np.eye(lags))[0]
    weights = np.convolve(precision / precision[0], [1, -1])
    return [Term(column, lag, 1, weight) for lag, weight in enumerate(weights)]


def relations(steps: np.ndarray) -> dict[int, list[Term]]:
    """For each channel of which a few others predict over half of the variance, the error of that prediction."""
    if steps.shape[1] < 2:  # A lone channel's variance would wake NumPy's threads, which then spin against ours.
        return {}
    # A missing value counts as the mean, which only weakens relations.
    covariance, found = np.cov(np.nan_to_num(steps).T) + _LEAST * np.eye(steps.shape[1]), {}
    for channel, own in enumerate(covariance):
        partners: list[int] = []
        while True:  # Each partner is chosen for what it adds to those before it.
            known = covariance[partners]
            fitted = np.linalg.solve(known[:, partners], known)
            left = np.maximum(covariance.diagonal() - np.sum(fitted * known, axis=0), _LEAST)
            gains = (own - own[partners] @ fitted) ** 2 / left
            gains[channel] = 0
            if len(partners) == _MOST_PARTNERS or gains.max() <= _LEAST_GAIN * left[channel]:
                break
            partners.append(gains.argmax())
        if 2 * left[channel] < own[channel]:
            weights = zip([channel, *partners], [1, *-fitted[:, channel]], strict=True)
            found[channel] = [Term(column, 0, 1, weight) for column, weight in weights]
    return found
