"""Boundary terms for a cost term whose elements are scalar formulas of the jumps: conditional Monte Carlo.

The gap is that formula on both sides of the surface, for all elements and steps at once. For an indicator it is 1, and
the term is then the exact derivative of a probability.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scg.compiler.thresholds.crossing import Crossing, crossings
from scg.compiler.thresholds.formulas import DECISION, Element, Formulas, Unsolvable
from scg.compiler.thresholds.margins import margin_of
from scg.compiler.thresholds.pieces import Piece
from scg.compiler.thresholds.surfaces import Solver, Surface
from scg.ir.expr import Expr, constant, rewrite, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import detach
from scg.ir.ops.shapes import broadcast

_MOST_OPERATIONS = 1500  # in the formulas of all surfaces of one term
_KINKS = (ew.maximum, ew.minimum, ew.absolute)


class Isolated(NamedTuple):
    """A surface of one jump, with formulas in its carrier's variable."""

    jump: Expr
    place: int  # of the jump's `DECISION` in the formulas
    surface: Surface
    cost: Expr
    margin: Expr  # the jump's own, with all its branches
    conditions: Sequence[Expr]


@dataclass(frozen=True, eq=False)
class Integrated:
    """One cost term, solved."""

    term: Expr
    surfaces: Sequence[Isolated]


def integrate(solver: Solver, term: Expr, jumps: Collection[Expr], reached: Collection[Expr]) -> Integrated:
    """Solve the jumps that reach a term, by way of the expressions in `reached`. Raise `Unsolvable` if they mix."""
    formulas = solver.formulas
    formulas.start_again()
    found: list[Expr] = []  # the jump of each decision

    def expansion(leaf: Expr) -> Expr | None:
        element = formulas.meanings[leaf]
        assert isinstance(element, Element)
        if element.expr not in reached:
            return None
        if element.expr.loops and not element.expr.args:
            raise Unsolvable("it reaches later steps")
        if element.expr not in jumps:
            return formulas.expanded(leaf)
        found.append(element.expr)
        return DECISION.make(formulas.expanded(leaf), attr=len(found) - 1, context=formulas.context)

    (cost,) = formulas.expand([formulas.array(term)], expansion)
    surfaces, operations = [], 0
    for decision in (e for e in topological_order([cost]) if e.op is DECISION and e.args[0].args):
        margin, is_periodic = margin_of(decision.args[0])
        for surface in solver.surfaces(Piece(margin, term.shape, is_periodic)):
            if surface.piece.is_widened:
                raise Unsolvable("many elements can decide it")
            isolated = surface.carrier.isolate([cost, margin, *surface.piece.conditions])
            operations += len(topological_order(isolated)) * len(surface.roots)
            if operations > _MOST_OPERATIONS:
                raise Unsolvable("it has too many cases")
            surfaces.append(
                Isolated(found[decision.attr], decision.attr, surface, isolated[0], isolated[1], isolated[2:])
            )
    return Integrated(term, surfaces)


def integrated_terms(
    formulas: Formulas, own: Isolated, solved: Integrated, is_pathwise: bool, order: int
) -> list[Expr]:
    """Return the terms of L for one surface: the flux of probability across each root, times the gap there."""
    carrier, terms = own.surface.carrier, []
    for crossing in crossings(formulas, own.surface, is_pathwise, [x.surface for x in solved.surfaces]):
        point, is_valid = crossing.root, crossing.is_valid
        if order > 1:  # The midpoint rule over the strip that changes its side is exact to second order.
            density = detach(carrier.density(point))
            is_valid &= density > float(np.finfo(point.dtype).tiny) ** 0.5
            point = point + 0.5 * crossing.flux / ew.where(is_valid, density, 1.0)
        above, below = (_Side(own, crossing, point, side) for side in (1, -1))
        gap = (above.value(own.cost) - below.value(own.cost)) * carrier.orientation
        share = _share(own, above, below)
        gap = ew.where(is_valid & (share > 0), gap * detach(crossing.weight * share), 0.0)
        terms.append(formulas.emit(crossing.flux * (gap if order > 1 else detach(gap))))
    return [broadcast(e, solved.term.shape).sum() for e in terms]


def _share(own: Isolated, above: "_Side", below: "_Side") -> Expr:
    """Return how much of the gap this surface counts: none where its branch is not taken.

    If the branch changes on the surface itself, each side counts a half, or all beside a constant branch.
    """
    dtype = own.cost.dtype
    if not own.conditions:
        return constant(1, dtype)

    def without_kinks(e: Expr, args: list[Expr]) -> Expr:
        """A kink's branch on each side is the true one here, and not the one by which gaps are shared."""
        return args[0] if e.op is DECISION and args[0].op in _KINKS else e.with_args(args)

    taken, margin = rewrite([functools.reduce(ew.bitwise_and, own.conditions), own.margin], without_kinks)
    is_on_it = margin == (ew.rint(margin) if own.surface.piece.is_periodic else 0)
    halves = (
        ew.where(side.beside(taken), ew.where(other.beside(is_on_it), constant(1, dtype), 0.5), 0)
        for side, other in ((above, below), (below, above))
    )
    return np.minimum(sum(halves), 1)


class _Side:
    """Evaluates formulas on the surface, with each decision taken just beside it.

    Several jumps may share the surface. Those before this one then decide above it, and those after it below. So their
    gaps add up to the whole gap, each with its own flux.
    """

    def __init__(self, own: Isolated, crossing: Crossing, point: Expr, side: int) -> None:
        self.place, self.side, self.variable = own.place, side, own.surface.carrier.variable
        offset = crossing.nudge * own.surface.carrier.orientation
        self.points = {0: point, 1: crossing.root + offset, -1: crossing.root - offset}
        self._known: dict[tuple[Expr, int], Expr] = {}

    def value(self, formula: Expr) -> Expr:
        return self._at(formula, 0)

    def beside(self, formula: Expr) -> Expr:
        return self._at(formula, self.side)

    def _at(self, formula: Expr, side: int) -> Expr:
        known = self._known
        for e in topological_order([formula], lambda e: () if (e, side) in known or e.op is DECISION else e.args):
            if (e, side) in known:
                continue
            if e.op is DECISION:
                known[e, side] = self._decided(e, side)
            elif e.op in (ew.equal, ew.not_equal) and not side:  # as in `heaviside`, which has a value of its own at 0
                known[e, side] = self.beside(e)
            else:
                known[e, side] = (
                    self.points[side] if e is self.variable else e.with_args([known[x, side] for x in e.args])
                )
        return known[formula, side]

    def _decided(self, decision: Expr, side: int) -> Expr:
        """Return a jump's result, with its case from its own side, and what is continuous in it from `side`."""
        e, own_side = (
            decision.args[0],
            self.side if decision.attr == self.place else 1 if decision.attr < self.place else -1,
        )
        nudged = [self._at(arg, own_side) for arg in e.args]
        if e.op not in (*_KINKS, ew.mod, ew.wrap):
            return e.with_args(nudged)
        x, *others = (self._at(arg, side) for arg in e.args)
        if e.op is ew.absolute:
            return ew.where(nudged[0] >= 0, x, -x)
        if e.op in _KINKS:
            return ew.where((nudged[0] >= nudged[1]) == (e.op is ew.maximum), x, others[0])
        if e.op is ew.mod:
            return x - others[0] * np.floor(nudged[0] / nudged[1])
        return x + detach(e.with_args(nudged) - nudged[0])
