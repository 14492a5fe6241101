"""``fastsvdd calibrate``."""

from argparse import Namespace

import numpy as np

from fastsvdd import load
from fastsvdd.cli.info import describe_threshold
from fastsvdd.cli.judging import Judge
from fastsvdd.cli.writing import require_apart


def run(options: Namespace) -> None:
    require_apart(options.output, options.data)
    model = load(options.model, device=options.device)
    before = model.threshold_
    parts = [
        judged.scores if judged.labels is None else judged.scores[judged.labels != 1]
        for judged in Judge(model, options)
    ]
    scores = np.concatenate(parts)
    scores = scores[~np.isnan(scores)]
    model.model_ = model.model_.calibrated(scores, options.false_alarm_rate)
    model.save(options.output)
    print(f"Calibrated on {len(scores):,} rows, of which the old threshold flagged {np.mean(scores > before):.1%}")
    print(describe_threshold(model), f"Saved {options.output}", sep="\n")
