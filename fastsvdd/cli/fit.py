"""``fastsvdd fit``."""

import ast
import time
from argparse import Namespace
from contextlib import suppress

import numpy as np

import fastsvdd
from fastsvdd.cli import METHODS
from fastsvdd.cli.features import Features, categories_in, read_labels
from fastsvdd.cli.info import describe_threshold
from fastsvdd.cli.judging import OBSTACLES, obstacles_in, windows_without
from fastsvdd.cli.reading.cells import is_text
from fastsvdd.cli.reading.formats import read_source
from fastsvdd.cli.reading.source import Batch, Source, listed, name_key
from fastsvdd.cli.roles import CATEGORY, NUMBER, Choices, roles_of
from fastsvdd.cli.timeline import Timeline
from fastsvdd.cli.writing import require_apart
from fastsvdd.detector import Detector
from fastsvdd.inputs.arrays import read_array
from fastsvdd.inputs.categories import Labels
from fastsvdd.inputs.rows import ArrayRows, Rows
from fastsvdd.inputs.schema import NamedRows
from fastsvdd.inputs.windows import sliding_windows
from fastsvdd.preparation.encoding import MOST_INDICATORS as MOST_CATEGORIES
from fastsvdd.thresholds.calibration import DEFAULT_RATE

_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


def run(options: Namespace) -> None:
    require_apart(options.output, options.data)
    model, start = _detector(options), time.perf_counter()
    source = read_source(options)
    batch = Batch.joined(list(source.batches))
    label = None if options.label is None else source.require(options.label)
    anomalous = np.zeros(len(batch), bool) if label is None else read_labels(source, batch, label) == 1
    if source.stack is None:
        rows, report = _table_rows(source, batch, anomalous, model, options)
    elif options.window is not None or options.columns or options.exclude or options.categorical:
        raise ValueError(
            f"--window, --columns, --exclude and --categorical are for tables, and {source.path} is not one."
        )
    else:
        rows = read_array(source.stack).subset(np.flatnonzero(~anomalous))
        report = [f"Shape of each: {'×'.join(map(str, rows.shape[1:]))}"]
    if anomalous.any():
        report.append(f"Rows left out: {anomalous.sum():,} labelled as anomalies")
    model.fit(rows).save(options.output)
    things = "windows" if options.window else f"{source.unit.replace('line', 'row')}s"
    print(f"Fitted {type(model).__name__} on {len(rows):,} {things} in {time.perf_counter() - start:.2f} s")
    print(*report, describe_threshold(model), f"Saved {options.output}", sep="\n")


def _detector(options: Namespace) -> Detector:
    rate = DEFAULT_RATE if options.false_alarm_rate is None else options.false_alarm_rate
    model: Detector = getattr(fastsvdd, METHODS[options.method])(
        false_alarm_rate=rate, random_state=options.seed, verbose=None
    )
    settings = {name: value for name in ("nu", "backbone", "device") if (value := getattr(options, name)) is not None}
    for setting in options.set:
        name, _, value = setting.partition("=")
        with suppress(ValueError, SyntaxError):  # A bare word is text.
            value = ast.literal_eval(value)
        settings[name.replace("-", "_")] = value
    known = model.get_params()
    if unknown := sorted(settings.keys() - known.keys()):
        raise ValueError(f"{options.method} has no parameter {unknown[0]!r}. It has {listed(sorted(known))}.")
    model.set_params(
        **{"missing": "impute"} | ({"standardize": True} if options.method == "one-class-svm" else {}) | settings
    )
    return model


def _positions(source: Source, given: list[str]) -> set[int]:
    """An argument is a name, or several with commas between."""
    return {
        source.require(name) for each in given for name in (each.split(",") if source.find(each) is None else [each])
    }


def _table_rows(
    source: Source, batch: Batch, anomalous: np.ndarray, model: Detector, options: Namespace
) -> tuple[Rows, list[str]]:
    _require_only_data(source, batch)
    excluded = [*options.exclude, *filter(None, [options.label])]
    choices = Choices(*(_positions(source, names) for names in (options.columns, excluded, options.categorical)))
    roles = roles_of(source, batch, choices)
    features = _features(source, batch, roles)
    values, names = features.matrix(batch), features.names
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(f"{source.place(batch.lines[row])}: column {names[column]!r} is infinite.")

    shown = [
        f"{name} ({len(features.categories[at])} categories)" if at in features.categories else name
        for at, name in enumerate(names)
    ]
    report = [f"Columns used: {listed(shown)}"]
    if unused := [
        f"{name} ({role})" for name, role in zip(source.names, roles, strict=True) if role not in (NUMBER, CATEGORY)
    ]:
        report.append(f"Columns left out: {listed(unused)}")
    if gaps := [
        f"{name} ({count:,})" for name, count in zip(names, np.isnan(values).sum(axis=0), strict=True) if count
    ]:
        report.append(f"Empty cells{' imputed' * (model.missing == 'impute')}: {listed(gaps)}")

    obstacles = obstacles_in(values, batch.broken, (model.missing == "impute")) * (
        not options.window or model.missing != "impute"
    )
    if obstacles.any():
        report.append(f"Rows left out: {np.count_nonzero(obstacles):,} with {OBSTACLES[obstacles.max()]}")
    spoiled = anomalous | (obstacles > 0)
    if options.window is None:
        rows: Rows = ArrayRows(np.ascontiguousarray(values[~spoiled]))
    else:
        Timeline(source, batch, features.positions, must_rise=True).read(batch)
        windows = ArrayRows(np.asarray(sliding_windows(np.ascontiguousarray(values), options.window)))
        rows = windows.subset(np.flatnonzero(windows_without(spoiled, options.window)))
    return NamedRows(rows, names, features.categories), report


def _require_only_data(source: Source, batch: Batch) -> None:
    if batch.broken.any():
        raise ValueError(
            f"{source.place(batch.lines[batch.broken.argmax()])} has another number of cells than the rest."
        )
    for column in filter(is_text, batch.columns):
        last = column[-1].as_py() or ""
        if name_key(last).rstrip(":") in _SUMMARIES and column.index(last).as_py() == len(batch) - 1:
            raise ValueError(f"{source.place(batch.lines[-1])} is a summary ({last!r}), and not data. Remove it.")


def _features(source: Source, batch: Batch, roles: list[str]) -> Features:
    positions, names = [at for at, role in enumerate(roles) if role in (NUMBER, CATEGORY)], source.names
    if not positions:
        reasons = [f"{name} ({role})" for name, role in zip(names, roles, strict=True)]
        raise ValueError(f"{source.path} has no column to learn from: {listed(reasons)}.")
    if len({names[at] for at in positions}) < len(positions):
        for at in positions:
            source.require(names[at])  # Which names the repeated one.
    categories = {
        at: Labels(categories_in(batch.columns[position]))
        for at, position in enumerate(positions)
        if roles[position] == CATEGORY
    }
    for at, labels in categories.items():
        if len(labels) > MOST_CATEGORIES:
            raise ValueError(
                f"Column {names[positions[at]]!r} has {len(labels)} values, and a category at most {MOST_CATEGORIES}."
            )
    return Features(source, positions, categories)
