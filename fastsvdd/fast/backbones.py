"""Frozen networks as features: a caller's module, or a vision model in Hugging Face's format."""

import json
import os
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.fast.features import Features
from fastsvdd.nn.layers import BuiltInNetwork
from fastsvdd.ops.native import CPU
from fastsvdd.runtime.extras import require
from fastsvdd.runtime.modules import private_copy, seeded
from fastsvdd.storage.model_file import State

_BICUBIC = 3  # Pillow's code.
_VALUES_AT_ONCE = 1 << 19


class Embedding(Features):
    """A backbone's output, at unit length."""

    default_ridge = 0.1

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone.eval().requires_grad_(False)

    @classmethod
    def of_module(cls, module: nn.Module) -> "Embedding":
        """A copy of the caller's module. Deep SVDD's last layer has squeezed out much of what the one before shows."""
        module = private_copy(module)
        return cls(module.without_last_layer() if isinstance(module, BuiltInNetwork) else module)

    def rows_at_once(self, values: int) -> int:
        return min(super().rows_at_once(values), getattr(self.backbone, "images_at_once", 256))

    def forward(self, rows: Tensor) -> Tensor:
        return functional.normalize(self.backbone(rows).reshape(rows.shape[0], -1).float())


class VisionModel(nn.Module):
    """A transformers model behind its own resizing, cropping and normalisation. It takes images from 0 to 1."""

    def __init__(self, model: nn.Module, config: State, preprocessing: State) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model).float()
        self.config, self.preprocessing = config, preprocessing
        self._has_class_token = any(
            word in name for name in model.state_dict() for word in ("cls_token", "class_embedding")
        )

    @classmethod
    def pretrained(cls, name: str | os.PathLike[str]) -> "VisionModel":
        """No code that comes with the model runs."""
        transformers = require("transformers")
        try:
            settings, _ = transformers.PretrainedConfig.get_config_dict(name)
            config = _config_from(settings)
            preprocessing = _preprocessing_of(name)
            with seeded(0, CPU):  # For heads that the checkpoint lacks, and that are never used.
                model = transformers.AutoModel.from_pretrained(name, config=config, trust_remote_code=False)
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"backbone={name!r} cannot be loaded as a transformers vision model: {error}") from error
        return cls(model, json.loads(config.to_json_string(use_diff=False)), preprocessing)

    @classmethod
    def untrained(cls, description: State) -> "VisionModel":
        config = json.loads(description["config"])
        transformers = require("transformers")
        with seeded(0, CPU):
            model = transformers.AutoModel.from_config(_config_from(config), trust_remote_code=False)
        return cls(model, config, description["preprocessing"])

    def description(self) -> State:
        return {"config": json.dumps(self.config), "preprocessing": self.preprocessing}

    @property
    def images_at_once(self) -> int:
        height, width = self.preprocessing["crop"] or self.preprocessing["size"]
        return max(1, _VALUES_AT_ONCE // (height * width))

    def forward(self, images: Tensor) -> Tensor:
        states = self.model(pixel_values=self.pixel_values(images))
        last = states.last_hidden_state
        if last.dim() == 4:
            return states.pooler_output
        return last[:, 0] if self._has_class_token else last.mean(1)

    def pixel_values(self, images: Tensor) -> Tensor:
        steps, sides = self.preprocessing, images.shape[2:]
        size = steps["size"] or [int(steps["shortest_side"] * side / min(sides)) for side in sides]
        mode = "bicubic" if steps["bicubic"] else "bilinear"
        images = functional.interpolate(images, size, mode=mode, antialias=True)
        images = images + (images.clamp(0, 1) - images).detach()  # As 8 bits would, but leaving `explain` a gradient.
        if steps["crop"]:
            (top, height), (left, width) = (
                ((side - kept) // 2, kept) for side, kept in zip(size, steps["crop"], strict=True)
            )
            images = images[:, :, top : top + height, left : left + width]
        mean, deviation = (images.new_tensor(steps[name])[:, None, None] for name in ("mean", "deviation"))
        return (images * steps["brightest"] - mean) / deviation  # A grey image spreads over the three channels.


def _config_from(settings: State) -> Any:
    """A configuration of one of transformers' own architectures, without the settings that can name outside code."""

    def plain(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        outside = ("_implementation", "auto_map", "quantization_config")
        return {key: plain(value) for key, value in node.items() if not any(word in str(key) for word in outside)}

    return require("transformers").AutoConfig.for_model(**plain(settings))


def _preprocessing_of(name: str | os.PathLike[str]) -> State:
    automatic = require("transformers.models.auto.image_processing_auto").AutoImageProcessor
    given = json.loads(automatic.from_pretrained(name, trust_remote_code=False).to_json_string())
    size, crop, shortest = given["size"], None, given["size"].get("shortest_edge")
    if given.get("do_center_crop"):
        crop = [given["crop_size"]["height"], given["crop_size"]["width"]]
    if shortest and "crop_pct" in given:  # The rule of ResNet's and ConvNeXt's processor.
        size, crop = {"height": shortest, "width": shortest}, [shortest, shortest]
        shortest = int(shortest / given["crop_pct"]) if shortest < 384 else None
    if shortest and not crop:
        crop = [shortest, shortest]
    normalises = given.get("do_normalize", True)
    return {
        "size": None if shortest else [size["height"], size["width"]],
        "shortest_side": shortest,
        "bicubic": given.get("resample") == _BICUBIC,
        "crop": crop,
        "brightest": 255 * given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 255,
        "mean": given["image_mean"] if normalises else [0.0] * 3,
        "deviation": given["image_std"] if normalises else [1.0] * 3,
    }
