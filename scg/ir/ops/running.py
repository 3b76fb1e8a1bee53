"""Running products, maxima and the like, and the linear recurrence that is their derivative.

No derivative divides, so a zero in a running product does no harm.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.ir.decompose.iterate import at, iterate
from scg.ir.expr import Expr, Primitive
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.ops.elementwise import Elementwise, absorbing_mul, where
from scg.ir.ops.lookup import positions
from scg.ir.ops.shapes import broadcast, concatenate, full, take_range, with_size
from scg.ir.smoothness import (
    SMOOTH,
    SmoothExcept,
)


def delayed(x: Expr, axis: int, reverse: bool, fill: float) -> Expr:
    """Shift x by one position along an axis, backwards if `reverse`, and put `fill` in the position left empty."""
    n = x.shape[axis]
    first = full(with_size(x.shape, axis, 1), fill, x.dtype)
    pieces = [take_range(x, axis, range(1, n)), first] if reverse else [first, take_range(x, axis, range(n - 1))]
    return concatenate(pieces, x.ndim + axis)


class _Running(Primitive):
    """An operation that runs along the axis `attr.axis`, and treats all others independently."""

    ignores_leading_axes = True

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.ndim) if a - e.ndim != e.attr.axis}


class AccumulateAttr(NamedTuple):
    axis: int  # counted from the end
    reverse: bool  # always False
    op: Elementwise


class _Accumulate(_Running):
    """`op.accumulate`: y[0] = x[0] and y[t] = op(y[t − 1], x[t])."""

    smoothness = SmoothExcept(kinks=lambda e, _: e.attr.op.selects)
    attr_type = AccumulateAttr

    def label(self, e: Expr) -> str:
        return f"{e.attr.op.display_name}.accumulate"

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return e.attr.op.function.accumulate(values[0], e.attr.axis)

    def masks(self, e: Expr, i: int) -> bool:
        return bool(e.attr.op.masked)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        (x,), (axis, _, op) = e.args, e.attr
        step = op.make(delayed(e, axis, False, 1), x)
        passed_back = op.vjp(step, 0, full(x.shape, 1, x.dtype), False)
        total = RECURRENCE.make(delayed(passed_back, axis, True, 0), g, attr=(axis, True))
        return where(positions(x.shape[axis], axis) == 0, total, op.vjp(step, 1, total, masked))

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        """Return the first of a few candidate ranges that holds x, and that op never leaves."""
        (x,) = ranges
        candidates = (x, POSITIVE.meet(UNIT), UNIT, POSITIVE, NONNEGATIVE)
        return next((r for r in candidates if x.within(r) and e.attr.op.interval(e, r, x).within(r)), REAL)

    def lower(self, e: Expr) -> Expr | None:
        (x,), (axis, _, op) = e.args, e.attr

        def combine(t: Expr, before: Expr) -> tuple[Expr, Expr]:
            y = where(t == 0, before, op.make(before, at(x, axis, t)))
            return y, y

        return iterate(e.context, x.shape[axis], axis, take_range(x, axis, range(1)), combine)[1]


class RecurrenceAttr(NamedTuple):
    axis: int  # counted from the end
    reverse: bool


class _Recurrence(_Running):
    """y[t] = a[t] · y[t − 1] + b[t], from zero, for a and b of one shape. A zero y absorbs an a that is not finite."""

    smoothness = SMOOTH
    attr_type = RecurrenceAttr

    def evaluate(self, e: Expr, *values: Any) -> Any:
        axis, reverse = e.attr
        result, y = np.empty(e.shape, e.dtype), e.dtype.type(0)
        a, b, rows = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in (*values, result))
        for t in range(len(rows)):
            y = rows[t] = absorbing_mul.function(y, a[t]) + b[t]
        return result

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        axis, reverse = e.attr
        total = self.make(delayed(e.args[0], axis, not reverse, 0), g, attr=(axis, not reverse))
        return total if i else absorbing_mul(total, delayed(e, axis, reverse, 0))

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        shape = args[batched.index(True)].shape
        return self.make(*(broadcast(x, shape) for x in args), attr=e.attr)

    def lower(self, e: Expr) -> Expr | None:
        (a, b), (axis, reverse) = e.args, e.attr

        def advance(t: Expr, before: Expr) -> tuple[Expr, Expr]:
            y = absorbing_mul(before, at(a, axis, t)) + at(b, axis, t)
            return y, y

        start = full(with_size(e.shape, axis, 1), 0, e.dtype)
        return iterate(e.context, e.shape[axis], axis, start, advance, reverse)[1]


ACCUMULATE, RECURRENCE = _Accumulate("accumulate"), _Recurrence("recurrence", "accumulate")


def accumulate(op: Elementwise, x: Expr, axis: int) -> Expr:
    return ACCUMULATE.make(x, attr=(axis % x.ndim - x.ndim, False, op)) if x.shape[axis] > 1 else x
