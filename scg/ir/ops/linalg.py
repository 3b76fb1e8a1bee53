"""Primitives on stacks of square matrices. A failure gives NaN, so that the diagnosis can name the node."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.ir.decompose import elimination
from scg.ir.decompose.elimination import identity
from scg.ir.expr import BOOL, FLOAT64, Array, Expr, Primitive, Type, constant
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import absorbing_mul, cast, where
from scg.ir.ops.reductions import matmul
from scg.ir.ops.shapes import aligned_axes, broadcast, broadcast_shapes, pad_rank, reshape, sum_to, transpose
from scg.ir.smoothness import (
    SMOOTH,
    SmoothExcept,
    at_singular_matrix,
)

# Up to these sizes our own loops run; beyond them, LAPACK repays the call.
_SMALL_TRIANGLE, _SMALL_SQUARE = 64, 16
_ROWS_PER_COLUMN = 8  # In a loop, an inverse pays from one right-hand side for so many rows.


def _or_nan(function: Callable[..., np.ndarray], *stacks: np.ndarray) -> np.ndarray:
    """Apply a LAPACK function whose result has its last argument's shape, with NaN for each matrix that it refuses."""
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
    """Return x with zeros for its NaN and infinities, wherever the cotangent g is zero along all the axes."""
    return where(np.isfinite(x) | g.any(axes, keepdims=True), x, 0.0)


class MatrixPrimitive(Primitive):
    """An operation on each matrix of a stack, which lies on the last two axes."""

    ignores_leading_axes = True
    calls_lapack = True

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.args[i].ndim - 2)}


