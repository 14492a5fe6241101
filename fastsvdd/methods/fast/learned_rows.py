"""The rows that a ``FastSVDD`` learns from, seen through its features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.rows import Selection
from fastsvdd.data.training import Training
from fastsvdd.methods.fast.features import Features, TableFeatures
from fastsvdd.methods.fast.moments import Moments, Whitening
from fastsvdd.ops.scatter import relu_features
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.reporting import progress
from fastsvdd.runtime.values import on_device

MOST_NATIVE_INPUTS = 512  # For a wider table, torch's product is quicker than packing the weights for each chunk.
_MOST_ROWS_AT_ONCE = 4096  # On the CPU, where their features then stay in the cache.


@dataclass(frozen=True, eq=False)
class LearnedRows:
    """A row's weight in the moments is 0 unless it is ``trusted``, and halved by every ``half_life`` of its age."""

    rows: PreparedRows
    features: Features
    half_life: float | None
    trusted: np.ndarray | None = None  # None if all are.
    ages: np.ndarray | int = 0  # How many rows have come after each. A number is the first's, and the rest count down.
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
        """The selected rows' weights, or None if all are 1."""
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

    def measure(self, index: np.ndarray, whitening: Whitening) -> np.ndarray:
        """Three values for each row: its squared distance as it was learned (clipped), as it is, and out of range."""
        parts, table = [np.empty((3, 0))], self._native_table
        packed = None if table is None else table.pack(whitening.mean, whitening.matrix, gain=0)

        def distances(scaled: Tensor, hidden: Tensor | None = None) -> Tensor:
            if packed is not None:
                return torch.from_numpy(packed.scores(scaled.numpy(), np.zeros(len(scaled))))
            return whitening(self._features(scaled) if hidden is None else hidden).double().square().sum(1)

        for part in self._parts(index):
            clipped, (scaled, out_of_range) = self.rows.inputs(part), self.rows.as_scored(part)
            learned = distances(clipped, None if self.hidden is None else self.hidden[part])
            whole, cut = learned.clone(), (clipped != scaled).flatten(1).any(1)
            if cut.any():
                whole[cut] = distances(scaled[cut])
            parts.append(torch.stack([learned, whole, out_of_range]).nan_to_num(nan=torch.inf).numpy(force=True))
        return np.concatenate(parts, axis=1)

    @cached_property
    def _native_table(self) -> TableFeatures | None:
        is_narrow = self.rows.device == CPU and self.training.rows.width <= MOST_NATIVE_INPUTS
        return self.features if is_narrow and isinstance(self.features, TableFeatures) else None

    @cached_property
    def _features(self) -> Callable[[Tensor], Tensor]:
        if self._native_table is not None:
            return partial(relu_features, units=self._native_table.weight)
        return on_device(self.features, self.rows.device)

    def _parts(self, index: np.ndarray | None) -> Iterator[Selection]:
        size = min(self.features.rows_at_once(self.training.rows.width), _MOST_ROWS_AT_ONCE)
        if self.rows.device != CPU:  # It takes more rows to fill a card. A network's layers take more memory.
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
