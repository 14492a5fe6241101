"""Draws the first weights of a built-in network, to suit a sample of its rows."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd.methods.deep.whitening import whitening
from fastsvdd.nn.branched import BranchedNetwork, Rescaling
from fastsvdd.nn.dense import DenseNetwork
from fastsvdd.nn.features import Features
from fastsvdd.runtime.torch_settings import outputs_of

_SPREAD = 0.3  # The deviation of each frozen output. On real tables 0.05 and 1 both did a little worse.
# The deviation of a dense unit's bias, beside the deviation of 1 of its input. With much less, the kinks crowd around
# the mean row, which then looks strange.
_BIAS = 0.5
_ROWS_FOR_SPREAD = 256
_COPY_WEIGHT = 0.5  # Of a column's rank copy, beside the column. More suits heavy tails, and less suits light ones.
_QUIET = 0.3  # A column is turned down if its deviation is below this share of the largest,
_QUIET_WEIGHT = 0.25  # but no further than to this weight.
_STRETCH = 0.3  # A direction is scaled by its variance to minus this power. Full whitening would be 0.5.
_STRETCHED_COLUMNS = 12, 18  # It fades out between these. On real tables with more, it lost about a point of AUC.
_INPUT_RIDGE = 0.05  # Beside a mean variance of 1.
_FEATURE_RIDGE = 0.3  # As a share of the features' mean variance.


@torch.no_grad()
def draw_branches(network: BranchedNetwork, sample: Tensor, copies: int, generator: torch.Generator) -> None:
    """A table's last columns are rank ``copies``."""
    first, *_, last = network.frozen.children()
    weight = last.get_parameter("weight").normal_(generator=generator)
    if isinstance(network.front, Rescaling):
        _learn_rescaling(network.front, sample, copies)
        stretch = _towards_relations(network.front(sample), sample.shape[1] - copies)
        for branch in (network.trained, network.frozen):
            assert isinstance(branch, DenseNetwork)
            _draw_units(branch, stretch, generator)
    else:
        assert isinstance(first, Features)
        first.draw(sample, generator)
        features = outputs_of(first, sample)  # Whitening favours the combinations in which normal rows vary least.
        weight.copy_(weight.double() @ whitening(features - features.mean(0), _FEATURE_RIDGE))
    spread_out = sample[:: -(-len(sample) // _ROWS_FOR_SPREAD)]
    outputs = outputs_of(nn.Sequential(network.front, network.frozen), spread_out)
    spread = float((outputs - outputs.mean(0)).square().mean().sqrt())
    size = max(float(outputs.abs().mean()), 1e-3)
    weight *= _SPREAD / (spread if spread > 1e-3 * size else size)  # Rows that are all alike spread only by rounding.


def _learn_rescaling(rescaling: Rescaling, sample: Tensor, copies: int) -> None:
    """The sample gets a mean of 0 and a mean variance of 1, standardised or not.

    A column that varies far less than the others, such as a rare category's, is turned down. Its weights are hardly
    ever trained, so the few normal rows that set it would otherwise raise the threshold above real faults.
    """
    rescaling.mean.copy_(sample.mean(0, dtype=torch.float64))
    deviations = sample.std(0, correction=0)
    rescaling.scale.copy_((deviations / (_QUIET * float(deviations.max()) or 1.0)).clamp(_QUIET_WEIGHT, 1))
    rescaling.scale[sample.shape[1] - copies :] *= _COPY_WEIGHT
    rescaling.scale /= float(rescaling(sample).double().square().mean().sqrt()) or 1.0


def _towards_relations(inputs: Tensor, columns: int) -> Tensor | None:
    """A matrix that stretches the directions in which the rows vary least, and keeps their total variance.

    Among a few columns those directions are relations that a fault breaks. Among many they are mostly noise, so the
    stretch fades as the columns grow, and is then None.
    """
    if not (power := float(np.interp(columns, _STRETCHED_COLUMNS, (_STRETCH, 0)))):
        return None
    variances, directions = torch.linalg.eigh((inputs.T @ inputs / len(inputs)).double())
    factors = (variances.clamp_(min=0) + _INPUT_RIDGE) ** -power
    factors /= float((variances * factors.square()).mean().sqrt()) or 1.0
    return ((directions * factors) @ directions.T).float()


def _draw_units(branch: DenseNetwork, stretch: Tensor | None, generator: torch.Generator) -> None:
    """Each first unit looks along a random direction, and has its kink near the middle of the rows."""
    weight = branch.linear_layers()[0].weight.normal_(generator=generator)
    directions = functional.normalize(weight[:, :-1])
    weight[:, :-1] = directions if stretch is None else directions @ stretch
    weight[:, -1] *= _BIAS / branch.get_buffer("0.value")
