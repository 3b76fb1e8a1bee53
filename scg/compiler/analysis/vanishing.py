"""Proves that a switch makes a step of height 0, as in `(x > k) * (x - k)` and `x[argmax(x)]`.

The switch is followed forward. Every path from it to a cost must pass an expression that has the same value on both
sides of the switch's boundary.
"""

import heapq
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import cached_property

from scg.compiler.analysis.boundaries import Crossing, solutions
from scg.compiler.analysis.elements import Element
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import CONSTANT, Expr, Primitive, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER, positions
from scg.ir.ops.reductions import MAX, MIN, SUM
from scg.ir.ops.shapes import scalar_of

_FOLLOWED = 16  # expressions, after which a proof gives up
_FAILURES = 48  # After so many failed proofs, no more are tried. That bounds the compile time.
_DEPTH = 24  # of the operations by which two elements are compared
# The value of each switch where its first side is below, at, and above its second.
_CASES: dict[Primitive, tuple[int, int, int]] = {
    ew.less: (1, 0, 0),
    ew.less_equal: (1, 1, 0),
    ew.sign: (-1, 0, 1),
    ew.equal: (0, 1, 0),
    ew.not_equal: (1, 0, 1),
}


class VanishingSteps:
    """Finds the switches across which the costs and the log-densities are continuous."""

    def __init__(self, graph: FrozenGraph, may_be_nan: Collection[Expr]) -> None:
        self.graph, self.flow, self.may_be_nan = graph, graph.flow, may_be_nan
        self._verdicts: dict[Expr, bool] = {}
        self._failures = 0

    def includes(self, switch: Expr) -> bool:
        """Return whether the switch's step is proved to have height 0."""
        if switch.op in _CASES and switch not in self._verdicts and self._failures < _FAILURES:
            self._verdicts[switch] = self._prove(switch)
            self._failures += not self._verdicts[switch]
        return self._verdicts.get(switch, False)

    def _prove(self, switch: Expr) -> bool:
        tests = [switch] if switch.op is ew.equal else self._equalities(switch)
        if tests and all(map(self._selects_its_extreme, tests)) and self._only_feeds(switch, tests):
            return True
        return not any(arg in self.may_be_nan for arg in switch.args) and self._cases_meet(switch)

    @cached_property
    def _results(self) -> set[Expr]:
        """The expressions that must not jump."""
        graph = self.graph
        densities = (e for node in graph.stochastic for e in (node.expr, node.log_prob, node.log_density))
        stops = (scope[-1].active for scope in graph.scopes.values() if scope[-1].active is not None)
        return {*(cost.expr for cost in graph.costs), *densities, *stops, *graph.tokens}

    @cached_property
    def _relevant(self) -> set[Expr]:
        return self.flow.upstream(e for e in self._results if e in self.flow.edges)

    def _dies_out(self, switches: Collection[Expr], is_level: Callable[[Expr], bool | None]) -> bool:
        """Follow a jump in topological order, and return whether it ends before any result.

        `is_level` says whether an expression is free of the jump that one of its arguments has, or gives None to fail.
        """
        flow, queue, seen = self.flow, [], set(switches)  # type: ignore[var-annotated]

        def passes_on(e: Expr) -> bool:
            users = {user for _, user in flow.users[e] if user in self._relevant}
            for user in users - seen:
                heapq.heappush(queue, flow.position[user])
            seen.update(users)
            is_carried = any(not user.args for user in users)
            return e not in self._results and not is_carried and len(seen) <= _FOLLOWED

        if not all(map(passes_on, switches)):
            return False
        while queue:
            e = flow.order[heapq.heappop(queue)]
            if (level := is_level(e)) is None or not (level or passes_on(e)):
                return False
        return True

    # --- comparisons and signs

    def _cases_meet(self, switch: Expr) -> bool:
        """Return whether the jump of all switches between the same two sides dies out."""
        a, b = _sides(switch)
        cases = {}
        for _, e in self.flow.users[b if a.op is CONSTANT else a]:
            if e.op in _CASES and set(_sides(e)) == {a, b}:
                cases[e] = _CASES[e.op][:: 1 if _sides(e)[0] is a else -1]
        cases[switch] = _CASES[switch.op]
        ranges = self.graph.ranges
        return a is not b and any(
            all(self._dies_out(cases, Crossing(substitution, cases, ranges).is_level) for substitution in way)
            for way in solutions(a, b)
        )

    # --- the value at an argmax

    def _equalities(self, switch: Expr) -> list[Expr]:
        """Return the tests `x == x.max()` beside which `argmax` has put this test for NaN."""
        is_nan_test = switch.op is ew.not_equal and switch.args[0] is switch.args[1]
        return [e.args[0] for _, e in self.flow.users[switch] if is_nan_test and e.op is ew.bitwise_or]

    def _only_feeds(self, switch: Expr, tests: Collection[Expr]) -> bool:
        """Return whether nothing but the `argmax` of these tests uses the switch."""
        own = {found.args[0].args[0] for test in tests for found in self._searches(test)}
        return all(e in own and (switch in set(e.args)) for _, e in self.flow.users[switch])

    def _searches(self, test: Expr) -> Iterator[Expr]:
        """Yield the position of the first extreme, if the test is the start of `argmax` or `argmin`."""
        if test.op is not ew.equal:
            return
        x, extreme = test.args
        if extreme.op in (MAX, MIN) and extreme.args[0] is x and len(extreme.attr) == 1:
            (axis,) = extreme.attr
            places = ew.where(test | (x != x), positions(x.shape[axis], axis), x.shape[axis] - 1)
            if (found := MIN.over(places, [axis])) in self.flow.edges:
                yield found

    def _selects_its_extreme(self, test: Expr) -> bool:
        """Return whether the test finds an extreme's position, which serves only to look that extreme up."""
        found = next(self._searches(test), None)
        if found is None:
            return False
        selection = _Selection(test.args[0], found)
        return self._dies_out([found.args[0].args[0]], selection.is_level)


