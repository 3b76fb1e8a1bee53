"""Algebraic simplification and lowering of a differentiated program. The reference back end runs without them.

A rule takes an expression, and returns one that broadcasts to the same value, or None.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from scg.compiler.rewrites import sums
from scg.compiler.rewrites.broadcasts import unbroadcast, without_copies
from scg.ir.expr import CONSTANT, Array, Expr, Primitive, derived_from, deriving_from, value_of
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER, SCATTER
from scg.ir.ops.loops import AT_STEP
from scg.ir.ops.shapes import (
    ASSEMBLE,
    BROADCAST,
    RESHAPE,
    TRANSPOSE,
    broadcast,
    concatenate,
    full,
    is_concatenation,
    reshape,
    scalar_of,
    sum_to,
    transpose,
    with_size,
)

Rule = Callable[[Expr], Expr | None]
_FEW_ROWS = 8  # A table has this many for each that is looked up.


def simplify(roots: Sequence[Expr]) -> list[Expr]:
    """Apply the rules and the primitives' lowerings from the leaves up, and again to whatever they produce."""
    done: dict[Expr, Expr] = {}
    becomes: dict[Expr, Expr] = {}
    pending = list(roots)[::-1]
    with derived_from(None):
        while pending:
            e = pending[-1]
            if e in done:
                pending.pop()
            elif e in becomes:
                done[e] = done[becomes.pop(e)]
            elif waiting := [arg for arg in e.args if arg not in done]:
                pending += waiting
            else:
                deriving_from.set(e.source)
                better: Expr | None = e.with_args([done[arg] for arg in e.args])
                better = _improve(e) if better is e else better
                if better is None or better is e:
                    done[e] = e
                else:
                    becomes[e] = better
                    pending.append(better)
    return [done[root] for root in roots]


def _improve(e: Expr) -> Expr | None:
    """Return the result of the first rule that applies to e, or None."""
    if e.size == 0:
        return full(e.shape, 0, e.dtype) if e.op is not BROADCAST or scalar_of(e) != 0 else None
    for rule in (without_copies, *_RULES.get(e.op, ()), e.op.lower):
        better = rule(e)
        if better is not None:
            return broadcast(better, e.shape)
    return None


# --- elementwise


def _sum_of_two(e: Expr) -> Expr | None:
    x, y = e.args
    if scalar_of(y) == 0:
        return x
    if scalar_of(x) == 0:
        return y if e.op is ew.add else -y
    if y.op is ew.negative:
        return x - y.args[0] if e.op is ew.add else x + y.args[0]
    return None


def _product(e: Expr) -> Expr | None:
    for x, y in (e.args, e.args[::-1]):
        factor = scalar_of(y)
        if factor in (1, -1):
            return x if factor == 1 else -x
    return None


def _quotient(e: Expr) -> Expr | None:
    """Multiply by a constant's reciprocal, but only if that is exact: a rounding error could flip a comparison."""
    divisor = scalar_of(e.args[1])
    exact = divisor and abs(math.frexp(divisor)[0]) == 0.5 and 2**-100 < abs(divisor) < 2**100
    return e.args[0] * (1 / divisor) if exact else None


def _power(e: Expr) -> Array:
    """Write a small whole or half-integer power with products and a square root."""
    x, n = e.args[0], scalar_of(e.args[1])
    if n is None or not math.isfinite(n) or abs(n) > 8 or n % 0.5:
        return None
    if n < 0:
        return 1 / x**-n
    if n in (0, 0.5, 1):
        return full((), 1, e.dtype) if n == 0 else x if n == 1 else np.sqrt(x)
    return np.square(x ** (n / 2)) if n % 2 == 0 else x ** (n - 1) * x


def _known_condition(e: Expr) -> Expr | None:
    condition, first, second = e.args
    known = scalar_of(condition)
    if known is not None or first is second:
        return first if known else second
    return ew.where(condition.args[0], second, first) if condition.op is ew.invert else None


def _undoes(inner: Primitive) -> Rule:
    """Return the rule f(inner(x)) → x."""
    return lambda e: e.args[0].args[0] if e.args[0].op is inner else None


def _magnitude(e: Expr) -> Expr | None:
    (x,) = e.args
    return e.with_args(x.args) if x.op is ew.negative or x.op is ew.absolute else None


def _sigmoid_of_tail(e: Expr) -> Expr | None:
    """Write sigmoid(−|x|) without the cases that an argument of either sign needs."""
    (x,) = e.args
    return np.exp(x) / (1 + np.exp(x)) if x.op is ew.negative and x.args[0].op is ew.absolute else None


