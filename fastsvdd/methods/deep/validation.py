"""Chooses the epoch by the AUC on labelled rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastsvdd.core.calibration import anomaly_labels, auc
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.rows import Rows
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
    return Labelled(rows, anomaly_labels("validation", given, len(rows)))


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
