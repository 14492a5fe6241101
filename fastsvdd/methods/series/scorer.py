"""What SeriesDetector has learned."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastsvdd.core.scorer import Scorer
from fastsvdd.data.cells import TimeReader
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.schema import Schema
from fastsvdd.methods.series.logs import LogFormat, Stretch
from fastsvdd.methods.series.steps import Aligned, Aligner, Clock, Season, Signals, departures
from fastsvdd.methods.series.views import Views, rank_steps
from fastsvdd.runtime.files import State, require_array


@dataclass(frozen=True, eq=False)
class SeriesScorer(Scorer):
    """log ─ ``log_format`` → stretches ─ ``signals``, ``seasons``, ``clock`` → steps ─ ``views`` → scores"""

    log_format: LogFormat
    signals: Signals
    seasons: tuple[Season, ...]
    clock: Clock | None
    views: Views
    longest_silence: np.ndarray  # For each channel, the most empty cells in a row that are no incident.

    def stretches(self, runs: list[Any], schema: Schema, first_row: int, reader: TimeReader) -> Iterator[Stretch]:
        """Each machine's rows of each run. Rows are counted through the runs, from ``first_row``."""
        for run in filter(len, runs):
            for stretch in self.log_format.read(run, schema, first_row, reader):
                if self.clock is not None and stretch.times is not None:
                    self.clock.warn_if_unlike(stretch.times)
                yield stretch
            first_row += len(run)

    def steps(self, stretch: Stretch, stepper: Aligner) -> Aligned:
        rows = self.signals.of(stretch.values, stretch.machine)
        if self.seasons:
            if stretch.times is None or (local := stretch.times.local) is None:
                raise ValueError(f"The model knows the time of day, so {self.log_format.time!r} must hold dates.")
            rows = departures(rows, self.seasons, [season.expected(local) for season in self.seasons])
        return stepper.align(rows, stretch.times, self.clock, self._longest_bridge)

    def rank(self, stretch: Stretch) -> np.ndarray:
        """Each row's score, looking both ways in time."""
        steps = self.steps(stretch, Aligner())
        scores = rank_steps(self.views, np.ascontiguousarray(steps.values))
        return scores if steps.of_row is None else scores[steps.of_row]

    @cached_property
    def _longest_bridge(self) -> int:
        return max(longest for longest, _ in self.views.bridging)

    def scores(self, values: Any, out_of_range: Any) -> np.ndarray:
        raise TypeError("A model of a series judges whole logs, and not rows one by one. Use its incidents.")

    def module(self) -> Any:
        raise TypeError(
            "SeriesDetector has no ONNX form: its verdicts depend on the times of the rows, and on baselines that last "
            "from call to call. Deploy the saved model with a watch, or export FastSVDD on sliding_windows."
        )

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        return 1e-5 * np.abs(scores)  # Scores are float32, and instruction sets round their sums differently.

    @property
    def runs_on_gpu(self) -> bool:
        return False

    def state(self) -> State:
        seasons = {str(at): season._asdict() for at, season in enumerate(self.seasons)}
        return super().state() | {"seasons": seasons}

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, Any]) -> Self:
        signals, views = Signals.restore(state["signals"]), Views.restore(state["views"])
        channels, count = preparation.schema.channels, len(signals.channel_of)
        seasons = tuple(
            Season(season["column"], float(season["period"]), require_array(season, "profile", (None,)))
            for season in state["seasons"].values()
        )
        if not (
            views.channels == channels
            and len(views.bridging) == count + len(seasons)
            and np.isin(signals.channel_of, range(channels)).all()
            and all(season.column in range(count) and season.period > 0 and len(season.profile) for season in seasons)
        ):
            raise ValueError("its signals, seasons and views do not fit together")
        clock = None if state["clock"] is None else Clock(*state["clock"])
        silence = require_array(state, "longest_silence", (channels,))
        time, by, zone = (None if name is None else str(name) for name in state["log_format"])
        return cls(LogFormat(time, by, zone), signals, seasons, clock, views, silence)


_VALUES_AT_ONCE = 1 << 18  # Few enough for Ctrl-C to act within a second.


@dataclass
class OnlineScorer:
    """What the scores need of earlier rows. Its size never changes."""

    history: np.ndarray  # The last steps.
    memory: np.ndarray  # See `Views.new_memory`.
    verdict: np.ndarray  # Of the last step.
    steps_seen: int = 0
    stepper: Aligner = field(default_factory=Aligner)

    @classmethod
    def start(cls, scorer: SeriesScorer) -> "OnlineScorer":
        views = scorer.views
        history = np.full((views.history, len(views.bridging)), np.nan)
        return cls(history, views.new_memory(), np.zeros((2 + views.channels, 1), np.float32))

    def score(self, scorer: SeriesScorer, stretch: Stretch, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """A column of ``Views.score`` for each row, and the rows that follow a hole."""
        views, steps, is_new_machine = (
            scorer.views,
            scorer.steps(stretch, self.stepper),
            not scorer.signals.knows(stretch.machine),
        )
        size, parts = max(1, _VALUES_AT_ONCE // steps.values.shape[1]), [self.verdict]
        for start in range(0, len(steps.values), size):
            recent = np.concatenate([self.history, steps.values[start : start + size]])
            count = len(recent) - len(self.history)
            values = views.measure(recent, self.steps_seen, count)
            parts.append(views.score(values, self.steps_seen, count, self.memory, threshold, is_new_machine))
            self.history[:] = recent[count:]
            self.steps_seen += count
        outputs = np.concatenate(parts, axis=1)
        self.verdict = outputs[:, -1:].copy()
        return outputs[:, 1:] if steps.of_row is None else outputs[:, steps.of_row + 1], steps.holes
