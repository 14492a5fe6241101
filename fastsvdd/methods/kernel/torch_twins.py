"""The kernel methods' scores in plain float64 torch, for ``explain`` and ONNX."""

import numpy as np
import torch
from torch import Tensor

from fastsvdd.core.scorer import Boundary
from fastsvdd.data.torch_twins import Constants
from fastsvdd.methods.kernel.kernels import Kernel, dense, of_products, squared_norms
from fastsvdd.runtime.array_ops import Table

_LARGEST = 1e100  # The square of a larger coordinate could overflow.


class KernelSums(Constants):
    """Σⱼ wⱼ k(x, yⱼ) over the support rows yⱼ. A subclass makes a score of it, with the buffers ``numbers``."""

    def __init__(self, kernel: Kernel, rows: Table, weights: np.ndarray, **numbers: float) -> None:
        super().__init__(kernel)
        self.function = function = kernel.function
        if function.kind == "precomputed":
            raise ValueError("A precomputed or callable kernel has no formula to explain or to export.")
        support = dense(rows) - kernel.origin
        arrays = {"support": support, "squares": squared_norms(support), "weights": weights}
        # Numbers are buffers too, because an exported graph would round a Python number to float32.
        numbers |= {"gamma": function.gamma, "coef0": function.coef0, "largest": _LARGEST}
        for name, value in (arrays | numbers).items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))

    def centred(self, rows: Tensor) -> Tensor:
        return (rows.double() - self.origin).clamp(-self.largest, self.largest)

    def log_sum(self, rows: Tensor) -> Tensor:
        """For the Gaussian kernel. Far from the support, only the logarithm has a gradient."""
        rows = self.centred(rows)
        terms = (2 * self.gamma * rows) @ self.support.T - self.gamma * self.squares + self.weights.log()
        top = terms.detach().amax(1, keepdim=True)
        return (terms - top).exp().sum(1).log() + top[:, 0] - self.gamma * rows.square().sum(1)


class DensityScore(KernelSums):
    """Minus the log density."""

    def forward(self, rows: Tensor, out_of_range: None = None) -> Tensor:
        return self.log_volume - self.log_sum(rows)


class MachineScore(KernelSums):
    """−scale × (Σⱼ αⱼ k(x, yⱼ) + p(x)). A sphere's is relative to its ``boundary``."""

    boundary: Boundary | None

    def forward(self, rows: Tensor, out_of_range: None = None) -> Tensor:
        if self.function.kind == "rbf":
            heights = self.log_sum(rows).exp()
        else:
            rows, function = self.centred(rows), self.function._replace(gamma=self.gamma, coef0=self.coef0)
            heights = (of_products(function, rows @ self.support.T, torch) * self.weights).sum(1)
            if self.boundary:
                heights = heights - of_products(function, rows.square().sum(1), torch) / 2
        return self.boundary.on_tensor(-self.scale * heights) if self.boundary else -self.scale * heights

    def strangeness(self, rows: Tensor, out_of_range: None = None) -> Tensor:
        return -self.log_sum(rows) if self.function.kind == "rbf" else self(rows)
