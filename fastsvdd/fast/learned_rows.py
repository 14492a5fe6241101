"""The rows that a ``FastSVDD`` learns from, seen through its features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastsvdd.fast.features import Features, TableFeatures
from fastsvdd.fast.moments import Factor, Moments
from fastsvdd.inputs.rows import Selection
from fastsvdd.inputs.training import Training
from fastsvdd.preparation.prepared import PreparedRows
from fastsvdd.runtime.progress import progress
from fastsvdd.runtime.values import on_device

_MOST_ROWS_AT_ONCE = 4096  # On the CPU, where their features then stay in the cache.


@dataclass(frozen=True, eq=False)
class LearnedRows:
    """A row's weight in the moments is 0 unless it is ``trusted``, and halved by every ``half_life`` of its age."""

    rows: PreparedRows
    features: Features
    half_life: float | None
    trusted: np.ndarray | None = None  # None if all are.
    ages: np.ndarray | int = 0  # How many rows follow each row, or only the first if they are consecutive.
    hidden: Tensor | None = None  # All rows' features, if they are dear to compute.

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def training(self) -> Training:
        return self.rows.training

    def with_features_stored(self) -> "LearnedRows":
        parts = []
        with progress("embedding", len(self), self.training.verbose) as advance:
            for part in self._parts(None):
                parts.append(self._hidden(part))
                advance(len(parts[-1]))
        return replace(self, hidden=torch.cat(parts))

    def weights(self, part: Selection) -> np.ndarray | None:
        """None if all are 1."""
        trusted = None if self.trusted is None else self.trusted[part]
        if self.half_life is None:
            return trusted
        index = np.arange(*part.indices(len(self))) if isinstance(part, slice) else part
        ages = self.ages[index] if isinstance(self.ages, np.ndarray) else self.ages - index
        return 0.5 ** (ages / self.half_life) * (1 if trusted is None else trusted)

    def moments(self, index: np.ndarray | None = None) -> Moments:
        """The moments of some of this rank's rows, or of all."""

        def chunks() -> Iterator[tuple[Tensor, Tensor | None]]:
            with progress("fitting", len(self), self.training.verbose if index is None else False) as advance:
                for part in self._parts(index):
                    hidden, given = self._hidden(part), self.weights(part)
                    yield hidden, None if given is None else torch.tensor(given, dtype=torch.float32).to(hidden.device)
                    advance(len(hidden))

        return Moments.of(chunks(), self.features.width)

    def plain_center(self) -> Tensor:
        """The mean of a sample's ``_plain_points``, over all ranks."""
        ranks, sample = self.training.ranks, self.training.spread(2048)
        sums = [self._plain_points(part, self.rows.inputs).sum(0).cpu() for part in self._parts(sample)]
        return (torch.stack(ranks.total(sums)).sum(0) / ranks.total(len(sample))).to(self.rows.device)

    def plain_distances(self, center: Tensor) -> np.ndarray:
        """Each row's squared distance from ``center``, without the whitening that lets a model learn its outliers."""
        points = (self._plain_points(part, lambda part: self.rows.as_scored(part)[0]) for part in self._parts(None))
        distances = [(each - center).square().sum(1).numpy(force=True) for each in points]
        return np.concatenate([np.empty(0, np.float32), *distances])

    def measure(self, index: np.ndarray, factor: Factor) -> np.ndarray:
        """Three values for each row: its squared distance as it was learned (clipped), as it is, and its excess."""
        parts = [np.empty((3, 0))]
        for part in self._parts(index):
            clipped, (scaled, excess) = self.rows.inputs(part), self.rows.as_scored(part)
            learned = factor.distances(self._features(clipped) if self.hidden is None else self.hidden[part])
            whole, cut = learned.clone(), (clipped != scaled).flatten(1).any(1)
            if cut.any():
                whole[cut] = factor.distances(self._features(scaled[cut]))
            parts.append(torch.stack([learned, whole, excess]).nan_to_num(nan=torch.inf).numpy(force=True))
        return np.concatenate(parts, axis=1)

    @cached_property
    def _features(self) -> torch.nn.Module:
        return on_device(self.features, self.rows.device)

    def _parts(self, index: np.ndarray | None) -> Iterator[Selection]:
        size = min(self.features.rows_at_once(self.training.rows.width), _MOST_ROWS_AT_ONCE)
        if self.rows.device.type == "cuda":  # It takes more rows to fill a card. A network's layers take more memory.
            size *= 32 if len(self.training.rows.shape) == 2 else 8
        if index is None:
            return self.training.rows.chunks(size)
        return (index[start : start + size] for start in range(0, len(index), size))

    def _hidden(self, part: Selection) -> Tensor:
        return self._features(self.rows.inputs(part)) if self.hidden is None else self.hidden[part]

    def _plain_points(self, part: Selection, read: Callable[[Selection], Tensor]) -> Tensor:
        """A table's scaled columns without their ranks, and for any other input its features."""
        if isinstance(self.features, TableFeatures):
            return read(part)[:, : self.rows.preparation.encoded_shape[0]]
        return self._features(read(part)) if self.hidden is None else self.hidden[part]
