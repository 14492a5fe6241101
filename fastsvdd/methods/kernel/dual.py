"""The dual problem that SVDD and the one-class SVM share, and its solvers.

``solve_without_copies`` is the native solver. It calls ``solve_screened``, which calls ``solve_whole``. All three meet
the tolerance on every row: the first two only spare the last some rows, where that pays.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fastsvdd.methods.kernel.kernels import FLOAT64_ERROR, Kernel, Projection
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Table, fingerprints, native_rows
from fastsvdd.runtime.reporting import require

_MOST_ROWS_FOR_CVXPY = 5000
_SMALLEST_WORKING_SET, _LARGEST_WORKING_SET = 64, 4096  # The range in which the cache's size limits a set's rows.

_FEWEST_ROWS_TO_MERGE = 2000  # Fewer are solved in a few milliseconds, copies and all.
_MOST_DISTINCT = 0.8  # As a share of the rows. Merging fewer copies saves less than it costs.

_FEWEST_ROWS_TO_SCREEN = 50_000  # At γ = 1/variance. A pass over fewer is about as quick as making the projections.
_COARSENING = 8
_MOST_CANDIDATES = 0.7  # As a share of the rows.
_PROBES = 2048


@dataclass
class Problem:
    """min ½ αᵀKα + linearᵀα over 0 ≤ α ≤ upper with Σα = total. K is that of ``rows``, or is ``rows``."""

    rows: Table
    kernel: Kernel
    diagonal: np.ndarray
    linear: np.ndarray
    upper: np.ndarray
    total: float
    usual_value: float  # The size of the kernel's values, which a wild row does not change.
    tolerance: float
    most_steps: int
    cache_megabytes: float
    device: str
    poll: Callable[[], object]  # Is called several times a second, so that Ctrl-C can act.

    def on_rows(self, chosen: np.ndarray) -> "Problem":
        """The problem in which only these rows have weight. It is not for a precomputed kernel."""
        parts = {name: getattr(self, name)[chosen] for name in ("rows", "diagonal", "linear", "upper")}
        return replace(self, **parts)


@dataclass
class Solution:
    alpha: np.ndarray
    gradient: np.ndarray
    steps: int
    converged: bool


def solve_whole(problem: Problem, *start: np.ndarray) -> Solution:
    """Runs the native code on all rows. ``start`` is nothing, or a feasible α and its gradient."""
    kernel, rows = problem.kernel, problem.rows
    is_dense = isinstance(rows, np.ndarray) and kernel.function.kind != "precomputed"  # Others have no CUDA code.
    least_curvature = FLOAT64_ERROR * min(problem.usual_value, 1)
    cached_rows = math.isqrt(int(problem.cache_megabytes * 2**20 / 8))  # Of a square float64 matrix.
    working_set = max(_SMALLEST_WORKING_SET, min(_LARGEST_WORKING_SET, cached_rows))
    alpha, gradient, violation, steps = native.module.solve_dual(
        native_rows(rows),
        kernel.function.native_form(),
        kernel.origin if kernel.is_gaussian else np.zeros(rows.shape[1]),  # Other rows come centred.
        np.array([problem.linear, problem.upper, problem.diagonal, *start]),
        problem.total,
        # csrc/core/smo.h describes these settings.
        (problem.tolerance, least_curvature, kernel.float32_error, working_set, problem.most_steps),
        problem.poll,
        native.context(problem.device) if is_dense else (native.threads(), -1, 0, 0),
    )
    return Solution(alpha, gradient, steps, violation <= problem.tolerance)


def solve_without_copies(problem: Problem) -> Solution:
    """Solves on the distinct rows. Copies have one gradient, so only the sum of their weights matters."""
    if (found := _copies(problem)) is None:
        return solve_screened(problem)
    first, pattern = found
    merged = replace(problem.on_rows(first), upper=np.bincount(pattern, problem.upper))
    solution = solve_screened(merged)
    alpha = np.where((solution.alpha == merged.upper)[pattern], problem.upper, 0)

    # The copies of a free row fill up one after another, so that as few as possible are in the support.
    rows = np.flatnonzero(((solution.alpha > 0) & (solution.alpha < merged.upper))[pattern])
    rows = rows[np.argsort(pattern[rows], kind="stable")]
    for copies in np.split(rows, np.flatnonzero(np.diff(pattern[rows])) + 1):
        upper = problem.upper[copies]
        alpha[copies] = (solution.alpha[pattern[copies]] - (upper.cumsum() - upper)).clip(0, upper)
    return replace(solution, alpha=alpha, gradient=solution.gradient[pattern])


def _copies(problem: Problem) -> tuple[np.ndarray, np.ndarray] | None:
    """The position of each distinct row and, for each row, which of those it equals. None if too few are copies."""
    rows = problem.rows
    if (
        len(problem.upper) < _FEWEST_ROWS_TO_MERGE
        or not isinstance(rows, np.ndarray)
        or problem.kernel.function.kind == "precomputed"
    ):
        return None
    prints = fingerprints(rows)
    if np.count_nonzero(np.diff(np.sort(prints))) > _MOST_DISTINCT * len(rows):
        return None
    _, first, pattern = np.unique(prints, return_index=True, return_inverse=True)
    # Different rows can have one fingerprint.
    return (first, pattern) if np.array_equal(rows[first[pattern]], rows) else None


def solve_screened(problem: Problem) -> Solution:
    """Solves a large Gaussian problem on the rows near its boundary, and proves that the others lie inside it.

    The solver's cost is a pass of all rows over the support, and most rows are nowhere near the boundary. So:

    1. The solution for an eighth of the rows ranks them all, and only the lowest are candidates.
    2. The problem is solved on the candidates alone.
    3. A ``Projection`` of that solution proves most other rows optimal at weight 0. Those left in doubt get exact
       gradients and join the candidates, and the solver goes on from where it was. That repeats until no weight moves.

    A proved row's gradient is only an estimate, but it is above the boundary.
    """
    if not _screening_pays(problem) or (chosen := _candidates(problem)) is None:
        return solve_whole(problem)
    part = solve_whole(problem.on_rows(chosen))
    alpha, gradient, steps = np.zeros_like(problem.upper), np.zeros_like(problem.upper), 0
    while True:
        moved = not np.array_equal(alpha[chosen], part.alpha)
        alpha[chosen], gradient[chosen], steps = part.alpha, part.gradient, steps + part.steps
        if not moved or not len(doubtful := _prove_others(problem, chosen, alpha, gradient)):
            return Solution(alpha, gradient, steps, part.converged)
        chosen = np.sort(np.concatenate([chosen, doubtful]))
        remaining = replace(problem.on_rows(chosen), most_steps=max(0, problem.most_steps - steps))
        part = solve_whole(remaining, alpha[chosen], gradient[chosen])


def _screening_pays(problem: Problem) -> bool:
    """With one or two columns, the solver's own passes are quicker: see csrc/cpu/kernel_grid.h.

    A narrower kernel needs more landmarks, and so more rows to repay them.
    """
    rows, kernel = problem.rows, problem.kernel
    if not kernel.is_gaussian or not isinstance(rows, np.ndarray) or native.on_gpu(problem.device):
        return False
    if len(rows) < _FEWEST_ROWS_TO_SCREEN or rows.shape[1] <= 2:
        return False
    sharpness = kernel.function.gamma * rows[:: len(rows) // _PROBES].var(axis=0, dtype=np.float64).sum()
    return bool(len(rows) >= _FEWEST_ROWS_TO_SCREEN * sharpness**2)


def _candidates(problem: Problem) -> np.ndarray | None:
    """The sorted positions of the rows that may be in the support, or None if there is no quick way to tell."""
    count, capacity = len(problem.upper), problem.upper.sum()
    expected = count * problem.total / capacity
    # The margin covers the noise of a sample's boundary, which counts for more in a small support.
    margin = 0.05 * expected + 30 * math.sqrt(expected)
    if expected + margin > _MOST_CANDIDATES * count:
        return None

    sample = problem.on_rows(np.random.default_rng(0).choice(count, count // _COARSENING, replace=False))
    rough = solve_screened(replace(sample, upper=sample.upper * (capacity / sample.upper.sum())))
    projection = _projection(sample, rough.alpha, rough.gradient, expected / 2)

    # Probes show whether the projection would prove too little, as it does among rows with many free columns.
    probes, level = problem.rows[:: count // _PROBES].copy(), rough.gradient[rough.alpha > 0].max()
    doubtful = projection.in_doubt(probes, projection.estimates(probes), lambda low, _: low > level)
    if len(doubtful) > _MOST_CANDIDATES * len(probes):
        return None

    order = np.argsort(projection.estimates(problem.rows))
    filled = np.searchsorted(problem.upper[order].cumsum(), problem.total)
    return np.sort(order[: filled + math.ceil(margin)])


def _prove_others(problem: Problem, chosen: np.ndarray, alpha: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Fills in the gradients of the rows that are not chosen, and returns those that could not be proved inside."""
    others, can_rise = np.delete(np.arange(len(alpha)), chosen), chosen[alpha[chosen] < problem.upper[chosen]]
    if not len(others):
        return others
    # The boundary lies between these two, and the rows within float32's noise of it are looked at again later.
    level = max(gradient[alpha > 0].max(), gradient[can_rise].min(initial=np.inf))
    level += 4 * problem.kernel.float32_error * level
    support, weights, rows = problem.rows[alpha > 0], alpha[alpha > 0], problem.rows[others]
    projection = _projection(problem, alpha, gradient, len(support))
    gradient[others] = estimates = projection.estimates(rows)
    doubtful = others[projection.in_doubt(rows, estimates, lambda low, _: low > level)]
    gradient[doubtful] = problem.kernel.sums(support, weights)(problem.rows[doubtful])
    return doubtful


