"""The scorer that ``DeepSVDD`` and ``FastSVDD`` share: a map φ, and the squared distance of φ(x) from a centre."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.ops.dense import DenseScorer
from fastsvdd.scorer import Scorer
from fastsvdd.thresholds.boundary import Boundary

Number = TypeVar("Number", float, np.ndarray)

_ROUNDING = 1e-5  # Relative, and some tens of times what float32 sums in another order were seen to differ by.


@dataclass(frozen=True, eq=False)
class Sphere(Scorer):
    """φ is ``mapping`` of the scaled row, and one more coordinate: ``gain`` times the row's excess."""

    center: np.ndarray  # Its last coordinate is 0.
    gain: float

    def mapping(self) -> nn.Module:
        raise NotImplementedError

    def pack(self) -> DenseScorer | None:
        """The native form of a dense mapping, and None for any other."""
        raise NotImplementedError

    @property
    def rounding_length(self) -> float:
        """The length of the vectors whose float32 rounding enters φ − c."""
        raise NotImplementedError

    @property
    def boundary(self) -> Boundary | None:
        """If scores are relative to the sphere's radius."""
        return None

    def scores(self, values: Any, excess: Any) -> np.ndarray:
        if type(values) is not np.ndarray or (packed := self._packed) is None:
            return super().scores(values, excess)
        distances = packed.scores(values, excess)
        return distances if (boundary := self.boundary) is None else boundary.on_host(distances)

    def points(self, values: Any, excess: Any) -> np.ndarray:
        """φ of prepared rows."""
        if type(values) is np.ndarray and self._packed is not None:
            return self._packed.points(values, excess)
        return self.through_torch(lambda module: module.points, values, excess).numpy(force=True)

    def margin(self, distances: Number) -> Number:
        """How much rounding may add to squared distances."""
        margin: Number = (distances**0.5 + _ROUNDING * self.rounding_length) ** 2 * (1 + _ROUNDING) - distances
        return margin

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        return self.margin((scores + (self.boundary.radius_squared if self.boundary else 0)).clip(0))

    def module(self) -> nn.Module:
        return _SphereModule(self)

    @cached_property
    def _packed(self) -> DenseScorer | None:
        return self.pack()


class _SphereModule(nn.Module):
    center: Tensor

    def __init__(self, sphere: Sphere) -> None:
        super().__init__()
        self.mapping, self.gain, self.boundary = sphere.mapping(), sphere.gain, sphere.boundary or nn.Identity()
        self.register_buffer("center", torch.tensor(sphere.center, dtype=torch.float64))

    def points(self, values: Tensor, excess: Tensor) -> Tensor:
        points = self.mapping(values).reshape(values.shape[0], -1)
        return torch.cat([points.double(), self.gain * excess[:, None]], dim=1)

    def forward(self, values: Tensor, excess: Tensor) -> Tensor:
        scores: Tensor = self.boundary((self.points(values, excess) - self.center).square().sum(1))
        return scores


def excess_gain(distances: np.ndarray) -> float:
    """The factor that lets a clear excess raise an alarm by itself, given normal rows' squared distances without it.

    A row one unit out gets the squared coordinate (2 log 2)² ≈ 2 times the distance that only 1% of those rows pass.
    """
    return 2 * math.sqrt(max(float(np.sort(distances)[int(0.99 * (len(distances) - 1))]), 1e-6))
