"""The prepared rows that a kernel method fits, all in memory, with their weights and moments."""

import math
from dataclasses import dataclass

import numpy as np

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.rows import SparseRows, is_sparse
from fastsvdd.runtime.array_ops import Table, all_finite, moments

_DENSE_ENOUGH = 0.25  # A sparse matrix with a larger share of its cells filled is quicker as a dense one.


@dataclass
class TrainingSet:
    values: Table
    weights: np.ndarray  # All above 0.
    index: np.ndarray  # Of each row among the caller's.
    is_standardised: bool = False
    given_shape: tuple[int, ...] = ()  # Of the caller's X.
    given_sparse: bool = False

    def __post_init__(self) -> None:
        self.total_weight = float(self.weights.sum())
        self.shares = self.weights / self.total_weight
        self.mean, self._squares = (_sparse_moments if is_sparse(self.values) else moments)(self.values, self.shares)

    @classmethod
    def of(cls, prepared: PreparedRows) -> "TrainingSet":
        training, rows = prepared.training, prepared.training.rows
        stays_sparse = isinstance(rows, SparseRows) and rows.matrix.nnz <= _DENSE_ENOUGH * len(rows) * rows.width
        values, _ = prepared.preparation.prepare(rows.stored() if stays_sparse else rows.host())
        weights = np.ones(len(rows)) if training.weights is None else training.weights
        is_standardised = prepared.preparation.linear.mean is not None
        shape = (training.given or len(rows), *rows.shape[1:])
        return cls(values, weights, training.positions, is_standardised, shape, isinstance(rows, SparseRows))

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
        stretch = 1 / np.sqrt(np.where(variance_of_the_others > 0, variance_of_the_others.clip(0.1), 1))
        values += (values - mean) * (stretch - 1)  # In this form, a mean far from the rows rounds nothing away.
        return rows

    @property
    def squared_deviations(self) -> np.ndarray:
        """‖x − mean‖² for each row."""
        if not all_finite(self._squares):
            raise ValueError("X's values are too large: their squares overflow. Scale them down.")
        return self._squares

    def variance(self, tame: bool = False) -> float:
        """The sum of the columns' variances, and 0 if that is only the mean's rounding.

        With ``tame``, it leaves out wild rows: those ten times as far from the mean as the 90th percentile.
        """
        squares = self.squared_deviations
        if tame and len(self) >= 20 and (usual := np.sort(squares)[len(self) * 9 // 10 - 1]) < squares.max() / 100:
            return self.subset(np.flatnonzero(squares <= 100 * usual)).variance() or self.variance()
        variance = float((self.shares * squares).sum())
        rounding = 1e-15 * len(self) ** 0.5 * math.hypot(*self.mean.tolist())
        return variance if math.sqrt(max(variance, 0)) > rounding else 0.0


def _sparse_moments(rows: Table, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(over="ignore", invalid="ignore"):
        mean = rows.T @ shares
        return mean, squared_norms(rows) - 2 * (rows @ mean) + np.square(mean).sum()


def squared_norms(rows: Table) -> np.ndarray:
    if is_sparse(rows):
        return np.asarray(rows.multiply(rows).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def dense(rows: Table) -> np.ndarray:
    return rows.toarray() if is_sparse(rows) else rows
