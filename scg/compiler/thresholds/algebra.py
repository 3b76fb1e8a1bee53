"""Solves a scalar formula for one of its leaves, in closed form."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from scg.compiler.thresholds.formulas import Unsolvable
from scg.ir.expr import Array, Expr, constant, rewrite, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops import special as sp
from scg.ir.ops.shapes import scalar_of


def _where_nonnegative(y: Expr, x: Array) -> Expr:
    return ew.where(y >= 0, x, np.nan)


def _both_signs(x: Expr) -> list[Expr]:
    return [x, -x]


# All x at which a function of one argument is y. Where there is none, they are not finite.
_INVERSES: dict[object, Callable[[Array], Array]] = {
    ew.exp: np.log,
    ew.expm1: np.log1p,
    ew.log: np.exp,
    ew.log1p: np.expm1,
    ew.sqrt: lambda y: _where_nonnegative(y, y * y),
    ew.cbrt: lambda y: y * y * y,
    ew.tanh: np.arctanh,
    ew.arctanh: np.tanh,
    ew.sinh: np.arcsinh,
    ew.arcsinh: np.sinh,
    ew.arctan: lambda y: ew.where(np.abs(y) < np.pi / 2, np.tan(y), np.nan),
    ew.cosh: lambda y: _both_signs(np.arccosh(y)),
    ew.sigmoid: special.logit,
    ew.softplus: lambda y: y + np.log(-np.expm1(-y)),
    sp.ndtr: special.ndtri,
    sp.ndtri: special.ndtr,
}
_PRODUCTS = (ew.multiply, ew.absorbing_mul, ew.outcome_mul)


class Roots(NamedTuple):
    """The values of a leaf at which a formula meets a target."""

    values: Sequence[Expr]
    coefficients: Sequence[Expr]  # If one of these is zero, the formula does not depend on the leaf after all.
    leading: Sequence[Expr]  # Factors that are zero wherever a coefficient is, and have signs.


def substitute(formula: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite([formula], replaced={old: new})[0]


def holding(formula: Expr, leaves: Collection[Expr]) -> set[Expr]:
    """Return the parts of a formula that hold one of these leaves, or are one."""
    found = set(leaves)
    for e in topological_order([formula]):
        if not found.isdisjoint(e.args):
            found.add(e)
    return found


def dominator(formula: Expr, leaves: Collection[Expr]) -> Expr:
    """Return the smallest part of a formula through which all paths to these leaves pass."""
    moving = holding(formula, leaves)
    return next(e for e in topological_order([formula]) if e in moving and _cuts(formula, e, leaves))


def _cuts(formula: Expr, part: Expr, leaves: Collection[Expr]) -> bool:
    rest = topological_order([formula], lambda e: () if e is part else e.args)
    return set(leaves).intersection(rest) <= {part}


def solve(formula: Expr, x: Expr, target: Expr) -> Roots:
    """Return all x at which the formula equals the target, by undoing its operations from the outside in."""
    moving, targets, coefficients, leading = holding(formula, [x]), [target], [], []
    while formula is not x:
        inner = next(e for e in topological_order([formula])[-2::-1] if e in moving and _cuts(formula, e, [x]))
        if polynomial := _polynomial(formula, inner):
            coefficients += [functools.reduce(ew.hypot, polynomial[1:])] if len(polynomial) > 1 else []
            leading += polynomial[1:][-1:]
            found = [root for y in targets for root in _polynomial_roots(polynomial, y)]
        else:
            found = [root for y in targets for root in _undo(formula, inner, y, moving)]
            if formula.op in (ew.divide, ew.power):  # the numerator, or the exponent
                coefficients += (fixed := [arg for arg in formula.args if arg not in moving])
                leading += fixed
        formula, targets = inner, [ew.cast(y, inner.dtype) for y in found]
    return Roots(targets, [e for e in coefficients if not scalar_of(e)], leading)


def with_value(formula: Expr, part: Expr, value: Expr) -> Expr:
    """Substitute a value for a part, and drop the addends that this makes 0 and the factors that it makes 1."""

    def without_zeros(e: Expr, args: list[Expr]) -> Expr:
        factors = args if e.op in _PRODUCTS else args[:1] if e.op is ew.divide else []
        neutral = {ew.add: 0, ew.subtract: 0, ew.multiply: 1}.get(e.op)  # type: ignore[call-overload]
        for kept, other in () if neutral is None else (args, args[::-1])[: 1 + (e.op is not ew.subtract)]:
            if scalar_of(other) == neutral:
                return kept
        return constant(0, e.dtype) if any(scalar_of(x) == 0 for x in factors) else e.with_args(args)

    return rewrite([formula], without_zeros, {part: value})[0]


def _undo(e: Expr, x: Expr, y: Expr, moving: set[Expr]) -> list[Expr]:
    """Return the values of e's argument x at which e is y."""
    fixed = [arg for arg in e.args if arg not in moving]
    if x in set(e.args) and len(fixed) == len(e.args) - 1:
        if e.op in _INVERSES:
            return roots if isinstance(roots := _INVERSES[e.op](y), list) else [roots]
        if e.op is ew.divide:
            return [fixed[0] / y]
        if e.op is ew.logaddexp:
            return [y + np.log(-np.expm1(fixed[0] - y))]
        if e.op is ew.hypot:
            return _both_signs(_where_nonnegative(y, np.sqrt((y - fixed[0]) * (y + fixed[0]))))
        if e.op is ew.power and e.args[1] is x and (base := scalar_of(fixed[0]) or 0) > 0 and base != 1:
            return [ew.log(y) / float(np.log(base))]
        if e.op is ew.power and e.args[0] is x:
            return _undo_power(y, fixed[0])
    is_repeated = len(fixed) < len(e.args) - 1
    raise Unsolvable("the draw enters it in several ways" if is_repeated else f"`{e.op.label(e)}` has no known inverse")


