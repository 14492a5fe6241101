"""FastSVDD.partial_fit."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

import fastsvdd
from tests.support import autocorrelated, gaussian, moved

MIXING = np.eye(6) + 0.7 * np.eye(6, k=1)
ROWS, FRESH = gaussian(9000, 6) @ MIXING, gaussian(4000, 6, 1) @ MIXING
FAULTS = moved(FRESH, 3, 3)


def new(**settings):
    return fastsvdd.FastSVDD(random_state=0, **settings)


def streamed(model, rows, size):
    for start in range(0, len(rows), size):
        model.partial_fit(rows[start : start + size])
    return model


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:A false alarm rate")
@pytest.mark.parametrize(("size", "nu"), [(1, 0), (370, 0), (370, 0.1), (2500, 0), (2500, 0.1), (9000, 0)])
def test_chunks_of_any_size_give_a_single_fits_recall_and_false_alarms(size, nu, monkeypatch):
    # Both models get the same random features, which would otherwise differ as those of two seeds do.
    monkeypatch.setattr("fastsvdd.data.preparation.order_by_contents", lambda training: np.arange(6))
    whole, model = new(nu=nu).fit(ROWS), streamed(new(nu=nu), ROWS, size)
    assert 0.035 < model.is_anomaly(FRESH).mean() < 0.065
    assert model.is_anomaly(FAULTS).mean() > whole.is_anomaly(FAULTS).mean() - 0.03


def test_a_saved_fit_continues_and_its_threshold_follows(tmp_path):
    new().fit(ROWS[:150]).save(tmp_path / "model")
    model = streamed(fastsvdd.load(tmp_path / "model"), ROWS[150:5003], 211)
    model.partial_fit(ROWS[5003:5005]).save(tmp_path / "model")
    model, twin = (streamed(each, ROWS[5005:], 500) for each in (model, fastsvdd.load(tmp_path / "model")))
    assert np.array_equal(model.p_value(FRESH), twin.p_value(FRESH))
    assert 0.035 < model.is_anomaly(FRESH).mean() < 0.065
    assert model.is_anomaly(FAULTS).mean() > new().fit(ROWS).is_anomaly(FAULTS).mean() - 0.05


def test_scores_hardly_depend_on_the_chunks():
    first, second = (streamed(new().fit(ROWS[:1000]), ROWS[1000:], size) for size in (8000, 400))
    assert np.quantile(np.abs(np.log(first.anomaly_score(FRESH) / second.anomaly_score(FRESH))), 0.95) < 0.03


def test_only_a_stream_keeps_rows_and_their_number_is_bounded():
    assert len(new().fit(ROWS).model_.scorer.stream.sample.rows) == 0
    assert len(streamed(new(), np.tile(ROWS, (4, 1)), 6000).model_.scorer.stream.sample.rows) == 4096


def test_an_idle_start_does_not_blind_the_model():
    for idle in (50, 5000):
        with pytest.warns(UserWarning, match="shifted"):
            model = streamed(new().partial_fit(1e-3 * ROWS[:idle]), np.concatenate([ROWS, -ROWS]), 1000)
        assert model.is_anomaly(FAULTS).mean() > new().fit(ROWS).is_anomaly(FAULTS).mean() - 0.08


def test_half_life_forgets_an_old_level():
    rows = np.concatenate([moved(gaussian(5000, 6, 2) @ MIXING, 3, 3), ROWS])
    assert streamed(new(), rows, 500).is_anomaly(FAULTS).mean() < 0.15
    for model in (streamed(new(half_life=700), rows, 500), new(half_life=700).fit(rows)):
        assert model.is_anomaly(FAULTS).mean() > 0.75
        assert 0.025 < model.is_anomaly(FRESH).mean() < 0.075


def test_an_autocorrelated_stream_keeps_its_rate():
    model = streamed(new(), autocorrelated(20_000, 6), 2000)
    assert 0.025 < model.is_anomaly(gaussian(4000, 6, 1)).mean() < 0.08


def test_the_rate_of_an_earlier_calibrate_stays():
    model = new().fit(ROWS[:3000]).calibrate(ROWS[3000:4000], false_alarm_rate=0.2).partial_fit(ROWS[4000:])
    assert 0.17 < model.is_anomaly(FRESH).mean() < 0.23


@pytest.mark.filterwarnings("ignore:The stream has")
def test_a_category_that_first_comes_in_a_later_chunk_is_learned():
    frame = pd.DataFrame({"x": ROWS[:2000, 0], "kind": np.where(ROWS[:2000, 1] > 0, "b", "c")})
    frame.loc[:99, "kind"] = "c"
    flagged = streamed(new(), frame, 100).is_anomaly(pd.DataFrame({"x": [0.0] * 3, "kind": ["a", "b", "c"]}))
    assert flagged.tolist() == [True, False, False]


def test_a_bad_chunk_changes_nothing():
    model = new().partial_fit(ROWS[:500])
    before = model.p_value(FRESH)
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(moved(ROWS, 1, np.nan))
    assert np.array_equal(model.p_value(FRESH), before)


def test_an_empty_chunk_changes_nothing():
    model = new().partial_fit(ROWS[:500])
    assert np.array_equal(model.p_value(FRESH), model.partial_fit(ROWS[:0]).p_value(FRESH))


@pytest.mark.filterwarnings("error")
def test_steady_heavy_tails_do_not_outgrow_the_scaling():
    assert streamed(new(), np.exp(2 * gaussian(30_000, 20)), 3000).model_.scorer.moments.weight > 29_900


@pytest.mark.heavy
def test_a_rare_new_category_does_not_blind_the_threshold():
    frame = pd.DataFrame(gaussian(40_000, 6) @ MIXING).add_prefix("x").assign(kind="old")
    frame.loc[22_000::25, "kind"] = "new"
    with pytest.warns(UserWarning, match="shifted"):
        model = streamed(new(false_alarm_rate=0.01), frame, 1000)
    assert model.threshold_ < 4 * new(false_alarm_rate=0.01).fit(frame).threshold_


def test_a_stream_gets_the_warnings_of_a_fit():
    with pytest.warns(UserWarning, match="only counts upward"):
        new().partial_fit(np.column_stack([ROWS[:300], np.arange(300)]))
    with pytest.warns(UserWarning, match="needs 999 calibration scores"):
        new(false_alarm_rate=0.001).partial_fit(ROWS[:100])


def test_a_loaded_stream_keeps_its_backbones_weights(tmp_path):
    model = new(backbone=torch.nn.Linear(6, 9)).partial_fit(ROWS[:300])
    model.save(tmp_path / "model")
    loaded = fastsvdd.load(tmp_path / "model", backbone=torch.nn.Linear(6, 9))
    assert np.array_equal(*(each.partial_fit(ROWS[300:600]).anomaly_score(FRESH) for each in (model, loaded)))


@pytest.mark.heavy
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", [gaussian, lambda *size: np.exp(gaussian(*size)), autocorrelated])
def test_the_rate_of_a_long_steady_stream_does_not_creep(draw):
    model = streamed(new(false_alarm_rate=0.01, half_life=5000), draw(120_000, 6, 0), 4000)
    assert 0.007 < model.is_anomaly(draw(60_000, 6, 1)).mean() < 0.014


def with_faults(rows, where):
    rows = rows.copy()
    rows[where, 2] += 6
    return rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
@pytest.mark.parametrize("where", [np.s_[::50], np.r_[300:700, 9000:9400]], ids=["lone", "bursts"])
def test_lone_faults_and_short_bursts_are_not_learned(where, start):
    model = getattr(new(false_alarm_rate=0.01), start)(gaussian(2000, 6, 2))
    streamed(model, with_faults(gaussian(16_000, 6), where), 1000)
    assert model.is_anomaly(with_faults(gaussian(500, 6, 3), slice(None))).mean() > 0.95
    assert 0.004 < model.is_anomaly(gaussian(10_000, 6, 4)).mean() < 0.015


@pytest.mark.parametrize("size", [500, 12_000])
@pytest.mark.parametrize("shift", [6, 100])
def test_a_lasting_shift_is_learned_with_a_warning(shift, size):
    model, fresh = new().fit(gaussian(8000, 6, 2)), moved(gaussian(3000, 6, 3), 2, shift)
    with pytest.warns(UserWarning, match="has shifted"):
        streamed(model, moved(gaussian(12_000, 6), 2, shift), size)
    assert 0.02 < model.is_anomaly(fresh).mean() < 0.09
    assert model.is_anomaly(moved(fresh, 0, 7)).mean() > 0.95


def test_a_burst_is_remembered_in_the_file(tmp_path):
    new().fit(ROWS[:2000]).partial_fit(moved(ROWS[:700], 0, 30)).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="has shifted"):
        fastsvdd.load(tmp_path / "model").partial_fit(moved(ROWS[700:1400], 0, 30))


def test_what_a_stream_cannot_go_on_with_is_refused():
    with pytest.raises(ValueError, match="width has changed"):
        new().fit(ROWS[:99]).set_params(width=9).partial_fit(ROWS)
    with pytest.raises(ValueError, match="cannot leave groups out"):
        new().fit(ROWS[:99], groups=np.arange(99) // 3).partial_fit(ROWS)


@pytest.mark.parametrize("change", [{"kind": "new"}, {"x1": np.nan}, {"x1": 9.0}], ids=str)
def test_a_change_after_a_fit_does_not_make_the_model_forget_the_fit(change):
    def shifts(count, seed, night):
        return pd.DataFrame(moved(gaussian(count, 4, seed), 0, 8 * night)).add_prefix("x").assign(kind="old")

    model, day = new(missing="impute").fit(pd.concat([shifts(4000, 0, 0), shifts(4000, 1, 1)])), shifts(6000, 2, 0)
    changed = day.index % (1 if "x1" in change else 20) == 0
    day[changed] = day[changed].assign(**change)
    with pytest.warns(UserWarning, match="has shifted"):
        streamed(model, day, 1000)
    assert model.is_anomaly(shifts(1000, 3, 1)).mean() < 0.15
    for known in (shifts(1000, 3, 1), shifts(1000, 4, 0).assign(**change)):
        assert np.median(model.anomaly_score(known)) < 3 * model.threshold_
    assert model.anomaly_score(shifts(1000, 4, 0).assign(x2=8.0)).min() > 30 * model.threshold_


def test_a_stream_without_a_rate_does_not_learn_lone_faults():
    model = new(false_alarm_rate=None).partial_fit(gaussian(1000, 4, 2))
    streamed(model, moved(gaussian(6000, 4), 0, 9 * (np.arange(6000) % 200 == 0)), 1000)
    assert model.is_anomaly(moved(gaussian(300, 4, 1), 0, 9)).mean() > 0.95


def test_a_warm_up_keeps_a_larger_calibration_and_a_new_rate_applies():
    model = new().partial_fit(ROWS[:200]).calibrate(FRESH, 0.001).partial_fit(ROWS[200:240])
    assert len(model.model_.calibration.scores) == len(FRESH)
    assert model.set_params(false_alarm_rate=0.1).partial_fit(ROWS[240:]).false_alarm_rate_ == 0.1


def site(number, count, seed=0):
    """The rows of one site, which has its own name and its own mean."""
    rows = gaussian(count, 6, 10 * seed + number) @ MIXING + 3 * gaussian(1, 6, 100 + number)
    return pd.DataFrame(rows).add_prefix("x").assign(site=f"site {number}")


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:The stream has shifted", "ignore:The new rows lie")
@pytest.mark.parametrize("start", ["partial_fit", "fit"])
def test_a_table_in_pieces_flags_each_piece_as_one_fit_would(start):
    model = getattr(new(false_alarm_rate=0.01), start)(site(0, 20_000))
    for number in range(1, 8):
        model.partial_fit(site(number, 20_000))
    flagged = [model.is_anomaly(site(number, 5000, 1)).mean() for number in range(8)]
    assert 0.007 < np.mean(flagged) < 0.013
    assert max(flagged) < 0.025


@pytest.mark.filterwarnings("ignore:The stream has shifted")
@pytest.mark.parametrize(("shift", "shape"), [(5, (6,)), (100, (6,)), (20, (8, 2))])
def test_the_rows_that_only_the_fit_had_are_flagged_as_by_one_fit(shift, shape):
    def rows(count, seed):
        return np.random.default_rng(seed).normal(size=(count, *shape))

    early, late = rows(4000, 0), rows(28_000, 1) + shift
    with pytest.warns(UserWarning, match="outside the range of the first fit") if shift > 5 else nullcontext():
        model = streamed(new().fit(early), late, 14_000)
    whole = new().fit(np.concatenate([early, late]))
    assert model.is_anomaly(rows(3000, 2)).mean() < whole.is_anomaly(rows(3000, 2)).mean() + 0.1
    assert model.is_anomaly(rows(3000, 3) + shift).mean() < 0.06


@pytest.mark.parametrize(("far", "passed_over"), [([0, 1, 2], 3), ([0, 1, 2, 3], 32), ([0, 1, 32, 33], 4)])
def test_four_far_rows_in_a_block_are_a_burst(far, passed_over):
    model, rows = new(width=16).fit(ROWS[:640]), 0.1 * FRESH[:64]
    rows[far, 0] = 50
    assert model.partial_fit(rows).model_.scorer.moments.weight == 640 + 64 - passed_over


def test_where_tails_are_light_a_row_at_twice_the_threshold_is_far_out():
    model, rows = new(width=64, false_alarm_rate=0.01).fit(gaussian(1600, 40)), gaussian(640, 40, 1)
    candidates = 1.6 * rows
    multiples = model.anomaly_score(candidates) / model.threshold_
    chunk = 0.5 * rows[:32]
    chunk[0] = candidates[np.abs(multiples - 2).argmin()]
    assert model.partial_fit(chunk).model_.scorer.moments.weight == 1600 + 31


def test_lone_faults_are_few_among_the_calibration_scores():
    model = new(width=16, false_alarm_rate=0.01).partial_fit(ROWS[:1000])
    model.partial_fit(moved(ROWS[1000:4000], 0, 1000 * (np.arange(3000) % 40 == 0)))
    assert 0.001 < (model.model_.calibration.scores > 100 * model.threshold_).mean() < 0.0035


@pytest.mark.parametrize(("known", "lasting"), [(512, 512), (2000, 1000), (8000, 2000), (24_000, 4000)])
def test_a_burst_has_lasted_after_a_quarter_of_the_known_rows_within_bounds(known, lasting):
    model, burst = new(width=16).fit(gaussian(known, 2)), moved(gaussian(lasting + 100, 2, 1), 0, 30)
    assert streamed(model, burst[:-200], 160).model_.scorer.moments.weight == known
    with pytest.warns(UserWarning, match="has shifted|lie outside"):
        assert model.partial_fit(burst[-200:]).model_.scorer.moments.weight > known + 0.9 * lasting
