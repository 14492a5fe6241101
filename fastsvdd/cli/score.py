"""``fastsvdd score``."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd import load, plot
from fastsvdd.cli import say
from fastsvdd.cli.judging import OBSTACLES, Judge, Judged
from fastsvdd.cli.reading.cells import is_text
from fastsvdd.cli.roles import RESULTS
from fastsvdd.cli.writing import is_parquet, require_apart, table_writer
from fastsvdd.detector import Detector
from fastsvdd.inputs.rows import Rows
from fastsvdd.runtime.extras import require
from fastsvdd.storage.files import replacing


def run(options: Namespace) -> None:
    require_apart(options.output, options.data, options.model)
    require_apart(options.plot, options.data, options.model, options.output)
    figure = require("matplotlib.figure").Figure(figsize=(10, 4), layout="constrained") if options.plot else None
    model = load(options.model, device=options.device)
    judge, typed = Judge(model, options, wants_times=figure is not None), is_parquet(options.output)
    source, features = judge.source, judge.features
    names = source.header if source.has_header and not typed else source.names
    names = [*(f"earlier_{name}" if name in RESULTS else name for name in names), *RESULTS]
    numeric = (
        {position: at for at, position in enumerate(features.positions) if at not in features.categories}
        if features
        else {}
    )

    obstacles, flagged = np.zeros(len(OBSTACLES), int), 0
    kept: list[Any] = []
    with ExitStack() as outputs:
        write = outputs.enter_context(table_writer(options.output, names))
        for judged in judge:
            columns = list(judged.batch.columns)
            for position, at in numeric.items():
                if typed and is_text(columns[position]) and judged.values is not None:
                    columns[position] = pa.array(judged.values[:, at], from_pandas=True)
            checked = () if judged.batch.broken.any() else numeric  # A broken row's cells may hold anything.
            write([*columns, *_results(model, judged, features.names if features else None)], checked)
            obstacles += np.bincount(judged.obstacles, minlength=len(OBSTACLES))
            flagged += int((judged.scores > model.threshold_).sum())
            if figure is not None or options.label:
                kept.append((judged.scores, judged.labels, judged.times))
        scores, labels, times = (
            None if parts[0] is None else np.concatenate(parts) for parts in zip(*kept or [[None] * 3], strict=True)
        )
        if figure is not None and scores is not None:
            plot.draw_scores(
                scores, model.threshold_, None if times is None or np.isnan(times).all() else times, figure.subplots()
            )
            figure.savefig(
                outputs.enter_context(replacing(options.plot)), format=Path(options.plot).suffix[1:].lower() or "png"
            )
    _summarise(model, obstacles, flagged)
    if labels is not None and scores is not None:
        say(_auc(scores, labels))


def _results(model: Detector, judged: Judged, names: list[str] | None) -> list[pa.Array]:
    scores, unscored = judged.scores, judged.obstacles > 0
    flagged = scores > model.threshold_
    reasons = np.array([None, *(f"not scored: {obstacle}" for obstacle in OBSTACLES[1:])], object)[judged.obstacles]
    strange = judged.rows.subset(np.flatnonzero(flagged[~unscored]))
    reasons[flagged] = [
        reason
        for chunk in strange.chunks()
        for reason in _reasons(model, strange.subset(np.arange(chunk.start, chunk.stop)), names)
    ]
    calibration = model.model_.calibration
    chances = (
        pa.nulls(len(scores), pa.float64())
        if calibration.scores is None
        else pa.array(calibration.p_values(scores), mask=unscored)
    )
    return [
        pa.array(scores, mask=unscored),
        chances,
        pa.array(flagged, mask=unscored),
        pa.array(reasons, pa.large_string()),
    ]


def _reasons(model: Detector, rows: Rows, names: list[str] | None) -> list[str]:
    shares = np.asarray(model.explain(rows))
    if shares.ndim == 4:
        places = np.unravel_index(shares.sum(axis=1).reshape(len(shares), -1).argmax(axis=1), shares.shape[2:])
        return [f"pixel x={x} y={y}" for y, x in zip(*places, strict=True)]
    columns = (shares.sum(axis=1) if shares.ndim == 3 else shares).argmax(axis=1)
    return [names[column] if names else f"channel {column}" for column in columns]


def _summarise(model: Detector, obstacles: np.ndarray, flagged: int) -> None:
    asked = (
        ""
        if model.false_alarm_rate_ is None
        else f", where {100 * model.false_alarm_rate_:.3g}% of normal rows were asked for"
    )
    say(f"Flagged {flagged:,} of {obstacles[0]:,} scored rows ({flagged / max(1, obstacles[0]):.1%}){asked}.")
    if obstacles[1:].any():
        counts = [
            f"{count:,} with {obstacle}" for obstacle, count in zip(OBSTACLES[1:], obstacles[1:], strict=True) if count
        ]
        say(f"Not scored: {', '.join(counts)}.")


def _auc(scores: np.ndarray, labels: np.ndarray) -> str:
    from sklearn.metrics import roc_auc_score

    known = ~np.isnan(scores) & ~np.isnan(labels)
    if len(np.unique(labels[known])) < 2:
        return "There is no AUC, because the labels are all alike."
    return f"AUC: {roc_auc_score(labels[known], scores[known].clip(-1e300, 1e300)):.4f}"
