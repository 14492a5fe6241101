"""The rows that a ``FastSVDD`` learns from, seen through its features, and the last layer that their moments give."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.rows import Selection
from fastsvdd.data.training import Training
from fastsvdd.methods.fast.scorer import FastSphere, Moments
from fastsvdd.nn.features import Features, TableFeatures
from fastsvdd.ops.scatter import ROWS_SUMMED, inverse_cholesky, mean_and_scatter
from fastsvdd.runtime.array_ops import CHUNK_VALUES, LARGEST_VALUE
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.reporting import progress
from fastsvdd.runtime.values import on_device

_ENOUGH_ROWS = 1 << 18  # For the moments. More would move most scores by under 1%.
_FREEDOM = 0.3  # The degrees of freedom that `blurred` leaves for each row.
ROWS_PER_FEATURE = 1.1  # With more rows than this, the scatter spans all that the features can.


@dataclass(frozen=True, eq=False)
class LearnedRows:
    """Prepared rows, each with its weight in the moments. A row that is set aside weighs 0."""

    rows: PreparedRows
    features: Features
    weights: np.ndarray
    hidden: Tensor | None = None  # All rows' features, if they are dear to compute.

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def training(self) -> Training:
        return self.rows.training

    def with_features_stored(self) -> "LearnedRows":
        return replace(self, hidden=torch.cat([self._hidden(part) for part in self._parts(None, "embedding")]))

    def moments(self, index: np.ndarray | None = None) -> Moments:
        """The moments of some of this rank's rows, or of all. Every rank must ask for all first."""
        task = "fitting" if index is None else ""
        if self._share < 1:
            index = self._sample if index is None else np.intersect1d(index, self._sample)
        chunks = ((self._hidden(part), self.weights[part] / self._share) for part in self._parts(index, task))
        return Moments(*mean_and_scatter(chunks, self.features.width))

    def plain_distances(self) -> np.ndarray:
        """Each row's squared distance from a sample's mean, without the whitening that lets a model learn outliers."""
        ranks, sample = self.training.ranks, self.training.spread(2048)
        sums = [self._plain_points(part, self.rows.inputs).sum(0).cpu() for part in self._parts(sample)]
        center = (torch.stack(ranks.total(sums)).sum(0) / ranks.total(len(sample))).to(self.rows.device)
        points = (self._plain_points(part, lambda part: self.rows.as_scored(part)[0]) for part in self._parts(None))
        return np.concatenate([[], *((each - center).square().sum(1).numpy(force=True) for each in points)])

    def measure(self, index: np.ndarray, sphere: FastSphere) -> np.ndarray:
        """Three values for each row: its squared distance as it was learned (clipped), as it is, and out of range."""
        parts = [np.empty((3, 0))]

        def distances(scaled: Tensor, hidden: Tensor | None = None) -> Tensor:
            if self.rows.device == CPU and isinstance(self.features, TableFeatures):
                return torch.from_numpy(sphere.scores(scaled.numpy(), np.zeros(len(scaled))))
            mapping = sphere.module_on(self.rows.device).mapping
            return (mapping(scaled) if hidden is None else mapping.whiten(hidden)).double().square().sum(1)

        for part in self._parts(index):
            clipped, (scaled, out_of_range) = self.rows.inputs(part), self.rows.as_scored(part)
            learned = distances(clipped, None if self.hidden is None else self.hidden[part])
            whole, cut = learned.clone(), (clipped != scaled).flatten(1).any(1)
            if cut.any():
                whole[cut] = distances(scaled[cut])
            parts.append(torch.stack([learned, whole, out_of_range]).nan_to_num(nan=torch.inf).numpy(force=True))
        return np.concatenate(parts, axis=1)

    def compared(self, count: int, sphere: FastSphere) -> tuple[np.ndarray, np.ndarray]:
        """For ``count`` rows of all ranks: what ``KnownAnomalies`` sees of them, and their scores' logarithms."""
        ranks, index = self.training.ranks, self.training.spread(count)
        read = self._hidden if sphere.centers is None else self.rows.inputs
        seen = ranks.total([read(part).numpy(force=True) for part in self._parts(index)])
        distances = self.measure(index, sphere)[0]
        distances *= sphere.moments.growth_if_left_out(distances, self.weights[index])
        return np.concatenate(seen), np.log(ranks.join(distances).clip(1 / LARGEST_VALUE, LARGEST_VALUE))

    @cached_property
    def _share(self) -> float:
        """The share of the rows that stands for all of them in the moments.

        A kind of row scores about 1 / its frequency or more. So one that such a sample misses is flagged either way.
        """
        return _ENOUGH_ROWS / max(_ENOUGH_ROWS, self.training.ranks.total(self.weights.sum()))

    @cached_property
    def _sample(self) -> np.ndarray:
        return self.training.spread(round(self._share * self.training.total))

    @cached_property
    def _features(self) -> Callable[[Tensor], Tensor]:
        if self.rows.device == CPU and isinstance(self.features, TableFeatures):
            return self.features.packed()
        return on_device(self.features, self.rows.device)

    def _parts(self, index: np.ndarray | None, task: str = "") -> Iterator[Selection]:
        """Chunks of the rows at ``index``, or of all rows, with a progress bar if that ``task`` has a name."""
        rows = self.training.rows
        size = min(self.features.most_rows, max(1, 4 * CHUNK_VALUES // rows.width), ROWS_SUMMED)
        if self.rows.device != CPU:  # It takes more rows to fill a card. A network's layers take more memory.
            size *= 32 if len(rows.shape) == 2 else 8
        rows = rows if index is None else rows.subset(index)
        with progress(task, len(rows), self.training.verbose if task else False) as advance:
            for part in rows.chunks(size):
                yield part if index is None else index[part]
                advance(part.stop - part.start)

    def _hidden(self, part: Selection) -> Tensor:
        return self._features(self.rows.inputs(part)) if self.hidden is None else self.hidden[part]

    def _plain_points(self, part: Selection, read: Callable[[Selection], Tensor]) -> Tensor:
        """A table's scaled columns without their ranks, and for any other input its features."""
        if isinstance(self.features, TableFeatures):
            return read(part)[:, : self.rows.preparation.encoded_shape[0]]
        return self._features(read(part)) if self.hidden is None else self.hidden[part]


def solved(sphere: FastSphere, moments: Moments, ridge: float, device: str) -> FastSphere:
    """The sphere with the last layer for these moments. ``ridge`` is a share of the features' mean variance."""
    covariance = torch.from_numpy(moments.scatter).to(device) / moments.weight
    matrix = inverse_cholesky(covariance, _added_variance(moments, ridge), torch.float32)
    return replace(sphere, moments=moments, whitening=matrix.numpy(force=True))


def blurred(moments: Moments, rows: int, ridge: float, seed: int) -> tuple[Moments, Moments]:
    """Moments of so few distinct rows that the model would learn them by heart, made coarser.

    With fewer rows than features, the rows are the only points whose features lie in the span of the scatter, so
    anyone could find them from a model file. The first result has enough added to every variance to limit the
    degrees of freedom, Σ λᵢ/(λᵢ + added). The second, which is the one to keep, also has only the strongest
    directions, fewer than half as many as the rows. All other directions share what is left evenly.
    """
    scatter, width = torch.from_numpy(moments.scatter), len(moments.mean)
    freedom = _FREEDOM * rows
    count, generator = min(rows - 1, width) // 2, torch.Generator().manual_seed(seed)
    basis, rough = torch.randn(width, count, generator=generator, dtype=torch.float32), scatter.float()
    for _ in range(2):  # Each product turns the basis further toward the strongest directions.
        basis = torch.linalg.qr(rough @ basis).Q
    basis = basis.double()
    within = basis.T @ scatter @ basis
    variances = torch.linalg.eigvalsh(within).numpy().clip(0)
    rest = max(0, moments.scatter.trace() - variances.sum())

    usual = _added_variance(moments, ridge) * moments.weight
    # In steps of a tenth, up to far above any variance, even without a ridge.
    candidates = _added_variance(moments, max(ridge, 1e-6)) * moments.weight * np.geomspace(1, 1e10, 250)
    degrees = (variances / (variances + candidates[:, None])).sum(axis=1) + rest / (2 * rest / rows + candidates)
    added, even = candidates[np.argmax(degrees <= freedom)] - usual, rest / (width - count)
    within.diagonal().sub_(even)
    whole, kept = scatter.clone(), basis @ within @ basis.T
    whole.diagonal().add_(added)
    kept.diagonal().add_(added + even)
    return replace(moments, scatter=whole.numpy()), replace(moments, scatter=kept.numpy())


def _added_variance(moments: Moments, ridge: float) -> float:
    """The ridge as a variance. Its floor keeps float32's rounding of constant features from being blown up."""
    if not math.isfinite(moments.variance):
        raise ValueError("X's values are too large: their features' squares overflow. Standardise them.")
    return max(ridge * moments.variance, 1e-8 * float(np.square(moments.mean).mean()), 1e-12)
