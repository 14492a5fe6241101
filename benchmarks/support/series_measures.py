"""How well scores rank the faults of a series, and how well incidents match them."""

from dataclasses import dataclass

import numpy as np

from fastsvdd.methods.series.incidents import ANOMALY, Incident, inside_scores
from fastsvdd.methods.series.steps import runs_of

CUTS = 250
GRACE_ROWS = 30  # An incident that begins so soon after a fault still catches it.


def vus_pr(labels: np.ndarray, scores: np.ndarray, window: int) -> float:
    """The volume under the precision-recall surface (Paparrizos et al., VLDB 2022), with the settings of TSB-AD.

    It is the mean, over tolerances up to ``window``, of an average precision in which rows near a fault count in part
    and recall is weighted by the share of the faults that are found.
    """
    rows = len(labels)
    cuts = np.sort(scores)[::-1][np.linspace(0, rows - 1, CUTS).astype(int)]
    first_cut = np.searchsorted(-cuts, -scores)
    begins, ends = np.array(runs_of(labels)).T

    def by_cut(at: np.ndarray | list[int], weights: np.ndarray | None = None) -> np.ndarray:
        return np.cumsum(np.bincount(at, weights, CUTS))

    flagged, on_faults, total = by_cut(first_cut), by_cut(first_cut[labels]), 0.0
    for tolerance in range(window + 1):
        reach = tolerance // 2
        distances = np.arange(1, reach + 1)
        near = np.concatenate([np.subtract.outer(begins, distances), np.add.outer(ends - 1, distances)])
        shares = np.broadcast_to(np.sqrt(1 - distances / max(1, tolerance)), near.shape)
        counts = (near >= 0) & (near < rows) & ~labels.take(near, mode="clip")
        places, which = np.unique(near[counts], return_inverse=True)
        beside = by_cut(first_cut[places], np.minimum(np.bincount(which, shares[counts]), 1))
        groups = np.split(np.arange(len(begins)), np.flatnonzero(begins[1:] - ends[:-1] >= 2 * reach) + 1)
        found = by_cut([first_cut[max(0, begins[own[0]] - reach) : ends[own[-1]] + reach].min() for own in groups])
        recall = np.minimum(1, (on_faults + beside) / (labels.sum() + beside / 2)) * found / len(groups)
        total += np.sum(np.diff(recall, prepend=0) * (on_faults + beside) / flagged)
    return total / (window + 1)


@dataclass
class Tally:
    """Counts over several series."""

    faults: int = 0
    caught: int = 0
    true: int = 0
    false: int = 0
    faulty_rows: int = 0
    faulty_inside: int = 0
    normal_rows: int = 0
    normal_inside: int = 0

    def add(self, labels: np.ndarray, incidents: list[Incident], apart: int = 1) -> None:
        """Labelled rows with fewer than ``apart`` normal ones between them are one fault."""
        spans = np.array([(each.first, each.last + 1) for each in incidents if each.kind == ANOMALY]).reshape(-1, 2)
        faults, inside = (
            np.array(runs_of(inside_scores(labels * 1.0, apart) > 0)).reshape(-1, 2),
            np.zeros(len(labels), bool),
        )
        overlaps = (spans[:, :1] < faults[:, 1] + GRACE_ROWS) & (spans[:, 1:] > faults[:, 0])
        for begin, end in spans:
            inside[begin:end] = True
        self.faults += len(faults)
        self.caught += int(overlaps.any(axis=0).sum())
        self.true += int(overlaps.any(axis=1).sum())
        self.false += int((~overlaps.any(axis=1)).sum())
        self.faulty_rows += int(labels.sum())
        self.faulty_inside += int(inside[labels].sum())
        self.normal_rows += int((~labels).sum())
        self.normal_inside += int(inside[~labels].sum())

    @property
    def rate(self) -> float:
        return self.normal_inside / self.normal_rows

    @property
    def f1(self) -> float:
        return 2 * self.faulty_inside / (self.faulty_inside + self.normal_inside + self.faulty_rows)
