"""SciPy's sparse matrices as rows."""

from typing import Any

import numpy as np
from scipy import sparse

from fastsvdd.inputs.rows import ALL, Rows, Selection


class SparseRows(Rows):
    """``matrix`` is a float64 CSR matrix without repeated entries. ``host`` makes a part of it dense."""

    def __init__(self, matrix: Any) -> None:
        if matrix.ndim != 2 or matrix.dtype.kind == "c":
            raise ValueError(f"A sparse X must be a real matrix, but is {matrix.dtype} with shape {matrix.shape}.")
        self.matrix = sparse.csr_matrix(matrix, dtype=np.float64, copy=True)
        self.matrix.check_format()
        self.matrix.sum_duplicates()
        self.shape = matrix.shape

    def host(self, selection: Selection = ALL) -> np.ndarray:
        return self.matrix[selection].toarray()

    def is_surely_finite(self) -> bool:
        return bool(np.isfinite(self.matrix.data).all())
