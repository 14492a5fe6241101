"""``fit --method series``, ``incidents``, and the other commands on such a model."""

import io
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import fastsvdd
from fastsvdd.cli import main
from tests.series_logs import CHANNELS, fleet, log, machine

LATER = fleet(500, 5)
LATER.loc[900, "noise"] += 15
LATER.loc[301:400, "load"] = LATER.load.where(LATER.host != "b")


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    def run(line, status=0):
        assert main(line.split()) == status, capfd.readouterr().err
        return capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    fleet(400).to_csv("healthy.csv", index=False)
    LATER.to_csv("later.csv", index=False)
    run.report = run("fit healthy.csv --method series --by host -o model").out
    return run


def test_incidents_are_those_of_python(command):
    assert "for a pager" in command.report
    assert "timestamp (the time), host (the machine)" in command.report
    lines = pd.read_csv(io.StringIO(command("incidents model later.csv").out), parse_dates=["start", "end"])
    expected = pd.DataFrame(fastsvdd.SeriesDetector(by="host").fit(fleet(400)).incidents(LATER))
    same = ["kind", "series", "start", "end", "first", "last", "raised"]
    assert lines[same].values.tolist() == expected[same].values.tolist()
    assert list(lines.channels) == list(expected.channels.str.join(", "))
    assert list(lines.line) == list(expected["first"] + 2)
    assert {("missing data", "b", "load"), ("anomaly", "a", "noise")} <= {
        *zip(lines.kind, lines.series, lines.channels, strict=True)
    }


def test_a_file_in_another_spelling_gives_the_same_incidents(command):
    german = LATER[LATER.columns[::-1]].rename(columns=str.upper)
    german.to_csv("german.csv", sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", index=False)
    assert command("incidents model german.csv").out == command("incidents model later.csv").out


def test_several_files_are_runs_and_the_picture_is_drawn(command, tmp_path):
    pytest.importorskip("matplotlib")
    for name in "ab":
        log(300, ord(name)).assign(known=np.arange(300) // 10 == 20).to_csv(f"{name}.csv", index=False)
    assert "580 rows of 2 files" in command("fit a.csv b.csv --method series --label known -o pump").out
    log(300, 3).replace(log(300, 3).flow[99], np.inf).to_csv("c.csv", index=False)
    command("incidents pump a.csv c.csv -o out.csv --plot out.png")
    worst = pd.read_csv("out.csv").sort_values("peak").iloc[-1]
    assert (worst.file, worst.raised, worst.channels[:4]) == ("c.csv", 99, "flow")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_models_from_python_work_with_files(command):
    values = machine(600, 1)
    values[300, 1] = 15
    np.savetxt("plain.csv", values, delimiter=",")
    log(600).assign(**dict(zip(CHANNELS, values.T, strict=True))).to_csv("named.csv", index=False)
    indexed = log(500).set_index("timestamp").rename_axis(None)
    for training, path in ((machine(500), "plain.csv"), (indexed, "named.csv")):
        fastsvdd.SeriesDetector().fit(training).save("own")
        assert 300 in pd.read_csv(io.StringIO(command(f"incidents own {path}").out)).raised.values


def test_score_calibrate_and_info(command):
    command("score model later.csv -o scored.csv")
    scored, model = pd.read_csv("scored.csv"), fastsvdd.load("model")
    assert np.allclose(scored.anomaly_score, model.anomaly_score(LATER), atol=1e-5)
    assert np.array_equal(scored.is_anomaly, model.is_anomaly(LATER))
    assert scored.top_reason[900] == "noise"
    value, expected = map(float, re.fullmatch(r"noise (\S+), expected about (\S+)", scored.reason[900]).groups())
    assert (value, expected) == (pytest.approx(LATER.noise[900]), pytest.approx(0, abs=1.5))
    assert "training rows" in command("calibrate model healthy.csv -o again", 1).err
    command("calibrate model later.csv --false-alarm-rate 0.1 -o again")
    assert fastsvdd.load("again").threshold_ == pytest.approx(model.calibrate(LATER, 0.1).threshold_)
    assert "SeriesDetector(by='host'" in command("info model").out


def test_a_ragged_row_counts_as_empty(command, tmp_path):
    lines = (tmp_path / "later.csv").read_text().splitlines()
    (tmp_path / "ragged.csv").write_text("\n".join([*lines[:700], "1,2", *lines[701:]]))
    printed = command("incidents model ragged.csv")
    assert "line 701" in printed.err
    assert 900 in pd.read_csv(io.StringIO(printed.out)).raised.values


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit healthy.csv --method series -o other", "--by"),
        ("fit healthy.csv --window 12 -o other", "--method series"),
        ("fit healthy.csv --by host -o other", "are for --method series"),
        ("fit healthy.csv --method series --window 5 -o other", "neither --window"),
        ("fit healthy.csv --method series --by site -o other", "no column 'site'"),
        ("incidents model later.csv -o later.csv", "would replace"),
    ],
)
def test_errors_name_the_cause(command, line, message):
    assert message in command(line, 1).err


def test_incidents_need_a_model_of_a_series(command):
    command("fit healthy.csv --set width=16 -o table")
    assert "--method series" in command("incidents table later.csv", 1).err


