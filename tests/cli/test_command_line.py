"""The fastsvdd command, on files as people save them."""

import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fastsvdd
from fastsvdd.cli.arguments import METHODS
from tests.command_line import HEALTHY, WEEK, readings, table, text
from tests.support import ROOT, gaussian, run_python


def test_fit_reports_and_score_adds_to_the_rows_as_written(run):
    assert "400 rows" in run.report
    assert "Columns used: température, oil pressure, mode (2 categories)" in run.report
    assert "Columns left out: time (time), id (identifier), note (free text)" in run.report
    printed = run("score model week.csv")
    scored = table(printed)
    assert table(printed, dtype=str).iloc[:, :6].equals(pd.read_csv("week.csv", dtype=str))
    model, features = fastsvdd.load("model"), WEEK[["température", "oil pressure", "mode"]]
    np.testing.assert_allclose(scored.anomaly_score, model.anomaly_score(features), rtol=1e-12)
    np.testing.assert_allclose(scored.p_value, model.p_value(features))
    assert scored.is_anomaly.equals(scored.top_reason.notna())
    assert scored.top_reason[5] == "oil pressure"
    assert scored.columns[-1] == "reason"
    assert 280 < float(scored.reason[5].removeprefix("oil pressure -400.0, expected about ")) < 320
    assert f"Flagged {scored.is_anomaly.sum()} of 60" in printed.err
    assert "5% of normal rows" in printed.err


def test_columns_are_matched_by_name(run):
    WEEK.iloc[:, ::-1].assign(extra=1).to_csv("moved.csv", index=False)
    assert table(run("score model moved.csv")).p_value.equals(table(run("score model week.csv")).p_value)
    WEEK.drop(columns="mode").to_csv("short.csv", index=False)
    assert "lacks the model's columns mode" in run("score model short.csv", 1).err


def test_options_overrule_the_choice_of_columns(run):
    assert "used: id, température\n" in run("fit healthy.csv -o other --columns id,TEMPERATURE").out
    assert "used: oil pressure\n" in run("fit healthy.csv -o other --exclude mode température").out
    HEALTHY.assign(zone=HEALTHY.id % 3).to_csv("zones.csv")
    assert "zone (3 categories)" in run("fit zones.csv -o other --categorical zone").out
    assert "no column 'speed'" in run("fit healthy.csv -o other --exclude speed", 1).err


@pytest.mark.parametrize("row", [7, 900])
def test_a_stray_word_is_named_with_its_line_and_stops_only_a_fit(run, tmp_path, row, monkeypatch):
    monkeypatch.setattr("fastsvdd.data.text._PIECE_BYTES", 9000)
    frame = readings(row + 50).astype({"oil pressure": object})
    frame.loc[row, "oil pressure"] = "ERR"
    (tmp_path / "bad.csv").write_text("Title\n\n" + text(frame))
    model = (tmp_path / "model").read_bytes()
    fault = f"line {row + 4}: column 'oil pressure' holds numbers, but here has 'ERR'"
    assert fault in run("fit bad.csv -o model", 1).err
    assert (tmp_path / "model").read_bytes() == model
    printed = run("score model bad.csv")
    assert fault in printed.err
    assert table(printed).reason[row].startswith("oil pressure ERR, expected about")


def test_a_column_of_words_where_numbers_were_is_an_error_that_replaces_nothing(run, tmp_path):
    WEEK.assign(température="warm").to_csv("bad.csv", index=False)
    (tmp_path / "out.csv").write_text(earlier := "anomaly_score,p_value,is_anomaly,top_reason,reason\n")
    assert "line 2: column 'température' holds numbers" in run("score model bad.csv -o out.csv", 1).err
    assert (tmp_path / "out.csv").read_text() == earlier
    assert not list(tmp_path.glob(".*"))


