"""Networks for images and sequences: the paper's convolutional blocks, through fused layers where they can be."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.nn.layers import BuiltInNetwork, unbiased
from fastsvdd.ops.bridge import unobserved
from fastsvdd.ops.convolution import LANES, ConvolveAndNormalise, from_lanes, to_lanes
from fastsvdd.runtime.array_ops import SLOPE
from fastsvdd.runtime.torch_settings import has_bfloat16

Shape = tuple[int, int, int]  # Channels, height and width.

_MOST_FUSED_PIXELS = 512 * 512  # The fused layers add up a whole image in float32, which loses digits beyond this.
_MOST_FUSED_FILTERS = 32 * 32  # With more, torch's own convolution is quicker.


class Block(nn.Module):
    """A 5×5 convolution, batch norm without affine terms, and a leaky ReLU. The last block of a decoder is ``bare``.

    It max-pools afterwards if ``gives`` is smaller than ``takes``, and repeats pixels beforehand if it is larger.
    """

    def __init__(self, takes: Shape, gives: Shape, generator: torch.Generator | None, bare: bool = False) -> None:
        super().__init__()
        self.takes, self.gives = takes, gives
        self.grows, self.pools = gives[1:] > takes[1:], gives[1:] < takes[1:]
        self.is_wide = takes[0] * gives[0] > _MOST_FUSED_FILTERS
        kernel = tuple(5 if max(sides) > 1 else 1 for sides in zip(takes[1:], gives[1:], strict=True))
        padding = tuple(size // 2 for size in kernel)
        self.convolution = unbiased(nn.Conv2d, takes[0], gives[0], kernel, padding=padding, generator=generator)
        self.norm: Any = None if bare else nn.BatchNorm2d(gives[0], eps=1e-4, affine=False, device="cpu")

    def forward(self, images: Tensor) -> Tensor:
        images = functional.interpolate(images, self.gives[1:]) if self.grows else images
        if self.is_wide and self.training and torch.is_grad_enabled() and _is_plain(images) and has_bfloat16():
            with torch.autocast("cpu", torch.bfloat16):  # Only to learn. Statistics and scores stay in float32.
                images = self.convolution(images).float()
        else:
            images = self.convolution(images)
        if self.norm is None:
            return images
        images = self.norm(images)
        images = functional.max_pool2d(images, [min(2, side) for side in self.takes[1:]]) if self.pools else images
        return functional.leaky_relu(images, SLOPE)

    def can_fuse(self) -> bool:
        weight = self.convolution.weight
        return (
            self.pools
            and min(self.takes[1:]) > 1
            and (weight.shape[2:], self.convolution.padding_mode) == ((5, 5), "zeros")
            and self.norm is not None
            and (self.norm.training or not torch.is_grad_enabled())
            and _is_plain(weight)
            and math.prod(self.takes[1:]) <= _MOST_FUSED_PIXELS
            and not self.is_wide
        )


class Blocks(nn.Module):
    def __init__(self, shapes: list[Shape], generator: torch.Generator | None, decoder: bool = False) -> None:
        super().__init__()
        self.shapes, last = shapes, len(shapes) - 2
        blocks = (Block(shapes[at], shapes[at + 1], generator, decoder and at == last) for at in range(last + 1))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, images: Tensor) -> Tensor:
        fits = _is_plain(images) and images.shape[1:] == self.shapes[0]
        if not (fits and all(map(_is_as_built, self.blocks.modules()))):
            return self.blocks(images)
        # Narrow blocks run fused. The others get the channels-last layout, in which torch pools ten times as fast.
        count = len(images)
        for is_fused, blocks in groupby(cast(list[Block], self.blocks), lambda b: count >= LANES and b.can_fuse()):
            images = to_lanes(images) if is_fused else images.to(memory_format=torch.channels_last)
            for block in blocks:
                weight = block.convolution.weight
                images = ConvolveAndNormalise.apply(images, weight, block.norm, count) if is_fused else block(images)
            images = from_lanes(images, count) if is_fused else images
        return images


def _is_as_built(layer: nn.Module) -> bool:
    """The fused route goes round the layers' own ``forward``, so it suits no layer that is hooked or replaced."""
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return False
    if type(layer) is nn.Conv2d:
        return layer.bias is None and layer.stride == layer.dilation == (1, 1)
    if type(layer) is nn.BatchNorm2d:
        return not layer.affine and layer.running_mean is not None and (layer.track_running_stats or not layer.training)
    return type(layer) in (Block, nn.Sequential)


