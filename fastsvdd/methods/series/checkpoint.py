"""Saves and restores the state of a watch, in the format of model files."""

import os
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.methods.series.follower import Follower
from fastsvdd.methods.series.incidents import Case, Pager
from fastsvdd.methods.series.scorer import SeriesScorer
from fastsvdd.methods.series.steps import Stepper
from fastsvdd.runtime import files

Machines = dict[str, tuple[Follower, Pager]]

_RECORDS = {kind.__name__: kind for kind in (Follower, Stepper, Pager, Case)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set)}


def write(path: str | os.PathLike[str], model: Model, rows_seen: int, machines: Machines) -> None:
    files.write(path, {"watch_of": _identity(model), "rows_seen": rows_seen, "machines": _encoded(machines)})


def read(path: str | os.PathLike[str], model: Model) -> tuple[int, Machines]:
    state = files.read(path)[1]
    if "watch_of" not in state:
        raise ValueError(f"{path} holds a model, and not the state of a watch.")
    if state["watch_of"] != _identity(model):
        raise ValueError(f"{path} is the state of another model's watch. Begin a new watch with this model.")
    return state["rows_seen"], _decoded(state["machines"])


def _identity(model: Model) -> list[Any]:
    """It leaves out the threshold, so that a watch can go on with a new rate."""
    assert isinstance(model.scorer, SeriesScorer)
    return [model.digest, [view.spread for view in model.scorer.views.views]]


def _encoded(value: Any) -> Any:
    """The value as nested dicts, in which the file can hold arrays. Each says what it was."""
    kind = type(value).__name__
    if kind in _RECORDS:
        return {"is": kind, "parts": {name: _encoded(part) for name, part in vars(value).items()}}
    if isinstance(value, dict | list | tuple | set):
        parts = value.items() if isinstance(value, dict) else value
        return {"is": kind, "parts": {str(at): _encoded(part) for at, part in enumerate(parts)}}
    if isinstance(value, date):
        return {"is": "datetime" if isinstance(value, datetime) else "date", "text": value.isoformat()}
    if isinstance(value, timedelta):
        return {"is": "timedelta", "microseconds": value // timedelta(microseconds=1)}
    return value if isinstance(value, np.ndarray | str | int | float | None) else str(value)


def _decoded(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if (kind := node["is"]) == "timedelta":
        return timedelta(microseconds=node["microseconds"])
    if kind in ("date", "datetime"):
        return (date if kind == "date" else datetime).fromisoformat(node["text"])
    parts = {name: _decoded(part) for name, part in node["parts"].items()}
    if kind in _RECORDS:
        return _RECORDS[kind](**parts)
    return dict(parts.values()) if kind == "dict" else _COLLECTIONS[kind](parts.values())
