"""What ``DeepSVDD`` and ``FastSVDD`` share: a map φ, a centre, and real tables, images and sequences as input."""

from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Tensor, nn

from fastsvdd.detector import Detector, Values, like
from fastsvdd.distributed import Group, ProcessGroup
from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows, as_tensor, channel_axis
from fastsvdd.model_file import State, require_array
from fastsvdd.ops.dense import DenseScorer
from fastsvdd.ops.native import CPU
from fastsvdd.parameters import require_choice
from fastsvdd.tables.channels import ChannelScaling
from fastsvdd.tables.counters import warn_of_counters
from fastsvdd.tables.encoding import EncodedRows, Encoding, EncodingModule
from fastsvdd.tables.scaling import TableScaling
from fastsvdd.thresholds.boundary import Boundary
from fastsvdd.torch_settings import full_precision

Scaling = TableScaling | ChannelScaling
Number = TypeVar("Number", float, np.ndarray)
Module = TypeVar("Module", bound=nn.Module)

_ROUNDING = 1e-5  # Relative, and some tens of times what float32 sums in another order were seen to differ by.


class Features(nn.Module):
    """φ: a mapping of the scaled rows, and one more coordinate for their distance outside the training range."""

    def __init__(self, scaling: Scaling, mapping: nn.Module, gain: float) -> None:
        super().__init__()
        self.scaling, self.mapping, self.gain = scaling, mapping, gain

    def forward(self, rows: Tensor) -> Tensor:
        inputs, excess = self.scaling(rows)
        points = self.mapping(inputs).reshape(rows.shape[0], -1)
        return torch.cat([points.double(), self.gain * excess[:, None]], dim=1)


class Sphere(nn.Module):
    """‖φ(x) − c‖², relative to a boundary if there is one."""

    center: Tensor

    def __init__(self, features: Features, center: np.ndarray, boundary: Boundary | None) -> None:
        super().__init__()
        self.features, self.boundary = features, boundary or nn.Identity()
        self.register_buffer("center", torch.tensor(center, dtype=torch.float64))

    def forward(self, rows: Tensor) -> Tensor:
        scores: Tensor = self.boundary((self.features(rows) - self.center).square().sum(1))
        return scores

    def units(self) -> Tensor:
        """Infinite for a constant column."""
        return 1 / self.features.scaling.get_buffer("inverse_scale")

    def blamed(self, rows: Tensor) -> Tensor | None:
        """The values of stuck channels. They are the reason for a score, but no gradient shows it."""
        scaling = self.features.scaling
        return (
            scaling.stuck(rows)[:, None].expand_as(rows)
            if isinstance(scaling, ChannelScaling) and rows.dim() == 3
            else None
        )


