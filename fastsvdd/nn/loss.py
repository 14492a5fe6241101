"""Spheres as modules: Deep SVDD's objectives, and the score of a fitted sphere."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from fastsvdd import ops
from fastsvdd.ops.bridge import widened
from fastsvdd.runtime.parameters import require_choice, require_number

OBJECTIVES = ("one-class", "soft-boundary")
_CLEARANCE = 0.1


def center_from(outputs: Tensor) -> Tensor:
    """The mean of a network's outputs, kept clear of 0, where a network with zero weights would send every row."""
    finite = widened(outputs).where(outputs.isfinite(), torch.nan)  # Half precision may have overflowed.
    mean = finite.detach().nanmean(0)
    return torch.where(mean < 0, mean.clamp(max=-_CLEARANCE), mean.clamp(min=_CLEARANCE))


class SVDDLoss(nn.Module):
    """Holds the centre c and the radius R, and gives the loss of a batch of network outputs.

    Unless ``center`` is given or ``set_center`` is called, the first batch sets it. The soft boundary solves for its
    radius in every batch. After training, ``set_radius`` on all training outputs gives the radius to score with.

    >>> loss = SVDDLoss("soft-boundary", nu=0.3, center=torch.zeros(1))
    >>> loss(torch.tensor([[1.0], [2], [3], [4], [10]])), loss.radius
    (tensor(72.), tensor(4.))
    """

    center: Tensor
    radius_squared: Tensor

    def __init__(self, objective: str = "one-class", nu: float = 0.1, center: Tensor | None = None) -> None:
        super().__init__()
        require_choice("objective", objective, OBJECTIVES)
        require_number("nu", nu, 0, 1, "(]")
        self.objective, self.nu = objective, nu
        self.center = nn.Buffer(torch.empty(0, device="cpu") if center is None else widened(center).detach().clone())
        self.radius_squared = nn.Buffer(self.center.new_zeros(()))

    @property
    def radius(self) -> Tensor:
        return self.radius_squared.sqrt()

    def set_center(self, z: Tensor) -> None:
        """Fixes c at the mean of these outputs, with coordinates near 0 pushed to ±0.1."""
        with torch.inference_mode(False):  # A validation may come first, and training must be able to use the buffers.
            self.center = center_from(z)
            self.radius_squared = self.center.new_zeros(())

    def set_radius(self, z: Tensor) -> None:
        """Sets R so that at most a share ``nu`` of these outputs lie outside."""
        self.radius_squared.copy_(ops.radius_squared(ops.squared_distance(z, self.center), self.nu))

    def forward(self, z: Tensor) -> Tensor:
        buffers: Any = self._buffers  # As an attribute, each would take a twentieth of a small batch's time.
        if not buffers["center"].numel():
            self.set_center(z)
        if self.objective == "one-class":
            return ops.one_class_loss(z, buffers["center"])
        loss, radius_squared = ops.soft_boundary_loss(z, buffers["center"], self.nu)
        if self.training:
            buffers["radius_squared"].copy_(radius_squared)
        return loss

    def anomaly_score(self, z: Tensor) -> Tensor:
        """‖z − c‖² for each row, less R² for the soft boundary."""
        distances = ops.squared_distance(z, self.center)
        return distances if self.objective == "one-class" else distances - self.radius_squared

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """``half`` and the like leave the buffers at least float32, because R² overflows half precision."""
        return super()._apply(lambda old: new if (new := fn(old)).itemsize > 2 else old.to(new.device), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if not self.center.numel() and (saved := state_dict.get(f"{prefix}center")) is not None:
            self.set_center(saved[None].to(self.center.device))  # For its shape and dtype.
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class SphereScore(nn.Module):
    """The differentiable twin of a ``core.scorer.Sphere``. What it has learned is all in its ``state_dict``."""

    def __init__(self, sphere: Any) -> None:
        super().__init__()
        self.mapping, self.boundary = sphere.mapping(), sphere.boundary and sphere.boundary._replace(radius_squared=0)
        radius_squared = sphere.boundary.radius_squared if sphere.boundary else 0
        self.center, self.gain, self.radius_squared = (
            nn.Buffer(torch.tensor(value, dtype=torch.float64))
            for value in (sphere.center, sphere.gain, radius_squared)
        )

    def points(self, values: Tensor, out_of_range: Tensor) -> Tensor:
        points = self.mapping(values).reshape(values.shape[0], self.center.shape[0] - 1)
        return torch.cat([points.double(), self.gain * out_of_range[:, None]], dim=1)

    def forward(self, values: Tensor, out_of_range: Tensor) -> Tensor:
        distances = (self.points(values, out_of_range) - self.center).square().sum(1)
        return distances if self.boundary is None else self.boundary.on_tensor(distances - self.radius_squared)
