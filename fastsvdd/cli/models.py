"""``fastsvdd fit``, ``calibrate``, ``export`` and ``info``: the commands that write or describe a model."""

import ast
import sys
import time
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from dataclasses import fields
from itertools import starmap
from typing import Any

import numpy as np

import fastsvdd
from fastsvdd.cli.arguments import METHODS, say
from fastsvdd.cli.writing import choices_of, columns_report, files_of
from fastsvdd.core.calibration import DEFAULT_RATE
from fastsvdd.core.model import Model
from fastsvdd.data.images import ImageRows
from fastsvdd.data.reader import Read, sliding_windows
from fastsvdd.data.rows import ArrayRows, Rows, read_array
from fastsvdd.data.schema import Accepts, Schema, listed
from fastsvdd.data.sources import Batch, Source
from fastsvdd.data.table_reader import keys_in, read_labels
from fastsvdd.data.tables import Table
from fastsvdd.methods.file_scoring import Timeline, obstacles_in, score_files
from fastsvdd.methods.loading import read_model
from fastsvdd.methods.series.steps import runs_of
from fastsvdd.runtime.distributed import Group


def fit(options: Namespace) -> None:
    detector, start, files = _detector(options), time.perf_counter(), files_of(options)
    is_series, tally = options.method == "series", _Tally(options)
    blank = Schema(detector._owner, accepts=Accepts(gaps=detector.missing == "impute", logs=is_series))
    is_whole = is_series or options.window is not None
    later = iter([Table.read([files], blank)]) if is_whole else Table.pieces([files], blank)
    unit = "window" if options.window else "row"
    X: Any
    if (table := next(later)).stack is not None and not is_series:
        stack, is_anomaly, unit = _of_stack(table, options), tally.anomalies(table), table.first.unit
        X, known = (stack.subset(np.flatnonzero(chosen)) for chosen in (~is_anomaly, is_anomaly))
        count, groups = len(X), _groups(table, options.group, ~is_anomaly)
        report = [f"Shape of each: {'×'.join(map(str, X.shape[1:]))}"] * (options.method != "defects")
    elif options.method == "defects":
        raise ValueError(f"--method defects takes photographs, but {table.first.path} is a table.")
    else:
        apart = options.label, None if _is_by_file(table.first, options.group) else options.group
        named = {"time": detector.time, "machine": detector.by, "channel": detector.channel} if is_series else {}
        schema = table.learn(blank, choices_of(options, apart)._replace(**named))
        pieces, report = starmap(tally.usable, table.continued(later, schema)), []
        if is_series:
            runs = _runs(table, ~tally.anomalies(table))
            rows, count, groups = runs.for_training(schema), len(runs), None
        elif is_whole:
            _, rows, groups = next(pieces)
            count = len(rows)
        else:
            schema, rows = detector._reservoir.fill(schema, pieces, Group(), files.expected_rows())
            count, groups = rows.seen, options.group and rows.tags
            if len(rows) < count:
                report = [f"Sample: {len(rows):,} rows, of which {rows.is_extra.sum():,} are added for rare kinds"]
        if gaps := [f"{name} ({number:,})" for name, number in tally.gaps.items() if number]:
            report.append(f"Empty cells{' imputed' * schema.accepts.gaps}: {listed(gaps)}")
        X, known = Read(schema, rows), ArrayRows(np.concatenate(tally.known or [[]]))
        report = columns_report(schema) + report
    report += [f"Rows left out: {number:,} {why}" for why, number in tally.left_out.items() if number]
    if groups is not None:
        report.append(f"Groups: {len(set(groups)):,}, by {options.group}")
    more = {"anomalies": known} if options.use_anomalies else {}
    report += [f"Known anomalies learned from: {len(known):,}"] * len(more)
    model = (detector.fit(X) if is_series else detector._fit(X, groups, None, **more)).model_
    several = f" of {len(files.paths):,} files" if files.paths[1:] else ""
    summary = f"Fitted {blank.owner} on {count:,} {unit}s{several} in {time.perf_counter() - start:.2f} s"
    _save(model, options.output, [summary, *report])