def test_gaps_are_imputed_and_rows_that_cannot_be_scored_stay(run, tmp_path):
    HEALTHY.assign(température=HEALTHY.température.mask(HEALTHY.id % 9 == 0)).to_csv("gaps.csv", index=False)
    assert "Empty cells imputed: température (44)" in run("fit gaps.csv -o other").out
    lines = ["t,1,,300,idle,a", "t,2,inf,300,idle,a", "t,3,60", "t,4,,,,a", "t,5,60,300,idle,a,b", "t,6,60,300,idle,a"]
    (tmp_path / "odd.csv").write_text(text(WEEK) + "\n".join(lines))
    printed = run("score other odd.csv")
    scored = table(printed)[60:]
    assert scored.is_anomaly.isna().tolist() == [False, True, True, True, True, False]
    assert scored.top_reason[1:5].str.startswith("not scored").all()
    assert "Not scored: 2 with the wrong number of cells" in printed.err


def test_text_that_a_spreadsheet_would_run_stays_text(run):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-5.5", 'say "hi"\nagain', "007", "-"]
    WEEK[:8].assign(note=notes).rename(columns={"id": "=id"}).to_csv("notes.csv", index=False)
    scored = table(run("score model notes.csv"), dtype=str)
    assert scored.note.tolist() == [f"'{note}" for note in notes[:4]] + notes[4:]
    assert (scored.columns[1], scored["oil pressure"][5]) == ("'=id", "-400.0")
    run("score model notes.csv -o out.parquet")
    assert pd.read_parquet("out.parquet").note.tolist() == notes


def test_an_output_never_replaces_an_input(run, tmp_path):
    (tmp_path / "link.csv").hardlink_to("week.csv")
    for line in ("score model week.csv -o link.csv", "score model week.csv -o model", "fit week.csv -o ./week.csv"):
        assert "would replace" in run(line, 1).err


