"""The rows that ``partial_fit`` keeps: a bounded sample of the stream, to be scored again as the model changes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastsvdd.inputs.rows import Rows
from fastsvdd.model_file import State, require_array

_SHORTEST_RUN = 16


@dataclass(frozen=True)
class Stream:
    """The sample is made of runs of consecutive rows, so that a row's neighbours in time can be left out with it."""

    rows: np.ndarray  # The sample, in order of arrival, before encoding.
    positions: np.ndarray  # In the stream.
    learned: np.ndarray  # False for a row that `nu` set aside.
    waiting: np.ndarray  # Rows that arrived too few at a time to be worth a new factorisation yet.
    seen: int  # Rows before those that wait.
    reviewed: int  # What `seen` was when the sample was last scored.
    run: int = _SHORTEST_RUN

    @classmethod
    def after(cls, seen: int, row_shape: tuple[int, ...]) -> "Stream":
        nothing = np.empty((0, *row_shape))
        return cls(nothing, np.empty(0, np.int64), np.empty(0, bool), nothing, seen, seen)

    @property
    def is_whole(self) -> bool:
        """Whether the sample is still every row that the model has seen."""
        return len(self.rows) == self.seen

    def with_runs_for(self, gap: int, capacity: int) -> "Stream":
        return replace(self, run=max(_SHORTEST_RUN, min(8 * gap, capacity // 8)))

    def extended(self, rows: Rows, learned: np.ndarray, capacity: int, half_life: float, oldest: float) -> "Stream":
        """With these rows seen. A run stays with a chance that follows its weight, until it is ``oldest`` rows old."""
        seen, positions = self.seen + len(rows), self.positions
        for chunk in rows.chunks(1 << 18):
            positions = np.concatenate([positions, np.arange(self.seen + chunk.start, self.seen + chunk.stop)])
            positions = positions[seen - positions <= oldest]
            if len(positions) > capacity:
                runs = positions // self.run
                keys = np.log(-np.log(_uniform(runs))) - runs * (self.run * math.log(2) / half_life)
                positions = np.sort(positions[np.argsort(keys, kind="stable")[:capacity]])
        old, new = np.isin(self.positions, positions), positions[positions >= self.seen] - self.seen
        sample = np.concatenate([self.rows[old], rows.host(new)])
        return Stream(
            sample,
            positions,
            np.concatenate([self.learned[old], learned[new]]),
            sample[:0],
            seen,
            self.reviewed,
            self.run,
        )

    def state(self) -> State:
        return vars(self)

    @classmethod
    def restore(cls, state: State, row_shape: tuple[int, ...]) -> "Stream":
        rows, waiting = (require_array(state, name, (None, *row_shape)) for name in ("rows", "waiting"))
        positions = require_array(state, "positions", (len(rows),), np.int64)
        learned = require_array(state, "learned", (len(rows),), bool)
        return cls(
            rows, positions, learned, waiting, int(state["seen"]), int(state["reviewed"]), max(1, int(state["run"]))
        )


def _uniform(runs: np.ndarray) -> np.ndarray:
    """A number in (0, 1) for each run, the same however the stream is cut. Steps of the golden ratio spread evenly."""
    return ((runs + 1) * (math.sqrt(5) - 1) / 2 % 1).clip(1e-12, 1 - 1e-12)
