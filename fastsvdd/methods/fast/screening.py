"""Decides which new rows a stream must not learn: those far out, and those in a burst of such rows.

A few learned faults are enough to hide later ones. But a threshold that never sees the tail of the normal rows creeps
down, so far rows still count in calibration, up to a few times as many as normal rows would bring.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastsvdd.core.calibration import DEFAULT_RATE
from fastsvdd.core.model import Model
from fastsvdd.data.rows import Rows
from fastsvdd.methods.fast.stream import Stream, tail_share

BLOCK = 32  # Rows are judged in blocks of this size.
_LASTING = (1000, 4000)  # A burst has lasted after a quarter of the model's rows, within these bounds.
_CLEARLY = 1.5  # No row is far out unless it scores so many times the threshold.
_FAR_IN_A_BURST = 4  # A block with so many far rows is a burst. With 2% of lone faults, one block in 250 is.
_FAR_ROWS_COUNTED = 0.3  # As a share of `tail_share`. Normal rows bring about 0.1.


class Screened(NamedTuple):
    """The verdict on the rows up to the one at which a burst has lasted, or on all of them."""

    strange: np.ndarray  # Not to be learned.
    admitted: np.ndarray  # To the sample that sets the threshold.
    has_lasted: bool
    stream: Stream  # With the burst's rows held.


def screen(model: Model, stream: Stream, rows: Rows, scores: np.ndarray, memory: float, capacity: int) -> Screened:
    """``memory`` is about how many rows the model rests on, and ``capacity`` how many the stream may keep."""
    far = scores > max(stream.limit, _CLEARLY * model.calibration.threshold)
    blocks = (stream.seen + np.arange(len(rows))) // BLOCK
    in_burst = (np.bincount(blocks - blocks[0], far) >= _FAR_IN_A_BURST)[blocks - blocks[0]]
    held = in_burst | _are_novel(model, rows, far)

    # A burst has lasted once it has disturbed so many blocks among twice as many.
    patience = max(2, round(np.clip(memory / 4, min(memory, _LASTING[0]), _LASTING[1]) / BLOCK))
    disturbed = np.union1d(stream.disturbed, blocks[held])
    latest = disturbed[patience - 1 :]
    lasted = latest[latest - disturbed[: len(latest)] < 2 * patience]
    count = max(1, int(blocks.searchsorted(lasted[0], "right"))) if len(lasted) else len(rows)
    far, in_burst, held, newest = far[:count], in_burst[:count], held[:count], blocks[count - 1]

    counted = _FAR_ROWS_COUNTED * tail_share(model.calibration.rate or DEFAULT_RATE)
    credit = min(stream.credit + counted * count, counted * max(count, min(capacity, 2 * memory)) + 1)
    admitted, far_rows = ~far, np.flatnonzero(far)
    taken = far_rows[np.linspace(0, len(far_rows) - 1, min(len(far_rows), int(credit))).astype(np.int64)]
    admitted[taken] = True

    since = (newest - 2 * patience + 1) * BLOCK
    old, new = stream.held_positions >= since, np.flatnonzero(held)
    new = new[stream.seen + new >= since][-capacity:]
    stream = replace(
        stream,
        held=np.concatenate([stream.held[old], rows.host(new)])[-capacity:],
        held_positions=np.concatenate([stream.held_positions[old], stream.seen + new])[-capacity:],
        disturbed=disturbed[(disturbed * BLOCK >= since) & (disturbed <= newest)],
        credit=credit - len(taken),
    )
    return Screened(far | in_burst, admitted, bool(len(lasted)), stream)


def _are_novel(model: Model, rows: Rows, far: np.ndarray) -> np.ndarray:
    """Which far rows have a new category or gap. One that keeps coming back is a change, even if it is not frequent."""
    novel, encoding = np.zeros(len(rows), bool), model.preparation.encoding
    if encoding is not None and far.any():
        values = rows.host(np.flatnonzero(far))
        novel[far] = encoding.surprise(values).reshape(len(values), -1).max(axis=1) > 1
    return novel
