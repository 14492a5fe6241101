"""The rank copies of a table's columns that a dense network sees."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.scaling import TableScaling
from fastsvdd.data.torch_twins import through_curves
from fastsvdd.data.training import Training
from fastsvdd.nn.branched import BranchedNetwork

_REDUNDANT = 0.995  # A copy with this correlation with its column shows a network nothing new.


def count_copies(preparation: Preparation) -> int:
    return len(preparation.scaling.ranked) if isinstance(preparation.scaling, TableScaling) else 0


def without_redundant_copies(preparation: Preparation, training: Training) -> Preparation:
    """The copy of a column with two values or light tails is nearly the column itself, and would only cost time."""
    if not isinstance(scaling := preparation.scaling, TableScaling) or not len(scaling.ranked):
        return preparation
    sample = PreparedRows(training, preparation).sample().numpy(force=True)
    sample = sample - sample.mean(axis=0)
    columns, copies = sample[:, scaling.ranked], sample[:, -len(scaling.ranked) :]
    lengths = np.linalg.norm(columns, axis=0) * np.linalg.norm(copies, axis=0)
    differs = (columns * copies).sum(axis=0) < _REDUNDANT * lengths
    curves = np.ascontiguousarray(scaling.curves[:, differs])
    return replace(preparation, scaling=replace(scaling, ranked=scaling.ranked[differs], curves=curves))


class _RankCopies(nn.Module):
    ranked: Tensor
    curves: Tensor

    def __init__(self, scaling: TableScaling) -> None:
        super().__init__()
        self.register_buffer("ranked", torch.tensor(scaling.ranked))
        self.register_buffer("curves", torch.tensor(scaling.curves))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, through_curves(rows.index_select(1, self.ranked), self.curves)], dim=1)


class _Reordering(nn.Module):
    order: Tensor

    def __init__(self, order: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("order", torch.tensor(order))

    def forward(self, rows: Tensor) -> Tensor:
        return rows.index_select(1, self.order)


def for_standardised_rows(network: nn.Module, preparation: Preparation) -> nn.Module:
    """The network as a caller can pass it on. A caller's module gets the columns as given, with no copies."""
    scaling = preparation.scaling
    if not (isinstance(network, BranchedNetwork) and isinstance(scaling, TableScaling)):
        return network
    order = scaling.order.copy()
    if encoding := preparation.encoding:
        order[: len(encoding.numeric)] = encoding.numeric.argsort().argsort()
    steps: list[nn.Module] = [_Reordering(order)] if (np.diff(order) < 0).any() else []
    steps += [_RankCopies(scaling)] if len(scaling.ranked) else []
    if not steps:
        return network
    return BranchedNetwork(nn.Sequential(*steps, network.front), network.trained, network.frozen).eval()
