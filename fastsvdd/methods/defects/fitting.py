"""Fits a model to photographs: describes them, runs the method, and calibrates."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastsvdd.core.calibration import scores_needed
from fastsvdd.core.model import Model
from fastsvdd.data.columns import LinearScaling
from fastsvdd.data.images import ImageRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.training import Training
from fastsvdd.methods.backbones.patch_network import PatchNetwork
from fastsvdd.methods.defects import method
from fastsvdd.methods.defects.patches import describe_one, read_pixels, require_size
from fastsvdd.methods.defects.scorer import DefectScorer
from fastsvdd.runtime.parameters import require_number
from fastsvdd.runtime.reporting import progress, warn
from fastsvdd.runtime.values import on_device

_BYTES_KEPT = 1 << 29  # Of features, which need not be computed again: about 550 photographs at the default size.
_CALIBRATION_ALARMS = 20  # Calibration scores as many photographs as would raise so many false alarms.
_SUSPECTS_NAMED = 10

# Where one photograph is all that there is, a second look at it is turned by this angle in radians, and enlarged.
_TURN, _ZOOM = 0.05, 1.08
_ANOTHER_PART = 1.9  # Other good bottles and commutators scored 1.3 to 2.1 times as much as such a look.


@dataclass(frozen=True)
class Settings:
    """``DefectDetector`` describes these."""

    backbone: str | os.PathLike[str]
    size: int
    nu: float
    false_alarm_rate: float

    def __post_init__(self) -> None:
        if not isinstance(self.backbone, str | os.PathLike):
            raise TypeError(f"backbone must be a Hugging Face model's name or folder, but is {self.backbone!r}.")
        require_size(self.size)
        require_number("nu", self.nu, 0, 0.5, "[]")
        require_number("false_alarm_rate", self.false_alarm_rate, 0, 1)


class Descriptions:
    """Computes the features of photographs, and keeps those of the first ones."""

    def __init__(self, rows: ImageRows, network: PatchNetwork, size: int, device: str) -> None:
        self.rows, self.network, self.size, self.device = rows, on_device(network, device), size, device
        self._kept: dict[int, list[Tensor]] = {}
        self._bytes = 0

    def of(self, row: int) -> list[Tensor]:
        if row in self._kept:
            return self._kept[row]
        depths = self.of_pixels(self.pixels(row))
        if self._bytes < _BYTES_KEPT:
            self._kept[row] = depths
            self._bytes += sum(features.nbytes for features in depths)
        return depths

    def pixels(self, row: int) -> Tensor:
        return read_pixels(self.rows, row, self.size, self.network.patch)[0]

    def of_pixels(self, pixels: Tensor) -> list[Tensor]:
        return [grid.flatten(0, 1).half().cpu() for grid in describe_one(self.network, pixels, self.device)]


def fit(training: Training, settings: Settings, scores_all: bool = False) -> tuple[Model, np.ndarray]:
    """Returns the model and, with ``scores_all``, the score that each photograph gets when it is left out."""
    assert isinstance(training.rows, ImageRows)
    network, generator = PatchNetwork.pretrained(settings.backbone), training.sampler
    if settings.size < network.patch:
        raise ValueError(f"size must be at least the {network.patch} pixels of a patch, but is {settings.size}.")

    # Copies would vouch for each other, so one of them stands for all.
    _, firsts, originals = np.unique(training.rows.fingerprints(), return_index=True, return_inverse=True)
    order = generator.permutation(np.sort(firsts))
    groups = np.unique(order if training.groups is None else training.groups[order], return_inverse=True)[1]
    descriptions = Descriptions(training.rows.subset(order), network, settings.size, training.device)
    with progress("learning", len(order), training.verbose) as advance:
        learned = method.learn(_counted(descriptions.of, advance), groups, settings.nu, generator)
    scorer = DefectScorer(network, settings.size, learned.memories(), training.schema.row_shape, [])

    unseen, rate = np.full(len(order), np.nan), settings.false_alarm_rate
    if groups.any():
        wanted = len(order) if scores_all else min(len(order), scores_needed(rate, _CALIBRATION_ALARMS))
        chosen = np.union1d(np.arange(wanted), learned.suspects)
        with progress("calibrating", len(chosen), training.verbose) as advance:
            unseen[chosen] = method.unseen_scores(learned, _counted(descriptions.of, advance), groups, chosen)
        suspects = _confirmed(learned.suspects, unseen, scorer, rate)
        known = np.delete(unseen[:wanted], suspects[suspects < wanted])
    else:
        suspects, known = np.empty(0, np.int64), _score_of_a_second_look(scorer, descriptions)

    place = np.argsort(order)[np.searchsorted(np.sort(order), firsts[originals])]  # Of each row's original, in `order`.
    scorer = replace(scorer, suspects=np.flatnonzero(np.isin(place, suspects)).tolist())
    _warn_of(scorer.suspects, training.rows)
    return Model(Preparation(training.schema, None, LinearScaling()), scorer, scorer.calibration(known, rate)), unseen[
        place
    ]


def _counted(describe: method.Describe, advance: Callable[[int], object]) -> method.Describe:
    """``describe``, which advances a progress bar for each new photograph."""
    seen = set()

    def counting(row: int) -> list[Tensor]:
        depths = describe(row)
        advance(row not in seen)
        seen.add(row)
        return depths

    return counting


def _confirmed(suspects: np.ndarray, unseen: np.ndarray, scorer: DefectScorer, rate: float) -> np.ndarray:
    """The suspects that the other photographs' threshold flags. They would raise it, and so hide their like."""
    others = np.delete(unseen, suspects)
    return suspects[unseen[suspects] > scorer.calibration(others[~np.isnan(others)], rate).threshold]


def _score_of_a_second_look(scorer: DefectScorer, descriptions: Descriptions) -> np.ndarray:
    """With no other photograph to leave out, a slightly turned and enlarged one stands in for the next part."""
    pixels = descriptions.pixels(0)[None]
    _, _, height, width = pixels.shape
    turn = torch.tensor([[1, -_TURN * height / width, 0], [_TURN * width / height, 1, 0]]) / _ZOOM
    grid = functional.affine_grid(turn[None], list(pixels.shape), align_corners=False)
    altered = functional.grid_sample(pixels, grid, "bicubic", "border", align_corners=False)[0]
    return np.array([_ANOTHER_PART * scorer.inspect(altered, (width, height), descriptions.device).score])


def _warn_of(suspects: list[int], rows: ImageRows) -> None:
    if suspects:
        names = ", ".join(map(rows.name, suspects[:_SUSPECTS_NAMED])) + ", ..." * (len(suspects) > _SUSPECTS_NAMED)
        warn(
            f"{len(suspects)} of the {len(rows)} training photographs look defective, and were not learned: {names}. "
            "If they are good, fit with nu=0."
        )
