"""Primitives on stacks of square matrices. A failure gives NaN, so that the diagnosis can name the node."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.ir import elimination
from scg.ir.elementwise import RangeOf, cast, weigh, where
from scg.ir.elimination import identity
from scg.ir.expr import BOOL, Expr, Primitive, Type, constant
from scg.ir.interval import Interval
from scg.ir.reductions import folded_matmul, matmul
from scg.ir.shapes import aligned_axes, broadcast, broadcast_shapes, move_axis, pad_rank, reshape, sum_to

# Up to these sizes our own loops run; beyond them, LAPACK repays the call.
_SMALL_TRIANGLE, _SMALL_SQUARE = 64, 16
# An inverse that samples share pays from one right-hand side for so many rows, or in a tile so full that more follow.
_ROWS_PER_COLUMN, _FULL_TILE = 8, 64


def _or_nan(function: Callable[..., np.ndarray], *stacks: np.ndarray) -> np.ndarray:
    """A function whose result has the shape of its last argument, with NaN for each matrix that it refuses."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return function(*stacks)
    shape = np.broadcast_shapes(*(x.shape[:-2] for x in stacks))
    stacks = tuple(np.broadcast_to(x, shape + x.shape[-2:]) for x in stacks)
    result = np.full(stacks[-1].shape, np.nan, stacks[-1].dtype)
    for index in np.ndindex(shape):
        with contextlib.suppress(np.linalg.LinAlgError):
            result[index] = function(*(x[index] for x in stacks))
    return result


def _finite_if_unused(x: Expr, g: Expr, axes: int | tuple[int, ...]) -> Expr:
    """x, less the NaN of any failure whose result has no cotangent."""
    return where(np.isfinite(x) | g.any(axes, keepdims=True), x, 0.0)


class _OnMatrices(Primitive):
    calls_lapack = True

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.args[i].ndim - 2)}


class _Solve(_OnMatrices):
    """x with a @ x = b, for stacks of equal rank. attr is the part of a that is read: all, lower or upper."""

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        a, b = args
        return broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        a, b = values
        return _or_nan(np.linalg.solve, a, b) if e.attr == "all" else substitute(a, b, e.attr == "lower")

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        a, b = e.args
        to_b, x = solve(a.mT, g, _TRANSPOSED[e.attr]), e
        if masked:
            to_b, x = _finite_if_unused(to_b, g, -2), _finite_if_unused(x, g, -2)
        if i:
            return sum_to(to_b, b.shape)
        to_a = -sum_to(matmul(to_b, x.mT), a.shape)
        return to_a if e.attr == "all" else np.tril(to_a) if e.attr == "lower" else np.triu(to_a)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        """A matrix that all samples share is factorised once."""
        a, b = args
        if batched[0]:
            return solve(a, b, e.attr)
        samples, (rows, columns) = b.shape[0], b.shape[-2:]
        if rows <= _ROWS_PER_COLUMN * samples * columns or samples >= _FULL_TILE:
            return folded_matmul(_left_inverse(a, e.attr), b)
        side_by_side = reshape(move_axis(b, 0, -1), (*b.shape[1:-1], columns * samples))
        return move_axis(reshape(solve(a, side_by_side, e.attr), (*e.shape, samples)), -1, 0)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return aligned_axes(e.args[i].shape[:-2], e.shape[:-2]) | ({e.ndim - 1: e.ndim - 1} if i else {})

    def poles(self, e: Expr, range_of: RangeOf) -> Sequence[Expr]:
        return e.args[:1] if e.attr == "all" else ()

    def lower(self, e: Expr) -> Expr | None:
        a, b = e.args[0], broadcast(e.args[1], e.shape)
        if e.attr == "all":
            return elimination.solve(a, b) if a.shape[-1] <= _SMALL_SQUARE else None
        return elimination.substitute(a, b, e.attr == "lower") if a.shape[-1] <= _SMALL_TRIANGLE else None


SOLVE = _Solve("solve")
_TRANSPOSED = {"all": "all", "lower": "upper", "upper": "lower"}


def solve(a: Expr, b: Expr, part: str = "all") -> Expr:
    """A triangular `part` is taken to have no zero on its diagonal."""
    ndim = max(a.ndim, b.ndim)
    x = SOLVE.make(pad_rank(a, ndim), pad_rank(b, ndim), attr=part)
    shared = math.prod(x.shape[:-2]) > math.prod(a.shape[:-2])
    return matmul(_left_inverse(a, part), b) if shared and x.size >= a.size else x


