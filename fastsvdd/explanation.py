"""Divides a score among a row's values, from the model's own gradient."""

from contextlib import nullcontext

import torch
from torch import Tensor

from fastsvdd.torch_settings import full_precision, overriding

_SLOPE_WEIGHT = 0.45
_LARGEST = 1e30  # Farther out a value explains everything all the same, and products would overflow.


def contributions(scorer: torch.nn.Module, rows: Tensor, typical: Tensor) -> Tensor:
    """How much each value adds to its row's score by differing from the typical row: gradient × (value − typical).

    For a score that is a quadratic form about the typical row, these are exactly its terms. A scorer may offer:

    ``strangeness``
        A score that ranks rows alike, if its own gradient vanishes far out.
    ``units``
        A table's column scales, if they are not 1.
    ``blamed``
        Values that are the reason although no gradient shows it.
    """
    # cuDNN differentiates a recurrent layer only in training.
    recurrent = rows.is_cuda and any(isinstance(layer, torch.nn.RNNBase) for layer in scorer.modules())
    backend = overriding(torch.backends.cudnn, "enabled", False) if recurrent else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), full_precision(rows.device), backend:
        rows = rows.double().clamp(-_LARGEST, _LARGEST).requires_grad_()
        (gradient,) = torch.autograd.grad(getattr(scorer, "strangeness", scorer)(rows).sum(), rows)
    rows, gradient = rows.detach(), gradient.nan_to_num(nan=0, posinf=1e100, neginf=-1e100)
    parts = gradient * (rows - typical)
    if rows.dim() == 2:
        # A value near its column's mean can still contradict the other columns. Only the slope itself shows that.
        units = getattr(scorer, "units", lambda: torch.ones_like(typical))()
        slopes = gradient * torch.where(units.isfinite(), units, (rows - typical).abs())
        parts = parts.clamp(min=0)
        return parts + _SLOPE_WEIGHT * parts.sum(1, keepdim=True) * shares(slopes.square())
    blamed = getattr(scorer, "blamed", lambda _: None)(rows)
    return parts if blamed is None else torch.where(blamed.any((1, 2), keepdim=True), blamed.double(), parts)


def shares(contributions: Tensor) -> Tensor:
    """Each row's positive contributions, scaled to sum to 1. If it has none, all values share alike."""
    parts = contributions.clamp(min=0).flatten(1)
    totals = parts.sum(1, keepdim=True)
    return torch.where(totals > 0, parts / totals, 1 / parts.shape[1]).reshape(contributions.shape)
