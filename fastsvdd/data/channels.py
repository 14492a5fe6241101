"""Scales images and sequences for a network. Each channel is treated as a table's column is."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.data.rows import ArrayRows, as_table, as_tensor, channel_axis
from fastsvdd.data.scaling import ROUNDING, TableScaling, measure, require_float32_to_hold
from fastsvdd.data.training import Training
from fastsvdd.nn.features import log_roughness
from fastsvdd.runtime.array_ops import LARGEST_SCALED
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.values import Value

_MOST_POSITIONS = 1 << 16  # Pixels or time steps behind a channel's mean and deviation.
_LEAST_ROUGHNESS_RANGE = 0.5  # Of its logarithm, for a channel that is always equally rough, as a constant is.


@dataclass(frozen=True, eq=False)
class ChannelScaling(Value):
    """``values`` standardises each channel, and knows the range of its extremes.

    For sequences, ``roughness`` knows the range of each channel's ``log_roughness``. A sensor that is stuck at a normal
    level is in range everywhere else.

    With ``contrast``, each image first loses its own mean and mean absolute deviation, as in the paper, and the
    training images then span [0, 1].
    """

    values: TableScaling
    contrast: bool
    roughness: TableScaling | None = None

    @classmethod
    def learn(
        cls, training: Training, sample: np.ndarray, indicators: int, standardize: bool | str
    ) -> "ChannelScaling":
        batch, numeric = as_tensor(sample), sample.shape[channel_axis(sample.ndim)] - indicators
        # The range comes from each row's extremes, so that spikes which are rare in time but normal are inside it.
        extremes = measure(torch.cat(_extremes(batch))[:, :numeric].numpy())
        if not standardize:
            require_float32_to_hold(extremes)
        values = TableScaling.of(extremes, indicators, standardize=False)
        mean, inverse_scale = values.mean.copy(), values.inverse_scale.copy()
        if standardize == "contrast":
            least, most = _contrast_range(training)
            mean[:], inverse_scale[:] = least, 1 / (most - least) if most > least else 0
        elif standardize:
            table = ArrayRows(as_table(sample)[:, :numeric])
            chosen = table.sample(_MOST_POSITIONS, training.shared_generator())
            clipped = table.host(chosen).clip(extremes.clip_low, extremes.clip_high)
            mean[:numeric], deviations = clipped.mean(axis=0), clipped.std(axis=0)
            inverse_scale[:numeric] = 1 / np.where(deviations > ROUNDING * np.abs(mean[:numeric]), deviations, np.inf)
        scaling = cls(replace(values, mean=mean, inverse_scale=inverse_scale), standardize == "contrast")
        if sample.ndim != 3:
            return scaling
        rough = measure(log_roughness(scaling.module()(batch, clipped=True)[0])[:, :numeric].numpy())
        extra = (_LEAST_ROUGHNESS_RANGE - rough.unit).clip(0)
        rough = rough._replace(low=rough.low - extra, high=rough.high + extra, unit=rough.unit + extra)
        roughness = TableScaling.of(rough, indicators)
        # The roughness of indicator channels is not range-checked.
        roughness.low[numeric:], roughness.high[numeric:] = -np.inf, np.inf
        return replace(scaling, roughness=roughness)

    def with_colours_alike(self) -> "ChannelScaling":
        """Gives red, green and blue one mean and one scale, so that grey stays grey."""
        mean, inverse_scale = self.values.mean.copy(), self.values.inverse_scale.copy()
        mean[:3], inverse_scale[:3] = mean[:3].mean(), np.median(inverse_scale[:3])
        return replace(self, values=replace(self.values, mean=mean, inverse_scale=inverse_scale))

    def widened(self, rows: np.ndarray, numeric: int) -> "ChannelScaling":
        """This scaling, with ranges that also hold all but the wildest rows in the first ``numeric`` channels."""
        values = self.values.widened(torch.cat(_extremes(as_tensor(rows))).numpy(), numeric)
        if self.roughness is None:
            return replace(self, values=values)
        rough = log_roughness(as_tensor(self.prepare(rows)[0])).numpy()
        return replace(self, values=values, roughness=self.roughness.widened(rough, numeric))

    def prepare(self, rows: np.ndarray, clipped: bool = False) -> tuple[np.ndarray, np.ndarray]:
        scaled, out_of_range = self.module_on(CPU)(as_tensor(rows), clipped)
        return scaled.numpy(), out_of_range.numpy()

    def module(self) -> "ChannelModule":
        return ChannelModule(self)


class ChannelModule(nn.Module):
    def __init__(self, scaling: ChannelScaling) -> None:
        super().__init__()
        self.values, self.contrast = scaling.values.module(), scaling.contrast
        self.roughness = None if scaling.roughness is None else scaling.roughness.module()

    def forward(self, rows: Tensor, clipped: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the scaled rows in float32, and how far each is out of range (0 if clipped for training)."""
        if clipped:
            rows = rows.clamp(_along_channels(self.values.clip_low, rows), _along_channels(self.values.clip_high, rows))
            return self._scaled(rows), rows.new_zeros(len(rows), dtype=torch.float64)
        scaled, (least, most) = self._scaled(rows), _extremes(rows)
        out_of_range = torch.maximum(self.values.out_of_range(least), self.values.out_of_range(most))
        if self.roughness is not None:
            out_of_range = out_of_range + self.roughness.out_of_range(log_roughness(scaled))
        return scaled, out_of_range

    def stuck(self, sequences: Tensor) -> Tensor:
        """For each sequence and channel, whether it is far smoother than any in training."""
        assert self.roughness is not None
        return log_roughness(self._scaled(sequences)) < self.roughness.low

    def _scaled(self, rows: Tensor) -> Tensor:
        rows = _without_contrast(rows) if self.contrast else rows
        mean, factor = _along_channels(self.values.mean, rows), _along_channels(self.values.inverse_scale, rows)
        return ((rows - mean) * factor).clamp(-LARGEST_SCALED, LARGEST_SCALED).float()


def _extremes(rows: Tensor) -> tuple[Tensor, Tensor]:
    positions = (1,) if rows.dim() == 3 else (2, 3)
    return rows.amin(positions), rows.amax(positions)


def _along_channels(vector: Tensor, rows: Tensor) -> Tensor:
    return (vector if rows.dim() == 3 else vector[:, None, None]).to(rows.dtype)


def _without_contrast(images: Tensor) -> Tensor:
    images = images.clamp(-LARGEST_SCALED, LARGEST_SCALED).float()
    images = images - images.mean((1, 2, 3), keepdim=True)
    return images / images.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-6)


def _contrast_range(training: Training) -> tuple[float, float]:
    rows = training.rows
    ends = [_without_contrast(rows.tensor(chunk, rows.device)).aminmax() for chunk in rows.chunks()]
    everyones = training.ranks.join(np.array([float(end) for pair in ends for end in pair]))
    return everyones.min(), everyones.max()
