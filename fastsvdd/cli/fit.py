"""``fastsvdd fit``."""

import ast
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import fastsvdd
from fastsvdd.cli import METHODS
from fastsvdd.cli.features import distinct_keys, read_labels
from fastsvdd.cli.info import describe_threshold
from fastsvdd.cli.judging import OBSTACLES, obstacles_in, windows_without
from fastsvdd.cli.tables import Tables
from fastsvdd.cli.timeline import Timeline
from fastsvdd.cli.writing import require_apart
from fastsvdd.core.calibration import DEFAULT_RATE
from fastsvdd.core.detector import Detector
from fastsvdd.data.images import ImageRows, Photographs
from fastsvdd.data.rows import ArrayRows, Rows, read_array
from fastsvdd.data.schema import Accepts, NamedRows, Schema
from fastsvdd.data.sources import listed
from fastsvdd.data.windows import sliding_windows
from fastsvdd.runtime.distributed import Group


class _Lesson(NamedTuple):
    """What the detector learns from."""

    rows: Any  # Rows, or a table for each run of a series.
    kept: np.ndarray  # The position in DATA of each of the rows, or of each window's last row.
    report: list[str]
    notes: dict[str, Any]


def run(options: Namespace) -> None:
    require_apart(options.output, *options.data)
    detector, start = _detector(options), time.perf_counter()
    tables = Tables.read(options)
    anomalous = np.zeros(len(tables), bool)
    if options.label is not None:
        anomalous = np.concatenate([read_labels(*file, file[0].require(options.label)) == 1 for file in tables.files])
    is_table = all(source.stack is None for source, _ in tables.files)
    lesson, groups = _lesson(tables, is_table, anomalous, detector, options), None
    report = lesson.report
    if anomalous.any():
        report.append(f"Rows left out: {anomalous.sum():,} labelled as anomalies")
    if options.group is not None:
        groups = _groups(tables, options.group)[lesson.kept]
        report.append(f"Groups: {len(np.unique(groups)):,}, by {options.group}")

    if options.method == "series":
        detector.fit(lesson.rows)
    else:
        detector.fit(lesson.rows, groups=groups)
    model = replace(detector.model_, notes=detector.model_.notes | lesson.notes)
    model.save(options.output)
    things = "windows" if options.window else f"{tables.first.unit.replace('line', 'row')}s"
    files = f" of {len(tables.files):,} files" if len(tables.files) > 1 else ""
    seconds = time.perf_counter() - start
    print(f"Fitted {type(detector).__name__} on {len(lesson.kept):,} {things}{files} in {seconds:.2f} s")
    print(*report, describe_threshold(model), f"Saved {options.output}", sep="\n")


def _lesson(tables: Tables, is_table: bool, anomalous: np.ndarray, detector: Detector, options: Namespace) -> _Lesson:
    if options.method == "series":
        from fastsvdd.cli.series import training_runs

        runs, report, layout = training_runs(tables, anomalous, detector, options)
        return _Lesson(runs, np.flatnonzero(~anomalous), report, {"layout": asdict(layout)})
    if options.by is not None or options.time is not None:
        raise ValueError("--by and --time are for --method series.")
    if is_table and options.method == "defects":
        raise ValueError(f"--method defects takes photographs, but {tables.first.path} is a table.")
    return _of_tables(tables, anomalous, detector, options) if is_table else _of_stack(tables, anomalous, options)


def _detector(options: Namespace) -> Detector:
    model: Detector = getattr(fastsvdd, METHODS[options.method])(random_state=options.seed, verbose=None)
    usual_rate = model.false_alarm_rate if options.method == "series" else DEFAULT_RATE
    model.false_alarm_rate = usual_rate if options.false_alarm_rate is None else options.false_alarm_rate
    settings = {name: value for name in ("nu", "backbone", "device") if (value := getattr(options, name)) is not None}
    for setting in options.set:
        name, _, value = setting.partition("=")
        with suppress(ValueError, SyntaxError):  # A bare word is text.
            value = ast.literal_eval(value)
        settings[name.replace("-", "_")] = value
    known = model.get_params()
    if unknown := sorted(settings.keys() - known.keys()):
        raise ValueError(f"{options.method} has no parameter {unknown[0]!r}. It has {listed(sorted(known))}.")
    # In Python, OneClassSVM takes its columns unscaled, as scikit-learn's does.
    scaling = {"standardize": True} if options.method == "one-class-svm" and "gamma" not in settings else {}
    return model.set_params(**({"missing": "impute"} if "missing" in known else {}) | scaling | settings)


