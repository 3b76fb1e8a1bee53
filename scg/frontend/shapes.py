"""Changes of shape, and arrays made to the shape of a node."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from scg.errors import GraphError
from scg.frontend.operands import (
    Axis,
    along,
    as_nodes,
    as_shape,
    axes_of,
    check_option,
    node_dtype,
    placeholder,
    require_static,
    slice_axis,
)
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import as_operand, cast
from scg.ir.ops.shapes import BROADCAST, broadcast, broadcast_shapes, concatenate, pad_rank, reshape, transpose
from scg.ir.ops.windows import WINDOWS
from scg.ir.protocol import HANDLERS, handles


@handles(np.reshape)
def _reshape(x: Expr, shape: Any, order: str = "C") -> Expr:
    check_option(order, "order", "C", "F")  # the others depend on a layout, which nodes lack
    shape = placeholder(x).reshape(require_static(shape, "a shape")).shape
    return reshape(x.T, shape[::-1]).T if order == "F" else reshape(x, shape)


@handles(np.transpose, np.permute_dims)
def _transpose(x: Expr, axes: Sequence[int] | None = None) -> Expr:
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise GraphError(f"Axes {axes} do not permute shape {x.shape}.")
    return transpose(x, order)


def _permuting(function: Callable[..., Any]) -> Callable[..., Expr]:
    """Return a handler that reads the permutation off an empty array whose sizes are the axis numbers."""
    return lambda x, *args, **options: transpose(x, function(np.empty(range(x.ndim)), *args, **options).shape)


def _reshaping(function: Callable[..., Any]) -> Callable[..., Expr]:
    """Return a handler that reshapes to whatever shape NumPy's function gives a placeholder."""
    return lambda x, *args, **options: reshape(x, function(placeholder(x), *args, **options).shape)


