"""Scores each row by its distance from the bulk of the table, as models that have not seen it measure that."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastsvdd.methods.outliers.columns import NumberColumn, Table, in_threads
from fastsvdd.runtime.array_ops import Centers

# These were chosen on ADBench's and MacrOData's tables. The mean AUC is flat around them.
_SAMPLE_ROWS = 768  # Of one model.
_STRICT_SHARE, _LENIENT_SHARE = 0.65, 0.9  # Of its sample, that a model trusts.
_STRICT_CENTERS, _LENIENT_CENTERS = 64, 256
_LENIENT_EVERY = 4  # One model in so many is lenient.
_GROUPS, _GROUP_ROWS = 8, 16  # A row's nearness to others is its mean distance to the nearest of each such group.
_LARGEST_CLUSTER = 0.18  # Rows that lie apart are distrusted, unless more than this share of all rows lies with them.
_APART = 2  # They lie apart if reaching that share takes so many times the usual distance.
_TAIL_WEIGHT = 0.2  # Of the columns' own tails, beside the distance.
_RIDGE = 0.01  # As a share of the mean variance.
_LEAST_VARIANCE = 0.1  # Without it, whitening would blow up a column that happens to be constant among trusted rows.

_FEWEST_MODELS, _MOST_MODELS = 8, 32
_MODEL_CELLS = 1 << 24  # Small tables can afford more models, and so get steadier scores.
_CHUNK_CELLS = 1 << 18


def _covariance(rows: Tensor) -> Tensor | None:
    """None if the rows are too few for their columns to show any directions."""
    if len(rows) < rows.shape[1] + 10:
        return None
    centred = rows - rows.mean(0)
    covariance = (centred.T @ centred).double() / len(rows)
    covariance.diagonal().clamp_(min=_LEAST_VARIANCE)
    return covariance


def whitening(rows: Tensor) -> Tensor:
    """A symmetric matrix that evens out the rows' spread over all directions, and keeps their total variance.

    If the rows show no directions, it is a vector of ones.
    """
    if (covariance := _covariance(rows)) is None:
        return rows.new_ones(rows.shape[1])
    variances, directions = torch.linalg.eigh(covariance)
    stretch = (variances + _RIDGE * variances.mean()).rsqrt()
    stretch *= (variances.sum() / (variances * stretch.square()).sum()).sqrt()
    return ((directions * stretch) @ directions.T).float()


def measured(rows: Tensor, metric: Tensor) -> Tensor:
    """The rows times a matrix, or times a weight for each coordinate."""
    return rows @ metric if metric.dim() == 2 else rows * metric


def _lowest(values: Tensor, share: float) -> Tensor:
    return values <= values.quantile(share, interpolation="higher")


def _from_middle(sample: Tensor, trusted: Tensor, shape: Tensor) -> Tensor:
    """Each row's distance from the trusted rows' mean, up to a factor, under the ``whitening`` of ``shape``."""
    offsets = sample - sample[trusted].mean(0)
    if (covariance := _covariance(shape)) is not None:  # For lengths, a triangular factor does as well, and is quicker.
        covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean())
        offsets = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance).float(), offsets.T, upper=False).T
    return offsets.norm(dim=1)


def _bulk(sample: Tensor) -> Tensor:
    """Which rows to trust: those near many others, and then those inside the ellipsoid of these."""
    size = max(2, min(_GROUP_ROWS, len(sample) // _GROUPS))
    distances = torch.cdist(sample[: size * min(_GROUPS, len(sample) // size)], sample).fill_diagonal_(1e6)
    nearest = distances.view(-1, size, len(sample)).amin(1).mean(0)
    # The rows of a tight cluster are near each other too. What gives them away is how far they must reach for more.
    reach = torch.from_numpy(np.sort(distances.numpy().T)[:, int(_LARGEST_CLUSTER * len(distances))])
    trusted = _lowest(torch.where(reach > _APART * reach.median(), nearest + reach, nearest), _STRICT_SHARE)
    for _ in range(2):
        trusted = _lowest(_from_middle(sample, trusted, sample[trusted]), _STRICT_SHARE)
    return trusted


@dataclass
class _Model:
    """The distance to the nearest trusted row of a small sample.

    A strict model trusts only the bulk, so that it sees even a large cluster of bad rows, and stresses some columns by
    chance. A lenient one knows the table's fringes too, and is whitened, so that it sees values that contradict each
    other.
    """

    seen: np.ndarray
    metric: Tensor
    centers: Centers

    @classmethod
    def learn(cls, table: Table, seen: np.ndarray, lenient: bool, rng: np.random.Generator) -> "_Model":
        rows, count = table.coordinates(seen), len(table.numbers)
        metric = torch.from_numpy(np.sqrt(rng.exponential(size=rows.shape[1]), dtype=np.float32))
        if count and len(rows) > 2:
            numbers = rows[:, :count]
            trusted = _bulk(numbers)
            if lenient:
                trusted = _lowest(_from_middle(numbers, trusted, numbers), _LENIENT_SHARE)
                root, indicators = whitening(numbers[trusted]), rows.new_ones(rows.shape[1] - count)
                metric = torch.block_diag(root, indicators.diag()) if root.dim() == 2 else torch.cat([root, indicators])
            rows = rows[trusted]
        centers = measured(rows[-(_LENIENT_CENTERS if lenient else _STRICT_CENTERS) :], metric).numpy()
        return cls(seen, metric, Centers(np.array(list({row.tobytes(): row for row in centers}.values()))))


def distances(table: Table, rng: np.random.Generator) -> np.ndarray:
    """Each row's mean distance over the models that have not seen it, with what its rare cells add."""
    count, width = len(table), table.coordinates(slice(1)).shape[1]
    models = []
    for pair in range(int(np.clip(_MODEL_CELLS // (max(count, 8 * width) * width), _FEWEST_MODELS, _MOST_MODELS)) // 2):
        # The two models of a pair share no row, so at least half of all models judge each row.
        for seen in np.array_split(rng.choice(count, min(count, 2 * _SAMPLE_ROWS), replace=False), 2):
            models.append(_Model.learn(table, seen, pair % _LENIENT_EVERY == 0, rng))

    totals, judges, size = np.zeros(count), np.full(count, len(models)), max(256, _CHUNK_CELLS // width)
    for first in range(0, count, size):
        rows = table.coordinates(slice(first, first + size)).contiguous()
        for model in models:
            lengths = torch.from_numpy(model.centers.distances(measured(rows, model.metric).numpy())).sqrt_().numpy()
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
    logarithms = np.log(distances + 0.2 * distances.mean() + 1e-9)
    tails = sum(in_threads(NumberColumn.surprises, table.numbers, len(table)), np.zeros(len(table), np.float32))
    logarithms += _TAIL_WEIGHT * logarithms.std() / max(tails.std(), 1) * tails
    return np.exp(logarithms - np.median(logarithms))


def fill_gaps(table: Table, rng: np.random.Generator) -> None:
    """Puts each missing number where the row's other numbers suggest, so that it contradicts none of them."""
    gappy = np.flatnonzero(np.logical_or.reduce([column.gaps for column in table.numbers], initial=False))
    if not len(gappy):
        return
    width = len(table.numbers)
    sample = table.coordinates(rng.choice(len(table), min(len(table), 4 * _SAMPLE_ROWS), replace=False))[:, :width]
    mean, root = sample.mean(0), whitening(sample)
    precision = measured(root, root)
    for part in np.array_split(gappy, 1 + len(gappy) * width // _CHUNK_CELLS):
        rows = table.coordinates(part)[:, :width]
        free = torch.from_numpy(np.array([column.gaps[part] for column in table.numbers])).T
        # Conjugate gradients on the missing coordinates. So many steps are exact for so many gaps in a row.
        step = residual = measured(mean - rows, precision) * free
        for _ in range(min(6, int(free.sum(1).max()))):
            curved, before = measured(step, precision) * free, residual.square().sum(1, keepdim=True) + 1e-12
            length = before / ((step * curved).sum(1, keepdim=True) + 1e-12)
            rows, residual = rows + length * step, residual - length * curved
            step = residual + residual.square().sum(1, keepdim=True) / before * step
        for column, values in zip(table.numbers, rows.T.numpy(), strict=True):
            column.coordinates[part] = values
