"""Scores each row by its distance from the bulk of the table, as models that have not seen it measure that."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from fastsvdd.methods.outliers.columns import NumberColumn, Table, in_threads
from fastsvdd.runtime.array_ops import CHUNK_VALUES, Centers, DenseScorer

# These were chosen on ADBench's and MacrOData's tables. The mean AUC is flat around them.
_SAMPLE_ROWS = 768  # Of one model.
_STRICT_SHARE, _LENIENT_SHARE = 0.65, 0.9  # Of its sample, that a model trusts.
_CENTERS = 96  # Of the trusted rows, those that a model keeps.
_LENIENT_EVERY = 4  # One model in so many is lenient.
_COMPARED = 128  # The rows among which each row's neighbours are sought.
_LARGEST_CLUSTER = 0.18  # Rows that lie apart are distrusted, unless more than this share of all rows lies with them.
_APART = 2  # They lie apart if reaching that share takes so many times the usual distance.
_TAIL_WEIGHT = 0.2  # Of the columns' own tails, beside the distance.
_SPARE_ROWS = 10  # Whitening takes this many more rows than columns.
_RIDGE = 0.01  # As a share of the mean variance.

_FEWEST_MODELS, _MOST_MODELS = 8, 32
_MODEL_CELLS = 1 << 24  # Small tables can afford more models, and so get steadier scores.
LARGE_SAMPLE_ROWS = 3072  # For one covariance of the whole table.
_MOST_IMPUTING_STEPS = 6
_TINY = 1e-9  # Keeps a divisor or a logarithm's argument from 0.


class Gaussian:
    """A sample's mean and covariance. If it has too few rows to show directions, the columns count as unrelated."""

    def __init__(self, sample: np.ndarray) -> None:
        (count, self._width), self._mean = sample.shape, sample.mean(axis=0)
        self._root: Any = None
        if 0 < self._width <= count - _SPARE_ROWS:
            centred = sample - self._mean
            covariance = (centred.T @ centred).astype(float) / count
            variance = covariance.diagonal().mean() + 0.1  # The rows may all be alike.
            lower = np.linalg.cholesky(covariance + _RIDGE * variance * np.eye(self._width))
            self._root = (np.linalg.inv(lower) * np.sqrt(variance)).astype(np.float32)
            # The product is native, because BLAS's idle threads would keep the cores busy between native calls.
            self._times_root = DenseScorer(0, [np.pad(self._root, ((0, 0), (0, 1)))], 0, self._mean, 0).outputs

    def whiten(self, rows: np.ndarray) -> np.ndarray:
        """Evens out the spread over all directions, at about the same total. Further columns stay as they are."""
        if self._root is None:
            return rows
        return np.hstack([self._times_root(rows[:, : self._width]), rows[:, self._width :]])

    @cached_property
    def _precision(self) -> np.ndarray:
        return self._root.T @ self._root

    def regress(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """What each row's other numbers suggest for one of its cells."""
        if self._root is None:
            return self._mean[columns]
        pulls = np.vecdot(self._mean - rows, self._precision[columns])
        return rows[np.arange(len(rows)), columns] + pulls / self._precision[columns, columns]

    def impute(self, rows: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The rows, with such suggestions for all cells that are marked as ``free``."""
        if self._root is None:
            return np.where(free, self._mean, rows)

        def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.vecdot(left, right)[:, None] + _TINY

        # Conjugate gradients, which are exact after as many steps as a row has free cells.
        step = residual = (self._mean - rows) @ self._precision * free
        for _ in range(min(_MOST_IMPUTING_STEPS, free.sum(axis=1).max())):
            curved, before = step @ self._precision * free, dot(residual, residual)
            length = before / dot(step, curved)
            rows, residual = rows + length * step, residual - length * curved
            step = residual + dot(residual, residual) / before * step
        return rows


def _lowest(values: np.ndarray, share: float) -> np.ndarray:
    return values <= np.sort(values)[math.ceil(share * (len(values) - 1))]


def _from_middle(sample: np.ndarray, trusted: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Each row's distance from the trusted rows' mean, whitened as ``shape`` is."""
    return np.linalg.norm(Gaussian(shape).whiten(sample - sample[trusted].mean(axis=0)), axis=1)


def _bulk(sample: np.ndarray) -> np.ndarray:
    """Which rows to trust: those near many others, and then those inside the ellipsoid of these."""
    others, squares = sample[:_COMPARED], np.square(sample).sum(axis=1)
    distances = np.sqrt(np.abs(squares[:, None] + squares[:_COMPARED] - 2 * sample @ others.T))
    np.fill_diagonal(distances[:_COMPARED], np.inf)
    distances = np.sort(distances)[:, : 1 + int(_LARGEST_CLUSTER * len(others))]
    # The rows of a tight cluster are near each other too. What gives them away is how far they must reach for more.
    nearest, reach = distances[:, : 1 + distances.shape[1] // 2].mean(axis=1), distances[:, -1]
    trusted = _lowest(np.where(reach > _APART * np.median(reach), nearest + reach, nearest), _STRICT_SHARE)
    for _ in range(2):
        trusted = _lowest(_from_middle(sample, trusted, sample[trusted]), _STRICT_SHARE)
    return trusted


class _Model:
    """The distance to the nearest trusted row of a small sample.

    A strict model trusts only the bulk, so that it sees even a large cluster of bad rows. A lenient one knows the
    table's fringes too, and is whitened, so that it sees values that contradict each other.
    """

    def __init__(self, table: Table, seen: np.ndarray, lenient: bool) -> None:
        rows, count = table.coordinates(table.cells(seen)), len(table.numbers)
        self.seen = seen
        self.measure: Any = np.asarray
        if count and len(rows) > 2:
            numbers = rows[:, :count]
            trusted = _bulk(numbers)
            if lenient:
                trusted = _lowest(_from_middle(numbers, trusted, numbers), _LENIENT_SHARE)
                self.measure = Gaussian(numbers[trusted]).whiten
            rows = rows[trusted]
        centers = self.measure(rows[-_CENTERS:])
        self.centers = Centers(np.array(list({row.tobytes(): row for row in centers}.values())))


def distances(table: Table, rng: np.random.Generator) -> np.ndarray:
    """Each row's mean distance over the models that have not seen it, with what its rare cells add."""
    count, width = len(table), table.coordinates(table.cells(slice(1))).shape[1]
    models = []
    for pair in range(int(np.clip(_MODEL_CELLS // (max(count, 8 * width) * width), _FEWEST_MODELS, _MOST_MODELS)) // 2):
        # The two models of a pair share no row, so at least half of all models judge each row.
        for seen in np.array_split(rng.choice(count, min(count, 2 * _SAMPLE_ROWS), replace=False), 2):
            models.append(_Model(table, seen, pair % _LENIENT_EVERY == 0))

    totals, judges, size = np.zeros(count), np.full(count, len(models)), max(256, CHUNK_VALUES // width)
    for first in range(0, count, size):
        rows = table.coordinates(table.cells(slice(first, first + size)))
        for model in models:
            lengths = np.sqrt(model.centers.distances(model.measure(rows)))
            own = model.seen[(model.seen >= first) & (model.seen < first + size)]
            lengths[own - first] = 0
            judges[own] -= 1
            totals[first : first + size] += lengths
    squares = np.square(totals / judges)
    for column in table.columns:
        if column.kinds.any():
            squares += np.square(column.rarities)[column.kinds]
    return np.sqrt(squares)


def scores(table: Table, distances: np.ndarray) -> np.ndarray:
    """The distances, raised for rows that lie in the tails of many columns, as multiples of the median row's."""
    logarithms = np.log(distances + 0.2 * distances.mean() + _TINY)
    tails = sum(in_threads(NumberColumn.surprises, table.numbers, len(table)), np.zeros(len(table), np.float32))
    logarithms += _TAIL_WEIGHT * logarithms.std() / max(tails.std(), 1) * tails
    return np.exp(logarithms - np.median(logarithms))


def fill_gaps(table: Table, rng: np.random.Generator) -> None:
    """Puts each missing number where the row's other numbers suggest, so that it contradicts none of them."""
    gappy = np.flatnonzero(np.logical_or.reduce([column.kinds for column in table.numbers], initial=False))
    if not len(gappy):
        return
    width, sample = len(table.numbers), rng.choice(len(table), min(len(table), LARGE_SAMPLE_ROWS), replace=False)
    impute = Gaussian(table.cells(sample)[:, :width]).impute
    for part in np.array_split(gappy, 1 + len(gappy) * width // CHUNK_VALUES):
        free = np.array([column.kinds[part] > 0 for column in table.numbers]).T
        for column, values in zip(table.numbers, impute(table.cells(part)[:, :width], free).T, strict=True):
            column.coordinates[part] = values
