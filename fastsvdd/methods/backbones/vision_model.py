"""A pretrained network that describes a whole image by one vector."""

import json
import os
from typing import Any

from torch import Tensor, nn

from fastsvdd.methods.backbones import checkpoints
from fastsvdd.methods.backbones.families import Pooling, family_of
from fastsvdd.methods.backbones.preprocessing import normalised, preprocessing_for
from fastsvdd.methods.backbones.resizing import resized
from fastsvdd.runtime.files import State
from fastsvdd.runtime.torch_settings import as_tensors

_PIXELS_AT_ONCE = 1 << 19


class VisionModel(nn.Module):
    """A transformers model behind its own resizing and normalisation. It takes N×C×H×W images from 0 to 1."""

    def __init__(self, model: nn.Module, settings: State, preprocessing: State, pooling: Pooling | None) -> None:
        super().__init__()
        self.model, self.settings, self.preprocessing, self.pooling = model, settings, preprocessing, pooling

    @classmethod
    def pretrained(cls, backbone: str | os.PathLike[str]) -> "VisionModel":
        """The model of that name on the hub, or in that folder."""
        name = os.fspath(backbone)
        settings = checkpoints.read_settings(name)
        family = family_of(settings["model_type"], name, needs_patches=False)
        preprocessing = preprocessing_for(checkpoints.read_processor(name))
        model: Any = checkpoints.read_network(name, settings, () if family.pooling == "pooler" else ("pooler.",))
        return cls(model, checkpoints.settings_of(model.config), preprocessing, family.pooling)

    def state(self) -> State:
        return {
            "config": json.dumps(self.settings),
            "preprocessing": self.preprocessing,
            "pooling": self.pooling,
            "weights": checkpoints.weights_of(self.model),
        }

    @classmethod
    def restore(cls, state: State) -> "VisionModel":
        """Format 1 allowed any architecture, had a crop, and named no pooling."""
        settings = json.loads(state["config"])
        model = checkpoints.restore_network(settings, as_tensors(state["weights"]))
        return cls(model, settings, state["preprocessing"], state.get("pooling"))

    @property
    def images_at_once(self) -> int:
        height, width = self.preprocessing["crop"] or self.preprocessing["size"]
        return max(1, _PIXELS_AT_ONCE // (height * width))

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(pixel_values=self.pixel_values(images))
        states = outputs.last_hidden_state
        pooling = self.pooling or self._pooling_of_format_1(states)
        if pooling == "pooler":
            return outputs.pooler_output
        return states[:, 0] if pooling == "class token" else states.mean(1)

    def pixel_values(self, images: Tensor) -> Tensor:
        steps, sides = self.preprocessing, images.shape[2:]
        size = steps["size"] or [int(steps["shortest_side"] * side / min(sides)) for side in sides]
        images = resized(images, size, "bicubic" if steps["bicubic"] else "bilinear")
        images = images + (images.clamp(0, 1) - images).detach()  # As 8 bits would, but leaving `explain` a gradient.
        if steps["crop"]:
            (top, height), (left, width) = (
                ((side - kept) // 2, kept) for side, kept in zip(size, steps["crop"], strict=True)
            )
            images = images[:, :, top : top + height, left : left + width]
        return normalised(images, steps)

    def _pooling_of_format_1(self, states: Tensor) -> Pooling:
        if states.dim() == 4:
            return "pooler"
        names = " ".join(name for name, _ in self.model.named_parameters())
        return "class token" if "cls_token" in names or "class_embedding" in names else "mean"
