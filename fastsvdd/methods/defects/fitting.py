"""``DefectDetector``'s method: remember the patches of good photographs, and score each photograph without its own."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastsvdd.core.calibration import scores_needed
from fastsvdd.core.model import Model, Parameters
from fastsvdd.data.image_files import some_names
from fastsvdd.data.images import ImageRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.scaling import LinearScaling
from fastsvdd.data.training import Training
from fastsvdd.methods.backbones import PatchNetwork
from fastsvdd.methods.defects.findings import image_scores
from fastsvdd.methods.defects.scorer import (
    LARGEST_SIZE,
    DefectScorer,
    Memory,
    centred,
    describe,
    joined,
    projected,
    read_pixels,
)
from fastsvdd.runtime.array_ops import Centers, cover
from fastsvdd.runtime.parameters import require_integer, require_number
from fastsvdd.runtime.reporting import progress, warn
from fastsvdd.runtime.torch_settings import full_precision
from fastsvdd.runtime.values import on_device

FeaturesOf = Callable[[int], list[Tensor]]  # A photograph's patches × features, for each depth.

_CENTERS = 4096  # For each depth. The search then takes a fifteenth of the backbone's time.
_DIRECTIONS = 96  # Twice as many were no more accurate, and the search takes time in proportion.
_PHOTOGRAPHS_SAMPLED, _PATCHES_SAMPLED = 64, 512  # The directions are learned from this many patches of each.
_PATCHES_AT_ONCE = 1 << 17  # Centres are chosen among these and the centres so far.
_BYTES_CACHED = 1 << 29  # Of features, which need not be computed again: about 550 photographs at the default size.
_FOLDS = 8
_USUAL_DRIFT = 0.95  # A quantile of the photographs.
_CALIBRATION_ALARMS = 20  # Calibration scores as many photographs as would raise this many false alarms.

# A photograph is a suspect if some of its patches are unlike those of all but a few reference photographs.
_REFERENCES, _SUPPORT = 12, 4
_SUSPECT_MADS = 4.45  # Median absolute deviations of the logarithm of that score: three standard ones of a Gaussian.
_LEAST_SUSPECT_GAP = 0.24  # Among photographs that are nearly the same, a speck of noise makes no suspect.

# Where one photograph is all that there is, a copy of it is turned by this angle in radians, and enlarged.
_TURN, _ZOOM = 0.05, 1.08
_ANOTHER_PART = 1.9  # Other good bottles and commutators scored 1.3 to 2.1 times as much as such a copy.


@dataclass(eq=False, repr=False, kw_only=True)
class Settings(Parameters):
    """``DefectDetector`` describes these."""

    backbone: str | os.PathLike[str] = field(default="facebook/dinov2-small", kw_only=False)
    size: int = 280
    nu: float = 0.1

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.backbone, str | os.PathLike):
            raise TypeError(f"backbone must be a Hugging Face model's name or folder, but is {self.backbone!r}.")
        if self.false_alarm_rate is None:
            raise ValueError("false_alarm_rate must be a number, because this method has no boundary of its own.")
        require_integer("size", self.size, 1, LARGEST_SIZE)
        require_number("nu", self.nu, 0, 0.5, "[]")


class MemoryLearner:
    """Learns the ``Memory`` of one depth, and knows which group of photographs each part of it came from."""

    def __init__(self, sampled: list[tuple[Tensor, Tensor]], groups: np.ndarray) -> None:
        """``sampled`` has each photograph's mean features, and some of its patches."""
        means = torch.stack([mean for mean, _ in sampled])
        self.mean, width = means.mean(0), means.shape[1]
        self.drift = float((means - self.mean).norm(dim=1).quantile(_USUAL_DRIFT, interpolation="lower"))
        self.scatters = torch.zeros(_FOLDS, width, width)
        for (mean, patches), group in zip(sampled, groups, strict=False):
            self.scatters[group % _FOLDS].addmm_((patches - mean).T, patches - mean)
        self.directions = self._directions(self.scatters.sum(0))
        self.centers, self.owners = torch.empty(0, width), groups[:0]  # With all their features, sorted by group.

    def centred(self, features: Tensor) -> Tensor:
        return centred(features.float(), self.mean, self.drift)

    def add(self, photographs: list[Tensor], groups: np.ndarray, generator: np.random.Generator) -> None:
        """Chooses centres that cover the old centres and these photographs' patches."""
        features = torch.cat([self.centers, *map(self.centred, photographs)])
        owners = np.append(self.owners, groups.repeat([len(each) for each in photographs]))
        chosen = cover((features @ self.directions).numpy(), _CENTERS, generator)
        chosen = chosen[owners[chosen].argsort(kind="stable")]
        self.centers, self.owners = features[chosen], owners[chosen]

    def memory(self, without_fold: int | None = None) -> Memory:
        left_out = 0 if without_fold is None else self.scatters[without_fold]
        directions = self._directions(self.scatters.sum(0) - left_out)
        return Memory(self.mean, self.drift, directions, self.centers @ directions)

    @staticmethod
    def _directions(scatter: Tensor) -> Tensor:
        return torch.linalg.eigh(scatter).eigenvectors[:, -_DIRECTIONS:].contiguous()


