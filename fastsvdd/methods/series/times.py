"""Reads the times of a log's rows."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data import cells, roles

HOUR, DAY = 3600e6, 86400e6  # In microseconds, which a float64 holds exactly for centuries.
_OFFSET = r"(:\d\d(\.\d+)?) ?(Z|UTC|[+-]\d\d(:?\d\d)?)$"
_DIGITS_OF_A_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_NAMES_OF_TIME = ("time", "timestamp", "t", "seconds")


class Times(NamedTuple):
    """An empty cell has NaN, or once ``filled`` the time of the row before it."""

    ticks: np.ndarray  # Microseconds, or the column's own numbers if they are no dates.
    local: np.ndarray | None  # What a clock on the wall showed. Plain numbers have none.
    is_naive: bool  # Whether the ticks are such local times, which jump with summer time.
    shown: pa.Array  # As incidents report them.

    def take(self, rows: np.ndarray | slice) -> "Times":
        shown = self.shown[rows] if isinstance(rows, slice) else self.shown.take(rows)
        return Times(self.ticks[rows], None if self.local is None else self.local[rows], self.is_naive, shown)

    def filled(self) -> "Times":
        if not (is_empty := np.isnan(self.ticks)).any():
            return self
        return self.take(np.maximum.accumulate(np.where(is_empty, 0, np.arange(len(is_empty)))))

    def at(self, row: int) -> Any:
        return self.shown[row].as_py()


def holds_times(name: str, column: pa.Array) -> bool:
    """Whether the column holds dates, or rising numbers under a name such as "time"."""
    kind = roles.role_of(name, column).kind
    if kind in (roles.NUMBER, roles.IDENTIFIER) and roles.name_key(name) in _NAMES_OF_TIME:
        changes = np.diff(cells.read_numbers(column, cells.decimal_mark([column]) or ".")[0])
        return bool((changes > 0).sum() > 9 * (changes < 0).sum())
    return kind == roles.TIME


def read_times(name: str, column: pa.Array, zone: str | None, reader: cells.TimeReader) -> Times:
    """Times with a zone get their local time from ``zone``, the training data's, if that had one."""
    kind = column.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        own_zone = getattr(kind, "tz", None)
        exact = (
            column if kind == pa.timestamp("us", own_zone) else column.cast(pa.timestamp("us", own_zone), safe=False)
        )
        ticks = _ticks(exact)
        local = (
            ticks if own_zone is None else _ticks(pc.local_timestamp(exact.cast(pa.timestamp("us", zone or own_zone))))
        )
        return Times(ticks, local, own_zone is None, column if pa.types.is_date(kind) else exact)
    if pa.types.is_duration(kind):
        exact = column.cast(pa.duration("us"), safe=False)
        return Times(_ticks(exact), None, False, exact)

    text = cells.without_gaps(column)
    sample = cells.sample_of(text)
    if not cells.matches(sample, f"{cells.TIME_LIKE}|{cells.UNIX_TIME}|{_DIGITS_OF_A_DATE}").any():
        numbers, is_word = cells.read_numbers(column, cells.decimal_mark([sample]) or ".")
        _require_read(name, column, is_word | np.isinf(numbers))
        return Times(numbers, None, False, column if cells.is_numeric(column) else pa.array(numbers, from_pandas=True))

    exact = pa.array(reader.read(text), from_pandas=True)
    _require_read(name, column, np.asarray(pc.and_(exact.is_null(), text.is_valid())))
    has_offset = cells.matches(sample, _OFFSET).any()
    if not has_offset and not cells.matches(sample, cells.UNIX_TIME).any():
        return read_times(name, exact, zone, reader)
    times = read_times(name, exact.cast(pa.timestamp("us", "UTC")), zone, reader)
    if has_offset and zone is None:
        on_the_wall = cells.TimeReader().read(pc.replace_substring_regex(text, _OFFSET, r"\1"))
        times = times._replace(local=_ticks(pa.array(on_the_wall, from_pandas=True)))
    return times._replace(shown=column) if cells.is_numeric(column) else times


def _ticks(times: pa.Array) -> np.ndarray:
    return times.view(pa.int64()).to_numpy(zero_copy_only=False).astype(np.float64)


def _require_read(name: str, column: pa.Array, is_unread: np.ndarray) -> None:
    if is_unread.any():
        row = int(is_unread.argmax())
        raise ValueError(
            f"Column {name!r} has {column[row].as_py()!r} in row {row}, which cannot be read as a time. Correct it, "
            "or convert the column to times or numbers."
        )
