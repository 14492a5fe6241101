"""Lays one machine's rows on the steps of its clock."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastsvdd.methods.series.clock import SHORT_GAP, Clock
from fastsvdd.methods.series.times import Times

_SAME_READING = 3.0  # Within so many deviations, a second row for one step is the same reading, sent again.


class Steps(NamedTuple):
    values: np.ndarray  # A row for each step, of NaN where the log has none.
    of_row: np.ndarray | None  # Each row's step, which is −1 for the one before these. None if the steps are the rows.
    holes: np.ndarray  # The rows that follow a hole in the times.


_NO_ROWS = np.empty(0, np.int64)


@dataclass
class Stepper:
    """Remembers the last row, so that the steps do not depend on how the rows are cut."""

    latest: float = np.nan
    last_row: np.ndarray | None = None

    def lay(self, rows: np.ndarray, times: Times | None, clock: Clock | None, longest_bridge: int) -> Steps:
        """A hole becomes more steps of NaN than the longest bridge, so that no window crosses it."""
        if clock is None or times is None:
            return Steps(rows, None, _NO_ROWS)
        earlier, self.last_row = self.last_row, rows[-1:].copy()
        if len(rows) == 1 and 0 < (tick := float(times.ticks[0])) - self.latest < 1.5 * clock.step:
            self.latest = tick  # The next row of a live log has come on time.
            return Steps(rows, None, _NO_ROWS)
        pace = clock.pace(times, self.latest)
        self.latest = pace.latest
        if not (pace.skipped.any() or pace.is_repeat.any()):
            return Steps(rows, None, _NO_ROWS)
        changes = np.diff(rows, axis=0, prepend=rows[:1] if earlier is None else earlier)
        is_step = ~pace.is_repeat | (np.abs(changes) > _SAME_READING).any(axis=1)
        of_row = np.cumsum(np.where(pace.skipped > SHORT_GAP, longest_bridge + 1, pace.skipped) + is_step) - 1
        values = np.full((of_row[-1] + 1, rows.shape[1]), np.nan)
        values[of_row[is_step]] = rows[is_step]
        return Steps(values, of_row, np.flatnonzero(pace.is_after_hole))
