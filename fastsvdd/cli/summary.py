"""Says what the verdicts of ``fastsvdd score`` mean as a whole."""

import math
import shlex
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd import plot
from fastsvdd.cli.arguments import say
from fastsvdd.core.calibration import auc
from fastsvdd.core.model import Model
from fastsvdd.methods.file_scoring import OBSTACLES, Scored

_SHIFT_FACTOR, _SHIFT_DEVIATIONS = 3, 5  # A shift has so many times the alarms asked for, and so far more than chance.
_BLAMED_SHARE = 0.1  # A column is named if it is the top reason of this share of the flagged rows.


class Summary:
    def __init__(self, model: Model, keeps_scores: bool) -> None:
        self._model, self._obstacles, self._digest = model, np.zeros(len(OBSTACLES), int), 0
        self._blamed: Counter[str] = Counter()
        self._kept: list[tuple[Any, ...]] | None = [] if keeps_scores else None

    def add(self, scored: Scored, top_reasons: pa.Array, labels: Any, times: Any) -> None:
        self._obstacles += np.bincount(scored.obstacles, minlength=len(OBSTACLES))
        self._digest += scored.rows.survey().digest
        counts = pc.value_counts(top_reasons.filter(scored.scores > self._model.calibration.threshold))
        self._blamed.update({each["values"]: each["counts"] for each in counts.to_pylist()})
        if self._kept is not None:
            self._kept.append((scored.scores, labels, times))

    def _all(self) -> list[Any]:
        """The scores, the labels and the times, each of which is None unless every batch had it."""
        columns = zip(*self._kept or [(None, None, None)], strict=True)
        return [None if any(part is None for part in parts) else np.concatenate(parts) for parts in columns]

    def draw(self, ax: Any) -> None:
        scores, labels, times = self._all()
        plot.draw_scores(scores, self._model.calibration.threshold, times, ax, labels)

    def say(self, data: list[str]) -> None:
        rate, scored, flagged = self._model.calibration.rate, int(self._obstacles[0]), self._blamed.total()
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
        scores, labels, _ = self._all()
        if labels is not None:
            say(_auc(scores, labels))


def _by_chance(expected: float) -> float:
    """A number of alarms that normal rows hardly ever pass, if they should give so many on average."""
    return (math.sqrt(expected + 1) + _SHIFT_DEVIATIONS / 2) ** 2  # The root of a count deviates by a half.


def _auc(scores: np.ndarray, labels: np.ndarray) -> str:
    normal, anomalous = (scores[(labels == label) & ~np.isnan(scores)] for label in (0, 1))
    if not len(normal) or not len(anomalous):
        return "There is no AUC, because the labels are all alike."
    return f"AUC: {auc(normal, anomalous):.4f}"
