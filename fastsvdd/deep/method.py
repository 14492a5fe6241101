"""``DeepSVDD``'s method: choose a network and a centre, train, and find the radius."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fastsvdd import ops
from fastsvdd.deep import collapse, networks
from fastsvdd.deep.native_trainer import train_natively
from fastsvdd.deep.objectives import Compactness, Reconstruction, Repulsion
from fastsvdd.deep.schedule import Schedule, TrainingRows
from fastsvdd.deep.scorer import DeepSphere
from fastsvdd.deep.torch_trainer import train_with_torch
from fastsvdd.inputs.rows import Rows
from fastsvdd.nn.dense import DenseNetwork
from fastsvdd.nn.layers import BuiltInNetwork
from fastsvdd.nn.loss import OBJECTIVES, SVDDLoss, center_from
from fastsvdd.ops.native import CPU
from fastsvdd.preparation.prepared import PreparedRows
from fastsvdd.runtime.modules import outputs_of, private_copy, seeded
from fastsvdd.runtime.parameters import require_choice, require_integer, require_module, require_number
from fastsvdd.runtime.progress import progress
from fastsvdd.runtime.torch_settings import full_precision, overriding
from fastsvdd.sphere import excess_gain

_DEFAULT_STEPS = 600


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
    learning_rate: float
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


def train(rows: PreparedRows, unseen: PreparedRows, anomalies: Rows | None, settings: Settings) -> DeepSphere:
    """Trains on ``rows``. The ``unseen`` rows show whether the network is sound, and set the gain of the excess."""
    device = rows.device
    generators = nullcontext() if settings.network is None else seeded(rows.training.seed, device)
    repeatable = nullcontext() if device == CPU else overriding(torch.backends.cudnn, "deterministic", True)
    precision = full_precision(CPU) if device == CPU else torch.autocast("cuda", enabled=False)  # TF32 trains well.
    with generators, repeatable, precision:
        network, loss, loss_curve = _trained_network(rows, anomalies, settings)
        probes = unseen.sample()
        collapse.require_sound(network.eval(), probes, loss.center)
        gain = excess_gain(ops.squared_distance(outputs_of(network, probes), loss.center).numpy(force=True))

    center = np.pad(loss.center.numpy(force=True), (0, 1)).astype(np.float64)
    layers = None if settings.layers is None else tuple(settings.layers)
    sphere = DeepSphere(center, gain, network.to(CPU), layers, settings.network is None, loss_curve)
    distances = rows.joined_scores(sphere)
    radius_squared = float(ops.radius_squared(distances, settings.nu))
    return replace(sphere, radius_squared=radius_squared, is_soft=settings.objective == "soft-boundary")


def _trained_network(
    rows: PreparedRows, anomalies: Rows | None, settings: Settings
) -> tuple[nn.Module, SVDDLoss, np.ndarray]:
    """Returns the network, the loss with its centre, and each epoch's mean loss."""
    training, batch, sample = rows.training, settings.batch_size, rows.sample()
    generator = torch.Generator().manual_seed(training.seed)
    if settings.network is None:
        constant = networks.constant_for(sample)
        network = networks.built_in(rows.preparation.row_shape, settings.layers, constant, generator)
    else:
        collapse.warn_of_shortcuts(settings.network)
        network = private_copy(settings.network)
    outputs_of(network.to(rows.device).eval(), sample[:2])

    shards = training.ranks.gather(len(rows))
    pretraining, schedule = (
        Schedule.plan(shards, epochs, _DEFAULT_STEPS, batch, settings.learning_rate, settings.learning_rate_drop)
        for epochs in (settings.pretrain_epochs, settings.epochs)
    )
    total_steps = pretraining.total_steps + schedule.total_steps
    inputs = TrainingRows(rows, total_steps * batch)
    with progress("training", total_steps, training.verbose) as advance:
        if pretraining.epochs:
            reconstruction = Reconstruction(network, _decoder(network, generator, settings).to(rows.device))
            train_with_torch(reconstruction, inputs, pretraining, settings.weight_decay, training, advance)
        if total_steps or settings.network is None:
            networks.settle_batch_norm(network, sample, batch)
        loss = SVDDLoss(settings.objective, settings.nu, center_from(outputs_of(network, sample)))
        objective = _objective(Compactness(network, loss), rows, anomalies, settings)
        alone = rows.device == CPU and training.ranks.size == 1 and type(objective) is Compactness
        if alone and settings.network is None and isinstance(network, DenseNetwork):
            losses = train_natively(network, loss, inputs, schedule.steps(training), settings.weight_decay, advance)
        else:
            losses = train_with_torch(objective, inputs, schedule, settings.weight_decay, training, advance)
    if schedule.epochs:
        networks.settle_batch_norm(network, sample, batch)
    return network, loss, schedule.by_epoch(losses)


def _decoder(network: Any, generator: torch.Generator, settings: Settings) -> nn.Module:
    decoder: nn.Module = network.mirror(generator)
    return nn.Sequential(decoder, nn.Sigmoid()) if settings.standardize == "contrast" else decoder


def _objective(compactness: Compactness, rows: PreparedRows, anomalies: Rows | None, settings: Settings) -> Compactness:
    """Adds Deep SAD's term if any rank has known anomalies."""
    training, mine = rows.training, []
    if anomalies is not None:
        training.schema.require_finite(anomalies)
        mine.append(rows.as_scored(rows=anomalies)[0].cpu())
    if not (known := training.ranks.total(mine)):
        return compactness
    inputs, rng = torch.cat(known).to(rows.device), training.shared_generator()
    return Repulsion(compactness, inputs, settings.anomaly_weight, training.total, settings.batch_size, rng)
