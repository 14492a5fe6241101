"""``FastSVDD``'s method: choose features, solve the last layer, and score rows as if they had been left out."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from fastsvdd import ops
from fastsvdd.core import splits
from fastsvdd.core.calibration import DEFAULT_RATE, Calibration, scores_needed
from fastsvdd.core.dependence import DependentRows, find_dependent_rows
from fastsvdd.core.fitting import Parameters, read_anomalies
from fastsvdd.core.model import Model
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.core.scorer import out_of_range_gain
from fastsvdd.data.batches import Reservoir
from fastsvdd.data.channels import ChannelScaling
from fastsvdd.data.images import ImageRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.scaling import WIDE, TableScaling
from fastsvdd.data.training import Training
from fastsvdd.methods.backbones import VisionModel
from fastsvdd.methods.fast.known_anomalies import regression
from fastsvdd.methods.fast.learned_rows import ROWS_PER_FEATURE, LearnedRows, blurred, solved
from fastsvdd.methods.fast.scorer import FastSphere, Stream
from fastsvdd.nn import features
from fastsvdd.nn.features import Embedding
from fastsvdd.nn.layers import BuiltInNetwork
from fastsvdd.runtime.array_ops import CHUNK_VALUES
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
_FOLDS = 20  # The less that a fold removes, the more the model without it is like the whole.
LEAST_FAR = 1.5  # No row is far out unless it scores so many times the threshold, and the tail's upper quantile.

_TABLE_RIDGE = 1e-4
# One column gets this much more, over its number of rows. All kinks lie on one line, and would otherwise single out
# values that are rare by chance.
_RIDGE_OF_ONE_COLUMN = 5

_ROWS_FOR_CENTERS = 8192  # With more, the search for the nearest centre would take most of the time to score.
# Embeddings vary about their centres alike in all directions, and the faint ones are noise. Where some directions
# hardly vary, columns follow from each other, and a small ridge shows the rows that break such a relation.
_RIDGE_OF_EVEN_ROWS = 8


@dataclass(eq=False, repr=False, kw_only=True)
class Settings(Parameters):
    """``FastSVDD`` describes these. The command fits with this class, which spares it the import of scikit-learn."""

    width: int = field(default=512, kw_only=False)
    ridge: float | None = None
    nu: float = 0.0
    half_life: float | None = None
    backbone: nn.Module | str | os.PathLike[str] | None = None
    standardize: bool | str = True
    missing: str = "error"
    distributed: bool = False

    _owner = "FastSVDD"

    def _check(self) -> None:
        super()._check()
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
    def _reservoir(self) -> Reservoir:
        """With ``nu`` the rows of a rare kind are suspect, and with ``half_life`` they fade like any others."""
        usual = super()._reservoir
        return (
            replace(usual, half_life=self.half_life or math.inf, keeps_rare=False)
            if self.nu or self.half_life
            else usual
        )

    def _learn(self, training: Training, anomalies: Any = None) -> Model:
        known = read_anomalies(training, anomalies)
        with computing(training, self):
            return fit(training, self, anomalies=known)[0]


def sampling_rate(settings: Settings) -> float:
    """The rate for which rows are sampled, even where the threshold is the ν-boundary."""
    return settings.false_alarm_rate or DEFAULT_RATE


def horizon(settings: Settings) -> float:
    """The age of the oldest rows that still show what fresh ones are like."""
    return 2 * max(settings.half_life or math.inf, scores_needed(sampling_rate(settings)))


def ridge_for(settings: Settings, sphere: FastSphere) -> float:
    is_plain = isinstance(sphere.features, features.TableFeatures | features.SequenceFeatures | features.EmbeddedTable)
    default = sphere.ridge or (_TABLE_RIDGE if is_plain else 0.1)
    return default if settings.ridge is None else settings.ridge


@contextmanager
def computing(training: Training, settings: Settings) -> Iterator[None]:
    """The torch settings under which this module's functions run."""
    # A quick fit of a table is three times quicker beside another job if torch's many small steps wait for no thread.
    is_table = settings.backbone is None and len(training.rows.shape) == 2 and training.device == CPU
    is_quick = math.prod(training.rows.shape) <= CHUNK_VALUES and settings.width <= _WIDEST_ON_ONE_THREAD
    threads = torch_on_one_thread() if is_table and is_quick else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), cpu_by_default(), full_precision(training.device), threads:
        yield


