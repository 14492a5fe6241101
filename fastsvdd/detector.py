"""What every detector does alike. A subclass supplies the methods under "The method itself"."""

import copy
import os
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor

import fastsvdd
from fastsvdd import explanation, export, model_file
from fastsvdd.distributed import Group
from fastsvdd.fitting import Fitting, seed_from, warn
from fastsvdd.inputs.frames import is_frame, with_columns_of
from fastsvdd.inputs.rows import CHUNK_VALUES, Rows, as_tensor
from fastsvdd.inputs.schema import Schema
from fastsvdd.model_file import State
from fastsvdd.ops import native
from fastsvdd.ops.native import CPU, require_device
from fastsvdd.parameters import require_number
from fastsvdd.progress import progress
from fastsvdd.thresholds import conformal
from fastsvdd.torch_settings import full_precision

T = TypeVar("T")
Values = np.ndarray | Tensor  # A tensor on X's device if X is a tensor, and otherwise an array.

DEFAULT_RATE = 0.05


class Detector(OutlierMixin, BaseEstimator):
    """The base of all detectors. Everything that ``fit`` learns, private or not, has a name that ends in ``_``."""

    false_alarm_rate: float | None
    device: str | torch.device | None
    random_state: Any
    verbose: bool | None

    _fewest_rows = 2
    _numeric_tables_only = True
    _cure_for_gaps = "put an imputer before the detector"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns from the normal rows ``X``. ``y`` is ignored. If it fails or is interrupted, the old model stays."""
        return self._fit_anew(X)

    def anomaly_score(self, X: Any) -> Values:
        """Each row's score. Higher is stranger."""
        return like(X, self._scores(X))

    def is_anomaly(self, X: Any) -> Values:
        """Whether each row's score is above ``threshold_``."""
        return like(X, self._scores(X) > self.threshold_)

    def p_value(self, X: Any) -> Values:
        """For each row, the chance that a normal row scores at least as high: its conformal p-value."""
        scores = self._scores(X)
        if self._calibration_ is None:
            raise ValueError("p_value needs calibration scores, and this model has none. Call calibrate(X_normal).")
        return like(X, conformal.p_values(self._calibration_, scores))

    def calibrate(self, X_normal: Any, false_alarm_rate: float | None = None) -> Self:
        """Sets the threshold anew from normal rows that the model did not fit.

        The rate defaults to the one in force, or to 5% if there is none.
        """
        self._calibrate_on(self._scores(X_normal), false_alarm_rate)
        return self

    def explain(self, X: Any) -> Values:
        """Each value's share in its row's score, in the shape of ``X``. A row's shares are at least 0 and sum to 1.

        Where scikit-learn's ``set_output`` or ``transform_output`` asks for frames, a frame's shares come as one.
        """
        rows = self._read(X)
        device = self._device_for(rows)
        scorer, typical = self._scorer_on(device), torch.tensor(self._typical_row(), device=device)

        def explain_chunk(values: np.ndarray) -> np.ndarray:
            parts = explanation.contributions(scorer, as_tensor(self._encode(values)).to(device), typical)
            return explanation.shares(self._by_input_column(parts.cpu(), values)).numpy()

        shares = self._map(rows, explain_chunk, self._rows_per_explained_chunk(rows))
        library = getattr(self, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
        return like(X, shares) if library == "default" or not is_frame(X) else with_columns_of(X, shares, library)

    def score_samples(self, X: Any) -> Values:
        """Minus the anomaly score, as in scikit-learn."""
        return like(X, -self._scores(X))

    def decision_function(self, X: Any) -> Values:
        """``score_samples(X) - offset_``: negative for an anomaly."""
        return like(X, -self._scores(X) + self.threshold_)

    def predict(self, X: Any) -> Values:
        """−1 for an anomaly and 1 for a normal row."""
        return like(X, np.where(self._scores(X) > self.threshold_, -1, 1))

    @property
    def offset_(self) -> float:
        return -self.threshold_

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to one file, which ``fastsvdd.load`` opens. If that fails, an older file there survives."""
        self._require_fitted()
        fitted, parameters = self._fitted_state(), self.get_params(deep=False)
        modules = {
            name: type(value).__name__ for name, value in parameters.items() if isinstance(value, torch.nn.Module)
        }
        for name in (*modules, "device"):
            del parameters[name]
        parameters = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in parameters.items()
        }
        if isinstance(self.random_state, np.random.Generator | np.random.RandomState):
            parameters["random_state"] = None
        state = {
            "detector": next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("fastsvdd.")),
            "written_by": fastsvdd.__version__,
            "parameters": parameters,
            "modules": modules,
            "schema": self._schema_.state(),
            "threshold": self.threshold_,
            "false_alarm_rate": self.false_alarm_rate_,
            "calibration": self._calibration_,
            "fitted": fitted,
        }
        model_file.write(path, state)

    def to_onnx(self, path: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """Writes the whole scorer as an ONNX graph, from the input ``X`` to ``anomaly_score`` and ``is_anomaly``.

        ``dtype`` is the input's: by default "float64", and "float32" for images. docs/deploying.md has the details.
        """
        self._require_fitted()
        graph = export.Exported(self._whole_scorer(), self.threshold_, self._allows_gaps())
        export.write_onnx(path, graph, self._schema_, dtype)

    # The method itself.

    def _check_parameters(self) -> None:
        if self.false_alarm_rate is not None:
            require_number("false_alarm_rate", self.false_alarm_rate, 0, 1)

    def _fit(self, rows: Rows, fitting: Fitting, **options: Any) -> np.ndarray | None:
        """Fits, and returns this member's calibration scores. Without a rate it sets ``threshold_`` instead."""
        raise NotImplementedError

    def _scorer(self) -> torch.nn.Module:
        """A differentiable module on the CPU, from a batch of rows to their float64 scores."""
        raise NotImplementedError

    def _whole_scorer(self) -> torch.nn.Module:
        """``_scorer`` with ``_encode`` before it."""
        return self._scorer()

    def _score_host(self, values: np.ndarray) -> np.ndarray:
        """The float64 scores of contiguous, finite rows. A detector with native code overrides this."""
        return self._score_device(as_tensor(values))

    def _score_device(self, values: Tensor) -> np.ndarray:
        with torch.no_grad(), full_precision(values.device):
            scores = self._scorer_on(values.device)(values)
        # Finite rows give NaN only by overflowing, which no normal row does.
        return scores.nan_to_num(nan=torch.inf, posinf=torch.inf).numpy(force=True)

    def _rounding(self, scores: np.ndarray) -> np.ndarray:
        """How much another batch size or device may add to each score. It must not fall as scores rise."""
        raise NotImplementedError

    def _typical_row(self) -> np.ndarray:
        """The middle of the training rows, from which ``explain`` measures."""
        raise NotImplementedError

    def _fitted_state(self) -> State:
        raise NotImplementedError

    def _restore_fitted(self, state: State) -> None:
        raise NotImplementedError

    def _rows_per_chunk(self, rows: Rows) -> int:
        """How many rows to score at once: few enough for Ctrl-C to act within a second."""
        return max(1, min(1 << 14, 4 * CHUNK_VALUES // rows.width))

    def _rows_per_gpu_chunk(self, rows: Rows) -> int:
        return self._rows_per_chunk(rows) * (16 if len(rows.shape) == 2 else 4)

    def _rows_per_explained_chunk(self, rows: Rows) -> int:
        """The backward pass keeps what scoring throws away, so it takes smaller chunks."""
        return max(1, self._rows_per_chunk(rows) // 16)

    def _group(self) -> Group:
        return Group()

    def _allows_gaps(self) -> bool:
        return False

    def _encode(self, values: np.ndarray) -> np.ndarray:
        """The caller's columns as the columns that the method sees."""
        return values

    def _encoded(self, rows: Rows) -> Rows:
        return rows

    def _by_input_column(self, contributions: Tensor, values: np.ndarray) -> Tensor:
        """The way back from ``_encode``."""
        return contributions

    # Fitting.

    def _fit_anew(self, X: Any, **options: Any) -> Self:
        """Fits a blank copy, and takes on its state in one step at the end."""
        fresh = object.__new__(type(self))
        fresh.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        group = self._group()
        with group.together(), torch.inference_mode(False), torch.enable_grad():
            fresh._check_parameters()
            rows, fitting = fresh._begin_fit(X, group)
            scores = fresh._fit(rows, fitting, **options)
            if scores is not None:
                fresh._calibrate_from_fit(np.concatenate(group.gather(scores)), fitting.total_rows)
        self.__dict__ = fresh.__dict__
        return self

    def _begin_fit(self, X: Any, group: Group) -> tuple[Rows, Fitting]:
        schema, rows = Schema.learn(type(self).__name__, X, group, self._numeric_tables_only)
        self._set_schema(schema)
        self._require_finite(rows)
        shards = group.gather((len(rows), seed_from(self.random_state)))
        total = sum(count for count, _ in shards)
        if total < self._fewest_rows:
            raise ValueError(f"{schema.owner} needs at least {self._fewest_rows} rows, but X has {total} sample.")
        return rows, Fitting(group, self._device_for(rows), shards[0][1], total)

    def _set_schema(self, schema: Schema) -> None:
        self._schema_ = schema
        self._cache_: dict[Any, Any] = {}
        self._calibration_: np.ndarray | None = None
        self.false_alarm_rate_: float | None = None
        self.n_features_in_ = schema.channels
        if schema.names is not None:
            self.feature_names_in_ = np.array(schema.names, dtype=object)

    def _calibrate_on(self, scores: np.ndarray, rate: float | None) -> None:
        rate = (self.false_alarm_rate_ or DEFAULT_RATE) if rate is None else rate
        require_number("false_alarm_rate", rate, 0, 1)
        if len(scores) < (needed := conformal.scores_needed(rate)):
            raise ValueError(f"A false alarm rate of {rate:g} needs at least {needed} rows, but got {len(scores)}.")
        self._set_calibration(scores, rate)

    def _calibrate_from_fit(self, scores: np.ndarray, rows: int) -> None:
        rate = self.false_alarm_rate or DEFAULT_RATE
        if len(scores) < (needed := conformal.scores_needed(rate)):
            warn(
                f"A false alarm rate of {rate:g} needs {needed} calibration scores, and {rows} rows gave "
                f"{len(scores)}. The threshold is the largest of them, which about {1 / (len(scores) + 1):.1%} of "
                f"normal rows pass. Fit on about {-(-needed * rows // len(scores))} rows, "
                f"or calibrate on {needed} more."
            )
        self._set_calibration(scores, rate)

    def _set_calibration(self, scores: np.ndarray, rate: float) -> None:
        # Raised by the rounding margin here, so that ties fall on the normal side of thresholds and p-values alike.
        scores = np.clip(scores.astype(np.float64), -1e300, 1e300)
        calibration = np.sort(scores + self._rounding(scores))
        self.threshold_ = conformal.threshold(calibration, rate)
        self._calibration_, self.false_alarm_rate_ = calibration, float(rate)

    def _restore(self, state: State) -> None:
        self._check_parameters()
        self._set_schema(Schema.restore(type(self).__name__, state["schema"]))
        self._restore_fitted(state["fitted"])
        if state["calibration"] is not None:
            self._calibration_ = model_file.require_array(state, "calibration", (None,))
            self.false_alarm_rate_ = float(state["false_alarm_rate"])
        self.threshold_ = float(state["threshold"])

    # Scoring.

    def _read(self, X: Any) -> Rows:
        self._require_fitted()
        return self._schema_.read(X)

    def _scores(self, X: Any) -> np.ndarray:
        rows = self._read(X)
        device = self._device_for(rows)
        if not native.on_gpu(device):
            return self._map(rows, lambda values: self._score_host(self._encode(values)))
        self._require_finite(rows)
        return self._score_on_gpu(self._encoded(rows), device)

    def _score_on_gpu(self, rows: Rows, device: torch.device) -> np.ndarray:
        """Of encoded rows. Those on the host stream through in chunks."""
        parts, size = [np.empty(0)], self._rows_per_gpu_chunk(rows)
        with progress("scoring", len(rows), self.verbose) as advance:
            for chunk in rows.chunks(size):
                parts.append(self._score_device(rows.tensor(chunk, device)))
                advance(len(parts[-1]))
        return np.concatenate(parts)

    def _map(self, rows: Rows, compute: Callable[[np.ndarray], np.ndarray], size: int | None = None) -> np.ndarray:
        """Joins ``compute`` of each chunk of rows, once the chunk is known to be finite."""

        def checked(values: np.ndarray) -> np.ndarray:
            if not np.isfinite(values).all() and (not self._allows_gaps() or np.isinf(values).any()):
                self._require_finite(rows)
            return compute(values)

        count = rows.shape[0]
        if count == 1 or count <= (size := size or self._rows_per_chunk(rows)):
            return checked(rows.host())
        result = np.empty(0)
        with progress("scoring", count, self.verbose) as advance:
            for chunk in rows.chunks(size):
                part = checked(rows.host(chunk))
                if chunk.start == 0:
                    result = np.empty((count, *part.shape[1:]), part.dtype)
                result[chunk] = part
                advance(len(part))
        return result

    def _require_finite(self, rows: Rows) -> None:
        if not rows.is_surely_finite():
            self._schema_.require_finite(rows, self._allows_gaps(), self._cure_for_gaps)

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _device_for(self, rows: Rows) -> torch.device:
        device = rows.device if self.device is None else torch.device(self.device)
        if device is CPU or device.type == "cpu":
            return CPU
        require_device(device)
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def _cached(self, key: Any, build: Callable[[], T]) -> T:
        """Something derived from the fitted state, such as a native scorer. It is built once, and never pickled."""
        if key not in self._cache_:
            self._cache_[key] = build()
        value: T = self._cache_[key]
        return value

    def _scorer_on(self, device: torch.device) -> torch.nn.Module:
        def build() -> torch.nn.Module:
            with torch.inference_mode(False):
                scorer = self._scorer().eval()
                return scorer if device == CPU else copy.deepcopy(scorer).to(device)

        return self._cached(device, build)

    def __sklearn_is_fitted__(self) -> bool:
        return "threshold_" in self.__dict__

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return {**state, "_cache_": {}} if "_cache_" in state else state


def like(X: Any, values: np.ndarray) -> Values:
    """The values as a tensor on ``X``'s device if ``X`` is a tensor."""
    return values if type(X) is np.ndarray or not isinstance(X, Tensor) else torch.from_numpy(values).to(X.device)
