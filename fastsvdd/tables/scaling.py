"""Standardises a table's columns, and measures how far a row lies outside their training range."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows
from fastsvdd.ops import native

LARGEST_SCALED: float = native.module.largest_scaled
_LARGEST_EXCESS: float = native.module.largest_excess
_FIELDS = ("mean", "inverse_scale", "low", "high", "inverse_unit", "clip_low", "clip_high")


class TableScaling(torch.nn.Module):
    """Float64 vectors with a value for each column. csrc/core/table_scaling.h is the native form of ``forward``.

    ``mean``, ``inverse_scale``
        Standardise a column. A constant column's inverse scale is 0.
    ``low``, ``high``, ``inverse_unit``
        The training range widened by itself on each side, and the unit in which to measure an excess over it.
    ``clip_low``, ``clip_high``
        Where training values are cut off, so that one wild value cannot hide the column's real spread.
    """

    mean: Tensor
    inverse_scale: Tensor
    low: Tensor
    high: Tensor
    inverse_unit: Tensor
    clip_low: Tensor
    clip_high: Tensor

    def __init__(self, columns: int, vectors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in _FIELDS:
            native.address(vectors[name], f"The scaling's {name}", torch.float64, (columns,))
            self.register_buffer(name, vectors[name])

    @classmethod
    def learn(cls, rows: Rows, standardize: bool, fitting: Fitting) -> "TableScaling":
        """The scaling of all of the group's rows."""
        sample = fitting.pooled_sample(rows, min(8192, max(1024, (1 << 21) // rows.width)))
        clip_low, middle, clip_high = _clip_bounds(sample)
        mean, deviation, least, most = _clipped_moments(rows, clip_low, middle, clip_high, fitting)
        if not (deviation < 1e150).all():
            raise ValueError("X's values are too large to standardise: their squares overflow. Scale them down.")

        spread = most - least
        constant = (spread <= 2.0**-50 * mean.abs()) | (deviation == 0)  # Within float64's rounding.
        margin = torch.where(constant, _rounding_slack(mean), spread)
        usual_spread = float(spread[~constant].median()) if not constant.all() else 1.0
        constant_unit = torch.where(mean != 0, mean.abs(), usual_spread).clamp(1e-150, 1) / 2
        vectors = {
            "mean": mean if standardize else torch.zeros_like(mean),
            "inverse_scale": torch.where(constant, 0, 1 / deviation) if standardize else torch.ones_like(mean),
            "low": least - margin,
            "high": most + margin,
            "inverse_unit": 1 / torch.where(constant, constant_unit, spread),
            "clip_low": clip_low,
            "clip_high": clip_high,
        }
        return cls(rows.width, vectors)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled rows in float32, and in float64 each row's log(1 + its distance outside the widened range)."""
        rows = rows.double()
        scaled = ((rows - self.mean) * self.inverse_scale).clamp(-_LARGEST_EXCESS, _LARGEST_EXCESS)
        # Dividing, where a clamp would do, leaves the column a gradient for `explain`.
        scaled = scaled / (scaled.detach().abs() / LARGEST_SCALED).clamp(min=1)
        return scaled.float(), self.excess(rows)

    def excess(self, rows: Tensor) -> Tensor:
        beyond = (torch.maximum(self.low - rows, rows - self.high) * self.inverse_unit).clamp(0, _LARGEST_EXCESS)
        return (torch.linalg.vector_norm(beyond, dim=1) + 1).log()

    def clip(self, rows: Tensor) -> Tensor:
        return rows.double().clamp(self.clip_low, self.clip_high)

    def stop_clipping(self) -> None:
        self.clip_low.fill_(-torch.inf)
        self.clip_high.fill_(torch.inf)

    def for_training(self, rows: Tensor) -> Tensor:
        """The rows clipped and scaled, in float32."""
        scaled = self.clip(rows).sub_(self.mean).mul_(self.inverse_scale)
        return scaled.clamp_(-LARGEST_SCALED, LARGEST_SCALED).float()

    def native_form(self) -> Tensor:
        """The 5×d matrix that the native code takes."""
        return torch.stack([getattr(self, name) for name in _FIELDS[:5]])


def excess_gain(distances: np.ndarray) -> float:
    """The factor that lets a clear excess raise an alarm by itself, given normal rows' squared distances without it.

    A row one unit out gets the squared coordinate (2 log 2)² ≈ 2 times the distance that only 1% of those rows pass.
    """
    return 2 * math.sqrt(max(float(np.quantile(distances, 0.99, method="lower")), 1e-6))


def _clip_bounds(sample: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """The 1st to 99th percentile widened by that range on each side (no bounds if it is zero), and the median."""
    ordered = np.sort(np.ascontiguousarray(sample.T))
    count = len(sample)
    tail = math.ceil(0.01 * (count - 1)) if count >= 20 else 0
    low, middle, high = torch.from_numpy(ordered[:, [tail, count // 2, count - 1 - tail]].T.copy()).double()
    spread = torch.where(high > low, high - low, torch.inf)
    return low - spread, middle, high + spread


def _clipped_moments(
    rows: Rows, low: Tensor, middle: Tensor, high: Tensor, fitting: Fitting
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean, standard deviation, minimum and maximum. Sums are about ``middle``, so that they do not cancel."""
    low, origin, high = (vector.to(fitting.device) for vector in (low, middle, high))
    sums = origin.new_zeros(2, rows.width)
    least, most = origin.clone(), origin.clone()
    for chunk in rows.chunks(max(1, (1 << (25 if origin.is_cuda else 17)) // rows.width)):
        values = rows.tensor(chunk, fitting.device).double().clamp(low, high)
        least, most = torch.minimum(least, values.amin(0)), torch.maximum(most, values.amax(0))
        sums[0] += values.sub_(origin).sum(0)
        sums[1] += values.square_().sum(0)
    shards = fitting.group.gather((len(rows), sums.cpu(), least.cpu(), most.cpu()))
    counts, all_sums, leasts, mosts = zip(*shards, strict=True)
    shift, square = torch.stack(all_sums).sum(0) / sum(counts)
    deviation = (square - shift**2).clamp(min=0).sqrt()
    return middle + shift, deviation, torch.stack(leasts).amin(0), torch.stack(mosts).amax(0)


def _rounding_slack(value: Tensor) -> Tensor:
    """How far a constant may seem to move by passing through float32. A whole number moves by a known amount."""
    moved = (value - value.float()).abs().nan_to_num(posinf=0)
    return torch.where(value == value.round(), moved, value.abs() * 2.0**-23)
