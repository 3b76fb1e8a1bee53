"""Elementary functions, as arithmetic that vectorises. LLVM brings none, and calling libm per lane is slow.

They are written in NumPy and traced. Each is within 4 ulp, with NumPy's answers for NaN, ±∞, 0, subnormals
and overflow. The polynomials are Taylor series, cut where the next term is below the rounding error.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from scg.ir.elementwise import Elementwise, where
from scg.ir.expr import FLOAT64, Array, Expr


def _instruction(name: str) -> Elementwise:
    def native_only(*_: Array) -> Array:
        raise NotImplementedError(name)

    return Elementwise(name, native_only, least="i")


fma = _instruction("fma")  # a · b + c, rounded once
two_to = _instruction("two_to")  # for a whole number in the range of normal exponents
exponent, mantissa = _instruction("exponent"), _instruction("mantissa")  # of a positive normal number
remainder = _instruction("remainder")  # C's: it has the sign of the dividend
quotient = _instruction("quotient")  # of integers, towards zero
lgamma = _instruction("lgamma")  # the C library's

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")


def largest_angle(dtype: np.dtype) -> float:
    """Up to which `sin`, `cos` and `tan` here are accurate. Beyond it the C library takes over."""
    return 1e9 if dtype == FLOAT64 else 1e4


def _by_dtype(x: Expr, double: Array, single: Array) -> Array:
    return double if x.dtype == FLOAT64 else single


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Even and odd powers apart, which halves the chain of dependent operations."""

    def horner(y: Expr, cs: Sequence[float]) -> Array:
        total: Array = cs[-1]
        for c in cs[-2::-1]:
            total = fma(total, y, c)
        return total

    if len(coefficients) < 6:
        return horner(x, coefficients)
    return fma(horner(x * x, coefficients[1::2]), x, horner(x * x, coefficients[0::2]))


def _split(value: Fraction, x: Expr, parts: int) -> list[float]:
    """Numbers of x's dtype whose sum is the value to several times the precision."""
    pieces: list[float] = []
    for _ in range(parts):
        pieces.append(float(x.dtype.type(float(value - sum(map(Fraction, pieces))))))
    return pieces


def _reduce(x: Array, unit: Fraction, parts: int) -> tuple[Expr, Expr]:
    """n and r with x = n · unit + r, for the nearest whole n."""
    n = np.rint(x * float(1 / unit))
    for piece in _split(unit, x, parts):
        x = fma(n, -piece, x)
    return n, x


def _exp_parts(x: Expr, lowest: float) -> tuple[Expr, Expr]:
    """n and q with exp(x) = 2ⁿ (1 + q). Past the limits, the result has already overflowed or vanished."""
    n, r = _reduce(np.minimum(_by_dtype(x, 710.0, 89.0), np.maximum(lowest, x)), _LN2, 2)
    return n, fma(r * r, polynomial(r, [1 / math.factorial(k) for k in range(2, _by_dtype(x, 14, 8))]), r)


def exp(x: Expr) -> Expr:
    n, q = _exp_parts(x, _by_dtype(x, -746.0, -104.0))
    half = np.floor(0.5 * n)  # in two steps, to reach subnormals and the largest numbers
    return fma(q, two_to(half), two_to(half)) * two_to(n - half)


def expm1(x: Array) -> Expr:
    n, q = _exp_parts(x, -60.0)
    half = two_to(n - 1)
    return where(n == 0, q, 2 * fma(half, q, half - 0.5))


def tanh(x: Expr) -> Expr:
    t = expm1(-2 * np.abs(x))
    return where(x < 0, t, -t) / (t + 2)


def _log_near_one(f: Expr, power: Expr, tail: Array = 0.0) -> Expr:
    """power · ln 2 + log(1 + f) + tail, for 1 + f between 1/√2 and √2, by the series of 2 artanh(s)."""
    s = f / (2 + f)
    series = s * s * polynomial(s * s, [2 / (2 * k + 1) for k in range(1, _by_dtype(f, 11, 5))])
    high, low = _split(_LN2, f, 2)
    return fma(power, high, f + fma(s, series - f, fma(power, low, tail)))  # as 2s = f − sf


def log(x: Expr, tail: Array = 0.0) -> Expr:
    tiny = x < float(np.finfo(x.dtype).tiny)
    normal = where(tiny, x * 2.0**60, x)
    m = mantissa(normal)
    large = m > math.sqrt(2)
    power = exponent(normal) + where(large, 1.0, 0.0) - where(tiny, 60.0, 0.0)
    result = _log_near_one(where(large, 0.5 * m, m) - 1, power, tail)
    return where((x > 0) & (x < np.inf), result, where(x == 0, -np.inf, where(x < 0, np.nan, x)))


def log1p(x: Expr) -> Expr:
    u = 1 + x
    return log(u, (x - (u - 1)) / u)  # the tail restores what the sum rounded away


def log1p_of_fraction(x: Expr) -> Expr:
    """For x in [0, 1], as in softplus."""
    large = x > math.sqrt(2) - 1
    return _log_near_one(where(large, fma(x, 0.5, -0.5), x), where(large, 1.0, 0.0))


def _sine(x: Expr, quarter_turns: int) -> Expr:
    n, r = _reduce(x, _HALF_PI, 3)
    terms = range(1, _by_dtype(x, 9, 5))
    sine = fma(r * r * r, polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]), r)
    cosine = fma(r * r, polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in (*terms, terms.stop)]), 1)
    quadrant = fma(np.floor(0.25 * n), -4.0, n)
    odd = np.abs(quadrant - 2) == 1
    if quarter_turns:
        value, negative = where(odd, sine, cosine), np.abs(quadrant - 1.5) < 1
    else:
        value, negative = where(odd, cosine, sine), quadrant > 1.5
    return where(negative, -value, value)


def sin(x: Expr) -> Expr:
    return _sine(x, 0)


def cos(x: Expr) -> Expr:
    return _sine(x, 1)


def tan(x: Expr) -> Array:
    return sin(x) / cos(x)


def _division(x: Expr, y: Expr) -> tuple[Expr, Expr, Expr]:
    """A divisor that cannot trap, C's remainder, and whether Python's differs from that by a divisor."""
    safe = y if x.is_float else where((y == 0) | (y == -1), 1, y)
    rest = remainder(x, safe)
    return safe, rest, (rest != 0) & ((rest < 0) ^ (y < 0))


def mod(x: Expr, y: Expr) -> Expr:
    _, rest, differs = _division(x, y)
    return where(differs, rest + y, rest)


def floor_divide(x: Expr, y: Expr) -> Expr:
    safe, rest, differs = _division(x, y)
    if x.is_float:
        return where(y == 0, x / y, np.rint((x - rest) / y) - differs)
    return where(y == 0, 0, where(y == -1, -x, quotient(x, safe) - differs))
