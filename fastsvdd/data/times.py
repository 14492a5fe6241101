"""Reads a column of times, however they are spelled."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data import cells
from fastsvdd.data.rows import Times

_DATE_SPELLINGS = (
    *("%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d-%b-%y"),  # These come first, since %Y would take 24 for the year 24.
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%d-%b", "%Y-%m", ""),
)
_CLOCK_SPELLINGS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
# In place of spellings: the times count from a start of their own, and stay numbers even if they look like dates.
PLAIN_NUMBERS = ("numbers",)
_EPOCH = datetime(1970, 1, 1)
_FRACTION = r"(:\d\d:\d\d)[.,](\d+)"
_OFFSET = r"(:\d\d(?:[.,]\d+)?) ?(Z|UTC|[+-]\d\d(?::?\d\d)?)$"


class TimeReader:
    """Reads one column's times, a batch after another. It begins with the spellings and the zone of training.

    Where several spellings fit, as day/month and month/day may, it takes the one under which the times move most
    smoothly. A spelling that one batch has ruled out is not tried again while another fits.
    """

    def __init__(self, date_spellings: Sequence[str] = (), zone: str | None = None) -> None:
        self.date_spellings, self._zone = tuple(date_spellings), zone
        self._has_read_dates = False  # From then on, a batch without any is garbled.

    def read(self, column: pa.Array) -> tuple[Times, np.ndarray]:
        """The times, and where the cells are that hold something else."""
        kind, unread = column.type, np.zeros(len(column), bool)
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return self._of_timestamps(column), unread
        if pa.types.is_duration(kind):
            exact = column.cast(pa.duration("us"), safe=False)
            return Times(_ticks(exact), None, False, exact), unread

        text = cells.without_gaps(column)
        sample = cells.sample_of(text)
        if self.date_spellings == PLAIN_NUMBERS:
            sample = sample[:0]
        if cells.matches(sample, cells.UNIX_TIME).sum() > len(sample) / 2:
            times = self._of_timestamps(_from_unix(text))
            times = times._replace(shown=column) if cells.is_numeric(column) else times
        elif (
            self._has_read_dates
            or cells.matches(sample, cells.TIME_LIKE).any()
            or cells.matches(sample, cells.DATE_DIGITS).sum() > len(sample) / 2
        ):
            times = self._of_text(text, cells.matches(sample, _OFFSET).any())
        else:
            numbers = cells.read_numbers(column, cells.decimal_mark([sample]) or ".")[0]
            shown = column if cells.is_numeric(column) else pa.array(numbers, from_pandas=True)
            times = Times(numbers, None, False, shown)
        self._has_read_dates = times.local is not None
        return times, ~np.isfinite(times.ticks) & np.asarray(text.is_valid())

    def dates(self, column: pa.Array) -> np.ndarray:
        """The times as ``datetime64[us]``, with NaT for any other cell. Those with a zone are in UTC."""
        times = self.read(column)[0]
        return (times.ticks + (np.nan if times.local is None else 0)).astype("datetime64[us]")

    def _of_timestamps(self, column: pa.Array) -> Times:
        """Times with a zone get their local time from the zone of training, if that had one."""
        zone = getattr(column.type, "tz", None)
        exact = column if column.type == (kind := pa.timestamp("us", zone)) else column.cast(kind, safe=False)
        ticks = _ticks(exact)
        local = _ticks(pc.local_timestamp(exact.cast(pa.timestamp("us", self._zone or zone)))) if zone else ticks
        return Times(ticks, local, zone is None, column if pa.types.is_date(column.type) else exact)

    def _of_text(self, text: pa.Array, has_offsets: np.bool_) -> Times:
        if not has_offsets:
            return self._of_timestamps(self._on_the_wall(text))
        local = self._on_the_wall(pc.replace_substring_regex(text, _OFFSET, r"\1"))
        offsets, which = cells.distinct(pc.replace_substring_regex(text, f"^.*{_OFFSET}|.*", r"\2"))
        ahead = np.array([_minutes_in(offset or "") for offset in offsets], "timedelta64[m]")[which]
        times = self._of_timestamps(pc.subtract(local, ahead.astype("timedelta64[us]")).cast(pa.timestamp("us", "UTC")))
        return times if self._zone else times._replace(local=_ticks(local))

    def _on_the_wall(self, text: pa.Array) -> pa.Array:
        with suppress(pa.ArrowInvalid):  # Most are in ISO's form.
            return text.cast(pa.timestamp("ns")).cast(pa.timestamp("us"), safe=False)
        whole = pc.replace_substring_regex(text, _FRACTION, r"\1")
        whole = pc.replace_substring_regex(whole, r"(\d)(T|, )(\d\d?:)", r"\1 \3")
        readings = (_real_days(whole, *spelling) for spelling in self._spellings_of(cells.sample_of(whole))[:3])
        smoothest = min(
            readings, key=lambda times: (times.null_count, np.abs(np.diff(_ticks(times.drop_null()))).sum())
        )
        fractions = pc.replace_substring_regex(text, f"^.*{_FRACTION}.*|.*", r"0.\2").cast(pa.float64())
        return pc.add(smoothest, pc.round(pc.multiply(fractions, 1e6)).cast(pa.int64()).cast(pa.duration("us")))

    def _spellings_of(self, sample: pa.Array) -> list[tuple[str, str]]:
        """The spellings of the date and the clock that read the most cells. Those in force win a tie."""
        best = len(sample), [("%Y", "")]
        for dates in (self.date_spellings, _DATE_SPELLINGS):
            spellings = [(date, clock) for date in dates for clock in _CLOCK_SPELLINGS if date or clock]
            unread = [_parsed(sample, *spelling).null_count for spelling in spellings]
            if (fewest := min(unread, default=len(sample))) < best[0]:
                best = fewest, [spelling for spelling, count in zip(spellings, unread, strict=True) if count == fewest]
                self.date_spellings = tuple(dict(best[1]))
            if not fewest:
                break
        return best[1]


def joined(columns: Sequence[pa.Array]) -> pa.Array | None:
    """A column of dates and one of times of day, in either order, as one. None if they are no such pair."""
    if len(columns) != 2:
        return None
    texts = (pc.replace_substring_regex(cells.without_gaps(each), r"[ T]00:00:00[.0]*$", "") for each in columns)
    by_kind = {2 * cells.matches(text, r"^\d\d?:").sum() > len(text): text for text in texts}
    if len(by_kind) < 2 or cells.matches(by_kind[False], ":").all():
        return None
    return pc.binary_join_element_wise(by_kind[False], by_kind[True], pa.scalar(" ", pa.large_string()))


def lone_time(cell: Any) -> Times | None:
    """The time of a live log's one row, if it has no zone. Arrow would take ten times as long."""
    if not isinstance(cell, datetime) or cell != cell or cell.tzinfo:
        return None
    ticks = np.array([datetime.__sub__(cell, _EPOCH) / timedelta.resolution])
    return Times(ticks, ticks, True, [cell])


