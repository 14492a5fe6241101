"""The native solver, against the optimality conditions in float64, cvxpy, and solutions worked by hand."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from fastsvdd import KernelSVDD, OneClassSVM
from fastsvdd.runtime import native
from tests.support import gaussian

KERNELS = {
    "rbf": lambda x, y, gamma: np.exp(-gamma * cdist(x, y, "sqeuclidean")),
    "linear": lambda x, y, gamma: x @ y.T,
    "poly": lambda x, y, gamma: (gamma * x @ y.T + 1) ** 3,
}


def machine(kind, **settings):
    return kind(**{"false_alarm_rate": None, "coef0": 1, **settings})


@pytest.fixture(params=["native", "cvxpy"])
def solver(request):
    if request.param == "cvxpy":
        pytest.importorskip("cvxpy")
    return request.param


def all_alpha(model, rows):
    alpha = np.zeros(rows)
    alpha[model.support_] = np.ravel(model.dual_coef_)
    return alpha / alpha.sum()


def assert_optimal(model, rows, weights=None):
    """Returns the dual's objective."""
    shares = np.full(len(rows), 1 / len(rows)) if weights is None else weights / weights.sum()
    alpha, upper, kernel = all_alpha(model, len(rows)), shares / model.nu, KERNELS[model.kernel]
    sums = kernel(rows, rows[model.support_], model.gamma) @ alpha[model.support_]
    diagonal = np.array([kernel(row[None], row[None], model.gamma).item() for row in rows])
    linear = -diagonal / 2 if isinstance(model, KernelSVDD) else 0
    gradient = (sums + linear) * max(1, model.nu * len(rows))
    assert (alpha <= upper * (1 + 1e-9)).all()
    assert gradient[alpha > 0].max() - gradient[alpha < upper * (1 - 1e-9)].min(initial=np.inf) <= model.tol * 1.01
    return alpha @ (sums / 2 + linear)


@given(
    st.sampled_from([KernelSVDD, OneClassSVM]),
    st.sampled_from(list(KERNELS)),
    st.integers(2, 400),
    st.integers(1, 20),
    st.sampled_from([1e-3, 0.05, 0.3, 0.9]),
    st.sampled_from([0.3, 3]),
    st.booleans(),
)
def test_a_solution_is_optimal_and_has_the_nu_property(kind, kernel, count, columns, nu, width, weighted):
    rows = gaussian(count, columns, count) + 1
    weights = np.random.default_rng(0).uniform(0.1, 1.5, count) if weighted else np.ones(count)
    model = machine(kind, kernel=kernel, nu=nu, gamma=width / columns).fit(rows, sample_weight=weights)
    assert_optimal(model, rows, weights)
    assert weights[model.is_anomaly(rows)].sum() <= nu * weights.sum() + 1e-9
    assert weights[model.support_].sum() >= nu * weights.sum() - 1e-9


@pytest.mark.parametrize(
    "settings",
    [{"nu": 0.5}, {"nu": 0.02, "gamma": 3}, {"tol": 1e-9}, {"gamma": 2, "cache_size": 0.01}, {"nu": 0.6, "tol": 1e-4}],
    ids=str,
)
def test_larger_problems_meet_the_tolerance(settings, device):
    rows = gaussian(700 if native.on_gpu(device) and device.type == "cpu" else 5000, 6) ** 3 / 3
    model = machine(OneClassSVM, **{"nu": 0.1, "gamma": 0.2, "device": device, **settings}).fit(rows)
    assert_optimal(model, rows)
    assert model.is_anomaly(rows).mean() <= model.nu


@pytest.mark.parametrize("kind", [KernelSVDD, OneClassSVM])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("count", "nu"), [(40, 0.03), (150, 0.2), (60, 0.5)])
def test_the_native_solver_agrees_with_cvxpy(kind, kernel, count, nu):
    pytest.importorskip("cvxpy")
    rows, fresh = gaussian(count, 4, count) + 2, gaussian(50, 4, 1) + 2
    ours, exact = (
        machine(kind, kernel=kernel, nu=nu, gamma=0.3, tol=1e-8, solver=name) for name in ("native", "cvxpy")
    )
    objective = assert_optimal(ours.fit(rows), rows)
    assert assert_optimal(exact.fit(rows).set_params(tol=1e-3), rows) == pytest.approx(objective, rel=1e-7)
    scale = np.abs(exact.anomaly_score(fresh)).max()
    np.testing.assert_allclose(ours.decision_function(fresh), exact.decision_function(fresh), atol=1e-4 * scale)
    boundary = "radius_" if kind is KernelSVDD else "offset_"
    assert getattr(ours, boundary) == pytest.approx(getattr(exact, boundary), rel=1e-4)


