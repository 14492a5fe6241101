"""The second part of a fitted model: what a method has learned, as arrays. Only its ``module`` needs torch."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from fastsvdd.core.calibration import Calibration
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import Rows, SparseRows, as_tensor
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES, LARGEST_VALUE, DenseScorer
from fastsvdd.runtime.files import State
from fastsvdd.runtime.parameters import require_number
from fastsvdd.runtime.values import Value, cpu_by_default

if TYPE_CHECKING:
    from torch import Tensor, nn

_MOST_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True, eq=False)
class Scorer(Value):
    """Turns prepared rows into scores. A method supplies ``module``, ``rounding`` and ``restore``.

    The module's ``forward`` takes the pair that ``Preparation.prepare`` returns, and gives float64 scores.
    """

    threshold_floor = -math.inf  # Every fit gives a higher threshold, so a file with a lower one is damaged.

    def scores(self, values: Any, out_of_range: Any) -> np.ndarray:
        """Scores prepared rows, which are arrays or a GPU's tensors. A method with native code overrides this."""
        return self.tensor_scores(values, out_of_range).numpy(force=True)

    def tensor_scores(self, values: Any, out_of_range: Any) -> "Tensor":
        """The scores by ``module``, on the device of the rows. Finite rows give NaN only by overflowing."""
        return self.through_torch("forward", values, out_of_range).nan_to_num(nan=math.inf, posinf=math.inf)

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        """How much another batch size or device may add to each score. It must not fall as scores rise."""
        raise NotImplementedError

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, Any]) -> Self:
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

    def spread(self, preparation: Preparation) -> tuple[np.ndarray, ...]:
        """Each encoded column's deviation, as its scaling has it, and its least and greatest normal value."""
        scaling: Any = getattr(preparation.scaling, "values", preparation.scaling)
        # The scaling's range is the training range, widened alike on both sides. Rounding keeps an end at 0 exact.
        middle = (scaling.low.clip(-LARGEST_VALUE) + scaling.high.clip(max=LARGEST_VALUE)) / 2 * scaling.inverse_unit
        low, high = (np.round(middle + side / 2, 9) / scaling.inverse_unit for side in (-1, 1))
        return 1 / np.where(scaling.inverse_scale > 0, scaling.inverse_scale, 1), low, high

    def rows_per_chunk(self, width: int) -> int:
        """How many rows of that many values a CPU scores at once: few enough for Ctrl-C to act within a second."""
        return max(1, min(_MOST_ROWS_AT_ONCE, 4 * CHUNK_VALUES // width))

    def rows_per_explained_chunk(self, width: int) -> int:
        """The backward pass keeps what scoring throws away, so it takes smaller chunks."""
        return max(1, self.rows_per_chunk(width) // 16)

    def score_rows(self, rows: Rows, preparation: Preparation, device: str, verbose: bool | None) -> np.ndarray:
        """Prepares and scores rows."""
        if rows.shape[0] == 1 and not native.on_gpu(device):  # For a service's single rows, microseconds count.
            return self.scores(*preparation.prepare(preparation.checked(rows, rows.host())))
        return self.map(self.scores, rows, preparation, device, verbose)

    def map(self, compute: Any, rows: Rows, preparation: Preparation, device: str, verbose: bool | None) -> Any:
        """Joins ``compute`` of the prepared rows. Those that are not on the device are copied there in chunks."""
        read: Any = rows.host
        size = self.rows_per_chunk(max(rows.width, getattr(preparation.encoding, "width", 0)))
        if native.on_gpu(device) and self.runs_on_gpu:
            read, size = partial(rows.tensor, device=device), 8 * size
        elif isinstance(rows, SparseRows) and self.takes_sparse:
            read, size = rows.stored, self.rows_per_chunk(1 + rows.matrix.nnz // len(rows))
        return preparation.map(rows, lambda values: compute(*preparation.prepare(values)), size, read, verbose)

    def flag_rows(
        self, rows: Rows, preparation: Preparation, device: str, verbose: bool | None, threshold: float
    ) -> np.ndarray:
        """Whether each row's score is above the threshold. A method that can tell without the score overrides this."""
        return self.score_rows(rows, preparation, device, verbose) > threshold

    def calibration(self, unseen_scores: np.ndarray, rate: float) -> Calibration:
        """The calibration from scores of normal rows that this scorer has not learned."""
        scores = np.minimum(np.maximum(unseen_scores, -1e300, dtype=np.float64), 1e300)
        # With the margin for rounding, ties fall on the normal side of thresholds and p-values in any batch.
        return self.at_rate(scores + self.rounding(scores), rate)

    def at_rate(self, scores: np.ndarray, rate: Any) -> Calibration:
        """The threshold that these calibration scores give."""
        require_number("false_alarm_rate", rate, 0, 1)
        return Calibration.of(scores, rate)

    def through_torch(self, method: str, values: Any, out_of_range: Any) -> "Tensor":
        """Applies that method of ``module`` to prepared rows, on their device and without gradients."""
        import torch

        from fastsvdd.runtime.torch_settings import full_precision

        values = as_tensor(values)
        with torch.no_grad(), cpu_by_default(), full_precision(values.device):
            return getattr(self.module_on(values.device), method)(values, as_tensor(out_of_range))


class Boundary(NamedTuple):
    """d − R², and exactly 0 within ``margin`` of it: rounding never moves a row on the sphere to the outside."""

    radius_squared: float
    margin: float

    def on_host(self, distances: np.ndarray) -> np.ndarray:
        scores = distances - self.radius_squared
        scores[np.abs(scores) <= self.margin] = 0
        return scores

    def on_tensor(self, distances: "Tensor") -> "Tensor":
        scores = distances - distances.new_tensor(self.radius_squared)
        return scores.where(scores.abs() > self.margin, scores - scores.detach())  # The gradient stays.


Number = TypeVar("Number", float, np.ndarray)

_ROUNDING = 1e-5  # Relative, and some tens of times what float32 sums in another order were seen to differ by.


@dataclass(frozen=True, eq=False)
class Sphere(Scorer):
    """φ is ``mapping`` of the scaled row, and one more coordinate: ``gain`` times how far the row is out of range."""

    center: np.ndarray  # Its last coordinate is 0.
    gain: float

    def mapping(self) -> "nn.Module":
        raise NotImplementedError

    def pack(self) -> DenseScorer | None:
        """The native form of a dense mapping, and None for any other."""
        raise NotImplementedError

    @property
    def rounding_length(self) -> float:
        """The length of the vectors whose float32 rounding enters φ − c."""
        raise NotImplementedError

    @property
    def boundary(self) -> Boundary | None:
        """If scores are relative to the sphere's radius."""
        return None

    def scores(self, values: Any, out_of_range: Any) -> np.ndarray:
        if type(values) is not np.ndarray or (packed := self._packed) is None:
            return super().scores(values, out_of_range)
        distances = packed.scores(values, out_of_range)
        return distances if (boundary := self.boundary) is None else boundary.on_host(distances)

    def points(self, values: Any, out_of_range: Any) -> Any:
        """φ of prepared rows, as an array or a tensor."""
        if type(values) is np.ndarray and self._packed is not None:
            return self._packed.points(values, out_of_range) + self.center
        return self.through_torch("points", values, out_of_range)

    def margin(self, distances: Number) -> Number:
        """How much rounding may add to squared distances."""
        margin: Number = (distances**0.5 + _ROUNDING * self.rounding_length) ** 2 * (1 + _ROUNDING) - distances
        return margin

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        return self.margin((scores + (self.boundary.radius_squared if self.boundary else 0)).clip(0))

    def module(self) -> "nn.Module":
        from fastsvdd.nn.loss import SphereScore

        return SphereScore(self)

    @cached_property
    def _packed(self) -> DenseScorer | None:
        return self.pack()


def out_of_range_gain(distances: np.ndarray) -> float:
    """The factor by which being clearly out of range raises an alarm by itself, from normal rows' squared distances.

    A row one unit out gets the squared coordinate (2 log 2)² ≈ 2 times the distance that only 1% of those rows pass.
    """
    return 2 * math.sqrt(max(float(np.sort(distances)[int(0.99 * (len(distances) - 1))]), 1e-6))
