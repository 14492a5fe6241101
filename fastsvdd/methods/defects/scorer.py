"""A fitted ``DefectDetector``: from a photograph to its patches' distances, and on to its score, map and boxes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.images import WHITE_8, ImageRows, resized
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import ALL, Rows, Selection
from fastsvdd.methods.backbones import PatchNetwork
from fastsvdd.ops.bridge import unobserved
from fastsvdd.ops.pairwise import all_distances, nearest_distance
from fastsvdd.runtime.files import State
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.parameters import require_integer
from fastsvdd.runtime.reporting import progress
from fastsvdd.runtime.torch_settings import as_tensors, full_precision
from fastsvdd.runtime.values import cpu_by_default

LARGEST_SIZE = 6000  # The features of one photograph then take about a gigabyte.

# Attention costs the square of the number of patches, so a larger image is seen in tiles.
_MOST_PATCHES_AT_ONCE = 640
_TILE_SIDE, _OVERLAP = 22, 2  # In patches. A tile also sees the overlap beyond its side, whose features are not used.
_LEAST_DISTANCE = 1e-5  # Below it a distance is rounding, which must not decide a product of distances.

# What another number of threads or a GPU may add to a score.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-3, 1e-4


@dataclass(frozen=True, eq=False)
class DefectScorer(Scorer):
    network: PatchNetwork
    size: int
    memories: list["Memory"]  # One for each depth of the network.
    image_shape: tuple[int, ...]  # Of the first training photograph, which an exported graph takes.
    suspects: list[int]  # The training photographs that look defective.

    threshold_floor = 0.0

    def findings(self, rows: Any, device: str, verbose: bool | None) -> Iterator["Finding"]:
        """Inspects one of the ``ImageRows`` after another."""
        with progress("inspecting", len(rows), verbose) as advance:
            for row in range(len(rows)):
                yield self.finding(rows, row, device)
                advance(1)

    def finding(self, rows: ImageRows, row: int, device: str) -> "Finding":
        return self.inspect(*read_pixels(rows, row, self.size, self.network.patch), device)

    def inspect(self, pixels: Tensor, own_size: tuple[int, int], device: str) -> "Finding":
        with torch.no_grad(), cpu_by_default(), full_precision(device):
            return Finding(self.module_on(device).distances(pixels.to(device))[0].cpu(), own_size)

    def score_rows(self, rows: Rows, preparation: Preparation, device: str, verbose: bool | None) -> np.ndarray:
        return np.array([finding.score for finding in self.findings(rows, device, verbose)], np.float64)

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        return _RELATIVE_ROUNDING * scores + _ABSOLUTE_ROUNDING

    def module(self) -> "DefectModule":
        return DefectModule(self)

    def state(self) -> State:
        memories = {str(depth): dict(memory.state_dict()) for depth, memory in enumerate(self.memories)}
        return {"network": self.network.state(), "size": self.size, "memories": memories, "suspects": self.suspects}

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, nn.Module]) -> Self:
        require_integer("size", state["size"], 1, LARGEST_SIZE)
        network = PatchNetwork.restore(state["network"])
        memories = [Memory(**as_tensors(state["memories"][str(depth)])) for depth in range(len(network.depths))]
        scorer = cls(network, state["size"], memories, preparation.schema.row_shape, list(map(int, state["suspects"])))
        scorer.inspect(torch.zeros(1, 1, network.patch, network.patch), (1, 1), CPU)  # This checks that the parts fit.
        return scorer


class DefectModule(nn.Module):
    def __init__(self, scorer: DefectScorer) -> None:
        super().__init__()
        self.network, self.memories = scorer.network, nn.ModuleList(scorer.memories)
        self.image_shape = _, height, width = scorer.image_shape
        self.seen = seen_size((width, height), scorer.size, scorer.network.patch)

    def forward(self, values: Tensor, out_of_range: None) -> Tensor:
        """The scores of flattened images of ``image_shape``."""
        images = values.float().unflatten(1, self.image_shape)
        images = functional.interpolate(images, self.seen[::-1], mode="bicubic", antialias=True)
        return image_scores(self.distances(images).flatten(1))

    def distances(self, images: Tensor) -> Tensor:
        """The N × rows × columns distances of images at the size that the backbone sees."""
        depths = zip(self.memories, describe(self.network, images), strict=True)
        return joined([memory(grid.flatten(1, 2)).view(grid.shape[:-1]) for memory, grid in depths])


class Memory(nn.Module):
    """What good patches look like at one depth: centres among the leading principal directions of their features.

    A patch's squared distance is that to the nearest centre, plus the square of what those directions leave out.
    ``drift`` is the largest usual distance of a good photograph's mean features from ``mean``.
    """

    def __init__(self, mean: Tensor, drift: Tensor, directions: Tensor, centers: Tensor) -> None:
        super().__init__()
        self.mean, self.drift, self.directions, self.centers = map(nn.Buffer, (mean, drift, directions, centers))

    def centred(self, features: Tensor) -> Tensor:
        """Subtracts a photograph's own mean from its patches, as far as that lies within ``drift`` of the usual one.

        Lighting and finish move all patches alike, and would hide a small defect. A larger move is itself a defect.
        """
        features = features - self.mean
        offset = features.mean(-2, keepdim=True)
        length = offset.norm(dim=-1, keepdim=True).clamp_min(_LEAST_DISTANCE)
        return features - offset * (self.drift / length).clamp_max(1)

    def projected(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The centred patches' coordinates along the directions, and the squared length of the remainder."""
        features = self.centred(features)
        points = features @ self.directions
        return points, (features.square().sum(-1) - points.square().sum(-1)).clamp_min(0)

    def forward(self, features: Tensor, allowed: Selection = ALL) -> Tensor:
        """The squared distances of … × patches × features from the ``allowed`` centres."""
        points, remainders = self.projected(features)
        rows, centers = points.flatten(0, -2), self.centers[allowed]
        is_native = unobserved((rows,)) and not rows.requires_grad  # Autograd and graphs need torch's own operators.
        nearest = nearest_distance(rows, centers) if is_native else all_distances(rows, centers).amin(1)
        return nearest.view_as(remainders) + remainders


