"""Learns from ``anomalies=``: a logistic regression that raises the scores of rows like the known anomalies."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.training import Training
from fastsvdd.methods.fast.learned_rows import LearnedRows, solved
from fastsvdd.methods.fast.scorer import FastSphere, KnownAnomalies
from fastsvdd.runtime.array_ops import LARGEST_VALUE, product

_ROWS_COMPARED = 1024  # Of the normal rows, and of the known anomalies.
_RIDGE_FOR_FEW_LABELS = 3  # Whitened further, the direction to a few anomalies would be mostly noise.
_TRUST_IN_A_LABEL = 8  # What each known anomaly adds to the inverse of the regression's penalty.
# A unit of log odds counts as so many deviations of the normal rows' log scores. With 2, faults like the known ones
# gain 0.3 of AUC, and other faults lose 0.7.
_WEIGHT_OF_ODDS = 1.5


def regression(
    learned: LearnedRows, anomalies: Training, sphere: FastSphere, independent: float
) -> tuple[KnownAnomalies, float]:
    """Tells known anomalies from the normal rows, which are worth so many ``independent`` ones.

    It also returns about how much lower a suspicious row's projection is for having been among those normal rows.
    """
    faults = PreparedRows(anomalies, learned.rows.preparation, clipped=False)
    (normal, usual), (known, unusual) = (
        rows.compared(_ROWS_COMPARED, sphere)
        for rows in (learned, LearnedRows(faults, learned.features, np.zeros(len(faults))))
    )
    spread = usual.std().clip(1 / LARGEST_VALUE, 1)
    # Each class weighs about 1. As in boosting, rows weigh less the better the sphere judges them already, so where
    # it finds the known anomalies by itself, the regression adds little noise.
    weights = [
        (sign - np.tanh(np.clip((logs - usual.mean()) / spread / 2, -1, 1))) / len(logs)
        for sign, logs in ((-1, usual), (1, unusual))
    ]
    rough: Any = solved(sphere, sphere.moments, _RIDGE_FOR_FEW_LABELS, anomalies.device).mapping()
    bearings = functional.normalize(torch.from_numpy(np.concatenate([normal, known])) - rough.mean)
    points = torch.from_numpy(product(bearings.numpy(), rough.matrix.numpy()))
    trust = 1 / (1 / (_TRUST_IN_A_LABEL * len(known)) + 2 / min(independent, len(normal)))
    centred = points - points[: len(normal)].mean(0)
    scale = float(centred[: len(normal)].norm()) / math.sqrt(len(normal)) or 1
    solution = _logistic(centred / scale, torch.from_numpy(np.concatenate(weights)).float(), 1 / trust) / scale
    # Scores begin to rise one unit short of midway between the two classes. A lower start finds more faults like the
    # known ones, but it raises more normal rows above the faults of other kinds.
    start = sum(float(part.mean()) for part in (points @ solution).split([len(normal), len(known)])) / 2 - 1
    weight = _WEIGHT_OF_ODDS * spread
    direction = (weight * solution @ rough.matrix).numpy()
    return KnownAnomalies(rough.mean.numpy(), direction, weight * start), weight * trust / independent / 2


def _logistic(points: torch.Tensor, weights: torch.Tensor, penalty: float) -> torch.Tensor:
    """The slopes of a logistic regression, by Nesterov's method. A weight's sign is its point's class."""
    points, signs = functional.pad(points, (0, 1), value=1), weights.sign()
    curvature = penalty + float(weights.abs() @ points.square().sum(1)) / 4  # At most.
    condition = math.sqrt(curvature / penalty)  # The error falls by a factor of e in so many steps.
    solution = ahead = torch.zeros_like(points[0])
    for _ in range(math.ceil(4 * condition)):
        gradient = penalty * ahead - weights * (-signs * (points @ ahead)).sigmoid() @ points
        before, solution = solution, ahead - gradient / curvature
        ahead = solution + (condition - 1) / (condition + 1) * (solution - before)
    return solution[:-1]
