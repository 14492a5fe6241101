"""The ``KernelDensity`` detector."""

from typing import Any

from fastsvdd.core.model import Device, Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.training import Training
from fastsvdd.methods.kernel.density import RULES, fit_density
from fastsvdd.methods.kernel.detector import KernelDetector
from fastsvdd.runtime.parameters import require_choice, require_number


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

    def __init__(
        self,
        bandwidth: float | str = "auto",
        *,
        kernel: str = "gaussian",
        false_alarm_rate: float = 0.05,
        standardize: bool | None = None,
        missing: str = "error",
        device: Device = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.false_alarm_rate = false_alarm_rate
        self.standardize = standardize
        self.missing = missing
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def _learn(self, training: Training) -> Model:
        if self.false_alarm_rate is None:
            raise ValueError("KernelDensity has no ν-boundary, so false_alarm_rate must be a number in (0, 1).")
        require_choice("kernel", self.kernel, ("gaussian",))
        require_choice("standardize", self.standardize, (None, True, False))
        if is_rule := isinstance(self.bandwidth, str):
            require_choice("bandwidth", self.bandwidth, RULES)
        else:
            require_number("bandwidth", self.bandwidth, 1e-150, 1e150)
        preparation = Preparation.for_kernel(training, is_rule if self.standardize is None else self.standardize)
        density, unseen_scores = fit_density(PreparedRows(training, preparation), self.bandwidth, self.false_alarm_rate)
        return Model(preparation, density, density.calibration(unseen_scores, self.false_alarm_rate))

    def score(self, X: Any, y: Any = None) -> float:
        """Returns the total log density of the rows ``X``, which a grid search maximises. ``y`` is ignored."""
        return float(self.score_samples(X).sum())

    @property
    def bandwidth_(self) -> float:
        return self._scorer.bandwidth
