"""The fused Gaussian sum, against the full matrix in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastsvdd import ops
from tests.support import gaussian, run_python, threads

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}


def arguments(queries, support, columns, dtype=torch.float64, device="cpu", offset=0):
    parts = gaussian(queries, columns) + offset, gaussian(support, columns, 1) + offset, gaussian(1, support, 2)[0]
    return [torch.tensor(part, dtype=dtype, device=device) for part in parts]


def assert_matches_the_matrix(x, y, weights, gamma):
    sums = ops.kernel_sum(x, y, weights, gamma)
    assert sums.dtype == x.dtype
    matrix = torch.exp(-gamma * (x.double()[:, None] - y.double()).square().sum(2))
    allowed = TOLERANCE[x.dtype] * (matrix @ weights.double().abs()) + 1e-7 * TOLERANCE[x.dtype]
    assert ((sums - matrix @ weights.double()).abs() <= allowed).all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 65, 3), (97, 130, 17), (200, 33, 100), (0, 5, 2), (5, 0, 2)])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("width", [0, 1, 12])
def test_sums_match_the_matrix(shape, dtype, width, device):
    assert_matches_the_matrix(*arguments(*shape, dtype, device), width / shape[2])


@given(st.integers(1, 110), st.integers(1, 140), st.integers(1, 20), st.sampled_from([0, 1000]))
def test_any_size_and_offset_matches(queries, support, columns, offset):
    assert_matches_the_matrix(*arguments(queries, support, columns, torch.float32, offset=offset), 2 / columns)


def test_rows_many_kernel_widths_from_the_others_keep_their_differences(device):
    x, y = torch.tensor([[512803.0]], device=device), torch.tensor([[512804.0], [-512804], [0]], device=device)
    assert ops.kernel_sum(x, y, torch.ones_like(y[:, 0]), 1).item() == pytest.approx(math.exp(-1), rel=1e-6)


@given(st.sampled_from([1, 3, 70]), st.sampled_from([3, 30, 1e3, 1e6]), st.sampled_from([1e-15, 1, 1e15]))
def test_clusters_far_apart_match(columns, apart, unit):
    x, y, weights = arguments(30, 90, columns, torch.float32)
    x, y = (unit * (rows + apart * (torch.arange(len(rows))[:, None] % 3 - 1)) for rows in (x, y))
    assert_matches_the_matrix(x, y, weights, 1 / columns / unit**2)


@pytest.mark.heavy
def test_importing_the_operators_does_not_import_scipy():
    assert run_python("-c", "import sys, fastsvdd.ops, fastsvdd.nn; print('scipy' in sys.modules)").strip() == "False"


def test_strided_input_and_threads_change_no_bit():
    x, y, weights = arguments(500, 700, 9, torch.float32)
    with threads(1):
        expected = ops.kernel_sum(x, y, weights, 0.3)
    assert torch.equal(ops.kernel_sum(x.T.contiguous().T, y, weights, 0.3), expected)


def test_nan_is_not_hidden(device):
    x, y, weights = arguments(4, 9, 3, device=device)
    x[1, 2] = torch.nan
    assert ops.kernel_sum(x, y, weights, 1).isnan().tolist() == [False, True, False, False]
    assert ops.kernel_sum(y, x, weights[:4], 1).isnan().all()


def test_bad_arguments_are_named():
    x, y, weights = arguments(4, 9, 3)
    for bad, message in [
        ((x, y[:, :2], weights, 1), "y must have shape"),
        ((x, y, weights[:3], 1), "weights must have shape"),
        ((x, y.float(), weights, 1), "y must be torch.float64"),
        ((x[0], y, weights, 1), "matrices"),
        ((x, y, weights, -1), "gamma"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ops.kernel_sum(*bad)


@pytest.mark.heavy
def test_opcheck_and_compile(device):
    given = (*arguments(5, 9, 3, device=device), 0.5)
    torch.library.opcheck(torch.ops.fastsvdd.kernel_sum.default, given)
    compiled = torch.compile(ops.kernel_sum, fullgraph=True, backend="aot_eager")
    np.testing.assert_array_equal(compiled(*given).cpu(), ops.kernel_sum(*given).cpu())
