"""SeriesDetector."""

import os
from typing import Any, Self

import numpy as np

from fastsvdd.core.detector import Detector, Values, like
from fastsvdd.core.model import Device, Model
from fastsvdd.data.columns import LinearScaling
from fastsvdd.data.preparation import Preparation
from fastsvdd.data.rows import ArrayRows
from fastsvdd.data.schema import Accepts, NamedRows, Schema
from fastsvdd.methods.series.incidents import Incident
from fastsvdd.methods.series.logs import LogFormat, runs_in
from fastsvdd.methods.series.method import FEWEST_ROWS, learn_series
from fastsvdd.methods.series.review import Review, rank_rows, recalibrated, review
from fastsvdd.methods.series.watch import Watch
from fastsvdd.runtime.distributed import Group
from fastsvdd.runtime.parameters import require_number


class SeriesDetector(Detector):
    """Finds incidents in the logs of sensors and servers: when each began and ended, and which channels are to blame.

    It compares windows of every length from 1 to 512 rows with those of healthy logs, and catches spikes, changes of
    shape, rhythm, level and noise, stuck sensors and broken relations between channels. Drift like that in training
    raises nothing. A lasting change raises one incident, which closes when the change has become the baseline.

    Wherever a method takes ``X``, that is a vector, an array of steps by channels, a pandas, polars or Arrow table, a
    pandas series, or a list of such runs. Rows are counted through all the runs. Cells may be empty, and text columns
    are states.

    Parameters
    ----------
    time : str, optional
        The column of times. By default it is the lone column or pandas index that holds times, if there is one. Times
        put the rows in order, and show holes and daily or weekly seasons.
    by : str, optional
        The column that tells machines apart. Each is a series of its own, on its own scale.
    false_alarm_rate : float in (0, 1), default 0.01
        The share of normal rows that may lie inside an incident.
    device : str or torch.device, optional
        As for the other detectors, but this one always computes on the CPU, since it goes from one step to the next.
    random_state : int, NumPy generator or None, default 0
        For the choice of the training windows that are kept.
    verbose : bool or None, default None
        Whether to show progress. None shows it for slow work on a terminal.

    Attributes
    ----------
    threshold_ : float
        An incident is raised when ``alarm_score`` rises above it.
    n_features_in_, feature_names_in_
        The channels.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> signal = np.sin(np.arange(3000) / 8) + 0.05 * rng.standard_normal(3000)
    >>> monitor = SeriesDetector().fit(signal[:2000])
    >>> today = signal[2000:].copy()
    >>> today[400] += 2
    >>> max(monitor.incidents(today), key=lambda incident: incident.peak).raised
    400
    """

    false_alarm_rate: float
    missing = "impute"  # Not a parameter: empty cells are always accepted.
    _fewest_rows = FEWEST_ROWS
    _warns_of_counters = False

    def __init__(
        self,
        *,
        time: str | None = None,
        by: str | None = None,
        false_alarm_rate: float = 0.01,
        device: Device = None,
        random_state: Any = 0,
        verbose: bool | None = None,
    ) -> None:
        self.time = time
        self.by = by
        self.false_alarm_rate = false_alarm_rate
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """Learns from healthy logs ``X``, of at least 100 rows. ``y`` is ignored."""
        self._fit_logs(X)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> Values:  # type: ignore[override]
        """Fits, and returns −1 for the rows of ``X`` that are flagged without the windows which hold them, else 1."""
        model, scores = self._fit_logs(X)
        return like(X, np.where(scores > model.calibration.threshold, -1, 1))

    def incidents(self, X: Any) -> list[Incident]:
        """Returns what goes on a pager, in the order in which it would. No incident is raised by a later row."""
        return self._review(X).incidents

    def watch(self, resume: str | os.PathLike[str] | None = None) -> Watch:
        """Returns a watch, which takes rows as they come. ``resume`` is a file that ``Watch.save`` wrote."""
        return Watch(self._fitted(), resume)

    def anomaly_score(self, X: Any) -> Values:
        """Returns each row's score, for ranking. Higher is stranger. It looks both ways in time."""
        return like(X, rank_rows(self._fitted(), X, self.verbose))

    def alarm_score(self, X: Any) -> Values:
        """Returns each row's score that looks only back. ``threshold_`` and ``p_value`` refer to it."""
        return like(X, self._review(X).scores)

    def is_anomaly(self, X: Any) -> Values:
        """Returns whether each row lies inside an incident of the kind "anomaly"."""
        return like(X, self._review(X).is_inside)

    def predict(self, X: Any) -> Values:
        """Returns −1 for a row inside an incident of the kind "anomaly", and 1 for any other."""
        return like(X, np.where(self._review(X).is_inside, -1, 1))

    def score_samples(self, X: Any) -> Values:
        """Returns minus ``alarm_score``, to which ``offset_`` refers."""
        return -self.alarm_score(X)

    def p_value(self, X: Any) -> Values:
        """Returns, for each row, the share of normal rows whose ``alarm_score`` is at least as high."""
        model = self._fitted()
        return like(X, model.calibration.p_values(review(model, X, self.verbose).scores))

    def explain(self, X: Any) -> Values:
        """Returns each channel's share in each row's ``alarm_score``. A row's shares sum to 1."""
        squares = self._review(X).blame.astype(np.float64) ** 2 + np.finfo(np.float32).tiny
        return like(X, squares / squares.sum(axis=1, keepdims=True))

    def to_onnx(self, path: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """Raises an error that says why this model has no ONNX form."""
        self._scorer.module()

    @property
    def _accepts(self) -> Accepts:
        return Accepts(gaps=True)

    def _calibrated(self, model: Model, X: Any, rate: float | None) -> Model:
        return recalibrated(model, X, rate, self.verbose)

    def _fit_logs(self, X: Any) -> tuple[Model, np.ndarray]:
        require_number("false_alarm_rate", self.false_alarm_rate, 0, 1)
        if not (runs := [run for run in runs_in(X) if len(run)]):
            raise ValueError(f"SeriesDetector needs at least {FEWEST_ROWS} rows, but X has none.")
        log_format, channels = LogFormat.learn(runs[0], self.time, self.by)
        schema = Schema.learn("SeriesDetector", channels, self._accepts, Group())[0]
        for run in runs[1:]:
            schema = schema.with_categories_of(log_format.channels_of(run, schema.names))
        rows = ArrayRows(np.concatenate([log_format.values_of(run, schema) for run in runs]))
        with self._training(NamedRows(rows, schema.names, schema.categories) if schema.names else rows) as training:
            scorer, unseen, scores = learn_series(training, log_format, runs)
            calibration = scorer.calibration(unseen, self.false_alarm_rate)
            # Each machine has a scale of its own, so the scorer does the scaling.
            model = Model(Preparation(training.schema, None, LinearScaling()), scorer, calibration)
        self._adopt(model, training)
        return model, scores

    def _review(self, X: Any) -> Review:
        return review(self._fitted(), X, self.verbose)

    def _margins(self, X: Any) -> np.ndarray:
        model = self._fitted()
        return model.calibration.threshold - review(model, X, self.verbose).scores
