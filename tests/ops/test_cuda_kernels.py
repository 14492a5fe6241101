"""Small cases that launch every CUDA kernel: on a GPU, under compute-sanitizer, and under emulation."""

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import pairwise_kernels

from fastsvdd import ops
from fastsvdd.methods.kernel.dual import Problem, solve_whole
from fastsvdd.methods.kernel.kernels import Kernel
from fastsvdd.ops import bridge
from fastsvdd.ops.pairwise import DeviceExpansion
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Centers, Expansion, KernelFunction
from tests.support import gaussian


@pytest.fixture
def gpu(device):
    if not native.on_gpu(device):
        pytest.skip("needs a GPU or its emulation")
    return device


@pytest.mark.parametrize("shape", [(200, 32), (7, 5), (3000, 24)])
@pytest.mark.parametrize("dtype", bridge.HALVES)
def test_16_bit_rows_are_summed_in_float32(shape, dtype, gpu):
    z = torch.tensor(30 * gaussian(*shape), device=gpu).to(dtype).requires_grad_()
    exact, center = z.detach().double().requires_grad_(), torch.full(shape[1:], 0.5, dtype=dtype, device=gpu)
    loss, radius = ops.soft_boundary_loss(z, center, 0.25)
    distances = (exact - 0.5).square().sum(1)
    expected_radius = distances.sort(descending=True).values[shape[0] // 4]
    expected = expected_radius + (distances - expected_radius).relu().sum() / (0.25 * shape[0])
    assert loss.dtype == torch.float32
    assert (loss.item(), radius.item()) == pytest.approx((expected.item(), expected_radius.item()), rel=1e-5)
    (loss + expected).backward()
    torch.testing.assert_close(z.grad, exact.grad.to(dtype))


def test_results_repeat_bit_for_bit(gpu):
    z = torch.tensor(gaussian(5000, 12), dtype=torch.float32, device=gpu)
    for compute in (lambda: ops.soft_boundary_loss(z, z[0], 0.1)[0], lambda: ops.kernel_sum(z[:99], z, z[:, 0], 0.1)):
        assert torch.equal(compute(), compute())


def test_rows_that_are_not_aligned(gpu):
    z = torch.arange(801.0, device=gpu)[1:].view(100, 8)
    torch.testing.assert_close(ops.squared_distance(z, z[0]), 8 * (8 * torch.arange(100.0, device=gpu)) ** 2)


def random_ranges(queries, support):
    return np.sort(np.random.default_rng(0).integers(-9, support + 9, (queries, 4)), axis=1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (130, 600, 5), (40, 300, 70), (0, 5, 2), (5, 0, 70)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("apart", [0, 1e4])
def test_the_nearest_centre_is_the_cpus(shape, dtype, apart, gpu):
    queries, count, columns = shape
    rows = (gaussian(queries + count, columns) + apart * (np.arange(queries + count)[:, None] % 3)).astype(dtype)
    rows, centers = rows[:queries], rows[queries:]
    centers[count // 2 :] = centers[: count - count // 2]
    centers[3:4, 0] = 1e30
    found = ops.nearest_distance(*(torch.tensor(part, device=gpu) for part in (rows, centers)))
    np.testing.assert_allclose(found.cpu(), Centers(centers).distances(rows), rtol=1e-6)


@pytest.mark.parametrize("logarithmic", [False, True])
def test_a_support_split_among_blocks_gives_the_bits_of_a_whole_one(logarithmic, gpu):
    filling = 2 * torch.cuda.get_device_properties(gpu).multi_processor_count if gpu.type == "cuda" else 6
    rows, support, weights = gaussian(128 * filling, 3), gaussian(700, 3, 1), np.linspace(1, 2, 700)
    given = support, weights, KernelFunction("rbf", 2.0), np.zeros(3), True, logarithmic
    excluded = random_ranges(len(rows), 600) if logarithmic else None

    expansion, there = DeviceExpansion(*given, gpu), torch.tensor(rows, device=gpu)
    whole = expansion(there, excluded)
    np.testing.assert_array_equal(expansion(there[:140], excluded[:140] if logarithmic else None), whole[:140])
    np.testing.assert_allclose(whole, Expansion(*given)(rows, excluded), rtol=1e-4, atol=1e-5)


def test_more_parts_than_the_scratch_holds_take_several_launches(gpu):
    x, y = (gaussian(count, 1, count).astype(np.float32) for count in (600, 32_700))
    expansion = DeviceExpansion(y, np.ones(len(y)), KernelFunction("rbf", 1.0), y[0], True, True, gpu)
    expected = np.logaddexp.reduce(-np.square(x - y.T, dtype=np.float64), axis=1)
    np.testing.assert_allclose(expansion(torch.tensor(x, device=gpu)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["rbf", "poly"])
@pytest.mark.parametrize("float32_error", [0, 1e-6])
def test_the_solver_meets_the_optimality_conditions(kind, float32_error, gpu):
    rows, function = gaussian(150, 3), KernelFunction(kind, 0.3, 1.0, 2)
    matrix = pairwise_kernels(rows, metric=kind, filter_params=True, gamma=0.3, coef0=1.0, degree=2)
    kernel, place = Kernel(function, np.zeros(3), float32_error), str(torch.empty(0, device=gpu).device)
    problem = Problem(rows, kernel, matrix.diagonal(), np.zeros(150), np.ones(150), 30, 1, 1e-3, 10**5, 0, place, list)
    alpha = solve_whole(problem).alpha
    gradient = matrix @ alpha
    assert alpha.sum() == pytest.approx(30)
    assert gradient[alpha > 0].max() - gradient[alpha < 1].min() <= 1e-3
