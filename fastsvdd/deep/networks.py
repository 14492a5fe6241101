"""Chooses the network for a shape of input, and settles its batch norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastsvdd.nn import image_network, mlp, sequence_network


def built_in(
    row_shape: tuple[int, ...], layers: Sequence[int] | None, constant: float, generator: torch.Generator | None
) -> nn.Module:
    if len(row_shape) == 3:
        return image_network(row_shape, layers, generator=generator)
    if len(row_shape) == 2:
        return sequence_network(row_shape[0], row_shape[1], layers, generator=generator)
    # Wide and shallow detects best. With many columns it is narrower, or Adam's state would leave the cache.
    width = min(1024, max(256, (1 << 19) // row_shape[0]))
    return mlp(row_shape[0], layers or (width, 64), constant=constant, generator=generator)


def constant_for(inputs: Tensor) -> float:
    """A dense network's constant input: one and a half times the length of a typical row."""
    return 1.5 * float(inputs.double().square().flatten(1).sum(1).mean().sqrt()) or 1.0


def settle_batch_norm(network: nn.Module, inputs: Tensor, batch: int) -> None:
    """Sets the running statistics to those of these rows under the present weights, which a moving average trails."""
    norms = [layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    network.eval()
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.train().momentum = None  # A plain average.
    batches = max(1, len(inputs) // max(2, batch))
    with torch.no_grad():
        for first in range(batches):
            network(inputs[first::batches])
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
