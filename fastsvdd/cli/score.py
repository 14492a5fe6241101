"""``fastsvdd score``: the rows with their verdicts, a summary of those, and the pictures of ``--maps``."""

import shlex
from argparse import Namespace
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd import plot
from fastsvdd.cli.arguments import say
from fastsvdd.cli.writing import beside, files_of, is_parquet, is_replaceable, new_figure, save_figure, table_writer
from fastsvdd.core.calibration import auc
from fastsvdd.core.model import Model
from fastsvdd.data import cells, roles
from fastsvdd.data.formats import Files
from fastsvdd.data.schema import Schema
from fastsvdd.data.sources import Source, joined_column
from fastsvdd.data.table_reader import clocks_in
from fastsvdd.data.text import is_pipe
from fastsvdd.data.times import TimeReader
from fastsvdd.methods.file_scoring import OBSTACLES, Piece, Verdicts, score_files
from fastsvdd.methods.loading import read_model
from fastsvdd.runtime.files import replacing

_ADDED = [*roles.RESULTS, "reason"]
_BYTES_KEPT, _BYTES_PER_FILE = 1 << 26, 1 << 14  # Of the files that are held open, and what any one costs.
_SHIFT = 3  # A shift has this many times the alarms asked for. This many more are allowed for first, against chance.
_BLAMED_SHARE = 0.1  # A column is named if it is the top reason of this share of the flagged rows.


def score(options: Namespace) -> None:
    figure, model, files = new_figure(options.plot), read_model(options.model), files_of(options)
    maps, is_typed = options.maps and _maps_folder(model, options), is_parquet(options.output)
    union, opened = _names_in(files, model.schema) if files.paths[1:] else ([], [])
    scored = score_files(model, files, options.device, options.label, opened)
    source = (first := next(scored))[0].scorer.source
    header = union or (source.header if source.has_header and not is_typed else source.own_names)
    leading, clocks = ["file"] * bool(union), clocks_in(source)[:1] if figure else []

    counts, blamed, digest, kept, drawn = np.zeros(len(OBSTACLES), int), Counter[str](), 0, [], set[Path]()
    with table_writer(options.output, [*leading, *beside(header, leading + _ADDED), *_ADDED]) as write:
        for piece, verdicts in chain([first], scored):
            columns = _own_columns(piece, union, is_typed)
            write([*(pa.array(piece.paths) for _ in leading), *columns, *_results(model, piece, verdicts)])
            counts += np.bincount(piece.obstacles, minlength=len(counts))
            digest += piece.rows.survey().digest
            blamed.update(top for top, _ in verdicts.reasons)
            if maps:
                _draw_maps(piece, model.calibration.threshold, maps, drawn)
            if figure or options.label:
                kept.append((verdicts.scores, piece.labels, *(columns[at] for at in clocks)))
        if kept:
            scores, labels, *times = zip(*kept, strict=True)
            scores, labels = np.concatenate(scores), np.concatenate(labels)
        if figure:
            dates = TimeReader().dates(joined_column(*times)) if times else None
            if (
                dates is not None and np.isnat(dates[scores == scores]).any()
            ):  # A row without a time would not be drawn.
                dates = None
            plot.draw_scores(scores, model.calibration.threshold, dates, figure.subplots(), options.label and labels)
            save_figure(figure, options.plot)
    _summarise(model, counts, blamed, digest, options.data)
    if options.label:
        normal, anomalous = (scores[(labels == label) & ~np.isnan(scores)] for label in (0, 1))
        are_mixed = len(normal) and len(anomalous)
        say(f"AUC: {auc(normal, anomalous):.4f}" if are_mixed else "There is no AUC, because the labels are all alike.")
    if maps:
        say(f"Wrote {len(drawn):,} picture{'s' * (len(drawn) != 1)} to {maps}.")


def _names_in(files: Files, schema: Schema) -> tuple[list[str], list[Source]]:
    """The names of the columns that any of the files has, and the first small files, which need not be read again."""
    names, kept, room = list[str](), [], _BYTES_KEPT
    if any(map(is_pipe, files.paths)) or "-" in files.paths:
        raise ValueError("A pipe or standard input must be the only DATA.")
    for path in files.paths:
        known = set(map((source := files.open(path, schema)).find, names))
        names += [name for at, name in enumerate(source.own_names) if at not in known]
        if (room := room - Path(path).stat().st_size - _BYTES_PER_FILE) > 0:
            source.batches = iter([*source.batches])  # This closes the file.
            kept.append(source)
    return names, kept


