"""Walks a file beside a fitted model: what `score` and `calibrate` share."""

from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from fastsvdd.cli.features import Features, read_labels
from fastsvdd.cli.photographs import Maps
from fastsvdd.cli.timeline import Timeline
from fastsvdd.core.model import Model
from fastsvdd.core.reasons import inspect_photographs
from fastsvdd.data.formats import read_source
from fastsvdd.data.frames import read_frame
from fastsvdd.data.images import ImageRows, Photographs
from fastsvdd.data.rows import ArrayRows, Rows, read_array
from fastsvdd.data.sources import Batch, Layout
from fastsvdd.data.text import is_pipe
from fastsvdd.data.windows import sliding_windows
from fastsvdd.runtime.reporting import progress

T = TypeVar("T")


@dataclass
class Judged:
    batch: Batch
    table: pa.Table | None  # A table's features.
    obstacles: np.ndarray  # For each row, 0 or its place in OBSTACLES.
    rows: Rows  # The model's input, for the rows without an obstacle.
    scores: np.ndarray  # NaN where there is an obstacle.
    labels: np.ndarray | None
    times: np.ndarray | None
    reasons: list[tuple[str, str]] | None = None  # Those of photographs are found as they are scored.
    results: list[pa.Array] | None = None  # The columns that `score` adds, if the judge has its own.


OBSTACLES = (
    "",
    "the wrong number of cells",
    "an infinite value",
    "empty cells",
    "an incomplete window",
    "an unreadable image",
)
_BROKEN, _INFINITE, _EMPTY, _WINDOW, _UNREADABLE = range(1, 6)


def obstacles_in(values: np.ndarray, broken: np.ndarray, allows_gaps: bool) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    obstacles = np.where(broken, _BROKEN, 0)
    if not np.isfinite(flat).all():
        gaps = np.isnan(flat)
        obstacles[(gaps.all(axis=1) if allows_gaps else gaps.any(axis=1)) & ~broken] = _EMPTY
        obstacles[np.isinf(flat).any(axis=1) & ~broken] = _INFINITE
    return obstacles


def windows_without(spoiled: np.ndarray, length: int) -> np.ndarray:
    """For each window, whether none of its rows is spoiled."""
    before = np.concatenate([[0], spoiled.cumsum()])
    return before[length:] == before[: max(0, len(before) - length)]


def layout_of(model: Model) -> Layout:
    """How the model's training file was written. Of a model from Python, only the names of its columns are known."""
    if "layout" in model.notes:
        return Layout(**model.notes["layout"])
    return Layout(model.schema.names or [])


def _made_ahead(items: Iterator[T]) -> Iterator[T]:
    """Makes each item in another thread while the one before it is in use. No item may wait for ever."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def judge_for(model: Model) -> type["Judge"]:
    if model.schema.owner != "SeriesDetector":
        return Judge
    from fastsvdd.cli.series import SeriesJudge

    return SeriesJudge


class Judge:
    """Scores the batches of one file."""

    def __init__(
        self, model: Model, path: str, options: Namespace, wants_times: bool = False, maps: Maps | None = None
    ) -> None:
        schema, usual, shape = model.schema, layout_of(model), model.schema.row_shape
        self.model, self._device, self._allows_gaps = model, options.device, schema.accepts.gaps
        self.source = source = read_source(path, options, usual, live=True)
        self._path = path
        self.first = first = next(source.batches)
        self._label = None if options.label is None else source.require(options.label)
        if source.stack is None and len(shape) == 3:
            raise ValueError(f"The model takes images, but {source.path} is a table.")
        is_photographic = isinstance(source.stack, Photographs) or schema.reads_photographs
        self._images = ImageRows.of(Photographs(source.stack), shape, schema.levels) if is_photographic else None
        self._maps = maps
        self.features = None
        if source.stack is None:
            names = schema.names or usual.features or schema.channels
            self.features = Features.matching(source, first, names, schema.categories, usual, self._label)
        self._window = shape[0] if self.features and len(shape) == 2 else None
        self._timeline = Timeline(source, first, bool(self._window)) if wants_times or self._window else None
        self._earlier, self._earlier_spoiled = np.empty((0, schema.channels)), np.empty(0, bool)

    def __iter__(self) -> Iterator[Judged]:
        """A file's batches are read, scored and used in three threads at once. A pipe's go one by one."""
        if self._images is not None:
            return self._photographs(self._images)
        ahead = iter if is_pipe(self._path) else _made_ahead
        batches = chain([self.first], self.source.batches)
        tables = ((batch, self.features.table(batch) if self.features else None) for batch in batches)
        return ahead(self._judged(ahead(tables)))

    def _judged(self, tables: Iterator[tuple[Batch, pa.Table | None]]) -> Iterator[Judged]:
        for batch, table in tables:
            if table is None:
                rows, obstacles = self._from_stack(batch)
            else:
                values = read_frame(table, self.model.schema.categories, self._allows_gaps)
                rows, obstacles = self._from_table(values, batch)
            scores = np.full(len(batch), np.nan)
            if len(rows):
                scores[obstacles == 0] = self.model.scores(rows, self._device)
            times = self._timeline.read(batch) if self._timeline else None
            yield Judged(batch, table, obstacles, rows, scores, self._labels(batch), times)

    def _photographs(self, images: ImageRows) -> Iterator[Judged]:
        def write(batch: Batch, position: int, picture: Any) -> None:
            assert self._maps is not None
            self._maps.write(Path(str(batch.columns[0][position])), picture)

        with progress("scoring", len(images), None) as advance:
            for batch in chain([self.first], self.source.batches):
                rows, on_picture = images.subset(batch.lines - 1), partial(write, batch) if self._maps else None
                scores, reasons = inspect_photographs(self.model, rows, self._device, on_picture)
                rows = rows.subset(np.flatnonzero(~np.isnan(scores)))
                advance(len(scores))
                obstacles = np.where(np.isnan(scores), _UNREADABLE, 0)
                yield Judged(batch, None, obstacles, rows, scores, self._labels(batch), None, reasons)

    def _labels(self, batch: Batch) -> np.ndarray | None:
        return None if self._label is None else read_labels(self.source, batch, self._label)

    def _from_table(self, values: np.ndarray, batch: Batch) -> tuple[Rows, np.ndarray]:
        obstacles = obstacles_in(values, batch.broken, self._allows_gaps)
        if self._window is None:
            return ArrayRows(values[obstacles == 0] if obstacles.any() else values), obstacles
        if self._allows_gaps:
            obstacles[obstacles == _EMPTY] = 0  # One empty row is a gap in its windows.
        series, spoiled = (
            np.concatenate([self._earlier, values]),
            np.concatenate([self._earlier_spoiled, obstacles > 0]),
        )
        kept = max(0, len(series) - self._window + 1)
        self._earlier, self._earlier_spoiled = series[kept:], spoiled[kept:]
        whole = windows_without(spoiled, self._window)
        obstacles[(obstacles == 0) & ~np.pad(whole, (len(values) - len(whole), 0))] = _WINDOW
        windows = sliding_windows(series, self._window) if len(whole) else series[:0]
        return ArrayRows(np.asarray(windows)).subset(np.flatnonzero(whole)), obstacles

    def _from_stack(self, batch: Batch) -> tuple[Rows, np.ndarray]:
        items = self.source.stack[batch.lines - 1]
        obstacles = obstacles_in(items, batch.broken, self._allows_gaps)
        return read_array(items[obstacles == 0]), obstacles
