"""Every public call on shapes that the other benchmarks do not use, to find the slow corners."""

import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import neighbors, svm
from sklearn.preprocessing import scale

import fastsvdd
from benchmarks.support.comparison import format_seconds, median_seconds, python, timed
from benchmarks.support.methods import METHODS
from benchmarks.support.peers import Coniferest, ScikitLearn
from benchmarks.support.tables import frame_of, seeded_rows

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]
KINDS = ("FastSVDD", "DeepSVDD", "KernelSVDD", "OneClassSVM", "KernelDensity")
SHAPES = {
    "60×3": lambda: seeded_rows(60, 3),
    "700×1": lambda: seeded_rows(700, 1),
    "300×5,000": lambda: seeded_rows(300, 5000),
    "2,500×250 as a frame": lambda: pd.DataFrame(seeded_rows(2500, 250)),
    "4,000×12 small counts": lambda: np.random.default_rng(0).poisson(0.4, (4000, 12)),
    "6,000×7 with 50 distinct rows": lambda: seeded_rows(50, 7)[np.random.default_rng(0).integers(50, size=6000)],
    "8,000×40 in Fortran order": lambda: np.asfortranarray(seeded_rows(8000, 40)),
    "3M×4 in float32": lambda: seeded_rows(3_000_000, 4, dtype=np.float32),
}
FILES = {"400×5": (400, 5), "3,000×400": (3000, 400), "300,000×8": (300_000, 8)}
FOREST_SCRIPT = """
import pickle, sys
import pandas as pd
from sklearn.ensemble import IsolationForest
table = pd.read_csv("rows.csv")
rows = pd.get_dummies(table.drop(columns="at"))
model = pickle.load(open("forest", "rb")) if sys.argv[1] == "score" else IsolationForest(n_jobs=-1).fit(rows)
if sys.argv[1] == "fit":
    pickle.dump(model, open("forest", "wb"))
else:
    scored = table.assign(score=-model.score_samples(rows))
    (scored if sys.argv[1] == "score" else scored.nlargest(len(rows) // 100, "score")).to_csv("theirs.csv")
"""


def seconds(work):
    first = timed(work)[0]
    return min([first, *(timed(work)[0] for _ in range(3 * (first < 0.1)))])


