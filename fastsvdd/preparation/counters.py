"""Notices columns that only count upward."""

import numpy as np

from fastsvdd.inputs.rows import Rows
from fastsvdd.inputs.schema import Schema
from fastsvdd.runtime.warning import warn

_FEWEST_ROWS = 20
_ROWS_READ = 256


def warn_of_counters(schema: Schema, rows: Rows) -> None:
    """Warns of identifiers and clocks: every later row lies beyond their training range."""
    if len(rows) < _FEWEST_ROWS or len(rows.shape) != 2:
        return
    glance = rows.host(np.arange(_FEWEST_ROWS) * (len(rows) - 1) // (_FEWEST_ROWS - 1))
    if (glance[1:] > glance[:-1]).sum(axis=0).max() < 0.7 * _FEWEST_ROWS:
        return
    positions = np.unique(np.linspace(0, len(rows) - 1, _ROWS_READ).astype(np.intp))
    values = np.clip(rows.host(positions), -1e30, 1e30).astype(np.float64)
    rising = (values[1:] > values[:-1]).sum(axis=0)
    falling = (values[1:] < values[:-1]).sum(axis=0)
    for column in np.flatnonzero((rising >= 0.8 * len(values)) & (falling <= 0.02 * len(values))):
        if column in schema.categories:
            continue
        present = ~np.isnan(values[:, column])
        if is_counter(values[present, column], positions[present]):
            warn(
                f"X's {schema.describe(int(column))} only counts upward, like an identifier or a time. Later rows "
                "will lie beyond its training range and raise false alarms. Drop it, unless the rows are merely sorted "
                "by it."
            )


def is_counter(rising: np.ndarray, positions: np.ndarray) -> bool:
    """Whether a rising column counts: in whole numbers or at a steady pace. A sorted measurement does neither."""
    rising = rising.clip(-1e30, 1e30)
    return bool(
        (rising == np.round(rising)).all()
        or rising[0] > 1e9
        or np.corrcoef(rising - rising[0], positions)[0, 1] > 0.995
    )
