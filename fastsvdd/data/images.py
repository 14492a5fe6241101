"""Photographs as a model's rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fastsvdd.data.levels import Levels, range_of, resized
from fastsvdd.data.photographs import Photograph, Photographs
from fastsvdd.data.rows import ALL, Rows, Selection, Survey

_SAMPLED = 32  # So many photographs decide the levels, and whether all are grey.
_SAMPLED_AREA = 1 << 12
_LONGEST_SIDE = 256  # For a detector that needs one size.
_VALUES_KEPT = 1 << 26  # A fit reads its rows several times, so a quarter of a gigabyte of them stay decoded.


@dataclass(eq=False)
class ImageRows(Rows):
    """Some photographs, with the levels of a model. As rows they are N×C×H×W floats, resized to one shape."""

    photographs: Photographs
    index: np.ndarray  # Of each row among the photographs.
    row_shape: tuple[int, ...]
    levels: Levels | None
    kept: dict[int, np.ndarray] = field(default_factory=dict)  # Resized images, which all subsets share.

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
        sample = photographs.sample(_SAMPLED, _SAMPLED_AREA)
        sizes, greys, ranges = zip(*((each.size, each.is_grey, range_of(each)) for each in sample), strict=True)
        shrink = 1 if any_size else max(1, max(sizes[0]) / _LONGEST_SIDE)
        shape = (1 if all(greys) else 3, *(max(1, round(side / shrink)) for side in sizes[0][::-1]))
        return cls.of(photographs, shape, Levels.learn([each for each in ranges if each is not None]))

    @cached_property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self.index), *self.row_shape)

    def name(self, row: int) -> str:
        return self.photographs.name(int(self.index[row]))

    def read(self, row: int, least_area: float | None = None) -> Photograph:
        return self.photographs.read(int(self.index[row]), least_area)

    def host(self, selection: Selection = ALL) -> np.ndarray:
        chosen, (channels, height, width) = self.index[selection].tolist(), self.row_shape
        values = np.empty((len(chosen), *self.row_shape), np.float32)
        for at, index in enumerate(chosen):
            if (image := self.kept.get(index)) is None:
                image = resized(self.photographs.read(index), self.levels, (width, height), grey=channels == 1)
                if len(self.kept) * self.width < _VALUES_KEPT:
                    self.kept[index] = image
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
