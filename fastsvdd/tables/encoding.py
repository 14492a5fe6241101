"""Turns categories and empty cells into finite numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsvdd.fitting import Fitting
from fastsvdd.inputs.rows import ALL, Rows, Selection, as_table, channel_axis, from_table
from fastsvdd.inputs.schema import Schema
from fastsvdd.model_file import State, require_array

_SURPRISE = 1000.0


@dataclass
class Encoding:
    """The encoded columns are, in order:

    1. the numeric columns, with gaps filled by the column's median;
    2. an indicator for each value of each categorical column;
    3. a gap indicator for each column that had gaps in training;
    4. a count of surprises: unseen categories, and gaps in the other columns. It is 0 throughout training, so a
       surprise puts a row far outside the training range.

    The channels of images and sequences are encoded in the same way.
    """

    levels: np.ndarray  # For each input column, its number of categories, or −1 if it is numeric.
    fill: np.ndarray  # For each input column, what stands in for a gap.
    had_gaps: np.ndarray

    @classmethod
    def learn(cls, schema: Schema, rows: Rows, impute: bool, fitting: Fitting) -> "Encoding | None":
        """None if the rows need no encoding."""
        if not impute and not schema.categories:
            return None
        levels, columns = _levels(schema), schema.channels
        fill, had_gaps = np.zeros(columns), np.zeros(columns, bool)
        if impute:
            some_value = np.full(columns, np.nan)  # For a column so empty that the sample misses its values.
            for chunk in rows.chunks():
                values = as_table(rows.host(chunk))
                had_gaps |= np.isnan(values).any(axis=0)
                some_value = np.fmax(some_value, np.fmax.reduce(values))
            shards = fitting.group.gather((had_gaps, some_value))
            had_gaps = np.any([gaps for gaps, _ in shards], axis=0)
            some_value = np.nan_to_num(np.fmax.reduce([value for _, value in shards]))
            sample = as_table(fitting.pooled_sample(rows, max(16, 4096 * columns // rows.width)))
            medians = torch.from_numpy(sample).nanmedian(dim=0).values.numpy()
            fill = np.where(np.isnan(medians), some_value, medians)
        return cls(levels, fill, had_gaps)

    @classmethod
    def restore(cls, schema: Schema, state: State) -> "Encoding":
        shape = (schema.channels,)
        levels = require_array(state, "levels", shape, np.int64)
        if (levels > _levels(schema)).any():  # It has fewer where a stream has brought new categories.
            raise ValueError("its encoding has more categories than its columns")
        return cls(levels, require_array(state, "fill", shape), require_array(state, "had_gaps", shape, bool))

    @cached_property
    def sources(self) -> np.ndarray:
        """The input column behind each encoded column but the last."""
        columns = np.arange(len(self.levels))
        return np.concatenate([columns[self.levels < 0], columns.repeat(self.levels.clip(0)), columns[self.had_gaps]])

    @property
    def width(self) -> int:
        return len(self.sources) + 1

    @property
    def unmarked_width(self) -> int:
        """The encoded columns before those that mark gaps and surprises."""
        return len(self.sources) - int(self.had_gaps.sum())

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = channel_axis(len(shape) + 1) - 1
        return (*shape[:axis], self.width, *shape[axis + 1 :])

    @cached_property
    def constants(self) -> dict[str, np.ndarray]:
        """The arguments of ``encoded``."""
        numeric, categorical = np.flatnonzero(self.levels < 0), np.flatnonzero(self.levels >= 0)
        return {
            "numeric": numeric,
            "fill": self.fill[numeric],
            "indicated": categorical.repeat(self.levels[categorical]),
            "codes": np.concatenate([[], *map(np.arange, self.levels[categorical])]),
            "gappy": np.flatnonzero(self.had_gaps),
            "never_gappy": ~self.had_gaps,
            "least": np.where(self.levels < 0, -np.inf, 0),
            "most": np.where(self.levels < 0, np.inf, self.levels - 1),
        }

    def encode(self, batch: np.ndarray) -> np.ndarray:
        values = as_table(batch)
        if self.width == values.shape[1] + 1 and (self.levels < 0).all() and not np.isnan(values).any():
            table = np.concatenate([values, np.zeros((len(values), 1))], axis=1)  # The usual case, and far quicker.
        else:
            table = np.ascontiguousarray(encoded(np, values.astype(np.float64, copy=False), self.constants))
        return table if batch.ndim == 2 else from_table(table, batch.shape)

    def by_input_column(self, contributions: Tensor, batch: np.ndarray) -> Tensor:
        """Adds up the encoded columns' contributions to a score by the input column behind them."""
        parts = torch.from_numpy(as_table(contributions.numpy()))
        surprises = torch.from_numpy(_surprises(np, as_table(batch), self.constants))
        shared = parts[:, -1:] * surprises / surprises.sum(1, keepdim=True).clamp(min=1)
        totals = shared.index_add(1, torch.from_numpy(self.sources), parts[:, :-1])
        return torch.from_numpy(from_table(totals.numpy(), batch.shape))

    def state(self) -> State:
        return {"levels": self.levels, "fill": self.fill, "had_gaps": self.had_gaps}


def encoded(library: Any, values: Any, constants: Mapping[str, Any]) -> Any:
    """The encoding of a float64 table, in ``library``: NumPy, or torch for an exported graph."""
    gaps, numbers = library.isnan(values), values[:, constants["numeric"]]
    one = library.ones_like(values[:, :1])
    parts = [
        library.where(library.isnan(numbers), constants["fill"], numbers),
        one * (values[:, constants["indicated"]] == constants["codes"]),
        (one * gaps)[:, constants["gappy"]],
        _SURPRISE * (one * _surprises(library, values, constants)).sum(1)[:, None],
    ]
    return library.concatenate([part for part in parts if part.shape[1]], 1)


def _surprises(library: Any, values: Any, constants: Mapping[str, Any]) -> Any:
    unseen = (values < constants["least"]) | (values > constants["most"])
    return unseen | (library.isnan(values) & constants["never_gappy"])


class EncodingModule(torch.nn.Module):
    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        for name, value in encoding.constants.items():
            self.register_buffer(name, torch.tensor(value))

    def forward(self, batch: Tensor) -> Tensor:
        axis = channel_axis(batch.dim())
        channels_last = batch.double().movedim(axis, -1)
        table = encoded(torch, channels_last.flatten(0, -2), dict(self.named_buffers(remove_duplicate=False)))
        return table.reshape(*channels_last.shape[:-1], table.shape[1]).movedim(-1, axis)


def _levels(schema: Schema) -> np.ndarray:
    levels = np.full(schema.channels, -1)
    levels[list(schema.categories)] = [len(values) for values in schema.categories.values()]
    return levels


class EncodedRows(Rows):
    """Rows that are encoded as they are read."""

    def __init__(self, rows: Rows, encoding: Encoding) -> None:
        self._rows = rows
        self._encoding = encoding
        self.shape, self.in_memory = (len(rows), *encoding.row_shape(rows.shape[1:])), rows.in_memory

    def host(self, selection: Selection = ALL) -> np.ndarray:
        return self._encoding.encode(self._rows.host(selection))
