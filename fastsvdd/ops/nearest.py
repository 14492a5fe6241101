"""The squared distance to the nearest of many centres, without the matrix of distances."""

import torch
from torch import Tensor

from fastsvdd.ops import pointers
from fastsvdd.ops.device_pairs import Products, exclusion_fields, pair_fields
from fastsvdd.ops.registry import define
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import Centers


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


class DeviceCenters:
    """``Centers`` for tensors on a GPU, which it refers to and does not copy. No rows are copied to the host.

    The nearest centre is chosen in float32, unless the rows or the centres are float64. Its distance is in float64.
    """

    def __init__(self, centers: Tensor) -> None:
        self._centers = centers.detach().to(torch.promote_types(centers.dtype, torch.float32)).contiguous()
        self._has_nan = self._centers.isnan().any()
        self._products = Products(self._centers) if Products.suit(self._centers) else None

    def distances(self, rows: Tensor, excluded: Tensor | None = None) -> Tensor:
        return self.nearest(rows, excluded)[0]

    def nearest(self, rows: Tensor, excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(rows.dtype, self._centers.dtype)
        rows, centers = rows.detach().to(dtype).contiguous(), self._centers.to(dtype)
        excluded = None if excluded is None else excluded.contiguous()
        if self._products and Products.suit(centers):
            distances, indices = self._search_by_products(self._products, rows, excluded)
        else:
            distances, indices, _ = _search(rows, centers, excluded)
        unknown = rows.isnan().any(1) | self._has_nan
        return distances.masked_fill_(unknown, torch.nan), indices.masked_fill_(unknown, -1)

    def _search_by_products(self, products: Products, rows: Tensor, excluded: Tensor | None) -> tuple[Tensor, Tensor]:
        """Gives what the tiles would. They search again wherever rounding could have chosen the wrong centre."""
        distances, indices, sure = (
            rows.new_empty(len(rows), dtype=dtype) for dtype in (torch.float64, torch.int64, torch.bool)
        )
        # A sum of d products is off by at most about d × 2⁻²⁴ × (‖x‖ + ‖y‖)², and a centre that matters has
        # ‖y‖ ≤ ‖x‖ + ‖x − y‖. Two centres can each be off by that, both here and in the tiles.
        doubt = 4 * (rows.shape[1] + 8) * 2.0**-24
        for part, matrix, squares in products.chunks(rows):
            ranges = None if excluded is None else excluded[part]
            distances[part], indices[part], leads = _search(rows[part], self._centers, ranges, matrix)
            sure[part] = leads > doubt * (2 * squares.sqrt() + distances[part].float().sqrt()).square()
        again = (~sure).nonzero()[:, 0]
        ranges = None if excluded is None else excluded[again]
        distances[again], indices[again], _ = _search(rows[again], self._centers, ranges)
        return distances, indices


def _search(
    rows: Tensor, centers: Tensor, excluded: Tensor | None, given: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """On a GPU: the squared distances, the nearest centres, and how much farther the second nearest are."""
    pairs, context = pair_fields(rows, centers, given), native.context(rows.device)
    distances, indices, leads = (
        rows.new_empty(len(rows), dtype=dtype) for dtype in (torch.float64, torch.int64, rows.dtype)
    )
    ranges = exclusion_fields(excluded, rows)
    native.module.device_choose_nearest(pairs, ranges, indices.data_ptr(), leads.data_ptr(), context)
    native.module.device_measure_nearest(pairs, distances.data_ptr(), indices.data_ptr(), context)
    return distances, indices, leads


def _compute_nearest_distance(x: Tensor, y: Tensor) -> Tensor:
    x, y = pointers.row_pair(x, y)
    if native.on_gpu(x.device):
        return DeviceCenters(y).distances(x).to(x.dtype)
    return torch.from_numpy(Centers(y.numpy()).distances(x.numpy())).to(x.dtype)


_nearest_distance = define(
    "nearest_distance(Tensor x, Tensor y) -> Tensor",
    _compute_nearest_distance,
    lambda x, y: x.new_empty(x.shape[0]),
)
