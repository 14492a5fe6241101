"""The prepared rows that a kernel method fits, all in memory, with their weights and moments."""

import math
from dataclasses import dataclass

import numpy as np

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.rows import FEW, SparseRows, is_sparse
from fastsvdd.methods.kernel.kernels import Kernel, squared_norms
from fastsvdd.runtime.array_ops import KernelFunction, Table, all_finite, moments

_DENSE_ENOUGH = 0.25  # A sparse matrix with a larger share of its cells filled is quicker as a dense one.
_FARTHEST_IN_FLOAT32 = 2.0**20  # γ‖x − mean‖². Beyond it, float32 coordinates blur a ten-thousandth of a bandwidth.
_ROWS_FOR_MEDIAN = 256


@dataclass
class TrainingSet:
    values: Table
    weights: np.ndarray  # All above 0.
    index: np.ndarray  # Of each row among the caller's.
    is_standardised: bool = False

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
        # Dense rows are centred, so a mean beyond 1 is a wild value's, which had no say in the scaling.
        values, mean = (rows.data, self.mean[rows.indices]) if is_sparse(rows) else (rows, self.mean.clip(-1, 1))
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

    def gaussian_kernel(self, gamma: float, in_float64: bool = False) -> Kernel:
        """Its values are float32, unless these rows need more."""
        function, reach = KernelFunction("rbf", gamma), gamma * float(self.squared_deviations.max())
        if reach > _FARTHEST_IN_FLOAT32 and not is_sparse(self.values):
            # A wild row can draw the mean so far off that subtracting it would round all other rows to one point.
            sample = self.values[:: 1 + len(self) // _ROWS_FOR_MEDIAN]
            return Kernel(function, np.median(sample, axis=0).astype(np.float64))
        # In units of float32's last bit: the exponential and the sum, the dot product, and the coordinates' rounding.
        error = 8 + math.sqrt(len(self.mean)) * min(reach, 16) / 2 + 4 * math.sqrt(reach)
        return Kernel(function, self.mean, 0.0 if in_float64 or is_sparse(self.values) else 2.0**-23 * error)

    def variance(self, tame: bool = False) -> float:
        """The sum of the columns' variances, and 0 if that is only the mean's rounding.

        With ``tame``, it leaves out wild rows: those ten times as far from the mean as the 90th percentile.
        """
        squares = self.squared_deviations
        if tame and len(self) >= FEW and (usual := np.sort(squares)[len(self) * 9 // 10 - 1]) < squares.max() / 100:
            rest = self.subset(np.flatnonzero(squares <= 100 * usual))
            # Rows that drew the mean far off may have hidden others that are less wild.
            return rest.variance(tame=math.dist(rest.mean, self.mean) ** 2 > usual / 2) or self.variance()
        variance = float((self.shares * squares).sum())
        rounding = 1e-15 * len(self) ** 0.5 * math.hypot(*self.mean.tolist())
        return variance if math.sqrt(max(variance, 0)) > rounding else 0.0


def _sparse_moments(rows: Table, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(over="ignore", invalid="ignore"):
        mean = rows.T @ shares
        return mean, squared_norms(rows) - 2 * (rows @ mean) + np.square(mean).sum()
