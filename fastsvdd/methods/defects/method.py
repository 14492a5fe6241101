"""``DefectDetector``'s method: remember the patches of good photographs, and score each photograph without its own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastsvdd.methods.defects.memory import Memory, centred, image_scores, joined, leading_directions, projected
from fastsvdd.runtime.array_ops import Centers, cover

Describe = Callable[[int], list[Tensor]]  # A photograph's patches × features, for each depth.

SAMPLED = 64  # The directions are learned from so many photographs.
_CENTERS = 4096  # For each depth. The search then takes a fifteenth of the backbone's time.
_PATCHES_SAMPLED = 512  # Of each.
_PATCHES_AT_ONCE = 1 << 17  # Centres are chosen among so many, and the centres so far.
_FOLDS = 8
_USUAL_DRIFT = 0.95  # A quantile of the photographs.

# A photograph is a suspect if some of its patches are unlike those of all but a few reference photographs.
_REFERENCES, _SUPPORT = 12, 4
_SUSPECT_DEVIATIONS = 3.0  # Robust ones, of the logarithm of that score.
_LEAST_DEVIATION = 0.08  # Among photographs that are nearly the same, a speck of noise makes no suspect.


@dataclass(frozen=True)
class Space:
    """The principal directions at one depth, from a sample of the photographs."""

    mean: Tensor
    drift: float
    scatters: Tensor  # One for each fold of the groups.
    directions: Tensor

    @classmethod
    def learn(cls, means: Tensor, samples: list[Tensor], groups: np.ndarray) -> "Space":
        """From each photograph's mean features, and some of its patches without that mean."""
        mean, scatters = means.mean(0), torch.zeros(_FOLDS, means.shape[1], means.shape[1])
        for sample, group in zip(samples, groups, strict=True):
            scatters[group % _FOLDS].addmm_(sample.T, sample)
        drift = float((means - mean).norm(dim=1).quantile(_USUAL_DRIFT, interpolation="lower"))
        return cls(mean, drift, scatters, leading_directions(scatters.sum(0)))

    def centred(self, features: Tensor) -> Tensor:
        return centred(features.float(), self.mean, self.drift)

    def directions_without(self, fold: int) -> Tensor:
        return leading_directions(self.scatters.sum(0) - self.scatters[fold])


@dataclass(frozen=True)
class Patches:
    """Centred features at one depth, in the order of their photographs' groups."""

    features: Tensor
    groups: np.ndarray

    def range_of(self, group: int, rows: int) -> np.ndarray:
        """The patches of that group, as the range that each of so many rows leaves out of its search."""
        return np.tile(np.searchsorted(self.groups, [group, group + 1]), (rows, 1))


@dataclass(frozen=True)
class Learned:
    spaces: list[Space]
    centers: list[Patches]
    suspects: np.ndarray  # The photographs that gave no centres.

    def memories(self) -> list[Memory]:
        return [
            Memory(space.mean.numpy(), space.drift, space.directions.numpy(), (own.features @ space.directions).numpy())
            for space, own in zip(self.spaces, self.centers, strict=True)
        ]


def learn(describe: Describe, groups: np.ndarray, nu: float, generator: np.random.Generator) -> Learned:
    """Learns from photographs that come in random order, a bounded number of patches at a time."""
    spaces, references = _learn_from_sample(describe, groups, generator)
    centers = [Patches(torch.empty(0, len(space.mean)), np.empty(0, np.int64)) for space in spaces]
    strangeness, suspects = np.empty(0), []
    for batch in _batches(describe, len(groups)):
        scores = [_strangeness(features, groups[at], spaces, references) for at, features in batch.items()]
        strangeness = np.concatenate([strangeness, scores])
        suspects += [at for at in _outliers(strangeness, nu) if at in batch]
        if trusted := [at for at in batch if at not in suspects]:
            centers = [
                _covering(old, [batch[at][depth] for at in trusted], groups[trusted], space, generator)
                for depth, (old, space) in enumerate(zip(centers, spaces, strict=True))
            ]
    return Learned(spaces, centers, np.array(suspects, np.int64))


