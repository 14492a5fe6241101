"""Layers for narrow convolutional networks on the CPU. csrc/cpu/convolution.h explains their layout."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fastsvdd.ops import pointers
from fastsvdd.runtime import native

LANES: int = native.module.lanes


def to_lanes(images: Tensor) -> Tensor:
    """N×C×H×W as groups×C×H×W×lanes."""
    padded = functional.pad(images.flatten(1), (0, 0, 0, -len(images) % LANES))
    return padded.view(-1, LANES, padded.shape[1]).transpose(1, 2).contiguous().view(-1, *images.shape[1:], LANES)


def from_lanes(images: Tensor, count: int) -> Tensor:
    """N×C×H×W, in torch's channels-last layout."""
    return images.permute(0, 4, 2, 3, 1).flatten(0, 1)[:count].permute(0, 3, 1, 2)


def doubled(images: Tensor) -> Tensor:
    """Repeats each pixel 2×2 times. The lanes stand in for the channels of torch's channels-last layout, in which
    both the repeat and its gradient are vectorised."""
    larger = functional.interpolate(images.flatten(0, 1).permute(0, 3, 1, 2), scale_factor=2)
    return larger.permute(0, 2, 3, 1).contiguous().unflatten(0, images.shape[:2])


def _fields(images: Tensor) -> tuple[int, ...]:
    return pointers.address(images, "images", torch.float32, (*images.shape[:4], LANES)), *images.shape[:4]


def _convolve(images: Tensor, weight: Tensor) -> Tensor:
    weight, output = weight.contiguous(), images.new_empty(len(images), len(weight), *images.shape[2:])
    address = pointers.address(weight, "weight", torch.float32, (len(weight), images.shape[1], 5, 5))
    native.module.convolve(_fields(images), address, _fields(output), native.threads())
    return output


class Convolve(torch.autograd.Function):
    """A 5×5 convolution with padding 2."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(images, weight)
        return _convolve(images, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor]:
        (images, weight), upstream = ctx.saved_tensors, upstream.contiguous()
        parts = weight.new_empty(len(images), *weight.shape)
        native.module.weight_gradient(_fields(images), _fields(upstream), parts.data_ptr(), native.threads())
        return _convolve(upstream, weight.flip(2, 3).transpose(0, 1)) if ctx.needs_input_grad[0] else None, parts.sum(0)


def channel_moments(images: Tensor, count: int) -> Tensor:
    """A row of each channel's mean, and a row of its variance."""
    moments = images.new_empty(2, images.shape[1])
    native.module.channel_moments(_fields(images), _norm_fields(moments, count, 0, 0), native.threads())
    return moments


def _norm_fields(moments: Tensor, count: int, epsilon: float, slope: float) -> tuple[float, ...]:
    return count, epsilon, slope, *(pointers.address(row, "moments", torch.float32, row.shape) for row in moments)


class Normalise(torch.autograd.Function):
    """Batch norm, a leaky ReLU and optionally 2×2 max pooling.

    The gradient takes ``moments`` to be the ``channel_moments`` of these images.
    """

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, moments: Tensor, count: int, epsilon: float, slope: float, pool: bool
    ) -> Tensor:
        groups, channels, height, width, _ = images.shape
        output = images.new_empty(groups, channels, height // (1 + pool), width // (1 + pool), LANES)
        ctx.settings = count, epsilon, slope
        norm = _norm_fields(moments, *ctx.settings)
        native.module.normalise(_fields(images), norm, _fields(output), native.threads())
        ctx.save_for_backward(images, output, moments)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (images, output, moments), upstream = ctx.saved_tensors, upstream.contiguous()
        norm, gradient = _norm_fields(moments, *ctx.settings), torch.empty_like(images)
        native.module.normalise_backward(
            _fields(images), norm, _fields(output), _fields(upstream)[0], gradient.data_ptr(), native.threads()
        )
        return gradient, None, None, None, None, None