def _own_columns(piece: Piece, names: list[str], is_typed: bool) -> list[pa.Array]:
    """The input's columns of these names, or else all. With types, text that the model reads as numbers is numbers."""
    scorer, columns = piece.scorer, dict[Any, Any](enumerate(piece.batch.columns))
    for at, position in enumerate(scorer.reader.positions if is_typed and scorer.reader else ()):
        if at not in scorer.model.schema.categories and position in columns and cells.is_text(columns[position]):
            columns[position] = pa.array(piece.values[:, at], from_pandas=True)
    absent = pa.nulls(len(piece.batch), pa.large_string())
    return [columns.get(scorer.source.find(name), absent) for name in names] or [*columns.values()]


def _results(model: Model, piece: Piece, verdicts: Verdicts) -> list[pa.Array]:
    """The columns that are added."""
    _, flags, reasons, ranks, alarms = verdicts
    which = np.where(flags, len(OBSTACLES) - 1 + flags.cumsum(), piece.obstacles)
    texts = [(None, None), *((f"not scored: {obstacle}",) * 2 for obstacle in OBSTACLES[1:]), *reasons]
    p_values = np.nan * alarms if model.calibration.scores is None else model.calibration.p_values(alarms)
    return [
        *(pa.array(values, mask=piece.obstacles > 0, from_pandas=True) for values in (ranks, p_values, flags)),
        *(pa.array(side, pa.large_string()).take(which) for side in zip(*texts, strict=True)),
    ]


def _summarise(model: Model, counts: Any, blamed: Counter[str], digest: int, data: list[str]) -> None:
    """Says what the verdicts mean as a whole. ``counts`` has the number of rows with each obstacle."""
    rate, (scored, *unscored), flagged = model.calibration.rate, counts, blamed.total()
    asked = f", where {100 * rate:.3g}% of normal rows were asked for" if isinstance(rate, float) else ""
    say(f"Flagged {flagged:,} of {scored:,} scored rows ({flagged / max(1, scored):.1%}){asked}.")
    if causes := [f"{count:,} with {cause}" for cause, count in zip(OBSTACLES[1:], unscored, strict=True) if count]:
        say(f"Not scored: {', '.join(causes)}.")
    is_table = len(model.schema.row_shape) < 3
    if scored and digest % 2**64 == model.digest:
        cure = f" To find what is wrong in them, run: fastsvdd outliers {shlex.join(data)}" * is_table
        say(f"These are the training rows, which the model has learned to find normal.{cure}")
    elif asked and flagged > _SHIFT * (rate * scored + _SHIFT):
        most = [(name, count / flagged) for name, count in blamed.most_common(3) if is_table]
        columns = ", ".join(f"{name} ({share:.0%} of alarms)" for name, share in most if share >= _BLAMED_SHARE)
        say(
            f"That is far above the rate, so the data has shifted since training{columns and ', most in '}{columns}. "
            "If it is the new normal, fit again. Otherwise a fault has lasted."
        )


def _maps_folder(model: Model, options: Namespace) -> Path:
    folder = Path(options.maps)
    if not model.schema.accepts.any_size:
        raise ValueError(f"--maps needs a model from --method defects, and this is a {model.schema.owner}.")
    for data in options.data:
        if folder.resolve().is_relative_to(Path(data).resolve()):
            raise ValueError(f"The pictures in {folder} would be taken for photographs of {data}.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _draw_maps(piece: Piece, threshold: float, folder: Path, drawn: set[Path]) -> None:
    """A flagged photograph's picture has its path below DATA, as a PNG. It is added to ``drawn``."""
    from PIL import PngImagePlugin

    from fastsvdd.methods.defects.scorer import picture

    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", "fastsvdd")  # So that a later run may replace it.
    for row, name in enumerate(piece.batch.columns[0].filter(piece.obstacles == 0)):
        if (finding := piece.values[row]).score > threshold:
            path = own = (folder / str(name)).with_suffix(".png")
            copies = 1
            while path in drawn or not is_replaceable(path, "map"):
                path = own.with_stem(f"{own.stem}-{(copies := copies + 1)}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                picture(piece.rows, row, finding, threshold).save(file, "PNG", pnginfo=metadata, compress_level=1)
            drawn.add(path)
