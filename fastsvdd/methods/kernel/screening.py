"""Solves a large Gaussian problem on the rows near its boundary, and proves that the others lie inside it.

The solver's cost is a pass of all rows over the support, and most rows are nowhere near the boundary. So:

1. The solution for an eighth of the rows ranks them all, and only the lowest are candidates.
2. The problem is solved on the candidates alone.
3. A ``Projection`` of that solution proves most other rows optimal at weight 0. Those left in doubt get exact
   gradients and join the candidates, and the solver goes on from where it was. That repeats until no weight moves.

The result meets the tolerance on every row. A proved row's gradient is only an estimate, but it is above the boundary.
"""

import math
from dataclasses import replace

import numpy as np

from fastsvdd.methods.kernel.dual import Effort, Problem, Solution, solve_natively
from fastsvdd.methods.kernel.projection import Projection
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Expansion

_FEWEST_ROWS = 30_000  # A whole pass over fewer takes no longer than making the projections.
_FEWEST_COLUMNS = 3  # With fewer, the solver's own passes are quicker: see csrc/cpu/kernel_grid.h.
_COARSENING = 8
_ROUGH = 1e-5  # The sample's tolerance, as a share of the largest gradient. Its noise is far greater.
_MOST_CANDIDATES = 0.7  # As a share of the rows.
_MOST_MISSED = 0.02  # Of the support. Each row that joins late costs a pass over all that have joined.
_MOST_TERMS_TO_RANK = 20_000  # A projection of this size already ranks as well as the sample's own noise allows.
_PROBES = 2048
_PRODUCTS_BETWEEN_POLLS = 1 << 33


def solve_screened(problem: Problem, effort: Effort) -> Solution:
    """Gives what ``solve_natively`` does, and is that function wherever screening would not pay."""
    suits = (
        len(problem.upper) >= _FEWEST_ROWS
        and problem.kernel.is_local
        and isinstance(problem.rows, np.ndarray)
        and problem.rows.shape[1] >= _FEWEST_COLUMNS
        and not native.on_gpu(effort.device)
    )
    if not suits or (chosen := _candidates(problem, effort)) is None:
        return solve_natively(problem, effort)

    part = solve_natively(problem.on_rows(chosen), effort)
    alpha, gradient, steps = np.zeros(len(problem.upper)), np.empty(len(problem.upper)), 0
    while True:
        moved = not np.array_equal(alpha[chosen], part.alpha)
        alpha[chosen], gradient[chosen], steps = part.alpha, part.gradient, steps + part.steps
        if not moved or not len(doubtful := _prove_others(problem, chosen, alpha, gradient, effort)):
            return Solution(alpha, gradient, steps, part.converged)
        chosen = np.sort(np.concatenate([chosen, doubtful]))
        remaining = replace(effort, most_steps=max(0, effort.most_steps - steps))
        part = solve_natively(problem.on_rows(chosen), remaining, (alpha[chosen], gradient[chosen]))


def _candidates(problem: Problem, effort: Effort) -> np.ndarray | None:
    """The sorted positions of the rows that may be in the support, or None if there is no quick way to tell."""
    count, capacity = len(problem.upper), problem.upper.sum()
    expected = count * problem.total / capacity
    # The margin covers the noise of a sample's boundary, which counts for more in a small support.
    margin = 0.05 * expected + 30 * math.sqrt(expected)
    if expected + margin > _MOST_CANDIDATES * count:
        return None

    random = np.random.default_rng(0)
    starts = np.arange(0, count - _COARSENING + 1, _COARSENING)
    sample = problem.on_rows(starts + random.integers(_COARSENING, size=len(starts)))
    sample = replace(sample, upper=sample.upper * (capacity / sample.upper.sum()))
    rough = solve_screened(sample, replace(effort, tolerance=max(effort.tolerance, _ROUGH * problem.total)))
    projection = _projection(sample, rough.alpha, rough.gradient, min(expected / 2, _MOST_TERMS_TO_RANK))

    # Probes show whether a narrow kernel defeats the projection: it would miss support rows, or prove too little.
    probes = problem.rows[random.integers(count, size=_PROBES)]
    exact, estimated = _expansion(sample, rough.alpha)(probes), projection.estimates(probes)
    lowest, level = np.argsort(exact)[: math.ceil(_PROBES * expected / count)], rough.gradient[rough.alpha > 0].max()
    missed = (estimated[lowest] > np.quantile(estimated, (expected + margin) / count)).mean()
    doubtful = projection.in_doubt(probes, estimated, lambda low, _: low > level)
    if missed > _MOST_MISSED or len(doubtful) > _MOST_CANDIDATES * _PROBES:
        return None

    order = np.argsort(_in_chunks(projection.estimates, projection.count, problem.rows, effort))
    filled = np.searchsorted(problem.upper[order].cumsum(), problem.total)
    return np.sort(order[: filled + math.ceil(margin)])


def _prove_others(
    problem: Problem, chosen: np.ndarray, alpha: np.ndarray, gradient: np.ndarray, effort: Effort
) -> np.ndarray:
    """Fills in the gradients of the rows that are not chosen, and returns those that could not be proved inside."""
    others, can_rise = np.delete(np.arange(len(alpha)), chosen), chosen[alpha[chosen] < problem.upper[chosen]]
    if not len(others):
        return others
    # The boundary lies between these two, and the rows within float32's noise of it are looked at again later.
    level = max(gradient[alpha > 0].max(), gradient[can_rise].min(initial=np.inf))
    level += 4 * problem.kernel.float32_error * level
    terms = int(np.count_nonzero(alpha))
    projection, rows = _projection(problem, alpha, gradient, terms), problem.rows[others]
    gradient[others] = estimates = _in_chunks(projection.estimates, projection.count, rows, effort)
    doubtful = others[projection.in_doubt(rows, estimates, lambda low, _: low > level)]
    exact = _expansion(problem, alpha)
    gradient[doubtful] = _in_chunks(exact, terms, problem.rows[doubtful], effort)
    return doubtful


def _expansion(problem: Problem, alpha: np.ndarray) -> Expansion:
    """Gives the gradient, which for the Gaussian kernel has no linear term."""
    kernel, support = problem.kernel, alpha > 0
    return Expansion(problem.rows[support], alpha[support], kernel.function, kernel.origin, kernel.float32_error > 0)


def _projection(problem: Problem, alpha: np.ndarray, gradient: np.ndarray, terms: float) -> Projection:
    support = alpha > 0
    squared_norm = float((alpha[support] * gradient[support]).sum())
    return Projection(problem.kernel, problem.rows[support], alpha[support], squared_norm, terms)


def _in_chunks(sums: Expansion, terms: int, rows: np.ndarray, effort: Effort) -> np.ndarray:
    """The sums of so many terms, with a poll for Ctrl-C several times a second."""
    results, size = np.empty(len(rows)), max(192, _PRODUCTS_BETWEEN_POLLS // (terms * (rows.shape[1] + 16)))
    for start in range(0, len(rows), size):
        results[start : start + size] = sums(rows[start : start + size])
        effort.poll()
    return results
