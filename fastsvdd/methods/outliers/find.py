"""``find_outliers``: which rows are flagged, and the cells whose correction brings each nearest to the normal rows."""

from collections import Counter
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from fastsvdd.core.reasons import Corrector, Reasons
from fastsvdd.data.reader import tables_in
from fastsvdd.data.rows import ArrayRows, read_array
from fastsvdd.data.schema import Accepts, Schema
from fastsvdd.methods.outliers.columns import Table
from fastsvdd.methods.outliers.scores import COMPARED_ROWS, Gaussian, Regressions, log_density, scores_of
from fastsvdd.runtime.parameters import require_integer, require_number

DEFAULT_RATE = 0.01
BLANK = Schema("find_outliers", accepts=Accepts(gaps=True))

_BLAS_LOCK = Lock()  # The limit on its threads is the whole process's, so calls take turns to set and restore it.
_MOST_REASONS = 3
_CHANCE_SQUARE = 6  # A sound row seldom has a squared z-score above this plus twice the logarithm of its cells.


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

    Rows with a cell that looks wrong come first: one that is far from what the rest of its row predicts, or that breaks
    a rule which nearly all rows keep. The others follow by their distance from the bulk of the table.

    Parameters
    ----------
    X : matrix, or pandas, polars or Arrow table
        The table as it comes. Numbers, dates and categories are judged, gaps included, and so is the time between two
        time columns. Identifiers and free text are not.
    top : int or None
        How many rows to return. None returns those that are flagged.
    false_alarm_rate : float in [0, 1]
        As many rows are flagged as are clearly wrong or apart, and this share of the others.
    random_state : int or None
        Seeds the sample that a large table is learned from. None draws a new one in each call.

    Returns
    -------
    list of Outlier
        Named tuples. ``row`` is a position. ``score`` is about 1 for the median row, and higher is stranger.
        ``p_value`` is the share of the rows, clear outliers aside, that are at least as strange. ``reasons`` holds up
        to three of ``(column, value, expected)``, the largest first. The list's ``roles`` says what each column was
        taken for, and its ``flagged`` counts the flagged rows.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> miles = rng.uniform(1, 10, 500)
    >>> trips = np.column_stack([miles, 3 + 2.5 * miles + rng.normal(0, 0.3, 500)])
    >>> trips[7] = 8, 6
    >>> find_outliers(trips, top=1)[0].row
    7
    """
    from fastsvdd.data.tables import Choices
    from fastsvdd.data.tables import Table as Input

    given = Input.read(tables_in(X) or [_as_matrix(X)], BLANK).without_summaries()
    return outliers_in(Table(*given.judged_columns(given.learn(BLANK, Choices()))), top, false_alarm_rate, random_state)


def outliers_in(table: Table, top: int | None, rate: float, seed: int | None) -> Outliers:
    if top is not None:
        require_integer("top", top, 0)
    require_number("false_alarm_rate", rate, 0, 1, "[]")

    sample = np.random.default_rng(seed).choice(len(table), table.sample_size, replace=False)
    with _BLAS_LOCK, threadpool_limits(1, "blas"):  # BLAS's idle threads would keep the cores from ours.
        regressions = Regressions(table, sample)
        scores, clear = scores_of(table, regressions, sample)
        ordered = np.sort(scores)
        usual = ordered[: len(table) - clear]
        flagged = int((scores > usual[-1 - min(int(rate * len(usual)), len(usual) - 1)]).sum())
        count = flagged if top is None else min(top, len(table))
        rows = np.flatnonzero(scores >= ordered[-max(1, count)])
        rows = rows[np.argsort(-scores[rows], kind="stable")[:count]]  # Ties go in the order of the rows.

        # A row that is compared with itself has nothing to correct. The lower half is always kept, though. The flagged
        # rows go by themselves, so that asking for more does not narrow what is normal for them.
        reasons = []
        for some, left_out in (rows[:flagged], flagged), (rows[flagged:], count):
            normal = sample[scores[sample] <= ordered[-1 - min(left_out, len(table) // 2)]]
            reasons += _reasons_for(table, some, regressions.judge(some)[0], normal) if len(some) else []
    # A row is not compared with itself, and counts once.
    p_values = (len(usual) - np.searchsorted(usual, scores[rows]) + (scores[rows] > usual[-1])) / len(usual)
    outliers = Outliers(map(Outlier, rows.tolist(), scores[rows].tolist(), p_values.tolist(), reasons))
    outliers.roles, outliers.flagged = table.roles, flagged
    return outliers


def _as_matrix(X: Any) -> np.ndarray:
    """In the order of columns, in which they are read."""
    values = X if isinstance(X, np.ndarray) and X.dtype.kind in "OU" else read_array(X).host()
    if values.ndim not in (1, 2):
        raise ValueError(f"X must be a table of rows and columns, but has shape {values.shape}.")
    by_column = np.empty_like(values, order="F")
    for rows in ArrayRows(values).chunks():  # These fit the cache.
        by_column[rows] = values[rows]
    return by_column if values.ndim == 2 else by_column[:, None]


def _reasons_for(table: Table, rows: np.ndarray, evidence: np.ndarray, normal: np.ndarray) -> list[Reasons]:
    """For each of the rows, its reasons. A later one is judged with the earlier ones' cells corrected."""
    width, rarities = table.width, table.rarities[rows]
    own, sample = table.on_scale_of_distances(rows), table.on_scale_of_distances(normal)
    gaussian = Gaussian(table.points(sample))

    def imputed(cells: np.ndarray, is_free: Any = False) -> np.ndarray:
        """With the likeliest numbers in the gaps and the free cells."""
        cells = np.where(is_free & (np.arange(cells.shape[1]) < width), np.nan, cells)
        cells[:, :width] = gaussian.imputed(table.points(cells))[:, :width]
        return cells

    corrector, free = _corrector(table, imputed(sample), gaussian), np.isnan(own)
    cells, left, blamed = imputed(own), np.arange(len(rows)), np.empty((len(rows), _MOST_REASONS), int)
    # A suspicion of 1 makes a suspect. At first, so does half of the evidence against the row's worst cell.
    hints = 2 * evidence / evidence.max(axis=1, keepdims=True)
    # A 0 among sizes lies near their range, while the sound end of a long tail may lie far outside its own. But on the
    # logarithmic scale the 0 is the wilder, so it is blamed first.
    logs, normal_logs = (table.logarithmic(table.cells(each)[:, :width]) for each in (rows, normal))
    is_tiny = np.zeros_like(free)
    is_tiny[:, :width] = logs < np.fmin.reduce(normal_logs) - 2
    for turn in range(_MOST_REASONS):
        is_tiny &= ~free
        squares = gaussian.residuals(table.points(imputed(cells[left], free[left])))[0] ** 2 / gaussian.variances
        suspicion = rarities[left] + hints
        suspicion[:, :width] += squares[:, :width] / (_CHANCE_SQUARE + 2 * np.log(width + 1))
        # A wild cell contradicts sound ones too, so it goes before them.
        has_wild = (corrector.wild_cells(cells, rarities) | is_tiny)[left].any(axis=1)
        suspicion[has_wild] = rarities[left[has_wild]]
        is_left = has_wild | (suspicion.max(axis=1) >= 1)
        if not len(left := left[is_left]):
            break
        columns = corrector.blame(cells[left], suspicion[is_left])
        columns = np.where(is_tiny[left].any(axis=1), is_tiny[left].argmax(axis=1), columns)
        blamed[left, turn:] = columns[:, None]  # A row without a further reason repeats its last.

        # Cells that are wrong together hold each other in place, so they must move together.
        free[left, columns], rarities[left, columns], hints = True, 0, 0
        cells[left] = imputed(cells[left], free[left])
        cells[left, columns] = corrector.correct(cells[left], columns)
        rarities[:, :width] *= free[:, :width]  # One correction mends a broken order.

    alike = {at: normal[_nearest_others(sample[:, at], cells[:, at], own[:, at])] for at in np.unique(blamed)}
    return [
        Reasons(
            reason
            for at in dict.fromkeys(blamed[place])
            # A row that is like all normal ones has nothing to correct.
            if (reason := table.reason(at, row, alike[at][place])).value != reason.expected
        )
        for place, row in enumerate(rows)
    ]


