"""Deep SVDD's distances, radius and losses.

A compiler, an exporter or a transform of ``torch.func`` gets each loss as a plain formula, which it can fuse with the
network's last layer, and which runs without this package.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from fastsvdd.ops.bridge import (
    DTYPES,
    address,
    bare_apply,
    define,
    define_composite,
    dtype_code,
    readable,
    unobserved,
    widened,
)
from fastsvdd.runtime import native

_WHOLE = 1 << 32  # ν is a fraction of this in a graph.
# A new scalar comes quickest as the like of another.
_CPU_SCALARS = {dtype: torch.empty((), dtype=dtype, device=native.CPU) for dtype in (torch.float32, torch.float64)}

# The allocator keeps smaller blocks by itself. Larger ones get huge pages, and are too much to hold on to.
_RECYCLED_BYTES = range(1 << 19, 1 << 25)
# By its shape and dtype: the last gradient's memory, and a weak reference to the view through which that was lent.
_LAST_GRADIENT: dict[Any, Any] = {}


def squared_distance(z: Tensor, center: Tensor) -> Tensor:
    """‖zᵢ − c‖² for each row of the n×k matrix ``z``.

    >>> squared_distance(torch.tensor([[3.0, 4.0]]), torch.zeros(2))
    tensor([25.])
    """
    _require_matrix(z, center := widened(center))
    return _squared_distance(z, center) if unobserved((z, center)) else (z - center).square().sum(1)


def radius_squared(distances: Tensor, nu: float) -> Tensor:
    """The R² that minimises the soft-boundary objective: the (⌊νn⌋ + 1)-th largest squared distance, or 0 at ν = 1.

    It is NaN if any distance is, and carries no gradient.

    >>> radius_squared(torch.tensor([1.0, 4, 9, 16, 100]), nu=0.3)
    tensor(16.)
    """
    return _radius_squared(widened(distances), float(nu))


def one_class_loss(z: Tensor, center: Tensor) -> Tensor:
    """The mean of ‖zᵢ − c‖²."""
    if unobserved((z, center)) and z.requires_grad and not center.requires_grad and _is_native(z, center) and z.numel():
        return _one_class_loss(z, center)
    _require_rows(distances := squared_distance(z, center))
    return distances.mean()


def soft_boundary_loss(
    z: Tensor, center: Tensor, nu: float, radius_squared: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    """R² + (1/νn) Σ max(0, ‖zᵢ − c‖² − R²), and R².

    Given no radius, it solves for the best one, and the loss's gradient allows for how that moves with ``z``.
    The returned radius carries no gradient.

    >>> soft_boundary_loss(torch.tensor([[1.0], [2], [3], [4], [10]]), torch.zeros(1), nu=0.3)
    (tensor(72.), tensor(16.))
    """
    center = widened(center)
    if isinstance(radius_squared, Tensor):
        radius_squared = widened(radius_squared)
    elif radius_squared is not None:
        radius_squared = center.new_full((), radius_squared)
    if unobserved((z, center, radius_squared)):
        return _soft_boundary_loss(z, center, float(nu), radius_squared)
    distances = squared_distance(z, center)
    _require_rows(distances, nu)
    radius = _plain_radius(distances, nu) if radius_squared is None else radius_squared
    return radius + (distances - radius).relu().mean() / nu, radius.detach()


def _plain_radius(distances: Tensor, nu: float) -> Tensor:
    # ⌊νn⌋ in whole numbers, because a graph for any n would round ν to float32.
    rows = distances.shape[0]
    outside = rows * math.ceil(nu * _WHOLE) // _WHOLE
    return distances.topk(outside + 1, sorted=False).values.amin(0) if nu < 1 else distances.amin(0) * 0


def _is_native(z: Tensor, center: Tensor) -> bool:
    """Whether the CPU code can read both as they are. For a small batch, this one test is a tenth of the time."""
    return (
        z.dtype is center.dtype
        and z.dtype in _CPU_SCALARS
        and z.is_cpu
        and center.is_cpu
        and z.ndim == 2
        and center.shape == (z.shape[1],)
        and z.is_contiguous()
        and center.is_contiguous()
        and not (z.is_neg() or center.is_neg())
    )


def _launch(kernel: Callable[..., None], z: Tensor, center: Tensor, *arguments: float) -> None:
    """Checks the matrix ``z`` and the centre, and calls a native function of them and the further arguments."""
    if _is_native(z, center):
        context = native.context()
    else:
        _require_matrix(z, center)
        z, center, context = readable(z), readable(center), native.context(z.device)
        dtype_code(z, "z")
        address(center, "center", torch.promote_types(z.dtype, torch.float32), center.shape, z.device)
    kernel((DTYPES[z.dtype], z.data_ptr(), *z.shape, center.data_ptr()), *arguments, context)


def _require_matrix(z: Tensor, center: Tensor) -> None:
    if z.ndim != 2:
        raise ValueError(f"z must be a matrix with one row for each example, but has shape {tuple(z.shape)}.")
    if center.shape != (z.shape[1],):
        raise ValueError(f"center must have shape ({z.shape[1]},), but has {tuple(center.shape)}.")


def _require_rows(values: Tensor, nu: float = 1.0) -> None:
    if values.numel() == 0:
        raise ValueError("A loss or a radius needs at least one row, but got none.")
    if not 0 < nu <= 1:
        raise ValueError(f"nu must be in (0, 1], but is {nu}.")


def _compute_radius_squared(distances: Tensor, nu: float) -> Tensor:
    distances, rows, device = readable(distances), distances.numel(), distances.device
    code = dtype_code(distances, "distances")
    pointer = address(distances, "distances", widened(distances).dtype, (rows,), device)
    _require_rows(distances, nu)
    radius = distances.new_empty(())
    native.module.radius_squared(code, pointer, rows, nu, radius.data_ptr(), native.context(device))
    return radius


def _new_gradient(z: Tensor) -> Tensor:
    """An empty tensor like ``z``. The page faults of fresh memory would take longer than writing the gradient.

    So the memory is lent through an array, which lives as long as any tensor that shares it, and is then lent again.
    """
    if z.nbytes not in _RECYCLED_BYTES or not z.is_cpu:
        return torch.empty_like(z)
    memory, borrower = _LAST_GRADIENT.pop(kind := (z.shape, z.dtype), (None, None))  # So no other thread gets it.
    if memory is None or borrower() is not None:
        _LAST_GRADIENT.clear()
        memory = torch.empty_like(z).numpy()
    _LAST_GRADIENT[kind] = memory, weakref.ref(lent := memory.view())
    return torch.from_numpy(lent)


def _gradients(ctx: Any, z: Tensor, center: Tensor, weights: Tensor, upstream: Tensor | None) -> tuple[Tensor, Any]:
    """The gradients in z and the centre, if the derivative in dᵢ is upstream × weightsᵢ."""
    if torch.is_grad_enabled() or not unobserved((z, weights, upstream)):
        # A second derivative may follow, which autograd cannot take through a native call.
        gradient = (z - center) * weights[:, None] * (2 if upstream is None else 2 * upstream)
    else:
        gradient = _new_gradient(z := readable(z))
        factors = weights.data_ptr(), 0 if upstream is None else upstream.data_ptr()
        _launch(native.module.distance_gradient, z, center, *factors, gradient.data_ptr())
    return gradient, -gradient.sum(0) if ctx.needs_input_grad[1] else None


class _SquaredDistance(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, center: Tensor) -> Tensor:
        ctx.save_for_backward(z, center)
        distances = center.new_empty(z.shape[0])
        _launch(native.module.squared_distance, z, center, distances.data_ptr())
        return distances

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        z, center = ctx.saved_tensors
        return _gradients(ctx, z, center, readable(upstream), None)


class _OneClassLoss(Function):
    """For the CPU and a fixed centre. The forward pass also writes the gradient, which saves a pass over ``z``."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, center: Tensor) -> Tensor:
        ctx.save_for_backward(z, center)
        loss, ctx.gradient = torch.empty_like(_CPU_SCALARS[z.dtype]), _new_gradient(z)
        batch = DTYPES[z.dtype], z.data_ptr(), *z.shape, center.data_ptr()
        native.module.one_class_with_gradient(batch, loss.data_ptr(), ctx.gradient.data_ptr(), native.threads())
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient, ctx.gradient = ctx.gradient, None  # Autograd may change it, so it serves one backward pass only.
        if gradient is None or torch.is_grad_enabled():
            z, center = ctx.saved_tensors
            return (z - center) * (2 * upstream / len(z)), None
        return gradient if upstream.item() == 1 else gradient.mul_(upstream), None


