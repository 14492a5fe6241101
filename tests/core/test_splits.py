"""The rows that are held out for a threshold, and those that are left out with them."""

import numpy as np
import pytest

from fastsvdd.core import splits
from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from tests.support import gaussian, training_of


@pytest.mark.parametrize(
    ("count", "rate", "held"),
    [(1000, 0.05, 199), (1000, 0.004, 249), (900, 0.001, 300), (30_000, 0.05, 3999)],
    ids=["a fifth", "what the rate needs", "at most a third", "enough for 200 alarms"],
)
def test_how_many_rows_are_held_out(count, rate, held):
    assert list(map(len, splits.hold_out(training_of(gaussian(count, 2)), rate))) == [count - held, held]


@pytest.mark.parametrize("longest_block", [7, 1000])
@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.parametrize("copies", [1, 2])
def test_folds_cover_every_row_once_and_leave_no_dependent_row_behind(copies, lag, longest_block):
    families = np.tile(np.arange(203), copies)
    dependent = DependentRows(families if copies > 1 else None, 203, lag)
    folds = list(splits.folds(training_of(gaussian(len(families), 1)), dependent, 5, longest_block))
    assert sorted(np.concatenate([held for held, _ in folds])) == list(range(len(families)))
    for held, removed in folds:
        assert np.abs(np.delete(families, removed)[:, None] - families[held]).min() == lag + 1


@pytest.mark.parametrize(("usual", "copies", "is_one_observation"), [(1, 4, True), (1, 6, False), (25, 40, False)])
def test_a_row_with_far_more_copies_than_the_others_is_a_mode(usual, copies, is_one_observation):
    rows = np.random.default_rng(0).permutation(gaussian(100, 3).repeat([copies, *[usual] * 99], axis=0))
    assert find_dependent_rows(training_of(rows)).number == (100 if is_one_observation else 99 + copies)


def test_a_table_of_coarse_rows_that_was_stored_twice_has_copies():
    rows = np.random.default_rng(0).permutation(np.indices((5, 6)).reshape(2, -1).T.repeat(2, axis=0).astype(float))
    assert find_dependent_rows(training_of(rows)).number == 30


@pytest.mark.parametrize(("count", "fits"), [(50_000, 5), (50_001, 2)])
def test_a_large_table_is_judged_in_halves(count, fits):
    assert len(list(splits.cross_fit(training_of(gaussian(count, 1)), lambda rest, held: None))) == fits
