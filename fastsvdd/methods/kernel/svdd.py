"""The ``KernelSVDD`` detector."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastsvdd.core.model import Device, Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.training import Training
from fastsvdd.methods.kernel.detector import MachineDetector
from fastsvdd.methods.kernel.method import fit_machine
from fastsvdd.methods.kernel.solver import Settings
from fastsvdd.runtime.parameters import require_choice
from fastsvdd.runtime.values import read_only


class KernelSVDD(MachineDetector):
    """Support vector data description (Tax and Duin, 2004): the smallest sphere around the rows in a kernel's space.

    Parameters
    ----------
    nu : float in (0, 1], default 0.1
        At most this share of the training rows lies outside the sphere, and at least this share on it or outside.
    kernel : "rbf", "linear", "poly" or "precomputed", default "rbf"
        A precomputed kernel's rows hold the values with every training row. Unless k(x, x) is the same for all
        training rows, a row to be scored needs its own k(x, x) as one more column.
    gamma : float, "scale", "auto" or None, default None
        None is 5/V for the Gaussian kernel and 1/V for the polynomial, where V is the sum of the columns' variances.
        The two names are scikit-learn's rules.
    degree, coef0 : int and float, default 3 and 0
        Of the polynomial kernel (γ⟨x, y⟩ + coef0)^degree.
    tol : float, default 1e-3
        The largest violation of the optimality conditions, with α scaled to sum to max(νn, 1).
    solver : "native" or "cvxpy", default "native"
        cvxpy finds the same solution far more slowly, for up to 5,000 rows.
    cache_size : float, default 200
        The most megabytes of kernel values that the native solver keeps.
    max_iter : int, default -1
        The most steps of the native solver, or −1 for max(10⁷, 100 n).
    false_alarm_rate : float in (0, 1) or None, default 0.05
        The share of fresh normal rows to flag. None flags what lies outside the sphere.
    standardize : bool or None, default None
        Whether to standardise each column. None does for the Gaussian kernel, unless ``gamma`` is a number, which is
        then in the data's own units.
    missing : "error" or "impute", default "error"
        What an empty cell is: an error, or filled with its column's median and marked.
    device : str, torch.device or None, default None
        Where to compute. None is where the input is.
    random_state : int, NumPy generator or None, default None
        The seed that chooses the rows for calibration.
    verbose : bool or None, default None
        Whether to show a progress bar. None shows one on a terminal, once work is slow.

    Attributes
    ----------
    support_, support_vectors_ : ndarray
        The training rows with α above 0: their indices, and the rows in the data's own units.
    dual_coef_ : ndarray
        Their α, which sums to 1.
    radius_ : float

    Examples
    --------
    >>> model = KernelSVDD(nu=1 / 3, kernel="linear", false_alarm_rate=None).fit([[0], [1], [10]])
    >>> round(model.radius_, 6), model.is_anomaly([[9], [11]])
    (5.0, array([False,  True]))
    """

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
        standardize: bool | None = None,
        missing: str = "error",
        device: Device = None,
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
        self.standardize = standardize
        self.missing = missing
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def _learn(self, training: Training) -> Model:
        require_choice("kernel", self.kernel, ("rbf", "linear", "poly", "precomputed"))
        require_choice(
            "standardize", self.standardize, (None, False) if self.kernel == "precomputed" else (None, True, False)
        )
        settings = self._settings(Settings)
        has_no_units = self.kernel == "rbf" and (self.gamma is None or isinstance(self.gamma, str))
        preparation = Preparation.for_kernel(training, has_no_units if self.standardize is None else self.standardize)
        machine, calibration = fit_machine(PreparedRows(training, preparation), settings, is_sphere=True)
        if self.kernel == "precomputed":
            preparation = replace(preparation, schema=replace(training.schema, spare_column=True))
        return Model(preparation, machine, calibration)

    @property
    def dual_coef_(self) -> np.ndarray:
        return read_only(self._scorer.weights)

    @property
    def radius_(self) -> float:
        return self._scorer.radius