def _groups(tables: Tables, name: str) -> np.ndarray:
    """A number for each row's group. Unless a column has that name, "file" makes each file a group."""
    if name == "file" and tables.first.find(name) is None:
        return tables.file_numbers()
    for source, _ in tables.files:
        source.require(name)
    keys, indices = distinct_keys(tables.columns[tables.first.require(name)])
    return np.unique(keys, return_inverse=True)[1][indices]


def _of_stack(tables: Tables, anomalous: np.ndarray, options: Namespace) -> _Lesson:
    source = next(source for source, _ in tables.files if source.stack is not None)
    stacks, any_size = [each.stack for each, _ in tables.files], options.method == "defects"
    are_files = all(isinstance(stack, Photographs) for stack in stacks)
    if len(stacks) > 1 and not are_files:
        raise ValueError(f"{source.path} holds images or sequences, so it must be the only DATA.")
    if options.window is not None or options.columns or options.exclude or options.categorical:
        raise ValueError(
            f"--window, --columns, --exclude and --categorical are for tables, and {source.path} is not one."
        )
    kept = np.flatnonzero(~anomalous)
    if are_files or any_size:
        images = [path for stack in stacks for path in stack.items] if are_files else source.stack
        rows: Rows = ImageRows.for_training(Photographs(images), any_size).subset(kept)
    else:
        rows = read_array(source.stack).subset(kept)
    return _Lesson(rows, kept, [] if any_size else [f"Shape of each: {'×'.join(map(str, rows.shape[1:]))}"], {})


def _of_tables(tables: Tables, anomalous: np.ndarray, detector: Detector, options: Namespace) -> _Lesson:
    group = options.group if options.group and tables.first.find(options.group) is not None else None
    roles = tables.roles(options, [options.label, group])
    parts, layout = tables.features(roles)
    table, imputes = pa.concat_tables(parts).unify_dictionaries(), detector.missing == "impute"
    schema, rows = Schema.learn(type(detector).__name__, table, Accepts(gaps=imputes), Group())
    names, values = table.column_names, rows.host()
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(f"{tables.place(row)}: column {names[column]!r} is infinite.")

    report = tables.report(
        roles,
        {
            names[at]: f"{len(labels):,} categories" if labels[1:] else "constant"
            for at, labels in schema.categories.items()
        },
    )
    if gaps := [f"{name} ({n:,})" for name, n in zip(names, np.isnan(values).sum(axis=0), strict=True) if n]:
        report.append(f"Empty cells{' imputed' * imputes}: {listed(gaps)}")
    # In a window, an empty row is only a gap.
    obstacles = obstacles_in(values, np.zeros(len(values), bool), imputes) * (not options.window or not imputes)
    if obstacles.any():
        report.append(f"Rows left out: {np.count_nonzero(obstacles):,} with {OBSTACLES[obstacles.max()]}")
    spoiled = anomalous | (obstacles > 0)

    if options.window is None:
        kept = np.flatnonzero(~spoiled)
        rows = ArrayRows(values[kept] if spoiled.any() else values)
    else:
        for source, batch in tables.files:
            Timeline(source, batch, in_windows=True).read(batch)
        windows, files = ArrayRows(np.asarray(sliding_windows(values, options.window))), tables.file_numbers()
        whole = windows_without(spoiled, options.window) & (files[: len(windows)] == files[options.window - 1 :])
        rows, kept = windows.subset(np.flatnonzero(whole)), np.flatnonzero(whole) + options.window - 1
    if layout.header or schema.categories:  # Otherwise the model takes plain arrays, as one from Python would.
        rows = NamedRows(rows, names, schema.categories)
    return _Lesson(rows, kept, report, {"layout": asdict(layout)})
