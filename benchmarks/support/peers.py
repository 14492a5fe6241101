"""Other libraries' detectors, behind the two methods that the benchmarks call."""

from typing import Any, Self

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors


class ScikitLearn:
    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, rows: np.ndarray) -> Self:
        self.estimator.fit(rows)
        return self

    def anomaly_score(self, rows: np.ndarray) -> np.ndarray:
        return -self.estimator.score_samples(rows)


class Neighbours(ScikitLearn):
    """The mean distance to the five nearest training rows."""

    def __init__(self, algorithm: str = "brute") -> None:
        super().__init__(NearestNeighbors(n_neighbors=5, algorithm=algorithm))

    def anomaly_score(self, rows: np.ndarray) -> np.ndarray:
        return self.estimator.kneighbors(rows)[0].mean(axis=1)


class Coniferest(ScikitLearn):
    """The fastest isolation forest to score, on as many threads as fastsvdd uses."""

    def __init__(self) -> None:
        kind = pytest.importorskip("coniferest.isoforest").IsolationForest
        super().__init__(kind(n_jobs=torch.get_num_threads(), random_seed=0))


class PyodDeepSVDD:
    """Without ``epochs``, 20 of them, or 100 below 1,000 rows."""

    def __init__(self, epochs: int | None = None, seed: int = 0) -> None:
        self._kind = pytest.importorskip("pyod.models.deep_svdd").DeepSVDD
        self._epochs, self._seed = epochs, seed

    def fit(self, rows: np.ndarray) -> Self:
        torch.manual_seed(self._seed)
        epochs = self._epochs or (100 if len(rows) < 1000 else 20)
        self.estimator = self._kind(rows.shape[1], epochs=epochs, verbose=0, random_state=self._seed).fit(rows)
        return self

    def anomaly_score(self, rows: np.ndarray) -> np.ndarray:
        return self.estimator.decision_function(rows)
