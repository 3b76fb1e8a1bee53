"""Reductions: sums, products, extremes, moments, and their versions that skip NaN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from scg.errors import GraphError
from scg.frontend.operands import Axis, as_nodes, axes_of, node_dtype
from scg.ir.expr import BOOL, INT, Array, Expr
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.lookup import positions
from scg.ir.ops.reductions import LOGSUMEXP, MAX, MIN, SUM, Reduction
from scg.ir.ops.shapes import broadcast, concatenate, reshape, take_range
from scg.ir.protocol import HANDLERS, handles

Axes = Sequence[int]
Reducer = Callable[..., Array]  # (x, axes) to a result that keeps the axes
Handler = Callable[..., Any]


def drop_reduced_axes(x: Expr, axes: Axes, keepdims: bool) -> Expr:
    """Remove the reduced axes, which have size one, unless `keepdims` is set."""
    return x if keepdims else reshape(x, tuple(n for a, n in enumerate(x.shape) if a not in axes))


def _count(x: Expr, axes: Axes) -> int:
    """Return how many elements each result of a reduction combines."""
    return math.prod(x.shape[a] for a in axes)


def _operand_and_mask(x: Array, dtype: Any, least: str, where: Array, *others: Array) -> tuple[Expr, Expr | None]:
    """Return the operand in the type in which it is reduced, and `where=` in its shape, or None if not given."""
    x, mask, *nodes = as_nodes(x, where, *(other for other in others if other is not None))
    x = x if dtype is None else cast(x, node_dtype(dtype, x, mask, *nodes))
    x = cast(x, node_dtype(float, x, mask, *nodes)) if least == "f" and not x.is_float else as_expr(x, least)
    if mask.dtype != BOOL:
        raise GraphError(f"`where=` needs booleans, not {mask.dtype}. Compare first, as in `mask > 0`.")
    return x, None if where is True else broadcast(mask, x.shape)


def _reduction(ufunc: np.ufunc, reducer: Reducer, least: str = "b") -> Handler:
    """Return the handler of `ufunc.reduce` with all its keywords, given a reducer that keeps the axes."""

    def handler(
        x: Array, axis: Axis = None, dtype: Any = None, keepdims: bool = False, initial: Array = None, where: Any = True
    ) -> Expr:
        x, mask = _operand_and_mask(x, dtype, least, where, initial)
        axes = () if x.ndim == 0 and axis in (0, -1) else axes_of(x, axis)  # as NumPy allows
        neutral = ufunc.identity
        if initial is not None:
            initial = cast(as_nodes(initial, x)[0], x.dtype)
        if neutral is None and initial is None and (mask is not None or not _count(x, axes)):
            raise GraphError(f"An empty axis has no {ufunc.__name__}. With one, or with `where=`, pass `initial=`.")
        if neutral is not None and not x.is_float:
            neutral = x.dtype.type(neutral)
        if mask is not None:
            x = np.where(mask, x, initial if neutral is None else neutral)
        if _count(x, axes):
            result = reducer(x, axes)
        else:
            kept = [1 if a in axes else n for a, n in enumerate(x.shape)]
            result = np.full_like(x, initial if neutral is None else neutral, shape=kept)
        result = drop_reduced_axes(result if initial is None else ufunc(result, initial), axes, keepdims)
        return result if dtype is None else result.astype(dtype)

    return handler


def _pairwise(ufunc: np.ufunc, least: str = "b") -> Handler:
    """Return the handler of a tree reduction. A product's derivative then divides by nothing, so zeros do no harm."""

    def reducer(x: Expr, axes: Axes) -> Array:
        if ufunc in (np.hypot, np.gcd) and _count(x, axes) == 1:  # NumPy starts from 0, which drops the sign
            return np.abs(x)
        for axis in axes:
            while (n := x.shape[axis]) > 1:
                half = n // 2
                pairs = ufunc(take_range(x, axis, range(half)), take_range(x, axis, range(half, 2 * half)))
                x = concatenate([pairs, take_range(x, axis, range(n - 1, n))], axis) if n % 2 else pairs
        return x

    return _reduction(ufunc, reducer, least)


def _extreme(op: Reduction) -> Reducer:
    """Return a reducer for a maximum or a minimum that also takes booleans."""
    return lambda x, axes: cast(op.over(as_expr(x, "i"), axes), x.dtype)


def _count_true(x: Expr, axes: Axes) -> Expr:
    return SUM.over(cast(cast(x, BOOL), INT), axes)


def _logical(ufunc: np.ufunc, test: Callable[[Expr, int], Array]) -> Handler:
    """Return the handler of a logical reduction. `test` gets how many elements are true, and how many there are."""
    handler = _reduction(ufunc, lambda x, axes: test(_count_true(x, axes), _count(x, axes)))
    return lambda x, axis=None, dtype=None, **options: handler(x, axis, dtype or bool, **options)


_sum, _product = _reduction(np.add, SUM.over, "i"), _pairwise(np.multiply, "i")
_max, _min = _reduction(np.maximum, _extreme(MAX)), _reduction(np.minimum, _extreme(MIN))
_any = _logical(np.logical_or, lambda true, total: true > 0)
_all = _logical(np.logical_and, lambda true, total: true == total)
log_sum_exp = _reduction(np.logaddexp, LOGSUMEXP.over, "f")

