"""Sums of kernel values, reduced as they are made, and the solver that is built on them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastsvdd.ops import native
from fastsvdd.ops.registry import define

KINDS = ("rbf", "linear", "poly", "sigmoid", "precomputed")  # In the order of csrc/core/kernel.h.

Table = Any  # A contiguous float32 or float64 matrix, or a float64 CSR matrix without repeated entries.


class KernelFunction(NamedTuple):
    kind: str
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1

    def native_form(self) -> tuple[int, float, float, int]:
        return KINDS.index(self.kind), self.gamma, self.coef0, self.degree


class SolverSettings(NamedTuple):
    """csrc/core/smo.h describes these."""

    tolerance: float
    float32_error: float
    largest_working_set: int
    most_steps: int


def kernel_sum(x: Tensor, y: Tensor, weights: Tensor, gamma: float) -> Tensor:
    """Σⱼ wⱼ exp(−γ‖xᵢ − yⱼ‖²) for each row of ``x``, without forming the matrix. The result carries no gradient.

    >>> kernel_sum(torch.zeros(1, 2), torch.tensor([[0.0, 0], [1, 1]]), torch.ones(2), gamma=math.log(2))
    tensor([1.2500])
    """
    return _kernel_sum(x, y, weights, float(gamma))


class Expansion:
    """Σⱼ wⱼ k(x, yⱼ) in float64, or for a Gaussian kernel its logarithm, packed once for many calls.

    ``origin`` is a point among the rows. With ``single``, kernel values are float32.
    """

    def __init__(
        self,
        support: Table,
        weights: np.ndarray,
        function: KernelFunction,
        origin: np.ndarray,
        single: bool,
        logarithmic: bool = False,
    ) -> None:
        self._sparse = sparse.issparse(support)
        self._scorer = native.module.KernelScorer(
            _native_rows(support), weights, function.native_form(), origin, single, logarithmic
        )

    def __call__(self, rows: Table, excluded: np.ndarray | None = None) -> np.ndarray:
        """A row of ``excluded`` holds pairs (begin, end) of support rows to leave out of that row's logarithm."""
        given = _native_rows(sparse.csr_matrix(rows, dtype=np.float64)) if self._sparse else rows
        return self._scorer.score(given, excluded, torch.get_num_threads())


def solve_dual(
    rows: Table,
    function: KernelFunction,
    origin: np.ndarray,
    vectors: np.ndarray,
    total: float,
    settings: SolverSettings,
    poll: Callable[[], object],
    device: torch.device,
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """α, the gradient, the largest violation and the number of steps, for the problem of csrc/core/smo_step.h.

    ``vectors`` holds the linear term, the upper bounds and the kernel's diagonal.
    """
    problem = (function.native_form(), origin, vectors, total, settings, poll)
    return native.module.solve_on_cpu(_native_rows(rows), *problem, torch.get_num_threads())


def _native_rows(rows: Table) -> Any:
    if isinstance(rows, np.ndarray):
        return rows
    if rows.shape[1] >= 1 << 31:
        raise ValueError(f"A sparse matrix may have up to 2³¹ − 1 columns, but this one has {rows.shape[1]}.")
    return rows.data, rows.indices.astype(np.int32, copy=False), rows.indptr.astype(np.int64), rows.shape[1]


def _compute_kernel_sum(x: Tensor, y: Tensor, weights: Tensor, gamma: float) -> Tensor:
    if x.dim() != 2 or y.dim() != 2 or not x.shape[1]:
        raise ValueError(f"x and y must be matrices with columns, but have shapes {tuple(x.shape)}, {tuple(y.shape)}.")
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, but is {gamma}.")
    x, y, weights = (tensor.detach().contiguous() for tensor in (x, y, weights))
    native.dtype_code(x, "x")
    native.address(y, "y", x.dtype, (len(y), x.shape[1]), x.device)
    native.address(weights, "weights", x.dtype, (len(y),), x.device)
    if not len(y):
        return x.new_zeros(len(x))
    # A median, so that a wild row cannot draw the origin away from the others.
    origin = y[:: 1 + len(y) // 64].median(0).values.double()
    function, single = KernelFunction("rbf", gamma), x.dtype != torch.float64
    sums = torch.from_numpy(Expansion(y.numpy(), weights.double().numpy(), function, origin.numpy(), single)(x.numpy()))
    return torch.where(x.amax(1).isnan() | y.amax().isnan(), torch.nan, sums.to(x.dtype))


_kernel_sum = define(
    "kernel_sum(Tensor x, Tensor y, Tensor weights, float gamma) -> Tensor",
    _compute_kernel_sum,
    lambda x, y, weights, gamma: x.new_empty(x.shape[0]),
)
