"""Layers for narrow convolutional networks on the CPU. csrc/cpu/convolution.h explains their layout."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fastsvdd.ops import bridge
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import SLOPE

LANES: int = native.module.lanes


def to_lanes(images: Tensor) -> Tensor:
    """N×C×H×W as groups×C×H×W×lanes."""
    padded = functional.pad(images.flatten(1), (0, 0, 0, -len(images) % LANES))
    return padded.view(-1, LANES, padded.shape[1]).transpose(1, 2).contiguous().view(-1, *images.shape[1:], LANES)


def from_lanes(images: Tensor, count: int) -> Tensor:
    """N×C×H×W, in torch's channels-last layout."""
    return images.permute(0, 4, 2, 3, 1).flatten(0, 1)[:count].permute(0, 3, 1, 2)


def _fields(images: Tensor) -> tuple[int, ...]:
    return bridge.address(images, "images", torch.float32, (*images.shape[:4], LANES)), *images.shape[:4]


def _convolve(images: Tensor, weight: Tensor) -> Tensor:
    weight, output = weight.contiguous(), images.new_empty(len(images), len(weight), *images.shape[2:])
    address = bridge.address(weight, "weight", torch.float32, (len(weight), images.shape[1], 5, 5))
    native.module.convolve(_fields(images), address, _fields(output), native.threads())
    return output


class ConvolveAndNormalise(torch.autograd.Function):
    """A 5×5 convolution with padding 2, a batch ``norm``, a leaky ReLU and 2×2 max pooling, of ``count`` images.

    The gradient is that of a norm in training mode.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, norm: Any, count: int) -> Tensor:
        convolved = _convolve(images, weight)
        groups, channels, height, width, _ = convolved.shape
        mean, variance = moments = images.new_empty(2, channels)
        ctx.norm = count, norm.eps, SLOPE, mean.data_ptr(), variance.data_ptr()
        if norm.training:  # The running statistics move as torch's would.
            native.module.channel_moments(_fields(convolved), ctx.norm, native.threads())
            values, batches = count * height * width, norm.num_batches_tracked.add_(1)
            share = 1 / int(batches) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean, share)
            norm.running_var.lerp_(variance * (values / (values - 1)), share)
        else:
            moments[0], moments[1] = norm.running_mean, norm.running_var
        output = images.new_empty(groups, channels, height // 2, width // 2, LANES)
        native.module.normalise(_fields(convolved), ctx.norm, _fields(output), native.threads())
        ctx.moments = moments  # `ctx.norm` points into them.
        ctx.save_for_backward(images, weight, convolved, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        (images, weight, convolved, output), upstream = ctx.saved_tensors, upstream.contiguous()
        gradient, parts = torch.empty_like(convolved), weight.new_empty(len(images), *weight.shape)
        native.module.normalise_backward(
            _fields(convolved), ctx.norm, _fields(output), upstream.data_ptr(), gradient.data_ptr(), native.threads()
        )
        native.module.weight_gradient(_fields(images), _fields(gradient), parts.data_ptr(), native.threads())
        in_images = _convolve(gradient, weight.flip(2, 3).transpose(0, 1)) if ctx.needs_input_grad[0] else None
        return in_images, parts.sum(0), None, None
