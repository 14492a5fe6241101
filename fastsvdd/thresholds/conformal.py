"""Thresholds and p-values from calibration scores: the scores of normal rows that the model did not fit."""

import math

import numpy as np

from fastsvdd.ops import native


def alarms_allowed(scores: int, rate: float) -> int:
    """⌊rate × (m + 1)⌋ for m scores. A fresh score beats the k-th largest of them with probability k/(m + 1)."""
    return min(scores, int(native.module.whole_share(scores + 1, rate)))


def scores_needed(rate: float, alarms: int = 1) -> int:
    """The fewest scores that allow so many alarms."""
    return max(1, math.ceil(alarms / rate * (1 - 1e-15)) - 1)


def threshold(sorted_scores: np.ndarray, rate: float) -> float:
    """The threshold for a false alarm rate, or the largest score if there are too few for it."""
    return float(sorted_scores[-max(1, alarms_allowed(len(sorted_scores), rate))])


def p_values(sorted_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(1 + the number of calibration scores at least as large)/(m + 1)."""
    count = len(sorted_scores)
    return (1 + count - np.searchsorted(sorted_scores, scores, side="left")) / (count + 1)
