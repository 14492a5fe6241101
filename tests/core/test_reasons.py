"""The cell that is blamed for a row's score, and the value that is expected there."""

import numpy as np
import pandas as pd
import pytest

from fastsvdd import DeepSVDD, FastSVDD, KernelDensity, KernelSVDD, sliding_windows
from fastsvdd.core.reasons import top_reasons
from tests.support import gaussian

EVERY_METHOD = pytest.mark.parametrize("method", [FastSVDD, DeepSVDD, KernelSVDD, KernelDensity])


def reasons_for(method, normal, strange, **parameters):
    model = method(random_state=0, standardize=True, **parameters).fit(normal).model_
    return top_reasons(model, model.read(strange).host())[1]


@EVERY_METHOD
def test_each_kind_of_fault_is_blamed_on_its_column(method):
    normal = pd.DataFrame(gaussian(1000, 6), columns=list("abcdef")).assign(kind=["pump", "pump", "fan", "pump"] * 250)
    faults = [{"a": 6.0}, {"b": -1e12}, {"c": np.nan}, {"kind": "valve"}]
    strange = pd.concat([normal[:25].assign(**fault) for fault in faults])
    reasons = reasons_for(method, normal, strange, missing="impute")
    assert [reason.column for reason in reasons] == [name for fault in faults for name in [*fault] * 25]
    assert np.median([abs(reason.expected) for reason in reasons[:75]]) < 0.7


@pytest.mark.parametrize("columns", [20, 64])
def test_two_ordinary_values_that_contradict_each_other_are_found(columns):
    rows, first = np.sign(gaussian(4100, columns)), gaussian(4100, 2, seed=1)
    rows[:, :2] = first[:, :1] + 0.02 * first
    rows[:100, :2] = 0.9, -0.9  # Every other cell lies farther out.
    reasons = reasons_for(FastSVDD, rows[100:], rows[:100])
    assert np.mean([reason.column < 2 for reason in reasons]) > 0.5  # By chance it is a tenth at most.
    assert np.median([abs(reason.value + reason.expected) for reason in reasons]) < 0.3


@EVERY_METHOD
def test_an_expected_value_lies_in_its_columns_range(method):
    rng = np.random.default_rng(0)
    hours = rng.exponential(10, 1000)
    normal = np.column_stack([hours, (1000 * hours + rng.normal(0, 3000, 1000)).clip(0)])
    strange = np.column_stack([np.linspace(-8, 1, 50), np.full(50, 1e6)])
    for reason in reasons_for(method, normal, strange):
        assert reason.column == 1
        assert -1e-6 <= reason.expected <= normal[:, 1].max()


def test_several_wild_cells_are_blamed_before_the_sound_one_that_they_contradict():
    rng = np.random.default_rng(0)
    size = rng.uniform(4, 8.5, 2000)
    normal = np.column_stack([size**3 / 270, *(size + rng.normal(0, 0.05, 2000) for _ in range(3))])
    assert reasons_for(FastSVDD, normal, np.array([[2.25, 0, 0, 0]]))[0].column > 0


def test_a_windows_reason_names_the_step_and_the_channel():
    series = 10 + gaussian(600, 3).astype(float)
    model = FastSVDD(random_state=0).fit(sliding_windows(series, 8)).model_
    window = series[None, :8].copy()
    window[0, 5, 2] = 40
    (cell,), (reason,) = top_reasons(model, window)
    assert (cell, *reason) == (5 * 3 + 2, 2, 40, pytest.approx(10, abs=2))


@EVERY_METHOD
def test_a_column_by_itself_expects_about_its_middle(method):
    reasons = reasons_for(method, 100 + 10 * gaussian(1000, 1), np.array([[200.0], [30.0]]))
    assert [reason.expected for reason in reasons] == pytest.approx([100, 100], abs=2)


def test_a_column_of_categories_without_indicators_expects_an_ordinary_one():
    normal = pd.DataFrame({"x": gaussian(3001, 1)[:, 0], "store": ["a kiosk", *[f"s{at}" for at in range(300)] * 10]})
    number, store = reasons_for(FastSVDD, normal, pd.DataFrame({"x": [6.0, 0.0], "store": ["s7", "new"]}))
    assert (number.column, store.column) == ("x", "store")
    assert store.expected.startswith("s")


def test_a_reason_takes_fewer_scorings_than_the_row_has_cells(monkeypatch):
    rows = gaussian(1100, 4) @ gaussian(4, 20, seed=1) + 0.1 * gaussian(1100, 20, seed=2)
    model, strange, counts = FastSVDD(random_state=0).fit(rows[100:]).model_, rows[:100].copy(), []
    strange[:, 7] -= rows[:, 7].std() * np.sign(strange[:, 7])  # Towards the middle, so that it does not look odd.
    top_reasons(model, strange[:1])
    scores = type(model).scores
    monkeypatch.setattr(type(model), "scores", lambda self, X, device: counts.append(len(X)) or scores(self, X))
    cells, reasons = top_reasons(model, strange)
    assert sum(counts) < strange.size
    assert (cells == 7).mean() > 0.8  # By chance it is a twentieth.
    assert np.median(abs([reason.expected for reason in reasons] - rows[:100, 7])) < 0.15  # The noise is 0.1.


def test_a_total_is_expected_where_its_parts_put_it_however_wide_its_column_is():
    net = np.random.default_rng(0).lognormal(4, 1.2, 4100)
    rows = np.column_stack([net, net / 5, 1.2 * net, gaussian(4100, 2)])
    reasons = reasons_for(FastSVDD, rows[100:], rows[:100] * [1, 1, 10, 1, 1])
    errors = [reason.expected / total - 1 for reason, total in zip(reasons, rows[:, 2], strict=False)]
    assert np.median(np.abs(errors)) < 0.1
