"""Divides a score among a row's values, from the model's own gradient."""

import torch
from torch import Tensor

_LARGEST = 1e30  # Farther out a value explains everything all the same, and products would overflow.


def contributions(scorer: torch.nn.Module, rows: Tensor, typical: Tensor) -> Tensor:
    """How much each value adds to its row's score by differing from the typical row: gradient × (value − typical).

    For a score that is a quadratic form about the typical row, these are exactly its terms. A scorer whose gradient
    vanishes far out offers ``strangeness``, which ranks rows alike. One with a blind spot offers ``blamed``.
    """
    with torch.inference_mode(False), torch.enable_grad():
        rows = rows.double().clamp(-_LARGEST, _LARGEST).requires_grad_()
        (gradient,) = torch.autograd.grad(getattr(scorer, "strangeness", scorer)(rows).sum(), rows)
    parts = (gradient * (rows.detach() - typical)).nan_to_num(nan=0, posinf=1e300, neginf=0)
    blamed = getattr(scorer, "blamed", lambda _: None)(rows.detach())
    return parts if blamed is None else torch.where(blamed.any((1, 2), keepdim=True), blamed.double(), parts)


def shares(contributions: Tensor) -> Tensor:
    """Each row's positive contributions, scaled to sum to 1. If it has none, all values share alike."""
    parts = contributions.clamp(min=0).flatten(1)
    totals = parts.sum(1, keepdim=True)
    return torch.where(totals > 0, parts / totals, 1 / parts.shape[1]).reshape(contributions.shape)
