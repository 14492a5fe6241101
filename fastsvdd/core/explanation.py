"""Divides a score among a row's values, from the model's own gradient."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.channels import ChannelModule
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import as_tensor
from fastsvdd.runtime.array_ops import LARGEST_VALUE
from fastsvdd.runtime.torch_settings import full_precision, overriding
from fastsvdd.runtime.values import cpu_by_default

# The weight of the slope beside gradient × offset. On the benchmark's tables, less misses values that contradict each
# other, and more blames the neighbours of a value that has moved.
_SLOPE_WEIGHT = 0.45


def explain(values: np.ndarray, preparation: Preparation, scorer: Scorer, device: str) -> np.ndarray:
    """Each value's share in its row's score, in the shape of ``values``."""
    encoding = preparation.encoding
    with torch.inference_mode(False), cpu_by_default():
        encoded = as_tensor(values if encoding is None else encoding.encode(values)).to(device)
        parts = _contributions(encoded, preparation, scorer).cpu()
        return _shares(
            parts if encoding is None else as_tensor(encoding.by_input_column(parts.numpy(), values))
        ).numpy()


def _contributions(rows: Tensor, preparation: Preparation, scorer: Scorer) -> Tensor:
    """How much each encoded value adds to its row's score by differing from the typical row: gradient × offset.

    For a score that is a quadratic form about the typical row, these are exactly its terms. A scorer's module may have
    a method ``strangeness``, which ranks rows as its score does but keeps a gradient far out.
    """
    preparing, scoring = preparation.module_on(rows.device), scorer.module_on(rows.device)
    # cuDNN differentiates a recurrent layer only in training.
    recurrent = rows.is_cuda and any(isinstance(layer, torch.nn.RNNBase) for layer in scoring.modules())
    backend = overriding(torch.backends.cudnn, "enabled", False) if recurrent else nullcontext()
    with torch.enable_grad(), full_precision(rows.device), backend:
        rows = rows.double().clamp(-LARGEST_VALUE, LARGEST_VALUE).requires_grad_()
        scores = getattr(scoring, "strangeness", scoring)(*preparing.scale(rows))
        (gradient,) = torch.autograd.grad(scores.sum(), rows)
    rows, gradient = rows.detach(), gradient.nan_to_num(nan=0, posinf=1e100, neginf=-1e100)
    offsets = rows - torch.tensor(scorer.typical(preparation), device=rows.device).view(rows.shape[1:])
    parts = gradient * offsets
    if rows.dim() == 2:
        # A value near its column's mean can still contradict the other columns. Only the slope itself shows that.
        inverse_scale = getattr(preparing.scaling, "inverse_scale", torch.ones_like(offsets[0]))
        slopes = gradient * torch.where(inverse_scale > 0, 1 / inverse_scale, offsets.abs())
        parts = parts.clamp(min=0)
        return parts + _SLOPE_WEIGHT * parts.sum(1, keepdim=True) * _shares(slopes.square())
    if rows.dim() == 3 and isinstance(preparing.scaling, ChannelModule):
        stuck = preparing.scaling.stuck(rows)[:, None].expand_as(rows)  # It is the reason, but no gradient shows it.
        return torch.where(stuck.any((1, 2), keepdim=True), stuck.double(), parts)
    return parts


def _shares(contributions: Tensor) -> Tensor:
    """Each row's positive contributions, scaled to sum to 1. If it has none, all values share alike."""
    parts = contributions.clamp(min=0).flatten(1)
    totals = parts.sum(1, keepdim=True)
    return torch.where(totals > 0, parts / totals, 1 / parts.shape[1]).reshape(contributions.shape)
