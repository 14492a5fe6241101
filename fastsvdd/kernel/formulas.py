"""Kernel expansions in plain float64 torch: for ``explain``, ONNX and cvxpy's matrix, and the tests' reference."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fastsvdd.ops.kernel import KernelFunction, Table
from fastsvdd.thresholds.boundary import Boundary

_LARGEST = 1e100


def constant(value: float | np.ndarray) -> Tensor:
    """A float64 tensor. An exported graph would round a Python number to float32."""
    return torch.tensor(value, dtype=torch.float64)


class KernelTerms(nn.Module):
    """k(x − origin, yⱼ − origin) for the support rows yⱼ, and their weights."""

    support: Tensor
    squares: Tensor
    weights: Tensor
    origin: Tensor
    gamma: Tensor
    coef0: Tensor

    def __init__(self, support: Table, weights: np.ndarray, function: KernelFunction, origin: np.ndarray) -> None:
        super().__init__()
        self.kind, self.degree = function.kind, function.degree
        rows = support.toarray() if sparse.issparse(support) else support
        self.register_buffer("support", torch.from_numpy(rows - origin))
        self.register_buffer("squares", torch.einsum("ij,ij->i", self.support, self.support))
        for name, value in (
            ("weights", weights),
            ("origin", origin),
            ("gamma", function.gamma),
            ("coef0", function.coef0),
        ):
            self.register_buffer(name, constant(value))

    def matrix(self, rows: Tensor) -> Tensor:
        rows = self._centred(rows)
        if self.kind == "rbf":
            return (self._nearness(rows) - self.gamma * rows.square().sum(1, keepdim=True)).exp()
        return self._of_products(rows @ self.support.T)

    def diagonal(self, rows: Tensor) -> Tensor:
        """k(x, x), for any kernel but the Gaussian."""
        return self._of_products(self._centred(rows).square().sum(1))

    def sum(self, rows: Tensor) -> Tensor:
        return (self.matrix(rows) * self.weights).sum(1)

    def log_sum(self, rows: Tensor) -> Tensor:
        """For the Gaussian kernel. Far from the support, only the logarithm has a gradient."""
        rows = self._centred(rows)
        terms = self._nearness(rows) + self.weights.log()
        top = terms.detach().amax(1, keepdim=True)
        return (terms - top).exp().sum(1).log() + top[:, 0] - self.gamma * rows.square().sum(1)

    def _centred(self, rows: Tensor) -> Tensor:
        return (rows.flatten(1).double() - self.origin).clamp(
            constant(-_LARGEST).to(rows.device), constant(_LARGEST).to(rows.device)
        )

    def _nearness(self, rows: Tensor) -> Tensor:
        return (2 * self.gamma * rows) @ self.support.T - self.gamma * self.squares

    def _of_products(self, products: Tensor) -> Tensor:
        if self.kind == "linear":
            return products
        base = self.gamma * products + self.coef0
        return base.tanh() if self.kind == "sigmoid" else base**self.degree


class MachineScore(nn.Module):
    """−scale × (Σⱼ αⱼ k(x, yⱼ) − k(x, x)/2 if ``centred``), relative to a boundary if there is one."""

    scale: Tensor

    def __init__(self, terms: KernelTerms, scale: float, centred: bool, boundary: Boundary | None) -> None:
        super().__init__()
        self.terms, self.centred, self.boundary = terms, centred, boundary or nn.Identity()
        self.register_buffer("scale", constant(scale))

    def forward(self, rows: Tensor) -> Tensor:
        sums = self.terms.sum(rows)
        return self.boundary(-self.scale * (sums - self.terms.diagonal(rows) / 2 if self.centred else sums))

    def strangeness(self, rows: Tensor) -> Tensor:
        return -self.terms.log_sum(rows) if self.terms.kind == "rbf" else self(rows)


class DensityScore(nn.Module):
    """Minus the log density."""

    log_volume: Tensor

    def __init__(self, terms: KernelTerms, log_volume: float) -> None:
        super().__init__()
        self.terms = terms
        self.register_buffer("log_volume", constant(log_volume))

    def forward(self, rows: Tensor) -> Tensor:
        return self.log_volume - self.terms.log_sum(rows)
