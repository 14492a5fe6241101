"""What a fitted ``FastSVDD`` has learned. For a table it is all arrays, and scoring needs no torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastsvdd.core.scorer import Sphere
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.training import Training
from fastsvdd.runtime.array_ops import DenseScorer, product
from fastsvdd.runtime.files import State, require_array
from fastsvdd.runtime.values import Value

if TYPE_CHECKING:
    from torch import nn

    from fastsvdd.nn.features import Features

_PRODUCTS_AT_ONCE = 1 << 34  # A fraction of a second, so that Ctrl-C acts soon.


@dataclass(frozen=True, eq=False)
class Moments(Value):
    """The weight, mean and scatter of some rows' features, in float64. They add up, so chunks change nothing."""

    weight: float
    mean: np.ndarray
    scatter: np.ndarray

    def __add__(self, other: "Moments") -> "Moments":
        weight, between = self.weight + other.weight, other.mean - self.mean
        if not other.weight or weight <= 0:
            return self
        shift = between * (other.weight / weight)
        scatter = np.outer(self.weight * between, shift)
        scatter += self.scatter
        scatter += other.scatter
        return Moments(weight, self.mean + shift, scatter)

    def __mul__(self, factor: float) -> "Moments":
        """With every row's weight multiplied. Adding rows of weight −1 takes them out again."""
        return Moments(self.weight * factor, self.mean, self.scatter * factor) if factor != 1 else self

    @property
    def variance(self) -> float:
        """The features' mean variance."""
        return float(self.scatter.diagonal().mean()) / self.weight

    def growth_if_left_out(self, distances: np.ndarray | float, weights: np.ndarray | float) -> np.ndarray:
        """The factors by which learned rows' squared distances would grow, if so much weight of each were left out.

        By Sherman and Morrison, with r = n/(n − k), that is r/(1 − (r − 1) d).
        """
        ratio = self.weight / np.maximum(self.weight - weights, 1e-3 * self.weight)
        return ratio / np.maximum(1 - (ratio - 1) * distances, 1e-6)


@dataclass(frozen=True, eq=False)
class Sample(Value):
    """Some rows of a stream, in order of arrival and before encoding."""

    rows: np.ndarray
    positions: np.ndarray  # In the stream.
    weights: np.ndarray  # In the moments, before any fading. 0 for a row that was not learned.

    def __getitem__(self, chosen: slice | np.ndarray) -> "Sample":
        return Sample(self.rows[chosen], self.positions[chosen], self.weights[chosen])

    def __add__(self, other: "Sample") -> "Sample":
        """The rows of both. A row that is in both has the other's weight."""
        joined = Sample(*map(np.concatenate, zip(other.state().values(), self.state().values(), strict=True)))
        return joined[np.unique(joined.positions, return_index=True)[1]]


@dataclass(frozen=True, eq=False)
class Stream(Value):
    """What ``partial_fit`` remembers, beside the moments."""

    sample: Sample  # Evenly from all rows after the fit's, or from the recent ones if there is a half-life.
    held: Sample  # The rows of recent bursts. They are learned after all if the burst lasts.
    disturbed: np.ndarray  # The numbers of the recent blocks of rows that had a burst.
    waiting: np.ndarray  # Rows that arrived too few at a time to be worth a new factorisation yet.
    seen: int  # The rows before those that wait.
    fit_rows: int  # How many of those came through `fit`, which keeps none.
    seed: int
    run: int  # The sample takes so many consecutive rows at a time, so that neighbours can be left out together.
    is_grouped: bool  # Whether the fit had groups.
    fit_moments: Moments | None = None  # What stands for the fit's rows, once others have followed them,
    fit_scores: np.ndarray | None = None  # and the fit's calibration scores, as multiples of those rows' mean score.
    fit_centers: np.ndarray | None = None  # For a wide table: the centres that no later rows replace.

    @classmethod
    def after_fit(cls, training: Training) -> Self:
        """A stream that has seen these rows and keeps none of them."""
        none, total = Sample(np.empty((0, *training.schema.row_shape)), np.arange(0), np.empty(0)), training.total
        return cls(none, none, none.positions, none.rows, total, total, training.seed, 1, training.groups is not None)


@dataclass(frozen=True, eq=False)
class KnownAnomalies(Value):
    """A logistic regression of known anomalies against normal rows, on their features' bearing from ``origin``.

    For a wide table it sees the scaled columns instead, from 0.

    A score grows exponentially with the bearing's projection on ``direction``, from ``start`` on. Rows that are unlike
    the known anomalies keep their scores, so faults of other kinds are still found.
    """

    origin: np.ndarray
    direction: np.ndarray
    start: float


