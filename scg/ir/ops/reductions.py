"""Primitives that combine elements: reductions, running sums and matrix products."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from scg.errors import GraphError
from scg.ir.expr import Expr, Primitive, Type
from scg.ir.interval import REAL, Interval
from scg.ir.ops.elementwise import absorbing_mul, cast, outcome_mul, where
from scg.ir.ops.markers import OFFSET
from scg.ir.ops.shapes import aligned_axes, broadcast, broadcast_shapes, pad_rank, reshape, sum_to, transpose
from scg.ir.smoothness import (
    SMOOTH,
    SmoothExcept,
    anywhere,
)


class Reduction(Primitive):
    """A reduction that keeps the reduced axes, with size one. attr is those axes, counted from the end."""

    ignores_leading_axes = True
    function: Callable[..., Any]

    def over(self, x: Expr, axes: Iterable[int]) -> Expr:
        """Reduce x over the axes. If they all have size one, return x itself."""
        reduced = tuple(sorted({a % x.ndim - x.ndim for a in axes if x.shape[a] != 1}))
        return self.make(x, attr=reduced) if reduced else x

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        (x,) = args
        return tuple(1 if a - x.ndim in attr else size for a, size in enumerate(x.shape)), x.dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return self.function(values[0], axis=e.attr, keepdims=True)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return aligned_axes(e.args[0].shape, e.shape)


def count(e: Expr) -> int:
    """Return how many elements a reduction combines into each of its results."""
    return math.prod(e.args[0].shape[a] for a in e.attr)


class _Sum(Reduction):
    smoothness = SMOOTH
    linear = True

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return np.sum(values[0], e.attr, np.float64 if e.is_float else None, keepdims=True).astype(e.dtype)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return broadcast(g, e.args[0].shape)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0].times(Interval.closed(count(e), count(e)))


class _Extreme(Reduction):
    """The maximum or the minimum. Tied elements share the derivative equally."""

    smoothness = SmoothExcept(kinks=anywhere)
    selects = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function.__name__)
        self.function = function

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        winners = e.args[0] == e
        return where(winners, g / SUM.over(cast(winners, e.dtype), e.attr), 0.0)

    def masks(self, e: Expr, i: int) -> bool:
        return True

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0]


class _LogSumExp(Reduction):
    smoothness = SMOOTH
    function = staticmethod(special.logsumexp)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        terms = self._shifted(e)[1]
        weights = absorbing_mul(terms, 1 / SUM.over(terms, e.attr))  # zero in a row that is all −∞
        return outcome_mul(g, weights) if masked else g * weights

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0].plus(Interval.closed(0.0, math.log(max(count(e), 1))))

    def lower(self, e: Expr) -> Expr | None:
        shift, terms = self._shifted(e)
        return shift + np.log(SUM.over(terms, e.attr))

    def _shifted(self, e: Expr) -> tuple[Expr, Expr]:
        """Return the maximum, as a constant to differentiation, and exp(x − maximum)."""
        peak = MAX.over(e.args[0], e.attr)
        shift = OFFSET.make(where(np.isfinite(peak), peak, 0.0))
        return shift, np.exp(e.args[0] - shift)


SUM, MAX, MIN, LOGSUMEXP = _Sum("sum"), _Extreme(np.max), _Extreme(np.min), _LogSumExp("logsumexp")


class CumsumAttr(NamedTuple):
    axis: int  # counted from the end
    reverse: bool
    exclusive: bool  # whether each sum leaves out its own element


class _Cumsum(Primitive):
    """The running sum along one axis."""

    ignores_leading_axes = True
    smoothness = SMOOTH
    attr_type = CumsumAttr
    linear = True

    def evaluate(self, e: Expr, *values: Any) -> Any:
        axis, reverse, exclusive = e.attr
        step = -1 if reverse else 1
        sums = np.cumulative_sum(np.moveaxis(values[0], axis, 0)[::step], axis=0, include_initial=True)
        return np.moveaxis((sums[:-1] if exclusive else sums[1:])[::step], 0, axis)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        axis, reverse, exclusive = e.attr
        return cumsum(g, axis, not reverse, exclusive)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.ndim) if a - e.ndim != e.attr.axis}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        axis, _, exclusive = e.attr
        return ranges[0].times(Interval.closed(0 if exclusive else 1, max(e.shape[axis], 1)))


CUMSUM = _Cumsum("cumsum")


def cumsum(x: Expr, axis: int, reverse: bool = False, exclusive: bool = False) -> Expr:
    return CUMSUM.make(x, attr=(axis % x.ndim - x.ndim, reverse, exclusive))


class _Matmul(Primitive):
    """The matrix product of two stacks of equal rank."""

    smoothness = SMOOTH
    linear = True

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        a, b = args
        if a.shape[-1] != b.shape[-2]:
            raise GraphError(f"Shapes {a.shape} and {b.shape} do not fit in a matrix product.")
        return (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return np.matmul(*values)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        other = e.args[1 - i].mT
        if masked:  # What is not finite here spoils its whole row of the product, so that row went unused.
            other = where(np.isfinite(other), other, 0.0)
        return sum_to(matmul(other, g) if i else matmul(g, other), e.args[i].shape)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return folded_matmul(*args)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        own = e.ndim - 2 + i
        return aligned_axes(e.args[i].shape[:-2], e.shape[:-2]) | {own: own}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        inner = e.args[0].shape[-1]
        return ranges[0].times(ranges[1]).times(Interval.closed(inner, inner)) if inner else REAL


MATMUL = _Matmul("matmul")


def matmul(a: Expr, b: Expr) -> Expr:
    ndim = max(a.ndim, b.ndim)
    return MATMUL.make(pad_rank(a, ndim), pad_rank(b, ndim))


def folded_matmul(a: Expr, b: Expr) -> Expr:
    """Return a @ b, with the stack axes that only one side has merged into its rows or columns.

    A weight matrix then meets all samples in one GEMM, and so does its gradient.
    """
    ndim = max(a.ndim, b.ndim)
    a, b = pad_rank(a, ndim), pad_rank(b, ndim)
    if b.size != math.prod(b.shape[-2:]) and a.size == math.prod(a.shape[-2:]) != 0:
        return folded_matmul(b.mT, a.mT).mT
    stack, inner = range(ndim - 2), a.shape[-1]
    shared = [i for i in stack if a.shape[i] != 1 != b.shape[i]]
    rows = [i for i in stack if b.shape[i] == 1] + [ndim - 2]
    columns = [i for i in stack if a.shape[i] == 1 != b.shape[i]] + [ndim - 1]
    lead, height, width = ([x.shape[i] for i in axes] for x, axes in ((a, shared), (a, rows), (b, columns)))
    left = reshape(transpose(a, shared + rows + columns), (*lead, math.prod(height), inner))
    right = reshape(transpose(b, shared + rows + columns), (*lead, inner, math.prod(width)))
    product = reshape(MATMUL.make(left, right), (*lead, *height, *width))
    return transpose(product, np.argsort(shared + rows + columns).tolist())
