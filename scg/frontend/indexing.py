"""Indexing: slices, and look-ups by integer arrays and nodes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from scg.errors import GraphError
from scg.frontend.operands import as_nodes, as_shape, check_option
from scg.ir.expr import BOOL, CONSTANT, INT, Array, Expr, constant, value_of
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import as_expr, as_operand, cast, promote, where
from scg.ir.ops.lookup import SCATTER, gather, positions
from scg.ir.ops.markers import STOCHASTIC, VALID_INDEX
from scg.ir.ops.shapes import broadcast_shapes, move_axis, pad_rank, reshape, take_range, take_window, transpose
from scg.ir.protocol import handles

_NO_MASK = "Shapes are static, so a boolean node cannot select elements. Use `np.where(mask, x, 0)`."


def _draw_as_index(index: Array) -> Array:
    """Cast a discrete draw, which is held as floats, to integers. Leave anything else as it is."""
    discrete = isinstance(index, Expr) and index.op is STOCHASTIC and index.context.is_discrete(index)
    return cast(index, INT) if discrete else index


def _normalise_index(size: int, index: Array, from_end: bool = True) -> Expr:
    """Return a non-negative index into an axis. A plain one is range-checked now, and a node in each call.

    With `from_end`, a negative index counts from the end.
    """
    index, least = as_operand(index), -size * from_end
    if not isinstance(index, Expr):
        if index.size and index.dtype.kind != "i":
            raise GraphError(f"An index must hold integers, not {index.dtype}.")
        outside = (index < least) | (index >= size)
        if outside.any():
            raise GraphError(f"Index {index[outside][0]} is out of range for an axis of size {size}.")
        return constant(np.where(index < 0, index + size, index), INT)
    if index.dtype == BOOL:
        raise GraphError(_NO_MASK)
    index = _draw_as_index(index)
    if index.is_float:
        raise GraphError(f"An index must hold integers, but {index!r} does not. Write `index.astype(int)`.")
    if size == 0:
        raise GraphError("An axis of size 0 cannot be indexed.")
    index = VALID_INDEX.make(index, attr=(Interval.closed(least, size - 1), index.context.scope))
    return where(index < 0, index + size, index)


def _as_range(index: Expr) -> range | None:
    """Return a constant, evenly spaced index as a range, or None. A slice needs no copy, and keeps the axis."""
    if index.op is not CONSTANT or index.ndim != 1:
        return None
    values = value_of(index)
    if len(values) < 2:
        return range(int(values[0]), int(values[0]) + 1) if len(values) else range(0)
    first, step = int(values[0]), int(values[1] - values[0])
    return range(first, first + step * len(values), step) if step and np.all(np.diff(values) == step) else None


def _advanced_index(x: Expr, indices: dict[int, Expr], place: int) -> Expr:
    """Index several axes of x at once. The indices' common shape appears at axis `place` of the result."""
    for axis, index in indices.items():
        if len(indices) == 1 and (span := _as_range(index)) is not None:
            return move_axis(take_range(x, axis, span), axis, place)
    shape = broadcast_shapes(*(index.shape for index in indices.values()))
    indices = {axis: pad_rank(index, len(shape)) for axis, index in indices.items()}
    # In x[np.arange(n), z], row i meets z[i] alone. Keeping the rows as an axis lets each get its own cost.
    rows: dict[int, int] = {}
    for axis, index in list(indices.items()):
        if len(indices) > 1 and index.op is CONSTANT and index.size == x.shape[axis] in index.shape:
            position = index.shape.index(index.size)
            if position not in rows and np.array_equal(value_of(index).ravel(), np.arange(index.size)):
                rows[position] = axis
                del indices[axis]
    flat = None
    for axis, index in indices.items():
        flat = index if flat is None else flat * x.shape[axis] + index
    assert flat is not None
    rest = [a for a in range(x.ndim) if a not in indices and a not in rows.values()]
    before, after = rest[:place], rest[place:]
    table = transpose(x, [*before, *indices, *(rows[p] for p in sorted(rows)), *after])
    lead, trail = tuple(x.shape[a] for a in before), tuple(x.shape[a] for a in after)
    middle = tuple(x.shape[rows[p]] if p in rows else 1 for p in range(len(shape)))
    table = reshape(table, (*lead, math.prod(x.shape[a] for a in indices), *middle, *trail))
    flat = reshape(flat, (1,) * (len(lead) + 1) + flat.shape + (1,) * len(trail))
    return reshape(gather(table, flat, len(lead)), (*lead, *shape, *trail))