def _left_inverse(a: Expr, part: str) -> Expr:
    """Found row by row, so that its product with b is as accurate as a solution."""
    return solve(a.mT, identity(a), _TRANSPOSED[part]).mT


def substitute(a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
    """Solves stacks of triangular systems, on plain arrays of one dtype."""
    n = a.shape[-1]
    x = np.array(np.broadcast_to(b, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]))
    if x.size and a.size == n * n:
        from scipy.linalg import get_blas_funcs  # slow to import

        rows = np.moveaxis(x, -2, 0)
        rows[...] = get_blas_funcs("trsm", (x,))(1, a.reshape(n, n), rows.reshape(n, -1), lower=lower).reshape(
            rows.shape
        )
        return x
    for k in range(n) if lower else reversed(range(n)):
        known = slice(k) if lower else slice(k + 1, n)
        x[..., k, :] -= np.einsum("...j,...jc->...c", a[..., k, known], x[..., known, :])
        x[..., k, :] /= a[..., k, k, None]
    return x


class _Cholesky(_OnMatrices):
    """Reads the lower triangle alone, as NumPy does. So the upper one gets no gradient."""

    domain = Interval.closed(0.0, 0.0)  # no range of its elements shows that a matrix is positive definite

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return _or_nan(np.linalg.cholesky, values[0])

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        n = e.shape[-1]
        lower_half = constant(np.tri(n) - np.eye(n) / 2, e.dtype)
        inner = matmul(e.mT, g) * lower_half
        symmetric = solve(e.mT, solve(e.mT, inner + inner.mT, "upper").mT, "upper")
        return (_finite_if_unused(symmetric, g, (-2, -1)) if masked else symmetric) * lower_half

    def lower(self, e: Expr) -> Expr | None:
        return elimination.cholesky(e.args[0]) if e.shape[-1] <= _SMALL_TRIANGLE else None


class _Determinant(_OnMatrices):
    """A number for each matrix, which follows from its pivots."""

    def __init__(self, name: str, function: Callable[..., Any], from_pivots: Callable[[Expr], Any]) -> None:
        super().__init__(name)
        self.function, self.from_pivots = function, from_pivots

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape[:-2], args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return self.function(values[0])

    def differentiable(self, e: Expr, i: int) -> bool:
        return self is not DET_SIGN

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        (a,), g = e.args, g[..., None, None]
        slope = COFACTORS.make(a) if self is DET else solve(a.mT, identity(a))
        return weigh(g, slope) if masked else g * slope

    def poles(self, e: Expr, range_of: RangeOf) -> Sequence[Expr]:
        return e.args if self is DET_SIGN else ()

    def lower(self, e: Expr) -> Expr | None:
        (a,) = e.args
        if a.size == 0:
            return constant(self.function(np.empty((0, 0))), e.dtype)
        return self.from_pivots(elimination.pivots(a)) if a.shape[-1] <= _SMALL_SQUARE else None


class _Cofactors(_OnMatrices):
    """The determinant's derivative, which a singular matrix has too."""

    def evaluate(self, e: Expr, *values: Any) -> Any:
        (a,) = values
        result = np.linalg.det(a)[..., None, None] * _or_nan(np.linalg.inv, a.mT)
        singular = np.isfinite(a).all((-2, -1)) & ~(np.isfinite(result).all((-2, -1)) & result.any((-2, -1)))
        u, sizes, vh = np.linalg.svd(a[singular])
        others = np.where(np.eye(a.shape[-1], dtype=BOOL), 1, sizes[..., None, :]).prod(-1)
        result[singular] = np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh
        return result

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        # Σ g · cofactors is the sum over k of the determinant of a with row k taken from g.
        row_k = cast(identity(e), BOOL)[:, :, None]
        mixed = where(row_k, g[..., None, :, :], e.args[0][..., None, :, :])
        result = where(row_k, 0.0, self.make(mixed)).sum(-3)
        return _finite_if_unused(result, g, (-2, -1)) if masked else result

    def lower(self, e: Expr) -> Expr | None:
        return elimination.cofactors(e.args[0]) if e.shape[-1] <= _SMALL_SQUARE else None


CHOLESKY, COFACTORS = _Cholesky("cholesky"), _Cofactors("det")
DET = _Determinant("det", np.linalg.det, lambda pivots: pivots.prod(-1))
LOG_DET = _Determinant("slogdet", lambda a: np.linalg.slogdet(a)[1], lambda pivots: np.log(np.abs(pivots)).sum(-1))
DET_SIGN = _Determinant("slogdet", lambda a: np.linalg.slogdet(a)[0], lambda pivots: np.sign(pivots).prod(-1))
