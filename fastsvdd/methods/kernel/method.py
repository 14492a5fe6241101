"""How the kernel methods fit: choose the kernel, solve the dual, find the boundary, and calibrate."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastsvdd.core.calibration import Calibration
from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from fastsvdd.core.fitting import Parameters
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.splits import by_weight, hold_out, probes
from fastsvdd.data.rows import SparseRows, is_sparse
from fastsvdd.methods.kernel.dual import SOLVERS, Problem, Solution, solve_without_copies
from fastsvdd.methods.kernel.kernels import FLOAT64_ERROR, HIGHEST_DEGREE, CallableKernel, Kernel, Precomputed, dense
from fastsvdd.methods.kernel.scorers import Density, KernelScorer, Machine
from fastsvdd.methods.kernel.training_set import TrainingSet
from fastsvdd.runtime.array_ops import KINDS, KernelFunction, Table
from fastsvdd.runtime.parameters import require_choice, require_integer, require_number
from fastsvdd.runtime.reporting import Advance, progress, warn

NARROWEST_BANDWIDTH = 1e-150  # The square of a narrower one could underflow.
_DEFAULT_TOLERANCE = 1e-3
_TIGHT = 1e-4  # Below this tolerance, kernel values are float64 throughout.
_TOLERANCES_TO_BOUNDARY = 20  # A boundary that is fewer tolerances from 0 does not tell the rows apart.
_MOST_WIDENINGS = 6
_GAUSSIAN_SHARPNESS = 5  # The default γ times the rows' variance: the best of a sweep over the benchmark's tables.
_MOST_RESCORED = 8192  # Skip rescoring above this many boundary rows, where it could outlast the solver.


@dataclass(eq=False, repr=False, kw_only=True)
class Settings(Parameters):
    """What ``KernelSVDD`` and ``OneClassSVM`` share. The first describes these."""

    nu: float = 0.1
    kernel: str | Callable[[Any, Any], Any] = "rbf"
    gamma: float | str | None = None
    degree: int = 3
    coef0: float = 0.0
    tol: float = _DEFAULT_TOLERANCE
    solver: str = "native"
    cache_size: float = 200
    max_iter: int = -1

    def _check(self) -> None:
        super()._check()
        if not callable(self.kernel):
            require_choice("kernel", self.kernel, KINDS)
        require_number("nu", self.nu, 0, 1, "(]")
        if isinstance(self.gamma, str):
            require_choice("gamma", self.gamma, ("scale", "auto"))
        elif self.gamma is not None:
            require_number("gamma", self.gamma, 0, ends="[)")
        require_integer("degree", self.degree, 0, HIGHEST_DEGREE)
        require_number("coef0", self.coef0, -math.inf)
        require_number("tol", self.tol, 0)
        require_number("cache_size", self.cache_size, 0)
        require_integer("max_iter", self.max_iter, -1)
        require_choice("solver", self.solver, SOLVERS)
        if self.solver == "cvxpy" and self.kernel == "sigmoid":
            raise ValueError(
                "The sigmoid kernel's problem is not convex, so cvxpy cannot solve it. Use solver='native'."
            )


def fit_machine(rows: PreparedRows, settings: Settings, is_sphere: bool) -> tuple[Machine, Calibration]:
    """The model fits every row. For a false alarm rate, a second fit scores rows that it has left out."""
    training, table = rows.training, TrainingSet.of(rows)
    with progress("solving", None, training.verbose) as advance:
        fit = _MachineFit(rows, settings, is_sphere, advance)
        kernel = _chosen_kernel(rows, table, settings, is_sphere)
        if (rate := settings.false_alarm_rate) is None:
            machine = fit.solve(kernel, table)
            return machine, machine.own_boundary()
        dependent = find_dependent_rows(training)
        machine, left_out = fit.solve_within_reach(kernel, table, _LeftOut(rows, table, dependent, rate))
        fitted, held = (table.index.searchsorted(part.positions) for part in hold_out(training, rate, dependent))
        second = fit.solve(machine.kernel, table.subset(fitted))
    heights = _carried_over(_unseen_heights(second, table, held, rows.device), second, machine)
    if left_out is not None:
        heights = _higher_at_each_rank(left_out, heights)
    return machine, machine.calibration(machine.scores_at(heights), rate)


def fit_density(rows: PreparedRows, bandwidth: float | str, rate: float) -> tuple[Density, Calibration]:
    """The calibration comes from a sample of the rows, each scored without itself and the rows that depend on it."""
    table = TrainingSet.of(rows)
    width = _bandwidth(bandwidth, rows, table) if isinstance(bandwidth, str) else float(bandwidth)
    values = table.values.astype(np.float64, copy=not table.is_standardised)  # Never the caller's own memory.
    kernel = table.gaussian_kernel(0.5 / width**2)
    density = Density(kernel, values, table.shares, table.mean, *_in_own_units(width, rows, len(table.mean)))
    logs = _LeftOut(rows, table, find_dependent_rows(rows.training), rate).log_sums(density, np.arange(len(table)))
    return density, density.calibration(density.log_volume - logs, rate)


@dataclass
class _MachineFit:
    """States the dual problem for some rows, has it solved, and finds the boundary."""

    rows: PreparedRows
    settings: Settings
    is_sphere: bool
    advance: Advance

    def solve(self, kernel: Kernel, table: TrainingSet) -> Machine:
        problem, solver = self._problem(kernel, table), self.settings.solver
        solution = SOLVERS[solver](problem)
        if solver == "native" and solution.converged and (kernel.is_gaussian or not self.is_sphere):
            solution = _sharpened(problem, solution)
        if not solution.converged:
            warn(
                f"The solver stopped after {solution.steps} steps, short of tol. Scale X, or raise tol or max_iter.",
                ConvergenceWarning,
            )
        return self._machine(table, problem, solution)

    def solve_within_reach(
        self, kernel: Kernel, table: TrainingSet, left_out: "_LeftOut"
    ) -> tuple[Machine, np.ndarray | None]:
        """Returns the machine and, for the Gaussian kernel, the heights of some rows without their own weights.

        If the tail of the normal rows is beyond the kernel's reach, a row at any distance scores like them and is never
        flagged. The default kernel is then widened.
        """
        if not kernel.is_gaussian:
            return self.solve(kernel, table), None
        attempts, gamma = [], kernel.function.gamma
        for _ in range(_MOST_WIDENINGS if self.settings.gamma is None else 1):
            machine = self.solve(kernel, table)
            heights = np.exp(left_out.log_sums(machine, table.index.searchsorted(machine.support)))
            # A score cannot tell a height that far below the boundary's from 0.
            if -Calibration.of(-heights, left_out.rate).threshold > FLOAT64_ERROR * machine.level:
                return machine, heights
            attempts.append((machine, heights))
            kernel = table.gaussian_kernel(kernel.function.gamma / 4, self.settings.tol < _TIGHT)  # Twice as wide.
        warn(
            f"At gamma={gamma:g}, more than {left_out.rate:.2%} of the rows are so far from all others that the "
            "threshold may flag nothing. Remove wild rows, or lower gamma."
        )
        return attempts[0]

    def _problem(self, kernel: Kernel, table: TrainingSet) -> Problem:
        settings, count, nu = self.settings, len(table), self.settings.nu
        rows, diagonal = kernel.solver_input(table.values, table.index)
        # The scale of `tol`. Weights raise it as in LIBSVM, but only as far as float64 can follow.
        total = max(1.0, nu * min(max(table.total_weight, count), 1000 * count))
        linear, usual_value = np.zeros(count), 1.0
        if not kernel.is_gaussian:
            sizes = np.abs(diagonal)
            if not sizes.max() < 1e300 / total:
                raise ValueError("The kernel's values overflow. Scale X down, or lower gamma or degree.")
            linear, usual_value = -total / 2 * diagonal * self.is_sphere, float(np.median(sizes) or sizes.mean() or 1)
        return Problem(
            rows,
            kernel,
            diagonal,
            linear,
            upper=total * (table.shares.clip(1e-300, 2 * nu) / nu),
            total=total,
            usual_value=usual_value,
            # An absolute tolerance means nothing to a kernel whose values are all tiny.
            tolerance=min(settings.tol, _DEFAULT_TOLERANCE * total * usual_value),
            most_steps=max(10**7, 100 * count) if settings.max_iter < 0 else min(settings.max_iter, sys.maxsize),
            cache_megabytes=settings.cache_size,
            device=self.rows.device,
            poll=lambda: self.advance(1),
        )

    def _machine(self, table: TrainingSet, problem: Problem, solution: Solution) -> Machine:
        alpha, heights, kernel = solution.alpha, solution.gradient / problem.total, problem.kernel
        support, can_rise = alpha.nonzero()[0], alpha < problem.upper
        weights, free = alpha[support] / problem.total, support[can_rise[support]]
        center_norm = float((weights * (solution.gradient - problem.linear)[support]).sum()) / problem.total
        rising = float(np.where(can_rise, heights, np.inf).min())
        if len(free):
            level = float(heights[free].sum()) / len(free)
        elif self.is_sphere:
            # Any height from the support's highest up to `rising` is optimal. This gives the least radius.
            level = min(rising, (center_norm + kernel.is_gaussian) / 2)
        else:  # LIBSVM takes the middle. `rising` is infinite at ν = 1.
            level = heights[support].max() if rising == math.inf else (heights[support].max() + rising) / 2

        # Scoring sums in another order, which may lower a row by `rounding`.
        boundary, size, rounding = min(level, rising), 0.0, kernel.error * abs(level)
        lowest = boundary - rounding
        if not kernel.is_gaussian:  # By Cauchy and Schwarz, `sizes` bound the terms that cancel in each row's height.
            lengths = np.sqrt(np.abs(problem.diagonal))
            sizes = lengths * (weights @ lengths[support] + self.is_sphere * lengths)
            size = float(sizes[free].max(initial=sizes[np.abs(heights - level).argmin()]))
            lowest = (heights - kernel.error * sizes).min(where=can_rise, initial=boundary - kernel.error * size)
        rows = np.empty((len(support), 0)) if isinstance(kernel, Precomputed) else table.values[support]
        training, indices = self.rows.training, table.index[support]
        machine = Machine(
            kernel,
            rows.astype(np.float64, copy=False),
            weights,
            table.mean,
            support=indices.astype(np.int32),
            is_sphere=self.is_sphere,
            level=float(level),
            lowest_inside=float(lowest),
            center_norm=center_norm,
            libsvm_total=float(self.settings.nu * table.total_weight),
            size=size,
            steps=solution.steps,
            converged=solution.converged,
            shape_fit=(training.given or len(training), *training.rows.shape[1:]),
            sparse_input=isinstance(training.rows, SparseRows),
            given_rows=self._as_given(indices, is_sparse(rows)),
        )
        if not kernel.float32_error or rounding * problem.total <= self.settings.tol / 8:
            return machine
        # That bound would move the boundary visibly. The rows nearest to it show what scoring really does to them.
        nearest = np.flatnonzero(can_rise & (heights <= rising + rounding))
        if len(nearest) > _MOST_RESCORED:
            return machine
        scored = machine.heights(machine.placed(table.values[nearest], self.rows.device))
        return replace(machine, lowest_inside=float(scored.min(initial=boundary) - 2.0**-22 * abs(level)))

    def _as_given(self, indices: np.ndarray, stays_sparse: bool) -> Table | None:
        """The caller's rows at these indices, or None if their preparation has not changed them."""
        preparation, training = self.rows.preparation, self.rows.training
        if preparation.encoding is None and preparation.linear.mean is None:
            return None
        chosen = training.positions.searchsorted(indices)
        rows = training.rows.stored(chosen) if stays_sparse else training.rows.host(chosen).reshape(len(chosen), -1)
        return rows.astype(np.float64)


