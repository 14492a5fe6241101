"""New processes, the command line, single rows, and tables that are larger than memory."""

import compileall
import subprocess
import sys
from functools import partial
from itertools import chain

import joblib
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn import ensemble, neighbors

import fastsvdd
from benchmarks.support.comparison import python, timed
from benchmarks.support.memory import peak_of_process
from benchmarks.support.methods import METHODS, OURS
from benchmarks.support.peers import ScikitLearn
from benchmarks.support.tables import frame_of, seeded_rows

PANDAS = "import joblib, pandas as pd\nfrom sklearn.ensemble import IsolationForest\nrows = pd.read_csv('rows.csv')\n"
SCORE = """
model = joblib.load("forest")
scores = -model.score_samples(rows)
rows.assign(anomaly_score=scores, is_anomaly=scores > -model.offset_).to_csv("theirs.csv", index=False)
"""
# Each command, a script that does its job, and the least ratio.
COMMANDS = {
    "score": ("score model rows.csv -o ours.csv", SCORE, 4),
    "outliers": (
        "outliers rows.csv",
        "print(rows.iloc[IsolationForest().fit(rows).score_samples(rows).argsort()[:20]])",
        4,
    ),
    "incidents": ("incidents series rows.csv -o ours.csv", SCORE, 4),
    "fit": ("fit rows.csv -o other", "joblib.dump(IsolationForest().fit(rows), 'other forest')", 1),
}


@pytest.fixture(scope="module", autouse=True)
def compiled():
    compileall.compile_dir(fastsvdd.__path__[0], quiet=1)  # As pip does when it installs us or the peer.


def test_help(compare):
    compare.speed(
        "fastsvdd --help", python("-m", "fastsvdd", "--help"), {"a bare Python start": python("-c", "")}, 1 / 3
    )


@pytest.mark.parametrize(
    ("command", "count"), [*((name, 1000) for name in COMMANDS), pytest.param("score", 10**6, marks=pytest.mark.long)]
)
def test_a_command(compare, tmp_path, command, count):
    (line, script, target), rows = COMMANDS[command], frame_of(20_000 + count, 20)
    pyarrow.csv.write_csv(pyarrow.table(rows[20_000:]), tmp_path / "rows.csv")
    joblib.dump(ensemble.IsolationForest(random_state=0).fit(rows[:20_000]), tmp_path / "forest")
    fastsvdd.FastSVDD(missing="impute", random_state=0).fit(rows[:20_000]).save(tmp_path / "model")
    if command == "incidents":
        fastsvdd.SeriesDetector(random_state=0).fit(rows[:2000]).save(tmp_path / "series")
    compare.speed(
        f"fastsvdd {command}, {count:,}×20 from CSV",
        python("-m", "fastsvdd", *line.split(), cwd=tmp_path),
        {"pandas, IsolationForest": python("-c", PANDAS + script, cwd=tmp_path)},
        target if count == 1000 else 6,
    )


def test_a_new_process_that_fits_a_one_class_svm(compare):
    script = "import numpy\nfrom {} import OneClassSVM\nOneClassSVM().fit(numpy.random.rand(500, 10))"
    ours, theirs = (python("-c", script.format(library)) for library in ("fastsvdd", "sklearn.svm"))
    compare.speed("A new process that fits OneClassSVM on 500 rows", ours, {"scikit-learn": theirs}, 0.9)


@pytest.mark.parametrize(
    ("way", "millions"),
    [
        ("fastsvdd fit", 5),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("FastSVDD", 5), ("DeepSVDD", 5), ("fastsvdd fit", 50), ("FastSVDD", 50)]
        ),
    ],
)
def test_memory_of_a_fit_on_a_folder(compare, tmp_path, way, millions):
    (tmp_path / "parts").mkdir()
    pyarrow.parquet.write_table(pyarrow.table(pd.DataFrame(seeded_rows(500_000, 20)).add_prefix("x")), tmp_path / "one")
    for part in range(2 * millions):
        (tmp_path / "parts" / f"{part}.parquet").hardlink_to(tmp_path / "one")
    script = f"import fastsvdd\nfastsvdd.{way}().fit('parts')"
    if way == "fastsvdd fit":
        script = "from fastsvdd.cli import main\nassert not main(['fit', 'parts', '-o', 'model'])"
    seconds, peak = compare.once(partial(timed, partial(peak_of_process, script, cwd=tmp_path)))
    work = f"Peak memory of {way} on Parquet files, {millions}M×20"
    compare.figure(work, f"{peak:.0f} MB", "600 MB", peak < 600, note=f"{seconds:.1f} s")


