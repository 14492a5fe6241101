"""FastSVDD's speed, beside isolation forests, nearest neighbours and a dense product of its last layer's size."""

from functools import partial

import numpy as np
import pytest
import torch

import fastsvdd
from benchmarks.support.comparison import timed
from benchmarks.support.devices import finished, needs_gpu
from benchmarks.support.memory import peak_megabytes
from benchmarks.support.methods import METHODS
from benchmarks.support.peers import Coniferest, Neighbours
from benchmarks.support.tables import seeded_rows

MILLION = 1_000_000


def products(rows):
    """One float32 product of rows×512 by 512×512 in each BLAS at hand, in pieces that keep it in cache."""
    left, right = np.ones((10_000, 512), np.float32), np.ones((512, 512), np.float32)
    result = np.empty_like(left)

    def through(library, *factors):
        for _ in range(rows // len(left)):
            library.matmul(*factors[:2], out=factors[2])

    tensors = map(torch.from_numpy, (left, right, result))
    return {
        "NumPy's product": partial(through, np, left, right, result),
        "torch's product": partial(through, torch, *tensors),
    }


@pytest.mark.long
def test_fit(compare):
    rows = seeded_rows(MILLION, 32, dtype=np.float32)
    compare.speed("FastSVDD.fit, 1M×32", partial(fastsvdd.FastSVDD().fit, rows), products(MILLION), 1 / 1.5)


@pytest.mark.long
def test_scoring(compare):
    rows = seeded_rows(MILLION, 32, dtype=np.float32)
    model = fastsvdd.FastSVDD().fit(rows[:100_000])
    compare.speed("FastSVDD scoring, 1M×32", partial(model.anomaly_score, rows), products(MILLION), 1)


@pytest.mark.parametrize(
    ("count", "columns"), [(MILLION, 20), (20_000, 400), (1, 20), (1, 400), (100, 3), (50_000, 100)]
)
def test_scoring_beside_the_fastest_forest(compare, count, columns):
    """Set FASTSVDD_ISA=avx2 for a processor without AVX-512."""
    train, rows = seeded_rows(20_000, columns, 1, np.float32), seeded_rows(count, columns, dtype=np.float32)
    ours, theirs = (partial(each.fit(train).anomaly_score, rows) for each in (fastsvdd.FastSVDD(), Coniferest()))
    usual = 2.5 if (instructions := fastsvdd.info()["instruction_set"]) == "avx512" else 2
    target = {(MILLION, 20): usual, (20_000, 400): 1.5, (1, 20): 1}.get((count, columns))
    compare.speed(f"FastSVDD scoring, {count:,}×{columns}, {instructions}", ours, {"coniferest": theirs}, target)


@pytest.mark.parametrize(("count", "columns", "target"), [(3 * MILLION, 4, 1), (2000, 768, None)])
def test_fit_beside_a_forest(compare, count, columns, target):
    rows = seeded_rows(count, columns, dtype=np.float32)

    def fit_and_score(name):
        return lambda: METHODS[name](0).fit(rows).anomaly_score(rows[:2000])

    work, forest = f"FastSVDD, fit of {count:,}×{columns} and 2,000 scores", "Isolation forest"
    compare.speed(work, fit_and_score("FastSVDD"), {forest: fit_and_score(forest)}, target)


def test_scoring_beside_neighbours(compare):
    rows, fresh = (seeded_rows(count, 32, count, np.float32) for count in (100_000, 2000))
    ours, theirs = (partial(model.fit(rows).anomaly_score, fresh) for model in (fastsvdd.FastSVDD(), Neighbours()))
    compare.speed("FastSVDD scoring, 2,000 rows after 100,000×32", ours, {"exact neighbours": theirs}, 10)


@pytest.mark.long
def test_ten_million_rows_from_a_memory_map(compare, tmp_path):
    np.save(tmp_path / "rows.npy", seeded_rows(10 * MILLION, 32, dtype=np.float32))
    rows, model = np.load(tmp_path / "rows.npy", "r"), fastsvdd.FastSVDD()
    small = min(timed(partial(model.fit, rows[:MILLION]))[0] for _ in range(2))
    large, megabytes = compare.once(lambda: timed(lambda: peak_megabytes(partial(model.fit, rows))))
    compare.times("FastSVDD.fit, 10M×32 from a memory map", large, "1M, ten times", 10 * small, 1)
    compare.figure("The same, memory added to the process", f"{megabytes:.0f} MB", "500 MB", megabytes < 500)


@needs_gpu
@pytest.mark.parametrize(
    ("kind", "count", "columns", "target"),
    [("FastSVDD", 10 * MILLION, 32, 0.5), ("OneClassSVM", 50_000, 300, 0.2), ("OneClassSVM", MILLION, 32, 3)],
)
def test_fit_on_a_gpu(compare, kind, count, columns, target):
    rows = torch.from_numpy(seeded_rows(count, columns, dtype=np.float32)).cuda()
    fit = finished(partial(getattr(fastsvdd, kind)(nu=0.1 * (kind == "OneClassSVM")).fit, rows), "cuda")
    seconds = compare.once(lambda: min(timed(fit)[0] for _ in range(3)))
    compare.figure(f"{kind}.fit, {count:,}×{columns}, cuda", f"{seconds:.2f} s", f"{target} s", seconds <= target)
