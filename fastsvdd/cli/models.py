"""``fastsvdd fit``, ``calibrate``, ``export`` and ``info``: the commands that write or describe a model."""

import ast
import sys
import time
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np

import fastsvdd
from fastsvdd.cli.arguments import METHODS, say
from fastsvdd.cli.writing import choices_of, columns_report, files_of
from fastsvdd.core.calibration import DEFAULT_RATE
from fastsvdd.core.model import Model
from fastsvdd.data.images import ImageRows, Photographs
from fastsvdd.data.reader import Read, sliding_windows
from fastsvdd.data.rows import ArrayRows, Rows, read_array
from fastsvdd.data.schema import Accepts, Schema, listed
from fastsvdd.data.sources import joined_column
from fastsvdd.data.table_reader import keys_in, read_labels
from fastsvdd.data.tables import Table
from fastsvdd.methods.file_scoring import FileScorer, Timeline, obstacles_in, whole_windows
from fastsvdd.methods.loading import read_model
from fastsvdd.runtime.distributed import Group


def fit(options: Namespace) -> None:
    detector, start, is_series = _detector(options), time.perf_counter(), options.method == "series"
    if is_series and (options.window is not None or options.group is not None):
        raise ValueError("--method series takes neither --window nor --group. It judges windows of every length.")
    if options.use_anomalies and not (options.label and options.method in ("fast-svdd", "deep-svdd")):
        raise ValueError("--use-anomalies needs --label COLUMN, and the method fast-svdd or deep-svdd.")
    blank = Schema(detector._owner, accepts=Accepts(gaps=detector.missing == "impute", logs=is_series))
    files, tally, groups = files_of(options), _Tally(options), None
    is_whole = is_series or options.window is not None
    table = Table.read([files], blank) if is_whole else next(later := Table.pieces([files], blank))
    things = "windows" if options.window else f"{table.first.unit.replace('line', 'row')}s"
    rows: Any
    X: Any
    if table.stack is not None and not is_series:
        kept, stack = np.flatnonzero(is_normal := tally.normal(table)), _of_stack(table, options)
        X = rows = stack.subset(kept)
        known = stack.subset(np.flatnonzero(~is_normal))
        groups, count = _groups(table, options.group, kept), len(kept)
        report = [] if options.method == "defects" else [f"Shape of each: {'×'.join(map(str, rows.shape[1:]))}"]
    elif options.method == "defects":
        raise ValueError(f"--method defects takes photographs, but {table.first.path} is a table.")
    else:
        # Unless a column has that name, --group file makes each file a group.
        apart = [options.label, None if options.group == "file" and table.first.find("file") is None else options.group]
        named = {"time": detector.time, "machine": detector.by, "channel": detector.channel} if is_series else {}
        schema = table.learn(blank, choices_of(options, apart)._replace(**named))
        pieces = (tally.usable(*piece) for piece in table.continued(() if is_whole else later, schema))
        if is_series:
            rows, count = _runs(table, kept := tally.normal(table)).for_training(schema), kept.sum()
        elif is_whole:
            _, rows, groups = next(pieces)
            count = len(rows)
        else:
            schema, rows = detector._reservoir.fill(schema, pieces, Group(), files.expected_rows())
            groups, count = options.group and rows.tags, rows.seen
        X, known, report = Read(schema, rows), ArrayRows(np.concatenate(tally.known or [[]])), columns_report(schema)
        if gaps := [f"{name} ({number:,})" for name, number in tally.gaps.items() if number]:
            report.append(f"Empty cells{' imputed' * schema.accepts.gaps}: {listed(gaps)}")
    report += [f"Rows left out: {number:,} {why}" for why, number in tally.left_out.items() if number]
    if not is_series and len(rows) < count:
        report.append(f"Sample: {len(rows):,} rows, of which {rows.is_extra.sum():,} are added for rare kinds")
    if groups is not None:
        report.append(f"Groups: {len(set(groups)):,}, by {options.group}")
    more = {"anomalies": known} if options.use_anomalies else {}
    report += [f"Known anomalies learned from: {len(known):,}"] * len(more)
    (detector.fit(X) if is_series else detector._fit(X, groups, None, **more)).model_.save(options.output)
    several = f" of {len(files.paths):,} files" if files.paths[1:] else ""
    print(f"Fitted {blank.owner} on {count:,} {things}{several} in {time.perf_counter() - start:.2f} s")
    say(*report, _threshold(detector.model_), f"Saved {options.output}", file=sys.stdout)


