"""Rising curves that take a column's values to their Gaussian ranks, and so make it bell-shaped.

On a linear scale, an amount with a heavy tail is never unusually small. On this scale it is. A column with light tails
keeps its own scale.

A curve is straight between a dozen knots and grows as a logarithm beyond the outer ones. ``curves`` is a float32 matrix
with a column for each curve. Its rows are the value at the first knot, the height of the tails, the rates of the low
and the high tail, the knots, and the slopes between them.
"""

from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

_BASE, _TAIL_GAIN, _LOW_RATE, _HIGH_RATE, _KNOTS = range(5)
NO_CURVES = np.empty((_KNOTS + 1, 0), np.float32)

_CUTS = np.array([NormalDist().cdf(z) for z in np.linspace(-2.6, 2.6, 11)])  # Between the bins, as shares of the rows.
_HEAVY = 4  # A Gaussian's kurtosis is 3. Below this, ranks would only close the empty space between clusters.
_FEWEST_ROWS = 5  # A knot is the mean of a bin of at least so many values, so a model file gives none of them away.
_NARROWEST = 1e-5  # In deviations. Float32 cannot tell nearer knots apart.


def rank_curves(ordered: np.ndarray) -> np.ndarray:
    """The curves of standardised columns, each given as a sorted row."""
    count = ordered.shape[1]
    starts = np.unique([0, *(_CUTS * count // _FEWEST_ROWS * _FEWEST_ROWS)]).astype(np.int64)
    starts = starts[: max(1, np.searchsorted(starts, count - _FEWEST_ROWS, "right"))]
    knots = np.add.reduceat(ordered, starts, axis=1) / np.diff([*starts, count])
    places = [row.searchsorted([at - _NARROWEST, at + _NARROWEST]) for row, at in zip(ordered, knots, strict=True)]
    heights = torch.special.ndtri(torch.from_numpy((np.mean(places, axis=1) + 0.5) / (count + 1))).numpy()

    squares = np.square(ordered)
    is_heavy = np.einsum("ij,ij->i", squares, squares) * count > _HEAVY * np.square(squares.sum(axis=1))
    heights = np.where(is_heavy[:, None], heights, knots)

    widths = np.diff(knots)
    slopes = np.where(widths > _NARROWEST, np.diff(heights) / widths.clip(_NARROWEST), 0)
    rising = np.pad(slopes, ((0, 0), (0, 1)))  # Each tail begins with the slope of the nearest piece that has one.
    low, high = (part[np.arange(len(part)), (part > 0).argmax(axis=1)] for part in (rising, rising[:, ::-1]))
    return np.vstack([heights[:, 0], np.ones(len(knots)), low, high, knots.T, slopes.T]).astype(np.float32, order="C")


def resized(curves: np.ndarray, copies: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """The curves, shifted and stretched so that what gave ``copies`` gives a mean of 0 and these deviations."""
    factors = deviations / copies.std(axis=0, dtype=np.float64).clip(1e-6)
    curves = curves.copy()
    curves[_BASE] -= copies.mean(axis=0, dtype=np.float64)
    curves[[_BASE, _TAIL_GAIN, *range(_slopes_start(curves), len(curves))]] *= factors
    return curves


def _slopes_start(curves: np.ndarray | Tensor) -> int:
    return (len(curves) + _KNOTS + 1) // 2


def through_curves(values: Tensor, curves: Tensor) -> Tensor:
    knots, slopes = curves[_KNOTS : _slopes_start(curves)], curves[_slopes_start(curves) :]
    below = ((knots[0] - values) * curves[_LOW_RATE]).relu()
    above = ((values - knots[-1]) * curves[_HIGH_RATE]).relu()
    result = curves[_BASE] + curves[_TAIL_GAIN] * ((above + 1).log() - (below + 1).log())
    if not len(slopes):
        return result
    return result + ((values[:, None] - knots[:-1]).relu().minimum(knots[1:] - knots[:-1]) * slopes).sum(1)
