"""The native calls that take NumPy arrays, and so need no torch."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.runtime import native

SLOPE = 0.01  # Of the leaky ReLUs in Deep SVDD's networks, as in the authors' code.
CHUNK_VALUES = 1 << 19  # A few megabytes, which stay in the processor's cache.
LARGEST_VALUE = 1e30  # Values are clipped to this where their squares, products or sums could overflow.
LARGEST_SCALED: float = native.module.largest_scaled
LARGEST_OUT_OF_RANGE: float = native.module.largest_out_of_range

TableScaler: Any = native.module.TableScaler  # csrc/cpu/table_scaler.h describes it.
standardise: Callable[..., np.ndarray] = native.module.standardise  # (rows − mean) × inverse_scale, in float64.
all_finite: Callable[[np.ndarray], bool] = native.module.all_finite  # For contiguous float32 or float64 values.
# From rows and their shares, which sum to 1, to the mean row and each row's squared distance from it.
moments: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] = native.module.moments


def fingerprints(rows: Any) -> Any:
    """A 64-bit hash of each row of a contiguous array, a tensor or a CSR matrix. Equal rows have equal hashes.

    Each value's float64 bits are folded in half, multiplied by a random odd number for its column, and summed. A
    tensor's hashes stay on its device.
    """
    if isinstance(rows, np.ndarray):
        matrix = rows.reshape(len(rows), -1)
        return native.module.fingerprints(matrix, _column_multipliers(matrix.shape[1]))
    if native.is_tensor(rows):
        import torch

        bits = (rows.flatten(1).double() + 0.0).view(torch.int64)  # Adding zero turns −0 into 0.
        multipliers = torch.from_numpy(_column_multipliers(bits.shape[1])).to(rows.device)
        return (_folded(bits) * multipliers).sum(1)
    terms = _folded((rows.data.astype(np.float64) + 0.0).view(np.int64)) * _multipliers(rows.indices)
    return np.diff(np.concatenate([[0], terms.cumsum()])[rows.indptr])


def digest(rows: Any) -> int:
    """A sum of the rows' hashes, of which the lowest 64 bits count. It is the same in float32 as in float64."""
    if isinstance(rows, np.ndarray):
        matrix = rows.reshape(len(rows), -1)
        return int(native.module.digest(matrix, _column_multipliers(matrix.shape[1])))
    with np.errstate(over="ignore"):
        prints = fingerprints(rows.float() if native.is_tensor(rows) else rows.astype(np.float32))
    # Without the shift, tables whose columns hold the same values in any order would have the same sum.
    return int((prints ^ (prints >> 29)).sum())


def fingerprint_terms(matrix: np.ndarray) -> np.ndarray:
    """Each value's term in its row's fingerprint."""
    return _folded((matrix.astype(np.float64) + 0.0).view(np.int64)) * _column_multipliers(matrix.shape[1])


def _folded(bits: Any) -> Any:
    """Round numbers differ only in their high bits, which a product would push out of the word."""
    return bits ^ (bits >> 32)


@lru_cache(16)
def _column_multipliers(columns: int) -> np.ndarray:
    return _multipliers(np.arange(columns))


def _multipliers(columns: np.ndarray) -> np.ndarray:
    mixed = columns.astype(np.int64) + 1
    for _ in range(3):
        mixed = _folded(mixed * 0x2545F4914F6CDD1D)  # Any odd number with mixed bits does.
    return mixed | 1


