"""``fastsvdd score``: the rows with their verdicts, a summary of those, and the pictures of ``--maps``."""

import math
import shlex
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd import plot
from fastsvdd.cli.arguments import say
from fastsvdd.cli.writing import (
    beside,
    files_of,
    is_parquet,
    is_replaceable,
    new_figure,
    save_figure,
    table_writer,
)
from fastsvdd.core.calibration import auc
from fastsvdd.core.model import Model
from fastsvdd.data import cells, roles
from fastsvdd.data.formats import Files
from fastsvdd.data.schema import Schema, name_key
from fastsvdd.data.text import is_pipe
from fastsvdd.methods.file_scoring import OBSTACLES, FileScorer, Scored, Timeline
from fastsvdd.methods.loading import read_model
from fastsvdd.runtime.files import replacing

_ADDED = [*roles.RESULTS, "reason"]
_SHIFT_FACTOR, _SHIFT_DEVIATIONS = 3, 5  # A shift has so many times the alarms asked for, and so far more than chance.
_BLAMED_SHARE = 0.1  # A column is named if it is the top reason of this share of the flagged rows.


def score(options: Namespace) -> None:
    figure, model, files = new_figure(options.plot), read_model(options.model), files_of(options)
    paths, is_typed, maps = files.paths, is_parquet(options.output), options.maps and Maps(model, options)
    sources = (files.open(path, model.schema, live=True) for path in paths)
    scorers = (FileScorer(model, each, options.device, options.label, maps and maps.write) for each in sources)
    first = next(scorers)
    header = first.source.header if first.source.has_header and not is_typed else first.source.own_names
    leading, header = ([], header) if len(paths) == 1 else (["file"], _names_in(files, model.schema))
    names = [*leading, *beside(header, leading + _ADDED), *_ADDED]

    summary, kept = Summary(model), list[tuple[Any, Any, Any]]()
    with ExitStack() as outputs:
        write = outputs.enter_context(table_writer(options.output, names))
        for scorer in chain([first], scorers):
            source = scorer.source
            order = [*map(source.find, header)] if leading else range(len(header))
            timeline = figure and Timeline(source, in_windows=False)
            for scored in scorer.scored():
                batch = scored.batch
                numbers = _numbers(scorer, scored) if is_typed else {}
                columns = [numbers.get(at) or source.column(batch, at) for at in order]
                file = [pa.repeat(pa.scalar(source.path, pa.large_string()), len(batch)) for _ in leading]
                write([*file, *columns, *_results(model, scored)])
                summary.add(scored)
                if figure or options.label:
                    kept.append((scored.scores, scorer.labels(batch), timeline and timeline.read(batch)))
        scores, labels, times = map(_whole, zip(*kept or [(None, None, None)], strict=True))
        if figure:
            plot.draw_scores(scores, model.calibration.threshold, times, figure.subplots(), options.label and labels)
            save_figure(figure, options.plot, outputs)
    summary.say(options.data)
    if options.label:
        normal, anomalous = (scores[(labels == label) & ~np.isnan(scores)] for label in (0, 1))
        are_mixed = len(normal) and len(anomalous)
        say(f"AUC: {auc(normal, anomalous):.4f}" if are_mixed else "There is no AUC, because the labels are all alike.")
    if maps:
        say(f"Wrote {len(maps.written):,} picture{'s' * (len(maps.written) != 1)} to {maps.folder}.")


def _whole(parts: Any) -> Any:
    """The batches' arrays as one, or None unless every batch had one."""
    return None if any(part is None for part in parts) else np.concatenate(parts)


def _names_in(files: Files, schema: Schema) -> list[str]:
    """The names of the columns that any of the files has."""
    names: dict[str, str] = {}
    for path in files.paths:
        if path == "-" or is_pipe(path):
            raise ValueError("A pipe or standard input must be the only DATA.")
        own = files.open(path, schema).own_names
        keys = [*map(name_key, own)]
        for key, name in zip(keys if len(set(keys)) == len(keys) else own, own, strict=True):
            names.setdefault(key, name)
    return list(names.values())


def _numbers(scorer: FileScorer, scored: Scored) -> dict[int | None, pa.Array]:
    """The columns of text that the model reads as numbers, by their position in the file."""
    return {
        position: pa.array(scored.values[:, at], from_pandas=True)
        for at, position in enumerate(scorer.reader.positions if scorer.reader else ())
        if at not in scorer.model.schema.categories and cells.is_text(scorer.source.column(scored.batch, position))
    }


