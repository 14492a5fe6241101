"""Photographs as a model's rows: files, Pillow images or arrays, decoded one at a time and put on one scale.

Every detector imports this, so Pillow is imported only once there is an image.
"""

import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fastsvdd.data.rows import Rows, Selection, Survey, as_array, is_dataset
from fastsvdd.runtime.native import is_tensor
from fastsvdd.runtime.reporting import warn

SUFFIXES = frozenset(
    ".png .apng .jpg .jpeg .jpe .jfif .mpo .bmp .dib .gif .tif .tiff .webp .avif "  # noqa: SIM905
    ".pbm .pgm .ppm .pnm .pfm .jp2 .j2k .jpx .tga .pcx .qoi".split()
)
# Photographs that Pillow reads only with a plugin, or not at all. They are listed, so that none is skipped in silence.
FOREIGN_SUFFIXES = frozenset((".heic", ".heif", ".jxl", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"))

_CHANNELS = (1, 3, 4)  # Grey, colour, and colour with an opacity.
_FORMS = "a folder, a path, a Pillow image, an H×W or H×W×C array, a list of those, or an N×C×H×W array"
_NAMES_SHOWN = 10
WHITE_8, _WHITE_16 = 255, 65535


class UnreadableImageError(ValueError):
    """One image cannot be used, though others may be."""


class Photograph(NamedTuple):
    name: str  # For messages.
    pixels: np.ndarray  # H×W×C, with one channel or three.
    size: tuple[int, int]  # Its own width and height. The pixels may be fewer, if fewer were asked for.


# Finding the images.


def names_photographs(X: Any) -> bool:
    """Whether ``X`` can only be images: a folder, a path or a Pillow image, or a list of them."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    if isinstance(first, str):
        return first is X or os.path.isfile(first)  # noqa: PTH113  Path raises on long text.
    return isinstance(first, os.PathLike) or is_pillow_image(first)


def is_pillow_image(value: object) -> bool:
    """Nothing can be one before Pillow has been imported."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def images_in(X: Any) -> Any:
    """A sequence of paths, Pillow images or arrays. None of them is read yet."""
    if _is_path(X):
        if not (path := Path(X)).exists():
            raise FileNotFoundError(f"There is no file or folder {os.fspath(X)!r}.")
        return image_paths(path) if path.is_dir() else [X]
    if is_tensor(X) or (isinstance(X, np.ndarray) and X.dtype.kind not in "OU"):
        if X.ndim == 2 or (X.ndim == 3 and X.shape[2] in _CHANNELS):
            return [X]
        if X.ndim == 3 == len(X):
            raise ValueError(
                f"X has shape {X.shape}, which may be one colour image or three grey ones. Pass X[None] or X[:, None]."
            )
        if X.ndim not in (3, 4):
            raise ValueError(f"X must be {_FORMS}, but has shape {X.shape}.")
        return X
    if is_pillow_image(X):
        return [X]
    if is_dataset(X) and hasattr(X, "__len__"):
        return X
    if not isinstance(X, Iterable) or isinstance(X, Mapping | bytes) or hasattr(X, "columns"):
        raise TypeError(f"X must be {_FORMS}, but is a {type(X).__name__}.")
    return [image for item in X for image in (images_in(item) if _is_path(item) else [item])]


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def image_paths(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted. A warning names other files, such as a raw one beside its JPEG."""
    files = sorted(visible_files(folder))
    stems = {path.with_suffix("") for path in files if path.suffix.lower() in SUFFIXES}
    paths = [
        path
        for path in files
        if path.suffix.lower() in (SUFFIXES if path.with_suffix("") in stems else FOREIGN_SUFFIXES)
    ]
    if not paths:
        raise ValueError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))}).")
    if others := sorted(map(printable, set(files) - set(paths))):
        warn(f"Files that are not read as images ({len(others):,}): {', '.join(others[:_NAMES_SHOWN])}")
    return paths


def visible_files(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """It follows links, except those that lead back to a folder that it is already in."""
    if not path.is_dir():
        yield path
    elif not any(folder.is_relative_to(path.resolve()) for folder in above):
        for inner in path.iterdir():
            if not inner.name.startswith("."):
                yield from visible_files(inner, (*above, path.resolve()))


def printable(path: Any) -> str:
    """The path as valid text, with escapes for bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


# Decoding one, upright and with all its bits.

_ORIENTATION = 0x0112  # The EXIF tag. From 5 on, its values swap the width and the height.
_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 284, 339  # TIFF's tags.
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def _read(item: Any, name: str, least_area: float | None) -> Photograph:
    """A path, a Pillow image or an array, without its opacity."""
    if _is_path(item):
        pixels, size = _read_file(item, least_area)
    else:
        pixels, size = _pixels_of(item) if is_pillow_image(item) else _array_pixels(item, name), None
    if not pixels.size:
        raise UnreadableImageError(f"{name} has no pixels.")
    if pixels.shape[2] % 2 == 0:
        pixels, opacity = pixels[:, :, :-1], pixels[:, :, -1]
        if np.ptp(opacity) and (pixels == pixels[0, 0]).all():
            raise UnreadableImageError(
                f"{name} is one colour, with a drawing only in its opacity. Give it a background."
            )
    if not np.isfinite(pixels).all():
        raise UnreadableImageError(f"{name} has pixels that are NaN or infinite. Fill them in.")
    return Photograph(name, pixels, size or pixels.shape[1::-1])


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


def _read_file(path: Any, least_area: float | None) -> Any:
    """The file's pixels. A JPEG may be decoded smaller, down to ``least_area``, so it also gives its upright size."""
    from PIL import Image

    try:
        # Given a path, Pillow maps an uncompressed TIFF with the sides of the turned image, which scrambles it.
        with (
            Path(path).open("rb") as file,
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        ):
            image = Image.open(file)
            if least_area and image.format in ("JPEG", "MPO"):
                size, shrink = image.size, (image.width * image.height / least_area) ** 0.5
                image.draft(None, [max(1, round(side / shrink)) for side in size])  # type: ignore[arg-type]
                return _pixels_of(image), size[::-1] if image.getexif().get(_ORIENTATION, 1) >= 5 else size
            if _has_deep_colour(image):
                return _pixels_of(image).astype(np.uint16) << 8 | _low_bytes(Image.open(file)), None
            return _pixels_of(image), None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        causes = {
            Image.UnidentifiedImageError: "its format is unknown",
            Image.DecompressionBombError: f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Make it smaller",
        }
        cause = causes.get(type(error)) or str(error) or type(error).__name__
        raise UnreadableImageError(f"{printable(path)} cannot be read as an image: {cause}.") from error


def _pixels_of(image: Any) -> np.ndarray:
    """The H×W×C pixels of a Pillow image in any mode, upright and with their opacity."""
    from PIL import Image, ImageOps

    tags = image.getexif()
    # Pillow holds all wide integers as signed 32-bit ones. A TIFF is unsigned unless its sample format is 2.
    is_unsigned_tiff = image.format == "TIFF" and tags.get(_SAMPLE_FORMAT) != 2
    integers = np.uint16 if image.format == "PPM" else np.uint32 if is_unsigned_tiff else np.int32
    if tags.get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("F", "I")):
        return np.atleast_3d(np.asarray(image, integers if image.mode == "I" else None))
    mode = ("L" if Image.getmodebase(image.mode) == "L" else "RGB") + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image.convert(mode)))


