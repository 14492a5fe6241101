"""Scores one machine's rows as they come, looking only back."""

from dataclasses import dataclass, field

import numpy as np

from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.scorer import SeriesScorer
from fastsvdd.methods.series.steps import Stepper

_VALUES_AT_ONCE = 1 << 18  # Few enough for Ctrl-C to act within a second.


@dataclass
class Follower:
    """What the scores need of earlier rows. Its size never changes."""

    history: np.ndarray  # The last steps.
    memory: np.ndarray  # See `Views.new_memory`.
    verdict: np.ndarray  # Of the last step.
    steps_seen: int = 0
    stepper: Stepper = field(default_factory=Stepper)

    @classmethod
    def start(cls, scorer: SeriesScorer) -> "Follower":
        views = scorer.views
        history = np.full((views.history, len(views.bridging)), np.nan)
        return cls(history, views.new_memory(), np.zeros((2 + views.channels, 1), np.float32))

    def judge(self, scorer: SeriesScorer, stretch: Stretch, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """A column of ``Views.judge`` for each row, and the rows that follow a hole."""
        views, steps, is_stranger = (
            scorer.views,
            scorer.steps(stretch, self.stepper),
            not scorer.signals.knows(stretch.machine),
        )
        size, parts = max(1, _VALUES_AT_ONCE // steps.values.shape[1]), [self.verdict]
        for start in range(0, len(steps.values), size):
            recent = np.concatenate([self.history, steps.values[start : start + size]])
            count = len(recent) - len(self.history)
            values = views.measure(recent, self.steps_seen, count)
            parts.append(views.judge(values, self.steps_seen, count, self.memory, threshold, is_stranger))
            self.history[:] = recent[count:]
            self.steps_seen += count
        verdicts = np.concatenate(parts, axis=1)
        self.verdict = verdicts[:, -1:].copy()
        return verdicts[:, 1:] if steps.of_row is None else verdicts[:, steps.of_row + 1], steps.holes
