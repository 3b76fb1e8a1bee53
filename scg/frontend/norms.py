"""Norms of vectors and matrices, and the spectra that some of them need."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.frontend.operands import Axis, axes_of, check_option
from scg.frontend.reductions import drop_reduced_axes
from scg.ir.decompose.formulas import continuous
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import as_expr
from scg.ir.ops.spectra import SPECTRUM
from scg.ir.protocol import HANDLERS, handles


@continuous  # with kinks where two values meet
def _spectrum(a: Expr, symmetric: bool) -> Expr:
    """Return the eigenvalues of symmetric matrices, or else the singular values."""
    if a.ndim < 2 or (symmetric and a.shape[-1] != a.shape[-2]):
        raise GraphError(f"This needs {'square ' * symmetric}matrices on the last two axes, not shape {a.shape}.")
    return SPECTRUM.make(as_expr(a, "f"), attr=symmetric)


@handles(np.linalg.eigvalsh)
def _eigvalsh(a: Expr, UPLO: str = "L") -> Expr:
    check_option(UPLO.upper(), "UPLO", "L", "U")
    return _spectrum(a if UPLO.upper() == "L" else a.mT, True)


@continuous
def _root(total: Expr, order: float) -> Array:
    """Return the root of a norm's sum of powers. At the zero vector its derivative is zero, as that of `abs` is."""
    return np.sqrt(total) if order == 2 else total ** (1 / order)


def _of_vectors(x: Array, order: Any, axes: Sequence[int]) -> Expr:
    """Return a vector norm over some axes, which it keeps with size one."""
    if isinstance(order, str):
        raise ValueError(f"a vector has no norm of order {order!r}")
    if order in (np.inf, -np.inf):
        return (np.max if order > 0 else np.min)(np.abs(x), tuple(axes), keepdims=True)
    if order == 0:
        return (x != 0).sum(axes, x.dtype, keepdims=True)
    total = (x * x if order == 2 else np.abs(x) ** order).sum(axes, keepdims=True)
    return total if order == 1 else _root(total, order)


def _of_matrices(x: Array, order: Any, axes: Sequence[int]) -> Array:
    """Return a matrix norm over two axes, which it keeps with size one."""
    check_option(order, "ord", "fro", "f", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
    if order in ("fro", "f"):
        return _of_vectors(x, 2, axes)
    combine: Any = np.sum if order == "nuc" else np.max if order > 0 else np.min
    if order in ("nuc", 2, -2):
        return np.expand_dims(combine(_spectrum(np.moveaxis(x, axes, (-2, -1)), False), -1), tuple(axes))
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return combine(np.abs(x).sum(summed, keepdims=True), compared, keepdims=True)


@handles(np.linalg.vector_norm)
def _vector_norm(x: Expr, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Expr:
    axes = axes_of(x, axis)
    return drop_reduced_axes(_of_vectors(as_expr(x, "f"), ord, axes), axes, keepdims)


@handles(np.linalg.norm)
def _norm(x: Expr, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Expr:
    axes = axes_of(x, axis)
    if len(axes) == 1 or (axis is None and ord is None):
        return _vector_norm(x, axis, keepdims, 2 if ord is None else ord)
    if len(axes) != 2:
        raise GraphError(f"A norm takes one axis or two, not {len(axes)}. For more, use `np.linalg.vector_norm`.")
    return drop_reduced_axes(_of_matrices(as_expr(x, "f"), "fro" if ord is None else ord, axes), axes, keepdims)


HANDLERS[np.linalg.matrix_norm] = lambda x, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims)
HANDLERS[np.linalg.svdvals] = lambda x: _spectrum(x, False)
