"""Scales a table for a kernel: each column is shifted and stretched in float64, and nothing else."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fastsvdd.inputs.rows import as_table
from fastsvdd.inputs.sparse import SparseRows
from fastsvdd.inputs.training import Training
from fastsvdd.ops.tables import standardise
from fastsvdd.preparation.columns import INDICATOR_SCALE, Columns, measure, sample_size
from fastsvdd.runtime.values import Constants, Value
from fastsvdd.storage.model_file import State, require_array

_SURPRISE_SCALE = 4.0  # A surprise of 1 counts as so many deviations.
_CONSTANT_SCALE = 1 / 32  # What rounding can do to a constant column counts as at most so many.
_GAUSSIAN_INNER_RANGE = 2.56  # From the 10th to the 90th percentile, in deviations.
_SENTINELS = 5  # Only far clusters, and no heavy tail, make the deviation so many times what that range suggests.
_FARTHEST_UNCENTRED = 1e5  # In deviations. Sparse rows are not centred, and farther out rounding would drown all else.
_MOST_SPARSE_COLUMNS = 4096  # Only the fullest columns of a sparse matrix are measured. The others share one scale.


@dataclass(frozen=True, eq=False)
class LinearScaling(Value):
    """Vectors with a value for each column of the flattened rows. Without them, rows stay as they are."""

    mean: np.ndarray | None = None  # 0 for sparse rows, which stay sparse.
    inverse_scale: np.ndarray | None = None

    @classmethod
    def learn(cls, training: Training, marks: int) -> "LinearScaling":
        """Standardises the numeric columns, which are followed by so many marks of an ``Encoding``."""
        if isinstance(training.rows, SparseRows):
            return cls(np.zeros(training.rows.width), _sparse_inverse_scale(training))
        sample = as_table(training.pooled_sample(sample_size(training.rows.width)))
        numeric = sample[:, : sample.shape[1] - marks]
        columns = measure(numeric)
        if len(training.rows.shape) == 2 and training.total > len(sample) and not columns.deviation.all():
            columns = measure(numeric, training)  # A column may be constant in the sample alone.
        mean, inverse_scale = columns.mean, inverse_scale_of(columns)
        if marks:
            mean = np.pad(mean, (0, marks))
            inverse_scale = np.concatenate([inverse_scale, [INDICATOR_SCALE] * (marks - 1), [_SURPRISE_SCALE]])
        steps = training.rows.width // len(mean)  # More than 1 for windows.
        return cls(mean, inverse_scale) if steps == 1 else cls(np.tile(mean, steps), np.tile(inverse_scale, steps))

    @classmethod
    def restore(cls, state: State, shape: tuple[int, ...]) -> "LinearScaling":
        if state["mean"] is None:
            return cls()
        return cls(*(require_array(state, name, (int(np.prod(shape)),)) for name in ("mean", "inverse_scale")))

    def prepare(self, rows: Any, clipped: bool = False) -> tuple[Any, None]:
        """Takes an array or a CSR matrix. Kernels need no excess, because their values fall with distance anyway."""
        rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
        if self.inverse_scale is None:
            return rows, None
        if isinstance(rows, np.ndarray):
            return standardise(rows, self.mean, self.inverse_scale), None
        data = standardise(rows.data[None], np.zeros(len(rows.data)), self.inverse_scale[rows.indices])[0]
        return type(rows)((data, rows.indices, rows.indptr), rows.shape), None

    def module(self) -> "LinearModule":
        return LinearModule(self)


class LinearModule(Constants):
    def forward(self, rows: Tensor, clipped: bool = False) -> tuple[Tensor, None]:
        rows = rows.flatten(1)
        return (rows.double() - self.mean) * self.inverse_scale if hasattr(self, "mean") else rows, None


def inverse_scale_of(columns: Columns) -> np.ndarray:
    """A cluster of sentinels such as −9999 may be too large to be clipped. It must not set its column's scale."""
    count = columns.ordered.shape[1]
    usual = (columns.ordered[:, (count - 1) * 9 // 10] - columns.ordered[:, count // 10]) / _GAUSSIAN_INNER_RANGE
    deviation = np.where((usual > 0) & (columns.deviation > _SENTINELS * usual), usual, columns.deviation)
    return 1 / np.where(deviation > 0, deviation, columns.unit / _CONSTANT_SCALE)


def _sparse_inverse_scale(training: Training) -> np.ndarray:
    assert isinstance(training.rows, SparseRows)
    matrix = training.rows.matrix
    filled = np.bincount(matrix.indices, minlength=matrix.shape[1])
    fullest = np.argsort(-filled, kind="stable")[:_MOST_SPARSE_COLUMNS]
    columns = measure(matrix[training.sample_positions(sample_size(len(fullest)))][:, fullest].toarray())
    measured, varied = inverse_scale_of(columns), columns.deviation > 0
    inverse_scale = np.full(matrix.shape[1], np.median(measured[varied]) if varied.any() else 1.0)
    inverse_scale[fullest] = np.minimum(measured, _FARTHEST_UNCENTRED / np.abs(columns.mean).clip(1e-300))
    return inverse_scale
