"""A file's time column, if it has one, and whether the file is one series in the order of time."""

import re

import numpy as np
import pyarrow as pa

from fastsvdd.cli import say
from fastsvdd.cli.features import distinct_keys, role_in
from fastsvdd.data import cells
from fastsvdd.data.roles import CATEGORY, NUMBER, TIME
from fastsvdd.data.sources import Batch, Source

_ROWS_READ, _FEWEST_ROWS = 5000, 30  # Of a file, to learn its columns' roles and whether it mixes series.
_CALENDAR = re.compile(r"(?i)day|dow|hour|month|quarter|season|shift|phase|step")  # These take turns in one series.


class Timeline:
    def __init__(self, source: Source, first: Batch, in_windows: bool) -> None:
        """If rows are to be judged ``in_windows``, they must be one series, and their times should rise."""
        top = first[:_ROWS_READ]
        kinds = [role_in(source, at, column).kind for at, column in enumerate(top.columns)]
        self._source, self._position = source, kinds.index(TIME) if TIME in kinds else None
        self._reader, self._must_rise = cells.TimeReader(), False
        self._last: np.ndarray | None = None
        if in_windows and len(top) >= _FEWEST_ROWS:
            _require_one_series(source, top, kinds, self.read(top))
        self._must_rise = in_windows

    def read(self, batch: Batch) -> np.ndarray | None:
        """The batch's times. If they must rise, it says so at the first that does not."""
        if self._position is None:
            return None
        times, name = self._reader.read(batch.columns[self._position]), self._source.names[self._position]
        known = np.flatnonzero(~np.isnan(times))
        if self._must_rise and len(known):
            previous = np.concatenate([times[known[:1]] if self._last is None else self._last, times[known[:-1]]])
            if (earlier := times[known] < previous).any():
                place = self._source.place(batch.lines[known[earlier.argmax()]])
                say(f"warning: {place}: the times in {name!r} are out of order. Windows follow the rows as they stand.")
                self._must_rise = False
            self._last = times[known[-1:]]
        return times


def _require_one_series(source: Source, top: Batch, kinds: list[str], times: np.ndarray | None) -> None:
    """Refuses a file in which machines take turns: a column changes from row to row, and tells their series apart."""
    together = np.zeros(len(top) - 1, bool) if times is None else times[1:] == times[:-1]
    mark = cells.decimal_mark(top.columns) or "."
    numbers = [column for column, kind in zip(top.columns, kinds, strict=True) if kind == NUMBER]
    for name, column, kind in zip(source.names, top.columns, kinds, strict=False):
        keys, codes = distinct_keys(column)
        changes = codes[1:] != codes[:-1]
        if kind not in (NUMBER, CATEGORY) or 5 * len(keys) > len(top) or changes.mean() < 0.4:
            continue
        share_times = together.mean() > 0.3 and changes[together].mean() > 0.99
        if share_times or (kind == CATEGORY and not _CALENDAR.search(name) and _take_turns(codes, numbers, mark)):
            raise ValueError(
                f"{source.path} holds {len(keys)} series that take turns, told apart by {name!r}, and windows would "
                "mix them. Use --method series with --by, or give each its own file."
            )


def _take_turns(codes: np.ndarray, numbers: list[pa.Array], mark: str) -> bool:
    """Whether the values come in a fixed order, or some number moves far more smoothly within each of them."""
    period, order = codes.max() + 1, np.argsort(codes, kind="stable")
    if (codes[period:] == codes[:-period]).mean() > 0.9:
        return True
    series = (cells.read_numbers(column, mark)[0].clip(-1e100, 1e100) for column in numbers)
    return any(np.nansum(np.abs(np.diff(each[order]))) < 0.5 * np.nansum(np.abs(np.diff(each))) for each in series)
