"""Measures each numeric column's middle, scale and range, and scales a table by them for a kernel or a network."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.rows import FEW, SparseRows, as_table
from fastsvdd.data.training import Training
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES, LARGEST_SCALED, TableScaler, curve_parts, standardise
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

INDICATOR_SCALE = 1.5  # Two categories then lie about as far apart as the two values of a balanced binary column.
_SPARSE = 0.02  # A column is sparse if a smaller share of its values differs from the median.
_CALMEST = 0.25  # No sparse column is scaled as if more rows than this were set.
_TOLERATED = 0.002  # The share of normal rows that may lie outside the widened range.
_FLOAT64_NOISE = 1e-12  # Relative. Arithmetic that should leave a constant alone moves it by less.
ROUNDING = 2.0**-50  # Relative. A column that varies by less is constant.
WIDE = 128  # A table with so many columns is most likely one of embeddings, pixels or words.
_DEAD = 1e-4  # Relative to an embedding's other columns.
_LARGEST_SPREAD = 1e150  # Its square, and the square of its inverse, still fit a float64.


class Columns(NamedTuple):
    """Float64 vectors with a value for each column."""

    mean: np.ndarray
    deviation: np.ndarray  # 0 for a constant: a column whose every change is an anomaly.
    low: np.ndarray  # The training range, widened on each side.
    high: np.ndarray
    unit: np.ndarray  # In which to measure a distance beyond that. For a constant, the least change that counts.
    clip_low: np.ndarray  # Where training values are cut off, so that one wild value cannot hide the real spread.
    clip_high: np.ndarray
    ordered: np.ndarray  # The sample behind all this, clipped, with a sorted row for each column.


def sample_size(width: int) -> int:
    """Enough rows for a mean, a deviation and the 99th percentile, in a few megabytes if the rows are narrow."""
    return min(8192, max(1024, 4 * CHUNK_VALUES // width))


def measure(sample: np.ndarray, whole: Training | None = None) -> Columns:
    """Measures the columns of a sample. The range is that of the ``whole`` table's leading columns, if it is given."""
    count, ordered = len(sample), np.array(sample.T, np.float64, order="C")
    ordered.sort()
    tail = math.ceil(0.01 * (count - 1)) if count >= FEW else 0
    first, middle, last = ordered.T[[tail, count // 2, -1 - tail]]
    ends = ordered[:, [0, -1]].clip(-_LARGEST_SPREAD, _LARGEST_SPREAD)
    with np.errstate(over="ignore", invalid="ignore"):
        reach = np.where(last > first, last - first, _LARGEST_SPREAD / 4)
        if tail > 1 and (set_once := (ordered[:, 1] == ordered[:, -2]) & (ends[:, 0] < ends[:, 1])).sum() == 1:
            reach[set_once] = 0  # One bad cell in a constant column. With several such columns, the table is sparse.
        clip_low, clip_high = first - reach, last + reach
        ordered.clip(clip_low[:, None], clip_high[:, None], out=ordered)
        least, most = ordered.T[[0, -1]]
        if whole is not None and whole.total > count:
            least, most = _extremes(whole, len(ordered)).clip(clip_low, clip_high)
        spread = most - least
    if not (spread < _LARGEST_SPREAD).all():
        raise ValueError("X's values are too large to standardise: their squares overflow. Scale them down.")

    centred = ordered - middle[:, None]  # Sums about the median do not cancel.
    shift, negligible = centred.mean(axis=1), _negligible(spread)
    constant = spread <= np.maximum(ROUNDING * np.abs(middle), negligible)
    # A sample that holds both ends of the range has at least this variance. One that missed them gets it too.
    variance = np.maximum(np.einsum("ij,ij->i", centred, centred) / count - shift**2, spread**2 / (2 * count))
    deviation, unit, sparse = np.sqrt(variance), spread.copy(), np.count_nonzero(centred, axis=1) < _SPARSE * count + 1
    deviation[sparse] *= _calming(sample[:, sparse] != middle[sparse])
    widening, lone = _outside_the_others(sample, ordered, ends, constant)
    if len(lone):  # Many columns were constant but for one row, so the constant ones may be like them.
        unit[constant] = np.median(spread[lone])
        deviation[sparse] = deviation[sparse].clip(np.median(deviation[lone]))  # A value or two say little of a scale.
    elif constant.any():
        unit[constant], deviation[constant] = _least_change(middle[constant], spread[~constant]).clip(negligible), 0
    low, high = least - widening * unit, most + widening * unit
    return Columns(middle + shift, deviation, low, high, unit, clip_low, clip_high, ordered)


def _negligible(spreads: np.ndarray) -> Any:
    """The change that means nothing in any column.

    Nearly all of an embedding's many columns are of one size. A dead one among them holds only rounding errors, which
    differ once the vectors are stored in float16.
    """
    if len(spreads) >= WIDE and (ends := np.quantile(spreads, [1 / FEW, 1 - 1 / FEW]))[1] < FEW * ends[0]:
        return _DEAD * ends[0]
    return 1 / _LARGEST_SPREAD


def _extremes(training: Training, columns: int) -> np.ndarray:
    """The least and the greatest value of the leading columns, over all ranks."""
    import torch

    rows, least = training.rows, torch.full((2, columns), torch.inf, dtype=torch.float64, device=training.rows.device)
    for chunk in rows.chunks():
        values = rows.tensor(chunk, rows.device)[:, :columns]
        least = torch.minimum(least, torch.stack([values.amin(0), -values.amax(0)]))
    return np.min(training.ranks.gather(least.numpy(force=True)), axis=0) * [[1], [-1]]


def _calming(is_set: np.ndarray) -> np.ndarray:
    """The factors by which to raise the deviations of sparse columns, from a table of where they are set.

    A column that is set in a share p of the rows jumps by 1/√p deviations. That is fair for one such column. Among a
    thousand, most rows have some jump, which would drown every other column. So p is replaced by the share of the
    rows that set any column as sparse as this one.
    """
    counts = is_set.sum(axis=0).clip(1)
    rarest = np.sort(np.where(is_set, counts, np.inf).min(axis=1, initial=np.inf))
    as_sparse = np.minimum(rarest.searchsorted(counts, "right"), _CALMEST * len(is_set))
    return np.sqrt(as_sparse / counts).clip(1)


def _outside_the_others(
    sample: np.ndarray, ordered: np.ndarray, ends: np.ndarray, constant: np.ndarray
) -> tuple[float, np.ndarray]:
    """Asks how far each row lies outside the range of the others, since fresh rows will do the same.

    ``ends`` are each column's least and greatest value before clipping.

    Returns how many times its own length the range must be widened by, which is at least 1, and the columns that only
    one row changes, if more than a few rows do so.
    """
    next_in = ordered.take([1, -2], axis=1, mode="wrap")
    steps, others = np.abs(ends - next_in), np.abs(ordered[:, [-1, 0]] - next_in)
    columns, is_top = found = np.nonzero((steps > others) & ~constant[:, None])
    rows = np.where(is_top, sample[:, columns].argmax(axis=0), sample[:, columns].argmin(axis=0))
    steps, others, tolerated = steps[found], others[found], max(1, int(_TOLERATED * len(sample)))
    alone, by_row = others <= _FLOAT64_NOISE * steps, np.ones(len(sample) + 1)
    are_usual = len(np.unique(rows[alone])) > 2 * tolerated
    others[alone] = np.median(steps[alone]) if are_usual else np.inf  # The unit that a constant column will have.
    np.maximum.at(by_row, rows, steps / others)
    return np.sort(by_row)[-1 - tolerated], columns[alone & are_usual]


def _least_change(values: np.ndarray, other_spreads: np.ndarray) -> np.ndarray:
    """The least change of each constant that rounding cannot explain, such as that of passing through float32."""
    with np.errstate(over="ignore"):
        moved = np.nan_to_num(np.abs(values - values.astype(np.float32)), posinf=0)
    in_float32 = np.where(values == values.round(), moved, np.abs(values) * 2.0**-23)
    size = np.where(values == 0, min(1, np.median(other_spreads)) if len(other_spreads) else 1, np.abs(values))
    return np.maximum(2 * in_float32, _FLOAT64_NOISE * size)


_SURPRISE_SCALE = 4.0  # A surprise of 1 counts as this number of deviations.
_CONSTANT_SCALE = 1 / 32  # What rounding can do to a constant column counts as at most this, in deviations.
_GAUSSIAN_INNER_RANGE = 2.56  # From the 10th to the 90th percentile, in deviations.
_SENTINELS = 5  # Only far clusters, and no heavy tail, put the deviation this far above what that range suggests.
_FARTHEST_UNCENTRED = 1e5  # In deviations. Sparse rows are not centred, and farther out rounding would drown all else.
_MOST_SPARSE_COLUMNS = 4096  # Only the fullest columns of a sparse matrix are measured. The others share one scale.


@dataclass(frozen=True, eq=False)
class LinearScaling(Value):
    """Vectors with a value for each column of the flattened rows. Without them, rows stay as they are."""

    mean: np.ndarray | None = None  # 0 for sparse rows, which stay sparse.
    inverse_scale: np.ndarray | None = None

    @classmethod
    def learn(cls, training: Training, indicators: int) -> "LinearScaling":
        """Standardises the numeric columns, which are followed by the ``indicators`` of an ``Encoding``."""
        if isinstance(training.rows, SparseRows):
            return cls(np.zeros(training.rows.width), _sparse_inverse_scale(training))
        sample = as_table(training.pooled_sample(sample_size(training.rows.width)))
        numeric = sample[:, : sample.shape[1] - indicators]
        columns = measure(numeric)
        if len(training.rows.shape) == 2 and training.total > len(sample) and not columns.deviation.all():
            columns = measure(numeric, training)  # A column may be constant in the sample alone.
        mean, inverse_scale = columns.mean, inverse_scale_of(columns)
        if indicators:
            mean = np.pad(mean, (0, indicators))
            inverse_scale = np.concatenate([inverse_scale, [INDICATOR_SCALE] * (indicators - 1), [_SURPRISE_SCALE]])
        steps = training.rows.width // len(mean)  # More than 1 for windows.
        return cls(np.tile(mean, steps), np.tile(inverse_scale, steps))

    @classmethod
    def restore(cls, state: State, shape: tuple[int, ...]) -> "LinearScaling":
        if state["mean"] is None:
            return cls()
        return cls(*(require_array(state, name, (int(np.prod(shape)),)) for name in ("mean", "inverse_scale")))

    def prepare(self, rows: Any, clipped: bool = False) -> tuple[Any, None]:
        """Takes an array or a CSR matrix. Kernels need no range check: their values fall with distance."""
        rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
        if self.inverse_scale is None:
            return rows, None
        if isinstance(rows, np.ndarray):
            return standardise(rows, self.mean, self.inverse_scale), None
        data = standardise(rows.data[None], np.zeros(len(rows.data)), self.inverse_scale[rows.indices])[0]
        return type(rows)((data, rows.indices, rows.indptr), rows.shape), None

    def module(self) -> Any:
        from fastsvdd.data.torch_twins import LinearModule

        return LinearModule(self)


def inverse_scale_of(columns: Columns) -> np.ndarray:
    """A cluster of sentinels such as −9999 may be too large to be clipped. It must not set its column's scale."""
    count = columns.ordered.shape[1]
    usual = (columns.ordered[:, (count - 1) * 9 // 10] - columns.ordered[:, count // 10]) / _GAUSSIAN_INNER_RANGE
    deviation = np.where((usual > 0) & (columns.deviation > _SENTINELS * usual), usual, columns.deviation)
    return 1 / np.where(deviation > 0, deviation, columns.unit / _CONSTANT_SCALE)


def _sparse_inverse_scale(training: Training) -> np.ndarray:
    assert isinstance(training.rows, SparseRows)
    matrix = training.rows.matrix
    filled = np.bincount(matrix.indices, minlength=matrix.shape[1])
    fullest = np.argsort(-filled, kind="stable")[:_MOST_SPARSE_COLUMNS]
    columns = measure(matrix[training.sample_positions(sample_size(len(fullest)))][:, fullest].toarray())
    measured, varied = inverse_scale_of(columns), columns.deviation > 0
    inverse_scale = np.full(matrix.shape[1], np.median(measured[varied]) if varied.any() else 1.0)
    inverse_scale[fullest] = 1 / np.maximum(1 / measured, np.abs(columns.mean) / _FARTHEST_UNCENTRED)
    return inverse_scale


_VECTORS = ("mean", "inverse_scale", "low", "high", "inverse_unit", "clip_low", "clip_high")
_OF_AN_INDICATOR = (0, INDICATOR_SCALE, -np.inf, np.inf, 1, -np.inf, np.inf)
_OF_THE_SURPRISE = (0, 0, 0, 0, 1, -np.inf, np.inf)  # The network does not see it, and all of it is out of range.
_MOST_OFFSET = 2**22  # At this number of deviations from 0, float32 rounds a value by up to a quarter of a deviation.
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
        return cls(*vectors, np.arange(vectors.shape[1]), np.arange(0), NO_CURVES)  # type: ignore[call-arg]

    def with_ranks(self, columns: Columns) -> "TableScaling":
        """This scaling with a second copy of each numeric column, on which a heavy tail hides nothing."""
        if not 0 < (count := len(columns.ordered)) <= _MOST_RANKED:
            return self
        numeric = self.order[:count]
        standard = (columns.ordered[numeric] - self.mean[numeric, None]) * self.inverse_scale[numeric, None]
        rough = replace(self, ranked=np.arange(count), curves=rank_curves(standard))
        sample = np.zeros((standard.shape[1], len(self.mean)))
        sample[:, :count] = columns.ordered.T
        copies, curves = rough.prepare(sample)[0][:, -count:], rough.curves.copy()

        # The curves are shifted and stretched, so that each copy has a mean of 0 and its column's deviation.
        factors = standard.std(axis=1) / copies.std(axis=0, dtype=np.float64).clip(1e-6)
        base, tail_gain, *_, slopes = curve_parts(curves)
        base -= copies.mean(axis=0, dtype=np.float64)
        for part in (base, tail_gain, slopes):
            part *= factors
        return replace(rough, curves=curves)

    def widened(self, table: np.ndarray, numeric: int) -> "TableScaling":
        """This scaling, with ranges that also hold all but the wildest values of the first ``numeric`` columns."""
        least, most = np.quantile(table, [0.02, 0.98], axis=0, method="nearest")
        least[numeric:] = most[numeric:] = 0  # Which is in every indicator's range.
        ends = {name: np.minimum(getattr(self, name), 2 * least - most) for name in ("low", "clip_low")}
        ends |= {name: np.maximum(getattr(self, name), 2 * most - least) for name in ("high", "clip_high")}
        return replace(self, **ends)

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
_FEWEST_ROWS = 5  # A knot is the mean of a bin with at least this count, so a model file gives none of them away.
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
