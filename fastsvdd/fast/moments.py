"""The mean and scatter of hidden features, and the last layer that they determine."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.model_file import State, require_array
from fastsvdd.ops.scatter import add_scatter


class Whitening(nn.Module):
    """W(h − μ), with W = (Σ + λI)^(−1/2) as a lower triangle."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, mean: Tensor, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.float())
        self.register_buffer("matrix", matrix.float().contiguous())

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden - self.mean) @ self.matrix.T


@dataclass(frozen=True)
class Moments:
    """In float64, on the CPU. They add up, so neither chunks nor processes change the result."""

    weight: float
    mean: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, chunks: Iterable[tuple[Tensor, Tensor | None]], width: int) -> "Moments":
        """Of chunks of features with their weights. Float32 products are taken about the first chunk's mean."""
        weight, origin, total, scatter = 0.0, None, torch.zeros(width).double(), torch.zeros(width, width).double()
        for hidden, weights in chunks:
            if origin is None:
                origin, total, scatter = hidden.mean(0), total.to(hidden.device), scatter.to(hidden.device)
            add_scatter(hidden.contiguous(), origin, weights, total, scatter)
            weight += len(hidden) if weights is None else float(weights.sum(dtype=torch.float64))
        if origin is None or not weight:
            return cls(0.0, total.cpu(), scatter.cpu())
        if not total.isfinite().all():
            raise ValueError("The features of these rows are not finite. Check the backbone, or standardise X.")
        lower = scatter.addr_(total, total, alpha=-1 / weight).tril_()
        return cls(weight, (origin + total / weight).cpu(), (lower + lower.tril(-1).T).cpu())

    def __add__(self, other: "Moments") -> "Moments":
        weight, between = self.weight + other.weight, other.mean - self.mean
        if not other.weight or weight <= 0:
            return self
        scatter = (self.scatter + other.scatter).addr_(between, between, alpha=self.weight * other.weight / weight)
        return Moments(weight, self.mean + between * (other.weight / weight), scatter)

    def __mul__(self, factor: float) -> "Moments":
        """With every row's weight multiplied. Adding rows of weight −1 takes them out again."""
        return self if factor == 1 else Moments(self.weight * factor, self.mean, self.scatter * factor)

    def whitening(self, ridge: float, device: torch.device) -> Whitening:
        """``ridge`` is λ as a share of the features' mean variance."""
        covariance = self.scatter.to(device) / self.weight
        identity = torch.eye(len(covariance), dtype=torch.float64, device=device)
        # The floor keeps float32's rounding of constant features from being blown up.
        amount = max(ridge * float(covariance.diagonal().mean()), 1e-8 * float(self.mean.square().mean()), 1e-12)
        if not covariance.isfinite().all():
            raise ValueError("X's values are too large: their features' squares overflow. Standardise them.")
        while (factor := torch.linalg.cholesky_ex(covariance.add(identity, alpha=amount))).info:
            amount *= 10  # Float32 products can leave a direction without variance slightly negative.
        return Whitening(self.mean.to(device), torch.linalg.solve_triangular(factor.L, identity, upper=False))

    def left_out(self, distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The squared distances that learned rows would have had, if so much weight of each had been left out.

        By Sherman and Morrison, with q = d/n and r = n/(n − k), that is (n − k) r² q/(1 − k r q).
        """
        ratio = self.weight / (self.weight - np.minimum(weights, self.weight * (1 - 1e-3)))
        return ratio * distances / np.maximum(1 - (ratio - 1) * distances, 1e-6)

    def state(self) -> State:
        return {"weight": self.weight, "mean": self.mean.numpy(), "scatter": self.scatter.numpy()}

    @classmethod
    def restore(cls, state: State, width: int) -> "Moments":
        mean, scatter = require_array(state, "mean", (width,)), require_array(state, "scatter", (width, width))
        return cls(float(state["weight"]), torch.from_numpy(mean), torch.from_numpy(scatter))
