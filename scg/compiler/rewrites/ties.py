"""Breaks ties consistently, so that a function written in cases gets its true derivative where the cases meet.

Switches that can tie together all take the side that one small perturbation of their common inputs would give. The
derivative is then that of one smooth piece: the true one if there is any, and otherwise a subgradient. A case that
holds at a single point has no say in the derivative. The general case gives it there, or else it is refused.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.compiler.analysis.ties import Switch, Ties, is_kink, passes_tangent, terms_of_size, tests_under
from scg.ir.expr import BOOL, INT, Array, Expr, Primitive, constant, rewrite, topological_order
from scg.ir.flow import differentiable
from scg.ir.interval import REAL
from scg.ir.ops import elementwise as ew
from scg.ir.ops.elementwise import Elementwise, cast, where
from scg.ir.ops.lookup import GATHER, positions
from scg.ir.ops.markers import Marker, detach
from scg.ir.ops.reductions import MATMUL, MAX, SUM
from scg.ir.ops.running import ACCUMULATE, delayed
from scg.ir.ops.shapes import BROADCAST, RESHAPE, Rearrangement, broadcast, full, scalar_of
from scg.ir.smoothness import SmoothExcept, anywhere, at_tie

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, and no two of them agree


def _leads(a: Expr, b: Expr, side: Expr) -> Array:
    """Return the derivative of max(a, b) in a. At a tie, the sign of `side` says whether a is about to lead."""
    return where(a == b, 0.5 + 0.5 * np.sign(side), cast(a > b, a.dtype))


def _partial_beside(kink: Elementwise, i: int) -> Callable[..., Array]:
    """Return the kink's own partial derivative in argument i, evaluated just beside a tie, on the given side."""

    def partial(_: Expr, side: Expr, x: Expr, *others: Expr) -> Array:
        level, limits = others[0] if kink.smoothness.joint is at_tie else 0, np.finfo(x.dtype)
        nudge = np.sign(side) * (limits.eps * np.abs(x) + math.sqrt(limits.tiny))
        return kink.partial_derivative(kink.make(x + detach(where(x == level, nudge, 0.0)), *others), i)

    return partial


# These need no nudge. Each is a function of (result, side, *arguments).
_ONE_SIDED_PARTIALS: dict[Primitive, list[Any]] = {
    ew.absolute: [lambda _, side, x: np.sign(where(x == 0, side, x))],
    ew.maximum: [lambda _, s, a, b: _leads(a, b, s), lambda _, s, a, b: _leads(b, a, -s)],
    ew.minimum: [lambda _, s, a, b: _leads(b, a, -s), lambda _, s, a, b: _leads(a, b, s)],
}


@functools.cache
def _sided(kink: Elementwise) -> Elementwise:
    """Return a variant of the kink that takes a one-sided derivative at a tie.

    It has one more argument, in front. The sign of that says where the difference of the kink's sides goes from 0.
    """
    nudged = [partial and _partial_beside(kink, i) for i, partial in enumerate(kink.partials or ())]
    return Elementwise(
        f"sided_{kink.name}",
        lambda _, *args: kink.function(*args),
        [None, *_ONE_SIDED_PARTIALS.get(kink, nudged)],
        lambda _, *ranges: kink.image(*ranges),
        smoothness=SmoothExcept(kinks=anywhere, finite_derivative=lambda _, *ranges: _is_plain(kink)),
        lower=lambda _, *args: kink(*args),
        label=f"{kink.display_name} with a side",
        masks=[i + 1 for i in kink.masked],
        selects=kink.selects,
    )


def _is_plain(kink: Elementwise) -> bool:
    """Return whether its derivative is finite for all arguments."""
    declared = kink.smoothness
    return declared.domain == REAL and declared.poles_outside is None and declared.finite_derivative is None


# Named, so that pickles refer to them.
SIDED_ABSOLUTE, SIDED_MAXIMUM, SIDED_MINIMUM = map(_sided, (ew.absolute, ew.maximum, ew.minimum))


def break_ties(roots: Sequence[Expr], ties: Ties) -> list[Expr]:
    """Rewrite the roots so that their values stay, and their derivatives are consistent at the ties."""
    changed = ties.coupled, ties.points, ties.fixed_sides, ties.hypotenuses, ties.by_position, ties.signed_roots
    return rewrite(roots, _TieBreaker(ties).rule) if any(changed) else list(roots)


def _with_leaders(e: Expr, tangent: Expr) -> Expr:
    """Return the maximum or minimum e, without the tied elements that the perturbation leaves behind."""
    (x,), far = e.args, -np.inf if e.op is MAX else np.inf
    best = e.with_args([where(x == e, tangent, far)])
    return e.with_args([where((x == e) & (tangent < best if e.op is MAX else tangent > best), far, x)])


