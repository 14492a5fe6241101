"""The kernels. One is chosen at the start of a fit, and everything that depends on the choice is a method of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fastsvdd.data.rows import as_tensor, is_sparse
from fastsvdd.methods.kernel.formulas import GaussianTerms, ProductTerms, Terms
from fastsvdd.methods.kernel.training_set import TrainingSet, dense, squared_norms
from fastsvdd.ops.pairwise import DeviceExpansion
from fastsvdd.runtime.array_ops import Expansion, KernelFunction, Table
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.parameters import require_choice, require_integer, require_number
from fastsvdd.runtime.values import Value

Sums = Callable[..., np.ndarray]  # From rows, and for a Gaussian's logarithm the ranges to leave out, to their sums.

_FARTHEST_IN_FLOAT32 = 2.0**20  # γ‖x − mean‖². Beyond it, float32 coordinates blur a ten-thousandth of a bandwidth.
_ROWS_FOR_MEDIAN = 256


@dataclass(frozen=True, eq=False)
class Kernel(Value):
    """A function of the dot product: polynomial or sigmoid. The subclasses say how the other kernels differ."""

    function: KernelFunction
    origin: np.ndarray  # What is subtracted from rows before the kernel sees them.
    float32_error: float = 0.0  # A generous relative error of a sum, or 0 if kernel values are float64.

    is_local: ClassVar = False  # Whether k(x, x) is 1 and values fall to 0 with distance.
    suits_a_gpu: ClassVar = True  # Whether sums take a pass over the support rows, which a GPU can make.

    def diagonal(self, rows: Table) -> np.ndarray:
        """k(x, x) for each row."""
        with np.errstate(over="ignore"):
            base = self.function.gamma * squared_norms(rows) + self.function.coef0
            return np.tanh(base) if self.function.kind == "sigmoid" else base**self.function.degree

    def solver_rows(self, table: TrainingSet) -> Table:
        """What the solver takes: the rows, or the matrix of their kernel values."""
        return table.values

    def solver_diagonal(self, table: TrainingSet, rows: Table) -> np.ndarray:
        return self.diagonal(table.values)

    def magnified(self, rows: Table, factor: float) -> tuple[Table, KernelFunction, float]:
        """Returns rows and a function whose kernel values are larger, and by what: ``factor`` if it can be done."""
        kind, gamma, coef0, degree = self.function
        if kind != "poly" or not degree:
            return rows, self.function, 1.0
        return (
            rows,
            KernelFunction(kind, gamma * factor ** (1 / degree), coef0 * factor ** (1 / degree), degree),
            factor,
        )

    def matrix(self, rows: Table) -> np.ndarray:
        """All kernel values among ``solver_rows``."""
        matrix = self.terms(rows, np.ones(rows.shape[0])).matrix(as_tensor(dense(rows))).numpy()
        return (matrix + matrix.T) / 2

    def kept(self, rows: Table) -> Table:
        """What a model must keep of its support rows."""
        return rows.astype(np.float64, copy=False)

    def sums(self, kept: Table, weights: np.ndarray, index: np.ndarray, logarithmic: bool = False) -> Sums:
        """Σⱼ wⱼ k(x, yⱼ) over the ``kept`` rows, whose positions among the training rows are ``index``."""
        return Expansion(kept, weights, self.function, self.origin, self.float32_error > 0, logarithmic)

    def device_sums(self, kept: np.ndarray, weights: np.ndarray, device: str, logarithmic: bool) -> Sums:
        support, weighting, origin = (as_tensor(part).to(device) for part in (kept, weights, self.origin))
        expansion = DeviceExpansion(support, weighting, self.function, origin, self.float32_error > 0, logarithmic)

        def sums(rows: Tensor, excluded: np.ndarray | None = None) -> np.ndarray:
            return expansion(rows, None if excluded is None else as_tensor(excluded).to(device)).numpy(force=True)

        return sums

    def terms(self, kept: Table, weights: np.ndarray) -> Terms:
        """The same sums in plain torch."""
        return ProductTerms(dense(kept), weights, self.function, self.origin)

    def state(self) -> State:
        return {**self.function._asdict(), "origin": self.origin, "float32_error": self.float32_error}

    @staticmethod
    def restore(state: State) -> "Kernel":
        require_choice("its kernel", state["kind"], KERNELS)
        require_number("its gamma", state["gamma"], 0, ends="[)")
        require_integer("its degree", state["degree"], 0, 1 << 20)
        function = KernelFunction(state["kind"], state["gamma"], float(state["coef0"]), state["degree"])
        own = [state["constant_diagonal"]] if state["kind"] == "precomputed" else []
        origin = require_array(state, "origin", (None,))
        return KERNELS[function.kind](function, origin, float(state["float32_error"]), *own)


class Gaussian(Kernel):
    is_local = True

    @classmethod
    def of(cls, gamma: float, table: TrainingSet, in_float64: bool = False) -> "Gaussian":
        """Its values are float32, unless these rows need more."""
        reach, origin, error = gamma * table.squared_deviations.max(), table.mean, 0.0
        if reach > _FARTHEST_IN_FLOAT32 and not is_sparse(table.values):
            # A wild row can draw the mean so far off that subtracting it would round all other rows to one point.
            origin = np.median(table.values[:: 1 + len(table) // _ROWS_FOR_MEDIAN], axis=0).astype(np.float64)
        elif not (in_float64 or is_sparse(table.values)):
            error = 2.0**-23 * (8 + math.sqrt(len(table.mean)) * min(reach, 16) / 2 + 4 * math.sqrt(reach))
        return cls(KernelFunction("rbf", gamma), origin, error)

    def diagonal(self, rows: Table) -> np.ndarray:
        return np.ones(rows.shape[0])

    def terms(self, kept: Table, weights: np.ndarray) -> Terms:
        return GaussianTerms(dense(kept), weights, self.function, self.origin)


class Linear(Kernel):
    """A sphere in the rows' own space moves with them, so it has its origin among them, and nothing cancels."""

    suits_a_gpu = False

    def diagonal(self, rows: Table) -> np.ndarray:
        return squared_norms(self._centred(rows))

    def solver_rows(self, table: TrainingSet) -> Table:
        return self._centred(table.values)

    def magnified(self, rows: Table, factor: float) -> tuple[Table, KernelFunction, float]:
        return rows.astype(np.float64) * factor**0.5, self.function, factor

    def matrix(self, rows: Table) -> np.ndarray:
        return dense(rows @ rows.T).astype(np.float64)

    def sums(self, kept: Table, weights: np.ndarray, index: np.ndarray, logarithmic: bool = False) -> Sums:
        normal = self._centred(kept).T @ weights
        return lambda rows: self._centred(rows) @ normal

    def _centred(self, rows: Table) -> Table:
        return rows - self.origin if self.origin.any() else rows


