"""``find_outliers``: which rows are flagged, and the cells whose correction brings each nearest to the normal rows."""

from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.reasons import SEARCH_STEPS, Corrector, Reason, Reasons
from fastsvdd.data.reader import tables_in
from fastsvdd.data.rows import ArrayRows, read_array
from fastsvdd.data.schema import Accepts, Schema
from fastsvdd.methods.outliers import scores as scoring
from fastsvdd.methods.outliers.columns import Table, in_threads
from fastsvdd.runtime.array_ops import Expansion, KernelFunction
from fastsvdd.runtime.parameters import require_integer, require_number

DEFAULT_RATE = 0.01
BLANK = Schema("find_outliers", accepts=Accepts(gaps=True))

_CLEAR_UNITS, _CLEAR_DEVIATIONS = 2, 5  # A clear outlier's distance passes the upper quartile by both of these.
_NORMAL_SHARE = 0.99  # Reasons compare a row with those among this share of the lowest scores.
_MOST_REASONS = 3
_LEAST_SHARE = 0.15  # A further reason must remove this share of the row's squared distance, and more than 1.
# Long or wide tables have many cells to explain, so they are compared with fewer normal rows.
_FEWEST_COMPARED, _COMPARED_CELLS = 128, 1 << 28


class Outlier(NamedTuple):
    """A strange row. ``find_outliers`` describes the fields."""

    row: int
    score: float
    p_value: float
    reasons: Reasons


class Outliers(list[Outlier]):
    """A list of outliers, which also knows each column's role and how many rows were flagged."""

    roles: dict[Any, str]
    flagged: int


def find_outliers(
    X: Any, top: int | None = None, *, false_alarm_rate: float = DEFAULT_RATE, random_state: int | None = 0
) -> Outliers:
    """The strangest rows of one unlabelled table, the strangest first, with reasons.

    Each row is judged by models that have not seen it, and that trust only the bulk of the table, so a cluster of bad
    rows does not hide itself.

    Parameters
    ----------
    X : matrix, or pandas, polars or Arrow table
        The table as it comes. Numbers and categories are judged, gaps included, and so is the time between two time
        columns. Times themselves, identifiers and free text are not.
    top : int or None
        How many rows to return. None returns those that are flagged.
    false_alarm_rate : float in [0, 1]
        Rows that lie clearly apart are always flagged, and so is this share of the others.
    random_state : int or None
        Seeds the models' samples. None draws new ones in each call.

    Returns
    -------
    list of Outlier
        Named tuples. ``row`` is a position. ``score`` is 1 for the median row, and higher is stranger. ``p_value`` is
        the share of the rows, clear outliers aside, that are at least as strange. ``reasons`` holds up to three of
        ``(column, value, expected)``, the largest first. The list's ``roles`` says what each column was taken for, and
        its ``flagged`` counts the flagged rows.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> miles = rng.uniform(1, 10, 500)
    >>> trips = np.column_stack([miles, 3 + 2.5 * miles + rng.normal(0, 0.3, 500)])
    >>> trips[7] = 8, 6
    >>> find_outliers(trips, top=1)[0].row
    7
    """
    return outliers_in(read_table(X), top, false_alarm_rate, random_state)


def read_table(X: Any) -> Table:
    from fastsvdd.data.tables import Choices
    from fastsvdd.data.tables import Table as Input

    table = Input.read(tables_in(X) or [_as_matrix(X)], BLANK).without_summaries()
    return Table.of(*table.judged_columns(table.learn(BLANK, Choices())))


