"""The first part of a fitted model: what it knows of its input's columns, categories, gaps and scales."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastsvdd.data.encoding import Encoding
from fastsvdd.data.rows import ALL, Rows, SparseRows, as_array, channel_axis
from fastsvdd.data.scaling import LinearScaling, TableScaling, measure, require_float32_to_hold, sample_size
from fastsvdd.data.schema import Schema
from fastsvdd.data.training import Training
from fastsvdd.runtime.array_ops import CHUNK_VALUES, LARGEST_VALUE
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.native import CPU, is_tensor
from fastsvdd.runtime.reporting import progress
from fastsvdd.runtime.values import Value

if TYPE_CHECKING:
    from fastsvdd.data.channels import ChannelScaling

_ROWS_FOR_ORDER = 256  # Any number gives an order. With more, fewer columns tie and must be read in full.


@dataclass(frozen=True, eq=False)
class Preparation(Value):
    """Rows are read by ``schema``, made finite numbers by ``encoding``, and then scaled.

    Prepared rows are a pair: the scaled values and, for a network, how far each row is out of range.
    """

    schema: Schema
    encoding: Encoding | None
    scaling: TableScaling | LinearScaling | ChannelScaling
    typical: np.ndarray | None = None  # The mean encoded row, from which `explain` measures. A kernel has its own.
    shown: int | None = None  # How many leading columns a caller's own module gets, if that is not all of them.

    @classmethod
    def for_network(
        cls, training: Training, standardize: bool | str, *, ranks: bool = False, own_module: bool = False
    ) -> Preparation:
        """With ``ranks``, each numeric column of a standardised table has a second copy: its Gaussian rank.

        A caller's ``own_module`` has a fixed number of inputs: the numeric columns, and one for every category, in
        the given order. Any other network gets a table's columns in ``order_by_contents``.
        """
        if standardize == "contrast" and len(training.rows.shape) != 4:
            raise ValueError(f"standardize='contrast' is for N×C×H×W images, but X has shape {training.rows.shape}.")
        encoding, encoded, indicators = _encode(training, keep_order=own_module, every_value=own_module)
        width = encoded.rows.width
        if len(encoded.rows.shape) == 2:
            sample = encoded.pooled_sample(sample_size(width))
            columns = measure(sample[:, : width - indicators], encoded)
            if not standardize:
                require_float32_to_hold(columns)
            table = TableScaling.of(columns, indicators, bool(standardize))
            if encoding is None and not own_module:  # An encoding has put them in that order already.
                table = replace(table, order=order_by_contents(training))
            scaling: Any = table.with_ranks(columns) if ranks and standardize and not own_module else table
            typical = np.concatenate([columns.mean, sample[:, width - indicators :].mean(axis=0, dtype=np.float64)])
        else:
            from fastsvdd.data.channels import ChannelScaling

            sample = encoded.pooled_sample(network_sample_size(width))
            scaling = ChannelScaling.learn(encoded, sample, indicators, standardize)
            ends = (scaling.values.clip_low, scaling.values.clip_high)
            low, high = (end if sample.ndim == 3 else end[:, None, None] for end in ends)
            typical = sample.clip(low, high).mean(axis=0)
        shown = len(encoding.numeric) + len(encoding.indicated) if encoding and own_module else None
        return cls(training.schema, encoding, scaling, typical, shown)

    @classmethod
    def for_kernel(cls, training: Training, standardize: bool, keep_order: bool = False) -> Preparation:
        """With ``keep_order``, encoded columns stay in the given order too, as a caller who sees them expects."""
        encoding, encoded, indicators = _encode(training, keep_order, every_value=False)
        return cls(
            training.schema, encoding, LinearScaling.learn(encoded, indicators) if standardize else LinearScaling()
        )

    @property
    def linear(self) -> LinearScaling:
        """The scaling of a preparation that is for a kernel."""
        assert isinstance(self.scaling, LinearScaling)
        return self.scaling

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return _encoded_shape(self.schema, self.encoding)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of a prepared row."""
        shape = list(self.encoded_shape)
        if isinstance(self.scaling, LinearScaling):
            return (int(np.prod(shape)),)
        axis = channel_axis(len(shape) + 1) - 1
        copies = len(self.scaling.ranked) if isinstance(self.scaling, TableScaling) else 0
        shape[axis] = shape[axis] + copies if self.shown is None else self.shown
        return tuple(shape)

    def accepting(self, training: Training) -> Preparation:
        """This preparation for a network, under which rows like these are no longer out of range."""
        assert not isinstance(self.scaling, LinearScaling)
        rows, encoding = training.rows.host(), self.encoding
        if encoding is None:
            return replace(self, scaling=self.scaling.widened(rows, self.schema.channels))
        scaling = self.scaling.widened(encoding.encode(rows), len(encoding.numeric))
        return replace(self, encoding=encoding.accepting(training), scaling=scaling)

    def prepare(self, values: Any, clipped: bool = False) -> tuple[Any, Any]:
        """Prepares an array or a CSR matrix natively, or a tensor on its device. Training rows are ``clipped``."""
        if type(values) is not np.ndarray and is_tensor(values):
            return self.module_on(values.device)(values, clipped)
        prepared = self.scaling.prepare(values if self.encoding is None else self.encoding.encode(values), clipped)
        if self.shown is None:
            return prepared
        return prepared[0].take(range(self.shown), axis=channel_axis(values.ndim)), prepared[1]

    def map(
        self,
        rows: Rows,
        compute: Callable[[Any], Any],
        size: int,
        read: Callable[[slice], Any],
        verbose: bool | None,
    ) -> Any:
        """Joins ``compute`` of each chunk of ``size`` rows, once the chunk is known to hold no forbidden value.

        ``read`` gives a chunk's values. The parts are arrays or tensors.
        """
        if len(rows) <= size:
            return compute(self.checked(rows, read(ALL))) if len(rows) else np.empty(0)
        result: Any = None
        with progress("scoring", len(rows), verbose) as advance:
            for chunk in rows.chunks(size):
                part = compute(self.checked(rows, read(chunk)))
                if result is None:
                    shape = len(rows), *part.shape[1:]
                    result = part.new_empty(shape) if is_tensor(part) else np.empty(shape, part.dtype)
                result[chunk] = part
                advance(len(part))
        return result

    def checked(self, rows: Rows, values: Any) -> Any:
        """Returns these values of ``rows``, or raises an error that says where the first forbidden one is."""
        if not self.schema.allows(values):
            self.schema.require_finite(rows)
        return values

    def module(self) -> Any:
        from fastsvdd.data.torch_twins import PreparationModule

        return PreparationModule(self)

    def state(self) -> State:
        return {**super().state(), "schema": self.schema.state(), "kind": type(self.scaling).__name__}

    @classmethod
    def restore(cls, state: State) -> Preparation:
        schema = Schema.restore(state["schema"])
        encoding = None if state["encoding"] is None else Encoding.restore(state["encoding"], schema)
        shape = _encoded_shape(schema, encoding)
        if state["kind"] == "LinearScaling":
            scaling, typical = LinearScaling.restore(state["scaling"], shape), None
        else:
            kind: Any = TableScaling
            if len(shape) > 1:  # Only images and sequences need torch.
                from fastsvdd.data.channels import ChannelScaling as kind
            scaling, typical = kind.from_state(state["scaling"]), require_array(state, "typical", shape)
        shown = None if state["shown"] is None or encoding is None else len(encoding.numeric) + len(encoding.indicated)
        return cls(schema, encoding, scaling, typical, shown)


