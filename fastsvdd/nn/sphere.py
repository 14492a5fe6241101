"""A sphere's score as a differentiable module, for ``explain``, ONNX and the GPU."""

from typing import Any

import torch
from torch import Tensor, nn


class SphereScore(nn.Module):
    """The twin of a ``core.scorer.Sphere``."""

    center: Tensor

    def __init__(self, sphere: Any) -> None:
        super().__init__()
        self.mapping, self.gain, self.boundary = sphere.mapping(), sphere.gain, sphere.boundary
        self.register_buffer("center", torch.tensor(sphere.center, dtype=torch.float64))

    def points(self, values: Tensor, out_of_range: Tensor) -> Tensor:
        points = self.mapping(values).reshape(values.shape[0], -1)
        return torch.cat([points.double(), self.gain * out_of_range[:, None]], dim=1)

    def forward(self, values: Tensor, out_of_range: Tensor) -> Tensor:
        distances = (self.points(values, out_of_range) - self.center).square().sum(1)
        return distances if self.boundary is None else self.boundary.on_tensor(distances)