class _SoftBoundaryLoss(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, center: Tensor, nu: float, given: Tensor | None) -> tuple[Tensor, Tensor]:
        # The weights are the loss's derivatives in the rows' distances.
        loss, weights = center.new_empty(()), center.new_empty(z.shape[0])
        radius, pointer = torch.empty_like(loss), address(given, "radius_squared", center.dtype, (), z.device)
        _require_rows(weights, nu)
        _launch(
            native.module.soft_boundary_loss, z, center, nu, pointer, *map(Tensor.data_ptr, (loss, radius, weights))
        )
        ctx.mark_non_differentiable(radius)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(z, center, weights)
        return loss, radius

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None, None
        z, center, weights = ctx.saved_tensors
        radius_gradient = upstream * (1 - weights.sum()) if ctx.needs_input_grad[3] else None
        return *_gradients(ctx, z, center, weights, upstream), None, radius_gradient


_squared_distance, _one_class_loss, _soft_boundary_loss = map(
    bare_apply, (_SquaredDistance, _OneClassLoss, _SoftBoundaryLoss)
)
_radius_squared = define(
    "radius_squared(Tensor distances, float nu) -> Tensor",
    _compute_radius_squared,
    _plain_radius,
)
define_composite("squared_distance(Tensor z, Tensor center) -> Tensor", squared_distance)
define_composite("one_class_loss(Tensor z, Tensor center) -> Tensor", one_class_loss)
define_composite(
    "soft_boundary_loss(Tensor z, Tensor center, float nu, Tensor? radius_squared) -> (Tensor, Tensor)",
    soft_boundary_loss,
)
