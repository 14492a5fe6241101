"""Views of a series. Each turns the window that ends at a step into one number, which native code computes.

A series is a matrix of steps: a row for each tick of its clock, standardised, with NaN where nothing was observed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.runtime import native
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

# The kinds that measure a distance to the nearest centre, with their codes in csrc/core/series_view.h. The others are
# sums of terms: "surprise", "level", "change" and "relation".
DISTANCE_KINDS = {"shape": 1, "texture": 2}
_FURTHEST = 4096  # No view reaches so many steps back.


class Term(NamedTuple):
    """The mean of ``width`` steps of a column, the last of which lies ``lag`` steps back, times a weight."""

    column: int
    lag: int
    width: int
    weight: float = 1.0


class Bridging(NamedTuple):
    """A column's gaps of up to ``longest`` steps are bridged. Windows with more than ``share`` bridged are skipped."""

    longest: int
    share: float


class View(NamedTuple):
    kind: str
    channel: int  # The channel that takes the blame.
    window: int  # The steps that the value speaks of.
    terms: tuple[Term, ...]
    floor: float = 0.0  # Added to a texture's changes before their logarithm is taken.
    centers: np.ndarray | None = None
    middle: float = 0.0  # The usual value in training.
    spread: float = 1.0  # From there to the edge of the normal values.
    extreme: float = 1.0  # The mean of the highest ratios in training. The ratio is (value − middle)/spread.
    trust: float = 1.0  # The weight in alarms. It is lower where training says too little about the spread.
    is_steady: bool = False  # It shows a level that did not drift in training.

    @property
    def stride(self) -> int:
        """The steps from one judged window to the next. A texture changes slowly, so it needs fewer windows."""
        if self.kind in DISTANCE_KINDS:
            return max(2, self.window // (8 if self.kind == "shape" else 4))
        return max(1, self.window // 8)

    @property
    def reach(self) -> int:
        """The steps on which the value depends, as a power of two."""
        return self.window if self.kind != "change" else self.terms[-1].lag + self.terms[-1].width

    def ends(self, steps: int) -> np.ndarray:
        """The steps at which the view is due."""
        return np.arange(self.stride - 1, steps, self.stride)

    def describe(self, steps: np.ndarray, bridging: Sequence[Bridging], ends: np.ndarray) -> np.ndarray:
        """A row of coordinates for the window at each of the ends, or of NaN where data is missing."""
        return native.module.describe_windows(steps, bridging, self.native_view(), ends)

    def native_view(self) -> tuple[Any, ...]:
        return DISTANCE_KINDS.get(self.kind, 0), self.terms, self.stride, self.floor

    def native_gauge(self) -> tuple[Any, ...]:
        traits = self.kind not in DISTANCE_KINDS, self.is_steady, self.kind == "relation"
        return self.channel, self.reach, self.stride, self.middle, self.trust / self.spread, *traits


@dataclass(frozen=True, eq=False)
class Views(Value):
    """All views of a fitted model."""

    views: tuple[View, ...]
    bridging: tuple[Bridging, ...]  # For each column.
    channels: int
    lasting_gain: float = 0.0  # See csrc/core/series_alarms.h.

    @cached_property
    def history(self) -> int:
        """The earlier steps that a value can depend on. A window may end a stride early, and begin inside a gap."""
        furthest = max(term.lag + term.width + view.stride for view in self.views for term in view.terms)
        return furthest + max(longest for longest, _ in self.bridging) + 2

    @cached_property
    def _packed(self) -> Any:
        fields, centers = [view.native_view() for view in self.views], [view.centers for view in self.views]
        return native.module.SeriesViews(fields, centers, self.bridging)

    @cached_property
    def _alarms(self) -> Any:
        gauges = [view.native_gauge() for view in self.views]
        return native.module.SeriesAlarms(gauges, self.channels, self.lasting_gain)

    def measure(self, steps: np.ndarray, before: int, count: int) -> np.ndarray:
        """Each view's values in turn, where it is due among the last ``count`` steps. ``before`` came earlier."""
        return self._packed.measure(steps, before, count, native.threads())

    def split(self, values: np.ndarray, count: int) -> Iterator[tuple[View, np.ndarray]]:
        """Each view with its part of what ``measure`` gave, for steps that began at a multiple of every stride."""
        bounds = np.cumsum([count // view.stride for view in self.views])
        return zip(self.views, np.split(values, bounds[:-1]), strict=True)

    def new_memory(self) -> np.ndarray:
        """The baselines and recent evidence of a series that has not begun."""
        return np.zeros(self._alarms.state_size, np.float32)

    def judge(
        self, values: np.ndarray, before: int, count: int, memory: np.ndarray, threshold: float, is_stranger: bool
    ) -> np.ndarray:
        """A column for each step: its score, its lasting evidence, and each channel's blame. It updates the memory."""
        return self._alarms.judge(values, before, count, is_stranger, threshold, memory)

    def state(self) -> State:
        """All centres go into one array, and each view has the shape of its own in their place."""
        views = [list(view._replace(centers=np.shape(view.centers))) for view in self.views]  # type: ignore[arg-type]
        centers = [view.centers.ravel() for view in self.views if view.centers is not None]
        return self.__getstate__() | {"views": views, "centers": np.concatenate([np.empty(0, np.float32), *centers])}

    @classmethod
    def restore(cls, state: State) -> "Views":
        views, rest = [], require_array(state, "centers", (None,), np.float32)
        for view in starmap(View, state["views"]):
            shape: Any = view.centers
            own, rest = np.split(rest, [math.prod(shape) if shape else 0])
            terms = tuple(starmap(Term, view.terms))
            views.append(view._replace(terms=terms, centers=own.reshape(shape) if shape else None))
        bridging = tuple(starmap(Bridging, state["bridging"]))
        restored = cls(tuple(views), bridging, state["channels"], float(state["lasting_gain"]))
        if not all(view.window in range(1, _FURTHEST) for view in views) or restored.history >= _FURTHEST:
            raise ValueError("its windows are longer than any that a fit chooses")
        # The native code checks the other fields.
        restored.measure(np.empty((0, len(bridging))), 0, 0)
        restored.new_memory()
        return restored
