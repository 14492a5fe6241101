"""The features, the scatter matrix and the last layer of ``FastSVDD``."""

import torch
from torch import Tensor
from torch.nn import functional

from fastsvdd.ops import pointers
from fastsvdd.runtime import native

_ROWS_SUMMED = 4096  # In float32. More would let rounding reach the ridge.
_WIDEST_NATIVE = 2048  # A wider matrix leaves the cache, and LAPACK's blocks do better.


def inverse_factor(scatter: Tensor, factor: float, ridge: float, device: str) -> Tensor | None:
    """L⁻¹ in float32 on the device, where LLᵀ = factor × scatter + ridge × I. None if that is not positive definite."""
    width = len(scatter)
    if device == native.CPU and width <= _WIDEST_NATIVE:
        given = pointers.address(scatter, "scatter", torch.float64, (width, width)), width, factor, ridge
        inverse = torch.empty_like(scatter, dtype=torch.float32)
        return inverse if native.module.solve_whitening(*given, inverse.data_ptr(), native.context()) else None
    covariance = scatter.to(device) * factor
    covariance.diagonal().add_(ridge)
    lower, failed = torch.linalg.cholesky_ex(covariance)
    identity = torch.eye(width, dtype=torch.float32, device=device)
    return None if failed else torch.linalg.solve_triangular(lower.float(), identity, upper=False).contiguous()


def relu_features(rows: Tensor, units: Tensor) -> Tensor:
    """ReLU(⟨x, a⟩ + b) for each float32 row x on the CPU and each row (a, b) of ``units``, without a gradient."""
    (count, columns), width, rows = rows.shape, len(units), rows.contiguous()
    features = rows.new_empty(count, width + -width % 16)
    given = pointers.address(rows, "rows", torch.float32, (count, columns)), count, columns
    weights = pointers.address(units, "units", torch.float32, (width, columns + 1)), width
    native.module.relu_features(*given, *weights, features.data_ptr(), native.context())
    return features[:, :width]


def add_scatter(rows: Tensor, origin: Tensor, weights: Tensor | None, total: Tensor, scatter: Tensor) -> None:
    """Adds Σ w (row − origin) to ``total``, and Σ w (row − origin)(row − origin)ᵀ to ``scatter``'s lower triangle.

    The first three are float32, and the sums float64. What lands above the diagonal is unspecified.
    """
    count, width = rows.shape
    if rows.is_cuda:
        centred = rows - origin
        weighted = centred if weights is None else centred * weights[:, None]
        total += weighted.sum(0, dtype=torch.float64)
        # Blocks of equal size, so that fewer rows of padding are needed than there are blocks.
        blocks = max(1, -(-count // _ROWS_SUMMED))
        padded = (functional.pad(part, (0, 0, 0, -count % blocks)) for part in (weighted, centred))
        left, right = (part.view(blocks, -(-count // blocks), width) for part in padded)
        scatter += (left.mT @ right).sum(0, dtype=torch.float64)
        return
    native.module.add_scatter(
        pointers.address(rows, "rows", torch.float32, (count, width)),
        count,
        width,
        pointers.address(origin, "origin", torch.float32, (width,)),
        pointers.address(weights, "weights", torch.float32, (count,)),
        pointers.address(total, "total", torch.float64, (width,)),
        pointers.address(scatter, "scatter", torch.float64, (width, width)),
        native.context(),
    )
