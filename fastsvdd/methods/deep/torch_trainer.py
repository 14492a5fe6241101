"""Trains any module through torch, on any device and across processes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.data.training import Training
from fastsvdd.methods.deep.graphs import ReplayedStep
from fastsvdd.methods.deep.objectives import Batch, Objective, Share
from fastsvdd.methods.deep.rows import TrainingRows
from fastsvdd.methods.deep.schedule import Steps
from fastsvdd.runtime.distributed import Group
from fastsvdd.runtime.native import CPU


class TorchTrainer:
    """Trains the objective's parameters in place."""

    steps_at_once = 1000  # A GPU is waited for only this seldom.

    def __init__(self, objective: Objective, rows: TrainingRows, weight_decay: float, training: Training) -> None:
        self._objective, self._rows, self._group, device = objective, rows, training.ranks, training.device
        self._parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        if not self._parameters:
            raise ValueError("The network has no weights to train. For a frozen one, use FastSVDD(backbone=...).")
        replayed = device != CPU and self._group.size == 1
        self._rate = torch.zeros((), dtype=torch.float32, device=device)  # A graph reads it from the device.
        self._optimizer = torch.optim.Adam(
            self._parameters, self._rate, weight_decay=weight_decay, fused=True, capturable=replayed
        )
        self._step_on = ReplayedStep(self._take_step, device) if replayed else self._take_step

    def run(self, steps: Steps, advance: Callable[[int], object]) -> np.ndarray:
        """Takes the steps, and returns the loss of each."""
        losses = self._rate.new_empty(len(steps.sizes))
        self._rate.fill_(steps.learning_rate)
        self._objective.train()
        for number, index in enumerate(np.split(steps.order, steps.starts[1:-1])):
            share = Share(self._group, tuple(steps.sizes[number].tolist()))
            losses[number] = self._step_on(self._objective.extend(self._rows.take(index)), share)
            advance(1)
        return losses.numpy(force=True)

    def _take_step(self, batch: Batch, share: Share) -> Tensor:
        self._optimizer.zero_grad()
        loss: Tensor = self._objective(batch, share)
        if loss.requires_grad:  # It does not on a rank without rows in this step.
            loss.backward()
        if self._group.size > 1:
            _add_up_gradients(self._parameters, self._group)
        self._optimizer.step()
        return loss.detach()


def _add_up_gradients(parameters: list[nn.Parameter], group: Group) -> None:
    parts = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    total = group.sum(torch.cat([part.reshape(-1) for part in parts]))
    for parameter, gradient in zip(parameters, total.split([part.numel() for part in parts]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
