"""The ``OneClassSVM`` detector."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse

from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows
from fastsvdd.inputs.sparse import SparseRows
from fastsvdd.kernel.machine import KernelMachine
from fastsvdd.model_file import State
from fastsvdd.ops.kernel import KINDS


class OneClassSVM(KernelMachine):
    """A drop-in for ``sklearn.svm.OneClassSVM``, with its parameters, defaults, attributes and scale.

    ``shrinking`` is accepted and changes nothing. docs/migrating.md lists the few results that differ on purpose.

    Parameters
    ----------
    solver : "native" or "cvxpy"
    false_alarm_rate : float or None
        None keeps the ν-boundary, as scikit-learn does. A rate sets ``offset_`` for fresh rows instead.
    device, random_state
        See docs/reference.md.

    Examples
    --------
    >>> OneClassSVM(gamma="auto").fit([[0], [0.44], [0.45], [0.46], [1]]).predict([[0.45], [3]])
    array([ 1, -1])
    """

    _kernels = KINDS
    _fewest_rows = 1
    _has_linear_term = False

    def __init__(
        self,
        *,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool | None = False,
        max_iter: int = -1,
        solver: str = "native",
        false_alarm_rate: float | None = None,
        device: str | torch.device | None = None,
        random_state: Any = None,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.nu = nu
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.solver = solver
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state

    @property
    def dual_coef_(self) -> Any:
        return self._like_input(self._weights_[None] * self._score_form()[0])

    @property
    def support_vectors_(self) -> Any:
        return np.empty((0, 0)) if self._function_.kind == "precomputed" else self._like_input(self._kept_)

    @property
    def coef_(self) -> Any:
        if self._function_.kind != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self.dual_coef_ @ self.support_vectors_

    @property
    def offset_(self) -> Any:
        return np.array([-self.threshold_])

    @property
    def intercept_(self) -> np.ndarray:
        return -self.offset_

    @property
    def n_support_(self) -> np.ndarray:
        return np.array([len(self.support_)], np.int32)

    def _like_input(self, matrix: Any) -> Any:
        return sparse.csr_matrix(matrix) if self._sparse_input_ else matrix

    def _fit(self, rows: Rows, fitting: Fitting, sample_weight: Any = None, **_: Any) -> np.ndarray | None:
        self.shape_fit_, self._sparse_input_ = rows.shape, isinstance(rows, SparseRows)
        return super()._fit(rows, fitting, sample_weight)

    def _level_between(self, falling: float, rising: float) -> float:
        return falling if rising == math.inf else (falling + rising) / 2

    def _score_form(self) -> tuple[float, None]:
        return self._libsvm_total_, None

    def _own_threshold(self) -> float:
        return -self._score_form()[0] * self._lowest_inside_

    def _fitted_state(self) -> State:
        return {**super()._fitted_state(), "shape_fit": self.shape_fit_, "sparse_input": self._sparse_input_}

    def _restore_fitted(self, state: State) -> None:
        super()._restore_fitted(state)
        self.shape_fit_, self._sparse_input_ = tuple(state["shape_fit"]), bool(state["sparse_input"])
