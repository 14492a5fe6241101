"""Makes a native call a torch operator: schema, fake, autograd, and a short route for plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fastsvdd", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter, float, int, type(None))


def unobserved(arguments: tuple[Any, ...]) -> bool:
    """Whether the arguments hold real memory, and no compiler, tracer or transform needs to see the call."""
    if torch.compiler.is_compiling():
        return False
    for argument in arguments:
        if type(argument) not in _PLAIN:
            return False
    return not (
        arguments[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def define(
    schema: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers ``torch.ops.fastsvdd.<name>``, and returns a function that gives the same results.

    On a small batch the dispatcher costs more than the arithmetic, so that function goes round it when it can.
    Without ``backward`` the result carries no gradient.
    """
    name = _LIBRARY.define(schema)
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, compute, key)
    operator = getattr(torch.ops.fastsvdd, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)

    direct = compute
    if setup_context is None or backward is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_LIBRARY)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = compute(*inputs)
            setup_context(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        direct = function.apply

    def call(*arguments: Any) -> Any:
        return direct(*arguments) if unobserved(arguments) else operator(*arguments)

    return call
