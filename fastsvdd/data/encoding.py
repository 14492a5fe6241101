"""Turns categories and empty cells into finite numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastsvdd.data.rows import Rows, Selection, as_array, as_table, channel_axis, from_table, library_of
from fastsvdd.data.schema import Schema
from fastsvdd.data.training import Training
from fastsvdd.runtime.array_ops import LARGEST_VALUE, all_finite
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.values import Value

MOST_INDICATORS = 256  # For one column.
_FEWEST_ROWS = 5  # A value with fewer rows has no indicator: nothing can be learned about what goes with it.
_RARE = 0.005  # A value has a surprise of 1 if at most this share of the rows has a value as rare.
_COMMON = 0.1  # It has none if more than this share has.
_UNHEARD_OF = 1000.0  # The surprise of a new value in a column where every value was seen more than once.


@dataclass(frozen=True, eq=False)
class Encoding(Value):
    """The encoded columns are, in order:

    1. the numeric columns, with gaps filled by the column's median;
    2. an indicator for each category that is not very rare;
    3. an indicator for each column that had gaps in training;
    4. the row's surprise, which says how rare its categories and gaps are. It counts as a distance outside the
       training range, so a surprise of 1 is about enough for an alarm.

    Other modules count all but the first kind as indicators. Channels of images and sequences are encoded alike.
    """

    numeric: np.ndarray  # The input columns that hold numbers,
    fill: np.ndarray  # and what stands in for a gap in each.
    indicated: np.ndarray  # The input column of each category's indicator,
    codes: np.ndarray  # and the category's code.
    gappy: np.ndarray  # The input column of each gap's indicator.
    categorical: np.ndarray  # The input columns that hold codes,
    levels: np.ndarray  # and how many each had in training.
    surprises: np.ndarray  # For each such column in turn: that of an unseen value, and then that of each code.
    gap_surprises: np.ndarray  # For each input column.

    @classmethod
    def learn(cls, training: Training, order: np.ndarray, every_value: bool) -> "Encoding":
        """Each kind of encoded column follows ``order``. With ``every_value``, rare categories have indicators too."""
        schema = training.schema
        sample = as_table(training.pooled_sample(max(16, 4096 * schema.channels // training.rows.width)))
        is_categorical = np.isin(order, list(schema.categories))
        numeric, categorical = order[~is_categorical], order[is_categorical]
        levels, counts, gaps, sums = _count(training, categorical)

        cells = training.total * training.rows.width // schema.channels
        by_column = np.split(counts, _starts(levels))[1:]
        codes = [_worth_indicating(each[1:], every_value) for each in by_column]
        ordered = np.sort(sample[:, numeric], axis=0)  # NaN comes last.
        medians = ordered[((ordered == ordered).sum(axis=0) - 1) // 2, np.arange(len(numeric))]
        return cls(
            numeric,
            np.where(np.isnan(medians), (sums / (cells - gaps).clip(1))[numeric], medians),  # A sample may have none.
            categorical.repeat([len(each) for each in codes]),
            np.concatenate([[], *codes]),
            order[gaps[order] > 0],
            categorical,
            levels,
            np.concatenate([[], *(_surprise(each, cells) for each in by_column)]),
            _surprise(gaps, cells),
        )

    @classmethod
    def restore(cls, state: State, schema: Schema) -> "Encoding":
        encoding, row = cls.from_state(state), np.zeros_like(require_array(state, "gap_surprises", (schema.channels,)))
        row[encoding.categorical] = encoding.levels - 1
        _encoded(np, row[None], vars(encoding))  # With the highest codes, this shows that the arrays fit together.
        return encoding

    def accepting(self, training: Training) -> "Encoding":
        """This encoding, with no surprise and no indicator for new categories and gaps that recur in these rows."""
        levels, counts, gaps, _ = _count(training, self.categorical)
        starts, added = _starts(self.levels), levels - self.levels
        surprises = np.insert(
            self.surprises, (starts + self.levels + 1).repeat(added), self.surprises[starts].repeat(added)
        )
        return replace(
            self,
            levels=levels,
            surprises=surprises * (counts < _FEWEST_ROWS),
            gap_surprises=self.gap_surprises * (gaps < _FEWEST_ROWS),
        )

    @property
    def width(self) -> int:
        return len(self.numeric) + len(self.indicated) + len(self.gappy) + 1

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = channel_axis(len(shape) + 1) - 1
        return (*shape[:axis], self.width, *shape[axis + 1 :])

    def encode(self, batch: np.ndarray) -> np.ndarray:
        values = as_table(batch)
        if not len(self.categorical) and all_finite(batch):  # The usual case, and far quicker.
            table = np.zeros((len(values), self.width))
            table[:, : len(self.numeric)] = values.take(self.numeric, axis=1)
        else:
            table = np.ascontiguousarray(_encoded(np, values.astype(np.float64, copy=False), vars(self)))
        return table if batch.ndim == 2 else from_table(table, batch.shape)

    def encoded(self, training: Training) -> Training:
        return replace(training, rows=_EncodedRows(training.rows, self))

    def surprise(self, batch: np.ndarray) -> np.ndarray:
        """Each cell's part in its row's surprise, as a table."""
        of_gaps, of_categories = _surprises(np, as_table(batch), vars(self))
        of_gaps[:, self.categorical] += of_categories
        return of_gaps

    def ordinary_code(self, column: int) -> float:
        """That of a categorical column's least surprising value, or a gap if it had no values."""
        surprises = np.split(self.surprises, _starts(self.levels))[1:][list(self.categorical).index(column)][1:]
        return float(surprises.argmin()) if len(surprises) else np.nan

    def by_input_column(self, contributions: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Adds up the encoded columns' contributions to a score by the input column behind them."""
        parts, surprises = as_table(contributions), self.surprise(batch)
        total = surprises.sum(axis=1, keepdims=True)
        # A surprise enters a score by its logarithm, whose slope understates it by about that logarithm.
        shared = parts[:, -1:] * np.log1p(total).clip(1) * surprises / np.where(total > 0, total, 1)
        np.add.at(shared.T, np.concatenate([self.numeric, self.indicated, self.gappy]), parts[:, :-1].T)
        return from_table(shared, batch.shape)

    def module(self) -> Any:
        from fastsvdd.data.torch_twins import EncodingModule

        return EncodingModule(self, _encoded)


def _count(training: Training, categorical: np.ndarray) -> list[np.ndarray]:
    """The ``levels``, each code's count, and each column's gaps and the sum of its values."""
    levels = np.array([len(training.schema.categories[column]) for column in categorical], np.int64)
    counts, (gaps, sums) = np.zeros((levels + 1).sum(), int), np.zeros((2, training.schema.channels))
    for chunk in training.rows.chunks():
        library = library_of(values := as_table(training.rows.stored(chunk)))
        codes = as_array(values[:, categorical])
        counts += np.bincount((codes + _starts(levels) + 1)[codes >= 0].astype(int), minlength=len(counts))
        gaps += as_array(library.isnan(values).sum(0))
        sums += as_array(library.nansum(values.clip(-LARGEST_VALUE, LARGEST_VALUE), 0))
    return [levels, *map(training.ranks.total, (counts, gaps, sums))]


def _starts(levels: Any) -> Any:
    """Where each categorical column's part of the surprises begins. Each has one more slot than levels."""
    return (levels + 1).cumsum(0) - levels - 1


def _within_chance(counts: np.ndarray) -> np.ndarray:
    """The greatest count that is not clearly more than each of these: three Poisson deviations above it."""
    return counts + 3 * np.sqrt(counts)


def _worth_indicating(counts: np.ndarray, every_value: bool) -> np.ndarray:
    """Where there is no room for all values, those that stand out from the ones left out, which may be none."""
    commonest, left_out = np.split(np.argsort(-counts, kind="stable"), [MOST_INDICATORS])
    # Of two equally likely values, the one left out may have been unlucky, and the other lucky.
    by_luck = _within_chance(_within_chance(counts[left_out].max(initial=0)))
    fewest = 0 if every_value else max(by_luck, min(_FEWEST_ROWS, counts.max(initial=0)))
    return np.sort(commonest[counts[commonest] >= fewest])


def rows_as_rare(counts: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For values with these counts, how many rows hold one whose count is within each limit. 0 is taken for 1."""
    ordered = np.sort(counts)
    return np.concatenate([[0], ordered.cumsum()])[np.searchsorted(ordered, limits.clip(1), "right")]


def _surprise(counts: np.ndarray, rows: int) -> np.ndarray:
    """The surprise of values that were seen ``counts`` times, from the share of the rows that have one as rare.

    Counts that differ only by chance are equally rare.
    A value that was never seen is about as likely as all those that were seen once (Good and Turing).
    """
    as_rare = rows_as_rare(counts, _within_chance(counts)) / rows
    surprise = np.where(as_rare > _COMMON, 0, _RARE / as_rare.clip(_RARE / _UNHEARD_OF))
    return np.where(counts > 0, surprise.clip(max=1), np.where(as_rare > 0, surprise, _UNHEARD_OF))


def _encoded(library: Any, values: Any, encoding: Mapping[str, Any]) -> Any:
    """The encoding of a float64 table, in ``library``: NumPy, or torch for a GPU or an exported graph."""
    numbers, one = values[:, encoding["numeric"]], library.ones_like(values[:, :1])
    parts: list[Any] = [
        library.where(library.isnan(numbers), encoding["fill"], numbers),
        one * (values[:, encoding["indicated"]] == encoding["codes"]),
        one * library.isnan(values[:, encoding["gappy"]]),
        sum(part.sum(1)[:, None] for part in _surprises(library, values, encoding) if part.shape[1]),
    ]
    return library.concatenate([part for part in parts if part.shape[1]], 1)


def _surprises(library: Any, values: Any, encoding: Mapping[str, Any]) -> tuple[Any, Any]:
    """Those of the gaps in every column, and those of the values in the categorical columns."""
    codes = values[:, encoding["categorical"]]
    slots = library.where((codes >= 0) & (codes < encoding["levels"]), codes + 1, library.zeros_like(codes))
    slots = slots.astype(np.int64) if library is np else slots.long()
    of_categories = encoding["surprises"][slots + _starts(encoding["levels"])]
    return library.isnan(values) * encoding["gap_surprises"], ~library.isnan(codes) * of_categories


class _EncodedRows(Rows):
    """Rows that are encoded as they are read."""

    def __init__(self, rows: Rows, encoding: Encoding) -> None:
        self._rows, self._encoding = rows, encoding
        self.shape, self.in_memory = (len(rows), *encoding.row_shape(rows.shape[1:])), rows.in_memory
        self.device = rows.device

    def take(self, selection: Selection) -> Any:
        encode = self._encoding.encode if self.device == CPU else self._encoding.module_on(self.device)
        return encode(self._rows.stored(selection))
