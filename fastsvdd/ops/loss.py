"""Deep SVDD's distances, radius and losses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastsvdd.ops import pointers
from fastsvdd.ops.registry import define
from fastsvdd.runtime import native


def squared_distance(z: Tensor, center: Tensor) -> Tensor:
    """‖zᵢ − c‖² for each row of the n×k matrix ``z``.

    >>> squared_distance(torch.tensor([[3.0, 4.0]]), torch.zeros(2))
    tensor([25.])
    """
    return _squared_distance(z, _summed_as(center))


def radius_squared(distances: Tensor, nu: float) -> Tensor:
    """The R² that minimises the soft-boundary objective: the (⌊νn⌋ + 1)-th largest squared distance, or 0 at ν = 1.

    It is NaN if any distance is, and carries no gradient.

    >>> radius_squared(torch.tensor([1.0, 4, 9, 16, 100]), nu=0.3)
    tensor(16.)
    """
    return _radius_squared(_summed_as(distances), float(nu))


def one_class_loss(z: Tensor, center: Tensor) -> Tensor:
    """The mean of ‖zᵢ − c‖²."""
    return _one_class_loss(z, _summed_as(center))


def soft_boundary_loss(
    z: Tensor, center: Tensor, nu: float, radius_squared: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    """R² + (1/νn) Σ max(0, ‖zᵢ − c‖² − R²), and R².

    Given no radius, it solves for the best one, and the loss's gradient allows for how that moves with ``z``.
    The returned radius carries no gradient.

    >>> soft_boundary_loss(torch.tensor([[1.0], [2], [3], [4], [10]]), torch.zeros(1), nu=0.3)
    (tensor(72.), tensor(16.))
    """
    center = _summed_as(center)
    if isinstance(radius_squared, Tensor):
        radius_squared = _summed_as(radius_squared)
    elif radius_squared is not None:
        radius_squared = center.new_full((), radius_squared)
    loss, radius, _ = _soft_boundary_loss(z, center, float(nu), radius_squared)
    return loss, radius


def _summed_as(values: Tensor) -> Tensor:
    """With 16-bit ``z``, the centre, the sums and the results are float32."""
    return values.float() if values.dtype in pointers.HALVES else values


def _launch(kernel: Callable[..., None], z: Tensor, center: Tensor, *arguments: float) -> None:
    """Checks the matrix ``z`` and the centre, and calls a native function of them and the further arguments."""
    z, center, shape, dtype, device = z.contiguous(), center.contiguous(), z.shape, z.dtype, z.device
    code = pointers.dtype_code(z, "z")
    center_address = pointers.address(
        center, "center", torch.float32 if dtype in pointers.HALVES else dtype, (shape[1],), device
    )
    batch = code, pointers.address(z, "z", dtype, shape, device), *shape, center_address
    kernel(batch, *arguments, native.context(device))


def _require_rows(values: Tensor, nu: float = 1.0) -> None:
    if values.numel() == 0:
        raise ValueError("A loss or a radius needs at least one row, but got none.")
    if not 0 < nu <= 1:
        raise ValueError(f"nu must be in (0, 1], but is {nu}.")


def _new_distances(z: Tensor, center: Tensor) -> Tensor:
    if z.dim() != 2:
        raise ValueError(f"z must be a matrix with one row for each example, but has shape {tuple(z.shape)}.")
    return center.new_empty(z.shape[0])


def _compute_squared_distance(z: Tensor, center: Tensor) -> Tensor:
    distances = _new_distances(z, center)
    _launch(native.module.squared_distance, z, center, distances.data_ptr())
    return distances


def _compute_radius_squared(distances: Tensor, nu: float) -> Tensor:
    distances, rows, device = distances.contiguous(), distances.numel(), distances.device
    code = pointers.dtype_code(distances, "distances")
    address = pointers.address(distances, "distances", torch.float32 if code > 1 else distances.dtype, (rows,), device)
    _require_rows(distances, nu)
    radius = distances.new_empty(())
    native.module.radius_squared(code, address, rows, nu, radius.data_ptr(), native.context(device))
    return radius


def _compute_one_class_loss(z: Tensor, center: Tensor) -> Tensor:
    distances, loss = _new_distances(z, center), center.new_empty(())
    _require_rows(distances)
    _launch(native.module.one_class_loss, z, center, distances.data_ptr(), loss.data_ptr())
    return loss


def _new_soft_boundary_outputs(z: Tensor, center: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The loss, R², and the loss's derivative in each row's distance."""
    return center.new_empty(()), center.new_empty(()), _new_distances(z, center)


