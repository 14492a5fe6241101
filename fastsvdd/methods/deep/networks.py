"""``DeepSVDD``'s built-in networks: their sizes, inputs and first weights, and the whitening of their outputs."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.scaling import TableScaling
from fastsvdd.data.torch_twins import through_curves
from fastsvdd.data.training import Training
from fastsvdd.nn import features, image_network, mlp, sequence_network
from fastsvdd.nn.layers import BranchedNetwork, BuiltInNetwork, DenseNetwork, Rescaling, trained_branch, unbiased
from fastsvdd.ops.scatter import inverse_cholesky
from fastsvdd.runtime.torch_settings import outputs_of

_UNITS = 512  # Of a table's hidden layer, and of the frozen features of other rows. Wide and shallow detects best.
_OUTPUTS = 64
_LEARNING_RATE = 1e-3
_MOST_FIRST_WEIGHTS = 1 << 18  # With many columns the first layer is narrower, or Adam's state would leave the cache.
_FEWEST_UNITS = 128  # Of a default first layer, and of any frozen one.
_CONSTANT = 1.5  # A dense network's constant input, in lengths of a typical row.

_SPREAD = 0.3  # The deviation of each frozen output. On real tables 0.05 and 1 both did a little worse.
# The deviation of a dense unit's bias, beside the deviation of 1 of its input. With much less, the kinks crowd around
# the mean row, which then looks anomalous.
_BIAS = 0.5
_WIDEST_UNBANDED, _BANDS = 128, 8
_ROWS_FOR_SPREAD = 256
_COPY_WEIGHT = 0.5  # Of a column's rank copy, beside the column. More suits heavy tails, and less suits light ones.
_LOW_DEVIATION = 0.3  # A column is turned down if its deviation is below this share of the largest,
_LEAST_WEIGHT = 0.25  # but no further than to this weight.
_STRETCH = 0.3  # A direction is scaled by its variance to minus this power. Full whitening would be 0.5.
_STRETCHED_COLUMNS = 12, 18  # It fades out between these. On real tables with more, it lost about a point of AUC.
_INPUT_RIDGE = 0.05  # Beside a mean variance of 1.
_FEATURE_RIDGE = 0.3  # As a share of the features' mean variance.

# As a share of the mean variance. On real tables the AUC rises as this falls to about 0.03, and is level below.
_OUTPUT_RIDGE = 0.03
_ALIKE = 1e-3  # Outputs that deviate by less than this share of their size are all alike, but for rounding.
_MOST_OUTPUTS = 1024  # The sample has at most twice as many rows, and shows too little of more directions.

_REDUNDANT = 0.995  # A copy with this correlation with its column shows a network nothing new.


def sizes(row_shape: tuple[int, ...], layers: Sequence[int] | None) -> tuple[tuple[int, ...] | None, int]:
    """The trained branch's layers, unless its builder is to choose them, and the frozen branch's hidden units."""
    if len(row_shape) > 1:
        return None if layers is None else tuple(layers), _UNITS
    if layers is None:
        layers = (min(_UNITS, max(_FEWEST_UNITS, _MOST_FIRST_WEIGHTS // row_shape[0])), _OUTPUTS)
    # A trained branch as wide as the frozen one could learn all of it, far from the rows too.
    return tuple(layers), max(_FEWEST_UNITS, 2 * max(layers[:-1], default=0))


def built_in(shape: tuple[int, ...], layers: Any, frozen_units: int, generator: torch.Generator | None) -> Any:
    """A network of these sizes. ``initialise`` or a model file then gives it its weights."""
    if len(shape) == 1:
        dense = partial(mlp, shape[0], constant=_CONSTANT * math.sqrt(shape[0]), generator=generator)
        if not frozen_units:
            return dense(layers)
        return BranchedNetwork(Rescaling(shape[0]), dense(layers), dense((frozen_units, layers[-1])))
    if len(shape) == 2:
        trained = sequence_network(shape[0], shape[1], layers, generator=generator)
    else:
        trained = image_network(shape, layers, generator=generator)
    if not frozen_units:
        return trained
    hidden = features.built_in(shape, frozen_units)
    projection = unbiased(nn.Linear, hidden.width, trained[-1].out_features, generator=generator)
    return BranchedNetwork(nn.Identity(), trained, nn.Sequential(hidden, projection))


def default_learning_rate(network: nn.Module) -> float:
    """Adam moves every weight by about the rate, and the weights on each of very many columns are small."""
    if isinstance(network, BranchedNetwork) and isinstance(network.trained, DenseNetwork):
        return float(np.clip(0.05 / math.sqrt(next(network.parameters()).shape[1]), _LEARNING_RATE, 3e-3))
    return _LEARNING_RATE


def remember_modes(network: nn.Module, trains: bool) -> None:
    """Marks the layers that stay in eval mode: those that a caller has put there, or all unless the network ``trains``.

    A built-in network that is all in that mode is a ``network_``, and its caller has frozen nothing.
    """
    if not trains or (isinstance(network, BuiltInNetwork) and not network.training):
        network.train(trains)
    for layer in network.modules():
        vars(layer)["stays_in_eval"] = not layer.training


def set_training(network: nn.Module) -> None:
    network.train()
    for layer in network.modules():
        layer.training &= not vars(layer).get("stays_in_eval")


def settle_batch_norm(network: nn.Module, inputs: Tensor, batch: int) -> None:
    """Sets the running statistics to those of these rows under the present weights, which a moving average trails.

    Frozen layers keep theirs. It leaves the whole network in eval mode.
    """
    set_training(network)
    learning = nn.ModuleList(
        layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
    )
    # torch trains all of the module that it is given, so that holds only these. A frozen branch has no batch norm.
    vars(learning)["forward"] = trained_branch(network.eval())
    batches = max(1, len(inputs) // max(2, batch))
    update_bn((inputs[first::batches] for first in range(batches)), learning.eval())


@torch.no_grad()
def initialise(network: Any, sample: Tensor, preparation: Preparation, generator: torch.Generator) -> None:
    """Draws the first weights of a branched network, to suit a sample of its rows."""
    first, *_, last = network.frozen
    weight = last.weight.normal_(generator=generator)
    if isinstance(preparation.scaling, TableScaling):
        columns = sample.shape[1] - len(preparation.scaling.ranked)  # The rank copies follow them.
        _learn_rescaling(network.front, sample, columns)
        stretch = _partial_whitening(inputs := network.front(sample), columns)
        for branch in (network.trained, network.frozen):
            _draw_units(branch, stretch, generator)
        _keep_to_bands(network.frozen[1].weight[:, :-1], inputs)
    else:
        first.draw(sample, generator)
        hidden = outputs_of(first, sample)  # Whitening favours the combinations in which normal rows vary least.
        weight.copy_(weight.double() @ whitening(hidden - hidden.mean(0), _FEATURE_RIDGE))
    spread_out = sample[:: -(-len(sample) // _ROWS_FOR_SPREAD)]
    outputs = outputs_of(nn.Sequential(network.front, network.frozen), spread_out)
    spread = float((outputs - outputs.mean(0)).square().mean().sqrt())
    size = max(float(outputs.abs().mean()), _ALIKE)
    weight *= _SPREAD / (spread if spread > _ALIKE * size else size)


def _learn_rescaling(rescaling: Rescaling, sample: Tensor, columns: int) -> None:
    """The sample gets a mean of 0 and a mean variance of 1, standardised or not.

    A column that varies far less than the others, such as a rare category's, is turned down. Its weights are hardly
    ever trained, so the few normal rows that set it would otherwise raise the threshold above real faults.
    """
    rescaling.mean.copy_(sample.mean(0, dtype=torch.float64))
    deviations = sample.std(0, correction=0)
    rescaling.scale.copy_((deviations / (_LOW_DEVIATION * float(deviations.max()) or 1.0)).clamp(_LEAST_WEIGHT, 1))
    rescaling.scale[columns:] *= _COPY_WEIGHT
    rescaling.scale.div_(float(rescaling(sample).double().square().mean().sqrt()) or 1.0)


def _partial_whitening(inputs: Tensor, columns: int) -> Tensor | None:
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


def _draw_units(branch: Any, stretch: Tensor | None, generator: torch.Generator) -> None:
    """Each first unit looks along a random direction, and has its kink near the middle of the rows."""
    weight = branch[1].weight.normal_(generator=generator)
    directions = functional.normalize(weight[:, :-1])
    weight[:, :-1] = directions if stretch is None else directions @ stretch
    weight[:, -1] *= _BIAS / branch[0].value


def _keep_to_bands(units: Tensor, inputs: Tensor) -> None:
    """Leaves each run of a wide table's units one band of the columns. It detects as well, and is quicker to score."""
    shares = inputs.var(0, correction=0).clamp(max=1).square().cumsum(0)  # A rare category's indicator hardly counts.
    if shares[-1] > _WIDEST_UNBANDED:
        bands = ((shares - 0.3) * _BANDS // shares[-1]).clamp(min=0)  # Whole shares would leave the ends to rounding.
        runs = torch.arange(len(units))[:, None] * _BANDS // len(units)
        units *= (runs == bands) * _BANDS**0.5  # Each unit keeps its variance.


def whitening(offsets: Tensor, ridge: float) -> Tensor:
    """A float64 matrix A for which the rows of ``offsets @ A.T`` spread alike in all directions, up to the ridge."""
    scatter = offsets.double().T @ offsets.double()
    return inverse_cholesky(scatter / (float(scatter.diagonal().mean()) or 1.0), ridge)


@torch.no_grad()
def with_whitened_outputs(network: BranchedNetwork, center: Tensor, outputs: Tensor) -> tuple[BranchedNetwork, Tensor]:
    """The network Aφ and the centre Ac, given φ's ``outputs`` on training rows. Their mean distance stays as it was.

    Training leaves most of its error in a few directions. There it would hide the faults that show in the others.
    """
    offsets = (outputs - center).cpu().double()
    loss, spread = float(offsets.square().sum()), float((offsets - offsets[0]).square().sum())
    if len(center) > _MOST_OUTPUTS or not _ALIKE**2 * loss < spread < torch.inf:
        return network, center
    # With few rows for each output, the faintest directions are so by chance, and fresh rows would stand out in them.
    matrix = whitening(offsets, _OUTPUT_RIDGE + (len(center) / len(offsets)) ** 2)
    matrix *= (loss / (offsets @ matrix.T).square().sum()).sqrt()
    whitened, matrix = copy.deepcopy(network), matrix.to(center.device)
    for branch in (whitened.trained, whitened.frozen):
        *_, last = branch.parameters()
        last.copy_(matrix @ last.double())
    return whitened, (matrix @ center.double()).float()


def without_redundant_copies(preparation: Preparation, training: Training) -> Preparation:
    """The copy of a column with two values or light tails is nearly the column itself, and would only cost time."""
    if not isinstance(scaling := preparation.scaling, TableScaling) or not len(scaling.ranked):
        return preparation
    sample = PreparedRows(training, preparation).sample().cpu()
    sample = sample - sample.mean(0)
    columns, copies = sample[:, scaling.ranked], sample[:, -len(scaling.ranked) :]
    differs = torch.cosine_similarity(columns, copies, 0).numpy() < _REDUNDANT
    curves = np.ascontiguousarray(scaling.curves[:, differs])
    return replace(preparation, scaling=replace(scaling, ranked=scaling.ranked[differs], curves=curves))


class _Columns(nn.Module):
    """The columns in another order, and after them the rank copies."""

    def __init__(self, order: np.ndarray, scaling: TableScaling) -> None:
        super().__init__()
        self.order, self.ranked, self.curves = map(
            nn.Buffer, map(torch.tensor, (order, scaling.ranked, scaling.curves))
        )

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows[:, self.order]
        return torch.cat([rows, through_curves(rows[:, self.ranked], self.curves)], dim=1)


def for_standardised_rows(network: nn.Module, preparation: Preparation) -> nn.Module:
    """The network as a caller can pass it on. A caller's module gets the columns as given, with no copies."""
    scaling = preparation.scaling
    if not (isinstance(network, BranchedNetwork) and isinstance(scaling, TableScaling)):
        return network
    order = scaling.order.copy()
    if encoding := preparation.encoding:
        order[: len(encoding.numeric)] = encoding.numeric.argsort().argsort()
    front = nn.Sequential(_Columns(order, scaling), network.front)
    return BranchedNetwork(front, network.trained, network.frozen).eval()
