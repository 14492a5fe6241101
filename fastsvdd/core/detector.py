"""The base class of every detector: scikit-learn's conventions around one fitted ``Model``."""

from __future__ import annotations

import importlib
import inspect
import os
import warnings
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, OutlierMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from fastsvdd.core.calibration import anomaly_labels, auc
from fastsvdd.core.fitting import Parameters
from fastsvdd.core.model import Model, Scoring, Values, like
from fastsvdd.core.splits import cross_fit
from fastsvdd.data.batches import gathered
from fastsvdd.data.reader import names_of
from fastsvdd.data.rows import as_array, is_frame
from fastsvdd.data.training import Training
from fastsvdd.runtime.values import read_only


class Detector(Parameters, Scoring, OutlierMixin, BaseEstimator):
    """A detector holds its parameters and, after ``fit``, one immutable ``model_``. A subclass supplies ``_learn``.

    Each call reads ``model_`` once, and each change replaces it in one assignment. So threads may score while another
    fits, and a fit that fails or is interrupted leaves the old model.
    """

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, columns: Any = None) -> Self:
        """Learns from normal rows.

        Parameters
        ----------
        X : array, tensor, path, list of dicts, pandas, polars or Arrow table, or iterable of batches
            The normal rows.
        y : ignored
        groups : array of shape (n,), optional
            A label for each row, such as its customer or machine. Calibration leaves each group out whole, so that the
            false alarm rate holds for new groups.
        columns : list of names, optional
            The columns of a table to learn from, whatever their roles.
        """
        return self._fit(X, groups, columns)

    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> Values:
        """Fits, and returns −1 for the rows of ``X`` that a model which has not seen them flags, and 1 for the others.

        A model finds its own rows normal, so this flags more of them than ``fit(X).predict(X)`` does. With
        ``false_alarm_rate=None`` the two are the same. ``options`` are those of ``fit``.
        """
        inspect.signature(self.fit).bind(X, y, **options)  # Which refuses what `fit` would.
        X = gathered(X)  # It is read twice.
        if not self._predicts_by_folds:
            return self.fit(X, y, **options).predict(X)
        given = [options.pop(name, None) for name in ("groups", "columns", "sample_weight")]

        def flagged_by(model: Model, rows: Any) -> np.ndarray:
            return model.scores(rows, self.device) > model.calibration.threshold if len(rows) else np.empty(0, bool)

        def judge(rest: Training, held: Training) -> np.ndarray:
            return flagged_by(self._learn(rest, **options), held.rows)

        with self._training(X, given[0], given[1], given[2], fewest_rows=3) as training:
            model = self._learn(training, **options)
            # Rows of weight 0 are in no fold, and the model has not seen them.
            flagged = np.zeros(len(training), bool) if training.index is None else flagged_by(model, model.read(X))
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # The fit above has given them.
                for held, flags in cross_fit(training, judge):
                    flagged[training.positions[held]] = flags
        self._adopt(model, training)
        return like(X, np.where(flagged, -1, 1))

    def calibrate(self, X_normal: Any = None, false_alarm_rate: float | str | None = None) -> Self:
        """Sets the threshold anew, without a new fit.

        Parameters
        ----------
        X_normal : rows, optional
            Normal rows, or healthy logs, that the model did not fit. Without them, it uses the calibration scores
            that it holds.
        false_alarm_rate : float in (0, 1), optional
            The default is the rate in force, or 5% if there is none. ``SeriesDetector`` also takes "auto".
        """
        model = self._fitted()
        if X_normal is None:
            self.model_ = model.at_rate(false_alarm_rate)
            return self
        if isinstance(X_normal, float):
            raise TypeError(f"calibrate takes rows first. For a new rate, pass false_alarm_rate={X_normal}.")
        self.model_ = self._calibrated(model, X_normal, false_alarm_rate)
        return self

    def explain(self, X: Any) -> Values:
        """Returns each value's share in its row's score, in the shape of ``X``. A row's shares sum to 1.

        Where scikit-learn's ``set_output`` or ``transform_output`` asks for frames, a frame's shares come as one.
        """
        model = self._fitted()
        rows = model.read(X)
        return self._as_explanation(X, rows, model.explain(rows, self.device, self.verbose))

    def score_samples(self, X: Any) -> Values:
        """Returns minus the anomaly score, as in scikit-learn."""
        return -self.anomaly_score(X)

    def decision_function(self, X: Any) -> Values:
        """Returns ``score_samples(X) - offset_``, which is negative for an anomaly."""
        return like(X, self._margins(X))

    def predict(self, X: Any) -> Values:
        """Returns −1 for an anomaly and 1 for a normal row."""
        return like(X, np.where(self._fitted().flags(X, self.device, self.verbose), -1, 1))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to ``path``, for ``fastsvdd.load``. If that fails, an older file there survives."""
        self._fitted().save(path)

    def to_torch(self) -> Any:
        """Returns a copy of the model as an ``nn.Module``, which maps a batch of rows to their anomaly scores.

        It takes what ``to_onnx``'s graph takes, in any floating dtype, and also has ``is_anomaly``. It has no
        parameters, and neither ``train``, ``half`` nor autocast changes its scores. See docs/torch.md.
        """
        return self._fitted().to_torch()

    def to_onnx(self, path: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """Writes the whole model to ``path`` as an ONNX graph, from ``X`` to ``anomaly_score`` and ``is_anomaly``.

        ``dtype`` is that of the input: by default "float64", and "float32" for images. docs/deploying.md says
        how to code a category.
        """
        self._fitted().to_onnx(path, dtype)

    @property
    def offset_(self) -> Any:
        return -self.threshold_

    @property
    def false_alarm_rate_(self) -> Any:
        return self._fitted().calibration.rate

    @property
    def n_features_in_(self) -> int:
        return self._fitted().schema.channels

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (names := self._fitted().schema.column_names) is None:
            raise AttributeError(f"This {type(self).__name__} was fitted without feature names.")
        return np.array(names, dtype=object)

    # What a subclass may replace, beside the steps of `Parameters`.

    def _calibrated(self, model: Model, X: Any, rate: Any) -> Model:
        rows = model.read(X)
        return model.calibrated(model.scores(rows, self.device, self.verbose), rate, rows.survey().digest)

    @property
    def _predicts_by_folds(self) -> bool:
        return self.false_alarm_rate is not None

    def _fitted(self) -> Model:
        try:
            return self.model_
        except AttributeError:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.") from None

    @property
    def _scorer(self) -> Any:
        return self._fitted().scorer

    def _as_explanation(self, X: Any, rows: Any, shares: np.ndarray) -> Values:
        """Adds up the features' shares by the column of ``X`` that holds them. A column that is left out has none."""
        if origin := getattr(rows, "origin", None):
            header, positions = origin
            by_feature, shares = shares, np.zeros((len(shares), len(header)))
            np.add.at(shares.T, positions, by_feature.T)
        library = getattr(self, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
        if library == "default" or not is_frame(X):
            return like(X, shares)
        frame = importlib.import_module(library).DataFrame
        if library == "polars":
            return frame(shares, names_of(X), orient="row")
        return frame(shares, X.index, X.columns) if hasattr(X, "iloc") else frame(shares, columns=names_of(X))

    def _margins(self, X: Any) -> np.ndarray:
        model = self._fitted()
        return model.calibration.threshold - model.scores(X, self.device, self.verbose)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = self._accepts.gaps, self._accepts.sparse
        return tags


class SphereTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin):
    """Adds ``transform`` to a detector whose score is a squared distance from ``center_``."""

    def transform(self: Any, X: Any) -> Values:
        """Returns φ(x) for each row: the point whose squared distance from ``center_`` gives the score."""
        return like(X, self._fitted().points(X, self.device, self.verbose))

    @property
    def center_(self: Any) -> np.ndarray:
        return read_only(self._scorer.center)

    @property
    def _n_features_out(self) -> int:
        return len(self.center_)


def auc_scorer(estimator: Any, X: Any, y: Any) -> float:
    """Returns the area under the ROC curve. Pass it as ``scoring=``, where ``"roc_auc"`` would pick the worst model.

    Parameters
    ----------
    estimator : fitted detector, or a pipeline that ends in one
    X : rows
    y : array of shape (n,)
        1 or true for an anomaly, and 0 or false for a normal row.
    """
    scores = -as_array(estimator.score_samples(X))
    is_anomaly = anomaly_labels("auc_scorer", y, len(scores))
    return auc(scores[~is_anomaly], scores[is_anomaly])
