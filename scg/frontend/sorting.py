"""Sorting, searching and quantiles.

Sorted positions are discontinuous, but the values found at them are not. So those formulas are `continuous`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.frontend.operands import Axis, as_nodes, axes_of, check_option, with_one_axis
from scg.ir.decompose.formulas import continuous
from scg.ir.expr import CONSTANT, FLOAT64, INT, Array, Expr, constant, value_of
from scg.ir.interval import UNIT
from scg.ir.ops.elementwise import as_expr, as_operand, cast, promote, where
from scg.ir.ops.lookup import gather
from scg.ir.ops.markers import CHECKED
from scg.ir.ops.shapes import move_axis, reshape, transpose
from scg.ir.ops.sorting import ARGSORT, between, bisect, precedes
from scg.ir.protocol import HANDLERS, handles

_SHORT_TABLE = 16  # Up to this length, comparing with every entry is faster than bisection.
_SORTS = (None, "quicksort", "mergesort", "heapsort", "stable", "introselect")  # a stable sort serves for each


def _order(x: Expr) -> Expr:
    return ARGSORT.make(as_expr(x, "i"))


@continuous
def _sorted(x: Expr) -> Expr:
    return gather(x, _order(x), -1) if x.size else x


def _along_any_axis(on_last_axis: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    """Return the handler of `sort` or `argsort`, given its form for the last axis."""

    def handler(x: Expr, axis: int | None = -1, kind: str | None = None, stable: bool | None = None) -> Expr:
        check_option(kind, "kind", *_SORTS)
        x, axis = with_one_axis(x, axis)
        return move_axis(on_last_axis(move_axis(x, axis, -1)), -1, axis)

    return handler


def _partitioning(function: Callable[..., Any]) -> Callable[..., Expr]:
    """Return the handler of `partition` or `argpartition`. It sorts fully, which partitions at every position."""

    def handler(x: Expr, kth: Any, axis: int | None = -1, kind: str | None = None) -> Expr:
        np.partition(np.empty(x.size if axis is None else x.shape[axis], bool), kth)  # checks kth
        return function(x, axis, kind)

    return handler


HANDLERS[np.sort], HANDLERS[np.argsort] = _along_any_axis(_sorted), _along_any_axis(_order)
HANDLERS[np.partition], HANDLERS[np.argpartition] = _partitioning(np.sort), _partitioning(np.argsort)


# --- searching


@handles(np.searchsorted)
def _searchsorted(a: Array, v: Array, side: str = "left", sorter: Array = None) -> Expr:
    check_option(side, "side", "left", "right")
    a, v = promote((a, v), "i")
    if a.ndim != 1:
        raise GraphError(f"A sorted table must be a vector, not shape {a.shape}.")
    a = a if sorter is None else a[sorter]
    if a.size <= _SHORT_TABLE:
        return precedes(a, v[..., None], side == "right").sum(-1)
    return bisect(a, v, lambda entry, value: precedes(entry, value, side == "right"))


@handles(np.digitize)
def _digitize(x: Array, bins: Array, right: bool = False) -> Expr:
    x, bins = as_nodes(x, bins)
    side = "left" if right else "right"
    if bins.op is CONSTANT:
        np.digitize(0, value_of(bins))  # checks their order
    rising, falling = _searchsorted(bins, x, side), bins.size - _searchsorted(bins[::-1], x, side)
    return where((bins[:1] <= bins[-1:]).all(), rising, falling)


# --- quantiles


def _order_statistic(x: Expr, position: Array, skip_nan: bool) -> Expr:
    """Return the sorted last axis at some positions, interpolating linearly between two elements."""
    x = gather(x, _order(x), -1)
    below = np.floor(position)
    index = cast(below, INT)
    above: Array = np.minimum(index + 1, x.shape[-1] - 1)
    result = between(gather(x, index, -1), gather(x, above, -1), cast(position - below, x.dtype))
    return result if skip_nan else where(np.isnan(x[..., -1:]), x[..., -1:], result)


def _quantiles(skip_nan: bool) -> Callable[..., Expr]:
    """Return the handler of `np.quantile` or `np.nanquantile`."""

    def handler(a: Array, q: Array, axis: Axis = None, method: str = "linear", keepdims: bool = False) -> Expr:
        q, a = as_operand(q), promote([a, *as_nodes(q, a)], "f")[0]
        axes = axes_of(a, axis)
        kept = [k for k in range(a.ndim) if k not in axes]
        n, rest = math.prod(a.shape[k] for k in axes), tuple(a.shape[k] for k in kept)
        shape = q.shape + (tuple(1 if k in axes else size for k, size in enumerate(a.shape)) if keepdims else rest)
        if isinstance(q, Expr) or skip_nan:
            check_option(method, "method", "linear")
        rows = reshape(transpose(a, [*kept, *axes]), (*rest, n))
        if isinstance(q, Expr):
            level = CHECKED.make(as_expr(q, "f").ravel(), attr=(UNIT, "A quantile's level"))
            position = level * (n - 1)
        else:  # NumPy says where, by any of its methods
            level = constant(np.quantile([0.0, 1.0], q.ravel()), FLOAT64)
            position = constant(np.quantile(np.arange(max(n, 1)), q.ravel(), method=method), FLOAT64)  # type: ignore[call-overload]
        if n == 0:
            return np.full_like(a, np.nan, shape=shape)
        if skip_nan:
            position = level * np.maximum((~np.isnan(rows)).sum(-1, keepdims=True) - 1, 0)
        return reshape(move_axis(continuous(_order_statistic)(rows, position, skip_nan), -1, 0), shape)

    return handler


def _register(handler: Callable[..., Expr], quantile: Any, percentile: Any, median: Any) -> None:
    HANDLERS[quantile] = handler
    HANDLERS[percentile] = lambda a, q, **options: handler(a, as_operand(q) / 100, **options)
    HANDLERS[median] = lambda a, **options: handler(a, 0.5, **options)


_register(_quantiles(skip_nan=False), np.quantile, np.percentile, np.median)
_register(_quantiles(skip_nan=True), np.nanquantile, np.nanpercentile, np.nanmedian)
