"""The compiled module, and the threads and devices that it runs on. Only a GPU makes this import torch."""

import ctypes
import importlib
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fastsvdd

CPU = "cpu"  # Outside `ops` and `nn`, a device is its name, such as this or "cuda:0".

_TORCH_LIBRARIES = Path(getattr(find_spec("torch"), "origin", "")).parent / "lib"
# torch's OpenMP runtime on Linux, macOS and Windows. A torch that has none of its own, like conda's, links to one.
_OPENMP_LIBRARIES = ("libgomp*", "libomp.dylib", "libiomp5md.dll", "libtorch_global_deps.*")


def _share_torchs_threads() -> None:
    """Gives the module the runtime that torch uses, whether torch is imported before it, later or never."""
    if path := next((path for name in _OPENMP_LIBRARIES for path in _TORCH_LIBRARIES.glob(name)), None):
        runtime = ctypes.CDLL(str(path))
        if sys.platform == "linux":  # There torch binds to the first library of this name that anything has loaded.
            runtime = ctypes.CDLL(path.name)
        module.use_openmp(lambda name: ctypes.cast(getattr(runtime, name, 0), ctypes.c_void_p).value or 0)


module = importlib.import_module("fastsvdd._native")
_share_torchs_threads()

OWN_THREADS = ContextVar("threads", default=0)  # If set, it overrides torch's number, as in `torch_on_one_thread`.
_WORKING_GPUS: set[int] = set()


def loaded_torch() -> Any:
    """torch, or None if nothing has imported it. Until then there is no tensor, and none of its settings applies."""
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(loaded_torch(), "Tensor", ()))


def threads() -> int:
    """How many threads a native call may use: torch's number, or without torch OpenMP's."""
    return OWN_THREADS.get() or getattr(sys.modules.get("torch"), "get_num_threads", module.own_threads)()


def workers(count: int) -> Any:
    """A pool of that many threads, among which the threads of native calls are shared out."""
    from concurrent.futures import ThreadPoolExecutor  # Its import would add to the time of `load_model`.

    return ThreadPoolExecutor(count, initializer=OWN_THREADS.set, initargs=(max(1, threads() // count),))


# A forked child inherits OpenMP's record of its threads but not the threads, and would wait for them for ever.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: getattr(loaded_torch(), "set_num_threads", module.set_own_threads)(1))


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """Keeps the calling thread's torch operators on that thread. Native calls still use all.

    An operator that is shared out waits for every thread. When another program has the cores, that takes milliseconds
    however small the operator is, and a hundred such waits make a quick fit twenty times slower.
    """
    token, before = OWN_THREADS.set(threads()), module.own_threads()
    module.set_own_threads(1)
    try:
        yield
    finally:
        module.set_own_threads(before)
        OWN_THREADS.reset(token)


def on_gpu(device: Any) -> bool:
    """Whether the CUDA code serves this device."""
    return str(device).startswith("cuda")


class Scratch:
    """Memory for a CUDA call's partial results. It passes as its address, and lives as long as the call's arguments."""

    def __init__(self, device: Any) -> None:
        import torch

        self._memory = torch.empty(module.scratch_bytes, dtype=torch.uint8, device=device)

    def __index__(self) -> int:
        return self._memory.data_ptr()


def context(device: Any = CPU) -> tuple[int, int, int, Scratch | int]:
    """(threads, CUDA device, stream, scratch) for a native call, as torch has them now."""
    if str(device) == CPU:
        return threads(), -1, 0, 0
    import torch

    device = torch.device(usable_device(device))
    return 1, device.index, torch.cuda.current_stream(device).cuda_stream, Scratch(device)


def usable_device(device: Any) -> str:
    """The device's full name, or an error that says why the native code cannot run there.

    A bare "cuda" is torch's current GPU, or under torchrun the local rank's if none was set.
    """
    if device == CPU:
        return CPU
    import torch

    device = torch.device(device)
    if device.type == CPU:
        return CPU
    if device.type != "cuda":
        raise ValueError(f"fastsvdd runs on 'cpu' and 'cuda', not on {device.type!r}.")
    index = own_gpu() if device.index is None and torch.cuda.device_count() else device.index
    if obstacle := cuda_obstacle(index):
        raise RuntimeError(f"Cannot compute on {device}: {obstacle}")
    return f"cuda:{index}"


def own_gpu() -> int:
    """The index of the GPU that a bare "cuda" means."""
    import torch
    import torch.distributed as dist

    index = torch.cuda.current_device()
    if index == 0 and dist.is_available() and dist.is_initialized():
        return int(os.environ.get("LOCAL_RANK", dist.get_rank())) % torch.cuda.device_count()
    return index


def cuda_obstacle(index: int | None = None) -> str | None:
    """What keeps CUDA from running on that GPU, or on torch's current one. It is None if nothing does."""
    known = loaded_torch()
    if not (known.backends.cuda.is_built() if known else any(_TORCH_LIBRARIES.glob("*torch_cuda*"))):
        return f"torch {_torch_version()} was built without CUDA. Install a CUDA build of torch."
    if not module.has_cuda:
        return f"fastsvdd was built without CUDA, because {module.why_no_cuda}"
    import torch

    if not torch.cuda.is_available():
        return "no GPU was found. Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
    index = torch.cuda.current_device() if index is None else index
    if index not in _WORKING_GPUS:
        if problem := module.device_obstacle(index):
            return f"fastsvdd's kernels do not load on GPU {index}. {problem}"
        _WORKING_GPUS.add(index)
    return None


def _torch_version() -> str:
    from importlib.metadata import version

    return version("torch")


def info() -> dict[str, Any]:
    """The version, the instruction set in use, the threads, and whether CUDA is compiled in and can run.

    >>> import torch
    >>> info()["threads"] == torch.get_num_threads()
    True
    """
    return {
        "version": fastsvdd.__version__,
        "torch": _torch_version(),
        "instruction_set": "neon" if platform.machine() in ("aarch64", "arm64") else module.instruction_set,
        "threads": module.team_size(threads()),
        "cuda_compiled": module.has_cuda,
        "cuda_available": cuda_obstacle() is None,
        "cuda_obstacle": cuda_obstacle(),
    }
