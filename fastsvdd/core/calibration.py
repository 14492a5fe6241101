"""Thresholds and p-values from calibration scores: the scores of normal rows that the model did not fit."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastsvdd.data.rows import FEW, as_array
from fastsvdd.runtime import native
from fastsvdd.runtime.files import require_array
from fastsvdd.runtime.parameters import require_number
from fastsvdd.runtime.reporting import warn

DEFAULT_RATE = 0.05
AUTO = "auto"  # In place of a rate: the threshold of a pager. Only a model of a series has one.
_WILD = 10  # A score is wild if it is so many times as far above the median as any other.


@dataclass(frozen=True, eq=False)
class Calibration:
    """Turns scores into alarms and p-values. A method's own boundary has neither a rate nor scores."""

    threshold: float
    rate: Any = None  # A share of the rows, or AUTO.
    scores: np.ndarray | None = None  # Sorted.

    @classmethod
    def of(cls, scores: np.ndarray, rate: float) -> "Calibration":
        """The threshold for a false alarm rate, or the largest score if there are too few for it.

        A lone wild score never becomes the threshold, which would let one bad cell hide every fault.
        """
        ordered = np.sort(scores)
        if len(ordered) >= FEW and alarms_allowed(len(ordered), rate) <= 1:
            next_largest, largest = ordered[-2:] - ordered[len(ordered) // 2]
            ordered = ordered[:-1] if largest > _WILD * next_largest else ordered
        return cls(float(ordered[-max(1, alarms_allowed(len(ordered), rate))]), float(rate), ordered)

    def p_values(self, scores: np.ndarray) -> np.ndarray:
        """(1 + the number of calibration scores at least as large)/(m + 1), for m calibration scores."""
        known = self.require_scores()
        return (1 + len(known) - np.searchsorted(known, scores, side="left")) / (len(known) + 1)

    def require_scores(self) -> np.ndarray:
        if self.scores is None:
            raise ValueError("This needs calibration scores, and the model has none. Call calibrate(X_normal).")
        return self.scores

    def rate_for(self, count: int, rate: Any) -> Any:
        """Returns the rate asked for, or else the one in force, if ``count`` scores are enough for it."""
        rate = (self.rate or DEFAULT_RATE) if rate is None else rate
        if rate == AUTO:
            return rate
        require_number("false_alarm_rate", rate, 0, 1)
        if count < (needed := scores_needed(rate)):
            raise ValueError(f"A false alarm rate of {rate:g} needs at least {needed} rows, but got {count}.")
        return rate

    def warn_if_short(self, rows: int, groups: np.ndarray | None = None) -> None:
        """Warns if a fit of so many rows, in these numbered groups, gave too few scores for the rate."""
        if self.rate in (None, AUTO):
            return
        count, needed = len(self.require_scores()), scores_needed(self.rate)
        if groups is not None and (known := groups.max(initial=0) + 1) < needed:
            warn(
                f"A false alarm rate of {self.rate:g} needs {needed} groups, and there are {known}. If groups differ "
                f"much from each other, {1 / (known + 1):.0%} or more of a new one's rows may be flagged on average."
            )
        if count >= needed:
            return
        warn(
            f"A false alarm rate of {self.rate:g} needs {needed} calibration scores, and {rows} rows gave {count}. "
            f"The threshold is the largest of them, which about {1 / (count + 1):.1%} of normal rows pass. "
            f"Fit on about {-(-needed * rows // count)} rows, or calibrate on {needed} more."
        )

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Calibration":
        if state["scores"] is None:
            return cls(float(state["threshold"]))
        if state["rate"] != AUTO:
            require_number("its false alarm rate", state["rate"], 0, 1)
        return cls(float(state["threshold"]), state["rate"], require_array(state, "scores", (None,)))


def no_lower_than(own: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """The unseen scores, sorted, and raised where they lie clearly below those of the model's own rows.

    Rows that are held out can lack what makes the fitted ones score high, such as their categories. Fresh rows may be
    of either kind, so the threshold must pass both. Two standard errors of each quantile are put down to chance.
    """
    shares = (np.arange(len(unseen)) + 0.5) / len(unseen)
    errors = np.sqrt(shares * (1 - shares) * (1 / len(unseen) + 1 / len(own)))
    places = np.floor((shares - 2 * errors) * len(own)).astype(np.int64) - 1
    return np.maximum(np.sort(unseen), np.where(places < 0, -np.inf, np.sort(own)[places.clip(0)]))


def alarms_allowed(scores: int, rate: float) -> int:
    """⌊rate × (m + 1)⌋ for m scores. A fresh score beats the k-th largest of them with probability k/(m + 1)."""
    return min(scores, int(native.module.whole_share(scores + 1, rate)))


def scores_needed(rate: float, alarms: int = 1) -> int:
    """The fewest scores that allow so many alarms."""
    return max(1, math.ceil(alarms / rate * (1 - 1e-15)) - 1)


def auc(normal: np.ndarray, anomalous: np.ndarray) -> float:
    """The area under the ROC curve: the chance that an anomaly scores above a normal row. A tie counts half."""
    if not len(normal) or not len(anomalous):
        raise ValueError("An AUC needs both anomalies and normal rows, but the labels are all alike.")
    normal = np.sort(normal)
    below = normal.searchsorted(anomalous, "left") + normal.searchsorted(anomalous, "right")
    return float(below.mean()) / (2 * len(normal))


def anomaly_labels(owner: str, given: Any, rows: int) -> np.ndarray:
    """Whether each row is an anomaly, from a caller's labels of 0 and 1. ``owner`` is named in errors."""
    labels = as_array(given)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{owner} has {rows} rows, and needs one label for each, but got {labels.shape}.")
    for label in labels.ravel().tolist():
        if not isinstance(label, int | float) or label not in (0, 1):
            raise ValueError(
                f"{owner} needs labels of 1 or true for an anomaly and 0 or false for a normal row, but has "
                f"{label!r}. For scikit-learn's −1 and 1, pass labels == -1."
            )
    return labels.ravel() == 1
