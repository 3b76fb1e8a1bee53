"""Sorting and searching along the last axis, and interpolation between two neighbours."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.ir.expr import INT, Expr, Primitive, Type, constant
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import absorbing_mul, cast, minimum, where
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.markers import Marker
from scg.ir.smoothness import (
    DISCONTINUOUS,
)

_SHORT_ROW = 48  # Up to this length, comparing all pairs in a kernel is faster than calling NumPy.
_MANY = 2048  # elements


def precedes(x: Expr, y: Expr, if_equal: Any) -> Expr:
    """Return whether x sorts before y, or `if_equal` at a tie. NaN comes last, as in NumPy."""
    if not x.is_float:
        return (x < y) | ((x == y) & if_equal)
    return (x < y) | ((x == y) & if_equal) | (np.isnan(y) & (~np.isnan(x) | if_equal))


def bisect(table: Expr, values: Expr, comes_first: Callable[[Expr, Expr], Expr]) -> Expr:
    """Count for each value the entries that come before it, by binary search on the table's sorted last axis."""
    size, count = table.shape[-1], constant(0, INT)
    for bit in reversed(range(size.bit_length())):
        entry = gather(table, (count + (2**bit - 1))[..., None], -1)[..., 0]  # past the end, the last
        count = where(comes_first(entry, values), count + 2**bit, count)
    return minimum(count, size)


class _Between(Marker):
    """A value known to lie between the other two arguments. That range can show that dividing by it is no pole."""

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[1].hull(ranges[2])


_BETWEEN = _Between("between", "interpolation")


def between(low: Expr, high: Expr, weight: Expr) -> Expr:
    """Interpolate linearly, for a weight from 0 to 1. At 0 the result is `low`, even if `high` is not finite."""
    return _BETWEEN.make(low + absorbing_mul(weight, high - low), low, high)


class _Argsort(Primitive):
    """`np.argsort` on the last axis. It is stable, so that all back ends break ties alike."""

    ignores_leading_axes = True
    smoothness = DISCONTINUOUS

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape, INT

    def evaluate(self, e: Expr, *values: Any) -> Any:
        if e.size < _MANY:
            return np.argsort(values[0], kind="stable")
        order = np.argsort(values[0])  # several times as fast, even if ties must then be put in order
        ranked = np.take_along_axis(values[0], order, -1)
        before, after = ranked[..., :-1], ranked[..., 1:]
        rises = (before != after) & (before == before)  # NaN comes last
        if rises.all():
            return order
        offsets = e.shape[-1] * np.cumulative_sum(rises, axis=-1, include_initial=True)
        return np.sort(offsets + order) - offsets

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.ndim - 1)}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return Interval.closed(0, max(e.shape[-1] - 1, 0))

    def lower(self, e: Expr) -> Expr | None:
        (x,), n = e.args, e.shape[-1]
        if n > _SHORT_ROW:
            return None
        rows, columns = positions(n, -2), positions(n, -1)
        ranks = cast(precedes(x[..., None, :], x[..., None], columns < rows), INT).sum(-1)
        return where(ranks[..., None, :] == rows, columns, 0).sum(-1)


ARGSORT = _Argsort("argsort")
