"""Training rows as a method sees them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.preparation import Preparation, network_sample_size
from fastsvdd.data.rows import ALL, Rows, Selection, as_tensor
from fastsvdd.data.training import Training
from fastsvdd.runtime.native import CPU

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class PreparedRows:
    """Rows are prepared as they are read, so a table that is larger than memory stays where it is."""

    training: Training
    preparation: Preparation
    clipped: bool = True  # Whether `inputs` cuts wild values off.

    def __len__(self) -> int:
        return len(self.training)

    @property
    def device(self) -> str:
        return self.training.device

    def subset(self, chosen: np.ndarray) -> PreparedRows:
        """The rows at these positions. Every rank must call it."""
        return replace(self, training=self.training.subset(chosen))

    def inputs(self, selection: Selection = ALL) -> Tensor:
        """What a network learns from: the scaled values, clipped, on the device of the fit."""
        return self._prepare(self.training.rows, selection, self.clipped)[0]

    def as_scored(self, selection: Selection = ALL, rows: Rows | None = None) -> tuple[Tensor, Tensor]:
        """The unclipped scaled values, and how far each row is out of range. ``rows`` default to the training rows."""
        return self._prepare(self.training.rows if rows is None else rows, selection, clipped=False)

    def sample(self, count: int = 0) -> Tensor:
        """The ``inputs`` of ``count`` rows, or by default of up to a few thousand, the same on every rank."""
        values = self.training.pooled_sample(count or network_sample_size(self.training.rows.width))
        return as_tensor(self.preparation.prepare(values, self.clipped)[0]).to(self.device)

    def scores(self, scorer: Scorer) -> np.ndarray:
        return scorer.score_rows(self.training.rows, self.preparation, self.device, self.training.verbose)

    def joined_scores(self, scorer: Scorer) -> Tensor:
        """Every rank's scores. Those of a fit on one GPU stay there."""
        training = self.training
        if self.device == CPU or training.ranks.size > 1:
            return as_tensor(training.ranks.join(self.scores(scorer)))
        return scorer.map(scorer.tensor_scores, training.rows, self.preparation, self.device, training.verbose)

    def _prepare(self, rows: Rows, selection: Selection, clipped: bool) -> tuple[Tensor, Tensor]:
        values = rows.host(selection) if self.device == CPU else rows.tensor(selection, self.device)
        scaled, out_of_range = self.preparation.prepare(values, clipped)
        return as_tensor(scaled), as_tensor(out_of_range)
