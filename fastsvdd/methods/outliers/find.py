"""``find_outliers``: which rows are flagged, and the cells whose correction brings each nearest to the normal rows."""

from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from fastsvdd.core.reasons import Reasons
from fastsvdd.data.reader import tables_in
from fastsvdd.data.rows import ArrayRows, read_array
from fastsvdd.data.schema import Accepts, Schema
from fastsvdd.methods.outliers.columns import Table
from fastsvdd.methods.outliers.scores import Regressions, scores_of
from fastsvdd.runtime.parameters import require_integer, require_number

DEFAULT_RATE = 0.01
BLANK = Schema("find_outliers", accepts=Accepts(gaps=True))

_BLAS_LOCK = Lock()  # The limit on its threads is the whole process's, so calls take turns to set and restore it.
_MOST_REASONS = 3
_SUSPECT = 2  # A sound cell seldom has so much evidence against it.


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

    *_, columns, roles = Input.read(tables_in(X) or [_as_matrix(X)], BLANK).judged(BLANK, Choices())
    return outliers_in(Table(columns, roles), top, false_alarm_rate, random_state)


def outliers_in(table: Table, top: int | None, rate: float, seed: int | None) -> Outliers:
    if top is not None:
        require_integer("top", top, 0)
    require_number("false_alarm_rate", rate, 0, 1, "[]")

    sample = np.random.default_rng(seed).choice(len(table), table.sample_size, replace=False)
    with _BLAS_LOCK, threadpool_limits(1, "blas"):  # BLAS's idle threads would keep the cores from ours.
        scores, clear = scores_of(table, sample)
        ordered = np.sort(scores)
        usual = ordered[: len(table) - clear]
        flagged = int((scores > usual[-1 - min(int(rate * len(usual)), len(usual) - 1)]).sum())
        count = flagged if top is None else min(top, len(table))
        rows = np.flatnonzero(scores >= ordered[-max(1, count)])
        rows = rows[np.argsort(-scores[rows], kind="stable")[:count]]  # Ties go in the order of the rows.

        # Reasons are learned without the flagged rows, so that an error that repeats does not look usual.
        normal = sample[scores[sample] <= ordered[-1 - min(max(1, flagged), len(table) // 2)]]
        reasons = _reasons_for(table, rows, max(1, flagged), normal) if count else []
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


def _reasons_for(table: Table, rows: np.ndarray, flagged: int, normal: np.ndarray) -> list[Reasons]:
    """For each of the rows, its reasons. The first rows are ``flagged``, and get one however weak it is."""
    regressions, cells, rarities = Regressions(table, normal), table.cells(rows), table.rarities[rows]
    left = np.arange(len(rows))
    blamed = np.full((len(rows), _MOST_REASONS), -1)
    for turn in range(_MOST_REASONS):
        alone, together = regressions.judge(cells[left], rarities[left])[:2]
        # A cell that is strange by itself contradicts sound ones too, so it goes before them, the farthest first.
        evidence, is_wild = np.maximum(alone, together), alone >= _SUSPECT
        evidence[:, : table.width] += np.where(
            is_wild[:, : table.width], np.fmax(abs(table.linear(cells[left, : table.width])), 0), 0
        )
        evidence *= is_wild == is_wild.any(axis=1, keepdims=True)
        is_left = evidence.max(axis=1) > (_SUSPECT if turn else left >= flagged)
        left, columns = left[is_left], evidence[is_left].argmax(axis=1)
        if not len(left):
            break
        # As a gap, the cell contradicts nothing, and cells that are wrong together do not hold each other in place.
        blamed[left, turn], cells[left, columns], rarities[left, columns] = columns, np.nan, 0
        rarities[:, : table.width] *= np.isnan(cells[:, : table.width])  # One correction mends a broken order.

    alike = regressions.expecting(cells, table.cells(rows), np.setdiff1d(blamed, -1))
    return [
        Reasons(
            reason
            for at in blamed[place]
            # A row that is like all normal ones has nothing to correct.
            if at >= 0 and (reason := table.reason(at, row, alike[at][place])).value != reason.expected
        )
        for place, row in enumerate(rows)
    ]
