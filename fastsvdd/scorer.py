"""The second part of a fitted model: what a method has learned."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.inputs.rows import CHUNK_VALUES, Rows
from fastsvdd.inputs.sparse import SparseRows
from fastsvdd.ops import native
from fastsvdd.preparation.preparation import Preparation
from fastsvdd.runtime.torch_settings import cpu_by_default, full_precision
from fastsvdd.runtime.values import Value
from fastsvdd.storage.model_file import State
from fastsvdd.thresholds.calibration import Calibration

_MOST_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True, eq=False)
class Scorer(Value):
    """Turns prepared rows into scores. A method supplies ``module``, ``rounding`` and ``restore``.

    The module's ``forward`` takes the pair that ``Preparation.prepare`` returns, and gives float64 scores.
    """

    def scores(self, values: Any, excess: Any) -> np.ndarray:
        """Scores prepared rows, which are arrays or a GPU's tensors. A method with native code overrides this."""
        scores = self.through_torch(lambda module: module, values, excess).numpy(force=True)
        return np.nan_to_num(scores, nan=np.inf, posinf=np.inf)  # Finite rows give NaN only by overflowing.

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        """How much another batch size or device may add to each score. It must not fall as scores rise."""
        raise NotImplementedError

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, nn.Module]) -> Self:
        """The way back from ``state``. ``modules`` are the caller's own, by the name of their parameter."""
        raise NotImplementedError

    @property
    def runs_on_gpu(self) -> bool:
        return True

    @property
    def takes_sparse(self) -> bool:
        """Whether ``scores`` takes a CSR matrix. Otherwise sparse rows are made dense, a chunk at a time."""
        return False

    def typical(self, preparation: Preparation) -> np.ndarray:
        """The encoded row from which ``explain`` measures."""
        assert preparation.typical is not None
        return preparation.typical

    def rows_per_chunk(self, width: int, on_gpu: bool = False) -> int:
        """How many rows of so many values to score at once: few enough for Ctrl-C to act within a second."""
        return max(1, min(_MOST_ROWS_AT_ONCE, 4 * CHUNK_VALUES // width)) * (8 if on_gpu else 1)

    def rows_per_explained_chunk(self, width: int) -> int:
        """The backward pass keeps what scoring throws away, so it takes smaller chunks."""
        return max(1, self.rows_per_chunk(width) // 16)

    def score_rows(
        self, rows: Rows, preparation: Preparation, device: torch.device, verbose: bool | None
    ) -> np.ndarray:
        """Prepares and scores rows. Those that are not on the device are copied there in chunks."""
        on_gpu = native.on_gpu(device) and self.runs_on_gpu
        if rows.shape[0] == 1 and not on_gpu:  # A service scores single rows, and then every microsecond counts.
            return self.scores(*preparation.prepare(preparation.checked(rows, rows.host())))
        read, width = None, rows.width
        if on_gpu:
            read = lambda chunk: rows.tensor(chunk, device)  # noqa: E731
        elif isinstance(rows, SparseRows) and self.takes_sparse:
            read, width = rows.stored, 1 + rows.matrix.nnz // len(rows)
        size = self.rows_per_chunk(max(width, preparation.encoding.width if preparation.encoding else 1), on_gpu)
        return preparation.map(rows, lambda values: self.scores(*preparation.prepare(values)), size, read, verbose)

    def flag_rows(
        self, rows: Rows, preparation: Preparation, device: torch.device, verbose: bool | None, threshold: float
    ) -> np.ndarray:
        """Whether each row's score is above the threshold. A method that can tell without the score overrides this."""
        return self.score_rows(rows, preparation, device, verbose) > threshold

    def on_gpu(
        self, part: Any, rows: Rows, preparation: Preparation, device: torch.device, verbose: bool | None
    ) -> Tensor:
        """``through_torch`` for one or more rows that are not yet prepared. The result stays on the GPU."""
        return preparation.map(
            rows,
            lambda values: self.through_torch(part, *preparation.prepare(values)),
            self.rows_per_chunk(rows.width, on_gpu=True),
            lambda chunk: rows.tensor(chunk, device),
            verbose,
        )

    def calibration(self, unseen_scores: np.ndarray, rate: float) -> Calibration:
        """The calibration from scores of normal rows that this scorer has not learned."""
        scores = np.minimum(np.maximum(unseen_scores, -1e300, dtype=np.float64), 1e300)
        # With the margin for rounding, ties fall on the normal side of thresholds and p-values in any batch.
        return Calibration.of(scores + self.rounding(scores), rate)

    def through_torch(self, part: Any, values: Any, excess: Any) -> Tensor:
        """Applies ``part(self.module())`` to prepared rows, on their device and without gradients."""
        if not isinstance(values, Tensor):
            values, excess = torch.from_numpy(values), torch.from_numpy(excess)
        with torch.no_grad(), cpu_by_default(), full_precision(values.device):
            return part(self.module_on(values.device))(values, excess)