def test_svdd_and_the_svm_agree_under_the_gaussian_kernel():
    rows, fresh = gaussian(300, 3), 1.5 * gaussian(200, 3, 1)
    sphere, plane = (machine(kind, nu=0.2, gamma=0.5, tol=1e-8).fit(rows) for kind in (KernelSVDD, OneClassSVM))
    np.testing.assert_allclose(sphere.decision_function(fresh) * 30, plane.decision_function(fresh), atol=1e-6)


def test_the_corners_of_a_square(solver):
    rows = [[0, 0], [0, 2], [2, 0], [2, 2], [1, 1]]
    model = machine(KernelSVDD, gamma=0.1, solver=solver).fit(rows)
    assert all_alpha(model, 5) == pytest.approx([0.25] * 4 + [0], abs=5e-3)
    assert model.radius_**2 == pytest.approx(0.302508, abs=5e-4)
    assert not model.is_anomaly(rows).any()
    assert model.set_params(tol=1e-9).fit(rows).radius_ ** 2 == pytest.approx(0.302508, abs=1e-6)


@pytest.mark.parametrize("offset", [0, 1e8])
def test_a_linear_sphere(solver, offset):
    model = machine(KernelSVDD, kernel="linear", nu=1 / 3, solver=solver).fit(np.add([[0], [1], [10]], offset))
    assert model.radius_ == pytest.approx(5)
    assert model.anomaly_score([[5 + offset], [12 + offset]]) == pytest.approx([-25, 24])


def test_a_boundary_that_is_not_unique(solver):
    sphere = machine(KernelSVDD, kernel="linear", nu=0.5, solver=solver).fit([[-5], [-1], [1], [5]])
    assert sphere.radius_ == pytest.approx(1)
    plane = machine(OneClassSVM, kernel="linear", nu=0.5, solver=solver).fit([[1], [2], [4], [5]])
    assert plane.offset_ == pytest.approx(3 * (2 + 4) / 2)


