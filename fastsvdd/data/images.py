"""Photographs as a model's rows: files, Pillow images or arrays, decoded one at a time and put on one scale."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastsvdd.data.image_files import (
    WHITE_8,
    UnreadableImageError,
    as_pillow,
    image_paths,
    is_pillow_image,
    pixels_of,
    printable,
    read_file,
)
from fastsvdd.data.rows import Rows, Selection, Survey, as_array, is_dataset
from fastsvdd.runtime.native import is_tensor

if TYPE_CHECKING:
    from PIL import Image

_CHANNELS = (1, 3, 4)  # Grey, colour, and colour with an opacity.
_FORMS = "a folder, a path, a Pillow image, an H×W or H×W×C array, a list of those, or an N×C×H×W array"


@dataclass(frozen=True)
class Photograph:
    name: str  # For messages.
    pixels: np.ndarray  # H×W×C, with one channel or three.
    size: tuple[int, int]  # Its own width and height. The pixels may be fewer, if fewer were asked for.


class Photographs:
    """Images of any sizes and depths. It holds what it was given, and decodes an image each time that it is read."""

    def __init__(self, X: Any) -> None:
        self.items: Any = X.items if isinstance(X, Photographs) else _items_in(X)

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        """The file's path, or else the image's position."""
        item = self.items[index] if isinstance(self.items, list) else None
        return printable(item) if isinstance(item, str | os.PathLike) else f"image {index}"

    def read(self, index: int, least_area: float | None = None) -> Photograph:
        """One image. A caller that needs no more than ``least_area`` pixels may get a large one sooner, and smaller."""
        item, name = self._item(index), self.name(index)
        if isinstance(item, str | os.PathLike):
            pixels, size = read_file(item, least_area)
        else:
            pixels = pixels_of(item) if is_pillow_image(item) else _array_pixels(item, name)
            size = pixels.shape[1::-1]
        if not min(size):
            raise UnreadableImageError(f"{name} has no pixels.")
        return Photograph(name, _checked(pixels, name), size)

    def fingerprint(self, index: int) -> int:
        """A hash of the file or of the pixels, which copies share."""
        if isinstance(item := self._item(index), str | os.PathLike):
            data = Path(item).read_bytes()
        else:
            data = self.read(index).pixels.tobytes()
        return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)

    def _item(self, index: int) -> Any:
        item = self.items[index]
        if is_dataset(self.items) and isinstance(item, tuple | list):
            item = item[0]  # Of (image, label).
        return (_unread_path(item) or item) if is_pillow_image(item) else item


def names_photographs(X: Any) -> bool:
    """Whether ``X`` can only be images: a folder, a path or a Pillow image, or a list of them."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    return (
        isinstance(first, Photographs | os.PathLike)
        or is_pillow_image(first)
        or (
            isinstance(first, str) and (first is X or os.path.isfile(first))  # noqa: PTH113  Path raises on long text.
        )
    )


def _items_in(X: Any) -> Any:
    if isinstance(X, str | os.PathLike):
        if not Path(X).exists():
            raise FileNotFoundError(f"There is no file or folder {os.fspath(X)!r}.")
        return image_paths(Path(X)) if Path(X).is_dir() else [X]
    if is_pillow_image(X):
        return [X]
    if is_tensor(X) or (isinstance(X, np.ndarray) and X.dtype.kind not in "OU"):
        return _images_in_array(X)
    if is_dataset(X) and hasattr(X, "__len__"):
        return X
    if not isinstance(X, Iterable) or isinstance(X, Mapping | bytes) or hasattr(X, "columns"):
        raise TypeError(f"X must be {_FORMS}, but is a {type(X).__name__}.")
    return [image for item in X for image in (_items_in(item) if isinstance(item, str | os.PathLike) else [item])]


def _images_in_array(X: Any) -> Any:
    shape = tuple(X.shape)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS):
        return [X]
    if len(shape) == 3 and shape[0] == 3:
        raise ValueError(
            f"X has shape {shape}, which may be one colour image or three grey ones. Pass X[None] or X[:, None]."
        )
    if len(shape) not in (3, 4):
        raise ValueError(f"X must be {_FORMS}, but has shape {shape}.")
    return X


def _unread_path(image: "Image.Image") -> str | None:
    """The path of a file that Pillow has opened and not yet decoded, which it might scramble or cut to 8 bits."""
    unread = image.format in ("TIFF", "PNG") and getattr(image, "tile", None) and not image.tell()
    path = getattr(image, "filename", None)
    return path if unread and path and Path(path).is_file() else None