def _parsed(text: pa.Array, date: str, clock: str) -> pa.Array:
    return pc.strptime(text, (date + clock).strip(), "us", error_is_null=True)


def _real_days(text: pa.Array, date: str, clock: str) -> pa.Array:
    """As ``_parsed``, but null for 30 February, which pyarrow before version 27 takes for a day in March."""
    in_january = _parsed(pc.replace_substring_regex(text, "[A-Za-z]{3,}", "Jan"), date.replace("%m", "%M"), clock)
    times = _parsed(text, date, clock)
    return pc.if_else(pc.equal(pc.day(times), pc.day(in_january)), times, None)


def _minutes_in(offset: str) -> int:
    """Of an offset such as +05:30, -0200 or +01. Any other has none."""
    digits = offset.replace(":", "").ljust(len("+0000"), "0")
    return int(digits[:3]) * 60 + int(digits[0] + digits[3:]) if offset.startswith(("+", "-")) else 0


def _from_unix(text: pa.Array) -> pa.Array:
    """Seconds, milliseconds, microseconds or nanoseconds, which the number of digits tells apart."""
    values = cells.read_numbers(pc.replace_substring(text, ",", "."))[0]
    values = np.where((values >= 1e9) & (values < 2e18), values, np.nan)
    exact = (values * 1000 ** (5 - np.log10(values) // 3)).astype("datetime64[us]")
    return pa.array(exact, pa.timestamp("us", "UTC"), from_pandas=True)


def _ticks(times: pa.Array) -> np.ndarray:
    return times.view(pa.int64()).to_numpy(zero_copy_only=False).astype(np.float64)
