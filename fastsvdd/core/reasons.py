"""Why a row is strange: a column, its value, and the value that was expected there."""

import math
from collections import UserList
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Device, Model, choose_device
from fastsvdd.data.image_files import UnreadableImageError
from fastsvdd.data.images import ImageRows
from fastsvdd.data.rows import ArrayRows
from fastsvdd.runtime.array_ops import LARGEST_VALUE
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
        expected = _rounded(self.expected, self.value) if isinstance(self.expected, float) else _text(self.expected)
        about = "about " * isinstance(self.expected, float | timedelta | datetime)
        return f"{_text(self.value)}, expected {about}{expected}"


class Reasons(UserList[Reason]):
    """A row's reasons. polars would refuse a plain list that mixes numbers, text and durations."""

    def __str__(self) -> str:
        return "; ".join(map(str, self))


def _text(value: Any) -> str:
    """A time at midnight is written as its date, and a long duration in whole seconds."""
    if not isinstance(value, timedelta):
        return "empty" if value is None else str(value).removesuffix(" 00:00:00")
    seconds = value.total_seconds()
    return f"{'-' * (seconds < 0)}{timedelta(seconds=round(abs(seconds))) if abs(seconds) > 10 else abs(value)}"


def _rounded(expected: float, value: Any) -> str:
    """Three digits, or as many more as show two of the difference from the value."""
    value = value if isinstance(value, float) else 0
    if abs(expected) < min(0.01, abs(value) / 1000):
        return "0"
    ratio = abs(expected / (value - expected or math.inf))
    text = f"{expected:.{2 + math.ceil(math.log10(ratio)) if ratio > 10 else 3}g}"
    return f"{float(text):.15g}" if "e+" in text else text


_MOST_CHOICES = 32  # Only this many of a column's commonest values are tried.
_WILD_SUSPECTS = 4  # Of a row's wild cells, the ones that are tried.
_SUSPECTS_TIMES_COLUMNS = 6400  # Each try scores the whole row, so beyond 80 columns only the oddest cells are tried.
_OVERSHOOT = 0.4  # In deviations. A cell that contradicts the others often belongs on the far side of the middle.
_SEARCH_STEPS = 10
_NEGLIGIBLE_GAIN = 0.1  # As a share of what the best correction takes off a row's score.


