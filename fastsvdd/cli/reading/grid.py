"""Finds the table in a grid of text cells: past a title, under a header or none, and without the empty rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.cli.reading.cells import GAPS, NUMBER_LIKE, TIME_LIKE, Numbers, matches
from fastsvdd.cli.reading.source import Batch, Source

_ROWS_TO_JUDGE = 200


def batch_of(rows: Sequence[list[str]], lines: Iterable[int], width: int, fewest: int) -> Batch:
    """Rows of any length. Cells beyond the width are kept in the last one."""
    broken = [len(row) < fewest or any(row[width:]) for row in rows]
    even = [
        [*row[: width - 1], " | ".join(row[width - 1 :])] if any(row[width:]) else [*row, *[""] * width][:width]
        for row in rows
    ]
    columns = [pa.array([row[at] or None for row in even], pa.large_string()) for at in range(width)]
    return Batch(columns, np.fromiter(lines, np.int64), np.array(broken, bool))


def table_in(path: str, batches: Iterator[Batch], unit: str, numbers: Numbers) -> Source:
    filled = (batch for batch in map(_without_empty_rows, batches) if len(batch))
    if (first := next(filled, None)) is None:
        raise ValueError(f"{path} is empty.")
    header, start = _find_header(first.take(np.arange(min(len(first), _ROWS_TO_JUDGE))))
    if (
        start
        and not any(header)
        and len(header) == 2
        and first.broken[start - 1]
        and _are_digits(first.columns[1][start:])
    ):
        raise ValueError(
            f"{path} is either one column with decimal commas, or two without a header. "
            "Pass --separator ';' or add a header."
        )
    first = first.take(np.arange(start, len(first)))
    if not len(first) and (first := next(filled, None)) is None:
        raise ValueError(f"{path} has a header but no rows.")
    numbers.notice([column[:_ROWS_TO_JUDGE] for column in first.columns])
    return Source(path, header, chain([first], filled), unit, numbers)


def _are_digits(column: pa.Array) -> bool:
    return bool(matches(column.drop_null(), r"^\d+$").all())


def _without_empty_rows(batch: Batch) -> Batch:
    empty = np.arange(len(batch))
    for column in batch.columns:
        lengths = pc.binary_length(pc.utf8_trim_whitespace(column.take(empty))).fill_null(0)
        if not len(empty := empty[lengths.to_numpy() == 0]):
            return batch
    return batch.take(np.delete(np.arange(len(batch)), empty))


def _find_header(top: Batch) -> tuple[list[str], int]:
    """The names, and the first row of data. Above the first row that looks like data, the header has most words."""
    cells = pa.concat_arrays(top.columns).fill_null("")
    text = np.array(cells.to_pylist(), object).reshape(-1, len(top)).T
    filled = matches(cells, r"\S").reshape(-1, len(top)).T
    typed = (matches(cells, NUMBER_LIKE) | matches(cells, TIME_LIKE)).reshape(-1, len(top)).T
    words = filled & ~typed & ~np.isin(np.char.lower(np.char.strip(text.astype(str))), [*GAPS, "inf", "-inf"])
    later = slice(len(top) // 2, None)
    typed_columns = typed[later].sum(axis=0) > words[later].sum(axis=0)
    counts = filled.sum(axis=1)
    is_data = ~words[:, typed_columns].any(axis=1) & (2 * typed[:, typed_columns].sum(axis=1) > typed_columns.sum())
    is_data &= 2 * counts > np.median(counts[later])
    for row in np.flatnonzero(is_data)[:1]:
        if counts[:row].max(initial=0) < 2:
            is_data[row] = not _names_columns(text[row:, typed_columns])
    start = int(is_data.argmax()) if is_data.any() else len(top)
    above = counts[:start] * ~top.broken[:start]
    if 2 * above.max(initial=0) <= counts.max() - 1 or (above.max() == 1 < counts.max() and filled[above.argmax(), 0]):
        return [""] * len(top.columns), start
    wordiest = int((above + len(top.columns) * words[:start, typed_columns].sum(axis=1) * (above > 0)).argmax())
    row = start - 1 if counts.max() == 1 and is_data.any() else wordiest
    return list(text[row]), row + 1


def _names_columns(cells: np.ndarray) -> bool:
    """Whether a first row of numbers is a header: pandas' 0, 1, 2, …, or years or wavelengths unlike the rows below."""
    given = [cell for cell in cells[0] if cell]
    if len(given) > 1 and given == [str(at) for at in range(len(given))]:
        return True
    columns = [column for column in cells.T if matches(pa.array(column[:1]), NUMBER_LIKE)[0]]
    if len(columns) < 3 or len(cells) < 10:
        return False
    values = np.array([Numbers(likely=",").read(pa.array(column), "")[0] for column in columns])
    first, others = values[:, 0], values[:, 1:]
    low, high = np.fmin.reduce(others, axis=1), np.fmax.reduce(others, axis=1)
    return bool(
        abs(np.sign(np.diff(first)).sum()) == len(first) - 1 and (abs(first - (low + high) / 2) > high - low).all()
    )
