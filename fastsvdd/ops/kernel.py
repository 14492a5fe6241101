"""Sums of kernel values, reduced as they are made, and the solver that is built on them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsvdd.ops import native
from fastsvdd.ops.device_pairs import Products, exclusion_fields, middle_row, pair_fields
from fastsvdd.ops.registry import define

KINDS = ("rbf", "linear", "poly", "sigmoid", "precomputed")  # In the order of csrc/core/kernel.h.

Table = Any  # A contiguous float32 or float64 matrix, or a float64 CSR matrix without repeated entries.

# Limits on γ‖x − origin‖². Beyond the first, rounding centred coordinates to float32 changes a kernel value by more
# than 10⁻⁵ of itself. Beyond the second, so does the cancellation in a matrix product.
_FARTHEST_IN_FLOAT32 = 512
_FARTHEST_FOR_PRODUCTS = 11
_GAMMAS_IN_FLOAT32 = 1e-20, 1e20  # Outside these, squared distances that matter could leave float32's range.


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

    ``origin`` is a point among the rows. With ``single``, kernel values are float32. If it is to be ``reused``, a
    narrow Gaussian's support is sorted, so that each sum can skip the rows that are too far to change it.
    """

    def __init__(
        self,
        support: Table,
        weights: np.ndarray,
        function: KernelFunction,
        origin: np.ndarray,
        single: bool,
        logarithmic: bool = False,
        reused: bool = True,
    ) -> None:
        self._sparse = not isinstance(support, np.ndarray)
        self._scorer = native.module.KernelScorer(
            _native_rows(support), weights, function.native_form(), origin, single, logarithmic, reused
        )

    def __call__(self, rows: Table, excluded: np.ndarray | None = None) -> np.ndarray:
        """A row of ``excluded`` holds pairs (begin, end) of support rows to leave out of that row's logarithm."""
        if self._sparse:
            from scipy import sparse  # Here, because importing it takes longer than most calls.

            rows = _native_rows(sparse.csr_matrix(rows, dtype=np.float64))
        return self._scorer.score(rows, excluded, torch.get_num_threads())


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
        self._on_coordinates = function._replace(gamma=math.log(2)) if function.kind == "rbf" else function
        self._dtype = torch.float32 if single else torch.float64
        self._origin, self._weights = (
            vector.to(support.device, torch.float64).contiguous() for vector in (origin, weights)
        )
        self._support = self._coordinates(support)

    def __call__(self, rows: Tensor, excluded: Tensor | None = None) -> Tensor:
        queries = self._coordinates(rows)
        ranges = exclusion_fields(excluded, queries) if self._logarithmic else None
        return _device_sums(queries, self._support, self._weights, self._on_coordinates, ranges=ranges)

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

    ``vectors`` holds the linear term, the upper bounds and the kernel's diagonal, and perhaps then a feasible α to
    start from and its gradient. Sparse rows and precomputed kernels are solved on the CPU, whatever the device.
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
    compute = _gaussian_sums_on_gpu if native.on_gpu(x.device) else _gaussian_sums_on_cpu
    sums = compute(x, y, weights.double(), KernelFunction("rbf", gamma))
    return torch.where(x.amax(1).isnan() | y.amax().isnan(), torch.nan, sums.to(x.dtype))


def _gaussian_sums_on_cpu(x: Tensor, y: Tensor, weights: Tensor, function: KernelFunction) -> Tensor:
    origin = middle_row(y)
    farthest = float((y - origin).mul_(math.sqrt(function.gamma)).square_().sum(1).amax())
    single = y.dtype == torch.float32 and farthest <= _FARTHEST_IN_FLOAT32
    expansion = Expansion(y.numpy(), weights.numpy(), function, origin.double().numpy(), single, reused=False)
    return torch.from_numpy(expansion(x.numpy()))


def _gaussian_sums_on_gpu(x: Tensor, y: Tensor, weights: Tensor, function: KernelFunction) -> Tensor:
    """The tiles subtract the rows as they are, which loses nothing however far from the origin they lie."""
    single = x.dtype != torch.float64 and _GAMMAS_IN_FLOAT32[0] <= function.gamma <= _GAMMAS_IN_FLOAT32[1]
    x, y = (rows.to(torch.float32 if single else torch.float64) for rows in (x, y))
    if not Products.suit(y):
        return _device_sums(x, y, weights, function)
    sums, near = weights.new_empty(len(x)), x.new_empty(len(x), dtype=torch.bool)
    for part, matrix, squares in Products(y).chunks(x):
        sums[part] = _device_sums(x[part], y, weights, function, given=matrix)
        near[part] = function.gamma * squares <= _FARTHEST_FOR_PRODUCTS
    far = (~near).nonzero()[:, 0]
    sums[far] = _device_sums(x[far], y, weights, function)
    return sums


def _device_sums(
    queries: Tensor,
    support: Tensor,
    weights: Tensor,
    function: KernelFunction,
    given: Tensor | None = None,
    ranges: tuple[int, int, int] | None = None,
) -> Tensor:
    """With ``ranges`` to leave out, which may be empty, it gives the sums' logarithms."""
    results = weights.new_empty(len(queries))
    native.module.device_sums(
        pair_fields(queries, support, given),
        native.address(weights, "weights", torch.float64, (len(support),), support.device),
        function.native_form(),
        ranges,
        results.data_ptr(),
        native.context(support.device),
    )
    return results


_kernel_sum = define(
    "kernel_sum(Tensor x, Tensor y, Tensor weights, float gamma) -> Tensor",
    _compute_kernel_sum,
    lambda x, y, weights, gamma: x.new_empty(x.shape[0]),
)