@pytest.mark.heavy
def test_a_live_pipe_gets_a_line_as_soon_as_an_incident_opens(command):
    frame = fleet(300, 5, "a")
    frame.loc[200, "noise"] += 15
    rows = frame.to_csv(index=False).splitlines(keepends=True)
    arguments = [sys.executable, "-m", "fastsvdd", "incidents", "model", "-"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        deadline = threading.Timer(120, process.kill)  # Or the reader would wait for ever for a line that never comes.
        deadline.daemon = True
        deadline.start()

        def next_line_of_the_spike(sent):
            process.stdin.write("".join(sent))
            process.stdin.flush()
            return next(line for line in process.stdout if line.endswith(",200\n"))

        assert next_line_of_the_spike(rows[:202]).startswith("opened,anomaly,a,")
        assert next_line_of_the_spike(rows[202:]).startswith("closed,anomaly,a,")
        process.stdin.close()
        assert process.wait(60) == 0


def test_the_picture_shows_the_channels_to_blame(command):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    model = fastsvdd.load("model")
    fastsvdd.plot.incidents(model, LATER[LATER.host == "a"], figure=figure)
    titles = [ax.get_title("left") for ax in figure.axes]
    assert "noise" in titles
    assert titles[-1] == "alarm score and threshold"
    band = figure.axes[titles.index("noise")].collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((-2.7, 2.7), abs=0.7)
    assert len(figure.axes[0].patches) == len(model.incidents(LATER[LATER.host == "a"]))


def test_a_new_machines_first_rows_are_not_scored(command):
    fleet(100, 5, "z").to_csv("new.csv", index=False)
    printed = command("score model new.csv")
    assert "Not scored: 100 with a new machine's first rows" in printed.err
    assert pd.read_csv(io.StringIO(printed.out)).p_value.isna().all()


def test_several_columns_name_a_machine_and_calibrate_takes_auto(command):
    fleet(400).assign(site="north").to_csv("sites.csv", index=False)
    LATER.assign(site="north").to_csv("later.csv", index=False)
    command("fit sites.csv --method series --by site --by host --false-alarm-rate 0.01 -o sites")
    assert "for a pager" in command("calibrate sites --false-alarm-rate auto -o sites").out
    assert "('north', 'a')" in pd.read_csv(io.StringIO(command("incidents sites later.csv").out)).series.values


def test_a_long_table_is_fitted_and_scored(command):
    for name, frame in (("healthy", fleet(400)), ("later", LATER)):
        frame.melt(["timestamp", "host"], var_name="metric").to_csv(f"long_{name}.csv", index=False)
    command("fit long_healthy.csv --method series --by host --channel metric -o long")
    long, wide = (
        pd.read_csv(io.StringIO(command(f"incidents {each}").out))
        for each in ("long long_later.csv", "model later.csv")
    )
    assert long[["kind", "series", "start", "end"]].equals(wide[["kind", "series", "start", "end"]])
    scored = pd.read_csv(io.StringIO(command("score long long_later.csv").out))
    assert scored.top_reason[len(LATER) + 900] == "noise"


def test_json_lines_keep_their_offsets_as_csv_does(command):
    for name, frame in (("healthy", fleet(400)), ("later", LATER)):
        frame = frame.assign(timestamp=frame.timestamp.dt.strftime("%Y-%m-%dT%H:%M:%S+05:00"))
        frame.to_csv(f"{name}.csv", index=False)
        frame.to_json(f"{name}.jsonl", orient="records", lines=True)
    command("fit healthy.jsonl --method series --by host -o json")
    starts = [pd.read_csv(io.StringIO(command(f"incidents json later.{kind}").out)).start for kind in ("csv", "jsonl")]
    assert starts[0].equals(starts[1])
    assert "2025-01-06 00:00:00+00:00" in starts[0].values


@contextmanager
def live_pager():
    arguments = [sys.executable, "-m", "fastsvdd", "incidents", "model", "-"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        deadline = threading.Timer(120, process.kill)
        deadline.daemon = True
        deadline.start()
        yield process
        deadline.cancel()


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_live_pipe_survives_bad_lines_and_says_what_it_skipped(command, form):
    frame = fleet(300, 5, "a")
    frame.loc[[20, 200], "noise"] += 15
    frame = frame.astype({"load": object, "timestamp": str})
    frame.loc[120:149, "load"], frame.loc[110, "timestamp"] = "ERR", "2025-01-0x"
    text = frame.to_csv(index=False) if form == "csv" else frame.to_json(orient="records", lines=True)
    rows = text.encode().splitlines(keepends=True)
    bad = [b'1,2,"cut\n', rows[0] * (form == "csv"), rows[99].replace(b"a", b"\xff"), b"\0" * 200 + b"\n", b"[1]\n"]
    with live_pager() as process:
        process.stdin.write(b"".join(rows[:100]))
        process.stdin.flush()
        next(line for line in process.stdout if line.startswith(b"closed,anomaly"))
        for part in [*bad, *map(b"".join, (rows[100:110], rows[110:111], rows[111:112], rows[112:122], rows[122:150]))]:
            process.stdin.write(part)
            process.stdin.flush()
            time.sleep(0.05)  # So that it is likely to be a batch of its own.
        process.stdin.write(b"".join(rows[150:]))
        process.stdin.flush()
        assert b"03:20:00" in next(line for line in process.stdout if line.startswith(b"opened,anomaly"))
        process.stdin.close()
        assert process.wait(60) == 0
        warnings = process.stderr.read().decode()
    assert all(part in warnings for part in ("line 101", "ERR", "2025-01-0x"))


@pytest.mark.heavy
def test_a_live_pipe_pages_when_rows_stop_coming(command):
    log(400, freq="100ms").to_csv("quick.csv", index=False)
    command("fit quick.csv --method series -o model")
    with live_pager() as process:
        process.stdin.write(log(50, 1, freq="100ms").to_csv(index=False).encode())
        process.stdin.flush()
        assert next(line for line in process.stdout if b"missing data" in line).startswith(b"opened")
        process.stdin.close()
        assert b"end of log" in process.stdout.read()
