"""The native trainer, against a torch loop."""

import copy

import numpy as np
import pytest
import torch

from fastsvdd.nn import mlp
from fastsvdd.runtime import native
from tests.ops.test_loss_ops import plain_soft
from tests.support import threads


def problem(columns, layers, batch):
    generator, rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
    batches = [rng.choice(400, batch - step % 2 * (batch > 1), replace=False) for step in range(12)]
    rows, centers = (torch.randn(400, width, generator=generator) for width in (columns, layers[-1]))
    return mlp(columns, layers, generator=generator), rows, centers, batches


def train(network, rows, centers, batches, nu):
    weights = [weight.detach().numpy() for weight in network.parameters()]
    layers = [np.stack([weight, 0 * weight, 0 * weight]) for weight in weights]  # With Adam's two moments.
    losses = []
    for taken, part in ((0, batches[:5]), (5, batches[5:])):
        steps = rows.numpy(), centers.numpy(), np.concatenate(part), np.cumsum([0, *map(len, part)])
        losses.append(native.module.train_dense(layers, *steps, nu, 0.01, 1e-3, 1e-2, taken, native.threads()))
    return np.concatenate(losses), [torch.from_numpy(layer[0]) for layer in layers]


@pytest.mark.parametrize("nu", [0, 0.001, 0.25, 1])
@pytest.mark.parametrize(
    ("columns", "layers", "batch"),
    [
        (32, (128, 64, 32), 128),
        (1, (1,), 1),
        (7, (19, 70, 3), 37),
        (131, (150, 65), 101),
        (9, (5,), 20),
        (3, (300, 20, 9, 4), 50),
    ],
)
def test_it_matches_torch_step_for_step(columns, layers, batch, nu):
    network, rows, centers, batches = problem(columns, layers, batch)
    losses, weights = train(network, rows, centers, batches, nu)

    network = copy.deepcopy(network).double()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-2)
    for index, loss in zip(batches, losses, strict=True):
        z = network(rows[index].double()) - centers[index]
        expected = plain_soft(z, 0, nu) if nu else z.square().sum(1).mean()
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
    for weight, expected in zip(weights, network.parameters(), strict=True):
        torch.testing.assert_close(weight.double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("nu", [0, 0.25])
@pytest.mark.parametrize(("columns", "layers"), [(131, (150, 65)), (5, (40, 300, 250, 7)), (900, (80,))])
def test_the_number_of_threads_changes_no_bit(columns, layers, nu):
    results = []
    for count in (1, 2, 3):
        with threads(count):
            losses, weights = train(*problem(columns, layers, 101), nu)
        results.append([torch.from_numpy(losses), *weights])
    assert all(map(torch.equal, results[0], results[1]))
    assert all(map(torch.equal, results[0], results[2]))


def test_an_index_past_the_rows_never_reaches_the_loops():
    network, rows, centers, _ = problem(3, (4, 2), 8)
    with pytest.raises(ValueError, match="does not exist"):
        train(network, rows, centers, [np.array([400])] * 6, 0)


@pytest.mark.parametrize("shape", [(399, 2), (400, 3)])
def test_centres_of_the_wrong_shape_never_reach_the_loops(shape):
    network, rows, _, batches = problem(3, (4, 2), 8)
    with pytest.raises(ValueError, match="centre"):
        train(network, rows, torch.zeros(shape), batches, 0)
