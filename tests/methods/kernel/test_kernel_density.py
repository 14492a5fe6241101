"""KernelDensity, against the formula in float64."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.datasets import load_digits

import fastsvdd
from fastsvdd import KernelDensity
from tests.support import gaussian


def log_terms(queries, rows, bandwidth):
    return -cdist(queries, rows, "sqeuclidean") / (2 * bandwidth**2) - rows.shape[1] * np.log(
        bandwidth * (2 * np.pi) ** 0.5
    )


@pytest.mark.parametrize("bandwidth", [1e-4, 0.05, 1, 30])
def test_log_densities_are_exact_far_into_the_tails(bandwidth, device):
    rows, weights = gaussian(333, 7), np.random.default_rng(0).uniform(size=333) ** 4
    queries = np.concatenate([rows[:9], *(scale * gaussian(20, 7, 1) for scale in (1, 30, 1e6))])
    model = KernelDensity(bandwidth, device=device).fit(rows, sample_weight=weights)
    expected = logsumexp(log_terms(queries, rows, bandwidth), axis=1, b=weights / weights.sum())
    np.testing.assert_allclose(model.score_samples(queries), expected, rtol=3e-6, atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, lambda rows: sparse.csr_array(np.pad(rows, ((0, 0), (0, 200))))])
def test_a_digit_far_from_the_others(form):
    digits = form(load_digits().data)
    padding = (digits.shape[1] - 64) / 2 * np.log(2 * np.pi)
    assert KernelDensity(1).fit(digits[:500]).score_samples(digits[1796:]) + padding == pytest.approx(
        -422.527, abs=1e-3
    )


@pytest.mark.parametrize(("rule", "factor"), [("auto", 0.5), ("scott", 1), ("silverman", (5 / 4) ** (-1 / 7))])
def test_a_bandwidth_rule_follows_the_scale(rule, factor):
    rows = 1000 * gaussian(200, 3)
    expected = factor * 200 ** (-1 / 7) * rows.var(axis=0).mean() ** 0.5
    assert KernelDensity(rule).fit(rows).bandwidth_ == pytest.approx(expected)
    assert KernelDensity(rule, standardize=False).fit(np.full((200, 3), 0.1)).bandwidth_ == 1


@pytest.mark.parametrize("copies", [1, 2])
def test_the_threshold_leaves_out_each_row_and_its_copies(copies, device):
    rows = gaussian(199, 3)
    terms = log_terms(rows, rows, 0.2)
    np.fill_diagonal(terms, -np.inf)
    scores = np.sort(np.log(198) - logsumexp(terms, axis=1)).repeat(copies)
    model = KernelDensity(0.2, device=device, random_state=0).fit(np.tile(rows, (copies, 1)))
    assert model.threshold_ == pytest.approx(scores[-(len(scores) + 1) // 20 + (copies > 1)], rel=1e-4)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_by_default_each_column_has_its_own_bandwidth_and_densities_keep_their_units(form):
    rows, queries = (gaussian(200, 3, seed) * [0.01, 3, 400] + 7 for seed in (0, 1))
    deviations, bandwidth = rows.std(axis=0), 0.5 * 200 ** (-1 / 7)
    expected = logsumexp(log_terms(queries / deviations, rows / deviations, bandwidth), axis=1, b=1 / 200)
    scores = KernelDensity().fit(form(rows)).score_samples(form(queries))
    np.testing.assert_allclose(scores, expected - np.log(deviations).sum(), rtol=1e-5, atol=1e-4)


def test_a_rate_is_needed():
    with pytest.raises(ValueError, match="no ν-boundary"):
        KernelDensity(false_alarm_rate=None).fit(gaussian(50, 2))


@pytest.mark.parametrize("kind", [fastsvdd.KernelDensity, fastsvdd.KernelSVDD])
def test_a_wild_training_value_does_not_shift_the_blame(kind):
    rows = np.random.default_rng(1).normal(size=(500, 3))
    rows[5, 1] = 3e38
    assert kind(random_state=0).fit(rows).explain(6 * np.eye(3)).diagonal().min() > 0.8
