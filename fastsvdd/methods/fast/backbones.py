"""Frozen networks as features: a caller's module, or a vision model in Hugging Face's format."""

from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.methods.fast.features import Features
from fastsvdd.nn.layers import BuiltInNetwork
from fastsvdd.runtime.torch_settings import private_copy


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
