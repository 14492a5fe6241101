"""``FastSVDD``'s method: choose features, solve the last layer, and score rows as if they had been left out."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from fastsvdd import ops
from fastsvdd.core import splits
from fastsvdd.core.calibration import DEFAULT_RATE, Calibration, scores_needed
from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.scorer import out_of_range_gain
from fastsvdd.data.channels import ChannelScaling
from fastsvdd.data.images import ImageRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.scaling import TableScaling
from fastsvdd.data.training import Training
from fastsvdd.methods.backbones.pretrained import VisionModel
from fastsvdd.methods.fast.learned_rows import MOST_NATIVE_INPUTS, ROWS_PER_FEATURE, LearnedRows, blurred, solved
from fastsvdd.methods.fast.scorer import FastSphere, Moments
from fastsvdd.methods.fast.stream import Stream, far_limit
from fastsvdd.nn import features
from fastsvdd.nn.features import Embedding
from fastsvdd.nn.layers import BuiltInNetwork
from fastsvdd.runtime.native import CPU, torch_on_one_thread
from fastsvdd.runtime.parameters import require_choice, require_integer, require_module, require_number
from fastsvdd.runtime.torch_settings import full_precision, outputs_of
from fastsvdd.runtime.values import cpu_by_default

_WIDEST = 8192  # The scatter of so many features takes half a gigabyte.
_WIDEST_ON_ONE_THREAD = 1024  # Beyond so many features, torch's own work on their scatter is no longer small.
_MOST_EMBEDDED_VALUES = 1 << 24  # Up to this size, a backbone's outputs are kept and not computed again.
_ROWS_TO_HIDE = 20  # For each feature. Among more rows than this, a lone row cannot make itself look normal.
_GROSS = 3  # A row is a gross outlier if its squared distance is so many times the 99th percentile.
_ROWS_FOR_COPIES = 1000  # For each feature. Among more rows than this, a few copies hardly move a score.


@dataclass(frozen=True)
class Settings:
    """``FastSVDD`` describes these."""

    width: int
    ridge: float | None
    nu: float
    half_life: float | None
    backbone: nn.Module | str | os.PathLike[str] | None
    standardize: bool | str
    false_alarm_rate: float | None

    def __post_init__(self) -> None:
        require_integer("width", self.width, 1, _WIDEST)
        require_number("nu", self.nu, 0, 1, "[)")
        require_choice("standardize", self.standardize, (True, False, "contrast"))
        if self.ridge is not None:
            require_number("ridge", self.ridge, 0, ends="[)")
        if self.half_life is not None:
            require_number("half_life", self.half_life, 1, ends="[)")
        if self.backbone is not None and not isinstance(self.backbone, str | os.PathLike):
            require_module("backbone", self.backbone)

    @property
    def rate(self) -> float:
        """The rate for which rows are sampled, even where the threshold is the ν-boundary."""
        return self.false_alarm_rate or DEFAULT_RATE

    @property
    def oldest(self) -> float:
        """The age of the oldest rows that still show what fresh ones are like."""
        return math.inf if self.half_life is None else max(2 * self.half_life, 2 * scores_needed(self.rate))

    def ridge_for(self, hidden: features.Features) -> float:
        is_plain = isinstance(hidden, features.TableFeatures | features.SequenceFeatures)
        return (1e-4 if is_plain else 0.1) if self.ridge is None else self.ridge


@contextmanager
def computing(training: Training, settings: Settings) -> Iterator[None]:
    """The torch settings under which this module's functions run."""
    # A table's large steps are native calls. What is left for torch is small, unless there are very many features.
    is_table = settings.backbone is None and len(training.rows.shape) == 2 and training.device == CPU
    is_small = is_table and training.rows.width <= MOST_NATIVE_INPUTS and settings.width <= _WIDEST_ON_ONE_THREAD
    threads = torch_on_one_thread() if is_small else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), cpu_by_default(), full_precision(training.device), threads:
        yield


def choose_features(
    training: Training, settings: Settings, trusted: np.ndarray | None = None, backbone: Embedding | None = None
) -> LearnedRows:
    """Prepares the rows, chooses features for them, and sets aside those that should not be learned.

    A stream says which rows it trusts, and passes the ``backbone`` that it already has.
    """
    learned = _through_new_features(training, settings, trusted, backbone)
    # Even without ν, a gross outlier is set aside. The model has the freedom to learn it, and would then pass it.
    could_hide = isinstance(learned.features, features.TableFeatures) and settings.false_alarm_rate is not None
    if not settings.nu and not (could_hide and 20 <= training.total < _ROWS_TO_HIDE * settings.width):
        return learned
    distances = learned.plain_distances()
    share, factor = (settings.nu, 1) if settings.nu else (max(0.01, 1.5 / training.total), _GROSS)
    limit = factor * cutoff(training.ranks.join(distances), share)
    near = distances <= (limit or math.inf)
    trusted = near if trusted is None or not (near & trusted).any() else near & trusted
    if settings.nu and settings.backbone is None:  # The suspect rows have had a say in the scaling too.
        return _through_new_features(training, settings, trusted, None)
    return replace(learned, trusted=None if trusted.all() else trusted)


