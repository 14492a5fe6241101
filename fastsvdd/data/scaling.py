"""Scales a table for a network, and measures how far each row lies outside the training range."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np

from fastsvdd.data.columns import INDICATOR_SCALE, Columns
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import LARGEST_SCALED, TableScaler, curve_parts
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

_VECTORS = ("mean", "inverse_scale", "low", "high", "inverse_unit", "clip_low", "clip_high")
_OF_AN_INDICATOR = (0, INDICATOR_SCALE, -np.inf, np.inf, 1, -np.inf, np.inf)
_OF_THE_SURPRISE = (0, 0, 0, 0, 1, -np.inf, np.inf)  # The network does not see it, and all of it is out of range.
_MOST_OFFSET = 2**22  # So many deviations from 0, float32 rounds a value by up to a quarter of a deviation.
_MOST_RANKED = 256  # Wider tables are embeddings or pixels, for which copies would only double the time.


@dataclass(frozen=True, eq=False)
class TableScaling(Value):
    """A scaled row is the standardised columns in float32 and in ``order``, and then copies through ``curves``.

    Its ``out_of_range`` is log(1 + its distance outside the range from ``low`` to ``high``). The vectors are those of
    ``Columns``. csrc/cpu/table_scaler.h is the native form of ``TableModule``.
    """

    mean: np.ndarray
    inverse_scale: np.ndarray  # 0 for a constant column, which only the range check watches.
    low: np.ndarray
    high: np.ndarray
    inverse_unit: np.ndarray
    clip_low: np.ndarray
    clip_high: np.ndarray
    order: np.ndarray  # The vectors above are in the order of the input, and the scaled row is in this one.
    ranked: np.ndarray  # The places in the scaled row of the columns that have a copy.
    curves: np.ndarray

    @classmethod
    def of(cls, columns: Columns, indicators: int = 0, standardize: bool = True) -> "TableScaling":
        """The scaling of these numeric columns, followed by the ``indicators`` of an ``Encoding``."""
        inverse = np.divide(1, columns.deviation, out=np.zeros_like(columns.mean), where=columns.deviation > 0)
        standard = (columns.mean, inverse) if standardize else (np.zeros_like(inverse), np.ones_like(inverse))
        vectors = np.array(
            [*standard, columns.low, columns.high, 1 / columns.unit, columns.clip_low, columns.clip_high]
        )
        if indicators:
            indicator = _OF_AN_INDICATOR if standardize else (0, 1, *_OF_AN_INDICATOR[2:])
            vectors = np.column_stack([vectors, np.transpose([indicator] * (indicators - 1) + [_OF_THE_SURPRISE])])
        order, ranked = np.arange(vectors.shape[1]), np.empty(0, np.int64)
        return cls(**dict(zip(_VECTORS, vectors, strict=True)), order=order, ranked=ranked, curves=NO_CURVES)

    def with_ranks(self, columns: Columns) -> "TableScaling":
        """This scaling with a second copy of each numeric column, on which a heavy tail hides nothing."""
        if not 0 < (count := len(columns.ordered)) <= _MOST_RANKED:
            return self
        numeric = self.order[:count]
        standard = (columns.ordered[numeric] - self.mean[numeric, None]) * self.inverse_scale[numeric, None]
        rough = replace(self, ranked=np.arange(count), curves=rank_curves(standard))
        sample = np.zeros((standard.shape[1], len(self.mean)))
        sample[:, :count] = columns.ordered.T
        copies = rough.prepare(sample)[0][:, -count:]
        return replace(rough, curves=resized(rough.curves, copies, standard.std(axis=1)))

    def widened(self, table: np.ndarray, numeric: int) -> "TableScaling":
        """This scaling, with ranges that also hold all but the wildest values of the first ``numeric`` columns."""
        least, most = np.quantile(table[:, :numeric], [0.02, 0.98], axis=0, method="nearest")
        padding = (0, len(self.mean) - len(least))
        low = np.pad(2 * least - most, padding, constant_values=np.inf)
        high = np.pad(2 * most - least, padding, constant_values=-np.inf)
        ends = {name: np.minimum(getattr(self, name), low) for name in ("low", "clip_low")}
        return replace(self, **ends, **{name: np.maximum(getattr(self, name), high) for name in ("high", "clip_high")})

    def unclipped(self) -> "TableScaling":
        return replace(self, clip_low=np.full_like(self.mean, -np.inf), clip_high=np.full_like(self.mean, np.inf))

    @classmethod
    def restore(cls, state: State, shape: tuple[int, ...]) -> "TableScaling":
        vectors = {name: require_array(state, name, shape) for name in _VECTORS}
        order, ranked = (
            require_array(state, "order", shape, np.int64),
            require_array(state, "ranked", (None,), np.int64),
        )
        if not np.array_equal(np.sort(order), np.arange(len(order))):
            raise ValueError("its scaling's 'order' does not name each column once")
        curves = require_array(state, "curves", (None, len(ranked)), np.float32)
        return cls(**vectors, order=order, ranked=ranked, curves=curves)

    def prepare(self, rows: np.ndarray, clipped: bool = False) -> tuple[np.ndarray, np.ndarray]:
        return self._native.scale(rows, clipped, native.threads())

    def module(self) -> Any:
        from fastsvdd.data.torch_twins import TableModule

        return TableModule(self)

    @cached_property
    def _native(self) -> Any:
        return TableScaler(
            self.order, np.array([getattr(self, name)[self.order] for name in _VECTORS]), self.ranked, self.curves
        )


def require_float32_to_hold(columns: Columns) -> None:
    """Refuses columns that are not to be standardised, if a network could not tell their rows apart."""
    sizes = np.where(columns.deviation > 0, np.abs(columns.mean) + columns.deviation, 0)
    if (size := sizes.max(initial=0)) > min(LARGEST_SCALED, _MOST_OFFSET * np.linalg.norm(columns.deviation)):
        raise ValueError(
            f"With standardize=False a network gets X in float32, which loses the differences among values of about "
            f"{size:.2g}. Subtract each column's mean and scale it down, or pass standardize=True."
        )


NO_CURVES = np.empty((5, 0), np.float32)

_CUTS = np.array([NormalDist().cdf(z) for z in np.linspace(-2.6, 2.6, 11)])  # Between the bins, as shares of the rows.
_HEAVY = 4  # A Gaussian's kurtosis is 3. Below this, ranks would only close the empty space between clusters.
_FEWEST_ROWS = 5  # A knot is the mean of a bin of at least so many values, so a model file gives none of them away.
_NARROWEST = 1e-5  # In deviations. Float32 cannot tell nearer knots apart.


def rank_curves(ordered: np.ndarray) -> np.ndarray:
    """The curves of standardised columns, each given as a sorted row.

    A curve takes a column's values to their Gaussian ranks. On a linear scale, an amount with a heavy tail is never
    unusually small, and on this scale it is. A column with light tails keeps its own scale. A curve is straight between
    a dozen knots, and grows as a logarithm beyond the outer ones.
    """
    count = ordered.shape[1]
    starts = np.unique([0, *(_CUTS * count // _FEWEST_ROWS * _FEWEST_ROWS)]).astype(np.int64)
    starts = starts[: max(1, np.searchsorted(starts, count - _FEWEST_ROWS, "right"))]
    knots = np.add.reduceat(ordered, starts, axis=1) / np.diff([*starts, count])
    places = [row.searchsorted([at - _NARROWEST, at + _NARROWEST]) for row, at in zip(ordered, knots, strict=True)]
    heights = np.vectorize(NormalDist().inv_cdf)((np.mean(places, axis=1) + 0.5) / (count + 1))

    squares = np.square(ordered)
    is_heavy = np.einsum("ij,ij->i", squares, squares) * count > _HEAVY * np.square(squares.sum(axis=1))
    heights = np.where(is_heavy[:, None], heights, knots)

    widths = np.diff(knots)
    slopes = np.where(widths > _NARROWEST, np.diff(heights) / widths.clip(_NARROWEST), 0)
    rising = np.pad(slopes, ((0, 0), (0, 1)))  # Each tail begins with the slope of the nearest piece that has one.
    low, high = (part[np.arange(len(part)), (part > 0).argmax(axis=1)] for part in (rising, rising[:, ::-1]))
    return np.vstack([heights[:, 0], np.ones(len(knots)), low, high, knots.T, slopes.T]).astype(np.float32, order="C")


def resized(curves: np.ndarray, copies: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """The curves, shifted and stretched so that what gave ``copies`` gives a mean of 0 and these deviations."""
    factors = deviations / copies.std(axis=0, dtype=np.float64).clip(1e-6)
    curves = curves.copy()
    base, tail_gain, *_, slopes = curve_parts(curves)
    base -= copies.mean(axis=0, dtype=np.float64)
    for part in (base, tail_gain, slopes):
        part *= factors
    return curves
