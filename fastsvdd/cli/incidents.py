"""``fastsvdd incidents``."""

import math
import queue
import threading
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import pyarrow as pa

from fastsvdd.cli.arguments import say
from fastsvdd.cli.writing import Write, files_of, new_figure, save_figure, table_writer
from fastsvdd.data.schema import machine_key
from fastsvdd.data.sources import Batch
from fastsvdd.methods.file_scoring import FileScorer
from fastsvdd.methods.loading import read_model
from fastsvdd.methods.series.incidents import MISSING, Incident
from fastsvdd.methods.series.picture import draw_incidents
from fastsvdd.methods.series.watch import Watch, review

_END: Any = object()
_DELAY_SECONDS = 2  # Buffers may hold rows back for so long, however fast the log is.
_FIELDS = [
    "kind",
    "series",
    "start",
    "end",
    "channels",
    "peak",
    "value",
    "expected",
    "ending",
    "first",
    "last",
    "raised",
]


def incidents(options: Namespace) -> None:
    figure, model, files = new_figure(options.plot), read_model(options.model), files_of(options)
    if not model.schema.accepts.logs:
        raise ValueError(
            f"{options.model} is a {model.schema.owner}. Incidents need a model fitted with --method series."
        )
    paths = files.paths
    scorers = (FileScorer(model, files.open(path, model.schema, live=True)) for path in paths)
    first, several = next(scorers), len(paths) > 1
    # An output file appears only when it is whole, so only standard output can follow a pipe.
    if first.source.is_live and not several and options.output in (None, "-") and not figure:
        with table_writer(None, ["status", *_FIELDS]) as write:
            _follow(first, write)
        return

    reviews, kinds, rows = [], [], 0
    with table_writer(options.output, ["file"] * several + [*_FIELDS, "line"]) as write:
        for path, scorer in zip(paths, chain([first], scorers), strict=True):
            batch = Batch.joined(scorer.source)
            found = review(model, scorer.log(batch))
            lines = pa.array(batch.lines[[incident.first for incident in found.incidents]])
            write([*[_texts([path] * len(found.incidents))] * several, *_columns(found.incidents), lines])
            kinds += [incident.kind for incident in found.incidents]
            rows += len(batch)
            reviews += [(path * several, found)] if figure else []
        if figure:
            save_figure(draw_incidents(model, reviews, figure), options.plot)
    missing = kinds.count(MISSING)
    say(f"Incidents in {rows:,} rows: {len(kinds) - missing:,} of anomalies, and {missing:,} of missing data")


def _follow(scorer: FileScorer, write: Write) -> None:
    """Writes a line when an incident opens, and one when it closes. The end of the input closes those that are left."""
    watch, announced = Watch(scorer.model), set()

    def report(incidents: list[Incident]) -> None:
        lines = []
        for incident in incidents:
            if (key := (incident.kind, incident.first, incident.raised)) not in announced:
                lines.append(("opened", incident._replace(last=None, end=None, ending=None)))
                announced.add(key)
            if incident.last is not None:
                lines.append(("closed", incident))
                announced.remove(key)
        if lines or not watch.rows_seen:
            write([_texts([status for status, _ in lines]), *_columns([incident for _, incident in lines])])

    report([])  # The header shows that the watch has begun.
    came: dict[str, float] = {}
    for batch in _with_pauses(scorer.source):
        if batch:
            report(watch.update(log := scorer.log(batch)))
            if log.times and log.times.local is not None:  # Plain numbers have no known unit.
                came |= dict.fromkeys(map(machine_key, log.machines), time.monotonic() + _DELAY_SECONDS)
        report(watch.overdue(-math.inf, {machine: 1e6 * (time.monotonic() - then) for machine, then in came.items()}))
    report(watch.close())


def _with_pauses(batches: Iterable[Batch]) -> Iterator[Batch | None]:
    """The batches, and None for each second in which none comes."""
    arrived: queue.Queue[Any] = queue.Queue(maxsize=1)

    def read() -> None:
        try:
            for batch in chain(batches, [_END]):
                arrived.put(batch)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        item = None
        with suppress(queue.Empty):
            item = arrived.get(timeout=1)
        if item is _END:
            return
        if isinstance(item, Exception):
            raise item
        yield item


def _columns(incidents: list[Incident]) -> Iterator[pa.Array]:
    for field in _FIELDS:
        cells = [getattr(incident, field) for incident in incidents]
        if field in ("first", "last", "raised"):
            yield pa.array(cells, pa.int64())
        elif field == "peak":
            yield pa.array([float(f"{cell:.4g}") for cell in cells], pa.float64())
        else:
            yield _texts(cells)


def _texts(cells: list[Any]) -> pa.Array:
    def text(cell: Any) -> str:
        return ", ".join(map(str, cell)) if type(cell) is list else f"{cell:.6g}" if type(cell) is float else str(cell)

    return pa.array([None if cell is None else text(cell) for cell in cells], pa.large_string())
