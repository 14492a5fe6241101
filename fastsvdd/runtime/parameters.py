"""Checks of detectors' parameters, with errors that name them."""

import math
import secrets
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastsvdd.runtime.native import loaded_torch


def require_number(name: str, value: Any, low: float, high: float = math.inf, ends: str = "()") -> None:
    """Requires a number between ``low`` and ``high``. In ``ends``, a square bracket includes that end."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number == low and ends[0] == "[") or (number == high and ends[1] == "]"):
            return
    raise ValueError(f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}, but is {value!r}.")


def require_integer(name: str, value: Any, low: int, high: float = math.inf) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {bounds}, but is {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")


def seed_from(random_state: Any) -> int:
    """A seed from an integer or a NumPy generator. None takes fresh entropy, and leaves the global generators alone."""
    if random_state is None:
        return secrets.randbits(56)
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(7))
    raise ValueError(f"random_state must be None, an integer from 0 up or a NumPy generator, but is {random_state!r}.")


def is_module(value: Any) -> bool:
    return (torch := loaded_torch()) and isinstance(value, torch.nn.Module)


def require_module(name: str, value: Any) -> None:
    if not is_module(value):
        raise TypeError(f"{name} must be an instance of torch.nn.Module, but is {value!r}.")
