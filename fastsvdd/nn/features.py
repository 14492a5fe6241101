"""Hidden features that are never trained: random ones for tables, sequences and images, and a backbone's outputs."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.nn.layers import BranchedNetwork, BuiltInNetwork, Rescaling, trained_branch
from fastsvdd.ops.scatter import inverse_cholesky, mean_and_scatter, relu_features
from fastsvdd.runtime.array_ops import Centers, DenseScorer, fingerprints, product
from fastsvdd.runtime.torch_settings import outputs_of, private_copy

_BIAS = 0.33  # The deviation of a unit's bias, beside the deviation of 1 of its input.
_COLUMNS_SEEN = (1, 2, 3)  # By three units in four. The fourth sees every column.
_COLUMNS_PER_PICK = 8  # Those numbers are multiplied by one for every so many columns of the table,
# or few units would see both sides of a relation among many columns.
_WIDEST_FOR_FEW = 128  # With more columns than this, every unit sees them all.
_UNITS_TO_SPARE = 16  # For each column. With fewer, a fault in one column shows best if kinks lie near the mean.
_LEAST_BIAS = 0.2  # Where there are units to spare. More of them are then 0, and scoring is a tenth quicker.
_PLACES = 256  # The rows among which a kink is placed.
_ROWS_PER_SEED = 8  # Of k-means. With twice as many, tables of words fall behind their nearest neighbours.
_FEWER, _WORTHWHILE = 16, 1.03  # That fraction of the centres will do, unless it leaves so many times the variance.
_LEVELS = 64  # Rows are copies if they agree to one part in so many of each column's range.
_FEWEST_AVERAGED = 4  # For a kink or a cluster's centre, so that a model file gives no row away.


class Features(nn.Module):
    """A map from scaled rows to a float32 matrix. Built from sizes alone, it has the shapes of its saved state."""

    width: int
    units_asked: int | None = None  # `FastSVDD`'s width, from which `built_in` makes the same features again.
    most_rows = sys.maxsize  # In one call, for features whose intermediate results are far larger than the rows.

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        """Chooses the weights, for rows like these."""


class TableFeatures(Features):
    """ReLU(⟨x, a⟩ + b) for random directions a. ``weight`` has a column for each input, and one for b.

    The last ``copies`` inputs are the first ones again, as ranks. Half of the units see those in their place.
    """

    weight: Tensor

    def __init__(self, inputs: int, width: int, copies: int = 0) -> None:
        super().__init__()
        self.width, self.copies = width, copies
        self.register_buffer("weight", torch.empty(width, inputs + 1, dtype=torch.float32))

    @classmethod
    def of(cls, weight: np.ndarray) -> Self:
        """The units that have these weights."""
        units = cls(weight.shape[1] - 1, len(weight))
        units.weight = torch.from_numpy(weight)
        return units

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        """Most units see a few columns, and so notice a fault in those however many others there are."""
        columns, rows = sample.shape[1] - self.copies, sample.numpy(force=True)
        mean, variance = rows.mean(axis=0), rows[:, :columns].var(axis=0)
        rng = np.random.default_rng(generator.initial_seed())
        directions = torch.randn(self.width, columns, generator=generator, dtype=torch.float32).numpy()
        numbers = np.arange(self.width)
        # A column's chance to be chosen falls fast with its variance, so a rare category's indicator hardly ever is.
        chances = np.square(variance.clip(1e-6, 1), dtype=float).cumsum()
        if chances[-1] <= _WIDEST_FOR_FEW:
            seen = np.resize([*_COLUMNS_SEEN, 0], self.width) * math.ceil(chances[-1] / _COLUMNS_PER_PICK)
            units, is_seen = numbers.repeat(seen), (seen == 0)[:, None].repeat(columns, axis=1)
            is_seen[units, chances.searchsorted(rng.uniform(0, chances[-1], len(units)))] = True
            directions *= is_seen
        directions /= np.sqrt(np.einsum("ij,ij->i", directions, directions)).clip(1e-12)[:, None]
        directions /= math.sqrt(np.einsum("ij,ij,j->", directions, directions, variance, dtype=float) / self.width) or 1

        weight = np.pad(directions, ((0, 0), (0, self.copies + 1)))
        ranked = weight[self.width // 2 :]
        ranked[:, columns:-1], ranked[:, : self.copies] = ranked[:, : self.copies].copy(), 0
        at_mean = np.einsum("ij,j->i", weight[:, :-1], mean)
        biases = _BIAS * rng.normal(size=self.width)
        if self.width >= _UNITS_TO_SPARE * columns:
            biases += np.copysign(_LEAST_BIAS, biases)
        weight[:, -1] = biases - at_mean
        if len(rows) >= 2 * _FEWEST_AVERAGED:  # A quarter of the kinks follow the rows, wherever those are dense.
            chosen = np.flatnonzero(numbers // 4 % 4 == 0)
            places = torch.from_numpy(rows[:: -(-len(rows) // _PLACES)])
            along = np.sort((torch.from_numpy(weight[chosen, :-1]) @ places.T).numpy())
            neighbours = rng.integers(len(places) - _FEWEST_AVERAGED + 1, size=(len(chosen), 1)) + np.arange(
                _FEWEST_AVERAGED
            )
            weight[chosen, -1] = -np.take_along_axis(along, neighbours, axis=1).mean(axis=1)

        # Scoring pays only for the units that are not 0, and most for the first. A unit that is turned round keeps its
        # kink, and changes by a linear function. So all face away from the mean, except enough to span those.
        offsets = (weight[:, -1] + at_mean).round(1)  # Coarse, so that the rows' last bits decide nothing.
        faces_away = numbers < max(self.width - 2 * columns, self.width // 2)
        signs = np.where((offsets > 0) == faces_away, -1, 1).astype(np.float32)
        self.weight = torch.from_numpy(
            (weight * signs[:, None])[np.lexsort((offsets * signs, numbers >= self.width // 2))]
        )

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addmm(self.weight[:, -1], rows, self.weight[:, :-1].T).relu_()

    def packed(self) -> Callable[[Tensor], Tensor]:
        """The same map in native code, for many calls on the CPU."""
        return partial(relu_features, units=self.weight)


class ClusterFeatures(TableFeatures):
    """For a wide table: a linear map of the row, less the nearest of many cluster ``centers``.

    Embeddings lie in many small clusters, and a few hundred random units in so many dimensions see only their outline.
    """

    sizes: tuple[int, ...] = _ROWS_PER_SEED, _ROWS_PER_SEED * _FEWER  # Of the clusters. `drawn` keeps one of them.
    evenness: float  # The geometric mean of the variances along the principal axes, over their mean.
    freedom: int  # The number of different rows, less one for each centre.

    def __init__(self, weight: np.ndarray, centers: np.ndarray) -> None:
        super().__init__(0, len(weight))
        self.weight, self.centers = torch.from_numpy(weight), nn.Buffer(torch.from_numpy(centers))

    @classmethod
    def drawn(
        cls, sample: Tensor, width: int, rescale: bool, seed: int, groups: np.ndarray | None = None, like: Any = None
    ) -> Self:
        """The map keeps up to ``width`` columns as they are, and otherwise projects them at random.

        To ``rescale`` is to divide each column by the root of its fourth moment. A column that is set in a share p of
        the rows then jumps by p^(−1/4), where standardised it would jump by p^(−1/2) and drown the others.

        A refit passes the first fit's features as ``like``, and gets clusters of the same size.
        """
        count, columns = sample.shape
        # As if one more row lay two deviations out, for a column that is constant here.
        scales = (sample.square().square_().mean(0) + 2**4 / count) ** 0.25 if rescale else 1
        weight = (
            functional.pad(_projection(columns, width := min(width, columns), seed) / scales, (0, 1))
            .contiguous()
            .numpy()
        )
        points, choices, variance = distinct_points(sample, weight, groups), [], 0.0
        for rows_per_seed in getattr(like, "sizes", cls.sizes):
            units = cls(weight, centers := k_means(points, seed, rows_per_seed))
            offsets = torch.from_numpy(points - centers[Centers(centers).nearest(points)[1]])
            units.sizes, units.freedom = (rows_per_seed,), max(1, len(points) - len(centers))
            covariance = torch.from_numpy(mean_and_scatter([(offsets, np.ones(len(points)))], width)[2]) / units.freedom
            variance = variance or float(covariance.diagonal().mean()) or 1
            whitening = inverse_cholesky(covariance / variance, 0.01, torch.float32)
            units.evenness = float((-2 * whitening.diagonal().log().mean()).exp())
            choices.append(units)
        many, few = choices[0], choices[-1]
        # Rows that vary along a few directions need no small clusters, because whitening describes them as well.
        return many if few.evenness > _WORTHWHILE * many.evenness else few

    def forward(self, rows: Tensor) -> Tensor:
        return from_nearest(rows @ self.weight[:, :-1].T, self.centers)

    def packed(self) -> Callable[[Tensor], Tensor]:
        scorer = DenseScorer(0, [self.weight.numpy()], 0, self.centers.numpy(), 0)
        return lambda rows: torch.from_numpy(scorer.outputs(rows.numpy()))


@lru_cache(1)  # The refits that calibrate a model all ask for the same one.
def _projection(columns: int, width: int, seed: int) -> Any:
    """So many orthonormal rows."""
    if columns == width:
        return torch.eye(columns, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    return torch.linalg.qr(torch.randn(columns, width, generator=generator, dtype=torch.float32)).Q.T


def distinct_points(rows: Tensor, weight: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """The linear map of the rows without their copies, which must not make a centre of their own.

    Copies differ in their last bits if a network made them. With ``groups``, a row is also taken for a copy if the
    nearest earlier one is of its own group.
    """
    coarse = (rows * (_LEVELS / (rows.amax(0) - rows.amin(0)))).nan_to_num_().round_()
    kept = np.sort(np.unique(fingerprints(coarse.numpy()), return_index=True)[1])
    points = product(rows.numpy(), weight[:, :-1])
    if groups is not None:
        nearest = Centers(points).nearest(points[kept], kept[:, None] + [0, len(rows)])[1]
        kept = kept[(groups[nearest] != groups[kept]) | (nearest < 0)]
    return points[kept]


def k_means(points: np.ndarray, seed: int, rows_per_seed: int = _ROWS_PER_SEED) -> np.ndarray:
    """Cluster centres, of which each is the mean of several points."""
    centred = torch.from_numpy(points - (middle := points.mean(0)))
    # By distance, the few seeds near the middle would take most rows. At one length, they compete by angle.
    centers = functional.normalize(centred[np.random.default_rng(seed).permutation(len(points))[::rows_per_seed]])
    for _ in range(2):  # More rounds find no more anomalies.
        nearest = torch.from_numpy(Centers(centers.numpy()).nearest(centred.numpy())[1])
        sizes, sums = nearest.bincount(minlength=len(centers)), centers.zero_().index_add_(0, nearest, centred)
        centers = (sums / sizes[:, None])[sizes >= min(_FEWEST_AVERAGED, len(points))]
    return centers.numpy() + middle


def from_nearest(points: Tensor, centers: Tensor) -> Tensor:
    """Each point less its nearest centre."""
    middle = centers.mean(0)  # Far from the origin, the products would cancel.
    spread = centers - middle
    return points - centers[(spread.square().sum(1) / 2 - (points - middle) @ spread.T).argmin(1)]


class SequenceFeatures(Features):
    """A window's values as one row of a table, and each channel's roughness, which a stuck sensor loses."""

    def __init__(self, steps: int, channels: int, width: int) -> None:
        super().__init__()
        self.width, self.units = width + channels, TableFeatures(steps * channels, width)

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        drawn = torch.randn(self.units.weight.shape, generator=generator, dtype=torch.float32)
        self.units.weight = torch.cat([functional.normalize(drawn[:, 1:]), _BIAS * drawn[:, :1]], dim=1)

    def forward(self, windows: Tensor) -> Tensor:
        return torch.cat([self.units(windows.flatten(1)), log_roughness(windows)], dim=1)


class ImageFeatures(Features):
    """How strongly smooth random filters respond in each cell of a 4×4 grid.

    The filters sum to 0, and the responses' roots are scaled to unit length, so that they describe shape and texture
    alone. Contrast and each channel's brightness follow as features of their own.
    """

    most_rows = 128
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


class Embedding(Features):
    """A backbone's ``width`` outputs, at unit length."""

    def __init__(self, backbone: nn.Module, width: int) -> None:
        super().__init__()
        self.backbone, self.width = backbone.eval().requires_grad_(False), width
        self.most_rows = getattr(backbone, "images_at_once", 256)

    def forward(self, rows: Tensor) -> Tensor:
        return functional.normalize(self.backbone(rows).reshape(rows.shape[0], -1).float())


