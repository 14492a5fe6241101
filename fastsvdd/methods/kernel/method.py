"""The method of ``KernelSVDD`` and ``OneClassSVM``: choose the kernel, solve, and calibrate."""

from dataclasses import replace

import numpy as np

from fastsvdd.core.calibration import Calibration
from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.splits import by_weight, hold_out
from fastsvdd.data.rows import is_sparse
from fastsvdd.methods.kernel.density import Density, left_out_log_sums
from fastsvdd.methods.kernel.dual import MOST_ROWS_FOR_CVXPY
from fastsvdd.methods.kernel.kernels import CallableKernel, Gaussian, Kernel, Linear, Precomputed
from fastsvdd.methods.kernel.machine import Machine
from fastsvdd.methods.kernel.solver import Settings, Solver
from fastsvdd.methods.kernel.training_set import TrainingSet, dense
from fastsvdd.runtime.array_ops import KernelFunction
from fastsvdd.runtime.reporting import progress, warn

_TIGHT = 1e-4  # Below this tolerance, kernel values are float64 throughout.
_RESOLVED = 1e-12  # A score cannot tell a height below this share of the boundary's from 0.
_MOST_WIDENINGS = 6
_GAUSSIAN_SHARPNESS = 5  # The default γ times the rows' variance: the best of a sweep over the benchmark's tables.


def fit_machine(rows: PreparedRows, settings: Settings, is_sphere: bool) -> tuple[Machine, Calibration]:
    """The model fits every row. For a false alarm rate, a second fit scores rows that it has left out."""
    training, table = rows.training, TrainingSet.of(rows)
    if settings.solver == "cvxpy" and len(table) > MOST_ROWS_FOR_CVXPY:
        raise ValueError(
            f"solver='cvxpy' factors the full kernel matrix and takes up to {MOST_ROWS_FOR_CVXPY} rows, but X has "
            f"{len(table)}. solver='native' finds the same solution."
        )
    with progress("solving", None, training.verbose) as advance:
        solver = Solver(_chosen_kernel(rows, table, settings, is_sphere), settings, is_sphere, rows.device, advance)
        if (rate := settings.false_alarm_rate) is None:
            machine = solver.solve(table)
            return _with_given_rows(machine, rows, table), machine.own_boundary()
        dependent = find_dependent_rows(training)
        machine, left_out = _solved_within_reach(solver, rows, table, dependent, rate)
        fitted, held = (table.index.searchsorted(part.positions) for part in hold_out(training, rate, dependent))
        second = replace(solver, kernel=machine.kernel).solve(table.subset(fitted))
    heights = _carried_over(_unseen_heights(second, table, held, rows.device), second, machine)
    if left_out is not None:
        heights = _higher_at_each_rank(left_out, heights)
    return _with_given_rows(machine, rows, table), machine.calibration(machine.scores_at(heights), rate)


def _solved_within_reach(
    solver: Solver, rows: PreparedRows, table: TrainingSet, dependent: DependentRows, rate: float
) -> tuple[Machine, np.ndarray | None]:
    """Returns the machine and, for the Gaussian kernel, the heights of some rows without their own weights.

    If the tail of the normal rows is beyond the kernel's reach, a row at any distance scores like them and is never
    flagged. The default kernel is then widened.
    """
    attempts = []
    for _ in range(_MOST_WIDENINGS if solver.settings.gamma is None else 1):
        machine = solver.solve(table)
        if not machine.kernel.is_local:
            return machine, None
        as_density = Density(machine.kernel, machine.rows, machine.weights, machine.mean, log_volume=0, bandwidth=0)
        kept = table.index.searchsorted(machine.support)
        heights = np.exp(left_out_log_sums(as_density, kept, rows, table, dependent, rate))
        if -Calibration.of(-heights, rate).threshold > _RESOLVED * machine.level:
            return machine, heights
        attempts.append((machine, heights))
        wider = Gaussian.of(machine.kernel.function.gamma / 4, table, in_float64=solver.settings.tol < _TIGHT)
        solver = replace(solver, kernel=wider)
    warn(
        f"At gamma={attempts[0][0].kernel.function.gamma:g}, more than {rate:.2%} of the rows are so far from all "
        "others that the threshold may flag nothing. Remove wild rows, or lower gamma."
    )
    return attempts[0]


def _carried_over(heights: np.ndarray, source: Machine, target: Machine) -> np.ndarray:
    """Heights under ``source`` as heights under ``target``, by their place relative to the boundary.

    In a table with few distinct rows, many lie on the boundary. Only the solver's tolerance orders those, differently
    in each fit, so they all count as the lowest of them.
    """
    moved = heights * (target.level / source.level) if target.kernel.is_local else heights + target.level - source.level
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


def _chosen_kernel(rows: PreparedRows, table: TrainingSet, settings: Settings, is_sphere: bool) -> Kernel:
    columns = table.values.shape[1]
    if callable(settings.kernel):
        return CallableKernel(KernelFunction("precomputed"), np.zeros(columns), compute=settings.kernel)
    if settings.kernel == "precomputed":
        if rows.preparation.encoding is not None or columns != (rows.training.given or len(table)):
            raise ValueError(
                f"A precomputed kernel must be a square matrix of numbers, but X has shape {table.values.shape}."
            )
        return Precomputed.of(table)
    gamma = _gamma(table, settings)
    if settings.kernel == "rbf":
        return Gaussian.of(gamma, table, in_float64=settings.tol < _TIGHT)
    function = KernelFunction(settings.kernel, gamma, float(settings.coef0), int(settings.degree))
    is_centred = settings.kernel == "linear" and is_sphere and not is_sparse(table.values)
    kind = Linear if settings.kernel == "linear" else Kernel
    return kind(function, table.mean if is_centred else np.zeros(columns))


def _gamma(table: TrainingSet, settings: Settings) -> float:
    if settings.gamma is None:
        spread = table.variance(tame=True) / (_GAUSSIAN_SHARPNESS if settings.kernel == "rbf" else 1)
    elif settings.gamma == "scale":  # As scikit-learn has it: the variance of all entries, about their one mean.
        offsets = table.mean - table.mean[0]
        spread = table.variance() + float(np.square(offsets - offsets.sum() / len(offsets)).sum())
    elif settings.gamma == "auto":
        spread = len(table.mean)
    else:
        return float(settings.gamma)
    return 1 / spread if spread > 1e-300 else 1.0


def _with_given_rows(machine: Machine, rows: PreparedRows, table: TrainingSet) -> Machine:
    """Adds the support rows as the caller gave them, if they were changed by their preparation."""
    if rows.preparation.encoding is None and not table.is_standardised:
        return machine
    source, chosen = rows.training.rows, np.searchsorted(table.index, machine.support)
    if machine.takes_sparse:
        return replace(machine, given_rows=source.stored(chosen))
    return replace(machine, given_rows=source.host(chosen).reshape(len(chosen), -1).astype(np.float64))


def _unseen_heights(machine: Machine, table: TrainingSet, held: np.ndarray, device: str) -> np.ndarray:
    values, diagonal = table.as_if_unseen(held), None
    if type(machine.kernel) is Precomputed:
        values = dense(values)
        diagonal = values[np.arange(len(held)), table.index[held]]
    return by_weight(machine.heights(machine.placed(values, device), diagonal), table.weights[held])
