"""Which rows each training step sees, and at what learning rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastsvdd.inputs.training import Training
from fastsvdd.preparation.prepared import PreparedRows

_LONGEST_DEFAULT_EPOCH = 50  # Steps.
_MOST_VALUES_STORED = 1 << 27  # Half a gigabyte.


@dataclass
class Step:
    batch: np.ndarray  # Indices into this rank's rows.
    learning_rate: float
    place: int  # In the epoch.


@dataclass
class Schedule:
    """An epoch is divided into batches that differ by one row at most, so that none is left over with a row or two."""

    epochs: int
    steps_per_epoch: int
    rows_per_epoch: list[int]  # For each rank of the group.
    learning_rate: float
    drop: float | None  # The share of the epochs after which the learning rate falls tenfold.

    @classmethod
    def plan(
        cls, shards: list[int], epochs: int | None, steps: int, batch: int, learning_rate: float, drop: float | None
    ) -> "Schedule":
        """Without ``epochs``, about ``steps`` steps in all. An epoch of a large table is then a sample of it."""
        total = sum(shards)
        per_epoch = -(-total // batch)
        if epochs is None:
            if per_epoch > _LONGEST_DEFAULT_EPOCH:
                per_epoch = _LONGEST_DEFAULT_EPOCH
                shards = [-(-count * per_epoch * batch // total) for count in shards]
            epochs = round(steps / per_epoch)
        return cls(epochs, min(per_epoch, max(shards)), shards, learning_rate, drop)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def batch_sizes(self, place: int) -> list[int]:
        """Every rank's rows in that step of an epoch."""
        return [self._start(count, place + 1) - self._start(count, place) for count in self.rows_per_epoch]

    def steps(self, training: Training) -> Iterator[Step]:
        rows, count, sampler = len(training), self.rows_per_epoch[training.ranks.rank], training.sampler
        starts = [self._start(count, place) for place in range(self.steps_per_epoch + 1)]
        for epoch in range(self.epochs):
            order = sampler.permutation(rows) if count == rows else sampler.choice(rows, count, False)
            dropped = self.drop is not None and epoch >= round(self.drop * self.epochs)
            rate = self.learning_rate / 10 if dropped else self.learning_rate
            for place in range(self.steps_per_epoch):
                yield Step(order[starts[place] : starts[place + 1]], rate, place)

    def by_epoch(self, losses: np.ndarray) -> np.ndarray:
        return losses.reshape(self.epochs, self.steps_per_epoch).mean(axis=1, dtype=np.float64)

    def _start(self, count: int, place: int) -> int:
        return count * place // self.steps_per_epoch


class TrainingRows:
    """The network's inputs. Rows of modest size are prepared once, and others each time that they are read."""

    def __init__(self, rows: PreparedRows, rows_to_read: int) -> None:
        self._rows, source = rows, rows.training.rows
        self.stored: Tensor | None = None
        most = min(rows_to_read, _MOST_VALUES_STORED // math.prod(rows.preparation.row_shape))
        if source.in_memory and 0 < len(rows) <= most:
            self.stored = torch.cat([rows.inputs(chunk) for chunk in source.chunks()])

    def take(self, index: np.ndarray) -> Tensor:
        if self.stored is None:
            return self._rows.inputs(index)
        return self.stored.index_select(0, torch.from_numpy(index).to(self.stored.device, non_blocking=True))
