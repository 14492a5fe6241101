"""Guards against a network that maps every row to the centre, which has no loss and detects nothing."""

import torch
from torch import Tensor, nn

from fastsvdd.runtime.modules import outputs_of
from fastsvdd.runtime.warning import warn

_BOUNDED = (nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.Softsign, nn.Softmax, nn.Softmin, nn.RNNBase)
_NAMED = 5
_COLLAPSED = 3e-4  # The spread, as a share of the centre's length, below which the optimiser's noise decides scores.


def warn_of_shortcuts(network: nn.Module) -> None:
    """Names the layers through which a network can learn a constant: bias terms and bounded activations."""
    biased, bounded = [], []
    for name, layer in network.named_modules():
        label = f"{name or 'network'!r} ({type(layer).__name__})"
        if any("bias" in key and value.requires_grad for key, value in layer.named_parameters(recurse=False)):
            biased.append(label)
        if isinstance(layer, _BOUNDED):
            bounded.append(label)
    for layers, fault, cure in (
        (biased, "bias terms", "Pass bias=False, and affine=False to normalisation layers."),
        (bounded, "bounded activations", "Use ReLU or LeakyReLU."),
    ):
        if layers:
            listed = ", ".join(layers[:_NAMED]) + (f" and {len(layers) - _NAMED} more" if layers[_NAMED:] else "")
            warn(f"The network has {fault} in {listed}, with which it can collapse to a constant. {cure}")


def require_sound(network: nn.Module, inputs: Tensor, center: Tensor) -> None:
    """Raises an error if training has diverged, and warns if rows that differ have come to share an output."""
    seen, unseen = outputs_of(network, inputs[:256]), outputs_of(network, -2 * inputs[:16])
    if not seen.isfinite().all():
        raise ValueError(
            "Training diverged: the network's outputs are not finite. Lower learning_rate, or standardise the data."
        )
    middle, size = seen.sort(0).values[(len(seen) - 1) // 2], torch.linalg.vector_norm(center)
    near, far = (torch.linalg.vector_norm(part - middle, dim=1).median() / size for part in (seen, unseen))
    # A table's few distinct rows can share a point without harm, as long as other rows do not.
    distinct = len(inputs[:256].flatten(1).double().sum(1).unique())
    if near < _COLLAPSED and (inputs != inputs[0]).any() and (distinct > 128 or far < 10 * _COLLAPSED):
        warn(
            "The network has collapsed: it maps all rows to nearly one point, so its scores mean little. Train for "
            "fewer epochs, lower weight_decay or learning_rate, and use no bias terms or bounded activations."
        )
