"""Images: the paper's training step, and accuracy without and with a pretrained backbone."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import fastsvdd
from benchmarks.support.comparison import timed
from benchmarks.support.devices import finished, needs_gpu
from benchmarks.support.memory import peak_megabytes
from benchmarks.support.remembering import remembering
from benchmarks.support.tables import data_path
from fastsvdd.methods.backbones import VisionModel
from fastsvdd.runtime.torch_settings import has_bfloat16

TUNED = "torch loop in our layout and precision"
NETWORKS = {"MNIST": ((1, 28, 28), (8, 4, 32)), "CIFAR-10": ((3, 32, 32), (32, 64, 128, 128))}


def plain_lenet(shape, layers):
    modules, (channels, side, _) = [], shape
    for count in layers[:-1]:
        convolution = nn.Conv2d(channels, count, 5, padding=2, bias=False)
        modules += [convolution, nn.BatchNorm2d(count, 1e-4, affine=False), nn.LeakyReLU(), nn.MaxPool2d(2)]
        channels, side = count, side // 2
    return nn.Sequential(*modules, nn.Flatten(), nn.Linear(channels * side**2, layers[-1], bias=False))


@pytest.mark.parametrize(
    ("name", "device", "epochs", "target"),
    [
        ("MNIST", "cpu", 20, 2),
        pytest.param("CIFAR-10", "cpu", 20, 1.5 if has_bfloat16() else 1, marks=pytest.mark.long),
        pytest.param("MNIST", "cuda", 150, 5, marks=needs_gpu),
        pytest.param("CIFAR-10", "cuda", 150, 2, marks=needs_gpu),
    ],
)
def test_the_papers_training(compare, name, device, epochs, target):
    shape, layers = NETWORKS[name]
    images = torch.rand(2000, *shape, generator=torch.Generator().manual_seed(0)).to(device)

    def torch_loop(layout=torch.contiguous_format, halved=False):
        network = plain_lenet(shape, layers).to(device, memory_format=layout)
        optimizer = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-6, fused=True)
        center = torch.full((layers[-1],), 0.1, device=device)
        for _ in range(epochs):
            for batch in torch.randperm(len(images), device=device).split(200):
                optimizer.zero_grad()
                with torch.autocast(device, torch.bfloat16, enabled=halved):
                    outputs = network(images[batch])
                (outputs - center).square().sum(1).mean().backward()
                optimizer.step()

    peers = {"torch loop": finished(torch_loop, device)}
    if (name, device) == ("CIFAR-10", "cpu"):
        peers[TUNED] = partial(torch_loop, torch.channels_last, has_bfloat16())
    plain = fastsvdd.nn.image_network(shape, layers)  # As `network=` it gets no frozen branch, like the loop's.
    ours = fastsvdd.DeepSVDD(network=plain, epochs=epochs, batch_size=200, learning_rate=1e-4, false_alarm_rate=None)
    work = f"DeepSVDD.fit, {10 * epochs} steps of the {name} LeNet, {device}"
    compare.speed(work, finished(lambda: ours.fit(images), device), peers, {"torch loop": target, TUNED: 1})


def one_class_aucs(model, train, train_labels, test, test_labels):
    scores = (model.fit(train[train_labels == normal]).anomaly_score(test) for normal in range(10))
    return [100 * roc_auc_score(test_labels != normal, score) for normal, score in enumerate(scores)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "kind", "paper"),
    [("mnist", "FastSVDD", 94.8), ("cifar10", "FastSVDD", 64.8)],
)
def test_the_defaults_on_images(compare, name, kind, paper):
    with np.load(data_path(f"{name}.npz")) as data:
        parts = [data[part] for part in ("x_train", "y_train", "x_test", "y_test")]
    seconds, aucs = compare.once(lambda: timed(lambda: one_class_aucs(getattr(fastsvdd, kind)(random_state=0), *parts)))
    work, goal = f"{kind}() on {name}, mean AUC of ten classes, in {seconds:.0f} s", str(paper) * (kind == "FastSVDD")
    compare.figure(work, f"{np.mean(aucs):.1f}", goal, np.mean(aucs) > paper, "the paper", str(paper))


@pytest.mark.long
@pytest.mark.parametrize(("name", "target"), [("google/vit-base-patch16-224", 98), ("microsoft/resnet-50", 0)])
def test_a_pretrained_backbone(compare, name, target):
    """The first 150 training images of each class, and the first 500 test images."""
    pytest.importorskip("transformers")
    with np.load(data_path("cifar10.npz")) as data:
        images, labels, test, test_labels = (data[part] for part in ("x_train", "y_train", "x_test", "y_test"))

    def study():
        chosen = np.concatenate([np.flatnonzero(labels == label)[:150] for label in range(10)])
        model = fastsvdd.FastSVDD(backbone=name, random_state=0)
        with remembering(VisionModel):
            return np.mean(one_class_aucs(model, images[chosen], labels[chosen], test[:500], test_labels[:500]))

    auc = compare.once(study)
    compare.figure(
        f"CIFAR-10 sample, {name}, mean AUC", f"{auc:.1f}", str(target or ""), auc >= target, "the paper", "64.8"
    )


class Noise(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.random.default_rng(index).integers(256, size=(3, 32, 32), dtype=np.uint8), 0


@pytest.mark.long
@pytest.mark.parametrize("kind", ["FastSVDD", "DeepSVDD"])
def test_memory_over_a_dataset(compare, kind):
    def fit(count):
        return lambda: getattr(fastsvdd, kind)().fit(Noise(count))

    few, many = compare.once(lambda: [peak_megabytes(fit(count)) for count in (5000, 50_000)])
    work = f"{kind}.fit, peak memory for a Dataset of 50,000 images"
    compare.figure(work, f"{many:.0f} MB", "a fifth more", many <= 1.2 * few, "5,000 images", f"{few:.0f} MB")
