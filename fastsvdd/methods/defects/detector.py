"""``DefectDetector``: it remembers the patches of good photographs, and scores each photograph without its own."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from fastsvdd.core.calibration import scores_needed
from fastsvdd.core.detector import Detector, Values, like
from fastsvdd.core.model import Model, choose_device
from fastsvdd.data.images import ImageRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.scaling import LinearScaling
from fastsvdd.data.schema import Accepts, listed
from fastsvdd.data.training import Training
from fastsvdd.methods.backbones import PatchNetwork
from fastsvdd.methods.defects.scorer import (
    LARGEST_SIZE,
    Defect,
    DefectScorer,
    Finding,
    Memory,
    describe,
    image_scores,
    joined,
    picture,
    read_pixels,
)
from fastsvdd.ops import nearest_distance
from fastsvdd.runtime.array_ops import cover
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
_FOLDS = 12
_USUAL_DRIFT = 0.95  # A quantile of the photographs.
_CALIBRATION_ALARMS = 20  # Calibration scores as many photographs as would raise this many false alarms.

# Each fold gives one reference photograph. A suspect has patches that fewer than this many references have too.
_SUPPORT = 4
_SUSPECT_MADS = 4.45  # Median absolute deviations of the logarithm of that score: three standard ones of a Gaussian.
_LEAST_SUSPECT_GAP = 0.24  # Among photographs that are nearly the same, a speck of noise makes no suspect.

# Where one photograph is all that there is, an enlarged copy of it is scored. Other good bottles, commutators and
# magnetic tiles scored 1.3 to 2.1 times as much as such a copy, in the median.
_ANOTHER_PART = 2


@dataclass(eq=False, repr=False, kw_only=True)
class DefectDetector(Detector):
    """Finds and shows defects in photographs of parts, after seeing only good ones.

    A pretrained network describes each patch of a photograph. A patch's score is its distance from the nearest patches
    of the good photographs, and a photograph's is the mean of its four strangest patches.

    ``X`` is a folder, whose images come in the order of their sorted paths; a list of paths, Pillow images or arrays of
    any sizes; one of those; or an N×C×H×W array or dataset. Images may be grey, and have 8 or 16 bits or floats.

    Parameters
    ----------
    backbone : str or path
        A Hugging Face model's name, or its folder. Its weights go into the model's file.
    size : int
        Photographs are seen whole, at their own aspect, with the area of a square of this side in pixels. A defect
        should then be at least 4 pixels wide. The time grows with that area.
    nu : float in [0, 0.5]
        The largest share of the training photographs that may be set aside because they look defective. 0 trusts all.
    false_alarm_rate : float in (0, 1)
        The share of good parts that may be flagged. 5% needs 19 photographs, and 1% needs 99.
    device : str, torch.device or None
        Where the network runs. None is the CPU.
    random_state : int, numpy.random.Generator or None
        Seeds the choice of the patches that are remembered.
    verbose : bool or None
        Whether to show progress bars. None shows them for slow work on a terminal.

    Attributes
    ----------
    threshold_ : float
        A photograph with a higher score is flagged, and has boxes.
    suspects_ : ndarray
        The positions of the training photographs that were set aside.

    Examples
    --------
    >>> inspector = DefectDetector().fit("good/")  # doctest: +SKIP
    >>> inspector.defects("today/")  # doctest: +SKIP
    [[], [Defect(left=212, top=96, right=260, bottom=141, score=0.31)]]
    """

    backbone: str | os.PathLike[str] = field(default="facebook/dinov2-small", kw_only=False)
    size: int = 280
    nu: float = 0.1

    missing = "error"
    _fewest_rows = 1

    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> Values:
        """Fits, and returns −1 for the photographs that are flagged when they are left out, and 1 for the others.

        ``options`` are those of ``fit``.
        """
        with self._training(X, **options) as training:
            model, unseen_scores = _model_of(training, self, scores_all=True)
        self._adopt(model, training)
        return like(X, np.where(unseen_scores > self.threshold_, -1, 1))

    def defect_maps(self, X: Any) -> list[np.ndarray]:
        """Returns, for each photograph of ``X``, a float32 H×W array of its own size. Higher is stranger."""
        return [finding.heat_map() for finding in self._findings(X)]

    def defects(self, X: Any) -> list[list[Defect]]:
        """Returns, for each photograph of ``X``, its defects as (left, top, right, bottom, score), the strangest first.

        Boxes are in the photograph's own pixels, and end before ``right`` and ``bottom``. A photograph has at least one
        if ``is_anomaly`` flags it, and otherwise none.
        """
        return [finding.defects(self.threshold_) for finding in self._findings(X)]

    def defect_pictures(self, X: Any) -> list[Image.Image]:
        """Returns, for each photograph of ``X``, a Pillow image with its boxes and, beside them, its heat map."""
        rows: Any = self._fitted().read(X)
        return [picture(rows, row, finding, self.threshold_) for row, finding in enumerate(self._findings(rows))]

    def explain(self, X: Any) -> Any:
        """Returns ``defect_maps(X)``, with each map scaled to a sum of 1."""
        return [heat / heat.sum() for heat in self.defect_maps(X)]

    @property
    def suspects_(self) -> np.ndarray:
        return np.array(self._scorer.suspects, np.int64)

    @property
    def _accepts(self) -> Accepts:
        return Accepts(categories=False, sequences_and_images=True, any_size=True)

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.backbone, str | os.PathLike):
            raise TypeError(f"backbone must be a Hugging Face model's name or folder, but is {self.backbone!r}.")
        if self.false_alarm_rate is None:
            raise ValueError("false_alarm_rate must be a number, because this method has no boundary of its own.")
        require_integer("size", self.size, 1, LARGEST_SIZE)
        require_number("nu", self.nu, 0, 0.5, "[]")

    def _learn(self, training: Training) -> Model:
        return _model_of(training, self)[0]

    def _findings(self, X: Any) -> Iterator[Finding]:
        rows = self._fitted().read(X)
        return self._scorer.findings(rows, choose_device(self.device, rows), self.verbose)


class MemoryLearner:
    """Learns the ``Memory`` of one depth, and knows which group of photographs each part of it came from."""

    def __init__(self, sampled: Sequence[Tensor], groups: np.ndarray) -> None:
        """``sampled`` has some patches of each of the first photographs, whose ``groups`` these are."""
        means = torch.stack([patches.mean(0) for patches in sampled])
        self.mean, self.scatters = means.mean(0), dict[int, Any]()
        self.drift = (means - self.mean).norm(dim=1).quantile(_USUAL_DRIFT, interpolation="lower")
        for patches, fold in zip(sampled, groups % _FOLDS, strict=False):
            self.scatters[fold] = self.scatters.get(fold, 0) + patches.T.cov(correction=0)
        self.centers, self.owners = means[:0], groups[:0]  # With all their features.
        self.space = self.memory()  # It centres and projects features, and has no centres.

    def add(self, photographs: list[Tensor], groups: np.ndarray, generator: np.random.Generator) -> None:
        """Chooses centres that cover the old centres and these photographs' patches."""
        features = torch.cat([self.centers, *map(self.space.centred, photographs)])
        owners = np.append(self.owners, groups.repeat([len(each) for each in photographs]))
        chosen = cover((features @ self.space.directions).numpy(), _CENTERS, generator)
        self.centers, self.owners = features[chosen], owners[chosen]

    def memory(self, without_fold: int = -1) -> Memory:
        scatter = sum(self.scatters.values()) - self.scatters.get(without_fold, 0)
        directions = torch.linalg.eigh(scatter).eigenvectors[:, -_DIRECTIONS:].contiguous()
        return Memory(self.mean, self.drift, directions, self.centers @ directions)