class Corrector:
    """Finds reasons from scores alone: it corrects a cell, and scores the row again.

    Rows are a matrix of numbers and category codes. They are changed in place, and put back.

    ``normal`` has four rows: each column's middle, its deviation, and the least and the greatest normal value. They are
    NaN for a category. ``choices`` has each category's codes, the commonest first.
    """

    def __init__(
        self,
        scores: Callable[[np.ndarray], np.ndarray],
        normal: np.ndarray,
        choices: dict[int, Any],
        threshold: float = -np.inf,
    ) -> None:
        self._scores, (self._middle, self._deviation, self._low, self._high) = scores, normal
        self._is_category, self._threshold = np.isnan(self._middle), threshold
        most = min(max([2, *map(len, choices.values())]), _MOST_CHOICES)
        self._choices = np.zeros((most, len(self._middle)))
        for column, values in choices.items():
            self._choices[:, column] = np.resize(values, most)

    def wild_cells(self, rows: np.ndarray, rarities: np.ndarray) -> np.ndarray:
        """Those that are strange whatever the others hold: well outside their range, or with a rarity of 1 or more."""
        return (rows < self._low - self._deviation) | (rows > self._high + self._deviation) | (rarities >= 1)

    def blame(self, rows: np.ndarray, rarities: np.ndarray) -> np.ndarray:
        """Each row's column whose rough correction lowers its score most. If it has wild cells, it is one of them.

        ``rarities`` says how rare each cell's category or gap is.
        """
        is_wild = self.wild_cells(rows, rarities)
        with np.errstate(over="ignore"):
            oddness = np.nan_to_num(np.abs(rows - self._middle) / self._deviation, nan=1)  # A category is in between.
        order = np.lexsort([-oddness - rarities, ~is_wild])
        counts = np.minimum(is_wild.sum(axis=1), _WILD_SUSPECTS)
        counts[counts == 0] = max(_WILD_SUSPECTS, _SUSPECTS_TIMES_COLUMNS // rows.shape[1])

        blamed = order[:, 0]
        for count in np.unique(counts[counts > 1]):
            some, suspects = rows[counts == count], order[counts == count, :count]
            tried = [self._scores_with(some, columns, self._rough(some, columns)) for columns in suspects.T]
            tried[0] = np.minimum(tried[0], self._scores(some))  # If no correction helps, the oddest cell is blamed.
            blamed[counts == count] = _pick(suspects, np.argmin(tried, axis=0))
        return blamed

    def correct(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """For each row, the value in its column, other than its own, that gives the lowest score."""
        expected, is_category = np.empty(len(rows)), self._is_category[columns]
        for chosen, find in (is_category, self._choose), (~is_category, self._search):
            if chosen.any():
                expected[chosen] = find(rows[chosen], columns[chosen])
        return expected

    def _scores_with(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The scores with these values in those cells. One that changes nothing is no correction, and gets infinity."""
        cells = np.arange(len(rows)), columns
        own, rows[cells] = rows[cells], values
        scores = np.where(rows[cells] == own, np.inf, self._scores(rows))
        rows[cells] = own
        return scores

    def _rough(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A first correction: the commonest other choice, or a number just past its column's middle."""
        own, middle, (first, second) = _pick(rows, columns), self._middle[columns], self._choices[:2, columns]
        numbers = middle + self._deviation[columns] * np.where(own > middle, -_OVERSHOOT, _OVERSHOOT)
        numbers = numbers.clip(self._low[columns], self._high[columns])
        return np.where(self._is_category[columns], np.where(own == first, second, first), numbers)

    def _choose(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        tried = [self._scores_with(rows, columns, values[columns]) for values in self._choices]
        return self._choices[np.argmin(tried, axis=0), columns]

    def _search(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Walks downhill from the rough correction, within the range. A step that fails is halved and reversed."""
        best, step = self._rough(rows, columns), self._deviation[columns]
        ends = self._low[columns], self._high[columns]
        lowest = self._scores_with(rows, columns, best)
        for _ in range(_SEARCH_STEPS):
            trial = (best + step).clip(*ends)
            is_better = (scores := self._scores_with(rows, columns, trial)) < lowest
            best, lowest = np.where(is_better, trial, best), np.minimum(scores, lowest)
            step = np.where(is_better, step, -step / 2)
        # Below a model's threshold its scores differ much by chance, so there the middle wins if it is nearly as good.
        middle, enough = self._middle[columns], (1 - _NEGLIGIBLE_GAIN) * lowest + _NEGLIGIBLE_GAIN * self._scores(rows)
        return np.where(self._scores_with(rows, columns, middle) < enough.clip(max=self._threshold), middle, best)


def _pick(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return rows[np.arange(len(rows)), columns]


def top_reasons(model: Model, values: np.ndarray, device: Device = None) -> tuple[np.ndarray, list[Reason]]:
    """For each row or window, the cell that is most to blame, as a position in the flattened row, and its reason.

    ``values`` hold what ``Model.read`` gives. Only windows need torch.
    """
    if values.ndim == 2:
        encoding, rows = model.preparation.encoding, values.astype(np.float64)
        rarities = np.zeros_like(rows) if encoding is None else encoding.surprise(rows)
        cells = _corrector(model, device).blame(rows, rarities)
    else:
        shares = model.explain(ArrayRows(values), device)
        channels = shares.sum(axis=1).argmax(axis=1)
        cells = _pick(shares.swapaxes(1, 2), channels).argmax(axis=1) * shares.shape[2] + channels
    return cells, reasons_at(model, values, cells, device)


def reasons_at(model: Model, values: np.ndarray, cells: np.ndarray, device: Device = None) -> list[Reason]:
    """For each row or window, the reason at one cell. A category that training never saw has the value None here."""
    schema, rows = model.schema, values.reshape(len(values), -1).astype(np.float64)

    def reason(column: int, value: float, expected: float) -> Reason:
        name = schema.names[column] if schema.names else column
        if (labels := schema.categories.get(column)) is None:
            return Reason(name, None if math.isnan(value) else value, expected)
        return Reason(name, *(labels[int(code)] if code >= 0 else None for code in (value, expected)))

    expected = _corrector(model, device).correct(rows, cells)
    return list(map(reason, (cells % schema.channels).tolist(), _pick(rows, cells).tolist(), expected.tolist()))


def _corrector(model: Model, device: Device) -> Corrector:
    """For flattened rows or windows, from what the model knows of its encoded columns."""
    schema, encoding = model.schema, model.preparation.encoding
    width, numeric = (
        (schema.channels, range(schema.channels)) if encoding is None else (encoding.width, encoding.numeric)
    )
    typical, deviation, low, high = (
        vector.reshape(-1, width).mean(axis=0)
        for vector in (model.scorer.typical(model.preparation), *model.scorer.spread(model.preparation))
    )
    # A model that does not standardise knows no deviations. The range of a Gaussian sample is about six of them.
    deviation = np.where(deviation == 1, (high - low) / 6, deviation).clip(1 / LARGEST_VALUE)
    normal = np.full((4, schema.channels), np.nan)
    normal[:, numeric] = np.array([typical, deviation, low, high])[:, : len(numeric)]

    choices, cells = {}, math.prod(schema.row_shape)
    if encoding is not None:
        order = np.argsort(-typical[len(numeric) :][: len(encoding.codes)], kind="stable")  # By the indicators' means.
        for cell in range(cells):
            if (column := cell % schema.channels) in schema.categories:
                codes = encoding.codes[order][encoding.indicated[order] == column]
                choices[cell] = codes if len(codes) else [encoding.ordinary_code(column)]

    def scores(rows: np.ndarray) -> np.ndarray:
        return model.scores(ArrayRows(rows.reshape(-1, *schema.row_shape)), device)

    return Corrector(scores, np.tile(normal, cells // schema.channels), choices, model.calibration.threshold)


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
