"""Trains the built-in dense network on the CPU, many steps to a native call."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.methods.deep.networks import packed
from fastsvdd.methods.deep.objectives import Batch
from fastsvdd.methods.deep.rows import TrainingRows
from fastsvdd.methods.deep.schedule import Schedule, Steps
from fastsvdd.nn.branched import BranchedNetwork
from fastsvdd.nn.layers import SLOPE
from fastsvdd.nn.loss import SVDDLoss
from fastsvdd.ops.dense import DenseTrainer

_PRODUCTS_PER_CALL = 1 << 31  # Forward. That is about a tenth of a second, so that Ctrl-C acts soon.
_VALUES_PER_CALL = 1 << 22
_FEWEST_ROWS = 32  # A step on fewer rows is no quicker, because Adam's share of it takes over.


class NativeTrainer:
    """Trains the network in place. The frozen branch's output plus c is a centre of its own for each row."""

    def __init__(
        self, network: BranchedNetwork, loss: SVDDLoss, rows: PreparedRows, schedule: Schedule, weight_decay: float
    ) -> None:
        self._weights = list(network.trained.parameters())
        nu = loss.nu if loss.objective == "soft-boundary" else 0
        self._trainer = DenseTrainer(self._weights, SLOPE, nu, weight_decay)
        self._rows = TrainingRows(rows, _converter(network, loss.center), schedule.rows_to_read)
        products, values = sum(map(torch.numel, self._weights)), self._weights[0].shape[1] + len(loss.center)
        rows_per_call = min(_PRODUCTS_PER_CALL // products, _VALUES_PER_CALL // values)
        self.steps_at_once = 1 + rows_per_call // max(_FEWEST_ROWS, schedule.batch)

    def run(self, steps: Steps, advance: Callable[[int], object]) -> np.ndarray:
        """Takes the steps, and returns the loss of each."""
        batch, order = self._rows.stored, steps.order
        if batch is None:
            batch, order = self._rows.take(order), np.arange(len(order))
        losses = self._trainer.run(*batch, order, steps.starts, steps.learning_rate)
        for weight, trained in zip(self._weights, self._trainer.weights, strict=True):
            weight.detach().copy_(trained)
        advance(len(losses))
        return losses


def _converter(network: BranchedNetwork, center: Tensor) -> Callable[[Tensor], Batch]:
    """From prepared rows to the trained layers' inputs and the centres. A row's bits do not depend on its batch."""
    frozen = packed(network.frozen)
    assert frozen is not None

    def convert(rows: Tensor) -> Batch:
        inputs = network.front(rows)
        return Batch(network.trained[0](inputs), torch.from_numpy(frozen.outputs(inputs.numpy())).add_(center))

    return convert
