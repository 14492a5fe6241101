"""Which categories get an indicator, and how surprising a rare one is."""

from dataclasses import replace

import numpy as np
import pytest

from fastsvdd.data.encoding import Encoding
from fastsvdd.data.scaling import LinearScaling, TableScaling, measure
from fastsvdd.data.schema import CATEGORY, Field
from tests.support import gaussian, training_of


def encoding_of(counts):
    """For one column whose categories have these counts."""
    training = training_of(np.arange(len(counts), dtype=float).repeat(counts)[:, None])
    field = Field("kind", CATEGORY, "", tuple(map(str, range(len(counts)))))
    return Encoding.learn(replace(training, schema=replace(training.schema, fields=(field,))), np.arange(1), False)


def test_only_the_commonest_categories_with_five_rows_get_an_indicator():
    assert encoding_of([100, 5, 4]).codes.tolist() == [0, 1]
    assert len(encoding_of([100] * 256 + [5] * 44).codes) == 256
    assert len(encoding_of([100] * 257 + [5] * 43).codes) == 0


@pytest.mark.parametrize(("values", "rows"), [(2500, 100), (1000, 30), (270, 30)])
def test_among_equally_likely_categories_only_a_truly_common_or_rare_one_is_singled_out(values, rows):
    encoding = encoding_of([4 * rows, rows // 10, *np.random.default_rng(0).poisson(rows, values)])
    surprises = encoding.surprise(np.arange(values + 2.0)[:, None])
    assert encoding.codes.tolist() == [0]
    assert surprises[1] == 1
    assert surprises[2:].max() < 0.2


def test_categories_with_zipfs_counts_keep_their_indicators():
    encoding = encoding_of(5000 // np.arange(1, 1001))
    assert encoding.codes[:80].tolist() == list(range(80))


@pytest.mark.parametrize(("rows", "surprise"), [(1, 1), (5, 1), (10, 0.5), (100, 0.05), (150, 0)])
def test_a_category_is_an_alarm_at_one_row_in_two_hundred_and_no_surprise_above_a_tenth(rows, surprise):
    assert encoding_of([1000 - rows, rows]).surprise(np.array([[1.0]])).item() == pytest.approx(surprise)


def test_two_categories_lie_about_as_far_apart_as_the_values_of_a_balanced_binary_column():
    scaling = TableScaling.of(measure(gaussian(50, 1)), indicators=3)
    first, second = scaling.prepare(np.array([[0.0, 1, 0, 0], [0, 0, 1, 0]]))[0]
    assert np.linalg.norm(first - second) == pytest.approx(2, rel=0.1)


def test_for_a_kernel_a_surprise_of_one_lies_just_beyond_a_gaussian_columns_range():
    scaling = LinearScaling.learn(training_of(np.column_stack([gaussian(50, 1), np.zeros(50)])), indicators=1)
    assert 3 < scaling.prepare(np.array([[0.0, 1]]))[0][0, 1] < 5


def test_a_new_category_among_common_ones_is_a_thousand_times_an_alarm():
    assert encoding_of([500, 500]).surprise(np.array([[-1.0]])).item() == 1000
