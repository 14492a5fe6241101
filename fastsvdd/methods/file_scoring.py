"""Scores the rows of a file as they come, and says of each row that it cannot score why not."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from fastsvdd.core.model import Device, Model
from fastsvdd.core.reasons import Reason, inspect_photographs, top_reasons
from fastsvdd.data.images import ImageRows, Photographs
from fastsvdd.data.reader import sliding_windows
from fastsvdd.data.rows import ArrayRows, Log, Rows, read_array
from fastsvdd.data.sources import Batch, Source
from fastsvdd.data.table_reader import TableReader, clocks_in, machine_column, read_labels, read_log, summary_in
from fastsvdd.data.times import TimeReader
from fastsvdd.runtime import native
from fastsvdd.runtime.reporting import progress, warn

OBSTACLES = (
    "",
    "the wrong number of cells",
    "an infinite value",
    "empty cells",
    "an incomplete window",
    "an unreadable image",
    "a new machine's first rows",
    "a summary of other rows",
)
_BROKEN, _INFINITE, _EMPTY, _WINDOW, _UNREADABLE, _NEW, _SUMMARY = range(1, len(OBSTACLES))
_HUGE = 1e300  # An infinite reading of a log counts as this, so that it raises an incident and does not stop a pager.


@dataclass
class Scored:
    """One batch. The arrays have a value for each of its rows."""

    batch: Batch
    values: Any  # A table's features.
    obstacles: np.ndarray  # 0, or a position in OBSTACLES.
    rows: Rows  # The model's input, for the rows without an obstacle.
    scores: np.ndarray  # To which the threshold refers. NaN where there is an obstacle.
    flags: np.ndarray
    reasons: list[tuple[str, str]]  # The top reason and the whole one, for each flagged row.
    ranks_and_alarms: tuple[np.ndarray, np.ndarray] | None = None  # A log's.


def obstacles_in(values: np.ndarray, broken: np.ndarray | bool, allows_gaps: bool, in_windows: bool) -> np.ndarray:
    """For each row, 0 or why it cannot be scored. In a window, an empty row is only a gap."""
    flat, obstacles = values.reshape(len(values), -1), np.zeros(len(values), np.int64)
    if not np.isfinite(flat).all():
        gaps = np.isnan(flat)
        obstacles[gaps.all(axis=1) & (not in_windows) if allows_gaps else gaps.any(axis=1)] = _EMPTY
        obstacles[np.isinf(flat).any(axis=1)] = _INFINITE
    return np.where(broken, _BROKEN, obstacles)


def whole_windows(values: np.ndarray, spoiled: np.ndarray, length: int) -> tuple[Rows, np.ndarray]:
    """The windows that hold no spoiled row, and the position of each one's last row."""
    before = np.concatenate([[0], spoiled.cumsum()])
    starts = np.flatnonzero(before[length:] == before[: max(0, len(before) - length)])
    return ArrayRows(sliding_windows(values, length) if len(starts) else values).subset(starts), starts + length - 1


class Timeline:
    """A file's first column of times. Rows that are judged in windows must be one series, and should be in order."""

    def __init__(self, source: Source, in_windows: bool) -> None:
        self._source, self._clock, self._positions = source, TimeReader(), clocks_in(source)[:1]
        self._latest, self._must_rise = np.datetime64("NaT", "us"), False
        if in_windows:
            times = self.read(source.first)
            if name := machine_column(source, source.first, None if times is None else times.astype(float)):
                raise ValueError(
                    f"{source.path} holds several series that take turns, told apart by {name!r}, and windows would "
                    "mix them. Use --method series with --by, or give each its own file."
                )
            self._must_rise = True

    def read(self, batch: Batch) -> np.ndarray | None:
        """The batch's times. If they must rise, it warns of the first that does not."""
        if not self._positions or np.isnat(times := self._clock.dates(batch.columns[self._positions[0]])).all():
            return None
        if self._must_rise:
            latest = np.fmax(np.fmax.accumulate(times), self._latest)
            self._latest, are_early = latest[-1], times < latest
            if are_early.any():
                place = self._source.place(batch.lines[are_early.argmax()])
                name = self._source.names[self._positions[0]]
                warn(f"{place}: the times in {name!r} are out of order. Windows follow the rows as they stand.")
                self._must_rise = False
        return times