def test_roles_cost_little_on_a_wide_frame(compare):
    frame, fit = frame_of(2000, 768), fastsvdd.FastSVDD(random_state=0).fit
    compare.speed(
        "FastSVDD.fit, a frame of 2,000×768", partial(fit, frame), {"its array": partial(fit, frame.values)}, None
    )


def test_a_live_pipe(compare, tmp_path):
    rows = frame_of(2100, 20)
    fastsvdd.FastSVDD().fit(rows[:2000]).save(tmp_path / "model")
    rows.iloc[2000::4, 3] += 20  # These need reasons.
    header, first, *lines = rows[2000:].to_csv(index=False).encode().splitlines(keepends=True)
    command = [sys.executable, "-m", "fastsvdd", "score", tmp_path / "model", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def answer(line):
            process.stdin.write(line)
            process.stdin.flush()
            return process.stdout.readline()

        answer(header + first), process.stdout.readline()
        waits = compare.once(lambda: [1000 * timed(partial(answer, line))[0] for line in lines])
    work, note = "fastsvdd score, the longest wait for a row of a live pipe", f"median {np.median(waits):.0f} ms"
    compare.figure(work, f"{max(waits):.0f} ms", "50 ms", max(waits) <= 50, note=note)


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("FastSVDD", "Isolation forest"),
        ("DeepSVDD", "PyOD DeepSVDD"),
        ("KernelSVDD", "scikit-learn OneClassSVM"),
        ("OneClassSVM", "scikit-learn OneClassSVM"),
        ("KernelDensity", "scikit-learn KernelDensity"),
    ],
)
@pytest.mark.parametrize("form", ["an array", "a frame"])
def test_one_row(compare, name, peer, form):
    rows = frame_of(2000, 10) if form == "a frame" else seeded_rows(2000, 10)
    ours = OURS[name](0).fit(rows)
    theirs = METHODS[peer](0) if peer in METHODS else ScikitLearn(neighbors.KernelDensity(bandwidth=ours.bandwidth_))
    peers = {peer: partial(theirs.fit(rows).anomaly_score, rows[:1])}
    compare.speed(f"{name}, one row from {form}", partial(ours.anomaly_score, rows[:1]), peers, 5)


@pytest.mark.parametrize(
    "kind", ["FastSVDD", *(pytest.param(name, marks=pytest.mark.long) for name in ("DeepSVDD", "KernelSVDD"))]
)
def test_loading(compare, tmp_path, kind):
    rows, first = seeded_rows(5000, 20), "(numpy.zeros((1, 20)))"
    getattr(fastsvdd, kind)().fit(rows).save(tmp_path / "model")
    joblib.dump(ensemble.IsolationForest().fit(rows), tmp_path / "forest")
    ours = f"import fastsvdd, numpy\nfastsvdd.load_model('model').anomaly_score{first}"
    theirs = python("-c", f"import joblib, numpy\njoblib.load('forest').score_samples{first}", cwd=tmp_path)
    work, peak = f"A new process: load_model and a first score, {kind}", peak_of_process(ours, cwd=tmp_path)
    compare.speed(work, python("-c", ours, cwd=tmp_path), {"joblib, IsolationForest": theirs}, 6)
    compare.figure(f"{work}: peak memory", f"{peak:.0f} MB", "100 MB", peak < 100)


@pytest.mark.long
@pytest.mark.parametrize("name", ["FastSVDD", "DeepSVDD"])
def test_rare_kinds_at_the_end_of_a_large_table(compare, name):
    def part(count, seed, shift=0, site="north"):
        return pd.DataFrame(seeded_rows(count, 20, seed) + shift).add_prefix("x").assign(site=site)

    kinds = {"a far cluster": {"shift": 8}, "a category": {"site": "east"}}
    parts = chain((part(250_000, seed) for seed in range(20)), (part(5000, 20, **kind) for kind in kinds.values()))
    model = compare.once(partial(getattr(fastsvdd, name)(random_state=0).fit, parts))
    for label, kind in {"usual rows": {}, **kinds}.items():
        flagged = model.is_anomaly(part(20_000, 21, **kind)).mean()
        compare.figure(f"{name} on 5M×20 and 5,000 last rows of each rare kind: {label} flagged", f"{flagged:.1%}")
