"""Reductions, products and changes of shape on nodes, and the functions that NumPy lacks."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from scipy import special

from scg.errors import GraphError
from scg.ir import elementwise, reductions, shapes
from scg.ir.elementwise import as_expr, as_operand, cast, promote, where
from scg.ir.expr import BOOL, INT, Array, Expr, Shape
from scg.ir.lookup import positions
from scg.ir.markers import CONTINUOUS
from scg.ir.protocol import HANDLERS, call_on_nodes, handles
from scg.ir.reductions import LOGSUMEXP, MAX, MIN, SUM
from scg.ir.shapes import reshape, take_range

Axis = int | Sequence[int] | None
Reducer = Callable[..., Array]  # (x, axes) to a result that keeps the axes

# --- reductions


def _axes(x: Expr, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _reduction(reducer: Reducer, least: str = "b") -> Callable[..., Expr]:
    def handler(x: Expr, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False, **options: Any) -> Expr:
        axes = _axes(x, axis)
        result = reducer(as_expr(x if dtype is None else x.astype(dtype), least), axes, **options)
        return result if keepdims else reshape(result, tuple(n for a, n in enumerate(x.shape) if a not in axes))

    return handler


def _count(x: Expr, axes: Sequence[int]) -> int:
    return math.prod(x.shape[a] for a in axes)


def _mean(x: Expr, axes: Sequence[int]) -> Expr:
    return SUM.over(x, axes) / _count(x, axes)


def _variance(x: Expr, axes: Sequence[int], ddof: int = 0) -> Expr:
    return SUM.over(np.square(x - _mean(x, axes)), axes) / max(_count(x, axes) - ddof, 0)


def _product(x: Expr, axes: Sequence[int]) -> Expr:
    """Halves times halves: no division in any derivative, so zeros do no harm."""
    for axis in axes:
        if x.shape[axis] == 0:
            x = SUM.over(x, [axis]) + 1
        while (n := x.shape[axis]) > 1:
            half = n // 2
            pairs = take_range(x, axis, range(half)) * take_range(x, axis, range(half, 2 * half))
            x = shapes.concatenate([pairs, take_range(x, axis, range(n - 1, n))], axis) if n % 2 else pairs
    return x


def _extreme(op: reductions.Reduction) -> Reducer:
    def reducer(x: Expr, axes: Sequence[int]) -> Expr:
        if _count(x, axes) == 0:
            raise GraphError(f"An empty axis has no {op.name}.")
        return cast(op.over(as_expr(x, "i"), axes), x.dtype)

    return reducer


def _any(x: Expr, axes: Sequence[int]) -> Expr:
    return SUM.over(cast(cast(x, BOOL), INT), axes) > 0


def _first_extreme(function: Callable[..., Any]) -> Callable[..., Expr]:
    def handler(x: Expr, axis: int | None = None, *, keepdims: bool = False) -> Expr:
        if axis is None:
            return reshape(handler(x.ravel(), 0), (1,) * x.ndim if keepdims else ())
        axis = normalize_axis_index(axis, x.ndim)
        found = (x == function(x, axis, keepdims=True)) | (x != x)
        size = x.shape[axis]
        return np.min(where(found, positions(size, axis - x.ndim), size - 1), axis, keepdims=keepdims)

    return handler


@handles(np.cumsum)
def _cumsum(x: Expr, axis: int | None = None, dtype: Any = None) -> Expr:
    x = as_expr(x if dtype is None else x.astype(dtype), "i")
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    return reductions.cumsum(x, normalize_axis_index(axis, x.ndim))


@handles(np.diff)
def _diff(x: Expr, n: int = 1, axis: int = -1) -> Expr:
    axis = normalize_axis_index(axis, x.ndim)
    for _ in range(n):
        later, earlier = (take_range(x, axis, range(x.shape[axis])[s]) for s in (slice(1, None), slice(-1)))
        x = later ^ earlier if x.dtype == BOOL else later - earlier
    return x


# --- products


@handles(np.matmul)
def _matmul(a: Array, b: Array) -> Expr:
    a, b = promote((a, b))
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise GraphError(f"Shapes {a.shape} and {b.shape} do not fit in a matrix product.")
    if a.ndim == b.ndim == 1:
        return cast(np.sum(a * b), a.dtype)
    left, right = promote((a[None, :] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b), "i")
    product = cast(reductions.matmul(left, right), a.dtype)
    rows, columns = product.shape[-2:]
    return reshape(product, product.shape[:-2] + (rows,) * (a.ndim > 1) + (columns,) * (b.ndim > 1))


@handles(np.dot)
def _dot(a: Array, b: Array) -> Expr:
    a, b = promote((a, b))
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@handles(np.tensordot)
def _tensordot(a: Array, b: Array, axes: Any = 2) -> Expr:
    a, b = promote((a, b))
    mine, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    mine, theirs = normalize_axis_tuple(mine, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if [a.shape[i] for i in mine] != [b.shape[i] for i in theirs]:
        raise GraphError(f"Axes {mine} of shape {a.shape} do not match axes {theirs} of shape {b.shape}.")
    left, right = np.moveaxis(a, mine, range(-len(mine), 0)), np.moveaxis(b, theirs, range(len(theirs)))
    rows, columns, inner = left.shape[: a.ndim - len(mine)], right.shape[len(theirs) :], _count(a, mine)
    return reshape(reshape(left, (*rows, inner)) @ reshape(right, (inner, math.prod(columns))), rows + columns)


# --- shapes


def _like(x: Expr) -> np.ndarray:
    """An array with x's shape and no memory, on which NumPy does its own shape arithmetic and checks."""
    return np.broadcast_to(False, x.shape)