def _sharpened(problem: Problem, solution: Solution) -> Solution:
    """Solves again, more tightly, if the boundary is so low that ``tol`` cannot tell the rows apart.

    Under the Gaussian kernel, being within the tolerance would then include rows at any distance. Under the others the
    true boundary may be at 0, where no tolerance is tight enough, so their attempts are few and short.
    """
    count, most_steps = len(problem.upper), problem.most_steps
    for _ in range(5):
        highest = abs(solution.gradient[solution.alpha > 0].max())
        if highest >= _TOLERANCES_TO_BOUNDARY * problem.tolerance:
            return solution
        if problem.kernel.is_gaussian:  # Some weight is at least the mean, and a gradient is at least its own weight.
            tolerance = min(problem.tolerance, problem.total / count / _TOLERANCES_TO_BOUNDARY)
            return solve_without_copies(replace(problem, tolerance=tolerance))
        steps = min(most_steps, 10 * (solution.steps + 2 * count))
        problem = replace(problem, tolerance=min(problem.tolerance, highest) / 1000, most_steps=steps)
        if not highest or not (tighter := solve_without_copies(problem)).converged:
            break
        solution = tighter
    warn(
        "The origin lies among the rows in this kernel's space, so no plane separates them from it and the "
        "boundary means nothing. Use the Gaussian kernel, or KernelSVDD."
    )
    return solution


