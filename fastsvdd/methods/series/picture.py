"""Draws the channels that are to blame over time, with the incidents shaded."""

from itertools import compress
from typing import Any

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.methods.series.incidents import ANOMALY, MISSING, Incident
from fastsvdd.methods.series.scorer import ScoredStretch
from fastsvdd.methods.series.watch import Review
from fastsvdd.runtime.array_ops import LARGEST_VALUE
from fastsvdd.runtime.reporting import require

_MOST_SERIES, _MOST_CHANNELS, _MOST_SPANS = 3, 5, 300
_INCHES_WIDE, _INCHES_PER_PANEL = 11, 1.25
_BLOCK = 128  # Rows for one level of the expected band.
_BAND = 4  # Its half width in median errors, which holds 99% of Gaussian ones.
_COLOURS = {ANOMALY: "tab:red", MISSING: "tab:gray"}
_TITLE = {"fontsize": "medium", "parse_math": False, "pad": 2}


def draw_incidents(model: Model, reviews: list[tuple[str, Review]], figure: Any) -> Any:
    """Draws the series with the worst incidents. Each review comes with a title, such as its file."""
    every = []
    for title, found in reviews:
        worst_first = sorted(found.incidents, key=lambda each: -each.peak)
        for part in found.parts:
            is_own = np.isin([each.first for each in worst_first], part.stretch.rows)
            every.append(([*compress(worst_first, is_own)], part, title, found.places))
    troubled = sorted((series for series in every if series[0]), key=lambda series: -series[0][0].peak)
    shown = troubled[:_MOST_SERIES] or every[:1]
    parts = figure.subfigures(len(shown), squeeze=False).flat
    panels = max(_draw_series(part, model.schema, *series) for part, series in zip(parts, shown, strict=True))
    figure.set_size_inches(_INCHES_WIDE, _INCHES_PER_PANEL * (panels + 2) * len(shown))
    if troubled[_MOST_SERIES:]:
        figure.suptitle(f"The worst {_MOST_SERIES} of {len(troubled)} series with incidents")
    return figure


def _draw_series(
    figure: Any, schema: Any, incidents: list[Incident], scored: ScoredStretch, title: str, places: Any
) -> int:
    """Returns the number of channels that it has drawn."""
    scorer, threshold, (machine, label, rows, _, times), readings, (scores, *_), steps, of_row, holes, _ = scored
    names, steps = [*(schema.names or range(schema.channels))], steps[scorer.views.history + of_row]
    # Each incident's first channel is chosen before any second one.
    blamed = [each.channels for each in incidents if each.kind == ANOMALY or each.channels != names]
    chosen = [*dict.fromkeys([own[at] for at in range(_MOST_CHANNELS) for own in blamed if own[at:]] or names)]
    *axes, bottom = figure.subplots(len(chosen[:_MOST_CHANNELS]) + 1, sharex=True)
    x = rows if not times else times.ticks if times.local is None else times.local.astype("datetime64[us]")

    def draw(ax: Any, heading: str, name: Any, values: np.ndarray, **style: Any) -> None:
        """Draws a line that breaks at holes, and shades the incidents: more darkly those that blame this name."""
        ax.plot(np.insert(x, holes, x[[*holes]]), np.insert(values, holes, np.nan), linewidth=0.5, **style)
        ax.set_title(heading, loc="left", **_TITLE)
        ax.margins(x=0)
        for each in incidents[:_MOST_SPANS]:
            ends, alpha = (
                places[[each.first, each.last]] - places[rows[0]],
                0.3 if name in (None, *each.channels) else 0.07,
            )
            ax.axvspan(*x[ends], color=_COLOURS[each.kind], alpha=alpha, linewidth=2)  # Its edge shows a single row.

    for ax, name in zip(axes, chosen, strict=False):
        states, column = schema.categories.get(channel := names.index(name)), scorer.column_of(channel)
        heading = (name if schema.names else f"channel {name}") + " (rise for each step)" * (channel in scorer.counters)
        values = readings[:, channel].clip(-LARGEST_VALUE, LARGEST_VALUE)
        draw(ax, heading, name, values, drawstyle="steps-post" if states else "default")
        if not states:
            errors, width = _errors(steps[:, scorer.step_views(channel)[-1].terms[0].column], scores <= threshold)
            band = scorer.signals.in_units(steps[:, column] - errors + [[width], [-width]], machine, column)
            ax.fill_between(x, *band, color="tab:green", alpha=0.25, linewidth=0)
        elif len(states) <= 2 * _MOST_CHANNELS:
            ax.set_yticks(range(-1, len(states)), ["(new)", *states], parse_math=False, fontsize="small")

    draw(bottom, "alarm score and threshold", None, scores, color="black")
    bottom.axhline(threshold, color=_COLOURS[ANOMALY], linewidth=1, linestyle="--")
    bottom.set_yscale("log", base=2)
    bottom.yaxis.set_major_formatter("{x:g}")
    label_x_axis(bottom, x, bool(times))
    summary = f"incidents: {len(incidents)} (red: anomaly; grey: missing data; green: expected)"
    heading = ", ".join(str(part) for part in (title, label, summary) if part not in ("", None))
    axes[0].set_title(heading, loc="right", fontweight="bold", **_TITLE)
    return len(axes)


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
