"""A fitted model is one value, which nothing changes but the next fit."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch

import fastsvdd
from fastsvdd.runtime.reporting import require
from tests.detectors import DETECTORS, every_detector
from tests.support import gaussian, moved, run_python

ROWS = gaussian(300, 4)
OTHER_SETTINGS = {
    **{"missing": "impute", "standardize": False, "false_alarm_rate": 0.5, "nu": 0.9, "width": 7, "ridge": 5},
    **{"objective": "one-class", "layers": (3,), "kernel": "linear", "gamma": 9, "bandwidth": 9},
}


@every_detector
def test_new_parameters_leave_the_fitted_model_alone(make, tmp_path):
    model = make().fit(ROWS)
    before, expected = model.get_params(), model.decision_function(2 * ROWS)
    model.set_params(**{name: value for name, value in OTHER_SETTINGS.items() if name in before})
    model.save(tmp_path / "model")
    loaded = fastsvdd.load(tmp_path / "model")
    assert loaded.get_params() == before
    for each in (model, loaded):
        assert np.array_equal(each.decision_function(2 * ROWS), expected)
        with pytest.raises(ValueError, match="is NaN"):
            each.is_anomaly(moved(ROWS, 0, np.nan))


@every_detector
def test_a_model_shares_no_memory_with_the_caller(make):
    rows = ROWS.copy()
    model = make(standardize=False).fit(rows)
    expected = make(standardize=False).fit(ROWS).anomaly_score(ROWS)
    rows[:] = 0
    for name in ("center_", "support_vectors_", "dual_coef_", "support_", "loss_curve_"):
        assert not hasattr(model, name) or not getattr(model, name).flags.writeable
    assert np.array_equal(model.anomaly_score(ROWS), expected)


@pytest.mark.parametrize("name", ["fast", "kernel-svdd", "kernel-density"])
def test_scoring_beside_a_refit_sees_one_model_or_the_other(name):
    tables, done = (ROWS[:60], 100 + 9 * ROWS[:60]), threading.Event()
    allowed = {DETECTORS[name]().fit(table).decision_function(ROWS[:1]).item() for table in tables}
    model, seen = DETECTORS[name]().fit(tables[0]), set()

    def score():
        while not done.is_set():
            seen.add(model.decision_function(ROWS[:1]).item())

    thread = threading.Thread(target=score)
    thread.start()
    for turn in range(1, 5):
        model.fit(tables[turn % 2])
        done.wait(0.01)
    done.set()
    thread.join()
    assert seen == allowed


@every_detector
def test_torchs_default_device_and_dtype_change_nothing(make, tmp_path):
    frame = pd.DataFrame(ROWS).add_prefix("x")
    expected = make(missing="impute").fit(frame)
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.float64)
    try:
        make(missing="impute").fit(frame).save(tmp_path / "model")
        model = fastsvdd.load(tmp_path / "model")
        scores, shares = model.anomaly_score(frame), model.explain(frame)
        getattr(model, "partial_fit", model.fit)(frame)
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(scores, expected.anomaly_score(frame))
    assert np.array_equal(shares, expected.explain(frame))


@pytest.mark.heavy
def test_a_saved_model_scores_without_scikit_learn_or_scipy(tmp_path):
    for name, make in DETECTORS.items():
        make().fit(ROWS).save(tmp_path / name)
    script = f"""
        import pathlib, sys, numpy
        from fastsvdd.methods.loading import read_model
        for model in map(read_model, pathlib.Path({str(tmp_path)!r}).iterdir()):
            assert model.scores(numpy.full((2, 4), 9.0))[0] > model.calibration.threshold
        print(sorted({{"sklearn", "scipy", "pandas"}} & set(sys.modules)))
    """
    assert run_python("-c", script).strip() == "[]"


def test_a_missing_package_is_named_with_the_command_that_installs_it():
    with pytest.raises(ModuleNotFoundError, match=r"Run: pip install --upgrade no_such_package$"):
        require("no_such_package.part")
