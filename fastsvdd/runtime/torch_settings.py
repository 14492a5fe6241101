"""Overrides those of torch's process-wide settings that would change a result, for the length of a block."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

_LOCK = threading.Lock()
_USERS: Counter[tuple[int, str]] = Counter()
_ORIGINALS: dict[tuple[int, str], Any] = {}


@contextmanager
def overriding(owner: Any, name: str, value: Any, harmless: Any = None) -> Iterator[None]:
    """Sets ``owner.name`` unless it is ``harmless``. Of several threads, the last to leave puts it back."""
    key = id(owner), name
    with _LOCK:
        if not _USERS[key] and (original := getattr(owner, name)) not in (value, harmless):
            _ORIGINALS[key] = original
            setattr(owner, name, value)
        _USERS[key] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[key] -= 1
            if not _USERS[key] and key in _ORIGINALS:
                setattr(owner, name, _ORIGINALS.pop(key))


def cpu_by_default() -> AbstractContextManager[Any]:
    """Makes new tensors on the CPU unless a device is named, whatever ``torch.set_default_device`` was told."""
    # A default device is a function mode, and entering one slows every torch call in the block.
    return torch.device("cpu") if torch._C._len_torch_function_stack() else nullcontext()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 arithmetic in float32. Autocast, TF32 and the like would move scores by far more than their margin."""
    backends: Any = torch.backends
    on_gpu = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    with ExitStack() as stack:
        for operation in on_gpu if device.type == "cuda" else (backends.mkldnn.matmul,):
            stack.enter_context(overriding(operation, "fp32_precision", "ieee", harmless="none"))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
