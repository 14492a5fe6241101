"""A fitted model, which never reads a detector's parameters, and the steps of every fit. Neither needs scikit-learn."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

import fastsvdd
from fastsvdd.core.calibration import DEFAULT_RATE, Calibration, scores_needed
from fastsvdd.core.scorer import Scorer, Sphere
from fastsvdd.data.batches import Reservoir, Sampled
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.reader import Read, learn_schema, read_rows
from fastsvdd.data.rows import ALL, Rows
from fastsvdd.data.schema import Accepts, Schema
from fastsvdd.data.training import Training, read_groups, read_weights
from fastsvdd.runtime import files
from fastsvdd.runtime.distributed import Group, ProcessGroup
from fastsvdd.runtime.native import CPU, is_tensor, loaded_torch, usable_device
from fastsvdd.runtime.parameters import is_module, require_choice, require_number, seed_from
from fastsvdd.runtime.values import torch_defaults

if TYPE_CHECKING:
    from torch import Tensor

Values: TypeAlias = "np.ndarray | Tensor"  # A tensor on X's device if X is a tensor, and otherwise an array.
Device = Any  # A name such as "cuda:1", a ``torch.device``, or None for where the input is.
_PLAIN = frozenset((int, float, bool, str, type(None)))
_ALARMS_IN_SAMPLE = 20  # A sample is large enough for so many false alarms.


@dataclass(eq=False, repr=False, kw_only=True)
class Parameters:
    """The parameters that every detector has, and the steps that every fit shares.

    Each method's subclass adds its own parameters, and its detector derives from it.
    """

    false_alarm_rate: float | None = DEFAULT_RATE
    device: Device = None
    random_state: Any = None
    verbose: bool | None = None

    if TYPE_CHECKING:
        missing: str = field(init=False)
        model_: "Model" = field(init=False)

    def _check(self) -> None:
        """Raises an error that names a parameter with a wrong value. As in scikit-learn, only a fit asks."""
        if self.false_alarm_rate is not None:
            require_number("false_alarm_rate", self.false_alarm_rate, 0, 1)

    # What a subclass supplies.

    _fewest_rows = 2

    def _learn(self, training: Training) -> "Model":
        """Prepares the rows, runs the method and calibrates. It must not change ``self``."""
        raise NotImplementedError

    @property
    def _accepts(self) -> Accepts:
        return Accepts(gaps=self.missing == "impute", sequences_and_images=True)

    @property
    def _owner(self) -> str:
        return _own_class(type(self)).__name__

    @property
    def _reservoir(self) -> Reservoir:
        """What it keeps of a table or of batches. A method that can be shared out can also learn from a sample."""
        if not hasattr(self, "distributed"):
            return Reservoir(verbose=self.verbose)
        least = scores_needed(self.false_alarm_rate or DEFAULT_RATE, _ALARMS_IN_SAMPLE)
        return Reservoir(least, keeps_rare=self.false_alarm_rate is not None, verbose=self.verbose)

    # The steps that every fit shares.

    def _fit(self, X: Any, groups: Any, columns: Any, sample_weight: Any = None, **options: Any) -> Self:
        with self._training(X, groups, columns, sample_weight, may_sample=True) as training:
            model = self._learn(training, **options)
        return self._adopt(model, training)

    @contextmanager
    def _training(
        self,
        X: Any,
        groups: Any = None,
        columns: Any = None,
        sample_weight: Any = None,
        fewest_rows: int | None = None,
        is_stream: bool = False,
        may_sample: bool = False,
    ) -> Iterator[Training]:
        """Reads and checks ``X``. If the block fails on one rank of a distributed fit, it fails on all."""
        device = self.device or (X.device if is_tensor(X) else None)
        ranks = ProcessGroup(device) if getattr(self, "distributed", False) else Group()
        with ranks.together(), torch_defaults():
            require_choice("missing", self.missing, ("error", "impute"))
            self._check()
            accepts = replace(self._accepts, streams=True) if is_stream else self._accepts
            reservoir = self._reservoir if may_sample else None
            schema, rows = learn_schema(Schema(self._owner, accepts=accepts), X, ranks, columns, reservoir)
            # The command's groups are those of the sample already.
            seen, kept = (
                (rows.seen, rows.positions) if isinstance(rows, Sampled) and type(X) is not Read else (len(rows), ALL)
            )
            digest = schema.checked_digest(rows)
            training = Training(
                schema,
                rows,
                ranks.total(len(rows)),
                ranks,
                choose_device(self.device, rows),
                ranks.gather(seed_from(self.random_state))[0],
                self.verbose,
                ranks.total(digest) % 2**64,
                None if groups is None else read_groups(groups, seen, ranks)[kept],
                None if sample_weight is None else read_weights(sample_weight, len(rows)),
                is_extra=getattr(rows, "is_extra", None),
            )
            if training.weights is not None and not training.weights.all():
                training = training.subset(np.flatnonzero(training.weights))
            if training.total < (fewest := fewest_rows or self._fewest_rows):
                raise ValueError(f"{schema.owner} needs at least {fewest} rows, but X has {training.total} sample.")
            yield training

    def _adopt(self, model: "Model", training: Training) -> Self:
        """Records where the model came from, and makes it this detector's."""
        model.calibration.warn_if_short(training.total, training.groups)
        parameters, modules = {}, {}
        for name in _saved_parameters(_own_class(type(self))):
            if type(value := getattr(self, name)) in _PLAIN:
                parameters[name] = value
            elif is_module(value):
                modules[name] = type(value).__name__
            else:
                parameters[name] = _recorded(value)
        self.model_ = replace(model, parameters=parameters, modules=modules, digest=training.digest)
        return self


