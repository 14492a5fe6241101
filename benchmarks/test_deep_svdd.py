"""DeepSVDD on tables, beside a torch loop and PyOD."""

from functools import partial

import numpy as np
import torch

import fastsvdd
from benchmarks.peers import PyodDeepSVDD
from benchmarks.tables import seeded_rows
from fastsvdd.nn.layers import SLOPE
from fastsvdd.ops.dense import DenseTrainer


def test_training_steps(compare):
    rows, center = torch.from_numpy(seeded_rows(12_800, 32, dtype=np.float32)), torch.full((32,), 0.1)
    batches = np.split(np.random.default_rng(0).permutation(len(rows)), 100)
    network = fastsvdd.nn.mlp(32, (128, 64, 32))
    trainer = DenseTrainer([layer.weight for layer in network.linear_layers()], SLOPE, center, 0, 1e-6)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-6, fused=True)

    def torch_loop():
        for batch in batches:
            optimizer.zero_grad()
            (network(rows.index_select(0, torch.from_numpy(batch))) - center).square().sum(1).mean().backward()
            optimizer.step()

    work = "100 training steps, 32-128-64-32 at batch 128"
    compare.speed(work, partial(trainer.run, rows, batches, 1e-4), {"torch, fused Adam": torch_loop}, 4)


def test_fit_beside_pyod(compare):
    rows = seeded_rows(20_000, 10)
    ours = fastsvdd.DeepSVDD(layers=(64, 32), epochs=10, batch_size=32, learning_rate=1e-4, false_alarm_rate=None)
    peers = {"PyOD": partial(PyodDeepSVDD(epochs=10).fit, rows)}
    compare.speed("DeepSVDD.fit, 20,000×10, 10 epochs of PyOD's network", partial(ours.fit, rows), peers, 50)


def test_one_row_beside_pyod(compare):
    rows = seeded_rows(1000, 10)
    ours, theirs = fastsvdd.DeepSVDD(layers=(64, 32)).fit(rows), PyodDeepSVDD(epochs=1).fit(rows)
    peers = {"PyOD": partial(theirs.anomaly_score, rows[:1])}
    compare.speed("DeepSVDD, one row through PyOD's network", partial(ours.anomaly_score, rows[:1]), peers, 20)