class FileScorer:
    """Scores the batches of one file. ``on_picture`` gets each flagged photograph's name and heat map."""

    def __init__(
        self, model: Model, source: Source, device: Device = None, label: str | None = None, on_picture: Any = None
    ) -> None:
        schema, shape = model.schema, model.schema.row_shape
        self.model, self.source, self._device, self._on_picture = model, source, device, on_picture
        self._label = label
        if source.stack is None and len(shape) == 3:
            raise ValueError(f"The model takes images, but {source.path} is a table.")
        if source.stack is not None and len(shape) == 1:
            raise ValueError(f"The model takes a table, but {source.path} holds images or sequences.")
        self.reader = (
            TableReader(schema, source, label=label) if source.stack is None and not schema.long_columns else None
        )
        self._window = shape[0] if self.reader and len(shape) == 2 else 0
        self._timeline = Timeline(source, in_windows=True) if self._window else None
        self._clock = TimeReader(schema.date_spellings, schema.zone)
        self._earlier: Any = np.empty((0, schema.channels)), np.empty(0, bool)  # The rows that begin the next windows.

    def scored(self, with_reasons: bool = True) -> Iterator[Scored]:
        """A file's batches are scored while later ones are read. A pipe's go one by one."""
        if self.model.schema.accepts.logs:
            return iter([self._of_log(Batch.joined(self.source))])
        if isinstance(self.source.stack, Photographs) or self.model.schema.reads_photographs:
            return self._of_photographs()
        each = map if self.source.is_live else _two_at_a_time
        return each(partial(self._judged, with_reasons), map(self._read, self.source))

    def labels(self, batch: Batch) -> np.ndarray:
        return read_labels(self.source, batch, self._label)

    def log(self, batch: Batch) -> Log:
        """The batch as a model of a series takes it."""
        log = (
            self.reader.log(batch, self._clock)
            if self.reader
            else read_log(self.model.schema, self.source, batch, self._clock)
        )
        return log._replace(values=log.values.clip(-_HUGE, _HUGE))

    def _read(self, batch: Batch) -> tuple[Batch, Any, np.ndarray, Rows]:
        """The first fields of ``Scored``. They depend on the earlier batches."""
        values: Any = self.reader and self.reader.values(batch)
        given = self.source.stack[batch.lines - 1] if values is None else values
        obstacles = obstacles_in(given, batch.broken, self.model.schema.accepts.gaps, bool(self._window))
        if values is not None and summary_in(self.source, batch, self.model.schema):
            obstacles[-1] = _SUMMARY
        if self._timeline:
            self._timeline.read(batch)
            series, spoiled = map(np.concatenate, zip(self._earlier, (given, obstacles > 0), strict=True))
            first_kept = max(0, len(series) - self._window + 1)
            self._earlier = series[first_kept:], spoiled[first_kept:]
            rows, lasts = whole_windows(series, spoiled, self._window)
            obstacles[obstacles == 0] = _WINDOW
            obstacles[lasts - len(series)] = 0
        else:
            rows = read_array(given[obstacles == 0] if obstacles.any() else given)
        return batch, values, obstacles, rows

    def _judged(self, with_reasons: bool, read: tuple[Batch, Any, np.ndarray, Rows]) -> Scored:
        batch, _, obstacles, rows = read
        scores = np.full(len(batch), np.nan)
        if len(rows):
            scores[obstacles == 0] = self.model.scores(rows, self._device)
        flags = scores > self.model.calibration.threshold
        strange, places = rows.subset(np.flatnonzero(flags[obstacles == 0])), np.flatnonzero(flags)
        chunks = strange.chunks() if with_reasons else ()
        reasons = [pair for chunk in chunks for pair in self._reasons(batch, strange.host(chunk), places[chunk])]
        return Scored(*read, scores, flags, reasons)

    def _of_photographs(self) -> Iterator[Scored]:
        images = ImageRows.of(Photographs(self.source.stack), self.model.schema.row_shape, self.model.schema.levels)

        def on_picture(batch: Batch, position: int, picture: Any) -> None:
            self._on_picture(str(batch.columns[0][position]), picture)

        with progress("scoring", len(images), None) as advance:
            for batch in self.source:
                rows = images.subset(batch.lines - 1)
                scores, reasons = inspect_photographs(
                    self.model, rows, self._device, self._on_picture and partial(on_picture, batch)
                )
                advance(len(scores))
                unread, flags = np.isnan(scores), scores > self.model.calibration.threshold
                rows = rows.subset(np.flatnonzero(~unread))
                yield Scored(batch, None, _UNREADABLE * unread, rows, scores, flags, reasons)

    def _of_log(self, batch: Batch) -> Scored:
        from fastsvdd.methods.series.watch import rank_rows, review

        log = self.log(batch)
        found = review(self.model, log)
        worst = [Reason(each.channels[0], each.value, each.expected) for each in found.incidents]
        texts = [(str(reason.column), str(reason)) for reason in worst]
        reasons, judged = [texts[at] for at in found.incident_of[found.is_inside]], found.is_judged
        values, own = (
            log.values if log.group_ends is None else np.zeros((len(batch), 1)),
            (rank_rows(self.model, log), found.scores),
        )
        rows = ArrayRows(values[judged])
        return Scored(batch, values, _NEW * ~judged, rows, found.inside_scores, found.is_inside, reasons, own)

    def _reasons(self, batch: Batch, values: np.ndarray, rows: np.ndarray) -> list[tuple[str, str]]:
        """For these values, which are those rows of the batch."""
        model, reader = self.model, self.reader
        if values.ndim == 4:
            shares = model.explain(ArrayRows(values), self._device)
            places = np.unravel_index(shares.sum(axis=1).reshape(len(shares), -1).argmax(axis=1), shares.shape[2:])
            return [(f"pixel x={x} y={y}",) * 2 for y, x in zip(*places, strict=True)]
        positions, reasons = top_reasons(model, values, self._device)
        steps, columns = np.divmod(positions, values.shape[-1])  # A table's row is a window of one step.
        backs, texts = values[0].size // values.shape[-1] - 1 - steps, []
        for reason, column, back, row in zip(reasons, columns.tolist(), backs.tolist(), rows, strict=True):
            name = reader.name(column) if reader else f"channel {column}"
            if reason.value is None and reader and row >= back:  # It may be a word or a new category.
                written = self.source.column(batch, reader.positions[column])[row - back].as_py()
                reason = reason._replace(value=None if written is None else str(written).strip() or None)
            when = f" ({back} row{'s' * (back > 1)} earlier)" if back else ""
            texts.append((name, f"{name} {reason.comparison()}{when}"))
        return texts


def _two_at_a_time(work: Callable[[Any], Scored], items: Iterator[Any]) -> Iterator[Scored]:
    """``map`` in two threads, so that one computes while the other runs Python. The first item gets all cores."""
    yield from map(work, islice(items, 1))
    with ThreadPoolExecutor(
        2, initializer=native.module.set_own_threads, initargs=(max(1, native.threads() // 2),)
    ) as pool:
        coming = [pool.submit(work, item) for item in islice(items, 2)]
        while coming:
            coming += (pool.submit(work, item) for item in islice(items, 1))
            yield coming.pop(0).result()
