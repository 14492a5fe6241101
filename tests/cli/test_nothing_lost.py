"""A command names what it passes over, keeps what is not its own, and prints only text."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fastsvdd
from tests.command_line import HEALTHY, WEEK, table, text
from tests.laws.judges import piped


def test_a_row_of_totals_is_named_and_not_judged(run):
    Path("summed.csv").write_text(f"{text(WEEK)}Total,,3600.5,18000.25,,\n")
    assert "line 62 is a summary" in run("fit summed.csv -o other", 1).err
    printed = run("score model summed.csv")
    assert table(printed).reason.iloc[-1] == "not scored: a summary of other rows"
    assert "1 with a summary" in printed.err
    printed = run("outliers summed.csv --top 99")
    assert printed.out == run("outliers week.csv --top 99").out
    assert "line 62 is a summary of other rows, and not data. It is left out." in printed.err
    with pytest.warns(UserWarning, match="is a summary"):
        assert len(fastsvdd.find_outliers(pd.read_csv("summed.csv"), top=99)) == 60


@pytest.mark.parametrize("label", ["All", "Gesamt", ""])
def test_a_row_that_adds_up_is_a_summary_under_any_name(run, monkeypatch, label):
    totals = f"{label},,{WEEK.température.sum():.1f},{WEEK['oil pressure'].sum():.0f},,\n"
    Path("summed.csv").write_text(text(WEEK) + totals)
    assert "line 62 is a summary" in run("fit summed.csv -o other", 1).err
    assert run("outliers summed.csv --top 99").out == run("outliers week.csv --top 99").out
    monkeypatch.setattr("fastsvdd.data.text._PIECE_BYTES", 500)
    assert table(run("score model summed.csv")).anomaly_score.isna().tolist() == [False] * 60 + [True]
    with piped((text(WEEK) + totals).encode()):
        assert "1 with a summary" in run("score model -").err


@pytest.mark.parametrize(
    ("values", "is_summary"),
    [([1, 2, 2, 5], False), ([1] * 10 + [10], True), ([1] * 10 + [10.015], False), ([1] * 10 + [10.005], True)],
)
def test_a_sum_of_few_rows_or_a_near_one_may_be_chance(run, values, is_summary):
    Path("counts.csv").write_text(text(pd.DataFrame({"a": values})))
    assert ("is a summary" in run("fit counts.csv -o other --set width=64", int(is_summary)).err) == is_summary


@pytest.mark.parametrize("label", ["Subtotal", "Total (60 rows)", "Average:"])
def test_a_summarys_name_needs_no_sums(run, label):
    Path("summed.csv").write_text(f"{text(WEEK)}{label},,60.1,299,,\n")
    assert "1 with a summary" in run("score model summed.csv").err


def test_a_known_category_in_the_last_row_is_no_summary(run):
    HEALTHY.replace("idle", "average").to_csv("grades.csv", index=False)
    run("fit grades.csv -o other")
    WEEK[:3].assign(mode=["load", "load", "average"]).to_csv("three.csv", index=False)
    assert table(run("score other three.csv")).anomaly_score.notna().all()


def test_a_duration_reads_back(run):
    HEALTHY.assign(wait=pd.to_timedelta(HEALTHY.température.round(), "s")).to_parquet("waits.parquet")
    run("fit waits.parquet -o other")
    run("score other waits.parquet -o out.csv")
    again = table(run("score other out.csv"))
    assert again.wait.tolist() == HEALTHY.température.round().tolist()
    np.testing.assert_allclose(again.anomaly_score, again.earlier_anomaly_score)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows replaces no file that is open")
def test_a_table_on_standard_input_is_not_replaced(run):
    run("score model week.csv -o scored.csv")
    usual = os.dup(0)
    for name in ("week.csv", "scored.csv"):
        before = Path(name).read_bytes()
        with Path(name).open() as file:
            os.dup2(file.fileno(), 0)
            message = run(f"outliers - -o {name}", 1).err
            os.dup2(usual, 0)
        assert f"would replace {name}. Choose" in message
        assert Path(name).read_bytes() == before
    os.close(usual)


def test_an_output_replaces_only_one_of_its_kind(run):
    pytest.importorskip("matplotlib")
    Image.new("L", (9, 9)).save("photograph.png")
    run("score model week.csv -o scored.csv --plot plot.png")
    for line in (
        "fit -o healthy.csv week.csv",  # As the shell spells out `fit -o *.csv`.
        "fit week.csv -o scored.csv",
        "calibrate model -o healthy.csv week.csv",
        "score model -o healthy.csv week.csv",
        "outliers week.csv -o model",
        "score model week.csv --plot photograph.png",
    ):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        assert "which is not one" in run(line, 1).err
        assert {path: path.read_bytes() for path in Path().iterdir()} == before
    Path("empty").touch()
    for line in ("outliers week.csv -o scored.csv", "score model week.csv --plot plot.png -o empty"):
        run(line)


def test_results_that_someone_has_added_notes_to_are_not_replaced(run):
    HEALTHY.to_csv("week.csv", index=False)
    run("fit week.csv -o model")
    for name in "scored.parquet", "scored.parquet", "scored.csv", "scored.csv":
        run(f"score model week.csv -o {name}")
    pd.read_csv("scored.csv").assign(notes="checked").to_csv("scored.csv", index=False)
    assert "which is not one" in run("score model week.csv -o scored.csv", 1).err


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_a_folders_files_are_read_or_named(run):
    for name in ("logs", "elsewhere"):
        Path(name).mkdir()
    Path("logs/linked").symlink_to("../elsewhere")
    for at, name in enumerate(["logs/a.csv", "elsewhere/b.csv", "logs/a.csv.1", "logs/b.log", "logs/c.log"]):
        HEALTHY[80 * at : 80 * at + 80].to_csv(name, index=False)
    printed = run("fit logs -o logs/model.svdd")
    assert "160 rows of 2 files" in printed.out
    assert "name them as DATA: logs/a.csv.1, logs/b.log, logs/c.log." in printed.err
    run("score model week.csv -o scored.csv")
    Path("logs/scored.csv").symlink_to("../scored.csv")
    assert "input folder" in run("score model logs -o logs/scored.csv", 1).err


def test_calibrate_counts_the_rows_that_it_cannot_use(run):
    Path("cut.csv").write_text(f"{text(WEEK)}2024-05-01,7\n")
    assert "Rows left out: 1 " in run("calibrate model cut.csv -o other").out


class Terminal(io.BytesIO):
    def isatty(self):
        return True


def test_escape_codes_do_not_reach_the_terminal(run, monkeypatch):
    name = "oil\x1b]0;title\x07\x9b2J"
    for frame, path in ((HEALTHY, "old.csv"), (WEEK, "new.csv")):
        frame.rename(columns={"oil pressure": name}).replace("idle", "\x1b[31midle").to_csv(path, index=False)
    printed = [*run("fit old.csv -o other"), *run("info other"), *run("outliers new.csv")]
    printed += run("score other week.csv", 1)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal := Terminal()))
    run("score other new.csv")
    printed.append(terminal.getvalue().decode())
    assert "oil ]0;title" in printed[-1]
    assert not set("".join(printed)) & set("\x1b\x07\x9b")


def test_a_formula_behind_a_line_break_stays_text(run):
    WEEK[:2].assign(note=["=\n1+1", "\n=1+1"]).to_csv("notes.csv", index=False)
    assert table(run("score model notes.csv")).note.tolist() == ["'=\n1+1", "'\n=1+1"]


def test_a_table_whose_name_sets_it_aside_is_named(run):
    Path("logs/_delta_log").mkdir(parents=True)
    for name in ("a.csv", "_x.csv", "_SUCCESS", "_delta_log/0.json"):
        HEALTHY[:80].to_csv(f"logs/{name}", index=False)
    assert f"name them as DATA: {Path('logs/_x.csv')}." in run("fit logs -o other").err


@pytest.mark.parametrize(
    ("ending", "unscored"),
    [
        ("Total,,3600.5,18000.25,,\n", [60]),
        (",1,60,900,idle,average\n" + text(WEEK[:2], header=False), []),
        (",1,ERR,300,idle,\n" * 15, []),
    ],
    ids=["totals", "a note", "a burst"],
)
def test_a_files_last_rows_are_read_alike_wherever_a_piece_ends(run, monkeypatch, ending, unscored):
    Path("long.csv").write_bytes((text(WEEK) + ending).encode())
    expected = table(run("score model long.csv"))
    assert np.flatnonzero(expected.anomaly_score.isna()).tolist() == unscored
    for more in (0, ending.index("\n") + 1):
        monkeypatch.setattr("fastsvdd.data.text._PIECE_BYTES", len(text(WEEK).encode()) + more)
        pd.testing.assert_frame_equal(table(run("score model long.csv")), expected, rtol=1e-3)


def test_a_misspelt_category_is_expected_as_it_was_meant(run):
    regions = HEALTHY.assign(region=np.resize(["East", "East", "North", "South"], len(HEALTHY)))
    regions.to_csv("healthy.csv", index=False)
    regions[:8].assign(region="Nroth").to_csv("week.csv", index=False)
    run("fit healthy.csv -o model")
    assert run("score model week.csv").out.count("region Nroth, expected North") == 8