def _has_deep_colour(image: Any) -> bool:
    """Whether it has 16-bit colour. It refuses the other deep files whose values Pillow would change."""
    if image.format not in ("PNG", "TIFF", "PPM"):
        return False
    codec, _, _, arguments = image.tile[0]
    raw_mode, tags, is_deep_colour = str(np.ravel(arguments)[0]), getattr(image, "tag_v2", {}), False
    is_planar = tags.get(_PLANAR_CONFIGURATION) == 2
    if image.mode.startswith(("F", "I")):
        # Pillow 11 swaps bytes that libtiff has already swapped, and forgets the depth and byte order of a plane.
        is_right = not re.search(r";\d+B", raw_mode) if codec == "libtiff" else ";" in raw_mode or not is_planar
    else:
        is_deep_ppm = codec.startswith("ppm") and raw_mode == "RGB" and arguments[1] > WHITE_8
        is_deep_colour = is_deep_ppm or ";16" in raw_mode or 16 in tags.get(_BITS_PER_SAMPLE, ())
        is_right = not is_deep_colour or (raw_mode.startswith(("RGB;", "RGBA;", "RGBX;")) and not is_planar)
    if not is_right:
        raise ValueError(
            "it has over 8 bits, in a layout that Pillow decodes wrongly. Save it without opacity, as a PNG or an "
            "uncompressed, interleaved TIFF"
        )
    return is_deep_colour


def _low_bytes(image: Any) -> np.ndarray:
    """Pillow keeps only the high byte of each colour. Told that the byte order is the other one, it keeps the low."""

    def swapped(arguments: Any) -> Any:
        """A decoder's arguments are its raw mode, or begin with it."""
        if isinstance(arguments, tuple):
            return swapped(arguments[0]), *arguments[1:]
        return arguments[:-1] + _OTHER_BYTE_ORDER[arguments[-1]]

    image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
    return _pixels_of(image)


# Putting it on the model's scale.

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
    def learn(cls, ranges: list[np.ndarray]) -> Self | None:
        """The levels of training images from their ``_range_of``, or None if none has more than 8 bits."""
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
    def restore(cls, state: dict[str, Any]) -> Self:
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


