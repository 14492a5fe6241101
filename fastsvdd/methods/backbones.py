"""Pretrained networks from the hub, a folder or a model file. No code that comes with a model runs."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from copy import deepcopy
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.ops.bridge import unobserved
from fastsvdd.runtime import native
from fastsvdd.runtime.files import State
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.reporting import require
from fastsvdd.runtime.torch_settings import as_tensors, seeded, with_weights

_VISION_TOWER = "vision_model."  # In the checkpoints of models that also read text.
_OUTSIDE_CODE = "_implementation|auto_map|quantization_config"  # Settings that can name code.
_PLAIN_DINOV2 = {"model_type": "dinov2", "hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False}

# Shallow features show texture, and deep ones shape.
_DEPTHS_USED = (0.5, 0.75, 1)  # As shares of a transformer's blocks.
_STAGES_USED = (2, 3)  # Of a convolutional network.

# Architectures by their model_type. Each is tested against transformers' own preprocessing and outputs.
_WITH_CLASS_TOKEN = ("dinov2", "dinov2_with_registers", "dinov3_vit", "vit", "deit", "clip_vision_model")
_CONVOLUTIONAL = ("resnet", "regnet", "convnext", "convnextv2")
_OF_ANY_SIZE = (*_WITH_CLASS_TOKEN, "siglip_vision_model", *_CONVOLUTIONAL)


class Backbone(nn.Module):
    """A network behind its own normalisation. It takes N×C×H×W images from 0 to 1.

    ``description`` is what a model file holds beside the weights: the network's "config" as JSON, its "preprocessing",
    and which of its outputs are used.
    """

    families: tuple[str, ...]
    _read_network: Any  # From a name and settings, the network and which of its outputs are used.

    def __init__(self, model: Any, description: State) -> None:
        super().__init__()
        self.model, self.description = model, description
        self.settings, self.preprocessing = json.loads(description["config"]), description["preprocessing"]

    @classmethod
    def pretrained(cls, backbone: str | os.PathLike[str]) -> Self:
        """The model in that folder, or of that name in the cache, or else on the hub."""
        name, hub = os.fspath(backbone), require("transformers").utils.hub
        is_folder = Path(name).is_dir()
        try:
            # The hub takes long to fail when it is down, and its client asks it even for "local files only".
            with suppress(OSError, ValueError):
                if not is_folder and isinstance(config := hub.try_to_load_from_cache(name, "config.json"), str):
                    return cls._read(str(Path(config).parent))
            return cls._read(name)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # The hub's client, safetensors and transformers each have errors of their own.
            cure = (
                " The folder needs config.json, preprocessor_config.json and the weights."
                if is_folder
                else " It is no folder, and could not be downloaded from huggingface.co. Check the name and the "
                f"connection, or run `hf download {name} --local-dir FOLDER` elsewhere and give that folder."
            )
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ValueError(
                f"backbone={name!r} cannot be loaded: {cause}.{cure * isinstance(error, OSError)}"
            ) from error

    def state(self) -> State:
        return {**self.description, "weights": _published_weights(self.model)}

    @classmethod
    def restore(cls, state: State) -> Self:
        """It also takes weights under the names that transformers uses inside."""
        description = dict(state)
        settings, weights = json.loads(state["config"]), as_tensors(description.pop("weights"))
        if state.get("is_fused"):
            with torch.device("meta"):
                network = Dinov2(settings)
            return cls(with_weights(network, weights).requires_grad_(False), description)
        tower = _VISION_TOWER * ("vision_config" in settings)  # Format 1 has the whole model's settings.
        weights = {tower + name: tensor for name, tensor in weights.items()}
        return cls(_load(None, settings, tower, state_dict=weights), description)

    def normalised(self, images: Tensor) -> Tensor:
        """Images in the network's units. A grey one spreads over the three channels."""
        steps = self.preprocessing
        mean, deviation = (images.new_tensor(steps[name]).reshape(-1, 1, 1) for name in ("mean", "deviation"))
        return ((images * steps["brightest"] - mean) / deviation).expand(-1, 3, -1, -1)

    @classmethod
    def _read(cls, name: str) -> Self:
        settings, _ = require("transformers").PretrainedConfig.get_config_dict(name)
        if "model_type" not in settings:
            raise OSError("it has no config.json with a model_type")
        if settings["model_type"] in ("clip", "siglip"):  # These also read text.
            settings = _config_from(settings).vision_config.to_dict()
        if (kind := settings["model_type"]) not in cls.families:
            raise ValueError(
                f"it is a {kind!r} model, which is not supported by this detector. Use one of these families: "
                f"{', '.join(cls.families)}"
            )
        model, description = cls._read_network(name, settings)
        description |= {"config": model.config.to_json_string(use_diff=False), "preprocessing": _preprocessing(name)}
        if description.get("is_fused"):
            return cls.restore(description | {"weights": _fused(_published_weights(model), model.config)})
        return cls(model, description)


