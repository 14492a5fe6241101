"""Chooses the views of a series, and learns from training what each one usually shows.

The numbers here were chosen on two thirds of the series in benchmarks/test_series.py.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastsvdd.methods.series.centers import with_centers
from fastsvdd.methods.series.predictions import relations, surprise
from fastsvdd.methods.series.views import DISTANCE_KINDS, Bridging, Term, View
from fastsvdd.runtime.reporting import progress

PATTERN_WINDOWS = (8, 16, 32, 64, 128, 256, 512)
LEVEL_WINDOWS = (1, 8, 32, 128)
CHANGE_REACHES = {8: 64, 32: 256, 128: 512}  # A window's mean is compared with that of the rest of its reach.

REACHES_TO_RANK = 3  # A view exists if training holds its reach so many times,
WINDOWS_TO_ALARM = 14  # and can raise an incident if training holds its window so many times.

_FLOOR = 0.05  # The share of what a channel usually does that never counts as strange, however clean training is.
_LEAST_SPREAD = 1e-3  # In standard deviations of the channel.
_WANDERING_SHARE = 0.1  # A level wanders if it remembers its past for this share of a run,
_WANDERING_STEPS = 48  # and for at least so many steps.
_MOST_CORRELATED = 2048  # Longer series are thinned before their correlations are measured.

# A mean over several steps has light tails, so the same ratio is better evidence from it than from the others.
_MEAN_WEIGHT, _TEXTURE_WEIGHT = 1.4, 0.9
_SAMPLING_DOUBT = 3.5  # Times the relative error of a spread that is measured on few independent windows.

# Training has seen only a part of what a wandering channel does. That matters least for a single step, and most for
# the shape of a long window.
_WANDERING_DOUBT, _WANDERING_SURPRISE_DOUBT, _UNSEEN_SHAPES_DOUBT = 2.1, 1.3, 30.0

# Rare events of one view must not raise the threshold for all the others. So its highest ratios in training, one for
# so many steps, may average no more than this. A switch has no stranger way to flip, so the limit is tight.
_EXTREMES, _EXTREMES_OF_A_SWITCH = (120, 4.0), (4000, 1.5)


class Lesson(NamedTuple):
    """The steps of all training runs, one after another, with rows of NaN between them that no window crosses."""

    steps: np.ndarray
    bridging: Sequence[Bridging]
    channel_of: Sequence[int]  # For each column.
    signals: int  # The columns after so many hold departures from a season, of which only the level is judged.
    longest_run: int
    length: int  # The steps that have a value.

    def values(self, view: View) -> np.ndarray:
        """The values of a view that needs no centres."""
        return view.describe(self.steps, self.bridging, view.ends(len(self.steps)))[:, 0]


def learn_views(lesson: Lesson, seed: int, verbose: bool | None) -> tuple[tuple[View, ...], np.ndarray]:
    """The views, and their values on the training steps, as ``Views.measure`` lays them out.

    No value has the help of a centre that overlaps its window.
    """
    views, values, random = [], [], np.random.default_rng(seed)
    related = relations(lesson.steps[:, : lesson.signals])
    with progress("fitting", len(lesson.channel_of), verbose) as advance:
        for column in range(len(lesson.channel_of)):
            signal = _Signal(lesson, column)
            for view in signal.proposals(related.get(column)):
                if view.kind in DISTANCE_KINDS:
                    view, held_out = with_centers(view, lesson.steps, lesson.bridging, lesson.signals, random)
                else:
                    held_out = lesson.values(view)
                if np.isfinite(held_out).sum() * view.stride >= view.window:
                    views.append(signal.gauged(view, held_out))
                    values.append(held_out)
            advance(1)
    return tuple(views), np.concatenate([np.empty(0, np.float32), *values])


class _Signal:
    """One column of the training steps."""

    def __init__(self, lesson: Lesson, column: int) -> None:
        self._lesson, self._column, self._channel = lesson, column, lesson.channel_of[column]
        self._seen = lesson.steps[:, column][np.isfinite(lesson.steps[:, column])]
        self._length = lesson.length
        self._most_reach = min(lesson.longest_run, self._length // REACHES_TO_RANK)
        self._varies = len(self._seen) > 0 and np.ptp(self._seen) > _LEAST_SPREAD
        self._wanders = self._varies and self._remembers(self._view("level", 1))
        is_switch = self._varies and np.isin(self._seen, (self._seen.min(), self._seen.max())).all()
        self._steps_per_extreme, self._highest_extreme = _EXTREMES_OF_A_SWITCH if is_switch else _EXTREMES
        # Its deviation within short stretches, which a trend does not inflate.
        stretches = np.resize(self._seen, (max(1, len(self._seen) // 128), min(128, len(self._seen))))
        self._local_deviation = float(np.sqrt(stretches.var(axis=1).mean())) if self._varies else 1.0

    def proposals(self, relation: tuple[Term, ...] | None) -> Iterator[View]:
        """The views that suit the column, and that training is long enough for."""
        if not self._varies:
            yield self._view("level", 1)._replace(is_steady=True)
            return
        views = list(self._level_views())
        if self._column < self._lesson.signals:
            views.append(
                View("surprise", self._channel, 1, surprise(self._lesson.steps[:, self._column], self._column))
            )
            floor = _FLOOR * float(np.abs(np.diff(self._seen)).mean()) + _LEAST_SPREAD
            views += [self._view("shape", window) for window in PATTERN_WINDOWS]
            views += [self._view("texture", window)._replace(floor=floor) for window in PATTERN_WINDOWS]
        for window in LEVEL_WINDOWS if relation else ():
            terms = tuple(term._replace(width=window) for term in relation or ())
            views.append(View("relation", self._channel, window, terms))
        yield from (view for view in views if view.reach <= self._most_reach)

    def gauged(self, view: View, values: np.ndarray) -> View:
        """The view with its middle, spread and trust, given its values in training."""
        low, middle, high = np.percentile(values[np.isfinite(values)], [1, 50, 99]).tolist()
        if view.centers is not None:
            spread = high - middle + _FLOOR * float(np.sqrt(view.centers.var(axis=0).sum()))
        else:
            middle = middle / 2 if view.kind == "change" else middle  # A drift that comes to rest is normal too.
            spread = max(high - middle, middle - low) + _FLOOR * (1 if view.kind == "level" else self._local_deviation)
        spread += _LEAST_SPREAD
        ratios = np.nan_to_num(values - middle) / spread
        starts = np.arange(0, len(ratios), max(64, 2 * view.reach) // view.stride)
        peaks = np.sort(np.maximum.reduceat(np.abs(ratios) if view.centers is None else ratios, starts))
        extreme = float(peaks[-1 - self._length // self._steps_per_extreme :].mean())
        view = view._replace(middle=middle, spread=spread, extreme=extreme)
        return view._replace(trust=self._trust(view, values))

    def _view(self, kind: str, window: int) -> View:
        return View(kind, self._channel, window, (Term(self._column, 0, window),))

    def _level_views(self) -> Iterator[View]:
        """A column that drifts in training is judged by its changes, and one that mostly drifts by them alone."""
        levels = [self._view("level", window) for window in LEVEL_WINDOWS if window <= self._most_reach]
        drifts = self._wanders or any(map(self._remembers, levels[1:])) or self._moves_slowly(levels[-1])
        if not self._wanders:
            yield from (view._replace(is_steady=not drifts) for view in levels)
        for window, reach in CHANGE_REACHES.items() if drifts else ():
            earlier = Term(self._column, window, reach - window, -1.0)
            yield View("change", self._channel, window, (Term(self._column, 0, window), earlier))

    def _remembers(self, level: View) -> bool:
        memory = _correlation_time(self._lesson.values(level)) * level.stride
        return memory > max(4 * level.window, _WANDERING_SHARE * self._lesson.longest_run, _WANDERING_STEPS)

    def _moves_slowly(self, level: View) -> bool:
        """Whether the means of neighbouring windows have a correlation above a half."""
        means, apart = self._lesson.values(level), level.window // level.stride
        differences = means[apart:] - means[:-apart]
        differences = differences[np.isfinite(differences)]
        return len(differences) > 0 and bool(np.mean(differences**2) < np.nanvar(means))

    def _trust(self, view: View, values: np.ndarray) -> float:
        if view.window > PATTERN_WINDOWS[0] and view.window * WINDOWS_TO_ALARM > self._length:
            return 0.0
        is_distance = view.kind in DISTANCE_KINDS
        memory = view.window if is_distance else _correlation_time(values) * view.stride
        doubt = 1 + _SAMPLING_DOUBT * math.sqrt(memory / self._length)
        if self._wanders:
            doubt += is_distance * _UNSEEN_SHAPES_DOUBT * view.window / self._length
            doubt *= _WANDERING_SURPRISE_DOUBT if view.kind == "surprise" else _WANDERING_DOUBT
        is_mean = view.kind in ("level", "change") and view.window > 1
        weight = _MEAN_WEIGHT if is_mean else _TEXTURE_WEIGHT if view.kind == "texture" else 1.0
        return weight / max(doubt, view.extreme / self._highest_extreme)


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
