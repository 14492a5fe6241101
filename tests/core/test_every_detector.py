"""What all detectors promise about their input and their results."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.exceptions import NotFittedError

import fastsvdd
from tests.detectors import every_detector
from tests.support import gaussian, moved, torch_scores

pytestmark = every_detector
TRAIN, FRESH = gaussian(400, 5), gaussian(300, 5, seed=1)


def test_all_views_of_the_score_agree(make):
    model, rows = make().fit(TRAIN), 1.3 * FRESH
    scores, flagged = model.anomaly_score(rows), model.is_anomaly(rows)
    assert 0 < flagged.sum() < len(rows)
    assert np.array_equal(flagged, scores > model.threshold_)
    assert np.array_equal(model.score_samples(rows), -scores)
    assert np.array_equal(model.decision_function(rows), -scores - model.offset_)
    assert np.array_equal(model.predict(rows), np.where(flagged, -1, 1))
    assert np.array_equal(model.p_value(rows) <= 0.05, flagged)


def test_native_scores_match_the_torch_module(make):
    model, rows = make().fit(TRAIN), np.concatenate([FRESH, 3 * FRESH, 40 * FRESH])
    np.testing.assert_allclose(model.anomaly_score(rows), torch_scores(model, rows), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinite"), (-np.inf, "infinite")])
def test_a_value_that_is_not_finite_is_located(make, value, word):
    frame = pd.DataFrame(TRAIN, columns=["a", "b", "pressure", "d", "e"])
    model, bad = make().fit(frame), frame.copy()
    bad.loc[[41, 50, 77], "pressure"] = value
    for call in (make().fit, model.anomaly_score, model.predict, model.explain, model.calibrate):
        with pytest.raises(ValueError, match=rf"column 'pressure' is {word} in 3 rows \(the first is row 41\)"):
            call(bad)


@pytest.mark.parametrize("value", [1e39, -1e39, 1e300, -1.7e308])
def test_a_value_that_overflows_float32_is_an_anomaly(make, value):
    model, rows = make().fit(TRAIN), np.concatenate([moved(FRESH[:2], 3, value), np.full((1, 5), value)])
    assert not np.isnan(model.anomaly_score(rows)).any()
    assert model.is_anomaly(rows).all()
    assert model.explain(rows).sum(axis=1) == pytest.approx(1)


def test_the_layout_of_an_array_does_not_matter(make):
    values = np.round(20 * TRAIN)
    read_only = values.copy()
    read_only.flags.writeable = False
    forms = [
        np.asfortranarray(values),
        values.repeat(2, axis=1)[:, ::2],
        values[::-1].copy()[::-1],
        values.astype(">f8"),
        values.astype(np.int8),
        read_only,
        values.tolist(),
        pd.DataFrame(values),
        pl.DataFrame(values),
        pa.table(dict(zip("abcde", values.T, strict=True))),
    ]
    expected = make().fit(values).anomaly_score(values)
    for form in forms:
        np.testing.assert_array_equal(make().fit(form).anomaly_score(form), expected)
    assert np.array_equal(values, np.round(20 * TRAIN))


def test_a_tensor_in_gives_a_tensor_out(make):
    rows = torch.tensor(TRAIN, dtype=torch.float32, requires_grad=True)
    with torch.inference_mode():
        model = make().fit(rows)
        results = [method(rows) for method in (model.anomaly_score, model.is_anomaly, model.p_value, model.explain)]
    assert all(isinstance(result, torch.Tensor) for result in results)
    assert np.array_equal(results[0].numpy(), model.anomaly_score(rows.detach().numpy()))


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def test_a_frames_columns_are_checked_by_name(make, table):
    def frame(names):
        return table(dict(zip(names, TRAIN.T, strict=False)))

    model = make().fit(frame("abcde"))
    assert list(model.feature_names_in_) == list("abcde")
    faults = [("abcdz", "lacks the model's columns e. It has .*z"), ("abc", "columns d, e")]
    if model.model_.schema.accepts.categories:
        moved = table(dict(zip("bacdez", TRAIN.T[[1, 0, 2, 3, 4, 0]], strict=True)))
        assert np.array_equal(model.anomaly_score(moved), model.anomaly_score(frame("abcde")))
    else:  # As in scikit-learn.
        faults = [(names, f"it has {', '.join(names)}, where training had a, b, c, d, e") for names in ("bacde", "abc")]
    for names, message in faults:
        with pytest.raises(ValueError, match=message):
            model.anomaly_score(frame(names))


def test_misuse_is_named(make):
    with pytest.raises(NotFittedError):
        make().anomaly_score(TRAIN)
    with pytest.raises(ValueError, match="no rows"):
        make().fit(TRAIN[:0])
    with pytest.raises(ValueError, match="Reshape"):
        make().fit(TRAIN[:, 0])
    with pytest.raises(ValueError, match="false_alarm_rate must be"):
        make(false_alarm_rate=5).fit(TRAIN)
    with pytest.raises(ValueError, match=r"4 features, but \w+ is expecting 5"):
        make().fit(TRAIN).anomaly_score(TRAIN[:, :4])
    with pytest.raises(ValueError, match="at least 2 rows"):
        make().fit(TRAIN[:1])
    if "nu" in make().get_params():
        with pytest.raises(ValueError, match="nu must be"):
            make(nu=1.5).fit(TRAIN)


@pytest.mark.skipif(fastsvdd.info()["cuda_available"], reason="a GPU is present")
def test_a_missing_gpu_is_explained(make):
    with pytest.raises(RuntimeError, match=r"without CUDA|no GPU was found"):
        make(device="cuda").fit(TRAIN)


@pytest.mark.parametrize("binary", [False, True])
def test_a_row_scores_alike_alone_and_in_a_batch(make, binary):
    rows = (TRAIN[:, :3] > 0.5).astype(float) if binary else TRAIN
    model = make().fit(rows)
    alone = np.concatenate([model.anomaly_score(row[None]) for row in rows[:100]])
    np.testing.assert_allclose(alone, model.anomaly_score(rows)[:100], rtol=1e-6)
    assert np.array_equal(alone > model.threshold_, model.is_anomaly(rows)[:100])


def test_a_second_fit_leaves_nothing_of_the_first(make):
    model = make().fit(pd.DataFrame(100 + 7 * TRAIN[:, :3], columns=list("abc")))
    model.calibrate(pd.DataFrame(100 + FRESH[:, :3], columns=list("abc")), 0.2).fit(TRAIN)
    assert np.array_equal(model.p_value(FRESH), make().fit(TRAIN).p_value(FRESH))
    assert model.threshold_ == make().fit(TRAIN).threshold_
    assert not hasattr(model, "feature_names_in_")


def test_a_failed_fit_leaves_the_old_model(make):
    model = make().fit(TRAIN)
    before = model.anomaly_score(FRESH)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(np.full((9, 2), np.nan))
    assert np.array_equal(model.anomaly_score(FRESH), before)


def test_a_seed_repeats_and_the_global_generators_are_untouched(make):
    def states():
        return pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()  # noqa: NPY002

    before = states()
    first, second, _ = (make(random_state=seed).fit(TRAIN) for seed in (7, 7, None))
    assert states() == before
    assert first.threshold_ == second.threshold_
    assert np.array_equal(first.anomaly_score(FRESH), second.anomaly_score(FRESH))


def test_pickle_keeps_the_model(make):
    model = make().fit(TRAIN)
    expected = model.p_value(FRESH)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).p_value(FRESH), expected)


def test_explain_ranks_a_moved_column_first(make):
    scales = [0.01, 1, 3, 400, 1e5]
    model = make(standardize=True).fit(gaussian(1000, 5) * scales + 50)
    found = []
    for column in range(5):
        shares = model.explain(moved(FRESH, column, 6) * scales + 50)
        assert shares.shape == FRESH.shape
        assert shares.min() >= 0
        assert shares.sum(axis=1) == pytest.approx(1)
        found.append((shares.argmax(axis=1) == column).mean())
    assert np.mean(found) > 0.9


def test_names_on_only_one_side_get_scikit_learns_warnings(make):
    frame = pd.DataFrame(TRAIN, columns=list("abcde"))
    with pytest.warns(UserWarning, match="X does not have valid feature names, but .* was fitted with feature names"):
        make().fit(frame).predict(TRAIN)
    with pytest.warns(UserWarning, match="X has feature names, but .* was fitted without feature names"):
        make().fit(TRAIN).predict(frame)


def test_torchs_reduced_precision_does_not_leak_in(make):
    expected = make().fit(TRAIN)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            model = make().fit(TRAIN)
            shares = model.explain(FRESH)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert model.threshold_ == expected.threshold_
    np.testing.assert_allclose(shares, expected.explain(FRESH), atol=1e-6)
