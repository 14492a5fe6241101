"""The ``DeepSVDD`` detector."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd import ops
from fastsvdd.deep import collapse, networks
from fastsvdd.deep.native_trainer import train_natively
from fastsvdd.deep.objectives import Compactness, Reconstruction, Repulsion
from fastsvdd.deep.schedule import Schedule, TrainingRows
from fastsvdd.deep.torch_trainer import train_with_torch
from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows, as_tensor
from fastsvdd.model_file import State
from fastsvdd.modules import outputs_of, private_copy, seeded
from fastsvdd.nn.dense import DenseNetwork
from fastsvdd.nn.layers import SLOPE, BuiltInNetwork
from fastsvdd.nn.loss import OBJECTIVES, SVDDLoss, center_from
from fastsvdd.ops.dense import DenseScorer
from fastsvdd.ops.native import CPU
from fastsvdd.parameters import require_choice, require_integer, require_module, require_number
from fastsvdd.progress import progress
from fastsvdd.sphere import SphereDetector
from fastsvdd.tables.scaling import excess_gain
from fastsvdd.thresholds.boundary import Boundary
from fastsvdd.thresholds.splits import hold_out
from fastsvdd.torch_settings import full_precision, overriding

_DEFAULT_STEPS = 600


class DeepSVDD(SphereDetector):
    """Deep SVDD (Ruff et al., 2018): a network is trained to map normal rows close to a fixed centre.

    Parameters
    ----------
    objective : "one-class" or "soft-boundary"
        Minimise the mean squared distance, or the radius of a sphere that may leave a share ``nu`` outside.
    nu : float in (0, 1]
        At most this share of the fitted rows lies outside ``radius_``.
    layers : tuple of int or None
        The layers' widths, the last being the output. For images and sequences the others are channels.
        None chooses from the input's shape.
    network : torch.nn.Module or None
        Your own network, in place of ``layers``. A copy is trained, on scaled float32 rows.
    epochs : int or None
        None trains for about 600 steps, whatever the number of rows. Many thousands can collapse the network.
    pretrain_epochs : int
        First train a built-in network as an autoencoder's encoder.
    batch_size, learning_rate, weight_decay
        Of Adam. The decay is an L2 term of the objective.
    learning_rate_drop : float in (0, 1) or None
        The share of the epochs after which the learning rate falls tenfold.
    anomaly_weight : float
        Deep SAD's η, for ``fit(X, anomalies=...)``.
    standardize, missing, distributed, false_alarm_rate, device, random_state, verbose
        See docs/reference.md.

    Attributes
    ----------
    network_ : torch.nn.Module
        The trained network, on the CPU. It takes scaled rows.
    center_ : ndarray
        The centre. Its last coordinate is 0, and belongs to the distance outside the training range.
    radius_ : float
    loss_curve_ : ndarray
        Each epoch's mean loss, without the weight decay.

    Examples
    --------
    >>> rows = np.random.default_rng(0).normal(size=(500, 4))
    >>> DeepSVDD(random_state=0).fit(rows).is_anomaly([[0, 0, 0, 0], [0, 9, 0, 0]])
    array([False,  True])
    """

    def __init__(
        self,
        objective: str = "one-class",
        *,
        nu: float = 0.1,
        layers: Sequence[int] | None = None,
        network: nn.Module | None = None,
        epochs: int | None = None,
        pretrain_epochs: int = 0,
        batch_size: int = 128,
        learning_rate: float = 1e-3,
        learning_rate_drop: float | None = 0.7,
        weight_decay: float = 1e-6,
        anomaly_weight: float = 1.0,
        standardize: bool | str = True,
        missing: str = "error",
        distributed: bool = False,
        false_alarm_rate: float | None = 0.05,
        device: str | torch.device | None = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.objective = objective
        self.nu = nu
        self.layers = layers
        self.network = network
        self.epochs = epochs
        self.pretrain_epochs = pretrain_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.learning_rate_drop = learning_rate_drop
        self.weight_decay = weight_decay
        self.anomaly_weight = anomaly_weight
        self.standardize = standardize
        self.missing = missing
        self.distributed = distributed
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, *, anomalies: Any = None) -> Self:
        """Learns from the normal rows ``X``, and pushes any known ``anomalies`` away from the centre (Deep SAD)."""
        return self._fit_anew(X, anomalies=anomalies)

    def _check_parameters(self) -> None:
        super()._check_parameters()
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

    @property
    def _has_own_module(self) -> bool:
        return self.network is not None

    def _fit(self, rows: Rows, fitting: Fitting, anomalies: Any = None, **_: Any) -> np.ndarray | None:
        fitted, held = rows, None
        if self.false_alarm_rate is not None:
            split = hold_out(rows, self.false_alarm_rate, fitting)
            fitted, held = rows.subset(split.fitted), rows.subset(split.held)
        self._learn_scaling(fitted, fitting)
        generators = seeded(fitting.seed, fitting.device) if self._has_own_module else nullcontext()
        repeatable = nullcontext() if fitting.device == CPU else overriding(torch.backends.cudnn, "deterministic", True)
        precision = (
            full_precision(CPU) if fitting.device == CPU else torch.autocast("cuda", enabled=False)
        )  # TF32 trains well.
        with generators, repeatable, precision:
            self._train(fitted, fitted if held is None else held, anomalies, fitting)

        self._boundary_: Boundary | None = None
        distances = np.concatenate(fitting.group.gather(self._score_encoded(fitted, fitting.device)))
        self._set_radius(float(ops.radius_squared(torch.from_numpy(distances), self.nu)))
        if held is not None:
            return self._score_encoded(held, fitting.device)
        self.threshold_ = 0.0 if self._boundary_ else self.radius_**2 + self._margin(self.radius_**2)
        return None

    def _train(self, rows: Rows, unseen: Rows, anomalies: Any, fitting: Fitting) -> None:
        """Sets the network, its centre, and the gain of the out-of-range coordinate."""
        device, scaling = fitting.device, self._scaling_.to(fitting.device)
        generator = torch.Generator().manual_seed(fitting.seed)
        sample = scaling.for_training(as_tensor(self._sample(rows, fitting)).to(device))
        if self.network is None:
            network = networks.built_in(rows.shape[1:], self.layers, networks.constant_for(sample), generator)
        else:
            collapse.warn_of_shortcuts(self.network)
            network = private_copy(self.network)
        seen = self._fed(network.to(device))
        outputs_of(seen.eval(), sample[:2])

        shards = fitting.group.gather(len(rows))
        pretraining, schedule = (
            Schedule.plan(shards, epochs, _DEFAULT_STEPS, self.batch_size, self.learning_rate, self.learning_rate_drop)
            for epochs in (self.pretrain_epochs, self.epochs)
        )
        total_steps = pretraining.total_steps + schedule.total_steps
        inputs = TrainingRows(rows, scaling, device, total_steps * self.batch_size)
        with progress("training", total_steps, self.verbose) as advance:
            if pretraining.epochs:
                reconstruction = Reconstruction(
                    network, self._decoder(network, generator).to(device), self._fed(nn.Identity())
                )
                train_with_torch(reconstruction, inputs, pretraining, self.weight_decay, fitting, advance)
            if total_steps or self.network is None:
                networks.settle_batch_norm(seen, sample, self.batch_size)
            loss = SVDDLoss(self.objective, self.nu, center_from(outputs_of(seen, sample)))
            objective = self._objective(seen, loss, anomalies, fitting)
            alone = device == CPU and fitting.group.size == 1 and type(objective) is Compactness
            if alone and self.network is None and isinstance(network, DenseNetwork):
                steps = schedule.steps(len(rows), fitting)
                losses = train_natively(network, loss, inputs, steps, self.weight_decay, advance)
            else:
                losses = train_with_torch(objective, inputs, schedule, self.weight_decay, fitting, advance)
        if schedule.epochs:
            networks.settle_batch_norm(seen, sample, self.batch_size)

        probes = scaling.for_training(as_tensor(self._sample(unseen, fitting)).to(device))
        collapse.require_sound(seen.eval(), probes, loss.center)
        self._gain_ = excess_gain(ops.squared_distance(outputs_of(seen, probes), loss.center).numpy(force=True))
        self.network_, self._scaling_ = network.to(CPU), scaling.to(CPU)
        self.center_ = np.pad(loss.center.numpy(force=True), (0, 1)).astype(np.float64)
        self.loss_curve_ = schedule.by_epoch(losses)

    def _decoder(self, network: Any, generator: torch.Generator) -> nn.Module:
        decoder: nn.Module = network.mirror(generator)
        return nn.Sequential(decoder, nn.Sigmoid()) if self.standardize == "contrast" else decoder

    def _objective(self, network: nn.Module, loss: SVDDLoss, anomalies: Any, fitting: Fitting) -> Compactness:
        compactness = Compactness(network, loss)
        known: list[Tensor] = []
        if anomalies is not None and len(anomalies):
            rows = self._schema_.read(anomalies)
            self._require_finite(rows)
            known.append(self._encoded(rows).tensor().double())
        known = [part for parts in fitting.group.gather(known) for part in parts]
        if not known:
            return compactness
        inputs, _ = self._scaling_(torch.cat(known).to(fitting.device))
        return Repulsion(compactness, inputs, self.anomaly_weight, fitting.total_rows, self.batch_size, fitting.rng)

    def _set_radius(self, radius_squared: float) -> None:
        self._radius_squared_, self.radius_ = radius_squared, math.sqrt(radius_squared)
        soft = self.objective == "soft-boundary"
        self._boundary_ = Boundary(radius_squared, self._margin(radius_squared)) if soft else None
        self._cache_.clear()

    def _mapping(self) -> nn.Module:
        return self._fed(self.network_)

    def _native_scorer(self) -> DenseScorer | None:
        if self._own_module_ or not isinstance(self.network_, DenseNetwork):
            return None
        weights = [layer.weight for layer in self.network_.linear_layers()]
        constant = float(self.network_.get_buffer("0.value"))
        return DenseScorer(self._native_scaling(), constant, weights, SLOPE, self.center_[:-1], self._gain_)

    def _rounding_length(self) -> float:
        return float(np.linalg.norm(self.center_))

    def _fitted_state(self) -> State:
        own = {"radius_squared": self._radius_squared_, "loss_curve": self.loss_curve_}
        return {**super()._fitted_state(), **own, "network": dict(self.network_.state_dict())}

    def _restore_fitted(self, state: State) -> None:
        super()._restore_fitted(state)
        if self.network is None:
            with torch.device("meta"):  # No memory is taken for sizes that the weights then fail to match.
                network = networks.built_in(self._encoded_shape, self.layers, 1.0, None)
        else:
            network = private_copy(self.network)
        self.network_ = self._with_weights(network, state["network"])
        self.loss_curve_ = state["loss_curve"]
        self._set_radius(float(state["radius_squared"]))
