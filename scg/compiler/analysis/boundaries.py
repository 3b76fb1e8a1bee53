"""Proves that the two branches of a `where` agree where its condition changes.

On the boundary a = b, one side can stand for the other. After that substitution both branches are
expanded into polynomials over whatever cannot be expanded, and compared. A failed proof costs variance
or a refusal, never bias.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from scg.ir.expr import BOOL, CONSTANT, Expr, topological_order, value_of
from scg.ir.interval import NONNEGATIVE, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import NAMED
from scg.ir.smoothness import nowhere

# {monomial: coefficient}. A monomial is a set of (atom's number, exponent), and a coefficient an array.
Polynomial = dict[frozenset[tuple[int, int]], Any]

_COMPARISONS = (ew.less, ew.less_equal, ew.equal, ew.not_equal)
_CONNECTIVES = (ew.bitwise_and, ew.bitwise_or, ew.bitwise_xor, ew.invert, NAMED)
_ONE: frozenset[tuple[int, int]] = frozenset()
_DEPTH, _TERMS = 12, 32  # beyond these, an expression is left unexpanded


def tests_in(condition: Expr) -> list[Expr]:
    """Return the conditions that `&`, `|` and `~` combine into this one."""

    def parts(e: Expr) -> tuple[Expr, ...]:
        return e.args if e.op in _CONNECTIVES and e.dtype == BOOL else ()

    return [e for e in topological_order([condition], parts) if not parts(e)]


def branches_agree(test: Expr, first: Expr, second: Expr) -> bool:
    """Return whether the branches are proved equal wherever the two sides of the comparison are."""
    if test.op not in _COMPARISONS:
        return False
    with np.errstate(all="ignore"):
        return any(all(_Expansion(case).equal(first, second) for case in cases) for cases in solutions(*test.args))


@np.errstate(all="ignore")
def are_equal(first: Expr, second: Expr) -> bool:
    """Return whether two expressions are proved equal, as polynomials."""
    return _Expansion({}).equal(first, second)


def solutions(a: Expr, b: Expr) -> Iterator[list[dict[Expr, Expr]]]:
    """Yield ways to solve a = b for a subexpression. Each is a list of substitutions that cover all cases."""
    yield from _solved_for(a, b)
    yield from _solved_for(b, a)


def _solved_for(side: Expr, value: Expr) -> Iterator[list[dict[Expr, Expr]]]:
    for _ in range(_DEPTH):
        if side.op is CONSTANT or not side.is_float:
            return
        yield [{side: value}]
        args = side.args
        if side.op is ew.absolute:
            yield [{side: value, args[0]: value}, {side: value, args[0]: -value}]
            return
        k = int(len(args) == 2 and args[0].op is CONSTANT)
        scaled = len(args) == 2 and args[1 - k].op is CONSTANT and value_of(args[1 - k]).all()
        if side.op is ew.add:
            side, value = args[k], value - args[1 - k]
        elif side.op is ew.subtract:
            side, value = args[k], args[0] - value if k else value + args[1]
        elif side.op is ew.multiply and scaled:
            side, value = args[k], value / args[1 - k]
        elif side.op is ew.divide and not k:
            side, value = args[0], value * args[1]
        elif side.op is ew.negative or side.op is NAMED:
            side, value = args[0], value if side.op is NAMED else -value
        else:
            return


def _constant(p: Polynomial) -> Any:
    """Return a constant polynomial's value, and None for any other."""
    return p.get(_ONE, 0.0) if p.keys() <= {_ONE} else None


def _sum(p: Polynomial, q: Polynomial, sign: float, tolerance: float) -> Polynomial:
    """Return p + sign · q, without the terms that cancel to within the relative tolerance."""
    total = dict(p)
    for monomial, coefficient in q.items():
        before = total.pop(monomial, 0.0)
        after = before + sign * coefficient
        if not np.all(np.isfinite(after) & (np.abs(after) <= tolerance * np.abs(before))):
            total[monomial] = after
    return total


