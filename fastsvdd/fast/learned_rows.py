"""The rows that a ``FastSVDD`` learns from, seen through its features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastsvdd.fast.features import Features
from fastsvdd.fast.moments import Moments, Whitening
from fastsvdd.inputs.rows import Rows, Selection
from fastsvdd.sphere import Scaling


@dataclass
class LearnedRows:
    rows: Rows
    scaling: Scaling
    features: Features
    device: torch.device
    chunk: int  # Rows at a time.
    kept: Tensor | None = None  # All rows' features, if they are dear to compute.

    def keep(self, advance: Callable[[int], object]) -> None:
        parts = []
        for part in self.rows.chunks(self.chunk):
            parts.append(self._hidden(part))
            advance(len(parts[-1]))
        self.kept = torch.cat(parts)

    def moments(
        self,
        index: np.ndarray | None,
        weights: Callable[[Selection], np.ndarray | None],
        advance: Callable[[int], object] = id,
    ) -> Moments:
        """Of some rows, or of all."""

        def chunks() -> Iterator[tuple[Tensor, Tensor | None]]:
            for part in self._parts(index):
                hidden, given = self._hidden(part), weights(part)
                yield hidden, None if given is None else torch.tensor(given, dtype=torch.float32, device=self.device)
                advance(len(hidden))

        return Moments.of(chunks(), self.features.width)

    def plain_distances(self, mean: Tensor) -> np.ndarray:
        """Each row's squared distance from ``mean`` among the features, unwhitened."""
        mean = mean.to(self.device, torch.float32)
        parts = ((self._hidden(part, clipped=False) - mean).square_().sum(1) for part in self._parts(None))
        return np.concatenate([np.empty(0, np.float32), *(part.numpy(force=True) for part in parts)])

    def measure(self, index: np.ndarray, whitening: Whitening) -> np.ndarray:
        """Three values for each row: its squared distance as it was learned (clipped), as it is, and its excess."""
        parts = [np.empty((3, 0))]
        for part in self._parts(index):
            values = self.rows.tensor(part, self.device)
            learned = whitening(self._hidden(part)).double().square().sum(1)
            scaled, excess = self.scaling(values)
            whole, cut = learned.clone(), (self.scaling.clip(values) != values).flatten(1).any(1)
            if cut.any():
                whole[cut] = whitening(self.features(scaled[cut])).double().square().sum(1)
            parts.append(torch.stack([learned, whole, excess]).nan_to_num(nan=torch.inf).numpy(force=True))
        return np.concatenate(parts, axis=1)

    def _parts(self, index: np.ndarray | None) -> Iterator[Selection]:
        if index is None:
            return self.rows.chunks(self.chunk)
        return (index[start : start + self.chunk] for start in range(0, len(index), self.chunk))

    @torch.no_grad()
    def _hidden(self, part: Selection, clipped: bool = True) -> Tensor:
        if self.kept is not None:
            return self.kept[part]
        values = self.rows.tensor(part, self.device)
        return self.features(self.scaling.for_training(values) if clipped else self.scaling(values)[0])
