"""The paper's convolutional block, and a stack of them that runs through fused layers where it can."""

import math
from itertools import groupby
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.nn.layers import SLOPE, unbiased
from fastsvdd.ops.convolution import LANES, Convolve, Normalise, channel_moments, doubled, from_lanes, to_lanes
from fastsvdd.ops.frozen import has_bfloat16
from fastsvdd.ops.registry import unobserved

Shape = tuple[int, int, int]  # Channels, height and width.

_MOST_FUSED_PIXELS = 512 * 512  # The fused layers add up a whole image in float32, which loses digits beyond this.
_MOST_FUSED_FILTERS = 32 * 32  # With more, torch's own convolution is quicker.
_MOST_SCORED_VALUES = 1 << 20  # In one layer at a time, so that the next layer finds them in the cache.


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
        images = self._convolved(functional.interpolate(images, self.gives[1:]) if self.grows else images)
        if self.norm is None:
            return images
        # Fixed statistics keep the order of the pixels, so then pooling goes first and leaves a quarter of them.
        pools_first = not self.norm.training and _is_as_built(self.norm)
        images = self.norm(self._pooled(images)) if pools_first else self._pooled(self.norm(images))
        return functional.leaky_relu(images, SLOPE)

    @property
    def is_wide(self) -> bool:
        return self.takes[0] * self.gives[0] > _MOST_FUSED_FILTERS

    def can_fuse(self) -> bool:
        weight = self.convolution.weight
        return (
            min(self.takes[1:]) > 1
            and (weight.shape[2:], self.convolution.padding_mode) == ((5, 5), "zeros")
            and (not self.grows or self.gives[1:] == (2 * self.takes[1], 2 * self.takes[2]))
            and ((self.norm or self).training or not torch.is_grad_enabled())
            and (weight.dtype, weight.is_cpu) == (torch.float32, True)
            and self.takes[1] * self.takes[2] <= _MOST_FUSED_PIXELS
            and not self.is_wide
        )

    def fused(self, images: Tensor, count: int) -> Tensor:
        images = Convolve.apply(doubled(images) if self.grows else images, self.convolution.weight)
        if (norm := self.norm) is None:
            return images
        mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
        moments = channel_moments(images, count) if norm.training else torch.stack([mean, variance])
        if norm.training:  # The running statistics move as torch's would.
            values, batches = count * images.shape[2] * images.shape[3], norm.get_buffer("num_batches_tracked").add_(1)
            share = 1 / int(batches) if norm.momentum is None else norm.momentum
            mean.lerp_(moments[0], share)
            variance.lerp_(moments[1] * (values / (values - 1)), share)
        normalised: Tensor = Normalise.apply(images, moments, count, norm.eps, SLOPE, self.pools)
        return normalised

    def _convolved(self, images: Tensor) -> Tensor:
        """A wide block learns in bfloat16 on a processor that has it. Statistics and scores stay in float32."""
        is_learning = self.training and torch.is_grad_enabled()
        if not (self.is_wide and is_learning and _is_plain(images) and has_bfloat16()):
            return cast(Tensor, self.convolution(images))
        with torch.autocast("cpu", torch.bfloat16):
            return cast(Tensor, self.convolution(images)).float()

    def _pooled(self, images: Tensor) -> Tensor:
        return functional.max_pool2d(images, [min(2, side) for side in self.takes[1:]]) if self.pools else images


class Blocks(nn.Module):
    def __init__(self, shapes: list[Shape], generator: torch.Generator | None, decoder: bool = False) -> None:
        super().__init__()
        self.shapes, last = shapes, len(shapes) - 2
        blocks = (Block(shapes[at], shapes[at + 1], generator, decoder and at == last) for at in range(last + 1))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, images: Tensor) -> Tensor:
        if not (_is_plain(images) and images.shape[1:] == self.shapes[0] and all(map(_is_as_built, self.modules()))):
            return cast(Tensor, self.blocks(images))
        if torch.is_grad_enabled() or any(layer.training for layer in self.modules()):
            return self._on_cpu(images)
        # Without batch statistics the images do not depend on each other.
        largest = max(math.prod(shape) for shape in self.shapes) * 4  # Before pooling.
        groups = max(4, _MOST_SCORED_VALUES // largest // LANES)
        return torch.cat([self._on_cpu(part) for part in images.split(groups * LANES)])

    def _on_cpu(self, images: Tensor) -> Tensor:
        """Narrow blocks run fused. The others get the channels-last layout, in which torch pools ten times as fast."""
        count = len(images)
        for is_fused, blocks in groupby(cast(list[Block], self.blocks), lambda b: count >= LANES and b.can_fuse()):
            images = to_lanes(images) if is_fused else images.to(memory_format=torch.channels_last)
            for block in blocks:
                images = block.fused(images, count) if is_fused else block(images)
            images = from_lanes(images, count) if is_fused else images
        return images


def _is_as_built(layer: nn.Module) -> bool:
    """The quick routes go round the layers' own ``forward``, so they suit no layer that is hooked or replaced."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    if type(layer) is nn.Conv2d:
        return not any(hooks) and layer.bias is None and layer.stride == layer.dilation == (1, 1)
    if type(layer) is nn.BatchNorm2d:
        return not any(hooks) and not layer.affine and layer.track_running_stats
    return type(layer) is Blocks or (type(layer) in (Block, nn.Sequential) and not any(hooks))


def _is_plain(images: Tensor) -> bool:
    """Whether these are float32 images on the CPU, which no exporter or compiler is watching."""
    return unobserved((images,)) and images.is_cpu and images.dtype == torch.float32
