"""Finds the switches whose own derivative at a tie may make the derivative of the whole wrong.

A switch changes its case where two sides are equal, which is a tie. There, `abs` takes the derivative 0, `maximum`
splits it, and `where` follows its condition. Each is sound alone, and so is any sum of the symmetric ones. Nested or
mixed, they can miss the derivative of a smooth function, such as `where(x > 0, x, expm1(minimum(x, 0)))`.

`scg.compiler.rewrites.ties` mends that by a perturbation: an imagined small move of the inputs, whose tangent says to
which side each switch goes.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.infinities import may_be_infinite
from scg.compiler.analysis.probes import StepKind
from scg.frontend.ufuncs import signbit
from scg.ir.expr import BOOL, CONSTANT, Expr, Primitive, constant, topological_order, value_of
from scg.ir.flow import Flow, differentiable
from scg.ir.interval import Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.markers import CHECKED, DETACH, NEVER, OFFSET, Marker
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import MATMUL, MAX, MIN, SUM
from scg.ir.ops.running import ACCUMULATE
from scg.ir.ops.shapes import RESHAPE, Rearrangement, scalar_of
from scg.ir.ops.sorting import ARGSORT
from scg.ir.ranges import find_ranges, may_be_singular
from scg.ir.smoothness import at_zero

_ORDERS = (ew.less, ew.less_equal, signbit)
_TINY = Interval.open(0.0, 1.1e-5)
_MOST_PAIRED = 12  # In a larger group, no pair is looked at, and all count as able to tie together.


class Switch(NamedTuple):
    """An expression that changes its case where two sides are equal."""

    site: Expr  # a kink, `sign`, `where`, or a decision's cast to a float
    test: Expr  # the comparison, or the site itself
    size: Expr | None = None  # what a test such as `abs(t) < 1e-8` holds small, if it stands for `abs(t) == 0`

    @property
    def sides(self) -> tuple[Expr, Expr]:
        """The two expressions that are equal at the tie."""
        compared = self.test.args[: 1 if self.test.op.smoothness.joint is at_zero else 2]
        first, *others = compared if self.size is None else [self.size]
        if others and others[0] is first and first.op is ew.divide:  # `isnan` of 0 / 0
            first, others = first.args[1], []
        return first, others[0] if others else constant(0, first.dtype)


def is_kink(e: Expr) -> bool:
    """Return whether e is elementwise, with a kink in it or in its derivative where two known sides are equal."""
    return isinstance(e.op, ew.Elementwise) and e.op.smoothness.joint is not None


def _is_symmetric(e: Expr) -> bool:
    """Return whether e is a kink that equals its sides at a tie, and takes the mean of its two derivatives there."""
    return is_kink(e) and (e.op.selects or e.op is ew.absolute)


def passes_tangent(e: Expr) -> bool:
    """Return whether e only maps or moves single elements, so that its tangent is as cheap as its value."""
    return isinstance(e.op, ew.Elementwise | Marker | Rearrangement) or e.op is GATHER


def terms_of_size(e: Expr) -> Sequence[Expr]:
    """If e is a step in computing a norm or a square, return the arguments that must all be 0 for e to be 0."""
    is_square = e.op is ew.multiply and e.args[0] is e.args[1]
    is_power = e.op is ew.power and (scalar_of(e.args[1]) or 0) > 0
    if is_square or is_power or e.op in (ew.sqrt, ew.absolute) or (e.op is ew.subtract and scalar_of(e.args[1]) == 0):
        return e.args[:1]
    return e.args if e.op in (SUM, RESHAPE, ew.add) and all(map(terms_of_size, e.args)) else ()


class Ties:
    """The switches under an objective that need more than their own derivative at a tie, sorted by what they need.

    Attributes:
        moving: The expressions that the variables of differentiation reach.
        coupled: Switches that can tie together, and must all take the side that the perturbation gives.
        points: Tests that hold or fail only at single points, such as `t == 0`. Each comes with the parts whose
            moving ends the tie.
        fixed_sides: Kinks that their ranges keep on one side: 1 for the first, and −1 for the second.
        signed_roots: Products of a sign and a root, whose derivative is refused at the tie, with that sign and root.
        hypotenuses: Uses of `hypot` that second derivatives pass through.
        twins: Sums and matrix products that the perturbation is followed through.
        by_position: Maxima and minima in which one tied element takes the whole derivative, chosen by position.
        first_wins: Those of them in which that is the first, as in `argmax`.
        by_move: Those of them in which the perturbation decides before position does.
    """

    def __init__(
        self,
        flow: Flow,
        objective: Sequence[Expr],
        wrt: Collection[Expr],
        written: Collection[Expr],
        step_of: Callable[[Expr], StepKind],
        order: int,
    ) -> None:
        """Only switches that derive from the `written` expressions, the user's own, are examined.

        `step_of` says whether the cases of a test meet, and `order` is that of the derivative.
        """
        self.flow, self.order, self._step_of, self._written = flow, order, step_of, written
        self.moving = flow.downstream(wrt, differentiable)
        reached = flow.upstream(objective, lambda e, i: e.op not in (DETACH, OFFSET) and not _forbids(e))
        sites = [e for e in flow.order if e.is_float and e in reached and e.source in written and e.source.op is e.op]
        self.hypotenuses = {e for e in sites if e.op is ew.hypot and e in self.moving and order > 1}
        self._found = [x for e in sites for x in _switches(e, order) if not self.moving.isdisjoint(x.sides)]
        self._found = [x for x in self._found if not self._never_ties(x)]
        self.twins = self._twins()

        self.fixed_sides: dict[Expr, int] = {}
        self.points: dict[Switch, list[Expr]] = {}
        crossing: list[Switch] = []
        for switch in map(self._narrowed, self._found):
            first, second = map(self._ranges.__getitem__, switch.sides)
            side = 1 if first.low >= second.high else -1 if first.high <= second.low else 0
            if switch.size is not None:
                self.points[switch] = self._vanishing_parts(switch)
            elif is_kink(switch.site) and side:
                self.fixed_sides[switch.site] = side
            elif is_kink(switch.site) or (not side and switch.test.op in (*_ORDERS, ew.sign)):
                crossing.append(switch)
            elif self._is_special_case(switch, side):
                self.points[switch] = self._vanishing_parts(switch)
        self.coupled = set(filter(self._cases_meet, self._coupled(crossing)))
        # A root has the derivative 0 at its kink, whichever side a sign takes. So these are refused there.
        self.signed_roots = {e: (x, root) for x in crossing for e, root in self._signed_roots(x.site)}
        self._rank_extremes(objective, crossing)
        # Between them, `t > 0` and `t < 0` leave a single point. One of the two must take it in.
        unpaired: set[tuple[Primitive, Expr, Expr]] = set()
        for switch in (x for x in crossing if x not in self.coupled and x.test.op in _ORDERS):
            if (switch.test.op, *switch.sides[::-1]) in unpaired and self._guards_a_division(switch):
                self.points[switch] = self._vanishing_parts(switch)
            else:
                unpaired.add((switch.test.op, *switch.sides))

    def _twins(self) -> set[Expr]:
        """Find sums or products of one shape and one source, such as `X @ t` and `-X @ t`, which may tie together."""

        def only_input(e: Expr) -> Expr | None:
            inputs = [arg for i, arg in enumerate(e.args) if self._passes(e, i)]
            return inputs[0] if len(inputs) == 1 else None

        sides = (side for x in self._found for side in x.sides if side in self.moving)
        kinds: dict[Hashable, set[Expr]] = {}
        for e in self.flow.upstream(sides, lambda e, i: passes_tangent(e) and self._passes(e, i)):
            if e.op in (SUM, MATMUL) and (source := only_input(e)) is not None:
                while passes_tangent(source) and (earlier := only_input(source)) is not None:
                    source = earlier
                kinds.setdefault((e.op, e.shape, source), set()).add(e)
        return {e for kind in kinds.values() if len(kind) > 1 for e in kind}

    def is_followed(self, e: Expr) -> bool:
        """Return whether the perturbation passes through e. Otherwise a fresh one starts at e."""
        return passes_tangent(e) or e in self.twins

    def _rank_extremes(self, objective: Sequence[Expr], crossing: Sequence[Switch]) -> None:
        """Make each maximum or minimum agree on the winner of a tie with whatever else ranks the same elements."""
        flow = self.flow
        differentiated = (
            flow.upstream(objective, lambda e, i: differentiable(e, i) and e.op is not OFFSET) & self.moving
        )
        extremes = set(filter(_is_extreme, differentiated))
        in_sort = self._arrays(e.args[0] for e in flow.order if e.op is ARGSORT)
        places = (e for e in flow.order if e.op is MIN and not e.is_float)  # `argmax` takes the least that holds one.
        found = flow.upstream(places, lambda e, i: not e.is_float or e.op is RESHAPE)
        in_argmax = self._arrays(e.args[0] for e in found if e.op is MAX)
        in_extreme = self._arrays(e.args[0] for e in extremes)

        def compares(switch: Switch, arrays: set[Expr]) -> bool:
            """Return whether the switch compares two elements of one of the arrays."""
            first, second = switch.sides
            return bool(arrays and self._arrays([first]) & self._arrays([second]) & arrays & self.moving)

        ranking = [x for x in crossing if compares(x, in_sort if is_kink(x.site) else in_sort | in_extreme)]
        self.coupled.update(filter(self._cases_meet, ranking))
        in_switch = self._arrays(side for x in ranking for side in x.sides)
        self.first_wins = {e for e in extremes if e.op is MAX and e.args[0] in in_argmax - in_sort}
        # Position decides, as in a stable sort. For second derivatives, splitting a tie would miss curvature.
        self.by_position = {e for e in extremes if self.order > 1 or e.args[0] in in_sort | in_switch} | self.first_wins
        # In these the perturbation decides first, so that they agree with the other switches.
        rivals = self.by_position if len(extremes) > 1 or self.coupled else set()
        self.by_move = {e for e in rivals if e.op is not ACCUMULATE and e.args[0] not in in_sort | in_argmax}

    def _arrays(self, views: Iterable[Expr]) -> set[Expr]:
        """Return the views, and the arrays whose elements they only rearrange."""
        return self.flow.upstream(
            filter(self.flow.edges.__contains__, views), lambda e, i: isinstance(e.op, Rearrangement | Marker)
        )

    @cached_property
    def _ranges(self) -> dict[Expr, Interval]:
        ranges = find_ranges(self.flow, self.flow.upstream(x.site for x in self._found))
        return ranges | {e: Interval.of(value_of(e)) for x in self._found for e in x.sides if e.op is CONSTANT}

    @cached_property
    def may_turn_nan(self) -> set[Expr]:
        """The expressions that must keep their value at a tie, as it may keep an operation from a singular point."""
        arguments = (e.args[e.op is ew.divide] for e in self._singular)
        return self.flow.upstream(arguments, lambda e, i: passes_tangent(e) and e.is_float)

    def may_scale_infinity(self, e: Expr) -> bool:
        """Return whether e may combine an infinity with a moving factor, which would give it an infinite tangent."""
        return e.op in (ew.multiply, ew.absorbing_mul, ew.divide, ew.power) and any(
            x in self._unbounded and y in self.moving and x is not y for x, y in (e.args, e.args[::-1])
        )

    @cached_property
    def _singular(self) -> set[Expr]:
        return may_be_singular(self.flow, self.flow.order)

    @cached_property
    def _unbounded(self) -> set[Expr]:
        return may_be_infinite(self.flow, self._singular)

    def upstream(self, switches: Collection[Switch], others: Iterable[Expr] = ()) -> set[Expr]:
        """Return the moving expressions through which the perturbation reaches the switches' sides and the `others`."""
        sides = (e for x in switches for e in (*x.sides, *self.points.get(x, ())) if e in self.moving)
        return self.flow.upstream([*sides, *others], lambda e, i: self.is_followed(e) and self._passes(e, i))

    def _passes(self, e: Expr, i: int) -> bool:
        return e.args[i] in self.moving and differentiable(e, i)

    def _signed_roots(self, site: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Yield (product, root) where this site gives a root its sign, as in `sign(t) * sqrt(t * t)`.

        `where(t < 0, -root, root)` counts too.
        """

        def roots(e: Expr) -> list[Expr]:
            factors = topological_order(
                [e], lambda x: x.args if x.op in (ew.multiply, ew.negative, ew.absolute) else ()
            )
            return [x for x in factors if _is_root(x) and x in self.moving]

        choice = site.args[0] if site.op is ew.CAST else site
        branches = choice.args[1:] if choice.op is ew.where else ()
        if site.op is ew.sign or (branches and all(map(scalar_of, branches))):
            products = ((i, e) for i, e in self.flow.users[site] if e.op is ew.multiply)
            yield from ((e, root) for i, e in products for root in roots(e.args[1 - i]))
        elif branches:
            yield from ((site, root) for root in set(roots(branches[0])).intersection(roots(branches[1])))

    def _cases_meet(self, switch: Switch) -> bool:
        """Return whether the switch is continuous, so that taking its other side at a tie leaves the value as it is."""
        test = switch.test.source
        return is_kink(switch.site) or (test in self._written and self._step_of(test) is StepKind.CANCELS)

    def _is_special_case(self, switch: Switch, side: int) -> bool:
        """Return whether the test singles out a point, as `t == 0` and `abs(t) > 0` do.

        `x == x.max()` does not, as both of its sides move and stay equal.
        """
        if switch.test.op is ew.sign or switch.sides[0] is switch.sides[1]:
            return False
        changes = switch.test.op not in _ORDERS or side == (1 if switch.test.op is ew.less_equal else -1)
        return changes and (not self.moving.issuperset(switch.sides) or self._guards_a_division(switch))

    def _narrowed(self, switch: Switch) -> Switch:
        """Treat a test such as `abs(t) < 1e-8` as `t == 0`, if it replaces a quotient by something constant in t."""
        if switch.site.op is not ew.where or switch.test.op not in (ew.less, ew.less_equal):
            return switch
        for size, width in (switch.sides, switch.sides[::-1]):
            if terms_of_size(size) and self._ranges[width].within(_TINY):
                point = switch._replace(size=size)
                is_flat = not self._made_from(point, through_exp=True).issuperset(switch.site.args[1:])
                return point if is_flat and self._guards_a_division(point) else switch
        return switch

    def _made_from(self, switch: Switch, through_exp: bool) -> set[Expr]:
        """Return what the test reads, and all that elementwise operations and indexing compute from that."""
        tested = (x for side in switch.sides for x in topological_order([side], terms_of_size) if x in self.moving)
        return self.flow.downstream(
            tested, lambda e, i: passes_tangent(e) and differentiable(e, i) and (through_exp or e.op is not ew.exp)
        )

    def _guards_a_division(self, switch: Switch) -> bool:
        """Return whether a divisor is made from what the test reads, so that the general case may be 0 / 0 there."""
        nearby = self._made_from(switch, through_exp=False)
        return any(user.op is ew.divide and i for e in nearby for i, user in self.flow.users[e])

    def _vanishing_parts(self, switch: Switch) -> list[Expr]:
        """Return what must move to end the tie. A norm's derivative at 0 is 0, so for a norm that is its terms."""
        moving = [side for side in switch.sides if side in self.moving]
        if len(moving) > 1 or not self._guards_a_division(switch):
            return moving
        return [e for e in topological_order(moving, terms_of_size) if not terms_of_size(e)]

    def _never_ties(self, switch: Switch) -> bool:
        """Return whether a tie has probability 0, as one side holds continuous noise or is a huge constant."""
        return any(e in self._without_atoms or abs(scalar_of(e) or 0) > 1e30 for e in switch.sides)

    @cached_property
    def _without_atoms(self) -> set[Expr]:
        """The expressions that take no single value with positive probability: continuous noise, shifted or mapped."""

        def keeps(e: Expr, i: int) -> bool:
            if e.op in (ew.multiply, ew.divide):  # a scale of 0 would collapse it
                other = e.args[1 - i]
                return e.op is ew.divide and not i or other.op is ew.exp or bool(scalar_of(other))
            is_plain = isinstance(e.op, ew.Elementwise) and len(e.args) == 1 and differentiable(e, i)
            is_plain = is_plain and (e.op is ew.absolute or not ew.is_piecewise(e))  # A ReLU makes an atom at 0.
            return is_plain or e.op in (ew.add, ew.subtract) or (isinstance(e.op, Marker) and not i)

        return self.flow.downstream((e for e in self.flow.order if e.op is NOISE), keeps)

    def _coupled(self, crossing: Sequence[Switch]) -> set[Switch]:
        """Return those of the switches whose own derivative at a tie may conflict with that of another."""
        # The derivative of `sign`, and that of `abs` in a special case, would hide that anything moves.
        tested = self.upstream(self.points)
        coupled = {x for x in crossing if x.site.op is ew.sign or x.site in tested}
        if self.order > 1:  # Half a derivative, squared, is not half the curvature.
            coupled.update(x for x in crossing if is_kink(x.site))
        for group in self._groups(crossing):
            pairs = itertools.combinations(group, 2)
            if len(group) > _MOST_PAIRED:
                inner = self.upstream(group)
                is_plain = self.order == 1 and all(_is_symmetric(x.site) and x.site not in inner for x in group)
                coupled.update(() if is_plain else group)
            else:
                coupled.update(x for pair in pairs if self._may_conflict(*pair) for x in pair)
        return coupled

    def _groups(self, switches: Sequence[Switch]) -> Iterator[list[Switch]]:
        """Group the switches whose sides are made from common expressions, by union-find. Each group is in order."""
        parents: dict[Expr, Expr] = {}

        def leader(e: Expr) -> Expr:
            while e in parents:
                parents[e] = parents.get(parents[e], parents[e])
                e = parents[e]
            return e

        def join(first: Expr, *others: Expr) -> Expr:
            parents.update((leader(e), leader(first)) for e in others if leader(e) is not leader(first))
            return first

        for e in filter(self.is_followed, self.upstream(switches)):
            join(e, *(arg for i, arg in enumerate(e.args) if self._passes(e, i)))
        members = [join(*(side for side in x.sides if side in self.moving)) for x in switches]
        groups: dict[Expr, list[Switch]] = {}
        for member, switch in zip(members, switches):
            groups.setdefault(leader(member), []).append(switch)
        return iter(groups.values())

    def _may_conflict(self, earlier: Switch, later: Switch) -> bool:
        """Return whether the two can tie at once, with derivatives that no single direction would give."""
        if earlier.test is later.test or _exclude_each_other(earlier, later):
            return False
        is_symmetric = self.order == 1 and _is_symmetric(earlier.site) and _is_symmetric(later.site)
        return not is_symmetric or earlier.site in self.upstream([later])


def _is_extreme(e: Expr) -> bool:
    return e.op in (MAX, MIN) or (e.op is ACCUMULATE and e.attr.op.selects)


def _forbids(e: Expr) -> bool:
    """Return whether e only checks that a condition fails, as for a triangular matrix. That has no other case."""
    return e.op is CHECKED and e.attr.domain is NEVER


def _is_root(e: Expr) -> bool:
    return e.op in (ew.sqrt, ew.hypot) or (e.op is ew.power and 0 < (scalar_of(e.args[1]) or 0) < 1)


def _switches(e: Expr, order: int) -> Iterator[Switch]:
    """Yield the switches whose site is e. A curvature jump is one for second derivatives only."""
    if (is_kink(e) and (order > 1 or e.op.smoothness.joint is e.op.smoothness.kinks)) or e.op is ew.sign:
        yield Switch(e, e)
    elif e.op is ew.where or (e.op is ew.CAST and not e.args[0].is_float):
        tests = (x for x in tests_under(e.args[0]) if x.op in (*_ORDERS, ew.equal, ew.not_equal, ew.CAST))
        yield from (Switch(e, x) for x in tests if x.dtype == BOOL and x.args[0].is_float)


def tests_under(decision: Expr) -> list[Expr]:
    """Return the tests that a boolean or an integer is made from, with no float between.

    For a boolean, this looks through `any` and `all` too.
    """

    def parts(e: Expr) -> Sequence[Expr]:
        combines = isinstance(e.op, ew.Elementwise) or (decision.dtype == BOOL and (e.op is SUM or passes_tangent(e)))
        return e.args if combines and not any(arg.is_float for arg in e.args) else ()

    return [e for e in topological_order([decision], parts) if not parts(e)]


def _exclude_each_other(earlier: Switch, later: Switch) -> bool:
    """Return whether the two compare one value with different levels, as the halves of `clip` do."""
    is_clip = {earlier.site.op, later.site.op} == {ew.maximum, ew.minimum}
    for (x, level), (y, other) in itertools.product(*((s.sides, s.sides[::-1]) for s in (earlier, later))):
        is_result = y is earlier.site and _is_symmetric(earlier.site)
        if (y is x or is_result) and level.op is CONSTANT and other.op is CONSTANT:
            return bool(np.all(value_of(level) != value_of(other))) if level.size == 1 or other.size == 1 else is_clip
        if (
            is_result
            and is_clip
            and other not in set(earlier.sides)
            and x is earlier.sides[0]
            and level.op is not CONSTANT
        ):
            return True
    return False
