"""Reads all of DATA into memory, as ``fit`` and ``outliers`` need it, and asks the library for its columns' roles."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fastsvdd.cli.features import Features, role_in
from fastsvdd.data import cells
from fastsvdd.data.formats import files_in, read_source
from fastsvdd.data.roles import CATEGORY, IDENTIFIER, NESTED, NUMBER, RESULT, Role, name_key
from fastsvdd.data.sources import Batch, Layout, Source, joined_column, listed

_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


@dataclass
class Tables:
    """Each file's source and all of its rows. The first file names the columns."""

    files: list[tuple[Source, Batch]]

    @classmethod
    def read(cls, options: Namespace) -> "Tables":
        files, usual = [], None
        for path in files_in(options.data):
            source = read_source(path, options, usual)
            files.append((source, Batch.joined(list(source.batches))))
            usual = usual or Layout(source.names, source.has_header, source.separator)
        return cls(files)

    @property
    def first(self) -> Source:
        return self.files[0][0]

    def __len__(self) -> int:
        return sum(len(batch) for _, batch in self.files)

    @cached_property
    def columns(self) -> list[pa.Array]:
        """The first file's columns as they were written, each continued by those of the other files."""
        return [
            joined_column([self.column_of(source, batch, at) for source, batch in self.files])
            for at in range(len(self.first.names))
        ]

    def column_of(self, source: Source, batch: Batch, at: int) -> pa.Array:
        name = self.first.names[at]
        in_order = source.names == self.first.names or (
            len(source.names) == len(self.first.names) and not (source.has_header and self.first.has_header)
        )
        position = at if in_order else source.find(name)
        return pa.nulls(len(batch)) if position is None else source.column(batch, position)

    def roles(self, options: Namespace, also_excluded: Sequence[str | None] = ()) -> list[Role]:
        """Each column's role, where ``--columns``, ``--exclude`` and ``--categorical`` overrule the library."""
        source = self.first
        only, categorical = self._positions(options.columns), self._positions(options.categorical)
        excluded = self._positions([*options.exclude, *filter(None, also_excluded)])

        def role(at: int) -> Role:
            if at in excluded:
                return Role("excluded")
            if at in categorical:
                return Role(CATEGORY)
            if at not in only and (only or len(source.header) - source.beside <= at < len(source.header)):
                return Role("not chosen")
            found = role_in(source, at, self.columns[at])
            if at not in only or found.is_feature or found.kind == NESTED:
                return found
            if found.kind in (IDENTIFIER, RESULT) or not cells.read_numbers(self.columns[at])[1].all():
                return Role(NUMBER)
            raise ValueError(
                f"Column {source.names[at]!r} cannot be a feature ({found.kind}). "
                "If it has few values, pass --categorical."
            )

        return [role(at) for at in range(len(source.names))]

    def _positions(self, given: list[str]) -> set[int]:
        """An argument is a name, or several with commas between. A list or a struct stands for its parts too."""
        source = self.first
        names = [name for each in given for name in (each.split(",") if source.find(each) is None else [each])]
        named = set(map(source.require, names))
        return named | {len(source.header) + at for at, whole in enumerate(source.parts.values()) if whole in named}

    def features(self, roles: list[Role]) -> tuple[list[pa.Table], Layout]:
        """Each file's numbers and categories, and how the first file was written. Every cell must be sound."""
        source = self.first
        if not (positions := [at for at, role in enumerate(roles) if role.is_feature]):
            raise ValueError(f"{source.path} has no column to learn from: {listed(self._left_out(roles))}.")
        names = [source.names[at] for at in positions]
        for name in names:
            source.require(name)  # This refuses a name that two columns have.
        layout = Layout(
            source.names,
            source.has_header,
            source.separator,
            roles={name: role.kind for name, role in zip(source.names, roles, strict=True)},
            units={name: role.unit for name, role in zip(source.names, roles, strict=True) if role.unit},
        )
        categorical = {at for at, position in enumerate(positions) if roles[position].kind == CATEGORY}
        tables = []
        for source, batch in self.files:
            _require_only_data(source, batch)
            if source.separator == layout.separator:
                source.usual_decimal = layout.decimal
            features = Features.matching(source, batch, names, categorical, layout)
            features.strict = True
            tables.append(features.table(batch))
            layout.decimal = layout.decimal or source.decimal or source.usual_decimal
        return tables, layout

    def report(self, roles: list[Role], notes: dict[str, str]) -> list[str]:
        """The lines that say which columns are used. ``notes`` go behind their columns' names."""
        used = [
            (name, notes.get(name) or role.unit)
            for name, role in zip(self.first.names, roles, strict=True)
            if role.is_feature
        ]
        lines = [f"Columns used: {listed([f'{name} ({note})' if note else name for name, note in used])}"]
        return [*lines, f"Columns left out: {listed(unused)}"] if (unused := self._left_out(roles)) else lines

    def _left_out(self, roles: list[Role]) -> list[str]:
        spread = set(self.first.parts.values())
        named = enumerate(zip(self.first.names, roles, strict=True))
        known = set(map(name_key, self.first.names))
        later = {
            name: None
            for source, _ in self.files
            if source.has_header
            for name in source.names
            if name_key(name) not in known
        }
        return [
            *(f"{name} ({role.kind})" for at, (name, role) in named if not role.is_feature and at not in spread),
            *(f"{name} (not in the first file)" for name in later if self.first.has_header),
        ]

    def place(self, row: int) -> str:
        """Where a row of the joined files is."""
        for source, batch in self.files:
            if row < len(batch):
                return source.place(batch.lines[row])
            row -= len(batch)
        raise IndexError(row)

    def file_numbers(self) -> np.ndarray:
        return np.arange(len(self.files)).repeat([len(batch) for _, batch in self.files])


def _require_only_data(source: Source, batch: Batch) -> None:
    if batch.broken.any():
        raise ValueError(
            f"{source.place(batch.lines[batch.broken.argmax()])} has another number of cells than the rest."
        )
    for column in filter(cells.is_text, batch.columns):
        last = column[-1].as_py() or ""
        if name_key(last).rstrip(":") in _SUMMARIES and cells.as_text(column).index(last).as_py() == len(batch) - 1:
            raise ValueError(f"{source.place(batch.lines[-1])} is a summary ({last!r}), and not data. Remove it.")
