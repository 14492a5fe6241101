"""A file's time column, if it has one."""

from collections.abc import Collection

import numpy as np

from fastsvdd.cli import say
from fastsvdd.cli.reading.cells import Times, looks_like_times
from fastsvdd.cli.reading.source import Batch, Source
from fastsvdd.cli.roles import named_as_time


class Timeline:
    def __init__(self, source: Source, first: Batch, features: Collection[int], must_rise: bool) -> None:
        others = [at for at in range(len(source.header)) if at not in features]
        spelled = [at for at in others if looks_like_times(first.columns[at])]
        self._position = next(iter(spelled or [at for at in others if named_as_time(source.names[at])]), None)
        self._source, self._times, self._must_rise = source, Times() if spelled else None, must_rise
        self._last: np.ndarray | None = None

    def read(self, batch: Batch) -> np.ndarray | None:
        """The batch's times. If they must rise, it says so at the first that does not."""
        if self._position is None:
            return None
        column, name = batch.columns[self._position], self._source.names[self._position]
        times = self._times.read(column) if self._times else self._source.numbers.read(column, name)[0]
        known = np.flatnonzero(~np.isnan(times))
        if self._must_rise and len(known):
            previous = np.concatenate([times[known[:1]] if self._last is None else self._last, times[known[:-1]]])
            if (earlier := times[known] < previous).any():
                place = self._source.place(batch.lines[known[earlier.argmax()]])
                say(f"warning: {place}: the times in {name!r} are out of order. Windows follow the rows as they stand.")
                self._must_rise = False
            self._last = times[known[-1:]]
        return times
