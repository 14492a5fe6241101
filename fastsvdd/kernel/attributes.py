"""The fitted attributes that ``KernelSVDD`` and ``OneClassSVM`` share."""

from typing import Any

import numpy as np
from sklearn.utils import Tags

from fastsvdd.runtime.values import read_only


class MachineAttributes:
    """For a detector whose scorer is a ``Machine``."""

    kernel: Any
    _scorer: Any

    @property
    def support_(self) -> np.ndarray:
        return read_only(self._scorer.support)

    @property
    def n_iter_(self) -> int:
        return self._scorer.steps

    @property
    def fit_status_(self) -> int:
        return int(not self._scorer.converged)

    @property
    def support_vectors_(self) -> Any:
        machine = self._scorer
        return read_only(machine.rows if machine.given_rows is None else machine.given_rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
