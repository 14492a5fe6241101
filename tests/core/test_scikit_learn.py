"""Detectors as scikit-learn estimators."""

import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastsvdd
from tests.detectors import every_detector, every_sphere
from tests.support import gaussian, moved

ESTIMATORS = [
    fastsvdd.DeepSVDD(),
    fastsvdd.DeepSVDD("soft-boundary", epochs=2, missing="impute"),
    fastsvdd.FastSVDD(),
    fastsvdd.KernelSVDD(),
    fastsvdd.OneClassSVM(),
    fastsvdd.KernelDensity(),
]


def deliberate_differences(estimator):
    """docs/migrating.md lists the same."""
    checks = {}
    if not isinstance(estimator, fastsvdd.OneClassSVM):
        checks["check_outliers_fit_predict"] = "fit_predict labels each row by a model that has not seen it"
    if "sample_weight" in inspect.signature(estimator.fit).parameters:
        reason = "it wants 1e-7, but the solver stops at tol, and calibration treats copies of a row as one observation"
        checks |= {f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")}
    if isinstance(estimator, fastsvdd.KernelDensity | fastsvdd.KernelSVDD | fastsvdd.FastSVDD):
        checks["check_outliers_train"] = "it wants clean training rows flagged, but the threshold is for fresh rows"
    return checks


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=deliberate_differences)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.heavy
@every_detector
def test_a_pipeline_is_searched_in_worker_processes(make):
    rows, labels = np.concatenate([gaussian(390, 4), moved(gaussian(10, 4), 0, 9)]), np.repeat([1, -1], [390, 10])
    folds = [(np.arange(200), np.arange(200, 400))]
    grid = {"standardscaler__with_mean": [True, False]}
    search = GridSearchCV(make_pipeline(StandardScaler(), make()), grid, scoring="roc_auc", cv=folds, n_jobs=2)
    assert search.fit(rows, labels).best_score_ > 0.95


def test_auc_scorer_picks_the_better_model_where_roc_auc_picks_the_worse():
    rows, labels = np.concatenate([gaussian(580, 4), moved(gaussian(20, 4), 0, 4)]), np.arange(600) >= 580
    pipeline, folds = make_pipeline(StandardScaler(), fastsvdd.OneClassSVM(nu=0.1)), [(range(300), range(300, 600))]
    best = [
        GridSearchCV(pipeline, {"oneclasssvm__gamma": [0.1, 500]}, scoring=scoring, cv=folds).fit(rows, labels)
        for scoring in (fastsvdd.auc_scorer, "roc_auc")
    ]
    assert [search.best_params_["oneclasssvm__gamma"] for search in best] == [0.1, 500]
    assert best[0].best_score_ > 0.95
    with pytest.raises(ValueError, match="1 or true for an anomaly"):
        fastsvdd.auc_scorer(best[0], rows, np.where(labels, -1, 1))


def test_a_grid_search_finds_scikit_learns_bandwidth():
    grid, rows = {"bandwidth": [0.03, 0.1, 0.4, 2], "kernel": ["gaussian"]}, gaussian(300, 2)
    ours, theirs = (GridSearchCV(kind(), grid).fit(rows) for kind in (fastsvdd.KernelDensity, KernelDensity))
    assert ours.best_params_ == theirs.best_params_
    assert ours.best_score_ == pytest.approx(theirs.best_score_, rel=1e-5)


@every_sphere
def test_transform_names_its_columns(make):
    frame = pd.DataFrame(gaussian(200, 3), columns=list("abc"), index=np.arange(200) + 7)
    model = make().set_output(transform="pandas").fit(frame)
    points = model.transform(frame)
    assert list(points.columns) == [f"{type(model).__name__.lower()}{at}" for at in range(len(model.center_))]
    assert points.index.equals(frame.index)
