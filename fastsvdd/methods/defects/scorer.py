"""A fitted ``DefectDetector``'s scorer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.images import ImageRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import Rows
from fastsvdd.methods.backbones.patch_network import PatchNetwork
from fastsvdd.methods.defects.findings import Finding
from fastsvdd.methods.defects.memory import Memory, image_scores, joined
from fastsvdd.methods.defects.patches import describe, read_pixels, require_size, seen_size
from fastsvdd.methods.defects.pictures import picture
from fastsvdd.runtime.files import State
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.reporting import progress
from fastsvdd.runtime.torch_settings import full_precision
from fastsvdd.runtime.values import cpu_by_default

# What another number of threads or a GPU may add to a score. Bfloat16 may add more: see docs/defects.md.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-3, 1e-4


@dataclass(frozen=True, eq=False)
class DefectScorer(Scorer):
    network: PatchNetwork
    size: int
    memories: list[Memory]  # One for each depth of the network.
    image_shape: tuple[int, ...]  # Of the first training photograph, which an exported graph takes.
    suspects: list[int]  # The training photographs that look defective.

    def findings(self, rows: Rows, device: str, verbose: bool | None = False) -> Iterator[Finding]:
        """Inspects one photograph after another."""
        assert isinstance(rows, ImageRows)
        with progress("inspecting", len(rows), verbose) as advance:
            for row in range(len(rows)):
                yield self.finding(rows, row, device)
                advance(1)

    def finding(self, rows: ImageRows, row: int, device: str) -> Finding:
        return self.inspect(*read_pixels(rows, row, self.size, self.network.patch), device)

    def locate_defects(
        self, rows: ImageRows, row: int, device: str, threshold: float, on_picture: Callable[[Any], object] | None
    ) -> tuple[float, list[str]]:
        """A photograph's score and its boxes in words, for ``inspect_photographs``."""
        finding = self.finding(rows, row, device)
        defects = finding.defects(threshold)
        if defects and on_picture:
            on_picture(picture(rows, row, finding, threshold))
        return finding.score, [f"box x={left}..{right} y={top}..{bottom}" for left, top, right, bottom, _ in defects]

    def inspect(self, pixels: Tensor, own_size: tuple[int, int], device: str) -> Finding:
        module = self.module_on(device)
        with torch.no_grad(), cpu_by_default(), full_precision(device):
            distances, points = module.distances(pixels[None].to(device))
        return Finding(distances[0].cpu(), points[0], own_size)

    def score_rows(self, rows: Rows, preparation: Preparation, device: str, verbose: bool | None) -> np.ndarray:
        return np.array([finding.score for finding in self.findings(rows, device, verbose)], np.float64)

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        return _RELATIVE_ROUNDING * scores + _ABSOLUTE_ROUNDING

    def module(self) -> "DefectModule":
        return DefectModule(self)

    def state(self) -> State:
        memories = {str(depth): memory.state() for depth, memory in enumerate(self.memories)}
        return {"network": self.network.state(), "size": self.size, "memories": memories, "suspects": self.suspects}

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, nn.Module]) -> "DefectScorer":
        require_size(state["size"])
        network = PatchNetwork.restore(state["network"])
        memories = [Memory.restore(state["memories"][str(depth)]) for depth in range(len(network.depths))]
        scorer = cls(network, state["size"], memories, preparation.schema.row_shape, list(map(int, state["suspects"])))
        patch = network.patch
        scorer.inspect(torch.zeros(3, patch, patch), (patch, patch), CPU)  # This shows that the parts fit together.
        return scorer


class DefectModule(nn.Module):
    def __init__(self, scorer: DefectScorer) -> None:
        super().__init__()
        self.network, self.memories = scorer.network, nn.ModuleList(memory.module() for memory in scorer.memories)
        self.image_shape = _, height, width = scorer.image_shape
        self.seen = seen_size((width, height), scorer.size, scorer.network.patch)

    def forward(self, values: Tensor, out_of_range: None) -> Tensor:
        """The scores of flattened images of ``image_shape``."""
        images = values.float().unflatten(1, self.image_shape)
        images = functional.interpolate(images, self.seen[::-1], mode="bicubic", antialias=True)
        return image_scores(self.distances(images)[0].flatten(1))

    def distances(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The N × rows × columns distances of images at the size that the backbone sees, and the patches' points."""
        depths = describe(self.network, images)
        results = [memory(grid.flatten(1, 2)) for memory, grid in zip(self.memories, depths, strict=True)]
        distances, points = joined([each for each, _ in results]), torch.cat([each for _, each in results], -1)
        return distances.unflatten(1, depths[0].shape[1:3]), points.unflatten(1, depths[0].shape[1:3])
