"""Runs torch modules, a caller's too, whatever torch's process-wide settings and generators are."""

import copy
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES
from fastsvdd.runtime.native import CPU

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


class _CudaPrecision:
    """All of torch's flags for TF32, as one setting.

    There is an older kind of flag and a newer one. Reading an older flag raises if the newer ones disagree with
    it, and a caller's network may do that. So both kinds are set, the older first, because they overwrite the newer.
    """

    FULL = "highest", False, ("ieee",) * 5

    @property
    def flags(self) -> tuple[str | None, bool | None, tuple[str, ...]]:
        """An older flag is None if it cannot be read. It is then left alone."""
        products = convolutions = None
        with suppress(RuntimeError):
            products = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            convolutions = torch.backends.cudnn.allow_tf32
        return products, convolutions, tuple(owner.fp32_precision for owner in self._owners())

    @flags.setter
    def flags(self, wanted: tuple[Any, ...]) -> None:
        products, convolutions, _ = self.flags
        if None not in (products, wanted[0]):
            torch.set_float32_matmul_precision(wanted[0])
        if None not in (convolutions, wanted[1]):
            torch.backends.cudnn.allow_tf32 = wanted[1]
        for owner, precision in zip(self._owners(), wanted[2], strict=True):
            owner.fp32_precision = precision

    @staticmethod
    def _owners() -> tuple[Any, ...]:
        backends: Any = torch.backends
        return backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul


_CUDA_PRECISION = _CudaPrecision()


@contextmanager
def full_precision(device: Any) -> Iterator[None]:
    """Float32 arithmetic in float32. Autocast, TF32 and the like would move scores by far more than their margin."""
    backends: Any = torch.backends
    kind = torch.device(device).type
    if kind == "cuda":
        flags = overriding(_CUDA_PRECISION, "flags", _CudaPrecision.FULL)
    else:
        flags = overriding(backends.mkldnn.matmul, "fp32_precision", "ieee", harmless="none")
    with flags, torch.autocast(kind, enabled=False):
        yield


Module = TypeVar("Module", bound=nn.Module)

_GLOBAL_GENERATORS = threading.RLock()


def private_copy(module: nn.Module) -> nn.Module:
    """A caller's module for float32 rows. Its embeddings take token ids in that form too."""
    module = copy.deepcopy(module).to("cpu", torch.float32)
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.register_forward_pre_hook(_with_whole_ids)
    return module


def _with_whole_ids(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs and (inputs[0].long(), *inputs[1:])


def as_tensors(weights: dict[str, Any]) -> dict[str, Tensor]:
    """A model file's arrays, without copying them."""
    return {name: torch.as_tensor(weight) for name, weight in weights.items()}


def with_weights(module: Module, weights: dict[str, Any]) -> Module:
    """Loads saved weights into the module, which may have been built on the meta device."""
    try:
        module.load_state_dict(as_tensors(weights), assign=any(value.is_meta for value in module.state_dict().values()))
    except RuntimeError as error:
        raise ValueError(f"The saved weights do not fit the module: {' '.join(str(error).split())}") from error
    return module.eval()


@contextmanager
def seeded(seed: int, device: str) -> Iterator[None]:
    """Seeds torch's global generators, from which dropout and lazy layers draw, and puts them back afterwards."""
    gpus = [] if device == CPU else [torch.device(device).index]
    with _GLOBAL_GENERATORS, torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


def outputs_of(module: nn.Module, inputs: Tensor) -> Tensor:
    """The module's outputs as a matrix, computed a chunk at a time and without gradients."""
    try:
        with torch.no_grad():
            parts = [module(chunk) for chunk in inputs.split(max(1, CHUNK_VALUES // inputs[0].numel()))]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"The module cannot take float32 rows of shape {tuple(inputs.shape[1:])}: {error}") from error
    if not isinstance(parts[0], Tensor) or sum(part.shape[0] if part.dim() else 0 for part in parts) != len(inputs):
        raise ValueError("The module must return one tensor, with a row for each row of its input.")
    return torch.cat(parts).reshape(len(inputs), -1)


def has_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 in hardware. A lower FASTSVDD_ISA turns that off."""
    return native.module.instruction_set == "avx512" and bool(torch.cpu._is_avx512_bf16_supported())