def _as_shape(shape: Any) -> Shape:
    return tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))


@handles(np.reshape)
def _reshape(x: Expr, shape: Any, order: str = "C") -> Expr:
    shape = _like(x).reshape(_as_shape(shape)).shape
    return reshape(x.T, shape[::-1]).T if order == "F" else reshape(x, shape)


@handles(np.transpose, np.permute_dims)
def _transpose(x: Expr, axes: Sequence[int] | None = None) -> Expr:
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise GraphError(f"Axes {axes} do not permute shape {x.shape}.")
    return shapes.transpose(x, order)


@handles(np.swapaxes)
def _swapaxes(x: Expr, axis1: int, axis2: int) -> Expr:
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return shapes.transpose(x, order)


@handles(np.moveaxis)
def _moveaxis(x: Expr, source: Any, destination: Any) -> Expr:
    # NumPy moves the axes of an empty array whose sizes are the axis numbers.
    return shapes.transpose(x, np.moveaxis(np.empty(range(x.ndim)), source, destination).shape)


@handles(np.concatenate)
def _concatenate(arrays: Sequence[Array], axis: int | None = 0) -> Expr:
    pieces = promote(list(arrays))
    if axis is None:
        pieces, axis = [piece.ravel() for piece in pieces], 0
    axis = normalize_axis_index(axis, pieces[0].ndim)
    if len({(piece.ndim, piece.shape[:axis], piece.shape[axis + 1 :]) for piece in pieces}) > 1:
        raise GraphError(f"Shapes {[piece.shape for piece in pieces]} cannot be joined along axis {axis}.")
    return shapes.concatenate(pieces, axis)


@handles(np.stack)
def _stack(arrays: Sequence[Array], axis: int = 0) -> Expr:
    return _concatenate([np.expand_dims(piece, axis) for piece in promote(list(arrays))], axis)


@handles(np.hstack)
def _hstack(arrays: Sequence[Array]) -> Expr:
    pieces = [shapes.pad_rank(piece, 1) for piece in promote(list(arrays))]
    return _concatenate(pieces, min(pieces[0].ndim - 1, 1))


