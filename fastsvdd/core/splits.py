"""Chooses the rows whose scores calibrate a threshold, and what a model must not have seen when it scores them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from fastsvdd.core.calibration import alarms_allowed, scores_needed
from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from fastsvdd.data.training import Training

T = TypeVar("T")

ENOUGH_ALARMS = 200  # With so many scores above it, a threshold's rate is within 7% of that asked (one deviation).
SMALL_FOLDS = 20  # For models that can cheaply forget a fold. The less it removes, the more they are like the whole.
_USUAL_SHARE = 0.2
_LARGEST_SHARE = 1 / 3
_MOST_ROWS_IN_FOLDS = 50_000  # Beyond this, half of the rows make as good a model as four fifths.


class Fold(NamedTuple):
    """Sorted positions of rows to score, and of the rows that the model which scores them must lack."""

    held: np.ndarray
    removed: np.ndarray

    def rest(self, rows: int) -> np.ndarray:
        return np.delete(np.arange(rows), self.removed)


def hold_out(training: Training, rate: float, dependent: DependentRows | None = None) -> tuple[Training, Training]:
    """Returns the rows to fit and the rows to score: about a fifth, more if the rate needs it, and fewer of many."""
    (families, number, lag), count = dependent or find_dependent_rows(training), len(training)
    alarms = min(max(1, alarms_allowed(int(_USUAL_SHARE * number), rate)), ENOUGH_ALARMS)
    wanted = min(scores_needed(rate, alarms), max(1, int(_LARGEST_SHARE * number)))
    own, everyone = min(training.share_of(wanted), max(1, count - 1)), np.arange(count)
    if lag:  # Short blocks, one in each equal stretch of the rows. Neighbours tell little apart, so more are needed.
        own = max(own, min(own * lag, int(_USUAL_SHARE * count)))
        blocks = max(1, round(own / (2 * lag + 2)))
        length, starts = -(-own // blocks), np.arange(blocks) * count // blocks
        fold = _blocks(
            starts + training.sampler.integers(count // blocks - length + 1, size=blocks), length, lag, count
        )
        if families is not None:  # Copies go where their first row does, unless that leaves one side empty.
            firsts = np.unique(families, return_index=True)[1]
            joined = Fold(*(everyone[np.isin(families, families[np.intersect1d(part, firsts)])] for part in fold))
            fold = joined if len(joined.held) and len(joined.removed) < count else fold
        held, removed = fold
    elif families is not None:
        held = removed = everyone[np.isin(families, training.shared_generator().choice(number, wanted, replace=False))]
    else:
        held = removed = training.rows.sample(own, training.sampler)
    scored = thinned(held, 10 * scores_needed(rate, ENOUGH_ALARMS))
    return training.subset(np.delete(everyone, removed)), training.subset(scored)


def probes(training: Training, rate: float) -> np.ndarray:
    """The positions of enough rows for a threshold, for a model that can leave out each of them in turn."""
    return training.rows.sample(training.share_of(scores_needed(rate, ENOUGH_ALARMS)), training.sampler)


def folds(training: Training, dependent: DependentRows, count: int) -> list[Fold]:
    """Divides all rows among the same number of folds on every rank. Dependent rows are removed together."""
    (families, number, lag), rows = dependent, np.arange(len(training))
    families = rows + training.ranks.before(len(rows)) if families is None else families
    count = min(count, number)
    if not lag:
        fold_of = training.shared_generator().permutation(number)[families] % count
        return [Fold(held := np.flatnonzero(fold_of == fold), held) for fold in range(count)]
    blocks = np.array_split(rows, count)
    near = (families[max(0, block[0] - lag) : block[-1] + lag + 1] for block in blocks)
    return [Fold(block, np.flatnonzero(np.isin(families, each))) for block, each in zip(blocks, near, strict=True)]


def cross_fit(training: Training, judge: Callable[[Training, Training], T]) -> Iterator[tuple[np.ndarray, T]]:
    """Yields each fold's positions with ``judge(the other rows, the fold's rows)``. Together they cover every row."""
    for fold in folds(training, find_dependent_rows(training), 5 if training.total <= _MOST_ROWS_IN_FOLDS else 2):
        rest = training.subset(fold.rest(len(training)))
        yield fold.held, judge(rest if rest.total else training, training.subset(fold.held))


def block_folds(training: Training, lag: int, wanted: int, positions: np.ndarray | None) -> list[Fold]:
    """Small folds of interleaved blocks of consecutive rows, each block removed with ``lag`` rows on both sides.

    If the rows are a sample of a stream, at these ``positions``, only rows whose neighbours are all in it are scored.
    """
    count = len(training)
    length = min(-(-count // SMALL_FOLDS), 8 * (lag + 1))
    starts = np.arange(0, count, length)[:: -(-count // _MOST_ROWS_IN_FOLDS)]
    result = []
    for fold in range(min(SMALL_FOLDS, len(starts))):
        held, removed = _blocks(starts[fold::SMALL_FOLDS], length, lag, count)
        if positions is not None:
            before, after = (held - lag).clip(0), (held + lag).clip(0, count - 1)
            surrounded = positions[after] - positions[before] == after - before
            held = held[surrounded] if surrounded.any() else held
        result.append(Fold(thinned(held, -(-training.share_of(wanted) // SMALL_FOLDS)), removed))
    return result


def _blocks(starts: np.ndarray, length: int, lag: int, rows: int) -> Fold:
    """Blocks of ``length`` rows, each removed with ``lag`` rows on both sides."""
    return Fold(*(np.unique((starts[:, None] + np.arange(-gap, length + gap)).clip(0, rows - 1)) for gap in (0, lag)))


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
