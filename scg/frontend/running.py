"""Along one axis: running sums and products, differences, and integrals."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from scg.errors import GraphError
from scg.frontend.operands import Axis, along, as_nodes, axes_of, check_option, slice_axis
from scg.ir.decompose.formulas import continuous
from scg.ir.expr import BOOL, INT, Array, Expr
from scg.ir.ops import elementwise as ew
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.reductions import cumsum
from scg.ir.ops.running import accumulate
from scg.ir.ops.shapes import broadcast, pad_rank, with_size
from scg.ir.protocol import HANDLERS, handles


def _extremes(op: ew.Elementwise) -> Callable[[Expr, int], Expr]:
    """Return a running maximum or minimum, declared continuous."""
    continuous_accumulate = continuous(accumulate)
    return lambda x, axis: cast(continuous_accumulate(op, as_expr(x, "i"), axis), x.dtype)


_ACCUMULATIONS: dict[np.ufunc, Callable[[Expr, int], Array]] = {
    np.add: lambda x, axis: cumsum(as_expr(x, "i"), axis),
    np.multiply: lambda x, axis: accumulate(ew.multiply, as_expr(x, "i"), axis),
    np.logaddexp: lambda x, axis: accumulate(ew.logaddexp, as_expr(x, "f"), axis),
    np.maximum: _extremes(ew.maximum),
    np.minimum: _extremes(ew.minimum),
    np.logical_or: lambda x, axis: cumsum(cast(cast(x, BOOL), INT), axis) > 0,
    np.logical_and: lambda x, axis: cumsum(cast(~cast(x, BOOL), INT), axis) == 0,
    np.logical_xor: lambda x, axis: cumsum(cast(cast(x, BOOL), INT), axis) % 2 == 1,
}


@handles(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, x: Expr, axis: int = 0, dtype: Any = None) -> Expr:
    if ufunc not in _ACCUMULATIONS:
        raise GraphError(f"`{ufunc.__name__}.accumulate` does not work on nodes. Write the steps with `g.scan`.")
    result = _ACCUMULATIONS[ufunc](x if dtype is None else x.astype(dtype), normalize_axis_index(axis, x.ndim))
    return result if dtype is None else result.astype(dtype)


def _register(ufunc: np.ufunc, classic: Any, standard: Any, skipping_nan: Any) -> None:
    """Register the three forms of an accumulation, such as `cumsum`, `cumulative_sum` and `nancumsum`."""

    def flattening(x: Expr, axis: int | None = None, dtype: Any = None) -> Expr:
        return _accumulate(ufunc, x.ravel() if axis is None else pad_rank(x, 1), axis or 0, dtype)

    def with_initial(x: Expr, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
        if axis is None and x.ndim > 1:
            raise ValueError("an array of several axes needs `axis=`")
        result = flattening(x, axis, dtype)
        return _extended(result, axis or 0, result.dtype.type(ufunc.identity), None) if include_initial else result

    HANDLERS[classic], HANDLERS[standard] = flattening, with_initial
    HANDLERS[skipping_nan] = lambda x, **options: flattening(np.where(np.isnan(x), ufunc.identity, x), **options)


_register(np.add, np.cumsum, np.cumulative_sum, np.nancumsum)
_register(np.multiply, np.cumprod, np.cumulative_prod, np.nancumprod)


def _extended(x: Array, axis: int, before: Array, after: Array) -> Array:
    """Join `before` and `after`, unless None, to the ends of an axis. A number fills one position."""
    pieces = as_nodes(*(piece for piece in (before, x, after) if piece is not None))
    shape = with_size(np.shape(x), normalize_axis_index(axis, np.ndim(x)) - np.ndim(x), 1)
    return np.concatenate([piece if piece.ndim else broadcast(piece, shape) for piece in pieces], axis)


@handles(np.diff)
def _diff(x: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None) -> Expr:
    if n < 0:
        raise ValueError(f"the order cannot be negative, but is {n}")
    x = _extended(x, axis, prepend, append) if n else x
    for _ in range(n):
        later, earlier = slice_axis(x, axis, 1, None), slice_axis(x, axis, None, -1)
        x = later ^ earlier if x.dtype == BOOL else later - earlier
    return x


@handles(np.ediff1d)
def _ediff1d(x: Array, to_end: Array = None, to_begin: Array = None) -> Expr:
    ends = (None if end is None else as_nodes(end, x)[0].ravel() for end in (to_begin, to_end))
    return _extended(np.diff(np.ravel(x)), 0, *ends)


@handles(np.trapezoid)
def _trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Expr:
    y, spacing = as_nodes(y, dx if x is None else x)
    if x is not None:
        spacing = along(_diff(spacing), axis, y.ndim) if spacing.ndim == 1 else _diff(spacing, axis=axis)
    return (spacing * (slice_axis(y, axis, 1, None) + slice_axis(y, axis, None, -1))).sum(axis) / 2


@handles(np.gradient)
def _gradient(f: Array, *spacings: Array, axis: Axis = None, edge_order: int = 1) -> Any:
    check_option(edge_order, "edge_order", 1, 2)
    f, *steps = ew.promote([f, *(spacings or [1.0])], "f")
    axes = axes_of(f, axis)
    steps = steps * len(axes) if len(steps) == 1 and steps[0].ndim == 0 else steps
    if len(steps) != len(axes) or any(step.shape not in ((), (f.shape[a],)) for step, a in zip(steps, axes)):
        raise ValueError("the spacing must be one number, or a number or the coordinates for each axis")
    derivatives = tuple(_finite_differences(f, a, step, edge_order) for a, step in zip(axes, steps))
    return derivatives[0] if len(derivatives) == 1 else derivatives


def _finite_differences(f: Expr, axis: int, spacing: Expr, edge_order: int) -> Array:
    """Return `np.gradient` along one axis: the derivative of the parabola through each point and its neighbours."""
    if f.shape[axis] <= edge_order:
        raise ValueError(f"it needs at least {edge_order + 1} elements on each axis")
    steps = along(_diff(spacing) if spacing.ndim else broadcast(spacing, (f.shape[axis] - 1,)), axis, f.ndim)
    chords = _diff(f, axis=axis) / steps
    curvatures = _diff(chords, axis=axis) / (slice_axis(steps, axis, 1, None) + slice_axis(steps, axis, None, -1))
    first, last = slice_axis(chords, axis, 0, 1), slice_axis(chords, axis, -1, None)
    if edge_order == 2:
        first = first - slice_axis(curvatures, axis, 0, 1) * slice_axis(steps, axis, 0, 1)
        last = last + slice_axis(curvatures, axis, -1, None) * slice_axis(steps, axis, -1, None)
    return _extended(
        slice_axis(chords, axis, None, -1) + curvatures * slice_axis(steps, axis, None, -1),
        axis,
        first,
        last,
    )
