"""The mean and scatter of hidden features, and the last layer that they determine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.ops.scatter import add_scatter, inverse_factor
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.parameters import require_number

_ROWS_PER_FEATURE = 1.1  # With more rows than this, the scatter spans all that the features can.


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
    """The weight, mean and scatter of some rows, in float64 on the CPU. They add up, so chunks change nothing."""

    weight: float
    mean: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, chunks: Iterable[tuple[Tensor, Tensor | None]], width: int) -> "Moments":
        """Sums chunks of features with their weights. Float32 products are taken about the first chunk's mean."""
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
        return cls(weight, (origin + total / weight).cpu(), (lower + lower.tril(-1).T).cpu().contiguous())

    def __add__(self, other: "Moments") -> "Moments":
        weight, between = self.weight + other.weight, other.mean - self.mean
        if not other.weight or weight <= 0:
            return self
        scatter = (self.scatter + other.scatter).addr_(between, between, alpha=self.weight * other.weight / weight)
        return Moments(weight, self.mean + between * (other.weight / weight), scatter)

    def __mul__(self, factor: float) -> "Moments":
        """With every row's weight multiplied. Adding rows of weight −1 takes them out again."""
        return self if factor == 1 else Moments(self.weight * factor, self.mean, self.scatter * factor)

    def whitening(self, ridge: float, device: str) -> Whitening:
        """The last layer. ``ridge`` is λ as a share of the features' mean variance."""
        if not math.isfinite(amount := self._amount(ridge)):
            raise ValueError("X's values are too large: their features' squares overflow. Standardise them.")
        while (matrix := inverse_factor(self.scatter, 1 / self.weight, amount, device)) is None:
            amount *= 10  # Rounding can leave a direction without variance slightly negative.
            if not math.isfinite(amount):
                raise ValueError("The features' covariance is not finite.")
        return Whitening(self.mean.to(device), matrix)

    def blurred(self, rows: int, ridge: float, seed: int) -> tuple["Moments", "Moments"]:
        """Moments of so few distinct rows that the model would learn them by heart, made coarser.

        With fewer rows than features, the rows are the only points whose features lie in the span of the scatter, so
        anyone could find them from a model file. The first result has enough added to every variance to limit the
        degrees of freedom, Σ λᵢ/(λᵢ + added). The second, which is the one to keep, also has only the strongest
        directions, fewer than half as many as the rows. All other directions share what is left evenly.
        """
        width = len(self.mean)
        if rows >= _ROWS_PER_FEATURE * width:
            return self, self
        freedom = rows * max(0.2, rows / (3 * width))
        count, generator = min((rows - 1) // 2, math.ceil(2 * freedom), width // 2), torch.Generator().manual_seed(seed)
        basis, rough = torch.randn(width, count, generator=generator, dtype=torch.float32), self.scatter.float()
        for _ in range(2):  # Each product turns the basis further toward the strongest directions.
            basis = torch.linalg.qr(rough @ basis).Q
        basis = basis.double()
        within = basis.T @ self.scatter @ basis
        variances = torch.linalg.eigvalsh(within).numpy().clip(0)
        rest = max(0.0, float(self.scatter.trace()) - variances.sum())

        usual = self._amount(ridge) * self.weight
        candidates = usual * np.geomspace(1, 1e10, 250)  # In steps of a tenth, up to far above any variance.
        degrees = (variances / (variances + candidates[:, None])).sum(axis=1) + rest / (2 * rest / rows + candidates)
        added, even = candidates[np.argmax(degrees <= freedom)] - usual, rest / (width - len(within))
        within.diagonal().sub_(even)
        whole, kept = self.scatter.clone(), basis @ within @ basis.T
        whole.diagonal().add_(added)
        kept.diagonal().add_(added + even)
        return replace(self, scatter=whole), replace(self, scatter=kept)

    def _amount(self, ridge: float) -> float:
        """λ. Its floor keeps float32's rounding of constant features from being blown up."""
        variance = float(self.scatter.diagonal().mean()) / self.weight
        return max(ridge * variance, 1e-8 * float(self.mean.square().mean()), 1e-12)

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
        require_number("its weight", state["weight"], 0)
        return cls(float(state["weight"]), torch.from_numpy(mean), torch.from_numpy(scatter))