def solve(learned: LearnedRows, settings: Settings) -> tuple[FastSphere, np.ndarray]:
    """Returns the scorer, and the scores that a sample of the rows would have had if it had not learned them."""
    training, ridge = learned.training, settings.ridge_for(learned.features)
    dependent = find_dependent_rows(training, find_copies=training.total < _ROWS_FOR_COPIES * learned.features.width)
    distinct = training.total if training.groups is not None else dependent.number
    whole = kept = training.ranks.total(learned.moments())
    width, hidden = learned.features.width, learned.features
    if training.rows.width < width and distinct < ROWS_PER_FEATURE * width:  # Or no row could be singled out.
        whole, kept = blurred(whole, distinct, ridge, training.seed)
    units = hidden.weight.numpy() if isinstance(hidden, features.TableFeatures) else hidden
    stream = Stream.after_fit(training, *shares_far_out(learned.rows))
    sphere = solved(FastSphere(np.zeros(width + 1), 0, units, kept, np.empty(0), stream), kept, ridge, training.device)
    exact = sphere if kept is whole else solved(sphere, whole, ridge, training.device)
    return with_unseen_scores(sphere, left_out_distances(learned, exact, dependent, settings), settings)


def with_unseen_scores(sphere: FastSphere, measured: np.ndarray, settings: Settings) -> tuple[FastSphere, np.ndarray]:
    """Returns the sphere with the gain and the far limit that suit these ``left_out_distances``, and their scores."""
    as_learned, as_given, out_of_range = measured.clip(0, 1e300)
    gain = out_of_range_gain(as_learned + sphere.margin(as_learned))
    scores = np.maximum(as_learned, as_given) + (gain * out_of_range) ** 2
    return replace(sphere, gain=gain, stream=replace(sphere.stream, limit=far_limit(scores, settings.rate))), scores


def calibrate(learned: LearnedRows, sphere: FastSphere, unseen_scores: np.ndarray, settings: Settings) -> Calibration:
    """Sets the threshold for the false alarm rate, or without one the ν-boundary."""
    training = learned.training
    if settings.false_alarm_rate is None:
        return own_boundary(learned.rows, sphere, settings.nu)
    columns = training.rows.width
    if isinstance(sphere.features, features.TableFeatures) and training.total < max(columns, 10 * columns**0.5):
        # Among so few rows, each has a say in its own scaling and features, which no formula can take back.
        def refitted_scores(rest: Training, held: Training) -> np.ndarray:
            others = choose_features(rest, settings)
            other, its_unseen_scores = solve(others, settings)
            # Scores grow or shrink with the number of rows, by about as much as those from the formula do.
            growth = (np.median(unseen_scores) + 1e-12) / (np.median(its_unseen_scores) + 1e-12)
            return growth * PreparedRows(held, others.rows.preparation).scores(other)

        scores = [part for _, part in splits.cross_fit(training, refitted_scores)]
        return sphere.calibration(training.ranks.join(np.concatenate(scores)), settings.false_alarm_rate)
    return sphere.calibration(unseen_scores, settings.false_alarm_rate)


def own_boundary(rows: PreparedRows, sphere: FastSphere, nu: float) -> Calibration:
    radius_squared = min(cutoff(rows.training.ranks.join(rows.scores(sphere)), nu), 1e300)
    return Calibration(radius_squared + sphere.margin(radius_squared))


def cutoff(distances: np.ndarray, nu: float) -> float:
    """The distance that at most a share ``nu`` of these pass."""
    return float(ops.radius_squared(torch.from_numpy(distances), max(nu, 1e-300)))


