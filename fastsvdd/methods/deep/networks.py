"""Chooses the network for a shape of input, and readies it for scoring."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.data.preparation import Preparation
from fastsvdd.nn import features, image_network, mlp, sequence_network
from fastsvdd.nn.branched import BranchedNetwork, Rescaling
from fastsvdd.nn.dense import DenseNetwork
from fastsvdd.nn.layers import SLOPE, Stack, unbiased
from fastsvdd.runtime.array_ops import DenseScorer

_DENSE_LAYERS = (512, 64)  # Wide and shallow detects best.
_MOST_FIRST_WEIGHTS = 1 << 18  # With many columns the first layer is narrower, or Adam's state would leave the cache.
_FEWEST_UNITS = 128  # Of a default first layer, and of any frozen one.
_FROZEN_FEATURES = 512  # Of images and sequences.
_CONSTANT = 1.5  # A dense network's constant input, in lengths of a typical row.


def sizes(row_shape: tuple[int, ...], layers: Sequence[int] | None) -> tuple[tuple[int, ...] | None, int]:
    """The trained branch's layers, unless its builder is to choose them, and the frozen branch's hidden units."""
    if len(row_shape) > 1:
        return None if layers is None else tuple(layers), _FROZEN_FEATURES
    if layers is None:
        layers = (min(_DENSE_LAYERS[0], max(_FEWEST_UNITS, _MOST_FIRST_WEIGHTS // row_shape[0])), _DENSE_LAYERS[1])
    # A trained branch as wide as the frozen one could learn all of it, far from the rows too.
    widest = max(layers[:-1], default=0)
    return tuple(layers), max(_FEWEST_UNITS, 2 * widest)


def built_in(
    preparation: Preparation, layers: Sequence[int] | None, frozen_units: int, generator: torch.Generator | None
) -> nn.Module:
    """A network of these sizes. ``frozen.draw_branches`` or a model file then gives it its weights."""
    shape = preparation.row_shape
    trained: Stack
    if len(shape) == 1:
        constant = _CONSTANT * math.sqrt(shape[0])
        trained = mlp(shape[0], layers or (), constant=constant, generator=generator)
    else:
        trained = (
            image_network(shape, layers, generator=generator)
            if len(shape) == 3
            else sequence_network(shape[0], shape[1], layers, generator=generator)
        )
    if not frozen_units:
        return trained
    outputs = trained.last_layer.out_features
    if len(shape) == 1:
        frozen = mlp(shape[0], (frozen_units, outputs), constant=constant, generator=generator)
        return BranchedNetwork(Rescaling(shape[0]), trained, frozen)
    hidden = features.built_in(shape, frozen_units)
    projection = unbiased(nn.Linear, hidden.width, outputs, generator=generator)
    return BranchedNetwork(nn.Identity(), trained, nn.Sequential(hidden, projection))


def default_learning_rate(network: nn.Module) -> float:
    """Adam moves every weight by about the rate, and the weights on each of very many columns are small."""
    if isinstance(network, BranchedNetwork) and isinstance(network.trained, DenseNetwork):
        return float(np.clip(0.05 / math.sqrt(network.trained.linear_layers()[0].in_features), 1e-3, 3e-3))
    return 1e-3


def packed(network: nn.Module, center: np.ndarray | None = None, gain: float = 0.0) -> DenseScorer | None:
    """The native form of a built-in network, if it is dense."""
    branches = [network.trained, network.frozen] if isinstance(network, BranchedNetwork) else [network]
    if not isinstance(branches[0], DenseNetwork):
        return None
    constant = float(branches[0].get_buffer("0.value"))
    weights: list[list[Tensor]] = [list(branch.parameters()) for branch in branches]
    if isinstance(rescaling := getattr(network, "front", None), Rescaling):
        weights = [[rescaling.folded_into(first, constant), *others] for first, *others in weights]
    center = np.zeros(len(weights[0][-1])) if center is None else center
    trained, *frozen = ([weight.detach().numpy() for weight in branch] for branch in weights)
    return DenseScorer(constant, trained, SLOPE, center, gain, frozen=frozen[0] if frozen else ())


def settle_batch_norm(network: nn.Module, inputs: Tensor, batch: int) -> None:
    """Sets the running statistics to those of these rows under the present weights, which a moving average trails."""
    norms = [layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    network.eval()
    if not norms:
        return
    if isinstance(network, BranchedNetwork):  # Its frozen branch is costly, and has no batch norm.
        settle_batch_norm(network.trained, network.front(inputs), batch)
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
