"""The fused operators beside eager and compiled torch."""

from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.support.comparison import median_seconds
from benchmarks.support.devices import captured, finished, needs_gpu
from fastsvdd import nn, ops

NU = 0.1
on_gpu = partial(pytest.param, marks=needs_gpu)


def plain_soft_boundary(z, center):
    distances = (z - center).square().sum(1)
    radius = distances.topk(int(NU * len(z)) + 1, sorted=False).values.min()
    return radius + (distances - radius).relu().sum() / (NU * len(z))


def plain_kernel_sum(x, y, weights, gamma):
    return torch.exp(-gamma * (x.square().sum(1)[:, None] + y.square().sum(1) - 2 * x @ y.T)) @ weights


def normal(*shape, device):
    return torch.randn(*shape, device=device, generator=torch.Generator(device).manual_seed(0))


@pytest.mark.parametrize(
    ("device", "rows", "columns", "target"),
    [
        ("cpu", 200, 32, 2),
        ("cpu", 8192, 128, 2),
        pytest.param("cpu", 1_000_000, 128, 1.5, marks=pytest.mark.long),
        on_gpu("cuda", 200, 32, {"eager torch": 3, "torch.compile": 2}),
        on_gpu("cuda", 8192, 128, {"torch.compile": 2}),
        on_gpu("cuda", 1_000_000, 128, {"torch.compile": 2, "a copy": 0.8 * 2 / 3}),
    ],
)
def test_soft_boundary_loss(compare, device, rows, columns, target):
    z, center = normal(rows, columns, device=device).requires_grad_(), normal(columns, device=device)

    def both_passes(loss):
        return finished(lambda: torch.autograd.grad(loss(z, center), z), device)

    peers = {
        "eager torch": both_passes(plain_soft_boundary),
        "torch.compile": both_passes(torch.compile(plain_soft_boundary, dynamic=False)),
    }
    peers["torch.compile"]()
    if isinstance(target, dict) and "a copy" in target:  # Which moves two thirds of what reading z twice does.
        peers["a copy"] = finished(z.detach().clone, device)
    ours = both_passes(lambda z, center: ops.soft_boundary_loss(z, center, NU)[0])
    compare.speed(f"Soft-boundary loss and gradient, {rows:,}×{columns}, {device}", ours, peers, target)


@pytest.mark.parametrize(("rows", "columns"), [(32, 16), (128, 32), (1024, 64), (8192, 32), (8192, 128), (16_384, 128)])
def test_the_loss_module(compare, rows, columns):
    z, center = normal(rows, columns, device="cpu").requires_grad_(), normal(columns, device="cpu")
    one_class, soft = (nn.SVDDLoss(objective, NU, center) for objective in ("one-class", "soft-boundary"))
    compiled = torch.compile(plain_soft_boundary, dynamic=False)
    losses = {
        "one class": lambda: one_class(z),
        "mse_loss": lambda: torch.nn.functional.mse_loss(z, center.expand_as(z)),
        "soft boundary": lambda: soft(z),
        "eager torch": lambda: plain_soft_boundary(z, center),
        "torch.compile": lambda: compiled(z, center),
    }

    def with_backward(loss):
        z.grad = None
        loss().backward()

    torch.compiler.reset()
    with_backward(losses["torch.compile"])
    works = {name: partial(with_backward, loss) for name, loss in losses.items()}
    seconds = compare.once(lambda: median_seconds(works, budget=0.5))
    quicker = min(("eager torch", "torch.compile"), key=seconds.get)
    for ours, peer, target in (("one class", "mse_loss", 1 if rows < 8192 else 2), ("soft boundary", quicker, 2)):
        compare.times(f"SVDDLoss with backward, {ours}, {rows:,}×{columns}", seconds[ours], peer, seconds[peer], target)


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
def test_a_compiled_step(compare, objective):
    rows, center = normal(128, 32, device="cpu"), normal(32, device="cpu")
    plain = {"one-class": lambda z, c: (z - c).square().sum(1).mean(), "soft-boundary": plain_soft_boundary}[objective]

    def stepping(loss):
        network = nn.mlp(32, (128, 64, 32), generator=torch.Generator().manual_seed(0))
        optimizer = torch.optim.Adam(network.parameters(), 1e-6, fused=True)
        forward = torch.compile(lambda: loss(network(rows)), fullgraph=True)  # So a graph break is an error.

        def step():
            optimizer.zero_grad()
            forward().backward()
            optimizer.step()

        step()
        return step

    ours, peer = stepping(nn.SVDDLoss(objective, NU, center)), stepping(lambda z: plain(z, center))
    compare.speed(f"A compiled step of 32-128-64-32 at batch 128, {objective}", ours, {"the plain formula": peer}, 1)


@needs_gpu
def test_soft_boundary_loss_in_a_graph(compare):
    center = normal(32, device="cuda")

    def replay(loss):
        z = normal(200, 32, device="cuda").requires_grad_()
        return finished(captured(lambda: torch.autograd.grad(loss(z, center), z)), "cuda")

    ours = replay(lambda z, center: ops.soft_boundary_loss(z, center, NU)[0])
    compare.speed("Soft-boundary loss in a CUDA graph, 200×32", ours, {"torch": replay(plain_soft_boundary)}, 3)


@pytest.mark.parametrize(("device", "count"), [("cpu", 10**6), on_gpu("cuda", 10**6), on_gpu("cuda", 10**8)])
def test_radius(compare, device, count):
    distances, inside = normal(count, device=device).square(), count - int(NU * count)
    peers = {"torch.kthvalue": partial(distances.kthvalue, inside)}
    if device == "cpu":
        peers["numpy.partition"] = partial(np.partition, distances.numpy(), inside - 1)
    else:
        peers |= {"torch.sort": distances.sort, "torch.topk": partial(distances.topk, count - inside + 1, sorted=False)}
    compare.speed(
        f"radius_squared of {count:,} values, {device}",
        finished(partial(ops.radius_squared, distances, NU), device),
        {name: finished(work, device) for name, work in peers.items()},
        {"numpy.partition": 2, "torch.kthvalue": 20} if device == "cpu" else 5,
    )


@pytest.mark.parametrize(
    ("device", "columns", "target"),
    [("cpu", 32, None), on_gpu("cuda", 8, 2), on_gpu("cuda", 32, 2), on_gpu("cuda", 512, 1)],
)
def test_kernel_sum(compare, device, columns, target):
    queries, support = (8192, 2048) if device == "cpu" else (131_072, 16_384)
    sizes = (queries, columns), (support, columns), (support,)
    given = (*(normal(*size, device=device) for size in sizes), 1 / columns)
    peers = {"eager torch": plain_kernel_sum, "torch.compile": torch.compile(plain_kernel_sum, dynamic=False)}
    peers["torch.compile"](*given)
    compare.speed(
        f"kernel_sum, {queries:,}×{support:,}, {columns} columns, {device}",
        finished(partial(ops.kernel_sum, *given), device),
        {name: finished(partial(work, *given), device) for name, work in peers.items()},
        target,
    )
