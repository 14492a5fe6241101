"""The checks that every tensor passes before the native code gets its pointer."""

import torch
from torch import Tensor

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
HALVES = (torch.float16, torch.bfloat16)
_HOST = torch.device("cpu")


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


def readable(tensor: Tensor) -> Tensor:
    """The tensor as the native code reads it: contiguous, and on the CPU in at least float32."""
    if tensor.dtype in HALVES and tensor.is_cpu:
        tensor = tensor.float()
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