def joined(depths: list[Tensor]) -> Tensor:
    """The geometric mean of the depths' distances, in which their units do not matter."""
    return (torch.stack(depths) + _LEAST_DISTANCE).log().mean(0).exp()


def seen_size(own: tuple[int, int], size: int, patch: int) -> tuple[int, int]:
    """The width and height, in whole patches, that have about the photograph's aspect and the area ``size``²."""
    patches = (size / patch) ** 2
    short = max(1, round((patches * min(own) / max(own)) ** 0.5))
    long = max(1, round(patches / short))
    return (long * patch, short * patch) if own[0] > own[1] else (short * patch, long * patch)


def read_pixels(rows: ImageRows, index: int, size: int, patch: int) -> tuple[Tensor, tuple[int, int]]:
    """A photograph as the 1×C×H×W pixels that the backbone sees, and its own width and height."""
    photograph = rows.read(index, (2 * size) ** 2)  # A JPEG that is decoded at twice the size looks like a whole one.
    pixels = resized(photograph, rows.levels, seen_size(photograph.size, size, patch))
    return torch.tensor(pixels[None]), photograph.size


def describe(network: PatchNetwork, images: Tensor) -> list[Tensor]:
    """The features of N×C×H×W images: for each depth, N × rows × columns × features."""
    # Backbones are trained to ignore brightness and hue, so each patch's mean colour is added.
    colours = functional.avg_pool2d(images, network.patch).expand(-1, 3, -1, -1).movedim(1, -1)
    if colours.shape[1] * colours.shape[2] <= _MOST_PATCHES_AT_ONCE:
        depths = network(images)
    else:
        depths = _in_strips(lambda band: _in_strips(network, band, -1, network.patch), images, -2, network.patch)
    return [torch.cat([features, colours], -1) for features in depths]


