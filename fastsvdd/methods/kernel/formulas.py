"""Kernel expansions in plain float64 torch: for ``explain``, ONNX and cvxpy's matrix, and the tests' reference."""

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.core.scorer import Boundary
from fastsvdd.runtime.array_ops import KernelFunction

_LARGEST = 1e100  # The square of a larger coordinate could overflow.


def constant(value: float | np.ndarray) -> Tensor:
    """A float64 tensor. An exported graph would round a Python number to float32."""
    return torch.tensor(value, dtype=torch.float64)


class Terms(nn.Module):
    """k(x − origin, yⱼ − origin) for the support rows yⱼ, and their weights."""

    support: Tensor
    weights: Tensor
    origin: Tensor
    gamma: Tensor
    coef0: Tensor
    largest: Tensor

    def __init__(self, support: np.ndarray, weights: np.ndarray, function: KernelFunction, origin: np.ndarray) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("support", torch.from_numpy(support - origin))
        numbers = {"gamma": function.gamma, "coef0": function.coef0, "largest": _LARGEST}
        for name, value in {"weights": weights, "origin": origin, **numbers}.items():
            self.register_buffer(name, constant(value))  # type: ignore[arg-type]

    def matrix(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def sum(self, rows: Tensor) -> Tensor:
        return (self.matrix(rows) * self.weights).sum(1)

    def centred(self, rows: Tensor) -> Tensor:
        return (rows.double() - self.origin).clamp(-self.largest, self.largest)


class ProductTerms(Terms):
    def matrix(self, rows: Tensor) -> Tensor:
        return self._of_products(self.centred(rows) @ self.support.T)

    def diagonal(self, rows: Tensor) -> Tensor:
        return self._of_products(self.centred(rows).square().sum(1))

    def _of_products(self, products: Tensor) -> Tensor:
        if self.function.kind == "linear":
            return products
        base = self.gamma * products + self.coef0
        return base.tanh() if self.function.kind == "sigmoid" else base**self.function.degree


class GaussianTerms(Terms):
    squares: Tensor

    def __init__(self, support: np.ndarray, weights: np.ndarray, function: KernelFunction, origin: np.ndarray) -> None:
        super().__init__(support, weights, function, origin)
        self.register_buffer("squares", torch.einsum("ij,ij->i", self.support, self.support))

    def matrix(self, rows: Tensor) -> Tensor:
        rows = self.centred(rows)
        return (self._nearness(rows) - self.gamma * rows.square().sum(1, keepdim=True)).exp()

    def log_sum(self, rows: Tensor) -> Tensor:
        """Far from the support, only the logarithm has a gradient."""
        rows = self.centred(rows)
        terms = self._nearness(rows) + self.weights.log()
        top = terms.detach().amax(1, keepdim=True)
        return (terms - top).exp().sum(1).log() + top[:, 0] - self.gamma * rows.square().sum(1)

    def _nearness(self, rows: Tensor) -> Tensor:
        return (2 * self.gamma * rows) @ self.support.T - self.gamma * self.squares


class MachineScore(nn.Module):
    """−scale × (Σⱼ αⱼ k(x, yⱼ) − k(x, x)/2 if it has that ``linear_term``), relative to a boundary if there is one."""

    scale: Tensor

    def __init__(self, terms: Terms, scale: float, linear_term: bool, boundary: Boundary | None) -> None:
        super().__init__()
        self.terms, self.linear_term, self.boundary = terms, linear_term, boundary
        self.register_buffer("scale", constant(scale))

    def forward(self, rows: Tensor, out_of_range: None = None) -> Tensor:
        heights = self.terms.sum(rows)
        if self.linear_term and isinstance(self.terms, ProductTerms):
            heights = heights - self.terms.diagonal(rows) / 2
        return self.boundary.on_tensor(-self.scale * heights) if self.boundary else -self.scale * heights

    def strangeness(self, rows: Tensor, out_of_range: None = None) -> Tensor:
        return -self.terms.log_sum(rows) if isinstance(self.terms, GaussianTerms) else self(rows)


class DensityScore(nn.Module):
    """Minus the log density."""

    log_volume: Tensor

    def __init__(self, terms: GaussianTerms, log_volume: float) -> None:
        super().__init__()
        self.terms = terms
        self.register_buffer("log_volume", constant(log_volume))

    def forward(self, rows: Tensor, out_of_range: None = None) -> Tensor:
        return self.log_volume - self.terms.log_sum(rows)
