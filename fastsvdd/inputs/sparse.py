"""SciPy's sparse matrices as rows."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastsvdd.inputs.rows import ALL, CHUNK_VALUES, Rows, Selection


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

    def host(self, selection: Selection = ALL) -> np.ndarray:
        return self.matrix[selection].toarray()

    def stored(self, selection: Selection = ALL) -> Any:
        return self.matrix[selection]

    def chunks(self, size: int | None = None) -> Iterator[slice]:
        """By default, chunks of a few megabytes as they are stored, which may be far more when they are dense."""
        return super().chunks(size or max(1, CHUNK_VALUES * len(self) // max(1, self.matrix.nnz)))

    def subset(self, index: np.ndarray) -> Rows:
        return SparseRows(self.matrix[index])


def is_sparse(X: Any) -> bool:
    """SciPy is slow to import, and whoever has a sparse matrix has imported it."""
    return type(X) is not np.ndarray and "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))
