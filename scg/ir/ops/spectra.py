"""The singular values or eigenvalues of stacks of matrices, from LAPACK."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.ir.expr import Expr, Primitive, Type
from scg.ir.interval import NONNEGATIVE, REAL, Interval
from scg.ir.smoothness import (
    DISCONTINUOUS,
    SmoothExcept,
    anywhere,
)


def _finite(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the stack with zeros for the matrices on which LAPACK would raise, and a mask of the others."""
    kept = np.isfinite(a).all((-2, -1), keepdims=True)
    return np.where(kept, a, 0), kept


class _Spectrum(Primitive):
    """The singular values; or, if attr is true, the eigenvalues of the symmetric matrix in the lower triangle."""

    ignores_leading_axes = True
    smoothness = SmoothExcept(kinks=anywhere)  # where two values meet
    calls_lapack = True

    def label(self, e: Expr) -> str:
        return "eigvalsh" if e.attr else "svdvals"

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return (*args[0].shape[:-2], min(args[0].shape[-2:])), args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        a, kept = _finite(np.tril(values[0]) if e.attr else values[0])
        return np.where(kept[..., 0], np.linalg.eigvalsh(a) if e.attr else np.linalg.svdvals(a), np.nan)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return _SPECTRUM_VJP.make(e.args[0], g, attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.ndim - 1)}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return REAL if e.attr else NONNEGATIVE


class _SpectrumVjp(Primitive):
    """The VJP of `SPECTRUM`: the matrix, rebuilt with the cotangents in place of its spectrum."""

    ignores_leading_axes = True
    smoothness = DISCONTINUOUS
    calls_lapack = True

    def evaluate(self, e: Expr, *values: Any) -> Any:
        (a, kept), g = _finite(np.tril(values[0]) if e.attr else values[0]), values[1][..., None, :]
        if e.attr:
            vectors = np.linalg.eigh(a)[1]
            result = (vectors * g) @ vectors.mT * (2 * np.tri(a.shape[-1]) - np.eye(a.shape[-1])).astype(a.dtype)
        else:
            left, _, right = np.linalg.svd(a, full_matrices=False)
            result = (left * g) @ right
        return np.where(kept | ~g.any(-1, keepdims=True), result, np.nan)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        raise GraphError(
            "Singular values and eigenvalues have no second derivative here. Use the Frobenius norm, `trace` or "
            "`slogdet`.",
            e.site,
        )


SPECTRUM, _SPECTRUM_VJP = _Spectrum("spectrum"), _SpectrumVjp("spectrum_vjp", "spectrum")
