"""What real exporters and plants do to a log: sentinels, coarse sensors, wrong clocks, loose timetables, counters."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import fastsvdd
from tests.series_logs import CHANNELS, DAY, fleet, log, machine, monitor, noise, split, timed, watched


def raised(incidents):
    return [each.raised for each in incidents]


def in_parts(frame, size):
    return [frame[at : at + size] for at in range(0, len(frame), size)]


@pytest.mark.parametrize(("record", "pages"), [(0.15, 0), (0.5, 1)])
def test_a_room_pages_for_a_slow_climb_far_beyond_its_range(record, pages):
    hours = np.arange(4500)
    warmth = np.sin(hours * 2 * np.pi / 24) + 0.2 * noise(4500) + 4 * np.sin(np.minimum(hours, 3450) / 440)
    warmth[4000:4200] += record * np.ptp(warmth[:3000]) * np.hanning(200)
    assert len(fastsvdd.SeriesDetector().fit(warmth[:3000]).incidents(warmth[3000:])) == pages


def test_random_walks_seldom_page_for_their_records():
    walks = noise(30, 4000).cumsum(axis=1)
    assert sum(len(fastsvdd.SeriesDetector().fit(walk[:2000]).incidents(walk[2000:])) for walk in walks) < 30 / 4


@pytest.mark.parametrize("size", [7, 600])
@pytest.mark.parametrize(("thaws", "ending"), [(True, "recovered"), (False, "end of log")])
def test_an_exporter_that_repeats_its_last_row_is_one_incident_of_missing_data(size, thaws, ending):
    frame = log(600, 1).iloc[[*range(200), *[199] * 100, *range(300, 600 * thaws)]].reset_index(drop=True)
    watch, closed = monitor("log").watch(), []
    for end in range(size, len(frame) + size, size):
        now = pd.Timestamp("2025-01-06") + pd.Timedelta(minutes=min(end, len(frame)) - 1)
        closed += [each for each in watch.update(frame[end - size : end]) + watch.tick(now) if each.ending]
    (incident,) = closed + watch.close()
    assert (incident.kind, incident.first, incident.last, incident.ending) == ("missing data", 200, 299, ending)


def test_values_that_freeze_while_their_times_go_on_are_an_anomaly():
    frame = log(600, 1)
    frame.loc[200:300, CHANNELS] = frame.loc[200, CHANNELS].to_numpy(float)
    (incident,) = monitor("log").incidents(frame)
    assert 200 < incident.raised < 220


@pytest.mark.parametrize(("sentinels", "times", "rows"), [([65535], 8, 1), ([-999, 32767], 100, 1), ([-999], 3, 40)])
def test_frequent_sentinels_blind_nothing_and_count_as_empty_later(sentinels, times, rows, tmp_path):
    values = 60 + 2 * noise(5000)
    for at, start in enumerate(np.linspace(10, 2900, times).astype(int)):
        values[start : start + rows] = sentinels[at % len(sentinels)]
    values[3500] += 30
    values[3800], values[4000:4200], values[4600:4700] = sentinels[0], values[4000:4200] + 10, sentinels[0]
    fastsvdd.SeriesDetector().fit(values[:3000]).save(tmp_path / "model")
    spike, shift, dead = fastsvdd.load(tmp_path / "model").incidents(values[3000:])
    assert (spike.raised, dead.kind, dead.first) == (500, "missing data", 1600)
    assert 1000 <= shift.raised < 1010


@pytest.mark.parametrize("usual", [0, 100])
def test_a_machine_that_often_idles_or_saturates_has_no_sentinel(usual):
    values = np.where(np.arange(3000) % 50 < 4, usual, 50 + 0.2 * noise(3000))
    assert fastsvdd.SeriesDetector().fit(values[:2000]).incidents(values[2000:]) == []


@pytest.mark.parametrize(
    "true_value",
    [20 + 0.15 * noise(12_000), 20.2 + 0.1 * noise(12_000), 20 + lfilter([0.03], [1, -0.99], noise(12_000, seed=1))],
)
def test_a_coarse_sensor_may_move_by_its_step_and_not_by_several(true_value):
    values = true_value.round()
    values[11_000] += 5
    assert raised(fastsvdd.SeriesDetector().fit(values[:5000]).incidents(values[5000:])) == [6000]


@settings(max_examples=8)
@given(st.sampled_from([1970, 2024, 2026, 2099]), st.integers(2, 97), st.sampled_from([1, 100]))
def test_one_wrong_year_raises_nothing(year, row, size):
    frame = log(200, 1)
    frame.loc[row, "timestamp"], frame.loc[150, "noise"] = frame.timestamp[row].replace(year=year), 15
    with pytest.warns(UserWarning, match=f"The time {year}"):
        assert raised(monitor("log").incidents(frame)) == [150]
    assert raised(watched(monitor("log").watch(), in_parts(frame, size))) == [150]


def test_a_clock_that_stays_a_year_ahead_is_followed():
    frame = log(60, 1)
    frame.loc[30:, "timestamp"] += pd.Timedelta(days=365)
    (hole,) = watched(monitor("log").watch(), in_parts(frame, 1))
    assert (hole.kind, hole.raised) == ("missing data", 31)


@pytest.mark.parametrize(("blip", "channel", "gap"), [(1, 2, 3), (1, 0, 30), (2, 3, 50)])
def test_a_wild_blip_swallows_no_lesser_fault_in_another_channel(blip, channel, gap):
    values = machine(600, 1)
    values[300, blip] = 65535
    assert raised(monitor().incidents(values)) == [300]
    values[300 + gap : 400 + gap, channel] += 4
    _, fault = monitor().incidents(values)
    assert fault.channels[0] == channel
    assert gap <= fault.raised - 300 < gap + 12


@pytest.mark.parametrize("period", [10, 40])
def test_a_crash_loop_stays_open_for_as_long_as_it_lasts(period):
    values, rows = machine(3000, 1), np.arange(3000)
    values[(rows >= 400) & (rows < 2400) & (rows % period < 2), 1] -= 20
    (incident,) = monitor().incidents(values)
    assert incident.first == 400
    assert 2400 - period < incident.last < 2400 + 130
    assert watched(monitor().watch(), in_parts(values, 77)) == [incident]


@pytest.mark.parametrize(
    "kind", ["on a slope", "among stray spikes", "in averages of five minutes", "half an hour late"]
)
def test_a_job_is_learned_and_missed(kind):
    rng, minutes = np.random.default_rng(0), np.arange(18 * DAY)
    values = 10 + noise(18 * DAY) + 20 * np.sin(minutes * 2 * np.pi / DAY) * (kind == "on a slope")
    for day in set(range(18)) - {16}:
        start = day * DAY + 120 + rng.integers(25 if kind == "half an hour late" else 8)
        values[start : start + 20] += 40
    values[[3000, 7000, 9000, 12_500, 15_000]] += 40 * (kind == "among stray spikes")
    step = 5 if "averages" in kind else 1
    model, later = split(timed(values.reshape(-1, step).mean(axis=1), f"{step}min"), 14 * DAY // step)
    (skipped,) = model.incidents(later)
    assert 0 < skipped.raised * step - (2 * DAY + 120) < 120


def test_one_week_shows_the_shifts_of_working_days():
    frame = timed(noise(3 * 7 * 288), "5min")
    is_on = frame.time.dt.hour.between(8, 17) & (frame.time.dt.day_of_week < 5)
    model, later = split(frame[is_on], is_on.sum() // 3)
    assert model.incidents(later) == []
    model, later = split(frame.assign(load=frame.load + 50 * (is_on & (frame.time.dt.day != 22))), 7 * 288)
    assert [str(each.start)[:13] for each in model.incidents(later)] == ["2025-01-22 08"]


def test_a_fault_has_recovered_though_a_shift_has_begun_since():
    frame = timed(noise(10 * 288), "5min")
    frame["load"] += 50 * frame.time.dt.hour.between(8, 17)
    frame.loc[8 * 288 + 60, "load"] = 30
    model, later = split(frame, 7 * 288)
    assert [each.ending for each in model.incidents(later)] == ["recovered"]


def test_a_daily_season_holds_whatever_the_hour_of_its_rows():
    frame = timed(1000 * np.resize([1, 1, 1, 1, 1.1, 0.5, 0.4], 200) + 30 * noise(200), "D")
    frame.loc[170, "load"] -= 300
    model, later = split(frame.assign(time=frame.time + pd.Timedelta(hours=12)), 140)
    assert raised(model.incidents(later)) == [30]


def test_a_total_that_seldom_rises_is_a_counter_by_its_name():
    rises = np.random.default_rng(0).poisson(0.003, 4000)
    rises[3500:3520] = 5
    total = rises.cumsum()
    total[2000:] -= total[1999]
    model, later = split(timed(total).rename(columns={"load": "errors_total"}), 3000)
    (burst,) = model.incidents(later)
    assert (burst.raised, burst.value, burst.expected) == (500, 5, 0)


def test_a_fall_below_zero_is_no_reset():
    level = np.random.default_rng(0).poisson(50, 2000).cumsum()
    level[1500:] -= 2 * level[1500]
    assert raised(fastsvdd.SeriesDetector().fit(level[:1000]).incidents(level[1000:]))[:1] == [500]


def test_a_channel_that_one_machine_never_had_is_missing_only_on_the_others():
    train, later = fleet(600), fleet(100, 5)
    model = fastsvdd.SeriesDetector(by="host").fit(train.assign(load=train.load.mask(train.host == "c")))
    assert [each.series for each in model.incidents(later.assign(load=later.load.mask(later.host != "a")))] == ["b"]


@pytest.mark.parametrize("blip", [1, 4, 10])
def test_a_short_outage_in_training_hides_no_long_one(blip):
    up = np.ones(8000)
    up[2222 : 2222 + blip] = up[6700:] = 0
    (outage,) = fastsvdd.SeriesDetector().fit(up[:6000]).incidents(up[6000:])
    assert 700 <= outage.raised < 740


def test_a_total_that_halves_has_not_been_reset():
    frame = timed(noise(900)).assign(memory_total=np.where(np.arange(900) < 800, 16e9, 8e9))
    model, later = split(frame, 600)
    assert raised(model.incidents(later)) == [200]


def test_a_busy_host_does_not_hide_a_quiet_ones_first_errors():
    quiet, busy = timed(np.zeros(3000)), timed(np.random.default_rng(0).poisson(500, 3000))
    quiet.loc[2500:2560, "load"] = 5
    both = pd.concat([quiet.assign(host="a"), busy.assign(host="b")])
    model = fastsvdd.SeriesDetector(by="host").fit(both[both.index < 2000])
    assert [each.series for each in model.incidents(both[both.index >= 2000])] == ["a"]


def test_a_weekly_job_of_two_hours_is_normal_after_three_weeks():
    frame = timed(20 + 2 * noise(5 * 2016), "5min")
    frame.loc[(frame.time.dt.day_of_week == 6) & frame.time.dt.hour.between(4, 5), "load"] += 30
    model, later = split(frame, 3 * 2016)
    assert model.incidents(later) == []


def test_a_missed_shift_was_expected_at_its_usual_level():
    frame = timed(5 + noise(4 * 2016), "5min")
    times = frame.time.dt
    frame.loc[(times.day_of_week < 5) & times.hour.between(6, 21) & (times.day != 29), "load"] += 80
    model, later = split(frame, 3 * 2016)
    assert model.incidents(later)[0].expected == pytest.approx(85, abs=5)


@pytest.mark.parametrize("has_zone", [True, False])
@pytest.mark.parametrize("start", ["2025-03-06", "2025-10-02"])
def test_summer_time_pages_neither_a_daily_pattern_nor_a_counter(start, has_zone):
    times = pd.date_range(start, periods=672, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"time": times if has_zone else times.tz_localize(None)})
    frame["load"] = 20 + noise(672) + 50 * frame.time.dt.hour.between(8, 16)
    frame["requests_total"] = np.random.default_rng(0).poisson(1000, 672).cumsum()
    model, later = split(frame, 504)
    assert model.incidents(later) == watched(model.watch(), in_parts(later, 1)) == []


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_repeated_hour_of_autumn_may_come_in_any_cuts(size):
    frame = log(900, start="2025-10-23 06:00", freq="5min", tz="Europe/Berlin")[["timestamp", "noise"]]
    model, later = split(frame.assign(timestamp=frame.timestamp.dt.tz_localize(None)), 781)
    assert watched(model.watch(), in_parts(later, size)) == []
