"""The command line, single rows, and loading."""

import compileall
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from sklearn import neighbors

import fastsvdd
from benchmarks.support.comparison import python, timed
from benchmarks.support.methods import METHODS, OURS
from benchmarks.support.peers import ScikitLearn
from benchmarks.support.tables import frame_of, seeded_rows

PANDAS_SCRIPT = """
import pickle, sys
import pandas as pd
model, rows = pickle.load(open("forest.pickle", "rb")), pd.read_csv("rows.csv")
scores = -model.score_samples(rows)
rows.assign(anomaly_score=scores, is_anomaly=scores > -model.offset_).to_csv("theirs.csv", index=False)
"""
TIMED_LOAD = """
import sys, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import fastsvdd
fastsvdd.load(sys.argv[1]).anomaly_score([[0.0] * 10])
print(middle - start, time.perf_counter() - middle)
"""


def test_help(compare):
    compare.speed(
        "fastsvdd --help", python("-m", "fastsvdd", "--help"), {"a bare Python start": python("-c", "")}, 1 / 3
    )


@pytest.mark.parametrize(("count", "target"), [(1000, 1), pytest.param(1_000_000, 5, marks=pytest.mark.long)])
def test_scoring_a_csv(compare, tmp_path, count, target):
    compileall.compile_dir(fastsvdd.__path__[0], quiet=1)  # As pip does when it installs us or the peer.
    rows = frame_of(20_000 + count, 20)
    pyarrow.csv.write_csv(pyarrow.table(rows[20_000:]), tmp_path / "rows.csv")
    rows[:20_000].to_csv(tmp_path / "train.csv", index=False)
    pd.to_pickle(METHODS["Isolation forest"](0).fit(rows[:20_000]).estimator, tmp_path / "forest.pickle")
    python("-m", "fastsvdd", "fit", "train.csv", "-o", "model", cwd=tmp_path)()
    ours = python("-m", "fastsvdd", "score", "model", "rows.csv", "-o", "ours.csv", cwd=tmp_path)
    compare.speed(
        f"fastsvdd score, {count:,}×20, CSV to CSV",
        ours,
        {"pandas, IsolationForest": python("-c", PANDAS_SCRIPT, cwd=tmp_path)},
        target,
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


@pytest.mark.parametrize("kind", ["FastSVDD", "DeepSVDD", "KernelSVDD"])
def test_loading(compare, tmp_path, kind):
    getattr(fastsvdd, kind)().fit(seeded_rows(5000, 10)).save(tmp_path / "model")
    torch, loading = map(float, compare.once(python("-c", TIMED_LOAD, tmp_path / "model")).stdout.split())
    compare.times(f"Import, load and a first score, {kind}", loading, "import torch", torch, 10)
