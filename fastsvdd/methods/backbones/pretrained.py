"""Builds transformers' networks from the hub, a folder or a model file. No code that comes with a model runs."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.runtime.files import State
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.reporting import require
from fastsvdd.runtime.torch_settings import as_tensors, seeded

Backbone = str | os.PathLike[str]  # A model's name on the hub, or its folder.

_VISION_TOWER = "vision_model."  # In the checkpoints of models that also read text.
_OUTSIDE_CODE = ("_implementation", "auto_map", "quantization_config")  # Settings that can name code.
_PIXELS_AT_ONCE = 1 << 19


class Family(NamedTuple):
    """An architecture that serves as a backbone. Each is tested against transformers' own preprocessing and outputs."""

    name: str
    pooling: str  # The output that was trained to describe a whole image: "class token" or "pooler".
    patches: str | None  # Where the features of its patches are: "tokens" or "stages". None takes one size only.
    interpolates_on_request: bool = False  # It takes other sizes than its own only with interpolate_pos_encoding.


# By the configuration's model_type.
FAMILIES = {
    "dinov2": Family("DINOv2", "class token", "tokens"),
    "dinov2_with_registers": Family("DINOv2 with registers", "class token", "tokens"),
    "dinov3_vit": Family("DINOv3 ViT", "class token", "tokens"),
    "vit": Family("ViT", "class token", "tokens", interpolates_on_request=True),
    "deit": Family("DeiT", "class token", "tokens", interpolates_on_request=True),
    "clip_vision_model": Family("CLIP", "class token", "tokens", interpolates_on_request=True),
    "siglip_vision_model": Family("SigLIP", "pooler", "tokens", interpolates_on_request=True),
    "resnet": Family("ResNet", "pooler", "stages"),
    "regnet": Family("RegNet", "pooler", "stages"),
    "convnext": Family("ConvNeXt", "pooler", "stages"),
    "convnextv2": Family("ConvNeXt V2", "pooler", "stages"),
    "beit": Family("BEiT", "pooler", None),
    "swin": Family("Swin", "pooler", None),
}


class VisionModel(nn.Module):
    """A transformers model behind its own resizing and normalisation. It takes N×C×H×W images from 0 to 1."""

    def __init__(self, model: nn.Module, settings: State, preprocessing: State, pooling: str | None) -> None:
        super().__init__()
        self.model, self.settings, self.preprocessing, self.pooling = model, settings, preprocessing, pooling

    @classmethod
    def pretrained(cls, backbone: Backbone) -> "VisionModel":
        """The model of that name on the hub, or in that folder."""
        settings, family, preprocessing = read_settings(backbone, needs_patches=False)
        model = read_network(backbone, settings, () if family.pooling == "pooler" else ("pooler.",))
        return cls(model, settings_of(model.config), preprocessing, family.pooling)

    def state(self) -> State:
        return {
            "config": json.dumps(self.settings),
            "preprocessing": self.preprocessing,
            "pooling": self.pooling,
            "weights": weights_of(self.model),
        }

    @classmethod
    def restore(cls, state: State) -> "VisionModel":
        """Format 1 allowed any architecture, had a crop, and named no pooling."""
        settings = json.loads(state["config"])
        model = restore_network(settings, as_tensors(state["weights"]))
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

    def _pooling_of_format_1(self, states: Tensor) -> str:
        if states.dim() == 4:
            return "pooler"
        names = " ".join(name for name, _ in self.model.named_parameters())
        return "class token" if "cls_token" in names or "class_embedding" in names else "mean"


