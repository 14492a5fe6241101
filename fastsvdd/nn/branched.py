"""A network that cannot collapse: a trained branch minus a frozen random one."""

import torch
from torch import Tensor, nn

from fastsvdd.nn.layers import BuiltInNetwork, Stack


class BranchedNetwork(BuiltInNetwork):
    """φ(x) = trained(z) − frozen(z), where z = front(x).

    Deep SVDD's loss is least for a constant φ. Here that needs the trained branch to equal the frozen one, which it
    can learn to do only where there are rows. This is random network distillation (Burda et al., 2018).
    """

    def __init__(self, front: nn.Module, trained: Stack, frozen: nn.Module) -> None:
        super().__init__()
        self.front, self.trained, self.frozen = front, trained, frozen.requires_grad_(False)

    def forward(self, rows: Tensor) -> Tensor:
        inputs = self.front(rows)
        outputs: Tensor = self.trained(inputs) - self.frozen(inputs)
        return outputs

    def without_last_layer(self) -> nn.Module:
        return nn.Sequential(self.front, self.trained.without_last_layer())


def trained_branch(network: nn.Module) -> nn.Module:
    """The part of a network that training changes."""
    return network.trained if isinstance(network, BranchedNetwork) else network


class Rescaling(nn.Module):
    """(x − mean) × scale, column by column."""

    mean: Tensor
    scale: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(columns, dtype=torch.float32))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) * self.scale

    def folded_into(self, weight: Tensor, constant: float) -> Tensor:
        """One layer that does the work of this and then of ``weight``, whose last input is ``constant``."""
        on_columns = weight.detach()[:, :-1] * self.scale
        return torch.column_stack([on_columns, weight.detach()[:, -1] - (on_columns * self.mean).sum(1) / constant])