def _expand_index(index: Any, shape: Sequence[int]) -> list[Any]:
    """Return one entry for each axis, besides any None and Ellipsis. Masks become integer arrays."""
    entries: list[Any] = []
    masks = []
    for entry in index if isinstance(index, tuple) else (index,):
        if not (entry is None or entry is Ellipsis or isinstance(entry, slice)):
            entry = as_operand(entry)
            if entry.dtype == BOOL:
                if isinstance(entry, Expr) or entry.ndim == 0:
                    raise GraphError(_NO_MASK)
                masks.append((len(entries), entry.shape))
                entries += entry.nonzero()
                continue
        entries.append(entry)
    ellipses = [k for k, entry in enumerate(entries) if entry is Ellipsis]
    missing = len(shape) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise GraphError(f"Too many indices for a node of shape {tuple(shape)}.")
    gap = ellipses[0] if ellipses else len(entries)
    for start, mask_shape in masks:
        axis = sum(e is not None and e is not Ellipsis for e in entries[:start]) + missing * (start > gap)
        if tuple(shape[axis : axis + len(mask_shape)]) != mask_shape:
            raise GraphError(f"A mask of shape {mask_shape} does not fit a node of shape {tuple(shape)}.")
    return entries[:gap] + [slice(None)] * missing + entries[gap:]


@handles(operator.getitem)
def _getitem(x: Expr, index: Any) -> Expr:
    entries = _expand_index(index, x.shape)
    is_array = [not (e is None or e is Ellipsis or isinstance(e, slice)) for e in entries]
    window: list[range] = []
    shape: list[int] = []
    indices: dict[int, Expr] = {}
    place = None
    for entry, array in zip(entries, is_array):
        if entry is Ellipsis:
            continue
        if entry is None:
            shape.append(1)
            continue
        size = x.shape[len(window)]
        if not array:
            if any(isinstance(bound, Expr) for bound in (entry.start, entry.stop, entry.step)):
                raise GraphError("Shapes are static, so a slice needs plain numbers. Use `x[start + np.arange(n)]`.")
            window.append(range(size)[entry])
            shape.append(len(window[-1]))
            continue
        place = len(shape) if place is None else place
        position = _normalise_index(size, entry)
        if position.op is CONSTANT and position.ndim == 0:
            start = int(value_of(position))
            window.append(range(start, start + 1))
        else:
            indices[len(shape)] = position
            window.append(range(size))
            shape.append(size)
    x = reshape(take_window(x, tuple(window)), tuple(shape))
    if not indices:
        return x
    # NumPy puts the indices' shape first when a slice separates them.
    first, count = is_array.index(True), sum(is_array)
    return _advanced_index(x, indices, (place or 0) if all(is_array[first : first + count]) else 0)


def take(table: Array, index: Array, axis: int = 0) -> Any:
    """Return `table[index]` along an axis. Use it for a plain table and a node index, which NumPy cannot dispatch.

    Args:
        table: A node or a plain array.
        index: Integers, or a discrete draw. A negative one counts from the end.
        axis: The axis of the table that the index's shape replaces.

    Example:
        >>> g = scg.Graph()
        >>> z = g.stochastic("z", scg.Categorical(probs=[0.5, 0.5]))
        >>> scg.take(np.zeros((2, 3)), z).shape
        (3,)
    """
    table, index = as_operand(table), as_operand(index)
    if not (isinstance(table, Expr) or isinstance(index, Expr)):
        return np.take(table, index.astype(INT) if np.array_equal(index, np.rint(index)) else index, axis)
    if not -table.ndim <= axis < table.ndim:
        raise GraphError(f"A table of shape {table.shape} has no axis {axis}.")
    if not isinstance(table, Expr):
        table = constant(table, index.context.dtype if table.dtype.kind == "f" else table.dtype)
    return table[(slice(None),) * (axis % table.ndim) + (index,)]


@handles(np.take)
def _take(a: Array, indices: Array, axis: int | None = None, mode: str = "raise") -> Expr:
    a, axis = (np.ravel(a), 0) if axis is None else (a, normalize_axis_index(axis, np.ndim(a)))
    return take(a, _apply_mode(indices, np.shape(a)[axis], mode), axis)


