"""Static indices into the graph's arrays, and how they pass through operations that only move elements.

An index has one integer array for each axis. Those arrays broadcast against each other as `np.ix_` makes them, so an
index into all steps of a long loop is small.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from scg.ir.expr import CONSTANT, INT, Expr, Shape, constant, value_of
from scg.ir.ops.lookup import GATHER, gather
from scg.ir.ops.markers import VALID_INDEX
from scg.ir.ops.shapes import (
    ASSEMBLE,
    BROADCAST,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    is_concatenation,
    reshape,
    squeezed,
    take_range,
    transpose,
)

Index = tuple[np.ndarray, ...]
ZERO = np.zeros((), INT)


def along(size: int, axis: int) -> np.ndarray:
    """Return 0, 1, ..., size − 1 along an axis that is counted from the end."""
    return np.arange(size).reshape((size,) + (1,) * (-axis - 1))


def whole(shape: Shape) -> Index:
    """Return the index of all elements of an array."""
    return tuple(along(size, a - len(shape)) for a, size in enumerate(shape))


def broadcast_from(index: Index, shape: Shape) -> Index:
    """Return the index into an array of this shape that broadcasts to the indexed one."""
    return tuple(ZERO if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape))


def flat(index: Index, shape: Shape) -> np.ndarray:
    """Return the elements' positions in C order."""
    position = ZERO
    for i, size in zip(index, shape):
        position = position * size + i
    return position


def look_up(array: np.ndarray, index: Index) -> np.ndarray:
    """Index an array in which an axis of size 1 stands for any size."""
    return np.asarray(array[broadcast_from(index, array.shape)])


def only_moves(e: Expr) -> bool:
    """Whether each element of e is a copy of one that is known when the graph is compiled."""
    if e.op is ASSEMBLE:
        return is_concatenation(e)
    return e.op in (RESHAPE, TRANSPOSE, BROADCAST, SLICE) or (e.op is GATHER and _known(e.args[1]) is not None)


def sources(e: Expr, index: Index) -> Iterator[tuple[Expr, Index, np.ndarray]]:
    """Yield the arguments that an operation which `only_moves` copies from, the index there, and where that holds."""
    x, everywhere = e.args[0], np.ones((), bool)
    if e.op is ASSEMBLE:
        axis = e.ndim - len(e.attr.shape)
        for piece, (span, *_) in zip(e.args, e.attr.windows):
            inside = (span.start <= index[axis]) & (index[axis] < span.stop)
            if inside.any():
                within = np.clip(index[axis] - span.start, 0, len(span) - 1)
                yield piece, (*index[:axis], np.asarray(within), *index[axis + 1 :]), inside
    elif e.op is BROADCAST:
        yield x, broadcast_from(index, x.shape), everywhere
    elif e.op is TRANSPOSE:
        yield x, tuple(index[e.attr.index(a)] for a in range(x.ndim)), everywhere
    elif e.op is SLICE:
        lead = e.ndim - len(e.attr)
        yield x, (*index[:lead], *(r.start + r.step * i for r, i in zip(e.attr, index[lead:]))), everywhere
    elif e.op is GATHER:
        axis, known = e.attr % e.ndim, _known(e.args[1])
        assert known is not None
        taken = np.clip(look_up(known, index), 0, x.shape[axis] - 1)
        yield x, broadcast_from((*index[:axis], np.asarray(taken), *index[axis + 1 :]), x.shape), everywhere
    elif squeezed(e.shape) == squeezed(x.shape):
        kept = (i for i, size in zip(index, e.shape) if size != 1)
        yield x, tuple(ZERO if size == 1 else next(kept) for size in x.shape), everywhere
    else:
        yield x, tuple(map(compact, np.unravel_index(flat(index, e.shape), x.shape))), everywhere


def _known(index: Expr) -> np.ndarray | None:
    shape = index.shape
    while index.op in (VALID_INDEX, RESHAPE):
        index = index.args[0]
    return value_of(index).reshape(shape) if index.op is CONSTANT else None


def compact(array: np.ndarray) -> np.ndarray:
    """Return the smallest array that broadcasts to the same values."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        first = array.take([0], axis) if array.shape[axis] > 1 else array
        array = first if (array == first).all() else array
    return array.reshape(array.shape[next((a for a, size in enumerate(array.shape) if size != 1), array.ndim) :])


def take(x: Expr, index: Sequence[np.ndarray]) -> Expr:
    """Return `x[index]`, by slices and a transposition where those will do."""
    index = [compact(i) for i in index]
    shape = np.broadcast_shapes(*(i.shape for i in index))
    axes = [[a - i.ndim for a, size in enumerate(i.shape) if size != 1] for i in index]  # along which each varies
    varying = [a for own in axes for a in own]
    if any(len(own) > 1 for own in axes) or len(set(varying)) < len(varying):
        return reshape(gather(reshape(x, (x.size,)), constant(flat(tuple(index), x.shape).ravel(), INT), 0), shape)
    for axis, i in enumerate(i.ravel() for i in index):
        step = int(i[1] - i[0]) if i.size > 1 else 1
        span = range(int(i[0]), int(i[0]) + step * i.size, step or 1)
        if step and np.array_equal(i, np.arange(span.start, span.stop, step)):
            x = take_range(x, axis, span)
        else:
            x = gather(x, constant(i.reshape((-1,) + (1,) * (x.ndim - axis - 1)), INT), axis)
    return reshape(transpose(x, sorted(range(x.ndim), key=lambda a: axes[a])), shape)