def resized(images: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """N×C×H×W images at that height and width, antialiased as Pillow does it."""
    if not (images.is_cuda and images.requires_grad and torch.are_deterministic_algorithms_enabled()):
        return functional.interpolate(images, size, mode=mode, antialias=True)
    # On CUDA that has no deterministic gradient. It is linear along each side, so two matrix products do the same.
    height, width = images.shape[2:]
    down, across = (torch.eye(side, dtype=images.dtype, device=images.device)[None, None] for side in (height, width))
    return resized(down, (size[0], height), mode)[0, 0] @ images @ resized(across, (width, size[1]), mode)[0, 0]


def normalised(images: Tensor, preprocessing: State) -> Tensor:
    """N×C×H×W images from 0 to 1 in the network's units. A grey image spreads over the three channels."""
    mean, deviation = (images.new_tensor(preprocessing[name]).reshape(-1, 1, 1) for name in ("mean", "deviation"))
    return ((images * preprocessing["brightest"] - mean) / deviation).expand(-1, 3, -1, -1)


def read_settings(backbone: Backbone, needs_patches: bool) -> tuple[State, Family, State]:
    """A model's configuration, family and preprocessing. Of a model that also reads text, the half that sees."""
    settings = _read(backbone, _settings_in)
    supported = {key: family for key, family in FAMILIES.items() if family.patches or not needs_patches}
    if (kind := settings["model_type"]) not in supported:
        raise ValueError(
            f"backbone={os.fspath(backbone)!r} is a {kind!r} model, which is not supported"
            f"{' for finding defects' * needs_patches}. Use one of these families: "
            f"{', '.join(family.name for family in supported.values())}."
        )
    return settings, supported[kind], _read(backbone, _preprocessing_in)


def read_network(backbone: Backbone, settings: State, unused: tuple[str, ...]) -> Any:
    """A pretrained network. It must have all its weights, except those whose names begin with one of ``unused``."""
    return _read(backbone, lambda name, **options: _load(_config_from(settings), unused, name, **options))


def settings_of(config: Any) -> Any:
    return json.loads(config.to_json_string(use_diff=False))


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """The weights: of transformers' models under the names of published checkpoints, which all its versions read."""
    weights = network.state_dict()
    if hasattr(network, "config"):
        weights = require("transformers.core_model_loading").revert_weight_conversion(network, weights)
    return {name.removeprefix(_VISION_TOWER): tensor for name, tensor in weights.items()}


def restore_network(settings: State, weights: dict[str, Tensor]) -> nn.Module:
    """The way back from ``weights_of``. It also takes the names that transformers uses inside."""
    config = _config_from(settings)
    if hasattr(config, "vision_config") or config.model_type.endswith("_vision_model"):
        weights = {_VISION_TOWER + name: tensor for name, tensor in weights.items()}
    return _load(config, (), None, state_dict=weights)


def _read(backbone: Backbone, reader: Callable[..., Any]) -> Any:
    """What the reader finds in a folder or the cache, or else on the hub, which takes long to fail when it is down."""
    name = os.fspath(backbone)
    try:
        with suppress(OSError):
            return reader(name, local_files_only=True)
        return reader(name)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # The hub's client, safetensors and transformers each have errors of their own.
        cure = (
            "The folder needs config.json, preprocessor_config.json and the weights."
            if Path(name).is_dir()
            else "It is no folder, and could not be downloaded from huggingface.co. Check the name and the connection, "
            f"or run `hf download {name} --local-dir FOLDER` elsewhere and give that folder as the backbone."
        )
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ValueError(f"backbone={name!r} cannot be loaded: {cause}. {cure}") from error


def _settings_in(name: str, **options: Any) -> Any:
    settings, _ = require("transformers").PretrainedConfig.get_config_dict(name, **options)
    if "model_type" not in settings:
        raise OSError("it has no config.json with a model_type")
    return (
        settings_of(_config_from(settings).vision_config) if settings["model_type"] in ("clip", "siglip") else settings
    )


def _preprocessing_in(name: str, **options: Any) -> State:
    """The image processor's steps without its crop: the whole image is resized to what the network would have seen."""
    automatic = require("transformers.models.auto.image_processing_auto").AutoImageProcessor
    with _quietly():
        processor = json.loads(automatic.from_pretrained(name, trust_remote_code=False, **options).to_json_string())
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


def _load(config: Any, unused: tuple[str, ...], name: str | None, **options: Any) -> nn.Module:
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
    network: nn.Module = getattr(model, "vision_model", model)
    prefix = "" if network is model else _VISION_TOWER
    untrained = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    needed = [key for key in untrained if key.startswith(prefix) and not key[len(prefix) :].startswith(unused)]
    if needed:
        raise ValueError(
            f"{len(needed)} of the backbone's weights are missing or of another size, such as {min(needed)}"
        )
    return network.eval().requires_grad_(False)


def _config_from(settings: State) -> Any:
    def plain(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return {key: plain(value) for key, value in node.items() if not any(word in str(key) for word in _OUTSIDE_CODE)}

    return require("transformers").AutoConfig.for_model(**plain(settings))


@contextmanager
def _quietly(shows_download: bool = False) -> Iterator[None]:
    """Holds back transformers' report of the weights that we leave out on purpose, and its progress bars."""
    logging = require("transformers").logging
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    level, hides_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    hides_bars &= not (shows_download and on_terminal) and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hides_bars:
            logging.enable_progress_bar()
