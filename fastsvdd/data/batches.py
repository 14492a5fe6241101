"""Rows that come in batches: from a ``DataLoader``, an Arrow dataset or any other iterable."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import numpy as np

from fastsvdd.data.image_files import is_pillow_image
from fastsvdd.data.rows import ArrayRows, as_array, read_array

if TYPE_CHECKING:
    from fastsvdd.data.training import Training


class Frames(list[Any]):
    """The parts of one table."""


def gathered(X: Any, dimensions: int = 2) -> Any:
    """Reads an iterable once. Any other ``X`` is returned as it is.

    Tables become ``Frames``, and arrays of at least so many ``dimensions`` become ``BatchRows``. Other items are single
    rows or images, and become a list.
    """
    if isinstance(X, Sequence | Mapping) or hasattr(X, "shape"):
        return X
    if hasattr(X, "collect_schema"):  # polars' lazy frame.
        return X.collect()
    if not isinstance(X, Iterable):
        return X.to_table() if hasattr(X, "to_batches") else X  # An Arrow dataset or scanner.
    source = _Source(X)
    if not (batches := source.read(source.indices)):
        raise ValueError("X gave no batches, so it has no rows. A generator can be read only once.")
    if hasattr(first := batches[0], "columns") or isinstance(first, Mapping):
        return Frames(batches)
    if is_pillow_image(first) or np.ndim(first) < dimensions:
        return batches
    if 0 < len(source.indices) < sum(map(len, batches)):  # An item's views are left out together if they are adjacent.
        batches = source.read(source.indices, one_by_one=True)
    return BatchRows(batches, source)


class BatchRows(ArrayRows):
    """One pass over batches of arrays. A loader's rows are in the order of its dataset."""

    def __init__(self, batches: list[Any], source: "_Source") -> None:
        super().__init__(read_array(joined := np.concatenate(batches)).host())
        self.source, self.dtype = source, joined.dtype

    def divided(self, fitted: "Training", held: "Training") -> tuple["Training", "Training", Iterator[np.ndarray]]:
        """The rows to fit and to hold out, which share no item, and one pass after another without the second kind.

        An item is known by its index in a loader's dataset, which augmentation does not change, or else by content.
        """
        source, indices = self.source, np.array(self.source.indices)
        keys = indices[np.arange(len(self)) * len(indices) // len(self)] if len(indices) else self.fingerprints()
        unseen = set() if held is fitted else {*keys[held.positions]}
        barred = unseen | {*keys} - {*keys[fitted.positions]}

        def read(wanted: Iterable[int]) -> np.ndarray:
            # An iterable that gives nothing more could be read only once after all, and its first pass serves again.
            if not (batches := source.read(wanted)):
                return fitted.rows.host()
            rows = BatchRows(batches, source)
            return rows.values if len(indices) else rows.values[~np.isin(rows.fingerprints(), [*barred])]

        if unseen and len(indices) and not source.gives_each_item_once:
            fitted = fitted.with_rows(ArrayRows(read(index for index in source.indices if index not in barred)))
            held = held.with_rows(ArrayRows(read(sorted(map(int, unseen)))))
        later = (read(index for index in chain(*source.sampler) if index not in barred) for _ in count())
        return fitted, held, chain([fitted.rows.host()], later)


class _Source:
    """An iterable of batches. A ``DataLoader`` over a map-style dataset can be asked for the rows at any indices."""

    def __init__(self, X: Any) -> None:
        self.batches, self.sampler, self._wanted = X, list[Any](), list[Any]()
        data = sys.modules.get("torch.utils.data")
        if data and getattr(X, "batch_sampler", None) is not None and not isinstance(X.dataset, data.IterableDataset):
            # The copy keeps the loader's workers and collate_fn. torch lets nobody assign a loader another sampler.
            self.batches, self.sampler = copy.copy(X), [X.sampler] if X.batch_size else X.batch_sampler
            vars(self.batches).update(batch_sampler=self._wanted, in_order=True, _iterator=None)
        self.indices = sorted(chain(*self.sampler))
        # A caller's collate_fn may reorder, add or drop rows.
        self._is_stacked = data is not None and getattr(X, "collate_fn", None) is data.default_collate
        self.gives_each_item_once = self._is_stacked and len({*self.indices}) == len(self.indices)

    def read(self, indices: Iterable[int], one_by_one: bool = False) -> list[Any]:
        indices, size = list(indices), 1 if one_by_one else getattr(self.batches, "batch_size", None) or 128
        self._wanted[:] = (indices[start : start + size] for start in range(0, len(indices), size))
        batches = list(map(_without_label, self.batches))
        if self._is_stacked and any(isinstance(batch, list) for batch in batches):
            raise ValueError(
                "The loader's items are lists of single values, so its rows cannot be told from their labels. "
                "Let each item hold its row as one tensor or array."
            )
        return batches


def _without_label(batch: Any) -> Any:
    """The batch, or the first part of it that holds whole rows."""
    batch = next(_parts_with_rows(batch), batch)
    if hasattr(batch, "columns"):
        return sys.modules["pyarrow"].table(batch) if type(batch).__name__ == "RecordBatch" else batch
    return as_array(batch).copy() if hasattr(batch, "shape") else batch  # An iterable may fill one buffer again.


def _parts_with_rows(batch: Any) -> Iterator[Any]:
    if len(getattr(batch, "shape", ())) > 1:
        yield batch
    for part in batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else ():
        yield from _parts_with_rows(part)
