"""Between torch and the native module: the checks of tensors, and the registration of operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
HALVES = (torch.float16, torch.bfloat16)
_HOST = torch.device("cpu")
_LIBRARY = torch.library.Library("fastsvdd", "DEF")
_PLAIN = {Tensor, torch.nn.Parameter, float, int, type(None)}


def address(
    tensor: Tensor | None, name: str, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device = _HOST
) -> int:
    """The tensor's pointer (0 for None), once it is known to be just what the native code will read or write."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, but is {tensor.dtype}.")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, but has {tuple(tensor.shape)}.")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, but is on {tensor.device}.")
    if not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError(f"{name} must be contiguous.")
    return tensor.data_ptr()


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least float32, in which sums of 16-bit values are taken."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def readable(tensor: Tensor) -> Tensor:
    """The tensor as the native code reads it: contiguous, and on the CPU in at least float32."""
    tensor = widened(tensor) if tensor.is_cpu else tensor
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def dtype_code(tensor: Tensor, name: str) -> int:
    """The native module's code for the tensor's dtype."""
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32 or float64, or half or bfloat16, but is {tensor.dtype}.")
    return DTYPES[tensor.dtype]


def row_pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices whose rows can be compared, ``readable`` and without their gradients."""
    if x.dim() != 2 or y.dim() != 2 or not x.shape[1]:
        raise ValueError(f"x and y must be matrices with columns, but have shapes {tuple(x.shape)}, {tuple(y.shape)}.")
    x, y = readable(x.detach()), readable(y.detach())
    dtype_code(x, "x")
    address(y, "y", x.dtype, (len(y), x.shape[1]), x.device)
    return x, y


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


def define(schema: str, compute: Callable[..., Tensor], plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Registers ``torch.ops.fastsvdd.<name>`` without a gradient, and returns a function that gives the same results.

    On a small batch the dispatcher costs more than the arithmetic, so that function goes round it when it can.
    ``plain`` is the same work in torch's own operators. It goes into ONNX graphs, and gives tracers the result's shape.
    """
    name = _LIBRARY.define(schema)
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, compute, key)
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator = getattr(torch.ops.fastsvdd, name).default
    torch.library.register_fake(operator, plain, lib=_LIBRARY)

    def call(*arguments: Any) -> Tensor:
        return (compute if unobserved(arguments) else plain if torch.onnx.is_in_onnx_export() else operator)(*arguments)

    return call
