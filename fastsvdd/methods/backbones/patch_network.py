"""A pretrained network that describes each patch of an image."""

import json
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.methods.backbones import pretrained
from fastsvdd.methods.backbones.dinov2 import Dinov2
from fastsvdd.methods.backbones.pretrained import FAMILIES, family_of, normalised, preprocessing_for
from fastsvdd.ops.frozen import freeze_linear_layers, has_bfloat16
from fastsvdd.runtime.files import State
from fastsvdd.runtime.torch_settings import as_tensors

# Shallow features show texture, and deep ones shape.
_QUARTERS_USED = (2, 3, 4)  # Of a transformer's blocks.
_STAGES_KEPT, _STAGES_USED = 3, 2  # Of a convolutional network: its second and third.
_UNUSED_WEIGHTS = ("pooler.", "layernorm.", "head.")
_SETTINGS_FOR_ALL_BLOCKS = ("out_features", "out_indices", "stage_names")


class PatchNetwork(nn.Module):
    """The blocks of a pretrained model that describe patches. It takes N×C×H×W images from 0 to 1, in whole patches.

    For each of several depths it returns N×rows×columns×features. A patch's features have unit length.
    """

    def __init__(self, model: Any, settings: State, preprocessing: State, depths: list[int]) -> None:
        super().__init__()
        self.model, self.settings, self.preprocessing, self.depths = model, settings, preprocessing, depths
        self.family = FAMILIES[settings["model_type"]]
        # A convolutional network halves the image twice before its first stage, and once in each later one.
        self.patch = int(settings["patch_size"]) if self.family.patches == "tokens" else 2 ** (1 + max(depths))
        freeze_linear_layers(model)

    @classmethod
    def pretrained(cls, backbone: str | os.PathLike[str]) -> "PatchNetwork":
        """The model of that name on the hub, or in that folder, without the blocks that are not used."""
        name = os.fspath(backbone)
        settings = pretrained.read_settings(name)
        family = family_of(settings["model_type"], name, needs_patches=True)
        settings = {key: value for key, value in settings.items() if key not in _SETTINGS_FOR_ALL_BLOCKS}
        if family.patches == "tokens":
            depths = sorted({max(1, settings["num_hidden_layers"] * quarters // 4) for quarters in _QUARTERS_USED})
            settings["num_hidden_layers"] = depths[-1]
        else:
            stages = min(len(settings["depths"]), _STAGES_KEPT)
            depths = list(range(1, stages + 1))[-_STAGES_USED:]
            settings |= {"num_stages": stages} | {key: settings[key][:stages] for key in ("depths", "hidden_sizes")}
        preprocessing = preprocessing_for(pretrained.read_processor(name))
        model: Any = pretrained.read_network(name, settings, _UNUSED_WEIGHTS)
        if Dinov2.suits(complete := pretrained.settings_of(model.config)):
            return cls(Dinov2.from_published(complete, pretrained.weights_of(model)), complete, preprocessing, depths)
        return cls(model, settings, preprocessing, depths)

    def state(self) -> State:
        is_fused = isinstance(self.model, Dinov2)
        return {
            "config": json.dumps(self.settings),
            "preprocessing": self.preprocessing,
            "depths": self.depths,
            "is_fused": is_fused,
            "weights": dict(self.model.state_dict()) if is_fused else pretrained.weights_of(self.model),
        }

    @classmethod
    def restore(cls, state: State) -> "PatchNetwork":
        settings = json.loads(state["config"])
        model = (Dinov2.restore if state["is_fused"] else pretrained.restore_network)(
            settings, as_tensors(state["weights"])
        )
        return cls(model, settings, state["preprocessing"], state["depths"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Once it has run, a transformers model holds hooks that cannot be pickled."""
        return self.restore, (self.state(),)

    def forward(self, images: Tensor) -> list[Tensor]:
        grid = images.shape[2] // self.patch, images.shape[3] // self.patch
        halved = images.is_cpu and has_bfloat16() and not torch.compiler.is_compiling()
        with torch.autocast("cpu", torch.bfloat16, enabled=halved):
            states = self._hidden_states(normalised(images, self.preprocessing))
        parts = [self._on_grid(states[depth].float(), grid) for depth in self.depths]
        return [functional.normalize(part - part.mean(-1, keepdim=True), dim=-1) for part in parts]

    def _hidden_states(self, pixels: Tensor) -> Any:
        if isinstance(self.model, Dinov2):
            return self.model(pixels)
        options = {"interpolate_pos_encoding": True} if self.family.interpolates_on_request else {}
        return self.model(pixel_values=pixels, output_hidden_states=True, **options).hidden_states

    def _on_grid(self, states: Tensor, grid: tuple[int, int]) -> Tensor:
        if self.family.patches == "tokens":
            return states[:, -grid[0] * grid[1] :].unflatten(1, grid)  # Class tokens and registers come first.
        return functional.adaptive_avg_pool2d(states, grid).permute(0, 2, 3, 1)
