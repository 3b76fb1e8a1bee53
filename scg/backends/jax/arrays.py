"""Lowering rules for the primitives on whole arrays. Each takes the expression, then the values of its arguments."""

import functools
import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg as jsl

from scg.ir.expr import BITS, FLOAT64, Expr, Primitive
from scg.ir.ops import linalg
from scg.ir.ops.lookup import GATHER, SCATTER
from scg.ir.ops.loops import AT_STEP
from scg.ir.ops.noise import LANES, per_block
from scg.ir.ops.reductions import CUMSUM, MATMUL, MAX, MIN, SUM
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, RESHAPE, SLICE, TRANSPOSE, Window, is_concatenation
from scg.ir.ops.sorting import ARGSORT
from scg.ir.ops.windows import OVERLAP_ADD, WINDOWS

LoweringRule = Callable[..., Array]

# `simplify` would make a loop of CUMSUM, whose steps a GPU takes one by one. It has no rule for this twin.
PARALLEL_CUMSUM = type(CUMSUM)("parallel_cumsum")


def noise(e: Expr, start: Array, variates: Callable[[Array], list[Array]]) -> Array:
    """Return e's numbers from position `start` of a stream. `variates` gives the numbers of given Philox blocks."""
    row = LANES * per_block(e.dtype)
    rows = math.ceil((row - 1 + e.size) / row)
    blocks = (start // row * LANES + jnp.arange(rows * LANES).reshape(rows, LANES)).astype(BITS)
    return lax.dynamic_slice(jnp.stack(variates(blocks), 1).ravel(), [start % row], [e.size]).reshape(e.shape)


# --- moving elements


def _placed(e: Expr, window: Window, x: Array) -> Array:
    """Return zeros of e's shape, with x in the window."""
    padding = [(0, 0, 0)] * (e.ndim - len(window))
    for axis, indices in enumerate(window, len(padding)):
        if indices.step < 0:
            x, indices = jnp.flip(x, axis), indices[::-1]
        padding.append((indices[0], e.shape[axis] - 1 - indices[-1], indices.step - 1))
    return lax.pad(x, e.dtype.type(0), padding)


def _assemble(e: Expr, *pieces: Array) -> Array:
    if is_concatenation(e):
        return jnp.concatenate(pieces, -len(e.attr.shape))
    placed = [_placed(e, window, x) for window, x in zip(e.attr.windows, pieces) if x.size]
    return functools.reduce(operator.add, placed, jnp.zeros(e.shape, e.dtype))


def _along(shape: tuple[int, ...], axis: int, index: Array) -> tuple[Array, ...]:
    """Return the indices that take `index`, clamped, on one axis, and every position on the others."""
    indices = list(jnp.indices(shape, sparse=True))
    indices[axis] = jnp.clip(index, 0, shape[axis] - 1)
    return tuple(indices)


def _gather(e: Expr, table: Array, index: Array) -> Array:
    return jnp.take_along_axis(table, jnp.clip(index, 0, table.shape[e.attr] - 1), e.attr, mode="promise_in_bounds")


def _scatter(e: Expr, values: Array, index: Array) -> Array:
    indices = tuple(jnp.broadcast_to(i, values.shape) for i in _along(e.shape, e.attr.axis, index))
    return jnp.zeros(e.shape, e.dtype).at[indices].add(values, mode="promise_in_bounds")


def _window_positions(count: int, size: int) -> Array:
    return jnp.arange(count)[:, None] + jnp.arange(size)


def _windows(e: Expr, x: Array) -> Array:
    axis, size = e.attr
    return jnp.moveaxis(jnp.take(x, _window_positions(e.shape[axis - 1], size), axis), axis, -1)


def _overlap_add(e: Expr, windows: Array) -> Array:
    axis, size = e.attr
    index = (..., _window_positions(windows.shape[axis - 1], size), *[slice(None)] * (-axis - 1))
    return jnp.zeros(e.shape, e.dtype).at[index].add(jnp.moveaxis(windows, -1, axis))


# --- combining them


def _extreme(function: LoweringRule) -> LoweringRule:
    """Return the rule for a maximum or minimum that propagates NaN."""

    def reduce(e: Expr, x: Array) -> Array:
        found = function(x, e.attr, keepdims=True)
        # On the CPU, a long reduction skips NaN.
        return jnp.where(jnp.isnan(x).any(e.attr, keepdims=True), jnp.nan, found) if e.is_float else found

    return reduce


def _cumsum(e: Expr, x: Array) -> Array:
    """Accumulate in float64. XLA adds in a tree, so that in float32 an outcome of probability 0 could get a sliver."""
    axis, reverse, exclusive = e.attr
    x = jnp.moveaxis(x.astype(FLOAT64) if e.is_float else x, axis, 0)[:: -1 if reverse else 1]
    sums = jnp.cumulative_sum(x, axis=0, include_initial=exclusive)[: len(x)]
    return jnp.moveaxis(sums[:: -1 if reverse else 1], 0, axis).astype(e.dtype)


# --- matrices too large for their primitives' own lowering


def _solve(e: Expr, a: Array, b: Array) -> Array:
    a, b = jnp.broadcast_to(a, e.shape[:-2] + a.shape[-2:]), jnp.broadcast_to(b, e.shape)
    if e.attr != "all":
        return lax.linalg.triangular_solve(a, b, left_side=True, lower=e.attr == "lower")
    factors, pivots = jsl.lu_factor(a)
    singular = (jnp.linalg.diagonal(factors) == 0).any(-1)[..., None, None]
    return jnp.where(singular, jnp.nan, jsl.lu_solve((factors, pivots), b))


def _cholesky(e: Expr, a: Array) -> Array:
    factor = jnp.linalg.cholesky(a, symmetrize_input=False)
    return jnp.where(jnp.isnan(factor[..., -1:, -1:]), jnp.nan, factor)


def _by_numpy_function(e: Expr, *values: Array) -> Array:
    """Use the primitive's own NumPy function, which works on JAX's arrays too."""
    return e.op.evaluate(e, *values)


RULES: dict[Primitive, LoweringRule] = {
    RESHAPE: _by_numpy_function,
    TRANSPOSE: _by_numpy_function,
    SLICE: _by_numpy_function,
    BROADCAST: lambda e, x: jnp.broadcast_to(x, e.shape),
    ASSEMBLE: _assemble,
    AT_STEP: lambda e, xs, step: lax.dynamic_index_in_dim(xs, step, keepdims=False, allow_negative_indices=False),
    GATHER: _gather,
    SCATTER: _scatter,
    WINDOWS: _windows,
    OVERLAP_ADD: _overlap_add,
    SUM: lambda e, x: jnp.sum(x, e.attr, keepdims=True).astype(e.dtype),
    MAX: _extreme(jnp.max),
    MIN: _extreme(jnp.min),
    PARALLEL_CUMSUM: _cumsum,
    MATMUL: lambda e, a, b: jnp.matmul(a, b, precision=lax.Precision.HIGHEST),
    ARGSORT: lambda e, x: jnp.argsort(x, stable=True),
    linalg.SOLVE: _solve,
    linalg.CHOLESKY: _cholesky,
    linalg.DET: lambda e, a: jnp.linalg.det(a),
    linalg.LOG_DET: lambda e, a: jnp.linalg.slogdet(a)[1],
    linalg.DET_SIGN: lambda e, a: jnp.linalg.slogdet(a)[0],
}
