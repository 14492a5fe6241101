"""Why a row is strange: a column, its value, and the value that was expected there."""

import math
from collections import UserList
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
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


MOST_CATEGORIES = 32  # Only this many of a column's commonest values are tried.
_SUSPECTS, _WILD_SUSPECTS = 32, 4  # The cells of a row that are tried one by one.
_OVERSHOOT = 0.4  # In deviations. A cell that contradicts the others often belongs on the far side of the middle.
_NUDGE = 0.02  # In deviations. Moves that are this small add up in the score.
_SEARCH_STEPS = 10


@dataclass
class Corrector:
    """Finds reasons from scores alone: it corrects a cell, and scores the row again.

    Rows are a float64 matrix of numbers and category codes. They are changed in place, and put back. Each vector has a
    value for each column.
    """

    scores: Callable[[np.ndarray], np.ndarray]
    typical: np.ndarray
    deviation: np.ndarray
    low: np.ndarray  # The range of normal values. Nothing is expected outside it.
    high: np.ndarray
    codes: dict[int, np.ndarray]  # By column, the categories to try, the commonest first. Its vectors hold NaN.

    def blame(self, rows: np.ndarray, rarities: np.ndarray) -> np.ndarray:
        """Each row's column whose rough correction lowers its score most.

        ``rarities`` says how rare each cell's category or gap is, on a scale where 1 is strange by itself. If a row has
        wild cells, which are that rare or well outside their range, one of them is blamed.
        """
        is_wild = (rows < self.low - self.deviation) | (rows > self.high + self.deviation) | (rarities >= 1)
        with np.errstate(over="ignore"):
            oddness = np.nan_to_num(np.abs(rows - self.typical) / self.deviation, nan=1.5) + 4 * rarities
        order = np.argsort(np.where(is_wild, -oddness, 1 / (1 + oddness)))
        counts = np.minimum(is_wild.sum(axis=1), _WILD_SUSPECTS)
        counts[is_tame := counts == 0] = _SUSPECTS
        if rows.shape[1] > _SUSPECTS and is_tame.any():
            order[is_tame, _SUSPECTS - 1] = self._steepest(rows[is_tame], order[is_tame])

        blamed = order[:, 0]
        for count in np.unique(counts[counts > 1]):
            chosen = counts == count
            some, suspects = rows[chosen], order[chosen, :count]
            tried = [self._scores_with(some, columns, self._rough(some, columns)) for columns in suspects.T]
            blamed[chosen] = _pick(suspects, np.argmin(tried, axis=0))
        return blamed

    def correct(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """For each row, the value in its column that gives the lowest score. A category is never the row's own."""
        expected = self.typical[columns]
        if (is_number := ~np.isnan(expected)).any():
            expected[is_number] = self._search(rows[is_number], columns[is_number])
        for column, codes in self.codes.items():
            if (chosen := columns == column).any():
                some = rows[chosen]
                tried = [self._scores_with(some, columns[chosen], code) for code in codes]
                expected[chosen] = codes[np.argmin(tried, axis=0)]
        return expected

    def _scores_with(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The scores with these values in those cells. One that changes nothing is no correction, and gets infinity."""
        cells = np.arange(len(rows)), columns
        own, rows[cells] = rows[cells], values
        scores = self.scores(rows)
        rows[cells] = own
        return np.where(own == values, np.inf, scores)

    def _rough(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A first correction: a number just past its column's middle, or the commonest other category."""
        own, typical = _pick(rows, columns), self.typical[columns]
        values = typical + _OVERSHOOT * self.deviation[columns] * np.where(own > typical, -1, 1)
        values = values.clip(self.low[columns], self.high[columns])
        for column, codes in self.codes.items():
            chosen = columns == column
            values[chosen] = np.where(own[chosen] == codes[0], codes[:2][-1], codes[0])
        return values

    def _steepest(self, rows: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Bisects the columns for a number that looks ordinary, but lowers the score steeply on its way to the middle.

        The columns are dealt out in ``order`` to the two halves in turn, so that ordinary slopes cancel between them.
        """
        nudges = np.nan_to_num(_NUDGE * self.deviation * np.sign(self.typical - rows))
        before, each = self.scores(rows), np.arange(len(rows))[:, None]
        gain = before - self.scores(rows + nudges)
        while order.shape[1] > 1:
            first, second = order[:, ::2], order[:, 1::2]
            nudged = rows.copy()
            nudged[each, first] += nudges[each, first]
            of_first = before - self.scores(nudged)
            # Of an odd number, the second half is filled up with the last column.
            second = np.hstack([second, order[:, -1:]])[:, : first.shape[1]]
            order = np.where((2 * of_first >= gain)[:, None], first, second)
            gain = np.maximum(of_first, gain - of_first)
        return order[:, 0]

    def _search(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Walks downhill from the column's middle. A step that fails is halved and turned round."""
        best, step = self.typical[columns], self.deviation[columns]
        lowest = self._scores_with(rows, columns, best)
        for _ in range(_SEARCH_STEPS):
            trial = (best + step).clip(self.low[columns], self.high[columns])
            is_better = (scores := self._scores_with(rows, columns, trial)) < lowest
            best, lowest = np.where(is_better, trial, best), np.minimum(scores, lowest)
            step = np.where(is_better, step, -step / 2)
        return best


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
    vectors = np.full((4, schema.channels), np.nan)
    vectors[:, numeric] = np.array([typical, deviation, low, high])[:, : len(numeric)]

    codes: dict[int, np.ndarray] = {}
    cells = math.prod(schema.row_shape)
    for column in schema.categories:
        assert encoding is not None
        own = np.flatnonzero(encoding.indicated == column)
        commonest = encoding.codes[own[np.argsort(-typical[len(numeric) + own], kind="stable")]][:MOST_CATEGORIES]
        codes |= dict.fromkeys(range(column, cells, schema.channels), commonest if len(own) else np.array([np.nan]))
    typical, deviation, low, high = np.tile(vectors, cells // schema.channels)
    return Corrector(
        lambda rows: model.scores(ArrayRows(rows.reshape(-1, *schema.row_shape)), device),
        typical,
        deviation,
        low,
        high,
        codes,
    )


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
