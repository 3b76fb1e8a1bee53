"""Splits costs into terms, through sums and factors, so that a node's Q̂ need hold only the terms that it reaches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scg.ir.expr import INT, Expr, constant, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import LAST, STACK, carry_parts, stack
from scg.ir.ops.markers import CONTINUOUS, LOG_DENSITY, NAMED
from scg.ir.ops.reductions import CUMSUM, MATMUL, SUM
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, RESHAPE, SLICE, TRANSPOSE, broadcast, full, scalar_of

_COMBINING = (SUM, CUMSUM, MATMUL, RESHAPE, SLICE, ASSEMBLE, BROADCAST)  # these may blur an axis
_PASSING = (NAMED, CONTINUOUS, TRANSPOSE, ew.negative, ew.add, ew.subtract)
_LONGEST_SUM = 64  # of addends searched for a loop's running total


@dataclass(frozen=True, eq=False)
class Term:
    """Σ weight · expr is a part of the total cost."""

    expr: Expr
    weight: Expr
    factors: frozenset[Expr] = frozenset()  # the random expressions in the weight

    @cached_property
    def value(self) -> Expr:
        return self.expr if scalar_of(self.weight) == 1 else ew.absorbing_mul(self.weight, self.expr)


def total(parts: Sequence[Expr], dtype: np.dtype) -> Expr:
    """Return the sum of all elements of all parts."""
    sums = [part.sum() for part in parts]
    return sum(sums[1:], sums[0]) if sums else constant(0, dtype)


def split_terms(costs: Sequence[Expr], random: set[Expr], steps_only: bool = False) -> list[Term]:
    """Return terms whose sum is that of the costs.

    With `steps_only`, costs are split only as far as it takes to tell the steps of loops apart.
    """
    splitter = _Splitter(random, open_stacks=not steps_only)
    order = topological_order(costs, lambda e: [part for _, part in splitter.parts(e)])
    # Splitting pays only where it separates random addends or undoes a sum. So `5 + x` stays whole.
    pays: set[Expr] = set()
    for e in order:
        below = [part for _, part in splitter.parts(e)]
        if steps_only:
            gain = any(part.op is STACK for part in below)
        else:
            gain = len(below) > 1 or any(e.op in _COMBINING or unstacked(part).op is LOG_DENSITY for part in below)
        if gain or not pays.isdisjoint(below):
            pays.add(e)

    arriving: dict[Expr, Term] = {}

    def send(term: Term) -> None:
        before = arriving.get(term.expr)
        if before is not None:
            term = Term(term.expr, before.weight + term.weight, before.factors | term.factors)
        arriving[term.expr] = term

    for cost in costs:
        send(Term(cost, full(cost.shape, 1, cost.dtype), frozenset()))
    for e in reversed(order):
        if e in pays and e in arriving:
            term = arriving.pop(e)
            weight, factors = term.weight, term.factors
            parts = splitter.parts(e)
            addends = enumerate(e.args) if e.op in (ew.add, ew.subtract, ASSEMBLE) else parts
            for i, part in addends:
                if i is None:
                    send(Term(part, weight, factors))
                    continue
                others = [x for k, x in enumerate(e.args) if k != i and e.op in (ew.multiply, ew.where)]
                mixed_in = factors.union(unstacked(x) for x in others if splitter.is_random(x))
                send(Term(part, _passed_on(e, i, weight), mixed_in))
    return [arriving[e] for e in dict.fromkeys([*order, *arriving]) if e in arriving]


def _passed_on(e: Expr, i: int, weight: Expr) -> Expr:
    """Return the weight of argument i of a linear operation, which is its cotangent. A uniform one stays a number."""
    result = e.op.vjp(e, i, weight, True)
    number = scalar_of(weight)
    if number is not None and e.op in (ew.negative, ew.subtract) and e.args[i].shape == e.shape:
        return full(e.shape, -number if i or e.op is ew.negative else number, e.dtype)
    return result


def unstacked(e: Expr) -> Expr:
    """Return the value at one step, of which e holds those at all steps."""
    while e.op is STACK or (e.op is RESHAPE and e.args[0].op is STACK):
        e = e.args[-1]
    return e


class _Splitter:
    """Finds the parts that each expression is a weighted sum of."""

    def __init__(self, random: set[Expr], open_stacks: bool) -> None:
        self.open_stacks = open_stacks
        self.random: dict[Expr, bool] = dict.fromkeys(random, True)
        self.known: dict[Expr, list[tuple[int | None, Expr]]] = {}

    def is_random(self, e: Expr) -> bool:
        def inputs(x: Expr) -> Sequence[Expr]:
            return () if x in self.random else x.args[1:] if x.op is STACK or x.op is LAST else x.args

        if e not in self.random:
            for x in topological_order([e], inputs):
                self.random.setdefault(x, any(self.random[arg] for arg in inputs(x)))
        return self.random[e]

    def parts(self, e: Expr) -> list[tuple[int | None, Expr]]:
        """Return the random arguments in which e is linear, by position. Position None is e in another form."""
        if e not in self.known:
            form = self._opened(e) if e.is_float and self.is_random(e) else None
            self.known[e] = [(i, e.args[i]) for i in self._linear_in(e)] if form is None else [(None, form)]
        return self.known[e]

    def _linear_in(self, e: Expr) -> list[int]:
        random = [i for i, arg in enumerate(e.args) if arg.is_float and self.is_random(arg)]
        if not e.is_float or not random:
            return []
        if e.op is MATMUL:  # only a weighted sum: within a matrix product, the addends tend to cancel
            return random if len(random) == 1 and e.args[1 - random[0]].shape[random[0] * -1 - 1] == 1 else []
        if e.op in _COMBINING or e.op in _PASSING:
            return random
        if e.op is ew.where:
            return random if len(random) == 1 and scalar_of(e.args[3 - random[0]]) == 0 else []
        if e.op is ew.divide:
            return random if random == [0] else []
        if e.op is ew.multiply:
            return random if len(random) == 1 else [i for i in random if _is_sum(e.args[i])][:1]
        return []

    def _opened(self, e: Expr) -> Expr | None:
        """Return e in a form that can be split, or None: a loop's result outside the loop, or integers as floats."""
        if e.op is ew.CAST and e.args[0].dtype == INT:
            return _in_floats(e.args[0], e.dtype)
        if e.op is LAST:
            return _running_total(*e.args)
        if e.op is not STACK or not self.open_stacks:
            return None
        loop, y = e.args
        if loop.attr not in y.loops:
            return None
        inner = self._opened(y)
        if inner is not None:
            return stack(loop, inner)
        if not self._linear_in(y):
            return None
        # The steps become a leading axis, just as samples do.
        varies = [loop.attr in arg.loops for arg in y.args]
        return y.op.batch(y, [stack(loop, arg) if v else arg for arg, v in zip(y.args, varies)], varies)


