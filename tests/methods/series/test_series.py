"""What SeriesDetector catches with its defaults, and what it leaves alone."""

import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import grey_closing
from sklearn.base import clone

import fastsvdd
from fastsvdd.methods.series.incidents import inside_scores
from fastsvdd.methods.series.views import Term, View, running_maximum
from tests.series_logs import machine, monitor, overlapping

AT, ROWS = 700, 1500
STEPS = np.arange(150)
FAULTS = {  # The channel, and what becomes of its values from row AT on.
    "spike": (1, lambda values: values[:1] + 9),
    "spike within the range": (0, lambda values: values[:1] + 1),
    "shape": (0, lambda values: 0.8 * np.sign(values[:150]) + 0.1 * machine(150, 5)[:, 1]),
    "rhythm": (0, lambda values: np.sin(STEPS * 2 * np.pi / 35) + 0.1 * machine(150, 5)[:, 1]),
    "level": (1, lambda values: values[:150] + 2),
    "noise": (1, lambda values: values[:150] * 2.5),
    "stuck": (1, lambda values: np.full(80, 0.3)),
    "relation": (3, lambda values: machine(150, 7)[:, 3]),
}


def with_fault(name):
    (channel, change), values = FAULTS[name], machine(ROWS, 1)
    changed = change(values[AT:, channel])
    values[AT : AT + len(changed), channel] = changed
    return values, channel, AT + len(changed) - 1


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_one_timely_incident_that_names_its_channel(name):
    values, channel, last = with_fault(name)
    (incident,) = overlapping(monitor().incidents(values), AT, last)
    assert AT - 5 <= incident.first <= incident.raised <= min(last, AT + 50)
    assert last - 50 <= incident.last <= last + 70
    assert set(incident.channels) == ({2, 3} if name == "relation" else {channel})
    assert (incident.start, incident.end, incident.series) == (None, None, None)
    assert AT - 1 <= monitor().anomaly_score(values).argmax() <= last + 1


@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_the_rate_is_the_share_of_normal_rows_inside_incidents(rate):
    model = fastsvdd.SeriesDetector(false_alarm_rate=rate).fit(machine(12_000)[:, :2])
    fresh = machine(40_000, 1)[:, :2]
    assert rate / 4 < model.is_anomaly(fresh).mean() < 1.5 * rate
    assert rate / 2 < model.calibrate(machine(40_000, 2)[:, :2]).is_anomaly(fresh).mean() < 1.6 * rate


def test_scores_p_values_and_labels_agree_with_the_incidents():
    model, values = copy.copy(monitor()).calibrate(false_alarm_rate=0.01), with_fault("level")[0]
    incidents, scores, inside = model.incidents(values), model.alarm_score(values), np.zeros(ROWS, bool)
    for each in incidents:
        inside[each.first : each.last + 1] = True
        assert each.peak == scores[each.first : each.last + 1].max()
        assert (scores[each.first : each.raised] <= model.threshold_).all()
    assert np.array_equal(model.is_anomaly(values), inside)
    assert np.array_equal(model.predict(values), np.where(inside, -1, 1))
    assert np.array_equal(model.p_value(values) <= 0.01, scores > model.threshold_)
    assert np.array_equal(model.decision_function(values), model.score_samples(values) - model.offset_)
    assert inside[scores > model.threshold_].all()
    assert np.array_equal(model.alarm_score(values[:777]), scores[:777])
    shares = model.explain(values)
    assert np.allclose(shares.sum(axis=1), 1)
    assert shares[AT + 100].argmax() == 1
    assert list(pd.DataFrame(incidents)) == [
        "first",
        "last",
        "raised",
        "start",
        "end",
        "series",
        "channels",
        "peak",
        "kind",
        "value",
        "expected",
        "ending",
    ]