@dataclass(frozen=True, eq=False)
class Precomputed(Kernel):
    """A row holds its kernel values with every training row, and perhaps then its own k(x, x)."""

    constant_diagonal: float | None = None  # k(x, x), if it is the same for all training rows.

    suits_a_gpu = False

    @classmethod
    def of(cls, table: TrainingSet) -> "Precomputed":
        diagonal = np.asarray(table.values[np.arange(len(table)), table.index]).ravel()
        constant = float(diagonal.mean()) if np.allclose(diagonal, diagonal[0], 1e-6, 0) else None
        return cls(KernelFunction("precomputed"), np.zeros(table.values.shape[1]), 0.0, constant)

    def diagonal(self, rows: Table) -> np.ndarray:
        if rows.shape[1] > len(self.origin):
            return rows[:, -1]
        if self.constant_diagonal is None:
            raise ValueError(
                "A distance from the centre needs each row's k(x, x), which is not constant for this kernel. Add it "
                "to X as a last column."
            )
        return np.full(len(rows), self.constant_diagonal)

    def solver_rows(self, table: TrainingSet) -> Table:
        matrix = dense(table.values)
        return np.ascontiguousarray(matrix if len(table) == matrix.shape[1] else matrix[:, table.index], np.float64)

    def solver_diagonal(self, table: TrainingSet, rows: Table) -> np.ndarray:
        return rows.diagonal()

    def magnified(self, rows: Table, factor: float) -> tuple[Table, KernelFunction, float]:
        return rows * factor, self.function, factor

    def matrix(self, rows: Table) -> np.ndarray:
        return rows

    def kept(self, rows: Table) -> Table:
        return np.empty((rows.shape[0], 0))

    def sums(self, kept: Table, weights: np.ndarray, index: np.ndarray, logarithmic: bool = False) -> Sums:
        return lambda rows: rows[:, index] @ weights

    def terms(self, kept: Table, weights: np.ndarray) -> Terms:
        raise ValueError("A precomputed or callable kernel has no formula to explain or to export.")

    def state(self) -> State:
        return {**super().state(), "constant_diagonal": self.constant_diagonal}


@dataclass(frozen=True, eq=False)
class CallableKernel(Precomputed):
    """The caller's function computes the values."""

    compute: Any = None

    def solver_rows(self, table: TrainingSet) -> Table:
        return self._values(table.values, table.values)

    def kept(self, rows: Table) -> Table:
        return rows.astype(np.float64, copy=False)

    def sums(self, kept: Table, weights: np.ndarray, index: np.ndarray, logarithmic: bool = False) -> Sums:
        return lambda rows: self._values(rows, kept) @ weights

    def state(self) -> State:
        raise ValueError("A model file holds no code, so it cannot hold a callable kernel. Use pickle.")

    def _values(self, rows: Table, others: Table) -> np.ndarray:
        matrix, shape = (
            np.ascontiguousarray(dense(self.compute(rows, others)), np.float64),
            (rows.shape[0], others.shape[0]),
        )
        if matrix.shape != shape or not np.isfinite(matrix).all():
            raise ValueError(
                f"The kernel must return a finite matrix of shape {shape}, but gave one of {matrix.shape}."
            )
        return matrix


KERNELS: dict[str, Any] = {
    "rbf": Gaussian,
    "linear": Linear,
    "poly": Kernel,
    "sigmoid": Kernel,
    "precomputed": Precomputed,
}
