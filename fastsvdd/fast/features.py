"""Random hidden features for tables, sequences and images. Each takes scaled rows, and none is trained."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.tables.channels import log_roughness

_BIAS = 0.33


class Features(nn.Module):
    """A map from scaled rows to a float32 matrix. Built from sizes alone, it has the shapes of its saved state."""

    ridge: float  # That suits it.
    width: int

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        """Chooses the weights, for rows like these."""


class TableFeatures(Features):
    """ReLU(⟨x, a⟩ + b) for random unit directions a. Half of the units see skewed columns on a logarithmic scale.

    On a linear scale, an amount with a heavy tail is never unusually small. A row of ``copies`` is (column, origin,
    1/unit), and makes the input sign(t) log(1 + |t|), where t is the column's distance from the origin in that unit.
    ``weight`` has a column for each input, each copy and a constant 1.
    """

    ridge = 1e-4
    copies: Tensor
    weight: Tensor

    def __init__(self, columns: int, width: int, copies: int = 0) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("copies", torch.empty(copies, 3, dtype=torch.float32))
        self.register_buffer("weight", torch.empty(width, columns + copies + 1, dtype=torch.float32))

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        ranks = [round(share * (len(sample) - 1)) for share in (0.01, 0.25, 0.5, 0.99)]
        low, quarter, middle, high = torch.from_numpy(np.sort(sample.numpy().T.copy())[:, ranks].T.copy())
        skewed = torch.nonzero((high - middle > 4 * (middle - low)) & (middle > low))[:, 0]
        unit = torch.maximum(0.03 * (quarter - low), 2e-5 * (high - low))
        self.copies = torch.stack([skewed.float(), low[skewed], 1 / unit[skewed].clamp(min=1e-20)], dim=1)
        logarithms = self._logarithms(sample)
        mean = logarithms.mean(0)
        deviation = (logarithms - mean).square().mean(0).sqrt().clamp(min=1e-3)

        drawn = torch.randn(self.width, sample.shape[1] + 1, generator=generator, dtype=torch.float32)
        directions, bias = functional.normalize(drawn[:, 1:]), _BIAS * drawn[:, :1]
        on_copies = directions[:, skewed] / deviation
        on_copies[: self.width // 2] = 0
        directions[self.width // 2 :, skewed] = 0
        self.weight = torch.cat([directions, on_copies, bias - on_copies @ mean[:, None]], dim=1)

    def forward(self, rows: Tensor) -> Tensor:
        inputs = torch.cat([rows, self._logarithms(rows), torch.ones_like(rows[:, :1])], dim=1)
        return (inputs @ self.weight.T).relu_()

    def _logarithms(self, rows: Tensor) -> Tensor:
        if not len(self.copies):
            return rows[:, :0]
        offsets = (rows.index_select(1, self.copies[:, 0].long()) - self.copies[:, 1]) * self.copies[:, 2]
        return offsets.sign() * (offsets.abs() + 1).log()


class SequenceFeatures(Features):
    """A window's values as one row of a table, and each channel's roughness, which a stuck sensor loses."""

    ridge = TableFeatures.ridge

    def __init__(self, steps: int, channels: int, width: int) -> None:
        super().__init__()
        self.width, self.units = width + channels, TableFeatures(steps * channels, width)

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        self.units.draw(torch.zeros_like(sample[:1]).flatten(1), generator)

    def forward(self, windows: Tensor) -> Tensor:
        return torch.cat([self.units(windows.flatten(1)), log_roughness(windows)], dim=1)


class ImageFeatures(Features):
    """How strongly smooth random filters respond in each cell of a 4×4 grid.

    The filters sum to 0, and the responses' roots are scaled to unit length, so that they describe shape and texture
    alone. Contrast and each channel's brightness follow as features of their own.
    """

    ridge = 0.1
    filters: Tensor

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        channels, *sides = shape
        self.shrink = tuple(math.ceil(side / 64) for side in sides)
        sides = [side // shrink for side, shrink in zip(sides, self.shrink, strict=True)]
        kernel = [min(5, side) for side in sides]
        sides = [side - size + 1 for side, size in zip(sides, kernel, strict=True)]
        grid = [min(4, side) for side in sides]
        self.stride = tuple(side // cells for side, cells in zip(sides, grid, strict=True))
        self.cell = tuple(side - (cells - 1) * step for side, cells, step in zip(sides, grid, self.stride, strict=True))
        count = math.ceil(width / math.prod(grid))
        self.width = count * math.prod(grid) + channels + 1
        self.register_buffer("filters", torch.empty(count, channels, *kernel, dtype=torch.float32))

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        noise = torch.randn(self.filters.shape, generator=generator, dtype=torch.float32)
        smooth = functional.avg_pool2d(functional.pad(noise, (1, 1, 1, 1)), 3, stride=1).flatten(1)
        self.filters = functional.normalize(smooth - smooth.mean(1, keepdim=True)).view(noise.shape)

    def forward(self, images: Tensor) -> Tensor:
        small = images if self.shrink == (1, 1) else functional.avg_pool2d(images, self.shrink)
        responses = functional.conv2d(small, self.filters.to(memory_format=torch.channels_last)).relu_()
        energies = functional.avg_pool2d(responses, self.cell, self.stride).flatten(1) + 1e-3
        total = energies.sum(1, keepdim=True)
        return torch.cat([(energies / total).sqrt(), 0.2 * total.log(), 0.1 * small.mean((2, 3))], dim=1)


def built_in(row_shape: tuple[int, ...], width: int, copies: int = 0) -> Features:
    if len(row_shape) == 1:
        return TableFeatures(row_shape[0], width, copies)
    return (
        SequenceFeatures(row_shape[0], row_shape[1], width) if len(row_shape) == 2 else ImageFeatures(row_shape, width)
    )
