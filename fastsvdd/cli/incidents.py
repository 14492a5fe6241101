"""``fastsvdd incidents``."""

from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from fastsvdd.cli import say
from fastsvdd.cli.series import SeriesJudge
from fastsvdd.cli.writing import Write, require_apart, table_writer
from fastsvdd.core.loading import read_model
from fastsvdd.data.formats import files_in
from fastsvdd.data.sources import Batch
from fastsvdd.methods.series.incidents import ANOMALY, MISSING, Incident
from fastsvdd.methods.series.picture import draw_incidents
from fastsvdd.methods.series.scorer import SeriesScorer
from fastsvdd.methods.series.watch import Review, Watch, review
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import require

_FIELDS = ["kind", "series", "start", "end", "channels", "peak", "first", "last", "raised"]


def run(options: Namespace) -> None:
    require_apart(options.output, *options.data, options.model)
    require_apart(options.plot, *options.data, options.model, options.output)
    figure = require("matplotlib.figure").Figure(layout="constrained") if options.plot else None
    model, paths = read_model(options.model), files_in(options.data)
    if not isinstance(model.scorer, SeriesScorer):
        raise ValueError(
            f"{options.model} is a {model.schema.owner}. Incidents need a model fitted with --method series."
        )
    options.device = options.label = None
    first = SeriesJudge(model, paths[0], options)
    # An output file appears only when it is whole, so only standard output can follow a pipe.
    if first.source.live and len(paths) == 1 and options.output in (None, "-") and figure is None:
        with table_writer(None, ["status", *_FIELDS]) as write:
            _follow(first, write)
        return

    reviews: list[tuple[str, Review]] = []
    kinds, rows = Counter[str](), 0
    with ExitStack() as outputs:
        write = outputs.enter_context(table_writer(options.output, ["file"] * (len(paths) > 1) + [*_FIELDS, "line"]))
        for at, path in enumerate(paths):
            judge = SeriesJudge(model, path, options) if at else first
            batch = Batch.joined(list(judge.batches()))
            found = review(model, judge.log(batch))
            files = [_texts([path] * len(found.incidents))] * (len(paths) > 1)
            lines = pa.array(batch.lines[[incident.first for incident in found.incidents]])
            write([*files, *_columns(found.incidents), lines], ())
            kinds.update(incident.kind for incident in found.incidents)
            rows += len(batch)
            if figure is not None:
                reviews.append((path * (len(paths) > 1), found))
        if figure is not None:
            draw_incidents(model, reviews, figure)
            picture = outputs.enter_context(replacing(options.plot))
            figure.savefig(picture, format=Path(options.plot).suffix[1:].lower() or "png")
    say(f"Incidents in {rows:,} rows: {kinds[ANOMALY]:,} of anomalies, and {kinds[MISSING]:,} of missing data")


def _follow(judge: SeriesJudge, write: Write) -> None:
    """Writes a line when an incident opens, and one when it closes. The end of the input closes those that are left."""
    watch, announced = Watch(judge.model), set()

    def report(incidents: list[Incident]) -> None:
        lines = []
        for incident in incidents:
            if (key := (incident.kind, incident.first, incident.raised)) not in announced:
                lines.append(("opened", incident._replace(last=None, end=None)))
                announced.add(key)
            if incident.last is not None:
                lines.append(("closed", incident))
                announced.remove(key)
        write([_texts([status for status, _ in lines]), *_columns([incident for _, incident in lines])], ())

    report([])  # The header shows that the watch has begun.
    for batch in judge.batches():
        if len(batch) and (incidents := watch.update(judge.log(batch))):
            report(incidents)
    report(watch.close())


def _columns(incidents: list[Incident]) -> list[pa.Array]:
    def cells(field: str) -> list[object]:
        return [getattr(incident, field) for incident in incidents]

    return [
        *(_texts(cells(field)) for field in ("kind", "series", "start", "end")),
        _texts([", ".join(map(str, incident.channels)) for incident in incidents]),
        pa.array([float(f"{incident.peak:.4g}") for incident in incidents], pa.float64()),
        *(pa.array(cells(field), pa.int64()) for field in ("first", "last", "raised")),
    ]


def _texts(values: list[object]) -> pa.Array:
    return pa.array([None if value is None else str(value) for value in values], pa.large_string())
