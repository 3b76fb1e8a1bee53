"""Factorisations of small matrices as loops of elementwise work, which run across a whole stack at once."""

import functools

import numpy as np

from scg import limits
from scg.errors import GraphError
from scg.ir.decompose.iterate import at, iterate
from scg.ir.expr import FLOAT64, Array, Expr, constant
from scg.ir.ops.elementwise import cast, where
from scg.ir.ops.lookup import positions
from scg.ir.ops.shapes import broadcast, concatenate

UNROLLED = 8  # Up to so many rows, a triangular system is solved in one pass.


def check_square(a: Expr) -> None:
    """Raise if a few constants of one matrix's size would not fit in memory, before any is made."""
    n = a.shape[-1]
    if shortage := limits.shortage(3 * FLOAT64.itemsize * n * n):
        raise GraphError(f"The algebra on matrices of {n:,} rows in {a.context.describe(a)} {shortage}")


def identity(a: Expr) -> Expr:
    """Return the identity matrix of a's size and dtype."""
    check_square(a)
    return constant(np.eye(a.shape[-1]), a.dtype)


def cholesky(a: Expr) -> Expr:
    """Return the Cholesky factor by the outer-product algorithm. A matrix that is not positive definite gives NaN."""
    n = a.shape[-1]

    def remove_column(k: Expr, rest: Expr) -> tuple[Expr, Expr]:
        column = at(rest, -1, k)
        column = where(positions(n, -2) >= k, column * (1 / np.sqrt(at(column, -2, k))), 0.0)
        return rest - column * column.mT, column

    factor = iterate(a.context, n, -1, a, remove_column)[1]
    return where(np.isnan(factor[..., -1:, -1:]), np.nan, factor)  # a failure anywhere reaches the last entry


def substitute(a: Expr, b: Expr, lower: bool) -> Expr:
    """Solve a triangular system by forward or back substitution.

    The other triangle may hold anything: it spoils only rows that have been read already.
    """
    n = a.shape[-1]
    if n <= UNROLLED:
        found: dict[int, Expr] = {}
        for i in range(n) if lower else reversed(range(n)):
            row = a[..., i : i + 1, :]
            rest = functools.reduce(lambda rest, j: rest - row[..., j : j + 1] * found[j], found, b[..., i : i + 1, :])
            found[i] = rest / row[..., i : i + 1]
        return concatenate([found[i] for i in range(n)], b.ndim - 2)

    def remove_unknown(k: Expr, rest: Expr) -> tuple[Expr, Expr]:
        column = at(a, -1, k)
        unknown = at(rest, -2, k) / at(column, -2, k)
        return rest - column * unknown, unknown

    return iterate(b.context, n, -2, b, remove_unknown, reverse=not lower)[1]


def _gauss_jordan(a: Expr, b: Expr | None, for_zero: Array) -> tuple[Expr, Expr]:
    """Return the solution of a @ x = b, and a column of pivots whose product is the determinant.

    It uses partial pivoting, as LAPACK does. A pivot of zero is replaced by `for_zero`.
    """
    n = a.shape[-1]
    rows = positions(n, -2)

    def clear_column(k: Expr, system: Expr) -> tuple[Expr, Expr]:
        column = at(system, -1, k)
        size = where(rows >= k, np.abs(column), -1.0)
        best = rows == np.min(where(size == size.max(-2, keepdims=True), rows, n - 1), -2, keepdims=True)
        pivot, pivot_row = (where(best, x, 0.0).sum(-2, keepdims=True) for x in (column, system))
        pivot = where(pivot == 0, for_zero, pivot)
        pivot_row = where(pivot == 0, 0.0, pivot_row / pivot)
        cleared = where(best, at(system, -2, k), system) - where(best, at(column, -2, k), column) * pivot_row
        return where(rows == k, pivot_row, cleared), where(at(best, -2, k), pivot, -pivot)

    system = a if b is None else concatenate([broadcast(a, b.shape[:-1] + (n,)), b], b.ndim - 1)
    solved, pivots = iterate(system.context, n, -2, system, clear_column)
    return solved[..., n:], pivots


def solve(a: Expr, b: Expr) -> Expr:
    return _gauss_jordan(a, b, np.nan)[0]


def pivots(a: Expr) -> Expr:
    """Return the pivots on the last axis, signed so that their product is the determinant."""
    return _gauss_jordan(a, None, 0.0)[1][..., 0]


def cofactors(a: Expr) -> Expr:
    """Return det(a) · inv(a)ᵀ. A zero pivot is replaced by a rounding error, which the product does not amplify."""
    wide = cast(a, FLOAT64)
    largest = np.abs(wide).max((-2, -1), keepdims=True)
    nudge = np.finfo(FLOAT64).eps * where(largest == 0, 1.0, largest)
    inverse, found = _gauss_jordan(wide, broadcast(identity(wide), a.shape), nudge)
    return cast(found.prod(-2, keepdims=True) * inverse.mT, a.dtype)