def _sides(switch: Expr) -> tuple[Expr, Expr]:
    return switch.args[0], constant(0, switch.dtype) if switch.op is ew.sign else switch.args[1]


class _Selection:
    """Tells which expressions depend on the position k of an extreme of x only through x[k].

    Elements are compared by value numbering, in which a look-up at that position has a symbol for its index.
    """

    def __init__(self, x: Expr, position: Expr) -> None:
        self.x, self.position, (self.axis,) = x, position, position.attr
        self.jumping = {position.args[0].args[0]}
        self.numbers: dict[Hashable, int] = {}
        self.known: dict[Hashable, tuple[int, bool]] = {}
        self.extremes: set[int] = set()  # the numbers of x[k]
        self.chosen: set[Hashable] = set()  # the symbols for k

    def is_level(self, e: Expr) -> bool:
        if e.is_float:
            self._number(Element.any_of(e), 0, _DEPTH)  # which meets the look-ups, and so learns x[k]
            self.known.clear()
            if not self._number(Element.any_of(e), 0, _DEPTH)[1]:
                return True
        self.jumping.add(e)
        return False

    def _number(self, y: Element, sums: int, depth: int) -> tuple[int, bool]:
        """Return the number of an element within so many sums, and whether it depends on k other than by x[k]."""
        if (y, sums) not in self.known:
            form, jumps = self._form(y, sums, depth)
            number = self.numbers.setdefault(form, len(self.numbers))
            self.known[y, sums] = number, jumps and number not in self.extremes
        return self.known[y, sums]

    def _form(self, y: Element, sums: int, depth: int) -> tuple[Hashable, bool]:
        e = y.expr
        if e.op is CONSTANT and self.chosen.isdisjoint(y.index):  # Reshaping one makes another.
            return (e.dtype, e.attr.data, *(pair for pair in zip(e.shape, y.index) if pair[0] != 1)), False
        if e not in self.jumping and self.jumping.isdisjoint(e.args) and self.chosen.isdisjoint(y.index):
            return y, False
        if depth and e.op is GATHER and (entry := self._looked_up(y, sums)) is not None:
            number, jumps = self._number(entry, sums, depth - 1)
            return next(form for form, n in self.numbers.items() if n == number), jumps
        if depth and e.op is SUM:
            places = [("term", sums, k, e.args[0].shape[a]) for k, a in enumerate(e.attr)]
            parts = [self._number(y.term(places), sums + 1, depth - 1)]
            return (SUM, tuple(places), parts[0][0]), parts[0][1]
        if depth and isinstance(e.op, ew.Elementwise):
            parts = [self._number(arg, sums, depth - 1) for arg in y.args]
            return (e.op, e.dtype, *(number for number, _ in parts)), any(jumps for _, jumps in parts)
        return y, True

    def _looked_up(self, y: Element, sums: int) -> Element | None:
        """Return the table's entry, if y is a look-up at the position."""
        (table, _), index = y.expr.args, y.args[1]
        if index.expr.op is ew.where:  # how a negative index is counted from the end
            test, _, plain = index.args
            is_negative = test.expr.op is ew.less and test.args[0] == plain and scalar_of(test.expr.args[1]) == 0
            index = plain if is_negative else index
        if index.expr is not self.position or table.shape[y.expr.attr] != self.x.shape[self.axis]:
            return None
        k = ("chosen", index.index)
        self.chosen.add(k)
        extreme = Element(self.x, _with(index.index, self.axis, k))
        is_summed = any(isinstance(symbol, tuple) and symbol[0] == "term" for symbol in index.index)
        self.extremes.update(self._number(extreme, n, _DEPTH)[0] for n in range(sums * is_summed, sums + 1))
        return Element(table, _with(y.index, y.expr.attr, k))


def _with(index: Collection[Hashable], axis: int, position: Hashable) -> list[Hashable]:
    """Return the index with another position on one axis, which is counted from the end."""
    return [position if a == axis else k for a, k in zip(itertools.count(-len(index)), index)]
