"""The base of the immutable values that make up a fitted model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from fastsvdd.ops.native import CPU
from fastsvdd.runtime.torch_settings import cpu_by_default

T = TypeVar("T")
Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True, eq=False)
class Value:
    """Its fields never change, so whatever is derived from them, such as a packed native copy, can be kept for good.

    Derived things are not pickled.
    """

    def once(self, key: Any, build: Callable[[], T]) -> T:
        """Returns what ``build`` returned the first time that this key was asked for."""
        if key not in self._derived:
            with torch.inference_mode(False), cpu_by_default():  # `explain` differentiates through it.
                self._derived[key] = build()
        derived: T = self._derived[key]
        return derived

    def module(self) -> nn.Module:
        """This value's work as a differentiable torch module on the CPU: for ``explain``, ONNX and the GPU."""
        raise NotImplementedError

    def module_on(self, device: torch.device) -> Any:
        return self.once(device, lambda: on_device(self.module(), device))

    @cached_property
    def _derived(self) -> dict[Any, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def state(self) -> dict[str, Any]:
        """What a model file holds of this value: by default its fields, and the states of those that are values."""
        return {name: part.state() if isinstance(part, Value) else part for name, part in self.__getstate__().items()}


class Constants(nn.Module):
    """A module whose buffers are a value's arrays, under the same names."""

    def __init__(self, value: Value) -> None:
        super().__init__()
        for field in fields(value):
            if isinstance(array := getattr(value, field.name), np.ndarray):
                self.register_buffer(field.name, torch.tensor(array))

    def __getattr__(self, name: str) -> Any:  # Only for its annotation: the buffers have no declarations.
        return super().__getattr__(name)


def on_device(module: Module, device: torch.device) -> Module:
    """The module itself on the CPU, and otherwise a copy on the device."""
    return module.eval() if device == CPU else copy.deepcopy(module).to(device).eval()


def read_only(values: Any) -> Any:
    """A view through which a caller cannot change a model's array, or a copy of a sparse matrix."""
    if not isinstance(values, np.ndarray):
        return values.copy()
    view = values.view()
    view.flags.writeable = False
    return view