def _is_plain(values: Tensor) -> bool:
    """Whether these are float32 values on the CPU, which no exporter or compiler is watching."""
    return unobserved((values,)) and values.is_cpu and values.dtype == torch.float32


class AsImages(nn.Module):
    """N×T×C as N×C×1×T."""

    def forward(self, sequences: Tensor) -> Tensor:
        return sequences.transpose(1, 2)[:, :, None]


class AsSequences(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 0].transpose(1, 2)


class ConvolutionalNetwork(nn.Sequential, BuiltInNetwork):
    """Blocks, and then one dense layer."""

    def mirror(self, generator: torch.Generator | None = None) -> nn.Module:
        shapes = next(layer for layer in self if isinstance(layer, Blocks)).shapes
        return nn.Sequential(
            unbiased(nn.Linear, self[-1].out_features, math.prod(shapes[-1]), generator=generator),
            nn.LeakyReLU(SLOPE),
            nn.Unflatten(1, shapes[-1]),
            Blocks(shapes[::-1], generator, decoder=True),
            AsSequences() if isinstance(self[0], AsImages) else nn.Identity(),
        )


def image_network(
    shape: Sequence[int], layers: Sequence[int] | None = None, *, generator: torch.Generator | None = None
) -> ConvolutionalNetwork:
    """For C×H×W images. ``layers`` holds each block's channels and then the output's width. Each block halves the
    sides, and by default they go on until none is above 8.

    >>> image_network((3, 50, 70))(torch.ones(2, 3, 50, 70)).shape
    torch.Size([2, 64])
    """
    channels, height, width = shape
    if layers is None:
        blocks = max(1, math.ceil(math.log2(max(height, width) / 8)))
        layers = (*(min(8 << block, 32) for block in range(blocks)), 64)
    if not len(layers) or min(*shape, *layers) < 1:
        raise ValueError(f"A network needs sizes and layers of at least 1, but got {tuple(shape)} and {layers}.")
    shapes: list[Shape] = [(channels, height, width)]
    for count in layers[:-1]:
        shapes.append((count, max(1, shapes[-1][1] // 2), max(1, shapes[-1][2] // 2)))
    return ConvolutionalNetwork(
        Blocks(shapes, generator),
        nn.Flatten(),
        unbiased(nn.Linear, math.prod(shapes[-1]), layers[-1], generator=generator),
    )


def sequence_network(
    length: int, channels: int, layers: Sequence[int] | None = None, *, generator: torch.Generator | None = None
) -> ConvolutionalNetwork:
    """For T×C sequences: ``image_network``, convolving along time alone.

    >>> sequence_network(48, 3)(torch.ones(2, 48, 3)).shape
    torch.Size([2, 64])
    """
    layers = layers or (*[32] * min(3, max(1, math.ceil(math.log2(length / 16)))), 64)
    return ConvolutionalNetwork(AsImages(), *image_network((channels, 1, length), layers, generator=generator))


def mnist_lenet(*, generator: torch.Generator | None = None) -> ConvolutionalNetwork:
    """The paper's network for 1×28×28 images: blocks of 8 and 4 channels, and 32 outputs."""
    return image_network((1, 28, 28), (8, 4, 32), generator=generator)


def cifar10_lenet(*, generator: torch.Generator | None = None) -> ConvolutionalNetwork:
    """The paper's network for 3×32×32 images: blocks of 32, 64 and 128 channels, and 128 outputs."""
    return image_network((3, 32, 32), (32, 64, 128, 128), generator=generator)
