"""DeepSVDD on tables, beside a torch loop and PyOD."""

from functools import partial

import numpy as np
import torch

import fastsvdd
from benchmarks.support.peers import PyodDeepSVDD
from benchmarks.support.tables import seeded_rows
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import SLOPE


def test_training_steps(compare):
    rows, centers = (torch.from_numpy(seeded_rows(12_800, 32, seed, np.float32)) for seed in range(2))
    order, starts = np.random.default_rng(0).permutation(len(rows)), 128 * np.arange(101)
    network = fastsvdd.nn.mlp(32, (128, 64, 32))
    layers = [np.stack([weight.detach(), *np.zeros((2, *weight.shape), np.float32)]) for weight in network.parameters()]
    steps = rows.numpy(), centers.numpy(), order, starts
    native_loop = partial(native.module.train_dense, layers, *steps, 0, SLOPE, 1e-4, 1e-6, 0, native.threads())
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-6, fused=True)

    def torch_loop():
        for batch in torch.from_numpy(order).split(128):
            optimizer.zero_grad()
            (network(rows.index_select(0, batch)) - centers.index_select(0, batch)).square().sum(1).mean().backward()
            optimizer.step()

    work = "100 training steps, 32-128-64-32 at batch 128"
    compare.speed(work, native_loop, {"torch, fused Adam": torch_loop}, 6)


def test_fit_beside_pyod(compare):
    rows = seeded_rows(20_000, 10)
    ours = fastsvdd.DeepSVDD(layers=(64, 32), epochs=10, batch_size=32, learning_rate=1e-4, false_alarm_rate=None)
    peers = {"PyOD": partial(PyodDeepSVDD(epochs=10).fit, rows)}
    compare.speed("DeepSVDD.fit, 20,000×10, 10 epochs of PyOD's network", partial(ours.fit, rows), peers, 80)


def test_one_row_beside_pyod(compare):
    rows = seeded_rows(1000, 10)
    ours, theirs = fastsvdd.DeepSVDD(layers=(64, 32)).fit(rows), PyodDeepSVDD(epochs=1).fit(rows)
    peers = {"PyOD": partial(theirs.anomaly_score, rows[:1])}
    compare.speed("DeepSVDD, one row through PyOD's network", partial(ours.anomaly_score, rows[:1]), peers, 30)
