"""A watch gives the incidents of the whole log, however the rows are cut, saved and resumed."""

import pickle
import subprocess
import sys
from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastsvdd
from tests.series_logs import CHANNELS, fleet, log, machine, missing, monitor, watched


@cache
def troubled_fleet():
    """Faults, gaps, a hole, repeats and an unknown machine, through the night on which summer time ends."""
    frame, rng = fleet(700, 3, "abd"), np.random.default_rng(0)
    local = (frame.timestamp + pd.Timedelta(days=292, hours=18)).dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
    frame["timestamp"] = local.dt.tz_localize(None)
    frame.loc[300:420, "noise"] += np.linspace(0, 9, 121)
    frame.loc[[900, 1000, 1502, 2099], "cycle"] += 6
    frame.loc[600:680, "load"] = frame.loc[606:750, "flow"] = frame.loc[2000:, "noise"] = np.nan
    frame[CHANNELS] = frame[CHANNELS].mask(rng.random((len(frame), 4)) < 0.02)
    kept = np.delete(np.arange(len(frame)), np.r_[1350:1440, 100:110])
    return frame.iloc[np.sort(np.r_[kept, 50:60, 899:902])].reset_index(drop=True)


@cache
def expected():
    incidents = monitor("fleet").incidents(troubled_fleet())
    assert len(missing(incidents)) >= 9
    assert len(incidents) >= len(missing(incidents)) + 6
    return incidents


@settings(max_examples=10)
@given(st.lists(st.integers(0, len(troubled_fleet())), max_size=25))
def test_any_cuts_give_the_same_incidents(cuts):
    bounds = sorted([0, *cuts, len(troubled_fleet())])
    assert watched(monitor("fleet").watch(), [troubled_fleet()[a:b] for a, b in pairwise(bounds)]) == expected()


def test_single_rows_give_the_same_incidents_and_each_opens_at_once():
    watch, opened, closed = monitor("fleet").watch(), [], []
    for position, row in enumerate(troubled_fleet().to_dict("records")):
        for incident in watch.update(row):
            (opened if incident.last is None else closed).append(incident)
            assert incident.last is not None or (incident.raised, incident.end) == (position, None)
    assert {each.raised for each in watch.open_incidents} <= {each.raised for each in opened}
    assert sorted(closed + watch.close(), key=lambda each: (each.raised, each.kind, each.first)) == expected()
    assert [each.raised for each in opened if each.kind == "anomaly"] == [
        each.raised for each in expected() if each.kind == "anomaly"
    ]


@pytest.mark.parametrize("cut", [350, 660, 1340, 2000])
def test_a_watch_resumes_from_a_file_or_a_pickle(cut, tmp_path):
    watch, rest = monitor("fleet").watch(), [troubled_fleet()[cut:]]
    watch.update(troubled_fleet()[:cut])
    watch.save(tmp_path / "watch")
    resumed, copied = monitor("fleet").watch(resume=tmp_path / "watch"), pickle.loads(pickle.dumps(watch))
    assert watched(resumed, rest) == watched(copied, rest) == watched(watch, rest) != []
    with pytest.raises(ValueError, match="another model"):
        monitor().watch(resume=tmp_path / "watch")


def test_memory_does_not_grow_with_the_rows():
    watch, sizes = monitor().watch(), []
    for seed in range(4):
        watch.update(machine(5000, seed) + 9 * seed)
        sizes.append(len(pickle.dumps(watch)))
    assert max(sizes) - min(sizes) < 1000


def test_a_row_may_be_a_vector_or_a_pandas_row():
    frame = log(200, 1)
    frame.loc[150, "noise"] = 15
    values = frame[CHANNELS].to_numpy()
    assert watched(monitor().watch(), values) == monitor().incidents(values) != []
    assert watched(monitor("log").watch(), [row for _, row in frame.iterrows()]) == monitor("log").incidents(frame)


@pytest.mark.filterwarnings("error")
def test_a_row_of_one_channel_may_be_a_number():
    series = pd.Series(machine(700)[:, 0], name="level")
    series[650] = 9
    model = fastsvdd.SeriesDetector().fit(series[:600])
    assert watched(model.watch(), series[600:].tolist()) == model.incidents(series[600:]) != []


def test_a_refused_call_leaves_the_watch_as_it_was():
    frame, watch = log(400, 1), monitor("log").watch()
    frame.loc[300, "noise"] = 15
    watch.update(frame[:200])
    with pytest.raises(ValueError, match="lacks the model's columns"):
        watch.update(frame[200:].drop(columns="load"))
    assert watched(watch, [frame[200:]])[-1] == monitor("log").incidents(frame)[-1]


@pytest.mark.parametrize("kind", ["array", "log"])
def test_one_infinite_cell_is_an_anomaly_and_the_rest_of_its_batch_is_judged(kind):
    frame = log(600, 1)
    frame.loc[100, "noise"], frame.loc[400, "cycle"] = -np.inf, 9
    incidents = watched(monitor(kind).watch(), [frame if kind == "log" else frame[CHANNELS].to_numpy()])
    assert [(each.raised, each.value) for each in incidents] == [(100, -np.inf), (400, 9)]


def test_late_rows_raise_nothing_and_a_clock_that_restarts_is_followed():
    frame = log(600, 1)
    frame.loc[450, "noise"] = 15
    parts = [frame[:100], frame[101:102], frame[100:101], frame[102:], frame]
    incidents = watched(monitor("log").watch(), parts)
    assert [each.raised for each in incidents if each.peak > 3] == [450, 1050]
    assert not missing(incidents)


def test_a_saved_model_scores_logs_without_torch_scikit_learn_or_scipy(tmp_path):
    monitor().save(tmp_path / "model")
    program = """
import sys
import numpy as np
from fastsvdd.methods.loading import read_model
from fastsvdd.methods.series.watch import SeriesMethods

class Saved(SeriesMethods):
    verbose = False

    def _fitted(self):
        return read_model(sys.argv[1])

rows = np.random.default_rng(0).normal(size=(300, 4))
for name in ("anomaly_score", "alarm_score", "is_anomaly", "p_value", "explain", "incidents"):
    getattr(Saved(), name)(rows)
Saved().watch().update(rows)
assert not {"torch", "sklearn", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "model"], check=True)
