"""What the commands share: their files, their report on the columns, and writing CSV, Parquet and figures."""

import gzip
import re
import sys
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.cli.arguments import CONTROL_CODES
from fastsvdd.data.cells import NUMBER_LIKE, as_text, is_numeric, matches
from fastsvdd.data.delimited import LONGEST_LINE
from fastsvdd.data.formats import Files
from fastsvdd.data.roles import RESULTS
from fastsvdd.data.schema import Field, Schema, listed
from fastsvdd.data.tables import Choices
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import require

Write = Callable[[list[pa.Array]], None]

_NEVER_DATA = (".svdd", "")  # A model may be saved in the folder that it was fitted on, and saved there again.
# Of the commands' outputs. Those of `score` and `incidents` may be large, and are checked beside the first rows.
_KINDS = {"fit": "model", "calibrate": "model", "export": "graph", "outliers": "table of results"}
# What an earlier output of each kind holds. Parquet has a few bytes between its columns' names.
_SIGNATURES = {
    "model": rb'"format": ?"fastsvdd"',
    "table of results": rb"(?s)anomaly_score|kind.{1,40}series.{1,40}start",
    "graph": rb"(?s)^.{4}pytorch",
    "plot": rb"[Mm]atplotlib",
    "map": rb"Software\0fastsvdd",
}


def require_safe_outputs(options: Namespace) -> None:
    """It is asked before any work. Only ``calibrate`` may replace the model that it reads."""
    given, kind = vars(options).get, _KINDS.get(options.command)
    inputs = [*given("data", ()), kind != "model" and given("model")]
    for path, its_kind in (given("output"), kind), (given("plot"), "plot"):
        if path not in (None, "-"):
            _require_apart(path, inputs)
            _require_replaceable(its_kind and path, its_kind)
            inputs.append(path)


def _require_apart(output: str, inputs: list[Any]) -> None:
    """Refuses an output that is one of the inputs, under any name, or that cannot be written."""
    target = Path(output)
    for name in filter(None, inputs):
        other = Path("/dev/stdin" if name == "-" else name).resolve()
        if target.resolve() == other or (target.is_file() and other.exists() and target.samefile(other)):
            raise ValueError(f"Writing {output} would replace {other.name}. Choose another name.")
        is_inside = any(each.resolve().is_relative_to(other) for each in (target, *target.parents[:1]))
        if is_inside and target.is_file() and target.suffix not in _NEVER_DATA:
            raise ValueError(f"Writing {output} would replace a file of the input folder {name}. Choose another name.")
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"Cannot write {output}: it is a folder, or its folder does not exist.")


def is_replaceable(path: Path, kind: str) -> bool:
    """Whether no file is there, or an empty one, or an earlier output of this kind."""
    if not path.is_file() or not path.stat().st_size:
        return True
    with pa.memory_map(str(path)) as file:
        data = file.read_buffer()
        if data[:2] == b"\x1f\x8b":  # The start of a gzip file is enough.
            data = zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(data, LONGEST_LINE)
        return bool(re.search(_SIGNATURES[kind], data))


def _require_replaceable(path: str | None, kind: Any) -> None:
    if path and not is_replaceable(Path(path), kind):
        raise ValueError(f"Writing a {kind} would replace {path}, which is not one. Choose another name, or delete it.")


def beside(names: list[str], added: list[str]) -> list[str]:
    """The names of the input's columns, with a prefix for those that the command's own columns have."""

    def renamed(name: str, prefix: str) -> str:
        return renamed(prefix + name, prefix) if name in names or name in added else name

    return [renamed(name, "earlier_" if name in RESULTS else "input_") if name in added else name for name in names]


def is_parquet(path: str | None) -> bool:
    return Path(path or "").suffix.lower() in (".parquet", ".pq")


@contextmanager
def table_writer(path: str | None, names: list[str]) -> Iterator[Write]:
    """Each batch is written in another thread, while the next is scored."""
    suffix = Path(path or "").suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".npy", ".npz", ".json", ".jsonl", ".zip", ".bz2", ".xz", ".zst"):
        raise ValueError(f"Cannot write {suffix} files. Name the output .csv, .csv.gz, .tsv or .parquet.")
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer if path in (None, "-") else stack.enter_context(replacing(str(path)))
        if suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 3, file))
        separator = "\t" if str(path).lower().endswith((".tsv", ".tsv.gz")) else ","
        write = _parquet_writer(file, names, stack) if is_parquet(path) else _csv_writer(file, names, separator)
        thread = stack.enter_context(ThreadPoolExecutor(1))
        pending = [thread.submit(_require_replaceable, path, "table of results")]

        def write_later(columns: list[pa.Array]) -> None:
            pending.pop().result()
            pending.append(thread.submit(write, columns))

        yield write_later
        pending.pop().result()


def _parquet_writer(file: Any, names: list[str], stack: ExitStack) -> Write:
    import pyarrow.parquet

    writers: list[Any] = []

    def write(columns: list[pa.Array]) -> None:
        table = pa.table(columns, names=names)
        if not writers:
            kinds = [field.with_type(pa.large_string()) if field.type == pa.null() else field for field in table.schema]
            writers.append(stack.enter_context(pyarrow.parquet.ParquetWriter(file, pa.schema(kinds))))
        try:
            writers[0].write_table(table.cast(writers[0].schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"The rows' types do not fit one Parquet file: {error}. Write a .csv file.") from error

    return write


def _csv_writer(file: Any, names: list[str], separator: str) -> Write:
    """Arrow's own writer would put quotation marks around every cell that was read as text."""
    pending = [[pa.array([name]) for name in names]]  # The header waits for the first rows, which may fail.

    def write(columns: list[pa.Array]) -> None:
        for part in [*pending, columns]:
            cells = [_as_cells(column, separator) for column in part]
            cells[-1] = _joined(cells[-1], "\n")
            lines = pc.binary_join_element_wise(*cells, pa.scalar(separator, pa.large_string()))
            if file.isatty():
                lines = pc.replace_substring_regex(lines, CONTROL_CODES, " ")
            file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py() or 0])
        file.flush()
        pending.clear()

    return write


def _as_cells(column: pa.Array, separator: str) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    cells = as_text(column).fill_null("")
    # Most columns have nothing but digits, and are spared the patterns.
    characters = (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes().translate(None, b"0123456789.-")
    if is_numeric(column) or not characters:
        return cells
    if (is_formula := matches(cells, r"(?s)^(\s*[=+\-@].|[\t\r])")).any():
        cells = pc.if_else(is_formula & ~matches(cells, NUMBER_LIKE), _joined("'", cells), cells)
    # A semicolon is quoted too: a spreadsheet that splits there would find the start of a formula behind it.
    special = f'{separator}"\n\r;'
    if any(each in characters for each in special.encode()):
        quoted = _joined('"', pc.replace_substring(cells, '"', '""'), '"')
        cells = pc.if_else(matches(cells, f"[{special}]"), quoted, cells)
    return cells


def _joined(*parts: pa.Array | str) -> pa.Array:
    texts = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*texts)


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


def save_figure(figure: Any, path: str, outputs: ExitStack) -> None:
    """The picture takes its place only when all other outputs are whole too."""
    figure.savefig(outputs.enter_context(replacing(path)), format=Path(path).suffix[1:].lower() or "png")
