"""What the factors between a carrier and its margin can be: zero, of either sign, or small."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from scg.compiler.thresholds import algebra, indices
from scg.compiler.thresholds.formulas import Formulas
from scg.ir.expr import CONSTANT, Expr, constant, topological_order, value_of
from scg.ir.interval import NONNEGATIVE, REAL
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import AT_STEP
from scg.ir.ops.markers import STOCHASTIC, Marker
from scg.ir.ops.shapes import ASSEMBLE, scalar_of


def _copies(e: Expr) -> bool:
    """Whether each element of e is one of its first argument's."""
    is_marker = isinstance(e.op, Marker) and e.op is not STOCHASTIC and e.op.differentiable(e, 0)
    return is_marker or e.op is AT_STEP or (e.op is not ASSEMBLE and indices.only_moves(e))


class Factors:
    """Answers for formulas, and for the graph's own expressions. Continuous draws reach those in `continuous`."""

    def __init__(self, formulas: Formulas, continuous: Collection[Expr]) -> None:
        self.formulas, self.graph, self.continuous = formulas, formulas.graph, continuous

    def _inner(self, e: Expr) -> Sequence[Expr]:
        if (declared := self.formulas.expression(e)) is not None:
            return [declared]
        return e.args if e.op is ew.multiply else e.args[:1] if e.op in (ew.divide, ew.negative) or _copies(e) else ()

    def _possible_zeros(self, formula: Expr) -> list[Expr]:
        """Return the parts of which one must be zero if the formula is."""

        def is_safe(e: Expr) -> bool:
            return self.graph.ranges.get(e, REAL).excludes_zero or (e.op is CONSTANT and bool(value_of(e).all()))

        def inner(e: Expr) -> Sequence[Expr]:
            keeps_zeros = e.op in (ew.sqrt, ew.power, ew.absolute) or (
                e.op is ew.subtract and scalar_of(e.args[1]) == 0
            )
            return () if is_safe(e) else e.args[:1] if keeps_zeros else self._inner(e)

        return [e for e in topological_order([formula], inner) if not (is_safe(e) or inner(e))]

    def is_never_zero(self, formula: Expr) -> bool:
        return not self._possible_zeros(formula)

    def clipped_draws(self, formula: Expr) -> list[Expr]:
        """Return the factors that are functions in cases of continuous draws, and so may be zero on a whole region."""
        factors = (e for e in self._possible_zeros(formula) if e in self.continuous)
        return [e for e in factors if e.op is ew.where or ew.is_piecewise(e)]

    def may_well_be_zero(self, formula: Expr) -> bool:
        """Whether a factor is a mask, a clipped value or a parameter, and no smooth function of continuous draws."""
        is_fixed = any(e not in self.continuous for e in self._possible_zeros(formula))
        return is_fixed or bool(self.clipped_draws(formula))

    def constant_size(self, formula: Expr) -> float:
        """Return the size of the formula's constant factors, at the element in which each is least but not 0."""
        sizes: dict[Expr, float] = {}
        for e in topological_order([formula], lambda e: e.args if e.op is ew.divide else self._inner(e)):
            sizes[e] = math.prod(sizes[x] for x in self._inner(e))
            if e.op is CONSTANT:
                sizes[e] = float(min(np.abs(value_of(e)[value_of(e) != 0]), default=0))
            elif e.op is ew.divide:
                sizes[e] /= sizes[e.args[1]] or 1.0
        return sizes[formula]

    def sign_changes(self, margin: Expr, leading: Sequence[Expr], is_periodic: bool) -> tuple[list[Expr], list[Expr]]:
        """Find the random factors at whose zero the whole margin may be on a jump, as `x * y` is at x = 0.

        The carrier never crosses that surface. Return those factors; and what is left of the margin at the zero of
        each other factor, which must then not be on a jump either.
        """
        vanishing, rests = [], []
        for factor in dict.fromkeys(x for e in leading for x in self._signed_factors(e)):
            exposed = self.exposing(margin, list(self.formulas.expressions(factor)))
            rest = algebra.with_value(exposed, factor, constant(0, factor.dtype))
            rest = rest - ew.rint(rest) if is_periodic else rest
            if scalar_of(rest) == 0 or not self._draws(rest).isdisjoint(self._draws(factor)):
                vanishing.append(factor)
            else:
                rests.append(rest)
        return vanishing, rests

    def _signed_factors(self, formula: Expr) -> list[Expr]:
        """Return the factors of a formula that continuous draws may take through zero."""

        def may_change_sign(e: Expr) -> bool:
            declared = self.formulas.expression(e)
            known = (
                e.op.interval(e, *[REAL] * len(e.args)) if declared is None else self.graph.ranges.get(declared, REAL)
            )
            is_random = any(x in self.continuous for x in self.formulas.expressions(e))
            return is_random and not (known.within(NONNEGATIVE) or known.negated().within(NONNEGATIVE))

        def expansion(leaf: Expr) -> Expr | None:
            e = self.formulas.expression(leaf)
            return self.formulas.expanded(leaf) if e is not None and self._inner(e) and may_change_sign(leaf) else None

        (product,) = self.formulas.expand([formula], expansion)
        parts = topological_order([product], lambda e: () if e in self.formulas.meanings else self._inner(e))
        return [e for e in parts if (e in self.formulas.meanings or not self._inner(e)) and may_change_sign(e)]

    def exposing(self, margin: Expr, parts: Sequence[Expr], keeps: bool = True) -> Expr:
        """Expand the leaves that are elementwise functions of some parts of the graph. `keeps` leaves those whole."""

        def is_plain(e: Expr) -> bool:
            return _copies(e) or (isinstance(e.op, ew.Elementwise) and e.op.smoothness.is_declared)

        after = self.graph.flow.downstream((e for e in parts if e in self.graph.flow.users), lambda e, i: is_plain(e))
        after -= set(parts if keeps else ())
        return self.formulas.expand(
            [margin], lambda leaf: self.formulas.expanded(leaf) if self.formulas.expression(leaf) in after else None
        )[0]

    def _draws(self, formula: Expr) -> set[Expr]:
        starts = (e for e in self.formulas.expressions(formula) if e in self.continuous)
        return {e for e in self.graph.flow.upstream(starts) if e.op is STOCHASTIC and e in self.continuous}