def _product(p: Polynomial, q: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for m, x in (p or {_ONE: 0.0}).items():  # zero times an infinite coefficient must give NaN
        for n, y in (q or {_ONE: 0.0}).items():
            powers = dict(m)
            for atom, exponent in n:
                powers[atom] = powers.get(atom, 0) + exponent
            total = _sum(total, {frozenset(item for item in powers.items() if item[1]): x * y}, 1, 0)
    return total


class _Expansion:
    """Expands expressions into polynomials under one substitution. An atom is a part that cannot be expanded."""

    def __init__(self, substitution: dict[Expr, Expr]) -> None:
        self.atoms: dict[Any, int] = {}
        self.known: dict[Expr, Polynomial] = {}
        self.known = {side: self.expand(value, _DEPTH) for side, value in substitution.items()}

    def equal(self, first: Expr, second: Expr) -> bool:
        return not _sum(self.expand(first, _DEPTH), self.expand(second, _DEPTH), -1, _tolerance(first))

    def atom(self, identity: Any) -> Polynomial:
        return {frozenset({(self.atoms.setdefault(identity, len(self.atoms)), 1)}): 1.0}

    def can_expand(self, e: Expr) -> bool:
        return isinstance(e.op, ew.Elementwise) or e.op is NAMED

    def expand(self, e: Expr, depth: int) -> Polynomial:
        if e not in self.known:
            if e.op is CONSTANT:
                expanded = _sum({}, {_ONE: value_of(e).astype(float)}, 1, 0)
            elif depth and self.can_expand(e):
                expanded = self.combine(e, [self.expand(arg, depth - 1) for arg in e.args])
            else:
                expanded = self.atom(id(e))
            self.known[e] = expanded if len(expanded) <= _TERMS else self.atom(id(e))
        return self.known[e]

    def combine(self, e: Expr, args: list[Polynomial]) -> Polynomial:
        """Return the polynomial of e, given those of its arguments."""
        op, numbers = e.op, [_constant(arg) for arg in args]
        if op is NAMED or (op is ew.CAST and e.is_float):
            return args[0]
        if all(number is not None for number in numbers):
            values = [np.asarray(number).astype(arg.dtype) for number, arg in zip(numbers, e.args)]
            return _sum({}, {_ONE: np.asarray(op.evaluate(e, *values), float)}, 1, 0)
        if op is ew.add or op is ew.subtract:
            return _sum(args[0], args[1], 1 if op is ew.add else -1, _tolerance(e))
        if op is ew.negative:
            return _sum({}, args[0], -1, 0)
        if op is ew.multiply:
            return _product(*args)
        if op is ew.divide and len(args[1]) <= 1:
            ((monomial, coefficient),) = (args[1] or {_ONE: np.float64(0)}).items()
            return _product(args[0], {frozenset((atom, -n) for atom, n in monomial): 1 / coefficient})
        if op is ew.power and np.ndim(numbers[1]) == 0 and numbers[1] in (2, 3):
            return _product(args[0], _product(args[0], args[0]) if numbers[1] == 3 else args[0])
        if op is ew.where and numbers[0] is not None and np.ndim(numbers[0]) == 0:
            return args[1] if numbers[0] else args[2]
        forms = (frozenset((m, np.shape(x), np.float64(x).tobytes()) for m, x in p.items()) for p in args)
        return self.atom((op, e.attr, *forms))


class Crossing(_Expansion):
    """Expands what follows some switches on their common boundary: just below it, on it, and just above it.

    Any other switch stays an atom, as it may share that boundary.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, substitution: dict[Expr, Expr], switches: Mapping[Expr, Sequence[int]], ranges: Mapping[Expr, Interval]
    ) -> None:
        """`switches` has their values in the three cases."""
        self.ranges = ranges
        super().__init__(substitution)
        self.cases = {e: [{_ONE: float(x)} if x else {} for x in values] for e, values in switches.items()}

    def can_expand(self, e: Expr) -> bool:
        is_switch = e.op.smoothness.jumps is not nowhere and not (e.op is ew.CAST and e.is_float)
        return super().can_expand(e) and not is_switch

    @np.errstate(all="ignore")
    def is_level(self, e: Expr) -> bool | None:
        """Return whether e is the same in all cases, or None if it cannot be expanded. Call it in topological order."""
        if not (self.can_expand(e) or (e.op in _CONNECTIVES and e.dtype == BOOL)):
            return None
        args = [self.cases.get(arg) or [self.expand(arg, _DEPTH)] * 3 for arg in e.args]
        first, *others = found = [self.combine(e, list(case)) for case in zip(*args)]
        if any(len(p) > _TERMS for p in found):
            return None
        if any(_sum(first, other, -1, _tolerance(e)) for other in others):
            self.cases[e] = found
            return False
        self.known[e] = first
        return True

    def combine(self, e: Expr, args: list[Polynomial]) -> Polynomial:
        if e.op is ew.maximum or e.op is ew.minimum:  # as for max(|x| − λ, 0) at x = 0
            for p, q in (args, args[::-1]):
                if self._is_nonnegative(_sum(p, q, -1, 0)):
                    return p if e.op is ew.maximum else q
        return super().combine(e, args)

    def _is_nonnegative(self, p: Polynomial) -> bool:
        """Return whether p is a sum of products of values that are never negative."""
        atoms = {min(m)[0]: e for e, q in self.known.items() for m in q if q.keys() == {m} and self._is_own_atom(e, m)}
        factors = (atoms.get(atom) for monomial in p for atom, _ in monomial)
        signed = all(e is not None and e in self.ranges and self.ranges[e].within(NONNEGATIVE) for e in factors)
        return signed and all(np.all(x >= 0) for x in p.values())

    def _is_own_atom(self, e: Expr, monomial: frozenset[tuple[int, int]]) -> bool:
        return monomial == {(self.atoms.get(id(e)), 1)}


def _tolerance(e: Expr) -> float:
    return 8 * float(np.finfo(e.dtype).eps) if e.is_float else 0.0