def left_out_distances(
    learned: LearnedRows,
    sphere: FastSphere,
    dependent: DependentRows,
    settings: Settings,
    positions: np.ndarray | None = None,
) -> np.ndarray:
    """Returns what ``LearnedRows.measure`` does for a sample of recent rows, each as if it were unseen.

    ``positions`` are the rows' places in a stream of which they are a sample.
    """
    training, parts = learned.training, [np.empty((3, 0))]
    first = 0 if positions is not None else math.ceil(min(len(learned), max(0, learned.ages + 1 - settings.oldest)))
    recent = training if settings.half_life is None else training.subset(np.arange(first, len(learned)))
    wanted = scores_needed(settings.rate, splits.ENOUGH_ALARMS)

    def measure_without(removed: Moments, held: np.ndarray) -> np.ndarray:
        rest = sphere.moments + removed * -1
        return learned.measure(held, solved(sphere, rest, settings.ridge_for(learned.features), training.device))

    if training.groups is not None:
        for fold in splits.folds(training, dependent, splits.SMALL_FOLDS):
            held = splits.thinned(fold.held[fold.held >= first], wanted // min(dependent.number, splits.SMALL_FOLDS))
            parts.append(measure_without(training.ranks.total(learned.moments(fold.removed)), held))
    elif dependent.lag and len(recent):
        for fold in splits.block_folds(recent, dependent.lag, wanted, positions):
            parts.append(measure_without(learned.moments(first + fold.removed), first + fold.held))
    elif len(probes := first + splits.probes(recent, settings.rate)):
        parts.append(learned.measure(probes, sphere))
        parts[-1][0] = sphere.moments.left_out(parts[-1][0], _weights_with_copies(learned, dependent, probes))
    return np.concatenate(training.ranks.gather(np.concatenate(parts, axis=1)), axis=1)


def shares_far_out(rows: PreparedRows, deviations: float = 6) -> tuple[float, float]:
    """The largest share of a column's values that lie so far out, and the share of rows clearly outside the range."""
    values = rows.training.pooled_sample(min(1024, 1 + (1 << 17) // rows.training.rows.width))
    scaled, out_of_range = rows.preparation.prepare(values)
    scaled = scaled[:, : rows.preparation.encoded_shape[0]] if scaled.ndim == 2 else scaled  # Without the ranks.
    return float((np.abs(scaled) > deviations).mean(axis=0).max()), float((out_of_range > 0.1).mean())


def _through_new_features(
    training: Training, settings: Settings, trusted: np.ndarray | None, backbone: Embedding | None
) -> LearnedRows:
    """Learns the preparation and the features from the trusted rows."""
    basis = training if trusted is None else training.subset(np.flatnonzero(trusted))
    preparation = _preparation(basis, settings)
    sample = PreparedRows(basis, preparation).sample().cpu()
    hidden: features.Features
    if settings.backbone is None:
        copies = len(preparation.scaling.ranked) if isinstance(preparation.scaling, TableScaling) else 0
        hidden = features.built_in(preparation.row_shape, settings.width, copies)
        hidden.draw(sample, torch.Generator().manual_seed(training.seed))
    else:
        hidden = backbone or _embedding(settings.backbone, sample, isinstance(training.rows, ImageRows))
    age_of_first = training.total - training.ranks.before(len(training)) - 1  # The ranks' rows follow each other.
    learned = LearnedRows(PreparedRows(training, preparation), hidden, settings.half_life, trusted, age_of_first)
    worth_storing = settings.backbone is not None and 0 < len(training) * hidden.width <= _MOST_EMBEDDED_VALUES
    return learned.with_features_stored() if worth_storing else learned


def _preparation(training: Training, settings: Settings) -> Preparation:
    if settings.backbone is not None:
        # A frozen network takes rows as they are. Only DeepSVDD's were trained on standardised ones.
        standardize = settings.standardize if isinstance(settings.backbone, BuiltInNetwork) else False
        preparation = Preparation.for_network(training, standardize, own_module=True)
        return preparation.unclipped()  # Unit length already bounds what one wild row can do.
    preparation = Preparation.for_network(training, settings.standardize, ranks=True)
    if isinstance(preparation.scaling, ChannelScaling) and training.rows.shape[1:-2] == (3,):
        return replace(preparation, scaling=preparation.scaling.with_colours_alike())
    return preparation


def _embedding(backbone: nn.Module | str | os.PathLike[str], sample: torch.Tensor, is_levelled: bool) -> Embedding:
    if isinstance(backbone, nn.Module):
        module = features.frozen_copy(backbone)
    elif sample.dim() != 4 or sample.shape[1] not in (1, 3) or not (is_levelled or (sample - 0.5).abs().max() < 0.51):
        raise ValueError(
            "A vision model takes a folder, a list of paths or Pillow images of any depth, or an N×C×H×W array of 1 or "
            "3 channels, as 8-bit values or from 0 to 1."
        )
    else:
        module = VisionModel.pretrained(backbone).eval()
    if (width := outputs_of(module, sample[:2]).shape[1]) > _WIDEST:
        raise ValueError(f"The backbone gives {width} features, and the most is {_WIDEST}. Pool them.")
    return Embedding(module, width)


def _weights_with_copies(learned: LearnedRows, dependent: DependentRows, probes: np.ndarray) -> np.ndarray:
    """The weight that leaves the moments with each probe."""
    if dependent.families is None:
        weights = learned.weights(probes)
        return np.ones(len(probes)) if weights is None else weights
    return np.bincount(dependent.families, learned.weights(slice(None)))[dependent.families[probes]]