def resized(photograph: Photograph, levels: Levels | None, size: Any, grey: bool = False) -> np.ndarray:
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
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    image = image.convert("L" if grey else None).resize(size, Image.Resampling.BICUBIC)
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


def _range_of(values: np.ndarray) -> np.ndarray:
    """The darkest and the brightest of pixels that have more than 8 bits, without the dead ones."""
    ends = np.quantile(values, [_DEAD_PIXELS, 1 - _DEAD_PIXELS, 0, 1], method="nearest").astype(np.float64)
    return (ends[:2] if ends[0] < ends[1] else ends[2:]) / (_WHITE_16 if _is_16_bit(values) else 1)


# The rows.

_SAMPLED = 32  # This many photographs decide the levels, and whether all are grey.
_LONGEST_SIDE = 256  # For a detector that needs one size.
_VALUES_KEPT = 1 << 26  # A fit reads its rows several times, so a quarter of a gigabyte of them stay decoded.


@dataclass(eq=False)
class ImageRows(Rows):
    """Images of any sizes and depths, which are decoded when they are read. As rows they are floats of one shape."""

    images: Any  # What `images_in` gave.
    index: np.ndarray  # Of each row among those.
    row_shape: tuple[int, ...]
    levels: Levels | None
    cache: dict[int, np.ndarray] = field(default_factory=dict)  # Resized images, which all subsets share.

    in_memory = False

    def __post_init__(self) -> None:
        self.shape = len(self.index), *self.row_shape
        if len(self.row_shape) != 3 or self.row_shape[0] not in (1, 3):
            raise ValueError(f"The model takes rows of shape {self.row_shape}, and not grey or colour images.")

    @classmethod
    def of(cls, X: Any, row_shape: tuple[int, ...] = (1, 1, 1), levels: Levels | None = None) -> Self:
        return cls(images := images_in(X), np.arange(len(images)), row_shape, levels)

    @classmethod
    def for_training(cls, X: Any, any_size: bool) -> Self:
        """The shape is the first photograph's: its own with ``any_size``, and otherwise at most 256 pixels a side."""
        if not (rows := cls.of(X)):
            raise ValueError("X has no images: there is nothing to fit.")
        channels, ranges = 1, []
        for row in reversed(range(0, len(rows), -(-len(rows) // _SAMPLED))):  # It ends with the first, for its size.
            _, pixels, size = rows.read(row, least_area=1)
            channels = max(channels, pixels.shape[2])
            if pixels.dtype != np.uint8:
                ranges.append(_range_of(pixels))
        shrink = 1 if any_size else max(1, max(size) / _LONGEST_SIDE)
        shape = channels, *(max(1, round(side / shrink)) for side in size[::-1])
        return replace(rows, row_shape=shape, levels=Levels.learn(ranges))

    def name(self, row: int) -> str:
        """The file's path, or else the image's position."""
        return self._item(row)[1]

    def read(self, row: int, least_area: float | None = None) -> Photograph:
        """A caller that needs no more than ``least_area`` pixels may get a large image sooner, and smaller."""
        return _read(*self._item(row), least_area)

    def take(self, selection: Selection) -> np.ndarray:
        chosen, (channels, height, width) = self.subset(selection), self.row_shape
        values = np.empty(chosen.shape, np.float32)
        for row, index in enumerate(chosen.index):
            if (image := self.cache.get(index)) is None:
                image = resized(chosen.read(row), self.levels, (width, height), grey=channels == 1)
                if len(self.cache) * self.width < _VALUES_KEPT:
                    self.cache[index] = image
            values[row] = image
        return values

    def subset(self, index: Selection) -> Self:
        return replace(self, index=self.index[index])

    def fingerprints(self) -> np.ndarray:
        """A hash of each file or of its pixels, which copies share."""
        contents = (
            Path(item).read_bytes() if _is_path(item) else _read(item, name, None).pixels.tobytes()
            for item, name in map(self._item, range(len(self)))
        )
        return np.frombuffer(b"".join(hashlib.sha256(data).digest()[:8] for data in contents), ">i8").astype(np.int64)

    def survey(self) -> Survey:
        """Decodes no file, because an image is checked whenever it is read."""
        return Survey(True, sum(self.fingerprints().tolist()) % 2**64)

    def _item(self, row: int) -> tuple[Any, str]:
        """A row's path, Pillow image or array, and its name."""
        item = self.images[index := int(self.index[row])]
        if is_dataset(self.images) and isinstance(item, tuple | list):
            item = item[0]  # Of (image, label).
        # Pillow might scramble a file that it has opened and not yet decoded, or cut it to 8 bits.
        is_unread = getattr(item, "format", None) in ("TIFF", "PNG") and getattr(item, "tile", None)
        if is_unread and not item.tell() and Path(item.filename).is_file():
            item = item.filename
        return item, printable(item) if _is_path(item) else f"image {index}"