def _array_pixels(item: Any, name: str) -> np.ndarray:
    values = as_array(item)
    if values.dtype.kind not in "fiub":
        raise TypeError(f"{name} must be a path, a Pillow image or an array of numbers, but is {type(item).__name__}.")
    if values.ndim == 2:
        values = values[:, :, None]
    elif values.ndim == 3 and values.shape[0] in _CHANNELS and values.shape[2] not in _CHANNELS:
        values = np.moveaxis(values, 0, 2)
    if values.ndim != 3 or values.shape[2] not in _CHANNELS:
        raise ValueError(f"{name} must be H×W, H×W×C or C×H×W with 1, 3 or 4 channels, but has shape {np.shape(item)}.")
    return values * np.uint8(WHITE_8) if values.dtype == bool else values


def _checked(values: np.ndarray, name: str) -> np.ndarray:
    """H×W×C values without their opacity."""
    if values.shape[2] % 2 == 0:
        values, opacity = values[:, :, :-1], values[:, :, -1]
        if np.ptp(opacity) and (values == values[0, 0]).all():
            raise UnreadableImageError(
                f"{name} is one colour, with a drawing only in its opacity. Give it a background."
            )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableImageError(f"{name} has pixels that are NaN or infinite. Fill them in.")
    return values


_WHITE_16 = 65535
_VALUES_SAMPLED = 1 << 18
_DEAD_PIXELS = 0.001  # The share of an image at each end that has no say in the range.
_ODD_IMAGES = 0.05  # Likewise for whole images, such as a dropped frame.
_WELL_USED = 0.25  # Images that span this much of their type's range keep that range, as 8-bit ones do.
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

    def are_shares_for(self, values: np.ndarray) -> bool:
        """Whether these levels count those pixels in shares of 16 bits. Pillow may give such pixels in 32 bits."""
        is_deep = _is_16_bit(values) or (values.dtype.kind in "iu" and values.max() > _BRIGHTEST)
        return is_deep and self.white - self.black <= 1

    def applied(self, values: Any) -> Any:
        """An array or a tensor in the levels' units, on the scale from black to white."""
        return ((values - self.black) / (self.white - self.black)).clip(_DARKEST, _BRIGHTEST)


def resized(photograph: Photograph, levels: Levels | None, size: tuple[int, int], grey: bool = False) -> np.ndarray:
    """The whole photograph at that width and height, as float32 C×H×W. A grey one has a single channel."""
    from PIL import Image

    def resized_plane(plane: np.ndarray) -> Any:
        values = np.divide(
            plane, _WHITE_16 if levels and levels.are_shares_for(plane) else 1, dtype=np.result_type(plane, np.float32)
        )
        image = Image.fromarray((levels.applied(values) if levels else values).astype(np.float32, copy=False))
        return image.resize(size, Image.Resampling.BICUBIC)

    pixels = photograph.pixels
    if pixels.dtype != np.uint8 and levels is None:
        pixels = _beside_8_bit_images(pixels, photograph.name)
    if pixels.dtype != np.uint8:
        values = np.stack([resized_plane(plane) for plane in np.moveaxis(pixels, 2, 0)])
        return np.tensordot(_LUMA, values, 1)[None] if grey and len(values) == 3 else values
    image = as_pillow(pixels).convert("L" if grey else None).resize(size, Image.Resampling.BICUBIC)
    values = np.divide(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), WHITE_8, dtype=np.float32, order="C")
    if levels is None:
        return values
    if not _FEWEST_8_BIT_STEPS / WHITE_8 <= levels.white - levels.black <= 1 + 2 * _HEADROOM:
        raise UnreadableImageError(
            f"{photograph.name} has 8 bits, and the training images have more, in a range that 8 bits cannot show. "
            "Give all images in one format."
        )
    return levels.applied(values)


def _beside_8_bit_images(values: np.ndarray, name: str) -> np.ndarray:
    """Deeper pixels, for a model that learned from 8 bits. Numbers from 0 to 1 stay as they are."""
    low, high = values.min(), values.max()
    if _is_16_bit(values):
        values = values >> 8
    elif _DARKEST <= low <= high <= _BRIGHTEST:
        return values
    elif low < 0 or high > WHITE_8:
        raise UnreadableImageError(
            f"{name} holds {values.dtype} values from {low:g} to {high:g}, and the training images have 8 bits. Give "
            "it as uint8, or as floats from 0 to 1."
        )
    return values.astype(np.uint8)


