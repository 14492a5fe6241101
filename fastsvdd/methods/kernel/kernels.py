"""The kernels, their weighted sums over stored rows, and short sums that stand for long ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastsvdd.data.rows import is_sparse
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import KINDS, Centers, Expansion, KernelFunction, Table, cover
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.parameters import require_choice, require_integer, require_number
from fastsvdd.runtime.values import Value

Sums = Callable[..., np.ndarray]  # From rows, and for a Gaussian's logarithm the ranges to leave out, to their sums.

FLOAT64_ERROR = 1e-12  # A generous relative error of a sum of float64 kernel values.
HIGHEST_DEGREE = 1 << 20

_TERMS_PER_LANDMARK = 20  # This balances the estimates against the exact sums for the rows that they leave in doubt.
_LANDMARKS = 256, 2048  # The fewest and the most. Finding the weights of more costs more than it saves.
_RIDGE = 1e-5  # It keeps the landmarks' weights small, so that they do not cancel in float32.


@dataclass(frozen=True, eq=False)
class Kernel(Value):
    """A kernel with a formula: Gaussian, linear, polynomial or sigmoid."""

    function: KernelFunction
    # What is subtracted from rows before the kernel sees them, so that nothing cancels. It lies among the rows where a
    # shift changes no score, as with a Gaussian or a sphere in the rows' own space, and is otherwise 0.
    origin: np.ndarray
    float32_error: float = 0.0  # A generous relative error of a sum, or 0 if kernel values are float64.

    @property
    def is_gaussian(self) -> bool:
        return self.function.kind == "rbf"

    @property
    def error(self) -> float:
        """A bound on the relative error of a sum."""
        return self.float32_error or FLOAT64_ERROR

    def diagonal(self, rows: Table) -> np.ndarray:
        """k(x, x) for each row."""
        if self.is_gaussian:
            return np.ones(rows.shape[0])
        with np.errstate(over="ignore"):
            return of_products(self.function, squared_norms(self._centred(rows)), np)

    def solver_input(self, rows: Table, index: np.ndarray) -> tuple[Table, np.ndarray]:
        """What the solver takes for the training rows at the positions ``index``, and their k(x, x)."""
        return self._centred(rows), self.diagonal(rows)

    def matrix(self, rows: Table) -> np.ndarray:
        """All kernel values among the rows of ``solver_input``, in float64."""
        return np.array([self.float64_sums(rows[[at]], np.ones(1), rows) for at in range(rows.shape[0])])

    def float64_sums(self, support: Table, weights: np.ndarray, rows: Table) -> np.ndarray:
        return Expansion(support, weights, self.function, self.origin, single=False, reused=False)(rows)

    def sums(self, support: Table, weights: np.ndarray, logarithmic: bool = False, device: str | None = None) -> Sums:
        """x ↦ Σⱼ wⱼ k(x, yⱼ) over the ``support``, packed for many calls. With a GPU's name, they take tensors."""
        if self.function.kind == "linear":
            normal = self._centred(support).T @ weights
            return lambda rows: self._centred(rows) @ normal
        terms = support, weights, self.function, self.origin, self.float32_error > 0, logarithmic
        if device is None:
            return Expansion(*terms)
        from fastsvdd.ops.pairwise import DeviceExpansion

        return DeviceExpansion(*terms, device)

    def state(self) -> State:
        return {**self.function._asdict(), "origin": self.origin, "float32_error": self.float32_error}

    @staticmethod
    def restore(state: State) -> "Kernel":
        require_choice("its kernel", state["kind"], KINDS)
        require_number("its gamma", state["gamma"], 0, ends="[)")
        require_integer("its degree", state["degree"], 0, HIGHEST_DEGREE)
        function = KernelFunction(state["kind"], state["gamma"], float(state["coef0"]), state["degree"])
        origin = require_array(state, "origin", (None,))
        if function.kind == "precomputed":
            return Precomputed(function, origin, constant_diagonal=state["constant_diagonal"])
        return Kernel(function, origin, float(state["float32_error"]))

    def _centred(self, rows: Table) -> Table:
        """The native code centres only a Gaussian's rows itself."""
        return rows if self.is_gaussian or not self.origin.any() else rows - self.origin


@dataclass(frozen=True, eq=False)
class Precomputed(Kernel):
    """A row holds its kernel values with every training row, and perhaps then its own k(x, x)."""

    constant_diagonal: float | None = None  # k(x, x), if it is the same for all training rows.

    def diagonal(self, rows: Table) -> np.ndarray:
        if rows.shape[1] > len(self.origin):
            return rows[:, -1]
        if self.constant_diagonal is None:
            raise ValueError(
                "A distance from the centre needs each row's k(x, x), which is not constant for this kernel. Add it "
                "to X as a last column."
            )
        return np.full(len(rows), self.constant_diagonal)

    def solver_input(self, rows: Table, index: np.ndarray) -> tuple[Table, np.ndarray]:
        matrix = np.ascontiguousarray(dense(rows if len(index) == rows.shape[1] else rows[:, index]), np.float64)
        return matrix, matrix.diagonal()

    def state(self) -> State:
        return {**super().state(), "constant_diagonal": self.constant_diagonal}


