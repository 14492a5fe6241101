"""Finds the table in a grid of text cells: past a title, under a header or none, and without the empty rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastsvdd.data import cells
from fastsvdd.data.schema import NUMBER, Schema, listed, name_key
from fastsvdd.data.sources import Batch
from fastsvdd.runtime.reporting import warn

TOP_ROWS = 80  # The header is sought among so many rows.


def without_empty_rows(batch: Batch) -> Batch:
    empty = np.arange(len(batch))
    for column in batch.columns:
        lengths = pc.binary_length(pc.utf8_trim_whitespace(column.take(empty))).fill_null(0)
        if not len(empty := empty[lengths.to_numpy() == 0]):
            return batch
    return batch[np.delete(np.arange(len(batch)), empty)]


def find_header(
    path: str, batch: Batch, given: bool | None, usual: Schema, more_to_come: bool = False
) -> tuple[list[str], int]:
    """The names, which are empty without a header, and the first row of data: the batch's length if it has none yet.

    A row is dropped only as a header, as its units, as a title above it, or as a title without numbers.
    """
    top, no_names = batch[:TOP_ROWS], [""] * len(batch.columns)
    if not len(top):
        return no_names, 0
    flat = cells.without_gaps(pa.concat_arrays(top.columns))
    filled = flat.is_valid().to_numpy(zero_copy_only=False).reshape(-1, len(top)).T
    typed = (cells.matches(flat, cells.NUMBER_LIKE) | cells.matches(flat, cells.TIME_LIKE)).reshape(-1, len(top)).T
    words = filled & ~typed & ~cells.matches(flat, "(?i)^[+-]?inf$").reshape(-1, len(top)).T
    later = slice(len(top) // 2, None)
    typed_columns = typed[later].sum(axis=0) > words[later].sum(axis=0)
    titles = int(np.argmin(np.append(top.broken & ~typed.any(axis=1), False)))
    if given is False:
        return no_names, titles

    def text_of(row: int) -> list[str]:
        return [column[row].as_py() or "" for column in top.columns]

    def header_at(row: int) -> tuple[list[str], int]:
        """A row below it that has only words above the numbers, and different ones, holds their units."""
        if row + 2 < len(top) and not fitting[row + 1]:
            units = {unit for unit, fits in zip(text_of(row + 1), words[row + 1] & typed_columns, strict=True) if fits}
            if len(units) > 1:
                warn(f"{path}: the row below the header is taken for units ({listed(sorted(units), 3)}), and skipped.")
                return text_of(row), row + 2
        return text_of(row), row + 1

    # Data starts no later than the first row that is mostly filled, and has more numbers than words where they belong.
    counts, fitting, misfits = (
        filled.sum(axis=1),
        typed[:, typed_columns].sum(axis=1),
        words[:, typed_columns].sum(axis=1),
    )
    is_full = 2 * counts > np.median(counts[later])
    first = int(np.argmax(np.append(is_full & (fitting > misfits) & ~top.broken, True)))
    known = {name_key(field.name) for field in usual.fields} if usual.has_header is not False else set()
    for row in range(min(len(top), first + 1 + TOP_ROWS // 8) if known else 0):
        if 2 * len(known.intersection(map(name_key, text_of(row)))) > min(len(known), counts[row]) and is_full[row]:
            return header_at(row)

    if not typed_columns.any():  # It is all text, or a pipe has brought only a title or a header so far.
        if (
            more_to_come
            and len(top) < TOP_ROWS
            and (not usual.fields or NUMBER in (field.role for field in usual.fields))
        ):
            return no_names, len(batch)
        row = int(np.argmax(is_full & ~top.broken))
        return (no_names, titles) if usual.has_header is False and not given else (text_of(row), row + 1)

    # A header has words above the numbers. Where the training file had none, it must have nothing else.
    could_be = is_full & (misfits > 0) & ((fitting == 0) | (usual.has_header is not False))
    could_be &= (counts > 1) | (counts.max() == 1) | ~filled[:, 0]  # A lone word in the first cell is a title.
    if candidates := np.flatnonzero(could_be[:first]).tolist():
        row = max(candidates, key=lambda row: (not top.broken[row], misfits[row], len("".join(set(text_of(row))))))
        if top.broken[row]:
            raise ValueError(f"{path}, line {top.lines[row]}: the header has another number of cells than the rows.")
        if usual.has_header is not False or given:
            return header_at(row)
        if len(set(text_of(row))) > 1 or len(no_names) == 1:  # A row of one word, such as ERR, names nothing.
            warn(f"{path}: line {top.lines[row]} is taken for a header, although the training file had none.")
            return header_at(row)
    if first < len(top) and (given or (usual.has_header is not False and _names_columns(top[first:], typed_columns))):
        return text_of(first), first + 1
    # A title that a spreadsheet has padded to the table's width.
    padded = (counts == 1) & words[:, 0] & cells.matches(top.columns[0], r"\S\s+\S") & (counts.max() > 1)
    return no_names, int(np.argmin(np.append((top.broken & ~typed.any(axis=1)) | padded, False)))


def _names_columns(top: Batch, typed_columns: np.ndarray) -> bool:
    """Whether a first row of numbers is a header: pandas' 0, 1, 2, …, or years or wavelengths unlike the rows below."""
    columns = [column for column, typed in zip(top.columns, typed_columns, strict=True) if typed]
    mark = cells.decimal_mark(columns) or "."
    values = np.array([cells.read_numbers(column, mark)[0] for column in columns])
    values = values[np.isfinite(values[:, 0])]
    first, others = values[:, 0], values[:, 1:]
    if len(first) < 2 or not others.size:
        return False
    low, high, steps = np.fmin.reduce(others, axis=1), np.fmax.reduce(others, axis=1), np.diff(first)
    if (first == np.arange(len(first))).all():
        return bool(len(first) > 3 or (others % 1 > 0).any() or ((first < low) | (first > high)).any())
    is_even = np.ptp(steps) < 0.5 * np.abs(steps).min() or (len(first) > 10 and abs(np.sign(steps).sum()) == len(steps))
    return bool(len(first) > 2 and len(top) >= 10 and is_even and (abs(first - (low + high) / 2) > high - low).all())
