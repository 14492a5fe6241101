"""What a model knows of its input: each column's role and spelling, or the shape of a sequence or an image."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.images import Levels
from fastsvdd.data.rows import FEW, NEARLY_ALL, Rows, channel_axis, is_finite, is_sparse, library_of
from fastsvdd.runtime.array_ops import CHUNK_VALUES, LARGEST_VALUE

# The roles that the code asks about. Any other role only says why its column is left out.
NUMBER, CATEGORY, COUNTER, TIME, EMPTY = "number", "category", "counter", "time", "empty"
NESTED = "lists or structs"
CLOCK, MACHINE = "the time", "the machine"  # Of a log.

UNSEEN = -1  # The code of a value that training never saw.
GAP_WORDS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"))  # As keys. pandas reads them as NaN.
_UNIX_TIME = 1e9  # From 2001 to 2033, its seconds, milliseconds and so on begin with a 1.
_ACCENTS = re.compile("[\u0300-\u036f]")
_WHOLE_NUMBER = re.compile(r"^(-?)0*(\d+)(?:[.,]0+)?$")


def key_of(text: str) -> str:
    """Labels or names that differ only in letter case, spacing or accents have one key, and so have 3, 03 and 3.0.

    The apostrophe that the command writes before "+ve", lest a spreadsheet run it, does not count either.
    """
    plain = text if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return _WHOLE_NUMBER.sub(r"\1\2", " ".join(plain.casefold().replace("_", " ").lstrip("'").split()))


@lru_cache(1 << 16)
def name_key(name: str) -> str:
    """A name may also end in a full stop, as an abbreviation does."""
    return key_of(name).rstrip(".")


def label_of(value: Any) -> str:
    """A value as text. 3.0 is written as 3, since one empty cell turns a pandas column of integers into floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def machine_key(label: Any) -> str:
    """Of a machine's name in a log, which is a tuple if several columns name it."""
    if isinstance(label, tuple):
        return "|".join(map(machine_key, label)).strip("|")
    return "" if label is None else key_of(label_of(label))


def listed(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def is_counter(values: np.ndarray) -> bool:
    """Whether the values count, as against being a measurement by which the rows were sorted.

    The steps between sorted measurements are uneven: their deviation is at least their mean, and whole ones often tie.
    """
    rises, falls = np.count_nonzero(values[1:] > values[:-1]), np.count_nonzero(values[1:] < values[:-1])
    if FEW * min(rises, falls) > len(values) or len(values := values[np.abs(values) < LARGEST_VALUE]) < FEW:
        return False
    steps = np.diff(values if rises > falls else values[::-1])
    if (steps > 0).mean() < NEARLY_ALL:  # Only a counter gives each of many values the same number of rows.
        runs = np.diff(np.flatnonzero(steps))
        return len(runs) >= FEW and bool((runs == max(2, np.median(runs))).mean() > NEARLY_ALL)
    forward = steps[steps > 0]
    usual = np.minimum(forward, np.quantile(forward, 0.95))  # A pause or a new series of numbers does not count.
    ties_expected = len(steps) / (2 * usual.mean())
    return bool(
        usual.std() < 0.6 * usual.mean()
        or (np.median(values) > _UNIX_TIME and np.log10(np.median(values) / 2) % 3 > np.log10(500))  # At any pace.
        or (not np.median(steps % 1) and ties_expected > 10 * max(1, (steps == 0).sum()))
    )


class Labels(tuple[str, ...]):
    """The known values of a categorical column. A value's code is its position."""

    def extended(self, found: Iterable[Any], gaps_allowed: bool) -> "Labels":
        """These labels, and after them one spelling of each new value, so that every code keeps its meaning."""
        filled = (value for value in found if value is not None and value == value)
        new = {key_of(label): label.strip() for label in sorted(map(label_of, filled), reverse=True)}
        unwanted = GAP_WORDS if gaps_allowed else ()
        added = [new[key] for key in sorted(new) if key not in self._codes_by_key and key not in unwanted]
        return Labels([*self, *added]) if added else self

    def code(self, value: Any, gaps_allowed: bool) -> float:
        """The value's code, and NaN for an empty cell."""
        if value is None or value != value:
            return np.nan
        if (code := self._codes_by_label.get(label := label_of(value))) is not None:
            return code
        key = key_of(label)
        if isinstance(value, float) and "." in key and key not in self._codes_by_key:  # pandas reads 0.50 as 0.5.
            key = next((known for known in self._codes_by_key if known.replace(",", ".").rstrip("0") == key), key)
        return self._codes_by_key.get(key, np.nan if gaps_allowed and key in GAP_WORDS else UNSEEN)

    @cached_property
    def _codes_by_label(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self)}

    @cached_property
    def _codes_by_key(self) -> dict[str, int]:
        return {key_of(label): code for code, label in enumerate(self)}


Categories = dict[int, Labels]  # By their column's position among the features.


