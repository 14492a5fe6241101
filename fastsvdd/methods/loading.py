"""Opens saved models."""

import importlib
import os
from typing import Any

import numpy as np

import fastsvdd
from fastsvdd.core.calibration import Calibration
from fastsvdd.core.migration import migrated
from fastsvdd.core.model import Device, Model, Scoring
from fastsvdd.data.preparation import Preparation
from fastsvdd.runtime import files
from fastsvdd.runtime.values import torch_defaults

# The module and the class of each detector's scorer. They are imported when a file needs them.
SCORERS = {
    "DeepSVDD": ("methods.deep.scorer", "DeepSphere"),
    "DefectDetector": ("methods.defects.scorer", "DefectScorer"),
    "FastSVDD": ("methods.fast.scorer", "FastSphere"),
    "KernelDensity": ("methods.kernel.scorers", "Density"),
    "KernelSVDD": ("methods.kernel.scorers", "Machine"),
    "OneClassSVM": ("methods.kernel.scorers", "Machine"),
    "SeriesDetector": ("methods.series.scorer", "SeriesScorer"),
}


def load(path: str | os.PathLike[str], *, device: Device = None, **modules: Any) -> Any:
    """Returns the detector that ``save`` wrote. No code in the file runs.

    Parameters
    ----------
    path : str or path
    device : str, torch.device or None
        Where the detector computes. None is where its input is.
    network, backbone : torch.nn.Module
        If the model was fitted with a module of your own, one of the same structure. The saved weights go into a copy.
    """
    model = read_model(path, **modules)
    try:
        detector = getattr(fastsvdd, model.schema.owner)(**model.parameters, **modules, device=device)
    except TypeError as error:
        raise ValueError(f"{path} does not describe a whole model ({error!r}).") from error
    detector.model_ = model
    return detector


def load_model(path: str | os.PathLike[str], **modules: Any) -> Any:
    """Returns a saved model for scoring alone. That of a table or a log imports neither torch nor scikit-learn.

    It has a detector's ``anomaly_score``, ``is_anomaly``, ``p_value`` and ``threshold_``, and for a log also
    ``alarm_score``, ``incidents`` and ``watch``. ``network`` and ``backbone`` are as for ``load``.
    """
    model = read_model(path, **modules)
    loaded = Scoring()
    if model.schema.accepts.logs:
        from fastsvdd.methods.series.watch import SeriesMethods

        loaded = SeriesMethods()
    loaded.model_ = model
    return loaded


def read_model(path: str | os.PathLike[str], **modules: Any) -> Model:
    """Returns the model in a file of any released format, without a detector around it or scikit-learn."""
    with torch_defaults():
        version, state = files.read(path)
        try:
            return _restored(migrated(state, version), modules)
        except ValueError as error:
            raise ValueError(f"{path} cannot be loaded: {error}") from error
        except (KeyError, TypeError, AttributeError, IndexError, RuntimeError, OverflowError) as error:
            raise ValueError(f"{path} does not describe a whole model ({error!r}).") from error


def _restored(state: files.State, modules: dict[str, Any]) -> Model:
    if (detector := state["preparation"]["schema"]["owner"]) not in SCORERS:
        raise ValueError(f"it holds a {detector}, which this fastsvdd does not have. Upgrade it.")
    if missing := sorted(state["modules"].keys() - modules.keys()):
        raise ValueError(
            f"it was fitted with a {state['modules'][missing[0]]} of your own, whose code is not in the file. "
            f"Pass one: load(path, {missing[0]}=...)."
        )
    if unused := sorted(modules.keys() - state["modules"].keys()):
        raise ValueError(f"it was not fitted with {unused[0]}=, so load it without.")
    home, name = SCORERS[detector]
    preparation = Preparation.restore(state["preparation"])
    scorer = getattr(importlib.import_module(f"fastsvdd.{home}"), name).restore(state["scorer"], preparation, modules)
    if preparation.typical is not None:  # The parts were checked one by one. This shows that they fit together.
        scorer.scores(*preparation.prepare(np.zeros((1, *preparation.schema.row_shape))))
    parameters = {key: tuple(value) if isinstance(value, list) else value for key, value in state["parameters"].items()}
    calibration = Calibration.restore(state["calibration"])
    if not calibration.threshold > scorer.threshold_floor:
        raise ValueError(f"its threshold cannot be {calibration.threshold}")
    return Model(preparation, scorer, calibration, parameters, state["modules"], state["digest"])
