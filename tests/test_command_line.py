"""The fastsvdd command, on files as people save them."""

import gzip
import io
import re
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fastsvdd
from fastsvdd.cli import METHODS, main
from tests.support import ROOT, gaussian, run_python

pytest.importorskip("duckdb")


def readings(count, seed=0):
    values = np.round(gaussian(count, 3, seed) * [2, 10, 1] + [60, 300, 0], 2)
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-03-01", periods=count, freq="2h"),
            "id": 1000 + np.arange(count),
            "température": values[:, 0],
            "oil pressure": values[:, 1],
            "mode": np.where(values[:, 2] > 0, "idle", "load"),
            "note": [f"checked, part {7919 * at % 1009}" for at in range(count)],
        }
    )


HEALTHY, WEEK = readings(400), readings(60, 1)
WEEK.loc[5, "oil pressure"] = -400


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds healthy.csv, week.csv and a model of the former."""

    def command(line, status=0):
        assert main(line.split() if isinstance(line, str) else line) == status, capfd.readouterr().err
        printed = capfd.readouterr()
        assert not status or len(printed.err.splitlines()) == 1
        return printed

    monkeypatch.chdir(tmp_path)
    HEALTHY.to_csv("healthy.csv", index=False)
    WEEK.to_csv("week.csv", index=False)
    command.report = command("fit healthy.csv -o model --set width=64").out
    return command


def table(printed, **options):
    return pd.read_csv(io.StringIO(printed.out), **options)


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
    assert f"Flagged {scored.is_anomaly.sum()} of 60" in printed.err
    assert "5% of normal rows" in printed.err


def text(frame, **options):
    return frame.to_csv(**{"index": False, **options})


def zipped(frame):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner.csv", text(frame))
    return buffer.getvalue()


def workbook(frame):
    frame.to_excel(buffer := io.BytesIO(), index=False, startrow=2)
    return buffer.getvalue()


FORMS = {
    "decimal commas.csv": lambda frame: text(frame, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "quoted commas.csv": lambda frame: text(frame, decimal=",", quoting=1),
    "tabs.tsv": lambda frame: text(frame, sep="\t", date_format="%m/%d/%Y %I:%M %p"),
    "bars.txt": lambda frame: text(frame, sep="|"),
    "mark and crlf.CSV": lambda frame: "\ufeff" + text(frame, lineterminator="\r\n"),
    "empty rows.csv": lambda frame: "\n" + text(frame).replace("\n", "\n\n,,,,,\n", 9) + "\n\n",
    "title.csv": lambda frame: "Pump 7 export\nMade,2024-05-01\n\n" + text(frame),
    "padded title.csv": lambda frame: "Pump 7 export;;;;;\n;;;;;\n" + text(frame, sep=";"),
    "no header.csv": lambda frame: text(frame, header=False),
    "no header and commas.csv": lambda frame: text(frame.iloc[:, 2:5], header=False, sep=";", decimal=","),
    "names.csv": lambda frame: text(frame.rename(columns=lambda name: f" {name.upper().replace(' ', '_')} ")),
    "spaces and case.csv": lambda frame: text(frame.iloc[:, :5]).replace(",", " , ").replace("idle", "IDLE", 7),
    "index.csv": lambda frame: frame.to_csv(),
    "last separator.csv": lambda frame: text(frame).replace("\n", ",\n").replace(",\n", "\n", 1),
    "packed.csv.gz": lambda frame: gzip.compress(text(frame).encode()),
    "packed.zip": zipped,
    "table.parquet": lambda frame: frame.astype({"mode": "category"}).to_parquet(),
    "book.xlsx": workbook,
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(run, tmp_path, name):
    expected = table(run("score model week.csv")).anomaly_score
    for prefix, frame in (("healthy ", HEALTHY), ("week ", WEEK)):
        contents = FORMS[name](frame)
        (tmp_path / (prefix + name)).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    run(["fit", f"healthy {name}", "-o", "other", "--set", "width=64"])
    for model, data in (("model", f"week {name}"), ("other", "week.csv"), ("other", f"week {name}")):
        assert table(run(["score", model, data])).anomaly_score.equals(expected)


@pytest.mark.parametrize("names", [[400, 410, 420], [0, 1, 2]])
def test_a_header_of_numbers_is_a_header(run, names):
    pd.DataFrame(gaussian(50, 3), columns=names).to_csv("spectra.csv", index=False)
    assert re.search(f"on 50 rows.*\nColumns used: {', '.join(map(str, names))}\n", run("fit spectra.csv -o other").out)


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


@pytest.mark.parametrize("row", [7, 30_000])
def test_a_stray_word_is_an_error_that_names_its_line(run, tmp_path, row):
    frame = readings(row + 50).astype({"oil pressure": object})
    frame.loc[row, "oil pressure"] = "ERR"
    (tmp_path / "bad.csv").write_text("Title\n\n" + text(frame))
    (tmp_path / "out.csv").write_text("kept")
    model = (tmp_path / "model").read_bytes()
    for line in ("fit bad.csv -o model", "score model bad.csv -o out.csv"):
        assert f"line {row + 4}: column 'oil pressure' holds numbers, but here has 'ERR'" in run(line, 1).err
    assert ((tmp_path / "out.csv").read_text(), (tmp_path / "model").read_bytes()) == ("kept", model)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows"),
        (text(HEALTHY).encode("cp1252"), "--encoding cp1252"),
        (text(HEALTHY).encode("utf-16"), "--encoding utf-16"),
        (b"a\tb\n1,234\t2\n2,345\t1\n", "decimals or thousands"),
        (b"value\n1,5\n2,25\n3,5\n1,75\n", "one column with decimal commas"),
        (b'a,b\n1,2\n3,"4\n5,6\n', "line 3: a quotation mark"),
        (b"a,b\n1,2\n3,1\n7\n5,6\n", "line 4 has another number of cells"),
        (b"a,b\n1,2 kg\n3,1.5 kg\n2,7 kg\n", "'b' holds numbers with a unit"),
        (b"name,b\nx,2\ny,1\nx,7\nTotal,10\n", "line 5 is a summary"),
        (b",a,b\n0,ERR,2.5\n1,1.2,2.6\n2,1.4,2.2\n3,1.1,2.0\n", "line 2: column 'a' holds numbers"),
        (b"a,a\n1,2\n3,1\n0,6\n", "2 columns named 'a'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_its_cause(run, tmp_path, contents, cause):
    (tmp_path / "odd.csv").write_bytes(contents)
    assert cause in run("fit odd.csv -o other", 1).err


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


@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_windows_at_their_last_row(run, method):
    run(f"fit healthy.csv -o series --window 4 --exclude mode --method {method}")
    assert "Window: 4 rows" in run("info series").out
    long = readings(9000, 2)  # Several batches.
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
    result = subprocess.run(command, input=text(WEEK), capture_output=True, text=True, cwd=ROOT, check=True)
    assert result.stdout == run("score model week.csv").out
    script = (
        "import sys, atexit, fastsvdd.cli as c; atexit.register(lambda: print('numpy' in sys.modules)); c.main(['-h'])"
    )
    assert run_python("-c", script).endswith("False\n")
