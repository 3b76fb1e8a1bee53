"""Small rewrites that make a differentiated program cheaper. The reference back end runs without them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from scg.ir import elementwise as ew
from scg.ir.elementwise import Elementwise, cast
from scg.ir.expr import (
    CONSTANT,
    FLOAT32,
    FLOAT64,
    Array,
    Expr,
    Primitive,
    derived_from,
    deriving_from,
    ordered,
    value_of,
)
from scg.ir.iterate import at, iterate
from scg.ir.lookup import GATHER, SCATTER, gather
from scg.ir.loops import (
    AT_STEP,
    STACK,
    TOTAL,
    runs_in_full,
    stack,
)
from scg.ir.reductions import CUMSUM, MATMUL, SUM, count
from scg.ir.shapes import (
    BROADCAST,
    RESHAPE,
    TRANSPOSE,
    broadcast,
    full,
    pad_rank,
    reshape,
    scalar_of,
    squeezed,
    sum_to,
    transpose,
    with_size,
)

Rule = Callable[[Expr], Expr | None]
_EXACT_FLOAT32_SUM = 256  # terms; longer sums accumulate in float64


def simplify(roots: Sequence[Expr]) -> list[Expr]:
    """Applies the rules from the leaves up, and again to whatever they produce."""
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
    if e.size == 0:
        return full(e.shape, 0, e.dtype) if e.op is not BROADCAST or scalar_of(e) != 0 else None
    rules = [_broadcast_last] if isinstance(e.op, Elementwise) else []
    for rule in (*rules, *_RULES.get(e.op, ()), e.op.lower):
        better = rule(e)
        if better is not None:
            return broadcast(better, e.shape)
    return None


# --- elementwise


def _broadcast_last(e: Expr) -> Expr | None:
    if not any(arg.op is BROADCAST and arg.size for arg in e.args):
        return None
    return e.with_args([arg.args[0] if arg.op is BROADCAST else arg for arg in e.args])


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
    """Only where the product is exact: a rounding error could flip a later comparison."""
    divisor = scalar_of(e.args[1])
    exact = divisor and abs(math.frexp(divisor)[0]) == 0.5 and 2**-100 < abs(divisor) < 2**100
    return e.args[0] * (1 / divisor) if exact else None


def _power(e: Expr) -> Array:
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
    return lambda e: e.args[0].args[0] if e.args[0].op is inner else None


def _magnitude(e: Expr) -> Expr | None:
    (x,) = e.args
    return e.with_args(x.args) if x.op is ew.negative or x.op is ew.absolute else None


def _sigmoid_of_tail(e: Expr) -> Expr | None:
    (x,) = e.args
    return np.exp(x) / (1 + np.exp(x)) if x.op is ew.negative and x.args[0].op is ew.absolute else None


# --- shapes


def _reshape(e: Expr) -> Expr | None:
    (x,) = e.args
    if x.op is BROADCAST and x.args[0].size == 1:
        return reshape(x.args[0], ())
    if x.op is BROADCAST and squeezed(x.shape) == squeezed(e.shape):
        inner = pad_rank(x.args[0], x.ndim)
        sizes = iter(m for m, n in zip(inner.shape, x.shape) if n != 1)
        return reshape(inner, tuple(1 if n == 1 else next(sizes) for n in e.shape))
    return reshape(x, e.shape) if x.op is RESHAPE else None


def _transpose(e: Expr) -> Expr | None:
    (x,) = e.args
    if x.op is BROADCAST:
        return transpose(pad_rank(x.args[0], x.ndim), e.attr)
    return transpose(x, e.attr) if x.op is TRANSPOSE else None


def _at_step(e: Expr) -> Expr | None:
    xs, step = e.args
    if xs.op is not BROADCAST:
        return None
    inner = pad_rank(xs.args[0], xs.ndim)
    return reshape(inner, inner.shape[1:]) if inner.shape[0] == 1 else AT_STEP.make(inner, step)


def _unbroadcast(x: Expr) -> Expr:
    return pad_rank(x.args[0], x.ndim) if x.op is BROADCAST and x.size else x


def _lists_all(index: Expr, size: int) -> int | None:
    """The axis along which an index is 0, 1, ..., size − 1, if it is just that."""
    listed = index.op is CONSTANT and index.size == size in index.shape and size > 1
    return index.shape.index(size) if listed and (value_of(index).ravel() == np.arange(size)).all() else None


def _gather(e: Expr) -> Array:
    """Enumeration looks up the same outcome in each element, and every outcome in turn."""
    table, index = e.args
    if index.op is BROADCAST and index.size:
        return gather(table, _unbroadcast(index), e.attr)
    along = _lists_all(index, table.shape[e.attr])
    return np.swapaxes(table, along, e.attr) if along is not None and table.shape[along] == 1 else None


def _scatter(e: Expr) -> Array:
    (values, index), axis = e.args, e.attr[0]
    index = _unbroadcast(index)
    shape = np.broadcast_shapes(with_size(e.shape, axis, 1), index.shape)
    if index is not e.args[1] or shape != values.shape:
        return SCATTER.make(sum_to(values, shape), index, attr=e.attr)
    along = _lists_all(index, e.shape[axis])
    return np.swapaxes(values, along, axis) if along is not None and e.shape[along] == 1 else None


# --- sums


def _sum(e: Expr) -> Expr | None:
    (x,), axes = e.args, e.attr

    def over(y: Expr) -> Expr:
        return SUM.over(pad_rank(y, x.ndim), axes)

    if x.size == 0:
        return full((), 0, e.dtype)
    if x.op is SUM:
        return SUM.over(x.args[0], axes + x.attr)
    if x.op is BROADCAST:
        part = over(x.args[0])
        return part * (count(e) * part.size // x.args[0].size)
    if x.op is ew.negative:
        return -over(x.args[0])
    if x.op is ew.multiply or x.op is ew.divide:  # a factor that is the same in each term comes out
        for i in (1, 0) if x.op is ew.multiply else (1,):
            if all(pad_rank(x.args[i], x.ndim).shape[a] == 1 for a in axes):
                return x.with_args([arg if k == i else over(arg) for k, arg in enumerate(x.args)])
    if x.op is TRANSPOSE:
        return transpose(SUM.over(x.args[0], [x.attr[a] for a in axes]), x.attr)
    if x.op is RESHAPE:
        source = {b: a for a, b in RESHAPE.axes(x, 0).items()}
        if all(a % x.ndim in source for a in axes):
            return reshape(SUM.over(x.args[0], [source[a % x.ndim] for a in axes]), e.shape)
    if x.op is ew.CAST and _is_stacked(inner := x.args[0]):
        return over(inner.with_args([*inner.args[:-1], cast(inner.args[-1], x.dtype)]))
    if x.op is STACK and not x.args[0].attr.parallel:  # within the loop, so that less is stored
        loop, y = x.args
        inner = SUM.over(y, [a for a in axes if a != -x.ndim])
        return reshape(TOTAL.make(loop, inner), e.shape) if -x.ndim in axes else stack(loop, inner, x.attr)
    if e.dtype == FLOAT32 and count(e) > _EXACT_FLOAT32_SUM:
        return cast(SUM.over(cast(x, FLOAT64), axes), FLOAT32)
    return None


def _is_stacked(e: Expr) -> bool:
    while e.op in (RESHAPE, TRANSPOSE):
        e = e.args[0]
    return e.op is STACK and not e.args[0].attr.parallel


def _holds_scatter(e: Expr) -> bool:
    def addends(x: Expr) -> Sequence[Expr]:
        return x.args if x.op in (ew.add, ew.subtract, ew.negative, RESHAPE, TRANSPOSE) else ()

    return any(x.op is SCATTER for x in ordered(e.args, addends))


def _total(e: Expr) -> Expr | None:
    loop, y = e.args
    if loop.attr not in y.loops and runs_in_full(loop):
        return y * loop.attr.length
    if y.op is ew.negative:
        return -TOTAL.make(loop, y.args[0])
    if y.op in (RESHAPE, BROADCAST, TRANSPOSE):
        return y.with_args([TOTAL.make(loop, y.args[0])])
    # A scatter adds straight into its total, so a step costs what it looked up and not the whole table.
    if y.op in (ew.add, ew.subtract) and y.args[0].shape == y.args[1].shape and _holds_scatter(y):
        return y.with_args([TOTAL.make(loop, x) for x in y.args])
    if y.op is ew.CAST and y.dtype == FLOAT64 and _holds_scatter(y):
        (x,) = y.args
        return TOTAL.make(loop, x.with_args([cast(arg, FLOAT64) if arg.is_float else arg for arg in x.args]))
    if e.dtype == FLOAT32 and loop.attr.length > _EXACT_FLOAT32_SUM:
        return cast(TOTAL.make(loop, cast(y, FLOAT64)), FLOAT32)
    return None


def _stack(e: Expr) -> Expr | None:
    loop, y = e.args
    return y if loop.attr not in y.loops and (runs_in_full(loop) or not e.attr) else None


def _cumsum_as_loop(e: Expr) -> Expr:
    (x,), (axis, reverse, exclusive) = e.args, e.attr
    wide = FLOAT64 if e.dtype == FLOAT32 and e.shape[axis] > _EXACT_FLOAT32_SUM else e.dtype

    def add(step: Expr, before: Expr) -> tuple[Expr, Expr]:
        after = before + cast(at(x, axis, step), wide)
        return after, cast(before if exclusive else after, e.dtype)

    return iterate(e.owner, e.shape[axis], axis, full(with_size(e.shape, axis, 1), 0, wide), add, reverse)[1]


def _thin_product(e: Expr) -> Expr | None:
    """A product with a vector, or of many tiny matrices, fuses better as a sum of products."""
    a, b = e.args
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    stacked = e.size > rows * columns
    if e.is_float and min(rows, inner, columns) > 1 and not (stacked and max(rows, columns) < 8):
        return None
    return reshape(SUM.over(a[..., None] * b[..., None, :, :], [-2]), e.shape)


_RULES: dict[Primitive, list[Rule]] = {
    ew.add: [_sum_of_two],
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
    SUM: [_sum],
    TOTAL: [_total],
    STACK: [_stack],
    CUMSUM: [_cumsum_as_loop],
    MATMUL: [_thin_product],
}