def fit(training: Training, settings: Settings, scores_all: bool = False) -> tuple[Model, np.ndarray]:
    """Returns the model and, with ``scores_all``, the score that each photograph gets when it is left out."""
    rows, device, size, rate = training.rows, training.device, settings.size, settings.false_alarm_rate
    assert isinstance(rows, ImageRows) and rate is not None  # noqa: PT018
    network, generator = PatchNetwork.pretrained(settings.backbone), training.sampler
    if size < network.patch:
        raise ValueError(f"size must be at least the {network.patch} pixels of a patch, but is {size}.")

    # Copies would vouch for each other, so one of them stands for all.
    _, firsts, originals = np.unique(rows.fingerprints(), return_index=True, return_inverse=True)
    order = generator.permutation(np.sort(firsts))
    place = order.argsort()[np.sort(order).searchsorted(firsts[originals])]  # Of each row's original, in `order`.
    groups = np.unique(order if training.groups is None else training.groups[order], return_inverse=True)[1]
    placed, cache = on_device(network, device), dict[int, list[Tensor]]()

    def features_of(at: int) -> list[Tensor]:
        if at in cache:
            return cache[at]
        with full_precision(device):
            grids = describe(placed, read_pixels(rows, order[at], size, network.patch)[0].to(device))
        depths = [grid.flatten(0, 2).half().cpu() for grid in grids]
        if len(cache) * len(depths) * depths[-1].nbytes < _BYTES_CACHED:
            cache[at] = depths
        advance(1)
        return depths

    with progress("learning", len(order), training.verbose) as advance:
        learners, suspects = _learn(features_of, groups, settings.nu, generator)
    scorer = DefectScorer(network, size, [each.memory() for each in learners], training.schema.row_shape, [])

    unseen, is_set_aside = np.full(len(order), np.nan), np.zeros(len(order), bool)
    if groups.any():
        is_suspect = np.isin(range(len(order)), suspects)
        is_wanted = scores_all | (np.arange(len(order)) < scores_needed(rate, _CALIBRATION_ALARMS))
        unseen = _held_out_scores(learners, features_of, groups, is_wanted | is_suspect, training.verbose)
        # Suspects that the other photographs' threshold flags would raise it, and so hide their like.
        is_set_aside = is_suspect & (unseen > scorer.calibration(unseen[is_wanted & ~is_suspect], rate).threshold)
        known = unseen[is_wanted & ~is_set_aside]
    else:
        known = np.array([_ANOTHER_PART * _score_of_turned_copy(scorer, rows.subset(order), device)])

    if suspects := np.flatnonzero(is_set_aside[place]).tolist():
        warn(
            f"{len(suspects)} of the {len(rows)} training photographs look defective, and were not learned: "
            f"{some_names(list(map(rows.name, suspects)))}. If they are good, fit with nu=0."
        )
    preparation = Preparation(training.schema, None, LinearScaling())
    return Model(preparation, replace(scorer, suspects=suspects), scorer.calibration(known, rate)), unseen[place]