@dataclass(frozen=True)
class _LeftOut:
    """Scores a sample of the training rows, each without itself and the rows that depend on it."""

    rows: PreparedRows
    table: TrainingSet
    dependent: DependentRows
    rate: float

    def log_sums(self, scorer: KernelScorer, kept: np.ndarray) -> np.ndarray:
        """The logarithms of a Gaussian ``scorer``'s sums, whose own rows are those at the positions ``kept``.

        The weights that remain are scaled to sum to 1.
        """
        chosen, families, lag = probes(self.rows.training, self.rate), self.dependent.families, self.dependent.lag
        begins, ends = chosen, chosen + 1
        if families is not None:  # Once a family stands together, one range of rows leaves it out.
            begins, ends = (np.sort(families).searchsorted(families[chosen], side) for side in ("left", "right"))
            places = np.argsort(np.argsort(families, kind="stable"))[kept]
            order = np.argsort(places)
            scorer, kept = replace(scorer, rows=scorer.rows[order], weights=scorer.weights[order]), places[order]
        excluded = kept.searchsorted(np.stack([begins - lag, ends + lag], axis=1))
        left = 1 - np.diff(np.concatenate([[0], scorer.weights.cumsum()])[excluded])[:, 0]
        is_alone = left < 1e-9  # Where no row would be left, none is left out.
        excluded[is_alone], left[is_alone] = 0, 1

        logs = scorer.sums(scorer.placed(self.table.as_if_unseen(chosen), self.rows.device), True, excluded)
        return by_weight(logs - np.log(left), self.table.weights[chosen])


