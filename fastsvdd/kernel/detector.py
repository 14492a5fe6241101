"""What the kernel methods share: sample weights, sparse input, and a model that is a weighted sum over kept rows."""

from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import Tags
from torch import Tensor

from fastsvdd.detector import Detector
from fastsvdd.distributed import Group
from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows, as_tensor
from fastsvdd.inputs.sparse import SparseRows
from fastsvdd.kernel.formulas import KernelTerms
from fastsvdd.kernel.training_set import TrainingSet
from fastsvdd.model_file import State, require_array
from fastsvdd.ops import native
from fastsvdd.ops.kernel import KINDS, DeviceExpansion, Expansion, KernelFunction, Table
from fastsvdd.parameters import require_choice, require_integer, require_number

_PRODUCTS_PER_CHUNK = 1 << 33
_DENSE_ENOUGH = 0.25


class KernelDetector(Detector):
    _function_: KernelFunction
    _kept_: Table  # Float64.
    _weights_: np.ndarray  # Of the kept rows. They sum to 1.
    _mean_: np.ndarray
    _float32_error_: float  # 0 if kernel values are float64.

    _logarithmic = False

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learns from the normal rows ``X``. A row of weight 2 counts as two rows, and one of weight 0 as none."""
        return self._fit_anew(_with_sparse(X), sample_weight=sample_weight)

    def _fit_rows(self, training: TrainingSet, fitting: Fitting) -> np.ndarray | None:
        """What ``_fit`` is to other detectors."""
        raise NotImplementedError

    def _fit(self, rows: Rows, fitting: Fitting, sample_weight: Any = None, **_: Any) -> np.ndarray | None:
        training = TrainingSet.of(rows, sample_weight)
        if isinstance(rows, SparseRows) and rows.matrix.nnz > _DENSE_ENOUGH * len(rows) * rows.width:
            training.values = training.values.toarray()
        if len(training) < 2 and self.false_alarm_rate is not None:
            raise ValueError("A false alarm rate needs at least 2 rows with a weight above 0, but X has 1 sample.")
        self._mean_ = training.mean
        return self._fit_rows(training, Fitting(Group(), fitting.device, fitting.seed, len(training)))

    @property
    def _origin(self) -> np.ndarray:
        """What is subtracted from rows before the kernel sees them."""
        return self._mean_ if self._function_.kind == "rbf" else np.zeros_like(self._mean_)

    def _sums(self, rows: Table | Tensor, excluded: np.ndarray | None = None) -> np.ndarray:
        """Weighted sums of kernel values with the kept rows, or their logarithms. A tensor's are made on its GPU."""
        form = self._float32_error_ > 0, self._logarithmic
        if not isinstance(rows, Tensor):
            return self._cached(
                "native", lambda: Expansion(self._kept_, self._weights_, self._function_, self._origin, *form)
            )(rows, excluded)

        def on_device() -> DeviceExpansion:
            support, weights, origin = (
                as_tensor(part).to(rows.device) for part in (self._kept_, self._weights_, self._origin)
            )
            return DeviceExpansion(support, weights, self._function_, origin, *form)

        ranges = None if excluded is None else torch.from_numpy(excluded).to(rows.device)
        return self._cached(("native", rows.device), on_device)(rows, ranges).numpy(force=True)

    def _placed(self, rows: Table | Tensor, device: torch.device) -> Any:
        """A tensor if a GPU is to sum over these rows, and otherwise rows on the host.

        Sparse and precomputed kernels stay on the CPU, as does the linear one, whose sum is a single dot product.
        """
        tiled = isinstance(self._kept_, np.ndarray) and self._function_.kind not in ("linear", "precomputed")
        if tiled and native.on_gpu(device):
            return (rows if isinstance(rows, Tensor) else as_tensor(rows)).to(device)
        return on_host(rows)

    def _terms(self) -> KernelTerms:
        return KernelTerms(self._kept_, self._weights_, self._function_, self._origin)

    def _read(self, X: Any) -> Rows:
        return super()._read(_with_sparse(X))

    def _scores(self, X: Any) -> np.ndarray:
        if type(X) is np.ndarray or not sparse.issparse(X) or not sparse.issparse(getattr(self, "_kept_", None)):
            return super()._scores(X)
        rows = self._read(X)
        assert isinstance(rows, SparseRows)
        self._require_finite(rows)
        return np.concatenate(
            [self._score_host(rows.matrix[chunk]) for chunk in rows.chunks(self._rows_per_chunk(rows))]
        )

    def _rows_per_chunk(self, rows: Rows) -> int:
        products = self._kept_.size + 16 * len(self._weights_)
        return max(1, min(4 * super()._rows_per_chunk(rows), max(192, _PRODUCTS_PER_CHUNK // products)))

    def _rows_per_gpu_chunk(self, rows: Rows) -> int:
        """A block takes 128 rows past the whole support, so it takes many rows to fill a card."""
        return max(1, min(1 << 17, (1 << 26) // rows.width))

    def _rows_per_explained_chunk(self, rows: Rows) -> int:
        return max(1, min(super()._rows_per_chunk(rows), max(min(128, rows.width), (1 << 19) // len(self._weights_))))

    def _encode(self, values: np.ndarray) -> np.ndarray:
        return values if values.ndim == 2 else values.reshape(len(values), -1)  # The command line's windows.

    def _by_input_column(self, contributions: Tensor, values: np.ndarray) -> Tensor:
        return contributions.reshape(values.shape)

    def _score_device(self, values: Tensor) -> np.ndarray:
        return self._score_host(self._placed(values.flatten(1), values.device))

    def _typical_row(self) -> np.ndarray:
        return self._mean_

    def _fitted_state(self) -> State:
        kept = self._kept_
        return {
            "kernel": self._function_._asdict(),
            "rows": kept if isinstance(kept, np.ndarray) else _sparse_state(kept),
            "weights": self._weights_,
            "mean": self._mean_,
            "float32_error": self._float32_error_,
        }

    def _restore_fitted(self, state: State) -> None:
        kernel, self._float32_error_ = state["kernel"], float(state["float32_error"])
        require_choice("its kernel", kernel["kind"], KINDS)
        require_number("its gamma", kernel["gamma"], 0, ends="[)")
        require_integer("its degree", kernel["degree"], 0, 1 << 20)
        self._function_ = KernelFunction(kernel["kind"], kernel["gamma"], float(kernel["coef0"]), kernel["degree"])
        self._weights_ = require_array(state, "weights", (None,))
        self._mean_ = require_array(state, "mean", (torch.Size(self._schema_.row_shape).numel(),))
        shape = (len(self._weights_), 0 if self._function_.kind == "precomputed" else len(self._mean_))
        if not shape[0]:
            raise ValueError("it keeps no rows")
        if isinstance(state["rows"], dict):
            parts = [require_array(state["rows"], name, (None,), dtype) for name, dtype in _SPARSE_PARTS.items()]
            self._kept_ = SparseRows(sparse.csr_matrix(tuple(parts), shape)).matrix
        else:
            self._kept_ = require_array(state, "rows", shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


_SPARSE_PARTS = {"data": np.float64, "indices": np.int32, "indptr": np.int64}


def on_host(rows: Table | Tensor) -> Table:
    return rows.numpy(force=True) if isinstance(rows, Tensor) else rows


def _sparse_state(matrix: Any) -> State:
    return {name: getattr(matrix, name).astype(dtype) for name, dtype in _SPARSE_PARTS.items()}


def _with_sparse(X: Any) -> Any:
    return SparseRows(X) if type(X) is not np.ndarray and sparse.issparse(X) else X
