"""The steps of a preparation as differentiable torch modules, for ``explain``, ONNX and the GPU.

Each is built from the value whose work it does. A test holds the two together.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.data.rows import channel_axis
from fastsvdd.runtime.array_ops import LARGEST_OUT_OF_RANGE, LARGEST_SCALED, curve_parts
from fastsvdd.runtime.values import Value


class Constants(nn.Module):
    """A module whose buffers are a value's arrays, under the same names."""

    def __init__(self, value: Value) -> None:
        super().__init__()
        for field in fields(value):
            if isinstance(array := getattr(value, field.name), np.ndarray):
                self.register_buffer(field.name, torch.tensor(array))

    def __getattr__(self, name: str) -> Any:  # Only for its annotation: the buffers have no declarations.
        return super().__getattr__(name)


class EncodingModule(Constants):
    """``formula`` takes torch or NumPy, a float64 table and the encoding's arrays."""

    def __init__(self, encoding: Value, formula: Callable[..., Tensor]) -> None:
        super().__init__(encoding)
        self.formula = formula

    def forward(self, batch: Tensor) -> Tensor:
        axis = channel_axis(batch.dim())
        channels_last = batch.double().movedim(axis, -1)
        table = self.formula(torch, channels_last.flatten(0, -2), dict(self.named_buffers(remove_duplicate=False)))
        return table.reshape(*channels_last.shape[:-1], table.shape[1]).movedim(-1, axis)


def through_curves(values: Tensor, curves: Tensor) -> Tensor:
    base, tail_gain, low_rate, high_rate, knots, slopes = curve_parts(curves)
    below, above = ((knots[0] - values) * low_rate).relu(), ((values - knots[-1]) * high_rate).relu()
    result = base + tail_gain * ((above + 1).log() - (below + 1).log())
    if not len(slopes):
        return result
    return result + ((values[:, None] - knots[:-1]).relu().minimum(knots[1:] - knots[:-1]) * slopes).sum(1)


class LinearModule(Constants):
    def forward(self, rows: Tensor, clipped: bool = False) -> tuple[Tensor, None]:
        rows = rows.flatten(1)
        return (rows.double() - self.mean) * self.inverse_scale if hasattr(self, "mean") else rows, None


class TableModule(Constants):
    def forward(self, rows: Tensor, clipped: bool = False) -> tuple[Tensor, Tensor]:
        rows = rows.double().clamp(self.clip_low, self.clip_high) if clipped else rows.double()
        scaled = ((rows - self.mean) * self.inverse_scale).clamp(-LARGEST_OUT_OF_RANGE, LARGEST_OUT_OF_RANGE)
        # Dividing, where a clamp would do, leaves the column a gradient for `explain`.
        scaled = (scaled / (scaled.detach().abs() / LARGEST_SCALED).clamp(min=1)).float().index_select(1, self.order)
        if len(self.ranked):
            scaled = torch.cat([scaled, through_curves(scaled.index_select(1, self.ranked), self.curves)], dim=1)
        return scaled, self.out_of_range(rows)

    def out_of_range(self, rows: Tensor) -> Tensor:
        beyond = (torch.maximum(self.low - rows, rows - self.high) * self.inverse_unit).clamp(0, LARGEST_OUT_OF_RANGE)
        return (torch.linalg.vector_norm(beyond, dim=1) + 1).log()


class PreparationModule(nn.Module):
    def __init__(self, preparation: Any) -> None:
        super().__init__()
        self.encoding = nn.Identity() if preparation.encoding is None else preparation.encoding.module()
        self.scaling, self.shown = preparation.scaling.module(), preparation.shown

    def forward(self, rows: Tensor, clipped: bool = False) -> tuple[Tensor, Tensor | None]:
        return self.scale(self.encoding(rows), clipped)

    def scale(self, encoded: Tensor, clipped: bool = False) -> tuple[Tensor, Tensor | None]:
        scaled, out_of_range = self.scaling(encoded, clipped)
        return scaled if self.shown is None else scaled.narrow(channel_axis(scaled.dim()), 0, self.shown), out_of_range
