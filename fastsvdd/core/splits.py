"""Chooses the rows whose scores calibrate a threshold, and what a model must not have seen when it scores them."""

import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from fastsvdd.core.calibration import alarms_allowed, scores_needed
from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from fastsvdd.data.training import Training

T = TypeVar("T")
# Sorted positions of rows to score, and of the rows that the model which scores them must lack.
Fold = tuple[np.ndarray, np.ndarray]

ENOUGH_ALARMS = 200  # With so many scores above it, a threshold's rate is within 7% of that asked (one deviation).
_USUAL_SHARE = 0.2
_LARGEST_SHARE = 1 / 3
MOST_ROWS_IN_FOLDS = 50_000  # Beyond this, half of the rows make as good a model as four fifths.


def hold_out(training: Training, rate: float, dependent: DependentRows | None = None) -> tuple[Training, Training]:
    """Returns the rows to fit and the rows to score: about a fifth, more if the rate needs it, and fewer of many."""
    families, number, lag = dependent = dependent or find_dependent_rows(training)
    usual = int(_USUAL_SHARE * number)
    alarms = min(max(1, alarms_allowed(usual, rate)), ENOUGH_ALARMS)
    wanted = min(scores_needed(rate, alarms), max(1, int(_LARGEST_SHARE * number)))
    if families is None and not lag:
        held = removed = training.rows.sample(
            min(training.share_of(wanted), max(0, len(training) - 1)), training.sampler
        )
    else:  # Neighbours tell little apart, so more of them are needed.
        held, removed = next(folds(training, dependent, number // max(wanted, min(wanted * lag, usual)), 2 * lag + 2))
    return _without(training, removed), training.subset(
        thinned(training.typical(held), 10 * scores_needed(rate, ENOUGH_ALARMS))
    )


def probes(training: Training, rate: float) -> np.ndarray:
    """The positions of enough rows for a threshold, for a model that can leave out each of them in turn."""
    count = training.share_of(scores_needed(rate, ENOUGH_ALARMS))
    return training.typical(training.rows.sample(count, training.sampler))


def folds(training: Training, dependent: DependentRows, count: int, longest_block: int = sys.maxsize) -> Iterator[Fold]:
    """Divides all rows among the same number of folds on every rank, in a random order. A family stays together.

    Rows in time are dealt out in blocks, and each block is removed with its neighbours on both sides.
    """
    (families, number, lag), rng = dependent, training.shared_generator()
    places = np.arange(len(training)) if families is None else families
    count, length = min(count, number), 1
    if lag:  # Families are numbered in order of time.
        span = int(np.ptp(places))
        lag, length = min(lag, span // 10), max(1, min(longest_block, span // count))
    else:
        places = rng.permutation(number)[places]
    for start in length * rng.permutation(count):
        held, removed = (
            np.flatnonzero((places - start + gap) % (count * length) < length + 2 * gap) for gap in (0, lag)
        )
        yield training.typical(held), removed


def cross_fit(training: Training, judge: Callable[[Training, Training], T]) -> Iterator[tuple[np.ndarray, T]]:
    """Yields each fold's positions with ``judge(the other rows, the fold's rows)``. Together they cover every row."""
    for held, removed in folds(
        training, find_dependent_rows(training), 5 if training.total <= MOST_ROWS_IN_FOLDS else 2
    ):
        rest = _without(training, removed)
        yield held, judge(rest if rest.total else training, training.subset(held))


def _without(training: Training, removed: np.ndarray) -> Training:
    return training.subset(np.delete(np.arange(len(training)), removed))


def thinned(positions: np.ndarray, enough: int) -> np.ndarray:
    """Evenly spaced positions: at least ``enough`` if there are so many, and fewer than twice that."""
    return positions[:: max(1, len(positions) // max(1, enough))]


def by_weight(scores: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Equally likely scores with the distribution of the weighted ones, and as many as those are worth."""
    if weights is None or weights.min() == weights.max():
        return scores
    shares, order = weights / weights.sum(), np.argsort(scores)
    count = max(1, int(1 / np.square(shares).sum()))
    return scores[order[np.searchsorted(shares[order].cumsum(), (np.arange(count) + 0.5) / count)]]
