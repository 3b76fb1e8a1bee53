"""`np.linalg` on stacks of square matrices."""

import operator
from typing import Any, NamedTuple

import numpy as np

from scg.errors import GraphError
from scg.ir.decompose.elimination import identity
from scg.ir.expr import Array, Expr
from scg.ir.ops import linalg
from scg.ir.ops.elementwise import as_expr, as_operand, promote
from scg.ir.protocol import handles


class SlogdetResult(NamedTuple):
    """The result of `np.linalg.slogdet`, with NumPy's names for its fields."""

    sign: Expr
    logabsdet: Expr


def _require_square(a: Any) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise GraphError(f"This needs square matrices on the last two axes, not shape {a.shape}.")
    return a


def _check_system(a: Any, b: Any) -> None:
    if b.ndim < 2 or b.shape[-2] != _require_square(a).shape[-1]:
        raise GraphError(
            f"Shapes {a.shape} and {b.shape} do not fit in a linear system. For a stack of vectors, write "
            "`np.linalg.solve(a, b[..., None])[..., 0]`."
        )


def solve_lower(lower: Array, b: Array) -> Any:
    """Solve `lower @ x = b`, for shapes (..., n, n) and (..., n, k), on nodes and on plain arrays.

    Only the lower triangle is read. Its diagonal is taken to be positive, so there is no pole.
    """
    lower, b = as_operand(lower), as_operand(b)
    _check_system(lower, b)
    if isinstance(lower, Expr) or isinstance(b, Expr):
        lower, b = promote((lower, b), "f")
        return linalg.solve(lower, b, "lower")
    dtype = np.result_type(lower, b, 1.0)
    with np.errstate(all="ignore"):
        return linalg.substitute(np.asarray(lower, dtype), np.asarray(b, dtype), lower=True)


@handles(np.linalg.solve)
def _solve(a: Array, b: Array) -> Expr:
    a, b = promote((a, b), "f")
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    _check_system(a, b)
    if a.op is linalg.CHOLESKY:
        return linalg.solve(a, b, "lower")
    return linalg.solve(a, b, "upper" if a.mT.op is linalg.CHOLESKY else "all")


@handles(np.linalg.inv)
def _inv(a: Expr) -> Expr:
    a = as_expr(_require_square(a), "f")
    return _solve(a, identity(a))


@handles(np.linalg.cholesky)
def _cholesky(a: Expr, upper: bool = False) -> Expr:
    a = as_expr(_require_square(a), "f")
    return linalg.CHOLESKY.make(a.mT).mT if upper else linalg.CHOLESKY.make(a)


@handles(np.linalg.det)
def _det(a: Expr) -> Expr:
    return linalg.DET.make(as_expr(_require_square(a), "f"))


@handles(np.linalg.slogdet)
def _slogdet(a: Expr) -> SlogdetResult:
    a = as_expr(_require_square(a), "f")
    return SlogdetResult(linalg.DET_SIGN.make(a), linalg.LOG_DET.make(a))


@handles(np.linalg.matrix_power)
def _matrix_power(a: Expr, n: int) -> Expr:
    a, n = _require_square(a), operator.index(n)
    if n == 0:
        return np.full_like(a, np.eye(a.shape[-1]))
    result = a = _inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ a if bit == "1" else result @ result
    return result
