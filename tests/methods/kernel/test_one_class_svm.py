"""OneClassSVM as a drop-in for scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets, svm
from sklearn.preprocessing import scale

from fastsvdd import OneClassSVM
from tests.support import gaussian

TABLES = {"wine": scale(datasets.load_wine().data), "digits": datasets.load_digits().data / 16}


def test_parameters_and_defaults_are_scikit_learns():
    assert svm.OneClassSVM().get_params().items() <= OneClassSVM().get_params().items()


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("settings", [{}, {"nu": 0.05, "gamma": "auto"}, {"kernel": "poly", "coef0": 1}], ids=str)
def test_decisions_agree_on_real_data(table, settings):
    rows = TABLES[table]
    ours, theirs = (kind(**settings).fit(rows[::2]) for kind in (OneClassSVM, svm.OneClassSVM))
    expected = theirs.decision_function(rows)
    np.testing.assert_allclose(ours.decision_function(rows), expected, atol=5e-3)
    np.testing.assert_allclose(ours.score_samples(rows), theirs.score_samples(rows), atol=5e-3)
    clear = np.abs(expected) > 5e-3
    assert np.array_equal(ours.predict(rows)[clear], theirs.predict(rows)[clear])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "sigmoid"])
def test_attributes_have_scikit_learns_values_shapes_and_types(form, kernel):
    rows = form(TABLES["wine"] + 1)
    settings = {"kernel": kernel, "tol": 1e-6, "gamma": 0.01 if kernel == "sigmoid" else 0.1}
    ours, theirs = (kind(**settings).fit(rows) for kind in (OneClassSVM, svm.OneClassSVM))
    names = [name for name in dir(theirs) if name.endswith("_") and name[0] != "_" and hasattr(theirs, name)]
    for name in sorted(set(names) - {"n_iter_", "probA_", "probB_", "class_weight_"}):
        mine, expected = getattr(ours, name), getattr(theirs, name)
        assert sparse.issparse(mine) == sparse.issparse(expected), name
        mine, expected = (value.toarray() if sparse.issparse(value) else np.array(value) for value in (mine, expected))
        assert (mine.shape, mine.dtype.kind) == (expected.shape, expected.dtype.kind), name
        np.testing.assert_allclose(mine, expected, rtol=1e-4, atol=1e-3, err_msg=name)


def test_a_callable_kernel_works_but_is_not_saved_or_explained(tmp_path):
    def kernel(x, y):
        return (1 + x @ y.T / 13) ** 2

    rows = TABLES["wine"]
    ours, theirs = (kind(kernel=kernel).fit(rows[::2]) for kind in (OneClassSVM, svm.OneClassSVM))
    np.testing.assert_allclose(ours.decision_function(rows), theirs.decision_function(rows), atol=5e-3)
    with pytest.raises(ValueError, match="callable kernel"):
        ours.save(tmp_path / "model")
    with pytest.raises(ValueError, match="no formula"):
        ours.explain(rows)


@pytest.mark.parametrize("wild_row", [[1, 1], [99_999, 1]])
@pytest.mark.parametrize("seed", range(3))
def test_a_polynomial_kernel_flags_nu_of_heavy_tailed_rows(seed, wild_row):
    rows = np.concatenate([[wild_row], np.exp(1.5 * gaussian(2000, 2, seed))])
    assert 0.095 < (OneClassSVM(kernel="poly", nu=0.1).fit_predict(rows) == -1).mean() <= 0.1


def test_a_boundary_through_the_origin_is_reported():
    with pytest.warns(UserWarning, match="no plane separates"):
        OneClassSVM(kernel="linear", nu=0.1).fit(gaussian(300, 2))


def test_numbers_held_as_text_or_categories_are_numbers():
    rows = np.round(10 * TABLES["wine"])
    expected = OneClassSVM().fit(rows).decision_function(rows)
    for kind in (str, object, "category"):
        frame = pd.DataFrame(rows).astype(kind)
        assert np.array_equal(OneClassSVM().fit(frame).decision_function(frame), expected)


def test_coef_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        OneClassSVM(kernel="linear").fit(TABLES["digits"]).coef_[0, 0] = 1


def test_one_row_is_enough():
    assert OneClassSVM().fit([[1, 2]]).predict([[1, 2], [5, 5]]).tolist() == [1, -1]
