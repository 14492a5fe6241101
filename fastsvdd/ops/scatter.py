"""The scatter matrix behind ``FastSVDD``."""

import torch
from torch import Tensor
from torch.nn import functional

from fastsvdd.ops import native

_ROWS_SUMMED = 4096  # In float32. More would let rounding reach the ridge.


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
        native.address(rows, "rows", torch.float32, (count, width)),
        count,
        width,
        native.address(origin, "origin", torch.float32, (width,)),
        native.address(weights, "weights", torch.float32, (count,)),
        native.address(total, "total", torch.float64, (width,)),
        native.address(scatter, "scatter", torch.float64, (width, width)),
        native.context(),
    )
