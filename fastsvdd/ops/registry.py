"""Makes a native call a torch operator, with a short route for plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fastsvdd", "DEF")
_PLAIN = {Tensor, torch.nn.Parameter, float, int, type(None)}


def unobserved(arguments: tuple[Any, ...]) -> bool:
    """Whether the arguments hold real memory, and no compiler, tracer or transform needs to see the call."""
    if torch.compiler.is_compiling():
        return False
    for argument in arguments:
        if type(argument) not in _PLAIN:
            return False
    return not (
        arguments[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def bare_apply(function: Any) -> Callable[..., Any]:
    """``function.apply`` for ``unobserved`` calls. torch's wrappers of the two passes cost a tenth of a small loss."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def define_composite(schema: str, function: Callable[..., Any]) -> None:
    """Registers ``torch.ops.fastsvdd.<name>`` for a function that autograd and tracers can follow."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def define(
    schema: str, compute: Callable[..., Tensor], fake: Callable[..., Tensor], for_onnx: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Registers ``torch.ops.fastsvdd.<name>`` without a gradient, and returns a function that gives the same results.

    On a small batch the dispatcher costs more than the arithmetic, so that function goes round it when it can.
    ``for_onnx`` is the same work in torch's own operators.
    """
    name = _LIBRARY.define(schema)
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, compute, key)
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator = getattr(torch.ops.fastsvdd, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)

    def call(*arguments: Any) -> Tensor:
        return (compute if unobserved(arguments) else for_onnx if torch.onnx.is_in_onnx_export() else operator)(
            *arguments
        )

    return call
