"""Logs as they come: their types, times, machines, states and holes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import fastsvdd
from tests.series_logs import CHANNELS, fleet, log, machine, missing, monitor, overlapping


def spiked(rows=1000, at=600, **options):
    frame = log(rows, 1, **options)
    frame.loc[at, "noise"] += 12
    return frame


def worst(incidents):
    return max(incidents, key=lambda each: each.peak)


FORMS = {
    "index": lambda frame: frame.set_index("timestamp"),
    "index without a name": lambda frame: frame.set_index("timestamp").rename_axis(None),
    "arrow": pa.Table.from_pandas,
    "polars": lambda frame: pytest.importorskip("polars").from_pandas(frame),
    "text": lambda frame: frame.assign(timestamp=frame.timestamp.dt.strftime("%d.%m.%Y %H:%M")),
    "unix": lambda frame: frame.assign(timestamp=frame.timestamp.astype("datetime64[s]").astype(int)),
    "zone": lambda frame: frame.assign(timestamp=frame.timestamp.dt.tz_localize("Asia/Tokyo")),
    "offsets": lambda frame: frame.assign(timestamp=frame.timestamp.dt.strftime("%Y-%m-%dT%H:%M:%S+02:00")),
    "seconds": lambda frame: frame.assign(timestamp=np.arange(len(frame)) / 10),
    "columns reversed": lambda frame: frame[["timestamp", *CHANNELS]],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_scores(form):
    small = fastsvdd.SeriesDetector().fit(machine(500))
    model, later = fastsvdd.SeriesDetector().fit(FORMS[form](log(500))), FORMS[form](spiked())
    assert list(model.feature_names_in_) == CHANNELS
    assert np.array_equal(model.alarm_score(later), small.alarm_score(spiked()[CHANNELS].to_numpy()))
    incident = worst(model.incidents(later))
    assert (incident.raised, incident.channels) == (600, ["noise"])
    assert incident.start < incident.end


def test_an_incident_has_the_times_of_its_rows_and_columns_are_found_by_name():
    frame = spiked()
    incident = worst(monitor("log").incidents(frame))
    assert (incident.start, incident.end) == (frame.timestamp[incident.first], frame.timestamp[incident.last])
    other = frame[frame.columns[::-1]].assign(note="x").set_index("timestamp")
    assert worst(monitor("log").incidents(other)) == incident


def test_vectors_series_tensors_and_lists_of_runs():
    values = machine(1200)[:, 0]
    expected = fastsvdd.SeriesDetector().fit(values[:, None]).anomaly_score(values[:, None])
    for X in (values, values.tolist(), pd.Series(values), pd.Series(values, name="v"), torch.tensor(values), [values]):
        assert np.array_equal(fastsvdd.SeriesDetector().fit(X).anomaly_score(X), expected)
    first, second = machine(400, 1), spiked()[CHANNELS].to_numpy()
    assert worst(monitor().incidents([first, second])).raised == 400 + 600
    assert np.array_equal(monitor().anomaly_score([first, second])[400:], monitor().anomaly_score(second))


def test_no_window_spans_two_runs():
    runs = [machine(2000, seed)[13 * seed : 13 * seed + 333, 0] for seed in range(12)]  # Each has another phase.
    model = fastsvdd.SeriesDetector(false_alarm_rate=0.01).fit(runs[:8])
    assert model.is_anomaly(runs[8:]).mean() < 0.02
    assert model.is_anomaly(np.concatenate(runs[8:]))[[335, 668, 1001]].all()


def test_the_order_of_rows_and_their_repeats_change_nothing():
    frame, model = spiked(), monitor("log")
    order = np.random.default_rng(0).permutation(np.r_[:1000, 100:200, 600])
    assert np.array_equal(model.anomaly_score(frame.iloc[order]), model.anomaly_score(frame)[order])
    assert np.array_equal(model.is_anomaly(frame.iloc[order]), model.is_anomaly(frame)[order])
    incident = worst(model.incidents(frame.iloc[order]))
    assert (order[incident.raised], incident.start) == (600, worst(model.incidents(frame)).start)


def test_a_wild_reading_under_a_repeated_time_is_judged():
    frame = log(500, 1)
    frame = pd.concat([frame[:301], frame[300:301].assign(noise=15.0), frame[301:]])
    assert worst(monitor("log").incidents(frame)).peak == monitor("log").alarm_score(frame)[301:304].max()


@pytest.mark.parametrize("flaw", ["jitter", "lost rows", "empty cells", "empty times"])
def test_small_flaws_raise_nothing(flaw):
    frame, rng = spiked(2000, 1500), np.random.default_rng(0)
    some = (rng.random(2000) < 0.05) & (frame.index != 1500)
    if flaw == "jitter":
        frame["timestamp"] += pd.to_timedelta(rng.uniform(-15, 15, 2000), "s")
    elif flaw == "lost rows":
        frame = frame[~some]
    elif flaw == "empty cells":
        frame[CHANNELS] = frame[CHANNELS].mask((rng.random((2000, 4)) < 0.05) & (frame.index != 1500)[:, None])
    else:
        frame.loc[some, "timestamp"] = pd.NaT
    incidents = monitor("log").incidents(frame)
    assert not missing(incidents)
    assert monitor("log").is_anomaly(frame).mean() < 0.03
    assert 1500 <= frame.index[worst(incidents).raised] <= 1502
    assert np.isfinite(monitor("log").anomaly_score(frame)).all()


def test_a_hole_is_one_incident_of_missing_data():
    frame = spiked(1200, 900).drop(range(400, 523))
    incidents = monitor("log").incidents(frame)
    (hole,) = missing(incidents)
    assert (hole.first, hole.last, hole.raised, hole.channels) == (399, 400, 400, CHANNELS)
    assert hole.end - hole.start == pd.Timedelta(minutes=124)
    assert not overlapping(incidents, 390, 480)
    assert overlapping(incidents, 900 - 123, 900 - 123) == [worst(incidents)]


@pytest.mark.parametrize("silent", [["load"], CHANNELS])
def test_silent_channels_are_one_incident_and_the_others_are_still_watched(silent):
    frame = spiked()
    frame.loc[500:699, silent] = np.nan
    incidents = monitor("log").incidents(frame)
    (hole,) = missing(incidents)
    assert (hole.first, hole.last, hole.raised, hole.channels) == (500, 699, 506, silent)
    assert [each.raised for each in overlapping(incidents, 500, 760)] == [600] * (len(silent) == 1)


def test_channels_that_are_seldom_or_never_logged_are_not_missing():
    def sparse(frame):
        return frame.assign(load=frame.load.where(frame.index % 20 == 0), spare=np.nan)

    model, frame = fastsvdd.SeriesDetector().fit(sparse(log(2000))), sparse(spiked())
    frame.loc[200, "load"] = 15
    frame.loc[800:, "load"] = np.nan
    incidents = model.incidents(frame)
    assert [(each.first, each.channels) for each in missing(incidents)] == [(781, ["load"])]
    assert overlapping(incidents, 200, 200)[0].channels[0] == "load"


@pytest.mark.parametrize("start", ["2025-03-29 20:00", "2025-10-25 20:00"])
@pytest.mark.parametrize("naive", [False, True])
def test_summer_time_is_neither_a_hole_nor_a_repeat(start, naive):
    frame = spiked(start=start, tz="Europe/Berlin")
    frame["timestamp"] = frame.timestamp.dt.tz_localize(None) if naive else frame.timestamp
    assert np.array_equal(monitor("log").alarm_score(frame), monitor("log").alarm_score(spiked()))
    assert not missing(monitor("log").incidents(frame))


def test_rows_at_random_times_and_under_a_coarse_clock():
    for seconds in (np.random.default_rng(0).exponential(5, 3000).cumsum(), np.arange(3000) // 10):
        frame = spiked(3000, 2500).assign(timestamp=pd.Timestamp("2025-01-01") + pd.to_timedelta(seconds, "s"))
        incidents = fastsvdd.SeriesDetector().fit(frame[:2000]).incidents(frame[2000:])
        assert worst(incidents).raised == 500
        assert not missing(incidents)


def test_each_machine_is_its_own_series():
    frame = fleet(1000, 5)
    frame.loc[3 * 600, "noise"] += 12  # It stays far within the range of the other machines.
    incident = worst(monitor("fleet").incidents(frame))
    assert (incident.series, incident.raised, incident.channels) == ("a", 1800, ["noise"])
    flagged = monitor("fleet").is_anomaly(frame)
    assert flagged[1800]
    assert not flagged[1801:1803].any()
    assert flagged.mean() < 0.03
    alone = frame.host == "b"
    assert np.array_equal(monitor("fleet").anomaly_score(frame[alone]), monitor("fleet").anomaly_score(frame)[alone])


@pytest.mark.parametrize("host", "de")
def test_a_machine_that_training_never_saw_learns_its_own_baseline(host):
    frame = fleet(2500, 9, host)
    frame.loc[1500, "noise"] += 40
    incident = worst(monitor("fleet").incidents(frame))
    assert (incident.series, incident.raised) == (host, 1500)
    assert monitor("fleet").is_anomaly(frame).mean() < 0.06


def test_states_are_channels_and_a_new_state_is_an_incident():
    def with_states(frame):
        mode = np.array(["idle", "run", "boost"])[frame.index // 90 % 3]
        return frame.assign(mode=mode, valve=frame.index // 70 % 2 == 0)

    model, frame = fastsvdd.SeriesDetector().fit(with_states(log(2000))), with_states(log(1000, 1))
    assert model.is_anomaly(frame).mean() < 0.03
    frame.loc[500:504, "mode"] = "tripped"
    incident = worst(model.incidents(frame))
    assert (incident.raised, incident.channels, incident.value, incident.expected) == (
        500,
        ["mode"],
        "a new state",
        "idle",
    )


def test_free_text_is_left_out_with_a_warning():
    frame = log(300).assign(message=[f"request {at} was served" for at in range(300)])
    with pytest.warns(UserWarning, match="leaves out message"):
        assert list(fastsvdd.SeriesDetector().fit(frame).feature_names_in_) == CHANNELS


def test_another_rate_of_rows_gets_a_warning():
    with pytest.warns(UserWarning, match="5 times as far apart"):
        monitor("log").incidents(log(300, freq="5min"))


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, machine(99), "at least 100 rows"),
        ({}, np.full(500, np.nan), "at least 100 rows with values, but X has 0"),
        ({}, [], "at least 100 rows"),
        ({}, [machine(10)] * 20, "series of at least 16 rows"),
        ({}, np.zeros((2, 3, 4, 5)), "must be a vector"),
        ({}, fleet(200), "column 'host' tells apart"),
        ({}, fleet(200).replace({"a": 1, "b": 2, "c": 3}).astype({"host": int}), "column 'host' tells apart"),
        ({}, log(200).assign(sent=lambda frame: frame.timestamp), "Choose one with time="),
        ({}, log(200).assign(timestamp=pd.Timestamp("2025")), "same time"),
        ({}, log(200).replace(log(200).noise[7], np.inf), "'noise' is infinite in row 7"),
        ({}, log(200)[["timestamp"]], "no column to learn from"),
        ({"by": "host"}, log(200), "no column 'host'"),
        ({"time": "when"}, log(200), "no column 'when'"),
        ({"time": "when"}, log(200).assign(when="soon"), "row 0: .* 'soon', which cannot be read as a time"),
        ({"by": "host"}, machine(200), "must be a pandas"),
        ({"false_alarm_rate": None}, machine(200), "false_alarm_rate must be"),
    ],
)
def test_bad_training_data_gets_an_error_that_names_the_cause(options, X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastsvdd.SeriesDetector(**options).fit(X)


@pytest.mark.parametrize(
    ("kind", "X", "message"),
    [
        ("array", machine(50)[:, :3], "has 3 features"),
        ("array", machine(0), "no rows"),
        ("log", log(50).drop(columns="load"), "lacks the model's columns load"),
        ("log", log(50).drop(columns="timestamp"), "no column 'timestamp'"),
        ("log", machine(50), "fitted with 'timestamp'"),
        ("fleet", log(50), "no column 'host'"),
    ],
)
def test_a_log_unlike_the_training_data_gets_an_error_that_names_the_cause(kind, X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        monitor(kind).incidents(X)


@pytest.mark.parametrize("train", [np.zeros(100), np.arange(100.0), np.r_[np.zeros(150), 1], machine(100)[:, 0]])
def test_odd_training_data_and_extreme_rows_give_finite_scores(train):
    model = fastsvdd.SeriesDetector().fit(train)
    for later in ([0.5], [np.nan] * 20, np.r_[train, 1e308, -1e308, train]):
        assert np.isfinite([model.anomaly_score(later), model.alarm_score(later)]).all()
    assert model.is_anomaly(later)[len(train)]


def test_a_window_that_no_run_holds_is_left_out():
    runs = [machine(256, seed) for seed in range(4)]  # The texture of 256 rows needs the row before them too.
    assert worst(fastsvdd.SeriesDetector().fit(runs).incidents(spiked()[CHANNELS].to_numpy())).raised == 600