def _model_of(training: Training, settings: DefectDetector, scores_all: bool = False) -> tuple[Model, np.ndarray]:
    """Returns the model and, with ``scores_all``, the score that each photograph gets when it is left out."""
    rows, device, size, rate = training.rows, training.device, settings.size, settings.false_alarm_rate
    assert isinstance(rows, ImageRows) and rate is not None  # noqa: PT018
    network, generator = PatchNetwork.pretrained(settings.backbone), training.sampler
    if size < network.patch:
        raise ValueError(f"size must be at least the {network.patch} pixels of a patch, but is {size}.")

    # Copies would vouch for each other, so the first of them stands for all.
    _, firsts, copies = np.unique(rows.fingerprints(), return_index=True, return_inverse=True)
    order, originals = generator.permutation(np.sort(firsts)), firsts[copies]
    groups = np.unique(originals if training.groups is None else training.groups, return_inverse=True)[1]
    placed, cache = on_device(network, device), dict[int, list[Tensor]]()

    def features_of(row: int) -> list[Tensor]:
        if row in cache:
            return cache[row]
        with full_precision(device):
            grids = describe(placed, read_pixels(rows, row, size, network.patch)[0].to(device))
        depths = [grid.flatten(0, 2).half().cpu() for grid in grids]
        if len(cache) * len(depths) * depths[-1].nbytes < _BYTES_CACHED:
            cache[row] = depths
        advance(1)
        return depths

    with progress("learning", len(order), training.verbose) as advance:
        learners, suspects = _learn(features_of, order, groups, settings.nu, generator)
    scorer = DefectScorer(network, size, [each.memory() for each in learners], training.schema.row_shape, [])

    unseen = np.full(len(rows), np.nan)
    if np.ptp(groups[order]):
        scored = np.union1d(order if scores_all else order[: scores_needed(rate, _CALIBRATION_ALARMS)], suspects)
        with progress("calibrating", len(scored), training.verbose) as count:
            for fold in set(folds := groups[scored] % _FOLDS):
                memories = [learner.memory(fold) for learner in learners]  # The fold has no say in their directions.
                for row in scored[folds == fold]:
                    depths = zip(memories, features_of(row), learners, strict=True)
                    distances = [memory(patches, each.owners != groups[row]) for memory, patches, each in depths]
                    unseen[row] = image_scores(joined(distances))
                    count(1)
        # Suspects that the other photographs' threshold flags would raise it, and so hide their like.
        threshold = scorer.calibration(unseen[np.setdiff1d(scored, suspects)], rate).threshold
        suspects = suspects[unseen[suspects] > threshold]
        known = unseen[np.setdiff1d(scored, suspects)]
    else:  # With no other photograph to leave out, this one stands in for the next part, cut into other patches.
        pixels, own_size = read_pixels(rows, order[0], size, network.patch)
        enlarged = functional.interpolate(pixels, [side + network.patch for side in pixels.shape[2:]], mode="bicubic")
        known = np.array([_ANOTHER_PART * scorer.inspect(enlarged, own_size, device).score])

    if set_aside := np.flatnonzero(np.isin(originals, suspects)).tolist():
        warn(
            f"{len(set_aside)} of the {len(rows)} training photographs look defective, and were not learned: "
            f"{listed(list(map(rows.name, set_aside)))}. If they are good, fit with nu=0."
        )
    preparation = Preparation(training.schema, None, LinearScaling())
    return Model(preparation, replace(scorer, suspects=set_aside), scorer.calibration(known, rate)), unseen[originals]


