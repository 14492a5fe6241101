"""Evens out a trained network's errors over all directions of its output."""

import copy

import torch
from torch import Tensor

from fastsvdd.nn.branched import BranchedNetwork

# As a share of the mean variance. On real tables the AUC rises as this falls to about 0.03, and is level below.
_RIDGE = 0.03
_ALIKE = 1e-6  # Rows whose outputs differ by less than this share of the loss show no directions.
_MOST_OUTPUTS = 1024  # The sample has at most twice as many rows, and shows too little of more directions.


def whitening(offsets: Tensor, ridge: float) -> Tensor:
    """A float64 matrix A for which the rows of ``offsets @ A.T`` spread alike in all directions, up to the ridge."""
    exact = offsets.double()
    scatter, identity = exact.T @ exact, torch.eye(offsets.shape[1], dtype=torch.float64)
    scatter = scatter / (float(scatter.diagonal().mean()) or 1.0) + ridge * identity
    return torch.linalg.solve_triangular(torch.linalg.cholesky(scatter), identity, upper=False)


@torch.no_grad()
def with_whitened_outputs(network: BranchedNetwork, center: Tensor, outputs: Tensor) -> tuple[BranchedNetwork, Tensor]:
    """The network Aφ and the centre Ac, given φ's ``outputs`` on training rows. Their mean distance stays as it was.

    Training leaves most of its error in a few directions. There it would hide the faults that show in the others.
    """
    offsets = (outputs - center).cpu().double()
    loss, spread = float(offsets.square().sum()), float((offsets - offsets[0]).square().sum())
    if len(center) > _MOST_OUTPUTS or not _ALIKE * loss < spread < torch.inf:
        return network, center
    matrix = whitening(offsets, _RIDGE)
    matrix *= (loss / (offsets @ matrix.T).square().sum()).sqrt()
    whitened, matrix = copy.deepcopy(network), matrix.to(center.device)
    for branch in (whitened.trained, whitened.frozen):
        *_, last = branch.parameters()
        last.copy_(matrix @ last.double())
    return whitened, (matrix @ center.double()).float()