def _carried_over(heights: np.ndarray, source: Machine, target: Machine) -> np.ndarray:
    """Heights under ``source`` as heights under ``target``, by their place relative to the boundary.

    In a table with few distinct rows, many lie on the boundary. Only the solver's tolerance orders those, differently
    in each fit, so they all count as the lowest of them.
    """
    moved = (
        heights * (target.level / source.level) if target.kernel.is_gaussian else heights + target.level - source.level
    )
    is_on_boundary = np.abs(heights - source.level) <= 2 * (source.level - source.lowest_inside)
    return np.where(is_on_boundary, target.lowest_inside, moved)


def _higher_at_each_rank(left_out: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Joins two samples of the heights of unseen rows, each of which is too low in its own way.

    ``left_out`` only takes each row's own weight away, which nearby rows would have made up for: that is right for the
    lone rows of the tail. ``held`` comes from a fit with fewer rows, which leaves more room there: that is right for
    the rest.
    """
    ranks = np.arange(1, len(left_out) + 1) * (len(held) + 1) // (len(left_out) + 1)
    return np.maximum(np.sort(left_out), np.concatenate([[0], np.sort(held)])[ranks])


def _unseen_heights(machine: Machine, table: TrainingSet, held: np.ndarray, device: str) -> np.ndarray:
    values = table.as_if_unseen(held)
    if isinstance(machine.kernel, Precomputed):
        values = np.column_stack([dense(values), _given_diagonal(table)[held]])
    return by_weight(machine.heights(machine.placed(values, device)), table.weights[held])


def _given_diagonal(table: TrainingSet) -> np.ndarray:
    """k(x, x) of a precomputed kernel."""
    return np.asarray(table.values[np.arange(len(table)), table.index]).ravel()


def _chosen_kernel(rows: PreparedRows, table: TrainingSet, settings: Settings, is_sphere: bool) -> Kernel:
    columns = table.values.shape[1]
    if callable(settings.kernel):
        return CallableKernel(KernelFunction("precomputed"), np.zeros(columns), compute=settings.kernel)
    if settings.kernel == "precomputed":
        if rows.preparation.encoding is not None or columns != (rows.training.given or len(table)):
            raise ValueError(
                f"A precomputed kernel must be a square matrix of numbers, but X has shape {table.values.shape}."
            )
        diagonal = _given_diagonal(table)
        constant = float(diagonal.mean()) if np.allclose(diagonal, diagonal[0], 1e-6, 0) else None
        return Precomputed(KernelFunction("precomputed"), np.zeros(columns), constant_diagonal=constant)
    gamma = _gamma(table, settings)
    if settings.kernel == "rbf":
        return table.gaussian_kernel(gamma, in_float64=settings.tol < _TIGHT)
    function = KernelFunction(settings.kernel, gamma, float(settings.coef0), int(settings.degree))
    is_centred = settings.kernel == "linear" and is_sphere and not is_sparse(table.values)
    return Kernel(function, table.mean if is_centred else np.zeros(columns))


def _gamma(table: TrainingSet, settings: Settings) -> float:
    if settings.gamma is None:
        spread = table.variance(tame=True) / (_GAUSSIAN_SHARPNESS if settings.kernel == "rbf" else 1)
    elif settings.gamma == "scale" and table.is_standardised:
        spread = table.variance(tame=True)
    elif settings.gamma == "scale":  # As scikit-learn has it: the variance of all entries, about their one mean.
        offsets = table.mean - table.mean[0]
        spread = table.variance() + float(np.square(offsets).sum() - offsets.sum() ** 2 / len(offsets))
    elif settings.gamma == "auto":
        spread = len(table.mean)
    else:
        return float(settings.gamma)
    return 1 / spread if spread > 1e-300 else 1.0


def _bandwidth(rule: str, rows: PreparedRows, table: TrainingSet) -> float:
    """The bandwidth among the prepared rows. A categorical column counts as one, whatever its indicators."""
    columns, count = math.prod(rows.preparation.schema.row_shape), 1 / float(np.square(table.shares).sum())
    factor = (count * (columns + 2) / 4 if rule == "silverman" else count) ** (-1 / (columns + 4))
    bandwidth = math.sqrt(table.variance(tame=True) / columns) * (factor / 2 if rule == "auto" else factor)
    return bandwidth if bandwidth > NARROWEST_BANDWIDTH else 1.0


def _in_own_units(bandwidth: float, rows: PreparedRows, columns: int) -> tuple[float, float]:
    """``Density``'s ``log_volume`` and ``bandwidth``. Indicators are not continuous, so they add no volume."""
    inverse_scale, encoding = rows.preparation.linear.inverse_scale, rows.preparation.encoding
    if encoding is not None:
        numeric = np.arange(columns) % encoding.width < len(encoding.numeric)
        columns, inverse_scale = int(numeric.sum()), None if inverse_scale is None else inverse_scale[numeric]
    if inverse_scale is None:
        return columns * math.log(math.sqrt(2 * math.pi) * bandwidth), bandwidth
    widths = bandwidth / inverse_scale
    return float(np.log(math.sqrt(2 * math.pi) * widths).sum()), math.hypot(*widths) / math.sqrt(columns or 1)
