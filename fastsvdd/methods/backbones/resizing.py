"""Resizes images inside a module, where ``explain`` differentiates through it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def resized(images: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """N×C×H×W images at that height and width, antialiased as Pillow does it."""
    if not (images.is_cuda and images.requires_grad and torch.are_deterministic_algorithms_enabled()):
        return functional.interpolate(images, size, mode=mode, antialias=True)
    # On CUDA that has no deterministic gradient. It is linear along each side, so two matrix products do the same.
    height, width = images.shape[2:]
    down, across = (torch.eye(side, dtype=images.dtype, device=images.device)[None, None] for side in (height, width))
    return resized(down, (size[0], height), mode)[0, 0] @ images @ resized(across, (width, size[1]), mode)[0, 0]
