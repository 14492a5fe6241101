"""Random features, their scatter matrix, and the matrix that whitens them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fastsvdd.ops import bridge
from fastsvdd.runtime import native

ROWS_SUMMED = 4096  # In float32. More would let rounding reach the ridge.
_WIDEST_NATIVE = 2048  # A wider matrix leaves the cache, and LAPACK's blocks do better.


def inverse_cholesky(covariance: Tensor, ridge: float, dtype: torch.dtype = torch.float64) -> Tensor:
    """The whitening matrix L⁻¹, where L is the lower triangle with LLᵀ = ``covariance`` + ``ridge`` × I.

    The covariance is float64. Rounding can leave a direction without variance slightly negative, so the ridge, which
    must be positive, grows until the factor exists.
    """
    while 0 < ridge < torch.inf:
        if (matrix := _inverse_factor(covariance, ridge, dtype)) is not None:
            return matrix
        ridge *= 10
    raise ValueError("The features' covariance is not finite. X's values may be too large: standardise them.")


def _inverse_factor(covariance: Tensor, ridge: float, dtype: torch.dtype) -> Tensor | None:
    """The native code is several times quicker than LAPACK, and a stream of small chunks factors once for each."""
    width = len(covariance)
    if not covariance.is_cuda and dtype == torch.float32 and width <= _WIDEST_NATIVE:
        covariance, inverse = covariance.contiguous(), covariance.new_empty(width, width, dtype=dtype)
        given = bridge.address(covariance, "covariance", torch.float64, (width, width)), width, 1, ridge
        return inverse if native.module.solve_whitening(*given, inverse.data_ptr(), native.context()) else None
    identity = torch.eye(width, dtype=dtype, device=covariance.device)
    lower, failed = torch.linalg.cholesky_ex(covariance.add(identity, alpha=ridge))
    return None if failed else torch.linalg.solve_triangular(lower.to(dtype), identity, upper=False).contiguous()


def relu_features(rows: Tensor, units: Tensor) -> Tensor:
    """ReLU(⟨x, a⟩ + b) for each float32 row x on the CPU and each row (a, b) of ``units``, without a gradient."""
    (count, columns), width, rows = rows.shape, len(units), rows.contiguous()
    features = rows.new_empty(count, width + -width % 16)
    given = bridge.address(rows, "rows", torch.float32, (count, columns)), count, columns
    weights = bridge.address(units, "units", torch.float32, (width, columns + 1)), width
    native.module.relu_features(*given, *weights, features.data_ptr(), native.context())
    return features[:, :width]


def mean_and_scatter(chunks: Iterable[tuple[Tensor, np.ndarray]], width: int) -> tuple[float, np.ndarray, np.ndarray]:
    """The total weight, the mean and the scatter in float64, of chunks of float32 rows with their weights.

    Float32 products are taken about the first chunk's mean.
    """
    weight, origin, (total, scatter) = 0.0, None, (torch.from_numpy(np.zeros(size)) for size in (width, (width, width)))
    for rows, weights in chunks:
        if origin is None:
            origin, total, scatter = rows.mean(0), total.to(rows.device), scatter.to(rows.device)
        _add_scatter(rows.contiguous(), origin, rows.new_tensor(weights), total, scatter)
        weight += float(weights.sum())
    if not total.isfinite().all():
        raise ValueError("The features of these rows are not finite. Check the backbone, or standardise X.")
    if weight and origin is not None:
        total, scatter = total / weight + origin, scatter.addr_(total, total, alpha=-1 / weight)
    lower = scatter.numpy(force=True)
    return weight, total.numpy(force=True), np.where(np.tri(width, dtype=bool), lower, lower.T)


def _add_scatter(rows: Tensor, origin: Tensor, weights: Tensor, total: Tensor, scatter: Tensor) -> None:
    """Adds Σ w (row − origin) to ``total``, and Σ w (row − origin)(row − origin)ᵀ to ``scatter``'s lower triangle.

    The first three are float32, and the sums float64. What lands above the diagonal is unspecified.
    """
    count, width = rows.shape
    if rows.is_cuda:
        centred = rows - origin
        weighted = centred * weights[:, None]
        total += weighted.sum(0, dtype=torch.float64)
        for left, right in zip(weighted.split(ROWS_SUMMED), centred.split(ROWS_SUMMED), strict=True):
            scatter += left.T @ right
        return
    native.module.add_scatter(
        bridge.address(rows, "rows", torch.float32, (count, width)),
        count,
        width,
        bridge.address(origin, "origin", torch.float32, (width,)),
        bridge.address(weights, "weights", torch.float32, (count,)),
        bridge.address(total, "total", torch.float64, (width,)),
        bridge.address(scatter, "scatter", torch.float64, (width, width)),
        native.context(),
    )
