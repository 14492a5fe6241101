"""Finds the cells that make a row strange, by comparing it with the normal rows that match its other cells."""

import numpy as np
import torch
from torch import Tensor

from fastsvdd.core.reasons import Reason, Reasons
from fastsvdd.methods.outliers.columns import Table
from fastsvdd.methods.outliers.scores import measured, whitening

_MOST_REASONS = 3
_LEAST_SHARE = 0.15  # A further reason must remove this share of the row's squared distance, and more than 1.
_NEIGHBOURS = 32  # An expected value is the weighted mean of the middle half of what so many normal rows suggest.
_BLUR = 0.002  # A weight falls by e over the nearest one's squared distance, plus this.
_CHUNK_CELLS = 1 << 20


def reasons_for(table: Table, rows: np.ndarray, normal: np.ndarray) -> list[Reasons]:
    """For each of the rows, its reasons. A later one is judged with the earlier ones' cells corrected."""
    reference = _Reference(table, normal)
    size = max(1, _CHUNK_CELLS // (len(normal) * len(table.columns)))
    cells, rarities = reference.cells_of(rows), _rarities_of(table, rows)
    reasons = [Reasons() for _ in rows]
    open_rows, blamed = torch.arange(len(rows)), torch.zeros_like(cells, dtype=torch.bool)
    own = torch.from_numpy(rows)
    for turn in range(_MOST_REASONS):
        parts = [
            reference.best_change(cells[part], rarities[part], blamed[part], own[part])
            for part in open_rows.split(size)
        ]
        columns, expected, gains, before = map(torch.cat, zip(*parts, strict=True))
        if not turn:
            needed = (_LEAST_SHARE * before).clamp(min=1)
        counts = (gains > needed[open_rows]) | (turn == 0)
        open_rows, columns, expected = open_rows[counts], columns[counts], expected[counts]
        for at in columns.unique().tolist():
            column, chosen = table.columns[at], open_rows[columns == at].numpy()
            pairs = zip(column.values(rows[chosen]), column.values_at(expected[columns == at].numpy()), strict=True)
            for row, (value, wanted) in zip(chosen.tolist(), pairs, strict=True):
                reasons[row].append(Reason(column.name, value, wanted))
        cells[open_rows, columns], rarities[open_rows, columns], blamed[open_rows, columns] = expected, 0, True
        open_rows = open_rows[gains.minimum(before - gains)[counts] > needed[open_rows]]
        if not len(open_rows):
            break
    return reasons


def _rarities_of(table: Table, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array([column.rarities[column.kinds[rows]] for column in table.columns])).T.square()


class _Reference:
    """Normal rows. A row's cells are its numbers' coordinates, and then its categories' kinds."""

    def __init__(self, table: Table, normal: np.ndarray) -> None:
        self._table, self._count, self._positions = table, len(table.numbers), torch.from_numpy(normal)
        self._cells = self.cells_of(normal)
        self._common = torch.from_numpy(np.array([column.common for column in table.categories], np.float32))[:, None]
        numbers = self._cells[:, : self._count]
        self._root = whitening(numbers) if self._count else numbers[:0]
        # With P = root², changing number j alone removes (Pe)ⱼ²/Pⱼⱼ from the squared length of a difference e.
        self._stiffness = self._root.norm(dim=0) if self._root.dim() == 2 else self._root
        self._ends = numbers.amin(0), numbers.amax(0)  # No value is expected beyond those of normal rows.
        self._points = measured(numbers, self._root)
        self._pulls = (measured(self._points, self._root) / self._stiffness).T.contiguous()

    def cells_of(self, rows: np.ndarray) -> Tensor:
        parts = [column.coordinates[rows] for column in self._table.numbers]
        return torch.from_numpy(
            np.array(parts + [column.kinds[rows] for column in self._table.categories], np.float32)
        ).T

    def best_change(self, cells: Tensor, rarities: Tensor, blamed: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """Returns each row's best column to change, its new cell, the squared distance removed, and that before."""
        count, rows = self._count, torch.arange(len(cells))
        points = measured(cells[:, :count], self._root)
        pulls = measured(points, self._root) / self._stiffness
        ours, theirs = (part.minimum(self._common) for part in (cells[:, count:, None], self._cells[:, count:].T))
        mismatches = (ours != theirs) * ((ours < self._common).float() + (theirs < self._common))
        squares = torch.cdist(points, self._points).square_() + mismatches.sum(1)
        squares[positions[:, None] == self._positions] = 1e12

        # Each of these has an axis for the rows, the columns and the normal rows.
        wishes = self._pulls - pulls[:, :, None]
        moves = wishes.clamp(*(((end - cells[:, :count]) * self._stiffness)[:, :, None] for end in self._ends))
        by_number = torch.addcmul(squares[:, None], moves, torch.add(moves, wishes, alpha=-2, out=wishes))
        after = torch.cat([by_number, squares[:, None] - mismatches], 1) if count < cells.shape[1] else by_number
        before = squares.amin(1)
        gains, columns = (before[:, None] - after.amin(2) + rarities).masked_fill(blamed, -1).max(1)

        left, nearest = after[rows, columns].topk(min(_NEIGHBOURS, len(self._cells)), largest=False)
        weights = torch.softmax(-left / (_BLUR + left[:, :1].clamp(min=0)), 1)
        suggested, numeric = self._cells[nearest, columns[:, None]], columns < count
        votes = ((suggested[:, :, None] == suggested[:, None]) * weights[:, None]).sum(2)
        expected = suggested[rows, votes.argmax(1)]
        at, column = rows[numeric], columns[numeric]
        ordered, order = moves[at[:, None], column[:, None], nearest[at]].sort()
        ends = weights[at].gather(1, order).cumsum(1).clamp(0.25, 0.75)
        middle = 2 * (ordered * ends.diff(prepend=ends.new_full((len(at), 1), 0.25))).sum(1)
        expected[at] = cells[at, column] + middle / self._stiffness[column]
        return columns, expected, gains, before + rarities.sum(1)