def _results(model: Model, scored: Scored) -> list[pa.Array]:
    """The columns that are added."""
    unscored, calibration, reasons = scored.obstacles > 0, model.calibration, scored.reasons
    ranks, alarms = scored.ranks_and_alarms or (scored.scores, scored.scores)
    which = scored.obstacles.copy()
    which[scored.flags] = len(OBSTACLES) + np.arange(len(reasons))
    obstacles = [None, *(f"not scored: {obstacle}" for obstacle in OBSTACLES[1:])]
    p_values = np.nan * alarms if calibration.scores is None else calibration.p_values(alarms)
    return [
        *(pa.array(values, mask=unscored, from_pandas=True) for values in (ranks, p_values, scored.flags)),
        *(pa.array(obstacles + [pair[side] for pair in reasons], pa.large_string()).take(which) for side in (0, 1)),
    ]


class Summary:
    """Says what the verdicts mean as a whole."""

    def __init__(self, model: Model) -> None:
        self._model, self._obstacles, self._digest = model, np.zeros(len(OBSTACLES), int), 0
        self._blamed: Counter[str] = Counter()

    def add(self, scored: Scored) -> None:
        self._obstacles += np.bincount(scored.obstacles, minlength=len(OBSTACLES))
        self._digest += scored.rows.survey().digest
        self._blamed.update(top for top, _ in scored.reasons)

    def say(self, data: list[str]) -> None:
        rate, scored, flagged = self._model.calibration.rate, int(self._obstacles[0]), self._blamed.total()
        rate = None if rate == "auto" else rate
        asked = "" if rate is None else f", where {100 * rate:.3g}% of normal rows were asked for"
        say(f"Flagged {flagged:,} of {scored:,} scored rows ({flagged / max(1, scored):.1%}){asked}.")
        if self._obstacles[1:].any():
            counts = zip(OBSTACLES[1:], self._obstacles[1:], strict=True)
            say(f"Not scored: {', '.join(f'{count:,} with {obstacle}' for obstacle, count in counts if count)}.")
        is_table = len(self._model.schema.row_shape) < 3
        if scored and self._digest % 2**64 == self._model.digest:
            cure = f" To find what is wrong in them, run: fastsvdd outliers {shlex.join(data)}" * is_table
            say(f"These are the training rows, which the model has learned to find normal.{cure}")
        elif rate is not None and flagged > max(_SHIFT_FACTOR * rate * scored, _by_chance(rate * scored)):
            most = [(name, count / flagged) for name, count in self._blamed.most_common(3) if is_table]
            columns = ", ".join(f"{name} ({share:.0%} of alarms)" for name, share in most if share >= _BLAMED_SHARE)
            where = f", most in {columns}" if columns else ""
            say(
                f"That is far above the rate, so the data has shifted since training{where}. "
                "If it is the new normal, fit again. Otherwise a fault has lasted."
            )


def _by_chance(expected: float) -> float:
    """A number of alarms that normal rows hardly ever pass, if they should give so many on average."""
    return (math.sqrt(expected + 1) + _SHIFT_DEVIATIONS / 2) ** 2  # The root of a count deviates by a half.


class Maps:
    """The folder of ``--maps``. A picture has its photograph's path below DATA, as a PNG."""

    def __init__(self, model: Model, options: Namespace) -> None:
        self.folder, self.written = Path(options.maps), set[Path]()
        if not model.schema.accepts.any_size:
            raise ValueError(f"--maps needs a model from --method defects, and this is a {model.schema.owner}.")
        for data in options.data:
            if self.folder.resolve().is_relative_to(Path(data).resolve()):
                raise ValueError(f"The pictures in {self.folder} would be taken for photographs of {data}.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, picture: Any) -> None:
        """``name`` is the photograph's path below DATA."""
        from PIL import PngImagePlugin

        path, copies = self.folder / Path(name).with_suffix(".png"), 1
        while path in self.written or not is_replaceable(path, "map"):
            copies += 1
            path = path.with_name(f"{Path(name).stem}-{copies}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("Software", "fastsvdd")  # So that a later run may replace it.
        with replacing(path) as file:
            picture.save(file, "PNG", pnginfo=metadata, compress_level=1)
        self.written.add(path)
