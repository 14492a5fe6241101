"""Pictures of a fitted detector. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np
from torch import Tensor

from fastsvdd.detector import Detector
from fastsvdd.inputs.frames import is_frame
from fastsvdd.inputs.rows import tensor_to_host
from fastsvdd.runtime.extras import require

__all__ = ["boundary", "explanation", "loss_curve", "scores"]

_NORMAL, _ANOMALY = "tab:blue", "tab:red"
_MOST_POINTS = 20_000
_MOST_BARS = 15


def scores(model: Detector, X: Any, times: Any = None, *, ax: Any = None) -> Any:
    """Each row's score against the threshold, over ``times`` or a pandas frame's dates if there are any."""
    if times is None and getattr(getattr(getattr(X, "index", None), "dtype", None), "kind", "") == "M":
        times = X.index
    return draw_scores(_array(model.anomaly_score(X)), model.threshold_, times, _axes(ax, (9, 3.5)))


def draw_scores(values: np.ndarray, threshold: float, times: Any, ax: Any) -> Any:
    places = np.arange(len(values)) if times is None else np.asarray(times)
    if len(places) < len(values):
        raise ValueError(f"There are {len(values)} scores, but only {len(places)} times.")
    places = places[len(places) - len(values) :]  # A window's score belongs to its last row.
    flagged = int((values > threshold).sum())
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=threshold), finite.max(initial=threshold)
    values = np.where(values == np.inf, high + abs(high) + 1, values)
    if len(values) > _MOST_POINTS:  # Each stretch shows its highest score, so that no alarm is lost.
        size = -(-len(values) // _MOST_POINTS)
        padded = np.pad(np.nan_to_num(values, nan=-np.inf), (0, -len(values) % size), constant_values=-np.inf)
        shown = padded.reshape(-1, size).argmax(axis=1) + np.arange(0, len(values), size)
        places, values = places[shown], values[shown]
    above = values > threshold
    ax.plot(places[~above], values[~above], ".", markersize=3, color=_NORMAL, label="normal")
    ax.plot(places[above], values[above], ".", markersize=5, color=_ANOMALY, label=f"anomaly ({flagged:,})")
    ax.axhline(threshold, color="black", linewidth=1, linestyle="--", label="threshold")
    if high - threshold > 20 * (threshold - low) > 0:
        ax.set_yscale("log") if low > 0 else ax.set_yscale("symlog", linthresh=max(abs(low), abs(threshold)))
    if places.dtype.kind == "M":
        ax.xaxis.set_major_formatter(require("matplotlib.dates").ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set(xlabel="row" if times is None else "time", ylabel="anomaly score")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    return ax


def boundary(model: Detector, X: Any, *, ax: Any = None) -> Any:
    """For a model of two numeric columns: the rows, the region that it takes as normal, and any support vectors."""
    flagged, schema = _array(model.is_anomaly(X)), model.model_.schema
    if schema.row_shape != (2,) or schema.categories:
        raise ValueError(
            f"A boundary can be drawn for two numeric columns, but the model's rows have shape {schema.row_shape}."
        )
    ax, rows = _axes(ax, (5.5, 5)), schema.read(X).host()
    low, high = np.nanmin(rows, axis=0), np.nanmax(rows, axis=0)
    margin = np.where(high > low, 0.15 * (high - low), 1)
    grid = np.meshgrid(*np.linspace(low - margin, high + margin, 250).T)
    excess = _array(model.anomaly_score(np.stack(grid, axis=-1).reshape(-1, 2))).reshape(250, 250) - model.threshold_
    if excess.min() < 0:
        ax.contourf(*grid, excess, levels=[excess.min(), 0], colors=[_NORMAL], alpha=0.12)
        ax.contour(*grid, excess, levels=[0], colors="black", linewidths=1)
    ax.scatter(*rows[~flagged].T, s=6, color=_NORMAL, label="normal")
    ax.scatter(*rows[flagged].T, s=10, color=_ANOMALY, label="anomaly")
    if isinstance(support := getattr(model, "support_vectors_", None), np.ndarray) and support.size:
        ax.scatter(*support.T, s=40, facecolors="none", edgecolors="black", linewidths=0.5, label="support vector")
    for label, name in zip((ax.set_xlabel, ax.set_ylabel), _names(model), strict=True):
        label(name, parse_math=False)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    return ax


def loss_curve(model: Any, *, ax: Any = None) -> Any:
    """A ``DeepSVDD``'s mean loss in each epoch."""
    if not hasattr(model, "loss_curve_"):
        raise ValueError("Only a fitted DeepSVDD has a loss curve.")
    ax = _axes(ax, (6, 3.5))
    ax.semilogy(np.arange(len(model.loss_curve_)) + 1, model.loss_curve_, color=_NORMAL)
    ax.set(xlabel="epoch", ylabel="loss")
    return ax


def explanation(model: Detector, X: Any, row: int = 0, *, ax: Any = None) -> Any:
    """Why that row of ``X`` scores as it does: bars for a table, and a heat map for a window or over an image."""
    position = range(len(X))[row]
    one = X[position : position + 1] if is_frame(X) else _array(X[position])[None]
    shares, ax = _array(model.explain(one))[0], _axes(ax, (6, 4))
    if shares.ndim == 1:
        order = np.argsort(shares)[-_MOST_BARS:]
        ax.barh(range(len(order)), 100 * shares[order], color=_ANOMALY)
        ax.set_yticks(range(len(order)), [_names(model)[column] for column in order], parse_math=False)
        ax.set_xlabel("share of the score (%)")
        return ax
    if shares.ndim == 2:
        heat = ax.imshow(100 * shares.T, aspect="auto", cmap="Reds", interpolation="nearest")
        ax.set_yticks(range(shares.shape[1]), _names(model), parse_math=False)
        ax.set_xlabel("step")
        ax.locator_params("x", integer=True)
    else:
        picture, by_pixel = _array(one)[0].astype(float).mean(axis=0), 100 * shares.sum(axis=0)
        ax.imshow(picture, cmap="gray")
        heat = ax.imshow(by_pixel, cmap="autumn", alpha=np.sqrt(by_pixel / by_pixel.max()))
        ax.set(xticks=[], yticks=[])
    ax.figure.colorbar(heat, ax=ax, label="share of the score (%)")
    return ax


def _axes(ax: Any, size: tuple[float, float]) -> Any:
    return ax if ax is not None else require("matplotlib.pyplot").subplots(figsize=size, layout="constrained")[1]


def _array(values: Any) -> np.ndarray:
    return tensor_to_host(values) if isinstance(values, Tensor) else np.asarray(values)


def _names(model: Detector) -> list[str]:
    return model.model_.schema.names or [f"column {column}" for column in range(model.n_features_in_)]
