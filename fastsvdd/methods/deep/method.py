"""``DeepSVDD``'s method: choose a network and a centre, train, and find the radius."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd import ops
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.scorer import out_of_range_gain
from fastsvdd.data.rows import Rows
from fastsvdd.methods.deep import collapse, networks
from fastsvdd.methods.deep.copies import count_copies
from fastsvdd.methods.deep.frozen import draw_branches
from fastsvdd.methods.deep.loop import Judge, Trainer, require_finite, run
from fastsvdd.methods.deep.native_trainer import NativeTrainer
from fastsvdd.methods.deep.objectives import Compactness, Objective, Reconstruction, Repulsion
from fastsvdd.methods.deep.rows import TrainingRows, batch_for
from fastsvdd.methods.deep.schedule import Schedule
from fastsvdd.methods.deep.scorer import DeepSphere
from fastsvdd.methods.deep.torch_trainer import TorchTrainer
from fastsvdd.methods.deep.validation import Labelled, Validation
from fastsvdd.methods.deep.whitening import with_whitened_outputs
from fastsvdd.nn.branched import BranchedNetwork, trained_branch
from fastsvdd.nn.dense import DenseNetwork
from fastsvdd.nn.layers import BuiltInNetwork
from fastsvdd.nn.loss import OBJECTIVES, SVDDLoss, center_from
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.parameters import require_choice, require_integer, require_module, require_number
from fastsvdd.runtime.reporting import progress
from fastsvdd.runtime.torch_settings import full_precision, outputs_of, overriding, private_copy, seeded


@dataclass(frozen=True)
class Settings:
    """``DeepSVDD`` describes these."""

    objective: str
    nu: float
    layers: Sequence[int] | None
    network: nn.Module | None
    epochs: int | None
    pretrain_epochs: int
    batch_size: int
    learning_rate: float | None
    learning_rate_drop: float | None
    weight_decay: float
    anomaly_weight: float
    standardize: bool | str

    def __post_init__(self) -> None:
        require_choice("standardize", self.standardize, (True, False, "contrast"))
        require_choice("objective", self.objective, OBJECTIVES)
        require_number("nu", self.nu, 0, 1, "(]")
        require_integer("epochs", 0 if self.epochs is None else self.epochs, 0)
        require_integer("pretrain_epochs", self.pretrain_epochs, 0)
        require_integer("batch_size", self.batch_size, 1)
        if self.learning_rate is not None:
            require_number("learning_rate", self.learning_rate, 0)
        require_number("weight_decay", self.weight_decay, 0, ends="[)")
        require_number("anomaly_weight", self.anomaly_weight, 0)
        if self.learning_rate_drop is not None:
            require_number("learning_rate_drop", self.learning_rate_drop, 0, 1)
        if self.network is not None:
            require_module("network", self.network)
            if self.layers is not None:
                raise ValueError("Pass layers or network, not both.")
            if self.pretrain_epochs and not isinstance(self.network, BuiltInNetwork):
                raise ValueError("pretrain_epochs needs a decoder, which only the networks of fastsvdd.nn have.")
        if self.layers is not None:
            if not isinstance(self.layers, tuple | list) or not self.layers:
                raise ValueError(f"layers must be a tuple of widths, such as (256, 128), but is {self.layers!r}.")
            for width in self.layers:
                require_integer("Each of layers", width, 1, 1 << 14)


def train(
    rows: PreparedRows, unseen: PreparedRows, anomalies: Rows | None, labelled: Labelled | None, settings: Settings
) -> DeepSphere:
    """Trains on ``rows``. ``unseen`` rows set the out-of-range gain, and ``labelled`` ones choose the epoch."""
    device, is_built_in = rows.device, settings.network is None
    generators = nullcontext() if is_built_in else seeded(rows.training.seed, device)
    repeatable = nullcontext() if device == CPU else overriding(torch.backends.cudnn, "deterministic", True)
    precision = full_precision(CPU) if device == CPU else torch.autocast("cuda", enabled=False)  # TF32 trains well.
    with generators, repeatable, precision:
        fit = _Fit(rows, unseen, settings)
        fit.train(anomalies, labelled)
        gain = fit.gain(fit.network, fit.center)

    sphere = DeepSphere(
        np.pad(fit.center.numpy(force=True), (0, 1)).astype(np.float64),
        gain,
        fit.network.to(CPU).eval(),
        fit.layers,
        fit.frozen_units,
        is_built_in,
        fit.loss_curve,
        np.array(fit.validation.aucs if fit.validation else []),
    )
    distances = rows.joined_scores(sphere)
    radius_squared = float(ops.radius_squared(distances, settings.nu))
    return replace(sphere, radius_squared=radius_squared, is_soft=settings.objective == "soft-boundary")


class _Fit:
    """A network on its way through training."""

    center: Tensor
    loss_curve: np.ndarray
    validation: Validation | None = None

    def __init__(self, rows: PreparedRows, unseen: PreparedRows, settings: Settings) -> None:
        self._rows, self._training, self._settings = rows, rows.training, settings
        self._sample, self._probes = rows.sample(), unseen.sample()
        self._generator = torch.Generator().manual_seed(rows.training.seed)
        self.layers: tuple[int, ...] | None = None
        self.frozen_units, self._whitens = 0, settings.network is None
        if settings.network is None:
            self.layers, self.frozen_units = networks.sizes(rows.preparation.row_shape, settings.layers)
            self.network: Any = networks.built_in(rows.preparation, self.layers, self.frozen_units, self._generator)
            assert isinstance(self.network, BranchedNetwork)
            draw_branches(self.network, self._sample.cpu(), count_copies(rows.preparation), self._generator)
            if not settings.pretrain_epochs:
                # What a random start adds to the outputs far from the rows, training would never take away.
                nn.init.zeros_(self.network.trained.last_layer.weight)
        else:
            collapse.warn_of_shortcuts(settings.network)
            self.network = private_copy(settings.network)
        outputs_of(self.network.to(rows.device).eval(), self._sample[:2])

    def train(self, anomalies: Rows | None, labelled: Labelled | None) -> None:
        settings, ranks = self._settings, self._training.ranks
        pretraining, schedule = (self._schedule(epochs) for epochs in (settings.pretrain_epochs, settings.epochs))
        most_steps = pretraining.most_steps + schedule.most_steps
        with progress("training", most_steps, self._training.verbose) as advance:
            if pretraining.epochs:
                self._pretrain(pretraining, advance)
            if most_steps or settings.network is None:
                self._settle()
            self.center = center_from(self._outputs(self.network)(self._sample))
            judges: list[Judge] = []
            if any(ranks.gather(labelled is not None)):
                self.validation = Validation(self._scores, self._rows, labelled, schedule.steps_per_epoch)
                judges.append(self.validation)
            if settings.network is not None and schedule.epochs:
                judges.append(collapse.Guard(self.network, self.center, self._sample, self._training, schedule))
            losses = run(self._trainer(anomalies, schedule), schedule, advance, self.network, judges)
        self.loss_curve = schedule.by_epoch(losses)
        self.network.zero_grad()
        if schedule.epochs:
            self._settle()
            self.network, self.center = self._finished()

    def gain(self, network: nn.Module, center: Tensor) -> float:
        distances = ops.squared_distance(self._outputs(network)(self._probes), center).numpy(force=True)
        require_finite(np.median(distances))
        return out_of_range_gain(distances)

    def _schedule(self, epochs: int | None) -> Schedule:
        settings = self._settings
        rate = settings.learning_rate or networks.default_learning_rate(self.network)
        # The loss of a network that can collapse falls on whether or not training helps.
        may_grow = settings.network is None
        return Schedule(self._training, epochs, settings.batch_size, rate, settings.learning_rate_drop, may_grow)

    def _pretrain(self, schedule: Schedule, advance: Callable[[int], object]) -> None:
        encoder: Any = trained_branch(self.network)
        decoder = encoder.mirror(self._generator)
        if self._settings.standardize == "contrast":
            decoder = nn.Sequential(decoder, nn.Sigmoid())
        objective = Reconstruction(encoder, decoder.to(self._rows.device))
        run(self._torch_trainer(objective, schedule), schedule, advance, self.network, [])

    def _trainer(self, anomalies: Rows | None, schedule: Schedule) -> Trainer:
        settings, training, branch = self._settings, self._training, trained_branch(self.network)
        loss = SVDDLoss(settings.objective, settings.nu, self.center)
        mine = []
        if anomalies is not None:
            training.schema.require_finite(anomalies)
            mine.append(self._rows.as_scored(rows=anomalies)[0].cpu())
        if known := training.ranks.total(mine):
            self._whitens = False  # That would shrink the very direction in which the anomalies are pushed out.
            batch = batch_for(self.network, torch.cat(known).to(training.device))
            weights = (settings.anomaly_weight, training.total, settings.batch_size)
            objective = Repulsion(Compactness(branch, loss), batch, *weights, training.shared_generator())
            return self._torch_trainer(objective, schedule)
        if self._is_native and training.ranks.size == 1:
            return NativeTrainer(self.network, loss, self._rows, schedule, settings.weight_decay)
        return self._torch_trainer(Compactness(branch, loss), schedule)

    def _torch_trainer(self, objective: Objective, schedule: Schedule) -> TorchTrainer:
        rows = TrainingRows(self._rows, partial(batch_for, self.network), schedule.rows_to_read)
        return TorchTrainer(objective, rows, self._settings.weight_decay, self._training)

    @property
    def _is_native(self) -> bool:
        is_dense = self._settings.network is None and isinstance(self.network.trained, DenseNetwork)
        return is_dense and self._rows.device == CPU

    def _settle(self) -> None:
        networks.settle_batch_norm(self.network, self._sample, self._settings.batch_size)

    def _outputs(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        """φ under the network's present weights."""
        packed = networks.packed(network) if self._is_native else None
        if packed is None:
            return partial(outputs_of, network.eval())
        return lambda rows: torch.from_numpy(packed.outputs(rows.numpy()))

    def _finished(self) -> tuple[nn.Module, Tensor]:
        """The network and the centre of the model, if training ended now."""
        if not self._whitens:
            return self.network, self.center
        return with_whitened_outputs(self.network, self.center, self._outputs(self.network)(self._sample))

    def _scores(self, values: Tensor, out_of_range: Tensor) -> np.ndarray:
        """The scores that the model would give these prepared rows if training ended now, without the radius."""
        self._settle()
        network, center = self._finished()
        distances = ops.squared_distance(self._outputs(network)(values), center).double()
        return (distances + (self.gain(network, center) * out_of_range).square()).numpy(force=True)
