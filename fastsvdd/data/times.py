"""Reads a column of times, however they are spelled."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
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
# In place of spellings: the times count from a start of their own, and stay numbers even if they look like dates.
PLAIN_NUMBERS = ("numbers",)
_MINUTE = 6e7  # In ticks.
_EPOCH = datetime(1970, 1, 1)
_PARTS = (
    r"^(?P<date>.*?)(?:(?:^|T|,? +)(?P<hours>[01]?\d|2[0-3]):(?P<minutes>[0-5]?\d)"
    r"(?::(?P<seconds>[0-6]?\d(?:[.,]\d+)?))? ?(?P<half>[AaPp][Mm])?"
    r" ?(?P<zone>Z|UTC|(?P<hours_ahead>[+-]\d\d):?(?P<minutes_ahead>\d\d)?)?)?$"
)


class TimeReader:
    """Reads one column's times, a batch after another. It begins with the spellings and the zone of training.

    Where several spellings fit, as day/month and month/day may, it takes the one under which the times move most
    smoothly. A spelling that one batch has ruled out is not tried again while another fits.
    """

    def __init__(self, date_spellings: Sequence[str] = (), zone: str | None = None) -> None:
        self.date_spellings, self._zone = tuple(date_spellings), zone
        self._has_read_dates = False  # From then on, a batch without any is garbled.

    def read(self, column: pa.Array) -> Times:
        """A cell that holds something else has no tick."""
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return self._of_timestamps(column)
        if pa.types.is_duration(column.type):
            exact = column.cast(pa.duration("us"), safe=False)
            return Times(_ticks(exact), None, False, exact)

        text = cells.without_gaps(column)
        sample = text[:0] if self.date_spellings == PLAIN_NUMBERS else cells.sample_of(text)
        if cells.matches(sample, cells.UNIX_TIME).sum() > len(sample) / 2:
            times = self._of_ticks(_from_unix(text), "UTC")
        elif (
            self._has_read_dates
            or cells.matches(sample, cells.TIME_LIKE).any()
            or cells.matches(sample, cells.DATE_DIGITS).sum() > len(sample) / 2
        ):
            self._has_read_dates = True
            return self._of_text(text)
        else:
            numbers = cells.read_numbers(column, cells.decimal_mark([sample]) or ".")
            times = Times(numbers, None, False, pa.array(numbers, from_pandas=True))
        self._has_read_dates = times.local is not None
        return times._replace(shown=column) if cells.is_numeric(column) else times

    def dates(self, column: pa.Array) -> np.ndarray:
        """The times as ``datetime64[us]``, with NaT for any other cell. Those with a zone are in UTC."""
        times = self.read(column)
        return (times.ticks + (np.nan if times.local is None else 0)).astype("datetime64[us]")

    def _of_ticks(self, ticks: np.ndarray, zone: str | None = None) -> Times:
        return self._of_timestamps(pa.array(ticks.astype("datetime64[us]"), pa.timestamp("us", zone)))

    def _of_timestamps(self, column: pa.Array) -> Times:
        """Times with a zone get their local time from the zone of training, if that had one."""
        zone = getattr(column.type, "tz", None)
        exact = column if column.type == (kind := pa.timestamp("us", zone)) else column.cast(kind, safe=False)
        ticks = _ticks(exact)
        local = _ticks(pc.local_timestamp(exact.cast(pa.timestamp("us", self._zone or zone)))) if zone else ticks
        return Times(ticks, local, zone is None, column if pa.types.is_date(column.type) else exact)

    def _of_text(self, text: pa.Array) -> Times:
        with suppress(pa.ArrowInvalid):  # Most are in ISO's form.
            return self._of_timestamps(text.cast(pa.timestamp("ns")))
        date, *clock, half, zone, hours_ahead, minutes_ahead = pc.extract_regex(text, _PARTS).flatten()
        hours, minutes, seconds, hours_ahead, minutes_ahead = map(_number, [*clock, hours_ahead, minutes_ahead])
        hours = np.where(cells.matches(half, "."), hours % 12 + 12 * cells.matches(half, "[Pp]"), hours)
        local = self._days(date) + np.round(_MINUTE * (60 * hours + minutes + seconds / 60))
        if not cells.matches(zone, ".").any():
            return self._of_ticks(local)
        times = self._of_ticks(local - _MINUTE * (60 * hours_ahead + np.copysign(minutes_ahead, hours_ahead)), "UTC")
        return times if self._zone else times._replace(local=local)

    def _days(self, dates: pa.Array) -> np.ndarray:
        """Their ticks, in the spellings that read the most cells. Those in force win a tie."""
        encoded, readings = dates.dictionary_encode(), [pa.nulls(len(dates), pa.int64())]
        for spellings in (self.date_spellings, _DATE_SPELLINGS):
            if readings[0].null_count > dates.null_count and spellings:
                tried = {each: _real_days(encoded.dictionary, each).take(encoded.indices) for each in spellings}
                if (fewest := min(days.null_count for days in tried.values())) < readings[0].null_count:
                    self.date_spellings = tuple(each for each in spellings if tried[each].null_count == fewest)
                    readings = list(map(tried.get, self.date_spellings))
        return _ticks(min(readings, key=lambda days: np.abs(np.diff(_ticks(days.drop_null()))).sum()))


def joined(columns: Sequence[pa.Array]) -> pa.Array | None:
    """A column of dates and one of times of day, in either order, as one. None if they are no such pair."""
    if len(columns) != 2:
        return None
    texts = (pc.replace_substring_regex(cells.without_gaps(each), r"[ T]00:00:00[.0]*$", "") for each in columns)
    by_kind = {2 * cells.matches(text, r"^\d\d?:").sum() > len(text): text for text in texts}
    if len(by_kind) < 2 or cells.matches(by_kind[False], ":").all():
        return None
    return pc.binary_join_element_wise(by_kind[False], by_kind[True], pa.scalar(" ", cells.TEXT))


def lone_time(cell: Any) -> Times | None:
    """The time of a live log's one row, if it has no zone. Arrow would take ten times as long."""
    if not isinstance(cell, datetime) or cell != cell or cell.tzinfo:
        return None
    ticks = np.array([datetime.__sub__(cell, _EPOCH) / timedelta.resolution])
    return Times(ticks, ticks, True, [cell])


