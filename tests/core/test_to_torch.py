"""A fitted detector as a module inside a caller's own torch program."""

import copy
import io
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fastsvdd
from tests.detectors import every_detector, every_preparing_detector, every_sphere
from tests.support import gaussian

FRESH = torch.from_numpy(np.concatenate([gaussian(200, 5, 1), 40 * gaussian(9, 5)]))


def assert_agrees(scores, model, rows):
    expected = np.asarray(model.anomaly_score(rows))
    np.testing.assert_allclose(scores.detach(), expected, rtol=1e-3, atol=1e-5 * np.abs(expected).max() + 3e-5)


class Guarded(nn.Module):
    def __init__(self, guard):
        super().__init__()
        self.body, self.guard = nn.Linear(5, 5), guard

    def forward(self, rows):
        features = self.body(rows)
        return self.guard(features), self.guard.is_anomaly(features)


@every_detector
def test_scores_and_verdicts_agree_in_every_dtype_and_mode(make):
    model = make().fit(gaussian(400, 5))
    guard = model.to_torch()
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        rows, halved = FRESH.to(dtype), Guarded(model.to_torch()).to(dtype).train().guard
        assert_agrees(guard(rows), model, rows)
        assert torch.equal(guard.is_anomaly(rows), model.is_anomaly(rows))
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(halved(rows), guard(rows))
    assert guard(FRESH[:0]).shape == (0,)
    assert len(list(Guarded(guard).parameters())) == 2
    assert {buffer.device.type for buffer in guard.to("meta", torch.float16).buffers()} == {"meta"}
    assert_agrees(model.to_torch()(FRESH), model, FRESH)  # That was a copy.


@every_detector
def test_a_bad_row_is_an_anomaly_and_spoils_no_gradient(make):
    guard, rows = make().fit(gaussian(400, 5)).to_torch(), FRESH[:4].clone()
    rows[1, 2], rows[2, 0] = torch.nan, torch.inf
    scores = guard(rows.requires_grad_())
    assert scores.isnan().tolist() == [False, True, True, False]
    assert guard.is_anomaly(rows)[1:3].all()
    scores.nansum().backward()
    step = 1e-3 * rows.grad[0] / rows.grad[0].norm()
    rise = guard(rows[:1] + step) - guard(rows[:1] - step)
    assert rows.grad.isfinite().all()
    assert rise.item() == pytest.approx(2e-3 * rows.grad[0].norm().item(), rel=0.1)
    with pytest.raises(ValueError, match=r"rows of shape \(5,\)"):
        guard(rows[:, :1])


@every_sphere
def test_the_state_dict_holds_the_whole_model(make):
    model, guard = make().fit(gaussian(400, 5)), make(random_state=1).fit(3 * gaussian(400, 5, 2)).to_torch()
    guard.load_state_dict(model.to_torch().state_dict())
    torch.save(guard, file := io.BytesIO())
    for each in (guard, copy.deepcopy(guard), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_agrees(each(FRESH), model, FRESH)
        assert torch.equal(each.is_anomaly(FRESH), model.is_anomaly(FRESH))


@every_preparing_detector
def test_categories_are_codes_and_gaps_are_nan(make):
    frame = pd.DataFrame({"x": np.exp(2 * gaussian(300, 1)[:, 0]), "kind": ["a", "b", "c"] * 100})
    frame.loc[::7, "x"] = np.nan
    model = make(missing="impute").fit(frame)
    guard = model.to_torch()
    assert guard.metadata["categories"] == {"kind": ["a", "b", "c"]}
    assert_agrees(guard(torch.tensor(np.column_stack([frame.x, [0, 1, -1] * 100]))), model, frame.replace("c", "new"))


@pytest.mark.parametrize("kind", [fastsvdd.FastSVDD, lambda **more: fastsvdd.DeepSVDD(epochs=1, **more)])
@pytest.mark.parametrize("shape", [(12, 2), (3, 13, 16)])
def test_sequences_and_images_keep_their_statistics_in_training(kind, shape):
    rows = torch.rand(240, *shape, generator=torch.Generator().manual_seed(0))
    model = kind(random_state=0).fit(rows[:200])
    guard, fresh = model.to_torch().train(), rows[200:].requires_grad_()
    guard(5 * fresh).sum().backward()
    assert fresh.grad.any()
    with torch.no_grad():
        assert_agrees(guard(fresh), model, fresh)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(2, 4, batch_first=True)

    def forward(self, windows):
        return self.cell(windows.to(next(self.parameters()).dtype))[0][:, -1]


def test_a_callers_module_still_finds_its_weights():
    windows = torch.from_numpy(gaussian(1200, 2)).view(200, 6, 2)
    model = fastsvdd.DeepSVDD(network=Recurrent(), epochs=0).fit(windows)
    assert_agrees(model.to_torch().half()(windows), model, windows)


@pytest.mark.heavy
@every_detector
def test_it_compiles_and_exports_inside_a_callers_module(make, tmp_path):
    whole, rows = Guarded(make().fit(gaussian(400, 5)).to_torch()).eval(), FRESH.float()
    rows[3, 1] = torch.nan
    example = {"args": (rows[:8],), "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)}
    torch.compiler.reset()
    backend = "inductor" if make.func is fastsvdd.FastSVDD else "aot_eager"
    expected = whole(rows)
    for graph in (
        torch.compile(whole, fullgraph=True, backend=backend),
        torch.export.export(whole, **example).module(),
    ):
        torch.testing.assert_close(graph(rows), expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    if backend == "inductor":
        pytest.importorskip("onnxruntime")
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(whole, **example, verbose=False)
        torch.testing.assert_close(tuple(program(rows)), expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
def test_tracing_a_detector_names_to_torch():
    model = fastsvdd.FastSVDD().fit(gaussian(400, 5))
    with pytest.raises(RuntimeError, match="to_torch"):
        torch.jit.trace(lambda rows: model.anomaly_score(rows), FRESH)
    assert_agrees(torch.jit.trace(model.to_torch(), FRESH[:3])(FRESH), model, FRESH)


def test_a_series_has_no_module():
    with pytest.raises(TypeError, match="torch module"):
        fastsvdd.SeriesDetector().fit(gaussian(600, 1)).to_torch()


def test_initialising_a_larger_model_leaves_its_guard_alone():
    model = fastsvdd.DeepSVDD(epochs=1, random_state=0).fit(gaussian(300, 5))
    whole = nn.Sequential(model.to_torch()).apply(lambda layer: isinstance(layer, nn.Linear) and layer.weight.zero_())
    assert_agrees(whole(FRESH), model, FRESH)


def test_a_frozen_branch_has_its_own_spectral_norm_and_needs_weights_that_train():
    network = fastsvdd.nn.WithFrozenBranch(nn.utils.parametrizations.spectral_norm(nn.Linear(30, 20)))
    assert torch.linalg.matrix_norm(network.frozen.module.weight, 2) == pytest.approx(1, rel=0.15)
    with pytest.raises(ValueError, match="no weight matrix that trains"):
        fastsvdd.nn.WithFrozenBranch(nn.Linear(3, 2).requires_grad_(False))


def test_weight_averaging_leaves_a_guards_batch_norm_alone():
    images = torch.rand(100, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    model = fastsvdd.DeepSVDD(epochs=1, random_state=0).fit(images)
    torch.optim.swa_utils.update_bn([images + 3], whole := nn.Sequential(model.to_torch()))
    with torch.no_grad():
        assert_agrees(whole(images), model, images)
