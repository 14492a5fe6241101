"""Pictures of a fitted detector. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastsvdd.core.reasons import Corrector
from fastsvdd.data.reader import read_rows, tables_in
from fastsvdd.data.rows import as_array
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
_MOST_POINTS = 20_000
_MOST_BARS = 15
_ROOM_ABOVE = 3  # The scores above the threshold get at most so many times the height of those below it.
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
        """Of very many points it draws the highest in each stretch, so that no alarm is lost."""
        size = 1 + len(values) // _MOST_POINTS
        stretches = np.pad(np.where(chosen, values, -np.inf), (0, -len(values) % size), constant_values=-np.inf)
        rows = stretches.reshape(-1, size).argmax(axis=1) + np.arange(0, len(values), size)
        rows = rows[chosen[rows]]
        ax.plot(places[rows], values[rows], marker, label=f"{label} ({chosen.sum():,})", **style)

    places = np.arange(len(values)) if times is None else of_scored_rows(times, "times")
    finite = np.append(values[np.isfinite(values)], threshold)
    low, high = finite.min(), finite.max()
    values = values.clip(max=high + abs(high) + 1)  # An infinite score is drawn above all others.
    draw(values <= threshold, ".", "normal", color=_NORMAL, markersize=3)
    draw(values > threshold, ".", "anomaly", color=_ANOMALY)
    ax.axhline(threshold, linestyle="--", label=f"threshold ({threshold:.4g})", color="black", linewidth=1)
    if labels is not None:
        draw(of_scored_rows(labels, "labels") == 1, "o", "labelled", color="black", fillstyle="none", zorder=1)
    if high - threshold > _ROOM_ABOVE * (threshold - low) > 0:
        _shorten_above(ax, low, threshold, np.nanmax(values))
    label_x_axis(ax, places, times is not None)
    ax.set_ylabel("anomaly score")
    return _with_legend(ax)


def _shorten_above(ax: Any, low: float, threshold: float, high: float) -> None:
    """Makes the axis logarithmic above the threshold, so that no far score can flatten the normal ones.

    The lowest score is at height 0, the threshold at 1, and the top of the picture at 3.
    """
    span = threshold - low
    logarithms = np.log([span, high - low])
    logarithms[1] = min(logarithms[1] + np.ptp(logarithms) / 10, 700)  # A margin, which must not overflow.

    def height(scores: np.ndarray) -> np.ndarray:
        above = np.interp(np.log(np.maximum(scores - low, span)), logarithms, [0, 2])
        return (np.minimum(scores, threshold) - low) / span + above

    def score(heights: np.ndarray) -> np.ndarray:
        return low + np.minimum(heights, 1) * np.exp(np.interp(heights - 1, [0, 2], logarithms))

    ax.set_yscale("function", functions=(height, score))
    digits = 2 + max(0, int(np.log10(max(abs(threshold), span) / span)))
    ticks = [float(f"{tick:.{digits}g}") for tick in score(np.arange(0, 3, 0.5))]
    ax.set_yticks(ticks, [f"{tick:,.6g}" for tick in ticks])
    ax.set_ylim(score(np.array([-0.1, 3])))


def incidents(model: "Detector", X: Any, *, figure: Any = None) -> Any:
    """For a ``SeriesDetector``: the channels to blame over time, with the incidents shaded. It returns the figure."""
    if not hasattr(model, "incidents"):
        raise TypeError(f"Only a SeriesDetector has incidents, and this is a {type(model).__name__}.")
    return draw_incidents(model.model_, [("", review(model._fitted(), X))], figure or _figure())


def boundary(model: "Detector", X: Any, *, ax: Any = None) -> Any:
    """For a model of two numeric columns: the rows, the region that it takes as normal, and any support vectors."""
    flagged, schema = as_array(model.is_anomaly(X)), model.model_.schema
    if schema.row_shape != (2,) or schema.categories:
        raise ValueError(
            f"A boundary can be drawn for two numeric columns, but the model's rows have shape {schema.row_shape}."
        )
    ax, rows = ax or _figure().subplots(), read_rows(schema, X).host()
    low, high = np.nanmin(rows, axis=0), np.nanmax(rows, axis=0)
    margin = np.where(high > low, _MARGIN * (high - low), 1)
    grid = np.meshgrid(*np.linspace(low - margin, high + margin, _GRID_POINTS).T)
    heights = as_array(model.anomaly_score(np.reshape(grid, (2, -1)).T)).reshape(_GRID_POINTS, -1)
    if heights.min() < model.threshold_:
        ax.contourf(*grid, heights, levels=[heights.min(), model.threshold_], colors="aliceblue")
        ax.contour(*grid, heights, levels=[model.threshold_], colors="black", linewidths=1)
    ax.scatter(*rows[~flagged].T, marker=".", color=_NORMAL, label="normal")
    ax.scatter(*rows[flagged].T, marker=".", color=_ANOMALY, label="anomaly")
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
    position = range(len(rows))[row]
    one = rows.subset(np.array([position]))
    shares, ax = 100 * model.model_.explain(one, model.device)[0], ax or _figure().subplots()
    if shares.ndim == 1:
        order = np.argsort(shares)[-_MOST_BARS:]
        bars = ax.barh(range(len(order)), shares[order], color=_ANOMALY)
        blamed = order[shares[order] >= min(_LEAST_SHARE, shares.max())]
        texts = [""] * (len(order) - len(blamed)) + _comparisons(model, X, rows, position, blamed)
        ax.bar_label(bars, texts, padding=2, parse_math=False)
        ax.set_xlim(0, 2 * shares.max())  # The texts need the room.
        ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(100, 2 * shares.max())])
        ax.set_yticks(range(len(order)), np.take(_names(model), order), parse_math=False)
        ax.set_xlabel(_SHARE)
        return ax
    if shares.ndim == 2:
        heat = ax.imshow(shares.T, aspect="auto", cmap="Reds", interpolation="nearest")
        ax.set_yticks(range(shares.shape[1]), _names(model), parse_math=False)
        ax.set_xlabel("step")
        ax.locator_params("x", integer=True)
    else:
        by_pixel = shares.sum(axis=0)
        ax.imshow(one.host()[0].mean(axis=0), cmap="gray")
        heat = ax.imshow(by_pixel, cmap="autumn", alpha=np.sqrt(by_pixel / by_pixel.max()))
        ax.set(xticks=[], yticks=[])
    ax.figure.colorbar(heat, ax=ax, label=_SHARE)
    return ax


def _comparisons(model: "Detector", X: Any, rows: Any, row: int, columns: np.ndarray) -> list[str]:
    """For each of these columns, the row's value and the expected one."""
    values = rows.host(np.full(len(columns), row))
    reasons = Corrector(model.model_, model.device).reasons_at(values, columns)
    for at, column in enumerate(columns.tolist()):
        if reasons[at].value is None and not np.isnan(values[0, column]):  # The model does not know this category.
            written = Table.read(tables_in(X), model.model_.schema).columns[rows.origin[1][column]]
            reasons[at] = reasons[at]._replace(value=written[row].as_py())
    return [reason.comparison() for reason in reasons]


def _figure(**options: Any) -> Any:
    return require("matplotlib.pyplot").figure(layout="constrained", **options)


def _with_legend(ax: Any) -> Any:
    """In one line above the picture, where it hides no point."""
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
    return ax


def _names(model: "Detector") -> list[str]:
    return model.model_.schema.names or [f"column {column}" for column in range(model.n_features_in_)]