class Centers:
    """A copy of NumPy rows, packed once for many searches. Any number of threads may search at once.

    Distances come from differences in float64, so they depend neither on the batch nor on the distance from the origin.
    """

    def __init__(self, centers: np.ndarray) -> None:
        self._centers = _float_matrix(centers)
        self._packed = native.module.Centers(self._centers)

    def distances(self, rows: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        """Each row's squared distance to its nearest centre, in float64."""
        return self.nearest(rows, excluded)[0]

    def nearest(self, rows: np.ndarray, excluded: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The squared distances, and the position of each row's nearest centre: the first, if several are as near.

        A row of ``excluded`` holds pairs (begin, end) of centres that the row leaves out. Where no centre is left, the
        distance is infinite and the position is −1.
        """
        return self._packed.search(_float_matrix(rows), excluded, native.threads())

    def __reduce__(self) -> tuple[Any, ...]:
        return Centers, (self._centers,)


def _float_matrix(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows, dtype=np.float32 if rows.dtype == np.float32 else np.float64)


_COVER_ROUNDS = 6
_COVER_POWER = 4  # Of the squared distance. A random sample, with 0, misses the rare points.
_COVER_SHARE_KEPT = 0.6  # Of the candidates, after each round. The nearest ones would hardly ever be drawn.


def cover(points: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """The sorted positions of at most ``count`` points. Each round draws those far from the centres so far."""
    if len(points) <= count:
        return np.arange(len(points))
    candidates, distances = np.arange(len(points)), np.full(len(points), np.inf)
    chosen: list[np.ndarray] = []
    for left in range(count, 0, -count // _COVER_ROUNDS):
        # The largest of log weight + Gumbel noise are a weighted sample without replacement.
        keys = generator.gumbel(size=len(candidates)) + (_COVER_POWER * np.log(distances) if chosen else 0)
        chosen.append(candidates[np.argsort(-keys)[: min(left, -(-count // _COVER_ROUNDS))]])
        if len(chosen) < _COVER_ROUNDS:
            distances = np.minimum(distances, Centers(points[chosen[-1]]).distances(points[candidates]))
            farthest = np.argsort(-distances)[: max(2 * count, int(_COVER_SHARE_KEPT * len(candidates)))]
            farthest = farthest[distances[farthest] > 0]  # Without the centres, and copies of them.
            candidates, distances = candidates[farthest], distances[farthest]
    return np.sort(np.concatenate(chosen))


KINDS = ("rbf", "linear", "poly", "sigmoid", "precomputed")  # In the order of csrc/core/kernel.h.

Table = Any  # A contiguous float32 or float64 matrix, or a float64 CSR matrix without repeated entries.


class KernelFunction(NamedTuple):
    kind: str
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 1

    def native_form(self) -> tuple[int, float, float, int]:
        return KINDS.index(self.kind), self.gamma, self.coef0, self.degree


_PRODUCTS_PER_CALL = 1 << 33  # About a fifth of a second, after which Ctrl-C can act.
_PRODUCTS_PER_EXPONENTIAL = 16
_FEWEST_ROWS_PER_CALL = 192  # Fewer would leave threads idle.


class Expansion:
    """Σⱼ wⱼ k(x, yⱼ) in float64, or for a Gaussian kernel its logarithm, packed once for many calls.

    ``origin`` is a point among the rows. With ``single``, kernel values are float32. If it is to be ``reused``, a
    narrow Gaussian's support is sorted, so that each sum can skip the rows that are too far to change it.
    """

    def __init__(
        self,
        support: Table,
        weights: np.ndarray,
        function: KernelFunction,
        origin: np.ndarray,
        single: bool,
        logarithmic: bool = False,
        reused: bool = True,
    ) -> None:
        self._sparse = not isinstance(support, np.ndarray)
        products = support.size + _PRODUCTS_PER_EXPONENTIAL * len(weights)
        self._rows_per_call = _FEWEST_ROWS_PER_CALL + _PRODUCTS_PER_CALL // (products + 1)
        self._scorer = native.module.KernelScorer(
            native_rows(support), weights, function.native_form(), origin, single, logarithmic, reused
        )

    def __call__(self, rows: Table, excluded: np.ndarray | None = None) -> np.ndarray:
        """A row of ``excluded`` holds pairs (begin, end) of support rows to leave out of that row's logarithm."""
        if (count := rows.shape[0]) > (size := self._rows_per_call):
            parts = [slice(start, start + size) for start in range(0, count, size)]
            return np.concatenate([self(rows[part], None if excluded is None else excluded[part]) for part in parts])
        if self._sparse:
            from scipy import sparse  # Here, because importing it takes longer than most calls.

            rows = native_rows(sparse.csr_matrix(rows, dtype=np.float64))
        return self._scorer.score(rows, excluded, native.threads())


def native_rows(rows: Table) -> Any:
    """A table as the native kernel code takes it."""
    if isinstance(rows, np.ndarray):
        return rows
    if rows.shape[1] >= 1 << 31:
        raise ValueError(f"A sparse matrix may have up to 2³¹ − 1 columns, but this one has {rows.shape[1]}.")
    return rows.data, rows.indices.astype(np.int32, copy=False), rows.indptr.astype(np.int64), rows.shape[1]


class DenseScorer:
    """Scores scaled rows in one call. csrc/cpu/dense_scorer.h describes the arguments, whose arrays are float32."""

    def __init__(
        self,
        constant: float,
        weights: Sequence[np.ndarray],
        slope: float,
        center: np.ndarray,
        gain: float,
        shift: np.ndarray | None = None,
        frozen: Sequence[np.ndarray] = (),
        direction: np.ndarray | None = None,
        start: float = 0,
    ) -> None:
        self._scorer = native.module.DenseScorer(
            constant, weights, frozen, slope, shift, direction, np.array(center, np.float32, ndmin=2), gain, start
        )

    def scores(self, rows: np.ndarray, out_of_range: np.ndarray) -> np.ndarray:
        return self._scorer.scores(rows, out_of_range, native.threads())

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """The network's outputs less their nearest centre, in float32."""
        return self._scorer.outputs(rows, native.threads())

    def points(self, rows: np.ndarray, out_of_range: np.ndarray) -> np.ndarray:
        return self._scorer.points(rows, out_of_range, native.threads())


def product(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``rows @ matrix.T`` in float32. It skips bands of zeros, and its bits do not depend on the threads."""
    return DenseScorer(0, [np.pad(matrix, ((0, 0), (0, 1)))], 0, np.zeros(len(matrix)), 0).outputs(
        np.asarray(rows, np.float32)
    )


def curve_parts(curves: Any) -> tuple[Any, ...]:
    """Views of the rows of a ``TableScaler``'s curves, which have a column each.

    They are the value at the first knot, the height of the tails, the rates of the low and the high tail, the knots,
    and the slopes between them.
    """
    slopes = (len(curves) + 5) // 2
    return *curves[:4], curves[4:slopes], curves[slopes:]
