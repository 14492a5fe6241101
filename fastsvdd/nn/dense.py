"""Dense networks for tables and embeddings."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fastsvdd.nn.layers import SLOPE, Stack, unbiased


class ConstantInput(nn.Module):
    """Appends a constant column. Without one, a bias-free network sends the mean of standardised rows to 0, far from
    the centre, and the most typical row raises an alarm."""

    value: Tensor

    def __init__(self, value: float) -> None:
        super().__init__()
        self.register_buffer("value", torch.tensor(value, dtype=torch.float32, device="cpu"))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, self.value.expand(rows.shape[0], 1)], dim=1)


class DenseNetwork(Stack):
    """What ``mlp`` builds."""

    def linear_layers(self) -> list[nn.Linear]:
        return [layer for layer in self if isinstance(layer, nn.Linear)]

    def mirror(self, generator: torch.Generator | None = None) -> nn.Module:
        widths = [layer.in_features for layer in self.linear_layers()]
        widths[0] -= isinstance(self[0], ConstantInput)
        return mlp(self.last_layer.out_features, widths[::-1], generator=generator)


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
