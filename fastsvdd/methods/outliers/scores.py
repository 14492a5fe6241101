"""Scores each row by its distance from the bulk of the table, as models that have not seen it measure that."""

import math
from collections.abc import Callable

import numpy as np

from fastsvdd.methods.outliers.columns import NumberColumn, Table, in_threads
from fastsvdd.runtime.array_ops import Centers, DenseScorer

# These were chosen on ADBench's and MacrOData's tables. The mean AUC is flat around them.
_SAMPLE_ROWS = 768  # Of one model.
_STRICT_SHARE, _LENIENT_SHARE = 0.65, 0.9  # Of its sample, that a model trusts.
_STRICT_CENTERS, _LENIENT_CENTERS = 64, 256
_LENIENT_EVERY = 4  # One model in so many is lenient.
_GROUPS, _GROUP_ROWS = 8, 16  # A row's nearness to others is its mean distance to the nearest of each such group.
_LARGEST_CLUSTER = 0.18  # Rows that lie apart are distrusted, unless more than this share of all rows lies with them.
_APART = 2  # They lie apart if reaching that share takes so many times the usual distance.
_TAIL_WEIGHT = 0.2  # Of the columns' own tails, beside the distance.
_SPARE_ROWS = 10  # Whitening takes this many more rows than columns.
_RIDGE = 0.01  # As a share of the mean variance.
_LEAST_VARIANCE = 0.1  # Without it, whitening would blow up a column that happens to be constant among trusted rows.

_FEWEST_MODELS, _MOST_MODELS = 8, 32
_MODEL_CELLS = 1 << 24  # Small tables can afford more models, and so get steadier scores.
_CHUNK_CELLS = 1 << 18
LARGE_SAMPLE_ROWS = 3072  # For one covariance of the whole table.
_MOST_IMPUTING_STEPS = 6
_TINY = 1e-9  # Keeps a divisor or a logarithm's argument from 0.


def whitening(rows: np.ndarray) -> np.ndarray:
    """A matrix that evens out the rows' spread over all directions, and keeps their total variance.

    If the rows are too few for their columns to show any directions, it is a vector of ones.
    """
    count, width = rows.shape
    if not 0 < width <= count - _SPARE_ROWS:
        return np.ones(width, np.float32)
    centred = rows - rows.mean(axis=0)
    covariance = (centred.T @ centred).astype(float) / count
    np.fill_diagonal(covariance, covariance.diagonal().clip(_LEAST_VARIANCE))
    total, ridge = covariance.trace(), _RIDGE * covariance.diagonal().mean()
    root = np.linalg.inv(np.linalg.cholesky(covariance + ridge * np.eye(width))).T
    # With the ridge, the whitened variances would sum to the width.
    return (root * np.sqrt(total / (width - ridge * np.square(root).sum()))).astype(np.float32)