def _number(part: pa.Array) -> np.ndarray:
    """A part of a time that is left off is 0."""
    digits = pc.if_else(pc.equal(part, ""), "0", pc.replace_substring(part, ",", "."))
    return np.asarray(digits.cast(pa.float64()))


def _real_days(dates: pa.Array, spelling: str) -> pa.Array:
    """Null for another spelling, and for 30 February, which pyarrow before version 27 takes for a day in March."""
    # A space at the end matches nothing too. pyarrow reads past the end of an empty format, and crashes.
    parsed, spelling = partial(pc.strptime, unit="us", error_is_null=True), spelling + " "
    in_january = parsed(pc.replace_substring_regex(dates, "[A-Za-z]{3,}", "Jan"), spelling.replace("%m", "%M"))
    days = parsed(dates, spelling)
    return pc.if_else(pc.equal(pc.day(days), pc.day(in_january)), days, None)


def _from_unix(text: pa.Array) -> np.ndarray:
    """Seconds, milliseconds, microseconds or nanoseconds, which the number of digits tells apart."""
    values = cells.read_numbers(pc.replace_substring(text, ",", "."))
    values = np.where((values >= 1e9) & (values < 2e18), values, np.nan)
    return values * 1000 ** (5 - np.log10(values) // 3)


def _ticks(times: pa.Array) -> np.ndarray:
    return np.array(times.view(pa.int64()), np.float64)
