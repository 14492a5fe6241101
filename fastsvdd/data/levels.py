"""Brings pixels of any depth to one scale, on which 0 is black and 1 is white."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastsvdd.data.image_files import Pixels, UnreadableImageError
from fastsvdd.data.photographs import Photograph

_WHITE_8, _WHITE_16 = 255, 65535
_VALUES_SAMPLED = 1 << 18
_DEAD_PIXELS = 0.001  # The share of an image at each end that has no say in the range.
_ODD_IMAGES = 0.05  # Likewise for whole images, such as a dropped frame.
_WELL_USED = 0.25  # Images that span so much of their type's range keep that range, as 8-bit ones do.
_HEADROOM = 0.1  # Of the span, on each side, so that slightly darker or brighter parts are not yet black or white.
_FEWEST_8_BIT_STEPS = 32  # A narrower range is too fine for an 8-bit image to be compared with.
_DARKEST, _BRIGHTEST = -1.0, 2.0  # One dead pixel then cannot swamp its neighbours when the image shrinks.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow.


@dataclass(frozen=True)
class Levels:
    """The values that count as black and as white. They are learned once, so a part that is hot all over looks hot.

    Both are in units of the type's whole range for 8 and 16 bits, and in the pixels' own units for other types.
    """

    black: float
    white: float

    @classmethod
    def learn(cls, ranges: list[np.ndarray]) -> "Levels | None":
        """The levels of training images from their ``range_of``, or None if none has more than 8 bits."""
        if not ranges:
            return None
        lows, highs = np.array(ranges).T
        low = float(np.quantile(lows, _ODD_IMAGES, method="higher"))
        high = float(np.quantile(highs, 1 - _ODD_IMAGES, method="lower"))
        if low >= 0 and high <= 1 and (high - low >= _WELL_USED or high <= low):
            return cls(0.0, 1.0)
        margin = _HEADROOM * (high - low) if high > low else 1.0
        return cls(low - margin, high + margin)

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Levels":
        if not -np.inf < (black := float(state["black"])) < (white := float(state["white"])) < np.inf:
            raise ValueError(f"its images cannot range from {black} to {white}")
        return cls(black, white)

    def applied(self, values: Any) -> Any:
        """An array or a tensor in the levels' units, on the scale from black to white."""
        return ((values - self.black) / (self.white - self.black)).clip(_DARKEST, _BRIGHTEST)


def resized(photograph: Photograph, levels: Levels | None, size: tuple[int, int], grey: bool = False) -> np.ndarray:
    """The whole photograph at that width and height, as float32 C×H×W. A grey one has a single channel."""
    from PIL import Image

    pixels = photograph.pixels
    if isinstance(pixels, np.ndarray) and levels is None:
        pixels = _beside_8_bit_images(pixels, photograph.name)
    if isinstance(pixels, np.ndarray):
        planes = [_resized_plane(pixels[:, :, at], levels, size) for at in range(pixels.shape[2])]
        values = np.stack(planes)
        return np.tensordot(_LUMA, values, 1)[None] if grey and len(values) == 3 else values
    image = (pixels.convert("L") if grey else pixels).resize(size, Image.Resampling.BICUBIC)
    values = np.divide(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), _WHITE_8, dtype=np.float32, order="C")
    if levels is None:
        return values
    if not _FEWEST_8_BIT_STEPS / _WHITE_8 <= levels.white - levels.black <= 1 + 2 * _HEADROOM:
        raise UnreadableImageError(
            f"{photograph.name} has 8 bits, and the training images have more, in a range that 8 bits cannot show. "
            "Give all images in one format."
        )
    return levels.applied(values)


def _beside_8_bit_images(values: np.ndarray, name: str) -> Pixels:
    """Deeper pixels, for a model that learned from 8 bits. Numbers from 0 to 1 stay as they are."""
    from PIL import Image

    low, high = values.min(), values.max()
    if _is_16_bit(values):
        values = values >> 8
    elif _DARKEST <= low <= high <= _BRIGHTEST:
        return values
    elif low < 0 or high > _WHITE_8:
        raise UnreadableImageError(
            f"{name} holds {values.dtype} values from {low:g} to {high:g}, and the training images have 8 bits. Give "
            "it as uint8, or as floats from 0 to 1."
        )
    return Image.fromarray((values[:, :, 0] if values.shape[2] == 1 else values).astype(np.uint8))


def _resized_plane(plane: np.ndarray, levels: Levels | None, size: tuple[int, int]) -> np.ndarray:
    from PIL import Image

    values = np.divide(plane, _WHITE_16 if _is_16_bit(plane) else 1, dtype=np.result_type(plane.dtype, np.float32))
    image = Image.fromarray((values if levels is None else levels.applied(values)).astype(np.float32, copy=False))
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC))


def _is_16_bit(values: np.ndarray) -> bool:
    return values.dtype.kind == "u" and values.dtype.itemsize == 2


def range_of(photograph: Photograph) -> np.ndarray | None:
    """The darkest and the brightest value, without dead pixels, of a photograph that has more than 8 bits."""
    if not isinstance(values := photograph.pixels, np.ndarray):
        return None
    step = max(1, int((values.size / _VALUES_SAMPLED) ** 0.5))
    sample = values[::step, ::step].astype(np.float64) / (_WHITE_16 if _is_16_bit(values) else 1)
    ends = np.quantile(sample, [_DEAD_PIXELS, 1 - _DEAD_PIXELS])
    return ends if ends[0] < ends[1] else np.array([sample.min(), sample.max()])
