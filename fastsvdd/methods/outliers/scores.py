"""Scores a row by how far it lies from the bulk of the table, and by the evidence that one of its cells is wrong."""

import numpy as np

from fastsvdd.methods.outliers.columns import CELLS_AT_ONCE, Scale, Table, compressed
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Expansion, KernelFunction

# These were chosen on the benchmarks' tables, and those of the evidence on half of them.
_COMPARED_ROWS, _COMPARED_PAIRS = 1024, 1 << 25  # Each row is compared with about so many of the sample.
_BULK_SHARE = 0.7  # Of the rows, those that distances are measured from.
_REGRESSED_SHARE = 0.9  # Of the rows, those that the regressions learn from.
_LARGEST_CLUSTER = 0.135  # Rows that lie apart are no part of the bulk, unless this share of all rows lies with them.
_SHARPNESS = 10  # The kernel falls by a factor of e so many times within a usual row's reach for such a share.
_MAHALANOBIS_POWER = 0.1  # The distance is multiplied by this power of the squared one from the logarithms' middle.
# On each side, the outer and the inner tail end at the first two of these shares, and both begin at the third.
_TAIL_SHARES = np.array([0.004, 0.03, 0.1])
# The most evidence that the inner tail gives, and at how many of its lengths it gives half of that.
_REPEATED_EVIDENCE, _HALF_REPEATED = 2.5, 6
_SUSPECT_SHARE = 0.04  # Evidence raises only so many of the rows. Weaker evidence says less than the distance does.
_EVIDENCE_WEIGHT = 32  # Evidence of 1 then counts for more than nearly any distance.
_CLEAR_EVIDENCE, _CLEAR_UNITS = 3, 2  # A row is clearly wrong, or lies clearly apart.
_CLEAR_QUARTILES = 7.4  # From the median to the upper quartile. In a Gaussian, so many make five deviations.

_NOISE = 0.01  # In a column's units. Smaller deviations mean nothing.
_FARTHEST = 1e4  # In a column's units. Beyond it, a regression's sums would lose the row's other cells.
_WIDEST_BLOCK, _ROWS_A_COLUMN = 128, 5
_MOST_IMPUTING_STEPS = 6
_TINY = 1e-9  # Keeps a divisor from 0.
_ABOVE_ROUNDING = 1.001  # Keeps a difference of two large squares in float32 from being rounding alone.


