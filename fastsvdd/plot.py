"""Pictures of a fitted detector. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from typing import TYPE_CHECKING, Any

import narwhals.stable.v2 as nw
import numpy as np

from fastsvdd.core.reasons import reasons_at
from fastsvdd.data.reader import is_frame, read_rows
from fastsvdd.data.rows import as_array
from fastsvdd.runtime.reporting import require

if TYPE_CHECKING:  # The command draws scores without scikit-learn.
    from fastsvdd.core.detector import Detector

__all__ = ["boundary", "explanation", "incidents", "loss_curve", "scores"]

_NORMAL, _ANOMALY = "tab:blue", "tab:red"
_MOST_POINTS = 20_000
_MOST_BARS = 15
_ROOM_ABOVE = 3  # The scores above the threshold get at most so many times the height of those below it.
_LEAST_SHARE = 0.1  # A bar with a smaller share of the score gets no values.


def scores(model: "Detector", X: Any, times: Any = None, *, labels: Any = None, ax: Any = None) -> Any:
    """Each row's score against the threshold, over ``times`` or a pandas frame's dates if there are any.

    ``labels`` are 1 or true for known anomalies, which get a ring.
    """
    if times is None and getattr(getattr(getattr(X, "index", None), "dtype", None), "kind", "") == "M":
        times = X.index
    judged = getattr(model, "alarm_score", model.anomaly_score)  # A series has a score of its own for the threshold.
    return draw_scores(as_array(judged(X)), model.threshold_, times, _axes(ax, (9, 3.5)), labels)


def draw_scores(values: np.ndarray, threshold: float, times: Any, ax: Any, labels: Any = None) -> Any:
    places = np.arange(len(values)) if times is None else np.asarray(times)
    if len(places) < len(values):
        raise ValueError(f"There are {len(values)} scores, but only {len(places)} times.")
    places = places[len(places) - len(values) :]  # A window's score belongs to its last row.
    flagged = int((values > threshold).sum())
    if labels is not None and len(labels) < len(values):
        raise ValueError(f"There are {len(values)} scores, but only {len(labels)} labels.")
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=threshold), finite.max(initial=threshold)
    values = np.where(values == np.inf, high + abs(high) + 1, values)
    known = np.flatnonzero([] if labels is None else np.asarray(labels)[len(labels) - len(values) :] == 1)
    rings = [each[known][:: 1 + len(known) // _MOST_POINTS] for each in (places, values)]
    if len(values) > _MOST_POINTS:  # Each stretch shows its highest score, so that no alarm is lost.
        size = -(-len(values) // _MOST_POINTS)
        padded = np.pad(np.nan_to_num(values, nan=-np.inf), (0, -len(values) % size), constant_values=-np.inf)
        shown = padded.reshape(-1, size).argmax(axis=1) + np.arange(0, len(values), size)
        places, values = places[shown], values[shown]
    above = values > threshold
    ax.plot(places[~above], values[~above], ".", markersize=3, color=_NORMAL, label="normal")
    ax.plot(places[above], values[above], ".", markersize=5, color=_ANOMALY, label=f"anomaly ({flagged:,})")
    ax.axhline(threshold, color="black", linewidth=1, linestyle="--", label=f"threshold ({threshold:.4g})")
    if labels is not None:
        style = {"markersize": 7, "markerfacecolor": "none", "markeredgewidth": 0.6, "color": "black", "zorder": 1}
        ax.plot(*rings, "o", label=f"labelled ({len(known):,})", **style)
    if high - threshold > _ROOM_ABOVE * (threshold - low) > 0:
        _shorten_above(ax, low, threshold, np.nanmax(values))
    if places.dtype.kind == "M":
        ax.xaxis.set_major_formatter(require("matplotlib.dates").ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set(xlabel="row" if times is None else "time", ylabel="anomaly score")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
    return ax


def _shorten_above(ax: Any, low: float, threshold: float, high: float) -> None:
    """Makes the axis logarithmic above the threshold, so that no far score can flatten the normal ones."""
    span = threshold - low
    steepness = (np.log(high - low) - np.log(span)) / 2  # The threshold is then a third of the way up.

    def height(scores: np.ndarray) -> np.ndarray:
        above = 1 + (np.log(np.maximum(scores - low, span)) - np.log(span)) / steepness
        return np.where(scores > threshold, above, (np.minimum(scores, threshold) - low) / span)

    def score(heights: np.ndarray) -> np.ndarray:
        return low + span * np.where(
            heights > 1, np.exp(np.minimum((heights - 1) * steepness, 700 - max(0, np.log(span)))), heights
        )

    ax.set_yscale("function", functions=(height, score))
    digits = 2 + max(0, int(np.log10(max(abs(threshold), span) / span)))
    ticks = [float(f"{tick:.{digits}g}") for tick in score(np.linspace(0, 3, 7))]
    ax.set_yticks(ticks, [f"{tick:,.6g}" for tick in ticks])
    ax.set_ylim(*score(np.array([-0.1, 3.15])))


def incidents(model: "Detector", X: Any, *, figure: Any = None) -> Any:
    """For a ``SeriesDetector``: the channels to blame over time, with the incidents shaded. It returns the figure."""
    from fastsvdd.methods.series.picture import draw_incidents
    from fastsvdd.methods.series.watch import review

    if not hasattr(model, "incidents"):
        raise TypeError(f"Only a SeriesDetector has incidents, and this is a {type(model).__name__}.")
    found = review(model._fitted(), X)
    return draw_incidents(
        model.model_, [("", found)], figure or require("matplotlib.pyplot").figure(layout="constrained")
    )


def boundary(model: "Detector", X: Any, *, ax: Any = None) -> Any:
    """For a model of two numeric columns: the rows, the region that it takes as normal, and any support vectors."""
    flagged, schema = as_array(model.is_anomaly(X)), model.model_.schema
    if schema.row_shape != (2,) or schema.categories:
        raise ValueError(
            f"A boundary can be drawn for two numeric columns, but the model's rows have shape {schema.row_shape}."
        )
    ax, rows = _axes(ax, (5.5, 5)), read_rows(schema, X).host()
    low, high = np.nanmin(rows, axis=0), np.nanmax(rows, axis=0)
    margin = np.where(high > low, 0.15 * (high - low), 1)
    grid = np.meshgrid(*np.linspace(low - margin, high + margin, 250).T)
    excess = as_array(model.anomaly_score(np.stack(grid, axis=-1).reshape(-1, 2))).reshape(250, 250) - model.threshold_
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


def explanation(model: "Detector", X: Any, row: int = 0, *, ax: Any = None) -> Any:
    """Why that row of ``X`` scores as it does: bars for a table, and a heat map for a window or over an image.

    The long bars show the row's value, and the one that would make the row most normal.
    """
    position = range(len(X))[row]
    one = X[position : position + 1] if is_frame(X) else as_array(X[position])[None]
    shares, ax = as_array(model.explain(one))[0], _axes(ax, (6, 4))
    if shares.ndim == 1:
        order = np.argsort(shares)[-_MOST_BARS:]
        bars = ax.barh(range(len(order)), 100 * shares[order], color=_ANOMALY)
        blamed = order[shares[order] >= min(_LEAST_SHARE, shares.max())]
        texts = [""] * (len(order) - len(blamed)) + _comparisons(model, one, blamed)
        ax.bar_label(bars, texts, padding=4, parse_math=False)
        ax.set_xlim(0, 190 * shares.max())  # The texts need the room.
        ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(100, ax.get_xlim()[1])])
        ax.set_yticks(range(len(order)), [_names(model)[column] for column in order], parse_math=False)
        ax.set_xlabel("share of the score (%)")
        return ax
    if shares.ndim == 2:
        heat = ax.imshow(100 * shares.T, aspect="auto", cmap="Reds", interpolation="nearest")
        ax.set_yticks(range(shares.shape[1]), _names(model), parse_math=False)
        ax.set_xlabel("step")
        ax.locator_params("x", integer=True)
    else:
        picture, by_pixel = as_array(one)[0].astype(float).mean(axis=0), 100 * shares.sum(axis=0)
        ax.imshow(picture, cmap="gray")
        heat = ax.imshow(by_pixel, cmap="autumn", alpha=np.sqrt(by_pixel / by_pixel.max()))
        ax.set(xticks=[], yticks=[])
    ax.figure.colorbar(heat, ax=ax, label="share of the score (%)")
    return ax


def _comparisons(model: "Detector", row: Any, columns: np.ndarray) -> list[str]:
    """For each of these columns, the one row's value and the expected one."""
    values = model.model_.read(row).host()
    reasons = reasons_at(model.model_, values.repeat(len(columns), axis=0), columns, model.device)
    for at, column in enumerate(columns.tolist()):
        if reasons[at].value is None and not np.isnan(values[0, column]):  # The model does not know this category.
            reasons[at] = reasons[at]._replace(value=nw.from_native(row).row(0)[column])
    return [reason.comparison() for reason in reasons]


def _axes(ax: Any, size: tuple[float, float]) -> Any:
    return ax if ax is not None else require("matplotlib.pyplot").subplots(figsize=size, layout="constrained")[1]


def _names(model: "Detector") -> list[str]:
    return model.model_.schema.names or [f"column {column}" for column in range(model.n_features_in_)]
