"""What only a real GPU can show: graphs, streams, and whole detectors."""

import numpy as np
import pytest
import torch
from torch import nn

import fastsvdd
from fastsvdd import ops
from tests.detectors import every_detector
from tests.support import gaussian

pytestmark = pytest.mark.skipif(not fastsvdd.info()["cuda_available"], reason="needs a GPU")


def test_a_graph_captures_the_operators_on_a_side_stream_under_autocast():
    layer, rows, center = nn.Linear(8, 32).cuda(), torch.randn(2000, 8).cuda(), torch.ones(32).cuda()

    def loss():
        with torch.no_grad(), torch.autocast("cuda", cache_enabled=False):
            tiled = ops.kernel_sum(rows, rows[:600], rows[:600, 0], 0.1) + ops.nearest_distance(rows, rows[:600])
            return ops.soft_boundary_loss(layer(rows), center, 0.1)[0] + tiled

    loss()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = loss()
    rows.mul_(2)
    graph.replay()
    torch.testing.assert_close(replayed, loss())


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


@pytest.mark.parametrize("layer", [nn.Linear, Waits])
def test_training_from_a_graph_and_eagerly_matches_the_cpu(layer):
    network = layer(6, 4, bias=False)
    curves = [
        fastsvdd.DeepSVDD("soft-boundary", network=network, epochs=5, random_state=0, device=device)
        .fit(gaussian(1001, 6))
        .loss_curve_
        for device in ("cpu", "cuda")
    ]
    np.testing.assert_allclose(*curves, rtol=1e-3)
