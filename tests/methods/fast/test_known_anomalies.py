"""``FastSVDD.fit(X, anomalies=)``: what the labels gain, and what they must not cost."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

import fastsvdd
from fastsvdd import FastSVDD
from fastsvdd.cli import main
from fastsvdd.core.calibration import auc
from tests.support import autocorrelated, gaussian, moved, run_python

ROWS, FRESH = gaussian(1500, 10), gaussian(3000, 10, 1)


def faults(count, column=0, by=2.5, seed=2, columns=10):
    """At 2.5 deviations, the column alone gives an AUC of 96."""
    return moved(gaussian(count, columns, seed), column, by)


def fitted(rows=ROWS, anomalies=None, **settings):
    return FastSVDD(random_state=0, **settings).fit(rows, anomalies=anomalies)


def auc_of(model, anomalies, normal=FRESH):
    return 100 * auc(model.anomaly_score(normal), model.anomaly_score(anomalies))


@pytest.mark.parametrize(("count", "least"), [(3, 85), (10, 90), (50, 93)])
def test_faults_like_the_known_ones_are_found_better(count, least):
    others = faults(500, seed=9)
    assert auc_of(fitted(), others) < 81
    assert np.mean([auc_of(fitted(anomalies=faults(count, seed=seed)), others) for seed in (2, 3)]) > least


@pytest.mark.parametrize("columns", [10, 60])
def test_faults_of_other_kinds_are_still_found(columns):
    rows, fresh = gaussian(1500, columns), gaussian(1500, columns, 1)
    plain, models = fitted(rows), [fitted(rows, faults(10, by=by, columns=columns)) for by in (2.5, 6)]
    # The last kind moves the known column the other way, and so is as unlike the labels as a row can be.
    others = [faults(300, column, by, 9, columns) for column, by in [(1, 6), (2, -6), (0, -6)]]
    losses = [auc_of(plain, other, fresh) - auc_of(model, other, fresh) for other in others for model in models]
    assert np.mean(losses) < 2
    assert max(losses) < 5


def test_digits_that_no_label_showed_are_still_found():
    images, digits = load_digits(return_X_y=True)
    normal, losses = np.random.default_rng(0).permutation(images[digits < 5]), []
    plain = fitted(normal[:600])
    for known in (5, 7, 9):
        model, others = fitted(normal[:600], images[digits == known][:10]), images[(digits >= 5) & (digits != known)]
        losses.append(auc_of(plain, others, normal[600:]) - auc_of(model, others, normal[600:]))
    assert max(losses) < 2


def test_one_wrong_label_does_little_harm():
    others, right = faults(500, seed=9), faults(10)
    for wrong in gaussian(2, 10, 5)[:, None]:
        assert auc_of(fitted(anomalies=np.vstack([right, wrong])), others) > auc_of(fitted(anomalies=right), others) - 2
        assert auc_of(fitted(anomalies=wrong), clear := faults(500, by=6)) > auc_of(fitted(), clear) - 2


def test_a_wild_label_weighs_as_one():
    others, right = faults(500, seed=9), faults(10)
    wild = np.vstack([right, moved(right[:1], 3, 1e300)])
    assert auc_of(fitted(anomalies=wild), others) > auc_of(fitted(anomalies=right), others) - 2


@pytest.mark.parametrize(("count", "known"), [(25, 5), (150, 100), (1500, 1000)])
def test_the_false_alarm_rate_holds(count, known):
    """The labels are mostly noise, which a regression learns by heart."""
    models = (fitted(gaussian(count, 10, 10 + at), faults(known, by=0.5, seed=at), width=128) for at in range(2, 8))
    assert 0.01 < np.mean([model.is_anomaly(FRESH).mean() for model in models]) < 0.07


def test_the_rate_holds_for_rows_in_time():
    model = fitted(autocorrelated(3000, 10, 3), faults(50), width=128)
    assert 0.02 < model.is_anomaly(FRESH).mean() < 0.08


def test_no_score_is_lowered_and_no_anomalies_change_nothing():
    plain = fitted().anomaly_score(FRESH)
    assert (fitted(anomalies=faults(5)).anomaly_score(FRESH) >= 0.999 * plain).all()
    for none in ([], ROWS[:0]):
        assert np.array_equal(fitted(anomalies=none).anomaly_score(FRESH), plain)


def test_bad_anomalies_are_refused():
    with pytest.raises(ValueError, match="10"):
        fitted(anomalies=gaussian(3, 9))
    with pytest.raises(ValueError, match="NaN"):
        fitted(anomalies=moved(ROWS[:3], 1, np.nan))


def test_equal_rows_and_labels_that_are_normal_rows_give_a_model():
    same = np.ones((40, 3))
    assert fitted(same, same[:2]).is_anomaly([[1, 1, 1], [1, 2, 1]]).tolist() == [False, True]


def test_explain_blames_the_column_that_the_labels_showed():
    others = faults(300, seed=9)
    plain, taught = ((fitted(anomalies=known).explain(others).argmax(1) == 0).mean() for known in (None, faults(20)))
    assert taught > max(plain + 0.1, 0.8)


@pytest.mark.parametrize("half_life", [None, 300])
def test_a_stream_keeps_what_the_labels_taught(half_life):
    model, others = fitted(anomalies=faults(20), half_life=half_life, width=128), faults(500, seed=9)
    for seed in range(10, 14):
        model.partial_fit(gaussian(500, 10, seed))
    assert auc_of(model, others) > 88
    assert 0.03 < model.is_anomaly(FRESH).mean() < 0.07


@pytest.mark.parametrize("shape", [(6,), (200,), (8, 2), (1, 8, 8)], ids=str)
def test_every_way_to_score_agrees(shape, device, tmp_path):
    rows, known, fresh = (gaussian(n, np.prod(shape), n).reshape(n, *shape) for n in (300, 9, 50))
    model = fitted(rows, known + 1, width=64, device=device).partial_fit(rows[:99] / 2 + 0.3)
    fresh[:9] += 1
    scores = model.anomaly_score(fresh)
    np.testing.assert_allclose(np.square(model.transform(fresh) - model.center_).sum(1), scores, rtol=1e-3)
    np.testing.assert_allclose(model.to_torch()(torch.from_numpy(fresh)), scores, rtol=1e-3)
    model.save(tmp_path / "model")
    assert np.array_equal(fastsvdd.load(tmp_path / "model", device=device).anomaly_score(fresh), scores)
    fresh.flat[0] = 1e300
    assert model.is_anomaly(fresh)[0]


@pytest.mark.heavy
def test_a_deployed_model_needs_no_torch(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    for columns in (6, 200):
        model, fresh = fitted(gaussian(300, columns), gaussian(9, columns, 2) + 1, width=64), gaussian(50, columns, 1)
        model.to_onnx(tmp_path / "graph")
        scores, _ = onnxruntime.InferenceSession(tmp_path / "graph").run(None, {"X": fresh})
        np.testing.assert_allclose(scores, model.anomaly_score(fresh), rtol=1e-3)
        model.save(tmp_path / str(columns))
    script = """
    import sys, numpy, fastsvdd
    for columns in (6, 200):
        assert fastsvdd.load_model(f"{sys.argv[1]}/{columns}").is_anomaly(numpy.full((1, columns), 2))
    assert not {"torch", "sklearn", "scipy"} & sys.modules.keys()
    """
    run_python("-c", script, tmp_path)


def labelled_file(path):
    frame = pd.DataFrame(np.vstack([gaussian(400, 10), faults(20)]).round(3), columns=list("abcdefghij"))
    frame["site"], frame["fault"] = np.where(gaussian(420, 1, 7)[:, 0] > 0, "north", "south"), frame.index >= 400
    frame.to_csv(path, index=False)
    return frame.drop(columns="fault")


@pytest.mark.parametrize("kind", ["FastSVDD", "DeepSVDD"])
def test_the_command_gives_pythons_model(kind, tmp_path, capsys):
    frame, settings = labelled_file(tmp_path / "rows.csv"), {"epochs": 2} if kind == "DeepSVDD" else {}
    words = [
        "fit",
        tmp_path / "rows.csv",
        "--label",
        "fault",
        "--use-anomalies",
        "--method",
        kind,
        "-o",
        tmp_path / "m",
    ]
    assert main([*map(str, words), *(f"--set={name}={value}" for name, value in settings.items())]) == 0
    assert "Known anomalies learned from: 20" in capsys.readouterr().out
    model = getattr(fastsvdd, kind)(random_state=0, missing="impute", **settings).fit(
        frame[:400], anomalies=frame[400:]
    )
    np.testing.assert_allclose(fastsvdd.load(tmp_path / "m").anomaly_score(frame), model.anomaly_score(frame), 1e-5)


def test_the_command_takes_windows_that_end_in_a_labelled_row_and_refuses_other_methods(tmp_path, capsys):
    labelled_file(tmp_path / "rows.csv")
    words = ["fit", str(tmp_path / "rows.csv"), "--use-anomalies", "-o", str(tmp_path / "model")]
    assert main([*words, "--label", "fault", "--window", "5"]) == 0
    assert "Known anomalies learned from: 20" in capsys.readouterr().out
    for more in ([], ["--label", "fault", "--method", "kernel-svdd"]):
        assert main(words + more) == 1
        assert "--use-anomalies needs --label" in capsys.readouterr().err


@pytest.mark.parametrize("known", [np.ones((3, 5)), np.full((3, 4), np.nan), np.ones(4)], ids=["wide", "NaN", "flat"])
def test_an_error_in_the_anomalies_names_them(known):
    with pytest.raises(ValueError, match="anomalies") as raised:
        FastSVDD().fit(gaussian(50, 4), anomalies=known)
    assert "X" not in str(raised.value)