def unseen_scores(learned: Learned, describe: Describe, groups: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The scores of the chosen photographs, each without its group's centres and its fold's say in the directions."""
    scores = np.empty(len(chosen))
    for fold in np.unique(groups[chosen] % _FOLDS):
        directions = [space.directions_without(fold) for space in learned.spaces]
        packed = [Centers((own.features @ each).numpy()) for own, each in zip(learned.centers, directions, strict=True)]
        for at in np.flatnonzero(groups[chosen] % _FOLDS == fold):
            distances = []
            for depth, features in enumerate(describe(chosen[at])):
                points, remainders = projected(learned.spaces[depth].centred(features), directions[depth])
                excluded = learned.centers[depth].range_of(groups[chosen[at]], len(points))
                distances.append(torch.from_numpy(packed[depth].distances(points.numpy(), excluded)) + remainders)
            scores[at] = image_scores(joined(distances))
    return scores


def _learn_from_sample(
    describe: Describe, groups: np.ndarray, generator: np.random.Generator
) -> tuple[list[Space], dict[int, Centers]]:
    """Returns each depth's space, and by their groups some photographs' patches at the middle depth."""
    means, samples, sampled = [], [], groups[:SAMPLED]
    for index in range(len(sampled)):
        depths = [features.float() for features in describe(index)]
        chosen = generator.permutation(len(depths[0]))[:_PATCHES_SAMPLED]
        means.append([features.mean(0) for features in depths])
        samples.append([features[chosen] - mean for features, mean in zip(depths, means[-1], strict=True)])
    spaces = [
        Space.learn(torch.stack([each[depth] for each in means]), [each[depth] for each in samples], sampled)
        for depth in range(len(means[0]))
    ]
    middle, firsts = len(spaces) // 2, np.sort(np.unique(sampled, return_index=True)[1])[:_REFERENCES]
    return spaces, {sampled[at]: Centers((samples[at][middle] @ spaces[middle].directions).numpy()) for at in firsts}


def _batches(describe: Describe, count: int) -> Iterator[dict[int, list[Tensor]]]:
    batch, patches = {}, 0
    for index in range(count):
        batch[index] = describe(index)
        patches += len(batch[index][0])
        if patches >= _PATCHES_AT_ONCE or index == count - 1:
            yield batch
            batch, patches = {}, 0


def _strangeness(depths: list[Tensor], group: int, spaces: list[Space], references: dict[int, Centers]) -> float:
    """A photograph's score if each patch had to be like those of several others, which share no defect by chance."""
    if len(references) <= _SUPPORT:
        return 1.0
    space = spaces[len(spaces) // 2]
    points, remainders = projected(space.centred(depths[len(spaces) // 2]), space.directions)
    distances = [centers.distances(points.numpy()) for other, centers in references.items() if other != group]
    supported = torch.from_numpy(np.sort(distances, axis=0)[_SUPPORT - 1])
    return float(image_scores(joined([supported + remainders])))


def _outliers(strangeness: np.ndarray, nu: float) -> np.ndarray:
    """The positions of the values far above the others: at most a share ``nu``."""
    logarithms = np.log(strangeness)
    middle = np.median(logarithms)
    deviation = max(_LEAST_DEVIATION, 1.4826 * np.median(np.abs(logarithms - middle)))  # A Gaussian's, from its MAD.
    largest = np.argsort(-logarithms)[: min(math.ceil(nu * len(logarithms)), (len(logarithms) - 1) // 2)]
    return largest[logarithms[largest] > middle + _SUSPECT_DEVIATIONS * deviation]


def _covering(
    old: Patches, photographs: list[Tensor], groups: np.ndarray, space: Space, generator: np.random.Generator
) -> Patches:
    """Centres that cover the old centres and the photographs' patches."""
    features = torch.cat([old.features, *map(space.centred, photographs)])
    owners = np.concatenate([old.groups, groups.repeat([len(each) for each in photographs])])
    chosen = cover((features @ space.directions).numpy(), _CENTERS, generator)
    chosen = chosen[np.argsort(owners[chosen], kind="stable")]
    return Patches(features[chosen], owners[chosen])
