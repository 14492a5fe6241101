"""Rows that come in batches: from a ``DataLoader``, an Arrow dataset or any other iterable."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from fastsvdd.data.image_files import is_pillow_image
from fastsvdd.data.rows import ArrayRows, as_array, read_array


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
    return batches if is_pillow_image(first) or np.ndim(first) < dimensions else BatchRows(batches, source)


class BatchRows(ArrayRows):
    """One pass over batches of arrays. A loader's rows are in the order of its dataset."""

    def __init__(self, batches: list[Any], source: "_Source") -> None:
        super().__init__(read_array(np.concatenate(batches)).host())
        self.source = source

    def epochs(self, fitted: np.ndarray) -> Iterator[np.ndarray]:
        """The rows at these positions, and then those of one later pass after another, less the rows that are held out.

        Those are known by their index in a loader's dataset, which augmentation does not change, or else by content.
        """
        source, values = self.source, self.values[fitted]
        by_index = len(source.indices) == len(self)  # Unless its collate_fn drops or adds rows.
        keys = np.array(source.indices) if by_index else self.fingerprints()
        held = {*keys} - {*keys[fitted]}
        while True:
            yield values
            # An iterable that gives nothing more could be read only once after all, and its first pass serves again.
            if batches := source.read(index for index in chain(*source.sampler) if index not in held):
                rows = BatchRows(batches, source)
                values = rows.values if by_index else rows.values[~np.isin(rows.fingerprints(), [*held])]


class _Source:
    """An iterable of batches. A ``DataLoader`` over a map-style dataset can be asked for the rows at any indices."""

    def __init__(self, X: Any) -> None:
        self.batches, self.sampler, self._wanted = X, list[Any](), list[int]()
        data = sys.modules.get("torch.utils.data")
        if data and getattr(X, "batch_sampler", None) is not None and not isinstance(X.dataset, data.IterableDataset):
            # The copy keeps the loader's workers and collate_fn. torch lets nobody assign a loader another sampler.
            self.batches, self.sampler = copy.copy(X), X.batch_sampler
            wanted = data.BatchSampler(self._wanted, X.batch_size or 128, drop_last=False)
            vars(self.batches).update(batch_sampler=wanted, in_order=True, _iterator=None)
        self.indices = sorted({*chain(*self.sampler)})

    def read(self, indices: Iterable[int]) -> list[Any]:
        self._wanted[:] = indices
        return list(map(_without_label, self.batches))


def _without_label(batch: Any) -> Any:
    """Of a tuple, a list or a dict, the first part that holds whole rows."""
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else ()
    batch = next((part for part in parts if len(getattr(part, "shape", ())) > 1), batch)
    if hasattr(batch, "columns"):
        return sys.modules["pyarrow"].table(batch) if type(batch).__name__ == "RecordBatch" else batch
    return as_array(batch).copy() if hasattr(batch, "shape") else batch  # An iterable may fill one buffer again.