# --- shapes


def _reshape(e: Expr) -> Expr | None:
    (x,) = e.args
    if x.op is BROADCAST and x.args[0].size == 1:
        return reshape(x.args[0], ())
    return reshape(x, e.shape) if x.op is RESHAPE else None


def _transpose(e: Expr) -> Expr | None:
    (x,) = e.args
    return transpose(x, e.attr) if x.op is TRANSPOSE else None


def _at_step(e: Expr) -> Expr | None:
    """Replace `xs[step]` by one row, if all rows are copies of it."""
    rows = unbroadcast(e.args[0])
    return reshape(rows, rows.shape[1:]) if len(rows) == 1 < len(e.args[0]) else None


def _lists_all(index: Expr, size: int) -> int | None:
    """Return the axis along which a constant index is 0, 1, ..., size − 1, if it is just that."""
    listed = index.op is CONSTANT and index.size == size in index.shape and size > 1
    return index.shape.index(size) if listed and (value_of(index).ravel() == np.arange(size)).all() else None


def _gather(e: Expr) -> Array:
    """Turn a gather of all rows in order, as enumeration makes, into a transposition."""
    table, index = e.args
    along = _lists_all(index, table.shape[e.attr])
    return np.swapaxes(table, along, e.attr) if along is not None and table.shape[along] == 1 else None


def _scatter(e: Expr) -> Array:
    """Sum the values that share an index before scattering them. A scatter to all rows in order is a transposition."""
    (values, index), axis = e.args, e.attr.axis
    index = unbroadcast(index)
    shape = np.broadcast_shapes(with_size(e.shape, axis, 1), index.shape)
    if index is not e.args[1] or shape != values.shape:
        return SCATTER.make(sum_to(values, shape), index, attr=e.attr)
    along = _lists_all(index, e.shape[axis])
    return np.swapaxes(values, along, axis) if along is not None and e.shape[along] == 1 else None


def _listed(x: Expr) -> tuple[Expr, Expr] | None:
    """If x scatters a few whole rows, return them and their index, as (before, rows, after) and (1, rows, 1)."""
    e = x.args[0] if x.op is RESHAPE else x
    if e.op is not SCATTER or e.size < _FEW_ROWS * e.args[0].size:
        return None
    (values, index), axis = e.args, e.attr.axis % e.ndim
    before, after = ([a for a in axes if e.shape[a] > 1] for axes in (range(axis), range(axis + 1, e.ndim)))
    if any(index.shape[a] > 1 for a in before + after):
        return None
    order = [*before, *(a for a in range(e.ndim) if a not in before + after), *after]
    shape = math.prod(e.shape[:axis]), index.size, math.prod(e.shape[axis + 1 :])
    return reshape(transpose(values, order), shape), reshape(index, (1, index.size, 1))


def _pieces(x: Expr) -> Sequence[Expr]:
    """Return the parts of an earlier merge of scatters, so that the rows of many look-ups are each copied once."""
    return x.args if x.op is ASSEMBLE and len(x.attr.shape) == 2 and is_concatenation(x) else [x]


def _sum_of_scatters(e: Expr) -> Expr | None:
    """Merge a sum of scatters into one, so that the gradients of a large table's look-ups share one array."""
    first, second = (_listed(x) if x.shape == e.shape else None for x in e.args)
    if first is None or second is None or first[0].shape[::2] != second[0].shape[::2]:
        return None
    values, index = (concatenate([*_pieces(x), *_pieces(y)], 1) for x, y in zip(first, second))
    before, _, after = values.shape
    return reshape(SCATTER.make(values, index, attr=(-2, (before, e.size // (before * after), after))), e.shape)


_RULES: dict[Primitive, list[Rule]] = {
    ew.add: [_sum_of_two, _sum_of_scatters],
    ew.subtract: [_sum_of_two],
    ew.multiply: [_product],
    ew.divide: [_quotient],
    ew.power: [_power],
    ew.where: [_known_condition],
    ew.negative: [_undoes(ew.negative)],
    ew.invert: [_undoes(ew.invert)],
    ew.log: [_undoes(ew.exp)],
    ew.absolute: [_magnitude],
    ew.sigmoid: [_sigmoid_of_tail],
    RESHAPE: [_reshape],
    TRANSPOSE: [_transpose],
    BROADCAST: [lambda e: e.args[0].args[0] if e.args[0].op is BROADCAST else None],
    AT_STEP: [_at_step],
    GATHER: [_gather],
    SCATTER: [_scatter],
    **sums.RULES,
}
