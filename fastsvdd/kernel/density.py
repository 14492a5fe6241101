"""The ``KernelDensity`` detector."""

import math
from typing import Any

import numpy as np
import torch

from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import ArrayRows
from fastsvdd.kernel.detector import KernelDetector
from fastsvdd.kernel.formulas import DensityScore
from fastsvdd.kernel.training_set import TrainingSet, by_weight
from fastsvdd.model_file import State
from fastsvdd.ops.kernel import KernelFunction
from fastsvdd.ops.native import CPU
from fastsvdd.parameters import require_choice, require_number
from fastsvdd.thresholds.splits import LeaveOut, leave_out


class KernelDensity(KernelDetector):
    """Exact Gaussian kernel density estimation. ``score_samples`` is the log density, as in scikit-learn.

    Parameters
    ----------
    bandwidth : float, "auto", "scott" or "silverman"
        The kernel's standard deviation. A rule is multiplied by the root of the columns' mean variance.
        "auto" is half of Scott's rule, which detects anomalies better than the whole.
    false_alarm_rate : float
        The threshold comes from leave-one-out densities.
    device, random_state, verbose
        See docs/reference.md.

    Attributes
    ----------
    bandwidth_ : float

    Examples
    --------
    >>> rows = np.random.default_rng(0).normal(size=(500, 2))
    >>> KernelDensity(random_state=0).fit(rows).is_anomaly([[0, 0], [0, 5]])
    array([False,  True])
    """

    _logarithmic = True

    def __init__(
        self,
        bandwidth: float | str = "auto",
        *,
        false_alarm_rate: float = 0.05,
        device: str | torch.device | None = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def _check_parameters(self) -> None:
        if self.false_alarm_rate is None:
            raise ValueError("KernelDensity has no ν-boundary, so false_alarm_rate must be a number in (0, 1).")
        super()._check_parameters()
        if isinstance(self.bandwidth, str):
            require_choice("bandwidth", self.bandwidth, ("auto", "scott", "silverman"))
        else:
            require_number("bandwidth", self.bandwidth, 1e-150, 1e150)

    def _fit_rows(self, training: TrainingSet, fitting: Fitting) -> np.ndarray:
        assert self.false_alarm_rate is not None
        self.bandwidth_ = self._bandwidth_for(training)
        self._function_ = KernelFunction("rbf", 0.5 / self.bandwidth_**2)
        self._float32_error_ = training.float32_error(self._function_.gamma)
        self._kept_, self._weights_ = training.values.astype(np.float64), training.shares
        plan = leave_out(training.for_twins(self._schema_.row_shape), self.false_alarm_rate, fitting)
        return by_weight(self._left_out_scores(plan, fitting.device), training.weights[plan.probes])

    def _bandwidth_for(self, training: TrainingSet) -> float:
        if not isinstance(self.bandwidth, str):
            return float(self.bandwidth)
        columns, rows = len(training.mean), 1 / float(np.square(training.shares).sum())
        factor = (rows * (columns + 2) / 4 if self.bandwidth == "silverman" else rows) ** (-1 / (columns + 4))
        bandwidth = math.sqrt(training.variance / columns) * (factor / 2 if self.bandwidth == "auto" else factor)
        return bandwidth if bandwidth > 1e-150 else 1.0

    def _left_out_scores(self, plan: LeaveOut, device: torch.device) -> np.ndarray:
        excluded = plan.ranges(len(self._weights_))
        before = np.concatenate([[0], self._weights_.cumsum()])
        left = 1 - (before[excluded[:, 1::2]] - before[excluded[:, ::2]]).sum(axis=1)
        size = (self._rows_per_chunk if device == CPU else self._rows_per_gpu_chunk)(ArrayRows(self._mean_[None]))
        parts = [slice(start, start + size) for start in range(0, len(excluded), size)]
        logs = np.concatenate(
            [self._sums(self._placed(self._kept_[plan.probes[part]], device), excluded[part]) for part in parts]
        )
        return self._log_volume - logs + np.log(left.clip(1e-16))

    @property
    def _log_volume(self) -> float:
        """The logarithm of one kernel's integral."""
        return len(self._mean_) / 2 * math.log(math.pi / self._function_.gamma)

    def _score_host(self, values: np.ndarray) -> np.ndarray:
        return self._log_volume - self._sums(values)

    def _scorer(self) -> torch.nn.Module:
        return DensityScore(self._terms(), self._log_volume)

    def _rounding(self, scores: np.ndarray) -> np.ndarray:
        return max(self._float32_error_, 1e-12) * (1 + np.abs(scores - self._log_volume)) + 2.0**-51 * np.abs(scores)

    def _fitted_state(self) -> State:
        return {**super()._fitted_state(), "bandwidth": self.bandwidth_}

    def _restore_fitted(self, state: State) -> None:
        super()._restore_fitted(state)
        self.bandwidth_ = float(state["bandwidth"])
