"""``FastSVDD.partial_fit``. docs/streams.md describes its behaviour."""

import copy
import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from fastsvdd.detector import DEFAULT_RATE
from fastsvdd.distributed import Group
from fastsvdd.fast.closed_form import ClosedFormSphere
from fastsvdd.fast.stream import Stream
from fastsvdd.fitting import Fitting, seed_from, warn
from fastsvdd.inputs.rows import ArrayRows, Rows, as_tensor
from fastsvdd.inputs.schema import Schema
from fastsvdd.model_file import State
from fastsvdd.tables.counters import warn_of_counters
from fastsvdd.thresholds.conformal import scores_needed
from fastsvdd.thresholds.splits import ENOUGH_ALARMS
from fastsvdd.thresholds.twins import neighbour_gap
from fastsvdd.torch_settings import full_precision

_MOST_WAITING = 32
_MOST_VALUES_KEPT = 1 << 23
_ROWS_TO_JUDGE = 200
_CHANGE_TO_REVIEW = 32  # The threshold is set anew once a thirty-second of the model is new.


class StreamingSphere(ClosedFormSphere):
    _stream_: Stream
    _seed_: int
    _usual_excess_: float  # The share of the rows behind the scaling that lie outside its range all the same.

    def _fit(self, rows: Rows, fitting: Fitting, **_: Any) -> np.ndarray | None:
        self._stream_, self._seed_ = Stream.after(fitting.total_rows, self._schema_.row_shape), fitting.seed
        with full_precision(fitting.device):
            scores = super()._fit(rows, fitting)
        self._usual_excess_ = max(fitting.group.gather(self._shares_far_out(rows)[1] if len(rows) else 0))
        return scores

    def _continue_with(self, X: Any) -> Self:
        """Works on a copy, and takes on its state in one step at the end."""
        self._check_parameters()
        if self.distributed:
            raise ValueError("partial_fit runs in one process. Call set_params(distributed=False) first.")
        if self.__sklearn_is_fitted__() and getattr(X, "shape", ())[:1] == (0,):
            return self
        model = copy.copy(self)
        with torch.inference_mode(False), torch.no_grad():
            rows = model._read_more(X)
            with full_precision(model._device_for(rows)):
                model._take_in(rows)
        self.__dict__ = model.__dict__
        return self

    def _read_more(self, X: Any) -> Rows:
        if self.__sklearn_is_fitted__():
            self._schema_ = self._schema_.with_categories_of(X)
            rows = self._schema_.read(X)
        else:
            schema, rows = Schema.learn(type(self).__name__, X, Group(), numeric_tables_only=False)
            self._set_schema(schema)
            self._stream_, self._seed_ = Stream.after(0, schema.row_shape), seed_from(self.random_state)
        self._require_finite(rows)
        return rows

    def _take_in(self, rows: Rows) -> None:
        stream, device = self._stream_, self._device_for(rows)
        if len(stream.waiting) + len(rows) < min(_MOST_WAITING, self._memory // 16):
            self._stream_ = replace(stream, waiting=np.concatenate([stream.waiting, rows.host()]))
        elif stream.is_whole:  # The warm-up: the scaling is not fixed while all rows are at hand.
            self._start_from(rows.after(np.concatenate([stream.rows, stream.waiting])), device)
        else:
            self._add(rows.after(stream.waiting), device)

    @property
    def _memory(self) -> float:
        """About how many rows the model rests on."""
        return min(self._stream_.seen, self.half_life or math.inf)

    @property
    def _rate(self) -> float | None:
        return self.false_alarm_rate_ or self.false_alarm_rate

    def _extend_sample(self, rows: Rows, learned: np.ndarray | None) -> None:
        rate = self._rate or DEFAULT_RATE
        capacity = max(
            scores_needed(rate), min(max(4096, scores_needed(rate, ENOUGH_ALARMS)), _MOST_VALUES_KEPT // rows.width)
        )
        stream = self._stream_
        if len(stream.rows) < capacity:  # Until the sample is first thinned, its rows follow each other.
            gap = neighbour_gap(self._encoded(rows.after(stream.rows)), np.random.default_rng(self._seed_))
            stream = stream.with_runs_for(gap, capacity)
        learned = np.ones(len(rows), bool) if learned is None else learned
        self._stream_ = stream.extended(rows, learned, capacity, self.half_life or math.inf, self._oldest(rate))

    def _start_from(self, rows: Rows, device: torch.device) -> None:
        """Fits these rows anew, as the whole stream so far."""
        fitted, rate = rows if len(rows) > 1 else rows.subset(np.zeros(2, np.intp)), self._rate
        fitting = Fitting(Group(), device, self._seed_, len(fitted))
        warn_of_counters(self._schema_, rows)
        self._learn_encoding(fitted, fitting)
        learned, kept = self._learn(self._encoded(fitted), fitting)
        scores = self._scores_for(rate, learned, kept, fitting)
        if scores is not None and not self._stream_.seen:
            self._calibrate_from_fit(scores, len(fitted))  # Only the first call warns of too few rows.
        elif scores is not None and rate is not None:
            self._set_calibration(scores, rate)
        self._usual_excess_ = self._shares_far_out(self._encoded(rows))[1]
        self._stream_ = Stream.after(0, rows.shape[1:])
        self._extend_sample(rows, kept)
        self._stream_ = replace(self._stream_, reviewed=len(rows))

    def _add(self, rows: Rows, device: torch.device) -> None:
        learned, kept = self._through_features(self._encoded(rows), device), None
        if self.nu:
            known = self._through_features(self._encoded(ArrayRows(self._stream_.rows)), device)
            distances = learned.plain_distances(self._moments_.mean)
            kept = distances <= self._cutoff(np.concatenate([known.plain_distances(self._moments_.mean), distances]))
        added = learned.moments(None, self._weights(kept, len(rows), len(rows)))
        faded = self._moments_ * max(0.5 ** (len(rows) / (self.half_life or math.inf)), 1e-12)
        self._set_moments(faded + added, device)
        self._extend_sample(rows, kept)
        if self._stream_.seen - self._stream_.reviewed >= self._memory / _CHANGE_TO_REVIEW:
            self._review(device)

    def _review(self, device: torch.device) -> None:
        """Scores the sample again, to check the scaling and to set the threshold."""
        stream = self._stream_ = replace(self._stream_, reviewed=self._stream_.seen)
        sample = self._encoded(ArrayRows(stream.rows))
        if len(sample) >= min(_ROWS_TO_JUDGE, self.half_life or math.inf) and self._has_outgrown_scaling(sample):
            warn(
                "The stream has outgrown the range on which its scaling was fixed, so the model starts again from its "
                f"sample of {len(sample)} rows. If the new rows were faults, go back to a saved model."
            )
            self._start_from(ArrayRows(stream.rows), device)
        elif self._rate is None:
            before = self.threshold_ if stream.seen > 2 * len(sample) and len(sample) < _ROWS_TO_JUDGE else 0
            self._set_own_boundary(self._score_encoded(sample, device))
            self.threshold_ = max(self.threshold_, before)
        elif self._sample_can_calibrate(self._rate):
            weights = 0.5 ** ((stream.seen - 1 - stream.positions) / (self.half_life or math.inf)) * stream.learned
            fitting = Fitting(Group(), device, self._seed_, len(sample))
            again = self._through_features(sample, device)
            scores = self._left_out_scores(again, weights.__getitem__, self._rate, fitting, positions=stream.positions)
            self._set_calibration(scores, self._rate)

    def _sample_can_calibrate(self, rate: float) -> bool:
        """After a ``fit`` the sample starts empty. The old scores stay until it is as good, or they have gone stale."""
        stream = self._stream_
        old = 0 if self._calibration_ is None else len(self._calibration_)
        since = stream.seen - int(stream.positions[0])
        return len(stream.rows) >= scores_needed(rate) and since >= min(
            old, stream.seen / 5, self.half_life or math.inf
        )

    def _has_outgrown_scaling(self, sample: Rows) -> bool:
        stretched, outside = self._shares_far_out(sample)
        # By Chebyshev's inequality, under 3% of the rows that the scaling was learned on lie 6 deviations out.
        if self._standardization is True and stretched > 0.05 + self.nu:
            return True
        # Rows out of range have huge scores. As many as the rate allows would set the threshold, and hide all else.
        return outside > 1.5 * self._usual_excess_ + max(min(0.02, 0.7 * (self._rate or 1)), 4 / len(sample))

    def _shares_far_out(self, rows: Rows) -> tuple[float, float]:
        """The largest share of a column's values that lie 6 deviations out, and the share of rows out of range."""
        step = 1 + len(rows) // min(4096, 1 + (1 << 19) // rows.width)
        scaled, excess = self._scaling_(as_tensor(rows.host(np.arange(0, len(rows), step))))
        return float((scaled.abs() > 6).float().mean(0).max()), float((excess > 0).float().mean())

    def _fitted_state(self) -> State:
        return {
            **super()._fitted_state(),
            "stream": self._stream_.state(),
            "seed": self._seed_,
            "usual_excess": self._usual_excess_,
        }

    def _restore_fitted(self, state: State) -> None:
        super()._restore_fitted(state)
        self._stream_, self._seed_ = Stream.restore(state["stream"], self._schema_.row_shape), int(state["seed"])
        self._usual_excess_ = float(state["usual_excess"])
