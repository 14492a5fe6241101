"""The laws of docs/laws.md, on generated tables. FASTSVDD_LAW_EFFORT=50 tries fifty times as many."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastsvdd
from tests.laws.judges import (
    FAST,
    OF_ROWS,
    OUTLIERS,
    SERIES,
    RefusedError,
    command,
    over,
    piped,
    results,
    scratch_folder,
)
from tests.laws.tables import FAULT, FILES, OBJECTS, Plant, cuts, is_measured, plants, spellings
from tests.photographs import write_folder

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning")]
EFFORT = int(os.environ.get("FASTSVDD_LAW_EFFORT", "1"))


def law(examples):
    """Each example draws what it needs from ``data``, and runs in an empty folder."""
    chosen = settings(
        max_examples=examples * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # A table from another seed is no simpler.
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: pytest.mark.timeout(300 * EFFORT)(chosen(given(data=st.data())(scratch_folder()(test))))


def written(frame, name, suffix="csv"):
    FILES[suffix](frame, path := Path(f"{name}.{suffix}"))
    return path


def assert_same(scores, expected):
    """Up to the rounding of float32, which may depend on a row's place in its batch."""
    assert_allclose(scores, expected, rtol=1e-4, atol=1e-5 * np.median(np.abs(expected)))


def one_of(data, choices):
    return data.draw(st.sampled_from(list(choices)))


@over(*OF_ROWS, SERIES, OUTLIERS)
@law(4)
def test_entry(judge, data):
    tables = data.draw(plants(judge.is_log)).tables()
    expected = judge.scores(*tables)
    paths = [written(frame, at, one_of(data, FILES)) for at, frame in enumerate(tables)]
    assert_same(judge.scores_by_command(paths[:1], paths[1:]), expected)
    forms = [OBJECTS[one_of(data, OBJECTS)](frame) for frame in tables]
    train, later = (one_of(data, pair) for pair in zip(forms, paths, strict=True))
    assert_same(judge.scores(train, later), expected)
    if judge is not OUTLIERS:
        assert_same(fastsvdd.load_model("model").anomaly_score(forms[1]), expected)
        command("score", "model", "out.csv", "-o", "again.parquet")  # What the command writes is the same table.
        assert_same(pd.read_parquet("again.parquet").anomaly_score, expected)


@over(*OF_ROWS, SERIES)
@law(2)
def test_entry_of_calibrate_and_incidents(judge, data):
    plant = data.draw(plants(judge.is_log))
    (train, later), fresh, suffix = plant.tables(), plant.rows(300, 1000), one_of(data, FILES)
    judge.fit(written(train, "train"))
    command("calibrate", "model", written(fresh, "fresh", suffix), "-o", "model")
    model = judge.make().fit(train).calibrate(fresh)
    assert fastsvdd.load("model").threshold_ == pytest.approx(model.threshold_, rel=1e-4)
    if judge.is_log:
        command("incidents", "model", written(later, "later", suffix), "-o", "out.csv")
        assert results()["first"].tolist() == [incident.first for incident in model.incidents(later)]


@over(*OF_ROWS, SERIES, OUTLIERS)
@law(4)
def test_order_of_columns(judge, data):
    tables = data.draw(plants(judge.is_log)).tables()
    moved = [frame[data.draw(st.permutations(frame.columns[::-1].tolist()))] for frame in tables]
    assert_same(judge.scores(*moved), judge.scores(*tables))


def share_within_chance(rate, rows):
    """Four deviations of a share that a threshold from a fifth of the rows gives among as many fresh ones."""
    return pytest.approx(rate, abs=4 * (rate * (1 - rate) * 6 / rows) ** 0.5)


@over(*OF_ROWS)
@law(2)
def test_order_of_rows(judge, data):
    plant = data.draw(plants(measured=(12, 24), clusters=(10, 20))).unordered()
    train, fresh = plant.rows(1500), plant.rows(1500, 1500)
    train = train.sort_index() if not data.draw(st.booleans()) else train.sort_values(one_of(data, plant.names))
    assert judge.make(0.2).fit(train).is_anomaly(fresh).mean() == share_within_chance(0.2, 1500)