DRIFTS = {
    "trend": lambda steps: steps / 300,
    "warming": lambda steps: 20 * (1 - np.exp(-steps / 3000)),
    "wandering": lambda steps: np.random.default_rng(3).normal(0, 0.2, len(steps)).cumsum(),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_like_trainings_raises_nothing_and_hides_no_fault(name):
    values = machine(9000)[:, :2]
    values[:, 1] += DRIFTS[name](np.arange(9000))
    model, later = fastsvdd.SeriesDetector().fit(values[:3000]), values[3000:]
    assert not [each for each in model.incidents(later) if each.channels[0] == 1]
    later[4000, 1] += 10
    assert overlapping(model.incidents(later), 4000, 4000)[0].channels == [1]
    assert model.anomaly_score(later).argmax() == 4000


@pytest.mark.parametrize(
    "change",
    [lambda steps: 5.0 + 0 * steps, lambda steps: 1e4 + 0 * steps, lambda steps: steps / 40],
    ids=["step", "huge step", "ramp"],
)
def test_a_lasting_change_is_one_incident_and_later_faults_are_caught(change):
    values = machine(4000, 1)
    values[500:, 1] += change(np.arange(3500))
    values[3000, 1] += 12
    incidents = [each for each in monitor().incidents(values) if each.channels[0] == 1 and each.last > 500]
    lasting, spike = (each for each in incidents if each.peak > 1.3 * monitor().threshold_)
    assert 495 <= lasting.first < 600
    assert 1000 < lasting.last < 1600
    assert spike.raised == 3000


def test_a_level_fault_counts_from_the_new_baseline():
    values = machine(3000, 1)
    values[300:, 1] += 8
    values[2000:2150, 1] -= 3
    assert monitor().is_anomaly(values)[2030:2150].all()


def test_a_drift_too_slow_to_see_is_reported_once_it_adds_up():
    values = machine(12_000, 1)
    values[:, 1] += np.arange(12_000) / 5000
    long = [each for each in monitor().incidents(values) if each.last - each.first > 50]
    assert [each.channels[0] for each in long] == [1]


def test_a_faster_drift_than_trainings_is_an_incident():
    steps, values = np.arange(7000), machine(7000)[:, :2]
    values[:, 1] += steps / 1000 + np.maximum(steps - 5000, 0) / 50
    incidents = fastsvdd.SeriesDetector().fit(values[:4000]).incidents(values[4000:])
    (incident,) = (each for each in incidents if each.channels[0] == 1)
    assert 1000 < incident.first < 1300
    assert incident.last < 2500


@pytest.mark.parametrize("frequency", ["h", "5min"])
def test_a_wednesday_that_looks_like_a_sunday(frequency):
    times = pd.date_range("2025-03-03", "2025-04-14", freq=frequency, tz="Europe/Berlin", inclusive="left")
    daily = np.sin(np.pi * (times.hour + times.minute / 60) / 24) ** 2
    is_busy = (times.day_of_week < 5) & (times.date != pd.Timestamp("2025-04-09").date())
    series = pd.Series(daily * np.where(is_busy, 10, 4) + np.random.default_rng(0).normal(0, 0.3, len(times)), times)
    model, later = fastsvdd.SeriesDetector().fit(series[:"2025-03-29"]), series["2025-03-30":]  # Summer time begins.
    worst, *others = sorted(model.incidents(later), key=lambda each: -each.peak)
    assert worst.start.isoformat()[:10] == "2025-04-09"
    assert worst.start.tzinfo is not None
    assert sum(each.last - each.first for each in others) < 0.02 * len(later)
    assert np.array_equal(model.alarm_score(later.tz_convert("UTC")), model.alarm_score(later))


def test_switches_and_spiky_channels_hide_no_fault():
    rng, values = np.random.default_rng(0), machine(6000)
    switch, spikes = (rng.random(6000) < 0.002).cumsum() % 2, (rng.random(6000) < 0.004) * rng.exponential(size=6000)
    values = np.column_stack([values, switch, spikes, np.zeros(6000)])
    values[5000:5100, 1] += 3
    values[5500, 6] = 1e-3
    model = fastsvdd.SeriesDetector().fit(values[:4000])
    incidents = model.incidents(values[4000:])
    assert 1 in overlapping(incidents, 1000, 1100)[0].channels
    assert overlapping(incidents, 1500, 1500)[0].channels == [6]
    assert model.is_anomaly(values[4000:]).mean() < 0.1


def test_units_and_origins_change_nothing():
    scale, shift, values = np.array([1e-9, 1e9, -3, 1]), np.array([0, 0, 5, 1e9]), with_fault("noise")[0]
    model = fastsvdd.SeriesDetector().fit(machine(3000) * scale + shift)
    assert np.allclose(model.alarm_score(values * scale + shift), monitor().alarm_score(values), rtol=0.01)


def test_fit_predict_finds_a_spike_in_its_own_rows():
    values = machine(2000)[:, 0]
    values[900] += 3
    flagged = fastsvdd.SeriesDetector().fit_predict(values) == -1
    assert flagged[900]
    assert flagged.mean() < 0.02


def test_calibration_refuses_the_training_rows_and_a_lower_rate_raises_the_threshold():
    model = copy.copy(monitor())
    with pytest.raises(ValueError, match="training rows"):
        model.calibrate(machine(3000))
    usual = model.calibrate(false_alarm_rate=0.01).threshold_
    assert model.calibrate(false_alarm_rate=0.001).threshold_ > usual


def test_it_saves_clones_and_has_no_onnx_form(tmp_path):
    values = with_fault("rhythm")[0]
    monitor().save(tmp_path / "model")
    for other in (fastsvdd.load(tmp_path / "model"), copy.deepcopy(monitor()), clone(monitor()).fit(machine(3000))):
        assert other.incidents(values) == monitor().incidents(values)
        assert np.array_equal(other.anomaly_score(values), monitor().anomaly_score(values))
    with pytest.raises(TypeError, match="no ONNX form"):
        monitor().to_onnx(tmp_path / "model.onnx")


@given(st.sampled_from([8, 32, 128]), st.integers(0, 99), st.integers(130, 199))
def test_windows_are_described_as_their_formulas_say(window, seed, end):
    steps = np.random.default_rng(seed).normal(1e6, 1, (200, 2))
    own, ends, bridging = steps[end + 1 - window : end + 1, 1], np.array([end, 3]), [(0, 0)] * 2
    changes = np.abs(np.diff(steps[end - window : end + 1, 1]))
    whole, earlier = Term(1, 0, window), Term(0, 2, 1, -1.0)
    expected = {
        View("shape", 0, window, (whole,)): own.reshape(min(window, 32), -1).mean(axis=1) - own.mean(),
        View("texture", 0, window, (whole,), 0.1): np.log(0.1 + changes.reshape(8, -1).mean(axis=1)),
        View("relation", 0, window, (whole, earlier)): [own.mean() - steps[end - 2, 0]],
    }
    for view, coordinates in expected.items():
        described = view.describe(steps, bridging, ends)
        assert np.allclose(described[0], coordinates, atol=1e-5)
        assert np.isnan(described[1]).all()  # That window would begin before the series.


def test_a_rate_in_the_place_of_logs_is_named():
    with pytest.raises(TypeError, match="takes rows first"):
        monitor().calibrate(0.02)


@given(st.integers(1, 70), st.integers(0, 200))
def test_running_maxima_agree_with_their_definition_and_with_scipy(width, more):
    values = np.random.default_rng(more).random(width + more)
    assert running_maximum(values, width).tolist() == [values[at : at + width].max() for at in range(more + 1)]
    closed = grey_closing(np.pad(values, width), width)[width:-width]
    assert np.array_equal(inside_scores(values, width), closed)
