"""A pager that people leave switched on: it is silent on healthy logs, and says what went wrong and how it ended."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import fastsvdd
from fastsvdd.methods.series.incidents import IncidentTracker
from fastsvdd.runtime import files
from tests.series_logs import CHANNELS, DAY, fleet, log, machine, missing, monitor, noise, split, timed, watched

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
        (lambda values: -999, 540, "recovered"),  # A baseline has just taken it in.
        (lambda values: values + 8, 1, "recovered"),
    ],
)
def test_an_incident_says_whether_the_fault_has_gone(fault, rows, ending):
    values = machine(2300, 1)
    values[300 : 300 + rows, 1] = fault(values[300 : 300 + rows, 1])
    assert monitor().incidents(values)[0].ending == ending


def test_a_new_machine_that_stays_at_a_wild_value_has_not_recovered():
    frame = fleet(1500, 5, "a").assign(host="z")
    frame.loc[50:, "noise"] = 9999
    with pytest.warns(UserWarning, match="never saw 'z'"):
        assert [each.ending for each in monitor("fleet").incidents(frame)] == ["new baseline"]


def test_a_few_refills_at_even_intervals_are_normal_and_a_leak_is_not():
    level = 100 - np.arange(7300) % 700 / 10 + 0.3 * noise(7300)
    level[6500:6900] -= 30
    first, *_ = incidents = fastsvdd.SeriesDetector().fit(level[:3650]).incidents(level[3650:])
    assert 6500 <= first.raised + 3650 < 6508
    assert all(each.raised + 3650 < 6908 for each in incidents)


def test_a_bad_month_does_not_echo_in_the_predictions_of_later_ones():
    sales = 100 + 20 * np.sin(np.arange(300) * np.pi / 6) + 2 * noise(300)
    sales[240] -= 60
    model, later = split(timed(sales, "MS"), 200)
    (incident,) = model.incidents(later)
    assert 40 == incident.first <= incident.last < 45


def test_an_incident_has_no_ending_while_it_is_open_and_the_log_may_end_first():
    values, watch = machine(400, 1), monitor().watch()
    values[350:, 1] = -999
    assert [each.ending for each in watch.update(values) + watch.close()] == [None, "end of log"]


def test_an_incident_says_what_was_seen_and_what_was_expected():
    values = machine(1500, 1)
    values[312, 0] -= 1.2  # At the top of its cycle, so it stays within the channel's range.
    values[800:900, 1] += 9
    spike, shift = monitor().incidents(values)
    assert (spike.value, spike.expected) == (values[312, 0], pytest.approx(1, abs=0.3))
    assert shift.value in values[800:900, 1]
    assert shift.expected == pytest.approx(0, abs=1.5)


def test_what_is_expected_follows_the_time_of_day():
    usual = 50 + 30 * np.sin(np.arange(2880) * 2 * np.pi / 288)
    model, later = split(timed(usual + noise(2880), "5min"), 2016)
    later.loc[72:90, "load"] -= 40
    assert model.incidents(later)[0].expected == pytest.approx(80, abs=3)


def test_an_interrupted_update_changes_nothing(monkeypatch):
    frame, watch, update, calls = fleet(400, 5), monitor("fleet").watch(), IncidentTracker.update, []
    frame.loc[[297, 330], "noise"] += 15
    watch.update(frame[:300])
    before = pickle.dumps(watch)

    def interrupted(*arguments):
        calls.append(update(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(IncidentTracker, "update", interrupted)
        watch.update(frame[300:])
    assert watched(watch, [frame[300:]]) == watched(pickle.loads(before), [frame[300:]]) != []


def test_a_machine_is_known_in_any_letter_case_and_a_new_ones_first_rows_are_not_judged():
    frame = fleet(200, 5, "a")
    assert np.array_equal(monitor("fleet").p_value(frame.assign(host="A")), monitor("fleet").p_value(frame))
    with pytest.warns(UserWarning, match="never saw 'z'"):
        assert np.isnan(monitor("fleet").p_value(frame.assign(host="z"))).tolist() == [True] * 128 + [False] * 72


def without_b_after(row):
    frame = fleet(300, 5)
    return frame[(frame.host != "b") | (frame.index < row)].reset_index(drop=True)


def test_a_host_that_stops_is_an_incident_in_any_order_of_rows_and_despite_a_wild_time():
    frame = without_b_after(600)
    for rows in (frame, frame.sort_values(["host", "timestamp"]), frame[::-1]):
        (incident,) = monitor("fleet").incidents(rows)
        assert (incident.kind, incident.series, incident.ending) == ("missing data", "b", "end of log")
        assert incident.start == frame.timestamp[598]
    whole = fleet(300, 5)
    whole.loc[897, "timestamp"] = pd.Timestamp("2099")
    assert {each.series for each in monitor("fleet").incidents(whole)} == {"a"}


def test_a_tick_opens_one_incident_for_a_silent_host_and_its_next_row_closes_it(tmp_path):
    frame, watch = without_b_after(870), monitor("fleet").watch()
    watch.update(frame)
    assert watch.tick(frame.timestamp[869] + pd.Timedelta(minutes=7)) == []
    (opened,) = watch.tick(now := frame.timestamp.max())
    assert (opened.series, opened.kind, opened.last) == ("b", "missing data", None)
    watch.save(tmp_path / "watch")
    watch = monitor("fleet").watch(resume=tmp_path / "watch")
    assert watch.tick(str(now)) == []
    (closed,) = watch.update(frame[1:2].assign(timestamp=now))
    assert (closed.raised, closed.end, closed.ending) == (opened.raised, now, "recovered")
    with pytest.raises(TypeError, match="with times"):
        monitor().watch().tick(now)


@pytest.mark.parametrize("freq", ["2min", "h"])
def test_nights_and_weekends_without_rows_are_normal_and_a_working_day_without_them_is_not(freq):
    frame = timed(noise(len(pd.date_range("2025-01-06", "2025-02-10", freq=freq))), freq)
    frame = frame[frame.time.dt.hour.between(8, 17) & (frame.time.dt.day_of_week < 5)]
    model, later = split(frame, len(frame) * 3 // 5)
    assert model.incidents(later) == []
    (hole,) = model.incidents(later[later.time.dt.day != 29])
    assert (hole.kind, hole.start.day, hole.end.day) == ("missing data", 28, 30)
    watch = model.watch()
    watch.update(later)
    assert watch.tick("2025-02-10 08:05") == []
    assert missing(watch.tick("2025-02-10 17:00"))


@pytest.mark.parametrize(("jitter", "minutes"), [(0, 3), (5, 3), (5, 480)])
def test_a_job_or_a_shift_is_normal_at_its_time_and_only_then_and_its_absence_is_an_incident(jitter, minutes, tmp_path):
    values, rng = 10 + noise(24 * DAY), np.random.default_rng(0)
    for day in set(range(24)) - {20}:
        start = day * DAY + 360 + rng.integers(-jitter, jitter + 1)
        values[start : start + minutes] += 60
    values[17 * DAY + 1200 : 17 * DAY + 1203] += 60
    model, later = split(timed(values), 14 * DAY)
    model.save(tmp_path / "model")
    untimely, skipped = incidents = fastsvdd.load(tmp_path / "model").incidents(later)
    assert untimely.raised == 3 * DAY + 1200
    assert 0 <= skipped.raised - (6 * DAY + 360) < 30
    assert (skipped.value, skipped.expected) == (pytest.approx(10, abs=4), pytest.approx(70, abs=8))
    assert watched(model.watch(), [later[at : at + 91] for at in range(0, len(later), 91)]) == incidents


@pytest.mark.parametrize("has_times", [False, True])
def test_a_counter_is_judged_by_its_rate_and_a_reset_is_no_fault(has_times):
    rises = np.random.default_rng(0).poisson(50, 8000)
    rises[6500:6600] = 0
    total = rises.cumsum().astype(float)
    total[5000:] -= total[4999]
    total[5500:5503] = np.nan
    frame = timed(total).drop([5800, 5801]) if has_times else timed(total)[["load"]]
    model, later = split(frame, 4000)
    (stall,) = incidents = model.incidents(later)
    assert stall.first == 2500 - 2 * has_times
    assert (stall.value, stall.expected, stall.ending) == (0, pytest.approx(50, abs=12), "recovered")
    assert watched(model.watch(), [later[at : at + 50] for at in range(0, len(later), 50)]) == incidents


def long_form(frame):
    long = frame.melt(["timestamp", "host"], var_name="metric", ignore_index=False)
    return long.sort_index(kind="stable").reset_index(drop=True)


def test_a_long_table_gives_the_wide_ones_results_however_it_is_cut(tmp_path):
    wide, model = fleet(200, 5), fastsvdd.SeriesDetector(by="host", channel="metric").fit(long_form(fleet(1500)))
    wide.loc[451, "load"] += 99
    later, (expected,) = long_form(wide), monitor("fleet").incidents(wide)
    assert np.allclose(model.alarm_score(later), monitor("fleet").alarm_score(wide).repeat(4), rtol=1e-4)
    (incident,) = model.incidents(later)
    assert (incident.start, incident.series, incident.value) == (expected.start, "b", wide.load[451])
    assert incident.raised == 4 * 451 + 3
    assert watched(model.watch(), [later[at : at + 37] for at in range(0, len(later), 37)]) == [incident]
    watch = model.watch()
    watch.update(later[:1807])
    watch.save(tmp_path / "watch")
    assert watched(model.watch(resume=tmp_path / "watch"), [later[1807:]]) == [incident]


@pytest.mark.parametrize("by", [None, "host", "metric"])
def test_the_error_for_a_long_table_says_that_it_is_one(by):
    with pytest.raises(ValueError, match=r"looks long.*channel="):
        fastsvdd.SeriesDetector(by=by).fit(long_form(fleet(200)))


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


def test_a_fault_in_a_quiet_channel_pages_during_a_far_worse_incident():
    values = machine(1000, 1)
    values[300, 1] = 65535
    values[350:400, 0] = 1000
    assert [incident.raised for incident in monitor().incidents(values)] == [300, 350]


@pytest.mark.parametrize("size", [1, 700])
def test_times_of_day_without_a_date_go_on_past_midnight(size):
    dated = timed(noise(6400))
    dated.loc[5750:5770, "load"] += 10  # It spans the fourth midnight.
    (model, later), (reference, same) = split(dated.assign(time=dated.time.dt.strftime("%T")), 5500), split(dated, 5500)
    (incident,) = model.incidents(later)
    assert (incident.first, incident.last) == reference.incidents(same)[0][:2]

    watch = model.watch()
    parts = [later[start : start + size] for start in range(200, 300, size)]
    assert [each.first for each in watched(watch, parts)] == [50]
    watch.update(later[:400])  # Until 02:19.
    assert not watch.tick("02:21:00")
    assert missing(watch.tick("03:00:00"))
