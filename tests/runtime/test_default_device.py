"""`torch.set_default_device` changes nothing. The meta device stands for a GPU: whatever lands on it has no values."""

import pytest
import torch

from fastsvdd import nn, ops
from fastsvdd.nn.layers import shapes_only
from tests.support import gaussian

ROWS = torch.tensor(gaussian(40, 70), dtype=torch.float32)


def trained(network, shape):
    generator = torch.Generator().manual_seed(0)
    network = network(generator=generator)
    rows = torch.randn(20, *shape, generator=generator, device="cpu")
    loss = nn.SVDDLoss("soft-boundary")
    outputs = network(rows)
    (loss(outputs) + network.mirror(generator)(outputs).sum()).backward()
    return torch.cat([loss.anomaly_score(outputs), next(network.parameters()).grad.flatten()])


WORK = {
    "kernel_sum": lambda: ops.kernel_sum(ROWS, ROWS, ROWS[:, 0], 0.1),
    "nearest_distance": lambda: ops.nearest_distance(ROWS[:9], ROWS[9:]),
    "one_class_loss": lambda: ops.one_class_loss(ROWS, ROWS[0]),
    "soft_boundary_loss": lambda: ops.soft_boundary_loss(ROWS, ROWS[0], 0.1, 2.0)[0],
    "radius_squared": lambda: ops.radius_squared(ops.squared_distance(ROWS, ROWS[0]), 0.1),
    "mlp": lambda: trained(lambda generator: nn.mlp(5, constant=1.0, generator=generator), (5,)),
    "mnist_lenet": lambda: trained(nn.mnist_lenet, (1, 28, 28)),
    "sequence_network": lambda: trained(lambda generator: nn.sequence_network(20, 2, generator=generator), (20, 2)),
}


@pytest.mark.parametrize("name", WORK)
def test_operators_and_networks_ignore_the_default_device(name):
    with torch.device("meta"):
        result = WORK[name]()
    assert torch.equal(result, WORK[name]())


def test_a_network_for_saved_weights_takes_no_memory():
    with shapes_only():
        assert next(nn.mlp(1 << 20, (1 << 20,)).parameters()).is_meta
    assert not next(nn.mlp(2).parameters()).is_meta
