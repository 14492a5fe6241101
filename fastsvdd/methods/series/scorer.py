"""What SeriesDetector has learned, and the scores that it gives one machine's rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from fastsvdd.core.calibration import AUTO, Calibration
from fastsvdd.core.scorer import Scorer
from fastsvdd.data.preparation import Preparation
from fastsvdd.methods.series.logs import Stretch
from fastsvdd.methods.series.steps import Aligned, Aligner, Clock, Season, Signals, departures
from fastsvdd.methods.series.views import Views, rank_steps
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
    worse: float = 3.0  # An incident is replaced when the score jumps to this many times its peak.


@dataclass(frozen=True, eq=False)
class SeriesScorer(Scorer):
    """a machine's rows ─ ``signals``, ``seasons``, ``clock`` → steps ─ ``views`` → scores"""

    signals: Signals
    seasons: tuple[Season, ...]
    clock: Clock | None
    views: Views
    longest_silence: np.ndarray  # For each channel, the most empty cells in a row that are no incident.
    paging: Paging

    def at_rate(self, scores: np.ndarray, rate: Any) -> Calibration:
        if rate != AUTO:
            return super().at_rate(scores, rate)
        usual = Calibration.of(scores, self.paging.share)
        return Calibration(usual.threshold + self.paging.margin, rate, usual.scores)

    def unjudged_rows(self, machine: str) -> int:
        """The first rows of a machine that training never saw only set its baseline."""
        rules = self.views.rules
        return int(rules["warm_up_blocks"] * rules["block_steps"]) * (machine not in self.signals.row_of)

    def steps(self, stretch: Stretch, aligner: Aligner) -> Aligned:
        rows = self.signals.of(stretch.values, stretch.machine)
        if self.seasons:
            if stretch.times is None or (local := stretch.times.local) is None:
                raise ValueError("The model knows the time of day, so the log's times must be dates.")
            rows = departures(rows, self.seasons, [season.expected(local) for season in self.seasons])
        return aligner.align(rows, stretch.times, self.clock, self.views.longest_bridge)

    def rank(self, stretch: Stretch) -> np.ndarray:
        """Each row's score, looking both ways in time."""
        steps, of_row, _ = self.steps(stretch, Aligner())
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
            and np.isin(signals.channel_of, range(channels)).all()
            and all(season.column in range(count) and season.period > 0 and len(season.profile) for season in seasons)
        ):
            raise ValueError("its signals, seasons and views do not fit together")
        clock = None if state["clock"] is None else Clock(*state["clock"])
        silence = require_array(state, "longest_silence", (channels,))
        return cls(signals, seasons, clock, views, silence, Paging(*state["paging"]))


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
        return cls(history, views.new_memory(), np.zeros((2 + views.channels, 1), np.float32))

    def score(self, scorer: SeriesScorer, stretch: Stretch, threshold: float) -> tuple[np.ndarray, list[int]]:
        """A column of ``Views.score`` for each row, and the rows that follow a hole."""
        steps, of_row, holes = scorer.steps(stretch, self.stepper)
        views, is_new_machine = scorer.views, stretch.machine not in scorer.signals.row_of
        parts = []
        for start in range(0, len(steps), views.chunk_steps):
            recent = np.concatenate([self.history, steps[start : start + views.chunk_steps]])
            count = len(recent) - len(self.history)
            values = views.measure(recent, self.steps_seen, count)
            parts.append(views.score(values, self.steps_seen, count, self.memory, threshold, is_new_machine))
            self.history[:] = recent[count:]
            self.steps_seen += count
        outputs = np.concatenate([*parts, self.verdict], axis=1)  # Step −1, which came before these, is at the end.
        self.verdict = outputs[:, len(steps) - 1, None].copy()
        return outputs[:, of_row], holes
