"""What the handlers share in reading their arguments."""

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
    """Expressions that keep their own kinds. Plain floats take the float type of the graph beside them."""
    items = [as_operand(x) for x in operands]
    return [x if isinstance(x, Expr) else constant(x, node_dtype(x.dtype, *items)) for x in items]


def promoting(least: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with its operands promoted to one type of at least this kind."""
    return lambda *operands: function(*promote(operands, least))


def node_dtype(dtype: Any, *beside: Array) -> np.dtype:
    """Any float is the float of the graph beside it, and any integer int64."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fiub":
        raise GraphError(f"A node holds floats, integers or booleans, not {dtype}.")
    if dtype.kind != "f":
        return BOOL if dtype == BOOL else INT
    contexts = (x.context for x in beside if isinstance(x, Expr) and x.context is not NO_CONTEXT)
    return next((context.dtype for context in contexts), dtype)


def require_static(value: Any, what: str) -> Any:
    """An argument that decides a shape."""
    if isinstance(as_operand(value), Expr):
        raise GraphError(f"Shapes are static, so {what} must be plain numbers, not a node.")
    return value


def axes_of(x: Expr, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def with_one_axis(x: Expr, axis: int | None) -> tuple[Expr, int]:
    """The array and a non-negative axis. None means the flattened array."""
    return (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


def as_shape(shape: Any) -> Shape:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if min(sizes, default=0) < 0:
        raise ValueError(f"sizes cannot be negative, but are {sizes}")
    return sizes


def placeholder(x: Expr) -> np.ndarray:
    """An array with x's shape and no memory, on which NumPy does its own shape arithmetic and checks."""
    return np.broadcast_to(False, x.shape)


def check_option(value: Any, name: str, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def slice_axis(x: Expr, axis: int, start: int | None, stop: int | None) -> Expr:
    """`x[start:stop]` along an axis."""
    return take_range(x, axis, range(x.shape[normalize_axis_index(axis, x.ndim)])[start:stop])


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Ready to broadcast along one axis of an array."""
    axis = normalize_axis_index(axis, ndim)
    return vector.reshape(tuple(vector.size if a == axis else 1 for a in range(ndim)))
