"""Sums that skip far rows, against the tiles, which skip none, and against the full matrix."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

from fastsvdd.runtime.array_ops import Expansion, KernelFunction
from tests.support import gaussian, threads

COUNT = 9001  # Enough for a tree.


def expansion(support, weights, gamma, single=True, logarithmic=True, reused=True):
    return Expansion(
        support, weights, KernelFunction("rbf", gamma), np.zeros(support.shape[1]), single, logarithmic, reused
    )


def exponents(rows, support, weights, gamma):
    return np.log(weights) - gamma * np.square(rows[:, None] - support).sum(2)


@settings(max_examples=12)
@given(st.sampled_from([1, 2, 3, 9]), st.booleans(), st.sampled_from([0, 3, 30]), st.integers(0, 9))
def test_sums_match_the_matrix_near_and_far(columns, single, unevenness, seed):
    support, rows = gaussian(COUNT, columns, seed), gaussian(24, columns, seed + 1) * np.geomspace(0.5, 50, 24)[:, None]
    support[:, 3:] *= 0.01
    support[:500] = support[0]
    weights, gamma = np.exp(unevenness * gaussian(1, COUNT, seed + 2)[0]), 4000 / columns**2
    expected = logsumexp(exponents(rows, support, weights, gamma), axis=1)
    tolerance = 1e-4 if single else 1e-11
    np.testing.assert_allclose(expansion(support, weights, gamma, single)(rows), expected, tolerance, tolerance)
    sums = expansion(support, weights, gamma, single, logarithmic=False)(rows[:5])
    np.testing.assert_allclose(sums, np.exp(expected[:5]), 10 * tolerance, 1e-300)


def test_a_tree_is_used_and_loses_only_rounding():
    given, rows = (gaussian(COUNT, 2), np.ones(COUNT), 500.0), gaussian(300, 2, 1)
    by_tree, by_tiles = expansion(*given)(rows), expansion(*given, reused=False)(rows)
    assert not np.array_equal(by_tree, by_tiles)
    np.testing.assert_allclose(by_tree, by_tiles, 1e-6, 1e-5)


def test_excluded_rows_are_left_out():
    support, weights = gaussian(COUNT, 2), np.ones(COUNT)
    excluded = np.array([[row - 3, row + 4, 5000, 5000 + 100 * row] for row in range(30)])
    terms = exponents(support[:30], support, weights, 500)
    for row, (begin, end, later, last) in zip(terms, excluded.clip(0), strict=True):
        row[begin:end] = row[later:last] = -np.inf
    sums = expansion(support, weights, 500.0, single=False)(support[:30], excluded)
    np.testing.assert_allclose(sums, logsumexp(terms, axis=1), atol=1e-10)


def test_batches_and_threads_change_no_bit():
    sums, rows = expansion(gaussian(COUNT, 3), np.ones(COUNT), 300.0), gaussian(700, 3, 1)
    with threads(2):
        expected = sums(rows)
    assert [sums(row[None])[0] for row in rows[:40]] == expected[:40].tolist()


@pytest.mark.parametrize("wild", [np.nan, np.inf, 1e300])
def test_wild_values_neither_crash_nor_hang(wild):
    support, rows = gaussian(COUNT, 2), gaussian(3, 2, 1)
    support[::50, 0] = rows[0, 1] = wild
    sums = expansion(support, np.ones(COUNT), 500.0)(rows)
    assert np.isnan(wild) or np.isfinite(sums).all()