def network_sample_size(width: int) -> int:
    """Enough rows for a network's mean output or a percentile, in a few megabytes if they are narrow."""
    return min(2048, max(64, 4 * CHUNK_VALUES // width))


def order_by_contents(training: Training) -> np.ndarray:
    """An order of a table's columns that depends neither on their places nor on their units.

    Random weights fall on a network's inputs by place, so this makes a seed give one model for every order. A column's
    key is a sum of its values with a random factor for each row, which no other column shares by chance.
    """
    rows, rng = training.rows, np.random.default_rng(0)

    def keys(values: np.ndarray) -> np.ndarray:
        # A matrix product would round a column differently in different places.
        return (rng.random((len(values), 1)) * np.nan_to_num(values.clip(-LARGEST_VALUE, LARGEST_VALUE), nan=-1)).sum(
            axis=0
        )

    sample = training.pooled_sample(_ROWS_FOR_ORDER).astype(np.float64).clip(-LARGEST_VALUE, LARGEST_VALUE)
    sample -= np.fmin.reduce(sample)
    in_sample = keys(sample / np.fmax(np.fmax.reduce(sample), 1 / LARGEST_VALUE))
    # Columns that are rarely set may all be empty in the sample. Only those that are equal in every row go by name.
    _, kinds, counts = np.unique(in_sample, return_inverse=True, return_counts=True)
    in_all, read = np.zeros(rows.width), rows.host if rows.device == CPU else rows.stored
    if (tied := counts[kinds] > 1).any():
        in_all[tied] = training.ranks.total(sum(keys(as_array(read(chunk)[:, tied])) for chunk in rows.chunks()))
    names = np.array(training.schema.names or [""] * rows.width, str)
    return np.lexsort((names, in_all, in_sample))


def _encode(training: Training, keep_order: bool, every_value: bool) -> tuple[Encoding | None, Training, int]:
    """Returns the encoding if the rows need one, the encoded rows, and the number of indicators at the end of each."""
    schema = training.schema
    if not (schema.accepts.gaps or schema.categories):
        return None, training, 0
    if isinstance(training.rows, SparseRows):
        raise ValueError("missing='impute' needs dense rows, but X is sparse. Fill its gaps, or pass X.toarray().")
    order = np.arange(schema.channels) if keep_order or len(schema.row_shape) > 1 else order_by_contents(training)
    encoding = Encoding.learn(training, order, every_value)
    return encoding, encoding.encoded(training), encoding.width - len(encoding.numeric)


def _encoded_shape(schema: Schema, encoding: Encoding | None) -> tuple[int, ...]:
    return schema.row_shape if encoding is None else encoding.row_shape(schema.row_shape)