def fit(
    training: Training,
    settings: Settings,
    trusted: np.ndarray | None = None,
    earlier: features.Features | None = None,
    anomalies: Training | None = None,
) -> tuple[Model, LearnedRows]:
    """The whole method. A stream says which rows it trusts, and passes the features that it already has."""
    learned = _choose_features(training, settings, trusted, earlier)
    sphere, unseen_scores = _solve(learned, settings, anomalies)
    if settings.false_alarm_rate is None:
        rows = learned.rows if trusted is None else learned.rows.subset(np.flatnonzero(trusted))
        calibration = own_boundary(rows, sphere, settings.nu)
    else:
        calibration = sphere.calibration(
            _checked_by_refits(learned, unseen_scores, settings, anomalies), settings.false_alarm_rate
        )
    return Model(learned.rows.preparation, sphere, calibration), learned


def _choose_features(
    training: Training, settings: Settings, trusted: np.ndarray | None = None, earlier: features.Features | None = None
) -> LearnedRows:
    """Prepares the rows, chooses features for them, and sets aside those that should not be learned."""
    learned = _through_new_features(training, settings, trusted, earlier)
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
    return replace(learned, weights=learned.weights * trusted)


def _solve(learned: LearnedRows, settings: Settings, anomalies: Training | None) -> tuple[FastSphere, np.ndarray]:
    """Returns the scorer, and the scores that a sample of the rows would have had if it had not learned them."""
    training, hidden, width = learned.training, learned.features, learned.features.width
    dependent = find_dependent_rows(training, find_copies=training.total < _ROWS_FOR_COPIES * width)
    distinct = training.total if training.groups is not None else dependent.number
    whole = kept = training.ranks.total(learned.moments())
    units = hidden.weight.numpy() if isinstance(hidden, features.TableFeatures) else hidden
    sphere = FastSphere(np.zeros(width + 1), 0, units, whole, np.empty(0), Stream.after_fit(training))
    if isinstance(hidden, features.ClusterFeatures):
        sphere = replace(sphere, centers=hidden.centers.numpy(), ridge=_RIDGE_OF_EVEN_ROWS * hidden.evenness**2)
        distinct = hidden.freedom
    elif training.rows.shape[1:] == (1,):
        sphere = replace(sphere, ridge=_RIDGE_OF_ONE_COLUMN / training.total + _TABLE_RIDGE)
    ridge = ridge_for(settings, sphere)
    # Random units that are fewer than the columns single out no row.
    if (training.rows.width < width or sphere.centers is not None) and distinct < ROWS_PER_FEATURE * width:
        whole, kept = blurred(whole, distinct, ridge, training.seed)
    sphere = solved(sphere, kept, ridge, training.device)
    exact = sphere if kept is whole else solved(sphere, whole, ridge, training.device)
    if anomalies is not None and anomalies.total:
        known, optimism = regression(learned, anomalies, exact, dependent.number / (1 + dependent.lag))
        sphere = replace(sphere, known=known)
        exact = replace(exact, known=replace(known, start=known.start - optimism))
    return with_unseen_scores(sphere, left_out_distances(learned, exact, dependent, settings), settings)


def with_unseen_scores(sphere: FastSphere, measured: np.ndarray, settings: Settings) -> tuple[FastSphere, np.ndarray]:
    """Returns the sphere with the gain and the far limit that suit these ``left_out_distances``, and their scores."""
    as_learned, as_given, out_of_range = measured.clip(0, 1e300)
    gain = out_of_range_gain(as_learned + sphere.margin(as_learned))
    scores = np.maximum(as_learned, as_given) + (gain * out_of_range) ** 2
    return replace(sphere, gain=gain, far_limit=_far_limit(scores, sampling_rate(settings))), scores


def tail_share(rate: float) -> float:
    """The share of normal rows that a stream judges its far limit by."""
    return min(rate, 0.01)


