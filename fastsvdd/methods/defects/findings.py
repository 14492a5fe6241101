"""From the scores of a photograph's patches to its score, heat map, boxes and picture."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage
from torch import Tensor

from fastsvdd.data.image_files import as_pillow
from fastsvdd.data.images import WHITE_8, ImageRows, resized

_STRANGEST_PATCHES = 4  # A number and not a share, so that a small defect counts for as much in a large photograph.
_MEDIAN_DISCOUNT = 0.5  # A part that is a little unfamiliar all over is usually good. The rest flags a wrong part.

_CLOSING = 5  # In patches. A wide, faint defect shows in scattered patches, and a map half fills the gaps between them.

_SHARE_OF_PEAK = 0.6  # A defect peaks above the threshold, and extends as far as scores pass this share of its peak.
_NEIGHBOURS = ndimage.generate_binary_structure(2, 2)  # With the diagonal ones.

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


@dataclass(frozen=True, eq=False)
class Finding:
    """The result of inspecting one photograph."""

    distances: Tensor  # Rows × columns.
    size: tuple[int, int]  # The photograph's width and height.

    @property
    def score(self) -> float:
        return float(image_scores(self.distances.flatten()))

    def patch_scores(self) -> np.ndarray:
        """Rows × columns, in the units of the threshold."""
        return patch_scores(self.distances.flatten()).reshape(self.distances.shape).numpy()

    def heat_map(self) -> np.ndarray:
        """H×W float32."""
        distances = self.distances.numpy()
        filled = (distances + ndimage.grey_closing(distances, _CLOSING)) / 2
        return enlarged(ndimage.gaussian_filter(filled, 1), self.size)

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


def enlarged(values: np.ndarray, size: Any) -> np.ndarray:
    """A grid of float32 values, interpolated to that width and height."""
    return np.array(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR))


def picture(rows: ImageRows, row: int, finding: Finding, threshold: float) -> Image.Image:
    """The photograph with its boxes, so that nothing hides the defect, and beside it the same under its heat map."""
    scale = np.clip(max(finding.size), _SMALLEST, _LARGEST) / max(finding.size)
    size = width, height = max(1, round(finding.size[0] * scale)), max(1, round(finding.size[1] * scale))
    plain = _drawn(resized(rows.read(row, width * height), rows.levels, size).transpose(1, 2, 0)).convert("RGB")
    scores = enlarged(finding.patch_scores(), size)[..., None] / threshold
    heat = (scores - _COLD) / (max(2 - _COLD, scores.max()) - _COLD)  # At most half way to red at the threshold.
    colours, opacity = ImageOps.colorize(_drawn(heat), "gold", "red"), _drawn((2 * heat).clip(0, _OPACITY))
    overlay, line = Image.composite(colours, plain, opacity), max(size) // _LINES_IN_A_SIDE
    for defect in finding.defects(threshold):
        ImageDraw.Draw(plain).rectangle([edge * scale for edge in defect[:4]], outline="red", width=line)

    halves = Image.fromarray(np.concatenate([plain, overlay], axis=0 if width > 2 * height else 1))
    letter = _LINES_IN_A_LETTER * line
    sheet = ImageOps.expand(halves, (0, 3 * letter, max(0, _SMALLEST - halves.width), 0))
    caption = f"{rows.name(row)}\nThe score is {finding.score / threshold:.2f} times the threshold."
    ImageDraw.Draw(sheet).text((line, line), caption, font_size=letter)
    return sheet


def _drawn(values: np.ndarray) -> Image.Image:
    """H×W×C values from 0 to 1 as an 8-bit image."""
    return as_pillow(values.clip(0, 1) * WHITE_8 + 0.5)