def _with_one_winner(e: Expr, first_wins: bool) -> Expr:
    """Return the maximum or minimum e, with only one of its tied elements left to take the derivative.

    As in a stable sort, the last counts as the greatest, unless `first_wins`.
    """
    (x,) = e.args
    if e.op is ACCUMULATE:  # Here the earliest stays ahead.
        axis, _, op = e.attr
        loses = x == delayed(e, axis, False, np.nan)
        return e.with_args([where(loses, -np.inf if op is ew.maximum else np.inf, x)])
    place, far = constant(0, INT), -1 if e.op is MAX else x.size
    for axis in e.attr:
        place = place * x.shape[axis] + positions(x.shape[axis], axis)
    place = x.size - 1 - place if first_wins else place
    loses = (x == e) & (place != e.with_args([where(x == e, place, far)]))
    return e.with_args([where(loses, -np.inf if e.op is MAX else np.inf, x)])


def _rearranges(e: Expr) -> bool:
    return e.op is GATHER or (isinstance(e.op, Rearrangement) and e.op is not BROADCAST)


class _TieBreaker:
    """A rewrite rule that pushes the perturbation's tangent forward, and gives each switch the side that it implies."""

    def __init__(self, ties: Ties) -> None:
        self.ties, self.switches = ties, dict[Expr, list[Switch]]()
        for switch in sorted(ties.coupled | ties.points.keys(), key=lambda x: ties.flow.position[x.test]):
            self.switches.setdefault(switch.site, []).append(switch)
        signs = [switch for switch, _ in ties.signed_roots.values()]
        self.moved = ties.upstream([*ties.coupled, *ties.points, *signs], (e.args[0] for e in ties.by_move))
        # Unless some array is used twice, and rearranged, its elements never meet, and may all move alike.
        tests = {switch.test for switch in ties.coupled | ties.points.keys()}
        uses = ([x for _, x in ties.flow.users[e] if x in self.moved or x in tests] for e in self.moved)
        self.elements_meet = bool(ties.by_position or ties.twins) or any(
            len(users) > 1 and any(map(_rearranges, users)) for users in uses
        )
        self.signs = {x.site.args[0] for x in ties.coupled if x.site.op is ew.sign}
        self.new: dict[Expr, Expr] = {}
        self.tangents: dict[Expr, Expr] = {}  # of the new expressions
        self.scaled_infinities: set[Expr] = set()  # among those

    def rule(self, e: Expr, args: list[Expr]) -> Expr:
        new = result = e.with_args(args)
        if e in self.ties.fixed_sides:
            new = result = _sided(e.op)(self.ties.fixed_sides[e], *args)
        elif e in self.ties.hypotenuses:  # which has no curvature at the origin, as a norm has none
            result = where(new == 0, np.sqrt(args[0] * args[0] + args[1] * args[1]), new)
        elif e in self.ties.by_position:
            leaders = _with_leaders(new, self.tangents[args[0]]) if e in self.ties.by_move else new
            new = result = _with_one_winner(leaders, e in self.ties.first_wins)
        elif e in self.switches and is_kink(e):
            new = result = _sided(e.op)(self._side(self.switches[e][0]), *args)
        elif e in self.switches and e.op is ew.sign and e not in self.ties.may_turn_nan:
            new = result = np.sign(where(args[0] == 0, self._side(self.switches[e][0]), args[0]))
        elif e in self.switches and e.op is not ew.sign:
            new, result = self._chosen(e, args)
        if e in self.ties.signed_roots:
            switch, root = self.ties.signed_roots[e]
            first, second = self._sides(switch)
            margin = first - second
            is_lost = (margin == 0) & (self._side(switch) != 0) & (self.new[root] == 0)
            result = ew.special_case(is_lost, margin, result)
        if e in self.moved:
            if self.ties.may_scale_infinity(e):
                self.scaled_infinities.add(new)
            self.tangents[result] = self._tangent(new) if self.ties.is_followed(e) else self._direction(e)
        self.new[e] = result
        return result

    def _direction(self, e: Expr) -> Expr:
        """Return an arbitrary tangent for e, which no symmetry of the formula cancels.

        It rises along the array, so it orders tied elements as a stable sort does.
        """
        numbers = np.arange(e.size if self.elements_meet else 1)
        moves = np.sort(1 + (len(self.tangents) * math.sqrt(2) + numbers**1.5 * _GOLDEN) % 1)
        return constant(moves.reshape(e.shape if self.elements_meet else ()), e.dtype)

    def _tangent(self, e: Expr) -> Expr:
        """Return e's tangent from those of its arguments, by forward-mode differentiation."""
        known = {i: self.tangents[x] for i, x in enumerate(e.args) if x in self.tangents and differentiable(e, i)}
        if isinstance(e.op, Elementwise):
            terms = [e.op.times_derivative(e, i, cast(t, e.dtype), masked=True) for i, t in known.items()]
            tangent = sum(terms[1:], terms[0]) if terms else constant(0, e.dtype)
            # An infinity stays put, as a masked logit does when its temperature moves.
            return where(np.isinf(e), 0.0, tangent) if e in self.scaled_infinities else tangent
        if isinstance(e.op, Marker):
            return known.get(0, constant(0, e.dtype))
        if e.op is MATMUL:  # of which one operand moves
            return e.with_args([broadcast(known[i], x.shape) if i in known else x for i, x in enumerate(e.args)])
        parts = [
            broadcast(known[i], x.shape) if i in known else full(x.shape, 0, x.dtype) for i, x in enumerate(e.args)
        ]
        return e.with_args([part if x.is_float else x for part, x in zip(parts, e.args)])

    def _tangent_of_tangent(self, tangent: Expr) -> Expr:
        """Return the second derivative along the perturbation, from the first."""
        for e in topological_order([tangent], lambda e: e.args if e not in self.tangents and passes_tangent(e) else ()):
            if e not in self.tangents and e.is_float and passes_tangent(e) and self.tangents.keys() & e.args:
                self.tangents[e] = self._tangent(e)
        return self.tangents.get(tangent, constant(0, tangent.dtype))

    def _sides(self, switch: Switch) -> list[Expr]:
        return [self.new.get(side, side) for side in switch.sides]

    def _side(self, switch: Switch) -> Expr:
        """Return the first nonzero derivative of the difference of the switch's sides, up to the order wanted."""
        first, second = (self.tangents.get(side, constant(0, side.dtype)) for side in self._sides(switch))
        slope = first if scalar_of(second) == 0 else first - second
        return slope if self.ties.order == 1 else where(slope == 0, self._tangent_of_tangent(slope), slope)

    def _chosen(self, e: Expr, args: list[Expr]) -> tuple[Expr, Expr]:
        """Rebuild a `where` or a cast so that its condition takes the perturbation's side of each tie.

        Returns it twice: plain, and marked so that its derivative is NaN where that side would change the value.
        """
        condition, *branches = args
        meet = branches[0] == branches[1] if branches else constant(False, BOOL)
        crossed: dict[Expr, Expr] = {}
        general: dict[Expr, Expr] = {}
        aligned = set(
            topological_order([condition], lambda x: x.args if isinstance(x.op, Elementwise) and not x.is_float else ())
        )
        tested = []
        for switch in self.switches[e]:
            test, (first, second) = self.new[switch.test], self._sides(switch)
            if switch in self.ties.points:
                moves, moving = self._motion(switch)
                # The special case of `heaviside` goes with its sign.
                (crossed if switch.sides[0] in self.signs else general)[test] = test ^ ((first == second) & moves)
            else:
                side, moving = self._side(switch), first - second
                crossed[test] = where((first == second) & (np.abs(side) > 0), side < 0, test)
            tested.append(cast(moving if test in aligned else moving.sum(), e.dtype))
        beside, wanted = (_with_tests(condition, crossed | tests) for tests in ({}, general))
        if e in self.ties.may_turn_nan:
            beside = condition
        elif branches:
            beside = where(np.isnan(where(beside, *branches)), condition, beside)
        taken = where(meet, wanted, beside)
        new = e.with_args([taken, *branches])
        # Where the value forbids the side that is wanted, the case that is left may hold at this point alone.
        return new, ew.special_case(taken != wanted, sum(tested[1:], tested[0]), new) if e.is_float else new

    def _motion(self, switch: Switch) -> tuple[Expr, Expr]:
        """Return whether the perturbation ends the tie, and a differentiable form of what it moves."""
        parts, (first, second) = self.ties.points[switch], self._sides(switch)
        least = 100 * np.finfo(first.dtype).eps  # A smaller tangent is that of a value which has only rounded.
        if all(any(part is side for side in switch.sides) for part in parts):
            return ~(np.abs(self._side(switch)) <= least), first - second  # A tangent of 0 · ∞ may move too.

        def summed(e: Expr, leaf: Callable[[Expr, Expr], Expr]) -> Expr:
            if not (terms := terms_of_size(e)):
                x = self.new[e]
                return leaf(x, ~(np.abs(self.tangents.get(x, constant(0, x.dtype))) <= least))
            inner = [broadcast(summed(term, leaf), term.shape) for term in terms]
            return e.with_args(inner) if e.op in (SUM, RESHAPE, ew.add) else inner[0]

        size = next(side for side in switch.sides if side in self.ties.moving)
        return summed(size, lambda x, moves: cast(moves, x.dtype)) > 0, summed(
            size, lambda x, moves: where(moves, x, 0)
        )


def _with_tests(condition: Expr, tests: dict[Expr, Expr]) -> Expr:
    """Return the condition with some of its tests replaced."""
    return rewrite([condition], replaced={e: tests.get(e, e) for e in tests_under(condition)})[0]
