"""What is measured of a table's columns."""

import numpy as np
import pytest

from fastsvdd.data.scaling import TableScaling, inverse_scale_of, measure
from tests.support import gaussian


@pytest.mark.parametrize("count", [2, 3, 19, 1000])
def test_a_plain_column_has_its_mean_and_deviation_and_three_times_its_range(count):
    rows = np.linspace(1, 4, count)[:, None] * [1, -50] + 1e6
    columns = measure(rows)
    np.testing.assert_allclose([columns.mean, columns.deviation], [rows.mean(axis=0), rows.std(axis=0)])
    np.testing.assert_allclose(columns.high - columns.low, 3 * np.ptp(rows, axis=0))


@pytest.mark.parametrize(("wild", "is_clipped"), [(9, True), (15, False)])
def test_wild_values_are_clipped_if_they_are_under_one_in_a_hundred(wild, is_clipped):
    rows = gaussian(1000, 1)
    rows[:wild] = 1e4
    assert (measure(rows).deviation < 2) == is_clipped


@pytest.mark.parametrize(("columns", "share"), [(1, 0.01), (10, 0.1), (100, 0.25)])
def test_sparse_columns_are_scaled_by_the_share_of_rows_that_set_any_up_to_a_quarter(columns, share):
    np.testing.assert_allclose(measure(np.eye(100, columns).repeat(10, axis=0)).deviation, share**0.5, rtol=0.01)


def test_columns_that_are_set_in_three_rows_of_a_hundred_keep_their_deviation():
    rows = np.eye(33).repeat(30, axis=0)
    np.testing.assert_allclose(measure(rows).deviation, rows.std(axis=0))


@pytest.mark.parametrize(("strays", "is_widened"), [(2, False), (3, True)])
def test_the_range_is_widened_for_more_than_two_rows_in_a_thousand(strays, is_widened):
    rows = np.random.default_rng(0).random((1000, 5))
    rows[range(strays), range(strays)] = 11
    assert (measure(rows).high[-1] > 10) == is_widened


def test_for_a_kernel_a_cluster_of_sentinels_leaves_the_scale_of_the_other_values():
    rows = gaussian(5000, 2)
    rows[::50, 0], rows[::50, 1] = -9999, 50
    np.testing.assert_allclose(inverse_scale_of(measure(rows)), 1, rtol=0.1)


def test_only_a_heavy_tail_is_copied_as_its_gaussian_rank():
    normal = gaussian(8000, 1)[:, 0]
    rows = np.column_stack([np.exp(normal / 2.5), np.tanh(normal)])  # Their kurtoses are about 6 and 1.6.
    columns = measure(rows)
    scaled = TableScaling.of(columns).with_ranks(columns).prepare(rows)[0]
    assert np.quantile(np.abs(scaled[:, 2:] - np.column_stack([normal, scaled[:, 1]])), 0.9) < 0.05


def test_for_a_kernel_rounding_a_constant_column_to_float32_changes_almost_nothing():
    change = abs(0.1 - float(np.float32(0.1))) * inverse_scale_of(measure(np.full((50, 1), 0.1)))
    assert change < 0.003  # In deviations.


@pytest.mark.parametrize(("width", "copies"), [(256, 256), (257, 0)])
def test_a_table_as_wide_as_an_embedding_gets_no_ranks(width, copies):
    columns = measure(np.exp(gaussian(40, width)))
    assert len(TableScaling.of(columns).with_ranks(columns).ranked) == copies
