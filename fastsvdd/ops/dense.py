"""Small dense networks, trained or scored in one native call on the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastsvdd.runtime import native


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
