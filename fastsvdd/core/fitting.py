"""The parameters and the steps that every fit shares. They need no scikit-learn."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from operator import length_hint
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastsvdd.core.calibration import DEFAULT_RATE, scores_needed
from fastsvdd.core.model import Device, Model, choose_device
from fastsvdd.data.batches import Reservoir, Sampled
from fastsvdd.data.reader import Read, learn_schema, read_rows
from fastsvdd.data.rows import ALL
from fastsvdd.data.schema import Accepts, Schema
from fastsvdd.data.training import Training, read_groups, read_weights
from fastsvdd.runtime.distributed import Group, ProcessGroup
from fastsvdd.runtime.native import is_tensor
from fastsvdd.runtime.parameters import is_module, require_choice, require_number, seed_from
from fastsvdd.runtime.values import torch_defaults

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
        model_: Model = field(init=False)

    def _check(self) -> None:
        """Raises an error that names a parameter with a wrong value. As in scikit-learn, only a fit asks."""
        if self.false_alarm_rate is not None:
            require_number("false_alarm_rate", self.false_alarm_rate, 0, 1)

    # What a subclass supplies.

    _fewest_rows = 2

    def _learn(self, training: Training) -> Model:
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

    def _adopt(self, model: Model, training: Training) -> Self:
        """Records where the model came from, and makes it this detector's."""
        model.calibration.warn_if_short(training.total, training.groups)
        names = [each.name for each in fields(_own_class(type(self))) if each.name != "device"]
        given = {name: getattr(self, name) for name in names}
        modules = {name: type(value).__name__ for name, value in given.items() if is_module(value)}
        parameters = {name: _recorded(value) for name, value in given.items() if name not in modules}
        self.model_ = replace(model, parameters=parameters, modules=modules, digest=training.digest)
        return self


def read_anomalies(training: Training, anomalies: Any) -> Training:
    """The rows of ``fit``'s ``anomalies``, which may be none. Every rank must call it, to learn the other ranks'."""
    is_given = anomalies is not None and length_hint(anomalies, 1)
    try:
        rows = read_rows(training.schema, anomalies) if is_given else training.rows.subset(np.arange(0))
        return training.with_rows(rows)
    except (TypeError, ValueError) as error:  # The readers call whatever they read X.
        error.args = (re.sub(r"\bX\b", "anomalies", str(error)),)
        raise


def _own_class(kind: Any) -> Any:
    """The package's class that a caller's subclass derives from."""
    return next(base for base in kind.__mro__ if base.__module__.startswith("fastsvdd."))


def _recorded(value: Any) -> Any:
    """A parameter as a file can hold it, and as no later change of the caller's can reach it."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else tuple(value) if isinstance(value, list) else value