class Field(NamedTuple):
    """One column of the training table, whether the model uses it or not."""

    name: str
    role: str = NUMBER
    unit: str = ""  # What is written beside each number, such as "%" or "$".
    labels: Labels = Labels()  # Of a category.


class Column(NamedTuple):
    """One column of a table, once it is read."""

    name: Any  # Its position, if it has no name.
    role: str  # "number", "category" or "time".
    values: np.ndarray  # Numbers or codes in float64, with NaN for a gap or a word. Times are datetime64[us].
    labels: Sequence[str] = ()  # The text of each of a category's codes.
    words: Mapping[int, str] = {}  # The text of each word among numbers, by its row.
    is_duration: bool = False  # Its numbers are seconds.


@dataclass(frozen=True)
class Accepts:
    """The kinds of input that a detector takes, beside tables of numbers."""

    gaps: bool = False
    categories: bool = True  # Without them a frame's columns get no roles, and must keep their order.
    sparse: bool = False
    sequences_and_images: bool = False
    any_size: bool = False  # It takes only photographs, each at its own size.
    streams: bool = False  # Its first rows are only a start, so a column that is empty in them may hold numbers later.
    logs: bool = False  # Its rows have times and machines, and it watches counters.


@dataclass(frozen=True)
class Schema:
    """It is learned once, from the training data, and settles whatever later input leaves open."""

    owner: str = ""  # The detector's name, for messages.
    row_shape: tuple[int, ...] = ()
    accepts: Accepts = Accepts()
    fields: tuple[Field, ...] = ()  # An array has none.
    has_header: bool | None = None  # Whether the fields' names are the table's own. None if it was no table.
    separator: str | None = None  # Between the cells of a text file.
    decimal: str | None = None
    date_spellings: tuple[str, ...] = ()  # Those that fit a log's times, if they were text in another form than ISO's.
    zone: str | None = None  # Of a log's times.
    machine_order: Sequence[str] = ()
    long_columns: Sequence[str] = ()  # A long table's channel and value. Its fields are the wide table's.
    spare_column: bool = False  # Whether rows to be scored may have one more column, as a precomputed kernel's do.
    levels: Levels | None = None  # Of training photographs with more than 8 bits.

    def uses(self, role: str) -> bool:
        return role in (NUMBER, CATEGORY) or (role == COUNTER and self.accepts.logs)

    @cached_property
    def features(self) -> list[Field]:
        """The fields that the model uses, in the order of a row's values."""
        return [field for field in self.fields if self.uses(field.role)]

    @cached_property
    def names(self) -> list[str] | None:
        return [field.name for field in self.features] if self.has_header else None

    @property
    def column_names(self) -> list[str] | None:
        """The ``names``, but for a list or a struct that of the whole in place of those of its parts."""
        wholes = [field.name for field in self.fields if field.role == NESTED]
        return self.names and list(
            {
                next((whole for whole in wholes if name.startswith((f"{whole}[", f"{whole}."))), name): None
                for name in self.names
            }
        )

    @cached_property
    def list_lengths(self) -> dict[str, int]:
        """Of each column of vectors that the model uses."""
        wholes = tuple({*(self.column_names or ())} - {*(self.names or ())})
        parts = (field.name for field in self.fields if field.name.startswith(wholes) and field.name.endswith("]"))
        return dict(Counter(name.rpartition("[")[0] for name in parts))

    @cached_property
    def categories(self) -> Categories:
        return {at: field.labels for at, field in enumerate(self.features) if field.role == CATEGORY}

    @cached_property
    def time(self) -> list[str]:
        """The name of a log's column of times, or those of its dates and its times of day."""
        return [field.name for field in self.fields if field.role == CLOCK]

    @cached_property
    def machine(self) -> list[str]:
        """The names of the columns that tell a log's machines apart, in the order in which the user gave them."""
        return [*self.machine_order] or [field.name for field in self.fields if field.role == MACHINE]

    @property
    def left_out(self) -> list[str]:
        """Each column that the model does not use, with its role. A list or a struct is used through its parts."""
        used = set(self.column_names or ())
        return [f"{name} ({role})" for name, role, *_ in self.fields if not self.uses(role) and name not in used]

    @property
    def channels(self) -> int:
        """A table's features, or the channels of a sequence or an image."""
        return self.row_shape[channel_axis(len(self.row_shape) + 1) - 1]

    @property
    def reads_photographs(self) -> bool:
        """Whether even arrays must go through the reader of photographs."""
        return self.accepts.any_size or self.levels is not None

    def with_fields(self, fields: Iterable[Field]) -> "Schema":
        """The schema of a table with these columns."""
        schema = replace(self, fields=tuple(fields))
        return replace(schema, row_shape=(len(schema.features),))

    def with_later_columns(self, names: Iterable[str], part: str = "file") -> "Schema":
        """The schema that also has these columns. Those that are new are left out."""
        known = {name_key(field.name) for field in self.fields}
        new = (Field(name, f"not in the first {part}") for name in sorted({*names}) if name_key(name) not in known)
        return replace(self, fields=(*self.fields, *new))

    def describe(self, column: int) -> str:
        return f"column {column}" if self.names is None else f"column {self.names[column]!r}"

    def checked_digest(self, rows: Rows, before: int = 0) -> int:
        """Returns the digest of rows that hold no forbidden value. So many rows of ``X`` came ``before`` them."""
        finite, digest = rows.survey()
        if not finite:
            self.require_finite(rows, before)
        return digest

    def allows(self, values: Any) -> bool:
        """Whether what ``Rows.stored`` returned holds no infinity and, unless gaps are accepted, no NaN."""
        if is_finite(values):
            return True
        return self.accepts.gaps and not is_sparse(values) and not library_of(values).isinf(values).any()

    def require_finite(self, rows: Rows, before: int = 0) -> None:
        """Raises an error that names the first column and row with infinity or, unless gaps are accepted, NaN."""
        forbidden = np.isinf if self.accepts.gaps else lambda values: ~np.isfinite(values)
        first, counts = None, np.zeros(rows.width, int)
        for chunk in rows.chunks(max(1, CHUNK_VALUES // rows.width)):
            if self.allows(rows.stored(chunk)):
                continue
            bad = forbidden(values := rows.host(chunk).reshape(-1, rows.width))
            counts += bad.sum(0)
            if first is None and bad.any():
                row, column = divmod(int(bad.argmax()), rows.width)
                first, is_gap = before + chunk.start + row, np.isnan(values[row, column])
        if first is not None:
            place = f"row {first}" if counts[column] == 1 else f"{counts[column]} rows (the first is row {first})"
            what, cure = ("NaN", "fit with missing='impute'") if is_gap else ("infinite", "replace the value")
            raise ValueError(f"X's {self._describe_value(column)} is {what} in {place}. Drop such rows, or {cure}.")

    def require_shape(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != self.row_shape and not (self.spare_column and shape[1:] == (self.row_shape[0] + 1,)):
            if len(self.row_shape) > 1:
                raise ValueError(f"X has shape {shape}, but {self.owner} expects (rows, {str(self.row_shape)[1:]}.")
            require_known_layout(self.owner, shape, tables_only=True)
            raise ValueError(
                f"X has {shape[1]} features, but {self.owner} is expecting {self.row_shape[0]} features as input."
            )
        if not shape[0]:
            raise ValueError(f"X has no rows (0 sample(s), shape={shape}): there is nothing to score.")

    def state(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return own | {"accepts": vars(self.accepts), "levels": self.levels and vars(self.levels)}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Schema":
        parts: dict[str, Any] = {
            "row_shape": (shape := tuple(state["row_shape"])),
            "accepts": Accepts(**state["accepts"]),
            "fields": tuple(
                Field(str(name), str(role), str(unit), Labels(map(str, labels)))
                for name, role, unit, labels in state["fields"]
            ),
            "levels": state["levels"] and Levels.restore(state["levels"]),
        }
        for name in ("date_spellings", "machine_order", "long_columns"):
            parts[name] = tuple(map(str, state.get(name, ())))
        parts |= {name: state[name] and str(state[name]) for name in ("separator", "decimal", "zone")}
        if not all(isinstance(size, int) and size > 0 for size in shape) or not 0 < len(shape) < 4:
            raise ValueError(f"its rows cannot have shape {shape}")
        schema = cls(**state | parts)
        if (schema.fields or schema.has_header) and len(schema.features) != schema.channels:
            raise ValueError(f"it has {len(schema.features)} names for {schema.channels} columns")
        return schema

    def _describe_value(self, position: int) -> str:
        if len(self.row_shape) == 1:
            return self.describe(position)
        place = [int(index) for index in np.unravel_index(position, self.row_shape)]
        if len(place) == 2:
            return f"{self.describe(place[1])} at step {place[0]}"
        return f"channel {place[0]} at pixel ({place[1]}, {place[2]})"


def require_known_layout(owner: str, shape: tuple[int, ...], tables_only: bool) -> None:
    if not 2 <= len(shape) <= (2 if tables_only else 4):
        wanted = "a table of rows and columns" + ("" if tables_only else ", sequences (N×T×C) or images (N×C×H×W)")
        hint = " Reshape your data: X.reshape(1, -1) is one row, and X.reshape(-1, 1) one column." * (len(shape) == 1)
        raise ValueError(f"For {owner}, X must be {wanted}, but has shape {shape}.{hint}")
    if len(shape) == 4 and shape[3] in (1, 3, 4) and min(shape[1:3]) > 4:
        raise ValueError(
            f"Images must be N×C×H×W, but X has shape {shape}. Move the channels: X.transpose(0, 3, 1, 2)."
        )
    if 0 in shape[1:]:
        raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
