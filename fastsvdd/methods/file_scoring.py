"""Scores the rows of files as they come, and says of each row that it cannot score why not."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Device, Model, choose_device
from fastsvdd.core.reasons import Reason, meant, top_reasons
from fastsvdd.data.encoding import MOST_INDICATORS
from fastsvdd.data.formats import Files
from fastsvdd.data.images import ImageRows, UnreadableImageError
from fastsvdd.data.reader import sliding_windows
from fastsvdd.data.rows import ArrayRows, Log, Rows, read_array
from fastsvdd.data.sources import Batch, Source
from fastsvdd.data.table_reader import TableReader, clocks_in, machine_column, read_labels, read_log, summary_in
from fastsvdd.data.text import is_pipe
from fastsvdd.data.times import TimeReader
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES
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


class Piece(NamedTuple):
    """Consecutive rows of a file, or of several with the same columns. An array has a value for each row."""

    scorer: "FileScorer"  # Of its first file.
    batch: Batch
    rows: Any  # The model's input, for the rows without an obstacle.
    values: Any  # A table's features, or a defect model's `Finding` for each of `rows`.
    obstacles: np.ndarray  # 0, or a position in OBSTACLES.
    labels: np.ndarray
    paths: np.ndarray


class Verdicts(NamedTuple):
    """Of each row of a piece. The last two differ from the first only for a log."""

    scores: np.ndarray  # To which the threshold refers. NaN where there is an obstacle.
    flags: np.ndarray
    reasons: list[tuple[str, str]]  # The top reason and the whole one, for each flagged row.
    ranks: np.ndarray  # What `anomaly_score` gives.
    alarms: np.ndarray  # From which the p-values come.


def score_files(
    model: Model, files: Files, device: Device, label: Any, opened: Sequence[Source] = (), with_reasons: bool = True
) -> Iterator[tuple[Piece, Verdicts]]:
    """``opened`` are the first files, if they are open already. The rows of a pipe are answered as they come."""
    sources = chain(opened, (files.open(path, model.schema, live=True) for path in files.paths[len(opened) :]))
    scorers = (FileScorer(model, source, device, label) for source in sources)
    if model.schema.accepts.logs:
        return map(FileScorer.reviewed, scorers)
    pieces = (piece for scorer in scorers for piece in scorer.pieces())

    def judged(piece: Piece) -> tuple[Piece, Verdicts]:
        return piece, piece.scorer.judge(piece, with_reasons)

    is_serial = any(map(is_pipe, files.paths)) or len(model.schema.row_shape) == 3
    return map(judged, pieces) if is_serial else _overlapped(judged, _together(pieces))


def _overlapped(work: Any, items: Iterator[Any]) -> Iterator[Any]:
    """``map``, in which one thread fetches items and two work, so that one computes while another runs Python."""
    yield work(next(items))  # It may be the only one, so it gets all cores.
    with ThreadPoolExecutor(1) as fetcher, native.workers(2) as workers:

        def start() -> Any:
            fetched = fetcher.submit(next, items, None)
            return workers.submit(lambda: (item := fetched.result()) and work(item))

        coming = [start(), start(), start()]
        while result := coming.pop(0).result():
            coming.append(start())
            yield result


def _together(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Joins small pieces with the same columns, because reasons and writing cost much for each, whatever its size."""
    total = 0

    def kind(piece: Piece) -> Any:
        nonlocal total
        before, total = total, total + len(piece.batch) * piece.rows.width
        types = [column.type for column in piece.batch.columns]
        return before // CHUNK_VALUES, total // CHUNK_VALUES, piece.scorer.source.own_names, types

    for _, (first, *others) in groupby(pieces, kind):
        if others:
            _, batches, rows, *arrays = zip(first, *others, strict=True)
            joined = ArrayRows(np.concatenate([each.host() for each in rows]))
            first = Piece(first.scorer, Batch.joined(batches), joined, *map(np.concatenate, arrays))
        yield first


def obstacles_in(values: np.ndarray, allows_gaps: bool, in_windows: bool) -> np.ndarray:
    """For each row, 0 or why its values cannot be scored. In a window, an empty row is only a gap."""
    flat = values.reshape(len(values), -1)
    is_empty = np.isnan(flat).all(axis=1) & (not in_windows) if allows_gaps else np.isnan(flat).any(axis=1)
    return np.where(np.isinf(flat).any(axis=1), _INFINITE, _EMPTY * is_empty)


