"""Opens saved models."""

import os
from typing import Any

import torch

import fastsvdd
from fastsvdd import model_file
from fastsvdd.detector import Detector

DETECTORS = ("DeepSVDD", "FastSVDD", "KernelDensity", "KernelSVDD", "OneClassSVM")


def load(
    path: str | os.PathLike[str], *, device: str | torch.device | None = None, **modules: torch.nn.Module
) -> Detector:
    """Opens a model that ``save`` wrote. No code in the file runs.

    A model that was fitted with a module of your own needs one of the same structure again, as in
    ``load(path, network=MyNetwork())``. The saved weights go into a copy of it.
    """
    try:
        state = model_file.read(path)
        if state["detector"] not in DETECTORS:
            raise ValueError(f"{path} holds a {state['detector']}, which this fastsvdd does not have. Upgrade it.")
        if missing := sorted(set(state["modules"]) - set(modules)):
            raise ValueError(
                f"{path} was fitted with a {state['modules'][missing[0]]} of your own, whose code is not in the file. "
                f"Pass one: load(path, {missing[0]}=...)."
            )
        if unused := sorted(set(modules) - set(state["modules"])):
            raise ValueError(f"{path} was not fitted with {unused[0]}=, so load it without.")
        parameters: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in state["parameters"].items()
        }
        model: Detector = getattr(fastsvdd, state["detector"])(**parameters, **modules, device=device)
        try:
            model._restore(state)
        except ValueError as error:
            raise ValueError(f"{path} cannot be loaded: {error}") from error
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"{path} does not describe a whole model ({error!r}).") from error
    return model
