"""The rules by which `simplify` rewrites sums: over axes, over a loop's steps, running, and in products."""

import math
from collections.abc import Callable, Sequence

from scg.ir.decompose.iterate import at, iterate
from scg.ir.expr import FLOAT32, FLOAT64, Expr, Primitive, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.elementwise import cast
from scg.ir.ops.lookup import SCATTER
from scg.ir.ops.loops import STACK, TOTAL, runs_in_full, stack
from scg.ir.ops.reductions import CUMSUM, MATMUL, SUM, count
from scg.ir.ops.shapes import (
    BROADCAST,
    RESHAPE,
    TRANSPOSE,
    concatenate,
    full,
    move_axis,
    pad_rank,
    reshape,
    transpose,
    with_size,
)

_EXACT_FLOAT32_SUM = 256  # terms; longer sums accumulate in float64
_LONG_CUMSUM, _FEW_CUMSUMS = 256, 3


def _sum(e: Expr) -> Expr | None:
    """Move a sum inside the operation that it is applied to, and accumulate a long float32 one in float64."""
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
    """Return whether e is a sequential loop's stack, perhaps reshaped or transposed."""
    while e.op in (RESHAPE, TRANSPOSE):
        e = e.args[0]
    return e.op is STACK and not e.args[0].attr.parallel


def _holds_scatter(e: Expr) -> bool:
    """Return whether one of e's addends is a scatter."""

    def addends(x: Expr) -> Sequence[Expr]:
        return x.args if x.op in (ew.add, ew.subtract, ew.negative, RESHAPE, TRANSPOSE) else ()

    return any(x.op is SCATTER for x in topological_order(e.args, addends))


def _total(e: Expr) -> Expr | None:
    """Move work out of a sum over a loop's steps, and accumulate a long float32 one in float64."""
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
    """Replace the stack of a loop-invariant value by a broadcast."""
    loop, y = e.args
    return y if loop.attr not in y.loops and (runs_in_full(loop) or not e.attr) else None


def _cumsum_in_blocks(e: Expr) -> Expr | None:
    """Split a few long running sums into blocks that fill the vector lanes, and add the blocks' offsets after."""
    (x,), (axis, reverse, exclusive) = e.args, e.attr
    length = e.shape[axis]
    if length < _LONG_CUMSUM or e.size > _FEW_CUMSUMS * length or not e.is_float:
        return None
    size = math.isqrt(length) | 1
    rows, blocks = cast(move_axis(x, axis, -1), FLOAT64), -(-length // size)
    rows = concatenate([rows, full((*rows.shape[:-1], blocks * size - length), 0, FLOAT64)], e.ndim - 1)
    rows = reshape(rows, (*rows.shape[:-1], blocks, size))
    totals, within = _running_sums(rows, -1, reverse, exclusive)
    sums = cast(within + _running_sums(totals, -2, reverse, True)[1], e.dtype)
    return move_axis(reshape(sums, (*rows.shape[:-2], blocks * size))[..., :length], -1, axis)


def _running_sums(x: Expr, axis: int, reverse: bool, exclusive: bool) -> tuple[Expr, Expr]:
    """Return the total and the running sums along an axis, computed by a loop."""
    wide = FLOAT64 if x.dtype == FLOAT32 and x.shape[axis] > _EXACT_FLOAT32_SUM else x.dtype

    def add(step: Expr, before: Expr) -> tuple[Expr, Expr]:
        after = before + cast(at(x, axis, step), wide)
        return after, cast(before if exclusive else after, x.dtype)

    return iterate(x.context, x.shape[axis], axis, full(with_size(x.shape, axis, 1), 0, wide), add, reverse)


def _thin_product(e: Expr) -> Expr | None:
    """Write a product with a vector or a tiny matrix, or of many small ones, as a sum of products, which fuses."""
    a, b = e.args
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    least, middle, _ = sorted((rows, inner, columns))
    are_many = e.size > rows * columns and max(rows, columns) < 8 and (inner < 16 or least < 4)
    if e.is_float and least > 1 and middle > 4 and not are_many:
        return None
    return reshape(SUM.over(a[..., None] * b[..., None, :, :], [-2]), e.shape)


RULES: dict[Primitive, list[Callable[[Expr], Expr | None]]] = {
    SUM: [_sum],
    TOTAL: [_total],
    STACK: [_stack],
    CUMSUM: [_cumsum_in_blocks, lambda e: _running_sums(e.args[0], *e.attr)[1]],
    MATMUL: [_thin_product],
}
