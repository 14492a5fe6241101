"""Table 1 of Ruff et al. (2018). Run ``python -m benchmarks.reproduce mnist``; docs/reproduction.md has the protocol.

Each result is saved as it comes, and a second run goes on where the first stopped.
"""

import argparse
import json
import os
import time
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import fetch_openml
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

import fastsvdd

METHODS = ("one-class-svm", "kde", "soft-boundary", "one-class")


@dataclass
class Experiment:
    openml_name: str
    shape: tuple[int, int, int]
    classes: list[str]
    layers: tuple[int, ...]
    pretraining: dict[str, float]
    published: list[list[float]]  # For each of METHODS.


EXPERIMENTS = {
    "mnist": Experiment(
        "mnist_784",
        (1, 28, 28),
        list("0123456789"),
        (8, 4, 32),
        {"pretrain_epochs": 150, "learning_rate_drop": 50 / 150, "weight_decay": 5e-4},
        [
            [98.6, 99.5, 82.5, 88.1, 94.9, 77.1, 96.5, 93.7, 88.9, 93.1],
            [97.1, 98.9, 79.0, 86.2, 87.9, 73.8, 87.6, 91.4, 79.2, 88.2],
            [97.8, 99.6, 89.5, 90.3, 93.8, 85.8, 98.0, 92.7, 92.9, 94.9],
            [98.0, 99.7, 91.7, 91.9, 94.9, 88.5, 98.3, 94.6, 93.9, 96.5],
        ],
    ),
    "cifar10": Experiment(
        "CIFAR_10",
        (3, 32, 32),
        ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
        (32, 64, 128, 128),
        {"pretrain_epochs": 350, "learning_rate_drop": 250 / 350, "weight_decay": 1e-6},
        [
            [61.6, 63.8, 50.0, 55.9, 66.0, 62.4, 74.7, 62.6, 74.9, 75.9],
            [61.2, 64.0, 50.1, 56.4, 66.2, 62.4, 74.9, 62.6, 75.1, 76.0],
            [61.7, 64.8, 49.5, 56.0, 59.1, 62.1, 67.8, 65.2, 75.6, 71.0],
            [61.7, 65.9, 50.8, 59.1, 60.9, 65.7, 67.7, 67.3, 75.9, 73.1],
        ],
    ),
}


def read_images(name: str) -> tuple[np.ndarray, ...]:
    """Training images and labels, and test images and labels: from FASTSVDD_DATA, or else from OpenML."""
    folder = os.environ.get("FASTSVDD_DATA")
    if folder and (path := Path(folder) / f"{name}.npz").exists():
        with np.load(path) as data:
            return tuple(data[part] for part in ("x_train", "y_train", "x_test", "y_test"))
    pixels, labels = fetch_openml(EXPERIMENTS[name].openml_name, version=1, return_X_y=True, as_frame=False)
    images, labels = pixels.astype(np.uint8).reshape(-1, *EXPERIMENTS[name].shape), labels.astype(int)
    return images[:-10_000], labels[:-10_000], images[-10_000:], labels[-10_000:]