def _in_floats(x: Expr, dtype: np.dtype) -> Expr | None:
    """Return an integer sum as the same sum of floats, or None if x is no linear operation."""
    if x.op is LAST:
        total = _running_total(*x.args)
        return None if total is None else ew.cast(total, dtype)
    if x.op is STACK:
        return stack(x.args[0], ew.cast(x.args[1], dtype))
    linear = x.op in (*_COMBINING, *_PASSING, ew.multiply, ew.where)
    return x.with_args([ew.cast(arg, dtype) if arg.dtype == INT else arg for arg in x.args]) if linear else None


def _is_sum(e: Expr) -> bool:
    while e.op in (NAMED, RESHAPE, STACK, ew.negative):
        e = e.args[-1]
    return e.op is SUM


def _running_total(loop: Expr, variable: Expr) -> Expr | None:
    """Return the last value of a carry that is only ever added to, as its start plus a sum. Else return None."""
    _, init, update = carry_parts(loop, variable.attr.position)
    active = None
    if update.op is ew.where and update.args[2] is variable:
        active, update = update.args[:2]
    pending, found = [(update, False)], 0
    addends: list[Expr] = []
    while pending and len(addends) < _LONGEST_SUM:
        e, negated = pending.pop()
        if e is variable and not negated:
            found += 1
        elif e.op in (ew.add, ew.subtract, NAMED) and len(pending) < _LONGEST_SUM:
            pending += [(arg, negated != (i == 1 and e.op is ew.subtract)) for i, arg in enumerate(e.args)]
        else:
            addends.append(-e if negated else e)
    if pending or found != 1 or not addends:
        return None
    added = broadcast(sum(addends[1:], addends[0]), variable.shape)
    return init + stack(loop, added if active is None else ew.where(active, added, 0)).sum(0)