def _undo_power(y: Expr, exponent: Expr) -> list[Expr]:
    """An exponent that is not a plain number has a base that is not negative, or the power would be NaN."""
    n, size = scalar_of(exponent), np.abs(y) ** (1 / exponent)
    if n is not None and n % 2 == 1:
        return [ew.where(y < 0, -size, size)]
    positive = _where_nonnegative(y, size)
    return _both_signs(positive) if n is not None and n % 2 == 0 else [positive]


def _polynomial(formula: Expr, x: Expr) -> list[Expr] | None:
    """Return the coefficients, from the constant up, if the formula is a polynomial in x of degree 2 at most."""
    moving, known = holding(formula, [x]), {x: [constant(0, x.dtype), constant(1, x.dtype)]}
    for e in topological_order([formula], lambda e: e.args if e in moving and e is not x else ()):
        if e in known:
            continue
        args = [known[arg] for arg in e.args] if e in moving else []
        if e not in moving:
            found = [e]
        elif e.op in (ew.add, ew.subtract):
            found = _sum(args[0], args[1] if e.op is ew.add else [-c for c in args[1]])
        elif e.op is ew.negative:
            found = [-c for c in args[0]]
        elif e.op is ew.CAST and e.is_float and e.args[0].is_float:
            found = [ew.cast(c, e.dtype) for c in args[0]]
        elif e.op is ew.divide and e.args[1] not in moving:
            found = [c if scalar_of(c) == 0 else c / e.args[1] for c in args[0]]
        elif e.op in _PRODUCTS or (e.op is ew.power and scalar_of(e.args[1]) == 2):
            first, second = args if e.op in _PRODUCTS else (args[0], args[0])
            zero = constant(0, e.dtype)
            found = functools.reduce(_sum, ([zero] * k + [_times(a, b) for b in second] for k, a in enumerate(first)))
        else:
            return None
        while len(found) > 1 and scalar_of(found[-1]) == 0:
            found = found[:-1]
        if len(found) > 3:
            return None
        known[e] = found
    return known[formula]


def _sum(first: list[Expr], second: list[Expr]) -> list[Expr]:
    shared = [a if scalar_of(b) == 0 else b if scalar_of(a) == 0 else a + b for a, b in zip(first, second)]
    return shared + first[len(shared) :] + second[len(shared) :]


def _times(a: Expr, b: Expr) -> Expr:
    for x, y in ((a, b), (b, a)):
        if scalar_of(x) in (0, 1):
            return y if scalar_of(x) else x
    return a * b


def _polynomial_roots(coefficients: list[Expr], y: Expr) -> list[Expr]:
    rest = y if scalar_of(coefficients[0]) == 0 else y - coefficients[0]
    if len(coefficients) < 3:
        return [rest if scalar_of(a) == 1 else rest / a for a in coefficients[1:]]
    _, b, a = coefficients
    if scalar_of(b) == 0:
        return _both_signs(np.sqrt(rest / a))
    half = -0.5 * (b + ew.where(b < 0, -1.0, 1.0) * np.sqrt(b * b + 4 * a * rest))  # which does not cancel
    return [half / a, -rest / half]


def is_affine(formula: Expr, leaves: Collection[Expr]) -> bool:
    moving = holding(formula, leaves)
    for e in moving.difference(leaves):
        first, *others = (arg in moving for arg in e.args)
        is_scaled = (e.op in _PRODUCTS and first != others[0]) or (e.op is ew.divide and not others[0])
        if not (is_scaled or e.op in (ew.add, ew.subtract, ew.negative)):
            return False
    return True


def tangent(formula: Expr, tangents: dict[Expr, Expr]) -> Expr:
    """Return the formula's derivative along these tangents of its leaves."""
    known = dict(tangents)
    for e in topological_order([formula], lambda e: () if e in known else e.args):
        parts = [(i, known[arg]) for i, arg in enumerate(e.args) if arg in known and e.op.differentiable(e, i)]
        if parts and e not in known:
            known[e] = functools.reduce(ew.add, (_times(_partial(e, i), ew.cast(x, e.dtype)) for i, x in parts))
    return known.get(formula, constant(0, formula.dtype))


def rounding_error(formula: Expr, x: Expr) -> Expr:
    """Return a first-order bound on the rounding error of the operations that x passes, in units of the epsilon."""
    errors = {x: ew.absolute(x)}
    for e in topological_order([formula]):
        parts = [np.abs(_partial(e, i)) * errors[arg] for i, arg in enumerate(e.args) if arg in errors]
        if parts:
            errors[e] = sum(parts, np.abs(e))
    return errors[formula]


def _partial(e: Expr, i: int) -> Expr:
    assert isinstance(e.op, ew.Elementwise)
    partial = e.op.partial_derivative(e, i)
    return ew.cast(partial, e.dtype) if isinstance(partial, Expr) else constant(partial, e.dtype)
