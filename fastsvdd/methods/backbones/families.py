"""The architectures that serve as backbones. Each is tested against transformers' own preprocessing and outputs."""

from dataclasses import dataclass
from typing import Literal

Pooling = Literal["class token", "pooler", "mean"]


@dataclass(frozen=True)
class Family:
    name: str
    pooling: Pooling  # The output that was trained to describe a whole image.
    patches: Literal["tokens", "stages"] | None  # Where the features of its patches are. None takes one size only.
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


def family_of(model_type: str, backbone: str, needs_patches: bool) -> Family:
    """The family of that type, or an error that names it and those that are supported."""
    supported = {key: family for key, family in FAMILIES.items() if family.patches or not needs_patches}
    if model_type not in supported:
        raise ValueError(
            f"backbone={backbone!r} is a {model_type!r} model, which is not supported"
            f"{' for finding defects' * needs_patches}. Use one of these families: "
            f"{', '.join(family.name for family in supported.values())}."
        )
    return supported[model_type]
