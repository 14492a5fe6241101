"""What the pictures show."""

import numpy as np
import pandas as pd
import pytest

import fastsvdd
from fastsvdd import plot
from tests.support import gaussian, moved

Figure = pytest.importorskip("matplotlib.figure").Figure
ROWS = gaussian(300, 2)


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def test_scores_are_drawn_over_a_frames_dates(ax):
    frame = pd.DataFrame(ROWS, index=pd.date_range("2024", periods=300))
    model = fastsvdd.FastSVDD(32, random_state=0).fit(frame)
    _, anomalies, threshold = plot.scores(model, frame, ax=ax).lines
    assert np.array_equal(anomalies.get_xdata(), frame.index[model.is_anomaly(frame)])
    assert threshold.get_ydata()[0] == model.threshold_


def test_a_long_series_loses_no_alarm(ax):
    values = np.zeros(1_000_003)
    values[[17, 999_999]] = 5, np.inf
    assert plot.draw_scores(values, 1, None, ax).lines[1].get_xdata().tolist() == [17, 999_999]


def test_a_boundary_rings_the_support_vectors(ax):
    model = fastsvdd.KernelSVDD(false_alarm_rate=None).fit(ROWS)
    assert np.array_equal(plot.boundary(model, ROWS, ax=ax).collections[-1].get_offsets(), model.support_vectors_)
    with pytest.raises(ValueError, match="two numeric columns"):
        plot.boundary(model.fit(gaussian(50, 3)), gaussian(50, 3))


def test_the_loss_curve(ax):
    model = fastsvdd.DeepSVDD(epochs=4).fit(ROWS)
    assert np.array_equal(plot.loss_curve(model, ax=ax).lines[0].get_ydata(), model.loss_curve_)


def test_a_tables_top_bar_is_the_moved_column_and_names_stay_text(ax):
    names = ["$\\broken$", "b"]
    model = fastsvdd.FastSVDD(32).fit(pd.DataFrame(ROWS, columns=names))
    plot.explanation(model, pd.DataFrame(moved(ROWS, 0, 9), columns=names), 3, ax=ax)
    assert ax.get_yticklabels()[-1].get_text() == names[0]


@pytest.mark.parametrize(("shape", "drawn"), [((10, 3), (3, 10)), ((3, 9, 12), (9, 12))])
def test_heat_maps(ax, shape, drawn):
    rows = np.random.default_rng(0).random((60, *shape))
    heat = plot.explanation(fastsvdd.FastSVDD(32).fit(rows), rows, ax=ax).images[-1].get_array()
    assert (heat.shape, heat.sum()) == (drawn, pytest.approx(100))


def test_the_explanation_shows_the_value_and_the_expected_one(ax):
    frame = pd.DataFrame({"a": 100 + ROWS[:, 0], "b": ROWS[:, 1], "kind": "pump"})
    model = fastsvdd.FastSVDD(32, random_state=0).fit(frame)
    assert plot.explanation(model, frame.assign(kind="fan"), ax=ax).texts[-1].get_text() == "fan, expected pump"
    text = plot.explanation(model, frame.assign(a=150.0), ax=ax).texts[-1].get_text()
    assert float(text.removeprefix("150.0, expected about ")) == pytest.approx(100, abs=1.5)


@pytest.mark.parametrize(("low", "far"), [(0, 50), (0, 1e30), (-50, 1e4), (1000, 1e300)])
def test_the_threshold_stays_readable_beside_a_far_score_and_labels_get_rings(ax, low, far):
    values = np.append(np.linspace(low, low + 1, 99), far)
    rings = plot.draw_scores(values, low + 1, None, ax, np.arange(100) % 50 == 49).lines[3]
    assert rings.get_xdata().tolist() == [49, 99]
    height = (ax.transData + ax.transAxes.inverted()).transform([[0, low], [0, low + 1], [0, far]])[:, 1]
    assert 0 < height[0] < 0.25 < height[1] < height[2] < 1


def test_a_wide_tables_explanation_shows_the_largest_shares_and_values_for_the_long_bars(ax):
    rows = gaussian(200, 20)
    model = fastsvdd.KernelDensity(random_state=0).fit(rows)
    plot.explanation(model, np.array([[9.0, 4] + [0] * 18]), ax=ax)
    assert [bool(text.get_text()) for text in ax.texts] == [False] * 13 + [True] * 2


@pytest.mark.parametrize(("highest", "scale"), [(3.5, "linear"), (5, "function")])
def test_the_axis_is_shortened_once_normal_scores_would_get_under_a_quarter_of_it(ax, highest, scale):
    assert plot.draw_scores(np.array([0, 0.5, highest]), 1, None, ax).get_yscale() == scale
