"""Primitives that only the back ends' own formulas use, and that each compiling back end implements directly."""

from collections.abc import Sequence

from scipy import special

from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import Elementwise

fma = Elementwise("fma", lambda a, b, c: a * b + c, least="i")  # native code rounds it only once
lgamma = Elementwise("lgamma", lambda x: special.gammaln(x), least="i")  # the C library's, or XLA's


def fma_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial, given from its constant term, with fused multiply-adds.

    A long one takes its even and odd powers apart, which halves the chain of dependent operations.
    """

    def horner(y: Expr, cs: Sequence[float]) -> Array:
        total: Array = cs[-1]
        for c in cs[-2::-1]:
            total = fma(total, y, c)
        return total

    if len(coefficients) < 6:
        return horner(x, coefficients)
    return fma(horner(x * x, coefficients[1::2]), x, horner(x * x, coefficients[0::2]))
