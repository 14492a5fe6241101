"""Follows a live log, and reports incidents as they open and close."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastsvdd.core.model import Model
from fastsvdd.data.cells import TimeReader
from fastsvdd.methods.series import checkpoint
from fastsvdd.methods.series.follower import Follower
from fastsvdd.methods.series.incidents import Case, Incident, Pager, Place
from fastsvdd.methods.series.logs import Stretch, runs_in
from fastsvdd.methods.series.scorer import SeriesScorer


class Watch:
    """The state of a log that is being followed. ``SeriesDetector.watch`` makes one.

    It keeps the model and the threshold that the detector had then. Its memory grows with the number of machines, and
    not with the rows. One thread at a time may update it.

    Attributes
    ----------
    rows_seen : int
        The position that the next row will have.
    """

    def __init__(self, model: Model, resume: str | os.PathLike[str] | None = None) -> None:
        assert isinstance(model.scorer, SeriesScorer)
        self._model, self._scorer, self._reader = model, model.scorer, TimeReader()
        self._names = model.schema.names or range(model.schema.channels)
        self._machines: dict[str, tuple[Follower, Pager]] = {}
        self.rows_seen = 0
        if resume is not None:
            self.rows_seen, self._machines = checkpoint.read(resume, model)

    def update(self, rows: Any) -> list[Incident]:
        """Takes the next rows, and returns the incidents that they opened or closed, in the order of their raising.

        An incident comes once with ``last=None`` when it opens, and once more when it closes. One that does both within
        a call comes only closed. ``series`` and ``raised`` identify it.

        Parameters
        ----------
        rows : table, array, or one row
            With the training data's columns. One row may also be a dict, a vector of the channels or a number.
        """
        runs = runs_in(rows, self._model.schema)
        if len(runs) > 1:
            raise TypeError(
                "A watch follows one run. Give each run a watch of its own, or update it with one at a time."
            )
        # All rows are read before any is judged, so that a refused call leaves the watch as it was.
        stretches = list(self._scorer.stretches(runs, self._model.schema, self.rows_seen, self._reader))
        incidents = [incident for stretch in stretches for incident in self.follow(stretch)[1]]
        self.rows_seen += len(runs[0])
        return in_order_of_raising(incidents)

    @property
    def open_incidents(self) -> list[Incident]:
        """The incidents that are open now, with their channels and peaks so far."""
        return in_order_of_raising(
            self._incident(pager, case, None) for _, pager in self._machines.values() for case in pager.open_cases
        )

    def close(self) -> list[Incident]:
        """Ends every series, and returns the incidents that this closes. Later rows begin new series."""
        pagers = [pager for _, pager in self._machines.values()]
        self._machines = {}
        return in_order_of_raising(
            self._incident(pager, case, case.last_alarm or pager.previous)
            for pager in pagers
            for case in pager.open_cases
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state to ``path``, for ``SeriesDetector.watch(resume=path)``. The model is not part of it."""
        checkpoint.write(path, self._model, self.rows_seen, self._machines)

    def follow(self, stretch: Stretch) -> tuple[np.ndarray, list[Incident]]:
        """For the package's own use: one machine's verdicts from ``Views.judge``, and its part of ``update``."""
        scorer, threshold = self._scorer, self._model.calibration.threshold
        if stretch.machine not in self._machines:
            pager = Pager(stretch.label, np.zeros(len(self._names), np.int64))
            self._machines[stretch.machine] = Follower.start(scorer), pager
        follower, pager = self._machines[stretch.machine]
        verdicts, holes = follower.judge(scorer, stretch, threshold)
        known = list(pager.open_cases)
        # Empty lines of a log name no machine, and are none that has fallen silent.
        is_nameless = stretch.label is None and scorer.log_format.by is not None
        silence = scorer.longest_silence + np.inf if is_nameless else scorer.longest_silence
        closed = pager.read(stretch, verdicts, holes, threshold, silence)
        opened = [(case, None) for case in pager.open_cases if case not in known]
        return verdicts, [self._incident(pager, case, last) for case, last in (*closed, *opened)]

    def _incident(self, pager: Pager, case: Case, last: Place | None) -> Incident:
        return pager.incident(case, last, self._names, self._model.calibration.threshold)


def in_order_of_raising(incidents: Iterable[Incident]) -> list[Incident]:
    return sorted(incidents, key=lambda incident: (incident.raised, incident.kind, incident.first))
