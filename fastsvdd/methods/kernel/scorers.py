"""The kernel methods' scorers. Each is a weighted sum of kernel values with rows that the model keeps."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastsvdd.core.calibration import Calibration
from fastsvdd.core.scorer import Boundary, Scorer
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import Rows, SparseRows, as_tensor, is_sparse
from fastsvdd.methods.kernel.kernels import FLOAT64_ERROR, Kernel, Precomputed, Projection, dense
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES, Table
from fastsvdd.runtime.files import State, require_array

_SPARSE_PARTS = {"data": np.float64, "indices": np.int32, "indptr": np.int64}
_FEWEST_TO_PROJECT = 4096  # Support rows, and rows in one call. Twice as many rows repay making the projection.


@dataclass(frozen=True, eq=False)
class KernelScorer(Scorer):
    kernel: Kernel
    rows: Table  # Prepared, in float64. They have no columns if the kernel is precomputed.
    weights: np.ndarray  # Of those rows. They sum to 1.
    mean: np.ndarray  # Of all prepared training rows.

    def sums(self, values: Any, logarithmic: bool = False, *excluded: np.ndarray) -> np.ndarray:
        """The sums, or their logarithms, of prepared rows. A tensor's are made on its GPU."""
        device = None if type(values) is np.ndarray or not native.is_tensor(values) else str(values.device)
        packed = self.once(
            (logarithmic, device), lambda: self.kernel.sums(self.rows, self.weights, logarithmic, device)
        )
        return packed(values, *excluded)

    def placed(self, values: Table, device: str) -> Any:
        """Prepared rows of the host, as a tensor if a GPU is to sum over them."""
        return as_tensor(values).to(device) if native.on_gpu(device) and self.runs_on_gpu else values

    @property
    def runs_on_gpu(self) -> bool:
        """Whether a sum takes a pass over dense support rows."""
        return self.kernel.function.kind not in ("linear", "precomputed") and not self.takes_sparse

    @property
    def takes_sparse(self) -> bool:
        return is_sparse(self.rows)

    def typical(self, preparation: Preparation) -> np.ndarray:
        return _unscaled(self._middle, preparation)

    def spread(self, preparation: Preparation) -> tuple[np.ndarray, ...]:
        """The kept rows include the outermost ones, so their range is about that of the training rows."""
        low, high = (_unscaled(dense(end).ravel(), preparation) for end in (self.rows.min(0), self.rows.max(0)))
        inverse_scale = preparation.linear.inverse_scale
        return np.ones_like(low) if inverse_scale is None else 1 / inverse_scale, low, high

    @cached_property
    def _middle(self) -> np.ndarray:
        """The mean, and the kept rows' median in a column where a wild value has dragged the mean away from them."""
        if self.takes_sparse:
            return self.mean
        low, median, high = np.quantile(self.rows[:: 1 + len(self.rows) // 1024], [0.1, 0.5, 0.9], 0, method="nearest")
        return np.where((low < high) & (np.abs(self.mean - median) > high - low), median, self.mean)

    def rows_per_explained_chunk(self, width: int) -> int:
        """``explain`` forms the matrix of kernel values, which should stay within a few megabytes."""
        return max(1, min(self.rows_per_chunk(width), max(min(128, width), CHUNK_VALUES // len(self.weights))))

    def _rounding(self, scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The error of sums of these ``sizes``, and that of the scores' own last bits."""
        return self.kernel.error * sizes + 2 * math.ulp(1) * np.abs(scores)

    def state(self) -> State:
        return {name: _sparse_state(part) if is_sparse(part) else part for name, part in super().state().items()}

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: Any, **own: Any) -> Self:
        """``own`` are a subclass's fields, other than its numbers and flags."""
        kernel, weights = Kernel.restore(state["kernel"]), require_array(state, "weights", (None,))
        mean = require_array(state, "mean", preparation.row_shape)
        if not len(weights) or kernel.origin.shape != mean.shape:
            raise ValueError("it keeps no rows, or its kernel's origin does not fit them")
        shape = (len(weights), 0 if isinstance(kernel, Precomputed) else len(mean))
        return cls.from_state(state, kernel=kernel, rows=_restored_table(state, "rows", shape), **own)


@dataclass(frozen=True, eq=False)
class Density(KernelScorer):
    """Scores a row by minus its log density, in the units of the caller's columns."""

    log_volume: float  # The logarithm of one kernel's integral, in those units.
    bandwidth: float  # In those units: the root of the mean square, if the columns have their own.

    def scores(self, values: Any, out_of_range: Any = None) -> np.ndarray:
        return self.log_volume - self.sums(values, True)

    def module(self) -> Any:
        from fastsvdd.methods.kernel.torch_twins import DensityScore

        return DensityScore(self.kernel, self.rows, self.weights, log_volume=self.log_volume)

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        return self._rounding(scores, 1 + np.abs(scores - self.log_volume))


@dataclass(frozen=True, eq=False)
class Machine(KernelScorer):
    """The scorer of ``KernelSVDD`` and ``OneClassSVM``, which differ in a linear term and in the scale of scores.

    A score falls as the row's *height* Σⱼ αⱼ k(x, xⱼ) + p(x) rises, where Σα = 1 and p is the dual's linear term:
    −k(x, x)/2 for a sphere, and 0 for the SVM and for the Gaussian kernel, whose k(x, x) is constant. A training row's
    height is its gradient in the dual, so the boundary is where the free rows' gradients lie.
    """

    support: np.ndarray  # The kept rows' positions among the training rows.
    is_sphere: bool  # SVDD, and not the one-class SVM.
    level: float  # The boundary's height.
    lowest_inside: float  # No training row that the solver left inside the boundary is lower.
    center_norm: float  # αᵀKα.
    libsvm_total: float  # ν Σw, which is Σα on LIBSVM's scale.
    size: float  # Of the kernel values that cancel in a height near the boundary. 0 for the Gaussian, where none do.
    steps: int
    converged: bool
    shape_fit: tuple[int, ...]  # Of the caller's X.
    sparse_input: bool
    given_rows: Table | None = None  # The kept rows as the caller gave them, if they were prepared.

    @property
    def radius(self) -> float:
        """‖φ(x) − c‖² is αᵀKα + k(x, x) − 2 Σⱼ αⱼ k(x, xⱼ), and only a Gaussian's heights leave k(x, x) out."""
        squared = self.center_norm + self.kernel.is_gaussian - 2 * self.level
        return math.sqrt(squared) if squared > FLOAT64_ERROR * (self.size or 1) else 0.0

    @property
    def scale(self) -> float:
        """A score is −scale × height, relative to the ``boundary`` if there is one."""
        return 2.0 if self.is_sphere else self.libsvm_total

    @cached_property
    def boundary(self) -> Boundary | None:
        return Boundary(-2 * self.level, 2 * (self.level - self.lowest_inside)) if self.is_sphere else None

    def own_boundary(self) -> Calibration:
        return Calibration(0.0 if self.is_sphere else -self.scale * self.lowest_inside)

    def heights(self, values: Any) -> np.ndarray:
        """The heights of prepared rows."""
        sums = values[:, self.support] @ self.weights if isinstance(self.kernel, Precomputed) else self.sums(values)
        if self.kernel.is_gaussian or not self.is_sphere:
            return sums
        return sums - self.kernel.diagonal(values.numpy(force=True) if native.is_tensor(values) else values) / 2

    def scores_at(self, heights: np.ndarray) -> np.ndarray:
        scores = -self.scale * heights
        return scores if self.boundary is None else self.boundary.on_host(scores)

    def scores(self, values: Any, out_of_range: Any = None) -> np.ndarray:
        if self.kernel.is_gaussian:
            return self.scores_at(self.sums(values))
        with np.errstate(over="ignore", invalid="ignore"):  # Finite rows give NaN only by overflowing.
            return np.nan_to_num(self.scores_at(self.heights(values)), nan=np.inf, posinf=np.inf)

    def flag_rows(
        self, rows: Rows, preparation: Preparation, device: str, verbose: bool | None, threshold: float
    ) -> np.ndarray:
        """With a large support, a ``Projection`` proves most verdicts, and only the other rows are scored."""
        is_large = min(len(self.weights), len(rows)) >= _FEWEST_TO_PROJECT
        if not is_large or not self.kernel.is_gaussian or self.takes_sparse or native.on_gpu(device):
            return super().flag_rows(rows, preparation, device, verbose, threshold)
        projection = self._projection

        def is_flagged(heights: np.ndarray) -> np.ndarray:
            return self.scores_at(heights) > threshold

        def flags(values: np.ndarray, _: None) -> np.ndarray:
            heights = projection.estimates(values)
            doubtful = projection.in_doubt(values, heights, lambda low, high: is_flagged(low) == is_flagged(high))
            heights[doubtful] = self.sums(values[doubtful])
            return is_flagged(heights)

        return self.map(flags, rows, preparation, device, verbose)

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self.kernel, self.rows, self.weights, self.center_norm, len(self.weights))

    def module(self) -> Any:
        from fastsvdd.methods.kernel.torch_twins import MachineScore

        module = MachineScore(self.kernel, self.rows, self.weights, scale=self.scale)
        module.boundary = self.boundary
        return module

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        radius_squared = self.boundary.radius_squared if self.boundary else 0
        return self._rounding(scores, np.abs(scores + radius_squared) + self.scale * self.size)

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: Any, **own: Any) -> Self:
        count, shape_fit = len(state["weights"]), tuple(state["shape_fit"])
        if state["given_rows"] is not None:
            own["given_rows"] = _restored_table(state, "given_rows", (count, math.prod(preparation.schema.row_shape)))
        support = require_array(state, "support", (count,), np.int32)
        return super().restore(state, preparation, modules, support=support, shape_fit=shape_fit, **own)


def _unscaled(row: np.ndarray, preparation: Preparation) -> np.ndarray:
    scaling = preparation.linear
    return row if scaling.inverse_scale is None else row / scaling.inverse_scale + scaling.mean


def _sparse_state(rows: Table) -> State:
    return {name: getattr(rows, name).astype(dtype) for name, dtype in _SPARSE_PARTS.items()}


def _restored_table(state: State, name: str, shape: tuple[int, int]) -> Table:
    if not isinstance(state[name], dict):
        return require_array(state, name, shape)
    from scipy import sparse

    parts = [require_array(state[name], part, (None,), dtype) for part, dtype in _SPARSE_PARTS.items()]
    return SparseRows(sparse.csr_matrix(tuple(parts), shape)).matrix
