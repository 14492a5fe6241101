"""Chooses centres that cover many points."""

import numpy as np

from fastsvdd.runtime.array_ops import Centers

_ROUNDS = 6
_POWER = 4  # Of the squared distance. A random sample, with 0, misses the rare patterns that good parts have too.
_SHARE_KEPT = 0.6  # Of the candidates, after each round. The nearest ones would hardly ever be drawn.


def cover(points: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """The sorted positions of at most ``count`` points. Each round draws those far from the centres so far."""
    if len(points) <= count:
        return np.arange(len(points))
    candidates, distances = np.arange(len(points)), np.full(len(points), np.inf)
    chosen: list[np.ndarray] = []
    for left in range(count, 0, -count // _ROUNDS):
        # The largest of log weight + Gumbel noise are a weighted sample without replacement.
        keys = generator.gumbel(size=len(candidates)) + (_POWER * np.log(distances) if chosen else 0)
        chosen.append(candidates[np.argsort(-keys)[: min(left, -(-count // _ROUNDS))]])
        if len(chosen) < _ROUNDS:
            distances = np.minimum(distances, Centers(points[chosen[-1]]).distances(points[candidates]))
            farthest = np.argsort(-distances)[: max(2 * count, int(_SHARE_KEPT * len(candidates)))]
            farthest = farthest[distances[farthest] > 0]  # Without the centres, and copies of them.
            candidates, distances = candidates[farthest], distances[farthest]
    return np.sort(np.concatenate(chosen))