class _Solve(MatrixPrimitive):
    """The x with a @ x = b, for stacks of equal rank. attr is the part of a that is read: all, lower or upper."""

    smoothness = SmoothExcept(poles=lambda e, _: e.args[:1] if e.attr == "all" else ())

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        a, b = args
        return broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        a, b = values
        if e.attr != "all":
            return substitute(a, b, e.attr == "lower")
        if not 0 < e.size == math.prod(e.shape[-2:]):
            return _or_nan(np.linalg.solve, a, b)
        from scipy.linalg.lapack import dgesv  # slow to import, but twice as fast as NumPy with many columns

        *_, x, is_singular = dgesv(a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:]))
        return np.full(e.shape, np.nan, e.dtype) if is_singular else x.astype(e.dtype).reshape(e.shape)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        a, b = e.args
        to_b, x = solve(a.mT, g, _TRANSPOSED[e.attr]), e
        if masked:
            to_b, x = _finite_if_unused(to_b, g, -2), _finite_if_unused(x, g, -2)
        if i:
            return sum_to(to_b, b.shape)
        return _part(-sum_to(matmul(to_b, x.mT), a.shape), e.attr)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return _folded_solve(args[0], args[1], e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return aligned_axes(e.args[i].shape[:-2], e.shape[:-2]) | ({e.ndim - 1: e.ndim - 1} if i else {})

    def lower(self, e: Expr) -> Expr | None:
        a, b = e.args[0], broadcast(e.args[1], e.shape)
        is_small = a.shape[-1] <= (_SMALL_SQUARE if e.attr == "all" else _SMALL_TRIANGLE)
        if e.args[1].shape[-2:] == a.shape[-2:] and e.args[1] is pad_rank(identity(a), e.ndim):
            if not is_small and e.attr == "all" and e.dtype != FLOAT64:  # as NumPy would, and shared with solutions
                return cast(_inverse_in_float64(a, e.attr), e.dtype)
        elif self._inverse_pays(e, is_small):
            return _by_inverse(a, b, e.attr)
        if not is_small:
            return None
        return elimination.solve(a, b) if e.attr == "all" else elimination.substitute(a, b, e.attr == "lower")

    def _inverse_pays(self, e: Expr, is_small: bool) -> bool:
        """Return whether multiplying by the inverse is faster, as one inverse serves all columns and loop steps."""
        (a, b), (rows, columns) = e.args, e.shape[-2:]
        if not e.size or (e.attr != "all" and rows <= elimination.UNROLLED):
            return False
        if steps := [loop_id.length for loop_id in b.loops - a.loops]:
            return _ROWS_PER_COLUMN * columns * math.prod(steps) >= rows
        if is_small:
            return columns >= 2 * rows
        return e.attr == "all" and (a.size <= _SMALL_TRIANGLE**2 or (2 * columns >= rows and e.dtype != FLOAT64))


SOLVE = _Solve("solve")
_TRANSPOSED = {"all": "all", "lower": "upper", "upper": "lower"}


def solve(a: Expr, b: Expr, part: str = "all") -> Expr:
    """Solve a @ x = b. A triangular `part`, "lower" or "upper", is assumed to have no zero on its diagonal."""
    ndim = max(a.ndim, b.ndim)
    return SOLVE.make(pad_rank(a, ndim), pad_rank(b, ndim), attr=part)


def _folded_solve(a: Expr, b: Expr, part: str) -> Expr:
    """Solve with the systems that share a matrix as the columns of one system, so that it is factorised once."""
    ndim = max(a.ndim, b.ndim)
    a, b = pad_rank(a, ndim), pad_rank(b, ndim)
    shared = [i for i in range(ndim - 2) if a.shape[i] == 1 != b.shape[i]]
    if not shared:
        return SOLVE.make(a, b, attr=part)
    own = [i for i in range(ndim - 1) if i not in shared]
    columns = [b.shape[i] for i in (*shared, -1)]
    side_by_side = reshape(transpose(b, [*own, *shared, ndim - 1]), (*(b.shape[i] for i in own), math.prod(columns)))
    x = SOLVE.make(reshape(a, (*(a.shape[i] for i in own), a.shape[-1])), side_by_side, attr=part)
    return transpose(reshape(x, (*x.shape[:-1], *columns)), np.argsort([*own, *shared, ndim - 1]).tolist())


def _by_inverse(a: Expr, b: Expr, part: str) -> Expr:
    """Solve by a product with the inverse, without losing accuracy.

    A plain product errs in all directions, which makes a Gaussian process's small variances negative. So float32 forms
    the product in float64, and float64 applies iterative refinement.
    """
    inverse = _inverse_in_float64(a, part)
    x = matmul(inverse, cast(b, FLOAT64))
    for _ in range(0 if b.dtype != FLOAT64 else 2 if part == "all" else 1):  # a factor is better conditioned
        x = x + matmul(inverse, b - matmul(_part(a, part), x))
    return cast(x, b.dtype)


def _inverse_in_float64(a: Expr, part: str) -> Expr:
    wide = cast(a, FLOAT64)
    return solve(wide, identity(wide), part)


def _part(a: Expr, part: str) -> Array:
    return a if part == "all" else np.tril(a) if part == "lower" else np.triu(a)


def substitute(a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
    """Solve stacks of triangular systems, on plain arrays of one dtype."""
    n = a.shape[-1]
    b = np.broadcast_to(b, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    if b.size and a.size == n * n:
        from scipy.linalg import get_blas_funcs  # slow to import

        # As xᵀ aᵀ = bᵀ, because BLAS takes columns first and would otherwise need copies.
        a, rows = a.reshape(n, n), np.moveaxis(b, -2, 0)
        is_transposed = a.flags.f_contiguous
        x = get_blas_funcs("trsm", (b,))(
            1, a if is_transposed else a.T, rows.reshape(n, -1).T, 1, lower == is_transposed, is_transposed
        )
        return np.moveaxis(x.T.reshape(rows.shape), 0, -2)
    x = np.array(b)
    for k in range(n) if lower else reversed(range(n)):
        known = slice(k) if lower else slice(k + 1, n)
        x[..., k, :] -= np.einsum("...j,...jc->...c", a[..., k, known], x[..., known, :])
        x[..., k, :] /= a[..., k, k, None]
    return x


class _Cholesky(MatrixPrimitive):
    """The Cholesky factor. As in NumPy, it reads only the lower triangle, so the upper one gets no gradient."""

    # No range of its elements shows that a matrix is positive definite, so the domain admits none.
    smoothness = SmoothExcept(domain=Interval.closed(0.0, 0.0), cusps=at_singular_matrix)

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return _or_nan(np.linalg.cholesky, values[0])

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        n = e.shape[-1]
        elimination.check_square(e)
        lower_half = constant(np.tri(n) - np.eye(n) / 2, e.dtype)
        inner = matmul(e.mT, g) * lower_half
        symmetric = solve(e.mT, solve(e.mT, inner + inner.mT, "upper").mT, "upper")
        return (_finite_if_unused(symmetric, g, (-2, -1)) if masked else symmetric) * lower_half

    def lower(self, e: Expr) -> Expr | None:
        return elimination.cholesky(e.args[0]) if e.shape[-1] <= _SMALL_TRIANGLE else None


class _Determinant(MatrixPrimitive):
    """The determinant, its logarithm or its sign. For small matrices, each is lowered to a function of the pivots."""

    def __init__(
        self, name: str, function: Callable[..., Any], from_pivots: Callable[[Expr], Any], smoothness: SmoothExcept
    ) -> None:
        super().__init__(name, "det" if name == "det" else "slogdet")
        self.function, self.from_pivots, self.smoothness = function, from_pivots, smoothness

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape[:-2], args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return self.function(values[0])

    def differentiable(self, e: Expr, i: int) -> bool:
        return self is not DET_SIGN

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        (a,), g = e.args, g[..., None, None]
        partial = COFACTORS.make(a) if self is DET else solve(a.mT, identity(a))
        return absorbing_mul(g, partial) if masked else g * partial

    def lower(self, e: Expr) -> Expr | None:
        (a,) = e.args
        if a.size == 0:
            return constant(self.function(np.empty((0, 0))), e.dtype)
        return self.from_pivots(elimination.pivots(a)) if a.shape[-1] <= _SMALL_SQUARE else None


class _Cofactors(MatrixPrimitive):
    """The matrix of cofactors. It is the determinant's derivative, and exists for a singular matrix too."""

    smoothness = SMOOTH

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


CHOLESKY, COFACTORS = _Cholesky("cholesky"), _Cofactors("cofactors", "det")
DET = _Determinant("det", np.linalg.det, lambda pivots: pivots.prod(-1), SMOOTH)
LOG_DET = _Determinant(
    "log_det",
    lambda a: np.linalg.slogdet(a)[1],
    lambda pivots: np.log(np.abs(pivots)).sum(-1),
    SmoothExcept(cusps=at_singular_matrix),
)
DET_SIGN = _Determinant(
    "det_sign",
    lambda a: np.linalg.slogdet(a)[0],
    lambda pivots: np.sign(pivots).prod(-1),
    SmoothExcept(poles=lambda e, _: e.args),
)
