"""FastSVDD's speed, beside the one matrix product that bounds it and beside nearest neighbours."""

from functools import partial

import numpy as np
import pytest
import torch

import fastsvdd
from benchmarks.support.comparison import timed
from benchmarks.support.devices import finished, needs_gpu
from benchmarks.support.memory import peak_megabytes
from benchmarks.support.peers import Neighbours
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


def test_fit(compare):
    rows = seeded_rows(MILLION, 32, dtype=np.float32)
    compare.speed("FastSVDD.fit, 1M×32", partial(fastsvdd.FastSVDD().fit, rows), products(MILLION), 1 / 1.5)


def test_scoring(compare):
    rows = seeded_rows(MILLION, 32, dtype=np.float32)
    model = fastsvdd.FastSVDD().fit(rows[:100_000])
    compare.speed("FastSVDD scoring, 1M×32", partial(model.anomaly_score, rows), products(MILLION), 1)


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
