"""Indexing by a value that is known only at run time, and its transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scg import limits
from scg.ir.expr import INT, Array, Expr, Primitive, Shape, Type, constant
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import maximum, minimum, where
from scg.ir.ops.shapes import aligned_axes, broadcast, broadcast_shapes, pad_rank, reshape, sum_to, with_size
from scg.ir.smoothness import (
    SMOOTH,
)

_DENSE_SCATTER = 16  # Up to this many rows, comparing the index with each is faster than storing through it.


def positions(size: int, axis: int) -> Expr:
    """Return 0, 1, ..., size − 1 along an axis that is counted from the end."""
    limits.check(size, limits.INDICES, "This counts through an axis of {} entries")
    return constant(np.arange(size).reshape((size,) + (1,) * (-axis - 1)), INT)


class _Gather(Primitive):
    """`np.take_along_axis(table, index, axis)`. attr is the axis, counted from the end.

    An index outside the table takes the nearest end, so memory stays safe. `VALID_INDEX` reports it.
    """

    smoothness = SMOOTH
    linear = True

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        table, index = args
        return broadcast_shapes(with_size(table.shape, attr, 1), index.shape), table.dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        table, index = values
        return np.take_along_axis(table, np.clip(index, 0, table.shape[e.attr] - 1), e.attr)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return SCATTER.make(g, e.args[1], attr=(e.attr, e.args[0].shape))

    def masks(self, e: Expr, i: int) -> bool:
        return True

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return gather(args[0], args[1], e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        kept = aligned_axes(e.args[i].shape, e.shape)
        return kept if i else {a: b for a, b in kept.items() if a - e.ndim != e.attr}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0]


class ScatterAttr(NamedTuple):
    axis: int  # counted from the end
    shape: Shape  # of the result


class _Scatter(Primitive):
    """Adds values into zeros at an index. It is the transpose of `GATHER`."""

    smoothness = SMOOTH
    attr_type = ScatterAttr
    linear = True

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return attr.shape, args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        axis = e.attr.axis
        index = list(np.indices(e.shape, sparse=True))
        index[axis] = np.clip(values[1], 0, e.shape[axis] - 1)
        result = np.zeros(e.shape, e.dtype)
        np.add.at(result, tuple(np.broadcast_to(i, values[0].shape) for i in index), values[0])
        return result

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return gather(g, e.args[1], e.attr.axis)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        samples = args[batched.index(True)].shape[:1]
        values = broadcast(args[0], samples + e.args[0].shape)
        return self.make(values, pad_rank(args[1], values.ndim), attr=(e.attr.axis, samples + e.shape))

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0].times(Interval.closed(0, e.args[0].size))

    def lower(self, e: Expr) -> Expr | None:
        (values, index), axis = e.args, e.attr.axis
        size = e.shape[axis]
        if size > _DENSE_SCATTER * (1 if e.size < values.size * size else 4):
            return None

        def with_new_axis(x: Expr) -> Expr:
            cut = x.ndim + axis + 1
            return reshape(x, (*x.shape[:cut], 1, *x.shape[cut:]))

        matches = where(with_new_axis(index) == positions(size, axis), with_new_axis(values), 0.0)
        return reshape(sum_to(matches, (*e.shape[:axis], 1, *e.shape[axis:])), e.shape)


GATHER, SCATTER = _Gather("gather", "take"), _Scatter("scatter")


def gather(table: Expr, index: Expr, axis: int) -> Expr:
    """Return `np.take_along_axis(table, index, axis)`, with the two broadcast on the other axes."""
    ndim = max(table.ndim, index.ndim)
    return GATHER.make(pad_rank(table, ndim), pad_rank(index, ndim), attr=axis % table.ndim - table.ndim)


def pick(table: Array, index: Array) -> Expr:
    """Return `table[index]` for a vector. An index beyond an end takes that end."""
    index = minimum(maximum(index, 0), table.size - 1)
    return reshape(gather(reshape(table, table.shape + (1,) * index.ndim), index, 0), index.shape)
