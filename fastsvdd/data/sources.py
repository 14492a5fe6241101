"""A table that is open for reading, whether it is a file, a frame or dicts: named columns of Arrow cells."""

from collections import UserList, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data import cells
from fastsvdd.data.rows import NEARLY_ALL
from fastsvdd.data.schema import Schema, listed, name_key
from fastsvdd.runtime.reporting import warn

_FLOATS = ({np.dtype("f")}, {np.dtype("d")})


@dataclass
class Batch:
    """Some consecutive rows."""

    columns: Sequence[pa.Array]  # As they were written. An empty cell is null.
    lines: np.ndarray  # Where each row is: in a file from 1, and in a frame from 0.
    broken: np.ndarray  # True for a row with too few or too many cells.
    row: Sequence[Any] = ()  # A lone row's Python values, which are far quicker to read than its columns.
    parts: dict[int, dict[str, pa.Array]] = field(default_factory=dict)  # Of the lists and structs that were asked for.

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Batch":
        columns = [column[chosen] if isinstance(chosen, slice) else column.take(chosen) for column in self.columns]
        return Batch(columns, self.lines[chosen], self.broken[chosen])

    def emptied(self, rows: np.ndarray) -> "Batch":
        kept = pa.array(np.arange(len(self)), mask=np.isin(self.lines, self.lines[rows]))
        return Batch([column.take(kept) for column in self.columns], self.lines, self.broken)

    @classmethod
    def numbered(cls, columns: Sequence[pa.Array], before: int = 0) -> "Batch":
        return cls(columns, before + 1 + np.arange(len(columns[0])), np.zeros(len(columns[0]), bool))

    @classmethod
    def joined(cls, batches: Iterable["Batch"]) -> "Batch":
        if len(parts := list(batches)) == 1:
            return parts[0]
        columns, lines, broken = zip(*((part.columns, part.lines, part.broken) for part in parts), strict=True)
        return cls([*map(joined_column, zip(*columns, strict=True))], np.concatenate(lines), np.concatenate(broken))


