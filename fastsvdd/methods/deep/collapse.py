"""Guards against a network that maps every row to the centre, which has no loss and detects nothing."""

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd import ops
from fastsvdd.core.calibration import auc
from fastsvdd.data.training import Training
from fastsvdd.methods.deep.loop import Judge, Verdict
from fastsvdd.methods.deep.networks import settle_batch_norm
from fastsvdd.methods.deep.schedule import Schedule
from fastsvdd.runtime.reporting import warn
from fastsvdd.runtime.torch_settings import outputs_of

_BOUNDED = (nn.Sigmoid, nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.Softsign, nn.Softmax, nn.Softmin, nn.RNNBase)
_NAMED = 5
_PROBES = 256  # Rows of each kind, and a quarter as many if they are large.
_LARGE_ROW = 2048  # Values.
_FEWEST_STEPS_BETWEEN_LOOKS = 25  # Collapse takes ever longer, so later looks are a fifth of the steps so far apart.
# A fall in the AUC on made-up anomalies. On a dozen labelled tables, the large losses of true AUC came after it.
_COLLAPSING = 0.05
_SOUND = 0.02  # Up to this fall is the noise of training.
_SHRUNK = 0.01  # Until the outputs' variance is below this share of its largest, a fall is only the network changing.
_ROUNDING = 1e-10  # A variance below this share of the centre's squared length is float32's rounding.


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


class Guard(Judge):
    """Stops a network that is losing its power to tell training rows from rows that are made up to be strange.

    A small spread of the outputs is no sign of that: it shrinks by orders of magnitude while detection still improves.
    """

    first_look = 0

    def __init__(
        self, network: nn.Module, center: Tensor, sample: Tensor, training: Training, schedule: Schedule
    ) -> None:
        self._network, self._center, self._ranks, self._schedule = network, center, training.ranks, schedule
        self._probes = _normal_and_strange(sample, training.shared_generator())
        self._largest_variance, self._best, self._sound_step = 0.0, 0.0, 0

    def next_look(self, step: int) -> int:
        return step + max(_FEWEST_STEPS_BETWEEN_LOOKS, step // 5)

    def look(self, step: int) -> Verdict:
        separation, variance = self._ranks.gather(self._measure())[0]
        self._largest_variance = max(self._largest_variance, variance)
        has_shrunk = variance < _SHRUNK * self._largest_variance
        self._best = max(self._best, separation) if has_shrunk else separation
        is_constant = variance < _ROUNDING * float(self._center.square().sum())
        if is_constant and not has_shrunk and step == self._schedule.total_steps and self._probes.var(1).any():
            warn(
                "The network maps all rows to one point, and always did, so its scores mean nothing. Check its layers."
            )
        if has_shrunk and (is_constant or separation < self._best - _COLLAPSING):
            warn(
                f"The network began to collapse: its AUC against made-up anomalies fell from {100 * self._best:.0f} to "
                f"{100 * separation:.0f}. Training stopped after {step:,} of {self._schedule.total_steps:,} steps, and "
                f"the last sound weights are from step {self._sound_step:,}. The model keeps those, unless validation "
                "chose others. The built-in networks, which layers= sizes, cannot collapse."
            )
            return Verdict.STOP
        if separation < self._best - _SOUND:
            return Verdict.GO_ON
        self._sound_step = step
        return Verdict.FALL_BACK_HERE

    def _measure(self) -> tuple[float, float]:
        """The AUC of the strange rows' distances against the normal rows', and the variance of all their outputs."""
        normal = len(self._probes[0])
        settle_batch_norm(self._network, self._probes[0], normal)
        outputs = outputs_of(self._network, self._probes.flatten(0, 1))
        distances = ops.squared_distance(outputs, self._center).numpy(force=True)
        return auc(distances[:normal], distances[normal:]), float(outputs.double().var(0).sum())


def _normal_and_strange(sample: Tensor, rng: np.random.Generator) -> Tensor:
    """Some rows; their values dealt out anew among them; the rows twice as far from their mean; and with noise."""
    count = _PROBES if sample[0].numel() <= _LARGE_ROW else _PROBES // 4
    rows = sample.numpy(force=True)[np.resize(rng.permutation(len(sample)), count)]
    noise = rows.std(axis=0) * rng.standard_normal(rows.shape, np.float32)
    kinds = (rows, rng.permuted(rows, axis=0), 2 * rows - rows.mean(axis=0), rows + noise)
    return torch.from_numpy(np.stack(kinds)).to(sample.device)
