"""Trains the built-in dense network on the CPU, many steps to a native call."""

from collections.abc import Callable, Iterable
from itertools import groupby, islice

import numpy as np
import torch

from fastsvdd.deep.schedule import Step, TrainingRows
from fastsvdd.nn.dense import ConstantInput, DenseNetwork
from fastsvdd.nn.layers import SLOPE
from fastsvdd.nn.loss import SVDDLoss
from fastsvdd.ops.dense import DenseTrainer

_PRODUCTS_PER_CALL = 1 << 31  # Forward. That is about a tenth of a second, so that Ctrl-C acts soon.
_VALUES_PER_CALL = 1 << 22


def train_natively(
    network: DenseNetwork,
    loss: SVDDLoss,
    rows: TrainingRows,
    steps: Iterable[Step],
    weight_decay: float,
    advance: Callable[[int], object],
) -> np.ndarray:
    """Trains the network in place, and returns each step's loss."""
    weights = [layer.weight for layer in network.linear_layers()]
    nu = loss.nu if loss.objective == "soft-boundary" else 0
    trainer = DenseTrainer(weights, SLOPE, loss.center, nu, weight_decay)
    widen = network[0] if isinstance(network[0], ConstantInput) else torch.nn.Identity()
    stored = None if rows.stored is None else widen(rows.stored)
    products = sum(weight.numel() for weight in weights)
    rows_per_call = min(_PRODUCTS_PER_CALL // products, _VALUES_PER_CALL // weights[0].shape[1])

    losses = [np.empty(0, np.float32)]
    for learning_rate, alike in groupby(steps, lambda step: step.learning_rate):
        for first in alike:
            more = rows_per_call // max(32, len(first.batch))  # On fewer rows, Adam's share of a step takes over.
            batches = [first.batch, *(step.batch for step in islice(alike, more))]
            inputs = stored
            if inputs is None:
                inputs = widen(rows.take(np.concatenate(batches)))
                batches = np.split(np.arange(len(inputs)), np.cumsum([len(batch) for batch in batches[:-1]], dtype=int))
            losses.append(trainer.run(inputs, batches, learning_rate))
            advance(len(batches))
    with torch.no_grad():
        for weight, trained in zip(weights, trainer.weights, strict=True):
            weight.copy_(trained)
    return np.concatenate(losses)