def _for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the handler of a function like `np.atleast_1d`, which takes any number of arrays."""

    def handler(*arrays: Array) -> Any:
        return tuple(function(as_operand(x)) for x in arrays) if len(arrays) > 1 else _reshaping(function)(*arrays)

    return handler


@handles(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    operands = [as_operand(x) for x in arrays]  # a plain array stays plain
    shape = broadcast_shapes(*(x.shape for x in operands))
    return tuple(np.broadcast_to(x, shape) for x in operands)


@handles(np.meshgrid)
def _meshgrid(*vectors: Array, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    check_option(indexing, "indexing", "xy", "ij")
    n = len(vectors)
    axes = [1, 0, *range(2, n)] if indexing == "xy" and n > 1 else range(n)
    grids = tuple(along(as_operand(x), axis, n) for x, axis in zip(vectors, axes))
    return grids if sparse else _broadcast_arrays(*grids)


@handles(np.flip)
def _flip(x: Expr, axis: Axis = None) -> Expr:
    flipped = axes_of(x, axis)
    return x[tuple(slice(None, None, -1 if a in flipped else 1) for a in range(x.ndim))]


@handles(np.rot90)
def _rot90(x: Expr, k: int = 1, axes: Sequence[int] = (0, 1)) -> Expr:
    first, second = normalize_axis_tuple(axes, x.ndim)
    for _ in range(k % 4):
        x = _flip(x, second).swapaxes(first, second)
    return x


@handles(np.roll)
def _roll(x: Expr, shift: Array, axis: Axis = None) -> Expr:
    """Roll by slices, or by a gather if the shift is a node."""
    if axis is None:
        return reshape(_roll(x.ravel(), shift, 0), x.shape)
    shifts = list(shift) if np.iterable(shift) else [shift]
    for k, a in np.broadcast(range(len(shifts)), normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)):
        amount, a, n = shifts[k], int(a), max(x.shape[a], 1)
        if isinstance(amount, Expr):
            x = x.take((np.arange(x.shape[a]) - amount) % n, a)
        elif cut := -int(amount) % n:
            x = concatenate([slice_axis(x, a, cut, None), slice_axis(x, a, None, cut)], a)
    return x


def _copies(x: Expr, whole: Sequence[int], each: Sequence[int]) -> Expr:
    """Repeat each element `each` times and then the whole `whole` times, with one count for each axis."""
    triples = list(zip(whole, x.shape, each))
    # An axis of size one is left out, so that the rank stays low.
    sizes = [(own, size) for m, n, k in triples for own, size in ((1, m), (n, n), (1, k)) if size != 1]
    copies = broadcast(reshape(x, tuple(own for own, _ in sizes)), tuple(size for _, size in sizes))
    return reshape(copies, tuple(map(math.prod, triples)))


@handles(np.tile)
def _tile(x: Expr, reps: Any) -> Expr:
    reps = as_shape(reps)
    x = pad_rank(x, max(x.ndim, len(reps)))
    return _copies(x, (1,) * (x.ndim - len(reps)) + reps, [1] * x.ndim)


@handles(np.repeat)
def _repeat(x: Expr, repeats: Any, axis: int | None = None) -> Expr:
    x = x.ravel() if axis is None else pad_rank(x, 1)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.size(require_static(repeats, "`repeats`")) != 1:
        return x.take(np.repeat(np.arange(x.shape[axis]), repeats), axis)
    (count,) = as_shape(np.ravel(repeats))
    return _copies(x, [1] * x.ndim, [count if a == axis else 1 for a in range(x.ndim)])


@handles(np.resize)
def _resize(x: Expr, new_shape: Any) -> Expr:
    shape = as_shape(new_shape)
    size = math.prod(shape)
    return reshape(_tile(x.ravel(), -(-size // x.size))[:size], shape) if x.size else _full_like(x, 0, shape=shape)


@handles(sliding_window_view)
def _sliding_window_view(x: Expr, window_shape: Any, axis: Axis = None) -> Expr:
    sliding_window_view(placeholder(x), require_static(window_shape, "a window's shape"), axis)  # type: ignore[arg-type]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    for a, size in zip(axes, as_shape(window_shape)):
        x = reshape(x, (*x.shape, 1)) if size == 1 else WINDOWS.make(x, attr=(a - x.ndim, size))
    return x


@handles(np.full_like)
def _full_like(x: Expr, fill_value: Array, dtype: Any = None, order: str = "K", shape: Any = None) -> Expr:
    fill = cast(as_nodes(fill_value, x)[0], x.dtype if dtype is None else node_dtype(dtype, x))
    shape = x.shape if shape is None else as_shape(shape)
    return BROADCAST.make(fill, attr=shape, context=x.context)  # the context decides later float types


HANDLERS.update({f: _permuting(f) for f in (np.swapaxes, np.moveaxis, np.rollaxis)})
HANDLERS.update({f: _permuting(f) for f in (np.matrix_transpose, np.linalg.matrix_transpose)})
HANDLERS.update({f: _reshaping(f) for f in (np.squeeze, np.expand_dims)})
HANDLERS.update({f: _for_each(f) for f in (np.atleast_1d, np.atleast_2d, np.atleast_3d)})
HANDLERS.update(
    {
        np.shape: operator.attrgetter("shape"),
        np.ndim: operator.attrgetter("ndim"),
        np.size: lambda x, axis=None: np.size(placeholder(x), axis),
        np.result_type: lambda *items: np.result_type(*(x.dtype if isinstance(x, Expr) else x for x in items)),
        np.diag_indices_from: lambda x: np.diag_indices_from(placeholder(x)),
        np.tril_indices_from: lambda x, k=0: np.tril_indices_from(placeholder(x), k),
        np.triu_indices_from: lambda x, k=0: np.triu_indices_from(placeholder(x), k),
        np.copy: lambda x, order="K": x,
        np.ravel: lambda x, order="C": _reshape(x, x.size, order),
        np.broadcast_to: lambda x, shape: broadcast(x, as_shape(shape)),
        np.fliplr: lambda x: _flip(x, 1),
        np.flipud: lambda x: _flip(x, 0),
        np.empty_like: lambda x, *args, **options: _full_like(x, 0, *args, **options),
        np.zeros_like: lambda x, **options: _full_like(x, 0, **options),
        np.ones_like: lambda x, **options: _full_like(x, 1, **options),
    }
)
