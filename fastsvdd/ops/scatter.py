"""Random features, their scatter matrix, and the matrix that whitens them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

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
    if not covariance.is_cuda and dtype == torch.float32 and len(covariance) <= _WIDEST_NATIVE:
        exists, inverse = native.module.solve_whitening(covariance.numpy(force=True), ridge, native.threads())
        return torch.from_numpy(inverse) if exists else None
    identity = torch.eye(len(covariance), dtype=dtype, device=covariance.device)
    lower, failed = torch.linalg.cholesky_ex(covariance.add(identity, alpha=ridge))
    return None if failed else torch.linalg.solve_triangular(lower.to(dtype), identity, upper=False).contiguous()


def relu_features(rows: Tensor, units: Tensor) -> Tensor:
    """ReLU(⟨x, a⟩ + b) for each float32 row x on the CPU and each row (a, b) of ``units``, without a gradient."""
    return torch.from_numpy(native.module.relu_features(rows, units, native.threads()))[:, : len(units)]


def mean_and_scatter(chunks: Iterable[tuple[Tensor, np.ndarray]], width: int) -> tuple[float, np.ndarray, np.ndarray]:
    """The total weight, the mean and the scatter in float64, of chunks of float32 rows with their weights.

    Float32 products are taken about the first chunk's mean.
    """
    weight, origin, (total, scatter) = 0.0, None, (torch.from_numpy(np.zeros(size)) for size in (width, (width, width)))
    for rows, weights in chunks:
        if origin is None:
            origin, total, scatter = rows.mean(0), total.to(rows.device), scatter.to(rows.device)
        _add_scatter(rows, origin, rows.new_tensor(weights), total, scatter)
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
    if rows.is_cuda:
        centred = rows - origin
        weighted = centred * weights[:, None]
        total += weighted.sum(0, dtype=torch.float64)
        for left, right in zip(weighted.split(ROWS_SUMMED), centred.split(ROWS_SUMMED), strict=True):
            scatter += left.T @ right
    else:
        native.module.add_scatter(rows, origin, weights, total.numpy(), scatter.numpy(), native.threads())