class Gaussian:
    """A sample's mean and covariance, as if each column had so much more ``noise``.

    Columns are related only within blocks, so the work grows with the cells and a short sample is not overfitted.
    """

    def __init__(self, sample: np.ndarray, noise: float = 0.1) -> None:
        sample = np.nan_to_num(sample)  # A gap is at its column's median.
        (count, self._width), self._mean = sample.shape, sample.mean(axis=0)
        self._blocks = 1 + self._width // min(_WIDEST_BLOCK, 2 + count // _ROWS_A_COLUMN)
        centred = self._in_blocks(sample - self._mean).astype(float)
        self._precision = np.linalg.inv(centred @ centred.mT / count + noise**2 * np.eye(centred.shape[1]))
        # Of each column, given the others.
        self.variances = 1 / self._precision.diagonal(0, 1, 2).ravel()[: self._width].astype(np.float32)

    def _in_blocks(self, rows: np.ndarray) -> np.ndarray:
        padding = np.zeros((-self._width % self._blocks, len(rows)), rows.dtype)
        return np.vstack([rows.T, padding]).reshape(self._blocks, -1, len(rows))

    def _times(self, matrices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return (matrices.astype(np.float32) @ self._in_blocks(rows)).reshape(-1, len(rows))[: self._width].T

    def residuals(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell less what the rest of its row predicts, and each row's squared Mahalanobis distance."""
        pulls = self._times(self._precision, centred := rows - self._mean)
        return pulls * self.variances, abs((pulls * centred).sum(axis=1))

    def imputed(self, rows: np.ndarray) -> np.ndarray:
        """The rows with their likeliest values in place of NaNs, so that a gap contradicts nothing."""
        if not (free := np.isnan(rows)).any():
            return rows

        def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return (left * right).sum(axis=1, keepdims=True) + _TINY

        # Conjugate gradients, which are exact after as many steps as a row has gaps.
        rows = np.where(free, self._mean, rows)
        step = residual = self._times(self._precision, self._mean - rows) * free
        for _ in range(min(_MOST_IMPUTING_STEPS, free.sum(axis=1).max())):
            curved, before = self._times(self._precision, step) * free, dot(residual, residual)
            length = before / dot(step, curved)
            rows, residual = rows + length * step, residual - length * curved
            step = residual + dot(residual, residual) / before * step
        return rows


def _lowest(values: np.ndarray, share: float = _BULK_SHARE) -> np.ndarray:
    return values <= np.quantile(values, share)


def _tails(sample: np.ndarray, steps: np.ndarray) -> Scale:
    """It says how far values lie out in their columns' tails, in lengths of the tail on that side.

    So at a hard edge, such as a total that always holds, a small step counts, and a long tail excuses a large one.
    """
    ordered, places = np.sort(sample, axis=0), np.ceil(_TAIL_SHARES * len(sample)).astype(int)
    (*lows, lower), (*highs, upper) = ordered[places], ordered[-1 - places]
    least = steps + 2 / len(sample)  # A short sample cannot show that a tail is shorter.

    def evidence(values: np.ndarray) -> np.ndarray:
        below, above, faint = lower - values, values - upper, _TINY * abs(values)
        outer, inner = (
            np.maximum(np.maximum(below / (lower - low + least), above / (high - upper + least)), faint)
            for low, high in zip(lows, highs, strict=True)
        )
        # An error that repeats lengthens the outer tail. The inner one shows it, but so it does a sound minority.
        return np.maximum(outer, _REPEATED_EVIDENCE * inner / (inner + _HALF_REPEATED))

    return evidence


class Regressions:
    """Predicts each cell from the rest of its row, on a linear scale and on a logarithmic one."""

    def __init__(self, table: Table, sample: np.ndarray) -> None:
        self._table, self._sample, self._cells = table, sample, table.cells(sample)
        self._gaussians = [
            Gaussian(points[_lowest(np.nansum(points * points, axis=1), _REGRESSED_SHARE)], _NOISE)
            for points in self._points(self._cells)
        ]
        self._tails = [_tails(each, table.steps) for each in self._deviations(self._cells)[0]]

    def _points(self, cells: np.ndarray) -> list[np.ndarray]:
        table = self._table
        return [table.points(cells, scale).clip(-_FARTHEST, _FARTHEST) for scale in (table.linear, table.logarithmic)]

    def _filled(self, cells: np.ndarray) -> list[np.ndarray]:
        return list(map(Gaussian.imputed, self._gaussians, self._points(cells)))

    def _deviations(self, cells: np.ndarray) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """The numbers' deviations from each regression and from their medians, and what else ``judge`` returns."""
        found, filled = [], self._filled(cells)
        for gaussian, points in zip(self._gaussians, filled, strict=True):
            residuals, squares = gaussian.residuals(points)
            # What is left of the row's distance once the cell is corrected. As in a multivariate t distribution, a
            # row whose other cells are extreme too may miss the prediction by more.
            left = (squares * _ABOVE_ROUNDING + 2)[:, None] - residuals * residuals / gaussian.variances
            found.append(residuals * np.sqrt(points.shape[1] / left.clip(1)))
        return [each[:, : self._table.width] for each in (*found, points)], filled[0], squares

    def judge(self, cells: np.ndarray, rarities: np.ndarray) -> tuple[np.ndarray, ...]:
        """The evidence against each cell by itself, and given the rest of its row. By chance it is seldom above 2.

        Then come the rows as points for distances, and their squared Mahalanobis distances on the logarithmic scale.
        """
        width, (deviations, points, squares) = self._table.width, self._deviations(cells)
        is_filled = ~np.isnan(cells[:, :width])
        linear, logarithmic, own = (
            tails(each) * is_filled for tails, each in zip(self._tails, deviations, strict=True)
        )
        alone, together = rarities + (rarities > 0), np.zeros_like(rarities)
        alone[:, :width], together[:, :width] = np.maximum(alone[:, :width], own), np.maximum(linear, logarithmic)
        return alone, together, compressed(points).copy(), squares

    def expecting(self, cells: np.ndarray, own: np.ndarray, columns: np.ndarray) -> dict[int, np.ndarray]:
        """For gaps in these columns, the sample's rows that hold the likeliest values, other than the cells' own.

        So an expected value is one that its column has: it is in range, and whole where the others are.
        """
        table, filled, known, rows = self._table, self._filled(cells), self._points(self._cells), {}
        for at in columns:
            values, places = np.unique(self._cells[:, at], return_index=True)
            if at < table.width:
                scale = np.argmin([gaussian.variances[at] for gaussian in self._gaussians])
                scaled, wanted = known[scale][places, at], filled[scale][:, at]
                nearest = np.searchsorted(
                    (scaled[1:] + scaled[:-1]) / 2, wanted
                )  # A gap comes last, and is not reached.
                nearest += (values[nearest] == own[:, at]) * np.where(wanted > scaled[nearest], 1, -1)
                # A step past either end turns back.
                rows[at] = self._sample[np.pad(places[: max(1, (values == values).sum())], 1, "reflect")[nearest + 1]]
            else:
                is_own = table.indicated == at
                shares = filled[1][:, table.width :][:, is_own] + 9
                shares *= (table.codes[is_own] != own[:, [at]]) * (table.codes[is_own] > 0)
                rows[at] = table.holders[is_own][shares.argmax(axis=1)]
        return rows


def _bulk(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Which points are the bulk, and a gamma that suits their spacing."""
    # The rows of a tight cluster are near each other too. What gives them away is how far they must reach for more.
    squares, place = np.square(points).sum(axis=1), 1 + int(_LARGEST_CLUSTER * len(points))
    reach = squares + np.partition(squares - 2 * points @ points.T, place)[:, place]
    is_bulk = _lowest(reach)
    for _ in range(2):  # Then the bulk is made an ellipsoid.
        is_bulk = _lowest(Gaussian(points[is_bulk]).residuals(points)[1])
    return is_bulk, _SHARPNESS / (np.median(reach) + _NOISE)


def scores_of(table: Table, sample: np.ndarray) -> tuple[np.ndarray, int]:
    """The scores, which are about 1 for the median row, and how many rows are clearly wrong or clearly apart."""
    regressions = Regressions(table, sample)
    # A short table has time for more rows, and so gets steadier distances.
    sample = sample[: np.clip(_COMPARED_PAIRS // len(table), _COMPARED_ROWS // 2, _COMPARED_ROWS * 2)]
    is_bulk, gamma = _bulk(points := regressions.judge(table.cells(sample), table.rarities[sample])[2])
    bulk, own = points[is_bulk], np.zeros((len(table), 2), int)
    # The logarithm of a Gaussian kernel's mean over the bulk. Far from it, that is −gamma × the squared distance.
    shares, origin = np.full(len(bulk), 1 / len(bulk)), bulk.mean(axis=0, dtype=float)
    density = Expansion(bulk, shares, KernelFunction("rbf", gamma), origin, single=True, logarithmic=True)
    own[sample[is_bulk]] = np.arange(is_bulk.sum())[:, None] + [0, 1]  # No row is compared with itself.
    size = 1 + CELLS_AT_ONCE // len(table.columns)

    def measure(first: int) -> list[np.ndarray]:
        rows = slice(first, first + size)
        *evidence, points, squares = regressions.judge(table.cells(rows), table.rarities[rows])
        # This is the distance to the nearest row of the bulk, smoothed over those that are nearly as near.
        return [np.sqrt(np.abs(density(points, own[rows])) / gamma), np.maximum(*evidence).max(axis=1), squares]

    # Each thread takes whole chunks, so its native calls need no others.
    with native.workers(native.threads()) as threads:
        distances, evidence, squares = np.hstack(list(threads.map(measure, range(0, len(table), size))))
    strangeness = (distances + 0.5) * (squares + 1) ** _MAHALANOBIS_POWER  # Most rows may be at no distance.

    # An error that repeats widens its column's usual range. But then a gap in the distances sets its rows apart.
    farthest = np.sort(distances)[int((1 - _LARGEST_CLUSTER) * len(table)) :]
    gaps = np.maximum.accumulate(np.diff(farthest, prepend=farthest[0]))[farthest.searchsorted(distances)]
    excess = np.maximum(evidence - np.quantile(evidence, 1 - _SUSPECT_SHARE), gaps / _CLEAR_UNITS)
    scores = strangeness / np.median(strangeness) + _EVIDENCE_WEIGHT * np.log1p(excess * excess)

    median, quartile = np.quantile(distances, [0.5, 0.75])
    is_apart = distances > quartile + max(_CLEAR_UNITS, _CLEAR_QUARTILES * (quartile - median))
    return scores, (is_apart | (excess > _CLEAR_EVIDENCE)).sum()
