"""Handles the modules that callers bring."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastsvdd.inputs.rows import CHUNK_VALUES

Module = TypeVar("Module", bound=nn.Module)

_GLOBAL_GENERATORS = threading.RLock()


def private_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).to("cpu", torch.float32)


def with_weights(module: Module, weights: dict[str, Any]) -> Module:
    """Loads saved weights into the module, which may have been built on the meta device."""
    try:
        module.load_state_dict(weights, assign=any(value.is_meta for value in module.state_dict().values()))
    except RuntimeError as error:
        raise ValueError(f"The saved weights do not fit the module: {' '.join(str(error).split())}") from error
    return module.eval()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators, from which dropout and lazy layers draw, and puts them back afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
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
    except RuntimeError as error:
        raise ValueError(f"The module cannot take float32 rows of shape {tuple(inputs.shape[1:])}: {error}") from error
    if not isinstance(parts[0], Tensor) or sum(part.shape[0] if part.dim() else 0 for part in parts) != len(inputs):
        raise ValueError("The module must return one tensor, with a row for each row of its input.")
    return torch.cat(parts).reshape(len(inputs), -1)
