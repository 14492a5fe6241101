"""Finds image files, and decodes them upright and with all their bits.

Every detector imports this, so Pillow is imported only once there is an image.
"""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from fastsvdd.runtime.reporting import warn

if TYPE_CHECKING:
    from PIL import Image
    from typing_extensions import TypeIs

SUFFIXES = frozenset(
    ".png .apng .jpg .jpeg .jpe .jfif .mpo .bmp .dib .gif .tif .tiff .webp .avif "  # noqa: SIM905
    ".pbm .pgm .ppm .pnm .pfm .jp2 .j2k .jpx .tga .pcx .qoi".split()
)
# Photographs that Pillow reads only with a plugin, or not at all. They are listed, so that none is skipped in silence.
FOREIGN_SUFFIXES = frozenset((".heic", ".heif", ".jxl", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"))

_ORIENTATION = 0x0112  # The EXIF tag. From 5 on, its values swap the width and the height.
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 284, 339  # TIFF's tags.
_NAMES_SHOWN = 10
WHITE_8 = 255


class UnreadableImageError(ValueError):
    """One image cannot be used, though others may be."""


def is_pillow_image(value: object) -> TypeIs[Image.Image]:
    """Nothing can be one before Pillow has been imported."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def printable(path: str | os.PathLike[str]) -> str:
    """The path as valid text, with escapes for bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def image_paths(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted. A warning names other files, such as a raw one beside its JPEG."""
    files = sorted(visible_files(folder, ()))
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


def visible_files(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """It follows links, except those that lead back to a folder that it is already in."""
    if not path.is_dir():
        yield path
    elif not any(folder.is_relative_to(path.resolve()) for folder in above):
        for inner in path.iterdir():
            if not inner.name.startswith("."):
                yield from visible_files(inner, (*above, path.resolve()))


def read_file(path: str | os.PathLike[str], least_area: float | None = None) -> tuple[np.ndarray, tuple[int, int]]:
    """The file's pixels, and its upright width and height. A JPEG may be decoded smaller, down to ``least_area``."""
    from PIL import Image

    try:
        # Given a path, Pillow maps an uncompressed TIFF with the sides of the turned image, which scrambles it.
        with (
            Path(path).open("rb") as file,
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        ):
            return _decode(file, least_area)
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        causes = {
            Image.UnidentifiedImageError: "its format is unknown",
            Image.DecompressionBombError: f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Make it smaller",
        }
        cause = causes.get(type(error)) or str(error) or type(error).__name__
        raise UnreadableImageError(f"{printable(path)} cannot be read as an image: {cause}.") from error


def pixels_of(image: Image.Image) -> np.ndarray:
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


def as_pillow(values: np.ndarray) -> Image.Image:
    """H×W×C values from 0 to 255 as a grey or a colour image."""
    from PIL import Image

    return Image.fromarray((values[:, :, 0] if values.shape[2] == 1 else values).astype(np.uint8))


def _decode(file: BinaryIO, least_area: float | None) -> tuple[np.ndarray, tuple[int, int]]:
    from PIL import Image

    image = Image.open(file)
    if least_area and image.format in ("JPEG", "MPO"):
        width, height = image.size
        shrink = (width * height / least_area) ** 0.5
        image.draft(None, (max(1, round(width / shrink)), max(1, round(height / shrink))))
        return pixels_of(image), (height, width) if image.getexif().get(_ORIENTATION, 1) >= 5 else (width, height)
    has_low_bytes, pixels = _needs_two_passes(image), pixels_of(image)
    if has_low_bytes:
        # Pillow keeps only the high byte of each colour. Told that the byte order is the other one, it keeps the low.
        image = Image.open(file)
        image.tile = list(map(_in_other_byte_order, image.tile))
        pixels = pixels.astype(np.uint16) << 8 | pixels_of(image)
    return pixels, pixels.shape[1::-1]


def _needs_two_passes(image: Any) -> bool:
    """Whether it has 16-bit colour. It refuses the other deep files whose values Pillow would change."""
    if image.format not in ("PNG", "TIFF", "PPM"):
        return False
    codec, _, _, arguments = image.tile[0]
    raw_mode, tags, is_deep_colour = _raw_mode(arguments), getattr(image, "tag_v2", {}), False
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


def _raw_mode(arguments: Any) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _in_other_byte_order(tile: Any) -> Any:
    mode = _raw_mode(tile.args)
    mode = mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]]
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
