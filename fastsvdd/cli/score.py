"""``fastsvdd score``."""

from argparse import Namespace
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd.cli.judging import OBSTACLES, Judge, Judged, judge_for, layout_of
from fastsvdd.cli.photographs import Maps
from fastsvdd.cli.summary import Summary
from fastsvdd.cli.writing import beside, is_parquet, require_apart, table_writer
from fastsvdd.core.loading import read_model
from fastsvdd.core.model import Model
from fastsvdd.core.reasons import top_reasons
from fastsvdd.data import cells, roles
from fastsvdd.data.formats import files_in, read_source
from fastsvdd.data.rows import ArrayRows
from fastsvdd.data.sources import Source
from fastsvdd.data.text import is_pipe
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import require

_ADDED = [*roles.RESULTS, "reason"]


def run(options: Namespace) -> None:
    require_apart(options.output, *options.data, options.model)
    require_apart(options.plot, *options.data, options.model, options.output)
    figure = require("matplotlib.figure").Figure(figsize=(10, 4), layout="constrained") if options.plot else None
    model, paths, typed = read_model(options.model), files_in(options.data), is_parquet(options.output)
    maps = None if options.maps is None else Maps(model, options)
    judges = (judge_for(model)(model, path, options, figure is not None, maps) for path in paths)
    first = next(judges)
    source = first.source
    header = source.header if source.has_header and not typed else source.names[: len(source.header)]
    leading, header = ([], header) if len(paths) == 1 else (["file"], _names_in(paths, model, options))

    summary = Summary(model, keeps_scores=figure is not None or options.label is not None)
    with ExitStack() as outputs:
        names = [*leading, *beside(header, leading + _ADDED), *_ADDED]
        write = outputs.enter_context(table_writer(options.output, names))
        for judge in chain([first], judges):
            source = judge.source
            order: list[int | None] = [*map(source.find, header)] if leading else [*range(len(header))]
            numeric = _numeric_columns(judge, typed)
            for judged in judge:
                columns = _input_columns(judged, order, numeric if typed else {})
                files = [pa.repeat(pa.scalar(source.path, pa.large_string()), len(judged.batch))] if leading else []
                results = judged.results or _results(judge, judged, options.device)
                # A broken row's cells may hold anything, and so may those that were not numbers after all.
                sound = not judged.batch.broken.any() and not (judge.features and judge.features.words)
                checked = [len(files) + at for at, position in enumerate(order) if sound and position in numeric]
                write([*files, *columns, *results], set(checked))
                summary.add(judged, results[3])
        if figure is not None:
            summary.draw(figure.subplots())
            picture = outputs.enter_context(replacing(options.plot))
            figure.savefig(picture, format=Path(options.plot).suffix[1:].lower() or "png")
    summary.say(options.data)
    if maps is not None:
        maps.say()


def _names_in(paths: list[str], model: Model, options: Namespace) -> list[str]:
    """The names of the columns that any of the files has."""
    if any(map(is_pipe, paths)) or "-" in paths:
        raise ValueError("A pipe or standard input must be the only DATA.")
    names: dict[str, str] = {}
    for path in paths:
        source: Source = read_source(path, options, layout_of(model))
        own = source.names[: len(source.header)]
        keys = [*map(roles.name_key, own)]
        for key, name in zip(keys if len(set(keys)) == len(keys) else own, own, strict=True):
            names.setdefault(key, name)
    return list(names.values())


def _numeric_columns(judge: Judge, typed: bool) -> dict[int, int]:
    """For each of the file's columns that the model reads as numbers, its position among the model's."""
    if (features := judge.features) is None:
        return {}
    return {
        position: at
        for at, position in enumerate(features.positions)
        if at not in features.categorical
        and not (typed and roles.are_codes(cells.sample_of(judge.source.column(judge.first, position))))
    }


def _input_columns(judged: Judged, order: list[int | None], as_numbers: dict[int, int]) -> list[pa.Array]:
    """The cells as they were written, except for the text of the columns that are wanted ``as_numbers``."""

    def column(position: int | None) -> pa.Array:
        if position is None:
            return pa.nulls(len(judged.batch))
        written = judged.batch.columns[position]
        if judged.table is not None and position in as_numbers and cells.is_text(written):
            return judged.table.column(as_numbers[position]).combine_chunks()
        return written

    return list(map(column, order))


def _results(judge: Judge, judged: Judged, device: str | None) -> list[pa.Array]:
    scores, unscored, calibration = judged.scores, judged.obstacles > 0, judge.model.calibration
    flagged = np.flatnonzero(scores > calibration.threshold)
    strange = judged.rows.subset(np.flatnonzero(scores[~unscored] > calibration.threshold))
    found = judged.reasons or [
        pair
        for chunk in strange.chunks()
        for pair in _reasons(judge, judged, strange.host(chunk), flagged[chunk], device)
    ]
    which = judged.obstacles.copy()
    which[flagged] = len(OBSTACLES) + np.arange(len(flagged))
    obstacles = [None, *(f"not scored: {obstacle}" for obstacle in OBSTACLES[1:])]
    texts = [pa.array(obstacles + [pair[side] for pair in found], pa.large_string()).take(which) for side in (0, 1)]
    chances = np.full(len(scores), np.nan) if calibration.scores is None else calibration.p_values(scores)
    return [
        pa.array(scores, mask=unscored),
        pa.array(chances, mask=unscored | np.isnan(chances)),
        pa.array(scores > calibration.threshold, mask=unscored),
        *texts,
    ]


def _reasons(
    judge: Judge, judged: Judged, values: np.ndarray, rows: np.ndarray, device: str | None
) -> list[tuple[str, str]]:
    """The ``top_reason`` and the ``reason`` of these values, which are those rows of the batch."""
    model, features = judge.model, judge.features
    if values.ndim == 4:
        shares = model.explain(ArrayRows(values), device)
        places = np.unravel_index(shares.sum(axis=1).reshape(len(shares), -1).argmax(axis=1), shares.shape[2:])
        return [(f"pixel x={x} y={y}",) * 2 for y, x in zip(*places, strict=True)]
    positions, reasons = top_reasons(model, values, device)
    steps, columns = np.divmod(positions, values.shape[-1])  # A table's row is a window of one step.
    backs, texts = values[0].size // values.shape[-1] - 1 - steps, []
    for reason, column, back, row in zip(reasons, columns.tolist(), backs.tolist(), rows, strict=True):
        name = features.names[column] if features else f"channel {column}"
        if reason.value is None and features and row >= back:  # It may be a word or a new category.
            written: Any = judge.source.column(judged.batch, features.positions[column])[row - back].as_py()
            reason = reason._replace(value=str(written).strip() or None if written is not None else None)
        when = f" ({back} row{'s' * (back > 1)} earlier)" if back else ""
        texts.append((name, f"{name} {reason.comparison()}{when}"))
    return texts
