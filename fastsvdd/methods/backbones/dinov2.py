"""DINOv2, the default backbone for defects, on fused blocks. A saved one opens without transformers."""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.ops.frozen import FrozenBlock, FrozenLinear
from fastsvdd.runtime.files import State
from fastsvdd.runtime.torch_settings import with_weights


class Dinov2(nn.Module):
    """Maps normalised N×3×H×W images to their tokens before the first block and after each."""

    class_token: Tensor  # With its position added.
    positions: Tensor

    def __init__(self, settings: State) -> None:
        super().__init__()
        width, self.patch = settings["hidden_size"], settings["patch_size"]
        block = width, int(width * settings["mlp_ratio"]), settings["num_attention_heads"], settings["layer_norm_eps"]
        side = settings["image_size"] // self.patch
        self.embedding = FrozenLinear(torch.empty(width, 3 * self.patch**2), torch.empty(width))
        self.register_buffer("class_token", torch.empty(1, 1, width))
        self.register_buffer("positions", torch.empty(1, side, side, width))
        self.blocks = nn.ModuleList(FrozenBlock(*block) for _ in range(settings["num_hidden_layers"]))

    @staticmethod
    def suits(settings: State) -> bool:
        usual = {"model_type": "dinov2", "hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False}
        return all(settings.get(key) == value for key, value in usual.items())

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
