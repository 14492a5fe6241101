"""A short Gaussian expansion that stands for a long one, with a proof of how far apart they can be.

The sum f(x) = Σⱼ wⱼ k(x, yⱼ) is the inner product of φ(x) with a vector w in the kernel's feature space. Projecting w
on a few landmarks gives a quick estimate, and leaves a remainder r. By Cauchy and Schwarz the estimate is off by at
most ‖r‖. Since r is orthogonal to the landmarks, only the part of φ(x) that its nearest landmark l does not explain
counts, which gives ‖r‖ √(1 − k(x, l)²).
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from fastsvdd.methods.kernel.kernels import Kernel
from fastsvdd.runtime.array_ops import Centers, Expansion

_MOST_LANDMARKS = 2048  # Factoring the matrix of more costs more than it saves.
_TERMS_PER_LANDMARK = 20  # This balances the estimates against the exact sums for the rows that they leave in doubt.
_FEWEST_LANDMARKS = 256
_RIDGE = 1e-5  # It keeps the landmarks' weights small, so that they do not cancel in float32.
_SAMPLED_PER_LANDMARK = 16


class Projection:
    """``squared_norm`` is wᵀKw, which the solver knows. It is sized to replace exact sums of so many ``terms``.

    A small support is its own set of landmarks. The same arguments always give the same projection.
    """

    def __init__(self, kernel: Kernel, support: np.ndarray, weights: np.ndarray, squared_norm: float, terms: float):
        function, rounding = kernel.function, max(kernel.float32_error, 1e-12)
        wanted = int(np.clip(terms / _TERMS_PER_LANDMARK, _FEWEST_LANDMARKS, _MOST_LANDMARKS))
        landmarks, own, self._remainder = support, weights, 0.0
        if len(support) > 2 * wanted:
            landmarks = _landmarks(support, wanted)
            products = Expansion(support, weights, function, kernel.origin, single=False, reused=False)(landmarks)
            own = _solved(landmarks - kernel.origin, function.gamma, products)
            self._remainder = math.sqrt(max(squared_norm - (products * own).sum(), 0) + 2 * rounding * squared_norm)
        self._gamma, self._centers, self.count = function.gamma, Centers(landmarks), len(landmarks)
        # The ridge leaves r a product of ridge × weight with each landmark, and both sums are rounded.
        self._error = _RIDGE * np.abs(own).max() + rounding * (np.abs(own).sum() + weights.sum())
        self.estimates = Expansion(landmarks, own, function, kernel.origin, kernel.float32_error > 0)

    def in_doubt(
        self, rows: np.ndarray, estimates: np.ndarray, settles: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """The positions of the rows for which ``settles(low, high)`` is false of the bounds on their sums."""
        error = self._error + self._remainder
        doubtful = np.flatnonzero(~settles(estimates - error, estimates + error))
        unexplained = np.sqrt(-np.expm1(-2 * self._gamma * self._centers.distances(rows[doubtful])))
        errors, estimates = self._error + self._remainder * unexplained, estimates[doubtful]
        return doubtful[~settles(estimates - errors, estimates + errors)]


def _landmarks(support: np.ndarray, count: int) -> np.ndarray:
    """Points that cover the support.

    Each quarter is drawn from where the earlier ones are far, and all then move to the means of their nearest rows.
    """
    random = np.random.default_rng(0)
    rows = support[random.permutation(len(support))[: _SAMPLED_PER_LANDMARK * count]].astype(np.float64)
    chosen, distances = [], np.ones(len(rows))
    for turn in range(4):
        # The rows with the largest of these keys are a sample with chances in proportion to their distances.
        keys = distances / random.exponential(size=len(rows))
        chosen.append(rows[np.argsort(-keys)[: count // 4]])
        added = Centers(chosen[-1]).distances(rows)
        distances = np.minimum(distances, added) if turn else added
    nearest = Centers(np.concatenate(chosen)).nearest(rows)[1]
    order = np.argsort(nearest, kind="stable")
    starts = np.flatnonzero(np.diff(nearest[order], prepend=-2))
    return np.add.reduceat(rows[order], starts) / np.diff(starts, append=len(rows))[:, None]


def _solved(landmarks: np.ndarray, gamma: float, products: np.ndarray) -> np.ndarray:
    """(K + ridge)⁻¹ products. It is done in torch, because NumPy's idle BLAS threads would spin against ours."""
    points = torch.from_numpy(landmarks)
    matrix = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist").square_().mul_(-gamma).exp_()
    matrix.diagonal().add_(_RIDGE)
    return torch.cholesky_solve(torch.from_numpy(products)[:, None], torch.linalg.cholesky(matrix))[:, 0].numpy()
