"""False alarms on fresh normal rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import fastsvdd
from fastsvdd.core import calibration
from tests.detectors import DETECTORS, every_detector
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
    "one to ten copies": lambda seed: (rng := np.random.default_rng(seed)).permutation(
        gaussian(800, 12, seed).round(2).repeat(rng.integers(1, 11, 800), axis=0)
    ),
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
def test_a_table_that_is_sorted_by_class_keeps_its_rate_and_recall(make):
    centers = gaussian(21, 32, 7)
    rows, new_class = (
        centers[:20].repeat(100, axis=0) + 0.5 * gaussian(2000, 32),
        centers[20] + 0.5 * gaussian(500, 32, 2),
    )
    model, shuffled = make().fit(rows), make().fit(np.random.default_rng(0).permutation(rows))
    assert 0.025 < model.is_anomaly(centers[:20].repeat(200, axis=0) + 0.5 * gaussian(4000, 32, 1)).mean() < 0.08
    assert model.is_anomaly(new_class).mean() > shuffled.is_anomaly(new_class).mean() - 0.1


@every_detector
def test_the_rate_holds_with_fewer_rows_than_columns(make):
    models, fresh = [make().fit(gaussian(100, 150, seed)) for seed in range(4)], gaussian(500, 150, 99)
    assert 0.01 < np.mean([model.is_anomaly(fresh).mean() for model in models]) < 0.1
    assert np.mean([model.is_anomaly(1.5 * fresh).mean() for model in models]) > 0.8


@every_detector
def test_calibrate_sets_the_order_statistic_without_refitting(make):
    model = make().fit(gaussian(300, 12))
    scores = model.anomaly_score(FRESH[:999])
    assert model.calibrate(FRESH[:999], false_alarm_rate=0.01) is model
    assert np.array_equal(model.anomaly_score(FRESH[:999]), scores)
    assert model.is_anomaly(FRESH[:999]).sum() == 9
    assert model.threshold_ == pytest.approx(np.sort(scores)[-10], rel=1e-3)


@every_detector
def test_calibrate_without_rows_takes_a_new_rate_from_the_scores_held(make):
    model = make().fit(gaussian(1000, 12))
    chances = model.p_value(FRESH)
    assert model.calibrate(false_alarm_rate=0.2).false_alarm_rate_ == 0.2
    assert np.array_equal(model.is_anomaly(FRESH), chances <= 0.2)
    with pytest.raises(ValueError, match="at least 9999 rows"):
        model.calibrate(false_alarm_rate=1e-4)


@every_detector
def test_the_training_rows_cannot_calibrate_in_any_order_or_after_loading(make, tmp_path):
    rows = gaussian(300, 10)
    make().fit(rows).save(tmp_path / "model")
    model = fastsvdd.load(tmp_path / "model")
    for form in (rows, rows[::-1], rows.astype(np.float32), pd.DataFrame(rows)):
        with pytest.raises(ValueError, match=r"training rows.*calibrate\(false_alarm_rate=...\)"):
            model.calibrate(form, 0.01)
    assert model.calibrate(np.random.default_rng(0).permuted(rows, axis=0), 0.01).false_alarm_rate_ == 0.01


def customers(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(400).repeat(5))
    return rng.normal(size=(400, 8))[labels] + 0.1 * rng.normal(size=(2000, 8)), labels


@every_detector
def test_with_groups_the_rate_holds_for_new_groups(make):
    forms = (
        lambda labels: labels,
        lambda labels: pd.Series(labels).map("customer {}".format),
        lambda labels: [*labels],
    )
    models = [make().fit(customers(seed)[0], groups=form(customers(seed)[1])) for seed, form in enumerate(forms)]
    assert 0.025 < np.mean([model.is_anomaly(gaussian(3000, 8, 9)).mean() for model in models]) < 0.075


@pytest.mark.parametrize(("groups", "message"), [([1, 2], r"shape \(50,\)"), (["one"] * 50, "at least 2 different")])
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        fastsvdd.FastSVDD().fit(gaussian(50, 2), groups=groups)


@pytest.mark.parametrize("name", ["fast", "kernel-svdd", "kernel-density"])
@pytest.mark.parametrize(
    ("draw", "patterns"),
    [(lambda rng, count: rng.integers(0, 10, (count, 6)), 600), (lambda rng, count: rng.normal(size=(count, 6)), 45)],
    ids=["whole numbers", "few rows"],
)
def test_copies_are_found_among_whole_numbers_and_few_rows(name, draw, patterns):
    rng = np.random.default_rng(0)
    rows = rng.permutation(draw(rng, patterns).repeat(rng.integers(1, 11, patterns), axis=0))
    # A threshold from 45 observations is rough. If the copies were missed, most new rows would be flagged.
    assert DETECTORS[name]().fit(rows).is_anomaly(draw(rng, 2000)).mean() < (0.09 if patterns > 99 else 0.3)


@pytest.mark.parametrize("kind", [fastsvdd.KernelSVDD, fastsvdd.KernelDensity])
def test_the_rate_holds_for_few_sparse_rows(kind):
    tables = [
        sparse.random_array((count, 200), density=0.05, random_state=np.random.default_rng(seed))
        for seed, count in enumerate([2000, *[150] * 5])
    ]
    assert 0.02 < np.mean([kind(random_state=0).fit(rows).is_anomaly(tables[0]).mean() for rows in tables[1:]]) < 0.09


def test_too_few_groups_for_the_rate_are_reported():
    with pytest.warns(UserWarning, match="needs 19 groups, and there are 8"):
        fastsvdd.KernelDensity().fit(gaussian(400, 2), groups=np.arange(400) % 8)


def test_one_wild_row_does_not_widen_the_default_kernel():
    rows = gaussian(500, 2)
    rows[5, 0] = 99_999
    for seed in range(10):
        model = fastsvdd.KernelSVDD(false_alarm_rate=0.01, random_state=seed).fit(rows)
        assert model.model_.scorer.kernel.function.gamma == pytest.approx(5 / 2, rel=0.1)


@every_detector
def test_ties_by_chance_are_not_taken_for_copies(make):
    def rainfall(days, seed):
        rng = np.random.default_rng(seed)
        return ((rng.random(days) > 0.7) * rng.gamma(0.8, 6, days)).round(1)[:, None]

    models = (make(false_alarm_rate=0.01).fit(rainfall(3000, seed)) for seed in range(5))
    assert all(0.003 <= model.is_anomaly(rainfall(20_000, 99)).mean() <= 0.02 for model in models)


@pytest.mark.parametrize("name", [name for name in DETECTORS if name != "one-class-svm"])
def test_fit_predict_judges_each_row_by_a_model_that_has_not_seen_it(name):
    rows, model = gaussian(300, 10), DETECTORS[name]()
    rows[7] = 5
    labels = model.fit_predict(rows)
    assert labels[7] == -1
    assert 0.02 < (labels == -1).mean() < 0.1
    assert np.array_equal(model.p_value(rows), DETECTORS[name]().fit(rows).p_value(rows))


@pytest.mark.parametrize("kind", [fastsvdd.FastSVDD, fastsvdd.KernelSVDD, fastsvdd.OneClassSVM])
def test_at_the_methods_own_boundary_fit_predict_is_fit_and_predict(kind):
    rows, model = gaussian(300, 4), kind(nu=0.1, false_alarm_rate=None, random_state=0)
    assert np.array_equal(model.fit_predict(rows), model.predict(rows))
    assert (model.predict(3 * rows) == -1).mean() > 0.8
    assert (model.predict(rows) == -1).sum() <= 30


def test_fit_predict_takes_groups_and_weights():
    rows, labels = customers(0)
    rows[3], weights = 50, np.arange(2000) % 4 != 3
    flagged = fastsvdd.KernelDensity(random_state=0).fit_predict(rows, sample_weight=weights, groups=labels) == -1
    assert flagged[3]
    with pytest.raises(TypeError, match="sample_weight"):
        fastsvdd.FastSVDD().fit_predict(rows, sample_weight=weights)
    assert 0.02 < flagged[weights].mean() < 0.09


def test_the_default_kernel_is_wide_enough_to_flag_rows_in_a_heavy_tail():
    rows, fresh = (np.exp(1.5 * gaussian(count, 3, count)) for count in (2000, 10_000))
    assert 0.004 < fastsvdd.KernelSVDD(false_alarm_rate=0.01, random_state=0).fit(rows).is_anomaly(fresh).mean() < 0.02
    with pytest.warns(UserWarning, match="may flag nothing"):
        fastsvdd.KernelSVDD(gamma=100, false_alarm_rate=0.01).fit(rows)


@every_detector
def test_too_few_rows_warn_at_fit_and_fail_at_calibrate(make):
    with pytest.warns(UserWarning, match="needs 99 calibration scores"):
        model = make(false_alarm_rate=0.01).fit(gaussian(40, 12))
    assert np.isfinite(model.threshold_)
    with pytest.raises(ValueError, match="at least 99 rows"):
        model.calibrate(FRESH[:98])


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_share_the_boundary_are_not_flagged_together(seed):
    """With a few dozen distinct rows, a quarter of the table lies on a one-class SVM's boundary."""
    rng = np.random.default_rng(seed)
    rows, fresh = np.split(rng.normal(size=(30, 6))[rng.integers(30, size=1500)], [500])
    assert fastsvdd.OneClassSVM(nu=0.1, false_alarm_rate=0.05, random_state=0).fit(rows).is_anomaly(fresh).mean() < 0.1


@pytest.mark.parametrize(("count", "times", "is_set_aside"), [(21, 11, True), (21, 9, False), (19, 1000, False)])
def test_among_twenty_scores_one_that_is_ten_times_as_far_out_is_no_threshold(count, times, is_set_aside):
    others = np.linspace(-1, 1, count)[:-1]
    threshold = calibration.Calibration.of(np.append(others, times * others[-1]), 0.05).threshold
    assert threshold == others[-1] * (1 if is_set_aside else times)
