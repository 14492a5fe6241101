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


class DeviceExpansion:
    """``Expansion`` for dense tensors on a GPU. Nothing is copied to the host."""

    def __init__(
        self,
        support: Tensor,
        weights: Tensor,
        function: KernelFunction,
        origin: Tensor,
        single: bool,
        logarithmic: bool = False,
    ) -> None:
        self._function, self._logarithmic = function.native_form(), logarithmic
        self._dtype = torch.float32 if single else torch.float64
        self._origin, self._weights = (
            vector.to(support.device, torch.float64).contiguous() for vector in (origin, weights)
        )
        native.address(self._weights, "weights", torch.float64, (len(support),), support.device)
        self._support = self._coordinates(support)

    def __call__(self, rows: Tensor, excluded: Tensor | None = None) -> Tensor:
        queries, results = self._coordinates(rows), self._weights.new_empty(len(rows))
        pairs = 0 if excluded is None else excluded.shape[1] // 2
        ranges = (
            native.address(excluded, "excluded", torch.int64, (len(rows), 2 * pairs), rows.device),
            len(rows),
            2 * pairs,
        )
        native.module.device_sums(
            native.DTYPES[self._dtype],
            (queries.data_ptr(), *queries.shape),
            (self._support.data_ptr(), *self._support.shape),
            self._weights.data_ptr(),
            self._function,
            ranges if self._logarithmic else None,
            results.data_ptr(),
            native.context(rows.device),
        )
        return results

    def _coordinates(self, rows: Tensor) -> Tensor:
        rows = rows.to(torch.float64 if rows.dtype == torch.float64 else torch.float32).contiguous()
        shape, coordinates = (len(rows), len(self._origin)), torch.empty_like(rows, dtype=self._dtype)
        given = (
            native.DTYPES[rows.dtype],
            (native.address(rows, "rows", rows.dtype, shape, self._origin.device), *shape),
        )
        wanted = native.DTYPES[self._dtype], coordinates.data_ptr()
        native.module.device_coordinates(
            *given, self._function, self._origin.data_ptr(), *wanted, native.context(rows.device)
        )
        return coordinates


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

    ``vectors`` holds the linear term, the upper bounds and the kernel's diagonal. Sparse rows and precomputed
    kernels are solved on the CPU, whatever the device.
    """
    dense = isinstance(rows, np.ndarray) and function.kind != "precomputed"
    place = native.context(device) if dense else (torch.get_num_threads(), -1, 0, 0)
    return native.module.solve_dual(
        _native_rows(rows), function.native_form(), origin, vectors, total, settings, poll, place
    )


def _native_rows(rows: Table) -> Any:
    if isinstance(rows, np.ndarray):
        return rows
    if rows.shape[1] >= 1 << 31:
        raise ValueError(f"A sparse matrix may have up to 2³¹ − 1 columns, but this one has {rows.shape[1]}.")
    return rows.data, rows.indices.astype(np.int32, copy=False), rows.indptr.astype(np.int64), rows.shape[1]


def _compute_kernel_sum(x: Tensor, y: Tensor, weights: Tensor, gamma: float) -> Tensor:
    x, y = native.row_pair(x, y)
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, but is {gamma}.")
    weights = weights.detach().contiguous()
    native.address(weights, "weights", x.dtype, (len(y),), x.device)
    if not len(y):
        return x.new_zeros(len(x))
    # A median, so that a wild row cannot draw the origin away from the others.
    origin = y[:: 1 + len(y) // 64].median(0).values.double()
    function, single = KernelFunction("rbf", gamma), x.dtype != torch.float64
    if native.on_gpu(x.device):
        sums = DeviceExpansion(y, weights, function, origin, single)(x)
    else:
        sums = torch.from_numpy(
            Expansion(y.numpy(), weights.double().numpy(), function, origin.numpy(), single)(x.numpy())
        )
    return torch.where(x.amax(1).isnan() | y.amax().isnan(), torch.nan, sums.to(x.dtype))


_kernel_sum = define(
    "kernel_sum(Tensor x, Tensor y, Tensor weights, float gamma) -> Tensor",
    _compute_kernel_sum,
    lambda x, y, weights, gamma: x.new_empty(x.shape[0]),
)
