"""``DefectDetector``, mostly with a tiny random backbone."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from sklearn.base import clone

import fastsvdd
from fastsvdd import DefectDetector
from fastsvdd.methods.backbones import PatchNetwork
from fastsvdd.methods.defects import detector
from fastsvdd.methods.defects.scorer import Finding, describe, seen_size
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import cover
from tests.photographs import part, write_backbone, write_folder
from tests.stand_in_device import stand_in_device

pytestmark = pytest.mark.heavy

SPOT = (60, 16, 76, 32)
GOOD, FRESH = [part(seed) for seed in range(40)], [part(seed) for seed in range(100, 160)]
BAD = [part(seed, spot=SPOT) for seed in range(200, 206)]


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    return DefectDetector(write_backbone(tmp_path_factory.mktemp("backbone")), size=80, random_state=0)


@pytest.fixture(scope="module")
def model(blank):
    return clone(blank).fit(GOOD)


def overlap(a, b):
    """The area that two boxes share, over the area of their union."""
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - shared)


def test_defects_are_flagged_and_good_parts_have_no_boxes(model):
    flagged = model.is_anomaly(FRESH + BAD)
    assert flagged[-6:].all()
    assert flagged[:-6].mean() <= 0.15
    assert [bool(boxes) for boxes in model.defects(FRESH + BAD)] == flagged.tolist()
    assert model.p_value(BAD) == pytest.approx(1 / 41)
    assert list(pd.DataFrame(model.defects(BAD[0])[0])) == ["left", "top", "right", "bottom", "score"]


@pytest.mark.parametrize(("across", "down"), [(1, 1), (7, 7), (2, 3)])
def test_maps_and_boxes_are_in_the_photographs_own_pixels(model, across, down):
    photograph, spot = BAD[0].repeat(down, 0).repeat(across, 1), np.multiply(SPOT, [across, down] * 2)
    (heat,), (boxes,) = model.defect_maps(photograph), model.defects(photograph)
    y, x = np.unravel_index(heat.argmax(), photograph.shape)
    assert heat.shape == photograph.shape
    assert spot[0] <= x < spot[2]
    assert spot[1] <= y < spot[3]
    assert overlap(boxes[0], spot) > 0.2
    assert model.explain(photograph)[0].sum() == pytest.approx(1)


def test_the_corners_are_seen(model):
    corners = [(0, 0, 8, 8), (88, 0, 96, 8), (0, 56, 8, 64), (88, 56, 96, 64)]
    found = model.defects([part(0, spot=corner) for corner in corners])
    assert all(overlap(boxes[0], corner) for boxes, corner in zip(found, corners, strict=True))


def test_a_blank_frame_and_a_part_that_is_hot_all_over_are_flagged(blank):
    def thermal(pixels, heat=0):
        return pixels.astype(np.uint16) + 7700 + heat

    model = clone(blank).fit([thermal(part(seed)) for seed in range(99)])  # Enough for any random backbone.
    assert model.is_anomaly([thermal(FRESH[0], 30), thermal(0 * FRESH[0], 140), thermal(BAD[0])]).all()
    assert model.is_anomaly(list(map(thermal, FRESH))).mean() <= 0.15


@pytest.mark.parametrize(("count", "rate"), [(1, "50.0%"), (2, "33.3%"), (8, "11.1%")])
def test_few_photographs_work_and_state_their_rate(blank, count, rate):
    with pytest.warns(UserWarning, match=rate):
        model = clone(blank).fit(GOOD[:count])
    assert model.is_anomaly(BAD).all()
    assert model.is_anomaly(FRESH).mean() < 0.75


def test_one_photograph_is_enough_to_find_a_fainter_spot(blank):
    with pytest.warns(UserWarning, match="calibration scores"):
        model = clone(blank).fit(GOOD[:1])
    assert model.is_anomaly(np.maximum(BAD[0], 40)).all()


def test_copies_and_groups_are_left_out_together(blank, model):
    assert clone(blank).fit(GOOD * 2).threshold_ == model.threshold_
    again = [pixels + np.eye(64, 96, dtype=np.uint8) for pixels in GOOD]
    assert clone(blank).fit(GOOD + again, groups=list(range(40)) * 2).is_anomaly(FRESH).mean() <= 0.15


def test_defective_training_photographs_do_not_hide_their_like(blank):
    with pytest.warns(UserWarning, match="3 of the 43 training photographs look defective.*image 40, image 41"):
        labels = (model := clone(blank)).fit_predict(GOOD + BAD[:3])
    assert model.suspects_.tolist() == [40, 41, 42]
    assert model.is_anomaly(BAD[3:]).all()
    assert (labels[40:] == -1).all()
    assert (labels[:40] == -1).sum() <= 2
    assert not clone(blank).set_params(nu=0).fit(GOOD + BAD[:3]).suspects_.size


def test_photographs_beyond_memory_are_learned_in_batches(blank, monkeypatch):
    monkeypatch.setattr(detector, "_BYTES_CACHED", 10**5)
    monkeypatch.setattr(detector, "_PATCHES_AT_ONCE", 1000)
    monkeypatch.setattr(detector, "_CENTERS", 300)
    model = clone(blank).fit(GOOD)
    assert all(len(memory.centers) <= 300 for memory in model.model_.scorer.memories)
    assert model.is_anomaly(BAD).all()
    assert model.is_anomaly(FRESH).mean() <= 0.15


def test_a_larger_size_finds_a_speck_in_tiles_of_bounded_size(blank, monkeypatch):
    areas, forward = [], PatchNetwork.forward
    monkeypatch.setattr(PatchNetwork, "forward", lambda self, x: areas.append(x[0, 0].numel()) or forward(self, x))
    with pytest.warns(UserWarning, match="calibration scores"):
        model = clone(blank).set_params(size=400).fit([part(seed, 500, 320) for seed in range(4)])
    assert overlap(model.defects(part(9, 500, 320, (401, 200, 405, 204)))[0][0], (401, 200, 405, 204))
    assert max(areas) <= (26 * 8) ** 2


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 70))
def test_tiles_put_every_patch_in_its_place(rows, columns):
    def network(images):
        return [images[:, :, ::2, ::2].permute(0, 2, 3, 1)]

    network.patch, network.depths = 2, [1]
    images = torch.arange(4.0 * rows * columns).reshape(1, 1, 2 * rows, 2 * columns)
    assert torch.equal(describe(network, images)[0][..., :1], network(images)[0])


@given(st.integers(1, 9000), st.integers(1, 9000))
@settings(derandomize=True)
def test_a_photograph_is_seen_at_about_the_area_asked_for(width, height):
    seen = seen_size((width, height), 280, 14)
    assert seen[0] * seen[1] == pytest.approx(280**2, rel=0.05)
    assert (seen[0] - seen[1]) * (width - height) >= 0


def test_centres_cover_a_rare_pattern_and_no_point_twice():
    points = np.random.default_rng(0).normal(size=(5000, 4)).astype(np.float32)
    points[7] += 30
    assert 7 in cover(points, 100, np.random.default_rng(0))
    assert len(cover(points[:3].repeat(500, 0), 100, np.random.default_rng(0))) < 20


def test_boxes_are_separate_and_ordered():
    distances = torch.zeros(10, 20)
    distances[2:4, 3:5], distances[7:9, 18:] = 1, 2
    first, second = Finding(distances, (200, 100)).defects(0.7)
    assert (first.right, first.score, second) == (200, 2, (30, 20, 50, 40, 1))


def test_a_model_is_saved_pickled_and_calibrated(model, tmp_path):
    model.save(tmp_path / "model")
    for copy in (fastsvdd.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.get_params()["size"] == 80
        assert copy.defects(BAD) == model.defects(BAD)
        assert copy.calibrate(false_alarm_rate=0.5).threshold_ < model.threshold_
    assert copy.calibrate(write_folder(tmp_path / "fresh", FRESH), 0.1).is_anomaly(FRESH).sum() == 5
    with pytest.raises(ValueError, match="training rows"):
        copy.calibrate(GOOD)


def test_the_onnx_graph_scores_photographs_of_the_training_size(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model.to_onnx(tmp_path / "model.onnx")
    images = np.float32(FRESH[:2] + BAD[:3])[:, None] / 255
    scores, flagged = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": images})
    np.testing.assert_allclose(scores, model.anomaly_score(images), rtol=0.01)
    assert flagged[2:].all()


@pytest.mark.parametrize(
    "setting",
    [{"size": 4}, {"size": 10**6}, {"size": 2.5}, {"nu": 0.9}, {"false_alarm_rate": None}, {"backbone": None}],
)
def test_bad_parameters_are_named(blank, setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        clone(blank).set_params(**setting).fit(GOOD)


def test_the_default_backbone_finds_a_scratch():
    pytest.importorskip("transformers")
    good = [Image.fromarray(part(seed, 400, 300)) for seed in range(7)]
    scratched = good.pop()
    ImageDraw.Draw(scratched).line((250, 80, 300, 110), fill=60, width=2)
    with pytest.warns(UserWarning, match="calibration scores"):
        model = DefectDetector(random_state=0).fit(good)
    assert overlap(model.defects(scratched)[0][0], (250, 80, 300, 110)) > 0.2


def test_a_gpu_finds_the_same_and_sends_back_only_distances(blank):
    with stand_in_device() as gpus:
        model = clone(blank).set_params(device="cuda:1").fit(GOOD[:20])
        (heat,) = model.defect_maps(BAD[0])
        gpus.downloads.clear()
        scores = model.anomaly_score(BAD[0])
        assert sum(gpus.downloads) < 1000
    model.set_params(device=None)
    np.testing.assert_allclose(model.anomaly_score(BAD[0]), scores, rtol=0.1)
    np.testing.assert_allclose(model.defect_maps(BAD[0])[0], heat, rtol=0.2)


def test_a_plain_background_gets_the_same_scores_in_integers_and_in_floats(monkeypatch):
    """The backbone magnifies noise of one grey level there, and rounding with it. Bfloat16 was off by half."""
    pytest.importorskip("transformers")
    radii = np.hypot(*np.mgrid[-100:100, -100:100])
    noise = np.random.default_rng(0).normal(size=(14, 200, 200))
    washers = (np.where((radii > 30) & (radii < 65), 25, 250) + noise).round().astype(np.uint8)
    model = DefectDetector(size=168, false_alarm_rate=0.1, random_state=0).fit(washers[:10])
    scores = model.anomaly_score(washers[10:])
    monkeypatch.setattr(native.module, "instruction_set", "baseline")
    np.testing.assert_allclose(model.anomaly_score(washers[10:]), scores, atol=0.1 * model.threshold_)


def test_a_file_with_a_threshold_of_zero_is_refused(model, tmp_path):
    fitted = model.model_
    replace(fitted, calibration=replace(fitted.calibration, threshold=0.0)).save(tmp_path / "model")
    with pytest.raises(ValueError, match="its threshold cannot be 0"):
        fastsvdd.load(tmp_path / "model")


def test_the_torch_module_scores_photographs_and_has_a_gradient(model):
    guard, images = model.to_torch(), torch.tensor(np.float32(FRESH[:2] + BAD[:3])[:, None] / 255)
    np.testing.assert_allclose(guard(images), model.anomaly_score(images), rtol=0.01)
    scores = guard(images.requires_grad_())
    np.testing.assert_allclose(scores.detach(), model.anomaly_score(images), rtol=0.01)
    assert torch.autograd.grad(scores.sum(), images)[0].any()