class LeadingChannels(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.narrow(channel_axis(inputs.dim()), 0, self.count)


class SphereDetector(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Detector):
    """A detector whose score is a distance from ``center_``. Its ``_fit`` sees encoded rows."""

    standardize: bool | str
    missing: str
    distributed: bool
    center_: np.ndarray
    _gain_: float
    _boundary_: Boundary | None

    _numeric_tables_only = False
    _cure_for_gaps = "fit with missing='impute'"

    def transform(self, X: Any) -> Values:
        """φ(x) for each row: the point whose squared distance from ``center_`` gives the score."""
        rows = self._read(X)
        device = self._device_for(rows)
        native = self._cached("native", self._native_scorer) if device == CPU else None

        def transform_chunk(values: np.ndarray) -> np.ndarray:
            if native is not None:
                return native.points(self._encode(values))
            features = self._scorer_on(device).get_submodule("features")
            with torch.no_grad(), full_precision(device):
                return features(as_tensor(self._encode(values)).to(device)).numpy(force=True)

        return like(X, self._map(rows, transform_chunk))

    # What a subclass supplies.

    @property
    def _has_own_module(self) -> bool:
        """Whether the caller brought a module, whose input width is then fixed."""
        raise NotImplementedError

    @property
    def _standardization(self) -> bool | str:
        return self.standardize

    def _mapping(self) -> nn.Module:
        """From scaled rows to all coordinates of φ but the last."""
        raise NotImplementedError

    def _native_scorer(self) -> DenseScorer | None:
        raise NotImplementedError

    def _rounding_length(self) -> float:
        """The length of the vectors whose float32 rounding enters φ − c."""
        raise NotImplementedError

    # Input.

    def _check_parameters(self) -> None:
        super()._check_parameters()
        require_choice("missing", self.missing, ("error", "impute"))
        require_choice("standardize", self.standardize, (True, False, "contrast"))
        require_choice("distributed", self.distributed, (True, False))

    def _group(self) -> Group:
        return ProcessGroup() if self.distributed else Group()

    def _begin_fit(self, X: Any, group: Group) -> tuple[Rows, Fitting]:
        rows, fitting = super()._begin_fit(X, group)
        warn_of_counters(self._schema_, rows)
        self._learn_encoding(rows, fitting)
        return self._encoded(rows), fitting

    def _learn_encoding(self, rows: Rows, fitting: Fitting) -> None:
        self._encoding_ = Encoding.learn(self._schema_, rows, self._allows_gaps(), fitting)
        self._own_module_ = self._has_own_module

    def _encoded(self, rows: Rows) -> Rows:
        return rows if self._encoding_ is None else EncodedRows(rows, self._encoding_)

    @property
    def _encoded_shape(self) -> tuple[int, ...]:
        shape = self._schema_.row_shape
        return shape if self._encoding_ is None else self._encoding_.row_shape(shape)

    def _allows_gaps(self) -> bool:
        return self.missing == "impute"

    def _encode(self, values: np.ndarray) -> np.ndarray:
        return values if self._encoding_ is None else self._encoding_.encode(values)

    def _by_input_column(self, contributions: Tensor, values: np.ndarray) -> Tensor:
        return contributions if self._encoding_ is None else self._encoding_.by_input_column(contributions, values)

    def _fed(self, module: nn.Module) -> nn.Module:
        """The module on encoded rows. A caller's own is not shown the marks of gaps, for which it has no inputs."""
        if self._encoding_ is None or not self._own_module_:
            return module
        return nn.Sequential(LeadingChannels(self._encoding_.unmarked_width), module)

    # Fitting.

    @staticmethod
    def _sample(rows: Rows, fitting: Fitting) -> np.ndarray:
        """Enough rows for a mean or a percentile, the same on every member."""
        return fitting.pooled_sample(rows, min(2048, max(64, (1 << 21) // rows.width)))

    def _learn_scaling(self, rows: Rows, fitting: Fitting) -> None:
        if self.standardize == "contrast" and len(rows.shape) != 4:
            raise ValueError(f"standardize='contrast' is for N×C×H×W images, but X has shape {rows.shape}.")
        sample = self._sample(rows, fitting)
        self._scaling_: Scaling = (
            TableScaling.learn(rows, bool(self._standardization), fitting)
            if len(rows.shape) == 2
            else ChannelScaling.learn(rows, sample, self._standardization, fitting)
        )
        self._typical_ = self._scaling_.clip(as_tensor(sample)).mean(0, dtype=torch.float64).numpy()

    def _score_encoded(self, rows: Rows, device: torch.device) -> np.ndarray:
        if device == CPU:
            return self._map(rows, self._score_host) if len(rows) else np.empty(0)
        return self._score_on_gpu(rows, device)

    # Scoring.

    def _scorer(self) -> nn.Module:
        return Sphere(Features(self._scaling_, self._mapping(), self._gain_), self.center_, self._boundary_)

    def _score_host(self, values: np.ndarray) -> np.ndarray:
        native = self._cached("native", self._native_scorer)
        if native is None:
            return super()._score_host(values)
        distances = native.scores(values)
        return distances if self._boundary_ is None else self._boundary_.on_host(distances)

    def _whole_scorer(self) -> nn.Module:
        scorer = self._scorer()
        return scorer if self._encoding_ is None else nn.Sequential(EncodingModule(self._encoding_), scorer)

    def _native_scaling(self) -> Tensor:
        assert isinstance(self._scaling_, TableScaling)
        return self._scaling_.native_form()

    def _margin(self, distances: Number) -> Number:
        """How much rounding may add to squared distances."""
        margin: Number = (distances**0.5 + _ROUNDING * self._rounding_length()) ** 2 * (1 + _ROUNDING) - distances
        return margin

    def _rounding(self, scores: np.ndarray) -> np.ndarray:
        return self._margin((scores + (self._boundary_.radius_squared if self._boundary_ else 0)).clip(0))

    def _typical_row(self) -> np.ndarray:
        return self._typical_

    @property
    def _n_features_out(self) -> int:
        return len(self.center_)

    # Model files.

    def _fitted_state(self) -> State:
        return {
            "encoding": None if self._encoding_ is None else self._encoding_.state(),
            "scaling": dict(self._scaling_.state_dict()),
            "typical": self._typical_,
            "center": self.center_,
            "gain": self._gain_,
        }

    def _restore_fitted(self, state: State) -> None:
        self._encoding_ = None if state["encoding"] is None else Encoding.restore(self._schema_, state["encoding"])
        self._own_module_ = self._has_own_module
        shape = self._encoded_shape
        self._scaling_ = (
            TableScaling(shape[0], state["scaling"])
            if len(shape) == 1
            else ChannelScaling.restore(shape, state["scaling"], self._standardization)
        )
        self._typical_ = require_array(state, "typical", shape)
        self.center_, self._gain_ = require_array(state, "center", (None,)), float(state["gain"])

    def _restore(self, state: State) -> None:
        super()._restore(state)
        try:  # The parts have been checked one by one. This shows that they fit together.
            self._score_host(self._typical_[None])
        except RuntimeError as error:
            raise ValueError(f"The saved network does not fit the rest of the model: {error}") from error

    @staticmethod
    def _with_weights(module: Module, weights: State) -> Module:
        try:
            module.load_state_dict(weights, assign=any(value.is_meta for value in module.state_dict().values()))
        except RuntimeError as error:
            raise ValueError(f"The saved weights do not fit the module: {' '.join(str(error).split())}") from error
        return module.eval()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_gaps()
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags
