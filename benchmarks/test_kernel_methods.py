"""The kernel methods beside scikit-learn and cvxpy: the same problem, tolerance and data."""

from functools import partial

import numpy as np
import pytest
from sklearn import neighbors, svm

import fastsvdd
from benchmarks.support.tables import real_rows, seeded_rows

long = pytest.mark.long
SETTINGS = {"nu": 0.1, "gamma": "scale", "cache_size": 4000}


def rows_of(source, count, seed=0):
    """A real table by name, or seeded rows of so many columns."""
    return real_rows(source, count, seed) if isinstance(source, str) else seeded_rows(count, source, seed)


def label(rows, source):
    return f"{len(rows):,}×{rows.shape[1]}" + (f" ({source.split('_')[-1]})" if isinstance(source, str) else "")


def disagreement(ours, theirs, rows):
    return f"decisions differ by {np.abs(ours.decision_function(rows) - theirs.decision_function(rows)).max():.1g}"


def test_fit_beside_cvxpy(compare):
    pytest.importorskip("cvxpy")
    rows = seeded_rows(2000, 10)
    ours, theirs = (fastsvdd.OneClassSVM(**SETTINGS, solver=solver) for solver in ("native", "cvxpy"))
    note = partial(disagreement, ours, theirs, rows)
    compare.speed("OneClassSVM.fit, 2,000×10", partial(ours.fit, rows), {"cvxpy": partial(theirs.fit, rows)}, 500, note)


@pytest.mark.parametrize(
    ("source", "count", "nu", "narrowing", "target"),
    [
        (10, 200, 0.1, 1, 3),
        (10, 20_000, 0.1, 1, None),
        (62, 10_000, 0.1, 1, None),
        pytest.param("11_donors", 200, 0.1, 1, 3, marks=long),
        pytest.param("11_donors", 50_000, 0.1, 1, 50, marks=long),
        pytest.param("5_campaign", 20_000, 0.1, 1, 20, marks=long),
        pytest.param("mnist", 10_000, 0.1, 1, 20, marks=long),
        *(
            pytest.param(source, count, nu, narrowing, 10, marks=long)
            for source, count in (("11_donors", 50_000), ("5_campaign", 20_000))
            for nu, narrowing in ((0.01, 1), (0.5, 1), (0.1, 10))
        ),
    ],
)
def test_fit(compare, source, count, nu, narrowing, target):
    rows = rows_of(source, count)
    gamma = "scale" if narrowing == 1 else narrowing / (rows.shape[1] * rows.var())
    ours, theirs = (kind(**SETTINGS | {"nu": nu, "gamma": gamma}) for kind in (fastsvdd.OneClassSVM, svm.OneClassSVM))
    work = f"OneClassSVM.fit, {label(rows, source)}, ν = {nu}" + f", {narrowing} times γ" * (narrowing > 1)
    note = partial(disagreement, ours, theirs, rows[:500])
    compare.speed(work, partial(ours.fit, rows), {"scikit-learn": partial(theirs.fit, rows)}, target, note)


@pytest.mark.parametrize(
    ("source", "target"),
    [(10, 50), *(pytest.param(*case, marks=long) for case in (("11_donors", 50), ("5_campaign", 25), ("mnist", 12)))],
)
def test_scoring(compare, source, target):
    rows, fresh = np.split(rows_of(source, 20_000), 2)
    ours, theirs = (kind(**SETTINGS).fit(rows) for kind in (fastsvdd.OneClassSVM, svm.OneClassSVM))
    peers = {"scikit-learn": partial(theirs.decision_function, fresh)}
    compare.speed(f"OneClassSVM scoring, {label(fresh, source)}", partial(ours.decision_function, fresh), peers, target)


@pytest.mark.parametrize("source", [10, pytest.param("11_donors", marks=long), pytest.param("5_campaign", marks=long)])
def test_density(compare, source):
    rows, fresh = np.split(rows_of(source, 21_000), [20_000])
    ours = fastsvdd.KernelDensity(standardize=False).fit(rows)
    trees = {
        tree: neighbors.KernelDensity(bandwidth=ours.bandwidth_, algorithm=tree).fit(rows)
        for tree in ("kd_tree", "ball_tree")
    }
    peers = {f"scikit-learn, {tree}": partial(model.score_samples, fresh) for tree, model in trees.items()}
    work = f"KernelDensity, 1,000 rows against {label(rows, source)}"
    compare.speed(work, partial(ours.score_samples, fresh), peers, 100)
