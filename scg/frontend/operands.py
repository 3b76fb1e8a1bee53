"""What the handlers share in reading their arguments."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from scg.errors import GraphError
from scg.ir.elementwise import as_operand
from scg.ir.expr import NO_OWNER, Array, Expr, Shape, constant

Axis = int | Sequence[int] | None


def as_nodes(*operands: Array) -> list[Expr]:
    """Expressions that keep their own kinds. Plain floats take the float type of the graph beside them."""
    items = [as_operand(x) for x in operands]
    owner = next((x.owner for x in items if isinstance(x, Expr) and x.owner is not NO_OWNER), NO_OWNER)
    return [x if isinstance(x, Expr) else constant(x, owner.dtype if x.dtype.kind == "f" else x.dtype) for x in items]


def known(value: Any, what: str) -> Any:
    """An argument that decides a shape."""
    if isinstance(as_operand(value), Expr):
        raise GraphError(f"Shapes are static, so {what} must be plain numbers, not a node.")
    return value


def axes_of(x: Expr, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def as_shape(shape: Any) -> Shape:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if min(sizes, default=0) < 0:
        raise ValueError(f"sizes cannot be negative, but are {sizes}")
    return sizes


def stand_in(x: Expr) -> np.ndarray:
    """An array with x's shape and no memory, on which NumPy does its own shape arithmetic and checks."""
    return np.broadcast_to(False, x.shape)


def one_of(value: Any, name: str, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, allowed))}, not {value!r}")
