"""States the dual problem for some rows, has it solved, and finds the boundary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastsvdd.methods.kernel.copies import solve_without_copies
from fastsvdd.methods.kernel.dual import Effort, Problem, Solution, solve_with_cvxpy
from fastsvdd.methods.kernel.kernels import KERNELS, Kernel
from fastsvdd.methods.kernel.machine import Machine
from fastsvdd.methods.kernel.training_set import TrainingSet
from fastsvdd.runtime.parameters import require_choice, require_integer, require_number
from fastsvdd.runtime.reporting import warn

SOLVERS = {"native": solve_without_copies, "cvxpy": solve_with_cvxpy}
_MOST_RESCORED = 8192  # Rows on the boundary. With more, it is level, and scoring them could outlast the solver.


@dataclass(frozen=True)
class Settings:
    """``KernelSVDD`` describes these."""

    nu: float
    kernel: str | Callable[[Any, Any], Any]
    gamma: float | str | None
    degree: int
    coef0: float
    tol: float
    solver: str
    cache_size: float
    max_iter: int
    false_alarm_rate: float | None

    def __post_init__(self) -> None:
        if not callable(self.kernel):
            require_choice("kernel", self.kernel, KERNELS)
        require_number("nu", self.nu, 0, 1, "(]")
        if isinstance(self.gamma, str):
            require_choice("gamma", self.gamma, ("scale", "auto"))
        elif self.gamma is not None:
            require_number("gamma", self.gamma, 0, ends="[)")
        require_integer("degree", self.degree, 0, 1 << 20)
        require_number("coef0", self.coef0, -math.inf)
        require_number("tol", self.tol, 0)
        require_number("cache_size", self.cache_size, 0)
        require_integer("max_iter", self.max_iter, -1)
        require_choice("solver", self.solver, SOLVERS)
        if self.solver == "cvxpy" and self.kernel == "sigmoid":
            raise ValueError(
                "The sigmoid kernel's problem is not convex, so cvxpy cannot solve it. Use solver='native'."
            )


@dataclass(frozen=True)
class Solver:
    kernel: Kernel
    settings: Settings
    is_sphere: bool
    device: str
    advance: Callable[[int], object]

    def solve(self, table: TrainingSet) -> Machine:
        problem, settings = self._problem(table), self.settings
        # An absolute tolerance means nothing to a kernel whose values are all tiny.
        tolerance = min(settings.tol, 1e-3 * problem.total * problem.usual_value)
        steps = max(10**7, 100 * len(table)) if settings.max_iter < 0 else min(settings.max_iter, 1 << 62)
        effort = Effort(tolerance, settings.cache_size, steps, self.device, lambda: self.advance(1))
        solution = SOLVERS[settings.solver](problem, effort)
        if settings.solver == "native" and solution.converged:
            solution = self._sharpened(problem, effort, solution)
        if not solution.converged:
            message = (
                f"The solver stopped after {solution.steps} steps, short of tol. Scale X, or raise tol or max_iter."
            )
            warn(message, ConvergenceWarning)
        return self._machine(table, problem, solution)

    def _problem(self, table: TrainingSet) -> Problem:
        rows, nu = self.kernel.solver_rows(table), self.settings.nu
        count, diagonal = len(table), self.kernel.solver_diagonal(table, rows)
        # The scale of `tol`. Weights raise it as in LIBSVM, but only as far as float64 can follow.
        total = max(1.0, nu * min(max(table.total_weight, count), 1000 * count))
        if not self.kernel.is_local and not np.abs(diagonal).max() < 1e300 / total:
            raise ValueError("The kernel's values overflow. Scale X down, or lower gamma or degree.")
        linear = -total / 2 * diagonal if self.is_sphere and not self.kernel.is_local else np.zeros(count)
        return Problem(rows, self.kernel, diagonal, linear, total * (table.shares.clip(1e-300, 2 * nu) / nu), total)

    def _sharpened(self, problem: Problem, effort: Effort, solution: Solution) -> Solution:
        """Solves again, more tightly, if the boundary is so low that ``tol`` cannot tell the rows apart."""
        if self.kernel.is_local and problem.total >= 20 * effort.tolerance * len(problem.upper):
            return solution  # Some weight is at least the mean, and a row's gradient is at least its own weight.
        highest = solution.gradient[solution.alpha > 0].max()
        if abs(highest) >= 20 * effort.tolerance or (self.is_sphere and not self.kernel.is_local):
            return solution
        if self.kernel.is_local:  # Being within the tolerance would include rows at any distance.
            tolerance = min(effort.tolerance, problem.total / len(problem.upper) / 20)
            return SOLVERS["native"](problem, replace(effort, tolerance=tolerance))
        # The true boundary may be at 0, where no tolerance is tight enough, so these attempts are kept short.
        for _ in range(4):
            steps = min(effort.most_steps, 10 * solution.steps + 20 * len(problem.upper))
            effort = replace(effort, tolerance=min(effort.tolerance, abs(highest)) / 1000, most_steps=steps)
            if not effort.tolerance or not (tighter := SOLVERS["native"](problem, effort)).converged:
                break
            solution, highest = tighter, tighter.gradient[tighter.alpha > 0].max()
            if abs(highest) >= 20 * effort.tolerance:
                return solution
        warn(
            "The origin lies among the rows in this kernel's space, so no plane separates them from it and the "
            "boundary means nothing. Use the Gaussian kernel, or KernelSVDD."
        )
        return solution

    def _machine(self, table: TrainingSet, problem: Problem, solution: Solution) -> Machine:
        alpha, heights, kernel = solution.alpha, solution.gradient / problem.total, self.kernel
        support, can_rise = alpha.nonzero()[0], alpha < problem.upper
        weights, free = alpha[support] / problem.total, support[can_rise[support]]
        center_norm = float((weights * (solution.gradient - problem.linear)[support]).sum()) / problem.total
        rising = heights.min(where=can_rise, initial=np.inf)
        if len(free):
            level = heights[free].sum() / len(free)
        elif (
            self.is_sphere
        ):  # Any height from the support's highest up to `rising` is optimal. This is the least radius.
            level = min(rising, (center_norm + kernel.is_local) / 2)
        else:  # LIBSVM takes the middle. `rising` is infinite at ν = 1.
            level = heights[support].max() if rising == math.inf else (heights[support].max() + rising) / 2

        lowest, size = min(level, rising), 0.0
        if kernel.is_local:  # Scoring sums in another order, which may lower a row by this much.
            rounding = (kernel.float32_error or 1e-12) * abs(level)
            lowest -= rounding
        else:  # By Cauchy and Schwarz, these bound the terms that cancel in each row's height.
            lengths = np.sqrt(np.abs(problem.diagonal))
            sizes = lengths * (weights @ lengths[support] + self.is_sphere * lengths)
            size = float(max(sizes[free].max(initial=0), sizes[np.abs(heights - level).argmin()]))
            lowest = min(lowest - 1e-12 * size, (heights - 1e-12 * sizes).min(where=can_rise, initial=np.inf))
        machine = Machine(
            kernel,
            kernel.kept(table.values[support]),
            weights,
            table.mean,
            support=table.index[support].astype(np.int32),
            is_sphere=self.is_sphere,
            level=float(level),
            lowest_inside=float(lowest),
            center_norm=center_norm,
            libsvm_total=float(self.settings.nu * table.total_weight),
            size=size,
            steps=solution.steps,
            converged=solution.converged,
            shape_fit=table.given_shape,
            sparse_input=table.given_sparse,
        )
        if not kernel.float32_error or rounding * problem.total <= self.settings.tol / 8:
            return machine
        # That bound would move the boundary visibly. The rows nearest to it show what scoring really does to them.
        nearest = np.flatnonzero(can_rise & (heights <= rising + rounding))
        if len(nearest) > _MOST_RESCORED:
            return machine
        scored = machine.heights(machine.placed(table.values[nearest], self.device)) if len(nearest) else np.empty(0)
        return replace(machine, lowest_inside=float(scored.min(initial=min(level, rising)) - 2.0**-22 * abs(level)))