def _corrector(table: Table, sample: np.ndarray, gaussian: Gaussian) -> Corrector:
    """It corrects cells towards this sample of normal rows."""
    whiten = gaussian.whitener()
    density = log_density(whiten(table.points(sample[:COMPARED_ROWS])), 0.5)
    # A column that is constant among the normal rows still needs a deviation.
    spread = np.array([sample.mean(axis=0), sample.std(axis=0) + 0.1, sample.min(axis=0), sample.max(axis=0)])
    spread[:, table.width :] = np.nan
    choices = {
        at: [code for code, _ in Counter(sample[:, at].tolist()).most_common()]
        for at in range(table.width, len(table.columns))
    }
    # This is the squared distance to the nearest normal row, smoothed so that no single row decides.
    return Corrector(lambda cells: -density(whiten(table.points(cells))), spread, choices)


def _nearest_others(column: np.ndarray, wanted: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The positions of the values that are nearest to those wanted, other than the cells' own if they can be.

    So an expected value is one that its column has: it is in range, and whole where the others are.
    """
    values, positions = np.unique(column, return_index=True)
    nearest = np.searchsorted((values[1:] + values[:-1]) / 2, wanted)
    nearest += (values[nearest] == own) * np.where(wanted > own, 1, -1)
    return np.pad(positions, 1, "reflect")[nearest + 1]  # A step past either end turns back.
