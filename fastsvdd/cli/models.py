"""``fastsvdd fit``, ``calibrate``, ``export`` and ``info``: the commands that write or describe a model."""

import ast
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

import numpy as np

import fastsvdd
from fastsvdd.cli.arguments import METHODS, say
from fastsvdd.cli.writing import choices_of, columns_report, files_of, require_apart, require_replaceable
from fastsvdd.core.calibration import DEFAULT_RATE
from fastsvdd.core.model import Model
from fastsvdd.data.images import ImageRows, Photographs
from fastsvdd.data.reader import Read, sliding_windows
from fastsvdd.data.rows import ArrayRows, read_array
from fastsvdd.data.schema import Accepts, Schema, listed
from fastsvdd.data.sources import joined_column
from fastsvdd.data.table_reader import keys_in, read_labels
from fastsvdd.data.tables import Table
from fastsvdd.methods.file_scoring import OBSTACLES, FileScorer, Timeline, obstacles_in, whole_windows
from fastsvdd.methods.loading import read_model

_Training = tuple[Any, np.ndarray]  # What `fit` gets, and the position in DATA of each row, or of a window's last.


def fit(options: Namespace) -> None:
    require_apart(options.output, *options.data)
    require_replaceable(options.output, "model")
    detector, start, is_series = _detector(options), time.perf_counter(), options.method == "series"
    if is_series and (options.window is not None or options.group is not None):
        raise ValueError("--method series takes neither --window nor --group. It judges windows of every length.")
    blank = Schema(type(detector).__name__, accepts=Accepts(gaps=detector.missing == "impute", logs=is_series))
    table, report = Table.read([files_of(options)], blank), list[str]()
    anomalous = np.concatenate([read_labels(*part, options.label) == 1 for part in table.parts])
    if table.stack is not None and not is_series:
        X, kept = _of_stack(table, anomalous, options, report)
    else:
        # Unless a column has that name, --group file makes each file a group.
        apart = [options.label, None if options.group == "file" and table.first.find("file") is None else options.group]
        named = {"time": detector.time, "machine": detector.by, "channel": detector.channel} if is_series else {}
        schema = table.learn(blank, choices_of(options, apart)._replace(**named))
        report += columns_report(table, schema)
        X, kept = (_of_logs if is_series else _of_table)(table, schema, anomalous, options, report)
    if anomalous.any():
        report.append(f"Rows left out: {anomalous.sum():,} labelled as anomalies")
    if options.group is None:
        detector.fit(X)
    else:
        detector.fit(X, groups=(groups := _groups(table, options.group)[kept]))
        report.append(f"Groups: {len(np.unique(groups)):,}, by {options.group}")
    detector.save(options.output)
    things = "windows" if options.window else f"{table.first.unit.replace('line', 'row')}s"
    files = f" of {len(table.parts):,} files" if len(table.parts) > 1 else ""
    print(f"Fitted {blank.owner} on {len(kept):,} {things}{files} in {time.perf_counter() - start:.2f} s")
    say(*report, _threshold(detector.model_), f"Saved {options.output}", file=sys.stdout)


def calibrate(options: Namespace) -> None:
    require_apart(options.output, *options.data)
    require_replaceable(options.output, "model")
    model, files = read_model(options.model), files_of(options)
    if options.data:
        parts, digest, total = [], 0, 0
        for path in files.paths():
            scorer = FileScorer(model, files.open(path, model.schema, live=True), options.device, options.label)
            for scored in scorer:
                is_scored = scored.obstacles == 0
                normal = np.flatnonzero(scorer.labels(scored.batch)[is_scored] != 1)
                parts.append(scored.scores[is_scored][normal])
                digest += scored.rows.subset(normal).survey().digest
                total += len(is_scored)
        scores, old = np.concatenate(parts), model.calibration.threshold
        model = model.calibrated(scores, options.false_alarm_rate, digest % 2**64)
        print(f"Calibrated on {len(scores):,} rows, of which the old threshold flagged {(scores > old).mean():.1%}")
        if total > len(scores):
            print(f"Rows left out: {total - len(scores):,} that are labelled as anomalies or cannot be scored")
    elif options.false_alarm_rate is None:
        raise ValueError("Give fresh normal rows as DATA, a new --false-alarm-rate, or both.")
    else:
        model = model.at_rate(options.false_alarm_rate)
    model.save(options.output)
    print(_threshold(model), f"Saved {options.output}", sep="\n")


def export(options: Namespace) -> None:
    require_apart(options.output, options.model)
    require_replaceable(options.output, "graph")
    read_model(options.model).to_onnx(options.output, options.dtype)
    print(f"Saved {options.output}")


