"""Reductions over all pairs of a query and a stored row, without their matrix: kernel sums and the nearest centre."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsvdd.ops import bridge
from fastsvdd.ops.bridge import define
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Centers, Expansion, KernelFunction

# A limit on γ‖x − origin‖². Beyond it, rounding centred coordinates to float32 changes a kernel value by more than 10⁻⁵
# of itself.
_FARTHEST_IN_FLOAT32 = 512
_LARGEST_GAMMA = 1e20  # Above it or below its inverse, squared distances that matter could leave float32's range.
_ROWS_FOR_MEDIAN = 64


def kernel_sum(x: Tensor, y: Tensor, weights: Tensor, gamma: float) -> Tensor:
    """Σⱼ wⱼ exp(−γ‖xᵢ − yⱼ‖²) for each row of ``x``, without forming the matrix. The result carries no gradient.

    >>> kernel_sum(torch.zeros(1, 2), torch.tensor([[0.0, 0], [1, 1]]), torch.ones(2), gamma=math.log(2))
    tensor([1.2500])
    """
    return _kernel_sum(*map(_autocast, (x, y, weights)), float(gamma))


def nearest_distance(x: Tensor, y: Tensor) -> Tensor:
    """minⱼ ‖xᵢ − yⱼ‖² for each row of ``x``, without forming the matrix. The result carries no gradient.

    Parameters
    ----------
    x : Tensor of shape (rows, columns)
        The queries, in float32, float64, half or bfloat16. A row with a NaN gives NaN.
    y : Tensor of shape (centres, columns)
        The centres, with the dtype and device of ``x``. With none, every distance is infinite. A NaN among them makes
        every distance NaN.

    Examples
    --------
    >>> nearest_distance(torch.tensor([[0.0, 0], [5, 5]]), torch.tensor([[1.0, 0], [5, 3]]))
    tensor([1., 4.])
    """
    return _nearest_distance(_autocast(x), _autocast(y))


def _autocast(values: Tensor) -> Tensor:
    """Under autocast, distances are measured in float32, as ``torch.cdist``'s are."""
    return bridge.widened(values) if torch.is_autocast_enabled(values.device.type) else values


def all_distances(x: Tensor, y: Tensor) -> Tensor:
    """The matrix of squared distances that a graph has to form. Far from the origin, only float64 keeps its digits."""
    return (x.square().sum(1)[:, None] - 2 * x @ y.T + y.square().sum(1)).clamp(min=0)


class DeviceExpansion:
    """``Expansion`` with a copy of a dense support on a GPU. The rows to sum over are a tensor there."""

    def __init__(
        self,
        support: np.ndarray,
        weights: np.ndarray,
        function: KernelFunction,
        origin: np.ndarray,
        single: bool,
        logarithmic: bool,
        device: str,
    ) -> None:
        self._function, self._logarithmic = function.native_form(), logarithmic
        self._on_coordinates = function._replace(gamma=math.log(2)) if function.kind == "rbf" else function
        self._dtype = torch.float32 if single else torch.float64
        self._origin, self._weights = (
            torch.tensor(part, dtype=torch.float64, device=device) for part in (origin, weights)
        )
        self._support = self._coordinates(torch.tensor(support, device=device))

    def __call__(self, rows: Tensor, excluded: np.ndarray | None = None) -> np.ndarray:
        ranges = None if excluded is None else torch.tensor(excluded, device=rows.device)
        shape = len(rows), 0 if ranges is None else ranges.shape[1] // 2 * 2
        fields = bridge.address(ranges, "excluded", torch.int64, shape, rows.device), *shape
        queries, left_out = self._coordinates(rows), fields if self._logarithmic else None
        return _device_sums(queries, self._support, self._weights, self._on_coordinates, left_out).numpy(force=True)

    def _coordinates(self, rows: Tensor) -> Tensor:
        rows = rows.to(torch.float64 if rows.dtype == torch.float64 else torch.float32).contiguous()
        shape, coordinates = (len(rows), len(self._origin)), torch.empty_like(rows, dtype=self._dtype)
        given = (
            bridge.DTYPES[rows.dtype],
            (bridge.address(rows, "rows", rows.dtype, shape, self._origin.device), *shape),
        )
        wanted = bridge.DTYPES[self._dtype], coordinates.data_ptr()
        native.module.device_coordinates(
            *given, self._function, self._origin.data_ptr(), *wanted, native.context(rows.device)
        )
        return coordinates


