"""A frozen linear layer in the 16-bit arithmetic that the processor is quickest at."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.ops import native


def has_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 in hardware. A lower FASTSVDD_ISA turns that off."""
    return native.module.instruction_set == "avx512" and bool(torch.cpu._is_avx512_bf16_supported())


class FrozenLinear(nn.Module):
    """The same weights as a float32 ``nn.Linear``, without gradients.

    Under autocast on the CPU it keeps a bfloat16 copy of them. Otherwise, with AVX2, it multiplies in 16-bit integers,
    whose error is about a tenth of bfloat16's. On a GPU and in an exported graph it is an ordinary layer.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu and not torch.compiler.is_compiling():
            if torch.is_autocast_enabled("cpu"):
                return functional.linear(inputs, self._halved, self.bias)
            if native.module.instruction_set == "avx2":
                rows = inputs.reshape(-1, inputs.shape[-1]).contiguous().numpy()
                outputs = torch.from_numpy(self._packed.apply(rows, torch.get_num_threads()))
                return outputs.view(*inputs.shape[:-1], len(self.weight))
        return functional.linear(inputs, self.weight, self.bias)

    @cached_property
    def _halved(self) -> Tensor:
        return self.weight.bfloat16()

    @cached_property
    def _packed(self) -> Any:
        bias = None if self.bias is None else self.bias.contiguous().numpy()
        return native.module.FixedPointLinear(self.weight.contiguous().numpy(), bias)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_halved", "_packed")}


def freeze_linear_layers(network: nn.Module) -> None:
    """Replaces each of the network's linear layers with a ``FrozenLinear``."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, FrozenLinear(layer.weight, layer.bias))
