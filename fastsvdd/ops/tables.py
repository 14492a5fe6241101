"""Quick passes over a table's values."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsvdd.ops import native

LARGEST_SCALED: float = native.module.largest_scaled
LARGEST_EXCESS: float = native.module.largest_excess

TableScaler: Any = native.module.TableScaler  # csrc/cpu/table_scaler.h describes it.
standardise: Callable[..., np.ndarray] = native.module.standardise  # (rows − mean) × inverse_scale, in float64.
all_finite: Callable[[np.ndarray], bool] = native.module.all_finite  # For contiguous float32 or float64 values.
# From rows and their shares, which sum to 1, to the mean row and each row's squared distance from it.
moments: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] = native.module.moments
# From rows, a row and a number, to the CSR parts of the rows less that row. None if they have more entries than that.
differences: Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, ...] | None] = native.module.differences


def fingerprints(rows: Any) -> Any:
    """A 64-bit hash of each row of a contiguous array, a tensor or a CSR matrix. Equal rows have equal hashes.

    Each value's float64 bits are folded in half, multiplied by a random odd number for its column, and summed. A
    tensor's hashes stay on its device.
    """
    if isinstance(rows, np.ndarray):
        matrix = rows.reshape(len(rows), -1)
        return native.module.fingerprints(matrix, _column_multipliers(matrix.shape[1]))
    if isinstance(rows, Tensor):
        bits = (rows.flatten(1).double() + 0.0).view(torch.int64)  # Adding zero turns −0 into 0.
        multipliers = torch.from_numpy(_column_multipliers(bits.shape[1])).to(rows.device)
        return (_folded(bits) * multipliers).sum(1)
    terms = _folded((rows.data.astype(np.float64) + 0.0).view(np.int64)) * _multipliers(rows.indices)
    return np.diff(np.concatenate([[0], terms.cumsum()])[rows.indptr])


def digest(rows: Any) -> int:
    """A sum of the rows' hashes, of which the lowest 64 bits count. It is the same in float32 as in float64."""
    if isinstance(rows, np.ndarray):
        matrix = rows.reshape(len(rows), -1)
        return int(native.module.digest(matrix, _column_multipliers(matrix.shape[1])))
    with np.errstate(over="ignore"):
        prints = fingerprints(rows.float() if isinstance(rows, Tensor) else rows.astype(np.float32))
    # Without the shift, tables whose columns hold the same values in any order would have the same sum.
    return int((prints ^ (prints >> 29)).sum())


def fingerprint_terms(matrix: np.ndarray) -> np.ndarray:
    """Each value's term in its row's fingerprint."""
    return _folded((matrix.astype(np.float64) + 0.0).view(np.int64)) * _column_multipliers(matrix.shape[1])


def _folded(bits: Any) -> Any:
    """Round numbers differ only in their high bits, which a product would push out of the word."""
    return bits ^ (bits >> 32)


@lru_cache(16)
def _column_multipliers(columns: int) -> np.ndarray:
    return _multipliers(np.arange(columns))


def _multipliers(columns: np.ndarray) -> np.ndarray:
    mixed = columns.astype(np.int64) + 1
    for _ in range(3):
        mixed = _folded(mixed * 0x2545F4914F6CDD1D)  # Any odd number with mixed bits does.
    return mixed | 1
