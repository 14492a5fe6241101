"""Numeric rows that are read a piece at a time, wherever they are kept."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastsvdd.runtime.array_ops import CHUNK_VALUES, all_finite, digest, fingerprints
from fastsvdd.runtime.native import CPU, is_tensor, loaded_torch

if TYPE_CHECKING:
    from torch import Tensor

Selection = slice | np.ndarray
ALL = slice(None)
FEW = 20  # Fewer values than this show no pattern.
NEARLY_ALL = 0.9  # What holds for this share of the cases is the rule, and the others are exceptions.
DATELESS = np.datetime64("1900-01-01")  # Times of day are read as those of this day.
_FRAMES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch"))
_BRIGHTEST = 255


class Survey(NamedTuple):
    finite: bool
    digest: int  # The sum of the rows' hashes modulo 2⁶⁴, so neither their order nor their batches change it.


class Rows:
    """Rows that can be read in any order. What is read may be the caller's own memory: never write to it."""

    shape: tuple[int, ...]
    device: str = CPU
    in_memory = True  # False if the rows may be more than memory holds, so that nothing keeps a copy of them.
    dtype: Any = None  # NumPy's or torch's, of an array, a tensor or a dataset before it is read as floats.

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape[1:])

    def take(self, selection: Selection) -> Any:
        """The selected rows in any real dtype: an array, or a tensor if they are on a GPU. A subclass supplies it."""
        raise NotImplementedError

    def host(self, selection: Selection = ALL) -> np.ndarray:
        """The selected rows as a C-contiguous float32 or float64 array."""
        return as_floats(self.take(selection)) if self.device == CPU else self.tensor(selection, CPU).numpy()

    def tensor(self, selection: Selection, device: str) -> Tensor:
        """The selected rows as a contiguous float32 or float64 tensor."""
        if not is_tensor(values := self.take(selection)):  # Bytes cross to a GPU as they are, to save time.
            values = np.ascontiguousarray(values) if values.dtype == np.uint8 else as_floats(values)
        return as_float_tensor(as_tensor(values).to(device))

    def stored(self, selection: Selection = ALL) -> Any:
        """The selected rows where they are: an array, a tensor on its GPU, or a sparse matrix."""
        return self.host(selection) if self.device == CPU else self.tensor(selection, self.device)

    def fingerprints(self) -> Any:
        """A hash of each row, as a tensor if the rows are on a GPU. Equal rows have equal hashes."""
        parts = [fingerprints(self.stored(chunk)) for chunk in self.chunks()] or [np.empty(0, np.int64)]
        return library_of(parts[0]).concatenate(parts)

    def survey(self) -> Survey:
        """Reads every value once."""
        finite, total = True, 0
        for chunk in self.chunks():
            values = self.stored(chunk)
            finite, total = finite and is_finite(values), total + digest(values)
        return Survey(finite, total % 2**64)

    def chunks(self, size: int | None = None) -> Iterator[slice]:
        """Slices of ``size`` rows, or of a few megabytes, that cover all rows in order."""
        size = size or max(1, CHUNK_VALUES // self.width)
        count = len(self)
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def subset(self, index: np.ndarray) -> Rows:
        """Some of the rows, without copying them."""
        return SubsetRows(self, index)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The sorted indices of ``count`` random rows, or of all rows if there are no more."""
        if count >= len(self):
            return np.arange(len(self))
        return np.sort(rng.choice(len(self), count, replace=False, shuffle=False))


class ArrayRows(Rows):
    """An array or a memory map of any real dtype and layout, or a tensor on the GPU that is called ``device``."""

    origin: tuple[list[Any], list[int]] | None = None  # A table's own columns, and the one behind each of these.

    def __init__(self, values: Any, in_memory: bool = True, device: str = CPU) -> None:
        self.values, self.in_memory, self.device = values, in_memory, device
        self.shape, self.dtype = tuple(values.shape), values.dtype

    def take(self, selection: Selection) -> Any:
        return self.values[selection]


class DatasetRows(Rows):
    """A map-style torch dataset. Of an item that is a tuple, such as (row, label), the first part is the row."""

    in_memory = False

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        length = len(dataset)
        self.shape = (length, *self._item(0).shape) if length else (0, 0)
        if length:
            self.dtype = self._item(0).dtype
            refuse_grey_bytes(self.dtype == np.uint8, self.shape)

    def _item(self, index: int) -> np.ndarray:
        item = self._dataset[index]
        if isinstance(item, tuple | list) and np.ndim(item[0]):
            item = item[0]
        return as_array(item)

    def take(self, selection: Selection) -> np.ndarray:
        indices = range(len(self))[selection] if isinstance(selection, slice) else selection.tolist()
        items = [self._item(index) for index in indices]
        for index, item in zip(indices, items, strict=True):
            if item.shape != self.shape[1:]:
                raise ValueError(
                    f"Item {index} of the Dataset has shape {item.shape}, but item 0 has {self.shape[1:]}."
                )
        return np.stack(items) if items else np.empty((0, *self.shape[1:]))


class SubsetRows(Rows):
    def __init__(self, rows: Rows, index: np.ndarray) -> None:
        self._rows = rows
        self._index = index
        self.shape = (len(index), *rows.shape[1:])
        self.device, self.in_memory = rows.device, rows.in_memory

    def take(self, selection: Selection) -> Any:
        return self._rows.take(self._index[selection])


def as_floats(values: np.ndarray) -> np.ndarray:
    """A contiguous array: float32 if it was that or narrower, and otherwise float64. 8-bit images become 0 to 1."""
    if values.ndim == 4 and values.dtype == np.uint8:
        return np.divide(values, _BRIGHTEST, dtype=np.float32, order="C")
    return np.ascontiguousarray(values, np.float32 if values.dtype.char in "ef" else np.float64)


def as_float_tensor(values: Tensor) -> Tensor:
    """``as_floats`` for a tensor, on its own device."""
    import torch

    if values.dim() == 4 and values.dtype == torch.uint8:
        return values.to(torch.float32, memory_format=torch.contiguous_format).div_(_BRIGHTEST)
    single = values.is_floating_point() and values.dtype != torch.float64
    return values.to(torch.float32 if single else torch.float64).contiguous()


def library_of(values: Any) -> Any:
    """torch for a tensor, and otherwise NumPy, for the functions that both have."""
    return loaded_torch() if is_tensor(values) else np


def is_finite(values: Any) -> bool:
    """Whether what ``Rows.stored`` returned holds neither NaN nor infinity."""
    if isinstance(values, np.ndarray):
        return all_finite(values)
    return bool(values.isfinite().all()) if is_tensor(values) else all_finite(values.data)


def refuse_grey_bytes(eight_bit: bool, shape: tuple[int, ...]) -> None:
    if eight_bit and len(shape) == 3:
        raise ValueError(
            f"X has shape {tuple(shape)}, and three dimensions mean sequences (N×T×C), but it holds 8-bit values. "
            "Grey images need a channel axis: X[:, None]. If these are sequences, convert them to floats."
        )


def channel_axis(dimensions: int) -> int:
    """Where a batch has its columns or channels: N×C, N×T×C or N×C×H×W."""
    return 2 if dimensions == 3 else 1


def as_table(values: Any) -> Any:
    """A batch with a column for each channel, and a row for each of its rows, time steps or pixels."""
    axis = channel_axis(values.ndim)
    return values if values.ndim == 2 else library_of(values).moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def from_table(table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The way back from ``as_table`` of a batch of that shape. The number of channels may have changed."""
    axis = channel_axis(len(shape))
    batch = table.reshape(*shape[:axis], *shape[axis + 1 :], table.shape[1])
    return np.ascontiguousarray(np.moveaxis(batch, -1, axis))


def as_tensor(values: np.ndarray | Tensor) -> Tensor:
    """A tensor over an array's memory, or over a copy if it is read-only, which torch cannot express."""
    import torch

    return torch.from_numpy(np.require(values, requirements="W")) if isinstance(values, np.ndarray) else values


def as_array(values: Any) -> np.ndarray:
    """``np.asarray``, also for a tensor on any device and of any dtype."""
    if not is_tensor(values):
        return np.asarray(values)
    return (values.float() if values.dtype == loaded_torch().bfloat16 else values).numpy(force=True)


def is_dataset(X: Any) -> bool:
    return (torch := loaded_torch()) and isinstance(X, torch.utils.data.Dataset)


class SparseRows(Rows):
    """``matrix`` is a float64 CSR matrix without repeated entries. ``host`` makes a part of it dense."""

    def __init__(self, matrix: Any) -> None:
        from scipy import sparse

        if matrix.ndim != 2 or matrix.dtype.kind == "c":
            raise ValueError(f"A sparse X must be a real matrix, but is {matrix.dtype} with shape {matrix.shape}.")
        self.matrix = sparse.csr_matrix(matrix, dtype=np.float64, copy=True)
        self.matrix.check_format()
        self.matrix.sum_duplicates()
        self.shape = matrix.shape

    def take(self, selection: Selection) -> np.ndarray:
        return self.matrix[selection].toarray()

    def stored(self, selection: Selection = ALL) -> Any:
        return self.matrix[selection]

    def chunks(self, size: int | None = None) -> Iterator[slice]:
        """By default, chunks of a few megabytes as they are stored, which may be far more when they are dense."""
        return super().chunks(size or max(1, CHUNK_VALUES * len(self) // max(1, self.matrix.nnz)))

    def subset(self, index: np.ndarray) -> Rows:
        return SparseRows(self.matrix[index])


def is_frame(X: Any) -> bool:
    """Whoever has a frame has imported its library."""
    for library, name in _FRAMES:  # noqa: SIM110  A generator would add a tenth to the time of one row.
        if isinstance(X, getattr(sys.modules.get(library), name, ())):
            return True
    return False


def is_sparse(X: Any) -> bool:
    """SciPy is slow to import, and whoever has a sparse matrix has imported it."""
    return type(X) is not np.ndarray and "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))


def read_array(X: Any) -> Rows:
    """Rows over ``X``, which is copied only if it is not yet numeric."""
    if type(X) is np.ndarray and X.dtype.kind == "f":  # The usual case.
        return ArrayRows(X)
    if isinstance(X, Rows):
        return X
    if is_tensor(X):
        torch = loaded_torch()
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise RuntimeError("A graph would hold a detector's scores as constants. Call detector.to_torch() there.")
        if X.is_complex() or X.layout != torch.strided:
            raise TypeError(f"X must be a dense tensor of real numbers, but is {X.dtype} with layout {X.layout}.")
        if X.is_cuda:
            refuse_grey_bytes(X.dtype == torch.uint8, X.shape)
            return ArrayRows(X.detach(), device=str(X.device))
        X = as_array(X)
    elif is_dataset(X):
        return DatasetRows(X)
    elif is_sparse(X):
        return SparseRows(X)
    elif isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)

    if isinstance(X, np.ndarray):
        if X.dtype.kind in "fiub":
            refuse_grey_bytes(X.ndim == 3 and X.dtype == np.uint8, X.shape)
            return ArrayRows(np.asarray(X), not isinstance(X, np.memmap))
        if X.dtype.kind in "mM":
            raise TypeError(f"X holds dates or durations ({X.dtype}). Turn them into numbers, such as the hour of day.")
    elif type(X) is list and X and is_frame(X[0]) and len({*map(len, X)}) > 1:
        raise ValueError(
            "A list of tables stands for sequences, which must have one length. For batches, pass iter(X)."
        )
    from sklearn.utils import check_array  # Only here, because importing it takes most of a second.

    checks = {"ensure_all_finite": False, "ensure_2d": False, "ensure_min_samples": 0, "ensure_min_features": 0}
    return ArrayRows(check_array(X, dtype=np.float64, allow_nd=True, input_name="X", **checks))


class Times(NamedTuple):
    """The times of a log's rows. An empty cell has NaN, or once ``filled`` the time of the row before it."""

    ticks: np.ndarray  # Microseconds, or the column's own numbers if they are no dates.
    local: np.ndarray | None  # What a clock on the wall showed. Plain numbers have none.
    is_naive: bool  # Whether the ticks are such local times, which jump with summer time.
    shown: Any  # The Arrow array, or for a lone row the list, from which incidents report them.

    def take(self, rows: np.ndarray) -> Times:
        local = None if self.local is None else self.local[rows]
        return Times(self.ticks[rows], local, self.is_naive, self.shown.take(rows))

    def filled(self) -> Times:
        if not np.count_nonzero(is_empty := np.isnan(self.ticks)):
            return self
        return self.take(np.maximum.accumulate(np.where(is_empty, 0, np.arange(len(is_empty)))))

    def at(self, row: int) -> Any:
        return self.shown[row] if type(self.shown) is list else self.shown[row].as_py()


class Log(NamedTuple):
    """One run of a series, in the order of its rows."""

    values: np.ndarray  # In float64, with a column for each channel.
    times: Times | None = None
    machines: Sequence[Any] = (None,)  # As the log names them.
    machine_of: np.ndarray | None = None  # Each row's position among those. None if there is only one.
    # Of a long table: for each of its rows, the position of the last one with the same time and machine. Each such
    # group is one row of the other fields.
    group_ends: np.ndarray | None = None

    @property
    def rows_in_table(self) -> int:
        return len(self.values if self.group_ends is None else self.group_ends)


def joined_rows(parts: Sequence[np.ndarray]) -> np.ndarray:
    """A lone part is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
