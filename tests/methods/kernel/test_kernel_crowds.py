"""The solver on rows that have much in common, against the full matrix in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import fastsvdd
from fastsvdd.methods.kernel import dual, method
from tests.methods.kernel.test_kernel_screening import problem_of
from tests.support import gaussian


def solved(rows, gamma, nu, weighted, tolerance):
    """Returns the solution and its true gradient, once it has been shown to be optimal."""
    upper = np.random.default_rng(0).uniform(0.2, 1.8, len(rows)) if weighted else np.ones(len(rows))
    problem = problem_of(rows, gamma, nu, upper, tolerance)
    solution = dual.solve_without_copies(problem)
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
    solution, gradient = solved(rows, 0.3, 0.4, False, 1e-5)
    np.testing.assert_allclose(solution.gradient, gradient, rtol=1e-12)


@pytest.mark.parametrize(
    ("step", "nu", "weighted"), [(1, 0.1, False), (0.5, 0.3, True), (1, 1, True), (99, 0.1, False)]
)
def test_copies_are_solved_once(step, nu, weighted, monkeypatch):
    rows, sizes, solve = (gaussian(3000, 3) / step).round() + 0.0, [], dual.solve_screened
    monkeypatch.setattr(dual, "solve_screened", lambda *given: sizes.append(len(given[0].upper)) or solve(*given))
    solution, _ = solved(rows, 0.2 * step**2, nu, weighted, 1e-3)
    assert sizes == [len(np.unique(rows, axis=0))]
    assert weighted or (solution.alpha % 1 > 0).sum() <= sizes[0]


def test_rows_that_only_share_a_fingerprint_are_not_merged(monkeypatch):
    monkeypatch.setattr(dual, "fingerprints", lambda rows: np.arange(len(rows)) // 2)
    solved(gaussian(2000, 3), 0.2, 0.1, False, 1e-3)


def test_a_level_boundary_flags_only_rows_at_their_bound(monkeypatch):
    monkeypatch.setattr(method, "_MOST_RESCORED", 0)
    rows = gaussian(6000, 1)
    model = fastsvdd.OneClassSVM(nu=0.1, gamma=5).fit(rows)
    flagged = np.flatnonzero(model.is_anomaly(rows))
    assert len(flagged) > 10
    assert np.isin(flagged, model.support_[np.isclose(model.dual_coef_[0], 1)]).all()


@pytest.mark.parametrize("wild", [1e20, 3e38])
@pytest.mark.parametrize(
    "model",
    [fastsvdd.OneClassSVM(gamma=0.3), fastsvdd.KernelSVDD(random_state=0), fastsvdd.KernelDensity(random_state=0)],
)
def test_a_wild_row_counts_the_same_however_far_it_is(model, wild):
    rows, margins = gaussian(400, 3), []
    for value in (1e9, wild):
        rows[0, 0] = value
        margins.append(model.fit(rows).decision_function(gaussian(100, 3, 1)))
    np.testing.assert_allclose(*margins, atol=1e-2 * np.ptp(margins[0]))


def test_rows_with_few_copies_are_solved_as_they_are():
    rows = gaussian(3000, 3)
    rows[:300] = rows[300:600]
    assert dual._copies(problem_of(rows, 0.2, 0.1, np.ones(3000), 1e-3)) is None


def test_the_default_kernel_widens_to_reach_a_tail_but_not_to_swallow_wild_rows():
    rows, tail = gaussian(300, 3), np.arange(300)[:, None] % 12 == 0
    model = fastsvdd.KernelSVDD(standardize=False, random_state=0)
    assert model.fit(np.where(tail, 50 * rows, rows)).is_anomaly([[1e4, 0, 0]])
    with pytest.warns(UserWarning, match="so far from all others"):
        model.fit(np.where(tail, 1000 * rows, rows))
