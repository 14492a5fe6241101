"""The rows that a kernel method fits, with their weights and moments."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.extmath import row_norms
from torch import Tensor

from fastsvdd.inputs.rows import ArrayRows, Rows, tensor_to_host
from fastsvdd.inputs.sparse import SparseRows
from fastsvdd.ops.kernel import Table

_FARTHEST_IN_FLOAT32 = 2.0**20  # γ‖x − mean‖². Beyond it, float32 coordinates blur a ten-thousandth of a bandwidth.
_VALUES_IN_CACHE = 1 << 16


@dataclass
class TrainingSet:
    values: Table
    weights: np.ndarray  # All above 0.
    index: np.ndarray  # Of each row among the caller's.

    @classmethod
    def of(cls, rows: Rows, sample_weight: Any) -> "TrainingSet":
        values = rows.matrix if isinstance(rows, SparseRows) else rows.host().reshape(len(rows), -1)
        weights = np.ones(len(rows)) if sample_weight is None else _checked(sample_weight, len(rows))
        everything = cls(values, weights, np.arange(len(rows)))
        return everything if weights.all() else everything.subset(np.flatnonzero(weights))

    def __len__(self) -> int:
        return len(self.weights)

    def subset(self, chosen: np.ndarray) -> "TrainingSet":
        return TrainingSet(self.values[chosen], self.weights[chosen], self.index[chosen])

    def for_twins(self, row_shape: tuple[int, ...]) -> Rows:
        """Rows in which to look for copies and neighbours. A projection of sparse rows keeps both, at little cost."""
        if sparse.issparse(self.values):
            folded = (self.values.data, self.values.indices % 65_537, self.values.indptr)
            entries = sparse.csr_matrix(folded, (len(self), 65_537))
            return ArrayRows(entries @ np.random.default_rng(0).normal(size=(65_537, 8)))
        return ArrayRows(self.values.reshape(len(self), *row_shape[:-1], -1))

    @cached_property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @cached_property
    def mean(self) -> np.ndarray:
        if sparse.issparse(self.values):
            return self.values.T @ self.shares
        # Not through BLAS, whose idle threads would spin against the solver's.
        return np.einsum("i,ij->j", self.shares, self.values)

    @cached_property
    def squared_deviations(self) -> np.ndarray:
        """‖x − mean‖² for each row."""
        with np.errstate(over="ignore", invalid="ignore"):
            if sparse.issparse(self.values):
                squares = row_norms(self.values, True) - 2 * (self.values @ self.mean) + np.square(self.mean).sum()
            else:
                size = max(1, _VALUES_IN_CACHE // self.values.shape[1])
                parts = (self.values[at : at + size] - self.mean for at in range(0, len(self), size))
                squares = np.concatenate([np.einsum("ij,ij->i", part, part) for part in parts])
        if not np.isfinite(squares).all():
            raise ValueError("X's values are too large: their squares overflow. Scale them down.")
        return squares

    @property
    def variance(self) -> float:
        """The sum of the columns' variances, and 0 if that is only the mean's rounding."""
        variance = float((self.shares * self.squared_deviations).sum())
        return variance if math.sqrt(max(variance, 0)) > 1e-15 * len(self) ** 0.5 * math.hypot(*self.mean) else 0.0

    def float32_error(self, gamma: float) -> float:
        """A generous relative error for sums of float32 Gaussian kernel values, or 0 if these rows need float64."""
        if sparse.issparse(self.values) or (reach := gamma * self.squared_deviations.max()) > _FARTHEST_IN_FLOAT32:
            return 0.0
        return 2.0**-23 * (8 + math.sqrt(self.values.shape[1]) * min(reach, 16) / 2 + 4 * math.sqrt(reach))


def by_weight(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Equally likely scores with the distribution of the weighted ones, and as many as those are worth."""
    if weights.min() == weights.max():
        return scores
    shares, order = weights / weights.sum(), np.argsort(scores)
    count = max(1, int(1 / np.square(shares).sum()))
    return scores[order[np.searchsorted(shares[order].cumsum(), (np.arange(count) + 0.5) / count)]]


def _checked(sample_weight: Any, rows: int) -> np.ndarray:
    given = tensor_to_host(sample_weight) if isinstance(sample_weight, Tensor) else sample_weight
    given = np.full(rows, given) if np.isscalar(given) else given
    weights = check_array(given, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), one for each row, but has {weights.shape}.")
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative in row {np.argmax(weights < 0)}.")
    if not 0 < weights.max() < 1e300 / rows:
        raise ValueError("sample_weight must have a weight above zero, and a finite sum.")
    return weights
