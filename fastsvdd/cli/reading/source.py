"""What every reader gives."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from fastsvdd.cli.reading.cells import Numbers

BATCH_VALUES = 1 << 20


def name_key(name: str) -> str:
    """Names and categories match whatever their letter case, spacing or accents."""
    letters = (letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return " ".join("".join(letters).casefold().replace("_", " ").split()).rstrip(".")


@dataclass
class Batch:
    columns: list[pa.Array]  # As they were written. An empty cell is null.
    lines: np.ndarray  # Where each row is in its file, counting from 1.
    broken: np.ndarray  # True for a row with too few or too many cells.

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, chosen: np.ndarray) -> "Batch":
        return Batch([column.take(chosen) for column in self.columns], self.lines[chosen], self.broken[chosen])

    @classmethod
    def numbered(cls, columns: list[pa.Array], first: int) -> "Batch":
        return cls(columns, first + 1 + np.arange(len(columns[0])), np.zeros(len(columns[0]), bool))

    @classmethod
    def joined(cls, batches: list["Batch"]) -> "Batch":
        columns = [pa.concat_arrays(parts) for parts in zip(*(batch.columns for batch in batches), strict=True)]
        return cls(
            columns, *(np.concatenate([getattr(batch, name) for batch in batches]) for name in ("lines", "broken"))
        )


@dataclass
class Source:
    path: str
    header: list[str]  # As it was written. A column may have no name.
    batches: Iterator[Batch]
    unit: str = "row"  # What `Batch.lines` counts.
    numbers: Numbers = field(default_factory=Numbers)
    beside: int = 0  # So many of the last columns came beside the data, as labels do, and are no features.
    stack: Any = None  # Images or sequences, one for each row. The columns then only describe them.

    @property
    def has_header(self) -> bool:
        return any(self.header[: len(self.header) - self.beside])

    @property
    def names(self) -> list[str]:
        return [name.strip() or f"column_{at + 1}" for at, name in enumerate(self.header)]

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def find(self, name: str) -> int | None:
        """The position of the column of that name."""
        names = self.names
        for same in (str, name_key):
            wanted = same(name)
            matches = [at for at, other in enumerate(names) if same(other) == wanted]
            if len(matches) > 1:
                raise ValueError(f"{self.path} has {len(matches)} columns named {name!r}. Rename all but one.")
            if matches:
                return matches[0]
        return None

    def require(self, name: str) -> int:
        if (position := self.find(name)) is None:
            raise ValueError(f"{self.path} has no column {name!r}. It has {listed(self.names)}.")
        return position


def listed(names: list[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
