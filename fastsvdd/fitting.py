"""What one call of ``fit`` works with."""

import inspect
import warnings
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch

from fastsvdd.distributed import Group
from fastsvdd.inputs.rows import Rows


@dataclass
class Fitting:
    group: Group
    device: torch.device
    seed: int  # The same on every member of the group.
    total_rows: int  # Over the whole group.

    @cached_property
    def rng(self) -> np.random.Generator:
        """For the model's own draws, such as its first weights. Every member must draw alike."""
        return np.random.default_rng([self.seed, 0])

    @cached_property
    def sampler(self) -> np.random.Generator:
        """For choosing among this member's rows."""
        return np.random.default_rng([self.seed, 1 + self.group.rank])

    def pooled_sample(self, rows: Rows, count: int) -> np.ndarray:
        """About ``count`` rows, drawn from every member in proportion to its rows. All members get the same array."""
        total = sum(self.group.gather(len(rows)))
        index = rows.sample(-(-count * len(rows) // total), self.sampler)
        return np.concatenate(self.group.gather(rows.host(index)))


def seed_from(random_state: Any) -> int:
    """A seed from an integer or a NumPy generator. None takes fresh entropy, and leaves the global generators alone."""
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    if random_state is None:
        random_state = np.random.default_rng()
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(7))
    raise ValueError(f"random_state must be None, an integer from 0 up or a NumPy generator, but is {random_state!r}.")


def warn(message: str) -> None:
    """Warns at the line that called into the package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fastsvdd."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)