class EmbeddedTable(Embedding):
    """Random units on a caller's backbone's outputs, as if those were a table's columns.

    A classifier's features have a cluster for each class, and one ellipsoid would also cover the space between them.
    The units see the outputs both as they are and at unit length, since either may be what gives a row away.
    """

    def __init__(self, backbone: nn.Module, outputs: int, width: int) -> None:
        super().__init__(backbone, width)
        self.rescaling, self.units = Rescaling(2 * outputs), TableFeatures(2 * outputs, width)

    def draw(self, sample: Tensor, generator: torch.Generator) -> None:
        table = self._columns(outputs_of(self.backbone, sample))
        self.rescaling.mean.copy_(table.mean(0))
        self.rescaling.scale.copy_(table.std(0).reciprocal().nan_to_num(nan=1, posinf=1))
        self.units.draw(self.rescaling(table), generator)

    def forward(self, rows: Tensor) -> Tensor:
        return self.units(self.rescaling(self._columns(self.backbone(rows).reshape(rows.shape[0], -1))))

    @staticmethod
    def _columns(outputs: Tensor) -> Tensor:
        return torch.cat([outputs, functional.normalize(outputs)], dim=1).float()


class Whitened(nn.Module):
    """The twin of a ``FastSphere``'s φ: W(h − μ) for the ``features`` h, a ``mean`` μ and a ``matrix`` W.

    With ``centers``, it is measured from the nearest one. With ``known`` anomalies, it is stretched by their factor.
    """

    mean: Tensor
    matrix: Tensor
    centers: Tensor | None
    origin: Tensor
    direction: Tensor
    start: Tensor | None

    def __init__(
        self,
        features: nn.Module,
        mean: np.ndarray,
        matrix: np.ndarray,
        centers: np.ndarray | None = None,
        known: Any = None,
    ) -> None:
        super().__init__()
        self.features = features
        arrays = {"mean": mean, "matrix": matrix, "centers": centers} | (known.state() if known else {"start": None})
        for name, array in arrays.items():
            setattr(self, name, None if array is None else nn.Buffer(torch.as_tensor(array, dtype=torch.float32)))

    def whiten(self, hidden: Tensor) -> Tensor:
        points = (hidden - self.mean) @ self.matrix.T
        points = points if self.centers is None else from_nearest(points, self.centers)
        if self.start is None:
            return points
        projections = functional.normalize(hidden - self.origin) @ self.direction
        return points * ((projections - self.start).double().relu() / 2).exp()[:, None]

    def forward(self, rows: Tensor) -> Tensor:
        return self.whiten(self.features(rows))


def frozen_copy(module: nn.Module) -> nn.Module:
    """A caller's module as a backbone. Deep SVDD's last layer has squeezed out much of what the one before shows."""
    module = private_copy(module).eval()
    if not isinstance(module, BuiltInNetwork):
        return module
    hidden = nn.Sequential(*list(trained_branch(module))[:-1])
    return nn.Sequential(module.front, hidden) if isinstance(module, BranchedNetwork) else hidden


def log_roughness(sequences: Tensor) -> Tensor:
    """The logarithm of the spread of each channel's first differences. Two steps are too few to have one."""
    if sequences.shape[1] < 3:
        return torch.zeros_like(sequences[:, 0])
    steps = sequences[:, 1:] - sequences[:, :-1]
    return ((steps - steps.mean(1, keepdim=True)).square().mean(1) + 1e-12).log() / 2


def built_in(row_shape: tuple[int, ...], width: int, copies: int = 0) -> Features:
    features: Features
    if len(row_shape) == 1:
        features = TableFeatures(row_shape[0], width, copies)
    elif len(row_shape) == 2:
        features = SequenceFeatures(row_shape[0], row_shape[1], width)
    else:
        features = ImageFeatures(row_shape, width)
    features.units_asked = width
    return features
