"""The rules that docs/series.md states, each checked on both sides of its edge."""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import fastsvdd
from fastsvdd.core.calibration import Calibration
from fastsvdd.data.rows import Times
from fastsvdd.data.schema import Field, Schema
from fastsvdd.methods.series.cycles import DAY, HOUR, Job, learn_season
from fastsvdd.methods.series.incidents import ANOMALY, OpenIncident, inside_scores
from fastsvdd.methods.series.learning import _has_heavy_tails, relations, surprise
from fastsvdd.methods.series.steps import Clock, Signals
from tests.series_logs import log, missing, noise


def one_channel(rows, seed=0, **options):
    return log(rows, seed, **options)[["timestamp", "noise"]]


@pytest.fixture(scope="module")
def model():
    return fastsvdd.SeriesDetector().fit(one_channel(500))


@pytest.mark.parametrize(("quiet_rows", "are_joined"), [(63, True), (64, False)])
def test_alarms_are_one_incident_until_64_quiet_rows_part_them(model, quiet_rows, are_joined):
    assert inside_scores(np.r_[9, np.ones(quiet_rows), 9], model.model_.scorer.paging.quiet_rows)[1] == (
        9 if are_joined else 1
    )


@pytest.mark.parametrize(("interval", "warns"), [("30s", True), ("45s", False), ("90s", False), ("2min", True)])
def test_a_doubled_or_halved_rate_of_rows_gets_a_warning(model, interval, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.alarm_score(one_channel(100, freq=interval))
    assert any("as far apart" in str(each.message) for each in caught) == warns


@pytest.mark.parametrize(("deviations", "is_scored"), [(2, False), (5, True)])
def test_a_second_row_for_one_time_is_scored_only_if_it_differs(model, deviations, is_scored):
    frame = one_channel(200, 1)
    frame.loc[100, "noise"] = 0
    scores = model.anomaly_score(pd.concat([frame[:101], frame[100:101].assign(noise=deviations), frame[101:]]))
    assert (scores[101] != scores[100]) == is_scored


@pytest.mark.parametrize(("lost", "incidents"), [(6, 0), (7, 1)])
def test_up_to_six_lost_rows_or_empty_cells_are_bridged(model, lost, incidents):
    frame = one_channel(200, 1)
    is_lost = frame.index.isin(range(100, 100 + lost))
    assert len(missing(model.incidents(frame[~is_lost]))) == incidents
    assert len(missing(model.incidents(frame.assign(noise=frame.noise.mask(is_lost))))) == incidents


def test_a_channel_with_many_gaps_in_training_may_have_three_times_their_length():
    values = noise(600)
    values[np.arange(600) % 60 >= 50] = np.nan
    model = fastsvdd.SeriesDetector().fit(values)
    counts = [len(missing(model.incidents(np.r_[noise(50), [np.nan] * gap, noise(50)]))) for gap in (30, 31)]
    assert counts == [0, 1]


def test_a_hole_among_uneven_times_is_a_few_times_longer_than_trainings_long_intervals():
    clock = Clock.learn([Times(np.cumsum(np.random.default_rng(0).exponential(1, 20_000)), None, False, None)])
    assert not clock.is_regular
    # An exponential interval passes 12 once in 160,000 rows.
    assert 12 < clock.longest_interval < 16


def test_a_window_ranks_and_alarms_only_if_training_holds_it_often_enough():
    views = fastsvdd.SeriesDetector().fit(noise(14 * 64)).model_.scorer.views.views
    assert max(view.window for view in views) == 256
    assert max(view.window for view in views if view.weight) == 64


@pytest.mark.parametrize(
    ("blame", "named"),
    [([4, 3, 2], ["a", "b"]), ([100, 8, 5], ["a", "b"]), ([1.2, 0.9, 0.1], ["a"]), ([1.4, 1.1, 0.1], ["a", "b"])],
)
def test_a_channel_is_named_if_it_is_nearly_the_worst_or_clearly_in_alarm(model, blame, named):
    schema = Schema(has_header=True).with_fields(map(Field, "abc"))
    three = SimpleNamespace(scorer=model.model_.scorer, schema=schema, calibration=Calibration(2))
    ongoing = OpenIncident(ANOMALY, (0, None), 0, dict(enumerate(blame)))
    assert ongoing.report(three, None).channels == named


def test_a_surprise_is_the_error_of_an_autoregression_on_seven_changes():
    changes = noise(5000)
    for step in range(7, len(changes)):
        changes[step] += 0.8 * changes[step - 7]
    weights = [term.weight for term in surprise(np.cumsum(changes), 0, 8)]
    assert weights == pytest.approx([1, -1, 0, 0, 0, 0, 0, -0.8, 0.8], abs=0.05)


@pytest.mark.parametrize(("unexplained", "is_found"), [(0.4, True), (0.6, False)])
def test_a_relation_must_explain_half_of_a_channel(unexplained, is_found):
    cause, own = noise(2, 4000)
    effect = np.sqrt(1 - unexplained) * cause + np.sqrt(unexplained) * own
    assert (1 in relations(np.column_stack([cause, effect]))) == is_found


def test_a_relation_takes_up_to_four_partners_that_each_add_to_it():
    parts = noise(4000, 6)
    total = parts.sum(axis=1) / np.sqrt(6)  # Each part explains a sixth.
    assert len(relations(np.column_stack([total, parts]))[0]) == 1 + 4


@pytest.mark.parametrize(("unexplained", "is_found"), [(0.4, True), (0.8, False)])
def test_a_season_must_explain_much_of_the_days_that_it_has_not_seen(unexplained, is_found):
    times = np.arange(24 * 40) * HOUR
    cycle = np.sqrt(2 * (1 - unexplained)) * np.sin(2 * np.pi * times / DAY)
    assert (learn_season(0, cycle + np.sqrt(unexplained) * noise(len(times)), times, HOUR) is not None) == is_found


def test_only_the_sixteen_commonest_states_get_signals():
    codes = np.arange(40.0).repeat(np.arange(40, 0, -1))[:, None]
    assert Signals.learn({"": codes}, {0: [str(code) for code in range(40)]}).state_of[:-1].tolist() == [*range(16)]


@pytest.mark.parametrize("rows", [900, 1100])
def test_after_a_thousand_rows_a_record_pages_about_a_third_of_the_range_beyond_it(rows):
    model = fastsvdd.SeriesDetector().fit(noise(rows))
    records = [view for view in model.model_.scorer.views.views if view.kind == "record"]
    assert [model.threshold_ / (2 * view.slack) for view in records] == [pytest.approx(1 / 3, abs=0.1)] * (rows > 1000)


def test_tails_are_heavy_only_if_large_errors_are_spread_evenly():
    heavy = np.random.default_rng(0).standard_t(3, 20_000)
    bursts = noise(20_000) * np.where(np.arange(20_000) % 2000 < 100, 10, 1)
    assert [*map(_has_heavy_tails, (heavy, noise(20_000), bursts))] == [True, False, False]


def test_among_more_signals_each_gets_fewer_centres():
    def most_centers(channels):
        views = fastsvdd.SeriesDetector().fit(noise(600, channels)).model_.scorer.views.views
        return max(len(view.centers) for view in views if view.kind == "texture")

    assert most_centers(5) <= 256 < most_centers(4)


def test_no_gap_of_over_64_steps_is_bridged():
    values = np.where(np.arange(3000) % 300 < 200, noise(3000), np.nan)
    assert fastsvdd.SeriesDetector().fit(values).model_.scorer.views.longest_bridge == 64


@pytest.mark.parametrize(("value", "is_sentinel"), [(-20, False), (-50, True)])
def test_a_sentinel_lies_ten_times_as_far_out_as_any_other_value(value, is_sentinel):
    values = noise(3000).clip(-3, 3)
    values[::300] = value
    assert bool(fastsvdd.SeriesDetector().fit(values).model_.scorer.sentinels) == is_sentinel


@pytest.mark.parametrize(("days", "is_found"), [(1.5, False), (2, True)])
def test_a_season_needs_another_day_for_nearly_all_rows(days, is_found):
    times = np.arange(24 * days) * HOUR
    assert (learn_season(0, np.sin(2 * np.pi * times / DAY), times, HOUR) is not None) == is_found


@pytest.mark.parametrize(("size", "is_hidden"), [(80, True), (120, False)])
def test_a_job_may_run_half_as_large_again_as_in_training(size, is_hidden):
    minutes = np.arange(8 * 1440)
    runs = minutes % 1440 == 360
    job = Job.learn("", 0, noise(len(minutes)) + 60 * runs, minutes * HOUR / 60)
    rows = (noise(len(minutes), seed=1) + size * runs)[:, None]
    job.hide(rows, minutes * HOUR / 60)
    assert np.isnan(rows[runs]).all() == is_hidden
