"""Splits a margin into smooth pieces: one for each branch of a `where`, a `maximum` or an `abs` within it."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from scg.compiler.thresholds import algebra, indices
from scg.compiler.thresholds.formulas import DECISION, MOST_UNROLLED, Element, Formulas, Unsolvable, while_active
from scg.compiler.thresholds.margins import EXTREMES
from scg.graph.declarations import Stochastic
from scg.ir.expr import BOOL, Expr, Shape, constant, topological_order
from scg.ir.flow import differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import CARRY, LAST, LoopResult, carry_parts
from scg.ir.ops.markers import NAMED
from scg.ir.ops.reductions import MAX, MIN, count
from scg.ir.ops.running import ACCUMULATE

_MOST_CARRIES = 3  # between a draw and the jump that it carries


class FarBack(Unsolvable):
    """Following a margin back through a loop's carries has not ended."""


@dataclass(frozen=True, eq=False)
class Piece:
    """An array of like margins, on which some branches have been chosen."""

    margin: Expr
    shape: Shape
    is_periodic: bool = False  # whether the jumps are at all whole numbers, and not at zero alone
    mask: np.ndarray = field(default_factory=lambda: np.ones((), bool))  # the elements that it stands for
    conditions: tuple[Expr, ...] = ()  # under which those branches are taken
    is_widened: bool = False  # whether it has more elements than the jump, of which the conditions do not pick one
    closed: frozenset[Hashable] = frozenset()  # margins in a carry that already range over all steps of its loop
    skipped: frozenset[Stochastic] = frozenset()  # later draws, for which it could not be solved