def _is_16_bit(values: np.ndarray) -> bool:
    return values.dtype.name == "uint16"  # In either byte order.


def range_of(photograph: Photograph) -> np.ndarray | None:
    """The darkest and the brightest value, without dead pixels, of a photograph that has more than 8 bits."""
    if (values := photograph.pixels).dtype == np.uint8:
        return None
    step = max(1, int((values.size / _VALUES_SAMPLED) ** 0.5))
    sample = values[::step, ::step].astype(np.float64) / (_WHITE_16 if _is_16_bit(values) else 1)
    ends = np.quantile(sample, [_DEAD_PIXELS, 1 - _DEAD_PIXELS])
    return ends if ends[0] < ends[1] else np.array([sample.min(), sample.max()])


_SAMPLED = 32  # This many photographs decide the levels, and whether all are grey.
_LONGEST_SIDE = 256  # For a detector that needs one size.
_VALUES_KEPT = 1 << 26  # A fit reads its rows several times, so a quarter of a gigabyte of them stay decoded.


@dataclass(eq=False)
class ImageRows(Rows):
    """Some photographs, with the levels of a model. As rows they are N×C×H×W floats, resized to one shape."""

    photographs: Photographs
    index: np.ndarray  # Of each row among the photographs.
    row_shape: tuple[int, ...]
    levels: Levels | None
    cache: dict[int, np.ndarray] = field(default_factory=dict)  # Resized images, which all subsets share.

    in_memory = False

    @classmethod
    def of(cls, photographs: Photographs, row_shape: tuple[int, ...], levels: Levels | None) -> "ImageRows":
        if len(row_shape) != 3 or row_shape[0] not in (1, 3):
            raise ValueError(f"The model takes rows of shape {row_shape}, and not grey or colour images.")
        return cls(photographs, np.arange(len(photographs)), row_shape, levels)

    @classmethod
    def for_training(cls, photographs: Photographs, any_size: bool) -> "ImageRows":
        """The shape is the first photograph's: its own with ``any_size``, and otherwise at most 256 pixels a side."""
        if not len(photographs):
            raise ValueError("X has no images: there is nothing to fit.")
        step = -(-len(photographs) // _SAMPLED)
        sample = (photographs.read(index, least_area=1) for index in range(0, len(photographs), step))
        sizes, channels, ranges = zip(
            *((each.size, each.pixels.shape[2], range_of(each)) for each in sample), strict=True
        )
        shrink = 1 if any_size else max(1, max(sizes[0]) / _LONGEST_SIDE)
        shape = (max(channels), *(max(1, round(side / shrink)) for side in sizes[0][::-1]))
        return cls.of(photographs, shape, Levels.learn([each for each in ranges if each is not None]))

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.index), *self.row_shape)

    def name(self, row: int) -> str:
        return self.photographs.name(int(self.index[row]))

    def read(self, row: int, least_area: float | None = None) -> Photograph:
        return self.photographs.read(int(self.index[row]), least_area)

    def take(self, selection: Selection) -> np.ndarray:
        chosen, (channels, height, width) = self.index[selection].tolist(), self.row_shape
        values = np.empty((len(chosen), *self.row_shape), np.float32)
        for at, index in enumerate(chosen):
            if (image := self.cache.get(index)) is None:
                image = resized(self.photographs.read(index), self.levels, (width, height), grey=channels == 1)
                if len(self.cache) * self.width < _VALUES_KEPT:
                    self.cache[index] = image
            values[at] = image
        return values

    def subset(self, index: np.ndarray) -> "ImageRows":
        return replace(self, index=self.index[index])

    def read_as(self, row_shape: tuple[int, ...], levels: Levels | None) -> "ImageRows":
        same = (row_shape, levels) == (self.row_shape, self.levels)
        return self if same else ImageRows(self.photographs, self.index, row_shape, levels)

    def fingerprints(self) -> np.ndarray:
        return np.array([self.photographs.fingerprint(index) for index in self.index.tolist()], np.int64)

    def survey(self) -> Survey:
        """Decodes nothing, because an image is checked whenever it is read."""
        return Survey(True, sum(self.fingerprints().tolist()) % 2**64)