def _compute_kernel_sum(x: Tensor, y: Tensor, weights: Tensor, gamma: float) -> Tensor:
    given, (x, y) = x, bridge.row_pair(x, y)
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, but is {gamma}.")
    weights = bridge.readable(weights.detach())
    bridge.address(weights, "weights", x.dtype, (len(y),), x.device)
    if not len(y):
        return given.new_zeros(len(x))
    function, weights = KernelFunction("rbf", gamma), weights.double()
    if native.on_gpu(x.device):  # The tiles subtract the rows as they are, which loses nothing far from the origin.
        single = x.dtype != torch.float64 and 1 / _LARGEST_GAMMA <= gamma <= _LARGEST_GAMMA
        dtype = torch.float32 if single else torch.float64
        sums = _device_sums(x.to(dtype), y.to(dtype), weights, function)
    else:
        origin = y[:: 1 + len(y) // _ROWS_FOR_MEDIAN].median(0).values  # A wild row cannot draw it away.
        farthest = float((y - origin).mul_(math.sqrt(gamma)).square_().sum(1).amax())
        single = y.dtype == torch.float32 and farthest <= _FARTHEST_IN_FLOAT32
        expansion = Expansion(y.numpy(), weights.numpy(), function, origin.double().numpy(), single, reused=False)
        sums = torch.from_numpy(expansion(x.numpy()))
    return _with_nans(sums, given, y)


def _compute_nearest_distance(x: Tensor, y: Tensor) -> Tensor:
    given, (x, y) = x, bridge.row_pair(x, y)
    if not native.on_gpu(x.device):
        return torch.from_numpy(Centers(y.numpy()).distances(x.numpy())).to(given.dtype)
    # The nearest centre is chosen in float32, unless the rows are float64. Its distance is measured in float64.
    queries, centers = map(bridge.widened, (x, y))
    distances, indices = (x.new_empty(len(x), dtype=dtype) for dtype in (torch.float64, torch.int64))
    native.module.device_nearest(
        _pair_fields(queries, centers), distances.data_ptr(), indices.data_ptr(), native.context(x.device)
    )
    return _with_nans(distances, given, y)


def _with_nans(results: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The results in the dtype of ``x``, with NaN for each row that has one, and for all rows if ``y`` has one."""
    return torch.where(x.amax(1).isnan() | y.amax(1).isnan().any(), torch.nan, results.to(x.dtype))


def _pair_fields(queries: Tensor, support: Tensor) -> tuple[Any, ...]:
    """The native calls' first argument. The caller keeps both tensors alive."""
    dtype, columns = support.dtype, support.shape[1]
    return bridge.DTYPES[dtype], *(
        (bridge.address(rows, "rows", dtype, (len(rows), columns), support.device), *rows.shape)
        for rows in (queries, support)
    )


def _device_sums(
    queries: Tensor,
    support: Tensor,
    weights: Tensor,
    function: KernelFunction,
    ranges: tuple[int, int, int] | None = None,
) -> Tensor:
    """With ``ranges`` to leave out, which may be empty, it gives the sums' logarithms."""
    results = weights.new_empty(len(queries))
    native.module.device_sums(
        _pair_fields(queries, support),
        bridge.address(weights, "weights", torch.float64, (len(support),), support.device),
        function.native_form(),
        ranges,
        results.data_ptr(),
        native.context(support.device),
    )
    return results


_kernel_sum = define(
    "kernel_sum(Tensor x, Tensor y, Tensor weights, float gamma) -> Tensor",
    _compute_kernel_sum,
    lambda x, y, weights, gamma: ((-gamma * all_distances(x.double(), y.double())).exp() * weights).sum(1).to(x.dtype),
)


_nearest_distance = define(
    "nearest_distance(Tensor x, Tensor y) -> Tensor",
    _compute_nearest_distance,
    lambda x, y: all_distances(x.double(), y.double()).amin(1).to(x.dtype),
)
