"""The ``OneClassSVM`` detector."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fastsvdd.core.model import Device, Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.schema import Accepts
from fastsvdd.data.training import Training
from fastsvdd.methods.kernel.detector import MachineDetector
from fastsvdd.methods.kernel.kernels import Linear, Precomputed
from fastsvdd.methods.kernel.method import fit_machine
from fastsvdd.methods.kernel.solver import Settings
from fastsvdd.runtime.parameters import require_choice
from fastsvdd.runtime.values import read_only


class OneClassSVM(MachineDetector):
    """A drop-in for ``sklearn.svm.OneClassSVM``, with its parameters, defaults, attributes and scale.

    A row on the boundary is normal here, where scikit-learn leaves it to rounding.

    Parameters
    ----------
    kernel : "rbf", "linear", "poly", "sigmoid", "precomputed" or callable, default "rbf"
        A callable takes two tables of rows, and returns the matrix of their kernel values.
    degree : int, default 3
        Of the polynomial kernel (γ⟨x, y⟩ + coef0)^degree.
    gamma : float, "scale" or "auto", default "scale"
        "scale" is 1/(columns × the variance of all values), and "auto" is 1/columns.
    coef0 : float, default 0
        Of the polynomial kernel, and of the sigmoid tanh(γ⟨x, y⟩ + coef0).
    tol : float, default 1e-3
        The largest violation of the optimality conditions, with α scaled to sum to max(νn, 1).
    nu : float in (0, 1], default 0.5
        At most this share of the training rows is flagged, and at least this share are support vectors.
    shrinking : bool, default True
        Is accepted and changes nothing.
    cache_size : float, default 200
        The most megabytes of kernel values that the native solver keeps.
    max_iter : int, default -1
        The most steps of the native solver, or −1 for max(10⁷, 100 n).
    solver : "native" or "cvxpy", default "native"
        cvxpy finds the same solution far more slowly, for up to 5,000 rows.
    false_alarm_rate : float in (0, 1) or None, default None
        None keeps the ν-boundary, as scikit-learn does. A rate sets ``offset_`` for fresh rows instead.
    standardize : bool, default False
        Whether to standardise each column, and to take text columns as categories. scikit-learn does neither.
    missing : "error" or "impute", default "error"
        What an empty cell is: an error, or filled with its column's median and marked.
    device : str, torch.device or None, default None
        Where to compute. None is where the input is.
    random_state : int, NumPy generator or None, default None
        The seed that chooses the rows for calibration.
    verbose : bool or None, default False
        Whether to show a progress bar. None shows one on a terminal, once work is slow.

    Examples
    --------
    >>> OneClassSVM(gamma="auto").fit([[0], [0.44], [0.45], [0.46], [1]]).predict([[0.45], [3]])
    array([ 1, -1])
    """

    _predicts_by_folds = False
    _warns_of_counters = False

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
        standardize: bool = False,
        missing: str = "error",
        device: Device = None,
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
        self.standardize = standardize
        self.missing = missing
        self.device = device
        self.random_state = random_state

    def _learn(self, training: Training) -> Model:
        require_choice("standardize", self.standardize, (False,) if self.kernel == "precomputed" else (True, False))
        settings = self._settings(Settings)
        preparation = Preparation.for_kernel(
            training, self.standardize, callable(self.kernel) or self.kernel == "linear"
        )
        return Model(preparation, *fit_machine(PreparedRows(training, preparation), settings, is_sphere=False))

    @property
    def dual_coef_(self) -> Any:
        return self._like_input(self._scorer.weights[None] * self._scorer.scale)

    @property
    def support_vectors_(self) -> Any:
        is_given = isinstance(self._scorer.kernel, Precomputed)
        return np.empty((0, 0)) if is_given else self._like_input(super().support_vectors_)

    @property
    def coef_(self) -> Any:
        if not isinstance(self._scorer.kernel, Linear):
            raise AttributeError("coef_ is only available when using a linear kernel")
        coefficients = self.dual_coef_ @ self._like_input(self._scorer.rows)
        (coefficients.data if sparse.issparse(coefficients) else coefficients).flags.writeable = False
        return coefficients

    @property
    def offset_(self) -> Any:
        return np.array([-self.threshold_])

    @property
    def intercept_(self) -> np.ndarray:
        return -self.offset_

    @property
    def n_support_(self) -> np.ndarray:
        return np.array([len(self.support_)], np.int32)

    @property
    def shape_fit_(self) -> tuple[int, ...]:
        return self._scorer.shape_fit

    @property
    def _accepts(self) -> Accepts:
        return Accepts(gaps=self.missing == "impute", categories=self.standardize is True, sparse=True)

    @property
    def _fewest_rows(self) -> int:  # type: ignore[override]
        return 1 if self.false_alarm_rate is None else 2

    def _like_input(self, matrix: Any) -> Any:
        return sparse.csr_matrix(matrix) if self._scorer.sparse_input else read_only(matrix)