def joined_column(parts: Sequence[pa.Array]) -> pa.Array:
    """The parts in one array. If their types have nothing in common, it holds text."""
    if len(parts) == 1:
        return parts[0]
    try:
        tables = [pa.table({"cells": part}) for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")["cells"].combine_chunks()
    except pa.ArrowException:
        return pa.concat_arrays([cells.as_text(part) for part in parts])


@dataclass(eq=False)
class Source:
    """Its first batch is read at once. Iterating gives that and the others."""

    path: str
    header: list[Any]  # As it was written. A column may have no name.
    batches: Iterator[Batch]
    unit: str = "row"  # What `Batch.lines` counts.
    separator: str | None = None
    decimal: str | None = None  # The decimal mark, once the user or a cell has made it plain.
    beside: int = 0  # So many of the last columns came beside the data, as labels or an index do, and are no features.
    stack: Any = None  # An array, or a list of images' paths. The columns then only describe them.
    is_live: bool = False  # Whether a batch is whatever has come through a pipe so far.
    is_file: bool = True
    lengths: Mapping[str, int] = field(default_factory=dict)  # Of the lists in the training table's columns.
    last_line: int | None = None  # Of the last row, once its batch is handed out. A live pipe never tells.
    above: Any = 0, 0  # Each column's sum and largest size, in the rows that were searched for totals.

    def __post_init__(self) -> None:
        self.first = next(self.batches)
        self.has_header = any(name and isinstance(name, str) for name in self.header[: len(self.header) - self.beside])
        spelled = map(str.strip if self.is_file else str, self.header)
        self.own_names = [name or f"column_{at + 1}" for at, name in enumerate(spelled)]

    def __iter__(self) -> Iterator[Batch]:
        if self.is_live:
            yield from chain([self.first], self.batches)
            return
        batch = self.first
        for following in self.batches:  # It reads one ahead, to know the last.
            yield batch
            batch = following
        self.last_line = batch.lines[-1] if len(batch) else None
        yield batch

    @cached_property
    def parts(self) -> dict[str, int]:
        """The names of the parts of lists and structs, each with the position of its whole."""
        return {
            part: at
            for at, column in enumerate(self.first.columns)
            if pa.types.is_nested(column.type) or self.own_names[at] in self.lengths
            for part in self._parts_of(self.first, at)
            if part != self.own_names[at]
        }

    @cached_property
    def names(self) -> list[str]:
        """Those of the header's columns, and after them those of the parts."""
        return [*self.own_names, *self.parts]

    def is_beside(self, position: int) -> bool:
        return 0 < len(self.header) - position <= self.beside

    def whole_of(self, position: int) -> int:
        """The position of the list or struct that has this part, or else the position itself."""
        return position if position < len(self.header) else self.parts[self.names[position]]

    def column(self, batch: Batch, position: int | None) -> pa.Array:
        """The cells of the column at this position in ``names``. Those of a column that is not there are empty."""
        if position is None:
            return pa.nulls(len(batch))
        if (whole := self.whole_of(position)) == position:
            return batch.columns[position]
        parts = self._parts_of(batch, whole)
        if self.names[position] not in parts and batch.columns[whole].null_count < len(batch):
            place = self.place(batch.lines[0])
            raise ValueError(f"{place} or later: the lists in {self.names[whole]!r} change length.")
        return parts.get(self.names[position], pa.nulls(len(batch)))

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def find(self, name: Any) -> int | None:
        """The position of the column of exactly that name, or else of one that differs in case, spacing or accents."""
        found = self._by_name.get(str(name)) or self._by_key.get(name_key(str(name)), [])
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        return found[0] if found else None

    def require(self, name: Any) -> int:
        if (position := self.find(name)) is None:
            raise ValueError(f"{self.path} has no column {name!r}. It has {listed(self.names)}.")
        return position

    def mark_for(self, columns: Iterable[pa.Array], usual: Schema) -> str | None:
        """The decimal mark of these columns of numbers, if anything shows it. It then holds for the whole file."""
        if self.decimal or not (texts := list(filter(cells.is_text, columns))):
            return self.decimal
        # Against the mark of training, one cell speaks only for as many cells as its own row has.
        self.decimal = cells.decimal_mark(texts, len(texts) - 1) if usual.decimal else cells.decimal_mark(texts)
        if not self.decimal and doubts_points(texts, self.separator, usual):
            warn(f"In {self.path}, a point as in 1.500 is read as a decimal mark. If it is none, pass --decimal ','.")
        # A file whose commas separate its cells plainly differs from a training file with decimal commas.
        differs = self.separator == "," == usual.decimal != usual.separator and len(self.header) > 1
        if mark := self.decimal or (None if differs else usual.decimal):
            return mark
        if (cell := cells.unclear(texts, ",")) and self.separator != ";":
            cure = "Pass --decimal , or --decimal ." if self.is_file else "Convert its column to numbers."
            raise ValueError(f"In {self.path}, the comma of {cell} may mark decimals or thousands. {cure}")
        return cell and ","

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return _positions(self.own_names)  # The parts are left out, because finding them reads every column.

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        return _positions(map(name_key, self.names))

    def _parts_of(self, batch: Batch, whole: int) -> dict[str, pa.Array]:
        if whole not in batch.parts:
            batch.parts[whole] = dict(_spread(self.own_names[whole], batch.columns[whole], self.lengths))
        return batch.parts[whole]


def doubts_points(columns: Iterable[pa.Array], separator: str | None, usual: Schema) -> Any:
    """Beside semicolons, 1.500 may well be 1500, unless training has settled it."""
    is_settled = usual.decimal == "," or (usual.decimal and usual.separator == ";")
    return separator == ";" and not is_settled and cells.unclear(columns, r"\.")


def _positions(keys: Iterable[str]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for at, key in enumerate(keys):
        positions[key].append(at)
    return positions


def _spread(name: str, column: pa.Array, known: Mapping[str, int]) -> list[tuple[str, pa.Array]]:
    """The column as named plain columns: a struct's fields, the places in equally long lists of numbers, or itself."""
    kind = column.type
    if pa.types.is_struct(kind):
        members = zip(kind, column.flatten(), strict=True)
        return [part for member, values in members for part in _spread(f"{name}.{member.name}", values, known)]
    if name in known and column.null_count == len(column):
        return [(f"{name}[{at}]", pa.nulls(len(column))) for at in range(known[name])]
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(column)
        for mode, count in map(dict.values, pc.mode(lengths).to_pylist()):
            if mode != known.get(name, mode):
                raise ValueError(
                    f"The lists in column {name!r} have {mode} values, and the model's have {known[name]}."
                )
            is_usual = name in known or count > NEARLY_ALL * pc.count(lengths).as_py()
            if mode and is_usual and cells.is_numeric(column.values):  # A few lists of another length count as empty.
                sound = pc.if_else(pc.equal(lengths, mode), column, None)
                return [(f"{name}[{at}]", pc.list_element(sound, at)) for at in range(mode)]
    return [(name, column)]


class _Converted(UserList[Any]):
    """Columns that become Arrow arrays only when they are asked for."""

    def __getitem__(self, at: Any) -> Any:
        self.data[at] = cells.to_arrow(self.data[at])
        return self.data[at]


def source_of(table: Any, usual: Schema, index_names: Sequence[Any] = ()) -> Source:
    """A pandas, polars or Arrow table, a matrix, a record array, a list of dicts, or a dict of one row or of columns.

    For a log, a pandas index is a column too if it holds times or has one of the ``index_names``.
    """
    index: list[Any] = []
    if hasattr(table, "iloc"):
        if usual.accepts.logs and table.index.nlevels > 1:
            table = table.reset_index()
        name, is_lone = table.index.name or "index", len(table) == 1 and usual.row_shape
        if usual.accepts.logs and name not in table.columns:
            has_times = table.index.dtype.kind in "Mm" or hasattr(table.index, "to_timestamp")
            index = [name] * (has_times or name in index_names)
        if is_lone or {*table.dtypes} in _FLOATS:  # pandas takes far longer to hand out each column.
            columns = [*table.to_numpy(object if is_lone else None).T]
        else:
            columns = [column for _, column in table.items()]
        header, columns = table.columns.tolist() + index, columns + [table.index] * len(index)
    elif isinstance(table, pa.Table | pa.RecordBatch):
        header, columns = table.column_names, table.columns
    else:
        table = _by_name(table, usual)
        header, columns = list(table), list(table.values())
    if len(counts := set(map(len, columns or [table]))) != 1:
        raise ValueError("A dict must hold one row, or columns of one length.")
    count = counts.pop()
    batch = Batch(_Converted(columns), np.arange(count), np.zeros(count, bool), [*chain(*columns * (count == 1))])
    return Source("X", header, iter([batch]), beside=len(index), is_file=False, lengths=usual.list_lengths)


def _by_name(table: Any, usual: Schema) -> Mapping[Any, Any]:
    """The columns of a table that is neither pandas' nor Arrow's."""
    if isinstance(table, list | tuple):
        names = dict.fromkeys(chain(*table))
        if len(spellings := {name_key(str(name)): name for name in reversed(names)}) < len(names):
            alike = [{spellings[name_key(str(name))]: cell for name, cell in row.items()} for row in table]
            if [*map(len, alike)] == [*map(len, table)]:  # No row has two spellings, so they mean one column.
                return _by_name(alike, usual)
        return {name: [row.get(name) for row in table] for name in names}
    if isinstance(table, np.ndarray):
        return {name: table[name] for name in table.dtype.names or ()} or dict(enumerate(table.T))
    if not isinstance(table, Mapping):
        return table.to_dict()
    table = {name: cells.without_torch(values) for name, values in table.items()}
    if all(isinstance(each, Mapping) for each in table.values()):
        keys = dict.fromkeys(chain(*table.values()))
        # These are the labels of rows, as in pandas' `to_dict()`, unless they can name the fields of structs.
        if not all(isinstance(key, str) for key in keys) or table.keys() & (usual.names or ()):
            return {name: list(map(each.get, keys)) for name, each in table.items()}
    are_columns = all(
        hasattr(values, "__len__")
        and not isinstance(values, str | Mapping)
        and np.ndim([*islice(values, 1)]) > (name in usual.list_lengths)
        for name, values in table.items()
    )
    return table if are_columns else _by_name([table], usual)