@dataclass(frozen=True, eq=False)
class CallableKernel(Kernel):
    """The caller's function computes the values, and the solver takes them as precomputed."""

    compute: Any = None

    def solver_input(self, rows: Table, index: np.ndarray) -> tuple[Table, np.ndarray]:
        matrix = self._values(rows, rows)
        return matrix, matrix.diagonal()

    def sums(self, support: Table, weights: np.ndarray, logarithmic: bool = False, device: str | None = None) -> Sums:
        return lambda rows: self._values(rows, support) @ weights

    def state(self) -> State:
        raise ValueError("A model file holds no code, so it cannot hold a callable kernel. Use pickle.")

    def _values(self, rows: Table, others: Table) -> np.ndarray:
        matrix = np.ascontiguousarray(dense(self.compute(rows, others)), np.float64)
        shape = rows.shape[0], others.shape[0]
        if matrix.shape != shape or not np.isfinite(matrix).all():
            raise ValueError(
                f"The kernel must return a finite matrix of shape {shape}, but gave one of {matrix.shape}."
            )
        return matrix


class Projection:
    """A short Gaussian sum that stands for a long one, with a bound on how far apart they can be.

    The sum f(x) = Σⱼ wⱼ k(x, yⱼ) is the inner product of φ(x) with a vector w in the kernel's feature space. Projecting
    w on a few landmarks gives a quick estimate, and leaves a remainder r. By Cauchy and Schwarz the estimate is off by
    at most ‖r‖. Since r is almost orthogonal to the landmarks, only the part of φ(x) that its nearest landmark l does
    not explain counts, which gives ‖r‖ √(1 − k(x, l)²).

    ``squared_norm`` is wᵀKw, which the solver knows. The projection is sized to replace exact sums of ``terms`` terms.
    The same arguments always give the same projection.
    """

    def __init__(self, kernel: Kernel, support: np.ndarray, weights: np.ndarray, squared_norm: float, terms: float):
        count = int(np.clip(terms / _TERMS_PER_LANDMARK, *_LANDMARKS))
        self.landmarks = landmarks = support[cover(support, count, np.random.default_rng(0))]
        self._gamma, self._centers = kernel.function.gamma, Centers(landmarks)

        # The landmarks' weights need not be exact, because the bound comes from what they really leave.
        products = kernel.float64_sums(support, weights, landmarks)
        own = _landmark_weights(landmarks - kernel.origin, self._gamma, products)
        residuals = products - kernel.float64_sums(landmarks, own, landmarks)  # ⟨r, φ(l)⟩ for each landmark.

        squared_remainder = max(squared_norm - own @ (products + residuals), 0)
        self._remainder = math.sqrt(squared_remainder + 2 * kernel.error * squared_norm)
        # The residuals are doubled, because they are rounded too.
        self._error = 2 * np.abs(residuals).max() + kernel.error * (np.abs(own).sum() + weights.sum())
        self.estimates = kernel.sums(landmarks, own)

    def in_doubt(
        self, rows: np.ndarray, estimates: np.ndarray, settles: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """The positions of the rows for which ``settles(low, high)`` is false of the bounds on their sums."""
        error = self._error + self._remainder
        doubtful = np.flatnonzero(~settles(estimates - error, estimates + error))
        unexplained = np.sqrt(-np.expm1(-2 * self._gamma * self._centers.distances(rows[doubtful])))
        errors, estimates = self._error + self._remainder * unexplained, estimates[doubtful]
        return doubtful[~settles(estimates - errors, estimates + errors)]


def _landmark_weights(landmarks: np.ndarray, gamma: float, sums: np.ndarray) -> np.ndarray:
    """Roughly (K + ridge)⁻¹ sums. It avoids NumPy's BLAS, whose idle threads would spin against the native ones."""
    products = np.einsum("ik,jk->ij", landmarks, landmarks)
    norms = products.diagonal()
    matrix = np.exp(gamma * (2 * products - norms - norms[:, None]).clip(max=0))
    _, whitening = native.module.solve_whitening(matrix, _RIDGE, native.threads())
    return np.einsum("ij,i->j", whitening, np.einsum("ij,j->i", whitening, sums))


def of_products(function: KernelFunction, products: Any, library: Any) -> Any:
    """The values of a kernel that is a function of the dot product. ``library`` is NumPy or torch."""
    if function.kind == "linear":
        return products
    base = function.gamma * products + function.coef0
    return library.tanh(base) if function.kind == "sigmoid" else base**function.degree


def squared_norms(rows: Table) -> np.ndarray:
    if is_sparse(rows):
        return np.asarray(rows.multiply(rows).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def dense(rows: Table) -> np.ndarray:
    return rows.toarray() if is_sparse(rows) else rows
