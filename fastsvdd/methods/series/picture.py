"""Draws the channels that are to blame over time, with the incidents shaded."""

from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.methods.series.incidents import ANOMALY, MISSING, Incident
from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.steps import Aligner
from fastsvdd.methods.series.watch import Review
from fastsvdd.runtime.array_ops import LARGEST_VALUE
from fastsvdd.runtime.reporting import require

_MOST_SERIES, _MOST_CHANNELS, _MOST_SPANS = 3, 5, 300
_INCHES_WIDE, _INCHES_PER_PANEL = 11, 1.25
_BLOCK, _BAND = (
    128,
    4,
)  # Rows for a level, and the band's half width in median errors, which holds 99% of Gaussian ones.
_COLOURS = {ANOMALY: "tab:red", MISSING: "tab:gray"}
_TITLE = {"fontsize": "medium", "parse_math": False, "pad": 2}


class _Series(NamedTuple):
    title: str
    stretch: Stretch
    scores: np.ndarray
    spans: list[tuple[int, int, Incident]]  # As in `Review`, with the worst first.


def draw_incidents(model: Model, reviews: list[tuple[str, Review]], figure: Any) -> Any:
    """Draws the series with the worst incidents. Each review comes with a title, such as its file."""
    every = [
        _Series(title, stretch, found.scores[stretch.rows], sorted(spans, key=lambda span: -span[2].peak))
        for title, found in reviews
        for stretch, spans in found.spans
    ]
    troubled = sorted((series for series in every if series.spans), key=lambda series: -series.spans[0][2].peak)
    shown = troubled[:_MOST_SERIES] or every[:1]
    names = list(model.schema.names or range(model.schema.channels))
    channels = [_most_to_blame(series, names) for series in shown]
    heights = [len(own) + 2 for own in channels]
    figure.set_size_inches(_INCHES_WIDE, _INCHES_PER_PANEL * sum(heights))
    parts = figure.subfigures(len(shown), height_ratios=heights, squeeze=False).flat
    for part, series, own in zip(parts, shown, channels, strict=True):
        _draw_series(part.subplots(len(own) + 1, sharex=True), model, series, own)
    if len(troubled) > len(shown):
        figure.suptitle(f"The worst {len(shown)} of {len(troubled)} series with incidents")
    return figure


def _most_to_blame(series: _Series, names: list[Any]) -> dict[int, Any]:
    """The names by channel. Each incident's first channel is chosen before any second one."""
    blamed = [each.channels for _, _, each in series.spans if each.kind == ANOMALY or len(each.channels) < len(names)]
    ranked = [own[at] for at in range(_MOST_CHANNELS) for own in blamed if own[at:]]
    chosen = list(dict.fromkeys(ranked or names))[:_MOST_CHANNELS]
    return {channel: name for channel, name in enumerate(names) if name in chosen}


def _draw_series(axes: np.ndarray, model: Model, series: _Series, channels: dict[int, Any]) -> None:
    title, stretch, scores, spans = series
    times, bottom = stretch.times, axes[-1]
    places = (
        stretch.rows if times is None else times.ticks if times.local is None else times.local.astype("datetime64[us]")
    )
    # A line is broken at a hole, which is an incident of missing data between two neighbouring rows.
    holes = [last for first, last, incident in spans if incident.kind == MISSING and last == first + 1]

    def draw(ax: Any, label: str, name: Any, values: np.ndarray, **style: Any) -> None:
        """Draws a panel, and shades the incidents: more darkly those that blame the channel of this name."""
        ax.plot(np.insert(places, holes, places[holes]), np.insert(values, holes, np.nan), linewidth=0.5, **style)
        ax.set_title(label, loc="left", **_TITLE)
        ax.margins(x=0)
        for first, last, incident in spans[:_MOST_SPANS]:
            alpha = 0.3 if name is None or name in incident.channels else 0.07
            # The edge keeps an incident of one row visible.
            ax.axvspan(places[first], places[last], color=_COLOURS[incident.kind], alpha=alpha, linewidth=2)

    scorer: Any = model.scorer
    readings, (steps, of_row, _) = scorer.steps(stretch, Aligner())
    is_calm = scores <= model.calibration.threshold
    for ax, (channel, name) in zip(axes, channels.items(), strict=False):
        states = model.schema.categories.get(channel)
        label = name if model.schema.names else f"channel {channel}"
        values = readings[:, channel].clip(-LARGEST_VALUE, LARGEST_VALUE)
        if not states:
            column = scorer.column_of(channel)
            levels = (
                view.terms[0].column for view in scorer.views.of_single_steps(channel, column) if view.kind == "level"
            )
            errors, width = _errors(steps[of_row, max(levels)], is_calm)  # A season's column comes after its signal's.
            band = (scorer.signals.less(readings, stretch.machine, column, errors + side) for side in (width, -width))
            ax.fill_between(places, *band, color="tab:green", alpha=0.25, linewidth=0)
        draw(
            ax,
            label + " (rise for each step)" * (channel in scorer.counters),
            name,
            values,
            drawstyle="steps-post" if states else "default",
        )
        if states and len(states) <= 2 * _MOST_CHANNELS:
            ax.set_yticks(range(-1, len(states)), ["(new)", *states], parse_math=False, fontsize="small")

    draw(bottom, "alarm score and threshold", None, scores, color="black")
    bottom.axhline(model.calibration.threshold, color=_COLOURS[ANOMALY], linewidth=1, linestyle="--")
    bottom.set_yscale("log", base=2)
    bottom.yaxis.set_major_formatter("{x:g}")
    label_x_axis(bottom, places, times is not None)

    count = len(spans)
    summary = (
        f"{count} incident{'s' * (count > 1)} (red: anomaly; grey: missing data; green: expected)"
        if count
        else "no incidents"
    )
    owner = ", ".join(str(part) for part in (title, stretch.label) if part not in ("", None))
    axes[0].set_title(f"{owner}: {summary}" if owner else summary, loc="right", fontweight="bold", **_TITLE)


def _errors(values: np.ndarray, is_calm: np.ndarray) -> tuple[np.ndarray, float]:
    """The values less the median of the last block of calm ones, and how far from 0 nearly all such errors stay."""
    if not (is_calm := is_calm & np.isfinite(values)).any():
        return values, np.nan
    medians = [np.median(block) for block in np.split(values[is_calm], range(_BLOCK, is_calm.sum(), _BLOCK))]
    errors = values - np.take(medians, is_calm.cumsum() // _BLOCK - 1, mode="clip")
    return errors, _BAND * np.median(np.abs(errors[is_calm]))


def label_x_axis(ax: Any, places: np.ndarray, are_times: bool) -> None:
    """For an axis of rows or of times. Dates get short ticks, and the label has the first one in full."""
    ax.set_xlabel("time" if are_times else "row")
    if places.dtype.kind == "M":
        locator = ax.xaxis.get_major_locator()
        ax.xaxis.set_major_formatter(require("matplotlib.dates").ConciseDateFormatter(locator, show_offset=False))
        ax.set_xlabel(f"time, from {np.nanmin(places).astype('datetime64[D]')}")
