"""Turns categories and empty cells into finite numbers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastsvdd.fitting import Fitting
from fastsvdd.inputs.frames import UNSEEN
from fastsvdd.inputs.rows import ALL, Rows, Selection
from fastsvdd.inputs.schema import Schema
from fastsvdd.model_file import State

_SURPRISE = 1000.0


@dataclass
class Encoding:
    """The encoded columns are, in order:

    1. the numeric columns, with gaps filled by the column's median;
    2. an indicator for each value of each categorical column;
    3. a gap indicator for each column that had gaps in training;
    4. a count of surprises: unseen categories, and gaps in the other columns. It is 0 throughout training, so a
       surprise puts a row far outside the training range.
    """

    levels: np.ndarray  # For each input column, its number of categories, or −1 if it is numeric.
    fill: np.ndarray  # For each input column, what stands in for a gap.
    had_gaps: np.ndarray

    @classmethod
    def learn(cls, schema: Schema, rows: Rows, impute: bool, fitting: Fitting) -> "Encoding | None":
        """None if the rows need no encoding."""
        if not impute and not schema.categories:
            return None
        levels = np.full(rows.width, -1)
        levels[list(schema.categories)] = [len(values) for values in schema.categories.values()]
        fill, had_gaps = np.zeros(rows.width), np.zeros(rows.width, bool)
        if impute:
            some_value = np.full(rows.width, np.nan)  # For a column so empty that the sample misses its values.
            for chunk in rows.chunks():
                values = rows.host(chunk)
                had_gaps |= np.isnan(values).any(axis=0)
                some_value = np.fmax(some_value, np.fmax.reduce(values))
            shards = fitting.group.gather((had_gaps, some_value))
            had_gaps = np.any([gaps for gaps, _ in shards], axis=0)
            some_value = np.nan_to_num(np.fmax.reduce([value for _, value in shards]))
            medians = torch.from_numpy(fitting.pooled_sample(rows, 4096)).nanmedian(dim=0).values.numpy()
            fill = np.where(np.isnan(medians), some_value, medians)
        return cls(levels, fill, had_gaps)

    @cached_property
    def sources(self) -> np.ndarray:
        """The input column behind each encoded column but the last."""
        columns = np.arange(len(self.levels))
        return np.concatenate([columns[self.levels < 0], columns.repeat(self.levels.clip(0)), columns[self.had_gaps]])

    @property
    def width(self) -> int:
        return len(self.sources) + 1

    def encode(self, values: np.ndarray) -> np.ndarray:
        numeric = self.levels < 0
        gaps = np.isnan(values)
        encoded = np.zeros((len(values), self.width))
        at = int(numeric.sum())
        encoded[:, :at] = np.where(gaps, self.fill, values)[:, numeric]
        for column in np.flatnonzero(~numeric):
            known = np.flatnonzero(values[:, column] >= 0)
            encoded[known, at + values[known, column].astype(np.intp)] = 1
            at += self.levels[column]
        encoded[:, at:-1] = gaps[:, self.had_gaps]
        encoded[:, -1] = _SURPRISE * self._surprises(values).sum(axis=1)
        return encoded

    def by_input_column(self, contributions: Tensor, values: np.ndarray) -> Tensor:
        """Adds up the encoded columns' contributions to a score by the input column behind them."""
        surprises = torch.from_numpy(self._surprises(values))
        shared = contributions[:, -1:] * surprises / surprises.sum(1, keepdim=True).clamp(min=1)
        return shared.index_add(1, torch.from_numpy(self.sources), contributions[:, :-1])

    def state(self) -> State:
        return {"levels": self.levels, "fill": self.fill, "had_gaps": self.had_gaps}

    def _surprises(self, values: np.ndarray) -> np.ndarray:
        return (np.isnan(values) & ~self.had_gaps) | ((values == UNSEEN) & (self.levels >= 0))


class EncodedRows(Rows):
    """Rows that are encoded as they are read."""

    def __init__(self, rows: Rows, encoding: Encoding) -> None:
        self._rows = rows
        self._encoding = encoding
        self.shape = (len(rows), encoding.width)

    def host(self, selection: Selection = ALL) -> np.ndarray:
        return self._encoding.encode(self._rows.host(selection))
