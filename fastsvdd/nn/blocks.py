"""The paper's convolutional block, and a stack of them that trains through fused layers where it can."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.nn.layers import SLOPE, unbiased
from fastsvdd.ops.convolution import LANES, Convolve, Normalise, doubled, from_lanes, to_lanes
from fastsvdd.ops.registry import unobserved

Shape = tuple[int, int, int]  # Channels, height and width.

# Beyond these a group of images leaves the cache, and torch's own convolution is as good or better.
_MOST_FUSED_PIXELS = 64 * 64
_MOST_FUSED_FILTERS = 32 * 32


class Block(nn.Module):
    """A 5×5 convolution, batch norm without affine terms, and a leaky ReLU. The last block of a decoder is ``bare``.

    It max-pools afterwards if ``gives`` is smaller than ``takes``, and repeats pixels beforehand if it is larger.
    """

    def __init__(self, takes: Shape, gives: Shape, generator: torch.Generator | None, bare: bool = False) -> None:
        super().__init__()
        self.takes, self.gives = takes, gives
        self.grows, self.pools = gives[1:] > takes[1:], gives[1:] < takes[1:]
        kernel = tuple(5 if max(sides) > 1 else 1 for sides in zip(takes[1:], gives[1:], strict=True))
        padding = tuple(size // 2 for size in kernel)
        self.convolution = unbiased(nn.Conv2d, takes[0], gives[0], kernel, padding=padding, generator=generator)
        self.norm = None if bare else nn.BatchNorm2d(gives[0], eps=1e-4, affine=False, device="cpu")

    def forward(self, images: Tensor) -> Tensor:
        images = self.convolution(functional.interpolate(images, self.gives[1:]) if self.grows else images)
        if self.norm is None:
            return images
        images = self.norm(images)
        if self.pools:
            images = functional.max_pool2d(images, [min(2, side) for side in self.takes[1:]])
        return functional.leaky_relu(images, SLOPE)

    def can_fuse(self) -> bool:
        weight = self.convolution.weight
        return (
            min(self.takes[1:]) > 1
            and (not self.grows or self.gives[1:] == (2 * self.takes[1], 2 * self.takes[2]))
            and (self.norm is None or (self.norm.training and self.norm.momentum is not None))
            and (weight.dtype, weight.is_cpu) == (torch.float32, True)
            and self.takes[1] * self.takes[2] <= _MOST_FUSED_PIXELS
            and self.takes[0] * self.gives[0] <= _MOST_FUSED_FILTERS
        )

    def fused(self, images: Tensor, count: int) -> Tensor:
        images = Convolve.apply(doubled(images) if self.grows else images, self.convolution.weight)
        if self.norm is None:
            return images
        values = count * images.shape[2] * images.shape[3]
        images, (mean, variance) = Normalise.apply(images, count, self.norm.eps, SLOPE, self.pools)
        self.norm.get_buffer("running_mean").lerp_(mean, self.norm.momentum or 0)
        self.norm.get_buffer("running_var").lerp_(variance * (values / (values - 1)), self.norm.momentum or 0)
        self.norm.get_buffer("num_batches_tracked").add_(1)
        return images


class Blocks(nn.Module):
    def __init__(self, shapes: list[Shape], generator: torch.Generator | None, decoder: bool = False) -> None:
        super().__init__()
        self.shapes, last = shapes, len(shapes) - 2
        blocks = (Block(shapes[at], shapes[at + 1], generator, decoder and at == last) for at in range(last + 1))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, images: Tensor) -> Tensor:
        blocks = [block for block in self.blocks if isinstance(block, Block)]
        plain = self.training and unobserved((images,)) and images.is_cpu and images.dtype == torch.float32
        if not (
            plain and len(images) >= LANES and images.shape[1:] == self.shapes[0] and all(map(Block.can_fuse, blocks))
        ):
            return self.blocks(images)
        lanes = to_lanes(images)
        for block in blocks:
            lanes = block.fused(lanes, len(images))
        return from_lanes(lanes, len(images))