def _compute_soft_boundary_loss(z: Tensor, center: Tensor, nu: float, given: Tensor | None) -> tuple[Tensor, ...]:
    outputs = _new_soft_boundary_outputs(z, center)
    _require_rows(outputs[2], nu)
    given_address = pointers.address(given, "radius_squared", center.dtype, (), z.device)
    _launch(native.module.soft_boundary_loss, z, center, nu, given_address, *map(Tensor.data_ptr, outputs))
    return outputs


def _compute_distance_gradient(z: Tensor, center: Tensor, weights: Tensor | None, upstream: Tensor | None) -> Tensor:
    weights = weights if weights is None else weights.contiguous()
    gradient = torch.empty_like(z, memory_format=torch.contiguous_format)
    weights_address = pointers.address(weights, "weights", center.dtype, z.shape[:1], z.device)
    upstream_address = pointers.address(upstream, "upstream", center.dtype, (), z.device)
    _launch(native.module.distance_gradient, z, center, weights_address, upstream_address, gradient.data_ptr())
    return gradient


def _gradients(
    ctx: Any, z: Tensor, center: Tensor, weights: Tensor | None, upstream: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients in z and the centre, if the derivative in dᵢ is upstream × weightsᵢ."""
    if torch.is_grad_enabled():
        # A second derivative will follow, which autograd cannot take through a native call.
        slope = 2 if weights is None else 2 * weights[:, None]
        gradient = (z - center) * (slope if upstream is None else slope * upstream)
    else:
        gradient = _distance_gradient(z, center, weights, upstream)
    return gradient, -gradient.sum(0) if ctx.needs_input_grad[1] else None


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _squared_distance_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
    z, center = ctx.saved_tensors
    return _gradients(ctx, z, center, upstream, None)


def _one_class_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
    z, center = ctx.saved_tensors
    return _gradients(ctx, z, center, None, upstream / z.shape[0])


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, radius, weights = output
    ctx.mark_non_differentiable(radius, weights)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], inputs[1], weights)


def _soft_boundary_backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return None, None, None, None
    z, center, weights = ctx.saved_tensors
    radius_gradient = upstream * (1 - weights.sum()) if ctx.needs_input_grad[3] else None
    return *_gradients(ctx, z, center, weights, upstream), None, radius_gradient


_squared_distance = define(
    "squared_distance(Tensor z, Tensor center) -> Tensor",
    _compute_squared_distance,
    _new_distances,
    _save_inputs,
    _squared_distance_backward,
)
_radius_squared = define(
    "radius_squared(Tensor distances, float nu) -> Tensor",
    _compute_radius_squared,
    lambda distances, nu: distances.new_empty(()),
)
_one_class_loss = define(
    "one_class_loss(Tensor z, Tensor center) -> Tensor",
    _compute_one_class_loss,
    lambda z, center: center.new_empty(()),
    _save_inputs,
    _one_class_backward,
)
_soft_boundary_loss = define(
    "soft_boundary_loss(Tensor z, Tensor center, float nu, Tensor? radius_squared)"
    " -> (Tensor loss, Tensor radius_squared, Tensor weights)",
    _compute_soft_boundary_loss,
    _new_soft_boundary_outputs,
    _save_weights,
    _soft_boundary_backward,
)
_distance_gradient = define(
    "distance_gradient(Tensor z, Tensor center, Tensor? weights, Tensor? upstream) -> Tensor",
    _compute_distance_gradient,
    lambda z, center, weights, upstream: z.new_empty(z.shape),
)
