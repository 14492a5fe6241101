"""What one call of ``fit`` learns from."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fastsvdd.data.rows import ALL, Rows, Selection, as_array, is_frame
from fastsvdd.data.schema import Schema
from fastsvdd.runtime.distributed import Group
from fastsvdd.runtime.native import is_tensor

_GOLDEN_STEP = (5**0.5 - 1) / 2
_BY_ROW: Any = dict.fromkeys(("groups", "weights", "index", "is_extra"))
_BYTES_PER_VALUE = 32  # A fit that holds all rows has about four copies of them in float64.


@dataclass(frozen=True, eq=False)
class Training:
    """This rank's finite rows, what came with them, and where to compute."""

    schema: Schema
    rows: Rows
    total: int  # The rows of all ranks.
    ranks: Group
    device: str
    seed: int  # The same on every rank.
    verbose: bool | None
    digest: int | None = None  # Of all ranks' rows: see `Rows.survey`.
    groups: np.ndarray | None = None  # A number for each row's group, counted over all ranks.
    weights: np.ndarray | None = None  # All above 0.
    index: np.ndarray | None = None  # Each row's position in X, if these are not all of its rows.
    given: int | None = None  # How many rows X had, if these are not all of them.
    is_extra: np.ndarray | None = None  # True for a row that a sample has only because its kind is rare.

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def sampler(self) -> np.random.Generator:
        """For choosing among this rank's rows."""
        return np.random.default_rng([self.seed, 1 + self.ranks.rank])

    def shared_generator(self) -> np.random.Generator:
        """A new generator whose draws are the same on every rank."""
        return np.random.default_rng([self.seed, 0])

    @property
    def positions(self) -> np.ndarray:
        """Each row's position in X."""
        return np.arange(len(self)) if self.index is None else self.index

    def subset(self, chosen: np.ndarray) -> "Training":
        """The rows at these positions. Every rank must call it."""
        own: Any = {name: part[chosen] for name in _BY_ROW if (part := getattr(self, name)) is not None}
        own.setdefault("index", chosen)
        rows, total = self.rows.subset(chosen), self.ranks.total(len(chosen))
        return replace(self, rows=rows, total=total, given=self.given or len(self), **own)

    def typical(self, chosen: np.ndarray) -> np.ndarray:
        """These positions without those of extra rows, which would make the threshold too high."""
        return chosen if self.is_extra is None else chosen[~self.is_extra[chosen]]

    def with_rows(self, rows: Rows) -> "Training":
        """Other rows, without groups. Every rank must call it."""
        self.schema.require_finite(rows)
        return replace(self, rows=rows, total=self.ranks.total(len(rows)), **_BY_ROW)

    def share_of(self, count: int) -> int:
        """This rank's part of so many rows, in proportion to its own."""
        return -(-count * len(self) // self.total)

    def spread(self, count: int) -> np.ndarray:
        """This rank's positions among ``count`` evenly spread rows, which are the same for every seed and division.

        Every rank must call it.
        """
        count = min(count, self.total)
        bounds = np.arange(count + 1) * self.total // max(1, count) - self.ranks.before(len(self))
        places = bounds[:-1] + (np.diff(bounds) * evenly_spread(np.arange(count))).astype(np.int64)
        return places[(places >= 0) & (places < len(self))]

    def pooled_sample(self, count: int) -> np.ndarray:
        """About ``count`` rows from all ranks. Every rank gets the same array."""
        return self.ranks.join(self.rows.host(self.sample_positions(count)))

    def sample_positions(self, count: int) -> Selection:
        """This rank's part of such a sample. A row of weight 2 is in it twice as often."""
        if self.weights is None:
            return ALL if count >= self.total else self.spread(count)
        ends = self.weights.cumsum()
        count = min(count, max(len(self), round(ends[-1])))
        return np.searchsorted(ends, (np.arange(count) + 0.5) * (ends[-1] / count))


def evenly_spread(numbers: np.ndarray) -> np.ndarray:
    """A fraction for each whole number. Steps of the golden ratio fill [0, 1) evenly, and follow no period in data."""
    return (numbers + 1) * _GOLDEN_STEP % 1


def require_room(owner: str, rows: int, width: int) -> None:
    """Refuses to hold more rows than the machine, or the container, has memory for."""
    memory, needed = math.inf, _BYTES_PER_VALUE * rows * width
    with suppress(AttributeError, OSError, ValueError):  # Only Linux tells both.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    if needed > memory:
        raise MemoryError(
            f"{owner} would hold all of about {rows:,} rows, which takes {needed / 1e9:.1f} GB, and there are "
            f"{memory / 1e9:.1f} GB of memory. Pass fewer rows. FastSVDD.fit and DeepSVDD.fit take any number."
        )


def read_groups(groups: Any, rows: int, ranks: Group) -> np.ndarray:
    """Numbers each row's group from 0, alike on every rank."""
    labels = as_array(groups)
    if labels.shape != (rows,) and not (is_frame(groups) and len(labels) == rows):
        raise ValueError(f"groups must have shape ({rows},), one label for each row, but has {labels.shape}.")
    if labels.dtype.kind == "O" or labels.ndim > 1:
        labels = np.array([str(label) for label in labels.tolist()], np.dtypes.StringDType())
    known = np.unique(ranks.join(np.unique(labels)))
    if len(known) < 2:
        raise ValueError("groups must have at least 2 different labels, so that one can be left out.")
    mine, codes = np.unique(labels, return_inverse=True)
    return codes if ranks.size == 1 else np.searchsorted(known, mine)[codes]


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    given = as_array(sample_weight) if is_tensor(sample_weight) else sample_weight
    weights = np.asarray(np.full(rows, given) if np.isscalar(given) else given, np.float64)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), one for each row, but has {weights.shape}.")
    if not (weights >= 0).all():
        raise ValueError(f"sample_weight is negative or NaN in row {np.argmin(weights >= 0)}.")
    if not 0 < weights.max() < 1e300 / rows:
        raise ValueError("sample_weight must have a weight above zero, and a finite sum.")
    return weights
