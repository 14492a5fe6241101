"""``FastSVDD``'s fit: features, moments, the last layer, and scores of rows as if they had been left out."""

import copy
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fastsvdd import ops
from fastsvdd.fast import features
from fastsvdd.fast.backbones import Embedding, VisionModel
from fastsvdd.fast.learned_rows import LearnedRows
from fastsvdd.fast.moments import Moments, Whitening
from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import Rows, Selection, as_tensor
from fastsvdd.model_file import State
from fastsvdd.modules import outputs_of, private_copy
from fastsvdd.nn.layers import BuiltInNetwork
from fastsvdd.ops import native
from fastsvdd.ops.dense import DenseScorer
from fastsvdd.ops.native import CPU
from fastsvdd.progress import progress
from fastsvdd.sphere import SphereDetector
from fastsvdd.tables.channels import ChannelScaling
from fastsvdd.tables.scaling import excess_gain
from fastsvdd.thresholds.conformal import scores_needed
from fastsvdd.thresholds.splits import ENOUGH_ALARMS, block_folds, leave_out, row_folds

Weights = Callable[[Selection], np.ndarray | None]  # Of rows in the moments. None if all are 1.

_MOST_EMBEDDED_VALUES = 1 << 24


class ClosedFormSphere(SphereDetector):
    width: int
    ridge: float | None
    nu: float
    half_life: float | None
    backbone: nn.Module | str | os.PathLike[str] | None

    _features_: features.Features
    _moments_: Moments
    _whitening_: Whitening

    _boundary_ = None
    _widest = 8192

    # Fitting.

    def _fit(self, rows: Rows, fitting: Fitting, **_: Any) -> np.ndarray | None:
        return self._scores_for(self.false_alarm_rate, *self._learn(rows, fitting), fitting)

    def _learn(self, rows: Rows, fitting: Fitting) -> tuple[LearnedRows, np.ndarray | None]:
        """Sets the scaling, the features and the last layer. Also returns which rows ``nu`` kept, if not all."""
        learned, kept = self._see(rows, rows, fitting), None
        if self.nu:
            sample = learned.moments(rows.sample(-(-2048 * len(rows) // fitting.total_rows), fitting.sampler), _even)
            distances = learned.plain_distances(_total(sample, fitting).mean)
            kept = distances <= self._cutoff(np.concatenate(fitting.group.gather(distances)))
            if self.backbone is None:
                learned = self._see(rows, rows.subset(np.flatnonzero(kept)), fitting)
        weights = self._weights(kept, len(rows), _rows_to_the_end(rows, fitting))
        with progress("fitting", len(rows), self.verbose) as advance:
            self._set_moments(_total(learned.moments(None, weights, advance), fitting), fitting.device)
        return learned, kept

    def _see(self, rows: Rows, trusted: Rows, fitting: Fitting) -> LearnedRows:
        """Chooses the scaling and the features from the trusted rows."""
        self._learn_scaling(trusted, fitting)
        if isinstance(self._scaling_, ChannelScaling) and self.backbone is None and rows.shape[1:-2] == (3,):
            self._scaling_.keep_colours()
        sample = self._scaling_.for_training(as_tensor(self._sample(trusted, fitting)))
        if self.backbone is None:
            self._features_ = features.built_in(rows.shape[1:], self.width)
            self._features_.draw(sample, torch.Generator().manual_seed(fitting.seed))
            return self._through_features(rows, fitting.device)

        if not hasattr(self, "_features_"):  # A stream keeps its backbone, whose weights may have come from a file.
            self._features_ = Embedding(self._pretrained(sample))
        self._features_.width = outputs_of(self._features_, sample[:2]).shape[1]
        if self._features_.width > self._widest:
            raise ValueError(
                f"The backbone gives {self._features_.width} features, and the most is {self._widest}. Pool them."
            )
        self._scaling_.stop_clipping()  # Unit length already bounds what one wild row can do.
        learned = self._through_features(rows, fitting.device)
        if 0 < len(rows) * self._features_.width <= _MOST_EMBEDDED_VALUES:
            with progress("embedding", len(rows), self.verbose) as advance:
                learned.keep(advance)
        return learned

    def _pretrained(self, sample: torch.Tensor) -> nn.Module:
        if isinstance(self.backbone, nn.Module):
            return self._own_backbone()
        if sample.dim() != 4 or sample.shape[1] not in (1, 3) or sample.min() < -0.01 or sample.max() > 1.01:
            raise ValueError("A vision model takes N×C×H×W images of 1 or 3 channels, as 8-bit values or from 0 to 1.")
        assert self.backbone is not None
        return VisionModel.pretrained(self.backbone)

    def _own_backbone(self) -> nn.Module:
        assert isinstance(self.backbone, nn.Module)
        module = private_copy(self.backbone)
        # Deep SVDD's last layer has squeezed out much of what the one before it still shows.
        return self._fed(module.without_last_layer() if isinstance(module, BuiltInNetwork) else module)

    def _through_features(self, rows: Rows, device: torch.device) -> LearnedRows:
        scaling, hidden = (
            module if device == CPU else copy.deepcopy(module).to(device)
            for module in (self._scaling_, self._features_)
        )
        chunk = min(self._rows_per_chunk(rows), 4096) * (1 if device == CPU or self.backbone is not None else 32)
        return LearnedRows(rows, scaling, hidden, device, chunk)  # type: ignore[arg-type]

    def _cutoff(self, distances: np.ndarray) -> float:
        """The distance that at most a share ``nu`` of these pass."""
        return float(ops.radius_squared(torch.from_numpy(distances), max(self.nu, 1e-300)))

    def _weights(self, kept: np.ndarray | None, rows: int, to_the_end: int) -> Weights:
        """For rows of which the first is ``to_the_end`` rows from the end of the stream."""

        def weights(part: Selection) -> np.ndarray | None:
            if self.half_life is None:
                return None if kept is None else kept[part]
            ages = to_the_end - 1 - (np.arange(*part.indices(rows)) if isinstance(part, slice) else part)
            return 0.5 ** (ages / self.half_life) * (1 if kept is None else kept[part])

        return weights

    def _oldest(self, rate: float) -> float:
        """The age of the oldest rows that still show what fresh ones are like."""
        return math.inf if self.half_life is None else max(2 * self.half_life, 2 * scores_needed(rate))

    def _set_moments(self, moments: Moments, device: torch.device) -> None:
        self._moments_, self._whitening_ = moments, self._whitening_of(moments, device).to(CPU)
        self.center_ = np.zeros(len(moments.mean) + 1)
        self._cache_ = {}

    def _whitening_of(self, moments: Moments, device: torch.device) -> Whitening:
        return moments.whitening(self._features_.ridge if self.ridge is None else self.ridge, device)

    # Thresholds.

    def _scores_for(
        self, rate: float | None, learned: LearnedRows, kept: np.ndarray | None, fitting: Fitting
    ) -> np.ndarray | None:
        """This member's calibration scores. Without a rate it sets the ν-boundary instead."""
        rows = learned.rows
        if rate is None:
            sample = rows.sample(2048, fitting.sampler)
            self._set_gain(learned.measure(sample, self._whitening_.to(fitting.device))[0], fitting)
            self._set_own_boundary(np.concatenate(fitting.group.gather(self._score_encoded(rows, fitting.device))))
            return None
        too_few = fitting.total_rows < max(rows.width, 10 * rows.width**0.5)
        if too_few and len(rows.shape) == 2 and self.backbone is None:
            return self._scores_of_refits(rows, fitting)
        to_the_end = _rows_to_the_end(rows, fitting)
        first = min(len(rows), math.ceil(max(0, to_the_end - self._oldest(rate))))
        return self._left_out_scores(learned, self._weights(kept, len(rows), to_the_end), rate, fitting, first)

    def _set_gain(self, distances: np.ndarray, fitting: Fitting) -> None:
        distances = np.concatenate(fitting.group.gather(distances)).clip(0, 1e300)
        self._gain_, self._whitening_ = excess_gain(distances + self._margin(distances)), self._whitening_.to(CPU)
        self._cache_ = {}

    def _set_own_boundary(self, scores: np.ndarray) -> None:
        radius_squared = min(self._cutoff(scores), 1e300)
        self.threshold_ = radius_squared + self._margin(radius_squared)

    def _left_out_scores(
        self,
        learned: LearnedRows,
        weights: Weights,
        rate: float,
        fitting: Fitting,
        first: int = 0,
        positions: np.ndarray | None = None,
    ) -> np.ndarray:
        """Scores of a sample of the rows from ``first`` on, each by the model without it and its twins."""
        rows = learned.rows if first == 0 else learned.rows.subset(np.arange(first, len(learned.rows)))
        fitting = replace(fitting, total_rows=sum(fitting.group.gather(len(rows))))
        # A few copies among so many rows hardly move a score, and finding them takes a pass over all rows.
        find_copies = self._moments_.weight < 1000 * self._features_.width
        plan, parts = leave_out(rows, rate, fitting, find_copies), [np.empty((3, 0))]
        if plan.gap:
            for fold in block_folds(rows, plan.gap, scores_needed(rate, ENOUGH_ALARMS), fitting, positions):
                rest = self._moments_ + learned.moments(first + fold.removed, weights) * -1
                parts.append(learned.measure(first + fold.held, self._whitening_of(rest, fitting.device)))
        elif len(plan.probes):
            parts.append(learned.measure(first + plan.probes, self._whitening_.to(fitting.device)))
            sizes = np.array([len(copies) for copies in plan.copies])
            given = weights(first + np.concatenate(plan.copies))
            removed = sizes if given is None else np.add.reduceat(given.astype(float), sizes.cumsum() - sizes)
            parts[1][0] = self._moments_.left_out(parts[1][0], removed)
        as_learned, as_given, excess = np.concatenate(parts, axis=1)
        self._set_gain(as_learned, fitting)
        return np.maximum(as_learned, as_given) + (self._gain_ * excess) ** 2

    def _scores_of_refits(self, rows: Rows, fitting: Fitting) -> np.ndarray:
        """With few rows for their columns, a row has a say in its own scaling, so each fold is fitted anew."""
        parts = [np.empty((3, 0))]
        for fold in row_folds(rows, fitting):
            rest = rows.subset(np.setdiff1d(np.arange(len(rows)), fold.removed))
            total = sum(fitting.group.gather(len(rest)))
            if 0 < total < fitting.total_rows:
                other = copy.copy(self)
                other._learn(rest, replace(fitting, total_rows=total))
                seen = other._through_features(rows, fitting.device)
                parts.append(seen.measure(fold.held, other._whitening_.to(fitting.device)))
        as_learned, as_given, excess = np.concatenate(parts, axis=1)
        self._set_gain(as_learned, fitting)
        return as_given + (self._gain_ * excess) ** 2

    # What SphereDetector asks for.

    @property
    def _has_own_module(self) -> bool:
        return isinstance(self.backbone, nn.Module)

    @property
    def _standardization(self) -> bool | str:
        """A frozen network takes rows as they are. Only ``DeepSVDD``'s were trained on standardised ones."""
        return self.standardize if self.backbone is None or isinstance(self.backbone, BuiltInNetwork) else False

    def _mapping(self) -> nn.Module:
        return nn.Sequential(self._features_, self._whitening_)

    def _native_scorer(self) -> DenseScorer | None:
        hidden, last = self._features_, self._whitening_
        if not isinstance(hidden, features.TableFeatures):
            return None
        layers = [hidden.weight, last.matrix]
        return DenseScorer(
            self._native_scaling(), 1, layers, 0, self.center_[:-1], self._gain_, last.mean, hidden.copies
        )

    def _rounding_length(self) -> float:
        def length() -> float:
            size = (self._moments_.mean.square() + self._moments_.scatter.diagonal() / self._moments_.weight).mean()
            return 0.1 * float(torch.linalg.matrix_norm(self._whitening_.matrix)) * float(size) ** 0.5

        return self._cached("rounding", length)

    def _rows_per_chunk(self, rows: Rows) -> int:
        if isinstance(self._features_, Embedding):
            return min(super()._rows_per_chunk(rows), getattr(self._features_.backbone, "images_at_once", 256))
        return min(
            super()._rows_per_chunk(rows), 128 if len(rows.shape) == 4 else (1 << 34) // self._features_.width**2
        )

    # Model files.

    def _fitted_state(self) -> State:
        backbone = getattr(self._features_, "backbone", None)
        return {
            **super()._fitted_state(),
            "features": dict(self._features_.state_dict()),
            "vision_model": backbone.description() if isinstance(backbone, VisionModel) else None,
            "moments": self._moments_.state(),
            "whitening": self._whitening_.matrix,
        }

    def _restore_fitted(self, state: State) -> None:
        super()._restore_fitted(state)
        width, hidden = len(self.center_) - 1, state["features"]
        if self.backbone is None:
            with torch.device("meta"):  # No memory is taken for sizes that the weights then fail to match.
                module = features.built_in(self._encoded_shape, self.width, len(hidden.get("copies", ())))
            if module.width != width:
                raise ValueError(f"its centre has {width} coordinates for {module.width} features")
        else:
            module = Embedding(
                self._own_backbone() if self._has_own_module else VisionModel.untrained(state["vision_model"])
            )
            module.width = width
        self._features_, self._moments_ = self._with_weights(module, hidden), Moments.restore(state["moments"], width)
        native.address(state["whitening"], "whitening", torch.float32, (width, width))
        self._whitening_ = Whitening(self._moments_.mean, state["whitening"])


def _even(part: Selection) -> None:
    return None


def _rows_to_the_end(rows: Rows, fitting: Fitting) -> int:
    """The members' rows follow each other in order of rank."""
    return sum(fitting.group.gather(len(rows))[fitting.group.rank :])


def _total(moments: Moments, fitting: Fitting) -> Moments:
    first, *others = fitting.group.gather(moments)
    return sum(others, first)
