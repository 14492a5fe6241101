"""Pictures of a fitted detector. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastsvdd.core.reasons import Corrector
from fastsvdd.data.reader import tables_in
from fastsvdd.data.rows import ArrayRows, as_array
from fastsvdd.data.tables import Table
from fastsvdd.methods.series.picture import draw_incidents, label_x_axis
from fastsvdd.methods.series.watch import review
from fastsvdd.runtime.reporting import require

if TYPE_CHECKING:  # The command draws scores without scikit-learn.
    from fastsvdd.core.detector import Detector

__all__ = ["boundary", "explanation", "incidents", "loss_curve", "scores"]

_NORMAL, _ANOMALY = "tab:blue", "tab:red"
_SHARE = "share of the score (%)"
_WIDE = 9, 3.5  # Inches.
_GRID_POINTS, _MARGIN = 250, 0.15  # Along each axis of a boundary's picture, and the share that is added on each side.
_MOST_BARS = 15
_HEIGHT = 3  # Of a picture of scores, in units of the height below the threshold, if far scores would need more.
_LEAST_SHARE = 10  # In percent. A bar with a smaller share of the score gets no values.


def scores(model: "Detector", X: Any, times: Any = None, *, labels: Any = None, ax: Any = None) -> Any:
    """Each row's score against the threshold, over ``times`` or a pandas frame's dates if there are any.

    ``labels`` are 1 or true for known anomalies, which get a ring.
    """
    if times is None and getattr(getattr(getattr(X, "index", None), "dtype", None), "kind", "") == "M":
        times = X.index
    judged = getattr(model, "alarm_score", model.anomaly_score)  # A series has a score of its own for the threshold.
    return draw_scores(as_array(judged(X)), model.threshold_, times, ax or _figure(figsize=_WIDE).subplots(), labels)


def draw_scores(values: np.ndarray, threshold: float, times: Any, ax: Any, labels: Any = None) -> Any:
    def of_scored_rows(given: Any, name: str) -> np.ndarray:
        if len(given) < len(values):
            raise ValueError(f"There are {len(values)} scores, but only {len(given)} {name}.")
        return np.asarray(given)[len(given) - len(values) :]  # A window's score belongs to its last row.

    def draw(chosen: np.ndarray, marker: str, label: str, **style: Any) -> None:
        """The points are pixels also in an SVG or a PDF, which would otherwise grow with their number."""
        label = f"{label} ({chosen.sum():,})"
        ax.plot(places[chosen], values[chosen], marker, label=label, rasterized=True, clip_on=False, **style)

    places = np.arange(len(values)) if times is None else of_scored_rows(times, "times")
    finite = np.append(values[np.isfinite(values)], threshold)
    low, high = finite.min(), finite.max()
    values = values.clip(max=high + abs(high) + 1)  # An infinite score is drawn above all others.
    draw(values <= threshold, ".", "normal", color=_NORMAL, markersize=3)
    draw(values > threshold, ".", "anomaly", color=_ANOMALY)
    ax.axhline(threshold, linestyle="--", label=f"threshold ({threshold:.4g})", color="black", linewidth=1)
    if labels is not None:
        draw(of_scored_rows(labels, "labels") == 1, "o", "labelled", color="black", fillstyle="none", zorder=1)
    if high - threshold > _HEIGHT * (threshold - low) > 0:
        _shorten_above(ax, low, threshold - low, 2 * (np.nanmax(values) - low))
    label_x_axis(ax, places, times is not None)
    ax.set_ylabel("anomaly score")
    return _with_legend(ax)


def _shorten_above(ax: Any, low: float, normal: float, whole: float) -> None:
    """Above the span of the ``normal`` scores the axis shows a root, so that no far score can flatten them."""

    def bent(scores: np.ndarray, power: float) -> Any:
        heights = (scores - low) / normal
        return low + normal * np.minimum(heights, 1) * np.maximum(heights, 1) ** power

    power = np.emath.logn(_HEIGHT, whole / normal)
    ax.set_ylim(low - normal / 10, low + whole)
    ax.set_yscale("function", functions=(partial(bent, power=1 / power), partial(bent, power=power)))
    ax.set_yticks(bent(low + normal * np.arange(0, _HEIGHT, 0.5), power))
    ax.yaxis.set_major_formatter("{x:.4g}")


def incidents(model: "Detector", X: Any, *, figure: Any = None) -> Any:
    """For a ``SeriesDetector``: the channels to blame over time, with the incidents shaded. It returns the figure."""
    if not hasattr(model, "incidents"):
        raise TypeError(f"Only a SeriesDetector has incidents, and this is a {type(model).__name__}.")
    return draw_incidents(model.model_, [("", review(model._fitted(), X))], figure or _figure())


def boundary(model: "Detector", X: Any, *, ax: Any = None) -> Any:
    """For a model of two numeric columns: the rows, the region that it takes as normal, and any support vectors."""
    rows = model._fitted().read(X).host()
    if rows.shape[1:] != (2,) or model.model_.schema.categories:
        raise ValueError(f"A boundary can be drawn for two numeric columns, but the rows have shape {rows.shape[1:]}.")
    ax, flagged = ax or _figure().subplots(), as_array(model.is_anomaly(X))
    ax.scatter(*rows[~flagged].T, marker=".", color=_NORMAL, label="normal")
    ax.scatter(*rows[flagged].T, marker=".", color=_ANOMALY, label="anomaly")
    ax.margins(_MARGIN)
    grid = np.meshgrid(*(np.linspace(low, high, _GRID_POINTS) for low, high in ax.viewLim.get_points().T))
    heights = model.model_.scores(ArrayRows(np.reshape(grid, (2, -1)).T), model.device).reshape(_GRID_POINTS, -1)
    if heights.min() < model.threshold_:
        ax.contourf(*grid, heights, [heights.min(), model.threshold_], colors="aliceblue", zorder=0)
        ax.contour(*grid, heights, [model.threshold_], colors="black", linewidths=1)
    if isinstance(support := getattr(model, "support_vectors_", None), np.ndarray) and support.size:
        ax.scatter(*support.T, facecolors="none", edgecolors="black", linewidths=0.5, label="support vector")
    for label, name in zip((ax.set_xlabel, ax.set_ylabel), _names(model), strict=True):
        label(name, parse_math=False)
    return _with_legend(ax)


def loss_curve(model: Any, *, ax: Any = None) -> Any:
    """A ``DeepSVDD``'s mean loss in each epoch."""
    if not hasattr(model, "loss_curve_"):
        raise ValueError("Only a fitted DeepSVDD has a loss curve.")
    ax = ax or _figure().subplots()
    ax.semilogy(np.arange(len(model.loss_curve_)) + 1, model.loss_curve_, color=_NORMAL)
    ax.set(xlabel="epoch", ylabel="loss")
    return ax


