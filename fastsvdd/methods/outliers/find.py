"""``find_outliers``."""

from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.reasons import Reasons
from fastsvdd.data.reader import tables_in
from fastsvdd.data.rows import ArrayRows, read_array
from fastsvdd.data.schema import Accepts, Schema
from fastsvdd.methods.outliers import scores as scoring
from fastsvdd.methods.outliers.blame import reasons_for
from fastsvdd.methods.outliers.columns import Table
from fastsvdd.runtime.parameters import require_integer, require_number
from fastsvdd.runtime.values import cpu_by_default

DEFAULT_RATE = 0.01
BLANK = Schema("find_outliers", accepts=Accepts(gaps=True))

_CLEAR_UNITS, _CLEAR_DEVIATIONS = 2, 5  # A clear outlier's distance passes the upper quartile by both of these.
_NORMAL_SHARE = 0.99  # Reasons compare a row with those among this share of the lowest scores.
_FEWEST_NORMAL, _MOST_NORMAL = 128, 2048
_NORMAL_CELLS = 1 << 31  # Long or wide tables have many cells to explain, so they get fewer rows for that.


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
    from fastsvdd.data.tables import Choices
    from fastsvdd.data.tables import Table as Input

    table = Input.read(tables_in(X) or [_as_matrix(X)], BLANK)
    return outliers_in(
        Table.of(*table.judged_columns(table.learn(BLANK, Choices()))), top, false_alarm_rate, random_state
    )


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
    with cpu_by_default():
        scoring.fill_gaps(table, rng)
        distances = scoring.distances(table, rng)
        scores = scoring.scores(table, distances)
        ordered = np.sort(scores)
        usual = ordered[: len(table) - _count_clear(distances)]
        flagged = int((scores > usual[-1 - min(int(rate * len(usual)), len(usual) - 1)]).sum())
        rows = _highest(scores, ordered, flagged if top is None else min(top, len(table)))

        normal = np.flatnonzero(scores <= usual[int(_NORMAL_SHARE * (len(usual) - 1))])
        wanted = np.clip(_NORMAL_CELLS // (max(len(table), 1 << 16) * len(table.columns)), _FEWEST_NORMAL, _MOST_NORMAL)
        reasons = reasons_for(table, rows, rng.choice(normal, min(wanted, len(normal)), False)) if len(rows) else []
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


def _highest(scores: np.ndarray, ordered: np.ndarray, count: int) -> np.ndarray:
    """The positions of the highest scores, the highest first. Ties go in the order of the rows."""
    candidates = np.flatnonzero(scores >= ordered[-max(1, count)])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _as_matrix(X: Any) -> np.ndarray:
    """In the order of columns, in which they are read."""
    values = X if isinstance(X, np.ndarray) and X.dtype.kind in "OU" else read_array(X).host()
    if values.ndim not in (1, 2):
        raise ValueError(f"X must be a table of rows and columns, but has shape {values.shape}.")
    values = values if values.ndim == 2 else values[:, None]
    by_column = np.empty(values.shape, values.dtype, order="F")
    for rows in ArrayRows(values).chunks():  # These fit the cache.
        by_column[rows] = values[rows]
    return by_column
