"""Draws the channels that are to blame over time, with the incidents shaded."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.methods.series.incidents import ANOMALY, MISSING, Incident
from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.watch import Review
from fastsvdd.runtime.array_ops import LARGEST_VALUE
from fastsvdd.runtime.reporting import require

_MOST_SERIES, _MOST_CHANNELS, _MOST_SPANS = 3, 5, 300
_INCHES_WIDE, _INCHES_PER_PANEL = 11, 1.25
_COLOURS = {ANOMALY: "tab:red", MISSING: "tab:gray"}


class _Series(NamedTuple):
    title: str
    stretch: Stretch
    scores: np.ndarray
    incidents: list[Incident]  # The worst first.


def draw_incidents(model: Model, reviews: list[tuple[str, Review]], figure: Any) -> Any:
    """Draws the series with the worst incidents. Each review comes with a title, such as its file."""
    every = [series for title, found in reviews for series in _series_in(title, found)]
    every.sort(key=lambda series: -series.incidents[0].peak if series.incidents else 1)
    troubled = sum(bool(series.incidents) for series in every)
    shown = every[: max(1, min(troubled, _MOST_SERIES))]
    names = list(model.schema.names or range(model.schema.channels))
    channels = [_most_to_blame(series.incidents, names) for series in shown]
    heights = [len(own) + 1.5 for own in channels]
    figure.set_size_inches(_INCHES_WIDE, _INCHES_PER_PANEL * sum(heights) + 0.3)
    parts = figure.subfigures(len(shown), height_ratios=heights, squeeze=False)[:, 0]
    for part, series, own in zip(parts, shown, channels, strict=True):
        _draw_series(part.subplots(len(own) + 1, sharex=True), model, series, own, names)
    if troubled > len(shown):
        figure.suptitle(f"The worst {len(shown)} of {troubled} series with incidents")
    return figure


def _series_in(title: str, found: Review) -> list[_Series]:
    owner, incidents = np.empty(len(found.scores), np.int64), defaultdict(list)
    for at, stretch in enumerate(found.stretches):
        owner[stretch.rows] = at
    for incident in sorted(found.incidents, key=lambda incident: -incident.peak):
        incidents[owner[incident.first]].append(incident)
    titles = [", ".join(str(part) for part in (title, own.label) if part not in ("", None)) for own in found.stretches]
    return [_Series(titles[at], own, found.scores[own.rows], incidents[at]) for at, own in enumerate(found.stretches)]


def _most_to_blame(incidents: list[Incident], names: list[Any]) -> list[int]:
    """Each incident's first channel comes before any second one. Without incidents, they are the first channels."""
    anomalies = [incident for incident in incidents if incident.kind == ANOMALY or len(incident.channels) < len(names)]
    ranked = [incident.channels[at] for at in range(_MOST_CHANNELS) for incident in anomalies if incident.channels[at:]]
    return sorted(names.index(name) for name in list(dict.fromkeys(ranked or names))[:_MOST_CHANNELS])


def _draw_series(axes: np.ndarray, model: Model, series: _Series, channels: list[int], names: list[Any]) -> None:
    stretch, times = series.stretch, series.stretch.times
    places = (
        stretch.rows if times is None else times.ticks if times.local is None else times.local.astype("datetime64[us]")
    )
    order = np.argsort(stretch.rows)
    ends = [
        order[np.searchsorted(stretch.rows, [each.first, each.last or 0], sorter=order)] for each in series.incidents
    ]
    # A line is broken at a hole, which is an incident of missing data between two neighbouring rows.
    holes = [
        last
        for (first, last), each in zip(ends, series.incidents, strict=True)
        if each.kind == MISSING and last == first + 1
    ]

    def line(ax: Any, values: np.ndarray, **style: Any) -> None:
        ax.plot(np.insert(places, holes, places[holes]), np.insert(values, holes, np.nan), linewidth=0.7, **style)

    for ax, channel in zip(axes, channels, strict=False):
        states = model.schema.categories.get(channel)
        line(
            ax,
            stretch.values[:, channel].clip(-LARGEST_VALUE, LARGEST_VALUE),
            drawstyle="steps-post" if states else "default",
        )
        ax.set_title(
            names[channel] if model.schema.names else f"channel {channel}",
            loc="left",
            fontsize="medium",
            parse_math=False,
            pad=3,
        )
        if states and len(states) <= 2 * _MOST_CHANNELS:
            ax.set_yticks(range(-1, len(states)), ["(new)", *states], parse_math=False, fontsize="small")
    line(axes[-1], series.scores, color="black")
    axes[-1].axhline(model.calibration.threshold, color=_COLOURS[ANOMALY], linewidth=1, linestyle="--")
    axes[-1].set_title("alarm score and threshold", loc="left", fontsize="medium", pad=3)
    axes[-1].set(yscale="log", xlabel="row" if times is None else None)
    ticker = require("matplotlib.ticker")
    axes[-1].yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if series.scores.max() < 50 else (1,)))
    axes[-1].yaxis.set(major_formatter="{x:g}", minor_formatter=ticker.NullFormatter())
    if places.dtype.kind == "M":
        locator = axes[-1].xaxis.get_major_locator()
        axes[-1].xaxis.set_major_formatter(require("matplotlib.dates").ConciseDateFormatter(locator, show_offset=False))
        axes[-1].set_xlabel(f"time, from {np.nanmin(places).astype('datetime64[D]')}")

    for (first, last), incident in zip(ends[:_MOST_SPANS], series.incidents, strict=False):
        for ax, is_blamed in zip(axes, [*(names[at] in incident.channels for at in channels), True], strict=True):
            # The edge keeps an incident of one row visible.
            ax.axvspan(
                places[first],
                places[last],
                color=_COLOURS[incident.kind],
                alpha=0.3 if is_blamed else 0.07,
                linewidth=2,
            )
    count = len(series.incidents)
    summary = f"{count or 'no'} incident{'s' * (count != 1)}" + " (red: anomaly; grey: missing data)" * bool(count)
    axes[0].set_title(
        f"{series.title}: {summary}" if series.title else summary,
        loc="right",
        fontweight="bold",
        fontsize="medium",
        parse_math=False,
        pad=3,
    )
    for ax in axes:
        ax.margins(x=0.005)
