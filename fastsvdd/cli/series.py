"""Turns files into the tables that a model of a series takes, for every command."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.cli import say
from fastsvdd.cli.judging import Judge, Judged, layout_of
from fastsvdd.cli.tables import Tables
from fastsvdd.data.frames import read_frame
from fastsvdd.data.rows import ArrayRows
from fastsvdd.data.sources import Batch, Layout, Source, listed
from fastsvdd.methods.series.columns import INDEX
from fastsvdd.methods.series.incidents import runs_of
from fastsvdd.methods.series.scorer import SeriesScorer
from fastsvdd.methods.series.times import holds_times
from fastsvdd.methods.series.watch import rank_rows, review

_HUGE = 1e300  # An infinite reading counts as this, so that it raises an incident and does not stop a pager.


def training_runs(
    tables: Tables, anomalous: np.ndarray, detector: Any, options: Namespace
) -> tuple[list[pa.Table], list[str], Layout]:
    """The runs, the report's lines and the files' layout. It gives the detector the columns of times and machines.

    Each file is a run, and rows that are labelled as anomalies cut it into several.
    """
    first = tables.first
    if options.window is not None or options.group is not None:
        raise ValueError("--method series takes neither --window nor --group. It judges windows of every length.")
    if stack := next((source for source, _ in tables.files if source.stack is not None), None):
        raise ValueError(f"--method series takes tables, but {stack.path} holds images or sequences.")
    named = (options.time or detector.time, options.by or detector.by)
    time, by = (name and first.names[first.require(name)] for name in named)
    time = time or _lone_time(first, tables.columns, [by, *options.exclude])
    detector.set_params(time=time, by=by)

    roles = tables.roles(options, [options.label, time, by])
    roles = [
        role._replace(kind={time: "the time", by: "the machine"}.get(name, role.kind))
        for name, role in zip(first.names, roles, strict=True)
    ]
    parts, layout = tables.features(roles)
    runs, files = [], tables.file_numbers()
    for number, ((source, batch), part) in enumerate(zip(tables.files, parts, strict=True)):
        table = _with_time_and_machine(
            part, source, batch, [(name, source.require(name)) for name in (time, by) if name], by
        )
        runs += [table[begin:end] for begin, end in runs_of(~anomalous[files == number])]
    return runs, tables.report(roles, {}), layout


def _lone_time(source: Source, columns: list[pa.Array], others: list[str | None]) -> str | None:
    skipped = {source.find(name) for name in others if name}
    found = [
        name
        for at, (name, column) in enumerate(zip(source.names, columns, strict=True))
        if at not in skipped and holds_times(name, column)
    ]
    if len(found) > 1:
        raise ValueError(f"{source.path} has several columns of times: {listed(found)}. Choose one with --time.")
    return found[0] if found else None


def _with_time_and_machine(
    table: pa.Table, source: Source, batch: Batch, columns: list[tuple[str, int]], by: str | None
) -> pa.Table:
    for name, position in columns:
        column = source.column(batch, position)
        table = table.append_column(
            name,
            pc.utf8_trim_whitespace(column)
            if name == by and column.type in (pa.string(), pa.large_string())
            else column,
        )
    return table


class SeriesJudge(Judge):
    """Reads one file for a model of a series. As a judge, it scores the whole file at once."""

    def __init__(self, model: Any, path: str, options: Namespace, *others: Any) -> None:
        super().__init__(model, path, options, *others)
        if self.features is None:
            raise ValueError(f"The model takes a table, but {self.source.path} holds images or sequences.")
        assert isinstance(model.scorer, SeriesScorer)
        time, self._by, _ = model.scorer.log_format
        self._others = [(name, self._position(name, name == time)) for name in (time, self._by) if name is not None]
        self._has_warned = False

    def batches(self) -> Iterator[Batch]:
        return chain([self.first], self.source.batches)

    def log(self, batch: Batch) -> Any:
        """The batch as the model takes it. A row with the wrong number of cells is empty."""
        assert self.features is not None
        channels = self.features.table(batch)
        finite = [
            column
            if at in self.features.categorical
            else pc.min_element_wise(pc.max_element_wise(column, -_HUGE, skip_nulls=False), _HUGE, skip_nulls=False)
            for at, column in enumerate(channels.columns)
        ]
        table = _with_time_and_machine(
            pa.table(finite, names=channels.column_names), self.source, batch, self._others, self._by
        )
        if batch.broken.any():
            if not self._has_warned:
                place = self.source.place(batch.lines[batch.broken.argmax()])
                say(f"warning: {place} has another number of cells than the rest. Such rows count as empty.")
            self._has_warned = True
            table = table.take(pa.array(np.arange(len(batch)), mask=batch.broken))
        return table if self.model.schema.names or self._others else read_frame(table, {})

    def __iter__(self) -> Iterator[Judged]:
        assert self.features is not None
        model, batch = self.model, Batch.joined(list(self.batches()))
        log = self.log(batch)
        found, names = review(model, log), pa.array(self.features.names, pa.large_string())
        blamed = names.take(pa.array(found.blame.argmax(axis=1), mask=~found.is_inside))
        results = [
            pa.array(rank_rows(model, log)),
            pa.array(model.calibration.p_values(found.scores)),
            pa.array(found.is_inside),
            blamed,
            blamed,
        ]
        times = self._timeline.read(batch) if self._timeline else None
        values = np.empty((len(batch), model.schema.channels))
        for stretch in found.stretches:
            values[stretch.rows] = stretch.values
        yield Judged(
            batch,
            None,
            np.zeros(len(batch), np.int64),
            ArrayRows(values),
            found.inside_scores(),
            self._labels(batch),
            times,
            results=results,
        )

    def _position(self, name: str, is_time: bool) -> int:
        source, usual = self.source, layout_of(self.model).names
        if not source.has_header and name in usual and len(usual) == len(source.names):
            return usual.index(name)
        if is_time and (name == INDEX or source.find(name) is None):
            name = _lone_time(source, self.first.columns, []) or name or "time"
        return source.require(name)
