"""What the kernel methods save by proofs and by skipping, beside the full sums of the same library."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn import svm

import fastsvdd
from benchmarks.support.comparison import timed
from benchmarks.test_kernel_methods import label, rows_of
from fastsvdd import ops
from fastsvdd.runtime.array_ops import Expansion

long = pytest.mark.long


@long
@pytest.mark.parametrize(
    ("source", "count", "target"), [(10, 10**6, 4), ("11_donors", 200_000, None), ("5_campaign", 41_188, None)]
)
def test_fit_beside_one_pass(compare, source, count, target):
    """The pass is the best of three on a twentieth of the rows, since its time is proportional to them."""
    rows, model = rows_of(source, count), fastsvdd.OneClassSVM(nu=0.1)
    model.fit(rows[:1000])
    seconds, _ = compare.once(lambda: timed(partial(model.fit, rows)))
    given = (
        torch.tensor(part, dtype=torch.float32) for part in (rows[::20], model.support_vectors_, model.dual_coef_[0])
    )
    sums = partial(ops.kernel_sum, *given, 1 / (rows.shape[1] * rows.var()))
    one_pass = 20 * min(timed(sums)[0] for _ in range(3))
    compare.times(f"OneClassSVM.fit, {label(rows, source)}", seconds, "kernel_sum by its support", one_pass, target)


@long
def test_predict(compare):
    rows, fresh = np.split(rows_of(10, 300_000), [200_000])
    model = fastsvdd.OneClassSVM(nu=0.1).fit(rows)
    (first, labels), (exact, margins) = (
        timed(partial(model.predict, fresh)),
        timed(partial(model.decision_function, fresh)),
    )
    assert np.array_equal(labels < 0, margins < 0)
    work = f"OneClassSVM.predict, {len(fresh):,} rows by {len(model.support_):,} support vectors"
    compare.times(f"{work}, first call", first, "decision_function", exact, 4)
    compare.times(
        f"{work}, later", compare.once(lambda: timed(partial(model.predict, fresh))[0]), "decision_function", exact, 4
    )


@long
def test_one_column_beside_five(compare):
    fits = [partial(fastsvdd.KernelSVDD(false_alarm_rate=None).fit, rows_of(columns, 200_000)) for columns in (1, 5)]
    one, five = compare.once(lambda: [timed(fit)[0] for fit in fits])
    compare.times("KernelSVDD.fit, 200,000×1", one, "five columns", five, 1)


@long
def test_density_in_few_dimensions(compare):
    fresh, rows = np.split(rows_of(3, 10**6 + 2000), [2000])
    model = fastsvdd.KernelDensity(standardize=False).fit(rows)
    density = model.model_.scorer
    every_term = Expansion(rows, density.weights, density.kernel.function, density.mean, True, True, reused=False)
    difference = np.abs(model.score_samples(fresh[:200]) - every_term(fresh[:200]) + density.log_volume).max()
    work, peers = "KernelDensity, 2,000 rows against 1,000,000×3", {"every term": partial(every_term, fresh)}
    compare.speed(
        work, partial(model.score_samples, fresh), peers, 10, lambda: f"logarithms differ by {difference:.1g}"
    )


@pytest.mark.parametrize("form", ["CSR", "an array"])
def test_sparse_binary_fit(compare, form):
    rows = (np.random.default_rng(0).random((1000, 1500)) < 0.02).astype(np.float64)
    rows = sparse.csr_matrix(rows) if form == "CSR" else rows
    ours, theirs = (partial(kind(nu=0.1).fit, rows) for kind in (fastsvdd.OneClassSVM, svm.OneClassSVM))
    compare.speed(f"OneClassSVM.fit, 1,000×1,500 sparse binary, as {form}", ours, {"scikit-learn": theirs}, 10)
