"""The one reader of images: a folder, paths, Pillow images or arrays, decoded one at a time."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastsvdd.data.image_files import (
    Pixels,
    UnreadableImageError,
    image_paths,
    is_pillow_image,
    pixels_of,
    read_file,
    size_of,
)
from fastsvdd.data.rows import as_array, is_dataset
from fastsvdd.runtime.native import is_tensor

if TYPE_CHECKING:
    from PIL import Image

_CHANNELS = (1, 3, 4)  # Grey, colour, and colour with an opacity, which is ignored.
_FORMS = "a folder, a path, a Pillow image, an H×W or H×W×C array, a list of those, or an N×C×H×W array"


@dataclass(frozen=True)
class Photograph:
    name: str  # For messages.
    pixels: Pixels
    size: tuple[int, int]  # Its own width and height. The pixels may be fewer, if fewer were asked for.

    @property
    def is_grey(self) -> bool:
        return self.pixels.mode == "L" if is_pillow_image(self.pixels) else self.pixels.shape[2] == 1


class Photographs:
    """Images of any sizes and depths. It holds what it was given, and decodes an image each time that it is read."""

    def __init__(self, X: Any) -> None:
        self.items: Any = X.items if isinstance(X, Photographs) else _items_in(X)

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        """The file's path, or else the image's position."""
        item = self.items[index] if isinstance(self.items, list) else None
        return os.fspath(item) if isinstance(item, str | os.PathLike) else f"image {index}"

    def read(self, index: int, least_area: float | None = None) -> Photograph:
        """One image. A caller that needs no more than ``least_area`` pixels may get a large one sooner, and smaller."""
        item, name = self._item(index), self.name(index)
        if isinstance(item, str | os.PathLike):
            pixels, size = read_file(item, least_area)
        else:
            pixels = pixels_of(item) if is_pillow_image(item) else _array_pixels(item, name)
            size = size_of(pixels)
        if not min(size):
            raise UnreadableImageError(f"{name} has no pixels.")
        if isinstance(pixels, np.ndarray) and pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise UnreadableImageError(f"{name} has pixels that are NaN or infinite. Fill them in.")
        return Photograph(name, pixels, size)

    def sample(self, count: int, least_area: float | None = None) -> Iterable[Photograph]:
        """At most ``count`` evenly spaced images, beginning with the first."""
        return (self.read(index, least_area) for index in range(0, len(self), -(-len(self) // count)))

    def fingerprint(self, index: int) -> int:
        """A hash of the file or of the pixels, which copies share."""
        if isinstance(item := self._item(index), str | os.PathLike):
            data = Path(item).read_bytes()
        else:
            data = np.ascontiguousarray(self.read(index).pixels).tobytes()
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


def _array_pixels(item: Any, name: str) -> Pixels:
    from PIL import Image

    values = as_array(item)
    if values.dtype.kind not in "fiub":
        raise TypeError(f"{name} must be a path, a Pillow image or an array of numbers, but is {type(item).__name__}.")
    if values.ndim == 2:
        values = values[:, :, None]
    elif values.ndim == 3 and values.shape[0] in _CHANNELS and values.shape[2] not in _CHANNELS:
        values = np.moveaxis(values, 0, 2)
    if values.ndim != 3 or values.shape[2] not in _CHANNELS:
        raise ValueError(f"{name} must be H×W, H×W×C or C×H×W with 1, 3 or 4 channels, but has shape {np.shape(item)}.")
    values = values[:, :, :3] * np.uint8(255) if values.dtype == bool else values[:, :, :3]
    if values.dtype != np.uint8 or not values.size:
        return values
    return Image.fromarray(np.ascontiguousarray(values[:, :, 0] if values.shape[2] == 1 else values))
