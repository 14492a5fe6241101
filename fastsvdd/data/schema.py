"""What a model expects of its input, and the errors for input that differs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fastsvdd.data.categories import Categories, Labels, distinct_labels, find_categories
from fastsvdd.data.frames import column_names, is_frame, read_frame, text_columns
from fastsvdd.data.images import ImageRows, Levels, Photographs, names_photographs
from fastsvdd.data.rows import ALL, ArrayRows, Rows, Selection, SparseRows, channel_axis, is_finite, read_array
from fastsvdd.data.windows import NamedWindows
from fastsvdd.runtime.array_ops import CHUNK_VALUES
from fastsvdd.runtime.distributed import Group
from fastsvdd.runtime.native import is_tensor
from fastsvdd.runtime.reporting import warn

_MOST_STREAMED_LABELS = 1 << 16  # A stream adds no values to a column with so many, so that its memory is bounded.


class Column(NamedTuple):
    """One column of a table, once it is read."""

    name: Any  # Its position, if it has no name.
    role: str  # "number", "category" or "time".
    values: np.ndarray  # Numbers or codes in float64, with NaN for a gap or a word. Times are datetime64[us].
    labels: Sequence[str] | None = None  # The text of each of a category's codes.
    words: Mapping[int, str] = {}  # The text of each word among numbers, by its row.
    is_duration: bool = False  # Its numbers are seconds.


class NamedRows(Rows):
    """Rows whose columns have names, and whose categories are already codes."""

    def __init__(self, rows: Rows, names: list[str], categories: Categories) -> None:
        self._rows, self.shape, self.names, self.categories = rows, rows.shape, names, categories

    def host(self, selection: Selection = ALL) -> np.ndarray:
        return self._rows.host(selection)


@dataclass(frozen=True)
class Accepts:
    """The kinds of input that a detector takes, beside tables of numbers."""

    gaps: bool = False
    categories: bool = True
    sparse: bool = False
    sequences_and_images: bool = False
    any_size: bool = False  # It takes only photographs, each at its own size.


@dataclass(frozen=True)
class Schema:
    owner: str  # The detector's name, for messages.
    row_shape: tuple[int, ...]
    accepts: Accepts
    names: list[str] | None = None
    categories: Categories = field(default_factory=dict)
    spare_column: bool = False  # Whether rows to be scored may have one more column, as a precomputed kernel's do.
    levels: Levels | None = None  # Of training photographs with more than 8 bits.

    @property
    def channels(self) -> int:
        """A table's columns, or the channels of a sequence or an image. Names and categories belong to these."""
        return self.row_shape[channel_axis(len(self.row_shape) + 1) - 1]

    @property
    def reads_photographs(self) -> bool:
        """Whether even arrays must go through the reader of photographs."""
        return self.accepts.any_size or self.levels is not None

    @classmethod
    def learn(cls, owner: str, X: Any, accepts: Accepts, group: Group) -> tuple["Schema", Rows]:
        """Returns the schema of training data, which every rank must share, and this rank's rows."""
        if not isinstance(X, Rows) and (accepts.any_size or (accepts.sequences_and_images and names_photographs(X))):
            X = ImageRows.for_training(Photographs(X), accepts.any_size)
        if isinstance(X, ImageRows):  # The first rank's photographs decide how all are read.
            row_shape, levels = group.gather((X.row_shape, X.levels))[0]
            return cls(owner, row_shape, accepts, levels=levels), X.read_as(row_shape, levels)
        rows = None if is_frame(X) else _rows_of(X, owner, accepts)
        shape = tuple(X.shape) if rows is None else rows.shape
        if shape[:1] != (0,):
            _require_known_layout(owner, shape, not (accepts.sequences_and_images or isinstance(X, Rows)))
        layouts = [layout for count, layout in group.gather((shape[0], (shape[1:], _names_of(X)))) if count]
        if not layouts:
            raise ValueError(f"X has no rows (0 sample(s), shape={shape}): there is nothing to fit.")
        row_shape, names = layouts[0]
        if layouts.count(layouts[0]) < len(layouts):
            other = next(layout for layout in layouts if layout != layouts[0])
            raise ValueError(f"The processes' columns differ: {names or row_shape} and {other[1] or other[0]}.")

        text = text_columns(X) if rows is None and shape[0] and accepts.categories else {}
        categories = X.categories if isinstance(X, NamedRows) else find_categories(text, accepts.gaps, group)
        schema = cls(owner, row_shape, accepts, names, categories)
        if not shape[0]:
            return schema, ArrayRows(np.empty((0, *row_shape)))
        return schema, ArrayRows(read_frame(X, categories, accepts.gaps)) if rows is None else rows

    def read(self, X: Any) -> Rows:
        """The rows of new data, if it has the training data's columns."""
        if len(self.row_shape) == 3 and not isinstance(X, Rows) and (self.reads_photographs or names_photographs(X)):
            X = ImageRows.of(Photographs(X), self.row_shape, self.levels)
        if is_frame(X):
            self._require_shape(tuple(X.shape), column_names(X))
            return ArrayRows(read_frame(X, self.categories, self.accepts.gaps))
        if self.categories and not isinstance(X, Rows):
            names = ", ".join(map(self.describe, self.categories))
            raise TypeError(f"The model has categories ({names}), so X must be a pandas, polars or Arrow table.")
        rows = _rows_of(X, self.owner, self.accepts)
        self._require_shape(rows.shape, self.names if rows is X else X.columns if type(X) is NamedWindows else None)
        return rows

    def with_categories_of(self, X: Any) -> "Schema":
        """This schema, with the new values of ``X`` after each column's known categories."""
        if not is_frame(X) or not self.categories or column_names(X) != self.names:
            return self
        extended = {
            position: self.categories[position].extended(distinct_labels(column), self.accepts.gaps)
            for position, column in text_columns(X).items()
            if position in self.categories and len(self.categories[position]) < _MOST_STREAMED_LABELS
        }
        return replace(self, categories=self.categories | extended)

    def describe(self, column: int) -> str:
        return f"column {column}" if self.names is None else f"column {self.names[column]!r}"

    def checked_digest(self, rows: Rows) -> int:
        """Returns the digest of rows that hold no forbidden value."""
        finite, digest = rows.survey()
        if not finite:
            self.require_finite(rows)
        return digest

    def require_finite(self, rows: Rows) -> None:
        """Raises an error that names the first column and row with infinity or, unless gaps are accepted, NaN."""
        column, first, count, what = -1, 0, 0, ""
        for chunk in rows.chunks(max(1, CHUNK_VALUES // rows.width)):
            stored = rows.stored(chunk)
            if not stored.isinf().any() if self.accepts.gaps and is_tensor(stored) else is_finite(stored):
                continue
            values = rows.host(chunk).reshape(-1, rows.width)
            if column < 0:
                bad = np.isinf(values) if self.accepts.gaps else ~np.isfinite(values)
                if not bad.any():
                    continue
                row, column = divmod(int(bad.argmax()), rows.width)
                first, what = chunk.start + row, "NaN" if np.isnan(values[row, column]) else "infinite"
            count += int((np.isnan if what == "NaN" else np.isinf)(values[:, column]).sum())
        if count:
            place = f"row {first}" if count == 1 else f"{count} rows (the first is row {first})"
            cure = "fit with missing='impute'" if what == "NaN" else "replace the value"
            raise ValueError(f"X's {self._describe_value(column)} is {what} in {place}. Drop such rows, or {cure}.")

    def state(self) -> dict[str, Any]:
        parts = {"accepts": vars(self.accepts), "levels": self.levels and vars(self.levels)}
        return {**vars(self), **parts, "categories": list(self.categories.items())}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Schema":
        shape, categories = tuple(state["row_shape"]), {at: Labels(labels) for at, labels in state["categories"]}
        if not all(isinstance(size, int) and size > 0 for size in shape) or not 0 < len(shape) < 4:
            raise ValueError(f"its rows cannot have shape {shape}")
        accepts, spare_column = Accepts(**state["accepts"]), bool(state["spare_column"])
        levels = Levels.restore(state["levels"]) if state.get("levels") else None
        schema = cls(state["owner"], shape, accepts, state["names"], categories, spare_column, levels)
        if schema.names is not None and len(schema.names) != schema.channels:
            raise ValueError(f"it has {len(schema.names)} names for {schema.channels} columns")
        return schema

    def _describe_value(self, position: int) -> str:
        if len(self.row_shape) == 1:
            return self.describe(position)
        place = [int(index) for index in np.unravel_index(position, self.row_shape)]
        if len(place) == 2:
            return f"{self.describe(place[1])} at step {place[0]}"
        return f"channel {place[0]} at pixel ({place[1]}, {place[2]})"

    def _require_shape(self, shape: tuple[int, ...], names: list[str] | None) -> None:
        if names != self.names and names is not None and self.names is not None:
            raise ValueError(
                f"X's columns differ from those at fit: {_differences(names, self.names)}. "
                "Pass X[list(model.feature_names_in_)]."
            )
        if shape[1:] != self.row_shape and not (self.spare_column and shape[1:] == (self.row_shape[0] + 1,)):
            if len(self.row_shape) > 1:
                raise ValueError(f"X has shape {shape}, but {self.owner} expects (rows, {str(self.row_shape)[1:]}.")
            _require_known_layout(self.owner, shape, tables_only=True)
            raise ValueError(
                f"X has {shape[1]} features, but {self.owner} is expecting {self.row_shape[0]} features as input."
            )
        if not shape[0]:
            raise ValueError(f"X has no rows (0 sample(s), shape={shape}): there is nothing to score.")
        # These are scikit-learn's words, so that callers' filters for its warnings apply.
        if names is None and self.names is not None:
            warn(f"X does not have valid feature names, but {self.owner} was fitted with feature names")
        elif names is not None and self.names is None:
            warn(f"X has feature names, but {self.owner} was fitted without feature names")


def _rows_of(X: Any, owner: str, accepts: Accepts) -> Rows:
    rows = read_array(X)
    if isinstance(rows, SparseRows) and not accepts.sparse:
        raise TypeError(f"{owner} does not take sparse input. Pass X.toarray(), or use a kernel method.")
    return rows


def _names_of(X: Any) -> list[str] | None:
    if isinstance(X, NamedRows | NamedWindows):
        return X.names if isinstance(X, NamedRows) else X.columns
    return column_names(X) if is_frame(X) else None


def _differences(names: list[str], expected: list[str]) -> str:
    known, given, faults = set(expected), set(names), []
    if missing := [name for name in expected if name not in given]:
        faults.append(f"it lacks {_some(missing)}")
    if unknown := [name for name in names if name not in known]:
        faults.append(f"it has {_some(unknown)}, which the training data had not")
    moved = [name for name, other in zip(names, expected, strict=False) if name != other]
    return ", and ".join(faults) or (f"{_some(moved)} are in another order" if moved else "a name is repeated")


def _require_known_layout(owner: str, shape: tuple[int, ...], tables_only: bool) -> None:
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


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
