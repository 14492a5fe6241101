"""Views of a series. Each turns the window that ends at a step into one number, which native code computes.

A series is a matrix of steps: a row for each tick of its clock, standardised, with NaN where nothing was observed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES
from fastsvdd.runtime.files import State
from fastsvdd.runtime.values import Value

# The kinds that measure a distance to the nearest centre, with their codes in csrc/core/series_view.h. The others are
# sums of terms: "surprise", "level", "record", "change" and "relation".
DISTANCE_KINDS = {"shape": 1, "texture": 2}
BLAME = slice(2, None)  # The rows of `Views.score` that are the channels'.
_LONGEST_STRIDE = 128
_FURTHEST = 4096  # A file whose views reach this far back is damaged.


class Term(NamedTuple):
    """The mean of ``width`` steps of a column, the last of which lies ``lag`` steps back, times a weight."""

    column: int
    lag: int
    width: int
    weight: float = 1.0


# For each column, the longest gap that is bridged, and the share of a window that may be bridged if it is to be judged.
Bridging = Sequence[tuple[int, float]]


class View(NamedTuple):
    kind: str
    channel: int  # The channel that takes the blame.
    window: int  # The steps that the value speaks of.
    terms: Sequence[Term]
    floor: float = 0.0  # Added to a texture's changes before their logarithm is taken.
    centers: np.ndarray | None = None
    middle: float = 0.0  # The usual value in training.
    spread: float = 1.0  # From there to the edge of the normal values.
    extreme: float = 1.0  # The mean of the highest ratios in training. The ratio is (value − middle)/spread.
    weight: float = 1.0  # The weight in alarms. It is lower where training says too little about the spread.
    is_steady: bool = False  # It shows a level that did not drift in training.
    slack: float = 0.0  # For a record, the ratio at the ends of training's range. Its distance counts from there.

    @property
    def stride(self) -> int:
        """The steps from one judged window to the next. A texture changes slowly, so it needs fewer windows."""
        return max(1 + (self.kind in DISTANCE_KINDS), self.window // (4 if self.kind == "texture" else 8))

    @property
    def reach(self) -> int:
        """The steps on which the value depends, as a power of two."""
        return self.window if self.kind != "change" else self.terms[-1].lag + self.terms[-1].width

    def describe(self, steps: np.ndarray, bridging: Bridging, ends: np.ndarray) -> np.ndarray:
        """A row of coordinates for the window at each of the ends, or of NaN where data is missing."""
        return native.module.describe_windows(steps, bridging, self.native_view(), ends)

    def native_view(self) -> tuple[Any, ...]:
        return DISTANCE_KINDS.get(self.kind, 0), self.terms, self.stride, self.floor

    def native_scale(self) -> tuple[Any, ...]:
        traits = self.kind not in DISTANCE_KINDS, self.is_steady, self.kind == "relation"
        return self.channel, self.reach, self.stride, self.middle, self.weight / self.spread, self.slack, *traits


@dataclass(frozen=True, eq=False)
class Views(Value):
    """All views of a fitted model."""

    views: Sequence[View]
    bridging: Bridging
    channels: int
    rules: dict[str, float]  # See csrc/core/series_alarms.h, as for the next.
    lasting_gain: float = 0.0

    @cached_property
    def history(self) -> int:
        """The earlier steps that a value can depend on. A window may end a stride early, and begin inside a gap."""
        furthest = max(term.lag + term.width + view.stride for view in self.views for term in view.terms)
        return furthest + self.longest_bridge + 2

    @cached_property
    def longest_bridge(self) -> int:
        return max(longest for longest, _ in self.bridging)

    @cached_property
    def _packed(self) -> Any:
        fields, centers = [view.native_view() for view in self.views], [view.centers for view in self.views]
        return native.module.SeriesViews(fields, centers, self.bridging)

    @cached_property
    def alarms(self) -> Any:
        """Its ``score`` has a column for each step: the score, how far the baselines have moved, and the blame."""
        scales = [view.native_scale() for view in self.views]
        return native.module.SeriesAlarms(scales, self.channels, self.lasting_gain, self.rules)

    def measure(self, steps: np.ndarray, before: int) -> Iterator[tuple[np.ndarray, int, int]]:
        """For each chunk: every view's values in turn where it is due, the steps that came before it, and its own.

        The steps begin with ``history`` earlier ones. Ctrl-C can act between chunks, which are multiples of any stride.
        """
        length = _LONGEST_STRIDE * math.ceil(CHUNK_VALUES / 2 / _LONGEST_STRIDE / len(self.bridging))
        for start in range(0, len(steps) - self.history, length):
            chunk = steps[start : start + self.history + length]
            first, count = before + start, len(chunk) - self.history
            yield self._packed.measure(chunk, first, count, native.threads()), first, count

    def no_history(self) -> np.ndarray:
        return np.full((self.history, len(self.bridging)), np.nan)

    def new_memory(self) -> np.ndarray:
        """The baselines and recent evidence of a series that has not begun."""
        return np.zeros(self.alarms.state_size, np.float32)

    def state(self) -> State:
        """All centres go into one array, and each view has the shape of its own in their place."""
        views = [list(view._replace(centers=np.shape(view.centers))) for view in self.views]  # type: ignore[arg-type]
        centers = [view.centers.ravel() for view in self.views if view.centers is not None]
        return self.__getstate__() | {"views": views, "centers": np.concatenate([np.empty(0, np.float32), *centers])}

    @classmethod
    def restore(cls, state: State) -> "Views":
        views, rest = [], np.asarray(state.pop("centers"))
        for view in starmap(View, state["views"]):
            shape: Any = view.centers
            own, rest = np.split(rest, [math.prod(shape or [0])])
            views.append(
                view._replace(terms=[*starmap(Term, view.terms)], centers=own.reshape(shape) if shape else None)
            )
        state["views"] = views
        restored = cls(**state)
        if not all(0 < view.window <= restored.history < _FURTHEST for view in views):  # Native code checks the rest.
            raise ValueError("its windows are longer than any that a fit chooses")
        return restored


# The ranking looks both ways in time: each step is scored by all the windows that cover it. Its weights were chosen on
# two thirds of the series in benchmarks/test_series.py. They are not in a model's file, so saved models depend on them.

_MOST_LEVEL_RATIO = 1e3  # A constant's least change has an enormous ratio, which must not drown the other channels.

# Pooling the channels averages out noise, as a long window does. So the more channels there are, the less a window
# above this length counts, down to the inverse root of its length.
_SHORT_WINDOW = 32
_SURPRISE_WEIGHT, _USUAL_SURPRISE = 0.5, 1.5
_RELATION_WEIGHT = 0.3

# A single bad point makes all its windows anomalous. It gets a score of its own, if it is the greatest surprise within
# _SPIKE_REACH steps either way and beyond training's.
_SPIKE_WEIGHT, _SPIKE_REACH, _LEAST_SPIKE = 1.5, 8, 1.3


def rank_steps(views: Views, steps: np.ndarray) -> np.ndarray:
    """A score for each step. It is about 0 where the series is normal."""
    found, scores = _profiles(views, steps), np.zeros(len(steps))
    extremes = [view.extreme for view in views.views if view.kind == "surprise"]
    noise = 1 / math.sqrt(max(1, len(extremes)))  # What is left of it after pooling.
    for kind in DISTANCE_KINDS:
        if weighted := [
            ratios * max(1, window / _SHORT_WINDOW) ** ((noise - 1) / 2) for window, ratios in found[kind].items()
        ]:
            scores += (reduce(np.maximum, weighted) + sum(weighted) / len(weighted)) / 2
    for ratios in found["surprise"].values():
        scores += _SURPRISE_WEIGHT * np.maximum(ratios - _USUAL_SURPRISE * noise, 0)
        is_peak = ratios >= running_maximum(np.pad(ratios, _SPIKE_REACH), 2 * _SPIKE_REACH + 1)
        scores += _SPIKE_WEIGHT * noise**2 * is_peak * np.maximum(ratios - max(_LEAST_SPIKE, min(extremes)), 0)
    for kind in ("relation", "level", "change"):
        if short := [ratios for window, ratios in found[kind].items() if window <= _SHORT_WINDOW]:
            mean = sum(short) / len(short)
            scores += _RELATION_WEIGHT * mean if kind == "relation" else np.log1p(mean)
    return scores


def _profiles(views: Views, steps: np.ndarray) -> dict[str, dict[int, np.ndarray]]:
    """For each kind of view and each window, the ratio at each step: over all channels, and all covering windows."""
    parts, found = defaultdict(list), defaultdict[str, Any](dict)
    for values, _, count in views.measure(np.concatenate([views.no_history(), steps]), 0):
        ratios = defaultdict(list)
        for view in views.views:
            own, values = np.split(values, [count // view.stride])
            ratios[view.kind, view.window, view.stride].append(_ratios(view, own))
        for key, by_channel in ratios.items():
            # In a geometric mean, one wild channel counts for less than many that agree. It skips NaN.
            parts[key].append(np.expm1(_mean_of_known(np.log1p(by_channel), partial(np.sum, axis=0))))
    for (kind, window, stride), pieces in parts.items():
        if stride > len(steps):
            continue
        # A step has the mean of the judged windows that cover it, or 0. The last steps take the last window's.
        covering = np.ones(window // stride, np.float32)
        means = _mean_of_known(np.concatenate(pieces), partial(np.convolve, covering))[len(covering) - 1 :]
        found[kind][window] = np.nan_to_num(np.append(means, means[-1])).repeat(stride)[: len(steps)]
    return found


def _ratios(view: View, values: np.ndarray) -> np.ndarray:
    ratios = (values - float(view.middle)) / float(view.spread)
    if view.kind in DISTANCE_KINDS:
        return np.maximum(ratios, -0.5)
    if view.kind in ("level", "change"):  # Only what lies beyond the normal range counts.
        return np.clip(np.abs(ratios) - 1, 0, _MOST_LEVEL_RATIO)
    return np.abs(ratios)


@np.errstate(invalid="ignore")
def _mean_of_known(values: np.ndarray, total: Any) -> np.ndarray:
    known = np.isfinite(values)
    return total(np.where(known, values, 0)) / total(known.astype(np.float32))


def running_maximum(values: np.ndarray, width: int) -> np.ndarray:
    """The maximum of each window of ``width`` values. Each pass joins two windows into one of up to twice the width."""
    covered = 1
    while shift := min(covered, width - covered):
        values, covered = np.maximum(values[:-shift], values[shift:]), covered + shift
    return values
