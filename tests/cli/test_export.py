"""The ``export`` command."""

import logging.handlers

import numpy as np
import pytest

import fastsvdd
from fastsvdd.cli import main
from tests.support import gaussian


def test_the_command_exports_and_replaces_only_a_graph(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    model, rows = fastsvdd.FastSVDD().fit(gaussian(200, 3)), gaussian(20, 3, 1).astype(np.float32)
    model.save("pump.svdd")
    model.save("other.svdd")
    monkeypatch.setattr(logging.getLogger("torch.onnx"), "handlers", [log := logging.handlers.BufferingHandler(99)])
    for dtype in ("float64", "float32"):
        assert main(["export", "pump.svdd", "-o", "pump.onnx", "--dtype", dtype]) == 0
    assert not log.buffer
    scores, flagged = onnxruntime.InferenceSession("pump.onnx").run(None, {"X": rows})
    np.testing.assert_allclose(scores, model.anomaly_score(rows), rtol=1e-3)
    assert np.array_equal(flagged, model.is_anomaly(rows))
    assert main(["export", "pump.svdd", "-o", "other.svdd"]) == 1
