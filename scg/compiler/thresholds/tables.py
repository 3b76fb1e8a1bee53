"""Gathers the surfaces that one draw carries into a table, whatever the shapes of their arrays."""

import math
from collections.abc import Sequence

import numpy as np

from scg.compiler.thresholds import indices
from scg.compiler.thresholds.formulas import Formulas
from scg.compiler.thresholds.surfaces import Surface
from scg.graph.declarations import Stochastic
from scg.ir.expr import INT, Expr, Shape, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import gather
from scg.ir.ops.shapes import broadcast, concatenate, reshape


class Table:
    """Lays out all surfaces as (candidate, cell). A cell is an element along the plate axes."""

    def __init__(
        self, formulas: Formulas, node: Stochastic, surfaces: Sequence[Surface], plates: Sequence[int]
    ) -> None:
        self.formulas, self.shapes = formulas, [x.piece.shape for x in surfaces]
        shape, self.cell_count = node.stacked_shape, math.prod(node.stacked_shape[a] for a in plates)
        self.own_positions = [np.broadcast_to(x.carrier.position, x.piece.shape).ravel() for x in surfaces]  # type: ignore[attr-defined]
        self.own_cells = [self._cells(own, shape, plates) for own in self.own_positions]
        used = np.flatnonzero(np.concatenate([np.broadcast_to(x.piece.mask, x.piece.shape).ravel() for x in surfaces]))
        all_positions, cells = np.concatenate(self.own_positions), np.concatenate(self.own_cells)[used]
        # In the order of the draw's elements, so that a longer horizon only adds candidates at the end.
        order = np.lexsort((all_positions[used], cells))
        used, cells = used[order], cells[order]
        ranks = np.arange(len(used)) - np.searchsorted(cells, cells)
        self.index = np.zeros((ranks.max() + 1, self.cell_count), INT)
        self.is_used = np.zeros(self.index.shape, bool)
        self.index[ranks, cells], self.is_used[ranks, cells] = used, True
        self.positions = np.where(self.is_used, all_positions[self.index], -1)
        self.shares_carriers = len(np.unique(all_positions[used])) < len(used)

    @staticmethod
    def _cells(positions: np.ndarray, shape: Shape, plates: Sequence[int]) -> np.ndarray:
        index = np.unravel_index(positions, shape) if shape else ()
        return np.broadcast_to(
            indices.flat(tuple(index[a] for a in plates), tuple(shape[a] for a in plates)), positions.shape
        )

    def of(self, formulas: Sequence[Expr]) -> Expr:
        """Return the table of one formula for each array of surfaces. Entries that stand for none are zero."""
        return self.arranged(
            [broadcast(self.formulas.emit(e), shape).ravel() for e, shape in zip(formulas, self.shapes)]
        )

    def arranged(self, arrays: Sequence[Expr]) -> Expr:
        """The same for arrays whose last axis runs over the surfaces."""
        joined = concatenate(arrays, arrays[0].ndim - 1)
        lead, rows = joined.shape[:-1], self.index.shape
        for order in (np.s_[:], np.s_[::-1]):  # in which a reshape will do
            if np.array_equal(self.index.transpose((0, 1)[order]).ravel(), np.arange(joined.shape[-1])):
                table = reshape(joined, lead + rows[order])
                return table if order == np.s_[:] else table.mT
        table = reshape(gather(joined, constant(self.index.ravel(), INT), -1), lead + rows)
        return table if self.is_used.all() else ew.where(self.is_used, table, 0)