def _in_strips(network: Callable[[Tensor], list[Tensor]], images: Tensor, axis: int, patch: int) -> list[Tensor]:
    """The network's features, from overlapping strips along one axis: −2 for the height, and −1 for the width."""
    patches, strips = images.shape[axis] // patch, []
    count = -(-patches // _TILE_SIDE)
    for begin, end in pairwise(patches * at // count for at in range(count + 1)):
        first, last = max(0, begin - _OVERLAP), min(patches, end + _OVERLAP)
        depths = network(images.narrow(axis, first * patch, (last - first) * patch))
        strips.append([features.narrow(axis - 1, begin - first, end - begin) for features in depths])
    return [torch.cat(parts, axis - 1) for parts in zip(*strips, strict=True)]


_STRANGEST_PATCHES = 4  # A number and not a share, so that a small defect counts for as much in a large photograph.
_MEDIAN_DISCOUNT = 0.5  # A part that is a little unfamiliar all over is usually good. The rest flags a wrong part.

_CLOSING = 5  # In patches. A wide, faint defect shows in scattered patches, and a map half fills the gaps between them.

_SHARE_OF_PEAK = 0.6  # A defect peaks above the threshold, and extends as far as scores pass this share of its peak.
_NEIGHBOURS = np.ones((3, 3))  # With the diagonal ones.

_SMALLEST, _LARGEST = 640, 2048  # The longer side of each half of a picture, in pixels.
_COLD, _OPACITY = 0.7, 0.6  # The colour begins at this share of the threshold, and is at most this opaque.
_LINES_IN_A_SIDE, _LINES_IN_A_LETTER = 320, 9  # The thickness of a box's outline is the unit of the layout.


class Defect(NamedTuple):
    """A box in the upright photograph's own pixels, as ``PIL.Image.crop`` takes it, and its highest patch score."""

    left: int
    top: int
    right: int
    bottom: int
    score: float


class Finding(NamedTuple):
    """The result of inspecting one photograph."""

    distances: Tensor  # Rows × columns.
    size: tuple[int, int]  # The photograph's width and height.

    @property
    def score(self) -> float:
        return float(image_scores(self.distances.flatten()))

    def patch_scores(self) -> np.ndarray:
        """Rows × columns, in the units of the threshold."""
        return patch_scores(self.distances.flatten()).view_as(self.distances).numpy()

    def heat_map(self) -> np.ndarray:
        """H×W float32."""
        distances = self.distances.numpy()
        filled = (distances + ndimage.grey_closing(distances, _CLOSING)) / 2
        return _enlarged(ndimage.gaussian_filter(filled, 1), self.size)

    def defects(self, threshold: float) -> list[Defect]:
        """The boxes, the strangest first. A flagged photograph has at least one, and any other has none."""
        if self.score <= threshold:
            return []
        scores, boxes = self.patch_scores(), []
        remaining = scores.copy()
        while (peak := float(remaining.max())) > threshold:
            parts, _ = ndimage.label(scores >= _SHARE_OF_PEAK * peak, _NEIGHBOURS)
            region = parts == parts.flat[remaining.argmax()]
            remaining[region] = -np.inf
            if scores[region].max() == peak:  # Otherwise it is the flank of a higher peak.
                inside, grid = np.argwhere(region.T), region.T.shape
                left, top = (inside.min(0) * self.size // grid).tolist()
                right, bottom = (-(-(inside.max(0) + 1) * self.size // grid)).tolist()
                boxes.append(Defect(left, top, right, bottom, peak))
        return boxes


def patch_scores(distances: Tensor) -> Tensor:
    """The scores for … × patches of joined distances."""
    median = distances.topk(1 + distances.shape[-1] // 2).values[..., -1:]
    return distances - _MEDIAN_DISCOUNT * median


def image_scores(distances: Tensor) -> Tensor:
    """The photographs' scores for … × patches of joined distances."""
    patches = patch_scores(distances)
    return patches.topk(min(_STRANGEST_PATCHES, patches.shape[-1])).values.double().mean(-1)


def _enlarged(values: np.ndarray, size: Any) -> np.ndarray:
    """A grid of float32 values, interpolated to that width and height."""
    return np.array(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR))


def picture(rows: ImageRows, row: int, finding: Finding, threshold: float) -> Image.Image:
    """The photograph with its boxes, so that nothing hides the defect, and beside it the same under its heat map."""
    scale = np.clip(max(finding.size), _SMALLEST, _LARGEST) / max(finding.size)
    width, height = size = [max(1, round(side * scale)) for side in finding.size]
    pixels = resized(rows.read(row, width * height), rows.levels, size).transpose(1, 2, 0).clip(0, 1)
    scores = _enlarged(finding.patch_scores(), size)[..., None] / threshold
    heat = np.interp(scores, [_COLD, max(2 - _COLD, scores.max())], [0, 1])  # At most a half at the threshold.
    colours = [1, 1, 0] - heat * [0, 1, 0]  # From yellow to red.
    overlay = pixels + (2 * heat).clip(max=_OPACITY) * (colours - pixels)
    halves = np.concatenate(np.broadcast_arrays(pixels, overlay), axis=0 if width > 2 * height else 1)
    sheet, line = Image.fromarray(np.uint8(halves * WHITE_8 + 0.5)), max(size) // _LINES_IN_A_SIDE
    for defect in finding.defects(threshold):
        ImageDraw.Draw(sheet).rectangle([edge * scale for edge in defect[:4]], outline="red", width=line)

    letter = _LINES_IN_A_LETTER * line
    sheet = ImageOps.expand(sheet, (0, 3 * letter, max(0, _SMALLEST - sheet.width), 0))
    caption = f"{rows.name(row)}\nThe score is {finding.score / threshold:.2f} times the threshold."
    ImageDraw.Draw(sheet).text((line, line), caption, font_size=letter)
    return sheet