def _learn(
    features_of: FeaturesOf, groups: np.ndarray, nu: float, generator: np.random.Generator
) -> tuple[list[MemoryLearner], list[int]]:
    """Learns from photographs in random order, a batch at a time. It also returns those that gave no centres."""
    sampled, sampled_groups = [], groups[:_PHOTOGRAPHS_SAMPLED]
    for depths in map(features_of, range(len(sampled_groups))):
        chosen = generator.permutation(len(depths[0]))[:_PATCHES_SAMPLED]
        sampled.append([(features.float().mean(0), features[chosen]) for features in depths])
    learners = [MemoryLearner(list(depth), groups) for depth in zip(*sampled, strict=True)]

    middle = len(learners) // 2
    learner, references = learners[middle], {}
    for at in np.sort(np.unique(sampled_groups, return_index=True)[1])[:_REFERENCES]:
        mean, patches = sampled[at][middle]
        references[groups[at]] = Centers(((patches - mean) @ learner.directions).numpy())

    def supported_score(at: int) -> float:
        """The score if each patch had to be like those of several other groups, which share no defect by chance."""
        if len(references) <= _SUPPORT:
            return 1.0
        points, remainders = projected(learner.centred(batch[at][middle]), learner.directions)
        distances = [centers.distances(points.numpy()) for group, centers in references.items() if group != groups[at]]
        return float(image_scores(joined([torch.from_numpy(np.sort(distances, 0)[_SUPPORT - 1]) + remainders])))

    scores, suspects = list[float](), list[int]()
    for positions in np.array_split(range(len(groups)), math.ceil(len(groups) * len(depths[0]) / _PATCHES_AT_ONCE)):
        batch = {at: features_of(at) for at in positions}
        scores += map(supported_score, batch)
        suspects += [at for at in _outliers(np.log(scores), nu) if at in batch]
        if trusted := [at for at in batch if at not in suspects]:
            for depth, each in enumerate(learners):
                each.add([batch[at][depth] for at in trusted], groups[trusted], generator)
    return learners, suspects


def _outliers(values: np.ndarray, nu: float) -> np.ndarray:
    """The positions of the values far above the others: at most a share ``nu``, and fewer than half."""
    gaps = values - np.median(values)
    largest = np.argsort(-gaps)[: min(math.ceil(nu * len(gaps)), (len(gaps) - 1) // 2)]
    return largest[gaps[largest] > max(_LEAST_SUSPECT_GAP, _SUSPECT_MADS * np.median(abs(gaps)))]


def _held_out_scores(
    learners: list[MemoryLearner], features_of: FeaturesOf, groups: np.ndarray, chosen: np.ndarray, verbose: bool | None
) -> np.ndarray:
    """The chosen photographs' scores, each without its group's centres and its fold's say in the directions."""
    scores, folds = np.full(len(groups), np.nan), groups % _FOLDS
    with progress("calibrating", chosen.sum(), verbose) as advance:
        for fold in set(folds[chosen]):
            memories = [learner.memory(fold) for learner in learners]
            for at in np.flatnonzero(chosen & (folds == fold)).tolist():
                distances = []
                for learner, memory, features in zip(learners, memories, features_of(at), strict=True):
                    own_centers = learner.owners.searchsorted([groups[at], groups[at] + 1])
                    distances.append(memory(features.float(), np.tile(own_centers, (len(features), 1)))[0])
                scores[at] = image_scores(joined(distances))
                advance(1)
    return scores


def _score_of_turned_copy(scorer: DefectScorer, rows: ImageRows, device: str) -> float:
    """With no other photograph to leave out, a slightly turned and enlarged one stands in for the next part."""
    pixels, size = read_pixels(rows, 0, scorer.size, scorer.network.patch)
    aspect = pixels.shape[-2] / pixels.shape[-1]
    turn = torch.tensor([[[1, -_TURN * aspect, 0], [_TURN / aspect, 1, 0]]]) / _ZOOM
    grid = functional.affine_grid(turn, list(pixels.shape), align_corners=False)
    return scorer.inspect(functional.grid_sample(pixels, grid, "bicubic", "border", False), size, device).score
