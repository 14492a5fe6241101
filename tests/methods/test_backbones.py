"""Named backbones, beside transformers' own preprocessing and outputs."""

import json
import pickle
from itertools import chain
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional

import fastsvdd
from fastsvdd import DefectDetector, FastSVDD
from fastsvdd.methods.backbones import FusedBlock, PatchNetwork, VisionModel
from fastsvdd.runtime import native
from tests.photographs import BACKBONES, part, write_backbone

PHOTOGRAPHS = [Image.fromarray(np.dstack([part(seed), part(seed + 50)[::-1], 255 - part(seed)])) for seed in range(24)]
heavy = pytest.mark.heavy


def as_floats(images):
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255


def their_own(folder, images, size, **options):
    """The outputs of the whole model behind its own processor, which is told not to crop."""
    from transformers import AutoModel
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder)
    resized = [image.resize(size, processor.resample) for image in images]
    pixels = processor(resized, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
    model = AutoModel.from_pretrained(folder, trust_remote_code=False)
    with torch.no_grad():
        return pixels, getattr(model, "vision_model", model)(pixel_values=pixels, output_hidden_states=True, **options)


def test_every_family_is_tested():
    assert BACKBONES.keys() == {kind.removesuffix("_vision_model") for kind in VisionModel.families}


@heavy
@pytest.mark.parametrize("kind", BACKBONES)
def test_a_family_sees_the_whole_image_as_transformers_would(kind, tmp_path):
    folder = write_backbone(tmp_path, kind)
    pixels, outputs = their_own(folder, PHOTOGRAPHS[:3], (32, 32))
    uses_class_token = kind in ("vit", "deit", "clip") or kind.startswith("dino")
    expected = outputs.last_hidden_state[:, 0] if uses_class_token else outputs.pooler_output
    model = VisionModel.pretrained(folder)
    torch.testing.assert_close(model.pixel_values(as_floats(PHOTOGRAPHS[:3])), pixels, rtol=0, atol=0.02)
    steps = model.preprocessing
    resized = (pixels * torch.tensor(steps["deviation"])[:, None, None]) + torch.tensor(steps["mean"])[:, None, None]
    for each in (model, VisionModel.restore(model.state()), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(resized), expected, rtol=1e-3, atol=1e-4)


@heavy
@pytest.mark.parametrize("kind", [kind for kind in BACKBONES if kind not in ("beit", "swin")])
def test_a_familys_patches_are_its_hidden_states(kind, tmp_path):
    folder = write_backbone(tmp_path, kind)
    options = {"interpolate_pos_encoding": True} if kind in ("vit", "deit", "clip", "siglip") else {}
    states = their_own(folder, PHOTOGRAPHS[:2], (96, 64), **options)[1].hidden_states
    if states[0].dim() == 3:
        expected = [states[depth][:, -96:].reshape(2, 8, 12, -1) for depth in (2, 3, 4)]
    else:
        expected = [functional.avg_pool2d(states[2], 2).permute(0, 2, 3, 1), states[3].permute(0, 2, 3, 1)]
    network = PatchNetwork.pretrained(folder)
    for each in (network, PatchNetwork.restore(network.state())):
        for ours, theirs in zip(each(as_floats(PHOTOGRAPHS[:2])), expected, strict=True):
            unit = functional.normalize(theirs - theirs.mean(-1, keepdim=True), dim=-1)
            assert (ours - unit).norm(dim=-1).max() < 0.005
    assert len(network.settings.get("depths", [])) < 4  # A stage that is not used is not loaded.


@heavy
@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet"])
def test_a_model_sees_the_edges_and_saves_whole_under_published_names(kind, tmp_path):
    folder = write_backbone(tmp_path / "backbone", kind)
    model, painted = FastSVDD(backbone=folder).fit(PHOTOGRAPHS), np.array(PHOTOGRAPHS[0])
    painted[:, :5] = 0
    assert model.is_anomaly([Image.fromarray(painted)]).all()
    model.save(tmp_path / "model")
    prefix = "scorer/vision_model/weights/"
    saved = {name.removeprefix(prefix) for name in load_file(tmp_path / "model") if name.startswith(prefix)}
    assert saved == load_file(folder / "model.safetensors").keys()
    with (folder / "model.safetensors").open("r+b") as weights:  # As a new download into the folder would.
        weights.write(bytes((folder / "model.safetensors").stat().st_size))
    folder.rename(tmp_path / "gone")
    loaded = fastsvdd.load(tmp_path / "model")
    assert np.array_equal(loaded.anomaly_score(PHOTOGRAPHS), model.anomaly_score(PHOTOGRAPHS))
    assert model.explain(PHOTOGRAPHS[:2]).sum() == pytest.approx(2)


@heavy
@pytest.mark.parametrize("kind", ["vit", "dinov2", "clip"])
def test_weights_open_under_the_names_that_transformers_uses_inside(kind, tmp_path):
    model, images = VisionModel.pretrained(write_backbone(tmp_path, kind)), as_floats(PHOTOGRAPHS[:2])
    restored = VisionModel.restore(model.state() | {"weights": model.model.state_dict(), "pooling": None})
    assert torch.equal(restored(images), model(images))
    whole = restored.state() | {"config": (tmp_path / "config.json").read_text()}  # As in format 1.
    assert torch.equal(VisionModel.restore(whole)(images), model(images))


@heavy
@pytest.mark.parametrize("detector", [FastSVDD, DefectDetector])
def test_a_backbone_that_cannot_serve_is_refused_with_the_cause(detector, tmp_path):
    pytest.importorskip("transformers")

    def refused(backbone, message):
        with pytest.raises(ValueError, match=message):
            detector(backbone=backbone).fit(PHOTOGRAPHS)

    refused(tmp_path, "cannot be loaded.*The folder needs config.json")
    refused(tmp_path / "absent", "cannot be loaded.*It is no folder, and could not be downloaded")
    for kind in ("vit_mae", "segformer", "mobilevit", "efficientnet", "bert"):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
        refused(tmp_path, f"is a '{kind}' model, which is not supported.*dinov2")
    weights = write_backbone(tmp_path) / "model.safetensors"
    save_file({name: values for name, values in load_file(weights).items() if "cls_token" not in name}, weights)
    refused(tmp_path, "weights are missing.*cls_token")
    weights.write_bytes(weights.read_bytes()[:999])
    refused(tmp_path, "cannot be loaded")


def test_a_token_that_is_not_finite_spoils_its_own_image_and_no_other():
    tokens = torch.zeros(3, 4, 8)
    tokens[1, 0, 0], tokens[2, 0, 0] = torch.nan, torch.inf
    results = FusedBlock(8, 8, 2, 1e-5).requires_grad_(False)(tokens)
    assert results[0].isfinite().all()
    assert results[1:, 0].isnan().all()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 260), st.integers(1, 5), st.sampled_from([3, 16, 70]), st.integers(1, 99), st.integers(2, 5))
