"""Turns a machine's channels into signals: numbers on one scale, whichever machine they come from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastsvdd.data.categories import UNSEEN, Categories
from fastsvdd.data.columns import inverse_scale_of, measure
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

_MOST_STATES = 16  # Of one channel. Rarer ones get no signal of their own.
_LARGEST = 1e15  # Sums of such values, and their squares, fit a float32.


@dataclass(frozen=True, eq=False)
class Signals(Value):
    """A channel of numbers is one signal. A channel of states has one for each state, and one for unseen states."""

    channel_of: np.ndarray  # For each signal.
    state_of: np.ndarray  # The code at which the signal is 1, or NaN for a channel of numbers.
    machines: list[str]
    mean: np.ndarray  # A row for each machine, and a last one for any other.
    inverse_scale: np.ndarray

    @classmethod
    def learn(cls, values: dict[str, np.ndarray], categories: Categories) -> "Signals":
        """From each machine's rows."""
        everything = np.concatenate(list(values.values()))
        pairs: list[tuple[int, float]] = []
        for channel, column in enumerate(everything.T):
            if channel in categories:
                codes, counts = np.unique(column[np.isfinite(column)], return_counts=True)
                common = codes[np.argsort(-counts, kind="stable")][: 1 if len(codes) == 2 else _MOST_STATES]
                pairs += [(channel, code) for code in (*common, UNSEEN)]
            else:
                pairs.append((channel, np.nan))
        channel_of, state_of = np.array([at for at, _ in pairs]), np.array([code for _, code in pairs], np.float64)
        scales = [[_scale(signal) for signal in _signals(rows, channel_of, state_of).T] for rows in values.values()]
        mean, inverse_scale, varies = np.array(scales).transpose(2, 0, 1)
        # A signal that is constant or empty on one machine takes its scale from the others.
        inverse_scale[(varies == 0) & varies.any(axis=0)] = np.nan
        return cls(channel_of, state_of, list(values), _with_usual(mean, 0.0), _with_usual(inverse_scale, 1.0))

    def knows(self, machine: str) -> bool:
        return machine in self._rows

    def of(self, values: np.ndarray, machine: str) -> np.ndarray:
        row = self._rows.get(machine, -1)
        signals = _signals(values, self.channel_of, self.state_of) if self._has_states else values
        with np.errstate(over="ignore"):
            scaled = (signals - self.mean[row]) * self.inverse_scale[row]
        return np.minimum(np.maximum(scaled, -_LARGEST, out=scaled), _LARGEST, out=scaled)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {machine: row for row, machine in enumerate(self.machines)}

    @cached_property
    def _has_states(self) -> bool:
        return bool(np.isfinite(self.state_of).any())

    @classmethod
    def restore(cls, state: State) -> "Signals":
        channel_of = require_array(state, "channel_of", (None,), np.int64)
        shape = (len(state["machines"]) + 1, len(channel_of))
        scales = [require_array(state, name, shape) for name in ("mean", "inverse_scale")]
        return cls(channel_of, require_array(state, "state_of", shape[1:]), state["machines"], *scales)


def _signals(values: np.ndarray, channel_of: np.ndarray, state_of: np.ndarray) -> np.ndarray:
    spread = values[:, channel_of]
    return np.where(np.isnan(state_of) | np.isnan(spread), spread, spread == state_of)


def _scale(signal: np.ndarray) -> tuple[float, float, bool]:
    """The mean, the inverse of the scale, and whether the signal varies."""
    if not len(seen := signal[np.isfinite(signal)]):
        return np.nan, np.nan, False
    measured = measure(seen[:, None])
    return measured.mean[0], inverse_scale_of(measured)[0], measured.deviation[0] > 0


def _with_usual(by_machine: np.ndarray, default: float) -> np.ndarray:
    """Fills the gaps with each signal's median over the machines, and appends a row of those."""
    known = [column[np.isfinite(column)] for column in by_machine.T]
    usual = np.array([np.median(column) if len(column) else default for column in known])
    return np.vstack([np.where(np.isnan(by_machine), usual, by_machine), usual])
