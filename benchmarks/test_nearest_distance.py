"""The nearest centre beside faiss's exact search, and on a GPU beside torch."""

from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.support.devices import finished, needs_gpu
from benchmarks.support.tables import seeded_rows
from fastsvdd import ops
from fastsvdd.runtime.array_ops import Centers

CENTERS = 4096


def index_of(centers):
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatL2(centers.shape[1])
    index.add(centers)
    return index


def split_rows(queries, columns):
    return np.split(seeded_rows(queries + CENTERS, columns, dtype=np.float32), [queries])


@pytest.mark.parametrize(("columns", "queries", "target"), [(8, 50_000, None), (32, 50_000, 2), (384, 10_000, 1.2)])
def test_many_rows(compare, columns, queries, target):
    """Our time includes packing the centres, and faiss's index is built beforehand."""
    rows, centers = split_rows(queries, columns)
    ours, index = partial(ops.nearest_distance, *map(torch.from_numpy, (rows, centers))), index_of(centers)
    np.testing.assert_allclose(ours()[:500], index.search(rows[:500], 1)[0][:, 0], rtol=1e-3, atol=1e-3)
    work = f"nearest_distance, {queries:,}×{CENTERS:,}, {columns} columns"
    compare.speed(work, ours, {"faiss": partial(index.search, rows, 1)}, target)


@pytest.mark.parametrize("columns", [32, 384])
def test_one_row(compare, columns):
    row, centers = split_rows(1, columns)
    peers = {"faiss": partial(index_of(centers).search, row, 1)}
    work = f"The nearest of {CENTERS:,} packed centres for one row, {columns} columns"
    compare.speed(work, partial(Centers(centers).nearest, row), peers, None)


def plain_nearest_distance(x, y):
    return (y.square().sum(1) - 2 * x @ y.T).amin(1) + x.square().sum(1)


@needs_gpu
@pytest.mark.parametrize(("columns", "target"), [(32, 2), (512, 1)])
def test_on_a_gpu(compare, columns, target):
    x, y = (torch.from_numpy(part).cuda() for part in split_rows(1 << 19, columns))

    def in_chunks(work):
        return finished(lambda: torch.cat([work(chunk, y) for chunk in x.split(1 << 15)]), "cuda")

    peers = {"chunked torch": in_chunks(plain_nearest_distance)}
    peers["torch.compile"] = in_chunks(torch.compile(plain_nearest_distance, dynamic=False))
    peers["torch.compile"]()
    work = f"nearest_distance, {len(x):,}×{CENTERS:,}, {columns} columns, cuda"
    compare.speed(work, finished(partial(ops.nearest_distance, x, y), "cuda"), peers, target)
