"""Which rows each training step sees, at what learning rate, and how many steps there are."""

from dataclasses import dataclass

import numpy as np

from fastsvdd.data.training import Training

_DEFAULT_STEPS = 600
_LONGEST_DEFAULT_EPOCH = 50  # Steps.
# The default grows to at most so many passes over the rows. Until then, the loss is nearly that of unseen rows.
_MOST_PASSES = 10
_MOST_DOUBLINGS = 4  # Some seconds. On a million seeded rows the loss fell on beyond that, but the AUC did not rise.
_WORTHWHILE = 0.9  # The default doubles again if the last doubling took the loss below this share of what it was.


@dataclass
class Steps:
    """Steps in a row. Step s trains on this rank's rows ``order[starts[s]:starts[s + 1]]``."""

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray  # For each step, every rank's number of rows.
    learning_rate: float


class Schedule:
    """An epoch is divided into batches that differ by one row at most, so that none is left over with a row or two.

    Without ``epochs`` there are about 600 steps, and an epoch of a large table is a sample of it. If that default
    ``may_grow``, it doubles whenever the learning rate is about to drop while the loss is still falling.
    """

    def __init__(
        self, training: Training, epochs: int | None, batch: int, rate: float, drop: float | None, may_grow: bool
    ) -> None:
        self._training, self._rate, self._drop, self.batch = training, rate, drop, batch
        shards = np.array(training.ranks.gather(len(training)))
        per_pass = -(-training.total // batch)
        per_epoch = per_pass if epochs is not None else min(per_pass, _LONGEST_DEFAULT_EPOCH)
        if per_epoch < per_pass:
            shards = -(-shards * per_epoch * batch // training.total)
        self.epochs = self._most_epochs = round(_DEFAULT_STEPS / per_epoch) if epochs is None else epochs
        if epochs is None and may_grow:
            self._most_epochs = int(
                np.clip(_MOST_PASSES * per_pass // per_epoch, self.epochs, self.epochs << _MOST_DOUBLINGS)
            )
        self.steps_per_epoch = min(per_epoch, int(shards.max()))
        starts = np.arange(self.steps_per_epoch + 1)[:, None] * shards // self.steps_per_epoch
        self._sizes, self._starts = np.diff(starts, axis=0), starts[:, training.ranks.rank]
        self._order = np.empty(0, np.int64)  # Of the present epoch.
        self.taken = 0

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def most_steps(self) -> int:
        return self._most_epochs * self.steps_per_epoch

    @property
    def rows_to_read(self) -> int:
        """How often this rank reads a row in all, unless the schedule grows."""
        return self.epochs * int(self._starts[-1])

    def take(self, most: int) -> Steps:
        """Up to so many further steps, all at one learning rate."""
        first, dropped = self.taken, self.taken >= self._drop_step
        end = min(first + most, self.total_steps if dropped else self._drop_step)
        parts = []
        while self.taken < end:
            place = self.taken % self.steps_per_epoch
            if place == 0:
                self._order = self._shuffled()
            count = min(end - self.taken, self.steps_per_epoch - place)
            parts.append(self._order[self._starts[place] : self._starts[place + count]])
            self.taken += count
        sizes = self._sizes[np.arange(first, end) % self.steps_per_epoch]
        starts = np.concatenate([[0], sizes[:, self._training.ranks.rank].cumsum()])
        return Steps(np.concatenate(parts), starts, sizes, self._rate / 10 if dropped else self._rate)

    def reconsider(self, losses: list[np.ndarray]) -> None:
        """Lengthens the schedule if it may, given the losses of all steps so far, which are the same on every rank."""
        if self.taken == self._drop_step and self.epochs < self._most_epochs:
            quarters = np.array_split(np.concatenate(losses), 4)
            if self.taken >= len(quarters) and np.median(quarters[3]) < _WORTHWHILE * np.median(quarters[1]):
                self.epochs = min(2 * self.epochs, self._most_epochs)

    def by_epoch(self, losses: np.ndarray) -> np.ndarray:
        """The mean loss of each epoch that was begun."""
        epochs = np.arange(len(losses)) // self.steps_per_epoch
        return np.bincount(epochs, losses) / np.bincount(epochs)

    @property
    def _drop_step(self) -> int:
        return self.steps_per_epoch * (self.epochs if self._drop is None else round(self._drop * self.epochs))

    def _shuffled(self) -> np.ndarray:
        rows, count, sampler = len(self._training), int(self._starts[-1]), self._training.sampler
        return sampler.permutation(rows) if count == rows else sampler.choice(rows, count, False)
