"""What the kernel methods' public classes share. It holds no state: only a signature and read-only attributes."""

from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from fastsvdd.core.detector import Detector
from fastsvdd.data.schema import Accepts
from fastsvdd.runtime.values import read_only


class KernelDetector(Detector):
    """A detector that takes weights and sparse rows."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None, columns: Any = None) -> Self:
        """Learns from the normal rows ``X``, which may be sparse. ``y`` is ignored.

        A row whose ``sample_weight`` is 2 counts as two rows, and one whose weight is 0 as none. Rows with one label in
        ``groups`` are left out together in calibration, so that the false alarm rate holds for new groups. ``columns``
        names the columns of a table to learn from, whatever their roles.
        """
        return self._fit(X, groups, columns, sample_weight)

    @property
    def _accepts(self) -> Accepts:
        return Accepts(gaps=self.missing == "impute", sparse=True)


class MachineDetector(KernelDetector):
    """A detector whose scorer is a ``Machine``."""

    kernel: Any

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
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