_UFUNC_REDUCTIONS: dict[np.ufunc, Handler] = {
    np.add: _sum,
    np.multiply: _product,
    np.maximum: _max,
    np.minimum: _min,
    np.logaddexp: log_sum_exp,
    np.logical_or: _any,
    np.logical_and: _all,
    np.logical_xor: _logical(np.logical_xor, lambda true, total: true % 2 == 1),
    np.hypot: _pairwise(np.hypot, "f"),
    np.logaddexp2: _pairwise(np.logaddexp2, "f"),
    **{ufunc: _pairwise(ufunc) for ufunc in (np.fmax, np.fmin, np.bitwise_and, np.bitwise_or, np.bitwise_xor)},
    **{ufunc: _pairwise(ufunc, "i") for ufunc in (np.gcd, np.lcm)},
}


@handles(np.ufunc.reduce)
def _reduce(ufunc: np.ufunc, x: Array, axis: Axis = 0, **options: Any) -> Expr:
    if ufunc not in _UFUNC_REDUCTIONS:
        raise GraphError(f"`{ufunc.__name__}.reduce` does not work on nodes. Write the steps with `g.scan`.")
    return _UFUNC_REDUCTIONS[ufunc](x, axis, **options)


# --- moments


def _count_unmasked(x: Expr, axes: Axes, mask: Expr | None) -> Array:
    """Return how many elements the mask selects along the axes."""
    return _count(x, axes) if mask is None else cast(_count_true(mask, axes), x.dtype)


def _mean_over(x: Array, axes: Axes, mask: Expr | None, ddof: Array = 0) -> Expr:
    x = x if mask is None else np.where(mask, x, 0.0)
    return SUM.over(x, axes) / np.maximum(_count_unmasked(x, axes, mask) - ddof, 0)


@handles(np.mean)
def _mean(x: Array, axis: Axis = None, dtype: Any = None, keepdims: bool = False, where: Any = True) -> Expr:
    x, mask = _operand_and_mask(x, dtype, "f", where)
    axes = axes_of(x, axis)
    mean = drop_reduced_axes(_mean_over(x, axes, mask), axes, keepdims)
    return mean if dtype is None else mean.astype(dtype)


@handles(np.var)
def _variance(
    x: Array,
    axis: Axis = None,
    dtype: Any = None,
    ddof: Array = None,
    keepdims: bool = False,
    where: Any = True,
    mean: Array = None,
    correction: Array = None,
) -> Expr:
    if ddof is not None and correction is not None:
        raise ValueError("give `ddof` or `correction`, not both")
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise ValueError(f"`dtype` must be a float type, not {np.dtype(dtype)}")
    x, mask = _operand_and_mask(x, dtype, "f", where, mean)
    axes, lost = axes_of(x, axis), next((n for n in (ddof, correction) if n is not None), 0)
    deviation = x - (_mean_over(x, axes, mask) if mean is None else mean)
    return drop_reduced_axes(_mean_over(deviation * deviation, axes, mask, lost), axes, keepdims)


# --- positions


def _arg_extreme(op: Reduction) -> Handler:
    """Return the handler of `argmax` or `argmin`, which finds the first extreme or NaN."""

    def handler(x: Expr, axis: int | None = None, keepdims: bool = False) -> Expr:
        if axis is None:
            return reshape(handler(x.ravel(), 0), (1,) * x.ndim if keepdims else ())
        axis = normalize_axis_index(axis, x.ndim)
        if (size := x.shape[axis]) == 0:
            raise GraphError(f"An empty axis has no {op.name}.")
        found = (x == _extreme(op)(x, [axis])) | (x != x)
        return _min(np.where(found, positions(size, axis - x.ndim), size - 1), axis, keepdims=keepdims)

    return handler


# --- without NaN


def _skipping_nan(handler: Handler) -> Handler:
    return lambda x, where=True, **options: handler(x, where=~np.isnan(x) & where, **options)


def _extreme_skipping_nan(handler: Handler, farthest: float) -> Handler:
    """Return the handler of `nanmax` or `nanmin`, which replaces each NaN by the neutral value `farthest`."""

    def skipping(x: Array, axis: Any = None, keepdims: bool = False, **options: Any) -> Array:
        if not x.is_float:
            return handler(x, axis, keepdims=keepdims, **options)
        result = handler(np.where(np.isnan(x), farthest, x), axis, keepdims=keepdims, **options)
        return result if "initial" in options else np.where(np.isnan(x).all(axis, keepdims=keepdims), np.nan, result)

    return skipping


def _deviation(x: Array, **options: Any) -> Array:
    return np.sqrt(_variance(x, **options))


HANDLERS.update(
    {
        np.sum: _sum,
        np.prod: _product,
        np.max: _max,
        np.amax: _max,
        np.min: _min,
        np.amin: _min,
        np.any: _any,
        np.all: _all,
        np.std: _deviation,
        np.argmax: _arg_extreme(MAX),
        np.argmin: _arg_extreme(MIN),
        np.ptp: lambda x, **options: _max(x, **options) - _min(x, **options),
        np.count_nonzero: lambda x, **options: _sum(cast(x, BOOL), **options),
        np.nansum: _skipping_nan(_sum),
        np.nanprod: _skipping_nan(_product),
        np.nanmean: _skipping_nan(_mean),
        np.nanvar: _skipping_nan(_variance),
        np.nanstd: _skipping_nan(_deviation),
        np.nanmax: _extreme_skipping_nan(_max, -np.inf),
        np.nanmin: _extreme_skipping_nan(_min, np.inf),
    }
)
