"""Serves the training rows, with the work that training does not change already done."""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.methods.deep.objectives import Batch
from fastsvdd.nn.branched import BranchedNetwork
from fastsvdd.runtime.torch_settings import outputs_of

_MOST_VALUES_STORED = 1 << 27  # Half a gigabyte.


def batch_for(network: nn.Module, rows: Tensor) -> Batch:
    """Prepared rows, through the parts of the network that are not trained."""
    if not isinstance(network, BranchedNetwork):
        return Batch(rows, rows.new_zeros(len(rows), 1))
    inputs = network.front(rows)
    width = network.trained.last_layer.out_features
    return Batch(inputs, outputs_of(network.frozen, inputs) if len(rows) else rows.new_empty(0, width))


class TrainingRows:
    """Rows of modest size are prepared and converted once, and others each time that they are read."""

    def __init__(self, rows: PreparedRows, convert: Callable[[Tensor], Batch], rows_to_read: int) -> None:
        self._rows, self._convert, source = rows, convert, rows.training.rows
        self.stored: Batch | None = None
        if not (source.in_memory and 0 < len(rows) <= rows_to_read):
            return
        first = self.take(np.zeros(1, np.int64))
        if len(rows) * sum(part.numel() for part in first) <= _MOST_VALUES_STORED:
            self.stored = Batch(*(part.new_empty(len(rows), *part.shape[1:]) for part in first))
            for chunk in source.chunks():
                for whole, part in zip(self.stored, convert(rows.inputs(chunk)), strict=True):
                    whole[chunk] = part

    def take(self, index: np.ndarray) -> Batch:
        return self._convert(self._rows.inputs(index)) if self.stored is None else self.stored.take(index)
