"""Measures each numeric column's middle, scale and range. Every kind of scaling is built from these."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.rows import SparseRows, as_table
from fastsvdd.data.training import Training
from fastsvdd.runtime.array_ops import CHUNK_VALUES, standardise
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

INDICATOR_SCALE = 1.5  # Two categories then lie about as far apart as the two values of a balanced binary column.
_SPARSE = 0.02  # A column is sparse if a smaller share of its values differs from the median.
_CALMEST = 0.25  # No sparse column is scaled as if more rows than this were set.
_TOLERATED = 0.002  # The share of normal rows that may lie outside the widened range.
_FLOAT64_NOISE = 1e-12  # Relative. Arithmetic that should leave a constant alone moves it by less.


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
    tail = math.ceil(0.01 * (count - 1)) if count >= 20 else 0
    first, middle, last = ordered[:, tail], ordered[:, count // 2].copy(), ordered[:, count - 1 - tail]
    ends = ordered[:, [0, -1]].clip(-1e150, 1e150)
    with np.errstate(over="ignore", invalid="ignore"):
        reach = np.where(last > first, last - first, np.inf)
        clip_low, clip_high = first - reach, last + reach
        for end in (ordered[:, :tail], ordered[:, count - tail :]):
            np.minimum(np.maximum(end, clip_low[:, None], out=end), clip_high[:, None], out=end)
        least, most = ordered[:, 0], ordered[:, -1]
        if whole is not None and whole.total > count:
            least, most = _extremes(whole, len(ordered)).clip(clip_low, clip_high)
        spread, centred = most - least, ordered - middle[:, None]  # Sums about the median do not cancel.
        shift = centred.sum(axis=1) / count
        deviation = np.sqrt(np.maximum(np.einsum("ij,ij->i", centred, centred) / count - shift * shift, 0))
    if not (spread < 1e150).all():
        raise ValueError("X's values are too large to standardise: their squares overflow. Scale them down.")

    mean, constant = middle + shift, spread <= np.maximum(2.0**-50 * np.abs(middle), 1e-150)
    side = max(1, int(_SPARSE * count))
    if (sparse := ordered[:, min(side, count // 2)] == ordered[:, max(count - 1 - side, count // 2)]).any():
        deviation = _calmed(deviation, sample, middle, spread, sparse & ~constant)
    widening, lone = _outside_the_others(sample, ordered, ends, constant)
    unit = spread.copy()
    if lone is not None:  # Many columns were constant but for one row, so the constant ones may be like them.
        unit[constant] = np.median(spread[lone])
        deviation[sparse] = deviation[sparse].clip(np.median(deviation[lone]))  # A value or two say little of a scale.
    elif constant.any():
        unit[constant], deviation[constant] = _least_change(mean[constant], spread[~constant]), 0
    return Columns(mean, deviation, least - widening * unit, most + widening * unit, unit, clip_low, clip_high, ordered)


def _extremes(training: Training, columns: int) -> np.ndarray:
    """The least and the greatest value of the leading columns, over all ranks."""
    import torch

    rows, least = training.rows, torch.full((2, columns), torch.inf, dtype=torch.float64, device=training.rows.device)
    for chunk in rows.chunks():
        values = rows.tensor(chunk, rows.device)[:, :columns]
        least = torch.minimum(least, torch.stack([values.amin(0), -values.amax(0)]))
    return np.min(training.ranks.gather(least.numpy(force=True)), axis=0) * [[1], [-1]]


def _calmed(
    deviation: np.ndarray, sample: np.ndarray, middle: np.ndarray, spread: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    """The deviations, raised for sparse columns when there are many of them.

    A column that is set in a share p of the rows jumps by 1/√p deviations. That is fair for one such column. Among a
    thousand, most rows have some jump, which would drown every other column. So p is replaced by the share of the
    rows that set any column as sparse as this one.
    """
    is_set = sample[:, chosen] != middle[chosen]
    shares = np.maximum(is_set.sum(axis=0), 1) / len(sample)
    rarest = np.sort(np.where(is_set, shares, 1).min(axis=1, initial=1))
    as_sparse = np.minimum(np.searchsorted(rarest, shares, "right") / len(sample), _CALMEST)
    calmed = deviation.copy()
    missed = spread[chosen] * np.sqrt(shares)  # For a column whose few values are not in the sample.
    calmed[chosen] = np.where(is_set.any(axis=0), deviation[chosen], missed)
    calmed[chosen] *= np.sqrt(np.maximum(as_sparse / shares, 1))
    return calmed


def _outside_the_others(
    sample: np.ndarray, ordered: np.ndarray, ends: np.ndarray, constant: np.ndarray
) -> tuple[float, np.ndarray | None]:
    """Asks how far each row lies outside the range of the others, since fresh rows will do the same.

    ``ends`` are each column's least and greatest value before clipping.

    Returns how many times its own length the range must be widened by, which is at least 1. If more than a few rows are
    alone in changing some column, it also returns those columns.
    """
    if len(sample) < 3:
        return 1.0, None
    steps = np.abs(ends - ordered[:, [1, -2]])
    others = np.abs(ordered[:, [-1, 0]] - ordered[:, [1, -2]])
    columns, is_top = np.nonzero((steps > others) & ~constant[:, None])
    if len(columns) <= (tolerated := max(1, int(_TOLERATED * len(sample)))):
        return 1.0, None
    rows = np.where(is_top, sample[:, columns].argmax(axis=0), sample[:, columns].argmin(axis=0))
    steps, others = steps[columns, is_top], others[columns, is_top]
    alone, by_row = others <= 1e-12 * steps, np.ones(len(sample))
    are_usual = len(np.unique(rows[alone])) > 2 * tolerated
    others[alone] = np.median(steps[alone]) if are_usual else np.inf  # The unit that a constant column will have.
    np.maximum.at(by_row, rows, steps / others)
    return np.sort(by_row)[-1 - tolerated], columns[alone] if are_usual else None


def _least_change(values: np.ndarray, other_spreads: np.ndarray) -> np.ndarray:
    """The least change of each constant that rounding cannot explain, such as that of passing through float32."""
    with np.errstate(over="ignore"):
        moved = np.nan_to_num(np.abs(values - values.astype(np.float32)), posinf=0)
    in_float32 = np.where(values == values.round(), moved, np.abs(values) * 2.0**-23)
    size = np.where(values == 0, min(1, np.median(other_spreads)) if len(other_spreads) else 1, np.abs(values))
    return np.maximum(2 * in_float32, _FLOAT64_NOISE * size).clip(1e-150)


_SURPRISE_SCALE = 4.0  # A surprise of 1 counts as so many deviations.
_CONSTANT_SCALE = 1 / 32  # What rounding can do to a constant column counts as at most so many.
_GAUSSIAN_INNER_RANGE = 2.56  # From the 10th to the 90th percentile, in deviations.
_SENTINELS = 5  # Only far clusters, and no heavy tail, make the deviation so many times what that range suggests.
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
        return cls(mean, inverse_scale) if steps == 1 else cls(np.tile(mean, steps), np.tile(inverse_scale, steps))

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
    inverse_scale[fullest] = np.minimum(measured, _FARTHEST_UNCENTRED / np.abs(columns.mean).clip(1e-300))
    return inverse_scale
