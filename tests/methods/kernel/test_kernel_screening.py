"""The proofs that spare the kernel methods most of their sums, against the full matrix in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import rbf_kernel

import fastsvdd
from fastsvdd.methods.kernel import dual, scorers
from fastsvdd.methods.kernel.kernels import Projection
from fastsvdd.methods.kernel.training_set import TrainingSet
from fastsvdd.runtime import array_ops
from tests.support import gaussian


def kernel_of(rows, gamma, in_float64=False):
    return TrainingSet(rows, np.ones(len(rows)), np.arange(len(rows))).gaussian_kernel(gamma, in_float64)


def problem_of(rows, gamma, nu, upper, tolerance):
    kernel, ones = kernel_of(rows, gamma, in_float64=tolerance < 1e-4), np.ones(len(rows))
    return dual.Problem(rows, kernel, ones, 0 * ones, upper, nu * upper.sum(), 1, tolerance, 10**7, 200, "cpu", list)


@settings(max_examples=15)
@given(st.sampled_from([1, 3, 8]), st.sampled_from([0, 0.3, 3, 100]), st.booleans(), st.sampled_from([0, 1]))
def test_a_projections_bounds_hold(columns, sharpness, in_float64, decimals):
    support = gaussian(900, columns).round(decimals) if decimals else gaussian(900, columns)
    rows = np.concatenate([support[:200], gaussian(200, columns, 1) * np.geomspace(0.1, 20, 200)[:, None]])
    gamma, weights = sharpness / columns, np.exp(gaussian(1, 900, 2)[0])
    norm, exact = weights @ rbf_kernel(support, gamma=gamma) @ weights, rbf_kernel(rows, support, gamma) @ weights
    projection = Projection(kernel_of(support + 50, gamma, in_float64), support + 50, weights, norm, 0)
    assert len(projection.landmarks) <= 256

    def holds(low, high):
        assert ((low <= exact) & (exact <= high)).all()
        return np.zeros(len(rows), bool)

    assert len(projection.in_doubt(rows + 50, projection.estimates(rows + 50), holds)) == len(rows)


@pytest.mark.parametrize(
    ("columns", "gamma", "nu", "weighted", "tolerance", "misled"),
    [
        (3, 0.2, 0.1, False, 1e-3, False),
        (5, 0.1, 0.25, True, 1e-3, False),
        (3, 0.2, 0.01, False, 1e-6, False),
        (3, 0.2, 0.1, False, 1e-3, True),
    ],
)
def test_a_screened_solution_is_optimal_on_every_row(columns, gamma, nu, weighted, tolerance, misled, monkeypatch):
    rows, sizes, solve = gaussian(6000, columns), [], dual.solve_whole
    monkeypatch.setattr(dual, "_FEWEST_ROWS_TO_SCREEN", 5000)
    monkeypatch.setattr(dual, "solve_whole", lambda *given: sizes.append(len(given[0].upper)) or solve(*given))
    if misled:  # The candidates then lack most of the true support.
        monkeypatch.setattr(dual, "_candidates", lambda *_: np.arange(1500))
    upper = np.random.default_rng(0).uniform(0.2, 1.8, len(rows)) if weighted else np.ones(len(rows))
    problem = problem_of(rows, gamma, nu, upper, tolerance)
    solution = dual.solve_screened(problem)

    alpha = solution.alpha
    gradient = rbf_kernel(rows, rows[alpha > 0], gamma) @ alpha[alpha > 0]
    assert solution.converged
    assert misled or max(sizes) < 0.7 * len(rows)
    assert alpha.sum() == pytest.approx(problem.total)
    assert ((alpha >= 0) & (alpha <= upper)).all()
    assert gradient[alpha > 0].max() - gradient[alpha < upper].min() <= tolerance
    np.testing.assert_allclose(solution.gradient[alpha > 0], gradient[alpha > 0], rtol=1e-5)


def test_screening_changes_no_model(monkeypatch):
    rows = gaussian(6000, 4)
    plain = fastsvdd.OneClassSVM(nu=0.1).fit(rows)
    monkeypatch.setattr(dual, "_FEWEST_ROWS_TO_SCREEN", 5000)
    screened = fastsvdd.OneClassSVM(nu=0.1).fit(rows)
    np.testing.assert_allclose(screened.decision_function(rows), plain.decision_function(rows), atol=5e-3)
    assert screened.is_anomaly(rows).mean() <= 0.1


@pytest.mark.parametrize(
    "model",
    [
        fastsvdd.OneClassSVM(nu=0.3),
        fastsvdd.KernelSVDD(nu=0.3, gamma=0.2, false_alarm_rate=None),
        fastsvdd.KernelSVDD(nu=0.3, random_state=0),
    ],
)
def test_proved_verdicts_are_those_of_the_scores(model, monkeypatch):
    monkeypatch.setattr(scorers, "_FEWEST_TO_PROJECT", 500)
    rows = np.concatenate([gaussian(3000, 4), gaussian(6000, 4, 1), [[1e30, 0, 0, 0]]])
    model.fit(rows[:3000])
    np.testing.assert_array_equal(model.predict(rows) < 0, model.decision_function(rows) < 0)
    assert "_projection" in vars(model.model_.scorer)


@pytest.mark.parametrize(
    ("model", "count", "columns", "is_screened"),
    [
        (fastsvdd.OneClassSVM(nu=0.02), 60_000, 4, True),
        (fastsvdd.OneClassSVM(nu=0.02), 30_000, 4, False),
        (fastsvdd.OneClassSVM(nu=0.02), 60_000, 2, False),
        (fastsvdd.KernelSVDD(nu=0.02, false_alarm_rate=None), 60_000, 4, False),
    ],
)
def test_screening_is_tried_only_on_many_rows_under_a_wide_kernel(model, count, columns, is_screened, monkeypatch):
    tried = []
    monkeypatch.setattr(dual, "_candidates", tried.append)
    model.set_params(tol=0.1).fit(gaussian(count, columns))
    assert bool(tried) == is_screened


def test_a_projections_bounds_hold_between_clusters_whose_squared_norms_cancel():
    support = gaussian(900, 3) + 1e8 * (np.arange(900) % 2)[:, None]
    matrix, weights = np.exp(-0.5 * cdist(support, support, "sqeuclidean")), np.ones(900)
    exact = matrix @ weights
    projection = Projection(kernel_of(support, 0.5), support, weights, weights @ exact, 0)

    def holds(low, high):
        assert ((low <= exact) & (exact <= high)).all()
        return np.zeros(900, bool)

    projection.in_doubt(support, projection.estimates(support), holds)


@pytest.mark.parametrize("columns", [3, 5])
def test_a_projection_of_a_wide_kernel_leaves_few_rows_in_doubt(columns):
    model, rows = fastsvdd.OneClassSVM().fit(gaussian(10_000, columns)), gaussian(2000, columns, 1)
    machine = model.model_.scorer
    projection, level = machine._projection, machine.level
    doubtful = projection.in_doubt(rows, projection.estimates(rows), lambda low, high: (low > level) | (high < level))
    assert len(doubtful) < 0.25 * len(rows)


def test_screening_is_not_tried_where_most_rows_are_in_the_support():
    assert dual._candidates(problem_of(gaussian(6000, 3), 0.2, 0.6, np.ones(6000), 1e-3)) is None


def test_a_few_thousand_support_rows_and_queries_are_judged_by_the_projection():
    model = fastsvdd.OneClassSVM(nu=1).fit(rows := gaussian(4500, 3))
    model.predict(rows[:1000])
    assert "_projection" not in vars(model.model_.scorer)
    model.predict(rows)
    assert "_projection" in vars(model.model_.scorer)


def test_a_long_sum_is_split_without_changing_it(monkeypatch):
    rows, excluded = gaussian(500, 3), np.arange(500)[:, None] + [0, 1]
    whole = kernel_of(rows, 0.3).sums(rows, np.ones(500), logarithmic=True)(rows, excluded)
    monkeypatch.setattr(array_ops, "_PRODUCTS_PER_CALL", 0)
    split = kernel_of(rows, 0.3).sums(rows, np.ones(500), logarithmic=True)(rows, excluded)
    np.testing.assert_allclose(split, whole, atol=1e-5)
