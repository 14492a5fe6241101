"""``fastsvdd outliers``."""

import shutil
import sys
import textwrap
from argparse import Namespace
from collections import Counter

import numpy as np
import pyarrow as pa

from fastsvdd.cli.arguments import plain, say
from fastsvdd.cli.writing import (
    beside,
    choices_of,
    columns_report,
    files_of,
    table_writer,
)
from fastsvdd.data.schema import NUMBER, TIME, listed
from fastsvdd.data.tables import Table
from fastsvdd.methods.outliers import columns as judged
from fastsvdd.methods.outliers.find import BLANK, DEFAULT_RATE, Outliers, outliers_in

_SHOWN = 20  # A terminal gets so many of the flagged rows, unless --top asks for another number.
_RESULTS = ["anomaly_score", "p_value", "reasons"]


def outliers(options: Namespace) -> None:
    table, schema, read, roles = Table.read([files_of(options)], BLANK).judged(BLANK, choices_of(options))
    rate = DEFAULT_RATE if options.false_alarm_rate is None else options.false_alarm_rate
    found = outliers_in(columns := judged.Table(read, roles), options.top, rate, options.seed)

    # No detector uses dates, so the schema alone would report them as left out.
    dates = {column.name for column in columns.columns if column.role == TIME}
    fields = (field._replace(role=NUMBER) if field.name in dates else field for field in schema.fields)
    report = columns_report(schema.with_fields(fields))
    if durations := [name for name, role in found.roles.items() if role == judged.DURATION]:
        report.insert(1, f"Durations used: {listed(durations)}")
    if len(broken := table.broken_rows()):
        report.append(f"Rows with the wrong number of cells: {len(broken):,} (the first is {table.place(broken[0])})")
    say(*report, f"Flagged {found.flagged:,} of {len(table):,} rows.")

    rows = np.array([outlier.row for outlier in found], np.intp)
    files = pa.array([source.path for source, _ in table.parts]).take(table.part_numbers()[rows])
    places = ({"file": files} if len(table.parts) > 1 else {}) | {"line": pa.array(table.lines()[rows])}
    if options.output is not None:
        own = table.first.own_names
        with table_writer(options.output, [*places, *beside(own, [*places, *_RESULTS]), *_RESULTS]) as write:
            write([*places.values(), *(column.take(rows) for column in table.columns[: len(own)]), *_results(found)])
    elif found:
        _show(places, found, _SHOWN if options.top is None and sys.stdout.isatty() else len(found))


def _results(found: Outliers) -> list[pa.Array]:
    return [
        pa.array([outlier.score for outlier in found], pa.float64()),
        pa.array([outlier.p_value for outlier in found], pa.float64()),
        pa.array([str(outlier.reasons) for outlier in found], pa.large_string()),
    ]


def _show(places: dict[str, pa.Array], found: Outliers, most: int) -> None:
    """Prints the first ``most`` as a table. On a terminal, reasons that are too long for one line get their own."""
    lines = [[*places, *_RESULTS[:2]]] + [
        [*(plain(str(column[at])) for column in places.values()), f"{outlier.score:.1f}", f"{outlier.p_value:.2g}"]
        for at, outlier in enumerate(found[:most])
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    leads = ["  ".join(map(str.rjust, line, widths)) + "  " for line in lines]
    room = max(30, shutil.get_terminal_size().columns - len(leads[0])) if sys.stdout.isatty() else sys.maxsize
    print(leads[0] + "reasons")
    for lead, outlier in zip(leads[1:], found, strict=False):
        texts = [plain(str(outlier.reasons))]
        if len(texts[0]) > room:
            texts = [
                text for reason in outlier.reasons for text in textwrap.wrap(plain(str(reason)), room, max_lines=2)
            ]
        print(lead + f"\n{' ' * len(lead)}".join(texts), flush=True)
    if len(found) > most:
        kinds = Counter(str(outlier.reasons[0].column) for outlier in found if outlier.reasons).most_common()
        say(f"First reasons of all {len(found):,}: {listed([f'{name} ({count:,})' for name, count in kinds], 8)}")
        say("--top N lists more of them, and -o FILE.csv writes them all with their whole rows.")
