"""The order of a table's columns never matters, and a caller's own code gets them as they were given."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import scale
from torch import nn

from fastsvdd import DeepSVDD, FastSVDD, OneClassSVM
from tests.data.test_frames import payments
from tests.detectors import every_preparing_detector
from tests.support import gaussian

every_network = pytest.mark.parametrize("network", [FastSVDD(random_state=0), DeepSVDD(epochs=3, random_state=0)])


def amounts(count, seed=0):
    """Light and heavy tails, two constants, and four columns that are each set in one row."""
    return np.column_stack(
        [gaussian(count, 3, seed), np.exp(gaussian(count, 2, seed + 1)), np.ones((count, 2)), np.eye(count, 4, -5)]
    )


@every_network
@pytest.mark.parametrize("missing", ["error", "impute"])
def test_an_array_its_frame_and_any_order_of_either_give_the_same_scores(network, missing):
    rows, fresh = amounts(9000), amounts(50, 2)
    order = np.random.default_rng(0).permutation(rows.shape[1])
    if missing == "impute":
        rows[::7, 1] = fresh[::5, 1] = np.nan
    forms = (np.asarray, pd.DataFrame, lambda X: X[:, order], lambda X: pd.DataFrame(X).add_prefix("x").iloc[:, order])
    first, *others = (network.set_params(missing=missing).fit(form(rows)).anomaly_score(form(fresh)) for form in forms)
    for scores in others:
        np.testing.assert_array_equal(scores, first)


@every_preparing_detector
def test_the_order_of_categories_and_gaps_does_not_matter_even_if_they_coincide_in_training(make):
    frame, fresh = payments(300), payments(100, 1)
    frame, fresh = frame.assign(again=frame.kind), fresh.assign(again="rent")
    frame.loc[::9, ["amount", "items"]] = fresh.loc[::4, "amount"] = np.nan
    first, second = (make(missing="impute").fit(frame[order]) for order in (frame.columns, frame.columns[::-1]))
    np.testing.assert_array_equal(first.anomaly_score(fresh), second.anomaly_score(fresh[frame.columns[::-1]]))


@pytest.mark.parametrize("missing", ["error", "impute"])
def test_a_callers_own_code_gets_the_columns_as_given(missing):
    rows = gaussian(200, 6)
    model = DeepSVDD(network=nn.Linear(6, 6, bias=False), epochs=1, false_alarm_rate=None, missing=missing).fit(rows)
    expected = model.network_(torch.from_numpy(scale(rows)).float()).detach()
    np.testing.assert_allclose(model.transform(rows)[:, :-1], expected, atol=1e-4)

    def of_the_first_column(left, right):
        return np.exp(-np.square(left[:, :1] - right[:, 0]))

    model = OneClassSVM(kernel=of_the_first_column, missing=missing).fit(rows)
    assert np.ptp(model.anomaly_score(rows * [0, 1, 1, 1, 1, 1])) < 1e-9


def test_the_fitted_network_takes_the_columns_as_given_after_an_encoding_too():
    rows = gaussian(200, 6)
    model = DeepSVDD(epochs=2, false_alarm_rate=None, missing="impute", random_state=0).fit(rows)
    outputs = model.network_(torch.from_numpy(np.pad(scale(rows), ((0, 0), (0, 1)))).float()).detach()
    np.testing.assert_allclose(outputs, model.transform(rows)[:, :-1], atol=1e-3)
