"""What the commands share: their files, their report on the columns, and writing CSV, Parquet and figures."""

import gzip
import re
import sys
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.cli.arguments import CONTROL_CODES
from fastsvdd.data.cells import NUMBER_LIKE, as_text, is_numeric, matches
from fastsvdd.data.delimited import LONGEST_LINE
from fastsvdd.data.formats import Files
from fastsvdd.data.images import visible_files
from fastsvdd.data.roles import RESULTS
from fastsvdd.data.schema import Field, Schema, listed
from fastsvdd.data.tables import Choices
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import require

Write = Callable[[list[pa.Array]], None]

_TEXT = pa.large_string()
_KINDS = {"fit": "model", "calibrate": "model", "export": "graph"}  # Any other command writes a table of results.
_UNWRITTEN = (".xlsx", ".xls", ".ods", ".npy", ".npz", ".json", ".jsonl", ".zip", ".bz2", ".xz", ".zst")
# What an earlier output of each kind holds. A header that someone has added to is theirs. Parquet has a few bytes
# between its columns' names.
_SIGNATURES = {
    "model": rb'"format": ?"fastsvdd"',
    "table of results": (
        rb"(anomaly_score.p_value.(is_anomaly.top_reason.reason|reasons)|kind.series.start.*(raised|line))\r?\n"
        rb"|(?s:^(?=.*PAR1$).*(anomaly_score.{1,40}p_value|kind.{1,40}series.{1,40}start))"
    ),
    "graph": rb"(?s)^.{4}pytorch",
    "plot": rb"[Mm]atplotlib",
    "map": rb"Software\0fastsvdd",
}


def require_safe_outputs(options: Namespace) -> None:
    """It is asked before any work. A model is never DATA, and ``calibrate`` may replace the one that it reads."""
    given = vars(options).get
    inputs = ["/dev/stdin" if name == "-" else name for name in (*given("data", ()), given("model")) if name]
    for path, kind in (given("output"), _KINDS.get(options.command, "table of results")), (given("plot"), "plot"):
        if path in (None, "-"):
            continue
        if (target := Path(path)).is_dir() or not target.parent.is_dir() or given("output") == given("plot"):
            raise ValueError(f"Cannot write {path}: it is a folder or another output, or its folder does not exist.")
        read = (file for name in inputs for file in visible_files(Path(name)))
        if kind != "model" and target.is_file() and any(map(target.samefile, filter(Path.exists, read))):
            raise ValueError(f"This would replace {path}. Choose a name that no input and no input folder has.")
        if not is_replaceable(target, kind):
            raise ValueError(f"A {kind} would replace {path}, which is not one. Choose another name, or delete it.")


def is_replaceable(path: Path, kind: str) -> bool:
    """Whether no file is there, or an empty one, or an earlier output of this kind."""
    if not path.is_file() or not path.stat().st_size:
        return True
    with pa.memory_map(str(path)) as file:
        data = file.read_buffer()
        if data[:2] == b"\x1f\x8b":  # The start of a gzip file is enough.
            data = zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(data, LONGEST_LINE)
        return any(re.search(_SIGNATURES[kind], end) for end in (data[:LONGEST_LINE], data[-LONGEST_LINE:]))


def beside(names: list[str], added: list[str]) -> list[str]:
    """The names of the input's columns, with a prefix for those that the command's own columns have."""

    def renamed(name: str, prefix: str) -> str:
        return renamed(prefix + name, prefix) if name in names or name in added else name

    return [renamed(name, "earlier_" if name in RESULTS else "input_") if name in added else name for name in names]


def is_parquet(path: str | None) -> bool:
    return str(path).lower().endswith((".parquet", ".pq"))


