"""What a model expects of its input, and the errors for input that differs."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastsvdd.distributed import Group
from fastsvdd.inputs.arrays import read_array
from fastsvdd.inputs.frames import Categories, column_names, extend_categories, find_categories, is_frame, read_frame
from fastsvdd.inputs.rows import ALL, ArrayRows, Rows, Selection, channel_axis


class NamedRows(Rows):
    """Rows whose columns have names, and whose categories are already codes. The command line reads these."""

    def __init__(self, rows: Rows, names: list[str], categories: Categories) -> None:
        self._rows, self.shape, self.names, self.categories = rows, rows.shape, names, categories

    def host(self, selection: Selection = ALL) -> np.ndarray:
        return self._rows.host(selection)


@dataclass
class Schema:
    owner: str  # The detector's name, for messages.
    row_shape: tuple[int, ...]
    names: list[str] | None = None
    categories: Categories = field(default_factory=dict)

    @property
    def channels(self) -> int:
        """A table's columns, or the channels of a sequence or an image. Names and categories belong to these."""
        return self.row_shape[channel_axis(len(self.row_shape) + 1) - 1]

    @classmethod
    def learn(cls, owner: str, X: Any, group: Group, numeric_tables_only: bool) -> tuple["Schema", Rows]:
        """The schema of training data, which all of the group's shards must share, and this shard's rows."""
        frame = X if is_frame(X) else None
        if frame is None:
            rows = X if isinstance(X, Rows) else read_array(X)
        shape = rows.shape if frame is None else tuple(X.shape)
        if shape[:1] != (0,):
            _require_known_layout(owner, shape, numeric_tables_only and not isinstance(X, Rows))
        layout = (frame is not None, shape[1:], None if frame is None else column_names(frame))
        shards = group.gather((shape[0], layout))
        layouts = [layout for count, layout in shards if count]
        if not layouts:
            raise ValueError(f"X has no rows (0 sample(s), shape={shape}): there is nothing to fit.")
        if other := next((layout for layout in layouts if layout != layouts[0]), None):
            raise ValueError(
                f"The processes' columns differ: {layouts[0][2] or layouts[0][1]} and {other[2] or other[1]}."
            )

        any_frame, row_shape, names = layouts[0]
        schema = (
            cls(owner, row_shape, X.names, X.categories) if isinstance(X, NamedRows) else cls(owner, row_shape, names)
        )
        if any_frame and not numeric_tables_only:
            schema.categories = find_categories(frame if shape[0] else None, names, group)
        if not shape[0]:
            return schema, ArrayRows(np.empty((0, *row_shape)))
        return schema, rows if frame is None else schema._read_frame(frame)

    def read(self, X: Any) -> Rows:
        """The rows of new data, if it has the training data's columns."""
        if type(X) is not np.ndarray and is_frame(X):
            self._require_names(column_names(X))
            self._require_shape(tuple(X.shape))
            return self._read_frame(X)
        if self.categories and not isinstance(X, Rows):
            names = ", ".join(map(self.describe, self.categories))
            raise TypeError(f"The model has categories ({names}), so X must be a pandas or polars frame.")
        rows = X if isinstance(X, Rows) else read_array(X)
        self._require_shape(rows.shape)
        return rows

    def with_categories_of(self, X: Any) -> "Schema":
        """This schema, and after each column's known categories the new ones in ``X``, as far as there is room."""
        if not is_frame(X) or not self.categories or column_names(X) != self.names:
            return self
        return replace(self, categories=extend_categories(X, self.categories))

    def describe(self, column: int) -> str:
        return f"column {column}" if self.names is None else f"column {self.names[column]!r}"

    def require_finite(self, rows: Rows, allow_gaps: bool = False, cure: str = "") -> None:
        """Raises an error that names the first column and row with infinity or, unless gaps are allowed, NaN."""
        column, first, count, what = -1, 0, 0, ""
        for chunk in rows.chunks():
            values = rows.host(chunk).reshape(-1, rows.width)
            if column < 0:
                if np.isfinite(values).all():
                    continue
                bad = np.isinf(values) if allow_gaps else ~np.isfinite(values)
                if not bad.any():
                    continue
                row, column = divmod(int(bad.argmax()), rows.width)
                first, what = chunk.start + row, "NaN" if np.isnan(values[row, column]) else "infinite"
            count += int((np.isnan if what == "NaN" else np.isinf)(values[:, column]).sum())
        if count:
            place = f"row {first}" if count == 1 else f"{count} rows (the first is row {first})"
            cure = cure if what == "NaN" else "replace the value"
            raise ValueError(f"X's {self._describe_value(column)} is {what} in {place}. Drop such rows, or {cure}.")

    def state(self) -> dict[str, Any]:
        return {"row_shape": self.row_shape, "names": self.names, "categories": list(self.categories.items())}

    @classmethod
    def restore(cls, owner: str, state: dict[str, Any]) -> "Schema":
        schema = cls(owner, tuple(state["row_shape"]), state["names"], dict(state["categories"]))
        if (
            not all(isinstance(size, int) and size > 0 for size in schema.row_shape)
            or not 0 < len(schema.row_shape) < 4
        ):
            raise ValueError(f"its rows cannot have shape {schema.row_shape}")
        if schema.names is not None and len(schema.names) != schema.channels:
            raise ValueError(f"it has {len(schema.names)} names for {schema.channels} columns")
        return schema

    def _read_frame(self, frame: Any) -> Rows:
        return ArrayRows(read_frame(frame, self.categories))

    def _describe_value(self, position: int) -> str:
        if len(self.row_shape) == 1:
            return self.describe(position)
        place = [int(index) for index in np.unravel_index(position, self.row_shape)]
        if len(place) == 2:
            return f"{self.describe(place[1])} at step {place[0]}"
        return f"channel {place[0]} at pixel ({place[1]}, {place[2]})"

    def _require_shape(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != self.row_shape:
            if len(self.row_shape) > 1:
                raise ValueError(f"X has shape {shape}, but {self.owner} expects (rows, {str(self.row_shape)[1:]}.")
            _require_known_layout(self.owner, shape, tables_only=True)
            raise ValueError(
                f"X has {shape[1]} features, but {self.owner} is expecting {self.row_shape[0]} features as input."
            )
        if not shape[0]:
            raise ValueError(f"X has no rows (0 sample(s), shape={shape}): there is nothing to score.")

    def _require_names(self, names: list[str] | None) -> None:
        if names is None or self.names is None or names == self.names:
            return
        known, given = set(self.names), set(names)
        faults = []
        if missing := [name for name in self.names if name not in given]:
            faults.append(f"it lacks {_some(missing)}")
        if unknown := [name for name in names if name not in known]:
            faults.append(f"it has {_some(unknown)}, which the training data had not")
        if not faults:
            moved = [name for name, expected in zip(names, self.names, strict=False) if name != expected]
            faults.append(f"{_some(moved)} are in another order" if moved else "a name is repeated")
        raise ValueError(
            f"X's columns differ from those at fit: {', and '.join(faults)}. Pass X[list(model.feature_names_in_)]."
        )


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
