"""What SeriesDetector has learned, and the scores that it gives one machine's rows."""

from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple, Self

import numpy as np

from fastsvdd.core.calibration import AUTO, Calibration
from fastsvdd.core.scorer import Scorer
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import Times
from fastsvdd.methods.series.cycles import Job, Season
from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.steps import Aligned, Aligner, Clock, Signals
from fastsvdd.methods.series.views import BLAME, Term, View, Views
from fastsvdd.runtime.files import State

_WIDE_SPREAD = 3.0  # In standard deviations: the edge of normal values for a level that has no view.


class Paging(NamedTuple):
    """The rules that turn scores into incidents."""

    # An anomaly closes after this many rows without an alarm, so that a fault is not reported in pieces.
    quiet_rows: int
    # A pager's threshold lies a margin above the score that a share of normal rows pass. So it keeps its distance from
    # the noise, however many rows there are. Both were chosen on half of each collection in benchmarks/test_series.py.
    share: float = 0.01
    margin: float = 0.8
    blamed_share: float = 0.7  # A channel is named if it has this share of the blame of the one most to blame,
    clear_blame: float = 3.0  # or if it has this many times the threshold and is not predicted from that one.
    # An incident is replaced when a channel has this many times the threshold, and the blame that it has had.
    worse: float = 4.0


@dataclass(frozen=True, eq=False)
class SeriesScorer(Scorer):
    """a machine's rows ─ ``counters``, ``jobs``, ``signals``, ``seasons``, ``clock`` → steps ─ ``views`` → scores"""

    counters: list[int]  # The channels that are judged by their rate.
    jobs: list[Job]
    signals: Signals
    seasons: list[Season]
    clock: Clock | None
    views: Views
    longest_silence: np.ndarray  # The most empty cells in a row that are no incident. Its rows are those of `signals`.
    paging: Paging
    sentinels: Any = ()  # Pairs of a channel and a value that stands for an empty cell.

    def steps(self, stretch: Stretch, aligner: Aligner) -> tuple[np.ndarray, Aligned]:
        """The rows with rates for counters and without sentinels, and their steps."""
        machine, _, _, values, times = stretch
        local: Any = times and times.local
        if (self.seasons or self.jobs) and local is None:
            raise ValueError("The model knows the time of day, so the log's times must be dates.")
        values = aligner.with_rates(values, self.counters, times, self.clock)
        for channel, sentinel in self.sentinels:
            values[values[:, channel] == sentinel, channel] = np.nan
        rows, waiting = values.copy(), aligner.waiting.get
        aligner.waiting = {
            job.channel: job.hide(rows, local, waiting(job.channel)) for job in self.jobs if job.machine == machine
        }
        rows = self.signals.of(rows, machine)
        if self.seasons:
            rows = np.column_stack([rows, *(rows[:, each.column] - each.expected(local) for each in self.seasons)])
        return values, aligner.align(rows, times, self.clock, self.views.longest_bridge)

    def unjudged_rows(self, machine: str) -> int:
        """The first rows of a machine that training never saw only set its baseline."""
        rules = self.views.rules
        return int(rules["warm_up_blocks"] * rules["block_steps"]) * (machine not in self.signals.row_of)

    def column_of(self, channel: int) -> int:
        """That of the channel's first signal."""
        return int(np.searchsorted(self.signals.channel_of, channel))

    def followers(self, channel: int) -> set[int]:
        """The channels that are predicted from this one."""
        column, relations = self.column_of(channel), (view for view in self.views.views if view.kind == "relation")
        return {view.channel for view in relations if any(term.column == column for term in view.terms)}

    def step_views(self, channel: int) -> list[View]:
        """The views that say what a step should have been. The last is a plain level, less any season."""
        seasons = {season.column: at for at, season in enumerate(self.seasons, len(self.signals.channel_of))}
        level = seasons.get(column := self.column_of(channel), column)
        own = (view for view in self.views.views if (view.channel, view.window, view.slack) == (channel, 1, 0))
        plain = View("level", channel, 1, [Term(level, 0, 1)], spread=_WIDE_SPREAD)
        return [*(view for view in own if view.kind != "level" or view.terms[0].column >= level), plain]

    def at_rate(self, scores: np.ndarray, rate: Any) -> Calibration:
        if rate != AUTO:
            return super().at_rate(scores, rate)
        usual = Calibration.of(scores, self.paging.share)
        return Calibration(usual.threshold + self.paging.margin, rate, usual.scores)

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
        signals, views = Signals(**state["signals"]), Views.restore(state["views"])
        parts: State = {
            "signals": signals,
            "views": views,
            "jobs": [*starmap(Job, state["jobs"])],
            "seasons": [Season(**season) for season in state["seasons"].values()],
            "clock": state["clock"] and Clock(*state["clock"]),
            "paging": Paging(*np.array(state["paging"], float).tolist())._replace(quiet_rows=int(state["paging"][0])),
            "longest_silence": np.broadcast_to(state["longest_silence"], (len(signals.mean), views.channels)),
        }
        restored, zero = cls(**state | parts), np.zeros(1)
        # A trial row shows that the parts fit together.
        row = Stretch(
            "",
            None,
            zero,
            np.zeros((1, preparation.schema.channels)),
            restored.clock and Times(zero, zero, False, None),
        )
        for machine in {"", *(job.machine for job in restored.jobs)}:
            with np.errstate(all="ignore"):
                OnlineScorer.start(views).score(restored, row._replace(machine=machine), 1.0)
        return restored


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
        return cls(views.no_history(), views.new_memory(), np.zeros((BLAME.start + views.channels, 1), np.float32))

    def score(self, scorer: SeriesScorer, stretch: Stretch, threshold: float) -> tuple["OnlineScorer", "ScoredStretch"]:
        """Also returns the state after these rows. This one stays as it is."""
        views, stepper, memory = scorer.views, Aligner(**vars(self.stepper)), self.memory.copy()
        values, (fresh, of_row, *gaps) = scorer.steps(stretch, stepper)
        is_new_machine, total = stretch.machine not in scorer.signals.row_of, len(fresh)
        steps = np.concatenate([self.history, fresh])
        parts = [
            views.alarms.score(*chunk, is_new_machine, threshold, memory)
            for chunk in views.measure(steps, self.steps_seen)
        ]
        outputs = np.concatenate([*parts, self.verdict], axis=1).take(of_row, 1)  # Step −1 is at the end.
        history, verdict = steps[total:], outputs[:, -1:]
        if len(values) > 1:  # These views would keep all the rows alive.
            history, verdict = history.copy(), verdict.copy()
        after = OnlineScorer(history, memory, verdict, self.steps_seen + total, stepper)
        return after, ScoredStretch(scorer, threshold, stretch, values, outputs, steps, of_row, *gaps)


class ScoredStretch(NamedTuple):
    """One machine's next rows, and what the views made of them."""

    scorer: SeriesScorer
    threshold: float
    stretch: Stretch
    values: np.ndarray  # With rates for counters, and without sentinels.
    outputs: np.ndarray  # A column of `Views.alarms` for each row.
    steps: np.ndarray  # After `Views.history` earlier ones. For these and the rest, see `Aligned`.
    step_of_row: np.ndarray
    holes: Any
    repeats: Any

    def steps_until(self, row: int) -> np.ndarray:
        """The row's step, and then the earlier ones that a watch keeps, backwards."""
        return self.steps[self.step_of_row[row] + 1 :][: self.scorer.views.history][::-1]
