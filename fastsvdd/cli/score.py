"""``fastsvdd score``."""

from argparse import Namespace
from contextlib import ExitStack
from itertools import chain

import numpy as np
import pyarrow as pa

from fastsvdd.cli.maps import Maps
from fastsvdd.cli.summary import Summary
from fastsvdd.cli.writing import beside, files_of, is_parquet, new_figure, require_apart, save_figure, table_writer
from fastsvdd.data import cells, roles
from fastsvdd.data.formats import Files
from fastsvdd.data.schema import Schema, name_key
from fastsvdd.data.text import is_pipe
from fastsvdd.methods.file_scoring import OBSTACLES, FileScorer, Scored, Timeline
from fastsvdd.methods.loading import read_model

_ADDED = [*roles.RESULTS, "reason"]


def score(options: Namespace) -> None:
    require_apart(options.output, *options.data, options.model)
    require_apart(options.plot, *options.data, options.model, options.output)
    figure, model, files = new_figure(options.plot), read_model(options.model), files_of(options)
    paths, is_typed, maps = files.paths(), is_parquet(options.output), options.maps and Maps(model, options)
    sources = (files.open(path, model.schema, live=True) for path in paths)
    scorers = (FileScorer(model, each, options.device, options.label, maps and maps.write) for each in sources)
    first = next(scorers)
    header = first.source.header if first.source.has_header and not is_typed else first.source.own_names
    leading, header = ([], header) if len(paths) == 1 else (["file"], _names_in(files, model.schema))

    summary = Summary(model, keeps_scores=bool(figure or options.label))
    with ExitStack() as outputs:
        write = outputs.enter_context(
            table_writer(options.output, [*leading, *beside(header, leading + _ADDED), *_ADDED])
        )
        for scorer in chain([first], scorers):
            source, numeric = scorer.source, _numeric_columns(scorer, is_typed)
            order: list[int | None] = [*map(source.find, header)] if leading else [*range(len(header))]
            timeline = figure and Timeline(source, source.first, in_windows=False)
            for scored in scorer:
                batch, results = scored.batch, _results(scorer, scored)
                columns = [source.column(batch, position) for position in order]
                # A broken row's cells may hold anything, and so may those that were not numbers after all.
                are_sound = not (batch.broken.any() or (scorer.reader and scorer.reader.has_met_words))
                numbers = {at: numeric[position] for at, position in enumerate(order) if position in numeric}
                for at, feature in numbers.items() if is_typed else ():
                    if cells.is_text(columns[at]):
                        columns[at] = pa.array(scored.values[:, feature], from_pandas=True)
                names = [pa.repeat(pa.scalar(source.path, pa.large_string()), len(batch)) for _ in leading]
                write([*names, *columns, *results], {len(leading) + at for at in numbers if are_sound})
                summary.add(scored, results[3], scorer.labels(batch), timeline and timeline.read(batch))
        if figure:
            summary.draw(figure.subplots())
            save_figure(figure, options.plot, outputs)
    summary.say(options.data)
    if maps:
        maps.say()


def _names_in(files: Files, schema: Schema) -> list[str]:
    """The names of the columns that any of the files has."""
    if any(path == "-" or is_pipe(path) for path in files.paths()):
        raise ValueError("A pipe or standard input must be the only DATA.")
    names: dict[str, str] = {}
    for path in files.paths():
        own = files.open(path, schema).own_names
        keys = [*map(name_key, own)]
        for key, name in zip(keys if len(set(keys)) == len(keys) else own, own, strict=True):
            names.setdefault(key, name)
    return list(names.values())


def _numeric_columns(scorer: FileScorer, is_typed: bool) -> dict[int | None, int]:
    """For each of the file's columns that the model reads as numbers, its position among the model's."""
    source = scorer.source
    return {
        position: at
        for at, position in enumerate(scorer.reader.positions if scorer.reader else ())
        if at not in scorer.model.schema.categories
        and not (is_typed and roles.are_codes(cells.sample_of(source.column(source.first, position))))
    }


def _results(scorer: FileScorer, scored: Scored) -> list[pa.Array]:
    """The columns that are added."""
    unscored, calibration = scored.obstacles > 0, scorer.model.calibration
    ranks, alarms, flags = scored.ranks_and_alarms or (
        scored.scores,
        scored.scores,
        scored.scores > calibration.threshold,
    )
    which, reasons = scored.obstacles.copy(), scorer.reasons(scored)
    which[flags] = len(OBSTACLES) + np.arange(len(reasons))
    obstacles = [None, *(f"not scored: {obstacle}" for obstacle in OBSTACLES[1:])]
    return [
        pa.array(ranks, mask=unscored),
        pa.nulls(len(flags), pa.float64())
        if calibration.scores is None
        else pa.array(calibration.p_values(alarms), mask=unscored),
        pa.array(flags, mask=unscored),
        *(pa.array(obstacles + [pair[side] for pair in reasons], pa.large_string()).take(which) for side in (0, 1)),
    ]
