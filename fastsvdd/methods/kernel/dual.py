"""The dual problem that SVDD and the one-class SVM share, and its two solvers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from fastsvdd.methods.kernel.kernels import Kernel
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import SolverSettings, Table, differences, solve_dual
from fastsvdd.runtime.reporting import require

MOST_ROWS_FOR_CVXPY = 5000
_SMALL = 1e-3  # Smaller kernel values are magnified, because the native solver takes no curvature below 1e-12.
# A dense table is solved sooner as a sparse one if it is at least so large, and at most this share of it is unusual.
_FEWEST_SPARSE_ROWS, _FEWEST_SPARSE_COLUMNS, _MOST_UNUSUAL = 256, 128, 0.06
_SAMPLED_ROWS = 15


@dataclass
class Problem:
    """min ½ αᵀKα + linearᵀα over 0 ≤ α ≤ upper with Σα = total. K is that of ``rows``, or is ``rows``."""

    rows: Table
    kernel: Kernel
    diagonal: np.ndarray
    linear: np.ndarray
    upper: np.ndarray
    total: float

    @property
    def usual_value(self) -> float:
        """The size of the kernel's values, which a wild row does not change."""
        return 1.0 if self.kernel.is_local else self._usual_diagonal

    @cached_property
    def _usual_diagonal(self) -> float:
        sizes = np.abs(self.diagonal)
        return float(np.median(sizes) or sizes.mean() or 1)

    def on_rows(self, chosen: np.ndarray) -> "Problem":
        """The problem in which only these rows have weight. It is not for a precomputed kernel."""
        parts = {name: getattr(self, name)[chosen] for name in ("rows", "diagonal", "linear", "upper")}
        return replace(self, **parts)


@dataclass
class Effort:
    tolerance: float
    cache_megabytes: float
    most_steps: int
    device: str
    poll: Callable[[], object]


@dataclass
class Solution:
    alpha: np.ndarray
    gradient: np.ndarray
    steps: int
    converged: bool


def solve_natively(problem: Problem, effort: Effort, start: tuple[np.ndarray, np.ndarray] | None = None) -> Solution:
    """``start`` is a feasible α and its gradient."""
    largest_working_set = max(64, min(4096, math.isqrt(int(effort.cache_megabytes * 2**20 / 8))))
    kernel = problem.kernel
    origin = kernel.origin if kernel.is_local else np.zeros(problem.rows.shape[1])  # Other rows come centred.
    rows, function, factor = problem.rows, kernel.function, 1.0
    if problem.usual_value < _SMALL:
        rows, function, factor = kernel.magnified(
            rows, min(1 / problem.usual_value, 1e200 / (np.abs(problem.diagonal).max() + 1e-100))
        )
    error = kernel.float32_error
    if error and (unusual := _sparse_differences(rows, effort.device)) is not None:
        rows, error = unusual, 0.0  # Sparse rows have float64 kernel values.
    settings = SolverSettings(effort.tolerance * factor, error, largest_working_set, effort.most_steps)
    first = [] if start is None else [start[0], start[1] * factor]
    vectors = np.array([problem.linear * factor, problem.upper, problem.diagonal * factor, *first])
    alpha, gradient, violation, steps = solve_dual(
        rows, function, origin, vectors, problem.total, settings, effort.poll, effort.device
    )
    return Solution(alpha, gradient / factor, steps, violation <= settings.tolerance)


def _sparse_differences(rows: np.ndarray, device: str) -> Table | None:
    """The rows less each column's usual value, if that leaves a sparse matrix. A Gaussian kernel sees no difference."""
    count, columns = rows.shape
    if columns < _FEWEST_SPARSE_COLUMNS or count < _FEWEST_SPARSE_ROWS or native.on_gpu(device):
        return None
    sample = rows[:: count // _SAMPLED_ROWS]
    usual = np.sort(sample, axis=0)[len(sample) // 2].copy()
    parts = differences(rows, usual, int(_MOST_UNUSUAL * rows.size))
    return None if parts is None else sparse.csr_matrix(parts, rows.shape)


def solve_with_cvxpy(problem: Problem, effort: Effort) -> Solution:
    cvxpy = require("cvxpy")
    matrix, linear = problem.kernel.matrix(problem.rows), problem.linear / problem.total
    scale, upper = float(np.abs(matrix).mean()) or 1.0, np.minimum(problem.upper / problem.total, 2)
    variable = cvxpy.Variable(len(matrix))
    whole = cvxpy.sum(variable) == 1
    objective = cvxpy.quad_form(variable, cvxpy.psd_wrap(matrix / scale)) / 2 + linear / scale @ variable
    program = cvxpy.Problem(cvxpy.Minimize(objective), [variable >= 0, variable <= upper, whole])
    accuracy = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-11)
    try:
        program.solve(solver=cvxpy.CLARABEL, **accuracy)
    except cvxpy.SolverError as error:
        raise ValueError("cvxpy failed. Is the kernel positive semidefinite? Try solver='native'.") from error
    if variable.value is None:
        raise ValueError(f"cvxpy found the problem {program.status}. Try solver='native'.")

    # An interior point never reaches a bound. A weight is at one if it is nearer to it than its gradient is to ρ.
    slack = (matrix @ variable.value + linear) / scale + float(whole.dual_value)
    filled = variable.value / upper
    low, high = filled < np.maximum(slack, 1e-9), 1 - filled < np.maximum(-slack, 1e-9)
    alpha = np.where(high, problem.upper, np.where(low, 0, variable.value * problem.total))
    if (free := ~low & ~high).any():
        alpha[free] *= (problem.total - alpha[~free].sum()) / alpha[free].sum()
    alpha = alpha.clip(0, problem.upper)
    return Solution(alpha, matrix @ alpha + problem.linear, program.solver_stats.num_iters, program.status == "optimal")
