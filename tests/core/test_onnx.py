"""Exported graphs, under ONNX Runtime."""

import json

import numpy as np
import pandas as pd
import pytest

import fastsvdd
from tests.detectors import PREPARING, every_detector
from tests.support import gaussian, moved

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.heavy


def session_of(model, folder, **options):
    model.to_onnx(folder / "model.onnx", **options)
    return onnxruntime.InferenceSession(folder / "model.onnx")


def assert_agrees(session, model, rows, given=None):
    scores, flagged = session.run(["anomaly_score", "is_anomaly"], {"X": rows if given is None else given})
    expected = model.anomaly_score(rows)
    # A score within rounding of a boundary is set to 0, and the two sides may round differently.
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-5 * np.abs(expected).max() + 3e-5)
    assert np.array_equal(flagged, model.is_anomaly(rows))


@every_detector
def test_scores_and_labels_agree_far_from_the_origin(make, tmp_path):
    model, fresh = make().fit(gaussian(400, 5) + 1e9), 1e9 + np.concatenate([gaussian(200, 5, 1), 40 * gaussian(9, 5)])
    session = session_of(model, tmp_path)
    for rows in (fresh, fresh[:1], fresh[:3]):
        assert_agrees(session, model, rows)
    for value in (np.nan, np.inf, 1e39, -1e300):
        assert session.run(["is_anomaly"], {"X": moved(fresh[:2], 1, value)})[0].all()


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("kind", [fastsvdd.KernelSVDD, fastsvdd.OneClassSVM])
def test_rows_on_a_kernel_boundary_stay_normal(kind, kernel, tmp_path):
    rows = (gaussian(200, 3) + 3).astype(np.float32)
    model = kind(kernel=kernel, false_alarm_rate=None).fit(rows)
    assert_agrees(session_of(model, tmp_path, dtype="float32"), model, rows)


@pytest.mark.parametrize("name", ["one-class", "fast", "one-class-svm"])  # Each of the others prepares as one of these.
def test_categories_are_codes_and_gaps_are_nan(name, tmp_path):
    frame = pd.DataFrame({"x": np.exp(2 * gaussian(300, 1)[:, 0]), "kind": ["a", "b", "c"] * 100})
    frame.loc[::7, "x"] = np.nan
    model = PREPARING[name](missing="impute").fit(frame)
    session, fresh = session_of(model, tmp_path), frame.replace("c", "unseen")
    assert json.loads(session.get_modelmeta().custom_metadata_map["categories"]) == {"kind": ["a", "b", "c"]}
    assert_agrees(session, model, fresh, np.column_stack([fresh.x, [0, 1, -1] * 100]))


@pytest.mark.parametrize("kind", [fastsvdd.FastSVDD, lambda **more: fastsvdd.DeepSVDD(epochs=1, **more)])
@pytest.mark.parametrize(("shape", "dtype"), [((12, 2), np.float64), ((3, 13, 16), np.float32)])
def test_sequences_and_images(kind, shape, dtype, tmp_path):
    rows = np.random.default_rng(0).random((240, *shape)).astype(dtype)
    model = kind(random_state=0, missing="impute" if len(shape) == 2 else "error").fit(rows[:200])
    assert_agrees(session_of(model, tmp_path), model, rows[200:])


def test_a_precomputed_kernel_is_refused(tmp_path):
    with pytest.raises(ValueError, match="precomputed"):
        fastsvdd.OneClassSVM(kernel="precomputed").fit(np.eye(5)).to_onnx(tmp_path / "model.onnx")
