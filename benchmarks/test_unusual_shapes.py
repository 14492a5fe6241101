"""Every public call on shapes that the other benchmarks do not use, to find the slow corners."""

import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import svm

import fastsvdd
from benchmarks.comparison import format_seconds, timed
from benchmarks.tables import seeded_rows

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]
KINDS = ("FastSVDD", "DeepSVDD", "KernelSVDD", "OneClassSVM", "KernelDensity")
SHAPES = {
    "50×3": lambda: seeded_rows(50, 3),
    "700×1": lambda: seeded_rows(700, 1),
    "300×5,000": lambda: seeded_rows(300, 5000),
    "8,000×40 in Fortran order": lambda: np.asfortranarray(seeded_rows(8000, 40)),
    "8,000×40 as a frame": lambda: pd.DataFrame(seeded_rows(8000, 40)),
    "8,000×7 with 50 distinct rows": lambda: seeded_rows(50, 7)[np.random.default_rng(0).integers(50, size=8000)],
    "200,000×5": lambda: seeded_rows(200_000, 5),
    "5M×4 in float32": lambda: seeded_rows(5_000_000, 4, dtype=np.float32),
}


def seconds(work):
    first = timed(work)[0]
    return min([first, *(timed(work)[0] for _ in range(3 * (first < 0.1)))])


@pytest.mark.parametrize("shape", SHAPES)
def test_every_call(compare, shape, tmp_path):
    """Scoring, calibrate and partial_fit take up to 20,000 rows, and explain 100."""
    rows = compare.once(SHAPES[shape])
    some = rows[:20_000]
    for kind in KINDS if len(rows) <= 200_000 else KINDS[:2]:
        model = getattr(fastsvdd, kind)(random_state=0)
        fit, scoring = seconds(partial(model.fit, rows)), seconds(partial(model.anomaly_score, some))
        calls = {"calibrate": some[1:], "explain": rows[:100], "save": tmp_path / "model", "partial_fit": some}
        times = {
            name: seconds(partial(getattr(model, name), given)) for name, given in calls.items() if hasattr(model, name)
        }
        times = {"scoring": scoring, **times, "load": seconds(partial(fastsvdd.load, tmp_path / "model"))}
        note = ", ".join(f"{name} {format_seconds(value)}" for name, value in times.items())
        if kind == "OneClassSVM" and len(rows) <= 8000:
            compare.times(
                f"{kind}.fit, {shape}", fit, "scikit-learn", seconds(partial(svm.OneClassSVM().fit, rows)), 1, note
            )
        else:
            compare.figure(f"{kind}.fit, {shape}", format_seconds(fit), note=note)


RIVAL = """
import sys, fastsvdd
from benchmarks.tables import seeded_rows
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
    work = f"{kind}.fit beside a second such job, 12,000×17"
    compare.figure(work, f"{shared / alone:.2f} times its time alone", "2.5", shared <= 2.5 * alone, note=note)