@pytest.mark.parametrize("kind", [KernelSVDD, OneClassSVM])
class TestAwkwardProblems:
    @pytest.mark.parametrize("gamma", ["scale", None, 300])
    def test_a_tiny_nu(self, kind, gamma):
        rng = np.random.default_rng(0)
        rows = rng.uniform(-1, 1, (2000, 4))
        model = machine(kind, nu=1e-6, gamma=gamma).fit(rows)
        assert not model.is_anomaly(rows).any()
        assert model.is_anomaly(rng.uniform(-2, 2, (500, 4))).mean() > 0.7

    def test_constant_rows(self, kind, solver):
        model = machine(kind, solver=solver).fit(np.full((100, 3), 0.1))
        assert model.is_anomaly([[0.1] * 3, [2] * 3]).tolist() == [False, True]
        assert getattr(model, "radius_", 0) == 0

    def test_nu_of_one(self, kind, solver):
        model = machine(kind, nu=1, solver=solver).fit(gaussian(70, 3))
        assert np.ravel(model.dual_coef_) == pytest.approx(np.full(70, 1 / 70 if kind is KernelSVDD else 1))
        assert getattr(model, "radius_", 0) == 0
        assert np.isfinite(model.offset_)

    def test_rows_of_no_weight_are_as_if_absent(self, kind):
        rows = np.array([[100.0], [0], [1], [2]])
        assert machine(kind, gamma=0.1, nu=0.1).fit(rows, sample_weight=[0, 1, 1, 1]).support_.tolist() == [1, 3]
        weighted = machine(kind, gamma="scale", tol=1e-9).fit(rows, sample_weight=[0, 1, 3, 1])
        repeated = machine(kind, gamma="scale", tol=1e-9).fit(rows[[1, 2, 2, 2, 3]])
        np.testing.assert_allclose(weighted.decision_function(rows), repeated.decision_function(rows), atol=1e-7)

    def test_a_badly_scaled_cubic_converges_or_warns(self, kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = machine(kind, kernel="poly", gamma=0.5, coef0=0).fit(100 * gaussian(50, 2))
        assert model.fit_status_ == sum(warning.category is ConvergenceWarning for warning in caught)

    def test_overflow_is_an_error(self, kind):
        with pytest.raises(ValueError, match="overflow"):
            machine(kind, kernel="poly", gamma=1, degree=90).fit(100 * gaussian(50, 2))

    def test_a_shift_changes_nothing(self, kind):
        rows, fresh = gaussian(500, 4), gaussian(100, 4, 1)
        near, far = (machine(kind, gamma=0.5).fit(rows + by).decision_function(fresh + by) for by in (0, 1e6))
        np.testing.assert_allclose(far, near, atol=3e-3)

    def test_clusters_too_far_apart_for_float32(self, kind):
        rows = gaussian(400, 3) + 1e7 * (np.arange(400) % 2)[:, None]
        assert_optimal(machine(kind, gamma=0.5, nu=0.2).fit(rows), rows)

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_sparse_and_precomputed_input_give_the_dense_model(self, kind, kernel):
        rows, fresh = (gaussian(150, 40, seed) * (gaussian(150, 40, seed + 9) > 1) + np.eye(1, 40) for seed in (0, 1))
        settings = {"gamma": 0.1, "nu": 0.2, "tol": 1e-8}
        expected = machine(kind, kernel=kernel, **settings).fit(rows).decision_function(fresh)
        model = machine(kind, kernel=kernel, **settings).fit(sparse.coo_array(rows))
        assert sparse.issparse(model.support_vectors_)
        for form in (fresh, sparse.csc_matrix(fresh)):
            np.testing.assert_allclose(model.decision_function(form), expected, atol=1e-5)
        given = machine(kind, kernel="precomputed", **settings).fit(KERNELS[kernel](rows, rows, 0.1))
        values = KERNELS[kernel](fresh, rows, 0.1)
        if kind is KernelSVDD and kernel != "rbf":
            with pytest.raises(ValueError, match="last column"):
                given.predict(values)
            values = np.column_stack([values, KERNELS[kernel](fresh, fresh, 0.1).diagonal()])
        np.testing.assert_allclose(given.decision_function(values), expected, atol=1e-5)

    @pytest.mark.parametrize("kernel", ["linear", "poly", "precomputed"])
    def test_other_kernels_keep_a_false_alarm_rate(self, kind, kernel):
        rows, fresh = gaussian(2000, 4) + 3, gaussian(2000, 4, 1) + 3
        if kernel == "precomputed":
            rows, fresh = (KERNELS["rbf"](part, rows, 0.2) for part in (rows, fresh))
        model = machine(kind, kernel=kernel, false_alarm_rate=0.05, random_state=0).fit(rows)
        assert 0.025 < model.is_anomaly(fresh).mean() < 0.08


@pytest.mark.heavy
def test_more_rows_than_a_32_bit_matrix_index_holds():
    rows = gaussian(50_000, 3)
    assert_optimal(machine(OneClassSVM, nu=0.01, gamma=0.3).fit(rows), rows)


def test_support_vectors_keep_their_units_and_sparse_rows_stay_sparse():
    rows = gaussian(400, 30) * (gaussian(400, 30, 1) > 1) * np.logspace(-2, 3, 30)
    model, twin = (KernelSVDD(tol=1e-8, random_state=0).fit(form) for form in (rows, sparse.csr_array(rows)))
    assert np.array_equal(model.support_vectors_, rows[model.support_])
    assert np.array_equal(twin.support_vectors_.toarray(), rows[twin.support_])
    np.testing.assert_allclose(twin.anomaly_score(sparse.csr_array(rows)), model.anomaly_score(rows), atol=1e-7)
    plain = KernelSVDD(gamma=5 / 30, tol=1e-8).fit(gaussian(90, 30) / gaussian(90, 30).std(axis=0))
    assert KernelSVDD(tol=1e-8).fit(gaussian(90, 30) * np.logspace(-2, 3, 30)).radius_ == pytest.approx(plain.radius_)


def test_a_very_wide_sparse_table_is_never_made_dense():
    rows = sparse.random_array((300, 3_000_000), density=1e-5, format="csr", random_state=np.random.default_rng(0))
    assert sparse.issparse(KernelSVDD(false_alarm_rate=None).fit(rows).support_vectors_)


def test_cvxpy_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match=r"up to 5000 rows.*solver='native'"):
        KernelSVDD(solver="cvxpy").fit(gaussian(5001, 2))
    with pytest.raises(ValueError, match="not convex"):
        OneClassSVM(kernel="sigmoid", solver="cvxpy").fit(gaussian(9, 2))