class _Tally:
    """Chooses the rows to learn from each piece of a table, and counts the others."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self.left_out: Any = Counter()  # Rows, by the reason.
        self.gaps: Any = Counter()  # Empty cells, by their column.
        self.known: list[Any] = []  # With --use-anomalies: the labelled rows, or the windows that end in one.

    def normal(self, table: Table) -> np.ndarray:
        is_normal = np.concatenate([read_labels(*part, self._options.label) != 1 for part in table.parts])
        self.left_out["labelled as anomalies"] += np.count_nonzero(~is_normal) * (not self._options.use_anomalies)
        return is_normal

    def usable(self, table: Table, schema: Schema, values: np.ndarray) -> tuple[Schema, Any, Any]:
        """The schema, the rows or with --window the windows, and their groups."""
        names, window = [field.name for field in schema.features], self._options.window
        self.gaps.update(dict(zip(names, np.isnan(values).sum(axis=0), strict=True)))
        is_empty = obstacles_in(values, False, schema.accepts.gaps, window is not None) > 0
        self.left_out["with empty cells"] += is_empty.sum()
        kept = self.normal(table) & ~is_empty
        if self._options.use_anomalies and window is None:
            self.known.append(values[~kept & ~is_empty])
        elif self._options.use_anomalies:
            windows, lasts = _windows(table, values, is_empty, window)
            self.known.append(windows.host(np.flatnonzero(~kept[lasts])))
        rows, kept = (values[kept], kept) if window is None else _windows(table, values, ~kept, window)
        return schema, rows, _groups(table, self._options.group, kept)


def calibrate(options: Namespace) -> None:
    model, files = read_model(options.model), files_of(options)
    if options.data:
        parts, digest, total = [], 0, 0
        for path in files.paths:
            scorer = FileScorer(model, files.open(path, model.schema, live=True), options.device, options.label)
            for scored in scorer.scored(with_reasons=False):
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
    if options.method == "fast-svdd":
        from fastsvdd.methods.fast.method import Settings

    kind: Any = Settings if options.method == "fast-svdd" else getattr(fastsvdd, METHODS[options.method])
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
    known = {field.name for field in fields(kind)}
    if unknown := sorted(settings.keys() - known):
        raise ValueError(f"{options.method} has no parameter {unknown[0]!r}. It has {listed(sorted(known))}.")
    defaults: dict[str, Any] = {"missing": "impute"} if "missing" in known else {}
    if options.method == "one-class-svm":  # In Python it has scikit-learn's defaults.
        defaults |= {"false_alarm_rate": DEFAULT_RATE, "standardize": "gamma" not in settings}
    return kind(**{"random_state": options.seed, "verbose": None} | defaults | settings)


def _groups(table: Table, name: str | None, kept: np.ndarray) -> np.ndarray | None:
    """The name of each kept row's group."""
    if name is None:
        return None
    if name == "file" and table.first.find(name) is None:
        keys, which = [source.path for source, _ in table.parts], table.part_numbers()
    else:
        keys, which = keys_in(
            joined_column([source.column(batch, source.require(name)) for source, batch in table.parts])
        )
    return np.array(keys, object)[which[kept]]


def _of_stack(table: Table, options: Namespace) -> Rows:
    if options.window is not None or options.columns or options.exclude or options.categorical:
        path = table.first.path
        raise ValueError(f"--window, --columns, --exclude and --categorical are for tables, and {path} is not one.")
    stack, any_size = table.stack, options.method == "defects"
    are_photographs = any_size or isinstance(stack, Photographs)
    return ImageRows.for_training(Photographs(stack), any_size) if are_photographs else read_array(stack)


def _runs(table: Table, is_normal: np.ndarray) -> Table:
    """Each file is a run, and rows that are labelled as anomalies cut it into several."""
    runs = []
    for number, (source, batch) in enumerate(table.parts):
        edges = np.flatnonzero(np.diff(is_normal[table.part_numbers() == number], prepend=False, append=False))
        runs += [(source, batch[begin:end]) for begin, end in edges.reshape(-1, 2)]
    return Table(runs)


def _windows(table: Table, values: np.ndarray, spoiled: np.ndarray, length: int) -> tuple[Rows, np.ndarray]:
    """The windows that lie in one file and hold no spoiled row, and the position of each one's last row."""
    for source, batch in table.parts:
        Timeline(source, in_windows=True).read(batch)
    sliding_windows(values, length)  # This refuses a length that does not fit.
    windows, lasts = whole_windows(values, spoiled, length)
    in_one_file = np.flatnonzero(table.part_numbers()[lasts] == table.part_numbers()[lasts - length + 1])
    return windows.subset(in_one_file), lasts[in_one_file]
