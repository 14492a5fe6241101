"""Finds the table in a grid of text cells: past a title, under a header or none, and without the empty rows."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import pyarrow as pa

from fastsvdd.data import cells
from fastsvdd.data.schema import Schema, listed, name_key
from fastsvdd.data.sources import Batch
from fastsvdd.runtime.reporting import warn

TOP_ROWS = 80  # The header is sought among so many rows.
_MANY = 10  # So many columns or rows show a pattern that chance does not.
_VALUE = f"{cells.NUMBER_LIKE}|{cells.TIME_LIKE}|^[+-]?inf$"
_LONGEST_UNITS = 10  # On average. Longer words under a header, such as a sensor's complaints, are faulty cells.


def without_empty_rows(batch: Batch) -> Batch:
    empty = np.arange(len(batch))
    for column in batch.columns:
        if not len(empty := empty[~cells.matches(column.take(empty), r"[^\s\xa0]")]):
            return batch
    return batch[np.delete(np.arange(len(batch)), empty)]


def find_header(
    path: str, batch: Batch, given: bool | None, usual: Schema, more_to_come: bool = False
) -> tuple[list[str], int]:
    """The names, which are empty without a header, and the first row of data: the batch's length if it has none yet.

    A *typed* column holds numbers or times. The data begins at the first row that has mostly those in the typed
    columns, and the header is the row above it that names the most of these columns.
    """
    if not len(top := batch[:TOP_ROWS]):
        return [], 0
    flat, shape = pa.concat_arrays(top.columns), (-1, len(top))
    grid = np.array(flat.fill_null("").to_pylist(), object).reshape(shape).T
    filled, values = (cells.matches(cells.without_gaps(flat), pattern).reshape(shape).T for pattern in (".", _VALUE))
    words, counts, later = filled & ~values, filled.sum(1), slice(len(top) // 2, None)
    typed = values[later].sum(0) > words[later].sum(0)
    fitting, misfits = values[:, typed].sum(1), words[:, typed].sum(1)
    is_padded = (counts == 1) & words[:, 0] & (counts.max() > 1)  # A title, as a spreadsheet saves it.
    is_title = (top.broken & ~values.any(1)) | (is_padded & cells.matches(top.columns[0], r"\S\s+\S"))
    is_full = (2 * counts >= np.median(counts[later])) & ~is_padded
    without_header = [""] * len(top.columns), _first(~is_title)
    if given is False:
        return without_header
    awaits_numbers = not usual.fields or len(usual.categories) < len(usual.features)
    if more_to_come and awaits_numbers and not typed.any() and len(top) < TOP_ROWS:
        return [], len(batch)  # A pipe has brought only a title or a header so far.

    is_comment = cells.matches(top.columns[0], r"^(#+|//) ")
    first = _first(is_full & ~top.broken & (fitting > misfits if typed.any() else ~is_comment))
    known, is_expected = {name_key(field.name) for field in usual.fields}, given or usual.has_header is not False
    ranks = {}
    for row in np.flatnonzero(is_full[: first + 1]).tolist():
        keys = set(map(name_key, grid[row, filled[row]]))
        is_known = 2 * len(known & keys) > min(len(known), counts[row])
        is_prose = is_comment[row] or grid[row, -1].startswith(" ")  # A sentence has a space after its comma.
        # Where training had no header, a row of one word, such as ERR, is data.
        if is_known or (misfits[row] > fitting[row] and (is_expected or len(keys) == len(top.columns))):
            ranks[row] = is_known, not top.broken[row], misfits[row], len(keys), not is_prose
    if not ranks:
        is_header = first < len(top) and is_expected and (given or not typed.any() or _is_scale(top[first:], typed))
        return (list(grid[first]), first + 1) if is_header else without_header

    row = max(reversed(ranks), key=ranks.__getitem__)
    while ranks.get(row - 1) == ranks[row] and top.lines[row - 1] + 1 == top.lines[row]:
        row -= 1  # Of equals on adjacent lines it is the first. The others are its second level, its units or data.
    if top.broken[row] and more_to_come and len(top) < _MANY:
        return [], len(batch)  # A pipe's first row may be the faulty one.
    if top.broken[row]:
        raise ValueError(f"{path}, line {top.lines[row]}: the header has another number of cells than the rows.")
    if not is_expected:
        warn(f"{path}: line {top.lines[row]} is taken for a header, although the training file had none.")
    names = list(grid[row])
    for upper in range(max(0, row - 1), min(row + 1, first - 1)):
        if _repeats(names) and not _repeats(joined := _two_levels(*grid[upper : upper + 2])):
            names, row = joined, upper + 1
    if row + 2 < len(top) and not fitting[row + 1]:
        units = sorted(set(grid[row + 1, words[row + 1] & typed]))
        if len(units) > 1 and len("".join(units)) <= _LONGEST_UNITS * len(units):
            warn(f"{path}: the row below the header is taken for units ({listed(units, 3)}), and skipped.")
            row += 1
    return names, row + 1


def _first(chosen: np.ndarray) -> int:
    """The position of the first that is true, or the length."""
    return int(np.append(chosen, True).argmax())


def _repeats(names: list[str]) -> bool:
    return len(set(names) - {""}) < len(names) - names.count("")


def _two_levels(upper: np.ndarray, lower: np.ndarray) -> list[str]:
    """Such as "pump A flow". An upper name also holds for the empty cells to its right."""
    groups: Iterable[str] = accumulate(upper.tolist(), lambda left, own: own or left)
    return [name if name == group else f"{group} {name}".strip() for group, name in zip(groups, lower, strict=True)]


def _is_scale(top: Batch, typed: np.ndarray) -> bool:
    """Whether a first row of numbers is a header: pandas' 0, 1, 2, …, or years or wavelengths unlike those below."""
    mark = cells.decimal_mark(top.columns) or "."
    values = np.array([cells.read_numbers(top.columns[at], mark) for at in np.flatnonzero(typed).tolist()])
    values = values[np.isfinite(values[:, 0])]
    first, others = values[:, 0], values[:, 1:]
    if len(first) < 2 or not others.size:
        return False
    low, high, steps = np.fmin.reduce(others, 1), np.fmax.reduce(others, 1), np.diff(first)
    beyond = np.maximum(low - first, first - high)
    if (first == range(len(first))).all():
        return len(first) > 3 or (others % 1 > 0).any() or (beyond > 0).any()
    is_even = 2 * np.ptp(steps) < abs(steps).min() or abs(np.sign(steps).sum()) == len(steps) >= _MANY
    return len(first) > 2 and len(top) >= _MANY and is_even and (2 * beyond > high - low).all()