class _Tally:
    """Chooses the rows to learn from each piece of a table, and counts the others."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self.left_out: Any = Counter()  # Rows, by the reason.
        self.gaps: Any = Counter()  # Empty cells, by their column.
        self.known: list[Any] = []  # With --use-anomalies: the labelled rows, or the windows that end in one.

    def anomalies(self, table: Table) -> np.ndarray:
        is_anomaly = np.concatenate([read_labels(*part, self._options.label) for part in table.parts]) == 1
        self.left_out["labelled as anomalies"] += is_anomaly.sum() * (not self._options.use_anomalies)
        return is_anomaly

    def usable(self, table: Table, schema: Schema, values: np.ndarray) -> tuple[Schema, Any, Any]:
        """The schema, the rows or with --window the windows, and their groups."""
        window, is_anomaly = self._options.window, self.anomalies(table)
        self.gaps.update({field.name: np.isnan(values[:, at]).sum() for at, field in enumerate(schema.features)})
        is_empty = obstacles_in(values, schema.accepts.gaps, window is not None) > 0
        self.left_out["with empty cells"] += is_empty.sum()
        is_normal, lasts = ~is_anomaly, np.arange(len(values))
        if window is not None:  # A window has its last row's label and group, and must lie in one file.
            for source, batch in table.parts:
                Timeline(source).check(batch)
            values, lasts, files = sliding_windows(values, window), lasts[window - 1 :], table.part_numbers()
            is_empty = sliding_windows(is_empty, window).any((1, 2)) | (files[lasts] != files[: len(lasts)])
            is_normal = sliding_windows(is_normal, window).all((1, 2))
        if self._options.use_anomalies:
            self.known.append(values[is_anomaly[lasts] & ~is_empty])
        rows = ArrayRows(values).subset(kept := np.flatnonzero(is_normal & ~is_empty))
        return schema, rows if window else values[kept], _groups(table, self._options.group, lasts[kept])


def calibrate(options: Namespace) -> None:
    model, rate, report = read_model(options.model), options.false_alarm_rate, []
    if options.data:
        parts, digest, unused = [], 0, 0
        for piece, verdicts in score_files(model, files_of(options), options.device, options.label, with_reasons=False):
            is_used = (is_scored := piece.obstacles == 0) & (piece.labels != 1)
            parts.append(verdicts.scores[is_used])
            digest += piece.rows.subset(np.flatnonzero(is_used[is_scored])).survey().digest
            unused += (~is_used).sum()
        scores, old = np.concatenate(parts), model.calibration.threshold
        model = model.calibrated(scores, rate, digest % 2**64)
        report = [f"Calibrated on {len(scores):,} rows, of which the old threshold flagged {(scores > old).mean():.1%}"]
        if unused:
            report.append(f"Rows left out: {unused:,} that are labelled as anomalies or cannot be scored")
    elif rate is None:
        raise ValueError("Give fresh normal rows as DATA, a new --false-alarm-rate, or both.")
    _save(model if options.data else model.at_rate(rate), options.output, report)


def _save(model: Model, path: str, report: list[str]) -> None:
    model.save(path)
    say(*report, _threshold(model), f"Saved {path}", file=sys.stdout)


def export(options: Namespace) -> None:
    read_model(options.model).to_onnx(options.output, options.dtype)
    print(f"Saved {options.output}")


def info(options: Namespace) -> None:
    if options.model is None:
        print(*(f"{name}: {value}" for name, value in fastsvdd.info().items() if value is not None), sep="\n")
        return
    model = read_model(options.model)
    schema = model.schema
    parameters = (f"{name}={value!r}" for name, value in sorted(model.parameters.items()) if value is not None)
    lines = [f"Detector: {schema.owner}({', '.join(parameters)})"]
    if len(schema.row_shape) == 3:
        lines.append(f"Images: {'of any size' if schema.accepts.any_size else '×'.join(map(str, schema.row_shape))}")
    else:
        lines.append(f"Columns: {', '.join(schema.names) if schema.names else schema.channels}")
    if len(schema.row_shape) == 2:
        lines.append(f"Window: {schema.row_shape[0]} rows")
    lines += [f"Categories of {schema.describe(at)}: {listed(values, 256)}" for at, values in schema.categories.items()]
    if schema.fields:
        marks = [f"{name} {mark!r}" for name in ("separator", "decimal") if (mark := getattr(schema, name))]
        units = [f"{field.name} in {field.unit}" for field in schema.fields if field.unit]
        lines.append(f"Training file: {listed(['a header' if schema.has_header else 'no header', *marks, *units])}")
    say(*lines, _threshold(model), file=sys.stdout)


def _threshold(model: Model) -> str:
    rate = model.calibration.rate
    source = (
        "the method's own boundary"
        if rate is None
        else "for a pager"
        if rate == "auto"
        else f"for {100 * rate:.3g}% false alarms"
    )
    return f"Threshold: {model.calibration.threshold:.6g}, {source}"


def _detector(options: Namespace) -> Any:
    method, for_series = options.method, options.by or options.time or options.channel
    if (options.window is not None or options.group) if method == "series" else for_series:
        raise ValueError("--by, --time and --channel are for --method series. It takes neither --window nor --group.")
    if options.use_anomalies and not (options.label and method in ("fast-svdd", "deep-svdd")):
        raise ValueError("--use-anomalies needs --label COLUMN, and the method fast-svdd or deep-svdd.")
    settings: dict[str, Any] = {"random_state": options.seed, "verbose": None}
    for name in ("false_alarm_rate", "nu", "backbone", "device", "time", "by", "channel"):
        if (value := getattr(options, name)) is not None:
            settings[name] = value[0] if type(value) is list and not value[1:] else value
    for setting in options.set:
        name, _, value = setting.partition("=")
        with suppress(ValueError, SyntaxError):  # A bare word is text.
            value = ast.literal_eval(value)
        settings[name.replace("-", "_")] = value
    if method == "one-class-svm":  # In Python it has scikit-learn's defaults.
        settings = {"false_alarm_rate": DEFAULT_RATE, "standardize": "gamma" not in settings} | settings
    if method == "fast-svdd":  # Its detector's class would import scikit-learn.
        from fastsvdd.methods.fast.method import Settings

    kind: Any = Settings if method == "fast-svdd" else getattr(fastsvdd, METHODS[method])
    known = sorted(field.name for field in fields(kind))
    for name in settings.keys() - known:
        raise ValueError(f"{method} has no parameter {name!r}. It has {listed(known)}.")
    return kind(**({"missing": "impute"} if "missing" in known else {}) | settings)


def _is_by_file(source: Source, group: str | None) -> bool:
    """Unless a column has that name, --group file makes each file a group."""
    return group == "file" and source.find(group) is None


def _groups(table: Table, name: str | None, kept: np.ndarray) -> Any:
    """The name of each kept row's group, if there are groups."""

    def of(source: Source, batch: Batch) -> np.ndarray:
        if _is_by_file(source, name):
            return np.full(len(batch), source.path, object)
        keys, which = keys_in(source.column(batch, source.require(name)))
        return np.array(keys, object)[which]

    return name and np.concatenate([*starmap(of, table.parts)])[kept]


def _of_stack(table: Table, options: Namespace) -> Rows:
    if options.window is not None or options.columns or options.exclude or options.categorical:
        path = table.first.path
        raise ValueError(f"--window, --columns, --exclude and --categorical are for tables, and {path} is not one.")
    stack, any_size = table.stack, options.method == "defects"
    are_photographs = any_size or isinstance(stack, list)
    return ImageRows.for_training(stack, any_size) if are_photographs else read_array(stack)


def _runs(table: Table, is_normal: np.ndarray) -> Table:
    """Each file is a run, and rows that are labelled as anomalies cut it into several."""
    runs = []
    for source, batch in table.parts:
        own, is_normal = np.split(is_normal, [len(batch)])
        runs += [(source, batch[begin:end]) for begin, end in runs_of(own)]
    return Table(runs)
