"""What ``partial_fit`` remembers: a bounded sample of the stream, and the strange rows that it has not learned."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastsvdd.data.rows import Rows
from fastsvdd.data.training import Training, evenly_spread
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

LEARNED, SET_ASIDE, STRANGE = range(3)  # A row is set aside by `nu`, and strange if the stream would not learn it.

_TABLES = ("rows", "waiting", "held")
_SHORTEST_RUN = 16
_FEWEST_SCORES = 50  # With fewer, nothing can be called strange.


@dataclass(frozen=True, eq=False)
class Stream(Value):
    """The sample is made of runs of consecutive rows, so that a row's neighbours in time can be left out with it."""

    rows: np.ndarray  # The sample, in order of arrival, before encoding.
    positions: np.ndarray  # In the stream.
    status: np.ndarray  # LEARNED, SET_ASIDE or STRANGE.
    waiting: np.ndarray  # Rows that arrived too few at a time to be worth a new factorisation yet.
    held: np.ndarray  # The rows of recent bursts. They are learned after all if the burst lasts.
    held_positions: np.ndarray
    disturbed: np.ndarray  # The numbers of the recent blocks of rows that had a burst.
    seen: int  # The rows before those that wait.
    reviewed: int  # What `seen` was when the sample was last scored.
    seed: int
    usual_stretch: float  # What `shares_far_out` gave for the rows behind the scaling.
    usual_excess: float
    is_grouped: bool  # Whether the fit had groups.
    is_whole: bool = False  # Whether the sample still has every row that the model has learned.
    run: int = _SHORTEST_RUN  # The length of the runs.
    limit: float = math.inf  # A row that scores higher is far out.
    credit: float = 1  # How many far rows the sample may still take.

    @classmethod
    def after_fit(cls, training: Training, usual_stretch: float, usual_excess: float) -> "Stream":
        """A stream that has seen these rows and keeps none of them."""
        empty: State = dict.fromkeys(_TABLES, np.empty((0, *training.schema.row_shape)))
        empty |= dict.fromkeys(("positions", "status", "held_positions", "disturbed"), np.empty(0, np.int64))
        return cls(
            **empty,
            seen=training.total,
            reviewed=training.total,
            seed=training.seed,
            usual_stretch=usual_stretch,
            usual_excess=usual_excess,
            is_grouped=training.groups is not None,
        )

    def with_runs_for(self, lag: int, capacity: int) -> "Stream":
        return replace(self, run=max(_SHORTEST_RUN, min(8 * lag, capacity // 8)))

    def extended(
        self, rows: Rows, status: np.ndarray, admitted: np.ndarray, capacity: int, half_life: float, oldest: float
    ) -> "Stream":
        """This stream after these rows. A run stays with a chance that follows its weight, until it is ``oldest``."""
        seen = self.seen + len(rows)
        offered = np.concatenate([self.positions, self.seen + np.flatnonzero(admitted)])
        positions = offered[seen - offered <= oldest]
        if len(positions) > capacity:
            runs = positions // self.run
            draws = evenly_spread(runs).clip(1e-12, 1 - 1e-12)  # The same for a run, however the stream is cut.
            keys = np.log(-np.log(draws)) - runs * (self.run * math.log(2) / half_life)
            positions = np.sort(positions[np.argsort(keys, kind="stable")[:capacity]])
        old, new = np.isin(self.positions, positions), positions[positions >= self.seen] - self.seen
        return replace(
            self,
            rows=np.concatenate([self.rows[old], rows.host(new)]),
            positions=positions,
            status=np.concatenate([self.status[old], status[new]]),
            waiting=self.rows[:0],
            seen=seen,
            is_whole=self.is_whole and len(positions) == len(offered),
        )

    def with_held_rows_learned(self) -> "Stream":
        positions, chosen = np.unique(np.concatenate([self.held_positions, self.positions]), return_index=True)
        return replace(
            self,
            rows=np.concatenate([self.held, self.rows])[chosen],
            positions=positions,
            status=np.concatenate([np.full(len(self.held), LEARNED), self.status])[chosen],
            held=self.held[:0],
            held_positions=positions[:0],
            disturbed=positions[:0],
        )

    @classmethod
    def restore(cls, state: State, row_shape: tuple[int, ...]) -> "Stream":
        tables = {name: require_array(state, name, (None, *row_shape)) for name in _TABLES}
        lengths = {"positions": len(tables["rows"]), "status": len(tables["rows"]), "disturbed": None}
        lengths["held_positions"] = len(tables["held"])
        vectors = {name: require_array(state, name, (length,), np.int64) for name, length in lengths.items()}
        whole = {name: max(0, int(state[name])) for name in ("seen", "reviewed", "seed")}
        checked: State = {**state, **tables, **vectors, **whole, "run": max(1, int(state["run"]))}
        return cls(**checked)


def tail_share(rate: float) -> float:
    """The share of normal rows that a stream judges its far limit by."""
    return min(rate, 0.01)


def far_limit(unseen_scores: np.ndarray, rate: float) -> float:
    """The score that normal rows pass about a tenth as often as ``tail_share`` says.

    It continues the tail as a power law from two quantiles well below it. So neither a few faults among the scores nor
    the lack of the rows beyond it can move it much.
    """
    if len(unseen_scores) < _FEWEST_SCORES:
        return math.inf
    ordered, share = np.sort(unseen_scores), max(tail_share(rate), 2 / len(unseen_scores))
    lower, upper = (float(ordered[int((1 - tail) * len(ordered))]) for tail in (10 * share, share))
    return upper * min(max(upper / max(lower, 1e-300), 1.5), 10)
