"""What the GPU's tiled operators share: how rows are passed to them, and a quicker route for wide rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastsvdd.ops import pointers

# A matrix product takes half the arithmetic of differences, but its result passes through memory. By counting
# operations and bytes, that pays from about this many columns.
_FEWEST_COLUMNS = 65
_ENTRIES_AT_ONCE = 1 << 26  # 256 MB of products.
_ALIGNMENT = 4  # cuBLAS's quickest kernels need rows of a multiple of 16 bytes.


def pair_fields(queries: Tensor, support: Tensor, given: Tensor | None = None) -> tuple[Any, ...]:
    """The native calls' first argument. ``given`` holds −‖x − y‖² for each pair. The caller keeps all three alive."""
    dtype, device, columns = support.dtype, support.device, support.shape[1]
    matrices = [
        (pointers.address(rows, "rows", dtype, (len(rows), columns), device), *rows.shape)
        for rows in (queries, support)
    ]
    return (
        pointers.DTYPES[dtype],
        *matrices,
        pointers.address(given, "given", dtype, (len(queries), len(support)), device),
    )


def exclusion_fields(excluded: Tensor | None, queries: Tensor) -> tuple[int, int, int]:
    """The native form of each query's pairs (begin, end) of rows to leave out."""
    shape = len(queries), 0 if excluded is None else excluded.shape[1] // 2 * 2
    return pointers.address(excluded, "excluded", torch.int64, shape, queries.device), *shape


def middle_row(rows: Tensor) -> Tensor:
    """The median of a sample, which a wild row cannot draw away from the others."""
    sample = rows[:: 1 + len(rows) // 64]
    return sample.sort(0).values[len(sample) // 2]  # On CUDA, `median` has no deterministic algorithm.


class Products:
    """Gives −‖x − y‖² = 2⟨x, y⟩ − ‖x‖² − ‖y‖² from one matrix product through torch.

    That form cancels far from the support's middle, so a caller takes the queries that it cannot trust through the
    tiles again.
    """

    def __init__(self, support: Tensor) -> None:
        self._middle = middle_row(support)
        centred, squares = self._centred(support)
        self._factor = self._joined(
            torch.where(squares.isfinite(), 2 * centred, 0), -torch.ones_like(squares), -squares
        )

    @staticmethod
    def suit(support: Tensor) -> bool:
        """Whether products are quicker here, and are now allowed."""
        return (
            support.dtype == torch.float32
            and support.shape[1] >= _FEWEST_COLUMNS
            and len(support) > 0
            and torch.backends.cuda.matmul.fp32_precision != "tf32"
            # Counting the queries to take again waits for the device, which a graph cannot do.
            and not (support.is_cuda and torch.cuda.is_current_stream_capturing())
        )

    def chunks(self, queries: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each run of queries: its place, its matrix of −‖x − y‖², and its squared distances from the middle."""
        size = max(1, _ENTRIES_AT_ONCE // max(self._factor.shape))
        matrix = queries.new_empty(min(size, len(queries)), len(self._factor))
        for start in range(0, len(queries), size):
            centred, squares = self._centred(queries[start : start + size])
            joined = self._joined(centred, squares, torch.ones_like(squares))
            # Autocast leaves a call with `out` alone.
            yield slice(start, start + size), torch.mm(joined, self._factor.T, out=matrix[: len(joined)]), squares[:, 0]

    def _centred(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        centred = rows - self._middle
        return centred, centred.square().sum(1, keepdim=True)

    @staticmethod
    def _joined(*parts: Tensor) -> Tensor:
        joined = torch.cat(parts, dim=1)
        return functional.pad(joined, (0, -joined.shape[1] % _ALIGNMENT))
