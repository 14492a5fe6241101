"""Turns arrays, tensors, datasets, sparse matrices and lists into rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastsvdd.inputs.rows import ArrayRows, DatasetRows, DeviceRows, Rows, refuse_grey_bytes, tensor_to_host
from fastsvdd.inputs.sparse import SparseRows, is_sparse


def read_array(X: Any) -> Rows:
    """Rows over ``X``, which is copied only if it is not yet numeric."""
    if type(X) is np.ndarray and X.dtype.kind == "f":  # The usual case.
        return ArrayRows(X)
    if isinstance(X, Rows):
        return X
    if isinstance(X, Tensor):
        if X.is_complex() or X.layout != torch.strided:
            raise TypeError(f"X must be a dense tensor of real numbers, but is {X.dtype} with layout {X.layout}.")
        if X.is_cuda:
            refuse_grey_bytes(X.dtype == torch.uint8, X.shape)
            return DeviceRows(X.detach())
        X = tensor_to_host(X)
    elif isinstance(X, Dataset):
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
    from sklearn.utils import check_array  # Only here, because importing it takes most of a second.

    checks = {"ensure_all_finite": False, "ensure_2d": False, "ensure_min_samples": 0, "ensure_min_features": 0}
    return ArrayRows(check_array(X, dtype=np.float64, allow_nd=True, input_name="X", **checks))
