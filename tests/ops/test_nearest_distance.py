"""The nearest centre, against the full matrix of differences in float64."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastsvdd import ops
from fastsvdd.runtime.array_ops import Centers
from tests.support import gaussian, threads


def all_distances(rows, centers):
    return np.square(rows.astype(float)[:, None] - centers.astype(float)).sum(2)


def assert_finds_the_nearest(rows, centers, excluded=None):
    matrix = all_distances(rows, centers)
    for row, ranges in enumerate([] if excluded is None else excluded):
        for begin, end in ranges.reshape(-1, 2):
            matrix[row, max(begin, 0) : max(end, 0)] = np.inf
    distances, indices = Centers(centers).nearest(rows, excluded)
    np.testing.assert_allclose(distances, matrix.min(1), rtol=1e-13)
    found = np.isfinite(distances)
    np.testing.assert_allclose(matrix[found, indices[found]], distances[found], rtol=1e-13)
    assert (indices[~found] == -1).all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 65, 3), (97, 130, 17), (200, 33, 100), (3, 70, 385), (0, 5, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_match_the_matrix(shape, dtype):
    queries, centers, columns = shape
    assert_finds_the_nearest(gaussian(queries, columns).astype(dtype), gaussian(centers, columns, 1).astype(dtype))


@given(
    st.tuples(st.integers(1, 110), st.integers(1, 300), st.integers(1, 20)),
    st.sampled_from([0, 30, 1e3, 1e7]),
    st.sampled_from([1e-30, 1, 1e25]),
    st.sampled_from([np.float32, np.float64]),
)
def test_clusters_far_from_the_origin_and_each_other_match(shape, apart, unit, dtype):
    queries, centers, columns = shape
    rows = gaussian(queries + centers, columns) + apart * (1 + np.arange(queries + centers)[:, None] % 3)
    rows = (rows * unit).astype(dtype)
    assert_finds_the_nearest(rows[:queries], rows[queries:])


@pytest.mark.parametrize("wild", [1e6, 1e20, 1e100, 1e200, np.inf])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_wild_row_changes_no_other_distance(wild):
    rows, centers = gaussian(20, 5), gaussian(200, 5, 1)
    rows[3, 1], centers[0, 2] = wild, wild
    assert_finds_the_nearest(rows, centers)


def test_centres_that_are_almost_equally_near_are_told_apart():
    directions = gaussian(500, 32)
    centers = directions / np.linalg.norm(directions, axis=1, keepdims=True) * (1 + 1e-9 * gaussian(500, 1, 1))
    assert_finds_the_nearest(1e-10 * gaussian(9, 32, 2), centers)


@given(st.integers(1, 100), st.integers(1, 200), st.integers(0, 3), st.integers(0, 99))
def test_excluded_centres_are_left_out(queries, centers, pairs, seed):
    excluded = np.random.default_rng(seed).integers(-20, centers + 20, (queries, 2 * pairs))
    assert_finds_the_nearest(gaussian(queries, 4), gaussian(centers, 4, 1), excluded)


def test_the_first_of_equal_centres_wins():
    centers = np.tile(gaussian(50, 7), (40, 1))
    for rows in centers[:50], centers[:50] + 0.01:
        np.testing.assert_array_equal(Centers(centers).nearest(rows)[1], np.arange(50))


def test_batches_threads_and_pickling_change_no_bit():
    rows, packed = gaussian(1000, 33).astype(np.float32), Centers(gaussian(700, 33, 1).astype(np.float32))
    with threads(1):
        expected = packed.distances(rows)
    with threads(2):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(packed)).distances(np.asfortranarray(rows)), expected)
    assert [packed.distances(row[None])[0] for row in rows[:50]] == expected[:50].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_operator_matches_the_matrix(dtype, device):
    x, y = (torch.tensor(rows + 1000, dtype=dtype, device=device) for rows in (gaussian(50, 9), gaussian(300, 9, 1)))
    expected = (x.double()[:, None] - y.double()).square().sum(2).amin(1)
    torch.testing.assert_close(ops.nearest_distance(x, y), expected.to(dtype))
    assert ops.nearest_distance(x, y[:0]).isposinf().all()


def test_nan_is_not_hidden(device):
    x, y = torch.tensor(gaussian(4, 3), device=device), torch.tensor(gaussian(9, 3, 1), device=device)
    x[1, 2] = torch.nan
    assert ops.nearest_distance(x, y).isnan().tolist() == [False, True, False, False]
    assert ops.nearest_distance(y, x).isnan().all()


def test_bad_arguments_are_named():
    x, y = torch.zeros(4, 3), torch.zeros(9, 3)
    for bad, message in [((x, y[:, :2]), "y must have shape"), ((x, y.double()), "y must be"), ((x[0], y), "matrices")]:
        with pytest.raises((ValueError, TypeError), match=message):
            ops.nearest_distance(*bad)
    with pytest.raises(ValueError, match="columns"):
        Centers(y.numpy()).distances(np.zeros((1, 2)))
    with pytest.raises(ValueError, match="exclusions"):
        Centers(y.numpy()).distances(x.numpy(), np.zeros((3, 2), np.int64))


@pytest.mark.heavy
def test_opcheck_and_compile(device):
    given = torch.tensor(gaussian(5, 3), device=device), torch.tensor(gaussian(9, 3, 1), device=device)
    torch.library.opcheck(torch.ops.fastsvdd.nearest_distance.default, given)
    compiled = torch.compile(ops.nearest_distance, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*given), ops.nearest_distance(*given))
