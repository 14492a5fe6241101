"""Frozen layers of a backbone, in the 16-bit arithmetic that the processor is quickest at.

Under autocast on the CPU, a layer keeps a bfloat16 copy of its weights. Otherwise, with AVX2, it multiplies in 16-bit
integers, whose error is about a tenth of bfloat16's. On a GPU and in an exported graph it is plain float32.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.runtime import native


def has_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 in hardware. A lower FASTSVDD_ISA turns that off."""
    return native.module.instruction_set == "avx512" and bool(torch.cpu._is_avx512_bf16_supported())


class _Frozen(nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_halved", "_packed")}


class FrozenLinear(_Frozen):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if _uses_integers(inputs):
            return _apply(self._packed, inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], len(self.weight))
        is_halved = inputs.is_cpu and torch.is_autocast_enabled("cpu")
        return functional.linear(inputs, self._halved if is_halved else self.weight, self.bias)

    @cached_property
    def _halved(self) -> Tensor:
        return self.weight.bfloat16()

    @cached_property
    def _packed(self) -> Any:
        return native.module.FixedPointLayer.linear(_arrays_of(self))


class FrozenBlock(_Frozen):
    """A transformer's block with its layer norms first and GELU, for N × tokens × width. Its weights are not set."""

    def __init__(self, width: int, hidden: int, heads: int, epsilon: float) -> None:
        def linear(outputs: int, inputs: int) -> FrozenLinear:
            return FrozenLinear(torch.empty(outputs, inputs), torch.empty(outputs))

        super().__init__()
        self.heads = heads
        # The native code takes the layers in this order.
        self.attention_norm = nn.LayerNorm(width, epsilon)
        self.queries_keys_values, self.merge = linear(3 * width, width), linear(width, width)
        self.dense_norm = nn.LayerNorm(width, epsilon)
        self.expand, self.contract = linear(hidden, width), linear(width, hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        if _uses_integers(tokens):
            return torch.stack([_apply(self._packed, image) for image in tokens])
        projected = self.queries_keys_values(self.attention_norm(tokens)).unflatten(2, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4).unbind())
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.contract(functional.gelu(self.expand(self.dense_norm(tokens))))

    @cached_property
    def _packed(self) -> Any:
        layers = list(map(_arrays_of, self.children()))
        return native.module.FixedPointLayer.block(layers, self.heads, self.dense_norm.eps)


def freeze_linear_layers(network: nn.Module) -> None:
    """Replaces each of the network's linear layers with a ``FrozenLinear`` on the same weights."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, FrozenLinear(layer.weight, layer.bias))


def _uses_integers(inputs: Tensor) -> bool:
    is_plain = inputs.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return is_plain and native.module.instruction_set == "avx2"


def _arrays_of(layer: Any) -> tuple[Any, ...]:
    return tuple(None if part is None else part.detach().contiguous().numpy() for part in (layer.weight, layer.bias))


def _apply(packed: Any, rows: Tensor) -> Tensor:
    return torch.from_numpy(packed.apply(rows.contiguous().numpy(), native.threads()))
