"""Trains any module through torch, on any device and across processes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fastsvdd.deep.graphs import ReplayedStep
from fastsvdd.deep.objectives import Objective, Share
from fastsvdd.deep.schedule import Schedule, TrainingRows
from fastsvdd.inputs.training import Training
from fastsvdd.runtime.distributed import Group


def train_with_torch(
    objective: Objective,
    rows: TrainingRows,
    schedule: Schedule,
    weight_decay: float,
    training: Training,
    advance: Callable[[int], object],
) -> np.ndarray:
    """Trains the objective's parameters in place, and returns each step's loss."""
    group = training.ranks
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("The network has no weights to train. For a frozen one, use FastSVDD(backbone=...).")
    replayed = training.device.type == "cuda" and group.size == 1
    # A graph reads the learning rate from the device.
    rate = torch.tensor(schedule.learning_rate, dtype=torch.float32, device=training.device)
    optimizer = torch.optim.Adam(parameters, rate, weight_decay=weight_decay, fused=True, capturable=replayed)

    def take_step(inputs: Tensor, share: Share) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = objective(inputs, share)
        if loss.requires_grad:  # It does not on a rank without rows in this step.
            loss.backward()
        if group.size > 1:
            _add_up_gradients(parameters, group)
        optimizer.step()
        return loss.detach()

    losses = torch.empty(schedule.total_steps, dtype=torch.float32, device=training.device)
    objective.train()
    step_on = ReplayedStep(take_step, training.device) if replayed else take_step
    for number, step in enumerate(schedule.steps(training)):
        share = Share(group, tuple(schedule.batch_sizes(step.place)))
        if step.place == 0:
            rate.fill_(step.learning_rate)
        losses[number] = step_on(objective.extend(rows.take(step.batch)), share)
        advance(1)
    objective.zero_grad()
    return losses.numpy(force=True)


def _add_up_gradients(parameters: list[nn.Parameter], group: Group) -> None:
    parts = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    total = group.sum(torch.cat([part.reshape(-1) for part in parts]))
    for parameter, gradient in zip(parameters, total.split([part.numel() for part in parts]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
