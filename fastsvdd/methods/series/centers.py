"""Chooses the training windows that serve as a view's centres."""

from collections.abc import Sequence

import numpy as np

from fastsvdd.methods.series.views import Bridging, View
from fastsvdd.runtime.array_ops import Centers, fingerprints

_MOST_CENTERS = {"shape": 2048, "texture": 512}
_CENTERS_PER_STEP = 64  # A short window has few possible shapes.
_FEW_SIGNALS = 4  # With more, each gets half as many centres: their errors average out, and the work adds up.
_RARE_SHARE = 0.25  # These are the windows furthest from a random choice, since rare patterns are normal too.


def with_centers(
    view: View, steps: np.ndarray, bridging: Sequence[Bridging], signals: int, random: np.random.Generator
) -> tuple[View, np.ndarray]:
    """The view with centres, and each due window's distance to the nearest centre that does not overlap it."""
    count = min(_MOST_CENTERS[view.kind] // (1 + (signals > _FEW_SIGNALS)), _CENTERS_PER_STEP * view.window)
    ends = view.ends(len(steps))
    windows = view.describe(steps, bridging, ends)

    def held_out(center_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centers = view.describe(steps, bridging, center_ends)
        kept = _first_and_last_copies(centers)
        overlapping = np.searchsorted(center_ends[kept], ends[:, None] + [1 - view.window, view.window])
        distances = np.sqrt(Centers(centers[kept]).distances(windows, overlapping)).astype(np.float32)
        return centers[kept], np.where(np.isinf(distances), np.nan, distances)

    rare = int(_RARE_SHARE * count) if len(steps) > count else 0
    chosen = np.sort(random.choice(len(steps), min(len(steps), count - rare), replace=False))
    centers, distances = held_out(chosen)
    if rare:
        centers, distances = held_out(np.union1d(chosen, ends[np.argsort(-distances, kind="stable")[:rare]]))
    return view._replace(centers=centers), distances


def _first_and_last_copies(rows: np.ndarray) -> np.ndarray:
    """The positions of the complete rows. Of equal rows two stay, so that one is left where the other overlaps."""
    complete = np.flatnonzero(np.isfinite(rows).all(axis=1))
    keys = fingerprints(rows[complete])
    first, last = np.unique(keys, return_index=True)[1], np.unique(keys[::-1], return_index=True)[1]
    return np.union1d(complete[first], complete[::-1][last])