def test_running_out_of_steps_warns():
    with pytest.warns(ConvergenceWarning, match="after 3 steps"):
        assert OneClassSVM(max_iter=3, gamma=3).fit(gaussian(300, 4)).fit_status_ == 1


@pytest.mark.parametrize("weights", [[1, -1, 1], [0, 0, 0], [1, 1], [1, np.nan, 1]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        OneClassSVM().fit(gaussian(3, 2), sample_weight=weights)


def test_weights_count_in_calibration():
    rows = np.concatenate([gaussian(2000, 3), 3 * gaussian(2000, 3, 1)])
    model = KernelSVDD(random_state=0).fit(rows, sample_weight=np.repeat([1, 1e-4], 2000))
    assert 0.02 < model.is_anomaly(gaussian(2000, 3, 2)).mean() < 0.08


@pytest.mark.parametrize("kind", [KernelSVDD, OneClassSVM])
@pytest.mark.parametrize(("kernel", "factor"), [("linear", 1e-9), ("linear", 1e-90), ("poly", 1e-9), ("poly", 1e-30)])
def test_tiny_kernel_values_give_the_model_of_ordinary_ones(kind, kernel, factor):
    """Without coef0 these kernels are homogeneous, so scaling the rows scales the objective and nothing else."""
    rows, settings = gaussian(200, 3) + 3, {"kernel": kernel, "gamma": 1, "coef0": 0, "nu": 0.2}
    tiny = machine(kind, **settings).fit(rows * factor)
    exact = machine(kind, tol=1e-6, **settings).fit(rows)
    assert tiny.fit_status_ == 0
    assert (tiny.is_anomaly(rows * factor) != exact.is_anomaly(rows)).mean() <= 0.02


@pytest.mark.parametrize("kind", [KernelSVDD, OneClassSVM])
def test_a_precomputed_kernel_in_a_frame_gives_the_model_of_the_array(kind):
    pandas = pytest.importorskip("pandas")
    bits = (gaussian(40, 6) > 0).astype(np.int64)
    matrix = np.minimum(bits @ bits.T + 1, 3) + 9 * np.eye(40, dtype=np.int64)  # Few whole values, as codes have.
    frame = pandas.DataFrame(matrix, columns=[f"id_{at}" for at in range(40)])
    expected, model = (machine(kind, kernel="precomputed").fit(form) for form in (matrix, frame))
    np.testing.assert_array_equal(model.dual_coef_, expected.dual_coef_)
    assert not model.model_.schema.accepts.categories


def test_only_a_tight_tolerance_pays_for_float64():
    kernels = [OneClassSVM(tol=tol).fit(gaussian(50, 3)).model_.scorer.kernel for tol in (1e-4, 1e-5)]
    assert [kernel.float32_error > 0 for kernel in kernels] == [True, False]


def test_a_sparse_matrix_with_a_third_of_its_cells_filled_is_solved_as_a_dense_one():
    rows = sparse.random_array((50, 30), density=1 / 3, random_state=np.random.default_rng(0))
    assert not OneClassSVM().fit(rows).model_.scorer.takes_sparse


def test_the_default_gamma_is_five_over_the_sum_of_the_variances():
    rows = gaussian(200, 4) * [1, 2, 3, 4]
    default, given = (
        KernelSVDD(gamma=gamma, standardize=False, false_alarm_rate=None).fit(rows)
        for gamma in (None, 5 / rows.var(axis=0).sum())
    )
    np.testing.assert_allclose(default.anomaly_score(2 * rows), given.anomaly_score(2 * rows), atol=1e-5)