@handles(np.split)
def _split(x: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    parts = np.split(np.arange(x.shape[axis]), indices_or_sections)
    return [take_range(x, axis, range(part[0], part[-1] + 1) if part.size else range(0)) for part in parts]


@handles(np.flip)
def _flip(x: Expr, axis: Axis = None) -> Expr:
    return x[tuple(slice(None, None, -1 if a in _axes(x, axis) else 1) for a in range(x.ndim))]


def _by_positions(function: Callable[..., Any]) -> Callable[..., Expr]:
    """For a function that only picks elements along one axis: NumPy says which."""

    def handler(x: Expr, amount: Any, axis: int | None = None) -> Expr:
        if axis is None:
            return np.take(x, function(np.arange(x.size).reshape(x.shape), amount))
        return np.take(x, function(np.arange(x.shape[axis]), amount), axis)

    return handler


@handles(np.full_like)
def _full_like(x: Expr, fill_value: Array, dtype: Any = None, *, shape: Any = None) -> Expr:
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    fill = cast(as_expr(fill_value), x.owner.dtype if dtype.kind == "f" else BOOL if dtype == BOOL else INT)
    shape = x.shape if shape is None else _as_shape(shape)
    return shapes.BROADCAST.make(fill, attr=shape, owner=x.owner)  # the owner decides later floats


HANDLERS.update(
    {
        np.sum: _reduction(SUM.over, "i"),
        np.mean: _reduction(_mean, "f"),
        np.var: _reduction(_variance, "f"),
        np.std: _reduction(lambda x, axes, ddof=0: np.sqrt(_variance(x, axes, ddof)), "f"),
        np.prod: _reduction(_product, "i"),
        np.max: _reduction(_extreme(MAX)),
        np.amax: np.max,
        np.min: _reduction(_extreme(MIN)),
        np.amin: np.min,
        np.any: _reduction(_any),
        np.all: _reduction(lambda x, axes: ~_any(~cast(x, BOOL), axes)),
        np.argmax: _first_extreme(np.max),
        np.argmin: _first_extreme(np.min),
        np.outer: lambda a, b: np.ravel(as_operand(a))[:, None] * np.ravel(as_operand(b)),
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x, axis=None: x.size if axis is None else x.shape[axis],
        np.copy: lambda x: x,
        np.ravel: lambda x, order="C": _reshape(x, x.size, order),
        np.squeeze: lambda x, axis=None: reshape(x, np.squeeze(_like(x), axis).shape),
        np.expand_dims: lambda x, axis: reshape(x, np.expand_dims(_like(x), axis).shape),
        np.atleast_1d: lambda x: shapes.pad_rank(x, 1),
        np.atleast_2d: lambda x: shapes.pad_rank(x, 2),
        np.matrix_transpose: lambda x: _swapaxes(x, -1, -2),
        np.broadcast_to: lambda x, shape: shapes.broadcast(x, _as_shape(shape)),
        np.vstack: lambda arrays: _concatenate([shapes.pad_rank(x, 2) for x in promote(list(arrays))]),
        np.repeat: lambda x, repeats, axis=None: _by_positions(np.repeat)(x, repeats, axis),
        np.roll: lambda x, shift, axis=None: _by_positions(np.roll)(x, shift, axis),
        np.zeros_like: lambda x, dtype=None, *, shape=None: _full_like(x, 0, dtype, shape=shape),
        np.ones_like: lambda x, dtype=None, *, shape=None: _full_like(x, 1, dtype, shape=shape),
    }
)

# --- what NumPy lacks, or cannot dispatch


def softplus(x: Array) -> Any:
    """log(1 + exp(x)), without overflow."""
    return elementwise.softplus(x)


def sigmoid(x: Array) -> Any:
    """1 / (1 + exp(−x)), without overflow."""
    return elementwise.sigmoid(x)


def logsumexp(x: Array, axis: Axis = None, keepdims: bool = False) -> Any:
    """log Σ exp(x), without overflow. Like SciPy's, it takes all axes by default."""
    x = as_operand(x)
    if not isinstance(x, Expr):
        return special.logsumexp(x, axis, keepdims=keepdims)
    return call_on_nodes(logsumexp, (x, axis), {"keepdims": keepdims})


HANDLERS[logsumexp] = _reduction(lambda x, axes: LOGSUMEXP.over(x, axes) if x.size else SUM.over(x, axes) - np.inf, "f")


def log_softmax(x: Array, axis: Axis = -1) -> Any:
    """x − logsumexp(x), along the last axis by default."""
    x = as_operand(x)
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x: Array, axis: Axis = -1) -> Any:
    """exp(x) / Σ exp(x), along the last axis by default."""
    return np.exp(log_softmax(x, axis))


def array(nested: Any) -> Any:
    """`np.array` for nested lists that may hold nodes."""
    return as_operand(nested)


def assume_continuous(expr: Array) -> Any:
    """Your word that `expr` has no jump, so that derivatives may pass through what it is made of.

    If it does have one, the gradient is biased.
    """
    expr = as_operand(expr)
    return CONTINUOUS.make(expr) if isinstance(expr, Expr) else expr
