"""Photographs of a made-up part, and backbones small enough for quick tests."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_TOKENS = _BLOCKS | {"intermediate_size": 48}
_STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
_SQUARE = {"size": {"height": 32, "width": 32}}
_CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}, "do_center_crop": True}
_CONVNEXT = "ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}

# By model_type: the configuration, and the image processor with its settings.
BACKBONES = {
    "dinov2": (_BLOCKS, "BitImageProcessor", _CROPPED),
    "dinov2_with_registers": (_BLOCKS, "BitImageProcessor", _CROPPED),
    "dinov3_vit": (_TOKENS | {"num_register_tokens": 2}, "ViTImageProcessor", _SQUARE),
    "vit": (_TOKENS, "ViTImageProcessor", _SQUARE),
    "deit": (_TOKENS, "DeiTImageProcessor", _CROPPED | {"size": {"height": 40, "width": 40}}),
    "clip": ({"vision_config": _TOKENS, "text_config": _TEXT}, "CLIPImageProcessor", _CROPPED),
    "siglip": ({"vision_config": _TOKENS, "text_config": _TEXT}, "SiglipImageProcessor", _SQUARE),
    "resnet": (_STAGES | {"embedding_size": 8}, *_CONVNEXT),
    "regnet": (_STAGES | {"embedding_size": 8, "groups_width": 8}, *_CONVNEXT),
    "convnext": (_STAGES, *_CONVNEXT),
    "convnextv2": (_STAGES, *_CONVNEXT),
    "beit": (_TOKENS, "BeitImageProcessor", _SQUARE | {"do_center_crop": False}),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
        "ViTImageProcessor",
        _SQUARE,
    ),
}


def write_backbone(folder, kind="dinov2", **changes):
    """Writes a random model, which comes with code that must never run."""
    transformers = pytest.importorskip("transformers")
    settings, processor, steps = BACKBONES[kind]
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    config.auto_map = {"AutoModel": "planted.Model"}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    with torch.no_grad():  # New biases are all 0 and new scales all 1, which would hide a mistake in using them.
        for values in model.parameters():
            values += 0.05 * torch.randn_like(values)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": processor, **steps}))
    (folder / "planted.py").write_text("raise SystemExit('code that came with the model ran')")
    return folder


def part(seed, width=96, height=64, spot=None):
    """An 8-bit grey photograph of a striped plate, with a dark ``spot`` (left, top, right, bottom)."""
    rng = np.random.default_rng(seed)
    stripes = 140 + 30 * np.sin(np.arange(width) * 50 / width + rng.uniform(0, 0.5))
    pixels = (stripes + rng.normal(0, 4, (height, width))).astype(np.uint8)
    if spot:
        pixels[spot[1] : spot[3], spot[0] : spot[2]] = 10
    return pixels


def write_folder(folder, images, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{number:03}{suffix}")
    return folder
