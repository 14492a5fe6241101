"""False alarms on fresh normal rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastsvdd.thresholds import calibration
from tests.detectors import every_detector
from tests.support import autocorrelated, gaussian, moved

FRESH = gaussian(4000, 12, seed=99)


@given(st.integers(1, 300), st.integers(1, 99))
def test_the_threshold_passes_the_allowed_number_of_ranks(count, percent):
    scores = np.arange(float(count))
    fresh = np.arange(count + 1) - 0.5  # One in each of the equally likely gaps.
    allowed = percent * (count + 1) // 100
    assert (fresh > calibration.Calibration.of(scores, percent / 100).threshold).sum() == max(1, allowed)
    assert (count >= calibration.scores_needed(percent / 100)) == (allowed >= 1)


def test_p_values_count_ties_as_larger():
    assert calibration.Calibration.of(np.array([1.0, 2, 2, 3]), 0.5).p_values(np.array([0, 2, 3, 4])).tolist() == [
        1,
        0.8,
        0.4,
        0.2,
    ]


TABLES = {
    "independent": lambda seed: gaussian(2000, 12, seed),
    "every row twice": lambda seed: np.tile(gaussian(1500, 12, seed), (2, 1)),
    "every row ten times": lambda seed: gaussian(1000, 12, seed).repeat(10, axis=0),
    "autocorrelated": lambda seed: autocorrelated(4000, 12, seed),
    "sorted": lambda seed: (rows := gaussian(2000, 12, seed))[rows[:, 0].argsort()],
}


@every_detector
@pytest.mark.parametrize("table", TABLES)
def test_about_the_rate_asked_for_is_flagged(make, table):
    models = [make(random_state=seed).fit(TABLES[table](seed)) for seed in range(3)]
    assert 0.02 < np.mean([model.is_anomaly(FRESH).mean() for model in models]) < 0.075


@every_detector
def test_sorting_a_table_keeps_its_recall(make):
    shuffled, ordered = (make().fit(TABLES[table](0)) for table in ("independent", "sorted"))
    anomalies = moved(FRESH, 0, 5)
    assert ordered.is_anomaly(anomalies).mean() > shuffled.is_anomaly(anomalies).mean() - 0.15


@every_detector
def test_the_rate_holds_with_fewer_rows_than_columns(make):
    rates = [make().fit(gaussian(120, 300, seed)).is_anomaly(gaussian(300, 300, 99)).mean() for seed in range(6)]
    assert np.mean(rates) < 0.09


@every_detector
def test_calibrate_sets_the_order_statistic_without_refitting(make):
    model = make().fit(gaussian(300, 12))
    scores = model.anomaly_score(FRESH[:999])
    assert model.calibrate(FRESH[:999], false_alarm_rate=0.01) is model
    assert np.array_equal(model.anomaly_score(FRESH[:999]), scores)
    assert model.is_anomaly(FRESH[:999]).sum() == 9
    assert model.threshold_ == pytest.approx(np.sort(scores)[-10], rel=1e-3)


@every_detector
def test_too_few_rows_warn_at_fit_and_fail_at_calibrate(make):
    with pytest.warns(UserWarning, match="needs 99 calibration scores"):
        model = make(false_alarm_rate=0.01).fit(gaussian(40, 12))
    assert np.isfinite(model.threshold_)
    with pytest.raises(ValueError, match="at least 99 rows"):
        model.calibrate(FRESH[:98])
