"""Interval analysis: finds a range that holds each expression's values."""

from collections import ChainMap, Counter
from collections.abc import Callable, Container, Iterable, Mapping

from scg.ir.expr import Expr
from scg.ir.flow import Flow
from scg.ir.interval import REAL, Interval
from scg.ir.ops.elementwise import Elementwise, multiply
from scg.ir.ops.loops import CARRY, LOOP

# Widening: a carry's range that keeps growing moves out to the next of these ends, so that the iteration stops.
_EXACT_GROWTHS = 2
_LOWS = [(1.0, 0), (0.0, 1), (0.0, 0), (-1.0, 0), REAL.low]
_HIGHS = [(-1.0, 0), (0.0, -1), (0.0, 0), (1.0, 0), REAL.high]


def _widened(old: Interval, new: Interval) -> Interval:
    """Return a range that holds both, with each growing end moved out to the next threshold."""
    low = old.low if old.low <= new.low else next((end for end in _LOWS if end <= new.low), REAL.low)
    high = old.high if old.high >= new.high else next((end for end in _HIGHS if end >= new.high), REAL.high)
    return Interval(low, high)


def _product_range(e: Expr, ranges: dict[Expr, Interval]) -> Interval:
    """Return a product's range. A factor that appears twice is a square, also in `0.5 * y * y`."""
    for y, other in (e.args, e.args[::-1]):
        if other is y:
            return ranges[y].squared()
        for k, factor in enumerate(other.args if other.op is multiply else ()):
            if factor is y:
                return ranges[y].squared().times(ranges[other.args[1 - k]])
    return ranges[e.args[0]].times(ranges[e.args[1]])


def find_ranges(
    flow: Flow,
    wanted: Container[Expr] | None = None,
    given: Mapping[Expr, Interval] | None = None,
    rules: Mapping[Expr, Callable[[Expr, Mapping[Expr, Interval]], Interval]] | None = None,
) -> dict[Expr, Interval]:
    """Return a range for each expression, or only for the `wanted` ones, which must include all their inputs.

    Some expressions are `given` to lie in a range. Some have `rules`, which are asked where a range holds 0, and may
    read the ranges of all that the expression is computed from.
    """
    given, rules = given or {}, rules or {}
    ranges: dict[Expr, Interval] = {}
    growths: Counter[Expr] = Counter()

    def visit(e: Expr) -> Iterable[Expr]:
        if wanted is not None and e not in wanted:
            return ()
        known = [ranges.get(source) for _, source in flow.edges[e]]
        if e.op is CARRY:
            init, update = known or (REAL, REAL)  # of a loop around the roots
            if init is None:
                return ()
            before = ranges.get(e, init)
            found = before.hull(init).hull(update or init)
            growths[e] += found != before
            found = _widened(before, found) if growths[e] > _EXACT_GROWTHS else found
        elif e.op is LOOP or None in known:
            return ()
        elif e.op is multiply:
            found = _product_range(e, ranges)
        else:
            found = e.op.interval(e, *(ranges.get(arg, REAL) for arg in e.args))
        if e in given:
            found = found.meet(given[e])
        if e in rules and not found.excludes_zero:
            found = rules[e](e, ChainMap({e: found}, ranges)).meet(found)
        if ranges.get(e) == found:
            return ()
        ranges[e] = found
        # A rule looks past its arguments, so a change of a carry may reach it though they stay the same.
        return [*(user for _, user in flow.users[e]), *(rules if e.op is CARRY else ())]

    flow.run_to_fixed_point(visit)
    return ranges


def may_be_singular(flow: Flow, expressions: Iterable[Expr]) -> set[Expr]:
    """Return those of the expressions whose arguments may lie where a derivative is infinite or undefined."""
    ops = {e: e.op for e in expressions if isinstance(e.op, Elementwise) and e.op.is_ever_singular(e)}
    ranges = find_ranges(flow, flow.upstream(ops)) if ops else {}
    return {e for e, op in ops.items() if op.may_be_singular(e, ranges.__getitem__)}
