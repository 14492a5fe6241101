"""Chooses the rows whose scores calibrate a threshold, and what a model must not have seen when it scores them."""

from dataclasses import dataclass

import numpy as np

from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows
from fastsvdd.thresholds.conformal import alarms_allowed, scores_needed
from fastsvdd.thresholds.twins import are_accidents, fingerprints, neighbour_gap

ENOUGH_ALARMS = 200  # With so many scores above it, a threshold's rate is within 7% of that asked (one deviation).
_USUAL_SHARE = 0.2
_LARGEST_SHARE = 1 / 3
_FOLDS = 5
_MOST_ROWS_IN_FOLDS = 50_000
_FIT, _HELD, _GAP = 0, 1, 2


@dataclass
class HoldOut:
    """Sorted indices of the rows to fit and of the rows to score. Twins of the latter are in neither."""

    fitted: np.ndarray
    held: np.ndarray


@dataclass
class LeaveOut:
    """Sorted indices of rows to score, each by the model without that row and its twins."""

    probes: np.ndarray
    copies: list[np.ndarray]  # For each probe, itself and the copies that go with it.
    gap: int  # The rows within so many places of a probe go with it too.

    def ranges(self, rows: int) -> np.ndarray:
        """For each probe, disjoint pairs (begin, end) of the rows that go with it. They never cover all rows."""
        ranges = np.zeros((len(self.probes), 2 * max(map(len, self.copies))), np.int64)
        ranges[:, 0], ranges[:, 1] = (self.probes - self.gap).clip(0), (self.probes + self.gap + 1).clip(0, rows)
        for at, copies in enumerate(self.copies):
            if 1 < len(copies) < rows - 2 * self.gap:
                apart = copies[np.abs(copies - self.probes[at]) > self.gap]
                ranges[at, 2 : 2 + 2 * len(apart)] = (apart[:, None] + [0, 1]).ravel()
        return ranges


@dataclass
class Fold:
    """Sorted indices of rows to score, and of the rows that the model which scores them must lack."""

    held: np.ndarray
    removed: np.ndarray


