"""Scores photographs for ``fastsvdd score`` and ``calibrate``, says where each is strange, and writes ``--maps``."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import Image, PngImagePlugin

from fastsvdd.cli import say
from fastsvdd.core.model import Model, choose_device
from fastsvdd.data.image_files import UnreadableImageError
from fastsvdd.data.images import ImageRows
from fastsvdd.data.photographs import Photographs
from fastsvdd.data.sources import Source
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import progress

if TYPE_CHECKING:
    from fastsvdd.methods.defects.scorer import DefectScorer

Reasons = list[tuple[str, str]]  # The top_reason and the reason of each flagged photograph.

_SIGNATURE = "Software", "fastsvdd"  # In each picture's metadata, so that a later run may replace it.


class Maps:
    """The folder of ``--maps``. A picture has its photograph's path below DATA, as a PNG."""

    def __init__(self, model: Model, options: Namespace) -> None:
        self.folder, self.written = Path(options.maps), set[Path]()
        if not model.schema.accepts.any_size:
            raise ValueError(f"--maps needs a model from --method defects, and this is a {model.schema.owner}.")
        for data in options.data:
            if self.folder.resolve().is_relative_to(Path(data).resolve()):
                raise ValueError(f"The pictures in {self.folder} would be taken for photographs of {data}.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def write(self, name: Path, picture: Image.Image) -> None:
        path, copies = self.folder / name.with_suffix(".png"), 1
        while path in self.written or (path.exists() and not _is_ours(path)):  # No photograph is ever replaced.
            copies += 1
            path = path.with_name(f"{name.stem}-{copies}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(*_SIGNATURE)
        with replacing(path) as file:
            picture.save(file, "PNG", pnginfo=metadata, compress_level=1)
        self.written.add(path)

    def say(self) -> None:
        say(f"Wrote {len(self.written):,} picture{'s' * (len(self.written) != 1)} to {self.folder}.")


class Inspector:
    """Scores the photographs of one source. One that cannot be read gets a warning and no score."""

    def __init__(self, model: Model, source: Source, device: str | None, maps: Maps | None) -> None:
        self._model, self._source, self._maps = model, source, maps
        self._rows = ImageRows.of(Photographs(source.stack), model.schema.row_shape, model.schema.levels)
        self._device = choose_device(device, self._rows)
        self._advance: Callable[[int], object] = lambda done: None

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        with progress("scoring", len(self._rows), None) as self._advance:
            yield

    def inspect(self, positions: np.ndarray) -> tuple[ImageRows, np.ndarray, Reasons]:
        """The rows that could be read, all scores with NaN for the others, and the reasons."""
        scores, reasons = np.full(len(positions), np.nan), Reasons()
        if self._model.schema.accepts.any_size:
            for at, position in enumerate(positions):
                with _warning_if_unreadable():
                    scores[at] = self._find_defects(position, reasons)
                self._advance(1)
        else:
            self._score_whole(positions, scores, reasons)
        return self._rows.subset(positions[~np.isnan(scores)]), scores, reasons

    def _find_defects(self, position: int, reasons: Reasons) -> float:
        from fastsvdd.methods.defects.pictures import picture

        scorer, threshold = cast("DefectScorer", self._model.scorer), self._model.calibration.threshold
        finding = scorer.finding(self._rows, position, self._device)
        if defects := finding.defects(threshold):
            boxes = [f"box x={left}..{right} y={top}..{bottom}" for left, top, right, bottom, _ in defects]
            reasons.append((boxes[0], "; ".join(boxes)))
            if self._maps:
                name = self._name_below_data(position)
                self._maps.write(name, picture(self._rows, position, finding, threshold, str(name)))
        return finding.score

    def _score_whole(self, positions: np.ndarray, scores: np.ndarray, reasons: Reasons) -> None:
        """For a model that takes images of one size. The reason is the pixel with the largest share in the score."""
        rows, readable = replace(self._rows, kept={}), np.zeros(len(positions), bool)
        for at in range(len(positions)):
            with _warning_if_unreadable():
                readable[at] = len(rows.host(positions[at : at + 1]))
        if readable.any():
            scores[readable] = self._model.scores(rows.subset(positions[readable]), self._device)
        if len(flagged := positions[scores > self._model.calibration.threshold]):
            for position, shares in zip(flagged, self._model.explain(rows.subset(flagged), self._device), strict=True):
                centre = (np.add(np.unravel_index(shares.sum(0).argmax(), shares.shape[1:]), 0.5)) / shares.shape[1:]
                y, x = (centre * rows.read(position, least_area=1).size[::-1]).astype(int)
                reasons.append((f"pixel x={x} y={y}",) * 2)
        self._advance(len(positions))

    def _name_below_data(self, position: int) -> Path:
        name, data = Path(self._rows.name(position)), Path(self._source.path)
        return name.relative_to(data) if data.is_dir() else Path(name.name)


@contextmanager
def _warning_if_unreadable() -> Iterator[None]:
    try:
        yield
    except UnreadableImageError as error:
        say(f"warning: {error}")


def _is_ours(path: Path) -> bool:
    with suppress(OSError), Image.open(path) as image:
        return _SIGNATURE in image.info.items()
    return False
