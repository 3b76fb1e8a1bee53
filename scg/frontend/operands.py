"""Helpers with which the handlers of NumPy's functions read and check their arguments."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from scg.errors import GraphError
from scg.ir.expr import BOOL, INT, NO_CONTEXT, Array, Expr, Shape, constant
from scg.ir.ops.elementwise import as_operand, promote
from scg.ir.ops.shapes import take_range

Axis = int | Sequence[int] | None


def as_nodes(*operands: Array) -> list[Array]:
    """Return the operands as expressions, without promoting them. Plain floats take the graph's float type."""
    items = [as_operand(x) for x in operands]
    return [x if isinstance(x, Expr) else constant(x, node_dtype(x.dtype, *items)) for x in items]


def promoting(least: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its operands are first promoted to one type, of at least the kind `least`."""
    return lambda *operands: function(*promote(operands, least))


def node_dtype(dtype: Any, *beside: Array) -> np.dtype:
    """Return the type in which a node holds `dtype`: bool, int64, or the float type of the graph of `beside`."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fiub":
        raise GraphError(f"A node holds floats, integers or booleans, not {dtype}.")
    if dtype.kind != "f":
        return BOOL if dtype == BOOL else INT
    contexts = (x.context for x in beside if isinstance(x, Expr) and x.context is not NO_CONTEXT)
    return next((context.dtype for context in contexts), dtype)


def require_static(value: Any, what: str) -> Any:
    """Return an argument that decides a shape, and refuse it if it is a node."""
    if isinstance(as_operand(value), Expr):
        raise GraphError(f"Shapes are static, so {what} must be plain numbers, not a node.")
    return value


def axes_of(x: Expr, axis: Axis) -> tuple[int, ...]:
    """Return the non-negative axes that an `axis=` argument names. None means all."""
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def with_one_axis(x: Expr, axis: int | None) -> tuple[Expr, int]:
    """Return the array and a non-negative axis. None means the only axis of the flattened array."""
    return (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


def as_shape(shape: Any) -> Shape:
    """Return a size or a sequence of sizes as a tuple of non-negative integers."""
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if min(sizes, default=0) < 0:
        raise ValueError(f"sizes cannot be negative, but are {sizes}")
    return sizes


def placeholder(x: Expr) -> np.ndarray:
    """Return an array with x's shape and no memory, on which NumPy does its own shape arithmetic and checks."""
    return np.broadcast_to(False, x.shape)


def check_option(value: Any, name: str, *allowed: Any) -> None:
    """Raise `ValueError` unless the keyword argument `name` has one of the allowed values."""
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def slice_axis(x: Expr, axis: int, start: int | None, stop: int | None) -> Expr:
    """Return `x[start:stop]` along an axis."""
    return take_range(x, axis, range(x.shape[normalize_axis_index(axis, x.ndim)])[start:stop])


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Reshape a vector to lie along one axis of `ndim`, ready to broadcast."""
    axis = normalize_axis_index(axis, ndim)
    return vector.reshape(tuple(vector.size if a == axis else 1 for a in range(ndim)))
