"""A pager that people leave switched on: it is silent on healthy logs, and says what went wrong and how it ended."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import fastsvdd
from fastsvdd.runtime import files
from tests.series_logs import CHANNELS, fleet, log, machine, monitor, watched

DAY = 1440


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def timed(values, freq="min"):
    return pd.DataFrame({"time": pd.date_range("2025-01-06", periods=len(values), freq=freq), "load": values})


def split(frame, at):
    """A model of the first rows, and the others."""
    return fastsvdd.SeriesDetector().fit(frame[:at]), frame[at:].reset_index(drop=True)


HEALTHY = {
    "gaussian": lambda rows: noise(rows, 2),
    "poisson": lambda rows: np.random.default_rng(0).poisson([3, 50], (rows, 2)),
    "seasonal": lambda rows: 3 * np.sin(np.arange(rows) / 40) + noise(rows),
    "autoregressive": lambda rows: lfilter([1], [1, -0.9], noise(rows)),
}


@pytest.mark.parametrize("rows", [2000, 20_000])
@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_log_is_silent_however_many_rows_it_has(kind, rows):
    values = HEALTHY[kind](2 * rows)
    assert fastsvdd.SeriesDetector().fit(values[:rows]).incidents(values[rows:]) == []


def test_calibrate_goes_from_a_rate_to_a_pager_and_back(tmp_path):
    model = fastsvdd.SeriesDetector(false_alarm_rate=0.01).fit(machine(3000))
    at_a_rate = model.threshold_
    assert model.calibrate(false_alarm_rate="auto").threshold_ == monitor().threshold_ > at_a_rate
    model.save(tmp_path / "model")
    assert fastsvdd.load(tmp_path / "model").false_alarm_rate_ == "auto"
    assert model.calibrate(false_alarm_rate=0.01).threshold_ == at_a_rate
    assert model.calibrate(machine(3000, 1), "auto").threshold_ == pytest.approx(monitor().threshold_, rel=0.2)
    with pytest.raises((TypeError, ValueError), match="false_alarm_rate must be"):
        fastsvdd.FastSVDD(8).fit(machine(300)).calibrate(false_alarm_rate="auto")


def test_the_rules_of_the_alarm_score_come_from_the_models_file(tmp_path):
    monitor().save(tmp_path / "model")
    state = files.read(tmp_path / "model")[1]
    state["scorer"]["views"]["rules"]["usual_ratio"] = 5.0  # No score is below it.
    files.write(tmp_path / "model", state)
    assert fastsvdd.load(tmp_path / "model").alarm_score(machine(100, 1)).min() == 5


@pytest.mark.parametrize("wild", [[65535], [3.4e38], [-999] * 5])
def test_a_few_sentinels_in_training_blind_nothing(wild):
    train, later = 60 + 2 * noise(5000), 60 + 2 * noise(3000, seed=1)
    train[700 * np.arange(1, len(wild) + 1)] = wild
    later[500] += 30
    later[1500:1700] += 10
    spike, shift = fastsvdd.SeriesDetector().fit(train).incidents(later)
    assert spike.raised == 500
    assert 1500 <= shift.raised < 1510


def test_the_order_of_the_columns_changes_nothing():
    other, later = fastsvdd.SeriesDetector().fit(log(3000)[["timestamp", *CHANNELS[::-1]]]), log(1000, 1)
    assert other.threshold_ == pytest.approx(monitor("log").threshold_, rel=1e-4)
    assert np.allclose(other.alarm_score(later), monitor("log").alarm_score(later), rtol=1e-4)


def test_in_a_daily_log_each_bad_day_is_an_incident_that_closes_within_days():
    orders = 1000 * np.resize([1, 1, 1, 1, 1.1, 0.7, 0.6], 300) * (1 + 0.04 * noise(300, seed=1))
    orders[[105, 147, 196]] *= 0.3
    model, later = split(timed(orders, "D"), 100)
    incidents = model.incidents(later)
    assert [each.raised + 100 for each in incidents] == [105, 147, 196]
    assert max(each.last - each.first for each in incidents) < 7


def test_a_halved_wednesday_is_caught_as_often_as_by_that_weekdays_median():
    ours = theirs = 0
    for seed in range(20):
        days = 1000 * np.resize([1, 1, 1, 1, 1.1, 0.5, 0.4], 168) * (1 + 0.12 * noise(168, seed=seed))
        days[149] /= 2
        model, later = split(timed(days, "D"), 140)
        ours += model.is_anomaly(later)[9]
        errors = days.reshape(-1, 7) - np.median(days[:140].reshape(-1, 7), axis=0)
        theirs += abs(errors.flat[149]) > 1.5 * np.abs(errors[:20]).max()  # As quiet on healthy days as a pager is.
    assert ours >= theirs > 0


def test_pulses_of_a_period_in_rows_are_normal_and_a_skipped_one_is_not():
    values = 10 + noise(24_000) + 60 * (np.arange(24_000) % 200 < 2)
    values[20_000:20_002] -= 60
    (incident,) = fastsvdd.SeriesDetector().fit(values[:9000]).incidents(values[9050:])
    assert 20_000 <= 9050 + incident.raised < 20_200


@pytest.mark.parametrize("kind", ["business hours", "late", "seldom"])
def test_logs_that_leave_some_windows_without_rows_give_a_model(kind):
    frame = timed(noise(7 * DAY)).assign(other=noise(7 * DAY, seed=1))
    if kind == "business hours":
        frame = frame[frame.time.dt.hour.between(9, 16) & (frame.time.dt.day_of_week < 5)]
    else:
        frame["other"] = frame.other.where(frame.index > len(frame) - 200 if kind == "late" else frame.index % 100 == 0)
    assert np.isfinite(fastsvdd.SeriesDetector().fit(frame).alarm_score(frame)).all()


@pytest.mark.parametrize("at_once", [True, False])
def test_a_worse_fault_replaces_an_open_incident(at_once):
    values = machine(1000, 1)
    values[300, 1] += 10
    values[350:400, 0] = 1000
    blip, worse = watched(monitor().watch(), [values] if at_once else values)
    assert (blip.raised, blip.channels, blip.ending) == (300, [1], "replaced")
    assert (worse.raised, worse.channels[0], worse.ending) == (350, 0, "recovered")


@pytest.mark.parametrize(
    ("fault", "rows", "ending"),
    [
        (lambda values: -999, 2000, "new baseline"),
        (lambda values: 0.3, 2000, "new baseline"),
        (lambda values: 5 * values, 2000, "new baseline"),
        (lambda values: -999, 400, "recovered"),
        (lambda values: values + 8, 1, "recovered"),
    ],
)
def test_an_incident_says_whether_the_fault_has_gone(fault, rows, ending):
    values = machine(2300, 1)
    values[300 : 300 + rows, 1] = fault(values[300 : 300 + rows, 1])
    assert monitor().incidents(values)[0].ending == ending


def test_an_incident_has_no_ending_while_it_is_open_and_the_log_may_end_first():
    values, watch = machine(400, 1), monitor().watch()
    values[350:, 1] = -999
    assert [each.ending for each in watch.update(values) + watch.close()] == [None, "end of log"]


def test_a_machine_is_known_in_any_letter_case():
    frame = fleet(200, 5, "a")
    assert np.array_equal(monitor("fleet").p_value(frame.assign(host="A")), monitor("fleet").p_value(frame))


def test_several_columns_name_a_machine(tmp_path):
    def with_sites(frame):
        return frame.assign(site=np.where(frame.host == "a", "north", "south"), host=frame.host.replace("b", "a"))

    frame = fleet(300, 5)
    frame.loc[601, "noise"] += 20
    fastsvdd.SeriesDetector(by=["site", "host"]).fit(with_sites(fleet(1500))).save(tmp_path / "model")
    model = fastsvdd.load(tmp_path / "model")
    assert np.allclose(model.alarm_score(with_sites(frame)), monitor("fleet").alarm_score(frame))
    assert [each.series for each in model.incidents(with_sites(frame))] == [("south", "a")]


@pytest.mark.parametrize("time", [None, "Date", "Time", ["Date", "Time"]])
def test_a_date_and_a_time_of_day_are_one_time(time):
    def apart(frame):
        times = frame.pop("time").dt
        return frame.assign(Time=times.strftime("%H:%M:%S"), Date=times.strftime("%d/%m/%Y"))

    frame = timed(noise(600), "h")
    frame.loc[550, "load"] = 15
    model = fastsvdd.SeriesDetector(time=time).fit(apart(frame[:500].copy()))
    assert [each.start for each in model.incidents(apart(frame[500:].copy()))] == [frame.time[550]]


def test_the_order_of_day_and_month_is_that_of_training(tmp_path):
    frame = timed(noise(700), "h")
    frame.loc[680, "load"] = 15  # On 3 February.
    frame["time"] = frame.time.dt.strftime("%m/%d/%Y %H:%M")
    fastsvdd.SeriesDetector().fit(frame[:600]).save(tmp_path / "model")
    assert str(fastsvdd.load(tmp_path / "model").incidents(frame[672:696])[0].start) == "2025-02-03 08:00:00"


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S,%f", "%Y/%m/%d %H:%M:%S.%f", "%d.%m.%Y %H:%M:%S.%f +0200"])
def test_fractions_of_a_second_and_offsets_are_kept_in_any_spelling(spelling):
    frame = timed(noise(900), "500ms")
    frame.loc[801, "load"] = 15
    model, later = split(frame.assign(time=frame.time.dt.strftime(spelling)), 600)
    expected = frame.time[801].tz_localize("+02:00" if "+" in spelling else None)
    assert [each.start for each in model.incidents(later)] == [expected]


@pytest.mark.parametrize("start", [20_100_000, 36_000_000, 999_000_000, 1_100_000_000])
def test_a_count_of_milliseconds_stays_a_clock_when_it_looks_like_a_date(start):
    frame = pd.DataFrame({"time": 1000 * np.arange(2000) + 101, "load": noise(2000)})
    later = frame.assign(time=frame.time + start, load=noise(2000, seed=1))
    assert fastsvdd.SeriesDetector().fit(frame).incidents(later) == []


def test_a_nightly_job_is_no_incident():
    model, later = split(
        timed(10 + noise(20 * DAY) + 60 * np.isin(np.arange(20 * DAY) % DAY, range(360, 363))), 14 * DAY
    )
    assert model.incidents(later) == []


def test_heavy_tails_are_normal_and_one_fault_among_them_in_training_blinds_nothing():
    values = np.random.default_rng(0).standard_t(3, 40_000)
    assert len(fastsvdd.SeriesDetector().fit(values[:20_000]).incidents(values[20_000:])) < 3
    values[1000:20_000:2000] += 150 * np.geomspace(1, 20, 10)
    values[30_000] += 300
    assert fastsvdd.SeriesDetector().fit(values[:20_000]).is_anomaly(values[20_000:])[10_000]
