"""``fastsvdd outliers``."""

import re
import shutil
import sys
import textwrap
from argparse import Namespace
from collections import Counter

import numpy as np
import pyarrow as pa

from fastsvdd.cli import say
from fastsvdd.cli.tables import Tables
from fastsvdd.cli.writing import beside, require_apart, table_writer
from fastsvdd.data import cells
from fastsvdd.data.roles import NUMBER, Role
from fastsvdd.data.sources import joined_column, listed
from fastsvdd.methods.outliers.columns import DURATION, Table
from fastsvdd.methods.outliers.find import DEFAULT_RATE, Outliers, outliers_in
from fastsvdd.methods.outliers.reading import convert_columns

_SHOWN = 20  # A terminal gets so many of the flagged rows, unless --top asks for another number.
_RESULTS = ["anomaly_score", "p_value", "reasons"]


def run(options: Namespace) -> None:
    require_apart(options.output, *options.data)
    tables = Tables.read(options)
    if stack := next((source for source, _ in tables.files if source.stack is not None), None):
        raise ValueError(f"{stack.path} holds images or sequences, and outliers takes tables.")
    roles = tables.roles(options)
    named = zip(tables.first.names, _judged_columns(tables, roles), roles, strict=True)
    table = Table.of(*convert_columns(list(named), tables.first.decimal or tables.first.usual_decimal or "."))
    rate = DEFAULT_RATE if options.false_alarm_rate is None else options.false_alarm_rate
    found = outliers_in(table, options.top, rate, options.seed)

    report = tables.report(roles, {})
    if durations := [name for name, role in table.roles.items() if role == DURATION]:
        report.insert(1, f"Durations used: {listed(durations)}")
    if len(broken := np.flatnonzero(np.concatenate([batch.broken for _, batch in tables.files]))):
        report.append(f"Rows with the wrong number of cells: {len(broken):,} (the first is {tables.place(broken[0])})")
    for line in [*report, f"Flagged {found.flagged:,} of {len(tables):,} rows."]:
        say(line)
    if options.output is None:
        _show(tables, found, _SHOWN if options.top is None and sys.stdout.isatty() else len(found))
    else:
        _write(tables, found, options.output)


def _judged_columns(tables: Tables, roles: list[Role]) -> list[pa.Array]:
    """The joined columns. Where the files differ in their decimal marks, all get the first file's."""
    numeric = [at for at, role in enumerate(roles) if role.kind == NUMBER]
    parts = [[tables.column_of(*file, at) for at in numeric] for file in tables.files]
    marks = [source.mark_for(own) for (source, _), own in zip(tables.files, parts, strict=True)]
    columns = list(tables.columns)
    if len(set(marks)) > 1 or len({part.type for own in parts for part in own}) > 1 < len(parts):
        for at, pieces in zip(numeric, zip(*parts, strict=True), strict=True):
            values = (
                cells.read_numbers(piece, mark, roles[at].unit)[0] for piece, mark in zip(pieces, marks, strict=True)
            )
            columns[at] = joined_column([pa.array(each, from_pandas=True) for each in values])
    return columns


def _places(tables: Tables, found: Outliers) -> dict[str, pa.Array]:
    rows = np.array([outlier.row for outlier in found], np.intp)
    places = {"line": pa.array(np.concatenate([batch.lines for _, batch in tables.files])[rows])}
    if len(tables.files) == 1:
        return places
    return {"file": pa.array([source.path for source, _ in tables.files]).take(tables.file_numbers()[rows]), **places}


def _write(tables: Tables, found: Outliers, path: str) -> None:
    places, rows = _places(tables, found), np.array([outlier.row for outlier in found], np.intp)
    own = tables.first.names[: len(tables.first.header)]
    results = [
        pa.array([outlier.score for outlier in found], pa.float64()),
        pa.array([outlier.p_value for outlier in found], pa.float64()),
        pa.array([str(outlier.reasons) for outlier in found], pa.large_string()),
    ]
    with table_writer(path, [*places, *beside(own, [*places, *_RESULTS]), *_RESULTS]) as write:
        write([*places.values(), *(column.take(rows) for column in tables.columns[: len(own)]), *results], ())


def _show(tables: Tables, found: Outliers, most: int) -> None:
    if not found:
        return
    shown = Outliers(found[:most])
    columns = {name: list(map(str, column.to_pylist())) for name, column in _places(tables, shown).items()}
    columns["anomaly_score"] = [f"{outlier.score:.1f}" for outlier in shown]
    columns["p_value"] = [f"{outlier.p_value:.2g}" for outlier in shown]
    widths = [max(len(name), *map(len, texts)) for name, texts in columns.items()]
    leads = ["  ".join(map(str.rjust, row, widths)) + "  " for row in [columns, *zip(*columns.values(), strict=True)]]
    room = max(30, shutil.get_terminal_size().columns - len(leads[0])) if sys.stdout.isatty() else sys.maxsize
    print(leads[0] + "reasons")
    for lead, outlier in zip(leads[1:], shown, strict=True):
        # A cell's control characters must not reach the terminal.
        reasons = [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(reason)) for reason in outlier.reasons]
        lines = ["; ".join(reasons)]
        if len(lines[0]) > room:
            lines = [line for reason in reasons for line in textwrap.wrap(reason, room, max_lines=2)]
        print(lead + f"\n{' ' * len(lead)}".join(lines))
    sys.stdout.flush()
    if len(found) > most:
        kinds = Counter(str(outlier.reasons[0].column) for outlier in found).most_common()
        say(f"First reasons of all {len(found):,}: {listed([f'{name} ({count:,})' for name, count in kinds], 8)}")
        say("--top N lists more of them, and -o FILE.csv writes them all with their whole rows.")
