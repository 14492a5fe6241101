"""A folder of images."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from fastsvdd.cli.reading.source import Batch, Source

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif")
_LONGEST_SIDE = 256


class ImageFiles(Dataset[np.ndarray]):
    """The files as 8-bit C×H×W arrays of one shape: the given one, or the first file's, at most 256 pixels a side."""

    def __init__(self, paths: list[Path], shape: tuple[int, ...] | None) -> None:
        self.paths = paths
        if shape is None:
            sample = [self._open(path) for path in paths[:: 1 + len(paths) // 20]]
            grey = all(Image.getmodebase(image.mode) == "L" for image in sample)
            shrink = max(1, max(sample[0].size) / _LONGEST_SIDE)
            shape = (1 if grey else 3, *(max(1, round(side / shrink)) for side in sample[0].size[::-1]))
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise ValueError(f"The model takes rows of shape {shape}, and not grey or colour images.")
        self.shape = (len(paths), *shape)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        _, channels, height, width = self.shape
        image = self._open(self.paths[index]).convert("L" if channels == 1 else "RGB").resize((width, height))
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    @staticmethod
    def _open(path: Path) -> Image.Image:
        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path} cannot be read as an image: {error}") from error
        if image.mode.startswith("I"):  # Pillow would cut 16 bits off at 255.
            return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        return image


def read_images(folder: str, shape: tuple[int, ...] | None) -> Source:
    found = (path for path in Path(folder).rglob("*") if path.suffix.lower() in _SUFFIXES)
    paths = sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    if not paths:
        raise ValueError(f"{folder} holds no images ({', '.join(_SUFFIXES)}).")
    names = pa.array([str(path.relative_to(folder)) for path in paths], pa.large_string())
    batches = (Batch.numbered([names[first : first + 256]], first) for first in range(0, len(paths), 256))
    return Source(folder, ["file"], batches, "image", stack=ImageFiles(paths, shape))
