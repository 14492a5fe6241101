"""What SeriesDetector has learned, and the scores that it gives one machine's rows."""

from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple, Self

import numpy as np

from fastsvdd.core.calibration import AUTO, Calibration
from fastsvdd.core.scorer import Scorer
from fastsvdd.data.preparation import Preparation
from fastsvdd.methods.series.cycles import Job, Season, departures
from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.steps import Aligned, Aligner, Clock, Signals
from fastsvdd.methods.series.views import BLAME, Views, rank_steps
from fastsvdd.runtime.files import State, require_array


class Paging(NamedTuple):
    """The rules that turn scores into incidents."""

    quiet_rows: (
        int  # An anomaly closes after this many rows without an alarm, so that a fault is not reported in pieces.
    )
    # A pager's threshold lies a margin above the score that a share of normal rows pass. So it keeps its distance from
    # the noise, however many rows there are. Both were chosen on half of each collection in benchmarks/test_series.py.
    share: float = 0.01
    margin: float = 0.8
    blamed_share: float = 0.7  # A channel is named if it has this share of the blame of the one most to blame,
    clear_blame: float = 3.0  # or if it alone has this many times the threshold.
    # An incident is replaced when a row has this many times the blame of the channel that raised it.
    worse: float = 4.0


@dataclass(frozen=True, eq=False)
class SeriesScorer(Scorer):
    """a machine's rows ─ ``counters``, ``jobs``, ``signals``, ``seasons``, ``clock`` → steps ─ ``views`` → scores"""

    counters: list[int]  # The channels that are judged by their rate.
    jobs: list[Job]
    signals: Signals
    seasons: tuple[Season, ...]
    clock: Clock | None
    views: Views
    longest_silence: np.ndarray  # For each channel, the most empty cells in a row that are no incident.
    paging: Paging

    def steps(self, stretch: Stretch, aligner: Aligner) -> tuple[np.ndarray, Aligned]:
        """The rows with rates for counters, and their steps."""
        machine, _, _, values, times = stretch
        local: Any = times and times.local
        if (self.seasons or self.jobs) and local is None:
            raise ValueError("The model knows the time of day, so the log's times must be dates.")
        rows = values = aligner.with_rates(values, times, self.clock, self.counters) if self.counters else values
        for job in self.jobs:
            rows = aligner.without_job(rows, local, job) if job.machine == machine else rows
        rows = self.signals.of(rows, machine)
        if self.seasons:
            rows = departures(rows, self.seasons, [season.expected(local) for season in self.seasons])
        return values, aligner.align(rows, times, self.clock, self.views.longest_bridge)

    def unjudged_rows(self, machine: str) -> int:
        """The first rows of a machine that training never saw only set its baseline."""
        rules = self.views.rules
        return int(rules["warm_up_blocks"] * rules["block_steps"]) * (machine not in self.signals.row_of)

    def column_of(self, channel: int) -> int:
        """That of the channel's first signal."""
        return int(np.searchsorted(self.signals.channel_of, channel))

    def at_rate(self, scores: np.ndarray, rate: Any) -> Calibration:
        if rate != AUTO:
            return super().at_rate(scores, rate)
        usual = Calibration.of(scores, self.paging.share)
        return Calibration(usual.threshold + self.paging.margin, rate, usual.scores)

    def rank(self, stretch: Stretch) -> np.ndarray:
        """Each row's score, looking both ways in time."""
        steps, of_row, _ = self.steps(stretch, Aligner())[1]
        return rank_steps(self.views, np.ascontiguousarray(steps))[of_row]

    def scores(self, values: Any, out_of_range: Any) -> np.ndarray:
        raise TypeError("A model of a series judges whole logs, and not rows one by one. Use its incidents.")

    def module(self) -> Any:
        raise TypeError(
            "SeriesDetector has no ONNX form or torch module: its scores depend on the times of the rows, and on "
            "baselines that last from call to call. Deploy the saved model with a watch, or export FastSVDD on "
            "sliding_windows."
        )

    def rounding(self, scores: np.ndarray) -> np.ndarray:
        return 1e-5 * np.abs(scores)  # Scores are float32, and instruction sets round their sums differently.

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
            and np.isin([*signals.channel_of, *state["counters"]], range(channels)).all()
            and all(season.column in range(count) and season.period > 0 and len(season.profile) for season in seasons)
        ):
            raise ValueError("its signals, seasons and views do not fit together")
        clock = None if state["clock"] is None else Clock(*state["clock"])
        silence = require_array(state, "longest_silence", (channels,))
        jobs, (quiet_rows, *factors) = list(starmap(Job, state["jobs"])), map(float, state["paging"])
        paging = Paging(int(quiet_rows), *factors)
        return cls(state["counters"], jobs, signals, seasons, clock, views, silence, paging)


class Scored(NamedTuple):
    """One machine's next rows, and what the views made of them."""

    stretch: Stretch
    values: np.ndarray  # With rates for counters.
    outputs: np.ndarray  # A column of `Views.score` for each row.
    holes: list[int]  # The rows that follow one.
    steps: np.ndarray  # After `Views.history` earlier ones.
    step_of_row: np.ndarray | slice


@dataclass
class OnlineScorer:
    """What one machine's alarm scores need of its earlier rows. A saved watch holds these fields, by name."""

    history: np.ndarray  # The last steps.
    memory: np.ndarray  # See `Views.new_memory`.
    verdict: np.ndarray  # The last step's outputs, which a repeated row gets too.
    steps_seen: int = 0
    stepper: Aligner = field(default_factory=Aligner)

    @classmethod
    def start(cls, views: Views) -> Self:
        history = np.full((views.history, len(views.bridging)), np.nan)
        return cls(history, views.new_memory(), np.zeros((BLAME.start + views.channels, 1), np.float32))

    def score(self, scorer: SeriesScorer, stretch: Stretch, threshold: float) -> tuple["OnlineScorer", Scored]:
        """Also returns the state after these rows. This one stays as it is."""
        views, stepper, memory = scorer.views, Aligner(**vars(self.stepper)), self.memory.copy()
        values, (steps, of_row, holes) = scorer.steps(stretch, stepper)
        is_new_machine, total = stretch.machine not in scorer.signals.row_of, len(steps)
        steps, parts = np.concatenate([self.history, steps]), []
        for start in range(0, total, views.chunk_steps):
            before, count = self.steps_seen + start, min(views.chunk_steps, total - start)
            measured = views.measure(steps[start : start + views.history + count], before, count)
            parts.append(views.score(measured, before, count, memory, threshold, is_new_machine))
        outputs = np.concatenate([*parts, self.verdict], axis=1)  # Step −1, which came before these, is at the end.
        after = OnlineScorer(steps[total:].copy(), memory, outputs[:, [total - 1]], self.steps_seen + total, stepper)
        return after, Scored(stretch, values, outputs[:, of_row], holes, steps, of_row)