class Splitter:
    """Splits the pieces of one graph's margins."""

    def __init__(self, formulas: Formulas) -> None:
        self.formulas, self.graph = formulas, formulas.graph

    def branches(self, piece: Piece, leaves: Collection[Expr]) -> list[Piece] | None:
        """Return a piece for each branch of the outermost selection that holds one of the leaves, or None."""
        moving = algebra.holding(piece.margin, leaves)
        for e in (e for e in reversed(topological_order([piece.margin])) if e in moving):
            if cases := cases_of(e):
                return [self.chosen(piece, e, value, condition) for value, condition in cases]
            if e.args and e.op is not DECISION and not any(differentiable(e, i) for i in range(len(e.args))):
                raise Unsolvable(f"`{e.op.label(e)}` lies on the way")
        return None

    def chosen(self, piece: Piece, selection: Expr, value: Expr, condition: Expr) -> Piece:
        """Return the piece on which a selection takes this value, as it does under the condition."""
        margin = algebra.with_value(piece.margin, selection, value)
        is_negated = condition.op is ew.invert
        if (known := self.formulas.static_value(condition.args[0] if is_negated else condition)) is not None:
            return replace(piece, margin=margin, mask=piece.mask & (known != is_negated))
        return replace(piece, margin=margin, conditions=(*piece.conditions, condition))

    def alternatives(self, piece: Piece, leaf: Expr) -> list[Piece] | None:
        """Return pieces for a leaf that is a copy of any one of many elements, as a long maximum is. Else None."""
        formulas, element = self.formulas, self.formulas.meanings[leaf]
        if not isinstance(element, Element):
            return None
        e, index = element.expr, list(element.index)
        if element.carries_passed >= _MOST_CARRIES and e.op is CARRY:
            raise FarBack("in one of its cases, the last draw that moves it may lie any number of steps back")
        if e.op is CARRY or e.op is LAST:
            return self.at_any_step(piece, leaf, element)
        if e.op in (MAX, MIN) and count(e) > MOST_UNROLLED:
            size, axis = count(e), None
        elif (e.op is ACCUMULATE and e.attr.op in EXTREMES) or (e.op is GATHER and not indices.only_moves(e)):
            axis = e.attr if e.op is GATHER else e.attr.axis
            size = e.args[0].shape[axis]
        else:
            return None
        every, piece = self._widened(piece, leaf, size, None if axis is None else index[axis])
        if axis is None:
            value = formulas.addend(element, every)
        else:
            index[axis] = every
            value = formulas.leaf(element.of(e.args[0], tuple(index)))
        return [replace(piece, margin=algebra.substitute(piece.margin, leaf, value))]

    def _widened(self, piece: Piece, leaf: Expr, size: int, own: np.ndarray | None) -> tuple[np.ndarray, Piece]:
        """Return an index that runs over `size` alternatives, and the piece with an axis for them.

        If the leaf's `own` index alone runs over them already, the alternatives of each element are those of all.
        """
        piece = replace(piece, is_widened=True)
        others = [x for x in self.formulas.leaves(piece.margin) if x is not leaf]
        if (
            own is not None
            and own.shape == indices.along(size, -max(own.ndim, 1)).shape
            and len(np.unique(own)) == size
        ):
            arrays = [piece.mask, *(i for x in others for i in self._indices(x))]
            arrays += [i for i in self._indices(leaf) if i is not own]
            if all(x.ndim < own.ndim or x.shape[-own.ndim] == 1 for x in arrays):
                return own, replace(piece, conditions=())
        return indices.along(size, -len(piece.shape) - 1), replace(piece, shape=(size, *piece.shape))

    def _indices(self, leaf: Expr) -> list[np.ndarray]:
        meaning = self.formulas.meanings[leaf]
        if isinstance(meaning, Element):
            return [*meaning.steps.values(), *meaning.index]
        return [i for x in self.formulas.leaves(meaning.formula) for i in self._indices(x)]

    def at_any_step(self, piece: Piece, leaf: Expr, element: Element, may_stay: bool = False) -> list[Piece] | None:
        """A carry that may keep its value, as a running maximum does, holds its start or the update of any step."""
        e = element.expr
        variable = e.args[1] if isinstance(e.op, LoopResult) else e
        loop_id, position = variable.attr.loop_id, variable.attr.position
        frame = self.graph.scopes[loop_id][-1]
        update = while_active(frame, position)
        branches = topological_order([update], selected)
        may_stay = may_stay or any(x is variable for x in branches) or (e.op is LAST and frame.active is not None)
        others = (
            x
            for other in self.formulas.leaves(piece.margin)
            if other is not leaf
            for x in self.formulas.expressions(other)
        )
        if any(frame in self.graph.scope_of(x) for x in others):
            return None
        key = algebra.substitute(piece.margin, leaf, self.formulas.leaf(element.of(variable).at(loop_id, indices.ZERO)))
        if key in piece.closed:
            return []
        if not may_stay:
            return None
        piece = replace(piece, closed=piece.closed | {key})
        start = self.formulas.leaf(element.of(carry_parts(frame.loop, position)[1]))
        every, widened = self._widened(piece, leaf, loop_id.length, element.steps.get(loop_id))
        later = self.formulas.leaf(replace(element.of(update), carries_passed=1).at(loop_id, every))
        return [
            replace(x, margin=algebra.substitute(piece.margin, leaf, value), conditions=(), is_widened=True)
            for x, value in ((piece, start), (widened, later))
        ]


def selected(e: Expr) -> Sequence[Expr]:
    """Return the arguments of which e's value is a copy."""
    return e.args[1:] if e.op is ew.where else e.args if e.op in (*EXTREMES, NAMED) else ()


def cases_of(e: Expr) -> list[tuple[Expr, Expr]]:
    """Return the values that a formula chooses between, each with the condition for it."""
    x, *others = e.args or [e]
    one, zero = constant(1, e.dtype), constant(0, e.dtype)
    if e.op is ew.where:
        return [(others[0], x), (others[1], ~x)]
    if e.op in EXTREMES:
        first_wins = others[0] <= x if e.op is ew.maximum else x <= others[0]
        return [(x, first_wins), (others[0], ~first_wins)]
    if e.op is ew.absolute:
        return [(x, x >= 0), (-x, ~(x >= 0))]
    if e.op is ew.CAST and x.dtype == BOOL:
        return [(one, x), (zero, ~x)]
    if e.op is ew.sign or (e.op is DECISION and x.op is ew.sign):
        return [(one, e > 0), (-one, e < 0), (zero, e == 0)]
    return [(x, constant(True, BOOL))] if e.op is DECISION and x.op in (*EXTREMES, ew.absolute) else []
