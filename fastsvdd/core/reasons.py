"""Why a row is strange: a column, its value, and the value that was expected there."""

import math
from collections import UserList
from datetime import datetime, timedelta
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.core.model import Device, Model
from fastsvdd.data.rows import ArrayRows
from fastsvdd.runtime.array_ops import LARGEST_VALUE

_SPELLED_ALIKE = 0.75  # The share of their letters that two words have in common, as "crad" and "card" do.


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


@lru_cache(1 << 10)
def meant(word: str, known: tuple[str, ...]) -> str | None:
    """The known category of which the word looks like a misspelling."""
    return next(iter(get_close_matches(word, known, 1, _SPELLED_ALIKE)), None)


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
_MOST_RELATED = 80  # Columns. To learn how they are related takes four scorings for each pair of them.
_MOST_HALVINGS, _MUCH = 8, 1.2  # Of a search, and the factor between scores that makes it go on.
_SUSPECTS = 10  # Of a row's numbers, the fewest that are tried. Each try scores the whole row.


class Corrector:
    """Finds reasons from a model's scores alone: it corrects a cell, and scores the row again.

    Its ``rows`` are a matrix of numbers and category codes, in which a window is flattened.
    """

    def __init__(self, model: Model, device: Device) -> None:
        self._model, self._device = model, device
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
        normal, cells = np.full((4, schema.channels), np.nan), math.prod(schema.row_shape)  # A category keeps its NaNs.
        normal[:, numeric] = np.array([typical, deviation, low, high])[:, : len(numeric)]
        self._middle, self._deviation, self._low, self._high = np.tile(normal, cells // schema.channels)
        self._reach = ((self._high - self._low) / 2).clip(1 / LARGEST_VALUE)

        self._choices = {}  # Each category's codes, the commonest first.
        if encoding is not None:
            order = np.argsort(-typical[len(numeric) :][: len(encoding.codes)], kind="stable")  # The indicators' means.
            for cell in range(cells):
                if (column := cell % schema.channels) in schema.categories:
                    codes = encoding.codes[order][encoding.indicated[order] == column][:_MOST_CHOICES]
                    self._choices[cell] = codes if len(codes) else np.array([encoding.ordinary_code(column)])

    def blame(self, rows: np.ndarray) -> np.ndarray:
        """Each row's column whose rough correction lowers its score most. If it has wild cells, it is one of them."""
        (guesses, gains), encoding = self._guesses(rows), self._model.preparation.encoding
        # These are strange whatever the others hold, and contradict sound ones too.
        is_wild = (rows < self._low - self._deviation) | (rows > self._high + self._deviation)
        if encoding is not None:
            is_wild |= encoding.surprise(rows) >= 1
        # Where no relations are known, more numbers are tried. Categories and gaps always are, and go first.
        width = rows.shape[1]
        counts = max(_SUSPECTS, width // 4 if width <= _MOST_RELATED else _MOST_RELATED**2 // width)
        counts = np.where(is_wild.any(axis=1), is_wild.sum(axis=1).clip(max=_SUSPECTS), counts + np.isnan(gains).sum(1))
        suspects = np.lexsort([-np.nan_to_num(gains, nan=np.inf), ~is_wild])[:, : min(counts.max(), _MOST_RELATED)]
        tried = np.full(suspects.shape, np.inf)
        for turn, columns in enumerate(suspects.T):
            some = counts > max(turn, 1)
            tried[some, turn] = self._scores_with(rows[some], columns[some], _pick(guesses, columns)[some])
        return _pick(suspects, tried.argmin(axis=1))

    def reasons_at(self, values: np.ndarray, cells: np.ndarray) -> list[Reason]:
        """For each row or window, the reason at one cell. A category that training never saw has the value None."""
        schema, rows = self._model.schema, values.reshape(len(values), -1).astype(np.float64)
        expected, is_number = np.empty(len(rows)), ~np.isnan(self._middle[cells])
        expected[is_number] = self._search(rows[is_number], cells[is_number])
        for cell in set(cells[~is_number]):
            codes, some = self._choices[cell], cells == cell
            tried = [self._scores_with(rows[some], cells[some], code) for code in codes]
            expected[some] = codes[np.where(rows[some, cell] == codes[:, None], np.inf, tried).argmin(axis=0)]

        def reason(column: int, value: float, expected: float) -> Reason:
            name = schema.names[column] if schema.names else column
            if (labels := schema.categories.get(column)) is None:
                return Reason(name, None if math.isnan(value) else value, expected)
            return Reason(name, *(labels[int(code)] if code >= 0 else None for code in (value, expected)))

        return list(map(reason, (cells % schema.channels).tolist(), _pick(rows, cells).tolist(), expected.tolist()))

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        shaped = ArrayRows(rows.reshape(-1, *self._model.schema.row_shape))
        return self._model.scores(shaped, self._device) if len(rows) else np.empty(0)

    def _scores_with(self, rows: np.ndarray, columns: np.ndarray, values: Any) -> np.ndarray:
        """It writes the values into those cells."""
        rows[np.arange(len(rows)), columns] = values
        return self._scores(rows)

    @cached_property
    def _curvature(self) -> np.ndarray:
        """The score's second differences about the middle. Those of a Mahalanobis distance are the precision matrix."""
        centre, axes = self._middle.copy(), np.eye(len(self._middle))
        centre[[*self._choices]] = [codes[0] for codes in self._choices.values()]
        sides = np.vstack([axes, -axes])
        steps = sides * np.nan_to_num(self._reach)  # Shorter ones would show chance bumps more than the shape.
        return sides.T @ [self._scores(centre + step + steps) for step in steps] @ sides

    def _guesses(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What each cell should be if the score were quadratic, and what that would gain: NaN for a category or gap."""
        offsets = (rows.clip(-LARGEST_VALUE, LARGEST_VALUE) - self._middle) / self._reach
        predicted, weights = np.zeros_like(offsets), np.ones(rows.shape[1])
        if len(self._middle) <= _MOST_RELATED:
            weights = abs(self._curvature.diagonal()) + 1 / LARGEST_VALUE
            predicted = np.nan_to_num(offsets) @ (self._curvature * (np.eye(len(weights)) - 1)) / weights
        guesses = (self._middle + predicted * self._reach).clip(self._low, self._high)
        guesses = np.where(guesses == rows, self._middle, guesses)  # At an end of its range, that would change nothing.
        for cell, codes in self._choices.items():
            guesses[:, cell] = np.where(rows[:, cell] == codes[0], codes[1 % len(codes)], codes[0])
        # No score is quite quadratic, so a cell's distance from the middle counts too.
        return guesses, weights * ((offsets - predicted) ** 2 + offsets**2 / 4)

    def _search(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The numbers that give the lowest scores: Newton's method from the guess, within the range.

        Its step halves for as long as one changes the score much, because the other cells may fix a number exactly.
        """
        guess, own = _pick(self._guesses(rows)[0], columns), _pick(rows, columns)
        best, left = guess.copy(), np.arange(len(rows))
        for turn in range(_MOST_HALVINGS):
            some, step = columns[left], self._deviation[columns[left]] / 2**turn
            tried = np.array([self._scores_with(rows[left], some, best[left] + side * step) for side in (0, -1, 1)])
            (here, below, above), highest = tried, tried.max(axis=0)
            slope = (above - below) / 2
            bend = np.maximum(above + below - 2 * here, abs(slope) + 1 / LARGEST_VALUE)  # It moves a step at most.
            # Scores differ much by chance below the threshold. If a step either way stays there, the guess will do.
            is_strange = highest > self._model.calibration.threshold
            best[left] -= step * slope / bend * (is_strange | (turn > 0))
            best = best.clip(self._low[columns], self._high[columns])
            left = left[is_strange & (highest > _MUCH * tried.min(axis=0))]
        return np.where(best == own, guess, best)


def _pick(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return rows[np.arange(len(rows)), columns]


_latest_corrector = lru_cache(1)(Corrector)  # A file's batches share what it learns of the model.


def top_reasons(model: Model, values: np.ndarray, device: Device = None) -> tuple[np.ndarray, list[Reason]]:
    """For each row or window, the cell that is most to blame, as a position in the flattened row, and its reason.

    ``values`` hold what ``Model.read`` gives. Only windows need torch.
    """
    corrector = _latest_corrector(model, device)
    if values.ndim == 2:
        cells = corrector.blame(values.astype(np.float64))
    else:
        shares = model.explain(ArrayRows(values), device)
        channels = shares.sum(axis=1).argmax(axis=1)
        cells = _pick(shares.swapaxes(1, 2), channels).argmax(axis=1) * shares.shape[2] + channels
    return cells, corrector.reasons_at(values, cells)
