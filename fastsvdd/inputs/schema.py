"""What a model expects of its input, and the errors for input that differs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastsvdd.distributed import Group
from fastsvdd.inputs.arrays import read_array
from fastsvdd.inputs.frames import Categories, column_names, find_categories, is_frame, read_frame
from fastsvdd.inputs.rows import ArrayRows, Rows


@dataclass
class Schema:
    owner: str  # The detector's name, for messages.
    row_shape: tuple[int, ...]
    names: list[str] | None = None
    categories: Categories = field(default_factory=dict)

    @classmethod
    def learn(cls, owner: str, X: Any, group: Group, categorical: bool) -> tuple["Schema", Rows]:
        """The schema of training data, which all of the group's shards must share, and this shard's rows."""
        frame = is_frame(X)
        if not frame:
            rows = X if isinstance(X, Rows) else read_array(X)
        shape = tuple(X.shape) if frame else rows.shape
        if shape[:1] != (0,):
            _require_table(shape)
        layout = (frame, shape[1:], column_names(X) if frame else None)
        shards = group.gather((shape[0], layout))
        layouts = [layout for count, layout in shards if count]
        if not layouts:
            raise ValueError(f"X has no rows (0 sample(s), shape={shape}): there is nothing to fit.")
        if other := next((layout for layout in layouts if layout != layouts[0]), None):
            raise ValueError(f"The processes' columns differ: {layouts[0][2] or layouts[0][1]} and {other[2] or other[1]}.")

        any_frame, row_shape, names = layouts[0]
        schema = cls(owner, row_shape, names)
        if any_frame and categorical:
            schema.categories = find_categories(X if shape[0] else None, names, group)
        if not shape[0]:
            return schema, ArrayRows(np.empty((0, *row_shape)))
        return schema, ArrayRows(read_frame(X, schema.categories)) if frame else rows

    def read(self, X: Any) -> Rows:
        """The rows of new data, if it has the training data's columns."""
        if type(X) is not np.ndarray and is_frame(X):
            self._require_names(column_names(X))
            self._require_shape(tuple(X.shape))
            return ArrayRows(read_frame(X, self.categories))
        if self.categories:
            names = ", ".join(map(self.describe, self.categories))
            raise TypeError(f"The model has categories ({names}), so X must be a pandas or polars frame.")
        rows = X if isinstance(X, Rows) else read_array(X)
        self._require_shape(rows.shape)
        return rows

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
            raise ValueError(f"X's {self.describe(column)} is {what} in {place}. Drop such rows, or {cure}.")

    def state(self) -> dict[str, Any]:
        return {"row_shape": self.row_shape, "names": self.names, "categories": list(self.categories.items())}

    @classmethod
    def restore(cls, owner: str, state: dict[str, Any]) -> "Schema":
        return cls(owner, tuple(state["row_shape"]), state["names"], dict(state["categories"]))

    def _require_shape(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != self.row_shape:
            _require_table(shape)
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


def _require_table(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        hint = " Reshape your data: X.reshape(1, -1) is one row, and X.reshape(-1, 1) one column." * (len(shape) == 1)
        raise ValueError(f"X must be a table of rows and columns, but has shape {shape}.{hint}")
    if shape[1] == 0:
        raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
