"""The real tables of the accuracy benchmarks, and their protocol. docs/performance.md says where to get them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler, scale

SEEDS = (0, 1, 2)
MOST_ROWS = 50_000


@dataclass
class Split:
    name: str
    seed: int
    train: np.ndarray
    test: np.ndarray
    labels: np.ndarray  # Of the test rows: 1 for an anomaly.

    def auc(self, scores: np.ndarray) -> float:
        return 100 * roc_auc_score(self.labels, scores)


def data_path(name: str) -> Path:
    """A file or folder under FASTSVDD_DATA. The benchmark is skipped if it is not there."""
    folder = os.environ.get("FASTSVDD_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"needs {name} in the folder that FASTSVDD_DATA names: see docs/performance.md")
    return Path(folder) / name


def split_table(path: Path, seed: int) -> Split:
    """Of at most 50,000 rows, half of the normal ones train and all others test, standardised by the training rows."""
    rng = np.random.default_rng(seed)
    with np.load(path) as table:
        chosen = rng.permutation(len(table["y"]))[:MOST_ROWS]
        rows, labels = table["X"][chosen].astype(np.float64), table["y"][chosen].astype(int)
    normal = np.flatnonzero(labels == 0)
    train = normal[: len(normal) // 2]
    test = np.setdiff1d(np.arange(len(rows)), train)
    scaler = StandardScaler().fit(rows[train])
    return Split(path.stem, seed, scaler.transform(rows[train]), scaler.transform(rows[test]), labels[test])


def splits(seeds: tuple[int, ...] = SEEDS) -> Iterator[Split]:
    """Every ADBench table, split once for each seed."""
    paths = sorted(data_path("adbench").glob("*.npz"))
    return (split_table(path, seed) for path in paths for seed in seeds)


def macrodata() -> Iterator[Split]:
    """Every MacrOData table, which comes split already, standardised by its training rows."""
    for path in sorted(data_path("macrodata").glob("*.npz")):
        with np.load(path) as table:
            train, test, labels = table["train"].astype(np.float64), table["test"].astype(np.float64), table["y"]
        scaler = StandardScaler().fit(train)
        yield Split(path.stem, 0, scaler.transform(train), scaler.transform(test), labels.astype(int))


def real_rows(name: str, count: int, seed: int = 0) -> np.ndarray:
    """Random standardised rows of an ADBench table, or of MNIST's pixels."""
    with np.load(data_path("mnist.npz" if name == "mnist" else f"adbench/{name}.npz")) as table:
        rows = table["x_train"].reshape(-1, 784) if name == "mnist" else table["X"]
    return scale(rows[np.random.default_rng(seed).permutation(len(rows))[:count]].astype(np.float64))


def seeded_rows(count: int, columns: int, seed: int = 0, dtype: type = np.float64) -> np.ndarray:
    """Rows of about unit variance from five correlated clusters, which are the same for every seed."""
    shape, rng = np.random.default_rng(columns), np.random.default_rng(seed)
    factors = min(columns, 8)
    centres, mixing = shape.normal(size=(5, columns)), shape.normal(size=(factors, columns)) / factors**0.5
    rows = np.empty((count, columns), dtype)
    for part in np.array_split(rows, 1 + count * columns // (1 << 20)):
        signal = centres[rng.integers(5, size=len(part))] + rng.normal(size=(len(part), factors)) @ mixing
        part[:] = (signal + 0.3 * rng.normal(size=part.shape)) / 1.4
    return rows


def frame_of(count: int, columns: int) -> pd.DataFrame:
    return pd.DataFrame(seeded_rows(count, columns).round(4)).add_prefix("sensor_")


def contaminated(split: Split, share: float = 0.05) -> Split:
    """The split with anomalies moved to its training rows, until they are that share of them or half are gone."""
    rng, anomalies = np.random.default_rng(split.seed), np.flatnonzero(split.labels)
    moved = rng.permutation(anomalies)[: min(len(anomalies) // 2, round(share / (1 - share) * len(split.train)))]
    train = rng.permutation(np.concatenate([split.train, split.test[moved]]))
    scaler = StandardScaler().fit(train)
    test = scaler.transform(np.delete(split.test, moved, axis=0))
    return Split(split.name, split.seed, scaler.transform(train), test, np.delete(split.labels, moved))


def with_known_anomalies(split: Split, count: int) -> tuple[Split, np.ndarray]:
    """The split with at most 2,000 training rows, and ``count`` random anomalies, which have left its test rows."""
    known = np.random.default_rng([split.seed, count]).permutation(np.flatnonzero(split.labels))[:count]
    test, labels = (np.delete(values, known, axis=0) for values in (split.test, split.labels))
    return Split(split.name, split.seed, split.train[:2000], test, labels), split.test[known]
