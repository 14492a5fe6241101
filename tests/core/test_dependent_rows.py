"""Which rows are taken to follow each other in time, and how they are held out."""

import numpy as np
import pytest
from scipy import sparse

from fastsvdd import sliding_windows
from fastsvdd.core.dependence import neighbour_lag
from fastsvdd.data.rows import ArrayRows, SparseRows, read_array
from tests.support import autocorrelated, gaussian


def lag_of(rows):
    return neighbour_lag(read_array(rows), np.random.default_rng(0))


@pytest.mark.parametrize("memory", [0.7, 0.9, 0.97])
def test_the_lag_is_where_the_correlation_has_fallen_to_about_a_quarter(memory):
    assert 0.15 < memory ** lag_of(autocorrelated(20_000, 8, memory=memory)) < 0.45


def test_rows_in_time_are_found_under_noise_and_in_a_sparse_matrix():
    assert lag_of(autocorrelated(4000, 12) + gaussian(4000, 12, 1))
    assert neighbour_lag(SparseRows(sparse.csr_array(autocorrelated(2000, 12))), np.random.default_rng(0))


@pytest.mark.parametrize(("classes", "size", "columns"), [(20, 100, 32), (100, 30, 8), (20, 100, 2), (5, 1000, 4)])
def test_sorted_classes_are_not_in_time(classes, size, columns):
    rows = 3 * gaussian(classes, columns, 1).repeat(size, axis=0) + gaussian(classes * size, columns)
    assert neighbour_lag(ArrayRows(rows), np.random.default_rng(0)) == 0


@pytest.mark.parametrize("run", [3, 5, 10])
def test_short_runs_of_near_copies_go_together(run):
    assert run / 2 <= lag_of(gaussian(400, 8, 1).repeat(run, axis=0) + 0.1 * gaussian(400 * run, 8)) <= run


@pytest.mark.parametrize(("stride", "overlapping"), [(1, 23), (6, 3)])
def test_windows_that_share_a_step_go_together(stride, overlapping):
    assert lag_of(sliding_windows(gaussian(3000, 2), 24)[::stride]) >= overlapping


def test_the_lag_of_a_random_walk_is_bounded():
    assert 256 < lag_of(gaussian(60_000, 2).cumsum(axis=0)) <= 512


def test_classes_of_a_dozen_rows_are_not_in_time():
    assert lag_of(3 * gaussian(300, 8, 1).repeat(16, axis=0) + gaussian(4800, 8)) == 0


def test_a_short_noisy_series_is_in_time():
    assert all(lag_of(autocorrelated(500, 2, seed) + 0.4 * gaussian(500, 2, 99)) for seed in range(10))


@pytest.mark.parametrize("sizes", [6, 10, np.resize(range(6, 15), 300)], ids=["6", "10", "6 to 14"])
def test_small_sorted_topics_are_not_in_time(sizes):
    topics = gaussian(300, 192, 1).repeat(sizes, axis=0)
    assert lag_of(topics + 0.7 * gaussian(*topics.shape)) == 0


def test_a_slow_cycle_under_noise_of_its_own_size_is_in_time():
    values = np.sin(np.arange(20_000) * 2 * np.pi / 1440) + 0.3 * np.random.default_rng(0).standard_t(3, 20_000)
    assert lag_of(values[:, None]) > 100
