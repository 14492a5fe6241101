"""Turns a batch of a file's rows into what a model takes."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.cli.reading.cells import as_text
from fastsvdd.cli.reading.source import Batch, Source, listed, name_key
from fastsvdd.cli.roles import CATEGORY, NUMBER, Choices, roles_of
from fastsvdd.inputs.categories import UNSEEN, Categories
from fastsvdd.inputs.schema import Schema

_LABELS = {"1": 1, "true": 1, "yes": 1, "anomaly": 1, "0": 0, "false": 0, "no": 0, "normal": 0, "1.0": 1, "0.0": 0}


@dataclass
class Features:
    source: Source
    positions: list[int]  # In the file, of each of the model's columns.
    categories: Categories

    @classmethod
    def matching(cls, source: Source, first: Batch, schema: Schema, label: int | None) -> "Features":
        """By name. Where the file or the model has no names, by order among the file's features."""
        names = schema.names or []
        found = [source.find(name) for name in names]
        missing = [name for name, position in zip(names, found, strict=True) if position is None]
        if names and not missing:
            return cls(source, [position for position in found if position is not None], schema.categories)
        if source.has_header and not all(re.fullmatch(r"column_\d+", name) for name in names):
            raise ValueError(
                f"{source.path} lacks the model's columns {listed(missing)}. It has {listed(source.names)}."
            )
        positions = [at for at in range(len(source.header) - source.beside) if at != label]
        if len(positions) != schema.channels:
            roles = roles_of(source, first, Choices())
            positions = [at for at in positions if roles[at] in (NUMBER, CATEGORY)]
        if len(positions) != schema.channels:
            raise ValueError(
                f"The model has {schema.channels} columns and {source.path} seems to have {len(positions)}. Without "
                "names on both sides they cannot be matched."
            )
        return cls(source, positions, schema.categories)

    @property
    def names(self) -> list[str]:
        names = self.source.names
        return [names[at] for at in self.positions]

    def matrix(self, batch: Batch) -> np.ndarray:
        """With NaN for a gap, and a code for a category."""
        values = np.empty((len(batch), len(self.positions)), order="F")
        for at, (position, name) in enumerate(zip(self.positions, self.names, strict=True)):
            column = batch.columns[position]
            if at in self.categories:
                codes = {name_key(label): code for code, label in enumerate(self.categories[at])}
                exact = {label: code for code, label in enumerate(self.categories[at])}
                labels, indices = distinct_labels(column)
                known = [exact.get(label, codes.get(name_key(label), UNSEEN)) if label else np.nan for label in labels]
                values[:, at] = np.array(known, float)[indices]
                continue
            values[:, at], words = self.source.numbers.read(column, name)
            if (words := words & ~batch.broken).any():
                row = int(words.argmax())
                raise ValueError(
                    f"{self.source.place(batch.lines[row])}: column {name!r} holds numbers, but here has "
                    f"{column[row].as_py()!r}. Correct or empty the cell, or fit with --exclude or --categorical."
                )
        return values


def distinct_labels(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """The column's different values, with "" for a gap, and which of them each row has."""
    encoded = pc.utf8_trim_whitespace(as_text(column)).fill_null("").dictionary_encode()
    labels = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", label) for label in encoded.dictionary.to_pylist()]
    return labels, encoded.indices.to_numpy()


def categories_in(column: pa.Array) -> list[str]:
    """One spelling of each value."""
    spellings = {name_key(label): label for label in reversed(distinct_labels(column)[0]) if label}
    return [spellings[key] for key in sorted(spellings)]


def read_labels(source: Source, batch: Batch, position: int) -> np.ndarray:
    """1 for an anomaly, 0 for a normal row, and NaN where it is not known."""
    labels, indices = distinct_labels(batch.columns[position])
    for index, label in enumerate(labels):
        if label and label.lower() not in _LABELS:
            place = source.place(batch.lines[np.argmax(indices == index)])
            raise ValueError(f"{place}: a label must be 1 or 0, true or false, or anomaly or normal, but is {label!r}.")
    return np.array([_LABELS.get(label.lower(), np.nan) for label in labels], float)[indices]
