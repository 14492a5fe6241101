"""From the scores of a photograph's patches to its score, heat map, boxes and picture."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage
from torch import Tensor

from fastsvdd.data.image_files import as_pillow
from fastsvdd.data.images import WHITE_8, ImageRows, resized

_STRANGEST_PATCHES = 4  # A number and not a share, so that a small defect counts for as much in a large photograph.
_MEDIAN_DISCOUNT = 0.5  # A part that is a little unfamiliar all over is usually good. The rest flags a wrong part.

# A map mixes a sharp view with one that is averaged over similar patches nearby. In that one a wide, faint defect adds
# up, and a small one does not leak into its surroundings.
_SHARP_SHARE = 0.25
_SHARP, _NEARBY = 0.6, 3.0  # Gaussian deviations, in patches.
_SIMILAR = 1.2  # Times the variance of a photograph's points: the squared distance at which a weight falls to 1/e.
_BLOCK, _REACH = 24, 9  # In patches. The average is taken block by block, with this reach around each.

# A defect has a patch above the threshold. It extends as far as scores pass both of these shares.
_SHARE_OF_THRESHOLD, _SHARE_OF_PEAK = 0.8, 0.6
_NEIGHBOURS = ndimage.generate_binary_structure(2, 2)  # With the diagonal ones.
_STEPS_IN_A_PATCH = 5  # Outlines are traced between the patches' centres. An odd number has a step on each centre.

_SMALLEST, _LARGEST = 640, 2048  # The longer side of each half of a picture, in pixels.
_COLD, _OPACITY = 0.7, 0.6  # The colour begins at this share of the threshold, and is at most this opaque.
_TEXT_SIZES_IN_A_SIDE, _LINES_IN_A_TEXT_SIZE = 35, 9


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
        steps = _STEPS_IN_A_PATCH * np.flip(self.distances.shape)
        scores, boxes = enlarged(self.patch_scores(), steps.tolist()), []
        threshold = min(threshold, float(scores.max()))
        is_peak = (scores >= threshold) & (scores == ndimage.maximum_filter(scores, footprint=_NEIGHBOURS))
        while is_peak.any():
            summit = np.where(is_peak, scores, -np.inf).argmax()
            peak = float(scores.flat[summit])
            parts, _ = ndimage.label(scores >= max(_SHARE_OF_THRESHOLD * threshold, _SHARE_OF_PEAK * peak), _NEIGHBOURS)
            region = parts == parts.flat[summit]
            is_peak &= ~region
            if scores[region].max() == peak:  # Otherwise it is the flank of a higher peak.
                inside = np.argwhere(region.T)
                left, top = (inside.min(0) * self.size // steps).tolist()
                right, bottom = (-(-(inside.max(0) + 1) * self.size // steps)).tolist()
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


def picture(rows: ImageRows, row: int, finding: Finding, threshold: float) -> Image.Image:
    """The photograph with its boxes, so that nothing hides the defect, and beside it the same under its heat map."""
    scale = np.clip(max(finding.size), _SMALLEST, _LARGEST) / max(finding.size)
    width, height = (max(1, round(side * scale)) for side in finding.size)
    size = width, height
    plain = _drawn(resized(rows.read(row, width * height), rows.levels, size).transpose(1, 2, 0)).convert("RGB")
    scores = enlarged(finding.patch_scores(), size)[..., None] / threshold
    heat = (scores - _COLD) / (max(2 - _COLD, scores.max()) - _COLD)  # At most half way to red at the threshold.
    overlay = Image.composite(
        ImageOps.colorize(_drawn(heat), "gold", "red"), plain, _drawn((2 * heat).clip(0, _OPACITY))
    )

    text_size = max(size) // _TEXT_SIZES_IN_A_SIDE
    line, banner = text_size // _LINES_IN_A_TEXT_SIZE, 3 * text_size
    defects, draw = finding.defects(threshold), ImageDraw.Draw(plain)
    for number, (*edges, _) in enumerate(defects, 1):
        box = (
            np.add(np.multiply(edges, scale), [-line, -line, line, line]).clip(0, [width - 1, height - 1] * 2).tolist()
        )
        draw.rectangle(box, outline="red", width=line)
        if len(defects) > 1:
            corner = box[0], max(0, box[1] - text_size - 2 * line)
            draw.text(corner, str(number), font_size=text_size, stroke_width=line, stroke_fill="red")

    left, top = (0, height + line) if width > 2 * height else (width + line, 0)
    sheet = Image.new("RGB", (max(left + width, _SMALLEST), banner + top + height))
    sheet.paste(plain, (0, banner))
    sheet.paste(overlay, (left, banner + top))
    count = f"{len(defects)} defect{'s' * (len(defects) != 1)}"
    caption = f"{rows.name(row)}\n{count}; the score is {finding.score / threshold:.2f} times the threshold"
    ImageDraw.Draw(sheet).text((line, line), caption, font_size=text_size)
    return sheet


def _drawn(values: np.ndarray) -> Image.Image:
    """H×W×C values from 0 to 1 as an 8-bit image."""
    return as_pillow(values.clip(0, 1) * WHITE_8 + 0.5)