def info(options: Namespace) -> None:
    if options.model is None:
        print(*(f"{name}: {value}" for name, value in fastsvdd.info().items() if value is not None), sep="\n")
        return
    model = read_model(options.model)
    schema = model.schema
    parameters = (f"{name}={value!r}" for name, value in model.parameters.items() if value is not None)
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
    detector = getattr(fastsvdd, METHODS[options.method])(random_state=options.seed, verbose=None)
    if options.method != "series" and (options.by or options.time or options.channel):
        raise ValueError("--by, --time and --channel are for --method series.")
    named = ("false_alarm_rate", "nu", "backbone", "device", "time", "by", "channel")
    settings = {name: value for name in named if (value := getattr(options, name)) is not None}
    settings = {name: value[0] if type(value) is list and not value[1:] else value for name, value in settings.items()}
    for setting in options.set:
        name, _, value = setting.partition("=")
        with suppress(ValueError, SyntaxError):  # A bare word is text.
            value = ast.literal_eval(value)
        settings[name.replace("-", "_")] = value
    known = detector.get_params()
    if unknown := sorted(settings.keys() - known.keys()):
        raise ValueError(f"{options.method} has no parameter {unknown[0]!r}. It has {listed(sorted(known))}.")
    defaults: dict[str, Any] = {"missing": "impute"} if "missing" in known else {}
    if options.method == "one-class-svm":  # In Python it has scikit-learn's defaults.
        defaults |= {"false_alarm_rate": DEFAULT_RATE, "standardize": "gamma" not in settings}
    return detector.set_params(**defaults | settings)


def _groups(table: Table, name: str) -> np.ndarray:
    """A number for each row's group."""
    if name == "file" and table.first.find(name) is None:
        return table.part_numbers()
    return keys_in(joined_column([source.column(batch, source.require(name)) for source, batch in table.parts]))[1]


def _of_stack(table: Table, anomalous: np.ndarray, options: Namespace, report: list[str]) -> _Training:
    if options.window is not None or options.columns or options.exclude or options.categorical:
        path = table.first.path
        raise ValueError(f"--window, --columns, --exclude and --categorical are for tables, and {path} is not one.")
    stack, any_size, kept = table.stack, options.method == "defects", np.flatnonzero(~anomalous)
    are_photographs = any_size or isinstance(stack, Photographs)
    rows = ImageRows.for_training(Photographs(stack), any_size) if are_photographs else read_array(stack)
    report += [] if any_size else [f"Shape of each: {'×'.join(map(str, rows.shape[1:]))}"]
    return rows.subset(kept), kept


def _of_logs(table: Table, schema: Schema, anomalous: np.ndarray, options: Namespace, report: list[str]) -> _Training:
    """Each file is a run, and rows that are labelled as anomalies cut it into several."""
    runs = []
    for number, (source, batch) in enumerate(table.parts):
        edges = np.flatnonzero(np.diff(~anomalous[table.part_numbers() == number], prepend=False, append=False))
        runs += [(source, batch[begin:end]) for begin, end in edges.reshape(-1, 2)]
    return Read(schema, Table(runs).for_training(schema)), np.flatnonzero(~anomalous)


def _of_table(table: Table, schema: Schema, anomalous: np.ndarray, options: Namespace, report: list[str]) -> _Training:
    if options.method == "defects":
        raise ValueError(f"--method defects takes photographs, but {table.first.path} is a table.")
    values = np.concatenate([log.values for log in table.for_training(schema)])
    names = [field.name for field in schema.features]
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(f"{table.place(row)}: column {names[column]!r} is infinite.")
    if gaps := [f"{name} ({n:,})" for name, n in zip(names, np.isnan(values).sum(axis=0), strict=True) if n]:
        report.append(f"Empty cells{' imputed' * schema.accepts.gaps}: {listed(gaps)}")
    obstacles = obstacles_in(values, False, schema.accepts.gaps, options.window is not None)
    if obstacles.any():
        report.append(f"Rows left out: {np.count_nonzero(obstacles):,} with {OBSTACLES[obstacles.max()]}")
    spoiled = anomalous | (obstacles > 0)
    if options.window is None:
        return Read(schema, ArrayRows(values[~spoiled] if spoiled.any() else values)), np.flatnonzero(~spoiled)

    for source, batch in table.parts:
        Timeline(source, in_windows=True).read(batch)
    sliding_windows(values, options.window)  # This refuses a length that does not fit.
    windows, lasts = whole_windows(values, spoiled, options.window)
    in_one_file = np.flatnonzero(table.part_numbers()[lasts] == table.part_numbers()[lasts - options.window + 1])
    return Read(schema, windows.subset(in_one_file)), lasts[in_one_file]
