"""A pretrained network that describes each patch of an image."""

import json
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.methods.backbones.pretrained import (
    FAMILIES,
    Backbone,
    normalised,
    read_network,
    read_settings,
    restore_network,
    settings_of,
    weights_of,
)
from fastsvdd.runtime import native
from fastsvdd.runtime.files import State
from fastsvdd.runtime.torch_settings import as_tensors, with_weights

# Shallow features show texture, and deep ones shape.
_DEPTHS_USED = (0.5, 0.75, 1)  # As shares of a transformer's blocks.
_STAGES_KEPT, _STAGES_USED = 3, 2  # Of a convolutional network: its second and third.
_UNUSED_WEIGHTS = ("pooler.", "layernorm.", "head.")
_PLAIN_DINOV2 = {"model_type": "dinov2", "hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False}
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

    @classmethod
    def pretrained(cls, backbone: Backbone) -> "PatchNetwork":
        """The model of that name on the hub, or in that folder, without the blocks that are not used."""
        settings, family, preprocessing = read_settings(backbone, needs_patches=True)
        settings = {key: value for key, value in settings.items() if key not in _SETTINGS_FOR_ALL_BLOCKS}
        if family.patches == "tokens":
            depths = sorted({max(1, int(settings["num_hidden_layers"] * share)) for share in _DEPTHS_USED})
        else:
            stages = min(len(settings["depths"]), _STAGES_KEPT)
            depths = list(range(1, stages + 1))[-_STAGES_USED:]
            settings |= {"num_stages": stages} | {key: settings[key][:stages] for key in ("depths", "hidden_sizes")}
        model = read_network(backbone, settings, _UNUSED_WEIGHTS)
        if _PLAIN_DINOV2.items() <= (complete := settings_of(model.config)).items():
            model, settings = Dinov2.from_published(complete, weights_of(model)), complete
        return cls(model, settings, preprocessing, depths)

    def state(self) -> State:
        return {
            "config": json.dumps(self.settings),
            "preprocessing": self.preprocessing,
            "depths": self.depths,
            "is_fused": isinstance(self.model, Dinov2),
            "weights": weights_of(self.model),
        }

    @classmethod
    def restore(cls, state: State) -> "PatchNetwork":
        settings = json.loads(state["config"])
        model = (Dinov2.restore if state["is_fused"] else restore_network)(settings, as_tensors(state["weights"]))
        return cls(model, settings, state["preprocessing"], state["depths"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Once it has run, a model holds transformers' hooks or native blocks, which cannot be pickled."""
        return self.restore, (self.state(),)

    def forward(self, images: Tensor) -> list[Tensor]:
        grid = images.shape[2] // self.patch, images.shape[3] // self.patch
        pixels = normalised(images, self.preprocessing)
        if isinstance(self.model, Dinov2):
            states = self.model(pixels)
        else:
            options = {"interpolate_pos_encoding": True} if self.family.interpolates_on_request else {}
            states = self.model(pixel_values=pixels, output_hidden_states=True, **options).hidden_states
        parts = [self._on_grid(states[depth], grid) for depth in self.depths]
        return [functional.normalize(part - part.mean(-1, keepdim=True), dim=-1) for part in parts]

    def _on_grid(self, states: Tensor, grid: tuple[int, int]) -> Tensor:
        if self.family.patches == "tokens":
            return states[:, -grid[0] * grid[1] :].unflatten(1, grid)  # Class tokens and registers come first.
        return functional.adaptive_avg_pool2d(states, grid).permute(0, 2, 3, 1)


class Dinov2(nn.Module):
    """The default backbone, on fused blocks. A saved one opens without transformers.

    It maps normalised N×3×H×W images to their tokens before the first block and after each.
    """

    def __init__(self, settings: State) -> None:
        super().__init__()
        width, self.patch = settings["hidden_size"], settings["patch_size"]
        block = width, int(width * settings["mlp_ratio"]), settings["num_attention_heads"], settings["layer_norm_eps"]
        side = settings["image_size"] // self.patch
        self.embedding = nn.Linear(3 * self.patch**2, width)
        self.class_token = nn.Buffer(torch.empty(1, 1, width))  # With its position added.
        self.positions = nn.Buffer(torch.empty(1, side, side, width))
        self.blocks = nn.ModuleList(FusedBlock(*block) for _ in range(settings["num_hidden_layers"]))

    @classmethod
    def restore(cls, settings: State, weights: dict[str, Tensor]) -> "Dinov2":
        """From its own ``state_dict``."""
        with torch.device("meta"):
            network = cls(settings)
        return with_weights(network, weights).requires_grad_(False)

    @classmethod
    def from_published(cls, settings: State, given: dict[str, Tensor]) -> "Dinov2":
        """From the weights of a published checkpoint. Each layer scale is folded into the layer before it."""
        positions, side = given["embeddings.position_embeddings"], settings["image_size"] // settings["patch_size"]
        weights = {
            "embedding.weight": given["embeddings.patch_embeddings.projection.weight"].flatten(1),
            "embedding.bias": given["embeddings.patch_embeddings.projection.bias"],
            "class_token": given["embeddings.cls_token"] + positions[:, :1],
            "positions": positions[:, 1:].unflatten(1, (side, side)),
        }
        for block, kind in product(range(settings["num_hidden_layers"]), ("weight", "bias")):
            prefix, shape = f"encoder.layer.{block}.", (-1, 1) if kind == "weight" else (-1,)
            own = {name.removeprefix(prefix).removesuffix(f".{kind}"): part for name, part in given.items()}
            projections = [own[f"attention.attention.{name}"] for name in ("query", "key", "value")]
            layers = {
                "attention_norm": own["norm1"],
                "queries_keys_values": torch.cat(projections),
                "merge": own["attention.output.dense"] * own["layer_scale1.lambda1"].reshape(shape),
                "dense_norm": own["norm2"],
                "expand": own["mlp.fc1"],
                "contract": own["mlp.fc2"] * own["layer_scale2.lambda1"].reshape(shape),
            }
            weights |= {f"blocks.{block}.{name}.{kind}": part for name, part in layers.items()}
        return cls.restore(settings, {name: part.clone() for name, part in weights.items()})

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = images.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch)).permute(0, 2, 4, 1, 3, 5)
        positions = functional.interpolate(self.positions.permute(0, 3, 1, 2), patches.shape[1:3], mode="bicubic")
        tokens = (self.embedding(patches.flatten(3)) + positions.permute(0, 2, 3, 1)).flatten(1, 2)
        states = [torch.cat([self.class_token.expand(images.shape[0], -1, -1), tokens], 1)]
        for block in self.blocks:
            states.append(block(states[-1]))
        return states


class FusedBlock(nn.Module):
    """A transformer's block with its layer norms first and GELU, for N × tokens × width.

    With AVX2 or AVX-512 it runs natively in 16-bit integers. Bfloat16 is no alternative: its error is ten times as
    large, and on a plain background that changes verdicts. On a GPU and in an exported graph it is plain float32.
    """

    def __init__(self, width: int, hidden: int, heads: int, epsilon: float) -> None:
        super().__init__()
        self.heads = heads
        # The native code takes the layers in this order.
        self.attention_norm = nn.LayerNorm(width, epsilon)
        self.queries_keys_values, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.dense_norm = nn.LayerNorm(width, epsilon)
        self.expand, self.contract = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.is_cpu and not torch.compiler.is_compiling() and native.module.instruction_set != "baseline":
            return torch.stack(
                [torch.from_numpy(self._packed.apply(image, native.threads())) for image in tokens.numpy()]
            )
        projected = self.queries_keys_values(self.attention_norm(tokens)).unflatten(2, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4).unbind())
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.contract(functional.gelu(self.expand(self.dense_norm(tokens))))

    @cached_property
    def _packed(self) -> Any:
        layers = [[part.numpy() for part in layer.parameters()] for layer in self.children()]
        return native.module.FixedPointLayer.block(layers, self.heads, self.dense_norm.eps)
