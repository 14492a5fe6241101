"""What the commands share: their files, their report on the columns, and writing CSV, Parquet and figures."""

import gzip
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data.cells import as_text, is_numeric
from fastsvdd.data.formats import Files
from fastsvdd.data.roles import RESULTS
from fastsvdd.data.schema import CATEGORY, Field, Schema, listed
from fastsvdd.data.tables import Choices, Table
from fastsvdd.runtime.files import replacing
from fastsvdd.runtime.reporting import require

Write = Callable[[list[pa.Array], Collection[int]], None]  # Columns, and which are known to hold only numbers.

_PLAIN_NUMBER = r"^\s*[+-]?\p{Sc}?(\d[\d.,' ]*|[.,]\d+)([eE][+-]?\d+)? ?[%\p{Sc}]?\s*$"  # No formula looks like this.
_NEVER_DATA = (".svdd", "")  # A model may be saved in the folder that it was fitted on, and saved there again.


def require_apart(output: str | None, *inputs: str | None) -> None:
    """Refuses an output that is one of the inputs, under any name, or that cannot be written. It is asked first."""
    if output is None or output == "-":
        return
    target = Path(output)
    for other in map(Path, filter(None, inputs)):
        if target.resolve() == other.resolve() or (target.is_file() and other.exists() and target.samefile(other)):
            raise ValueError(f"Writing {output} would replace {other}. Choose another name.")
        if target.is_file() and target.resolve().is_relative_to(other.resolve()) and target.suffix not in _NEVER_DATA:
            raise ValueError(f"Writing {output} would replace a file of the input folder {other}. Choose another name.")
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(
            f"Cannot write {output}: " + ("it is a folder." if target.is_dir() else "its folder does not exist.")
        )


def beside(names: list[str], added: list[str]) -> list[str]:
    """The names of the input's columns, with a prefix for those that the command's own columns have."""
    taken = {*names, *added}

    def renamed(name: str) -> str:
        prefix = "earlier_" if name in RESULTS else "input_"
        while name in taken:
            name = prefix + name
        return name

    return [renamed(name) if name in added else name for name in names]


def is_parquet(path: str | None) -> bool:
    return Path(path or "").suffix.lower() in (".parquet", ".pq")


@contextmanager
def table_writer(path: str | None, names: list[str]) -> Iterator[Write]:
    """Each batch is written in another thread, while the next is scored."""
    with _writer(path, names) as write, ThreadPoolExecutor(1) as thread:
        pending: list[Future[Any]] = [thread.submit(lambda: None)]

        def write_later(columns: list[pa.Array], numeric: Collection[int]) -> None:
            pending.pop().result()
            pending.append(thread.submit(write, columns, numeric))

        yield write_later
        pending.pop().result()


@contextmanager
def _writer(path: str | None, names: list[str]) -> Iterator[Write]:
    suffixes = [suffix.lower() for suffix in Path(path or "").suffixes[-2:]]
    if set(suffixes[-1:]) & {".xlsx", ".xls", ".npy", ".npz", ".json", ".jsonl", ".zip", ".bz2", ".xz", ".zst"}:
        raise ValueError(f"Cannot write {suffixes[-1]} files. Name the output .csv, .csv.gz, .tsv or .parquet.")
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer if path in (None, "-") else stack.enter_context(replacing(str(path)))
        if is_parquet(path):
            yield _parquet_writer(file, names, stack)
            return
        if suffixes[-1:] == [".gz"]:
            file = stack.enter_context(gzip.GzipFile("", "wb", 3, file))
        separator = "\t" if ".tsv" in suffixes else ","
        header = [_csv_lines([pa.array([name]) for name in names], separator, ())]

        def write(columns: list[pa.Array], numeric: Collection[int]) -> None:
            file.writelines([*header, _csv_lines(columns, separator, numeric)])
            file.flush()
            header.clear()

        yield write


def _parquet_writer(file: Any, names: list[str], stack: ExitStack) -> Write:
    import pyarrow.parquet

    writers: list[Any] = []

    def write(columns: list[pa.Array], numeric: Collection[int]) -> None:
        table = pa.table(columns, names=names)
        if not writers:
            kinds = [field.with_type(pa.large_string()) if field.type == pa.null() else field for field in table.schema]
            writers.append(stack.enter_context(pyarrow.parquet.ParquetWriter(file, pa.schema(kinds))))
        try:
            writers[0].write_table(table if table.schema == writers[0].schema else table.cast(writers[0].schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"The rows' types do not fit one Parquet file: {error}. Write a .csv file.") from error

    return write


def _csv_lines(columns: list[pa.Array], separator: str, numeric: Collection[int]) -> pa.Buffer:
    """Arrow's own writer would put quotation marks around every cell that was read as text."""
    cells = [_as_cell(column, separator, at in numeric) for at, column in enumerate(columns)]
    cells[-1] = _joined(cells[-1], "\n")
    lines = pc.binary_join_element_wise(*cells, pa.scalar(separator, pa.large_string()))
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py() or 0]


def _as_cell(column: pa.Array, separator: str, numeric: bool) -> pa.Array:
    cells = as_text(column).fill_null("")
    if not (numeric or is_numeric(column) or pa.types.is_temporal(column.type)):
        formula = pc.and_not(
            pc.match_substring_regex(cells, r"^(\s*[=+\-@].|[\t\r])"), pc.match_substring_regex(cells, _PLAIN_NUMBER)
        )
        cells = pc.if_else(formula, _joined("'", cells), cells)
    characters = (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    # A semicolon is quoted too: a spreadsheet that splits there would find the start of a formula behind it.
    if any(special.encode() in characters for special in (separator, '"', "\n", "\r", ";")):
        quoted = _joined('"', pc.replace_substring(cells, '"', '""'), '"')
        cells = pc.if_else(pc.match_substring_regex(cells, f'[{separator}"\n\r;]'), quoted, cells)
    return cells


def _joined(*parts: pa.Array | str) -> pa.Array:
    texts = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*texts)


def files_of(options: Namespace) -> Files:
    return Files(options.data, options.encoding, options.separator, options.decimal, options.header, options.sheet)


def choices_of(options: Namespace, also_excluded: Sequence[str | None] = ()) -> Choices:
    return Choices(options.columns, [*options.exclude, *filter(None, also_excluded)], options.categorical)


def columns_report(table: Table, schema: Schema) -> list[str]:
    """The lines that say which columns are used, and which are not."""

    def described(field: Field) -> str:
        note = (
            field.unit
            if field.role != CATEGORY
            else f"{len(field.labels):,} categories"
            if field.labels[1:]
            else "constant"
        )
        return f"{field.name} ({note})" if note else field.name

    unused = schema.left_out + table.unread_columns()
    return [
        f"Columns used: {listed([*map(described, schema.features)])}",
        *[f"Columns left out: {listed(unused)}"] * bool(unused),
    ]


def new_figure(path: str | None) -> Any:
    """A figure for ``--plot``, made before the work so that a missing matplotlib is reported at once."""
    return path and require("matplotlib.figure").Figure(figsize=(10, 4), layout="constrained")


def save_figure(figure: Any, path: str, outputs: ExitStack) -> None:
    """The picture takes its place only when all other outputs are whole too."""
    figure.savefig(outputs.enter_context(replacing(path)), format=Path(path).suffix[1:].lower() or "png")
