"""A fitted model. It needs no scikit-learn, and never reads a detector's parameters."""

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import numpy as np

import fastsvdd
from fastsvdd.core.calibration import Calibration
from fastsvdd.core.scorer import Scorer, Sphere
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.reader import read_rows
from fastsvdd.data.rows import Rows, as_array, as_tensor
from fastsvdd.data.schema import Schema
from fastsvdd.runtime import files
from fastsvdd.runtime.native import CPU, is_tensor, usable_device
from fastsvdd.runtime.values import torch_defaults

if TYPE_CHECKING:
    from torch import Tensor

Values: TypeAlias = "np.ndarray | Tensor"  # A tensor on X's device if X is a tensor, and otherwise an array.
Device = Any  # A name such as "cuda:1", a ``torch.device``, or None for where the input is.


@dataclass(frozen=True, eq=False)
class Model:
    """rows ─ ``preparation`` → prepared rows ─ ``scorer`` → scores ─ ``calibration`` → alarms and p-values

    Nothing in it changes: a new threshold or more rows make a new model. Where a method takes ``X``, it also takes the
    rows that ``read`` returned. The fields after the first three only record where the model came from.
    """

    preparation: Preparation
    scorer: Scorer
    calibration: Calibration
    parameters: dict[str, Any] = field(default_factory=dict)  # Of the detector, as they were at the fit.
    modules: dict[str, str] = field(default_factory=dict)  # The class names of the caller's own modules among them.
    digest: int | None = None  # Of the training rows: see `Rows.survey`.

    @property
    def schema(self) -> Schema:
        return self.preparation.schema

    def read(self, X: Any) -> Rows:
        """Checks that ``X`` has the training data's columns, and returns it as numbers and category codes."""
        return read_rows(self.preparation.schema, X)

    def scores(self, X: Any, device: Device = None, verbose: bool | None = False) -> np.ndarray:
        rows = read_rows(self.preparation.schema, X)
        return self.scorer.score_rows(rows, self.preparation, choose_device(device, rows), verbose)

    def flags(self, X: Any, device: Device = None, verbose: bool | None = False) -> np.ndarray:
        """Whether each row's score is above the threshold."""
        rows, threshold = read_rows(self.preparation.schema, X), self.calibration.threshold
        return self.scorer.flag_rows(rows, self.preparation, choose_device(device, rows), verbose, threshold)

    def explain(self, X: Any, device: Device = None, verbose: bool | None = False) -> np.ndarray:
        from fastsvdd.core.explanation import explain

        rows = self.read(X)
        place, size = choose_device(device, rows), self.scorer.rows_per_explained_chunk(rows.width)
        return self.preparation.map(
            rows, lambda values: explain(values, self.preparation, self.scorer, place), size, rows.host, verbose
        )

    def points(self, X: Any, device: Device = None, verbose: bool | None = False) -> Any:
        """φ(x), for a scorer that is a sphere. It is a tensor if the rows are on the GPU that computes it."""
        rows, points = self.read(X), cast(Sphere, self.scorer).points
        place = choose_device(device, rows)
        compute = points if place == rows.device != CPU else lambda *prepared: as_array(points(*prepared))
        return self.scorer.map(compute, rows, self.preparation, place, verbose)

    def calibrated(self, scores: np.ndarray, rate: float | None = None, digest: int | None = None) -> Self:
        """This model with a threshold from the scores of fresh normal rows, whose ``digest`` shows that they are."""
        if digest is not None and digest == self.digest:
            raise ValueError(
                "These are the model's training rows, which look more normal to it than fresh rows do. To change only "
                "the rate, leave DATA out, or in Python call calibrate(false_alarm_rate=...). "
                "Otherwise pass fresh normal rows."
            )
        return replace(self, calibration=self.scorer.calibration(scores, self.calibration.rate_for(len(scores), rate)))

    def at_rate(self, rate: Any) -> Self:
        """This model with the threshold that its own calibration scores give for another rate."""
        scores = self.calibration.require_scores()
        return replace(self, calibration=self.scorer.at_rate(scores, self.calibration.rate_for(len(scores), rate)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file that ``fastsvdd.methods.loading.read_model`` opens. docs/model-files.md describes it."""
        parts = {
            "written_by": fastsvdd.__version__,
            "preparation": self.preparation.state(),
            "scorer": self.scorer.state(),
            "calibration": vars(self.calibration),
        }
        files.write(path, vars(self) | parts)

    def to_torch(self) -> Any:
        from fastsvdd.core.export import AnomalyScore

        with torch_defaults():
            return AnomalyScore(self.preparation, self.scorer, self.calibration.threshold)

    def to_onnx(self, path: str | os.PathLike[str], dtype: str | None = None) -> None:
        from fastsvdd.core.export import write_onnx

        with torch_defaults():
            write_onnx(path, self.to_torch(), dtype)


def choose_device(device: Device, rows: Rows) -> str:
    """The device that was asked for, or else the one that holds the rows."""
    return usable_device(rows.device if device is None else device)


def like(X: Any, values: Values) -> Values:
    """The values as a tensor on ``X``'s device if ``X`` is a tensor."""
    return values if type(X) is np.ndarray or not is_tensor(X) else as_tensor(values).to(X.device)


class Scoring:
    """A fitted model as callers use it. ``load_model`` returns one, and every detector is one."""

    model_: Model
    device: Device = None
    verbose: bool | None = None

    def anomaly_score(self, X: Any) -> Values:
        """Returns each row's score. Higher is stranger."""
        return like(X, self._fitted().scores(X, self.device, self.verbose))

    def is_anomaly(self, X: Any) -> Values:
        """Returns whether each row's score is above ``threshold_``."""
        return like(X, self._fitted().flags(X, self.device, self.verbose))

    def p_value(self, X: Any) -> Values:
        """Returns, for each row, the chance that a normal row scores at least as high: its conformal p-value."""
        model = self._fitted()
        return like(X, model.calibration.p_values(model.scores(X, self.device, self.verbose)))

    @property
    def threshold_(self) -> float:
        return self._fitted().calibration.threshold

    def _fitted(self) -> Model:
        return self.model_
