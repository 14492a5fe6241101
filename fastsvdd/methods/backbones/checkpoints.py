"""Builds transformers' networks from the hub, a folder or a model file. No code that comes with a model runs."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastsvdd.runtime.files import State
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.reporting import require
from fastsvdd.runtime.torch_settings import seeded

_VISION_TOWER = "vision_model."  # In the checkpoints of models that also read text.
_OUTSIDE_CODE = ("_implementation", "auto_map", "quantization_config")  # Settings that can name code.


def read_settings(backbone: str) -> State:
    """A pretrained model's configuration: of a model that also reads text, the half that sees."""
    with _explaining_failures(backbone):
        settings, _ = _transformers().PretrainedConfig.get_config_dict(backbone)
        if "model_type" not in settings:
            raise OSError("it has no config.json with a model_type")
        if settings["model_type"] in ("clip", "siglip"):
            return settings_of(_config_from(settings).vision_config)
    return dict(settings)


def read_processor(backbone: str) -> State:
    """The settings of a pretrained model's image processor, with its defaults filled in."""
    automatic = require("transformers.models.auto.image_processing_auto").AutoImageProcessor
    with _explaining_failures(backbone), _quietly():
        return dict(json.loads(automatic.from_pretrained(backbone, trust_remote_code=False).to_json_string()))


def read_network(backbone: str, settings: State, unused: tuple[str, ...]) -> nn.Module:
    """A pretrained network. It must have all its weights, except those whose names begin with one of ``unused``."""
    with _explaining_failures(backbone), _quietly(shows_download=True):
        return _load(_transformers().AutoModel, backbone, _config_from(settings), unused, trust_remote_code=False)


def settings_of(config: Any) -> State:
    return dict(json.loads(config.to_json_string(use_diff=False)))


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    """The weights under the names of published checkpoints, which every version of transformers reads."""
    weights = network.state_dict()
    if isinstance(network, _transformers().PreTrainedModel):
        conversion = require("transformers.core_model_loading")
        weights = conversion.revert_weight_conversion(network, weights)
    return {name.removeprefix(_VISION_TOWER): tensor for name, tensor in weights.items()}


def restore_network(settings: State, weights: dict[str, Tensor]) -> nn.Module:
    """The way back from ``weights_of``. It also takes the names that transformers uses inside."""
    config = _config_from(settings)
    if hasattr(config, "vision_config") or config.model_type.endswith("_vision_model"):
        weights = {_VISION_TOWER + name: tensor for name, tensor in weights.items()}
    with _quietly():
        return _load(_transformers().MODEL_MAPPING[type(config)], None, config, (), state_dict=weights)


def _load(kind: Any, source: str | None, config: Any, unused: tuple[str, ...], **options: Any) -> nn.Module:
    with seeded(0, CPU), torch.device(CPU), torch.inference_mode(False):  # Unused weights are drawn at random.
        model, report = kind.from_pretrained(
            source,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # Otherwise transformers may download compiled layers from the hub, and run them.
            **options,
        )
    network: nn.Module = getattr(model, "vision_model", model)
    prefix = "" if network is model else _VISION_TOWER
    untrained = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    needed = [name for name in untrained if name.startswith(prefix) and not name[len(prefix) :].startswith(unused)]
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

    return _transformers().AutoConfig.for_model(**plain(settings))


def _transformers() -> Any:
    return require("transformers")


@contextmanager
def _explaining_failures(backbone: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # The hub's client, safetensors and transformers each have errors of their own.
        cure = (
            "The folder needs config.json, preprocessor_config.json and the weights."
            if Path(backbone).is_dir()
            else "It is no folder, and could not be downloaded from huggingface.co. Check the name and the connection, "
            f"or run `hf download {backbone} --local-dir FOLDER` elsewhere and give that folder as the backbone."
        )
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ValueError(f"backbone={backbone!r} cannot be loaded: {cause}. {cure}") from error


@contextmanager
def _quietly(shows_download: bool = False) -> Iterator[None]:
    """Holds back transformers' report of the weights that we leave out on purpose, and its progress bars."""
    logging = _transformers().logging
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
