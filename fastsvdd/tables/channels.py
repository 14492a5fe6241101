"""Scales images and sequences. Each channel is treated as a table's column is."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.distributed import Group
from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import ArrayRows, Rows, as_table, as_tensor, channel_axis
from fastsvdd.ops.native import CPU
from fastsvdd.tables.scaling import LARGEST_SCALED, TableScaling

_MOST_POSITIONS = 1 << 16  # Pixels or time steps behind a channel's mean and deviation.


class ChannelScaling(nn.Module):
    """``values`` standardises each channel, and knows the range of its extremes.

    For sequences, ``roughness`` does the same for each channel's ``log_roughness``. A sensor that is stuck at a
    normal level is in range everywhere else.

    With ``contrast``, each image first loses its own mean and mean absolute deviation, as in the paper, and the
    training images then span [0, 1].
    """

    def __init__(self, values: TableScaling, roughness: TableScaling | None, contrast: bool) -> None:
        super().__init__()
        self.values, self.roughness, self.contrast = values, roughness, contrast

    @classmethod
    def learn(cls, rows: Rows, sample: np.ndarray, standardize: bool | str, fitting: Fitting) -> "ChannelScaling":
        alone = Fitting(Group(), CPU, fitting.seed, len(sample))  # Every member has the same sample.

        def scaling_of(table: Tensor, standardize: bool = True) -> TableScaling:
            return TableScaling.learn(ArrayRows(table.numpy()), standardize, alone)

        batch = as_tensor(sample)
        # The range comes from each row's extremes, so that spikes which are rare in time but normal are inside it.
        scaling = cls(scaling_of(torch.cat(_extremes(batch)), False), None, standardize == "contrast")
        if scaling.contrast:
            least, most = _contrast_range(rows, fitting)
            scaling.values.mean.fill_(least)
            scaling.values.inverse_scale.fill_(1 / (most - least) if most > least else 0)
        elif standardize:
            table = ArrayRows(as_table(scaling.clip(batch).numpy()))
            deviations, means = torch.std_mean(
                table.tensor(table.sample(_MOST_POSITIONS, alone.rng)).double(), 0, False
            )
            scaling.values.mean.copy_(means)
            scaling.values.inverse_scale.copy_(torch.where(deviations > 2.0**-50 * means.abs(), 1 / deviations, 0))
        if batch.dim() == 3:
            scaling.roughness = scaling_of(log_roughness(scaling.for_training(batch)))
        return scaling

    @classmethod
    def restore(
        cls, row_shape: tuple[int, ...], state: Mapping[str, Tensor], standardize: bool | str
    ) -> "ChannelScaling":
        def part(name: str) -> TableScaling:
            vectors = {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(name)}
            return TableScaling(row_shape[channel_axis(len(row_shape) + 1) - 1], vectors)

        return cls(part("values"), part("roughness") if len(row_shape) == 2 else None, standardize == "contrast")

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled rows in float32, and in float64 how far each lies outside the training range."""
        scaled = self._scaled(rows)
        least, most = _extremes(rows)
        excess = torch.maximum(self.values.excess(least), self.values.excess(most))
        if self.roughness is not None:
            excess = excess + self.roughness.excess(log_roughness(scaled))
        return scaled, excess

    def stuck(self, sequences: Tensor) -> Tensor:
        """For each sequence and channel, whether it is far smoother than any in training."""
        assert self.roughness is not None
        return log_roughness(self._scaled(sequences)) < self.roughness.low

    def clip(self, rows: Tensor) -> Tensor:
        return rows.clamp(_along_channels(self.values.clip_low, rows), _along_channels(self.values.clip_high, rows))

    def keep_colours(self) -> None:
        """Gives all channels one mean and one scale, so that grey stays grey."""
        self.values.mean.fill_(float(self.values.mean.mean()))
        self.values.inverse_scale.fill_(float(self.values.inverse_scale.median()))

    def stop_clipping(self) -> None:
        self.values.stop_clipping()

    def for_training(self, rows: Tensor) -> Tensor:
        return self._scaled(self.clip(rows))

    def _scaled(self, rows: Tensor) -> Tensor:
        rows = _without_contrast(rows) if self.contrast else rows
        mean, inverse_scale = (
            _along_channels(vector, rows) for vector in (self.values.mean, self.values.inverse_scale)
        )
        return ((rows - mean) * inverse_scale).clamp(-LARGEST_SCALED, LARGEST_SCALED).float()


def log_roughness(sequences: Tensor) -> Tensor:
    """The logarithm of the spread of each channel's first differences. Two steps are too few to have one."""
    if sequences.shape[1] < 3:
        return torch.zeros_like(sequences[:, 0])
    steps = sequences[:, 1:] - sequences[:, :-1]
    return ((steps - steps.mean(1, keepdim=True)).square().mean(1) + 1e-12).log() / 2


def _extremes(rows: Tensor) -> tuple[Tensor, Tensor]:
    positions = (1,) if rows.dim() == 3 else (2, 3)
    return rows.amin(positions), rows.amax(positions)


def _along_channels(vector: Tensor, rows: Tensor) -> Tensor:
    return (vector if rows.dim() == 3 else vector[:, None, None]).to(rows.dtype)


def _without_contrast(images: Tensor) -> Tensor:
    images = images.clamp(-LARGEST_SCALED, LARGEST_SCALED).float()
    images = images - images.mean((1, 2, 3), keepdim=True)
    return images / images.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-6)


def _contrast_range(rows: Rows, fitting: Fitting) -> tuple[float, float]:
    ends = [float(end) for chunk in rows.chunks() for end in _without_contrast(rows.tensor(chunk)).aminmax()]
    ends = [end for shard in fitting.group.gather(ends) for end in shard]
    return min(ends), max(ends)
