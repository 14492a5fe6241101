"""The squared distance to the nearest of many centres, without the matrix of distances."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsvdd.ops import native
from fastsvdd.ops.registry import define


def nearest_distance(x: Tensor, y: Tensor) -> Tensor:
    """minⱼ ‖xᵢ − yⱼ‖² for each row of ``x``, without forming the matrix. The result carries no gradient.

    Parameters
    ----------
    x : Tensor of shape (rows, columns)
        The queries, in float32 or float64, or on CUDA also in half precision. A row with a NaN gives NaN.
    y : Tensor of shape (centres, columns)
        The centres, with the dtype and device of ``x``. With none, every distance is infinite. A NaN among them makes
        every distance NaN.

    Examples
    --------
    >>> nearest_distance(torch.tensor([[0.0, 0], [5, 5]]), torch.tensor([[1.0, 0], [5, 3]]))
    tensor([1., 4.])
    """
    return _nearest_distance(x, y)


class Centers:
    """A copy of NumPy rows, packed once for many searches. Any number of threads may search at once.

    Distances come from differences in float64, so they depend neither on the batch nor on the distance from the origin.
    """

    def __init__(self, centers: np.ndarray) -> None:
        self._centers = _float_matrix(centers)
        self._packed = native.module.Centers(self._centers)

    def distances(self, rows: np.ndarray, excluded: np.ndarray | None = None) -> np.ndarray:
        """Each row's squared distance to its nearest centre, in float64."""
        return self.nearest(rows, excluded)[0]

    def nearest(self, rows: np.ndarray, excluded: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The squared distances, and the position of each row's nearest centre: the first, if several are as near.

        A row of ``excluded`` holds pairs (begin, end) of centres that the row leaves out. Where no centre is left, the
        distance is infinite and the position is −1.
        """
        return self._packed.search(_float_matrix(rows), excluded, torch.get_num_threads())

    def __reduce__(self) -> tuple[Any, ...]:
        return Centers, (self._centers,)


def _float_matrix(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows, dtype=np.float32 if rows.dtype == np.float32 else np.float64)


def _compute_nearest_distance(x: Tensor, y: Tensor) -> Tensor:
    x, y = native.row_pair(x, y)
    return torch.from_numpy(Centers(y.numpy()).distances(x.numpy())).to(x.dtype)


_nearest_distance = define(
    "nearest_distance(Tensor x, Tensor y) -> Tensor",
    _compute_nearest_distance,
    lambda x, y: x.new_empty(x.shape[0]),
)
