"""Functions of a variable that are given by points, pieces or coefficients; and grids to evaluate them on."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.frontend.callbacks import applied_elementwise
from scg.frontend.operands import along, as_nodes, require_static
from scg.ir.decompose.formulas import continuous
from scg.ir.expr import CONSTANT, Array, Expr, constant, value_of
from scg.ir.interval import POSITIVE
from scg.ir.ops.elementwise import as_operand, promote, where
from scg.ir.ops.lookup import pick
from scg.ir.ops.markers import CHECKED, detach
from scg.ir.ops.sorting import between
from scg.ir.protocol import handles


def _piecewise_linear(x: Array, xp: Array, fp: Array, period: Array) -> Expr:
    if period is not None:
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = pick(xp, order), pick(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    # Beyond either end, both neighbours are that end.
    above = np.searchsorted(xp, x, "right")
    start, width = pick(xp, above - 1), pick(xp, above) - pick(xp, above - 1)
    fraction = where(np.isnan(x), x, where(width == 0, 0.0, (x - start) / width))
    return between(pick(fp, above - 1), pick(fp, above), fraction)


def _with_checked_knots(x: Expr, xp: Array, fp: Expr, period: Array) -> Expr:
    """Interpolate between knots that are nodes. Each call checks that they increase, as a tie is a discontinuity."""
    knots = xp if period is None else pick(xp % period, np.argsort(xp % period))
    gap = np.diff(knots).min(initial=1.0)
    gap = CHECKED.make(detach(gap), attr=(POSITIVE, "Each step of the `xp` of `interp`"))
    return where(gap > 0, _piecewise_linear(x, xp, fp, period), gap)


@handles(np.interp)
def _interp(x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: Array = None) -> Expr:
    x, xp, fp = promote((x, xp, fp), "f")
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise GraphError(f"`interp` needs `xp` and `fp` of one length, not shapes {xp.shape} and {fp.shape}.")
    if period is not None:
        period, left, right = abs(require_static(period, "the period")), None, None
        if period == 0:
            raise ValueError("the period cannot be zero")
    if xp.op is not CONSTANT:
        result = continuous(_with_checked_knots)(x, xp, fp, period)
    else:
        knots = value_of(xp) if period is None else np.sort(value_of(xp) % period)
        if not np.all(np.diff(knots) >= 0):
            raise GraphError("`interp` needs an increasing `xp`. Sort it, and `fp` with it.")
        steps = np.any(np.diff(knots) == 0)  # a repeated knot is a discontinuity
        result = (_piecewise_linear if steps else continuous(_piecewise_linear))(x, xp, fp, period)
    result = result if left is None else where(x < xp[0], left, result)
    return result if right is None else where(x > xp[-1], right, result)


@handles(np.select)
def _select(conditions: Sequence[Array], choices: Sequence[Array], default: Array = 0) -> Expr:
    if len(conditions) != len(choices):
        raise ValueError("it needs as many choices as conditions")
    result, *nodes = as_nodes(default, *conditions, *choices)
    for condition, choice in list(zip(nodes, nodes[len(choices) :]))[::-1]:
        result = where(condition, choice, result)
    return result


@handles(np.piecewise)
def _piecewise(x: Array, conditions: Any, pieces: Sequence[Any], *args: Any, **options: Any) -> Array:
    """Mask each piece. NumPy instead calls each function on the vector of elements that its condition selects."""
    x = as_operand(x)
    several = np.ndim(conditions[0]) >= x.ndim if isinstance(conditions, list | tuple) else np.ndim(conditions) > x.ndim
    masks = [as_operand(mask).astype(bool) for mask in (conditions if several else [conditions])]
    if len(pieces) - len(masks) not in (0, 1):
        raise ValueError("it needs a piece for each condition, and at most one more")
    if any(mask.shape != x.shape for mask in masks):
        raise ValueError(f"it needs a list of conditions that each have the shape of x, {x.shape}")
    otherwise = ~functools.reduce(operator.or_, masks)
    values = [
        _piece((lambda v, f=piece: f(v, *args, **options)) if callable(piece) else piece, x, mask)
        for piece, mask in zip(pieces, [*masks, otherwise])
    ]
    chosen = _select(masks[::-1], values[: len(masks)][::-1], *values[len(masks) :])
    return np.broadcast_to(chosen, x.shape).astype(x.dtype)


def _piece(piece: Any, x: Array, mask: Array) -> Array:
    """Return an array that holds the piece's values where the mask is true."""
    context = next((e.context for e in (x, mask) if isinstance(e, Expr)), None)
    if callable(piece):
        if context and (everywhere := applied_elementwise(piece, x, context)) is not None:
            return everywhere
        if not isinstance(mask, Expr):
            piece = piece(x[mask] if x.ndim else x[None]) if mask.any() else 0
    if not callable(piece) and (piece := as_operand(piece)).size == 1:
        return piece.reshape(())
    if isinstance(mask, Expr):
        raise GraphError(
            "Shapes are static, so where a condition of `piecewise` is a node, its piece must be a number or a "
            "function that works element by element. Use `np.where`, and `where=` in reductions such as `np.mean`."
        )
    if piece.shape != (mask.sum(),):
        raise ValueError(f"a piece has shape {piece.shape}, but its condition selects {mask.sum()} elements")
    return piece[np.maximum(np.cumsum(mask) - 1, 0).reshape(mask.shape)] if piece.size else 0


@handles(np.polyval)
def _polyval(p: Array, x: Array) -> Array:
    p, x = promote((p, x), "i")
    result = np.zeros_like(x)
    for k, coefficient in enumerate(p):
        result = (result * x if k else result) + coefficient
    return result


@handles(np.vander)
def _vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    (size,) = x.shape
    count = size if N is None else N
    factors = np.broadcast_to(x[:, None], (size, max(count - 1, 0)))
    powers = np.cumulative_prod(factors, axis=1, include_initial=True)[:, :count]
    return powers if increasing else powers[:, ::-1]


@handles(np.linspace)
def _linspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = promote((start, stop), "f")
    fractions, step = np.linspace(0, 1, operator.index(require_static(num, "`num`")), endpoint, retstep=True)
    fraction = along(constant(fractions, start.dtype), 0, 1 + max(start.ndim, stop.ndim))
    grid = np.moveaxis(where(fraction == 1, stop, start + fraction * (stop - start)), 0, axis)
    if dtype is not None:
        grid = (grid if np.dtype(dtype).kind == "f" else np.floor(grid)).astype(dtype)
    return (grid, step * (stop - start)) if retstep else grid


@handles(np.logspace)
def _logspace(start: Array, stop: Array, base: Array = 10.0, dtype: Any = None, axis: int = 0, **options: Any) -> Array:
    start, stop, base = np.broadcast_arrays(*promote((start, stop, base), "f"))
    grid = np.moveaxis(base ** _linspace(start, stop, **options), 0, axis)
    return grid if dtype is None else grid.astype(dtype)


@handles(np.geomspace)
def _geomspace(start: Array, stop: Array, dtype: Any = None, axis: int = 0, **options: Any) -> Array:
    start, stop = promote((start, stop), "f")
    grid = np.moveaxis(start * np.exp(_linspace(0, np.log(stop / start), **options)), 0, axis)
    return grid if dtype is None else grid.astype(dtype)
