"""``DeepSVDD``'s method: choose a network and a centre, train, and find the radius."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd import ops
from fastsvdd.core.fitting import Parameters
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.scorer import out_of_range_gain
from fastsvdd.data.preparation import network_sample_size
from fastsvdd.data.rows import Rows
from fastsvdd.data.training import Training
from fastsvdd.methods.deep import networks
from fastsvdd.methods.deep.loop import (
    CollapseGuard,
    Monitor,
    Schedule,
    Validation,
    require_finite,
    run,
    warn_of_shortcuts,
)
from fastsvdd.methods.deep.scorer import DeepSphere, packed
from fastsvdd.methods.deep.trainers import (
    Batch,
    DeepSadPenalty,
    NativeTrainer,
    TorchTrainer,
    TrainingRows,
    arrays_of,
    batch_for,
)
from fastsvdd.nn.layers import BuiltInNetwork, WithFrozenBranch, trained_branch
from fastsvdd.nn.loss import OBJECTIVES, SVDDLoss, center_from
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.parameters import require_choice, require_integer, require_module, require_number
from fastsvdd.runtime.reporting import progress
from fastsvdd.runtime.torch_settings import full_precision, outputs_of, overriding, private_copy, seeded


@dataclass(eq=False, repr=False, kw_only=True)
class Settings(Parameters):
    """``DeepSVDD`` describes these."""

    objective: str = field(default="one-class", kw_only=False)
    nu: float = 0.1
    layers: Sequence[int] | None = None
    network: nn.Module | None = None
    epochs: int | None = None
    pretrain_epochs: int = 0
    batch_size: int = 128
    learning_rate: float | None = None
    learning_rate_drop: float | None = 0.7
    weight_decay: float = 1e-6
    anomaly_weight: float = 1.0
    standardize: bool | str = True
    missing: str = "error"
    distributed: bool = False

    @property
    def _only_calibrates(self) -> bool:
        return self.network is not None and self.epochs == 0 and not self.pretrain_epochs

    def _check(self) -> None:
        super()._check()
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


def takes_token_ids(network: nn.Module | None, training: Training) -> bool:
    """Whether the network has an embedding, and the rows are whole numbers."""
    layers = () if network is None else network.modules()
    has_embedding = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
    return has_embedding and not (training.pooled_sample(network_sample_size(training.rows.width)) % 1).any()


def train(
    rows: PreparedRows,
    epochs: Rows,
    unseen: PreparedRows,
    anomalies: Rows,
    labelled: Any,
    settings: Settings,
) -> DeepSphere:
    """Trains on ``rows``, which the steps read from ``epochs``.

    ``unseen`` rows set the out-of-range gain, and ``labelled`` ones choose the epoch.
    """
    device = rows.device
    generators = nullcontext() if settings.network is None else seeded(rows.training.seed, device)
    repeatable = nullcontext() if device == CPU else overriding(torch.backends.cudnn, "deterministic", True)
    precision = full_precision(CPU) if device == CPU else torch.autocast("cuda", enabled=False)  # TF32 trains well.
    with generators, repeatable, precision:
        sphere = _Fit(rows, epochs, unseen, settings).train(anomalies, labelled)
    radius_squared = float(ops.radius_squared(rows.joined_scores(sphere), settings.nu))
    return replace(sphere, radius_squared=radius_squared, is_soft=settings.objective == "soft-boundary")


class _Fit:
    """A network on its way through training."""

    def __init__(self, rows: PreparedRows, epochs: Rows, unseen: PreparedRows, settings: Settings) -> None:
        self._training, self._settings = rows.training, settings
        self._rows = replace(
            rows, training=replace(rows.training, rows=epochs, total=rows.training.ranks.total(len(epochs)))
        )
        self._sample, self._probes, shape = rows.sample(), unseen.sample(), rows.preparation.row_shape
        self._generator = torch.Generator().manual_seed(rows.training.seed)
        self._is_built_in = settings.network is None
        self._is_native = self._is_built_in and len(shape) == 1 and rows.device == CPU
        self._whitens = self._is_built_in and settings.epochs != 0
        self._sizes: tuple[Any, Any, int] = shape, None, 0
        if settings.network is None:
            self._sizes = shape, *networks.sizes(shape, settings.layers)
            self._network: Any = networks.built_in(*self._sizes, self._generator)
            networks.initialise(self._network, self._sample.cpu(), rows.preparation, self._generator)
            if not settings.pretrain_epochs:
                # What a random start adds to the outputs far from the rows, training would never take away.
                nn.init.zeros_(self._network.trained[-1].weight)
        else:
            if not (settings._only_calibrates or isinstance(settings.network, WithFrozenBranch)):
                warn_of_shortcuts(settings.network)
            self._network = private_copy(settings.network)
            networks.remember_modes(self._network, trains=not settings._only_calibrates)
        outputs_of(self._network.to(rows.device).eval(), self._sample[:2])

    def train(self, anomalies: Rows, labelled: Any) -> DeepSphere:
        settings, training, network = self._settings, self._training, self._network
        pretraining, schedule = self._schedule(settings.pretrain_epochs), self._schedule(settings.epochs)
        monitors: list[Monitor] = []
        aucs = []
        if any(training.ranks.gather(labelled is not None)):
            validation = Validation(network, self._scores, labelled, training, schedule.steps_per_epoch)
            monitors, aucs = [validation], validation.aucs
        with progress("training", pretraining.most_steps + schedule.most_steps, training.verbose) as advance:
            if pretraining.epochs:
                run(self._pretrainer(pretraining), pretraining, advance)
            networks.settle_batch_norm(network, self._sample, settings.batch_size)
            outputs = self._outputs(network, self._sample)  # Only training needs a centre that is clear of 0.
            self._center = outputs.mean(0) if settings._only_calibrates else center_from(outputs)
            if not self._is_built_in:
                monitors.append(CollapseGuard(network, self._center, self._sample, training, schedule.total_steps))
            if schedule.epochs:
                run(self._trainer(anomalies, schedule), schedule, advance, monitors)
        for monitor in reversed(monitors):  # Validation has the last word.
            if monitor.weights is not None:
                network.load_state_dict(monitor.weights)
        network.zero_grad()
        sphere = self._sphere(schedule.loss_curve(), np.array(aucs))
        network.to(CPU)  # The sphere may hold it.
        return sphere

    def _schedule(self, epochs: int | None) -> Schedule:
        settings = self._settings
        rate = settings.learning_rate or networks.default_learning_rate(self._network)
        # The loss of a network that can collapse falls on whether or not training helps, so only others may grow.
        return Schedule(
            self._rows.training, epochs, settings.batch_size, rate, settings.learning_rate_drop, self._is_built_in
        )

    def _pretrainer(self, schedule: Schedule) -> TorchTrainer:
        """An autoencoder's squared error is the one-class loss of its outputs less its inputs, about 0."""

        def convert(rows: Tensor) -> Batch:
            inputs = batch_for(self._network, rows).inputs
            return Batch(inputs, inputs.flatten(1))

        encoder = trained_branch(self._network)
        autoencoder = nn.Sequential(encoder, encoder.mirror(self._generator).to(self._rows.device))
        if self._settings.standardize == "contrast":
            autoencoder.append(nn.Sigmoid())
        loss = SVDDLoss(center=torch.zeros_like(convert(self._sample[:1]).offsets[0]))
        rows = TrainingRows(self._rows, convert, schedule.rows_to_read)
        return TorchTrainer(autoencoder, loss, rows, self._settings.weight_decay, self._training)

    def _trainer(self, anomalies: Rows, schedule: Schedule) -> NativeTrainer | TorchTrainer:
        settings, training, convert = self._settings, self._training, partial(batch_for, self._network)
        loss, mine, known = SVDDLoss(settings.objective, settings.nu, self._center), [], None
        if len(anomalies):
            mine.append(self._rows.as_scored(rows=anomalies)[0].cpu())
        if parts := training.ranks.total(mine):
            self._whitens = False  # That would shrink the very direction in which the anomalies are pushed out.
            batch = convert(torch.cat(parts).to(training.device))
            known = DeepSadPenalty(batch, settings.anomaly_weight, training, settings.batch_size)
        elif self._is_native and training.ranks.size == 1:
            return NativeTrainer(self._network, loss, self._rows, schedule, settings.weight_decay)
        rows = TrainingRows(self._rows, convert, schedule.rows_to_read)
        return TorchTrainer(trained_branch(self._network), loss, rows, settings.weight_decay, training, known)

    def _outputs(self, network: nn.Module, rows: Tensor) -> Tensor:
        """φ under the network's present weights."""
        if self._is_native:
            return torch.from_numpy(packed(arrays_of(network)).outputs(rows.numpy()))
        return outputs_of(network.eval(), rows)

    def _sphere(self, *curves: Any) -> DeepSphere:
        """The model if training ended now, without its radius."""
        network, center = self._network, self._center
        networks.settle_batch_norm(network, self._sample, self._settings.batch_size)
        if self._whitens:
            network, center = networks.with_whitened_outputs(network, center, self._outputs(network, self._sample))
        distances = ops.squared_distance(self._outputs(network, self._probes), center).numpy(force=True)
        require_finite(np.median(distances))
        return DeepSphere(
            np.append(center.numpy(force=True), 0.0),
            out_of_range_gain(distances),
            arrays_of(network) if self._is_built_in else network,
            *self._sizes,
            *curves,
        )

    def _scores(self, rows: Rows) -> np.ndarray:
        return self._sphere(None, None).score_rows(rows, self._rows.preparation, self._rows.device, False)
