"""Proves signs that interval arithmetic misses, because it takes the operands of a sum to be unrelated.

`v - v * v / (v + r)` is positive if v and r are. To show that, a sum is written as a polynomial in the elements that it
is made of. The latest of those is replaced by its definition, again and again, until intervals decide the sign. A sum
of a loop's carries is bounded by induction over the steps.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from scg.compiler.analysis.elements import Element
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.ir.flow import Flow
from scg.ir.interval import POSITIVE, REAL, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import CARRY, carry_parts
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.reductions import MATMUL, SUM, count
from scg.ir.ranges import find_ranges

Monomial = frozenset[tuple[int, int]]  # of (variable's number, exponent), which may be negative
Polynomial = dict[Monomial, float]
Ranges = Mapping[Expr, Interval]

_ONE: Monomial = frozenset()
_SUMS = (ew.add, ew.subtract, SUM)
_SUBSTITUTIONS, _TERMS = 48, 32  # in one proof
_SHORT_SUM = 8  # Up to so many terms, a reduction is written out.
_WASTED_TERMS = 4000  # Once failed proofs have looked at so many, no more are tried. That bounds the compile time.


def tightened_ranges(flow: Flow, ranges: Ranges, wanted: Iterable[Expr], given: Ranges) -> Ranges:
    """Return narrower ranges, in which as many of the `wanted` expressions as possible exclude zero.

    `ranges` are those that interval arithmetic finds from the `given` ones.
    """
    unsigned = flow.upstream(wanted, lambda e, i: e.is_float and e.op is not STOCHASTIC and not ranges[e].excludes_zero)
    sums = [e for e in unsigned if e.op in _SUMS and e.is_float and e.size and not ranges[e].excludes_zero]
    if not sums:
        return ranges
    algebra = _Algebra(flow, ranges, 8 * max(float(np.finfo(e.dtype).eps) for e in sums))
    narrow = find_ranges(flow, given=given, rules=dict.fromkeys(sums, algebra.range_of))
    return {e: narrow[e].meet(wide) for e, wide in ranges.items()}


class _Algebra:
    """Bounds polynomials whose variables are elements of a graph's expressions."""

    def __init__(self, flow: Flow, ranges: Ranges, tolerance: float) -> None:
        """Coefficients cancel if they agree within the relative tolerance."""
        self.flow, self.ranges, self.tolerance = flow, ranges, tolerance
        self.numbers: dict[Element, int] = {}
        self.elements: list[Element] = []
        self.definitions: dict[int, Polynomial | None] = {}
        self.kept: dict[Hashable, Interval] = {}  # by a sum of carries
        self.terms_seen = self.wasted = 0

    def range_of(self, e: Expr, ranges: Ranges) -> Interval:
        """Return a range for e, given those of all that it is computed from."""
        if self.wasted > _WASTED_TERMS:
            return REAL
        before = self.terms_seen
        found = self._bound(self._variable(Element.any_of(e)), ranges, lambda x: x.excludes_zero, induct=True)
        self.wasted += 0 if found.excludes_zero else self.terms_seen - before
        return found

    def _bound(
        self,
        p: Polynomial,
        ranges: Ranges,
        suffices: Callable[[Interval], bool],
        induct: bool = False,
        hypothesis: tuple[Polynomial, Interval] | None = None,
    ) -> Interval:
        """Substitute until the range of p suffices. A `hypothesis` gives the range of a sum of carries."""
        total, assumed = hypothesis or ({}, REAL)
        solved: dict[int, Polynomial] = {}
        if total:  # The sum becomes the variable −1, in place of one of its carries.
            (monomial, weight), *others = total.items()
            solved[min(monomial)[0]] = {frozenset({(-1, 1)}): 1 / weight} | {m: -c / weight for m, c in others}

        def range_of(v: int) -> Interval:
            return assumed if v < 0 else ranges[self.elements[v].expr]

        found, is_scaled = REAL, False
        for _ in range(_SUBSTITUTIONS):
            self.terms_seen += len(p)
            bound = _horner(p, range_of)
            divisors = {v for m in p for v, n in m if n < 0}
            variables = {v for m in p for v, _ in m if v >= 0 and (v not in divisors or range_of(v).excludes_zero)}
            defined = {v: q for v in variables if (q := solved.get(v, self._definition(v))) is not None}
            if induct and not defined:
                bound = bound.meet(self._with_kept_sum(p, range_of))
            found = found.meet(bound.times(POSITIVE) if is_scaled else bound)
            if suffices(found) or not defined:
                break
            v = max(defined, key=lambda v: (self.flow.position[self.elements[v].expr], v))
            if v in divisors:  # Multiplying by a power of |v| keeps the sign, and clears the fractions.
                power = -min(n for m in p for other, n in m if other == v)
                sign = 1.0 if range_of(v).within(POSITIVE) else -1.0
                p, is_scaled = self._product(p, {frozenset({(v, power)}): sign**power}), True
            p = self._substituted(p, v, defined[v])
            if len(p) > _TERMS or not all(map(math.isfinite, p.values())):
                break
        return found

    def _with_kept_sum(self, p: Polynomial, range_of: Callable[[int], Interval]) -> Interval:
        """Return a range for p, from one that a loop keeps for the part of p that is a sum of its carries."""
        linear = {m: self.elements[v].expr for m in p for v, n in m if len(m) == n == 1}
        total = {m: p[m] for m, e in linear.items() if e.op is CARRY}
        if len(total) < 2 or len({linear[m].attr.loop_id for m in total}) > 1:
            return REAL
        key = frozenset(total.items())
        if key not in self.kept:
            self.kept[key] = self._induct(total)
        return self.kept[key].plus(_horner({m: c for m, c in p.items() if m not in total}, range_of))

    def _induct(self, total: Polynomial) -> Interval:
        """Return the initial range of a sum of carries, or else its initial sign, if each step keeps that."""

        def at(part: int) -> Polynomial:
            terms = []
            for monomial, weight in total.items():
                x = self.elements[min(monomial)[0]]
                value = carry_parts(self.flow.loops[x.expr.attr.loop_id], x.expr.attr.position)[part]
                terms.append(_scaled(self._variable(Element(value, x.index)), weight))
            return self._sum(terms)

        first = self._bound(at(1), self.ranges, lambda x: x.excludes_zero)
        for kept in dict.fromkeys([first, first.times(POSITIVE)]):
            holds = kept.holds
            if kept != REAL and holds(self._bound(at(2), self.ranges, holds, hypothesis=(total, kept))):
                return kept
        return REAL

    def _variable(self, x: Element) -> Polynomial:
        """Return the polynomial that is just this element, or its value if that is one known number."""
        index: Any = x.index
        if x.expr.op is CONSTANT and not x.symbols and math.isfinite(value := float(value_of(x.expr)[index])):
            return {_ONE: value} if value else {}
        if x not in self.numbers:
            self.numbers[x] = len(self.elements)
            self.elements.append(x)
        return {frozenset({(self.numbers[x], 1)}): 1.0}

    def _definition(self, v: int) -> Polynomial | None:
        """Return a variable as a polynomial in earlier ones, or None if it is not one."""
        if v not in self.definitions:
            self.definitions[v] = self._expand(self.elements[v])
        return self.definitions[v]

    def _expand(self, x: Element) -> Polynomial | None:
        e, op = x.expr, x.expr.op
        if not e.is_float:
            return None
        if op is SUM and count(e) <= _SHORT_SUM:
            places = itertools.product(*(range(e.args[0].shape[a]) for a in e.attr))
            return self._sum(self._variable(x.term(place)) for place in places)
        if op is MATMUL and (inner := e.args[0].shape[-1]) <= _SHORT_SUM:
            return self._sum(self._product(*map(self._variable, x.factors(k))) for k in range(inner))
        if op not in (ew.add, ew.subtract, ew.negative, ew.multiply, ew.divide, ew.power, ew.where):
            return None
        args = [self._variable(arg) for arg in x.args]
        if op is ew.add:
            return self._sum(args)
        if op is ew.subtract or op is ew.negative:
            return self._sum([*args[:-1], _scaled(args[-1], -1)])
        if op is ew.multiply:
            return self._product(*args)
        if op is ew.where:
            return self._sum([args[2], self._product(args[0], self._sum([args[1], _scaled(args[2], -1)]))])
        if op is ew.divide:
            inverse = {frozenset((v, -n) for v, n in m): 1 / c for m, c in args[1].items()}
            return self._product(args[0], inverse) if inverse else None
        return self._product(args[0], args[0]) if args[1] == {_ONE: 2.0} else None

    def _substituted(self, p: Polynomial, v: int, value: Polynomial) -> Polynomial:
        terms = []
        for monomial, coefficient in p.items():
            exponent = dict(monomial).get(v, 0)
            term = {monomial - {(v, exponent)}: coefficient}
            for _ in range(exponent):
                term = self._product(term, value)
                if len(term) > _TERMS:
                    return term  # which ends the proof
            terms.append(term)
        return self._sum(terms)

    def _sum(self, terms: Iterable[Polynomial]) -> Polynomial:
        total: Polynomial = {}
        for monomial, coefficient in (item for term in terms for item in term.items()):
            after = total.pop(monomial, 0.0) + coefficient
            if not abs(after) < self.tolerance * abs(coefficient):
                total[monomial] = after
        return total

    def _product(self, p: Polynomial, q: Polynomial) -> Polynomial:
        return self._sum({_times(m, n): a * b} for m, a in p.items() for n, b in q.items())


def _scaled(p: Polynomial, factor: float) -> Polynomial:
    return {monomial: factor * coefficient for monomial, coefficient in p.items()}


def _times(first: Monomial, second: Monomial) -> Monomial:
    exponents = dict(first)
    for v, n in second:
        exponents[v] = exponents.get(v, 0) + n
    return frozenset(item for item in exponents.items() if item[1])


def _horner(p: Polynomial, range_of: Callable[[int], Interval]) -> Interval:
    """Return a range for p, with its most frequent powers factored out, as in x · (1 − y) for x − x · y."""
    uses = Counter((v, n > 0) for m in p for v, n in m)
    if not uses:
        return Interval.closed(p.get(_ONE, 0.0), p.get(_ONE, 0.0))
    v, is_positive = max(sorted(uses), key=uses.__getitem__)
    exponents = {m: n for m in p for other, n in m if other == v and (n > 0) == is_positive}
    n = min(exponents.values(), key=abs)
    power = ew.power.image(range_of(v), Interval.closed(n, n))
    quotient = {_times(m, frozenset({(v, -n)})): p[m] for m in exponents}
    rest = {m: c for m, c in p.items() if m not in exponents}
    return power.times(_horner(quotient, range_of)).plus(_horner(rest, range_of))
