"""Bias-free layers that draw their first weights from a given generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import nn

SLOPE = 0.01  # Of every leaky ReLU, as in the authors' code.

Layer = TypeVar("Layer", bound=nn.Module)

_WEIGHTS_DEVICE = ContextVar("weights_device", default="cpu")


class BuiltInNetwork(nn.Module):
    """A network of ``fastsvdd.nn``."""

    def without_last_layer(self) -> nn.Module:
        raise NotImplementedError


class Stack(nn.Sequential, BuiltInNetwork):
    """Layers in a row, of which the last is linear."""

    @property
    def last_layer(self) -> nn.Linear:
        return cast(nn.Linear, self[-1])

    def mirror(self, generator: torch.Generator | None = None) -> nn.Module:
        """A new decoder, from this network's output back to its input."""
        raise NotImplementedError

    def without_last_layer(self) -> nn.Module:
        return nn.Sequential(*list(self)[:-1])


@contextmanager
def shapes_only() -> Iterator[None]:
    """Modules that are built in the block take no memory, until saved weights are assigned to them."""
    token = _WEIGHTS_DEVICE.set("meta")
    try:
        with torch.device("meta"):
            yield
    finally:
        _WEIGHTS_DEVICE.reset(token)


def unbiased(kind: type[Layer], *sizes: Any, generator: torch.Generator | None, **options: Any) -> Layer:
    """A linear or convolutional layer on the CPU, with torch's usual first weights. None is the global generator."""
    layer: Any = kind(*sizes, bias=False, device="meta", **options)
    weight = torch.empty(layer.weight.shape, dtype=torch.float32, device=_WEIGHTS_DEVICE.get())
    bound = weight.shape[1:].numel() ** -0.5
    layer.weight = nn.Parameter(weight.uniform_(-bound, bound, generator=generator))
    built: Layer = layer
    return built
