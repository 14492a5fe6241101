"""Why a row is strange: a column, its value, and the value that was expected there."""

import math
from collections import UserList
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Device, Model, choose_device
from fastsvdd.data.image_files import UnreadableImageError
from fastsvdd.data.images import ImageRows
from fastsvdd.data.rows import ArrayRows
from fastsvdd.runtime.reporting import warn


class Reason(NamedTuple):
    """As text it reads like ``fare 52.0, expected about 3.5``."""

    column: Any  # Its name, or its position if it has none.
    value: Any  # None for an empty cell.
    expected: Any  # The value that would make the row most normal, given its other columns.

    def __str__(self) -> str:
        column = self.column if isinstance(self.column, str) else f"column {self.column}"
        return f"{column} {self.comparison()}"

    def comparison(self) -> str:
        """The text without the column's name."""
        value = "empty" if self.value is None else _whole_seconds(self.value)
        if isinstance(self.expected, float):
            return f"{value}, expected about {_rounded(self.expected, self.value)}"
        if isinstance(self.expected, timedelta):
            return f"{value}, expected about {_whole_seconds(self.expected)}"
        return f"{value}, expected {'empty' if self.expected is None else self.expected}"


class Reasons(UserList[Reason]):
    """A row's reasons. polars would refuse a plain list that mixes numbers, text and durations."""

    def __str__(self) -> str:
        return "; ".join(map(str, self))


def _whole_seconds(value: Any) -> Any:
    if not isinstance(value, timedelta):
        return value
    seconds = value.total_seconds()
    return f"{'-' * (seconds < 0)}{timedelta(seconds=round(abs(seconds))) if abs(seconds) > 10 else abs(value)}"


def _rounded(expected: float, value: Any) -> str:
    """Three digits, or as many more as show two of the difference from the value."""
    if isinstance(value, float) and abs(expected) < min(0.01, abs(value) / 1000):
        return "0"
    ratio = abs(expected / (value - expected)) if isinstance(value, float) and value != expected else 0
    text = f"{expected:.{2 + math.ceil(math.log10(ratio)) if 10 < ratio < math.inf else 3}g}"
    return f"{float(text):.15g}" if "e+" in text else text


_MOST_CATEGORIES = 32  # Only so many of a column's commonest values are tried.
_MOST_STEPS = 10
_NEAR_ENOUGH = 0.05  # In deviations of the column. The search ends when its next step is shorter.

Scores = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of these rows, with these values in their cells.


