"""Sums of kernel values, reduced as they are made, and the solver that is built on them."""

import math

import torch
from torch import Tensor

from fastsvdd.ops import pointers
from fastsvdd.ops.device_pairs import Products, exclusion_fields, middle_row, pair_fields
from fastsvdd.ops.registry import define
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Expansion, KernelFunction

# Limits on γ‖x − origin‖². Beyond the first, rounding centred coordinates to float32 changes a kernel value by more
# than 10⁻⁵ of itself. Beyond the second, so does the cancellation in a matrix product.
_FARTHEST_IN_FLOAT32 = 512
_FARTHEST_FOR_PRODUCTS = 11
_GAMMAS_IN_FLOAT32 = 1e-20, 1e20  # Outside these, squared distances that matter could leave float32's range.


def kernel_sum(x: Tensor, y: Tensor, weights: Tensor, gamma: float) -> Tensor:
    """Σⱼ wⱼ exp(−γ‖xᵢ − yⱼ‖²) for each row of ``x``, without forming the matrix. The result carries no gradient.

    >>> kernel_sum(torch.zeros(1, 2), torch.tensor([[0.0, 0], [1, 1]]), torch.ones(2), gamma=math.log(2))
    tensor([1.2500])
    """
    return _kernel_sum(x, y, weights, float(gamma))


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
            pointers.DTYPES[rows.dtype],
            (pointers.address(rows, "rows", rows.dtype, shape, self._origin.device), *shape),
        )
        wanted = pointers.DTYPES[self._dtype], coordinates.data_ptr()
        native.module.device_coordinates(
            *given, self._function, self._origin.data_ptr(), *wanted, native.context(rows.device)
        )
        return coordinates


def _compute_kernel_sum(x: Tensor, y: Tensor, weights: Tensor, gamma: float) -> Tensor:
    x, y = pointers.row_pair(x, y)
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, but is {gamma}.")
    weights = weights.detach().contiguous()
    pointers.address(weights, "weights", x.dtype, (len(y),), x.device)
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
        pointers.address(weights, "weights", torch.float64, (len(support),), support.device),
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