class Timeline:
    """Rows that are judged in windows must be one series, and should be in the order of their first column of times."""

    def __init__(self, source: Source) -> None:
        self._source, self._clock, self._positions, self._latest = source, TimeReader(), clocks_in(source)[:1], np.nan
        if name := machine_column(source, source.first, self._ticks(source.first)):
            raise ValueError(
                f"{source.path} holds several series that take turns, told apart by {name!r}, and windows would "
                "mix them. Use --method series with --by, or give each its own file."
            )

    def check(self, batch: Batch) -> None:
        """It warns of the file's first time that is out of order."""
        if (ticks := self._ticks(batch)) is not None:
            latest = np.fmax(np.fmax.accumulate(ticks), self._latest)
            self._latest = latest[-1]
            for line in batch.lines[ticks < latest][:1]:
                place, name = self._source.place(line), self._source.names[self._positions.pop()]
                warn(f"{place}: the times in {name!r} are out of order. Windows follow the rows as they stand.")

    def _ticks(self, batch: Batch) -> np.ndarray | None:
        return self._clock.read(batch.columns[self._positions[0]]).ticks if self._positions else None


class FileScorer:
    """Reads and judges one file. ``label`` names a column of known anomalies."""

    def __init__(self, model: Model, source: Source, device: Device = None, label: str | None = None) -> None:
        schema, is_table = model.schema, source.stack is None
        self.model, self.source, self._device, self._label = model, source, device, label
        if len(schema.row_shape) == (3 if is_table else 1):
            wanted, given = ("images", "a table") if is_table else ("a table", "images or sequences")
            raise ValueError(f"The model takes {wanted}, but {source.path} holds {given}.")
        self.reader = TableReader(schema, source, label=label) if is_table and not schema.long_columns else None
        self._clock = TimeReader(schema.date_spellings, schema.zone)

    def pieces(self) -> Iterator[Piece]:
        schema, source, reader = self.model.schema, self.source, self.reader
        if isinstance(source.stack, list) or schema.reads_photographs:
            yield from self._photographs()
            return
        timeline = Timeline(source) if reader and len(schema.row_shape) == 2 else None
        # These rows begin the next windows. One that cannot be scored, or that is before the file, is infinite.
        earlier = np.full((schema.row_shape[0] - 1 if timeline else 0, schema.channels), np.inf)
        for batch in source:
            given = values = reader.values(batch) if reader else source.stack[batch.lines - 1]
            obstacles = np.where(batch.broken, _BROKEN, obstacles_in(values, schema.accepts.gaps, bool(timeline)))
            if reader and summary_in(source, batch, values, schema.categories.values()):
                obstacles[-1] = _SUMMARY
            if timeline:
                timeline.check(batch)
                series = np.concatenate([earlier, np.where(obstacles[:, None], np.inf, values)])
                given, earlier = sliding_windows(series, schema.row_shape[0]), series[len(batch) :]
                obstacles[(obstacles == 0) & np.isinf(given[:, :, 0]).any(axis=1)] = _WINDOW
            yield self._piece(batch, read_array(given).subset(np.flatnonzero(obstacles == 0)), values, obstacles)

    def judge(self, piece: Piece, with_reasons: bool) -> Verdicts:
        model, rows, is_scored = self.model, piece.rows, piece.obstacles == 0
        scores, threshold = np.full(len(is_scored), np.nan), model.calibration.threshold
        if model.schema.accepts.any_size:
            scores[is_scored] = [finding.score for finding in piece.values]
            boxes = (
                [f"box x={left}..{right} y={top}..{bottom}" for left, top, right, bottom, _ in each.defects(threshold)]
                for each in piece.values
            )
            reasons = [(each[0], "; ".join(each)) for each in boxes if each]
        else:
            scores[is_scored] = model.scores(rows, self._device) if len(rows) else ()
            places = np.flatnonzero((scores > threshold) & with_reasons)
            strange = rows.subset(is_scored.cumsum()[places] - 1)
            reasons = [
                pair
                for chunk in strange.chunks()
                for pair in (
                    self._pixels(strange, chunk)
                    if len(rows.shape) == 4
                    else self._cells(piece.batch, strange.host(chunk), places[chunk])
                )
            ]
        return Verdicts(scores, scores > threshold, reasons, scores, scores)

    def log(self, batch: Batch) -> Log:
        """The batch as a model of a series takes it."""
        log = (
            self.reader.log(batch, self._clock)
            if self.reader
            else read_log(self.model.schema, self.source, batch, self._clock)
        )
        return log._replace(values=log.values.clip(-_HUGE, _HUGE))

    def reviewed(self) -> tuple[Piece, Verdicts]:
        """The whole file, for a model of a series."""
        from fastsvdd.methods.series.watch import rank_rows, review

        found = review(self.model, log := self.log(batch := Batch.joined(self.source)))
        worst = [
            (str(each.channels[0]), str(Reason(each.channels[0], each.value, each.expected)))
            for each in found.incidents
        ]
        reasons = [worst[at] for at in found.incident_of[found.is_inside]]
        values = log.values if log.group_ends is None else np.zeros((len(batch), 1))
        piece = self._piece(batch, ArrayRows(values[found.is_judged]), values, _NEW * ~found.is_judged)
        return piece, Verdicts(found.inside_scores, found.is_inside, reasons, rank_rows(self.model, log), found.scores)

    def _piece(self, batch: Batch, *fields: Any) -> Piece:
        paths = np.array(self.source.path, object).repeat(len(batch))
        return Piece._make([self, batch, *fields, read_labels(self.source, batch, self._label), paths])

    def _photographs(self) -> Iterator[Piece]:
        """Each is decoded once: a defect model inspects it here, and for any other the piece's cache keeps it."""
        schema = self.model.schema
        images = ImageRows.of(self.source.stack, schema.row_shape, schema.levels)
        inspect, device = getattr(self.model.scorer, "finding", None), choose_device(self._device, images)
        with progress("scoring", len(images), None) as advance:
            for batch in self.source:
                rows = replace(images, index=batch.lines - 1, cache={})
                found, obstacles = [], np.zeros(len(batch), int)
                for row in range(len(rows)):
                    try:
                        found.append(inspect(rows, row, device) if inspect else rows.host(np.array([row])))
                    except UnreadableImageError as error:
                        warn(str(error))
                        obstacles[row] = _UNREADABLE
                    advance(1)
                yield self._piece(batch, rows.subset(obstacles == 0), found, obstacles)

    def _pixels(self, images: Rows, chunk: slice) -> Iterator[tuple[str, str]]:
        """The pixel with the largest share in each one's score. That of a photograph is in its own coordinates."""
        for row, shares in enumerate(self.model.explain(images.host(chunk), self._device).sum(1), chunk.start):
            size = images.read(row, least_area=1).size[::-1] if isinstance(images, ImageRows) else shares.shape
            y, x = (np.add(np.unravel_index(shares.argmax(), shares.shape), 0.5) / shares.shape * size).astype(int)
            yield (f"pixel x={x} y={y}",) * 2

    def _cells(self, batch: Batch, values: np.ndarray, rows: np.ndarray) -> Iterator[tuple[str, str]]:
        """The reasons for these values, which are those rows of the batch. A table's row is a window of one step."""
        reader, (positions, reasons) = self.reader, top_reasons(self.model, values, self._device)
        for reason, position, row in zip(reasons, positions.tolist(), rows, strict=True):
            column, back = position % values.shape[-1], (values[0].size - 1 - position) // values.shape[-1]
            name = reader.name(column) if reader else f"channel {column}"
            if reason.value is None and reader and row >= back:  # It may be a word or a new category.
                written = self.source.column(batch, reader.positions[column])[row - back].as_py()
                word = "" if written is None else str(written).strip()
                known = self.model.schema.categories.get(column, ())[:MOST_INDICATORS]
                reason = Reason(name, word or None, meant(word, known) or reason.expected)
            when = f" ({back} row{'s' * (back > 1)} earlier)" if back else ""
            yield name, f"{name} {reason.comparison()}{when}"
