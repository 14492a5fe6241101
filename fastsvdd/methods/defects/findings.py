"""From the scores of a photograph's patches to its heat map and its boxes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from fastsvdd.methods.defects.memory import image_scores, patch_scores

# A map mixes a sharp view with one that is averaged over similar patches nearby. In that one a wide, faint defect adds
# up, and a small one does not leak into its surroundings.
_SHARP_SHARE = 0.25
_SHARP, _NEARBY = 0.6, 3.0  # Gaussian deviations, in patches.
_SIMILAR = 1.2  # Times the variance of a photograph's points: the squared distance at which a weight falls to 1/e.
_BLOCK, _REACH = 24, 9  # In patches. The average is taken block by block, from so far around each.

# A defect has a patch above the threshold. It extends as far as scores pass both of these shares.
_SHARE_OF_THRESHOLD, _SHARE_OF_PEAK = 0.8, 0.6
_NEIGHBOURS = np.ones((3, 3))
_STEPS_IN_A_PATCH = 5  # Outlines are traced between the patches' centres. An odd number has a step on each centre.


class Defect(NamedTuple):
    """A box in the upright photograph's own pixels, as ``PIL.Image.crop`` takes it, and its highest patch score."""

    left: int
    top: int
    right: int
    bottom: int
    score: float


@dataclass(frozen=True, eq=False)
class Finding:
    """The result of inspecting one photograph."""

    distances: Tensor  # Rows × columns.
    points: Tensor  # Rows × columns × coordinates: what each patch looks like.
    size: tuple[int, int]  # The photograph's width and height.

    @property
    def score(self) -> float:
        return float(image_scores(self.distances.flatten()))

    def patch_scores(self) -> np.ndarray:
        """Rows × columns, in the units of the threshold."""
        return patch_scores(self.distances.flatten()).reshape(self.distances.shape).numpy()

    def heat_map(self) -> np.ndarray:
        """H×W float32."""
        sharp = ndimage.gaussian_filter(self.distances.numpy(), _SHARP, mode="nearest")
        wide = _averaged_over_similar(self.distances, self.points.cpu()).numpy()
        return enlarged(_SHARP_SHARE * sharp + (1 - _SHARP_SHARE) * wide, self.size)

    def defects(self, threshold: float) -> list[Defect]:
        """The boxes, the strangest first. A flagged photograph has at least one, and any other has none."""
        if self.score <= threshold:
            return []
        rows, columns = (_STEPS_IN_A_PATCH * count for count in self.distances.shape)
        fine, (width, height) = enlarged(self.patch_scores(), (columns, rows)), self.size
        boxes = [
            Defect(
                left * width // columns,
                top * height // rows,
                -(-right * width // columns),
                -(-bottom * height // rows),
                peak,
            )
            for left, top, right, bottom, peak in _hills(fine, min(threshold, float(fine.max())))
        ]
        return sorted(boxes, key=lambda box: -box.score)


def _hills(scores: np.ndarray, threshold: float) -> Iterator[Defect]:
    """The outline of each peak that reaches the threshold, unless a higher one lies within it."""
    regions, _ = ndimage.label(scores >= _SHARE_OF_THRESHOLD * threshold, _NEIGHBOURS)
    for number, (down, across) in enumerate(ndimage.find_objects(regions), 1):
        region = np.where(regions[down, across] == number, scores[down, across], 0)
        is_peak = (region >= threshold) & (region == ndimage.maximum_filter(region, 3))
        while is_peak.any():
            summit = np.unravel_index(np.where(is_peak, region, 0).argmax(), region.shape)
            parts, _ = ndimage.label(region >= _SHARE_OF_PEAK * region[summit], _NEIGHBOURS)
            hill = parts == parts[summit]
            is_peak &= ~hill
            if region[hill].max() == region[summit]:
                y, x = np.nonzero(hill)
                edges = (
                    across.start + x.min(),
                    down.start + y.min(),
                    across.start + x.max() + 1,
                    down.start + y.max() + 1,
                )
                yield Defect._make((*map(int, edges), float(region[summit])))


def enlarged(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A grid of float32 values, interpolated to that width and height."""
    return np.array(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR))


def _averaged_over_similar(values: Tensor, points: Tensor) -> Tensor:
    """A bilateral filter: a patch's weight falls with its distance in the grid, and with that between the points."""
    rows, columns = values.shape
    spread = float(points.flatten(0, 1).var(0, correction=0).sum()) or 1.0
    places = torch.from_numpy(np.indices((rows, columns), np.float32)).permute(1, 2, 0)
    both = torch.cat([places / (2**0.5 * _NEARBY), points / (_SIMILAR * spread) ** 0.5], -1)
    averaged = torch.empty_like(values)
    for corner in product(range(0, rows, _BLOCK), range(0, columns, _BLOCK)):
        block = tuple(slice(at, at + _BLOCK) for at in corner)
        around = tuple(slice(max(0, at - _REACH), at + _BLOCK + _REACH) for at in corner)
        weights = (-torch.cdist(both[block].flatten(0, 1), both[around].flatten(0, 1)).square()).softmax(1)
        averaged[block] = (weights @ values[around].flatten()).reshape(values[block].shape)
    return averaged
