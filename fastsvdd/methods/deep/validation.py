"""Chooses the epoch by the AUC on labelled rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.rows import Rows, as_array
from fastsvdd.data.schema import Schema
from fastsvdd.methods.deep.loop import Judge, Verdict


class Labelled(NamedTuple):
    rows: Rows
    is_anomaly: np.ndarray


def read_labelled(validation: Any, schema: Schema) -> Labelled:
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError("validation must be a pair: (rows, labels).")
    rows, given = schema.read(validation[0]), validation[1]
    schema.require_finite(rows)
    labels = as_array(given)
    if labels.shape not in ((len(rows),), (len(rows), 1)):
        raise ValueError(f"validation has {len(rows)} rows, and needs one label for each, but got {labels.shape}.")
    wrong = [label for label in labels.ravel().tolist() if not isinstance(label, int | float) or label not in (0, 1)]
    if wrong:
        raise ValueError(
            f"validation needs labels of 1 or true for an anomaly and 0 or false for a normal row, but has "
            f"{wrong[0]!r}. For scikit-learn's −1 and 1, pass labels == -1."
        )
    return Labelled(rows, labels.ravel() == 1)


def auc(normal: np.ndarray, strange: np.ndarray) -> float:
    """The chance that a strange row scores above a normal one. A tie counts half."""
    normal = np.sort(normal)
    return float((normal.searchsorted(strange) + normal.searchsorted(strange, "right")).mean()) / (2 * len(normal))


class Validation(Judge):
    """Keeps the epoch with the best AUC, and of equal ones the last. The labelled rows of all ranks count together."""

    def __init__(
        self, score: Callable[[Tensor, Tensor], np.ndarray], rows: PreparedRows, mine: Labelled | None, epoch: int
    ) -> None:
        self._score, self._ranks, self.first_look = score, rows.training.ranks, epoch
        self._prepared = rows.as_scored(rows=mine.rows) if mine is not None and len(mine.rows) else None
        self._is_anomaly = self._ranks.join(np.empty(0, bool) if mine is None else mine.is_anomaly)
        if self._is_anomaly.all() or not self._is_anomaly.any():
            raise ValueError("validation needs both anomalies and normal rows, or there is no AUC to compare.")
        self.aucs: list[float] = []

    def next_look(self, step: int) -> int:
        return step + self.first_look

    def look(self, step: int) -> Verdict:
        scores = self._ranks.join(np.empty(0) if self._prepared is None else self._score(*self._prepared))
        self.aucs.append(auc(scores[~self._is_anomaly], scores[self._is_anomaly]))
        return Verdict.KEEP if self.aucs[-1] == max(self.aucs) else Verdict.GO_ON