def peer_of(kind, model, rows):
    """The peer's name, the peer, and its rows. It is given the γ or the bandwidth that our fit had to choose."""
    if kind == "KernelSVDD":
        gamma = model.model_.scorer.kernel.function.gamma
        return "scikit-learn", ScikitLearn(svm.OneClassSVM(nu=0.1, gamma=gamma, cache_size=4000)), scale(rows)
    if kind == "KernelDensity":
        return "scikit-learn", ScikitLearn(neighbors.KernelDensity(bandwidth=model.bandwidth_)), scale(rows)
    if kind == "OneClassSVM":
        return "scikit-learn", ScikitLearn(svm.OneClassSVM(cache_size=4000)), rows
    name = "PyOD DeepSVDD" if kind == "DeepSVDD" else "Isolation forest"
    return name, METHODS[name](0), np.asarray(rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_call(compare, shape, kind, tmp_path):
    """After the fit, each call takes up to 2,000 rows, and explain 100. An isolation forest does other work than ours,
    and so sets no target."""
    rows = compare.once(SHAPES[shape])
    if len(rows) > 10_000 and kind not in KINDS[:2]:
        pytest.skip("quadratic in the rows")
    model, some = getattr(fastsvdd, kind)(random_state=0), rows[:2000]
    model.fit(rows[:50])  # First-call costs.
    ours, work = seconds(lambda: model.fit(rows).anomaly_score(some)), f"{kind}, fit and score, {shape}"
    name, peer, given = peer_of(kind, model, rows)
    calls = dict.fromkeys(("anomaly_score", "predict", "transform"), some) | {"explain": rows[:100]}
    calls |= {"calibrate": some[1:], "p_value": some, "save": tmp_path / "model", "partial_fit": some}
    times = {call: seconds(partial(getattr(model, call), on)) for call, on in calls.items() if hasattr(model, call)}
    times["load"] = seconds(partial(fastsvdd.load, tmp_path / "model"))
    note = ", ".join(f"{call} {format_seconds(value)}" for call, value in times.items())
    if len(rows) > 10_000 and kind == "DeepSVDD":  # PyOD would take half an hour.
        compare.figure(work, format_seconds(ours), note=note)
    else:
        theirs = seconds(lambda: peer.fit(given).anomaly_score(given[:2000]))
        compare.times(work, ours, name, theirs, None if kind == "FastSVDD" else 1, note)


@pytest.mark.parametrize("columns", [3, 100, 400])
def test_scoring_in_each_layout(compare, columns):
    train, rows = seeded_rows(3000, columns, 1), compare.once(lambda: seeded_rows(40_000, columns))
    models = {"FastSVDD": fastsvdd.FastSVDD(), "DeepSVDD": fastsvdd.DeepSVDD(epochs=1), "coniferest": Coniferest()}
    scorers = {name: model.fit(train).anomaly_score for name, model in models.items()}
    layouts = {"float32": rows.astype(np.float32), "float64": rows, "Fortran order": np.asfortranarray(rows)}
    for layout, given in [*layouts.items(), ("float64", rows[:100])]:
        times = median_seconds({name: partial(score, given) for name, score in scorers.items()}, budget=0.2)
        for kind in KINDS[:2]:
            work = f"{kind} scoring, {len(given):,}×{columns} in {layout}"
            compare.times(work, times[kind], "coniferest", times["coniferest"], None)


@pytest.mark.parametrize("shape", SHAPES)
def test_outliers(compare, shape):
    rows, forest = compare.once(SHAPES[shape]), METHODS["Isolation forest"](0)
    fastsvdd.find_outliers(rows[:50])  # First-call costs.
    ours, theirs = seconds(lambda: fastsvdd.find_outliers(rows)), seconds(lambda: forest.fit(rows).anomaly_score(rows))
    compare.times(f"find_outliers, fit and score, {shape}", ours, "Isolation forest", theirs, None)


@pytest.mark.parametrize("shape", FILES)
def test_every_command(compare, shape, tmp_path):
    """The file has a column of times and one of categories beside its numbers."""
    table = compare.once(lambda: frame_of(*FILES[shape]))
    table["at"] = pd.date_range("2025-01-01", periods=len(table), freq="s")
    table["mode"] = np.random.default_rng(0).choice(["idle", "load", "wash"], len(table))
    table.to_csv(tmp_path / "rows.csv", index=False)

    def ours(command):
        return seconds(python("-m", "fastsvdd", *command.split(), cwd=tmp_path))

    for command in ("fit rows.csv -o model", "score model rows.csv -o ours.csv", "outliers rows.csv -o ours.csv"):
        name = command.split()[0]
        theirs = seconds(python("-c", FOREST_SCRIPT, name, cwd=tmp_path))
        compare.times(f"fastsvdd {name}, a file of {shape}", ours(command), "pandas, IsolationForest", theirs, None)
    for name, command in {
        "calibrate": "calibrate model --false-alarm-rate 0.02 -o model",
        "info": "info model",
        "fit --method series": "fit rows.csv --method series -o monitor",
        "incidents": "incidents monitor rows.csv",
    }.items():
        compare.figure(f"fastsvdd {name}, a file of {shape}", format_seconds(ours(command)))


RIVAL = """
import sys, fastsvdd
from benchmarks.support.tables import seeded_rows
model, rows = getattr(fastsvdd, sys.argv[1])(), seeded_rows(12_000, 17)
print(flush=True)
while True:
    model.fit(rows)
"""


@pytest.mark.parametrize("kind", KINDS)
def test_one_thread_and_two_jobs(compare, kind):
    fit, threads = partial(getattr(fastsvdd, kind)().fit, seeded_rows(12_000, 17)), torch.get_num_threads()
    time.sleep(0.5)  # NumPy's threads spin for a while after making the rows.
    alone = compare.once(lambda: np.median([timed(fit)[0] for _ in range(9)]))
    with subprocess.Popen([sys.executable, "-c", RIVAL, kind], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            shared = np.median([timed(fit)[0] for _ in range(9)])
        finally:
            rival.kill()
    torch.set_num_threads(1)
    single = seconds(fit)
    torch.set_num_threads(threads)
    note = f"alone {format_seconds(alone)}, on one thread {format_seconds(single)}"
    work = f"{kind}.fit beside a second such job, over its time alone, 12,000×17"
    compare.figure(work, f"{shared / alone:.2f}×", "2.5", shared <= 2.5 * alone, note=note)
