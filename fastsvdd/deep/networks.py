"""Chooses the network for a shape of input, and handles modules that callers bring."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastsvdd.nn.dense import mlp

TABLE_LAYERS = (256, 128)
_GLOBAL_GENERATORS = threading.RLock()


def built_in(
    row_shape: tuple[int, ...], layers: Sequence[int] | None, constant: float, generator: torch.Generator | None
) -> nn.Module:
    return mlp(row_shape[0], layers or TABLE_LAYERS, constant=constant, generator=generator)


def constant_for(inputs: Tensor) -> float:
    """A dense network's constant input: one and a half times the length of a typical row."""
    return 1.5 * float(inputs.double().square().flatten(1).sum(1).mean().sqrt()) or 1.0


def private_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).to("cpu", torch.float32)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, from which dropout and lazy layers draw, and puts them back afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    with _GLOBAL_GENERATORS, torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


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