class VisionModel(Backbone):
    """Resizes images as the network's own processor does, and describes each as a whole."""

    families = (*_OF_ANY_SIZE, "beit", "swin")
    images_at_once = 10  # This bounds the memory of a forward pass.

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(pixel_values=self.pixel_values(images))
        states, pooling = outputs.last_hidden_state, self.description.get("pooling")
        if pooling == "pooler" or states.dim() == 4:
            return outputs.pooler_output
        # Format 1 allowed any architecture, and named no pooling.
        has_class_token = pooling or any("cls_token" in name or "class_embedding" in name for name in self.state_dict())
        return states[:, 0] if has_class_token else states.mean(1)

    def pixel_values(self, images: Tensor) -> Tensor:
        steps, sides = self.preprocessing, images.shape[2:]
        size = steps["size"] or [int(steps["shortest_side"] * side / min(sides)) for side in sides]
        # Resizing has no deterministic gradient on CUDA.
        place = CPU if images.requires_grad and torch.are_deterministic_algorithms_enabled() else images.device
        mode = "bicubic" if steps["bicubic"] else "bilinear"
        images = functional.interpolate(images.to(place), size, mode=mode, antialias=True).to(images.device)
        images = images + (images.clamp(0, 1) - images).detach()  # As 8 bits would, but leaving `explain` a gradient.
        for axis, kept in enumerate(steps["crop"] or (), 2):  # Only in format 1.
            images = images.narrow(axis, (images.shape[axis] - kept) // 2, kept)
        return self.normalised(images)

    @staticmethod
    def _read_network(name: str, settings: State) -> tuple[Any, State]:
        if settings["model_type"] in _WITH_CLASS_TOKEN:
            return _load(name, settings, "(?!pooler)"), {"pooling": "class token"}
        return _load(name, settings), {"pooling": "pooler"}


class PatchNetwork(Backbone):
    """Describes each patch of images whose sides are whole patches.

    For each of its ``depths`` it returns N × rows × columns × features. A patch's features have unit length.
    """

    families = _OF_ANY_SIZE

    def __init__(self, model: Any, description: State) -> None:
        super().__init__(model, description)
        self.depths = description["depths"]
        # A convolutional network halves the image twice before its first stage, and once in each later one.
        self.has_tokens = self.settings["model_type"] not in _CONVOLUTIONAL
        self.patch = int(self.settings["patch_size"]) if self.has_tokens else 2 ** (1 + max(self.depths))

    def __reduce__(self) -> tuple[Any, ...]:
        """Once it has run, a model holds transformers' hooks or native blocks, which cannot be pickled."""
        return self.restore, (self.state(),)

    def forward(self, images: Tensor) -> list[Tensor]:
        rows, columns = (side // self.patch for side in images.shape[2:])
        pixels = self.normalised(images)
        if isinstance(self.model, Dinov2):
            states = self.model(pixels)
        else:  # A family that takes any size anyway ignores the request to interpolate.
            states = self.model(pixels, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states
        grids = [
            states[depth][:, -rows * columns :].unflatten(1, (rows, columns))  # Class tokens and registers come first.
            if self.has_tokens
            else functional.adaptive_avg_pool2d(states[depth], (rows, columns)).movedim(1, -1)
            for depth in self.depths
        ]
        return [functional.normalize(grid - grid.mean(-1, keepdim=True), dim=-1) for grid in grids]

    @staticmethod
    def _read_network(name: str, settings: State) -> tuple[Any, State]:
        if settings["model_type"] in _CONVOLUTIONAL:  # The later stages are not loaded.
            depths = sorted({min(stage, len(settings["depths"])) for stage in _STAGES_USED})
            settings |= {key: settings[key][: depths[-1]] for key in ("depths", "hidden_sizes")}
            settings |= {"num_stages": depths[-1], "out_features": None, "out_indices": None}
            settings.pop("stage_names", None)
        else:
            depths = sorted({max(1, int(settings["num_hidden_layers"] * share)) for share in _DEPTHS_USED})
        model = _load(name, settings, "(?!pooler|layernorm|head)")
        return model, {"depths": depths, "is_fused": _PLAIN_DINOV2.items() <= model.config.to_dict().items()}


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

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = functional.pixel_unshuffle(images, self.patch)
        positions = functional.interpolate(self.positions.movedim(-1, 1), patches.shape[2:], mode="bicubic")
        tokens = self.embedding(patches.flatten(2).mT) + positions.flatten(2).mT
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
        is_plain = unobserved((tokens,)) and tokens.is_cpu and not tokens.requires_grad
        if is_plain and native.module.instruction_set != "baseline":
            return torch.from_numpy(np.stack([self._packed.apply(image, native.threads()) for image in tokens.numpy()]))
        projected = self.queries_keys_values(self.attention_norm(tokens)).unflatten(2, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4).unbind())
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.contract(functional.gelu(self.expand(self.dense_norm(tokens))))

    @cached_property
    def _packed(self) -> Any:
        layers = [[part.numpy() for part in layer.parameters()] for layer in self.children()]
        return native.module.TransformerBlock(layers, self.heads, self.dense_norm.eps)


def _fused(given: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """A ``Dinov2``'s weights from a published checkpoint's. Each layer scale is folded into the layer before it."""
    positions = given["embeddings.position_embeddings"]
    weights = {
        "embedding.weight": given["embeddings.patch_embeddings.projection.weight"].flatten(1),
        "embedding.bias": given["embeddings.patch_embeddings.projection.bias"],
        "class_token": given["embeddings.cls_token"] + positions[:, :1],
        "positions": positions[:, 1:].unflatten(1, (config.image_size // config.patch_size, -1)),
    }
    for block, (kind, shape) in product(range(config.num_hidden_layers), [("weight", [-1, 1]), ("bias", [-1])]):
        own = {name.removeprefix(f"encoder.layer.{block}.").removesuffix(f".{kind}"): given[name] for name in given}
        layers = {
            "attention_norm": own["norm1"],
            "queries_keys_values": torch.cat(
                [own[f"attention.attention.{name}"] for name in ("query", "key", "value")]
            ),
            "merge": own["attention.output.dense"] * own["layer_scale1.lambda1"].reshape(shape),
            "dense_norm": own["norm2"],
            "expand": own["mlp.fc1"],
            "contract": own["mlp.fc2"] * own["layer_scale2.lambda1"].reshape(shape),
        }
        weights |= {f"blocks.{block}.{name}.{kind}": part for name, part in layers.items()}
    return weights


def _published_weights(network: nn.Module) -> dict[str, Tensor]:
    """The weights: of transformers' models under the names of published checkpoints, which all its versions read."""
    weights = network.state_dict()
    if hasattr(network, "config"):
        weights = require("transformers.core_model_loading").revert_weight_conversion(network, weights)
    return {name.removeprefix(_VISION_TOWER): tensor for name, tensor in weights.items()}


def _preprocessing(name: str) -> State:
    """The image processor's steps without its crop: the whole image is resized to what the network would have seen."""
    automatic = require("transformers.models.auto.image_processing_auto").AutoImageProcessor
    with _quietly():
        processor = json.loads(automatic.from_pretrained(name, trust_remote_code=False).to_json_string())
    size = processor["crop_size" if processor.get("do_center_crop") else "size"]
    side, normalises = size.get("shortest_edge"), processor.get("do_normalize", True)
    return {
        "size": [side, side] if side else [size["height"], size["width"]],
        "crop": None,
        "bicubic": processor.get("resample") == require("PIL.Image").BICUBIC,
        "brightest": 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1),
        "mean": processor["image_mean"] if normalises else [0.0],
        "deviation": processor["image_std"] if normalises else [1.0],
    }


def _load(name: str | None, settings: State, needed: str = "", **options: Any) -> Any:
    """A network that must have all the weights whose names begin with the pattern ``needed``."""
    config = _config_from(settings)
    kind = require("transformers").MODEL_MAPPING[type(config)]  # Never a class that comes with the model.
    # Unused weights are drawn at random.
    with _quietly(shows_download=name is not None), seeded(0, CPU), torch.device(CPU), torch.inference_mode(False):
        model, report = kind.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # Otherwise transformers may download compiled layers from the hub, and run them.
            **options,
        )
        untrained = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        if lacking := [key for key in untrained if re.match(needed, key)]:
            raise ValueError(f"{len(lacking)} of its weights are missing or of another size, such as {min(lacking)}")
        # The weights are still mapped from their file, which may change, and whose alignment would change the rounding.
        return deepcopy(getattr(model, "vision_model", model)).eval().requires_grad_(False)


def _config_from(settings: State) -> Any:
    def without_code(node: State) -> State:
        return {key: value for key, value in node.items() if not re.search(_OUTSIDE_CODE, key)}

    return require("transformers").AutoConfig.for_model(**json.loads(json.dumps(settings), object_hook=without_code))


@contextmanager
def _quietly(shows_download: bool = False) -> Iterator[None]:
    """Holds back transformers' report of the weights that we leave out on purpose, and its progress bars."""
    logging = require("transformers").logging
    level, is_shown = logging.get_verbosity(), shows_download and sys.stderr and sys.stderr.isatty()
    logging.set_verbosity_error()
    try:
        with redirect_stderr(sys.stderr if is_shown else io.StringIO()):
            yield
    finally:
        logging.set_verbosity(level)