def _learn(
    features_of: FeaturesOf, order: np.ndarray, groups: np.ndarray, nu: float, generator: np.random.Generator
) -> tuple[list[MemoryLearner], np.ndarray]:
    """Learns from the photographs in that ``order``, a batch at a time. It also returns those that gave no centres."""
    sampled = []
    for depths in map(features_of, order[:_PHOTOGRAPHS_SAMPLED]):
        chosen = generator.permutation(len(depths[0]))[:_PATCHES_SAMPLED]
        sampled.append([features[chosen].float() for features in depths])
    learners = [MemoryLearner(depth, groups[order]) for depth in zip(*sampled, strict=True)]

    middle, folds = len(learners) // 2, groups % _FOLDS
    space = learners[middle].space
    references = {fold: space.projected(each[middle])[0] for fold, each in zip(folds[order], sampled, strict=False)}

    def supported_score(row: int) -> float:
        """The score if each patch had to be like those of several other folds, which share no defect by chance."""
        if len(references) <= _SUPPORT:
            return 1.0
        points, remainders = space.projected(batch[row][middle])
        distances = [nearest_distance(points, centers) for fold, centers in references.items() if fold != folds[row]]
        return float(image_scores(joined([torch.stack(distances).kthvalue(_SUPPORT, 0).values + remainders])))

    scores, suspects = list[float](), order[:0]
    for rows in np.array_split(order, math.ceil(len(order) * len(depths[0]) / _PATCHES_AT_ONCE)):
        batch = {row: features_of(row) for row in rows}
        scores += map(supported_score, rows)
        suspects = np.append(suspects, np.intersect1d(rows, order[_outliers(np.log(scores), nu)]))
        trusted = rows[~np.isin(rows, suspects)]
        for depth, learner in enumerate(learners):
            learner.add([batch[row][depth] for row in trusted], groups[trusted], generator)
    return learners, suspects


def _outliers(values: np.ndarray, nu: float) -> np.ndarray:
    """The positions of the values far above the others: at most a share ``nu``, and fewer than half."""
    gaps = values - np.median(values)
    largest = np.argsort(-gaps)[: min(math.ceil(nu * len(gaps)), (len(gaps) - 1) // 2)]
    return largest[gaps[largest] > max(_LEAST_SUSPECT_GAP, _SUSPECT_MADS * np.median(abs(gaps)))]
