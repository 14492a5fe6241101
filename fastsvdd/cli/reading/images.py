"""A folder of images, or one image."""

from pathlib import Path

import pyarrow as pa

from fastsvdd.cli.reading.source import Batch, Source
from fastsvdd.inputs.photographs import Photographs

_IMAGES_AT_ONCE = 64


def read_images(path: str) -> Source:
    """Each image is a row, whose one column is its path below the folder."""
    photographs, folder = Photographs(path), Path(path) if Path(path).is_dir() else Path(path).parent
    names = pa.array([str(Path(each).relative_to(folder)) for each in photographs.items], pa.large_string())
    firsts = range(0, len(names), _IMAGES_AT_ONCE)
    batches = (Batch.numbered([names[first : first + _IMAGES_AT_ONCE]], first) for first in firsts)
    return Source(path, ["file"], batches, "image", stack=photographs)