def hold_out(rows: Rows, rate: float, fitting: Fitting) -> HoldOut:
    """Sets about a fifth of the rows aside: up to a third if the rate needs it, and fewer of a large table."""
    total, count, rng = fitting.total_rows, len(rows), fitting.sampler
    alarms = min(max(1, alarms_allowed(int(_USUAL_SHARE * total), rate)), ENOUGH_ALARMS)
    wanted = min(scores_needed(rate, alarms), max(1, int(_LARGEST_SHARE * total)))
    roles = np.full(count, _FIT, np.int8)
    if count:
        held = min(-(-wanted * count // total), max(1, count - 1))
        if gap := neighbour_gap(rows, rng):
            _hold_blocks(roles, max(held, min(held * gap, int(_USUAL_SHARE * count))), gap, rng)
        else:
            roles[rows.sample(held, rng)] = _HELD
    roles = _join_copies(rows, roles, fitting)
    return HoldOut(np.flatnonzero(roles == _FIT), np.flatnonzero(roles == _HELD))


def leave_out(rows: Rows, rate: float, fitting: Fitting, find_copies: bool = True) -> LeaveOut:
    """A bounded sample of this member's rows with their twins, in memory that does not grow with the rows."""
    wanted = scores_needed(rate, ENOUGH_ALARMS)
    probes = rows.sample(-(-wanted * len(rows) // fitting.total_rows), fitting.sampler)
    if not len(probes):
        return LeaveOut(probes, [], 0)
    if not find_copies:
        return LeaveOut(probes, list(probes[:, None]), neighbour_gap(rows, fitting.sampler))
    patterns, pattern_of_probe = np.unique(_fingerprints(rows.subset(probes)), return_inverse=True)
    counts = np.zeros(len(patterns), np.int64)
    found_rows, found_patterns = [], []
    for chunk in rows.chunks():
        prints = fingerprints(rows.host(chunk))
        slots = np.minimum(np.searchsorted(patterns, prints), len(patterns) - 1)
        matches = np.flatnonzero(patterns[slots] == prints)
        counts += np.bincount(slots[matches], minlength=len(patterns))
        matches = matches[counts[slots[matches]] <= 256]  # Beyond that it is a mode, and its rows are not needed.
        found_rows.append(chunk.start + matches)
        found_patterns.append(slots[matches])

    pattern_of_found = np.concatenate(found_patterns)
    members = np.concatenate(found_rows)[np.argsort(pattern_of_found, kind="stable")]
    kept = np.bincount(pattern_of_found, minlength=len(patterns))
    ends, accidents = np.cumsum(kept), are_accidents(counts) & (kept == counts)
    copies = [
        members[ends[pattern] - kept[pattern] : ends[pattern]] if accidents[pattern] else probes[at : at + 1]
        for at, pattern in enumerate(pattern_of_probe.tolist())
    ]
    return LeaveOut(probes, copies, neighbour_gap(rows, fitting.sampler))


def block_folds(rows: Rows, gap: int, wanted: int, fitting: Fitting, positions: np.ndarray | None) -> list[Fold]:
    """Folds of interleaved blocks of consecutive rows, each block removed with a gap on both sides.

    If the rows are a sample of a stream, at these ``positions``, only rows whose neighbours are all in it are scored.
    """
    count = len(rows)
    most = 4 * _FOLDS  # The less a fold removes, the more its model is like the whole one.
    length = min(-(-count // most), 8 * (gap + 1))
    starts = np.arange(0, count, length)[:: -(-count // _MOST_ROWS_IN_FOLDS)]
    folds = []
    for fold in range(min(most, len(starts))):
        removed = np.unique((starts[fold::most, None] + np.arange(-gap, length + gap)).clip(0, count - 1))
        held = np.unique((starts[fold::most, None] + np.arange(length)).clip(0, count - 1))
        if positions is not None:
            before, after = (held - gap).clip(0), (held + gap).clip(0, count - 1)
            surrounded = positions[after] - positions[before] == after - before
            held = held[surrounded] if surrounded.any() else held
        share = -(-wanted * count // (fitting.total_rows * most))
        folds.append(Fold(held[:: max(1, len(held) // share)], removed))
    return folds


def row_folds(rows: Rows, fitting: Fitting) -> list[Fold]:
    """The same number of folds on every member, for a small table. A row's twins are removed with it."""
    count, prints = len(rows), _fingerprints(rows)
    gap = neighbour_gap(rows, fitting.sampler)
    first = sum(fitting.group.gather(count)[: fitting.group.rank])
    fold_of = np.arange(count) * _FOLDS // count if gap else (first + fitting.sampler.permutation(count)) % _FOLDS
    _, pattern, copies = np.unique(prints, return_inverse=True, return_counts=True)
    accidents = are_accidents(copies)[pattern] & (len(copies) > _FOLDS)
    folds = []
    for fold in range(_FOLDS):
        held = np.flatnonzero(fold_of == fold)
        near = (held[:, None] + np.arange(-gap, gap + 1)).clip(0, count - 1)
        folds.append(Fold(held, np.union1d(near, np.flatnonzero(accidents & np.isin(pattern, pattern[held])))))
    return folds


def _fingerprints(rows: Rows) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint64), *(fingerprints(rows.host(chunk)) for chunk in rows.chunks())])


def _hold_blocks(roles: np.ndarray, held: int, gap: int, rng: np.random.Generator) -> None:
    """Holds short blocks, one in each equal stretch of the rows, with a gap on both sides of each."""
    blocks = max(1, round(held / (2 * gap + 2)))
    length, stretch = -(-held // blocks), len(roles) // blocks
    starts = np.arange(blocks) * len(roles) // blocks + rng.integers(stretch - length + 1, size=blocks)
    roles[np.clip(starts[:, None] + np.arange(-gap, length + gap), 0, len(roles) - 1)] = _GAP
    roles[starts[:, None] + np.arange(length)] = _HELD


def _join_copies(rows: Rows, roles: np.ndarray, fitting: Fitting) -> np.ndarray:
    """Gives the few copies of a row, on whichever member they are, the role of the first."""
    shards = fitting.group.gather((_fingerprints(rows), roles))
    prints, everyone = (np.concatenate(parts) for parts in zip(*shards, strict=True))
    ordered = np.sort(prints)
    if (ordered[1:] != ordered[:-1]).all():
        return roles
    _, first, pattern, counts = np.unique(prints, return_index=True, return_inverse=True, return_counts=True)
    joined = np.where(are_accidents(counts)[pattern], everyone[first[pattern]], everyone)
    if not (joined == _FIT).any() or not (joined == _HELD).any():  # A handful of patterns cannot be divided.
        return roles
    start = sum(len(part) for _, part in shards[: fitting.group.rank])
    return joined[start : start + len(roles)]