def _far_limit(unseen_scores: np.ndarray, rate: float) -> float:
    """The score that normal rows pass about a tenth as often as ``tail_share`` says.

    It continues the tail as a power law from two quantiles well below it. So neither a few faults among the scores nor
    the lack of the rows beyond it can move it much.
    """
    if len(unseen_scores) < 50:  # Too few to call anything strange.
        return math.inf
    ordered, share = np.sort(unseen_scores), max(tail_share(rate), 2 / len(unseen_scores))
    lower, upper = (float(ordered[int((1 - tail) * len(ordered))]) for tail in (10 * share, share))
    return upper * min(max(upper / lower, LEAST_FAR), 10) if lower else 10 * upper


def _checked_by_refits(
    learned: LearnedRows, unseen_scores: np.ndarray, settings: Settings, anomalies: Training | None
) -> np.ndarray:
    """The scores to calibrate with. Where those from the formula are too low, real refits give them.

    No formula can take back a row's say in its cluster's centre, or among very few rows in the scaling and features.
    """
    training, columns = learned.training, learned.training.rows.width
    is_small = isinstance(learned.features, features.TableFeatures) and training.total < 10 * math.sqrt(columns)
    if not (is_small or isinstance(learned.features, features.ClusterFeatures)):
        return unseen_scores

    def refitted_scores(rest: Training, held: Training) -> np.ndarray:
        others = _choose_features(rest, settings, None, learned.features)
        other, its_unseen_scores = _solve(others, settings, anomalies)
        # Scores grow or shrink with the number of rows, by about as much as those from the formula do.
        growth = (np.median(unseen_scores) + 1e-12) / (np.median(its_unseen_scores) + 1e-12)
        return growth * PreparedRows(held, others.rows.preparation).scores(other)

    # The scores of one group tell little apart.
    per_group = 1 if training.groups is None else training.total / find_dependent_rows(training).number
    scores = np.empty(0)
    for _, part in splits.cross_fit(training, refitted_scores):
        scores = np.concatenate([scores, training.ranks.join(part)])
        if len(scores) / per_group >= scores_needed(sampling_rate(settings), splits.ENOUGH_ALARMS // 6):
            break
    return scores


def own_boundary(rows: PreparedRows, sphere: FastSphere, nu: float, least: float = 0) -> Calibration:
    """The threshold that at most a share ``nu`` of the rows pass, or ``least`` if that is higher."""
    radius_squared = min(max(least, cutoff(rows.training.ranks.join(rows.scores(sphere)), nu)), 1e300)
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
    first = math.ceil(np.clip(_age_of_first(training) + 1 - horizon(settings), 0, len(learned)))
    recent = training if settings.half_life is None else training.subset(np.arange(first, len(learned)))
    rate, ridge, lag = sampling_rate(settings), ridge_for(settings, sphere), dependent.lag
    if training.groups is not None or lag:
        # Many rows in time are cut into more folds than are used. Each rank has its own lag, and works alone.
        count = _FOLDS * (1 + len(recent) // splits.MOST_ROWS_IN_FOLDS if lag else 1)
        wanted = training.share_of(scores_needed(rate, splits.ENOUGH_ALARMS)) // min(dependent.number, _FOLDS)
        folds = splits.folds(training, dependent, count, longest_block=min(8 * lag + 8, len(recent) // _FOLDS))
        for held, removed in islice(folds, _FOLDS):
            held, moments = held[held >= first], learned.moments(removed)
            if positions is not None:  # Only rows whose neighbours are all in the sample can be left out properly.
                before, after = (held - lag).clip(0), (held + lag).clip(0, len(training) - 1)
                is_surrounded = positions[after] - positions[before] == after - before
                held = held[is_surrounded] if is_surrounded.any() else held
            rest = sphere.moments + (moments if lag else training.ranks.total(moments)) * -1
            parts.append(learned.measure(splits.thinned(held, wanted), solved(sphere, rest, ridge, training.device)))
    else:
        probes = first + splits.probes(recent, rate)
        parts.append(learned.measure(probes, sphere))
        families, weights = dependent.families, learned.weights  # A row's copies leave the moments with it.
        leaving = weights[probes] if families is None else np.bincount(families, weights)[families[probes]]
        if sphere.centers is not None:  # Each centre has taken up one row's freedom, so the other rows count for more.
            leaving = leaving / max(1 - len(sphere.centers) / sphere.moments.weight, 1 / 2)
        plain = learned.measure(probes, replace(sphere, known=None)) if sphere.known else parts[-1]
        parts[-1][0] *= sphere.moments.growth_if_left_out(plain[0], leaving)
    return np.concatenate(training.ranks.gather(np.concatenate(parts, axis=1)), axis=1)


def _through_new_features(
    training: Training, settings: Settings, trusted: np.ndarray | None, earlier: features.Features | None
) -> LearnedRows:
    """Learns the preparation and the features from the trusted rows."""
    basis = training if trusted is None else training.subset(np.flatnonzero(trusted))
    preparation = prepare(basis, settings)
    # A backbone's rows are not clipped, because unit length already bounds what one wild row can do.
    prepared = PreparedRows(basis, preparation, clipped=settings.backbone is None)
    is_wide = settings.backbone is None and len(basis.rows.shape) == 2 and basis.rows.width >= WIDE
    count = min(_ROWS_FOR_CENTERS, _MOST_EMBEDDED_VALUES // basis.rows.width) if is_wide else 0
    sample = prepared.sample(count).cpu()
    hidden: features.Features
    if is_wide and not _has_few_numbers(sample[:, : preparation.encoded_shape[0]].numpy()):
        groups = None if basis.groups is None else basis.ranks.join(basis.groups[basis.sample_positions(count)])
        rescale = bool(settings.standardize)
        hidden = features.ClusterFeatures.drawn(sample, settings.width, rescale, basis.seed, groups, earlier)
    elif settings.backbone is None:
        copies = len(preparation.scaling.ranked) if isinstance(preparation.scaling, TableScaling) else 0
        hidden = features.built_in(preparation.row_shape, settings.width, copies)
        hidden.draw(sample, torch.Generator().manual_seed(training.seed))
    else:
        # A stream keeps its backbone, because the weights may have come from a file.
        hidden = earlier or _embedding(settings.backbone, sample, training, settings.width)
    weights = np.broadcast_to(1.0, len(training)) if trusted is None else trusted
    if settings.half_life is not None:
        weights = weights * np.exp2((np.arange(len(training)) - _age_of_first(training)) / settings.half_life)
    learned = LearnedRows(replace(prepared, training=training), hidden, weights)
    worth_storing = settings.backbone is not None and 0 < len(training) * hidden.width <= _MOST_EMBEDDED_VALUES
    return learned.with_features_stored() if worth_storing else learned


def _has_few_numbers(sample: np.ndarray) -> bool:
    """Whether a table is wide only by its indicators, which would drown its numbers in a distance from a centre.

    A table of words has no column that is a number in most rows.
    """
    between_ends = ((sample > sample.min(axis=0)) & (sample < sample.max(axis=0))).mean(axis=0)
    return bool(np.count_nonzero(between_ends) < WIDE and between_ends.max() > 0.5)


def _age_of_first(training: Training) -> int:
    """How many rows come after this rank's first. The ranks' rows follow each other."""
    return training.total - training.ranks.before(len(training)) - 1


def prepare(training: Training, settings: Settings) -> Preparation:
    if settings.backbone is not None:
        # A frozen network takes rows as they are. Only DeepSVDD's were trained on standardised ones.
        standardize = settings.standardize if isinstance(settings.backbone, BuiltInNetwork) else False
        return Preparation.for_network(training, standardize, own_module=True)
    preparation = Preparation.for_network(training, settings.standardize, ranks=True)
    if isinstance(preparation.scaling, ChannelScaling) and training.rows.shape[1:-2] == (3,):
        return replace(preparation, scaling=preparation.scaling.with_colours_alike())
    return preparation


def _embedding(
    backbone: nn.Module | str | os.PathLike[str], sample: torch.Tensor, training: Training, units: int
) -> Embedding:
    is_levelled = isinstance(training.rows, ImageRows)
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
    if isinstance(backbone, BuiltInNetwork) or not isinstance(backbone, nn.Module):
        return Embedding(module, width)
    table = features.EmbeddedTable(module, width, units)
    table.draw(sample, torch.Generator().manual_seed(training.seed))
    return table