@contextmanager
def table_writer(path: str | None, names: list[str]) -> Iterator[Write]:
    """Gives a function that writes columns. The header waits for the first of them, which may fail to come."""
    lower = str(path).lower()
    if lower.endswith(_UNWRITTEN):
        raise ValueError(f"Cannot write {path}. Name the output .csv, .csv.gz, .tsv or .parquet.")
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer if path in (None, "-") else stack.enter_context(replacing(str(path)))
        if lower.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 3, file))
        separator = "\t" if lower.endswith((".tsv", ".tsv.gz")) else ","
        yield _parquet_writer(file, names, stack) if is_parquet(path) else _csv_writer(file, names, separator)


def _parquet_writer(file: Any, names: list[str], stack: ExitStack) -> Write:
    import pyarrow.parquet

    writer = None

    def write(columns: list[pa.Array]) -> None:
        nonlocal writer
        table = pa.table([each.cast(_TEXT) if each.type == pa.null() else each for each in columns], names)
        writer = writer or stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema))
        try:
            writer.write_table(table.cast(writer.schema))
        except pa.ArrowException as error:
            raise ValueError(f"The rows' types do not fit one Parquet file: {error}. Write a .csv file.") from error

    return write


def _csv_writer(file: Any, names: list[str], separator: str) -> Write:
    """Arrow's own writer would put quotation marks around every cell that was read as text."""
    pending = [[pa.array([name]) for name in names]]

    def write(columns: list[pa.Array]) -> None:
        for part in [*pending, columns]:
            *cells, last = (_as_cells(column, separator) for column in part)
            lines = _joined(*cells, _joined(last, "\n"), by=separator)
            if file.isatty():
                lines = pc.replace_substring_regex(lines, CONTROL_CODES, " ")
            file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines), min_count=0).as_py()])
        file.flush()
        pending.clear()

    return write


def _as_cells(column: pa.Array, separator: str) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. An empty cell stays null."""
    cells = as_text(column)
    # Most columns have nothing but digits, and are spared the patterns.
    if is_numeric(column) or not bytes(cells.buffers()[2] or b"").translate(None, b"0123456789.-"):
        return cells
    if 2 * cells.null_count > len(cells):  # A pattern takes as long for an empty cell.
        filled = cells.dictionary_encode()
        return _as_cells(filled.dictionary, separator).take(filled.indices)
    if (is_formula := matches(cells, r"(?s)^(\s*[=+\-@].|[\t\r])")).any():
        cells = pc.if_else(is_formula & ~matches(cells, NUMBER_LIKE), _joined("'", cells), cells)
    # A semicolon is quoted too: a spreadsheet that splits there would find the start of a formula behind it.
    if (is_special := matches(cells, f'[{separator}"\n\r;]')).any():
        cells = pc.if_else(is_special, _joined('"', pc.replace_substring(cells, '"', '""'), '"'), cells)
    return cells


def _joined(*parts: pa.Array | str, by: str = "") -> pa.Array:
    texts = (pa.scalar(each, _TEXT) if isinstance(each, str) else each for each in (*parts, by))
    return pc.binary_join_element_wise(*texts, null_handling="replace")


def files_of(options: Namespace) -> Files:
    return Files(options.data, options.encoding, options.separator, options.decimal, options.header, options.sheet)


def choices_of(options: Namespace, also_excluded: Sequence[str | None] = ()) -> Choices:
    return Choices(options.columns, [*options.exclude, *filter(None, also_excluded)], options.categorical)


def columns_report(schema: Schema) -> list[str]:
    """The lines that say which columns are used, and which are not."""

    def described(field: Field) -> str:
        note = f"{len(field.labels):,} categories" if field.labels[1:] else "constant" if field.labels else field.unit
        return f"{field.name} ({note})" if note else field.name

    return [
        f"Columns used: {listed([*map(described, schema.features)])}",
        *[f"Columns left out: {listed(schema.left_out)}"] * bool(schema.left_out),
    ]


def new_figure(path: str | None) -> Any:
    """A figure for ``--plot``, made before the work so that a missing matplotlib is reported at once."""
    return path and require("matplotlib.figure").Figure(figsize=(10, 4), layout="constrained")


def save_figure(figure: Any, path: str) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower() or "png")
