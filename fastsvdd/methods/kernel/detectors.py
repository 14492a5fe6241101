"""``KernelSVDD``, ``OneClassSVM`` and ``KernelDensity``."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags

from fastsvdd.core.detector import Detector
from fastsvdd.core.model import Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.schema import Accepts
from fastsvdd.data.training import Training, require_room
from fastsvdd.methods.kernel.method import NARROWEST_BANDWIDTH, Settings, fit_density, fit_machine
from fastsvdd.runtime.parameters import require_choice, require_number
from fastsvdd.runtime.values import read_only


@dataclass(eq=False, repr=False, kw_only=True)
class KernelDetector(Detector):
    """A detector that takes weights and sparse rows."""

    kernel: Any
    standardize: bool | None = None
    missing: str = "error"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None, columns: Any = None) -> Self:
        """Learns from the normal rows ``X``, which may be sparse. ``y`` is ignored.

        A row whose ``sample_weight`` is 2 counts as two rows, and one whose weight is 0 as none. Rows with one label in
        ``groups`` are left out together in calibration, so that the false alarm rate holds for new groups. ``columns``
        names the columns of a table to learn from, whatever their roles.
        """
        return self._fit(X, groups, columns, sample_weight)

    def _check(self) -> None:
        super()._check()
        choices = (None, False) if self.kernel == "precomputed" else (None, True, False)
        require_choice("standardize", self.standardize, choices)

    def _prepared(self, training: Training, has_no_units: bool, keep_order: bool = False) -> PreparedRows:
        """By default, columns are standardised if the kernel's width ``has_no_units``."""
        if not training.rows.in_memory:
            require_room(training.schema.owner, len(training), training.rows.width)
        standardize = has_no_units if self.standardize is None else self.standardize
        return PreparedRows(training, Preparation.for_kernel(training, standardize, keep_order))

    @property
    def _accepts(self) -> Accepts:
        return Accepts(gaps=self.missing == "impute", categories=self.kernel != "precomputed", sparse=True)


@dataclass(eq=False, repr=False, kw_only=True)
class MachineDetector(Settings, KernelDetector):
    """A detector whose scorer is a ``Machine``."""

    @property
    def support_(self) -> np.ndarray:
        return read_only(self._scorer.support)

    @property
    def n_iter_(self) -> int:
        return self._scorer.steps

    @property
    def fit_status_(self) -> int:
        return int(not self._scorer.converged)

    @property
    def support_vectors_(self) -> Any:
        machine = self._scorer
        return read_only(machine.rows if machine.given_rows is None else machine.given_rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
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

    nu: float = field(default=Settings.nu, kw_only=False)

    def _check(self) -> None:
        require_choice("kernel", self.kernel, ("rbf", "linear", "poly", "precomputed"))
        super()._check()

    def _learn(self, training: Training) -> Model:
        rows = self._prepared(training, self.kernel == "rbf" and self.gamma in (None, "scale", "auto"))
        preparation = rows.preparation
        if self.kernel == "precomputed":
            preparation = replace(preparation, schema=replace(training.schema, spare_column=True))
        return Model(preparation, *fit_machine(rows, self, is_sphere=True))

    @property
    def dual_coef_(self) -> np.ndarray:
        return read_only(self._scorer.weights)

    @property
    def radius_(self) -> float:
        return self._scorer.radius


@dataclass(eq=False, repr=False, kw_only=True)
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

    gamma: float | str = "scale"
    nu: float = 0.5
    shrinking: bool = True
    false_alarm_rate: float | None = None
    standardize: bool = False
    verbose: bool | None = False

    _predicts_by_folds = False

    def _learn(self, training: Training) -> Model:
        rows = self._prepared(training, has_no_units=False, keep_order=callable(self.kernel) or self.kernel == "linear")
        return Model(rows.preparation, *fit_machine(rows, self, is_sphere=False))

    @property
    def dual_coef_(self) -> Any:
        return self._like_input(self._scorer.weights[None] * self._scorer.scale)

    @property
    def support_vectors_(self) -> Any:
        is_given = self._scorer.kernel.function.kind == "precomputed"
        return np.empty((0, 0)) if is_given else self._like_input(super().support_vectors_)

    @property
    def coef_(self) -> Any:
        if self._scorer.kernel.function.kind != "linear":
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


@dataclass(eq=False, repr=False, kw_only=True)
class KernelDensity(KernelDetector):
    """Exact Gaussian kernel density estimation. ``score_samples`` is the log density, as in scikit-learn.

    Parameters
    ----------
    bandwidth : float, "auto", "scott" or "silverman", default "auto"
        The kernel's standard deviation. A rule is multiplied by the root of the columns' mean variance.
        "auto" is half of Scott's rule, which detects anomalies better than the whole.
    kernel : "gaussian"
        The only one. It is a parameter so that code for scikit-learn runs.
    false_alarm_rate : float in (0, 1), default 0.05
        The share of fresh normal rows to flag. The threshold comes from leave-one-out densities.
    standardize : bool or None, default None
        Whether each column's bandwidth follows its own deviation. None is true unless ``bandwidth`` is a number, which
        is then in the data's own units. Densities are in those units either way.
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
    bandwidth_ : float
        In the data's own units. If each column has its own, the root of their mean square.

    Examples
    --------
    >>> import numpy as np
    >>> rows = np.random.default_rng(0).normal(size=(500, 2))
    >>> KernelDensity(random_state=0).fit(rows).is_anomaly([[0, 0], [0, 5]])
    array([False,  True])
    """

    bandwidth: float | str = field(default="auto", kw_only=False)
    kernel: str = "gaussian"

    def _check(self) -> None:
        super()._check()
        if self.false_alarm_rate is None:
            raise ValueError("KernelDensity has no ν-boundary, so false_alarm_rate must be a number in (0, 1).")
        require_choice("kernel", self.kernel, ("gaussian",))
        if isinstance(self.bandwidth, str):
            require_choice("bandwidth", self.bandwidth, ("auto", "scott", "silverman"))
        else:
            require_number("bandwidth", self.bandwidth, NARROWEST_BANDWIDTH, 1 / NARROWEST_BANDWIDTH)

    def _learn(self, training: Training) -> Model:
        rows = self._prepared(training, isinstance(self.bandwidth, str))
        return Model(rows.preparation, *fit_density(rows, self.bandwidth, self.false_alarm_rate))  # type: ignore[arg-type]

    def score(self, X: Any, y: Any = None) -> float:
        """Returns the total log density of the rows ``X``, which a grid search maximises. ``y`` is ignored."""
        return float(self.score_samples(X).sum())

    @property
    def bandwidth_(self) -> float:
        return self._scorer.bandwidth