def _projection(problem: Problem, alpha: np.ndarray, gradient: np.ndarray, terms: float) -> Projection:
    """It estimates the gradient, which for the Gaussian kernel has no linear term."""
    support = alpha > 0
    return Projection(problem.kernel, problem.rows[support], alpha[support], (alpha * gradient)[support].sum(), terms)


def solve_with_cvxpy(problem: Problem) -> Solution:
    if len(problem.upper) > _MOST_ROWS_FOR_CVXPY:
        raise ValueError(
            f"solver='cvxpy' factors the full kernel matrix and takes up to {_MOST_ROWS_FOR_CVXPY} rows, but X has "
            f"{len(problem.upper)}. solver='native' finds the same solution."
        )
    cvxpy, kernel, linear = require("cvxpy"), problem.kernel, problem.linear / problem.total
    matrix = problem.rows if kernel.function.kind == "precomputed" else kernel.matrix(problem.rows)
    scale, upper = float(np.abs(matrix).mean()) or 1.0, np.minimum(problem.upper / problem.total, 2)
    variable = cvxpy.Variable(len(matrix))
    whole = cvxpy.sum(variable) == 1
    objective = (
        cvxpy.quad_form(variable, cvxpy.psd_wrap((matrix + matrix.T) / 2 / scale)) / 2 + linear / scale @ variable
    )
    program = cvxpy.Problem(cvxpy.Minimize(objective), [variable >= 0, variable <= upper, whole])
    with suppress(cvxpy.SolverError):
        program.solve(solver=cvxpy.CLARABEL, **dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-11))
    if variable.value is None:
        raise ValueError("cvxpy found no solution. Is the kernel positive semidefinite? Try solver='native'.")

    # An interior point never reaches a bound. A weight is at one if it is nearer to it than its gradient is to ρ.
    slack = (matrix @ variable.value + linear) / scale + float(whole.dual_value)
    filled = variable.value / upper
    low, high = filled < np.maximum(slack, 1e-9), 1 - filled < np.maximum(-slack, 1e-9)
    alpha = np.where(high, problem.upper, np.where(low, 0, variable.value * problem.total))
    if (free := ~low & ~high).any():
        alpha[free] *= (problem.total - alpha[~free].sum()) / alpha[free].sum()
    alpha = alpha.clip(0, problem.upper)
    return Solution(alpha, matrix @ alpha + problem.linear, program.solver_stats.num_iters, program.status == "optimal")


SOLVERS = {"native": solve_without_copies, "cvxpy": solve_with_cvxpy}