def test_the_fused_block_is_torchs_encoder_layer(tokens, heads, head_width, hidden, threads):
    torch.manual_seed(tokens)
    width = heads * head_width
    theirs = torch.nn.TransformerEncoderLayer(width, heads, hidden, 0, "gelu", batch_first=True, norm_first=True)
    theirs.requires_grad_(False).linear1.weight.mul_(8)  # So that GELU's tails are reached.
    attention = theirs.self_attn
    parts = [theirs.norm1, attention, attention.out_proj, theirs.norm2, theirs.linear1, theirs.linear2]
    layers = [[values.add_(0.1 * torch.randn_like(values)) for values in part.parameters(False)] for part in parts]
    block, inputs = FusedBlock(width, hidden, heads, 1e-5).requires_grad_(False), torch.randn(2, tokens, width)
    for ours, values in zip(block.parameters(), chain(*layers), strict=True):
        ours.copy_(values)
    expected = theirs(inputs)
    packed = native.module.TransformerBlock([[part.numpy() for part in pair] for pair in layers], heads, 1e-5)
    alone = packed.apply(inputs[0].numpy(), 1)
    assert np.array_equal(packed.apply(inputs[0].numpy(), threads), alone)
    assert np.linalg.norm(alone - expected[0].numpy()) < 2e-3 * expected[0].norm()
    assert (block(inputs) - expected).norm() < 2e-3 * expected.norm()


@heavy
@pytest.mark.parametrize("network", [VisionModel, PatchNetwork])
def test_a_cached_backbone_opens_without_asking_the_hub(network, tmp_path, monkeypatch):
    cached, revision = tmp_path / "models--somebody--tiny", "0" * 40
    write_backbone(cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with mock.patch("socket.getaddrinfo", side_effect=SystemExit("the hub was asked")):
        assert network.pretrained("somebody/tiny").settings["hidden_size"] == 32
