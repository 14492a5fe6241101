"""What ``KernelSVDD`` and ``OneClassSVM`` share. They differ in a linear term, and in how they report the solution."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array

from fastsvdd.fitting import Fitting, warn
from fastsvdd.inputs.rows import Rows
from fastsvdd.kernel.detector import KernelDetector
from fastsvdd.kernel.dual import MOST_ROWS_FOR_CVXPY, SOLVERS, Effort, Problem, Solution, kernel_diagonal
from fastsvdd.kernel.formulas import MachineScore
from fastsvdd.kernel.training_set import TrainingSet, by_weight
from fastsvdd.model_file import State, require_array
from fastsvdd.ops.kernel import KernelFunction, Table
from fastsvdd.parameters import require_choice, require_integer, require_number
from fastsvdd.progress import progress
from fastsvdd.thresholds import conformal
from fastsvdd.thresholds.boundary import Boundary
from fastsvdd.thresholds.splits import hold_out

_TIGHT = 1e-4  # Below this tolerance, kernel values are float64 throughout.
_NUMBERS = ("level", "lowest_inside", "center_norm", "libsvm_total", "size")


class KernelMachine(KernelDetector):
    """Both scores fall as a row's *height* Σⱼ αⱼ k(x, xⱼ) + p(x) rises, where Σα = 1 and p is the dual's linear term.

    A training row's height is its gradient in the dual, so the boundary is where the free rows' gradients lie.
    """

    nu: float
    kernel: str | Callable[[Any, Any], Any]
    gamma: float | str | None
    degree: int
    coef0: float
    tol: float
    solver: str
    cache_size: float
    max_iter: int

    _level_: float  # The boundary's height.
    _lowest_inside_: float  # No training row that the solver left inside the boundary is lower.
    _center_norm_: float  # αᵀKα.
    _libsvm_total_: float  # ν Σw, which is Σα on LIBSVM's scale.
    _size_: float  # Of the kernel values that cancel in a height. 0 for the Gaussian, where none do.

    # What a subclass supplies.

    _kernels: tuple[str, ...]

    @property
    def _has_linear_term(self) -> bool:
        """Whether p(x) is −k(x, x)/2, and not 0."""
        raise NotImplementedError

    def _level_between(self, falling: float, rising: float) -> float:
        """The boundary, when any height between these two is optimal. ``rising`` is infinite at ν = 1."""
        raise NotImplementedError

    def _score_form(self) -> tuple[float, Boundary | None]:
        """A score is −scale × height, relative to the boundary if there is one."""
        raise NotImplementedError

    def _own_threshold(self) -> float:
        raise NotImplementedError

    # Fitting.

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not (callable(self.kernel) and "sigmoid" in self._kernels):
            require_choice("kernel", self.kernel, self._kernels)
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

    def _fit_rows(self, training: TrainingSet, fitting: Fitting) -> np.ndarray | None:
        if self.solver == "cvxpy" and len(training) > MOST_ROWS_FOR_CVXPY:
            raise ValueError(
                f"solver='cvxpy' factors the full kernel matrix and takes up to {MOST_ROWS_FOR_CVXPY} rows, but X has "
                f"{len(training)}. solver='native' finds the same solution."
            )
        self._function_ = self._kernel_function(training)
        self._float32_error_ = 0.0
        if self._function_.kind == "rbf" and self.tol >= _TIGHT:
            self._float32_error_ = training.float32_error(self._function_.gamma)
        with progress("solving", None, self.verbose) as advance:
            self._solve(training, fitting, lambda: advance(1))
            if self.false_alarm_rate is not None:
                return self._held_out_scores(training, self.false_alarm_rate, fitting, lambda: advance(1))
        self.threshold_ = self._own_threshold()
        return None

    def _kernel_function(self, training: TrainingSet) -> KernelFunction:
        if callable(self.kernel) or self.kernel == "precomputed":
            return KernelFunction("precomputed")
        columns = len(training.mean)
        if self.gamma is None:
            spread = training.variance / (5 if self.kernel == "rbf" else 1)
        elif self.gamma == "scale":  # As scikit-learn has it: the variance of all entries, about their one mean.
            spread = training.variance + columns * float(np.var(training.mean - training.mean[0]))
        elif self.gamma == "auto":
            spread = columns
        else:
            return KernelFunction(self.kernel, float(self.gamma), float(self.coef0), int(self.degree))
        return KernelFunction(self.kernel, 1 / spread if spread > 1e-300 else 1.0, float(self.coef0), int(self.degree))

    def _solve(self, training: TrainingSet, fitting: Fitting, poll: Callable[[], object]) -> None:
        problem = self._problem(training)
        # An absolute tolerance means nothing to a kernel whose values are all tiny.
        tolerance = min(self.tol, 1e-3 * problem.total * float(np.abs(problem.diagonal).mean()) or self.tol)
        steps = max(10**7, 100 * len(training)) if self.max_iter < 0 else min(self.max_iter, 1 << 62)
        effort = Effort(tolerance, self._float32_error_, self.cache_size, steps, fitting.device, poll)
        solution = SOLVERS[self.solver](problem, effort)
        highest = solution.gradient[solution.alpha > 0].max()
        if self._function_.kind == "rbf" and self.solver == "native" and highest < 20 * tolerance:
            # Nor does it to a boundary so low that being within it would include rows at any distance.
            effort.tolerance = min(tolerance, problem.total / len(training) / 20)
            solution = SOLVERS[self.solver](problem, effort)
        if not solution.converged:
            message = (
                f"The solver stopped after {solution.steps} steps, short of tol. Scale X, or raise tol or max_iter."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self._keep_support(training, problem, solution, fitting.device)

    def _problem(self, training: TrainingSet) -> Problem:
        rows = self._solver_rows(training)
        with np.errstate(over="ignore"):
            diagonal = kernel_diagonal(rows, self._function_)
        # The scale of `tol`. Weights raise it as in LIBSVM, but only as far as float64 can follow.
        total = max(1.0, self.nu * min(max(training.weights.sum(), len(training)), 1000 * len(training)))
        if not np.abs(diagonal).max() < 1e300 / total:
            raise ValueError("The kernel's values overflow. Scale X down, or lower gamma or degree.")
        linear = -total / 2 * diagonal if self._has_linear_term else np.zeros(len(training))
        upper = total * (np.clip(training.shares, 1e-300, 2 * self.nu) / self.nu)
        origin = self._mean_ if self._function_.kind == "rbf" else np.zeros(rows.shape[1])
        return Problem(rows, self._function_, origin, diagonal, linear, upper, total)

    def _solver_rows(self, training: TrainingSet) -> Table:
        if callable(self.kernel):
            return self._called(training.values, training.values)
        if self.kernel != "precomputed":
            return training.values
        matrix = training.values.toarray() if sparse.issparse(training.values) else training.values
        return np.ascontiguousarray(
            matrix if (len(training),) * 2 == (self.n_features_in_, matrix.shape[1]) else matrix[:, training.index],
            np.float64,
        )

    def _keep_support(self, training: TrainingSet, problem: Problem, solution: Solution, device: torch.device) -> None:
        alpha, heights = solution.alpha, solution.gradient / problem.total
        support, can_rise = np.flatnonzero(alpha), alpha < problem.upper
        self.support_ = training.index[support].astype(np.int32)
        given = self.kernel == "precomputed"
        self._kept_ = np.empty((len(support), 0)) if given else training.values[support].astype(np.float64, copy=False)
        self._weights_ = alpha[support] / problem.total
        self._center_norm_ = float((self._weights_ * (heights - problem.linear / problem.total)[support]).sum())
        self._libsvm_total_ = float(self.nu * training.weights.sum())
        self.n_iter_, self.fit_status_ = solution.steps, int(not solution.converged)
        self._cache_ = {}

        rising, free = heights.min(where=can_rise, initial=np.inf), support[can_rise[support]]
        self._level_ = float(heights[free].mean() if len(free) else self._level_between(heights[support].max(), rising))
        # Scoring sums in another order. The rows nearest to the boundary show what that does to them.
        nearest = np.flatnonzero(can_rise & (heights <= rising + self._float32_error_ * abs(self._level_)))
        lowest = min(self._level_, rising)
        if self._float32_error_ and len(nearest):
            lowest = min(lowest, self._heights(self._placed(training.values[nearest], device)).min())
        size = abs(self._level_) if self._function_.kind == "rbf" else float(np.abs(problem.diagonal).max())
        self._lowest_inside_ = float(lowest - size * (2.0**-22 if self._float32_error_ else 1e-12))
        self._size_ = 0.0 if self._function_.kind == "rbf" else size

    def _held_out_scores(
        self, training: TrainingSet, rate: float, fitting: Fitting, poll: Callable[[], object]
    ) -> np.ndarray:
        """Scores of rows that a second fit left out, carried over by their height relative to the boundary."""
        split = hold_out(training.for_twins(self._schema_.row_shape), rate, fitting)
        second, held = copy.copy(self), training.subset(split.held)
        second._solve(training.subset(split.fitted), fitting, poll)
        heights = by_weight(second._heights(second._placed(held.values, fitting.device)), held.weights)
        if self._function_.kind != "rbf":
            return self._scores_at(heights + (self._level_ - second._level_))
        heights = heights * (self._level_ / second._level_)
        if -conformal.threshold(np.sort(-heights), rate) <= 1e-14 * self._level_:
            warn(
                f"gamma={self._function_.gamma:g} is so large that normal rows score like rows at any distance, so "
                "the threshold may flag nothing. Lower gamma, or standardise X."
            )
        return self._scores_at(heights)

    def _begin_fit(self, X: Any, group: Any) -> tuple[Rows, Fitting]:
        rows, fitting = super()._begin_fit(X, group)
        if self.kernel == "precomputed" and rows.shape != (len(rows), len(rows)):
            raise ValueError(f"A precomputed kernel must be a square matrix, but X has shape {rows.shape}.")
        return rows, fitting

    # Scoring.

    def _called(self, rows: Table, others: Table) -> np.ndarray:
        assert callable(self.kernel)
        matrix = self.kernel(rows, others)
        matrix = check_array(
            matrix.toarray() if sparse.issparse(matrix) else matrix, dtype=np.float64, order="C", input_name="kernel"
        )
        if matrix.shape != (rows.shape[0], others.shape[0]):
            raise ValueError(
                f"The kernel must return a {rows.shape[0]}×{others.shape[0]} matrix, but gave {matrix.shape}."
            )
        return matrix

    def _heights(self, rows: Table) -> np.ndarray:
        if self._function_.kind == "linear":
            return rows @ self._cached("normal", lambda: self._kept_.T @ self._weights_)
        if self._function_.kind != "precomputed":
            return self._sums(rows)
        return (self._called(rows, self._kept_) if callable(self.kernel) else rows[:, self.support_]) @ self._weights_

    def _scores_at(self, heights: np.ndarray) -> np.ndarray:
        scale, boundary = self._cached("form", self._score_form)
        return -scale * heights if boundary is None else boundary.on_host(-scale * heights)

    def _score_host(self, values: np.ndarray) -> np.ndarray:
        if self._function_.kind == "rbf":
            return self._scores_at(self._heights(values))
        with np.errstate(over="ignore", invalid="ignore"):  # Finite rows give NaN only by overflowing.
            return np.nan_to_num(self._scores_at(self._heights(values)), nan=np.inf, posinf=np.inf)

    def _scorer(self) -> torch.nn.Module:
        if self._function_.kind == "precomputed":
            raise ValueError("A precomputed or callable kernel has no formula to explain or to export.")
        scale, boundary = self._score_form()
        return MachineScore(self._terms(), scale, self._has_linear_term, boundary)

    def _rounding(self, scores: np.ndarray) -> np.ndarray:
        scale, boundary = self._score_form()
        sizes = np.abs(scores + (boundary.radius_squared if boundary else 0)) + scale * self._size_
        return max(self._float32_error_, 1e-12) * sizes + 2.0**-51 * np.abs(scores)

    @property
    def support_vectors_(self) -> Table:
        return self._kept_

    # Model files.

    def _fitted_state(self) -> State:
        if callable(self.kernel):
            raise ValueError("A model file holds no code, so it cannot hold a callable kernel. Use pickle.")
        numbers = {name: getattr(self, f"_{name}_") for name in _NUMBERS}
        solver = {"steps": self.n_iter_, "status": self.fit_status_}
        return {**super()._fitted_state(), **numbers, **solver, "support": self.support_}

    def _restore_fitted(self, state: State) -> None:
        super()._restore_fitted(state)
        for name in _NUMBERS:
            setattr(self, f"_{name}_", float(state[name]))
        self.n_iter_, self.fit_status_ = int(state["steps"]), int(state["status"])
        self.support_ = require_array(state, "support", self._weights_.shape, np.int32)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
