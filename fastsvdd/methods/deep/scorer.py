"""What a fitted ``DeepSVDD`` has learned."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from fastsvdd.core.calibration import Calibration
from fastsvdd.core.scorer import Boundary, Sphere
from fastsvdd.data.preparation import Preparation
from fastsvdd.methods.deep import networks
from fastsvdd.nn.layers import shapes_only
from fastsvdd.runtime.array_ops import DenseScorer
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.parameters import require_integer, require_number
from fastsvdd.runtime.torch_settings import private_copy, with_weights


@dataclass(frozen=True, eq=False)
class DeepSphere(Sphere):
    """φ is a trained ``network``."""

    network: nn.Module
    layers: tuple[int, ...] | None  # From these and `frozen_units`, `networks.built_in` makes the same network again.
    frozen_units: int  # 0 for a network without a frozen branch.
    is_built_in: bool
    loss_curve: np.ndarray
    validation_curve: np.ndarray
    radius_squared: float = 0.0
    is_soft: bool = False  # Whether scores are relative to the radius, as the soft boundary's are.

    def mapping(self) -> nn.Module:
        return self.network

    def pack(self) -> DenseScorer | None:
        return networks.packed(self.network, self.center[:-1], self.gain) if self.is_built_in else None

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
        return {**super().state(), "network": dict(self.network.state_dict())}

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, nn.Module]) -> "DeepSphere":
        layers = None if state["layers"] is None else tuple(state["layers"])
        require_integer("its frozen units", state["frozen_units"], 0)
        if "network" in modules:
            network = private_copy(modules["network"])
        else:
            with shapes_only():  # No memory is taken for sizes that the weights then fail to match.
                network = networks.built_in(preparation, layers, state["frozen_units"], None)
        require_number("its squared radius", state["radius_squared"], 0, ends="[]")
        return cls(
            require_array(state, "center", (None,)),
            float(state["gain"]),
            with_weights(network, state["network"]),
            layers,
            state["frozen_units"],
            "network" not in modules,
            require_array(state, "loss_curve", (None,)),
            require_array(state, "validation_curve", (None,)),
            state["radius_squared"],
            bool(state["is_soft"]),
        )
