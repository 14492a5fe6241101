"""The compiled module, and the checks that every pointer passes on its way there."""

import importlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import fastsvdd

# After torch, so that the module binds to the OpenMP runtime that torch has loaded and no second one starts.
module = importlib.import_module("fastsvdd._native")

# A forked child inherits OpenMP's record of its threads but not the threads, and would wait for them for ever.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
HALVES = (torch.float16, torch.bfloat16)
CPU = torch.device("cpu")
_OWN_THREADS = ContextVar("threads", default=0)  # Those that torch had, inside `torch_on_one_thread`.

_WORKING_GPUS: set[int] = set()


def address(
    tensor: Tensor | None, name: str, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device = CPU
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


def dtype_code(tensor: Tensor, name: str) -> int:
    """The native module's code for the tensor's dtype."""
    if tensor.dtype not in DTYPES or (tensor.dtype in HALVES and not on_gpu(tensor.device)):
        raise TypeError(f"{name} must be float32 or float64 (on CUDA also half or bfloat16), but is {tensor.dtype}.")
    return DTYPES[tensor.dtype]


def row_pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices whose rows can be compared, contiguous and without their gradients."""
    if x.dim() != 2 or y.dim() != 2 or not x.shape[1]:
        raise ValueError(f"x and y must be matrices with columns, but have shapes {tuple(x.shape)}, {tuple(y.shape)}.")
    x, y = x.detach().contiguous(), y.detach().contiguous()
    dtype_code(x, "x")
    address(y, "y", x.dtype, (len(y), x.shape[1]), x.device)
    return x, y


def on_gpu(device: torch.device) -> bool:
    """Whether the CUDA code serves this device."""
    return device.type == "cuda"


class Scratch:
    """Memory for a CUDA call's partial results. It passes as its address, and lives as long as the call's arguments."""

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(module.scratch_bytes, dtype=torch.uint8, device=device)

    def __index__(self) -> int:
        return self._memory.data_ptr()


def threads() -> int:
    """How many threads a native call may use."""
    return _OWN_THREADS.get() or torch.get_num_threads()


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """Keeps the calling thread's torch operators on that thread. Native calls still use all.

    An operator that is shared out waits for every thread. When another program has the cores, that takes milliseconds
    however small the operator is, and a hundred such waits make a quick fit twenty times slower.
    """
    before, token = torch.get_num_threads(), _OWN_THREADS.set(threads())
    module.set_own_threads(1)
    try:
        yield
    finally:
        module.set_own_threads(before)
        _OWN_THREADS.reset(token)


def context(device: torch.device = CPU) -> tuple[int, int, int, Scratch | int]:
    """(threads, CUDA device, stream, scratch) for a native call, as torch has them now."""
    if device == CPU:
        return threads(), -1, 0, 0
    require_device(device)
    return 1, device.index, torch.cuda.current_stream(device).cuda_stream, Scratch(device)


def cuda_obstacle(index: int | None = None) -> str | None:
    """What keeps CUDA from running on that GPU, or on torch's current one. It is None if nothing does."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    if not module.has_cuda:
        return f"fastsvdd was built without CUDA, because {module.why_no_cuda}"
    if not torch.cuda.is_available():
        return "no GPU was found. Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
    index = torch.cuda.current_device() if index is None else index
    if index not in _WORKING_GPUS:
        if problem := module.device_obstacle(index):
            return f"fastsvdd's kernels do not load on GPU {index}. {problem}"
        _WORKING_GPUS.add(index)
    return None


def require_device(device: torch.device) -> None:
    """Raises an error that says what is missing, unless the native code can run on the device."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"fastsvdd runs on 'cpu' and 'cuda', not on {device.type!r}.")
    if device.type == "cuda" and (obstacle := cuda_obstacle(device.index)):
        raise RuntimeError(f"Cannot compute on {device}: {obstacle}")


def info() -> dict[str, Any]:
    """The version, the instruction set in use, the threads, and whether CUDA is compiled in and can run.

    >>> info()["threads"] == torch.get_num_threads()
    True
    """
    return {
        "version": fastsvdd.__version__,
        "torch": str(torch.__version__),
        "instruction_set": "neon" if platform.machine() in ("aarch64", "arm64") else module.instruction_set,
        "threads": torch.get_num_threads(),
        "cuda_compiled": module.has_cuda,
        "cuda_available": cuda_obstacle() is None,
        "cuda_obstacle": cuda_obstacle(),
    }
