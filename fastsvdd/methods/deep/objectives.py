"""What the torch trainer minimises. Over a group, the ranks' gradients add up to that of the whole batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd import ops
from fastsvdd.nn.loss import SVDDLoss
from fastsvdd.runtime.distributed import Group

_EPSILON = 1e-6


class Batch(NamedTuple):
    """Rows as the trained branch sees them."""

    inputs: Tensor
    offsets: Tensor  # What φ subtracts from that branch's outputs. Training never changes it.

    def take(self, index: np.ndarray) -> "Batch":
        positions = torch.from_numpy(index).to(self.inputs.device, non_blocking=True)
        return Batch(*(part.index_select(0, positions) for part in self))


@dataclass(frozen=True)
class Share:
    """This rank's part in a batch."""

    group: Group
    sizes: tuple[int, ...]  # Every rank's rows.

    @property
    def rows(self) -> int:
        return self.sizes[self.group.rank]

    def whole_batch(self, mine: Tensor) -> Tensor:
        """Every rank's rows in order. Gradients flow to this rank's alone."""
        if self.group.size == 1:
            return mine
        start = sum(self.sizes[: self.group.rank])
        batch = mine.new_zeros(sum(self.sizes), *mine.shape[1:])
        batch[start : start + len(mine)] = mine.detach()
        batch = self.group.sum(batch)
        return torch.cat([batch[:start], mine, batch[start + len(mine) :]])


class Objective(nn.Module):
    """Its forward maps a batch and its ``Share`` to the loss."""

    def extend(self, batch: Batch) -> Batch:
        """The batch, with any rows that the objective adds to it."""
        return batch


class Compactness(Objective):
    """Deep SVDD's own objective."""

    def __init__(self, network: nn.Module, loss: SVDDLoss) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, batch: Batch, share: Share) -> Tensor:
        return self._loss(self._outputs(batch), share)

    def _outputs(self, batch: Batch) -> Tensor:
        inputs, offsets = batch
        if not len(inputs):
            return inputs.new_empty(0, len(self.loss.center))
        outputs: Tensor = self.network(inputs)
        return outputs.reshape(len(inputs), -1) - offsets

    def _loss(self, outputs: Tensor, share: Share) -> Tensor:
        loss: Tensor = self.loss(share.whole_batch(outputs))
        return loss


class Repulsion(Compactness):
    """Deep SAD: each known anomaly contributes η/(d + ε). Every batch holds some, weighted by their share of all rows.

    All ranks hold all anomalies, and draw the same ones.
    """

    def __init__(
        self, compactness: Compactness, anomalies: Batch, eta: float, rows: int, batch: int, rng: np.random.Generator
    ) -> None:
        super().__init__(compactness.network, compactness.loss)
        self._anomalies, self._eta, self._rng = anomalies, eta, rng
        self._count = len(anomalies.inputs)
        self._share = self._count / (rows + self._count)
        self._per_batch = min(self._count, max(8, round(batch * self._share)))

    def extend(self, batch: Batch) -> Batch:
        drawn = self._anomalies.take(self._rng.choice(self._count, self._per_batch, replace=False))
        return Batch(*map(torch.cat, zip(batch, drawn, strict=True)))

    def forward(self, batch: Batch, share: Share) -> Tensor:
        outputs = self._outputs(batch)
        nearness = (1 / (ops.squared_distance(outputs[share.rows :], self.loss.center) + _EPSILON)).mean()
        penalty = nearness if share.group.rank == 0 else nearness.detach()  # The group counts its gradient once.
        return (1 - self._share) * self._loss(outputs[: share.rows], share) + self._share * self._eta * penalty


class Reconstruction(Objective):
    """An autoencoder's squared error, summed over each row and averaged over the batch."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, batch: Batch, share: Share) -> Tensor:
        inputs = batch.inputs
        errors = inputs.new_empty(0)
        if len(inputs):
            errors = (self.decoder(self.encoder(inputs)) - inputs).square().flatten(1).sum(1)
        return share.whole_batch(errors).mean()
