"""The proofs that spare the kernel methods most of their sums, against the full matrix in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

import fastsvdd
from fastsvdd.methods.kernel import machine, screening
from fastsvdd.methods.kernel.dual import Effort, Problem
from fastsvdd.methods.kernel.kernels import Gaussian
from fastsvdd.methods.kernel.projection import Projection
from fastsvdd.methods.kernel.training_set import TrainingSet
from tests.support import gaussian


def kernel_of(rows, gamma, in_float64=False):
    return Gaussian.of(gamma, TrainingSet(rows, np.ones(len(rows)), np.arange(len(rows))), in_float64)


@settings(max_examples=15)
@given(st.sampled_from([1, 3, 8]), st.sampled_from([0, 0.3, 3, 100]), st.booleans(), st.sampled_from([0, 1]))
def test_a_projections_bounds_hold(columns, sharpness, in_float64, decimals):
    support = gaussian(900, columns).round(decimals) if decimals else gaussian(900, columns)
    rows = np.concatenate([support[:200], gaussian(200, columns, 1) * np.geomspace(0.1, 20, 200)[:, None]])
    gamma, weights = sharpness / columns, np.exp(gaussian(1, 900, 2)[0])
    norm, exact = weights @ rbf_kernel(support, gamma=gamma) @ weights, rbf_kernel(rows, support, gamma) @ weights
    projection = Projection(kernel_of(support + 50, gamma, in_float64), support + 50, weights, norm, 0)
    assert projection.count <= 256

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
    rows, sizes, solve = gaussian(6000, columns), [], screening.solve_natively
    monkeypatch.setattr(screening, "_FEWEST_ROWS", 5000)
    monkeypatch.setattr(screening, "solve_natively", lambda *given: sizes.append(len(given[0].upper)) or solve(*given))
    if misled:  # The candidates then lack most of the true support.
        monkeypatch.setattr(screening, "_candidates", lambda *_: np.arange(1500))
    upper = np.random.default_rng(0).uniform(0.2, 1.8, len(rows)) if weighted else np.ones(len(rows))
    kernel = kernel_of(rows, gamma, in_float64=tolerance < 1e-4)
    problem = Problem(rows, kernel, np.ones(len(rows)), np.zeros(len(rows)), upper, nu * upper.sum())
    solution = screening.solve_screened(problem, Effort(tolerance, 200, 10**7, torch.device("cpu"), list))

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
    monkeypatch.setattr(screening, "_FEWEST_ROWS", 5000)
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
    monkeypatch.setattr(machine, "_FEWEST_TO_PROJECT", 500)
    rows = np.concatenate([gaussian(3000, 4), gaussian(6000, 4, 1), [[1e30, 0, 0, 0]]])
    model.fit(rows[:3000])
    np.testing.assert_array_equal(model.predict(rows) < 0, model.decision_function(rows) < 0)
    assert "_projection" in vars(model.model_.scorer)
