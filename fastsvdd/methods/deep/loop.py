"""The training loop: its schedule of steps, and the monitors that stop it early or choose its weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd import ops
from fastsvdd.core.calibration import anomaly_labels, auc
from fastsvdd.data.reader import read_rows
from fastsvdd.data.rows import Rows
from fastsvdd.data.schema import listed
from fastsvdd.data.training import Training
from fastsvdd.methods.deep.networks import settle_batch_norm
from fastsvdd.runtime.array_ops import CHUNK_VALUES
from fastsvdd.runtime.files import State
from fastsvdd.runtime.reporting import Advance, warn
from fastsvdd.runtime.torch_settings import outputs_of

_DEFAULT_STEPS = 600
_LONGEST_DEFAULT_EPOCH = 50  # Steps.
# The default grows to at most this number of passes over the rows. Until then, the loss is nearly that of unseen rows.
_MOST_PASSES = 10
_MOST_DOUBLINGS = 4  # Some seconds. On a million seeded rows the loss fell on beyond that, but the AUC did not rise.
_WORTHWHILE = 0.9  # The default doubles again if the last doubling took the loss below this share of what it was.

_BOUNDED = (nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.Softsign, nn.Softmax, nn.Softmin, nn.RNNBase)
_PROBES = 256  # Rows of each kind, and a quarter as many if they would not fit in a chunk.
_FEWEST_STEPS_BETWEEN_CHECKS = 25  # Collapse takes ever longer, so later checks are a fifth of the steps taken apart.
# A fall in the AUC on synthetic anomalies. On a dozen labelled tables, the large losses of true AUC came after it.
# Up to half of it is the noise of training.
_COLLAPSING = 0.05
_SHRUNK = 0.01  # Until the outputs' variance is below this share of its largest, a fall is only the network changing.
_ROUNDING = 1e-10  # A variance below this share of the centre's squared length is float32's rounding.


@dataclass
class Steps:
    """Consecutive steps. Step s trains on this rank's rows ``order[starts[s]:starts[s + 1]]``."""

    taken_before: int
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
        self._sizes, self._rows_per_epoch = np.diff(starts, axis=0), int(shards[training.ranks.rank])
        self._order = np.empty(0, np.int64)  # The rows that the present epoch has still to use.
        self.taken, self._losses = 0, [np.empty(0, np.float32)]

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def most_steps(self) -> int:
        return self._most_epochs * self.steps_per_epoch

    @property
    def rows_to_read(self) -> int:
        """How often this rank reads a row in all, unless the schedule grows."""
        return self.epochs * self._rows_per_epoch

    def take(self, most: int) -> Steps:
        """Up to ``most`` further steps, all at one learning rate."""
        first, dropped = self.taken, self.taken >= self._drop_step
        self.taken = min(first + most, self.total_steps if dropped else self._drop_step)
        places = np.arange(first, self.taken) % self.steps_per_epoch
        if new_epochs := [self._shuffled() for place in places if place == 0]:
            self._order = np.concatenate([self._order, *new_epochs])
        sizes = self._sizes[places]
        starts = np.append(0, sizes[:, self._training.ranks.rank].cumsum())
        order, self._order = np.split(self._order, starts[-1:])
        return Steps(first, order, starts, sizes, self._rate / 10 if dropped else self._rate)

    def record(self, losses: np.ndarray) -> None:
        """Takes the last steps' losses, which are the same on every rank, and lengthens the schedule if it may."""
        require_finite(losses[-1])
        self._losses.append(losses)
        if self.taken == self._drop_step and self.epochs < self._most_epochs:
            _, earlier, _, latest = np.array_split(np.concatenate(self._losses), 4)
            if len(latest) and np.median(latest) < _WORTHWHILE * np.median(earlier):
                self.epochs = min(2 * self.epochs, self._most_epochs)

    def loss_curve(self) -> np.ndarray:
        """The mean loss of each epoch that was begun."""
        epochs = np.arange(self.taken) // self.steps_per_epoch
        return np.bincount(epochs, np.concatenate(self._losses)) / np.bincount(epochs)

    @property
    def _drop_step(self) -> int:
        return self.steps_per_epoch * (self.epochs if self._drop is None else round(self._drop * self.epochs))

    def _shuffled(self) -> np.ndarray:
        rows, count, sampler = len(self._training), self._rows_per_epoch, self._training.sampler
        return sampler.permutation(rows) if count == rows else sampler.choice(rows, count, False)


class Monitor:
    """Checks the network between steps. Every rank must come to the same result."""

    due = 0  # The step after which it checks next.
    stops = False
    weights: State | None = None  # Those with which training is to end, if not the last.

    def check(self, step: int) -> None:
        raise NotImplementedError


def run(trainer: Any, schedule: Schedule, advance: Advance, monitors: Sequence[Monitor] = ()) -> None:
    """Takes the schedule's steps, unless a monitor stops it. The trainer is one of those in ``trainers``."""
    while True:
        step, is_last = schedule.taken, schedule.taken == schedule.total_steps
        for monitor in monitors:
            if monitor.due == step or (is_last and step):
                monitor.check(step)
        if is_last or any(monitor.stops for monitor in monitors):
            return
        steps = schedule.take(min([trainer.steps_at_once, *(monitor.due - step for monitor in monitors)]))
        schedule.record(trainer.run(steps, advance))


def require_finite(loss: Any) -> None:
    if not np.isfinite(loss):
        raise ValueError(
            "Training diverged: the network's outputs are not finite. Lower learning_rate, or standardise the data."
        )