def _apply_mode(index: Array, size: int, mode: str) -> Array:
    """Return the index as integers, wrapped or clipped into range if NumPy's `mode` says so."""
    check_option(mode, "mode", "raise", "wrap", "clip")
    index = _draw_as_index(as_operand(index))
    index = index.astype(INT) if index.dtype == BOOL else index
    return index if mode == "raise" else index % size if mode == "wrap" else np.clip(index, 0, size - 1)


@handles(np.choose)
def _choose(index: Array, choices: Any, mode: str = "raise") -> Expr:
    index, *choices = as_nodes(index, *choices)
    index, *choices = np.broadcast_arrays(_apply_mode(index, len(choices), mode), *choices)
    return _take_along_axis(np.stack(choices), index[None], 0)[0]


@handles(np.bincount)
def _bincount(x: Array, weights: Array = None, minlength: int = 0) -> Expr:
    """Take `minlength` as the whole length if x is a node, since shapes are static."""
    x = as_operand(x)
    if isinstance(x, Expr) and not minlength:
        raise GraphError("Shapes are static, so `bincount` of a node needs `minlength=`, above its largest value.")
    size = minlength if isinstance(x, Expr) else np.bincount(x, minlength=minlength).size
    index, amounts = as_nodes(_apply_mode(x, size, "raise"), np.ones(x.shape, INT) if weights is None else weights)
    if index.ndim != 1 or amounts.shape != index.shape:
        raise GraphError(f"`bincount` needs vectors of one length, not shapes {index.shape} and {amounts.shape}.")
    index = _normalise_index(size, index, from_end=False)
    amounts = amounts if weights is None else promote([amounts, index], "f")[0]
    return SCATTER.make(amounts, index, attr=(-1, (size,)))


@handles(np.unravel_index)
def _unravel_index(index: Array, shape: Any, order: str = "C") -> tuple[Expr, ...]:
    check_option(order, "order", "C", "F")
    sizes = as_shape(shape)
    flat = _normalise_index(math.prod(sizes), index, from_end=False)
    strides = (math.prod(sizes[a + 1 :] if order == "C" else sizes[:a]) for a in range(len(sizes)))
    return tuple(flat // stride % size for stride, size in zip(strides, sizes))


@handles(np.apply_along_axis)
def _apply_along_axis(function: Any, axis: int, x: Array, *args: Any, **options: Any) -> Array:
    """Trace the function once for each row."""
    axis = normalize_axis_index(axis, x.ndim)
    rows = np.moveaxis(x, axis, -1)
    results = np.stack(as_nodes(*(function(rows[at], *args, **options) for at in np.ndindex(rows.shape[:-1])), x)[:-1])
    own = results.ndim - 1
    return np.moveaxis(results.reshape(rows.shape[:-1] + results.shape[1:]), range(-own, 0), range(axis, axis + own))


@handles(np.take_along_axis)
def _take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Expr:
    if axis is None:
        arr, axis = np.ravel(arr), 0
    if np.ndim(arr) != np.ndim(indices):
        raise GraphError("`take_along_axis` needs an array and indices with the same number of axes.")
    axis = normalize_axis_index(axis, np.ndim(arr))
    index = _normalise_index(np.shape(arr)[axis], indices)
    table = as_expr(arr) if isinstance(arr, Expr) else promote([arr, index < 0])[0]
    return gather(table, index, axis)


def one_hot(index: Array, n: int) -> Any:
    """Return floats with a new last axis, which is 1 at the index and 0 elsewhere.

    Args:
        index: Integers or a discrete draw, as a node or a plain array. A negative one counts from the end.
        n: The size of the new axis.

    Example:
        >>> scg.one_hot([0, 2], 3).tolist()
        [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    index = as_operand(index)
    if isinstance(index, Expr) and index.dtype == BOOL:
        index = cast(index, INT)
    elif not isinstance(index, Expr) and np.array_equal(index, np.rint(index)):
        index = index.astype(INT)
    position = _normalise_index(n, index)
    matches = (position if isinstance(index, Expr) else value_of(position))[..., None] == value_of(positions(n, -1))
    return matches.astype(float)