@dataclass
class Trial:
    """One normal class and one seed."""

    experiment: Experiment
    train: np.ndarray
    test: np.ndarray
    anomalous: np.ndarray
    seed: int
    device: str

    def scores(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """The test images' scores, and which of those images count."""
        if method == "one-class-svm":
            return self._svm_scores()
        everything = np.ones(len(self.test), bool)
        if method == "kde":
            return self._density_scores(), everything
        settings = {"epochs": 150, "learning_rate_drop": 50 / 150, "weight_decay": 1e-6, "nu": 0.1}
        return self._deep(objective=method, network=self._encoder, **settings).anomaly_score(self.test), everything

    def _deep(self, **settings) -> fastsvdd.DeepSVDD:
        shared = {"batch_size": 200, "learning_rate": 1e-4, "standardize": "contrast", "false_alarm_rate": None}
        return fastsvdd.DeepSVDD(**shared, **settings, random_state=self.seed, device=self.device).fit(self.train)

    @cached_property
    def _encoder(self) -> torch.nn.Module:
        return self._deep(layers=self.experiment.layers, epochs=0, **self.experiment.pretraining).network_

    @cached_property
    def _components(self) -> tuple[np.ndarray, np.ndarray]:
        scaling = self._deep(
            layers=(1,), epochs=0
        ).model_.preparation.module()  # The networks' own contrast normalisation.
        train, test = (scaling(torch.from_numpy(part) / 255)[0].flatten(1).numpy() for part in (self.train, self.test))
        analysis = PCA(0.95, svd_solver="covariance_eigh").fit(train)
        return analysis.transform(train), analysis.transform(test)

    def _svm_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """As in the paper, a tenth of the labelled test images choose γ and ν."""
        train, test = self._components
        tuning = np.random.default_rng(self.seed).permutation(len(test)) < len(test) // 10
        grid = product((0.01, 0.1), 2.0 ** np.arange(-10, 0))
        models = (fastsvdd.OneClassSVM(nu=nu, gamma=gamma, device=self.device).fit(train) for nu, gamma in grid)
        best = max(models, key=lambda model: roc_auc_score(self.anomalous[tuning], model.anomaly_score(test[tuning])))
        return best.anomaly_score(test), ~tuning

    def _density_scores(self) -> np.ndarray:
        """As in the paper, the bandwidth has the best likelihood in five folds."""
        train, test = self._components

        def fitted(bandwidth: float, rows: np.ndarray) -> fastsvdd.KernelDensity:
            return fastsvdd.KernelDensity(bandwidth, device=self.device).fit(rows)

        def likelihood(bandwidth: float) -> float:
            return sum(
                fitted(bandwidth, train[fit]).score_samples(train[held]).sum() for fit, held in KFold().split(train)
            )

        return fitted(max(2.0 ** np.arange(0.5, 5.5, 0.5), key=likelihood), train).anomaly_score(test)


def run(name: str, methods: list[str], seeds: int, device: str, folder: Path) -> None:
    experiment, log = EXPERIMENTS[name], folder / f"{name}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    log.touch()
    results = [json.loads(line) for line in log.read_text().splitlines()]
    train, train_labels, test, test_labels = read_images(name)
    for seed, normal in product(range(seeds), range(10)):
        trial = Trial(experiment, train[train_labels == normal], test, test_labels != normal, seed, device)
        for method in methods:
            key = {"method": method, "normal": normal, "seed": seed}
            if any(key.items() <= result.items() for result in results):
                continue
            start = time.perf_counter()
            scores, counted = trial.scores(method)
            auc = 100 * roc_auc_score(trial.anomalous[counted], scores[counted])
            order = [int(index) for index in scores.argsort() if test_labels[index] == normal]
            results.append(key | {"auc": auc, "seconds": time.perf_counter() - start, "ends": order[:10] + order[-10:]})
            with log.open("a") as file:
                print(json.dumps(results[-1]), file=file)
            print(f"{experiment.classes[normal]}, {method}, seed {seed}: {auc:.1f}", flush=True)
    print(table(experiment, results))
    draw_ends(test, [result for result in results if result["seed"] == 0], folder / f"{name}.png")


def table(experiment: Experiment, results: list[dict]) -> str:
    """Each AUC, with the published one in brackets."""

    def cell(method: str, classes: range) -> str:
        aucs = [result["auc"] for result in results if result["method"] == method and result["normal"] in classes]
        published = np.mean([experiment.published[METHODS.index(method)][normal] for normal in classes])
        return f"{np.mean(aucs):.1f} ({published:.1f})" if aucs else f"not run ({published:.1f})"

    rows = [(name, range(normal, normal + 1)) for normal, name in enumerate(experiment.classes)] + [("Mean", range(10))]
    lines = [
        ["Normal class", *METHODS],
        ["---"] * 5,
        *([name, *(cell(m, span) for m in METHODS)] for name, span in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw_ends(test: np.ndarray, results: list[dict], path: Path) -> None:
    """Each class's most normal and most anomalous test images, by the last of METHODS that was run."""
    method = max((result["method"] for result in results), key=METHODS.index)
    ends = np.array([result["ends"] for result in results if result["method"] == method])
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    for axes, part, title in zip(figure.subplots(1, 2), np.hsplit(ends, 2), ("normal", "anomalous"), strict=True):
        rows, columns, channels, height, width = test[part].shape
        sheet = test[part].transpose(0, 3, 1, 4, 2).reshape(rows * height, columns * width, channels)
        axes.imshow(sheet, cmap="gray_r")
        axes.set(title=f"Most {title} ({method})", xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cuda" if fastsvdd.info()["cuda_available"] else "cpu")
    parser.add_argument("--folder", type=Path, default=Path("results/reproduction"))
    run(**vars(parser.parse_args()))