def explanation(model: "Detector", X: Any, row: int = 0, *, ax: Any = None) -> Any:
    """Why that row of ``X`` scores as it does: bars for a table, and a heat map for a window or over an image.

    The long bars show the row's value, and the one that would make the row most normal.
    """
    if hasattr(model, "defect_pictures"):
        raise TypeError("A DefectDetector draws its own pictures: call model.defect_pictures(X).")
    rows = model._fitted().read(X)
    values, ax = rows.host(np.array([row])), ax or _figure().subplots()
    shares = 100 * model.model_.explain(ArrayRows(values), model.device)[0]
    if shares.ndim == 1:
        order = np.argsort(shares)[-_MOST_BARS:]
        bars, least = ax.barh(range(len(order)), shares[order], color=_ANOMALY), min(_LEAST_SHARE, shares.max())
        texts = [_comparison(model, X, rows, row, column) if shares[column] >= least else "" for column in order]
        ax.bar_label(bars, texts, padding=2, parse_math=False)
        ax.set_yticks(range(len(order)), np.take(_names(model), order), parse_math=False)
        ax.set(xlabel=_SHARE, xticks=range(0, 101, 20), xlim=(0, 2 * shares.max() + 20))  # The texts need the room.
        return ax
    if shares.ndim == 2:
        heat = ax.imshow(shares.T, aspect="auto", cmap="Reds", interpolation="nearest")
        ax.set_yticks(range(shares.shape[1]), _names(model), parse_math=False)
        ax.set_xlabel("step")
        ax.locator_params("x", integer=True)
    else:
        by_pixel = shares.sum(axis=0)
        ax.imshow(values[0].mean(axis=0), cmap="gray")
        heat = ax.imshow(by_pixel, cmap="autumn", alpha=np.sqrt(by_pixel / by_pixel.max()))
        ax.set(xticks=[], yticks=[])
    ax.figure.colorbar(heat, ax=ax, label=_SHARE)
    return ax


def _comparison(model: "Detector", X: Any, rows: Any, row: int, column: int) -> str:
    """The cell's value and the expected one."""
    (reason,) = Corrector(model.model_, model.device).reasons_at(rows.host([row]), np.array([column]))
    if reason.value is None and column in model.model_.schema.categories:  # It may be one that the model does not know.
        written = Table.read(tables_in(X), model.model_.schema).columns[rows.origin[1][column]]
        reason = reason._replace(value=written[row].as_py())
    return reason.comparison()


def _figure(**options: Any) -> Any:
    return require("matplotlib.pyplot").figure(layout="constrained", **options)


def _with_legend(ax: Any) -> Any:
    """In one line above the picture, where it hides no point."""
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
    return ax


def _names(model: "Detector") -> list[str]:
    return model.model_.schema.names or [f"column {column}" for column in range(model.n_features_in_)]
