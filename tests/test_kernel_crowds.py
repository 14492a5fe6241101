"""The solver on rows with copies or near copies, against the full matrix in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import fastsvdd
from fastsvdd.kernel import copies, solver
from fastsvdd.kernel.dual import Effort, Problem
from tests.support import gaussian
from tests.test_kernel_screening import kernel_of


def solved(rows, gamma, nu, weighted, tolerance):
    """Returns the solution and its true gradient, once it has been shown to be optimal."""
    upper = np.random.default_rng(0).uniform(0.2, 1.8, len(rows)) if weighted else np.ones(len(rows))
    kernel = kernel_of(rows, gamma, in_float64=tolerance < 1e-4)
    problem = Problem(rows, kernel, np.ones(len(rows)), np.zeros(len(rows)), upper, nu * upper.sum())
    solution = copies.solve_without_copies(problem, Effort(tolerance, 200, 10**7, torch.device("cpu"), list))
    alpha = solution.alpha
    gradient = np.exp(-gamma * cdist(rows, rows[alpha > 0], "sqeuclidean")) @ alpha[alpha > 0]
    assert solution.converged
    assert alpha.sum() == pytest.approx(problem.total, rel=1e-10)
    assert ((alpha >= 0) & (alpha <= upper)).all()
    assert gradient[alpha > 0].max() - gradient.min(where=alpha < upper, initial=np.inf) <= tolerance
    return solution, gradient


@settings(max_examples=12)
@given(st.sampled_from([1, 2]), st.sampled_from([0, 0.05, 2]), st.sampled_from([0.02, 0.3]), st.booleans())
def test_crowded_rows_meet_the_tolerance(columns, gamma, nu, weighted):
    solved(gaussian(5003, columns) + 100, gamma, nu, weighted, 1e-3)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("wild", [[], [-40, 25, 25.1, 1e4, 1e100]])
def test_sums_on_the_grid_are_as_exact_as_float64(columns, wild):
    rows = np.concatenate([gaussian(4000, columns), np.outer(wild, np.ones(columns))])
    if wild:  # They leave the mean where it was.
        rows = np.concatenate([rows[-1:], -rows[-1:], rows[:-1]])
    solution, gradient = solved(rows, 0.3, 0.4, False, 1e-5)
    np.testing.assert_allclose(solution.gradient, gradient, rtol=1e-12)


@pytest.mark.parametrize(
    ("step", "nu", "weighted"), [(1, 0.1, False), (0.5, 0.3, True), (1, 1, True), (99, 0.1, False)]
)
def test_copies_are_solved_once(step, nu, weighted, monkeypatch):
    rows, sizes, solve = (gaussian(3000, 3) / step).round() + 0.0, [], copies.solve_screened
    monkeypatch.setattr(copies, "solve_screened", lambda *given: sizes.append(len(given[0].upper)) or solve(*given))
    solution, _ = solved(rows, 0.2 * step**2, nu, weighted, 1e-3)
    assert sizes == [len(np.unique(rows, axis=0))]
    assert weighted or (solution.alpha % 1 > 0).sum() <= sizes[0]


def test_rows_that_only_share_a_fingerprint_are_not_merged(monkeypatch):
    monkeypatch.setattr(copies, "fingerprints", lambda rows: np.arange(len(rows)) // 2)
    solved(gaussian(2000, 3), 0.2, 0.1, False, 1e-3)


def test_a_level_boundary_flags_only_rows_at_their_bound(monkeypatch):
    monkeypatch.setattr(solver, "_MOST_RESCORED", 0)
    rows = gaussian(6000, 1)
    model = fastsvdd.OneClassSVM(nu=0.1, gamma=5).fit(rows)
    flagged = np.flatnonzero(model.is_anomaly(rows))
    assert len(flagged) > 10
    assert np.isin(flagged, model.support_[np.isclose(model.dual_coef_[0], 1)]).all()
