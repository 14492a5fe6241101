"""The ``KernelSVDD`` detector."""

import math
from typing import Any

import numpy as np
import torch
from scipy import sparse

from fastsvdd.inputs.rows import Rows
from fastsvdd.inputs.schema import Schema
from fastsvdd.kernel.detector import on_host
from fastsvdd.kernel.dual import kernel_diagonal
from fastsvdd.kernel.machine import KernelMachine
from fastsvdd.kernel.training_set import TrainingSet
from fastsvdd.model_file import State
from fastsvdd.ops.kernel import Table
from fastsvdd.thresholds.boundary import Boundary


class KernelSVDD(KernelMachine):
    """Support vector data description (Tax and Duin, 2004): the smallest sphere around the rows in a kernel's space.

    Parameters
    ----------
    nu : float in (0, 1]
        At most this share of the training rows lies outside the sphere, and at least this share on it or outside.
    kernel : "rbf", "linear", "poly" or "precomputed"
        A precomputed kernel's rows hold the values with every training row. Unless k(x, x) is the same for all
        training rows, a row to be scored needs its own k(x, x) as one more column.
    gamma : float, "scale", "auto" or None
        None is 5/V for the Gaussian kernel and 1/V for the polynomial, where V is the sum of the columns' variances.
        The two names are scikit-learn's rules.
    degree, coef0
        Of the polynomial kernel (γ⟨x, y⟩ + coef0)^degree.
    tol : float
        The largest violation of the optimality conditions, with α scaled to sum to max(νn, 1).
    solver : "native" or "cvxpy"
    cache_size : float
        The most megabytes of kernel values that the native solver keeps.
    max_iter : int
        The most steps of the native solver, or −1 for max(10⁷, 100 n).
    false_alarm_rate, device, random_state, verbose
        See docs/reference.md.

    Attributes
    ----------
    support_, support_vectors_ : ndarray
        The training rows with α above 0: their indices, and the rows.
    dual_coef_ : ndarray
        Their α, which sums to 1.
    radius_ : float

    Examples
    --------
    >>> model = KernelSVDD(nu=1 / 3, kernel="linear", false_alarm_rate=None).fit([[0], [1], [10]])
    >>> round(model.radius_, 6), model.is_anomaly([[9], [11]])
    (5.0, array([False,  True]))
    """

    _kernels = ("rbf", "linear", "poly", "precomputed")

    def __init__(
        self,
        nu: float = 0.1,
        *,
        kernel: str = "rbf",
        gamma: float | str | None = None,
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        solver: str = "native",
        cache_size: float = 200,
        max_iter: int = -1,
        false_alarm_rate: float | None = 0.05,
        device: str | torch.device | None = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.solver = solver
        self.cache_size = cache_size
        self.max_iter = max_iter
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @property
    def dual_coef_(self) -> np.ndarray:
        return self._weights_

    @property
    def radius_(self) -> float:
        squared = self._height_of_center() * 2 - 2 * self._level_
        return math.sqrt(squared) if squared > 1e-12 * (self._size_ or 1) else 0.0

    @property
    def _has_linear_term(self) -> bool:
        return self._function_.kind != "rbf"  # Whose k(x, x) is constant, and changes nothing.

    def _height_of_center(self) -> float:
        """‖φ(x) − c‖² is twice the height by which x is below this."""
        return (self._center_norm_ + (0 if self._has_linear_term else 1)) / 2

    def _level_between(self, falling: float, rising: float) -> float:
        return min(rising, self._height_of_center())

    def _score_form(self) -> tuple[float, Boundary]:
        return 2.0, Boundary(-2 * self._level_, 2 * (self._level_ - self._lowest_inside_))

    def _own_threshold(self) -> float:
        return 0.0

    # A sphere in the rows' own space moves with them, so dense rows are centred first, and nothing cancels.

    def _solver_rows(self, training: TrainingSet) -> Table:
        centred = self.kernel == "linear" and not sparse.issparse(training.values)
        return training.values - self._mean_ if centred else super()._solver_rows(training)

    @property
    def _is_centred(self) -> bool:
        return self._function_.kind == "linear" and not sparse.issparse(self._kept_)

    @property
    def _origin(self) -> np.ndarray:
        return self._mean_ if self._is_centred else super()._origin

    def _heights(self, rows: Table) -> np.ndarray:
        if self._is_centred:
            center = self._cached("center", lambda: self._weights_ @ self._kept_)
            return self._height_of_center() - np.square(rows - center).sum(axis=1) / 2
        heights = super()._heights(rows)
        if self._function_.kind == "precomputed":
            return heights - self._given_diagonal(rows) / 2
        return heights - kernel_diagonal(on_host(rows), self._function_) / 2 if self._has_linear_term else heights

    # A precomputed kernel's k(x, x).

    def _fit_rows(self, training: TrainingSet, fitting: Any) -> np.ndarray | None:
        self._diagonal_: float | None = None
        if self.kernel == "precomputed":
            matrix = training.values.toarray() if sparse.issparse(training.values) else training.values
            diagonal = matrix[np.arange(len(training)), training.index]
            self._diagonal_ = float(diagonal.mean()) if np.allclose(diagonal, diagonal[0], 1e-6, 0) else None
            training.values = matrix if self._diagonal_ is not None else np.column_stack([matrix, diagonal])
        return super()._fit_rows(training, fitting)

    def _read(self, X: Any) -> Rows:
        self._require_fitted()
        if self._function_.kind == "precomputed" and np.shape(X)[1:] == (self.n_features_in_ + 1,):
            return Schema(type(self).__name__, (self.n_features_in_ + 1,)).read(X)
        return super()._read(X)

    def _given_diagonal(self, rows: np.ndarray) -> np.ndarray | float:
        if rows.shape[1] > self.n_features_in_:
            return rows[:, -1]
        if self._diagonal_ is None:
            raise ValueError(
                "A distance from the centre needs each row's k(x, x), which is not constant for this kernel. Add it "
                "to X as a last column."
            )
        return self._diagonal_

    def _fitted_state(self) -> State:
        return {**super()._fitted_state(), "diagonal": self._diagonal_}

    def _restore_fitted(self, state: State) -> None:
        super()._restore_fitted(state)
        self._diagonal_ = state["diagonal"]
