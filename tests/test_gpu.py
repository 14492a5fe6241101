"""What only the CUDA code does. The first tests also run under emulation."""

import numpy as np
import pytest
import torch
from torch import nn

import fastsvdd
from fastsvdd import ops
from fastsvdd.ops import native
from tests.detectors import every_detector
from tests.support import gaussian

needs_gpu = pytest.mark.skipif(not fastsvdd.info()["cuda_available"], reason="needs a GPU")


@pytest.fixture
def gpu(device):
    if not native.on_gpu(device):
        pytest.skip("needs a GPU or its emulation")
    return device


@pytest.mark.parametrize("shape", [(200, 32), (7, 5), (3000, 24)])
@pytest.mark.parametrize("dtype", native.HALVES)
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


@needs_gpu
def test_a_graph_captures_the_loss_on_a_side_stream_under_autocast():
    layer, rows, center = nn.Linear(8, 32).cuda(), torch.randn(2000, 8).cuda(), torch.ones(32).cuda()

    def loss():
        with torch.no_grad(), torch.autocast("cuda", cache_enabled=False):
            return ops.soft_boundary_loss(layer(rows), center, 0.1)[0]

    loss()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = loss()
    rows.mul_(2)
    graph.replay()
    torch.testing.assert_close(replayed, loss())


@needs_gpu
@every_detector
def test_a_model_from_the_gpu_scores_alike_on_the_cpu(make, tmp_path):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    rows, fresh = (torch.tensor(gaussian(3000, 6, seed), device=last) for seed in (0, 1))
    model = make().fit(rows)
    model.save(tmp_path / "model")
    scores = model.anomaly_score(fresh)
    assert scores.device == model.explain(fresh[:5]).device == last
    assert 0.02 < model.is_anomaly(fresh).float().mean() < 0.08
    on_cpu = fastsvdd.load(tmp_path / "model").anomaly_score(fresh.cpu().numpy())
    np.testing.assert_allclose(on_cpu, scores.cpu(), rtol=2e-3, atol=1e-4)


class Waits(nn.Linear):
    def forward(self, rows):
        return super().forward(rows) * (rows.abs().max().item() > 0)


@needs_gpu
@pytest.mark.parametrize("layer", [nn.Linear, Waits])
def test_replayed_and_eager_training_match_the_cpu(layer):
    network = layer(6, 4, bias=False)
    curves = [
        fastsvdd.DeepSVDD("soft-boundary", network=network, epochs=5, random_state=0, device=device)
        .fit(gaussian(1001, 6))
        .loss_curve_
        for device in ("cpu", "cuda")
    ]
    np.testing.assert_allclose(*curves, rtol=1e-3)
