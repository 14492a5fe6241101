"""Table 1 of Ruff et al. (2018). Run ``python -m benchmarks.reproduce mnist``; docs/reproduction.md has the protocol.

Each result is saved as it comes, and a second run goes on where the first stopped.
"""

import argparse
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import fetch_openml
from sklearn.decomposition import PCA, MiniBatchDictionaryLearning
from sklearn.feature_extraction.image import PatchExtractor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

import fastsvdd

METHODS = ("one-class-svm", "kde", "soft-boundary", "one-class")
STARTS = ("paper", "torch")


@dataclass
class Experiment:
    openml_name: str
    shape: tuple[int, int, int]
    classes: list[str]
    layers: tuple[int, ...]
    pretraining: tuple[int, float | None, float]  # Epochs, the share of them before the rate drops, and weight decay.
    baselines_see_contrast: bool  # Whether the kernel methods get images without their own contrast, as networks do.
    published: list[list[float]]  # For each of METHODS.


EXPERIMENTS = {
    "mnist": Experiment(
        "mnist_784",
        (1, 28, 28),
        list("0123456789"),
        (8, 4, 32),
        (150, None, 1e-3),
        False,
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
        (350, 250 / 350, 1e-6),
        True,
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


def scaled(train: np.ndarray, test: np.ndarray, contrast: bool) -> tuple[np.ndarray, np.ndarray]:
    """The training images span [0, 1]. With ``contrast``, each first loses its mean and mean absolute deviation."""
    parts = [part.astype(np.float32) for part in (train, test)]
    for part in parts if contrast else ():
        part -= part.mean((1, 2, 3), keepdims=True)
        part /= np.abs(part).mean((1, 2, 3), keepdims=True)
    least, spread = parts[0].min(), np.ptp(parts[0])
    return (parts[0] - least) / spread, (parts[1] - least) / spread


def start_as_in_the_paper(network: torch.nn.Module, images: np.ndarray, seed: int) -> None:
    """Glorot's weights, with a first layer of the atoms of a sparse dictionary for the images' patches."""
    generator, rng = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    weights = list(network.parameters())
    for weight in weights:
        gain = torch.nn.init.calculate_gain("leaky_relu") if weight.dim() == 4 else 1
        torch.nn.init.xavier_uniform_(weight, gain, generator)
    sample = images[rng.choice(len(images), 500, replace=False)].transpose(0, 2, 3, 1)
    patches = PatchExtractor(patch_size=(5, 5), max_patches=20, random_state=seed).transform(sample).reshape(10_000, -1)
    learner = MiniBatchDictionaryLearning(len(weights[0]), batch_size=100, max_iter=1, random_state=seed)
    atoms = learner.fit((patches - patches.mean(0)) / patches.std(0)).components_
    with torch.no_grad():
        weights[0].copy_(torch.from_numpy(atoms).view(len(atoms), 5, 5, -1).permute(0, 3, 1, 2))


@dataclass
class Trial:
    """One normal class."""

    experiment: Experiment
    train: np.ndarray
    test: np.ndarray
    anomalous: np.ndarray
    device: str
    shorten: int
    start: str
    _encoders: dict[int, torch.nn.Module] = field(default_factory=dict)

    def scores(self, method: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The test images' scores, and which of those images count."""
        if method == "one-class-svm":
            # As in the paper, a tenth of the labelled test images choose γ and ν.
            tuning = np.random.default_rng(seed).permutation(len(self.test)) < len(self.test) // 10
            return max(self._svm_scores, key=lambda own: roc_auc_score(self.anomalous[tuning], own[tuning])), ~tuning
        everything = np.ones(len(self.test), bool)
        if method == "kde":
            return self._density_scores, everything
        settings = {"epochs": 150 // self.shorten, "learning_rate_drop": 50 / 150, "weight_decay": 1e-6, "nu": 0.1}
        model = self._deep(seed, objective=method, network=self._encoder(seed), **settings)
        return model.anomaly_score(self.test), everything

    def _deep(self, seed: int, **settings) -> fastsvdd.DeepSVDD:
        settings |= {"batch_size": 200, "learning_rate": 1e-4 * self.shorten, "standardize": "contrast"}
        return fastsvdd.DeepSVDD(**settings, false_alarm_rate=None, random_state=seed, device=self.device).fit(
            self.train
        )

    def _encoder(self, seed: int) -> torch.nn.Module:
        """Passed as ``network=``, it gets no frozen branch, and so is the paper's."""
        if seed not in self._encoders:
            generator = torch.Generator().manual_seed(seed)
            network = fastsvdd.nn.image_network(self.experiment.shape, self.experiment.layers, generator=generator)
            if self.start == "paper":
                start_as_in_the_paper(network, scaled(self.train, self.train[:1], contrast=True)[0], seed)
            epochs, drop, decay = self.experiment.pretraining
            settings = {"pretrain_epochs": epochs // self.shorten, "learning_rate_drop": drop, "weight_decay": decay}
            self._encoders[seed] = self._deep(seed, network=network, epochs=0, **settings).network_
        return self._encoders[seed]

    @cached_property
    def _components(self) -> tuple[np.ndarray, np.ndarray]:
        parts = scaled(self.train, self.test, self.experiment.baselines_see_contrast)
        train, test = (part.reshape(len(part), -1) for part in parts)
        analysis = PCA(0.95, svd_solver="covariance_eigh").fit(train)
        return analysis.transform(train), analysis.transform(test)

    @cached_property
    def _svm_scores(self) -> list[np.ndarray]:
        """The scores under each γ and ν of the paper's grid."""
        train, test = self._components
        grid = product((0.01, 0.1), 2.0 ** np.arange(-10, 0))
        models = (fastsvdd.OneClassSVM(nu=nu, gamma=gamma, device=self.device).fit(train) for nu, gamma in grid)
        return [model.anomaly_score(test) for model in models]

    @cached_property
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


def run(name: str, methods: list[str], classes: list[int], seeds: int, folder: Path, **settings) -> None:
    """``settings`` are the device, shorten and start of a ``Trial``. Each pair of the last two has its own log."""
    experiment, log = EXPERIMENTS[name], folder / f"{name}-{settings['start']}-{settings['shorten']}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    log.touch()
    results = read_log(log)
    train, train_labels, test, test_labels = read_images(name)
    for normal in classes:
        trial = Trial(experiment, train[train_labels == normal], test, test_labels != normal, **settings)
        for seed, method in product(range(seeds), methods):
            key = {"method": method, "normal": normal, "seed": seed}
            if any(key.items() <= result.items() for result in results):
                continue
            scores, counted = trial.scores(method, seed)
            auc = 100 * roc_auc_score(trial.anomalous[counted], scores[counted])
            order = [int(index) for index in scores.argsort() if test_labels[index] == normal]
            results.append(key | {"auc": auc, "ends": order[:10] + order[-10:]})
            with log.open("a") as file:
                print(json.dumps(results[-1]), file=file)
            print(f"{experiment.classes[normal]}, {method}, seed {seed}: {auc:.1f}", flush=True)
    print(table(experiment, results))
    draw_ends(test, [result for result in results if result["seed"] == 0], log.with_suffix(".png"))


def read_log(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def mean_auc(results: list[dict], method: str, classes: range) -> float | None:
    """The mean over the classes of each one's mean over its seeds, if all of them were run."""
    own = [result for result in results if result["method"] == method]
    aucs = [[result["auc"] for result in own if result["normal"] == normal] for normal in classes]
    return float(np.mean([np.mean(seeds) for seeds in aucs])) if all(aucs) else None


def table(experiment: Experiment, results: list[dict]) -> str:
    """Each AUC, with the published one in brackets."""

    def cell(method: str, classes: range) -> str:
        mean = mean_auc(results, method, classes)
        published = np.mean([experiment.published[METHODS.index(method)][normal] for normal in classes])
        return f"{'not run' if mean is None else f'{mean:.1f}'} ({published:.1f})"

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
    by_class = sorted((result["normal"], result["ends"]) for result in results if result["method"] == method)
    ends = np.array([own for _, own in by_class])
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
    parser.add_argument("--classes", nargs="+", type=int, choices=range(10), default=range(10))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shorten", type=int, default=1, help="divides the epochs, and multiplies the learning rate")
    parser.add_argument("--start", choices=STARTS, default="paper", help="whose first weights the networks get")
    parser.add_argument("--device", default="cuda" if fastsvdd.info()["cuda_available"] else "cpu")
    parser.add_argument("--folder", type=Path, default=Path("results/reproduction"))
    run(**vars(parser.parse_args()))
