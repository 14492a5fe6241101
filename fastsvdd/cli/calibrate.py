"""``fastsvdd calibrate``."""

from argparse import Namespace

import numpy as np

from fastsvdd.cli.info import describe_threshold
from fastsvdd.cli.judging import judge_for
from fastsvdd.cli.writing import require_apart
from fastsvdd.core.loading import read_model
from fastsvdd.core.model import Model
from fastsvdd.data.formats import files_in


def run(options: Namespace) -> None:
    require_apart(options.output, *options.data)
    model = read_model(options.model)
    if options.data:
        model = _on_fresh_rows(model, options)
    elif options.false_alarm_rate is None:
        raise ValueError("Give fresh normal rows as DATA, a new --false-alarm-rate, or both.")
    else:
        model = model.at_rate(options.false_alarm_rate)
    model.save(options.output)
    print(describe_threshold(model), f"Saved {options.output}", sep="\n")


def _on_fresh_rows(model: Model, options: Namespace) -> Model:
    parts, digest = [], 0
    for path in files_in(options.data):
        for judged in judge_for(model)(model, path, options):
            scored = judged.obstacles == 0
            normal = np.arange(scored.sum()) if judged.labels is None else np.flatnonzero(judged.labels[scored] != 1)
            parts.append(judged.scores[scored][normal])
            digest += judged.rows.subset(normal).survey().digest
    scores = np.concatenate(parts)
    if digest % 2**64 == model.digest:
        raise ValueError(
            "These are the model's training rows, which look more normal to it than fresh rows do. To change only the "
            "rate, leave DATA out. Otherwise give fresh normal rows."
        )
    calibrated, flagged = model.calibrated(scores, options.false_alarm_rate), scores > model.calibration.threshold
    print(f"Calibrated on {len(scores):,} rows, of which the old threshold flagged {flagged.mean():.1%}")
    return calibrated
