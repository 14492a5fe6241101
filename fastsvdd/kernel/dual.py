"""The dual problem that SVDD and the one-class SVM share, and its two solvers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.extmath import row_norms

from fastsvdd.extras import require
from fastsvdd.inputs.rows import as_tensor
from fastsvdd.kernel.formulas import KernelTerms
from fastsvdd.ops.kernel import KernelFunction, SolverSettings, Table, solve_dual

MOST_ROWS_FOR_CVXPY = 5000


@dataclass
class Problem:
    """min ½ αᵀKα + linearᵀα over 0 ≤ α ≤ upper with Σα = total. K is that of ``rows``, or is ``rows``."""

    rows: Table
    function: KernelFunction
    origin: np.ndarray
    diagonal: np.ndarray
    linear: np.ndarray
    upper: np.ndarray
    total: float


@dataclass
class Effort:
    tolerance: float
    float32_error: float  # 0 for float64 kernel values.
    cache_megabytes: float
    most_steps: int
    device: torch.device
    poll: Callable[[], object]


@dataclass
class Solution:
    alpha: np.ndarray
    gradient: np.ndarray
    steps: int
    converged: bool


def kernel_diagonal(rows: Table, function: KernelFunction) -> np.ndarray:
    """k(x, x) for each row."""
    if function.kind == "rbf":
        return np.ones(rows.shape[0])
    if function.kind == "precomputed":
        return rows.diagonal()
    squares = row_norms(rows.astype(np.float64, copy=False), squared=True)
    if function.kind == "linear":
        return squares
    base = function.gamma * squares + function.coef0
    return np.tanh(base) if function.kind == "sigmoid" else base**function.degree


def solve_natively(problem: Problem, effort: Effort) -> Solution:
    largest_working_set = max(64, min(4096, math.isqrt(int(effort.cache_megabytes * 2**20 / 8))))
    settings = SolverSettings(effort.tolerance, effort.float32_error, largest_working_set, effort.most_steps)
    vectors = np.stack([problem.linear, problem.upper, problem.diagonal])
    alpha, gradient, violation, steps = solve_dual(
        problem.rows, problem.function, problem.origin, vectors, problem.total, settings, effort.poll, effort.device
    )
    return Solution(alpha, gradient, steps, violation <= effort.tolerance)


def solve_with_cvxpy(problem: Problem, effort: Effort) -> Solution:
    cvxpy = require("cvxpy", extra="cvxpy")
    matrix, linear = _kernel_matrix(problem), problem.linear / problem.total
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


def _kernel_matrix(problem: Problem) -> np.ndarray:
    if problem.function.kind == "precomputed":
        return problem.rows
    rows = problem.rows.toarray() if sparse.issparse(problem.rows) else problem.rows
    matrix = KernelTerms(rows, problem.upper, problem.function, problem.origin).matrix(as_tensor(rows)).numpy()
    return (matrix + matrix.T) / 2


SOLVERS = {"native": solve_natively, "cvxpy": solve_with_cvxpy}
