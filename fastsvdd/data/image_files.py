"""Finds image files, and decodes them upright and with all their bits.

Every detector imports this, so Pillow is imported only once there is an image.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from PIL import Image, ImageFile
    from typing_extensions import TypeIs

SUFFIXES = frozenset(
    f".{name}"
    for names in (
        "png apng jpg jpeg jpe jfif mpo bmp dib gif tif tiff webp avif",
        "pbm pgm ppm pnm pfm jp2 j2k jpx tga pcx qoi",
    )
    for name in names.split()
)
# Photographs that Pillow reads only with a plugin, or not at all. They are listed, so that none is skipped in silence.
_FOREIGN_SUFFIXES = frozenset((".heic", ".heif", ".jxl", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"))

# What Pillow's decoders raise on a damaged file.
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError)
_ORIENTATION = 0x0112  # The EXIF tag. From 5 on, its values swap the width and the height.
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Pixels: TypeAlias = "Image.Image | np.ndarray"  # An 8-bit image in mode L or RGB, or a deeper one as an H×W×C array.


class UnreadableImageError(ValueError):
    """One image cannot be used, though others may be."""


def is_pillow_image(value: object) -> TypeIs[Image.Image]:
    """Nothing can be one before Pillow has been imported."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def image_paths(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted. Hidden files and a raw file beside its JPEG do not count."""
    visible = [
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts) and not path.is_dir()
    ]
    paths = [path for path in visible if path.suffix.lower() in SUFFIXES]
    stems = {path.with_suffix("") for path in paths}
    paths += [
        path for path in visible if path.suffix.lower() in _FOREIGN_SUFFIXES and path.with_suffix("") not in stems
    ]
    if not paths:
        raise ValueError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))}).")
    return sorted(paths)


def read_file(path: str | os.PathLike[str], least_area: float | None = None) -> tuple[Pixels, tuple[int, int]]:
    """The file's pixels, and its upright width and height. A JPEG may be decoded smaller, down to ``least_area``."""
    from PIL import Image

    try:
        # Given a path, Pillow maps an uncompressed TIFF with the sides of the turned image, which scrambles it.
        with Path(path).open("rb") as file:
            return _decode(file, least_area)
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImageError(f"{path} cannot be read as an image: {cause}.") from error


def pixels_of(image: Image.Image) -> Pixels:
    """The pixels of a Pillow image in any mode, upright."""
    from PIL import Image, ImageOps

    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)[:, :, None]
        # Pillow holds the 16 bits of some formats in 32.
        return values.astype(np.uint16) if image.mode != "F" and 0 <= values.min() <= values.max() < 1 << 16 else values
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    image.load()
    return image if image.mode == mode else image.convert(mode)


def _decode(file: BinaryIO, least_area: float | None) -> tuple[Pixels, tuple[int, int]]:
    from PIL import Image

    image = Image.open(file)
    if _has_16_bit_colour(image):
        return _read_16_bit_colour(file)
    width, height = image.size
    if least_area and image.format in ("JPEG", "MPO") and (shrink := (width * height / least_area) ** 0.5) >= 2:
        image.draft(None, (max(1, round(width / shrink)), max(1, round(height / shrink))))
        turned = image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
        return pixels_of(image), (height, width) if turned else (width, height)
    pixels = pixels_of(image)
    return pixels, size_of(pixels)


def size_of(pixels: Pixels) -> tuple[int, int]:
    """The width and the height."""
    return pixels.size if is_pillow_image(pixels) else (pixels.shape[1], pixels.shape[0])


def _raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _has_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    modes = ("RGB;16", "RGBA;16", "RGBX;16")
    return image.format in ("PNG", "TIFF") and any(_raw_mode(tile).startswith(modes) for tile in image.tile)


def _read_16_bit_colour(file: BinaryIO) -> tuple[Pixels, tuple[int, int]]:
    """Pillow keeps only the high byte of each colour. Told that the byte order is the other one, it keeps the low."""
    from PIL import Image

    def swapped(tile: ImageFile._Tile) -> ImageFile._Tile:
        mode = _raw_mode(tile)[:-1] + _OTHER_BYTE_ORDER[_raw_mode(tile)[-1]]
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    high = np.asarray(pixels_of(Image.open(file)), np.uint16)
    image = Image.open(file)
    image.tile = [swapped(tile) for tile in image.tile]
    pixels = high << 8 | np.asarray(pixels_of(image))
    return pixels, size_of(pixels)