@dataclass(frozen=True, eq=False)
class FastSphere(Sphere):
    """φ is ``whitening`` × (the features − their mean), so the centre is the origin.

    The ``moments`` and the ``stream`` are what ``partial_fit`` goes on from.
    """

    hidden: Any  # A table's random units, as the array of `TableFeatures.weight`, or any other `Features`.
    moments: Moments
    whitening: np.ndarray
    stream: Stream
    far_limit: float = np.inf  # A row that scores higher is far out, and a stream does not learn it.
    reveals_rows: bool = False  # Whether a file in format 1 had exact moments of few rows: see `blurred`.
    ridge: float | None = None  # The default one, if the fit has chosen it for these rows.
    centers: np.ndarray | None = None  # For a wide table, whose `hidden` is then the weight of `ClusterFeatures`.
    known: KnownAnomalies | None = None

    @cached_property
    def features(self) -> "Features":
        from fastsvdd.nn.features import ClusterFeatures, TableFeatures

        if self.centers is not None:
            return ClusterFeatures(self.hidden, self.centers)
        return TableFeatures.of(self.hidden) if isinstance(self.hidden, np.ndarray) else self.hidden

    def mapping(self) -> "nn.Module":
        from torch import nn

        from fastsvdd.nn.features import Whitened

        if self.centers is None:
            return Whitened(self.features, self.moments.mean, self.whitening, known=self.known)
        matrix, centers = self._whitened_clusters()
        return Whitened(nn.Identity(), np.zeros(1), matrix[:, :-1].copy(), centers, self.known)

    def pack(self) -> DenseScorer | None:
        if not isinstance(self.hidden, np.ndarray):
            return None
        known, mean = self.known, self.moments.mean.astype(np.float32)
        odds: Any = (known.direction, known.start) if known else ()
        if self.centers is not None:
            matrix, centers = self._whitened_clusters()
            return DenseScorer(0, [matrix], 0, centers, self.gain, None, (), *odds)
        origin = known.origin if known else mean  # A stream moves the mean away from that of the known anomalies.
        center = np.vecdot(self.whitening, mean - origin)
        return DenseScorer(1, [self.hidden, self.whitening], 0, center, self.gain, origin, (), *odds)

    def _whitened_clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """A wide table's whole linear map, and the centres after it."""
        return product(self.hidden.T, self.whitening).T, product(self.centers + self.moments.mean, self.whitening)

    @cached_property
    def rounding_length(self) -> float:
        mean_square = np.square(self.moments.mean).mean() + self.moments.variance
        return 0.1 * float(np.sqrt(mean_square * np.square(self.whitening).sum()))

    def rows_per_chunk(self, width: int) -> int:
        most = min(_PRODUCTS_AT_ONCE // self.whitening.size, getattr(self.hidden, "most_rows", _PRODUCTS_AT_ONCE))
        return min(super().rows_per_chunk(width), most)

    def state(self) -> State:
        if self.reveals_rows:
            raise ValueError(
                "This model is from a format 1 file, and has so few rows that anyone could recover them from it. "
                "Fit it again before you save it."
            )
        state = super().state() | {"vision_model": None}
        hidden: Any = state.pop("hidden")
        if isinstance(hidden, np.ndarray):
            return state | {"features": {"weight": hidden}}
        from fastsvdd.methods.backbones import VisionModel

        if isinstance(backbone := getattr(hidden, "backbone", None), VisionModel):
            return state | {"vision_model": backbone.state()}
        return state | {"features": dict(hidden.state_dict()), "units": hidden.units_asked}

    @classmethod
    def restore(cls, state: State, preparation: Preparation, modules: dict[str, Any]) -> Self:
        return cls.from_state(state, hidden=_restored_features(state, preparation.row_shape, modules))


def _restored_features(state: State, shape: tuple[int, ...], modules: dict[str, Any]) -> Any:
    width = len(state["center"]) - 1
    require_array(state, "whitening", (width, width), np.float32)
    if len(shape) == 1 and not modules:
        return require_array(state["features"], "weight", (width, shape[0] + 1), np.float32)

    from fastsvdd.methods.backbones import VisionModel
    from fastsvdd.nn import features
    from fastsvdd.nn.layers import shapes_only
    from fastsvdd.runtime.torch_settings import with_weights

    if state["vision_model"] is not None:
        return features.Embedding(VisionModel.restore(state["vision_model"]), width)
    if modules:
        backbone, mean = features.frozen_copy(modules["backbone"]), state["features"].get("rescaling.mean")
        if mean is None:
            return with_weights(features.Embedding(backbone, width), state["features"])
        return with_weights(features.EmbeddedTable(backbone, len(mean) // 2, width), state["features"])
    with shapes_only():  # No memory is taken for sizes that the weights then fail to match.
        hidden = features.built_in(shape, state["units"])
    return with_weights(hidden, state["features"])
