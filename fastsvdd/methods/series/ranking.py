"""The score that looks both ways in time: each step is judged by all the windows that cover it.

The weights here were chosen on two thirds of the series in benchmarks/test_series.py.
"""

import math
from collections import defaultdict
from functools import reduce

import numpy as np

from fastsvdd.methods.series.views import DISTANCE_KINDS, View, Views

_VALUES_AT_ONCE = 1 << 19
_LONGEST_STRIDE = 128  # Chunks begin at multiples of it.
_MOST_LEVEL_RATIO = 1e3  # A constant's least change has an enormous ratio, which must not drown the other channels.

# Pooling the channels averages out noise, as a long window does. So the more channels there are, the less a window
# above this length counts, down to the inverse root of its length.
_SHORT_WINDOW = 32
_SURPRISE_WEIGHT, _USUAL_SURPRISE = 0.5, 1.5
_RELATION_WEIGHT = 0.3

# A single bad point makes all its windows strange. It gets a score of its own, if it is the greatest surprise within
# so many steps either way and beyond training's.
_SPIKE_WEIGHT, _SPIKE_REACH, _LEAST_SPIKE = 1.5, 8, 1.3


def rank_steps(views: Views, steps: np.ndarray) -> np.ndarray:
    """A score for each step. It is about 0 where the series is normal."""
    from scipy.ndimage import maximum_filter1d  # Only here, because a watch does not need it.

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
        is_peak = ratios >= maximum_filter1d(ratios, 2 * _SPIKE_REACH + 1)
        scores += _SPIKE_WEIGHT * noise**2 * is_peak * np.maximum(ratios - max(_LEAST_SPIKE, min(extremes)), 0)
    for kind in ("relation", "level", "change"):
        if short := [ratios for window, ratios in found[kind].items() if window <= _SHORT_WINDOW]:
            mean = sum(short) / len(short)
            scores += _RELATION_WEIGHT * mean if kind == "relation" else np.log1p(mean)
    return scores


def _profiles(views: Views, steps: np.ndarray) -> dict[str, dict[int, np.ndarray]]:
    """For each kind of view and each window, the ratio at each step: over all channels, and all covering windows."""
    size = max(1, _VALUES_AT_ONCE // steps.shape[1] // _LONGEST_STRIDE) * _LONGEST_STRIDE
    parts: dict[tuple[str, int, int], list[np.ndarray]] = defaultdict(list)
    for start in range(0, len(steps), size):
        count = min(size, len(steps) - start)
        values = views.measure(steps[max(0, start - views.history) : start + count], start, count)
        ratios = defaultdict(list)
        for view, own in views.split(values, count):
            ratios[view.kind, view.window, view.stride].append(_ratios(view, own))
        for key, by_channel in ratios.items():
            parts[key].append(_over_channels(by_channel))
    found: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for (kind, window, stride), pieces in parts.items():
        found[kind][window] = _over_windows(np.concatenate(pieces), window, stride, len(steps))
    return found


def _ratios(view: View, values: np.ndarray) -> np.ndarray:
    ratios = (values - np.float32(view.middle)) / np.float32(view.spread)
    if view.kind in DISTANCE_KINDS:
        return np.maximum(ratios, -0.5)
    if view.kind in ("level", "change"):  # Only what lies beyond the normal range counts.
        return np.clip(np.abs(ratios) - 1, 0, _MOST_LEVEL_RATIO)
    return np.abs(ratios)


def _over_channels(ratios: list[np.ndarray]) -> np.ndarray:
    """A geometric mean, in which one wild channel counts for less than many that agree. It skips NaN."""
    if len(ratios) == 1:
        return ratios[0]
    logarithms = np.log1p(ratios)
    known = np.isfinite(logarithms)
    with np.errstate(invalid="ignore"):
        return np.expm1(logarithms.sum(axis=0, where=known) / known.sum(axis=0, dtype=np.float32))


def _over_windows(ratios: np.ndarray, window: int, stride: int, steps: int) -> np.ndarray:
    """Each step's mean over the judged windows that cover it, or 0. The last steps take the last window's."""
    if not len(ratios):
        return np.zeros(steps, np.float32)
    known, covering = np.isfinite(ratios), window // stride
    sums, counts = (
        np.convolve(each, np.ones(covering, np.float32))[covering - 1 :] for each in (np.where(known, ratios, 0), known)
    )
    means = sums / np.maximum(counts, 1)
    return np.append(means, means[-1]).repeat(stride)[:steps]
