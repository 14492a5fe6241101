"""What a fitted ``DeepSVDD`` has learned. A built-in network for a table scores without torch."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastsvdd.core.calibration import Calibration
from fastsvdd.core.scorer import Boundary, Sphere
from fastsvdd.data.preparation import Preparation
from fastsvdd.runtime.array_ops import SLOPE, DenseScorer
from fastsvdd.runtime.files import State
from fastsvdd.runtime.parameters import require_integer, require_number

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False)
class DeepSphere(Sphere):
    """φ is a trained network: a built-in one's ``state_dict`` as arrays, or a copy of the caller's module."""

    network: "State | nn.Module"
    row_shape: tuple[int, ...]  # From this, `layers` and `frozen_units`, `networks.built_in` makes the network again.
    layers: tuple[int, ...] | None
    frozen_units: int  # 0 for a network without a frozen branch.
    loss_curve: np.ndarray
    validation_curve: np.ndarray
    radius_squared: float = 0.0
    is_soft: bool = False  # Whether scores are relative to the radius, as the soft boundary's are.

    def mapping(self) -> "nn.Module":
        if not isinstance(self.network, dict):
            return self.network
        from fastsvdd.methods.deep.networks import built_in
        from fastsvdd.nn.layers import shapes_only
        from fastsvdd.runtime.torch_settings import with_weights

        with shapes_only():  # No memory is taken for sizes that the weights then fail to match.
            network = built_in(self.row_shape, self.layers, self.frozen_units, None)
        return with_weights(network, copy.deepcopy(self.network))

    def pack(self) -> DenseScorer | None:
        if isinstance(self.network, dict) and len(self.row_shape) == 1:
            return packed(self.network, self.center[:-1], self.gain)
        return None

    @property
    def rounding_length(self) -> float:
        return float(np.linalg.norm(self.center))

    @cached_property
    def boundary(self) -> Boundary | None:
        return Boundary(self.radius_squared, self.margin(self.radius_squared)) if self.is_soft else None

    def own_boundary(self) -> Calibration:
        """The threshold at the radius."""
        return Calibration(0.0 if self.is_soft else self.radius_squared + self.margin(self.radius_squared))

    def state(self) -> State:
        return super().state() | ({} if isinstance(self.network, dict) else {"network": self.network.state_dict()})

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, Any]) -> Self:
        network, layers = state["network"], state["layers"] and tuple(state["layers"])
        for size in (state["frozen_units"], *(layers or ())):
            require_integer("the size of a layer", size, 0)
        require_number("its squared radius", state["radius_squared"], 0, ends="[]")
        if "network" in modules:
            from fastsvdd.runtime.torch_settings import private_copy, with_weights

            network = with_weights(private_copy(modules["network"]), network)
        return cls.from_state(state, network=network, row_shape=preparation.row_shape, layers=layers)


def packed(weights: State, center: np.ndarray | None = None, gain: float = 0.0) -> DenseScorer:
    """The native form of a dense network, with or without a frozen branch, from its ``state_dict`` as arrays."""
    constant = float(weights["0.value" if "0.value" in weights else "trained.0.value"])
    trained: list[Any] = []
    frozen: list[Any] = []
    for name, weight in weights.items():
        if name.endswith("weight"):
            (frozen if name.startswith("frozen") else trained).append(weight)
    if frozen:  # Each branch's first layer takes over the rescaling. Its last input is the constant.
        for layers in (trained, frozen):
            on_columns = layers[0][:, :-1] * weights["front.scale"]
            on_constant = layers[0][:, -1] - (on_columns * weights["front.mean"]).sum(axis=1) / constant
            layers[0] = np.column_stack([on_columns, on_constant])
    center = np.zeros(len(trained[-1])) if center is None else center
    return DenseScorer(constant, trained, SLOPE, center, gain, frozen=frozen)