@dataclass(frozen=True, eq=False)
class Model:
    """rows ─ ``preparation`` → prepared rows ─ ``scorer`` → scores ─ ``calibration`` → alarms and p-values

    Nothing in it changes: a new threshold or more rows make a new model. Where a method takes ``X``, it also takes the
    rows that ``read`` returned. The fields after the first three only record where the model came from.
    """

    preparation: Preparation
    scorer: Scorer
    calibration: Calibration
    parameters: dict[str, Any] = field(default_factory=dict)  # Of the detector, as they were at the fit.
    modules: dict[str, str] = field(default_factory=dict)  # The class names of the caller's own modules among them.
    digest: int | None = None  # Of the training rows: see `Rows.survey`.

    @property
    def schema(self) -> Schema:
        return self.preparation.schema

    def read(self, X: Any) -> Rows:
        """Checks that ``X`` has the training data's columns, and returns it as numbers and category codes."""
        return read_rows(self.preparation.schema, X)

    def scores(self, X: Any, device: Device = None, verbose: bool | None = False) -> np.ndarray:
        rows = read_rows(self.preparation.schema, X)
        return self.scorer.score_rows(rows, self.preparation, choose_device(device, rows), verbose)

    def flags(self, X: Any, device: Device = None, verbose: bool | None = False) -> np.ndarray:
        """Whether each row's score is above the threshold."""
        rows, threshold = read_rows(self.preparation.schema, X), self.calibration.threshold
        return self.scorer.flag_rows(rows, self.preparation, choose_device(device, rows), verbose, threshold)

    def explain(self, X: Any, device: Device = None, verbose: bool | None = False) -> np.ndarray:
        from fastsvdd.core.explanation import explain

        rows = self.read(X)
        place, size = choose_device(device, rows), self.scorer.rows_per_explained_chunk(rows.width)
        return self.preparation.map(
            rows, lambda values: explain(values, self.preparation, self.scorer, place), size, verbose=verbose
        )

    def points(self, X: Any, device: Device = None, verbose: bool | None = False) -> Any:
        """φ(x), for a scorer that is a sphere. It is a tensor if the rows are on the GPU that computes it."""
        rows, sphere, prepare = self.read(X), self.scorer, self.preparation.prepare
        assert isinstance(sphere, Sphere)
        place, size = choose_device(device, rows), sphere.rows_per_chunk(rows.width)
        if place == rows.device != CPU and len(rows):
            return sphere.on_gpu(lambda module: module.points, rows, self.preparation, place, verbose)
        read = None if place == CPU else lambda chunk: rows.tensor(chunk, place)
        return self.preparation.map(rows, lambda values: sphere.points(*prepare(values)), size, read, verbose)

    def calibrated(self, scores: np.ndarray, rate: float | None = None, digest: int | None = None) -> Self:
        """This model with a threshold from the scores of fresh normal rows, whose ``digest`` shows that they are."""
        if digest is not None and digest == self.digest:
            raise ValueError(
                "These are the model's training rows, which look more normal to it than fresh rows do. To change only "
                "the rate, leave DATA out, or in Python call calibrate(false_alarm_rate=...). "
                "Otherwise pass fresh normal rows."
            )
        return replace(self, calibration=self.scorer.calibration(scores, self.calibration.rate_for(len(scores), rate)))

    def at_rate(self, rate: Any) -> Self:
        """This model with the threshold that its own calibration scores give for another rate."""
        scores = self.calibration.require_scores()
        return replace(self, calibration=self.scorer.at_rate(scores, self.calibration.rate_for(len(scores), rate)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file that ``fastsvdd.methods.loading.read_model`` opens. docs/model-files.md describes it."""
        parts = {
            "written_by": fastsvdd.__version__,
            "preparation": self.preparation.state(),
            "scorer": self.scorer.state(),
            "calibration": vars(self.calibration),
        }
        files.write(path, vars(self) | parts)

    def to_torch(self) -> Any:
        from fastsvdd.core.export import AnomalyScore

        with torch_defaults():
            return AnomalyScore(self.preparation, self.scorer, self.calibration.threshold)

    def to_onnx(self, path: str | os.PathLike[str], dtype: str | None = None) -> None:
        from fastsvdd.core.export import write_onnx

        with torch_defaults():
            write_onnx(path, self.to_torch(), dtype)


def _own_class(kind: Any) -> Any:
    """The package's class that a caller's subclass derives from."""
    return next(base for base in kind.__mro__ if base.__module__.startswith("fastsvdd."))


@cache
def _saved_parameters(kind: Any) -> list[str]:
    return sorted(each.name for each in fields(kind) if each.name != "device")


def _recorded(value: Any) -> Any:
    """A parameter as a file can hold it, and as no later change of the caller's can reach it."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else tuple(value) if isinstance(value, list) else value


def choose_device(device: Device, rows: Rows) -> str:
    """The device that was asked for, or else the one that holds the rows."""
    return usable_device(rows.device if device is None else device)


def like(X: Any, values: Values) -> Values:
    """The values as a tensor on ``X``'s device if ``X`` is a tensor."""
    if type(X) is np.ndarray or not is_tensor(X):
        return values
    return values if is_tensor(values) else loaded_torch().from_numpy(values).to(X.device)


class Scoring:
    """A fitted model as callers use it. ``load_model`` returns one, and every detector is one."""

    model_: Model
    device: Device = None
    verbose: bool | None = None

    def anomaly_score(self, X: Any) -> Values:
        """Returns each row's score. Higher is stranger."""
        return like(X, self._fitted().scores(X, self.device, self.verbose))

    def is_anomaly(self, X: Any) -> Values:
        """Returns whether each row's score is above ``threshold_``."""
        return like(X, self._fitted().flags(X, self.device, self.verbose))

    def p_value(self, X: Any) -> Values:
        """Returns, for each row, the chance that a normal row scores at least as high: its conformal p-value."""
        model = self._fitted()
        return like(X, model.calibration.p_values(model.scores(X, self.device, self.verbose)))

    @property
    def threshold_(self) -> float:
        return self._fitted().calibration.threshold

    def _fitted(self) -> Model:
        return self.model_
