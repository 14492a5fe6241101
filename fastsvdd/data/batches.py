"""Rows that come in batches, from a ``DataLoader`` or any other iterable, and the bounded sample that a fit keeps."""

import copy
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np

from fastsvdd.data.images import is_pillow_image
from fastsvdd.data.rows import ArrayRows, Survey, as_array, joined_rows, read_array
from fastsvdd.data.schema import Schema
from fastsvdd.data.training import Training, evenly_spread, require_room
from fastsvdd.runtime.distributed import Group
from fastsvdd.runtime.reporting import progress

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 1 << 17, 1 << 10, 1 << 24  # Of an even sample, and of the first piece.
_PART = 8  # A later piece is one part in so many of that, and so are at most the added rows of rare kinds.
_BINS = 512  # Of a column's histogram. Half of them lie on each side of its median.
_WIDTH = 1.3  # As a multiple of the range between the outer deciles. That makes 3.3 deviations of a Gaussian.
_BINS_PER_WIDTH = 8  # At a width from the median. Farther out the bins grow.
_VALLEY = 2  # A bin parts two kinds if it has so many times fewer rows than some bin on each side.
_FRUGAL = {"batch_size": _MOST_ROWS // _PART, "batch_readahead": 0, "fragment_readahead": 1, "use_threads": False}


def sample_rows(width: int) -> int:
    return min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_VALUES // max(1, width)))


def in_pieces(parts: Iterable[tuple[Any, Any]], size: int) -> Iterator[list[tuple[Any, Any]]]:
    """Cuts pairs of an owner and a batch into pieces, whose sizes do not depend on how the rows came.

    The first has ``size`` rows, since it shows what the columns are. The others are smaller.
    """
    piece, room = list[Any](), size
    for owner, batch in parts:
        while len(batch) > room:
            yield piece + [(owner, batch[:room])] * bool(room)
            piece, batch, room = [], batch[room:], size // _PART
        piece.append((owner, batch))
        room -= len(batch)
    yield piece


def gathered(X: Any, dimensions: int = 1, lazily: bool = False) -> Any:
    """An iterable of tables, or of arrays of at least so many ``dimensions``, as ``Batches``.

    An iterable of images becomes a list, and any other ``X`` is returned as it is. Unless it is read ``lazily``, the
    result can be read again.
    """
    is_arrows = type(X) is list and X and type(X[0]).__name__ == "RecordBatch"  # As Arrow's `to_batches` gives them.
    if (isinstance(X, Sequence | Mapping) and not is_arrows) or hasattr(X, "shape"):
        return X
    if hasattr(X, "collect_schema"):  # polars' lazy frame.
        return gathered(getattr(X, "collect_batches", X.collect)(), dimensions, lazily)
    if hasattr(X, "count_rows"):  # An Arrow dataset, which by default reads gigabytes ahead, or a scanner.
        X = X.to_batches(**_FRUGAL if hasattr(X, "scanner") else {})
    if not isinstance(X, Iterable):
        return X
    batches = Batches(X)
    if not batches.are_tables and (is_pillow_image(batches.first) or np.ndim(batches.first) < dimensions):
        return list(batches.items)
    batches.items = batches.items if lazily else list(batches.items)
    return batches


class Batches:
    """An iterable of batches. A ``DataLoader`` over a map-style dataset can be asked for the rows at any indices."""

    def __init__(self, X: Any) -> None:
        self.given, self.sampler, self._wanted = X, list[Any](), list[Any]()
        data = sys.modules.get("torch.utils.data")
        if data and getattr(X, "batch_sampler", None) is not None and not isinstance(X.dataset, data.IterableDataset):
            # The copy keeps the loader's workers and collate_fn. torch lets nobody assign a loader another sampler.
            self.given, self.sampler = copy.copy(X), [X.sampler] if X.batch_size else X.batch_sampler
            vars(self.given).update(batch_sampler=self._wanted, in_order=True, _iterator=None)
        self.indices = sorted(chain(*self.sampler))
        # A caller's collate_fn may reorder, add or drop rows.
        self._is_stacked = data is not None and getattr(X, "collate_fn", None) is data.default_collate
        self._size = getattr(X, "batch_size", None) or 128
        rest = self._read(self.indices, self._size)
        if (first := next(rest, None)) is None:
            raise ValueError("X gave no batches, so it has no rows. A generator can be read only once.")
        if self._is_stacked and isinstance(first, list):
            raise ValueError(
                "The loader's items are lists of single values, so its rows cannot be told from their labels. "
                "Let each item hold its row as one tensor or array."
            )
        # If an item gives several views, they are left out together once they are adjacent.
        if hasattr(first, "shape") and 0 < len(self.indices[: self._size]) < len(first):
            first = next(rest := self._read(self.indices, 1))
        self.are_tables = hasattr(first, "columns") or isinstance(first, Mapping)
        self.first = first
        self.items: Any = chain([first], rest)  # The first pass.
        if isinstance(first, Mapping) and any(map(np.isscalar, first.values())):  # Each dict is a row.
            self.items = _in_lists(self.items, _FEWEST_ROWS)

    def pieces(self, batches: Iterable[Any]) -> Iterator[np.ndarray]:
        """The rows of a pass over arrays. A vector is one row."""
        size = sample_rows(math.prod(np.atleast_2d(self.first).shape[1:]))
        for piece in filter(None, in_pieces(((None, np.atleast_2d(batch)) for batch in batches), size)):
            yield read_array(np.concatenate([batch for _, batch in piece])).host()

    def divided(self, rows: "Sampled", fitted: Training, held: Training) -> tuple[Training, Training, Iterator[Any]]:
        """The rows to fit and to hold out, which share no item, and one pass after another without the second kind.

        An item is known by its index in a loader's dataset, which augmentation does not change, or else by content.
        """
        indices = np.array(self.indices)
        keys = indices[rows.positions * len(indices) // rows.seen] if len(indices) else rows.fingerprints()
        unseen = set() if held is fitted else {*keys[held.positions]}
        barred = unseen | {*keys} - {*keys[fitted.positions]}

        def read(wanted: Iterable[int]) -> Iterator[np.ndarray]:
            values = None
            for values in self.pieces(self._read(wanted, self._size)):
                yield values if len(indices) else values[~np.isin(ArrayRows(values).fingerprints(), [*barred])]
            if values is None:  # It could be read only once after all, and its first pass serves again.
                yield fitted.rows.host()

        if unseen and len(indices) and not (self._is_stacked and len({*indices}) == len(indices)):
            fitted, held = (
                part.with_rows(ArrayRows(np.concatenate([*read(sorted(wanted))])))
                for part, wanted in ((fitted, {*keys} - barred), (held, unseen))
            )
        orders = (fitted.sampler.permutation([*chain(*self.sampler)]) for _ in count())
        later = (read(index for index in order if index not in barred) for order in orders)
        return fitted, held, chain([fitted.rows.host()], chain.from_iterable(later))

    def _read(self, indices: Iterable[int], size: int) -> Iterator[Any]:
        self._wanted[:] = _in_lists(map(int, indices), size)
        return map(_without_label, self.given)


def _in_lists(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: [*islice(items, size)], [])


def _without_label(batch: Any) -> Any:
    """The batch, or the first part of it that holds whole rows."""
    batch = next(_parts_with_rows(batch), batch)
    if hasattr(batch, "columns"):
        return batch
    return as_array(batch).copy() if hasattr(batch, "shape") else batch  # An iterable may fill one buffer again.


def _parts_with_rows(batch: Any) -> Iterator[Any]:
    if len(getattr(batch, "shape", ())) > 1:
        yield batch
    elif isinstance(batch, Mapping):  # Its order means nothing, but a label has no more dimensions than its row.
        parts = {name: part for name, each in batch.items() for part in islice(_parts_with_rows(each), 1)}
        most = max((len(part.shape) for part in parts.values()), default=0)
        names = [name for name, part in parts.items() if len(part.shape) == most]
        if names[1:] or (names and parts[names[0]].shape[1:] == (1,) and len(batch) > 1):  # One column may be labels.
            raise ValueError(
                f"It is unclear which of {list(batch)} holds the rows. Give only the rows, or (rows, labels)."
            )
        yield from map(parts.get, names)
    for part in batch if isinstance(batch, tuple | list) else ():
        yield from _parts_with_rows(part)


@dataclass(eq=False)
class Sampled(ArrayRows):
    """The rows that a ``Reservoir`` has kept, in their order."""

    seen: int
    digest: int  # Of all those.
    values: np.ndarray
    positions: np.ndarray  # Among all that it has `seen`.
    tags: np.ndarray
    is_extra: np.ndarray  # True for a row that is only there because its kind is rare.
    batches: Batches | None = None  # Of arrays, if the rows came from those.

    def __post_init__(self) -> None:
        super().__init__(self.values)

    def survey(self) -> Survey:
        return Survey(True, self.digest)


@dataclass
class Reservoir:
    """Takes rows a piece at a time. Of many, it keeps an even sample, and more of each rare kind.

    Each row has a draw between 0 and 1 that depends only on its position, and the sample is the lowest draws. Among
    the n rows of a kind, n × the draw is about the row's rank. So the lowest such ranks top all kinds up alike.
    """

    least: float = math.inf  # The rows that the even sample must have, however wide they are.
    half_life: float = math.inf  # A row's chance halves with every so many rows that follow it.
    keeps_rare: bool = False
    verbose: bool | None = False

    def fill(
        self, schema: Schema, pieces: Iterable[tuple[Schema, np.ndarray, Any]], ranks: Group, expected: int = 0
    ) -> tuple[Schema, Any]:
        """Each piece has the schema so far, rows, and None or a tag for each row. Every rank must call it."""
        parts: list[Any] = []  # Each holds rows, their positions, their tags, and which of them are extra.
        seen, digest, kinds, width = 0, 0, _Kinds(), math.prod(schema.row_shape)
        size = max(sample_rows(width), self.least)

        def thinned(parts: list[Any], most_seen: int) -> Iterator[list[Any]]:
            """What stays of each part."""
            most, by_part = int(size) // _PART, []
            for values, positions, *_ in parts:
                chances = size / min(most_seen, 2 * self.half_life) * np.exp2((positions - seen) / self.half_life)
                draws = evenly_spread(positions)
                ranks_in_kind = draws * (kinds.sizes(schema, values, positions) if self.keeps_rare else np.inf)
                by_part.append(np.where(draws < chances, 0, ranks_in_kind))
            places = np.concatenate(by_part)
            limit = np.sort(places[places > 0])[most:].min(initial=most)
            for own in by_part:
                yield [each[own < limit] for each in (*parts.pop(0)[:3], own > 0)]

        with progress("reading", expected or None, self.verbose if pieces else False) as advance:
            for schema, values, tags in pieces:
                if size == math.inf:
                    require_room(schema.owner, max(expected, seen), width)
                digest += schema.checked_digest(ArrayRows(values), seen)
                positions, seen = seen + np.arange(len(values)), seen + len(values)
                part = [values, positions, positions if tags is None else tags, positions < 0]
                parts += thinned([part], seen) if kinds.counted else [part]
                if seen > 2 * size and sum(len(part[0]) for part in parts) > size + 2 * size // _PART:
                    parts = list(thinned(parts, seen))
                advance(len(values))
        most_seen = max(ranks.gather(seen))  # All ranks keep the same share of their rows.
        kept: Any = map(joined_rows, zip(*thinned(parts, most_seen) if most_seen > 2 * size else parts, strict=True))
        return schema, Sampled(seen, digest % 2**64, *kept) if parts or seen else None


class _Kinds:
    """Counts each column's values in bins. Each of its categories is a kind, and so is each hill between two valleys.

    A tail has no valley before it, so it is no kind of its own. A row's distance from the middle counts as one more
    column, which sets apart the rows that differ a little in many.
    """

    counted = 0  # The rows before this position.
    _counts: Any = 0

    def sizes(self, schema: Schema, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """For each row, how many of its kind there have been. One odd number is only a bad cell: a kind takes two."""
        values = rows if rows.ndim == 2 else rows.mean(axis=tuple(range(2, rows.ndim)))
        if not self.counted:
            ordered = np.sort(values[::_PART], axis=0)  # NaN comes last.
            places = np.outer((0.1, 0.5, 0.9), (ordered == ordered).sum(axis=0)).astype(int)
            low, self._middle, high = np.nan_to_num(np.take_along_axis(ordered, places, axis=0))
            self._width = np.where(high > low, _WIDTH * (high - low), 1)
        chunks = ArrayRows(values).chunks(sample_rows(values.shape[1]) // 32)  # Each value takes some tens of bytes.
        parts = (self._sizes([*schema.categories], values[each], positions[each]) for each in chunks)
        return np.concatenate([[], *parts])

    def _sizes(self, categorical: list[int], values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scaled = ((values - self._middle) / self._width).astype(np.float32)
        near = scaled.clip(-1, 1)  # All these share a bin: a switch's rare position makes no kind.
        distance = np.fmin(np.abs(near), 1).sum(axis=1)  # No one cell moves it by more than a bin.
        bins = np.column_stack([np.arcsinh(scaled - near) * _BINS_PER_WIDTH + (_BINS + 1) / 2, distance])
        bins[:, categorical] = values[:, categorical] * 2 % _BINS  # Every other bin stays empty.
        firsts = _BINS * np.arange(bins.shape[1])
        cells = np.fmin(bins.clip(0), _BINS - 1).astype(int) + firsts  # The last bin takes the gaps.
        self._counts += np.bincount(cells[positions >= self.counted].ravel(), minlength=firsts[-1] + _BINS)
        self.counted, counts = max(self.counted, positions[-1] + 1), self._counts.reshape(-1, _BINS)

        hills = np.minimum(np.maximum.accumulate(counts, 1), np.maximum.accumulate(counts[:, ::-1], 1)[:, ::-1])
        begins = (_VALLEY * counts < hills) & (counts <= np.minimum(np.roll(counts, 1, 1), np.roll(counts, -1, 1)))
        begins[:, 0] = True
        kind_of = begins.cumsum()
        sizes = np.bincount(kind_of, self._counts).astype(np.float32)[kind_of][cells]
        return np.minimum(sizes[:, [*categorical, -1]].min(axis=1), np.partition(sizes, 1)[:, 1])
