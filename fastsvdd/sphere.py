"""What ``DeepSVDD`` and ``FastSVDD`` share: a map φ, a centre, and real tables as input."""

from typing import Any

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Tensor

from fastsvdd.detector import Detector, Values, like
from fastsvdd.distributed import Group, ProcessGroup
from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows, as_tensor
from fastsvdd.model_file import State
from fastsvdd.parameters import require_choice
from fastsvdd.tables.counters import warn_of_counters
from fastsvdd.tables.encoding import EncodedRows, Encoding


class Sphere(torch.nn.Module):
    """‖φ(x) − c‖² − offset, where ``features`` is φ."""

    center: Tensor

    def __init__(self, features: torch.nn.Module, center: np.ndarray, offset: float = 0.0) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("center", torch.tensor(center, dtype=torch.float64))
        self.offset = offset

    def forward(self, rows: Tensor) -> Tensor:
        return (self.features(rows).double() - self.center).square().sum(1) - self.offset


class SphereDetector(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Detector):
    """A detector whose score is a distance from ``center_``. Its ``_scorer`` returns a ``Sphere``."""

    standardize: bool
    missing: str
    distributed: bool
    center_: np.ndarray

    _takes_categories = True
    _cure_for_gaps = "fit with missing='impute'"

    def transform(self, X: Any) -> Values:
        """φ(x) for each row: the point whose squared distance from ``center_`` gives the score."""
        rows = self._read(X)
        device = self._device_for(rows)
        features = self._scorer_on(device).get_submodule("features")

        def transform_chunk(values: np.ndarray) -> np.ndarray:
            with torch.no_grad():
                points: Tensor = features(as_tensor(self._encode(values)).to(device))
            return points.numpy(force=True)

        return like(X, self._map(rows, transform_chunk))

    @property
    def _n_features_out(self) -> int:
        return len(self.center_)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        require_choice("missing", self.missing, ("error", "impute"))
        require_choice("standardize", self.standardize, (True, False))
        require_choice("distributed", self.distributed, (True, False))

    def _group(self) -> Group:
        return ProcessGroup() if self.distributed else Group()

    def _begin_fit(self, X: Any, group: Group) -> tuple[Rows, Fitting]:
        rows, fitting = super()._begin_fit(X, group)
        warn_of_counters(self._schema_, rows)
        self._encoding_ = Encoding.learn(self._schema_, rows, self._allows_gaps(), fitting)
        return self._encoded(rows), fitting

    def _encoded(self, rows: Rows) -> Rows:
        return rows if self._encoding_ is None else EncodedRows(rows, self._encoding_)

    @property
    def _encoded_width(self) -> int:
        return self.n_features_in_ if self._encoding_ is None else self._encoding_.width

    def _allows_gaps(self) -> bool:
        return self.missing == "impute"

    def _encode(self, values: np.ndarray) -> np.ndarray:
        return values if self._encoding_ is None else self._encoding_.encode(values)

    def _by_input_column(self, contributions: Tensor, values: np.ndarray) -> Tensor:
        return contributions if self._encoding_ is None else self._encoding_.by_input_column(contributions, values)

    def _fitted_state(self) -> State:
        return {"encoding": None if self._encoding_ is None else self._encoding_.state()}

    def _restore_fitted(self, state: State) -> None:
        self._encoding_ = None if state["encoding"] is None else Encoding(**state["encoding"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_gaps()
        tags.transformer_tags.preserves_dtype = []
        return tags