@law(4)
def test_order_of_rows_for_outliers(data):
    table = pd.concat(data.draw(plants()).unordered().tables(400), ignore_index=True)
    moved = table.sort_values(one_of(data, table.columns))
    scores = pd.DataFrame({"given": OUTLIERS.scores(table)})
    scores["moved"] = pd.Series(OUTLIERS.scores(moved), moved.index)
    assert scores.corr("spearman").given.moved > 0.99  # So short a table is not sampled.
    assert 400 + FAULT in scores.moved.nlargest(2)


@over(*OF_ROWS, OUTLIERS)
@law(4)
def test_pieces_of_files(judge, data):
    tables = data.draw(plants()).tables()
    paths = [
        [written(frame[cut], f"{side}-{at}", one_of(data, FILES)) for at, cut in enumerate(data.draw(cuts(len(frame))))]
        for side, frame in enumerate(tables)
    ]
    assert_same(judge.scores_by_command(*paths), judge.scores(*tables))


@law(8)
def test_pieces_of_a_log(data):
    train, later = data.draw(plants(is_log=True)).tables()
    model = SERIES.make().fit(train)
    watch = model.watch()
    reports = [each for cut in data.draw(cuts(len(later))) for each in watch.update(later[cut])] + watch.close()
    assert {(each.kind, each.first) for each in reports} == {(each.kind, each.first) for each in model.incidents(later)}


