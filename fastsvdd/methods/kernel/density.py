"""``KernelDensity``'s method and its scorer."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.splits import by_weight, probes
from fastsvdd.data.preparation import Preparation
from fastsvdd.methods.kernel.expansion import KernelScorer
from fastsvdd.methods.kernel.formulas import DensityScore, GaussianTerms
from fastsvdd.methods.kernel.kernels import Gaussian, Sums
from fastsvdd.methods.kernel.training_set import TrainingSet, dense
from fastsvdd.runtime.files import State
from fastsvdd.runtime.native import CPU

RULES = ("auto", "scott", "silverman")


@dataclass(frozen=True, eq=False)
class Density(KernelScorer):
    """Scores a row by minus its log density, in the units of the caller's columns."""

    log_volume: float  # The logarithm of one kernel's integral, in those units.
    bandwidth: float  # In those units: the root of the mean square, if the columns have their own.

    def scores(self, values: Any, out_of_range: Any = None) -> np.ndarray:
        return self.log_volume - self.sums(values, True)

    def pack(self) -> Sums:
        return self.kernel.sums(self.rows, self.weights, np.empty(0), logarithmic=True)

    def module(self) -> nn.Module:
        terms = GaussianTerms(dense(self.rows), self.weights, self.kernel.function, self.kernel.origin)
        return DensityScore(terms, self.log_volume)

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        error = max(self.kernel.float32_error, 1e-12)
        return error * (1 + np.abs(scores - self.log_volume)) + 2.0**-51 * np.abs(scores)

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, nn.Module]) -> "Density":
        kernel, rows, weights, mean = cls.shared_fields(state, preparation)
        return cls(kernel, rows, weights, mean, float(state["log_volume"]), float(state["bandwidth"]))


def fit_density(rows: PreparedRows, bandwidth: float | str, rate: float) -> tuple[Density, np.ndarray]:
    """Returns the scorer, and the scores of a sample of the rows, each without its dependent rows."""
    table, dependent, preparation = TrainingSet.of(rows), find_dependent_rows(rows.training), rows.preparation
    width = _by_rule(bandwidth, table, preparation) if isinstance(bandwidth, str) else float(bandwidth)
    values = table.values.astype(np.float64, copy=preparation.linear.mean is None)  # Never the caller's own memory.
    kernel = Gaussian.of(0.5 / width**2, table)
    density = Density(kernel, values, table.shares, table.mean, *_in_own_units(width, table, preparation))
    return density, density.log_volume - left_out_log_sums(density, np.arange(len(table)), rows, table, dependent, rate)


def left_out_log_sums(
    density: Density, kept: np.ndarray, rows: PreparedRows, table: TrainingSet, dependent: DependentRows, rate: float
) -> np.ndarray:
    """The logarithm of the density's kernel sum for a sample of the rows, each without its dependent rows.

    The density's own rows are those at the positions ``kept``. The weights that remain are scaled to sum to 1.
    """
    chosen = probes(rows.training, rate)
    begins, ends = chosen, chosen + 1
    if dependent.families is not None:  # Once a family stands together, one range of rows leaves them all out.
        ordered, families = np.sort(dependent.families), dependent.families[chosen]
        begins, ends = ordered.searchsorted(families, "left"), ordered.searchsorted(families, "right")
        places = np.argsort(np.argsort(dependent.families, kind="stable"))[kept]
        order = np.argsort(places)
        density, kept = replace(density, rows=density.rows[order], weights=density.weights[order]), places[order]
    excluded = kept.searchsorted(np.stack([begins - dependent.lag, ends + dependent.lag], axis=1))
    left = 1 - np.diff(np.concatenate([[0], density.weights.cumsum()])[excluded])[:, 0]
    excluded[left < 1e-9], left[left < 1e-9] = 0, 1  # Where no row would be left, none is left out.

    queries = table.as_if_unseen(chosen)
    size = density.rows_per_chunk(len(density.mean), rows.device != CPU)
    parts = [slice(start, start + size) for start in range(0, len(chosen), size)]
    logs = [density.sums(density.placed(queries[part], rows.device), True, excluded[part]) for part in parts]
    return by_weight(np.concatenate(logs) - np.log(left), table.weights[chosen])


def _by_rule(rule: str, table: TrainingSet, preparation: Preparation) -> float:
    """The bandwidth among the prepared rows. A categorical column counts as one, whatever its indicators."""
    columns, rows = math.prod(preparation.schema.row_shape), 1 / float(np.square(table.shares).sum())
    factor = (rows * (columns + 2) / 4 if rule == "silverman" else rows) ** (-1 / (columns + 4))
    bandwidth = math.sqrt(table.variance(tame=True) / columns) * (factor / 2 if rule == "auto" else factor)
    return bandwidth if bandwidth > 1e-150 else 1.0


def _in_own_units(bandwidth: float, table: TrainingSet, preparation: Preparation) -> tuple[float, float]:
    """``Density``'s ``log_volume`` and ``bandwidth``. Indicators are not continuous, so they add no volume."""
    scaling, encoding = preparation.linear, preparation.encoding
    numeric = slice(None) if encoding is None else np.arange(len(table.mean)) % encoding.width < len(encoding.numeric)
    if scaling.inverse_scale is None:
        return len(table.mean[numeric]) * math.log(math.sqrt(2 * math.pi) * bandwidth), bandwidth
    widths = bandwidth / scaling.inverse_scale[numeric]
    return float(np.log(math.sqrt(2 * math.pi) * widths).sum()), math.hypot(*widths) / math.sqrt(max(1, len(widths)))
