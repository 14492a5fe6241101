"""Convolutional networks for images and sequences."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastsvdd.nn.blocks import Blocks, Shape
from fastsvdd.nn.layers import SLOPE, Stack, unbiased


class AsImages(nn.Module):
    """N×T×C as N×C×1×T."""

    def forward(self, sequences: Tensor) -> Tensor:
        return sequences.transpose(1, 2)[:, :, None]


class AsSequences(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 0].transpose(1, 2)


class ConvolutionalNetwork(Stack):
    """Blocks, and then one dense layer."""

    def mirror(self, generator: torch.Generator | None = None) -> nn.Module:
        shapes = next(layer for layer in self if isinstance(layer, Blocks)).shapes
        outputs = self.last_layer.out_features
        return nn.Sequential(
            unbiased(nn.Linear, outputs, math.prod(shapes[-1]), generator=generator),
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
    blocks_and_dense = (
        Blocks(shapes, generator),
        unbiased(nn.Linear, math.prod(shapes[-1]), layers[-1], generator=generator),
    )
    return ConvolutionalNetwork(blocks_and_dense[0], nn.Flatten(), blocks_and_dense[1])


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