def reasons_at(model: Model, rows: np.ndarray, cells: np.ndarray, device: Device = None) -> list[Reason]:
    """For each row or window, the reason at one cell, which is given as a position in the flattened row.

    ``rows`` hold what ``Model.read`` gives, so a category that training never saw has the value None here.
    """
    schema, flat = model.schema, rows.reshape(len(rows), -1).astype(np.float64, copy=False)

    def scores(chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
        changed = flat[chosen]
        changed[np.arange(len(chosen)), cells[chosen]] = values
        return model.scores(ArrayRows(changed.reshape(-1, *rows.shape[1:])), device).clip(max=1e100)

    columns, expected = cells % schema.channels, np.zeros(len(rows))
    typical, deviation, common = _usual_values(model)
    values = flat[np.arange(len(rows)), cells]
    numeric = np.flatnonzero(~np.isin(columns, list(schema.categories)))
    middle, step = typical[columns[numeric]], deviation[columns[numeric]]
    step = np.where(np.isnan(step), np.nan_to_num(np.abs(values[numeric] - middle) / 3, nan=1), step)
    threshold, normal = model.calibration.threshold, model.calibration.scores
    steep = abs(threshold) if normal is None else threshold - normal[0]
    expected[numeric] = _lowest(scores, numeric, middle, step, steep)
    for column, codes in common.items():
        if len(chosen := np.flatnonzero(columns == column)) and len(codes):
            tried = scores(chosen.repeat(len(codes)), np.tile(codes, len(chosen)))
            expected[chosen] = codes[tried.reshape(len(chosen), -1).argmin(axis=1)]

    def reason(column: int, value: float, wanted: float) -> Reason:
        name = schema.names[column] if schema.names else column
        if (labels := schema.categories.get(column)) is None:
            return Reason(name, None if value != value else value, wanted)
        return Reason(name, labels[int(value)] if value >= 0 else None, labels[int(wanted)] if labels else None)

    return list(map(reason, columns.tolist(), values.tolist(), expected.tolist()))


def _usual_values(model: Model) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
    """Each numeric column's mean and deviation, which is NaN if the model has none, and each other's common codes."""
    preparation, count = model.preparation, model.schema.channels
    encoding = preparation.encoding
    width, numeric = (count, np.arange(count)) if encoding is None else (encoding.width, encoding.numeric)
    encoded = model.scorer.typical(preparation).reshape(-1, width).mean(axis=0)
    typical, deviation = np.zeros(count), np.full(count, np.nan)
    typical[numeric] = encoded[: len(numeric)]
    inverse = getattr(preparation.scaling, "values", preparation.scaling).inverse_scale  # type: ignore[union-attr]
    if inverse is not None and (inverse[: len(numeric)] != 1).any():
        deviation[numeric] = 1 / np.where(inverse > 0, inverse, np.inf)[: len(numeric)]
    if encoding is None:
        return typical, deviation, {}
    order = np.argsort(-encoded[len(numeric) :][: len(encoding.codes)], kind="stable")
    codes, owners = encoding.codes[order], encoding.indicated[order]
    return typical, deviation, {at: codes[owners == at][:_MOST_CATEGORIES] for at in model.schema.categories}


def _lowest(scores: Scores, rows: np.ndarray, middle: np.ndarray, step: np.ndarray, steep: float) -> np.ndarray:
    """Each row's value with the lowest score. It walks downhill until it has a bracket, and then fits parabolas."""
    best, active = np.zeros(len(rows)), np.flatnonzero(step > 0)
    if not len(active):
        return middle

    def at(offsets: np.ndarray) -> np.ndarray:
        chosen = active.repeat(offsets.shape[1])
        return scores(rows[chosen], middle[chosen] + step[chosen] * offsets.ravel()).reshape(offsets.shape)

    offsets = np.tile([-1.2, 0, 1.2], (len(active), 1))
    heights = at(offsets)
    for _ in range(_MOST_STEPS):
        lowest = heights.argmin(axis=1)[:, None]
        around = lowest.clip(1, offsets.shape[1] - 2) + np.arange(-1, 2)
        offsets, heights = np.take_along_axis(offsets, around, 1), np.take_along_axis(heights, around, 1)
        (left, centre, right), (rise_left, _, rise_right) = offsets.T, (heights - heights[:, 1:2]).T
        pull_left, pull_right = rise_right * (centre - left), rise_left * (right - centre)
        with np.errstate(invalid="ignore", divide="ignore"):
            vertex = (pull_right * (right - centre) - pull_left * (centre - left)) / (2 * (pull_left + pull_right))
        beyond = np.where(rise_left < rise_right, 3 * left - 2 * centre, 3 * right - 2 * centre)
        trial = np.where(np.minimum(rise_left, rise_right) < 0, beyond, centre + np.nan_to_num(vertex))
        best[active] = offsets[np.arange(len(active)), heights.argmin(axis=1)]
        # A parabola through far points can miss a narrow valley, so a steep bracket must shrink before the end.
        longer = np.where(right - centre > centre - left, right, left) - centre
        is_early = (np.abs(trial - centre) < _NEAR_ENOUGH) & (np.abs(longer) > 4 * _NEAR_ENOUGH)
        is_early &= np.maximum(rise_left, rise_right) > steep
        trial = np.where(is_early, centre + longer / 4, trial)
        best[active] = np.where(done := np.abs(trial - best[active]) < _NEAR_ENOUGH, trial, best[active])
        active, offsets, heights, trial = active[~done], offsets[~done], heights[~done], trial[~done, None]
        if not len(active):
            break
        offsets, heights = np.hstack([offsets, trial]), np.hstack([heights, at(trial)])
        order = offsets.argsort(axis=1)
        offsets, heights = np.take_along_axis(offsets, order, 1), np.take_along_axis(heights, order, 1)
    return middle + step * best


def inspect_photographs(
    model: Model, rows: ImageRows, device: Device, on_picture: Callable[[int, Any], object] | None = None
) -> tuple[np.ndarray, list[tuple[str, str]]]:
    """The scores, and the top reason and the whole reason of each flagged photograph.

    An unreadable one gets a warning and NaN. A model that draws defects calls ``on_picture`` with each flagged
    photograph's position in ``rows`` and its Pillow image. Give it some tens at a time, so that none is decoded twice.
    """
    rows, device, threshold = replace(rows, cache={}), choose_device(device, rows), model.calibration.threshold
    # A scorer that takes photographs of any size finds boxes itself.
    locate = getattr(model.scorer, "locate_defects", None)
    scores, places = np.full(len(rows), np.nan), []
    for row in range(len(rows)):
        try:
            if locate:
                scores[row], boxes = locate(rows, row, device, threshold, on_picture and partial(on_picture, row))
                places.append(boxes)
            else:
                rows.host(slice(row, row + 1))
                scores[row] = 0  # It is readable, and is scored below in one batch with the others.
        except UnreadableImageError as error:
            warn(str(error))
    if not locate and len(readable := np.flatnonzero(scores == 0)):
        scores[readable] = model.scores(rows.subset(readable), device)
        if len(flagged := rows.subset(np.flatnonzero(scores > threshold))):
            for row, shares in enumerate(model.explain(flagged, device).sum(1)):
                # The pixel with the largest share in the score, in the photograph's own coordinates.
                place = np.add(np.unravel_index(shares.argmax(), shares.shape), 0.5) / shares.shape
                y, x = (place * flagged.read(row, least_area=1).size[::-1]).astype(int)
                places.append([f"pixel x={x} y={y}"])
    return scores, [(each[0], "; ".join(each)) for each in places if each]
