"""``fastsvdd outliers``."""

import re
import shutil
import sys
import textwrap
from argparse import Namespace
from collections import Counter

import numpy as np
import pyarrow as pa

from fastsvdd.cli.arguments import say
from fastsvdd.cli.writing import beside, choices_of, columns_report, files_of, require_apart, table_writer
from fastsvdd.data.schema import listed
from fastsvdd.data.tables import Table
from fastsvdd.methods.outliers import columns as judged
from fastsvdd.methods.outliers.find import BLANK, DEFAULT_RATE, Outliers, outliers_in

_SHOWN = 20  # A terminal gets so many of the flagged rows, unless --top asks for another number.
_RESULTS = ["anomaly_score", "p_value", "reasons"]


def outliers(options: Namespace) -> None:
    require_apart(options.output, *options.data)
    table = Table.read([files_of(options)], BLANK)
    schema = table.learn(BLANK, choices_of(options))
    rate = DEFAULT_RATE if options.false_alarm_rate is None else options.false_alarm_rate
    found = outliers_in(judged.Table.of(*table.judged_columns(schema)), options.top, rate, options.seed)

    report = columns_report(table, schema)
    if durations := [name for name, role in found.roles.items() if role == judged.DURATION]:
        report.insert(1, f"Durations used: {listed(durations)}")
    if len(broken := np.flatnonzero(np.concatenate([batch.broken for _, batch in table.parts]))):
        report.append(f"Rows with the wrong number of cells: {len(broken):,} (the first is {table.place(broken[0])})")
    for line in [*report, f"Flagged {found.flagged:,} of {len(table):,} rows."]:
        say(line)
    if options.output is None:
        _show(table, found, _SHOWN if options.top is None and sys.stdout.isatty() else len(found))
    else:
        _write(table, found, options.output)


def _places(table: Table, found: Outliers) -> dict[str, pa.Array]:
    rows = np.array([outlier.row for outlier in found], np.intp)
    files = pa.array([source.path for source, _ in table.parts]).take(table.part_numbers()[rows])
    return ({"file": files} if len(table.parts) > 1 else {}) | {"line": pa.array(table.lines()[rows])}


def _write(table: Table, found: Outliers, path: str) -> None:
    places, rows = _places(table, found), np.array([outlier.row for outlier in found], np.intp)
    own = table.first.own_names
    results = [
        pa.array([outlier.score for outlier in found], pa.float64()),
        pa.array([outlier.p_value for outlier in found], pa.float64()),
        pa.array([str(outlier.reasons) for outlier in found], pa.large_string()),
    ]
    with table_writer(path, [*places, *beside(own, [*places, *_RESULTS]), *_RESULTS]) as write:
        write([*places.values(), *(column.take(rows) for column in table.columns[: len(own)]), *results], ())


def _show(table: Table, found: Outliers, most: int) -> None:
    if not found:
        return
    shown = Outliers(found[:most])
    columns = {name: list(map(str, column.to_pylist())) for name, column in _places(table, shown).items()}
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
