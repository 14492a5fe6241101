"""Fits on a GPU, beside the least that any fit could take there."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch

import fastsvdd
from benchmarks.support.comparison import median_seconds
from benchmarks.support.devices import captured, finished, needs_gpu
from benchmarks.support.tables import seeded_rows

pytestmark = needs_gpu
BATCH = 256


def test_a_dense_training_step(compare):
    """Our step is the difference between a long fit and a short one, divided by the steps between them."""
    rows = torch.from_numpy(seeded_rows(100 * BATCH, 32, dtype=np.float32)).cuda()
    fits = {epochs: fastsvdd.DeepSVDD(epochs=epochs, batch_size=BATCH, false_alarm_rate=None) for epochs in (2, 22)}
    # The peer trains only the trained branch, which is less work than the whole network.
    network = deepcopy(fits[2].fit(rows).network_.trained).cuda().requires_grad_()
    batch = rows.new_ones(BATCH, network.linear_layers()[0].in_features - 1)  # The last input is a constant.
    optimizer = torch.optim.Adam(network.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        (network(batch) - 0.1).square().sum(1).mean().backward()
        optimizer.step()

    replay = captured(step)
    works = {epochs: partial(model.fit, rows) for epochs, model in fits.items()}
    works["torch"] = lambda: [replay() for _ in range(2000)]
    seconds = compare.once(lambda: median_seconds({name: finished(work, "cuda") for name, work in works.items()}))
    ours = (seconds[22] - seconds[2]) / 2000
    compare.times("A step of the default dense network, cuda", ours, "torch in a graph", seconds["torch"] / 2000, 3)


@pytest.mark.long
def test_a_fit_from_the_host(compare):
    rows = np.tile(seeded_rows(10**6, 32, dtype=np.float32), (100, 1))
    rows[:, 0] += np.linspace(0, 0.1, len(rows), dtype=np.float32)  # So that rows are not copies of each other.
    ours, copy = partial(fastsvdd.FastSVDD(device="cuda").fit, rows), torch.from_numpy(rows).cuda
    work = "FastSVDD.fit, 100M×32 from the host, cuda"
    compare.speed(work, finished(ours, "cuda"), {"the copy alone": finished(copy, "cuda")}, 1 / 1.5)