class Validation(Monitor):
    """Keeps the epoch with the best AUC, and of equal ones the last. The labelled rows of all ranks count together.

    ``labelled`` is the caller's pair of rows and labels, or None on a rank without any. ``score`` gives rows the scores
    that they would have if training ended now.
    """

    def __init__(
        self, network: nn.Module, score: Callable[[Rows], np.ndarray], labelled: Any, training: Training, epoch: int
    ) -> None:
        self._network, self._score, self._ranks = network, score, training.ranks
        self._epoch = self.due = epoch
        self._rows, labels = training.rows.subset(np.arange(0)), np.empty(0, bool)
        if labelled is not None:
            if not isinstance(labelled, tuple | list) or len(labelled) != 2:
                raise ValueError("validation must be a pair: (rows, labels).")
            self._rows = read_rows(training.schema, labelled[0])
            training.schema.require_finite(self._rows)
            labels = anomaly_labels("validation", labelled[1], len(self._rows))
        self._is_anomaly = self._ranks.join(labels)
        if self._is_anomaly.all() or not self._is_anomaly.any():
            raise ValueError("validation needs both anomalies and normal rows, or there is no AUC to compare.")
        self.aucs: list[float] = []

    def check(self, step: int) -> None:
        self.due = step + self._epoch
        scores = self._ranks.join(self._score(self._rows))
        self.aucs.append(auc(scores[~self._is_anomaly], scores[self._is_anomaly]))
        if self.aucs[-1] == max(self.aucs):
            self.weights = copy.deepcopy(self._network.state_dict())


def warn_of_shortcuts(network: nn.Module) -> None:
    """Names the layers through which a network can learn a constant: bias terms and bounded activations."""
    biased, bounded = [], []
    for name, layer in network.named_modules():
        label = f"{name or 'network'!r} ({type(layer).__name__})"
        if any("bias" in key and value.requires_grad for key, value in layer.named_parameters(recurse=False)):
            biased.append(label)
        if isinstance(layer, _BOUNDED):
            bounded.append(label)
    for layers, fault, cure in (
        (biased, "bias terms", "Pass bias=False, and affine=False to normalisation layers."),
        (bounded, "bounded activations", "Use ReLU or LeakyReLU."),
    ):
        if layers:
            warn(f"The network has {fault} in {listed(layers, 1)}, with which it can collapse to a constant. {cure}")


class CollapseGuard(Monitor):
    """Stops a network that is losing its power to tell training rows from synthetic anomalies.

    A small spread of the outputs is no sign of that: it shrinks by orders of magnitude while detection still improves.
    """

    def __init__(self, network: nn.Module, center: Tensor, sample: Tensor, training: Training, last_step: int) -> None:
        self._network, self._center, self._ranks, self._last_step = network, center, training.ranks, last_step
        self._probes = _normal_and_anomalous(sample, training.shared_generator())
        self._largest_variance, self._best, self._sound_step = 0.0, 0.0, 0
        self._sound_weights: State | None = None
        self.check(0)

    def check(self, step: int) -> None:
        self.due = step + max(_FEWEST_STEPS_BETWEEN_CHECKS, step // 5)
        separation, variance = self._ranks.gather(self._measure())[0]
        self._largest_variance = max(self._largest_variance, variance)
        has_shrunk = variance < _SHRUNK * self._largest_variance
        self._best = max(self._best, separation) if has_shrunk else separation
        is_constant = variance <= _ROUNDING * float(self._center.square().sum())
        if is_constant and not has_shrunk and step == self._last_step and self._probes.var(1).any():
            raise ValueError(
                "The network maps all rows to one point, so its scores would mean nothing. Check its layers. If it "
                "collapsed in your own loop, train fastsvdd.nn.WithFrozenBranch(network) instead."
            )
        if has_shrunk and (is_constant or separation < self._best - _COLLAPSING):
            warn(
                f"The network began to collapse: its AUC against synthetic anomalies fell from {self._best:.0%} to "
                f"{separation:.0%}. Training stopped after {step:,} of {self._last_step:,} steps, and "
                f"the last sound weights are from step {self._sound_step:,}. The model keeps those, unless validation "
                "chose others. fastsvdd.nn.WithFrozenBranch(network) and the built-in networks cannot collapse."
            )
            self.stops, self.weights = True, self._sound_weights
        elif separation >= self._best - _COLLAPSING / 2:
            self._sound_step, self._sound_weights = step, copy.deepcopy(self._network.state_dict())

    def _measure(self) -> tuple[float, float]:
        """The AUC on the synthetic anomalies, and the variance of all probes' outputs."""
        normal = len(self._probes[0])
        settle_batch_norm(self._network, self._probes[0], normal)
        outputs = outputs_of(self._network, self._probes.flatten(0, 1))
        distances = ops.squared_distance(outputs, self._center).numpy(force=True)
        return auc(distances[:normal], distances[normal:]), float(outputs.double().var(0).sum())


def _normal_and_anomalous(sample: Tensor, rng: np.random.Generator) -> Tensor:
    """Some rows; their values dealt out anew among them; the rows twice as far from their median; and with noise.

    A network may take only token ids or positive values, so a value moves by its rank, to another of its column's.
    """
    count = _PROBES if _PROBES * sample[0].numel() <= CHUNK_VALUES else _PROBES // 4
    rows = sample.numpy(force=True)[np.resize(rng.permutation(len(sample)), count)]
    ranks = rows.argsort(axis=0).argsort(axis=0)
    moved = 2 * ranks - count // 2, ranks + rng.integers(-count // 2, count // 2, rows.shape)
    ordered = np.sort(rows, axis=0)
    kinds = rows, rng.permuted(rows, axis=0), *(np.take_along_axis(ordered, to.clip(0, count - 1), 0) for to in moved)
    return torch.from_numpy(np.stack(kinds)).to(sample.device)
