"""The native passes over a table, against NumPy and torch."""

import numpy as np
import pytest
import torch
from scipy import sparse

from fastsvdd.runtime.array_ops import all_finite, digest, moments
from tests.support import gaussian


@pytest.mark.parametrize("columns", [1, 7, 70])
def test_a_table_has_one_digest_however_it_is_held(columns):
    rows = gaussian(50, columns).round(1)
    rows[3, 0] = 1e300
    forms = (
        rows,
        torch.from_numpy(rows).float().numpy(),
        torch.from_numpy(rows),
        sparse.csr_matrix(rows),
        rows[::-1].copy(),
    )
    assert len({digest(form) % 2**64 for form in forms}) == 1
    assert digest(rows[1:]) != digest(rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_bad_value_is_found_anywhere(dtype):
    values = np.array([0.0, -0.0, -3, np.finfo(dtype).max] * 10, dtype)[:37]
    assert all_finite(values)
    for bad in (np.nan, np.inf, -np.inf):
        assert not any(all_finite(np.where(np.arange(37) == at, dtype(bad), values)) for at in range(37))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_moments(dtype):
    rows, shares = (gaussian(30, 11) + 1000).astype(dtype), np.arange(30) / 435
    mean, squares = moments(rows, shares)
    np.testing.assert_allclose(mean, shares @ rows, rtol=1e-14)
    np.testing.assert_allclose(squares, np.square(rows - mean).sum(axis=1), rtol=1e-14)
