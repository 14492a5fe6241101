"""The scorer of ``KernelSVDD`` and ``OneClassSVM``. They differ in a linear term, and in the scale of their scores."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastsvdd.core.calibration import Calibration
from fastsvdd.core.scorer import Boundary
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import Rows
from fastsvdd.methods.kernel.expansion import KernelScorer, restored_table, table_state
from fastsvdd.methods.kernel.formulas import MachineScore
from fastsvdd.methods.kernel.kernels import Sums
from fastsvdd.methods.kernel.projection import Projection
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Table
from fastsvdd.runtime.files import State, require_array

_FEWEST_TO_PROJECT = 4096  # Support rows.
_FEWEST_ROWS_PROJECTED = 16  # In one call. Fewer are scored sooner than their bounds are worked out.
_ROWS_TO_REPAY_PROJECTION = 8192


@dataclass(frozen=True, eq=False)
class Machine(KernelScorer):
    """A score falls as the row's *height* Σⱼ αⱼ k(x, xⱼ) + p(x) rises, where Σα = 1 and p is the dual's linear term.

    A training row's height is its gradient in the dual, so the boundary is where the free rows' gradients lie.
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
    shape_fit: tuple[int, ...] = ()
    sparse_input: bool = False
    given_rows: Table | None = None  # The kept rows as the caller gave them, if they were prepared.

    @property
    def has_linear_term(self) -> bool:
        """Whether p(x) is −k(x, x)/2, and not 0. Where k(x, x) is constant, it would change nothing."""
        return self.is_sphere and not self.kernel.is_local

    @property
    def center_height(self) -> float:
        """‖φ(x) − c‖² is twice the height by which x is below this."""
        return (self.center_norm + (0 if self.has_linear_term else 1)) / 2

    @property
    def radius(self) -> float:
        squared = 2 * (self.center_height - self.level)
        return math.sqrt(squared) if squared > 1e-12 * (self.size or 1) else 0.0

    @property
    def scale(self) -> float:
        """A score is −scale × height, relative to the ``boundary`` if there is one."""
        return 2.0 if self.is_sphere else self.libsvm_total

    @cached_property
    def boundary(self) -> Boundary | None:
        return Boundary(-2 * self.level, 2 * (self.level - self.lowest_inside)) if self.is_sphere else None

    def own_boundary(self) -> Calibration:
        return Calibration(0.0 if self.is_sphere else -self.scale * self.lowest_inside)

    def heights(self, values: Any, diagonal: np.ndarray | None = None) -> np.ndarray:
        """The heights of prepared rows, whose k(x, x) may be known already."""
        if not self.has_linear_term:
            return self.sums(values)
        if diagonal is None:
            diagonal = self.kernel.diagonal(values.numpy(force=True) if isinstance(values, Tensor) else values)
        return self.sums(values) - diagonal / 2

    def scores_at(self, heights: np.ndarray) -> np.ndarray:
        scores = -self.scale * heights
        return scores if self.boundary is None else self.boundary.on_host(scores)

    def scores(self, values: Any, out_of_range: Any = None) -> np.ndarray:
        if self.kernel.is_local:
            return self.scores_at(self.sums(values))
        with np.errstate(over="ignore", invalid="ignore"):  # Finite rows give NaN only by overflowing.
            return np.nan_to_num(self.scores_at(self.heights(values)), nan=np.inf, posinf=np.inf)

    def flag_rows(
        self, rows: Rows, preparation: Preparation, device: str, verbose: bool | None, threshold: float
    ) -> np.ndarray:
        """With a large support, a ``Projection`` proves most verdicts, and only the other rows are scored."""
        if len(self.weights) < _FEWEST_TO_PROJECT or native.on_gpu(device) or not self._projects(len(rows)):
            return super().flag_rows(rows, preparation, device, verbose, threshold)
        projection = self._projection

        def is_flagged(heights: np.ndarray) -> np.ndarray:
            return self.scores_at(heights) > threshold

        def flags(chunk: np.ndarray) -> np.ndarray:
            values = preparation.prepare(chunk)[0]
            heights = projection.estimates(values)
            doubtful = projection.in_doubt(values, heights, lambda low, high: is_flagged(low) == is_flagged(high))
            heights[doubtful] = self.sums(values[doubtful])
            return is_flagged(heights)

        return preparation.map(rows, flags, 4 * self.rows_per_chunk(len(self.mean)), verbose=verbose)

    def _projects(self, rows: int) -> bool:
        """Whether to judge so many more rows by the projection. It is made once scoring has cost about as much."""
        if not self.kernel.is_local or self.takes_sparse or rows < _FEWEST_ROWS_PROJECTED:
            return False
        judged = self.once("rows judged", Counter[str])
        judged["rows"] += rows
        return judged["rows"] >= _ROWS_TO_REPAY_PROJECTION

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self.kernel, self.rows, self.weights, self.center_norm, len(self.weights))

    def pack(self) -> Sums:
        return self.kernel.sums(self.rows, self.weights, self.support)

    def module(self) -> nn.Module:
        return MachineScore(self.kernel.terms(self.rows, self.weights), self.scale, self.has_linear_term, self.boundary)

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        sizes = np.abs(scores + (self.boundary.radius_squared if self.boundary else 0)) + self.scale * self.size
        return max(self.kernel.float32_error, 1e-12) * sizes + 2.0**-51 * np.abs(scores)

    def state(self) -> State:
        return {**super().state(), "given_rows": table_state(self.given_rows)}

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, nn.Module]) -> "Machine":
        kernel, rows, weights, mean = cls.shared_fields(state, preparation)
        numbers = ("level", "lowest_inside", "center_norm", "libsvm_total", "size")
        own: dict[str, Any] = {name: float(state[name]) for name in numbers}
        own |= {name: bool(state[name]) for name in ("is_sphere", "converged", "sparse_input")}
        own |= {"steps": int(state["steps"]), "shape_fit": tuple(state["shape_fit"])}
        if state["given_rows"] is not None:
            own["given_rows"] = restored_table(
                state, "given_rows", (len(weights), math.prod(preparation.schema.row_shape))
            )
        return cls(kernel, rows, weights, mean, require_array(state, "support", weights.shape, np.int32), **own)