def outliers_in(table: Table, top: int | None, rate: float, seed: int | None) -> Outliers:
    if top is not None:
        require_integer("top", top, 0)
    require_number("false_alarm_rate", rate, 0, 1, "[]")
    if not table.columns:
        found = ", ".join(f"{name} ({role})" for name, role in table.roles.items())
        raise ValueError(f"The table has no numbers or categories to judge. Its columns: {found or 'none'}.")
    if len(table) < 3:
        raise ValueError(f"Finding outliers takes at least 3 rows, but the table has {len(table)}.")

    rng = np.random.default_rng(seed)
    scoring.fill_gaps(table, rng)
    distances = scoring.distances(table, rng)
    scores = scoring.scores(table, distances)
    ordered = np.sort(scores)
    usual = ordered[: len(table) - _count_clear(distances)]
    flagged = int((scores > usual[-1 - min(int(rate * len(usual)), len(usual) - 1)]).sum())
    count = flagged if top is None else min(top, len(table))
    rows = np.flatnonzero(scores >= ordered[-max(1, count)])
    rows = rows[np.argsort(-scores[rows], kind="stable")[:count]]  # Ties go in the order of the rows.

    # A row that is compared with itself has nothing to correct. The lower half is always kept, though.
    kept = max(min(int(_NORMAL_SHARE * len(usual)), len(table) - len(rows)), len(usual) // 2, 1)
    normal = np.flatnonzero(scores <= ordered[kept - 1])
    reasons = (
        _reasons_for(table, rows, rng.choice(normal, min(scoring.LARGE_SAMPLE_ROWS, len(normal)), False))
        if len(rows)
        else []
    )
    # A row is not compared with itself, and counts once.
    p_values = (len(usual) - np.searchsorted(usual, scores[rows]) + (scores[rows] > usual[-1])) / len(usual)
    outliers = Outliers(map(Outlier, rows.tolist(), scores[rows].tolist(), p_values.tolist(), reasons))
    outliers.roles, outliers.flagged = table.roles, flagged
    return outliers


def _count_clear(distances: np.ndarray) -> int:
    """How many rows lie so far from the rest that they are flagged at any rate."""
    median, quartile = np.quantile(distances, [0.5, 0.75], method="lower")
    deviation = (quartile - median) / 0.675  # As in a Gaussian.
    return int(np.count_nonzero(distances > quartile + max(_CLEAR_UNITS, _CLEAR_DEVIATIONS * deviation)))


def _as_matrix(X: Any) -> np.ndarray:
    """In the order of columns, in which they are read."""
    values = X if isinstance(X, np.ndarray) and X.dtype.kind in "OU" else read_array(X).host()
    if values.ndim not in (1, 2):
        raise ValueError(f"X must be a table of rows and columns, but has shape {values.shape}.")
    values = values if values.ndim == 2 else values[:, None]
    by_column = np.empty(values.shape, values.dtype if values.dtype.kind in "OU" else np.float64, order="F")
    chunks = ArrayRows(values).chunks()  # These fit the cache.
    in_threads(lambda rows: np.copyto(by_column[rows], values[rows]), chunks, len(values))
    return by_column


class _NormalRows(Corrector):
    """Corrects ``Table.cells`` towards a sample of normal rows."""

    def __init__(self, table: Table, normal: np.ndarray) -> None:
        self._table, self._count, sample = table, len(table.numbers), table.cells(normal)
        points = table.coordinates(sample)
        self._gaussian = scoring.Gaussian(points[:, : self._count])
        points = self._gaussian.whiten(
            points[: max(_FEWEST_COMPARED, _COMPARED_CELLS // len(table) // len(table.columns))]
        )
        ones, origin = np.ones(len(points)), np.zeros(points.shape[1])
        self._log_density = Expansion(points, ones, KernelFunction("rbf"), origin, single=True, logarithmic=True)
        self.usual = np.median(self.squares(sample[:_FEWEST_COMPARED]))

        columns, choices = np.sort(sample.T), {}
        for at, cells in enumerate(columns):
            if at >= self._count or np.count_nonzero(np.diff(cells)) < SEARCH_STEPS:  # Trying all is then as quick.
                values, counts = np.unique(cells, return_counts=True)
                choices[at] = values[np.argsort(-counts, kind="stable")]
        # A column that is constant among the normal rows still needs a deviation.
        spread = np.array([columns[:, len(sample) // 2], columns.std(axis=1) + 0.1, columns[:, 0], columns[:, -1]])
        spread[:, self._count :] = np.nan
        super().__init__(self.squares, spread, choices)

    def squares(self, cells: np.ndarray) -> np.ndarray:
        """The squared distance to the nearest normal row, smoothed so that no single row decides what is expected."""
        return -self._log_density(self._gaussian.whiten(self._table.coordinates(cells)))

    def imputed(self, cells: np.ndarray, free: np.ndarray) -> np.ndarray:
        numbers = self._gaussian.impute(cells[:, : self._count], free[:, : self._count])
        return np.hstack([numbers, cells[:, self._count :]])

    def _rough(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A regression on the other numbers is a far better first correction than the column's middle."""
        values, own = super()._rough(rows, columns), np.flatnonzero(~self._is_discrete[columns])
        at = columns[own]
        values[own] = self._gaussian.regress(rows[own, : self._count], at).clip(self._low[at], self._high[at])
        return values


def _reasons_for(table: Table, rows: np.ndarray, normal: np.ndarray) -> list[Reasons]:
    """For each of the rows, its reasons. A later one is judged with the earlier ones' cells corrected."""
    reference, cells = _NormalRows(table, normal), table.cells(rows)
    rarities = np.array([column.rarities[column.kinds[rows]] for column in table.columns]).T

    def excess(cells: np.ndarray, rarities: np.ndarray) -> np.ndarray:
        return reference.squares(cells) - reference.usual + np.square(rarities).sum(axis=1)

    left, gains = excess(cells, rarities), np.full(cells.shape, np.nan)  # Only a blamed cell has a gain.
    needed, unsettled = np.maximum(_LEAST_SHARE * left, 1), np.arange(len(rows))
    for turn in range(_MOST_REASONS):
        trial, rare, free = cells[unsettled], rarities[unsettled], ~np.isnan(gains[unsettled])
        columns = reference.blame(trial, rare)
        cell = np.arange(len(trial)), columns
        is_wild, is_new = reference.wild_cells(trial, rare)[cell], ~free[cell]
        free[cell], rare[cell] = True, 0
        if turn:  # Cells that are wrong together hold each other in place, so they must move together.
            trial = reference.imputed(trial, free)
        trial[cell] = reference.correct(trial, columns)
        gain = left[unsettled] - excess(trial, rare)

        pays = is_wild | (gain > needed[unsettled])
        counts = is_new & (pays | (turn == 0))
        unsettled = unsettled[counts]
        cells[unsettled], rarities[unsettled] = trial[counts], rare[counts]
        gains[unsettled, columns[counts]] = gain[counts]
        left[unsettled] -= gain[counts]
        unsettled = unsettled[pays[counts] & (left > needed)[unsettled]]
        if not len(unsettled):
            break

    found: list[list[tuple[float, int, Reason]]] = [[] for _ in rows]
    for at, column in enumerate(table.columns):
        if len(blamed := np.flatnonzero(~np.isnan(gains[:, at]))):
            pairs = zip(column.values(rows[blamed]), column.values_at(cells[blamed, at]), strict=True)
            for row, pair in zip(blamed, pairs, strict=True):
                found[row].append((-gains[row, at], at, Reason(column.name, *pair)))
    return [Reasons(reason for *_, reason in sorted(own)) for own in found]
