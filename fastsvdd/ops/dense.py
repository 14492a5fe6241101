"""Small dense networks, trained or scored in one native call on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastsvdd.ops import native


class DenseTrainer:
    """Adam on bias-free layers with a leaky ReLU between them. ``nu=0`` is the one-class objective."""

    def __init__(self, weights: Sequence[Tensor], slope: float, nu: float, weight_decay: float) -> None:
        self._layers = [np.zeros((3, *weight.shape), np.float32) for weight in weights]  # With Adam's two moments.
        for layer, weight in zip(self._layers, weights, strict=True):
            layer[0] = weight.detach().numpy()
        self._objective = (nu, slope)
        self._weight_decay = weight_decay
        self._steps_taken = 0

    def run(self, rows: Tensor, centers: Tensor, order: np.ndarray, starts: np.ndarray, rate: float) -> np.ndarray:
        """Step s draws the rows ``order[starts[s]:starts[s + 1]]`` towards their centres. Returns each step's loss."""
        settings = (*self._objective, rate, self._weight_decay, self._steps_taken, native.threads())
        losses: np.ndarray = native.module.train_dense(
            self._layers, rows.numpy(), centers.numpy(), order, starts, *settings
        )
        self._steps_taken += len(losses)
        return losses

    @property
    def weights(self) -> list[Tensor]:
        return [torch.from_numpy(layer[0]) for layer in self._layers]


class DenseScorer:
    """Scores scaled rows in one call. csrc/cpu/dense_scorer.h describes the arguments."""

    def __init__(
        self,
        constant: float,
        weights: Sequence[Tensor],
        slope: float,
        center: np.ndarray,
        gain: float,
        shift: Tensor | None = None,
        frozen: Sequence[Tensor] = (),
    ) -> None:
        branches = ([weight.detach().numpy() for weight in branch] for branch in (weights, frozen))
        less = None if shift is None else shift.numpy()
        self._scorer = native.module.DenseScorer(constant, *branches, slope, less, center.astype(np.float32), gain)

    def scores(self, rows: np.ndarray, excess: np.ndarray) -> np.ndarray:
        return self._scorer.score(rows, excess, False, native.threads())

    def outputs(self, rows: Tensor) -> Tensor:
        """The points in float32, without the excess."""
        return torch.from_numpy(self._scorer.outputs(rows.numpy(), native.threads()))

    def points(self, rows: np.ndarray, excess: np.ndarray) -> np.ndarray:
        return self._scorer.score(rows, excess, True, native.threads())
