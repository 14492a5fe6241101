"""What the kernel methods' scorers share: a weighted sum of kernel values with rows that the model keeps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import SparseRows, as_tensor, is_sparse
from fastsvdd.methods.kernel.kernels import Kernel, Precomputed, Sums
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES, Table
from fastsvdd.runtime.files import State, require_array

_PRODUCTS_PER_CHUNK = 1 << 33  # About a fifth of a second.
_SPARSE_PARTS = {"data": np.float64, "indices": np.int32, "indptr": np.int64}


@dataclass(frozen=True, eq=False)
class KernelScorer(Scorer):
    kernel: Kernel
    rows: Table  # Prepared, in float64.
    weights: np.ndarray  # Of those rows. They sum to 1.
    mean: np.ndarray  # Of all prepared training rows.

    def pack(self) -> Sums:
        raise NotImplementedError

    def sums(self, values: Any, logarithmic: bool = False, *excluded: np.ndarray) -> np.ndarray:
        """The sums, or their logarithms, of prepared rows. A tensor's are made on its GPU."""
        if type(values) is np.ndarray or not isinstance(values, Tensor):
            return self._packed(values, *excluded)
        device = str(values.device)
        on_device = self.once(
            ("sums", device), lambda: self.kernel.device_sums(self.rows, self.weights, device, logarithmic)
        )
        return on_device(values, *excluded)

    def placed(self, values: Table, device: str) -> Any:
        """Prepared rows of the host, as a tensor if a GPU is to sum over them."""
        return as_tensor(values).to(device) if native.on_gpu(device) and self.runs_on_gpu else values

    @property
    def runs_on_gpu(self) -> bool:
        return self.kernel.suits_a_gpu and not self.takes_sparse

    @property
    def takes_sparse(self) -> bool:
        return is_sparse(self.rows)

    def typical(self, preparation: Preparation) -> np.ndarray:
        scaling, middle = preparation.linear, self.once("middle", self._middle)
        return middle if scaling.inverse_scale is None else middle / scaling.inverse_scale + scaling.mean

    def spread(self, preparation: Preparation) -> tuple[np.ndarray, ...]:
        """The kept rows include the outermost ones, so their range is about that of the training rows."""
        scaling, ends = preparation.linear, [self.rows.min(axis=0), self.rows.max(axis=0)]
        low, high = (end.toarray().ravel() if self.takes_sparse else end for end in ends)
        if (inverse := scaling.inverse_scale) is None:
            return np.ones_like(low), low, high
        return 1 / inverse, low / inverse + scaling.mean, high / inverse + scaling.mean

    def _middle(self) -> np.ndarray:
        """The mean, and the kept rows' median in a column where a wild value has dragged the mean away from them."""
        if not isinstance(self.rows, np.ndarray):
            return self.mean
        low, median, high = np.quantile(self.rows[:: 1 + len(self.rows) // 1024], [0.1, 0.5, 0.9], 0, method="nearest")
        return np.where((low < high) & (np.abs(self.mean - median) > high - low), median, self.mean)

    def rows_per_chunk(self, width: int, on_gpu: bool = False) -> int:
        if on_gpu:  # It takes many rows to fill a card.
            return max(1, min(1 << 17, 128 * CHUNK_VALUES // width))
        products = self.rows.size + 16 * len(self.weights)  # An exponential costs about as much as 16 products.
        return max(1, min(4 * super().rows_per_chunk(width), max(192, _PRODUCTS_PER_CHUNK // products)))

    def rows_per_explained_chunk(self, width: int) -> int:
        """``explain`` forms the matrix of kernel values, which should stay within a few megabytes."""
        return max(1, min(super().rows_per_chunk(width), max(min(128, width), CHUNK_VALUES // len(self.weights))))

    def state(self) -> State:
        return {**super().state(), "rows": table_state(self.rows)}

    @staticmethod
    def shared_fields(state: State, preparation: Preparation) -> list[Any]:
        """The fields of this class, from a file."""
        kernel, weights = Kernel.restore(state["kernel"]), require_array(state, "weights", (None,))
        mean = require_array(state, "mean", preparation.row_shape)
        if not len(weights) or kernel.origin.shape != mean.shape:
            raise ValueError("it keeps no rows, or its kernel's origin does not fit them")
        shape = (len(weights), 0 if isinstance(kernel, Precomputed) else len(mean))
        return [kernel, restored_table(state, "rows", shape), weights, mean]

    @cached_property
    def _packed(self) -> Sums:
        return self.pack()


def table_state(rows: Table) -> Any:
    return (
        {name: getattr(rows, name).astype(dtype) for name, dtype in _SPARSE_PARTS.items()} if is_sparse(rows) else rows
    )


def restored_table(state: State, name: str, shape: tuple[int, int]) -> Table:
    if not isinstance(state[name], dict):
        return require_array(state, name, shape)
    from scipy import sparse

    parts = [require_array(state[name], part, (None,), dtype) for part, dtype in _SPARSE_PARTS.items()]
    return SparseRows(sparse.csr_matrix(tuple(parts), shape)).matrix