def _measured(rows: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """The rows times a matrix, or times a weight for each coordinate."""
    return rows @ metric if metric.ndim == 2 else rows * metric


def measurer(metric: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """``_measured`` for use between native calls. After a product, BLAS's idle threads would keep the cores busy."""
    if metric.ndim == 1:
        return lambda rows: rows * metric
    layer = np.column_stack([metric.T, 0 * metric[0]])
    return DenseScorer(0, [layer], 0, metric[0], 0).outputs


def _lowest(values: np.ndarray, share: float) -> np.ndarray:
    return values <= np.sort(values)[math.ceil(share * (len(values) - 1))]


def _from_middle(sample: np.ndarray, trusted: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Each row's distance from the trusted rows' mean, under the ``whitening`` of ``shape``."""
    return np.linalg.norm(_measured(sample - sample[trusted].mean(axis=0), whitening(shape)), axis=1)


def _bulk(sample: np.ndarray) -> np.ndarray:
    """Which rows to trust: those near many others, and then those inside the ellipsoid of these."""
    size = max(2, min(_GROUP_ROWS, len(sample) // _GROUPS))
    count, squares = size * min(_GROUPS, len(sample) // size), np.square(sample).sum(axis=1)
    distances = np.sqrt(np.abs(squares[:count, None] + squares - 2 * sample[:count] @ sample.T))
    np.fill_diagonal(distances, np.inf)
    nearest = distances.reshape(-1, size, len(sample)).min(axis=1).mean(axis=0)
    # The rows of a tight cluster are near each other too. What gives them away is how far they must reach for more.
    reach = np.sort(distances.T)[:, int(_LARGEST_CLUSTER * count)]
    trusted = _lowest(np.where(reach > _APART * np.median(reach), nearest + reach, nearest), _STRICT_SHARE)
    for _ in range(2):
        trusted = _lowest(_from_middle(sample, trusted, sample[trusted]), _STRICT_SHARE)
    return trusted


def with_indicators(root: np.ndarray, width: int) -> np.ndarray:
    """The numbers' ``whitening`` as a metric of all coordinates, which leaves the indicators as they are."""
    if root.ndim == 1:
        return np.ones(width, np.float32)
    metric = np.eye(width, dtype=np.float32)
    metric[: len(root), : len(root)] = root
    return metric


class _Model:
    """The distance to the nearest trusted row of a small sample.

    A strict model trusts only the bulk, so that it sees even a large cluster of bad rows, and stresses some columns by
    chance. A lenient one knows the table's fringes too, and is whitened, so that it sees values that contradict each
    other.
    """

    def __init__(self, table: Table, seen: np.ndarray, lenient: bool, rng: np.random.Generator) -> None:
        rows, count = table.coordinates(table.cells(seen)), len(table.numbers)
        metric = np.sqrt(rng.exponential(size=rows.shape[1]), dtype=np.float32)
        if count and len(rows) > 2:
            numbers = rows[:, :count]
            trusted = _bulk(numbers)
            if lenient:
                trusted = _lowest(_from_middle(numbers, trusted, numbers), _LENIENT_SHARE)
                metric = with_indicators(whitening(numbers[trusted]), len(metric))
            rows = rows[trusted]
        centers = _measured(rows[-(_LENIENT_CENTERS if lenient else _STRICT_CENTERS) :], metric)
        self.seen, self.measure = seen, measurer(metric)
        self.centers = Centers(np.array(list({row.tobytes(): row for row in centers}.values())))


def distances(table: Table, rng: np.random.Generator) -> np.ndarray:
    """Each row's mean distance over the models that have not seen it, with what its rare cells add."""
    count, width = len(table), table.coordinates(table.cells(slice(1))).shape[1]
    models = []
    for pair in range(int(np.clip(_MODEL_CELLS // (max(count, 8 * width) * width), _FEWEST_MODELS, _MOST_MODELS)) // 2):
        # The two models of a pair share no row, so at least half of all models judge each row.
        for seen in np.array_split(rng.choice(count, min(count, 2 * _SAMPLE_ROWS), replace=False), 2):
            models.append(_Model(table, seen, pair % _LENIENT_EVERY == 0, rng))

    totals, judges, size = np.zeros(count), np.full(count, len(models)), max(256, _CHUNK_CELLS // width)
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


class Gaussian:
    """What a row's other numbers suggest for some of them, if the rows were Gaussian like this sample."""

    def __init__(self, sample: np.ndarray) -> None:
        self._mean, self.root = sample.mean(axis=0), whitening(sample)
        self._precision = _measured(self.root, self.root.T)

    def regress(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The suggestion for one cell in each row."""
        if self.root.ndim == 1:
            return self._mean[columns]
        pulls = np.vecdot(self._mean - rows, self._precision[columns])
        return rows[np.arange(len(rows)), columns] + pulls / self._precision[columns, columns]

    def impute(self, rows: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The rows, with the suggestions for all cells that are marked as ``free``."""

        def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.vecdot(left, right)[:, None] + _TINY

        # Conjugate gradients, which are exact after as many steps as a row has free cells.
        step = residual = _measured(self._mean - rows, self._precision) * free
        for _ in range(min(_MOST_IMPUTING_STEPS, free.sum(axis=1).max())):
            curved, before = _measured(step, self._precision) * free, dot(residual, residual)
            length = before / dot(step, curved)
            rows, residual = rows + length * step, residual - length * curved
            step = residual + dot(residual, residual) / before * step
        return rows


def fill_gaps(table: Table, rng: np.random.Generator) -> None:
    """Puts each missing number where the row's other numbers suggest, so that it contradicts none of them."""
    gappy = np.flatnonzero(np.logical_or.reduce([column.kinds for column in table.numbers], initial=False))
    if not len(gappy):
        return
    width, sample = len(table.numbers), rng.choice(len(table), min(len(table), LARGE_SAMPLE_ROWS), replace=False)
    impute = Gaussian(table.cells(sample)[:, :width]).impute
    for part in np.array_split(gappy, 1 + len(gappy) * width // _CHUNK_CELLS):
        free = np.array([column.kinds[part] > 0 for column in table.numbers]).T
        for column, values in zip(table.numbers, impute(table.cells(part)[:, :width], free).T, strict=True):
            column.coordinates[part] = values
