"""The base of the immutable values that make up a fitted model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

import numpy as np

from fastsvdd.runtime.native import CPU, loaded_torch

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")
Module = TypeVar("Module", bound="nn.Module")


@dataclass(frozen=True, eq=False)
class Value:
    """Its fields never change, so whatever is derived from them, such as a packed native copy, can be kept for good.

    Derived things are not pickled.
    """

    def once(self, key: Any, build: Callable[[], T]) -> T:
        """Returns what ``build`` returned the first time that this key was asked for."""
        if key not in self._derived:
            with torch_defaults():  # `explain` differentiates through it.
                self._derived[key] = build()
        derived: T = self._derived[key]
        return derived

    def module(self) -> nn.Module:
        """This value's work as a differentiable torch module on the CPU: for ``explain``, ONNX and the GPU."""
        raise NotImplementedError

    def module_on(self, device: Any) -> Any:
        return self.once(str(device), lambda: on_device(self.module(), str(device)))

    @cached_property
    def _derived(self) -> dict[Any, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def state(self) -> dict[str, Any]:
        """What a model file holds of this value: by default its fields, and the states of those that are values."""
        return {name: part.state() if isinstance(part, Value) else part for name, part in self.__getstate__().items()}

    @classmethod
    def from_state(cls, state: dict[str, Any], **given: Any) -> Self:
        """The way back from ``state``, by the types of the fields that are not ``given``. None leaves the default.

        It checks no shapes. Native code checks its own arguments, and ``read_model`` tries the parts together.
        """
        for field in fields(cls):
            if field.name not in given and state.get(field.name) is not None:
                kind: Any = (get_args(field.type) or [field.type])[0]
                restore = np.asarray if kind is np.ndarray else getattr(kind, "from_state", kind)
                given[field.name] = restore(state[field.name])
        return cls(**given)


def on_device(module: Module, device: str) -> Module:
    """The module itself on the CPU, and otherwise a copy on the device."""
    return module.eval() if device == CPU else copy.deepcopy(module).to(device).eval()


def read_only(values: Any) -> Any:
    """A view through which a caller cannot change a model's array, or a copy of a sparse matrix."""
    if not isinstance(values, np.ndarray):
        return values.copy()
    view = values.view()
    view.flags.writeable = False
    return view


def cpu_by_default() -> AbstractContextManager[Any]:
    """Makes new tensors on the CPU unless a device is named, whatever ``torch.set_default_device`` was told."""
    # A default device is a function mode, and entering one slows every torch call in the block.
    torch = loaded_torch()
    return torch.device(CPU) if torch and torch._C._len_torch_function_stack() else nullcontext()


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Undoes a caller's default device, ``torch.no_grad`` and ``torch.inference_mode``."""
    torch = loaded_torch()
    with torch.inference_mode(False) if torch else nullcontext(), cpu_by_default():  # This turns gradients on too.
        yield
