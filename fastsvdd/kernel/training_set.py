"""The prepared rows that a kernel method fits, all in memory, with their weights and moments."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastsvdd.inputs.sparse import SparseRows, is_sparse
from fastsvdd.ops.kernel import Table
from fastsvdd.preparation.prepared import PreparedRows

_DENSE_ENOUGH = 0.25  # A sparse matrix with a larger share of its cells filled is quicker as a dense one.
_VALUES_IN_CACHE = 1 << 16


@dataclass
class TrainingSet:
    values: Table
    weights: np.ndarray  # All above 0.
    index: np.ndarray  # Of each row among the caller's.
    is_standardised: bool = False

    @classmethod
    def of(cls, prepared: PreparedRows) -> "TrainingSet":
        training, rows = prepared.training, prepared.training.rows
        stays_sparse = isinstance(rows, SparseRows) and rows.matrix.nnz <= _DENSE_ENOUGH * len(rows) * rows.width
        values, _ = prepared.preparation.prepare(rows.stored() if stays_sparse else rows.host())
        weights = np.ones(len(rows)) if training.weights is None else training.weights
        return cls(values, weights, training.positions, prepared.preparation.linear.mean is not None)

    def __len__(self) -> int:
        return len(self.weights)

    def subset(self, chosen: np.ndarray) -> "TrainingSet":
        return TrainingSet(self.values[chosen], self.weights[chosen], self.index[chosen])

    def as_if_unseen(self, chosen: np.ndarray) -> Table:
        """These rows as they would be if each had had no say in the scaling.

        A row pulls its columns' means toward itself and widens their deviations. Over many columns that adds up, and
        makes training rows look more normal than fresh ones.
        """
        rows, count = self.values[chosen], len(self)
        if not self.is_standardised or count < 3:
            return rows
        values, mean = (rows.data, self.mean[rows.indices]) if is_sparse(rows) else (rows, self.mean)
        variance_of_the_others = (count - np.square(values - mean) * (count / (count - 1))) / (count - 1)
        # A value that seems to hold more than all of the variance was clipped, and so had no such say.
        values[:] = mean + (values - mean) / np.sqrt(
            np.where(variance_of_the_others > 0, variance_of_the_others.clip(0.1), 1)
        )
        return rows

    @cached_property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @cached_property
    def mean(self) -> np.ndarray:
        if is_sparse(self.values):
            return self.values.T @ self.shares
        # Not through BLAS, whose idle threads would spin against the solver's.
        return np.einsum("i,ij->j", self.shares, self.values)

    @cached_property
    def squared_deviations(self) -> np.ndarray:
        """‖x − mean‖² for each row."""
        with np.errstate(over="ignore", invalid="ignore"):
            if is_sparse(self.values):
                squares = squared_norms(self.values) - 2 * (self.values @ self.mean) + np.square(self.mean).sum()
            else:
                size = max(1, _VALUES_IN_CACHE // self.values.shape[1])
                parts = (self.values[at : at + size] - self.mean for at in range(0, len(self), size))
                squares = np.concatenate([squared_norms(part) for part in parts])
        if not np.isfinite(squares).all():
            raise ValueError("X's values are too large: their squares overflow. Scale them down.")
        return squares

    def variance(self, tame: bool = False) -> float:
        """The sum of the columns' variances, and 0 if that is only the mean's rounding.

        With ``tame``, it leaves out wild rows: those ten times as far from the mean as the 90th percentile.
        """
        squares = self.squared_deviations
        if tame and len(self) >= 20 and (usual := np.sort(squares)[len(self) * 9 // 10 - 1]) < squares.max() / 100:
            return self.subset(np.flatnonzero(squares <= 100 * usual)).variance() or self.variance()
        variance = float((self.shares * squares).sum())
        return variance if math.sqrt(max(variance, 0)) > 1e-15 * len(self) ** 0.5 * math.hypot(*self.mean) else 0.0


def squared_norms(rows: Table) -> np.ndarray:
    if is_sparse(rows):
        return np.asarray(rows.multiply(rows).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def dense(rows: Table) -> np.ndarray:
    return rows.toarray() if is_sparse(rows) else rows
