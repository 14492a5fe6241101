"""What good patches look like at one depth of the backbone, and how far a new patch is from that."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastsvdd.data.torch_twins import Constants
from fastsvdd.ops import nearest_distance
from fastsvdd.runtime.array_ops import Centers
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

_MOST_DIRECTIONS = 96  # Twice as many were no more accurate, and the search takes time in proportion.
_STRANGEST_PATCHES = 4  # A number and not a share, so that a small defect counts for as much in a large photograph.
_MEDIAN_DISCOUNT = 0.5  # A part that is a little unfamiliar all over is usually good. The rest flags a wrong part.
_LEAST_DISTANCE = 1e-5  # Below it a distance is rounding, which must not decide a product of distances.


@dataclass(frozen=True, eq=False)
class Memory(Value):
    """Centres among the leading principal directions of the features.

    A patch's squared distance is that to the nearest centre, plus the square of what those directions leave out.
    """

    mean: np.ndarray
    drift: float  # The distance of a good photograph's mean features from `mean`, at most.
    directions: np.ndarray  # Features × directions.
    centers: np.ndarray  # Centres × directions.

    def module(self) -> "MemoryModule":
        return MemoryModule(self)

    @classmethod
    def restore(cls, state: State) -> "Memory":
        mean = require_array(state, "mean", (None,), np.float32)
        directions = require_array(state, "directions", (len(mean), None), np.float32)
        centers = require_array(state, "centers", (None, directions.shape[1]), np.float32)
        return cls(mean, float(state["drift"]), directions, centers)


class MemoryModule(Constants):
    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self.drift, self._packed = memory.drift, Centers(memory.centers)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The squared distances of N × patches × features, and their coordinates along the directions."""
        points, remainders = projected(centred(features, self.mean, self.drift), self.directions)
        return self._nearest(points.flatten(0, 1)).reshape(remainders.shape) + remainders, points

    def _nearest(self, points: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # An exported graph can hold only torch's own operators.
            gaps = self.centers.square().sum(1) - 2 * points @ self.centers.T
            return (gaps.amin(1) + points.square().sum(1)).clamp_min(0)
        if points.is_cpu:
            return torch.from_numpy(self._packed.distances(points.numpy())).float()
        return nearest_distance(points, self.centers)


def centred(features: Tensor, mean: Tensor, drift: float) -> Tensor:
    """Subtracts each photograph's own mean from its patches, as far as that lies within ``drift`` of the usual one.

    Lighting and finish move all patches alike, and would hide a small defect. A larger move is itself a defect.
    """
    offset = features.mean(-2, keepdim=True) - mean
    length = offset.square().sum(-1, keepdim=True).sqrt().clamp_min(_LEAST_DISTANCE)
    return features - (mean + offset * (drift / length).clamp_max(1))


def projected(features: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates along orthonormal directions, and the squared length of the remainder."""
    points = features @ directions
    return points, (features.square().sum(-1) - points.square().sum(-1)).clamp_min(0)


def leading_directions(scatter: Tensor) -> Tensor:
    return torch.linalg.eigh(scatter).eigenvectors[:, -_MOST_DIRECTIONS:].float().contiguous()


def joined(depths: list[Tensor]) -> Tensor:
    """The geometric mean of the depths' distances, in which their units do not matter."""
    return (torch.stack(depths) + _LEAST_DISTANCE).log().mean(0).exp()


def patch_scores(distances: Tensor) -> Tensor:
    """The scores for … × patches of joined distances."""
    median = distances.topk(1 + distances.shape[-1] // 2).values[..., -1:]
    return distances - _MEDIAN_DISCOUNT * median


def image_scores(distances: Tensor) -> Tensor:
    """The photographs' scores for … × patches of joined distances."""
    patches = patch_scores(distances)
    return patches.topk(min(_STRANGEST_PATCHES, patches.shape[-1])).values.double().mean(-1)
