"""Bias-free layers that draw their first weights from a given generator, and the dense and branched networks."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastsvdd.runtime.array_ops import SLOPE

_WEIGHTS_DEVICE = ContextVar("weights_device", default="cpu")

_POWER_ITERATIONS = 15  # As many as torch's spectral norm starts with.
_FROZEN_SLOPE = 0.8  # A sharper bend is harder to learn: on MNIST, 0.5 cost half a point of AUC, and this a tenth.


class BuiltInNetwork(nn.Module):
    """A network of ``fastsvdd.nn``. One that is a sequence of layers ends in a linear one, and has a ``mirror``."""


@contextmanager
def shapes_only() -> Iterator[None]:
    """Modules that are built in the block take no memory, until saved weights are assigned to them."""
    token = _WEIGHTS_DEVICE.set("meta")
    try:
        with torch.device("meta"):
            yield
    finally:
        _WEIGHTS_DEVICE.reset(token)


def unbiased(kind: Any, *sizes: Any, generator: torch.Generator | None, **options: Any) -> Any:
    """A linear or convolutional layer on the CPU, with torch's usual first weights. None is the global generator."""
    layer = kind(*sizes, bias=False, device="meta", **options)
    weight = torch.empty(layer.weight.shape, dtype=torch.float32, device=_WEIGHTS_DEVICE.get())
    bound = weight.shape[1:].numel() ** -0.5
    layer.weight = nn.Parameter(weight.uniform_(-bound, bound, generator=generator))
    return layer


class ConstantInput(nn.Module):
    """Appends a constant column. Without one, a bias-free network sends the mean of standardised rows to 0, far from
    the centre, and the most typical row raises an alarm."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self.value = nn.Buffer(torch.tensor(value, dtype=torch.float32, device="cpu"))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, self.value.expand(rows.shape[0], 1)], dim=1)


class DenseNetwork(nn.Sequential, BuiltInNetwork):
    """What ``mlp`` builds."""

    def mirror(self, generator: torch.Generator | None = None) -> nn.Module:
        """A new decoder, from this network's output back to its input."""
        layers = [layer for layer in self if isinstance(layer, nn.Linear)]
        widths = [layer.in_features for layer in layers]
        widths[0] -= isinstance(self[0], ConstantInput)
        return mlp(layers[-1].out_features, widths[::-1], generator=generator)


def mlp(
    in_features: int,
    layers: Sequence[int] = (256, 128),
    *,
    constant: float | None = None,
    generator: torch.Generator | None = None,
) -> DenseNetwork:
    """Linear layers of the given widths, without biases, and a leaky ReLU after each but the last.

    ``constant`` adds an input of that value. About 1.5 √d suits d standardised columns.

    >>> mlp(10, (32, 8))(torch.ones(5, 10)).shape
    torch.Size([5, 8])
    """
    if not len(layers) or min(in_features, *layers) < 1:
        raise ValueError(f"An mlp needs inputs and layers of at least one unit, but got {in_features} and {layers}.")
    modules: list[nn.Module] = [] if constant is None else [ConstantInput(constant)]
    for inputs, outputs in pairwise([in_features + len(modules), *layers]):
        modules += [unbiased(nn.Linear, inputs, outputs, generator=generator), nn.LeakyReLU(SLOPE)]
    return DenseNetwork(*modules[:-1])


class BranchedNetwork(BuiltInNetwork):
    """φ(x) = trained(z) − frozen(z), where z = front(x).

    Deep SVDD's loss is least for a constant φ. Here that needs the trained branch to equal the frozen one, which it
    can learn to do only where there are rows. This is random network distillation (Burda et al., 2018).
    """

    def __init__(self, front: nn.Module, trained: Any, frozen: nn.Module) -> None:
        super().__init__()
        self.front, self.trained, self.frozen = front, trained, frozen.requires_grad_(False)

    def forward(self, rows: Tensor) -> Tensor:
        inputs = self.front(rows)
        return self.trained(inputs) - self.frozen(inputs)


class Frozen(nn.Module):
    """A copy of a module that training a larger one cannot change: it is all buffers, and always in eval mode."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).eval()
        for layer in self.module.modules():
            for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                delattr(layer, name)
                layer.register_buffer(name, weight.detach())
            vars(layer)["parameters"] = layer.buffers  # Many a module asks `next(self.parameters())` for its device.
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.track_running_stats = False  # It still uses them, and `update_bn` cannot reset them.

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def apply(self, fn: Any) -> Self:
        """Keeps a larger module's initialisation from the layers inside."""
        fn(self)
        return self

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


class WithFrozenBranch(nn.Module):
    """``network``, less a frozen copy of it with other random weights. Long training cannot collapse the difference.

    The network learns to cancel the copy only where there are rows, so it may have bias terms and any activations.
    The copy's outputs pass a leaky ReLU, because a linear network could otherwise cancel it everywhere.
    The copy is in the ``state_dict``, and not among the ``parameters``. None is the global generator.

    >>> WithFrozenBranch(nn.Linear(4, 2))(torch.ones(5, 4)).shape
    torch.Size([5, 2])
    """

    def __init__(self, network: nn.Module, *, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.network, self.frozen = network, Frozen(network)
        names = [name for name, weight in network.named_parameters() if weight.requires_grad and weight.dim() > 1]
        if not names:
            raise ValueError("The network has no weight matrix that trains, so it cannot learn to cancel a copy.")
        for weight in map(self.frozen.module.get_buffer, names):  # At He's scale, outputs vary as much as rows do.
            weight.copy_(nn.init.kaiming_normal_(torch.empty(weight.shape, device="cpu"), generator=generator))
        for layer in self.frozen.modules():
            if isinstance(layer, nn.utils.parametrize.ParametrizationList):
                for _ in range(_POWER_ITERATIONS):  # A spectral norm measures its weights anew only in training.
                    layer.train()()
                layer.eval()

    def forward(self, *inputs: Any) -> Tensor:
        return self.network(*inputs) - nn.functional.leaky_relu(self.frozen(*inputs), _FROZEN_SLOPE)


def trained_branch(network: nn.Module) -> Any:
    """The part of a network that training changes."""
    return network.trained if isinstance(network, BranchedNetwork) else network


class Rescaling(nn.Module):
    """(x − mean) × scale, column by column."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(columns, dtype=torch.float32))
        self.scale = nn.Buffer(torch.ones(columns, dtype=torch.float32))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) * self.scale