@pytest.mark.parametrize("method", [method for method in METHODS if method not in ("series", "defects")])
def test_every_method_scores_windows_at_their_last_row(run, method, monkeypatch):
    run(f"fit healthy.csv -o series --window 4 --exclude mode --method {method}")
    assert "Window: 4 rows" in run("info series").out
    monkeypatch.setattr("fastsvdd.data.text._PIECE_BYTES", 9000)
    long = readings(500, 2)
    long.to_csv("long.csv", index=False)
    scores, model = table(run("score series long.csv")).anomaly_score, fastsvdd.load("series")
    assert scores[:3].isna().all()
    np.testing.assert_allclose(
        scores[3:], model.anomaly_score(fastsvdd.sliding_windows(long.iloc[:, 2:4], 4)), rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize("spelling", [None, "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
def test_times_out_of_order_are_reported(run, spelling):
    HEALTHY.to_csv("ordered.csv", index=False, date_format=spelling)
    HEALTHY.iloc[[*range(50), 51, 50, *range(52, 400)]].to_csv("swapped.csv", index=False, date_format=spelling)
    assert not run("fit ordered.csv -o series --window 4").err
    for line in ("fit swapped.csv -o other --window 4", "score series swapped.csv"):
        assert "line 53: the times in 'time' are out of order" in run(line).err


def test_calibrate_labels_and_the_plot(run, tmp_path):
    pytest.importorskip("matplotlib")
    WEEK.assign(fault=WEEK.index == 5).to_csv("labelled.csv", index=False)
    assert "on 59 rows" in run("calibrate model labelled.csv -o model --false-alarm-rate 0.1 --label fault").out
    printed = run("score model labelled.csv --label fault --plot scores.png")
    assert "AUC: 1.0000" in printed.err
    assert table(printed).is_anomaly.sum() == 1 + 5
    assert Image.open("scores.png").size == (1000, 400)


def test_arrays(run):
    rows = gaussian(300, 4)
    np.save("rows.npy", rows)
    np.savez("rows.npz", X=rows, y=np.arange(300) % 2)
    run("fit rows.npz -o other")
    expected = fastsvdd.load("other").anomaly_score(rows)
    for name in ("rows.npy", "rows.npz"):
        np.testing.assert_allclose(table(run(f"score other {name}")).anomaly_score, expected)


def test_a_folder_of_images(run, tmp_path):
    (tmp_path / "parts").mkdir()
    for at, pixels in enumerate(np.random.default_rng(0).integers(100, 140, (60, 20, 24, 3), np.uint8)):
        Image.fromarray(pixels).save(f"parts/{at:02}.png")
    assert "3×20×24" in run("fit parts -o other").out
    Image.fromarray(np.eye(40, dtype=np.uint8) * 255).save("parts/scratched.jpg")
    (tmp_path / "parts/torn.png").write_text("torn")
    scored = table(run("score other parts"), index_col="file")
    assert scored.anomaly_score.idxmax() == "scratched.jpg"
    assert scored.top_reason["torn.png"] == "not scored: an unreadable image"
    assert "torn.png" in run("fit parts -o other", 1).err


@pytest.mark.heavy
def test_score_works_in_a_pipe_and_help_needs_no_torch(run, tmp_path):
    command = [sys.executable, "-m", "fastsvdd", "score", tmp_path / "model", "-"]
    result = subprocess.run(command, input=text(WEEK), capture_output=True, encoding="utf-8", cwd=ROOT, check=True)
    assert result.stdout == run("score model week.csv").out
    script = (
        "import sys, atexit, fastsvdd.cli as c; atexit.register(lambda: print('numpy' in sys.modules)); c.main(['-h'])"
    )
    assert run_python("-c", script).endswith("False\n")


def started(*arguments):
    command = [sys.executable, "-m", "fastsvdd", *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, cwd=ROOT)
    deadline = threading.Timer(120, process.kill)  # Or a reader would wait for ever for a line that never comes.
    deadline.daemon = True
    deadline.start()
    return process


@pytest.mark.heavy
def test_a_live_pipes_row_is_answered_before_the_next_comes(run, tmp_path):
    expected, lines = run("score model week.csv").out.splitlines(), text(WEEK).encode().splitlines(keepends=True)
    with started("score", tmp_path / "model", "-") as process:
        process.stdin.write(lines[0])
        for at in range(1, 8):
            process.stdin.write(lines[at])
            if at == 1:
                assert process.stdout.readline().decode().rstrip() == expected[0]
            assert process.stdout.readline().decode().rstrip() == expected[at]
    assert process.returncode == 0


@pytest.mark.heavy
def test_an_open_quotation_does_not_stall_a_live_pipe(run, tmp_path):
    expected, lines = run("score model week.csv").out.splitlines(), text(WEEK).encode().splitlines(keepends=True)
    with started("score", tmp_path / "model", "-") as process:
        process.stdin.write(b"".join([*lines[:3], b'"' + lines[3], lines[4]]))
        answers = [process.stdout.readline().decode().rstrip() for _ in range(5)]
    assert answers.pop(3).endswith("not scored: the wrong number of cells")
    assert answers == expected[:3] + expected[4:5]


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without telling it")
def test_a_terminated_score_leaves_no_file(run, tmp_path):
    with started("score", tmp_path / "model", "-", "-o", tmp_path / "out.csv") as process:
        process.stdin.write(text(WEEK).encode())
        while not list(tmp_path.glob(".*")) and process.poll() is None:
            time.sleep(0.02)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert sorted(path.name for path in tmp_path.iterdir()) == ["healthy.csv", "model", "week.csv"]


@pytest.mark.heavy
def test_score_imports_no_library_that_it_does_not_need(run, tmp_path):
    arguments = ["score", *(str(tmp_path / name) for name in ("model", "week.csv")), "-o", str(tmp_path / "out.csv")]
    unneeded = {"pandas", "sklearn", "scipy"}
    script = f"import sys, fastsvdd.cli as c; print(c.main({arguments}), {unneeded} & set(sys.modules))"
    assert run_python("-c", script).strip() == "0 set()"


def test_python_and_the_command_give_the_same_verdicts(run):
    rng = np.random.default_rng(0)
    for name, colours in (("old", ["Red", "red ", "Blue", "NA"]), ("new", ["RED", " blue", "NA", ""])):
        frame = pd.DataFrame(gaussian(400, 2, len(colours[1])), columns=["a", "b"]).round(3)
        frame.assign(colour=rng.choice(colours, 400), zip=rng.choice(["00501", "10001"], 400)).to_csv(name, index=False)
    run("fit old -o other")
    verdicts = table(run("score other new")).is_anomaly
    assert verdicts.mean() < 0.1
    for options in ({}, {"keep_default_na": False, "dtype": {"zip": str}}):
        assert np.array_equal(fastsvdd.load("other").is_anomaly(pd.read_csv("new", **options)), verdicts)


@pytest.mark.parametrize("method", ["fast-svdd", "deep-svdd --set epochs=2"])
def test_the_order_of_the_columns_does_not_change_the_model(run, method):
    HEALTHY.iloc[:, ::-1].to_csv("reversed.csv", index=False)
    scores = []
    for name in ("healthy.csv", "reversed.csv"):
        run(f"fit {name} -o other --method {method}")
        scores.append(table(run("score other week.csv")).anomaly_score)
    np.testing.assert_allclose(*scores, rtol=1e-6)


@pytest.mark.parametrize("method", ["one-class-svm", "kernel-svdd", "kernel-density"])
def test_a_kernel_sees_a_fault_in_a_narrow_column_and_so_does_its_file(run, method):
    old, new = (pd.DataFrame(gaussian(400, 2, seed) * [3, 400], columns=["a", "b"]) for seed in (0, 1))
    old.to_csv("old.csv", index=False)
    (new := new.assign(a=30.0)).to_csv("new.csv", index=False)
    run(f"fit old.csv -o other --method {method}")
    scored = table(run("score other new.csv"))
    assert scored.is_anomaly.all()
    assert fastsvdd.load("other").is_anomaly(new).all()
    assert scored.reason.str.removeprefix("a 30.0, expected about ").astype(float).abs().median() < 6


def test_a_reason_expects_what_goes_with_the_rest_of_the_row(run, tmp_path):
    rng = np.random.default_rng(0)
    miles, kind = rng.uniform(1, 20, 2000), rng.choice(["cab", "van"], 2000)
    fare = 3 + 2.5 * miles + rng.normal(0, 0.5, 2000)
    pd.DataFrame({"miles": miles, "fare": fare, "seats": np.where(kind == "van", 8, 4), "kind": kind}).to_csv("old.csv")
    (tmp_path / "new.csv").write_text("miles,fare,seats,kind\n2,520,4,cab\n18,,4,cab\n10,28,8,bus\n")
    run("fit old.csv -o other")
    first, second, third = table(run("score other new.csv")).reason
    assert float(first.removeprefix("fare 520.0, expected about ")) == pytest.approx(8, abs=1.5)
    assert second.startswith("fare empty") or second.startswith("miles")
    assert third == "kind bus, expected van"


def test_the_summary_says_what_the_share_means(run):
    assert "fastsvdd outliers healthy.csv" in run("score model healthy.csv").err
    assert len(run("score model week.csv").err.splitlines()) == 1
    WEEK.assign(température=WEEK.température + 9).to_csv("summer.csv", index=False)
    assert "has shifted since training, most in température (9" in run("score model summer.csv").err


def test_calibrate_without_data_changes_the_rate_and_training_rows_are_refused(run):
    expected = fastsvdd.load("model").calibrate(false_alarm_rate=0.01).threshold_
    assert "for 1% false alarms" in run("calibrate model --false-alarm-rate 0.01 -o other").out
    assert fastsvdd.load("other").threshold_ == expected > fastsvdd.load("model").threshold_
    assert "Training file: a header, separator ','" in run("info other").out
    assert "training rows" in run("calibrate model -o other healthy.csv", 1).err
    assert "--false-alarm-rate" in run("calibrate model -o other", 1).err


def test_with_groups_the_rate_holds_for_new_groups(run):
    for seed, name in enumerate(("old.csv", "new.csv")):
        rows = gaussian(300, 8, seed).repeat(5, axis=0) + 0.05 * gaussian(1500, 8, seed + 2)
        frame = pd.DataFrame(rows).add_prefix("x").assign(customer=[f"{name} {at // 5}" for at in range(1500)])
        frame.sample(frac=1, random_state=0).to_csv(name, index=False)
    assert "Groups: 300" in run("fit old.csv -o other --group customer").out
    assert table(run("score other new.csv")).is_anomaly.mean() < 0.11


def test_several_files_and_a_folder_of_them(run, tmp_path):
    (tmp_path / "logs").mkdir()
    HEALTHY[:150].to_csv("logs/a.csv", index=False)
    HEALTHY[150:300].iloc[:, ::-1].assign(extra=1).to_csv("logs/b.csv", index=False, sep=";", decimal=",")
    HEALTHY[300:].to_parquet("logs/c.parquet", index=False)
    expected = table(run("score model healthy.csv")).anomaly_score
    for data in ("logs", "logs/a.csv logs/b.csv logs/c.parquet"):
        assert "extra (not in the first file)" in run(f"fit {data} -o other --set width=64").out
        scored = table(run(f"score other {data}"))
        assert scored.anomaly_score.equals(expected)
        assert [*map(Path, scored.file[[0, 150, 300]])] == [
            Path("logs", name) for name in ("a.csv", "b.csv", "c.parquet")
        ]
        assert (scored.id.tolist(), scored.extra.sum()) == (HEALTHY.id.tolist(), 150)
    assert "391 windows of 3 files" in run("fit logs -o other --window 4").out
    assert "Groups: 3" in run("fit logs -o other --group file").out
    assert "input folder" in run("score model logs -o logs/a.csv", 1).err


@pytest.mark.parametrize("options", ["", "--window 3"])
def test_small_files_that_are_scored_together_keep_their_own_spellings_faults_and_windows(run, tmp_path, options):
    run(f"fit healthy.csv -o other --set width=64 {options}")
    (tmp_path / "days").mkdir()
    days = [readings(12, seed).astype({"oil pressure": object}) for seed in range(1, 6)]
    days[1].loc[4, "oil pressure"], days[3].loc[6, "mode"], days[4].loc[7, "température"] = "ERR", "stuck", np.inf
    for at, day in enumerate(days):
        (tmp_path / f"days/{at}.csv").write_text(text(day) + "Total,,720,3600,,\n" * (at == 0))
    days[2].infer_objects().to_csv("days/2.csv", index=False, sep=";", decimal=",")
    written = dict.fromkeys([*HEALTHY, "is_anomaly"], str)
    together = table(run("score other days"), dtype=written)
    alone = [table(run(f"score other days/{at}.csv"), dtype=written) for at in range(5)]
    pd.testing.assert_frame_equal(together.drop(columns="file"), pd.concat(alone, ignore_index=True), check_dtype=False)
    assert together.file.str[-5].tolist() == [str(at) for at, day in enumerate(alone) for _ in range(len(day))]
    assert together.reason.str.startswith("mode stuck").any()


@pytest.mark.parametrize("case", ["numbers at one time", "names in turn", "names in any order"])
def test_windows_of_interleaved_machines_are_refused(run, case):
    machine = np.random.default_rng(0).integers(3, size=399) if "any" in case else np.arange(399) % 3
    frame = HEALTHY[:399].assign(unit=machine if "numbers" in case else np.array(["A", "B", "C"])[machine])
    if "numbers" in case:
        frame["time"] = HEALTHY.time[:133].repeat(3).to_numpy()
    frame.assign(température=frame.température + 20 * machine * ("any" in case)).to_csv("mixed.csv", index=False)
    assert (
        "several series that take turns, told apart by 'unit'"
        in run("fit mixed.csv -o other --window 12 --exclude unit", 1).err
    )


def test_outliers_lists_lines_and_agrees_with_python(run, tmp_path):
    (tmp_path / "week.csv").write_text("Week 9\n\n" + text(WEEK))
    printed = run("outliers week.csv --top 3")
    assert re.match(
        r"line +anomaly_score +p_value +reasons\n +9 .* oil pressure -400.0, expected about [23]", printed.out
    )
    assert "Columns used: time, " in printed.err
    assert "left out: id (identifier), note (free text)" in printed.err
    run("outliers week.csv --top 10 -o out.csv")
    written, found = pd.read_csv("out.csv"), fastsvdd.find_outliers(WEEK, top=10)
    assert written.columns.tolist() == ["line", *WEEK.columns, "anomaly_score", "p_value", "reasons"]
    assert (written.line - 4).tolist() == (written.id - 1000).tolist() == [outlier.row for outlier in found]
    np.testing.assert_allclose(written.anomaly_score, [outlier.score for outlier in found])
    run("outliers week.csv --top 0 -o none.csv")
    assert pd.read_csv("none.csv").empty