@law(3)
def test_pieces_of_a_stream(data):
    plant = data.draw(plants(measured=(4, 8), clusters=(3, 5))).unordered()
    train, fresh, model = plant.rows(8000 * plant.clusters), plant.rows(2000 * plant.clusters, 10**5), FAST.make()
    are_sites = not data.draw(st.booleans())  # Each piece is then one cluster.
    for _, piece in train.groupby(train.index if are_sites else np.arange(len(train)) // 3000):
        model.partial_fit(piece)
    shares = [
        pd.Series(each.is_anomaly(fresh), fresh.index).groupby(level=0).mean()
        for each in (model, FAST.make().fit(train))
    ]
    assert shares[0].mean() == share_within_chance(0.05, len(fresh))
    assert shares[0].max() < 2 * shares[1].max() + 0.05


@over(*OF_ROWS, SERIES, OUTLIERS)
@law(4)
def test_spelling(judge, data):
    tables, spelling = data.draw(plants(judge.is_log)).tables(400), data.draw(spellings)
    # A later file may be spelled otherwise, since its decimals show how. Only its units and dates must be the same.
    other = replace(data.draw(spellings), unit=one_of(data, [spelling.unit, "{}"]), times=spelling.times)
    has_decimals = any(name.startswith(("pressure", "balance", "cost")) for name in tables[0])
    paths = spelling.write(tables[0], "train.csv"), (other if has_decimals else spelling).write(tables[1], "later.csv")
    try:
        scores = judge.scores_by_command(paths[:1], paths[1:])
    except RefusedError as error:
        assert not has_decimals, error  # noqa: PT017
        assert "--decimal" in str(error)  # noqa: PT017
    else:
        assert_same(scores, judge.scores(*tables))


BAD_CELLS = [
    "4111111111111111",
    "70 Kg",
    "ERR",
    "",
    "0070",
    "60,5",
    "1e300",
    "inf",
    "2025-01-01",
    "#DIV/0!",
    "3.5",
    "\0",
]


def with_bad_cell(data, frame, rows):
    """The table as text with one bad cell, and that cell's row."""
    row, name = one_of(data, rows), one_of(data, [name for name in frame if name != "time"])
    frame = frame.astype({name: object})
    frame.loc[row, name] = one_of(data, BAD_CELLS)
    return frame, row


def in_units(data, frame):
    unit = one_of(data, ["", " kg"])
    return frame.assign(
        **{name: frame[name].map(lambda value: f"{value:.12g}{unit}", "ignore") for name in filter(is_measured, frame)}
    )


def columns_in(report):
    """The names that a command's report says it uses and leaves out."""
    lines = [line.partition(": ")[2] for line in report.splitlines() if line.startswith("Columns")]
    return [[each.split()[0] for each in line.split(", ")] for line in lines]


@over(*OF_ROWS, SERIES)
@law(4)
def test_one_cell_in_training(judge, data):
    train, later = data.draw(plants(judge.is_log)).tables()
    spoiled, row = with_bad_cell(data, train := in_units(data, train), range(len(train)))
    expected = columns_in(judge.fit(written(train, "clean")))
    try:
        assert columns_in(judge.fit(written(spoiled, "spoiled"))) == expected
    except RefusedError as error:
        assert f"line {row + 2}" in str(error)  # noqa: PT017
    else:
        assert fastsvdd.load("model").is_anomaly(later)[FAULT]


@over(*OF_ROWS)
def test_a_wild_cell_does_not_hide_a_less_wild_one(judge):
    train, later = Plant(0, ("cost0", "fine1", "open"), clusters=1, gaps=0, wild=True).tables()
    train = train.astype(float).assign(constant=7.0)
    train.loc[3, "open"] = 4111111111111111
    assert judge.make().fit(train).is_anomaly(later.assign(constant=7.0))[FAULT]


@over(*OF_ROWS)
def test_a_wild_cell_does_not_raise_the_threshold(judge):
    train, fresh = np.random.default_rng(0).normal(size=(2, 1500, 12))
    train[7, 0] = 1500 * 35  # The square of the mean is then nearly the number of rows.
    assert judge.make(0.2).fit(train).is_anomaly(fresh).mean() == share_within_chance(0.2, 1500)


@law(10)
def test_one_cell_among_outliers(data):
    table = in_units(data, pd.concat(data.draw(plants()).tables(), ignore_index=True))
    spoiled, _ = with_bad_cell(data, table, range(200))
    reports = [command("outliers", written(frame, "table"), "--top", 3, "-o", "out.csv") for frame in (table, spoiled)]
    assert columns_in(reports[1]) == columns_in(reports[0])
    assert 200 + FAULT + 2 in results().line.tolist()


BAD_LINES = {
    "cut off": lambda line: line.partition(",")[0].strip("\0") or "7",  # An empty line is no row.
    "too long": lambda line: f"{line},9,9",
    "garbage": lambda line: "*** restart ***",
}


@over(*OF_ROWS, SERIES)
@law(4)
def test_one_cell_or_line_at_scoring(judge, data):
    train, later = data.draw(plants(judge.is_log)).tables()
    expected = judge.scores_by_command([written(train, "train")], [written(later, "later")])
    spoiled, row = with_bad_cell(data, later, range(len(later)))
    lines = spoiled.to_csv(index=False).splitlines()
    lines[row + 1] = one_of(data, [str, *BAD_LINES.values()])(lines[row + 1])
    Path("spoiled.csv").write_text(text := "\n".join(lines) + "\n")
    with piped(text.encode()):
        command("score", "model", one_of(data, ["spoiled.csv", "-"]), "-o", "out.csv")
    # A log's later rows have the bad one in their windows.
    others = np.arange(row) if judge.is_log else np.delete(np.arange(len(later)), row)
    assert len(results()) == len(later)
    if judge.is_log:
        with piped(text.encode()):
            assert row == FAULT or "anomaly" in command("incidents", "model", "-")
    elif len(others):
        assert_same(results().anomaly_score[others], expected[others])


@pytest.fixture(scope="module")
def elsewhere():
    """Runs a command in a process that may use only the instructions of the oldest processors."""
    script = """
import contextlib, json, sys, fastsvdd.cli
for folder, words in map(json.loads, sys.stdin):
    with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        status = fastsvdd.cli.main(words)
    print(status, flush=True)
"""
    environment = os.environ | {"FASTSVDD_ISA": "baseline", "PYTHONPATH": str(Path(fastsvdd.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes) as process:

        def run(line):
            print(json.dumps([str(Path.cwd()), line.split()]), file=process.stdin, flush=True)
            assert process.stdout.readline() == "0\n"

        yield run


@over(*OF_ROWS, SERIES)
@law(3)
def test_machine(judge, elsewhere, data):
    plant = data.draw(plants(judge.is_log))
    judge.scores_by_command([written(plant.rows(300), "train")], [written(plant.rows(500, 300), "later")])
    elsewhere("score model later.csv -o there.csv")
    here, threshold = results(), fastsvdd.load("model").threshold_
    is_clear = abs(here.anomaly_score - threshold) > 0.01 * abs(threshold)
    assert_array_equal(results("there.csv").is_anomaly[is_clear], here.is_anomaly[is_clear])


@law(3)
def test_machine_for_outliers(elsewhere, data):
    command("outliers", written(data.draw(plants()).rows(500), "table"), "-o", "out.csv")
    elsewhere("outliers table.csv -o there.csv")
    assert_same(results("there.csv").anomaly_score, results().anomaly_score)


@law(1)
def test_entry_and_machine_for_photographs(elsewhere, data):
    """A backlit washer's ground has noise of one grey level, which a backbone magnifies along with its rounding."""
    pytest.importorskip("transformers")
    rng, radii = np.random.default_rng(data.draw(st.integers(0, 2**32))), np.hypot(*np.mgrid[-100:100, -100:100])
    ground = np.where((radii > 30) & (radii < 65), 25, 250 - data.draw(st.integers(0, 100)))
    good, later = np.split((ground + rng.normal(size=(13, 200, 200))).round().clip(0, 255).astype(np.uint8), [10])
    write_folder(Path("good"), good)
    write_folder(Path("later"), later, one_of(data, [".png", ".tif", ".bmp"]))
    elsewhere("fit good --method defects --set size=168 --false-alarm-rate 0.1 -o model")
    elsewhere("score model later -o there.csv")
    model = fastsvdd.load("model")
    assert_allclose(model.anomaly_score(list(later)), results("there.csv").anomaly_score, atol=0.1 * model.threshold_)


def reading_commands(judge):
    """The commands that apply, each up to its DATA."""
    if judge is OUTLIERS:
        return [["outliers"]]
    return [["score", "model"], ["calibrate", "model"], ["fit", "--method", judge.method]] + [
        ["incidents", "model"]
    ] * judge.is_log


@over(*OF_ROWS, SERIES, OUTLIERS)
@law(4)
def test_nothing_is_passed_over_in_silence(judge, data):
    plant = data.draw(plants(judge.is_log))
    (train, _), words = plant.tables(), one_of(data, reading_commands(judge))
    if judge is not OUTLIERS:
        judge.fit(written(train, "train"))
    Path("data/deep").mkdir(parents=True)
    later = plant.rows(300, 200)
    path, stray = written(later, "data/a"), one_of(data, ["a.csv.1", "deep/b.log", "c.txt", "d"])
    Path("data", stray).write_bytes(path.read_bytes())
    is_summed = words[0] != "fit" and "note" in later and not judge.is_log and data.draw(st.booleans())
    if is_summed:
        written(pd.concat([later, later.select_dtypes("number").sum().to_frame().T.assign(note="Total")]), "data/a")
    printed = command(*words, "data", "-o", "out")
    assert stray in printed
    if words[0] in ("fit", "outliers"):
        assert sorted(sum(columns_in(printed), [])) == sorted(plant.names)  # noqa: RUF017
    if words[0] == "score":
        assert len(results("out")) == 300 + is_summed
    assert not is_summed or any(word in printed for word in ("summary", "left out: 1 "))


@over(FAST, SERIES, OUTLIERS)
@law(6)
def test_no_output_replaces_anything_but_an_earlier_output(judge, data):
    plant = data.draw(plants(judge.is_log))
    Path("data").mkdir()
    files = [written(plant.rows(200, 200 * at), name) for at, name in enumerate(["data/a", "linked", "other"])]
    files.append(written(plant.rows(9), "unread", one_of(data, ["parquet", "csv.gz", "tsv"])))
    Path("data/b.csv").symlink_to("../linked.csv")
    if judge is not OUTLIERS:
        judge.fit(written(plant.rows(200, 1000), "train"))
    words, before = one_of(data, reading_commands(judge)), [file.read_bytes() for file in files]
    with (
        files[0].open() as file,
        patch.object(sys, "stdin", file),
        pytest.raises(RefusedError, match="would replace"),
    ):
        command(*words, one_of(data, ["-", "data", "data/a.csv"]), "-o", one_of(data, [*files, "data/b.csv"]))
    assert [file.read_bytes() for file in files] == before
    for _ in range(2):
        command(*words, "data/a.csv", "-o", f"out{''.join(files[-1].suffixes)}")
