"""Solves a problem on its distinct rows. Copies have one gradient, so only the sum of their weights matters."""

from dataclasses import replace

import numpy as np

from fastsvdd.methods.kernel.dual import Effort, Problem, Solution
from fastsvdd.methods.kernel.screening import solve_screened
from fastsvdd.runtime.array_ops import fingerprints

_FEWEST_ROWS = 2000  # Fewer are solved in a few milliseconds, copies and all.
_MOST_DISTINCT = 0.8  # As a share of the rows. Merging fewer copies saves less than it costs.


def solve_without_copies(problem: Problem, effort: Effort) -> Solution:
    """Gives what ``solve_screened`` does, and is that function unless many rows are copies."""
    if (found := _copies(problem)) is None:
        return solve_screened(problem, effort)
    first, pattern = found
    merged = replace(problem.on_rows(first), upper=np.bincount(pattern, problem.upper))
    solution = solve_screened(merged, effort)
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
        len(problem.upper) < _FEWEST_ROWS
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
