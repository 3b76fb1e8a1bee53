"""Elementary functions, as arithmetic that vectorises. LLVM brings none, and calling libm per lane is slow.

They are written in NumPy and traced. Each is within 4 ulp, with NumPy's answers for NaN, ±∞, 0, subnormals and
overflow. The polynomials are Taylor series, economised to the rounding error. `LIBM_FALLBACKS` says where a formula
leaves its arguments to the C library.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from scg.ir.decompose.machine import fma, fma_polynomial
from scg.ir.expr import FLOAT64, Array, Expr
from scg.ir.ops.elementwise import Elementwise, where


def _instruction(name: str) -> Elementwise:
    """Return a primitive that only native code can evaluate."""

    def native_only(*_: Array) -> Array:
        raise NotImplementedError(name)

    return Elementwise(name, native_only, least="i")


two_to = _instruction("two_to")  # 2ⁿ, for a whole n in the range of normal exponents
exponent, mantissa = _instruction("exponent"), _instruction("mantissa")  # of a positive normal number
copysign = _instruction("copysign")
remainder = _instruction("remainder")  # C's: it has the sign of the dividend
quotient = _instruction("quotient")  # of integers, towards zero

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")


def _by_dtype(x: Expr, double: Array, single: Array) -> Array:
    return double if x.dtype == FLOAT64 else single


def _series(x: Expr, coefficient: Callable[[int], float], low: float, high: float, terms: tuple[int, int]) -> Expr:
    """Return Σ coefficient(k) · xᵏ for x between low and high, in so many `terms` for float64 and for float32.

    Each later term is traded for the Chebyshev polynomial that it leads, which is least over that range.
    """
    kept = _by_dtype(x, *terms)
    series, shifted = np.array([coefficient(k) for k in range(2 * kept + 2)]), np.array([low + high, -2]) / (low - high)
    chebyshev = [np.ones(1), shifted]
    while len(chebyshev) < len(series):
        chebyshev.append(2 * np.convolve(shifted, chebyshev[-1]) - np.pad(chebyshev[-2], (0, 2)))
    for last in chebyshev[: kept - 1 : -1]:
        series = (series - series[-1] / last[-1] * last)[:-1]
    return fma_polynomial(x, series.tolist())


def _split(value: Fraction, x: Expr, parts: int) -> list[float]:
    """Return `parts` numbers of x's dtype, whose sum is the value to several times that precision."""
    pieces: list[float] = []
    for _ in range(parts):
        pieces.append(float(x.dtype.type(float(value - sum(map(Fraction, pieces))))))
    return pieces


def _reduce(x: Array, unit: Fraction, parts: int) -> tuple[Expr, Expr]:
    """Return n and r with x = n · unit + r, for the nearest whole n (Cody-Waite range reduction)."""
    n = np.rint(x * float(1 / unit))
    for piece in _split(unit, x, parts):
        x = fma(n, -piece, x)
    return n, x


def _capped(x: Expr) -> Array:
    """Limit x to just past where exp(x) overflows."""
    return np.minimum(_by_dtype(x, 710.0, 89.0), x)


def _exp_parts(x: Array, lowest: float) -> tuple[Expr, Expr]:
    """Return n and q with exp(x) = 2ⁿ (1 + q). x is raised to `lowest`, where the caller's result no longer changes."""
    n, r = _reduce(np.maximum(lowest, x), _LN2, 2)
    return n, fma(r * r, _series(r, lambda k: 1 / math.factorial(k + 2), -0.347, 0.347, (10, 5)), r)


def exp(x: Expr) -> Expr:
    n, q = _exp_parts(_capped(x), _by_dtype(x, -746.0, -104.0))
    half = np.floor(0.5 * n)  # in two steps, to reach subnormals and the largest numbers
    return fma(q, two_to(half), two_to(half)) * two_to(n - half)


def exp_of_negative(x: Expr) -> Expr:
    """Return exp(x) for x ≤ 0, as in softplus. It needs no care for overflow."""
    n, q = _exp_parts(x, _by_dtype(x, -746.0, -104.0))
    scale = two_to(n + 64)
    return fma(q, scale, scale) * 2.0**-64


def expm1(x: Array) -> Expr:
    n, q = _exp_parts(_capped(x), -60.0)
    half = two_to(n - 1)
    return where(n == 0, q, 2 * fma(half, q, half - 0.5))


def tanh(x: Expr) -> Expr:
    n, q = _exp_parts(-2 * np.abs(x), -60.0)
    t = fma(two_to(n), q, two_to(n) - 1)
    return copysign(t / (t + 2), x)


def sinh(x: Expr) -> Expr:
    t = expm1(np.abs(x))
    return copysign(0.5 * (t + t / (t + 1)), x)


def cosh(x: Array) -> Expr:
    t = exp(np.abs(x))
    return fma(t, 0.5, 0.5 / t)


def _artanh_series(s: Expr) -> Expr:
    """Return 2 artanh(s) / s − 2, for a small s."""
    return s * s * _series(s * s, lambda k: 2 / (2 * k + 3), 0, 0.0295, (7, 3))


def _log_near_one(f: Expr, n: Expr, tail: Array = 0.0) -> Expr:
    """Return n · ln 2 + log(1 + f) + tail, for 1 + f between 1/√2 and √2, by the series of 2 artanh(s)."""
    s = f / (2 + f)
    high, low = _split(_LN2, f, 2)
    return fma(n, high, f + fma(s, _artanh_series(s) - f, fma(n, low, tail)))  # as 2s = f − sf


def _near_one(x: Expr) -> tuple[Expr, Expr]:
    """Return f and n with x = 2ⁿ (1 + f) and 1 + f between 1/√2 and √2, for a positive normal number."""
    m = mantissa(x)
    large = m > math.sqrt(2)
    return where(large, 0.5 * m, m) - 1, exponent(x) + where(large, 1.0, 0.0)


def log_of_normal(x: Expr) -> Expr:
    """Return log(x) for a positive x that is finite and not subnormal."""
    return _log_near_one(*_near_one(x))


def log(x: Expr, tail: Array = 0.0) -> Expr:
    """Return log(x) + tail, where the tail is a small correction."""
    tiny = x < float(np.finfo(x.dtype).tiny)
    f, n = _near_one(where(tiny, x * 2.0**60, x))
    result = _log_near_one(f, n - where(tiny, 60.0, 0.0), tail)
    return where((x > 0) & (x < np.inf), result, where(x == 0, -np.inf, where(x < 0, np.nan, x)))


def log1p(x: Expr) -> Expr:
    u = 1 + x
    return log(u, (x - (u - 1)) / u)  # the tail restores what the sum rounded away


def log1p_of_fraction(x: Expr) -> Expr:
    """Return log(1 + x) for x in [0, 1], as in softplus."""
    large = x > math.sqrt(2) - 1
    return _log_near_one(where(large, fma(x, 0.5, -0.5), x), where(large, 1.0, 0.0))


def power(x: Expr, p: Expr) -> Expr:
    """Return exp(p · log x). The product magnifies the logarithm's error, so that is found as a sum of two numbers."""
    f, n = _near_one(x)
    s = f / (2 + f)
    s_error = fma(-s, f, f - 2 * s) * (0.5 - 0.5 * s)
    coarse = round(_LN2 * 2 ** _by_dtype(x, 40, 15)) / 2 ** _by_dtype(x, 40, 15)  # so that n times it is exact
    head = n * coarse + 2 * s
    rest = (n * coarse - head) + 2 * s + fma(s, _artanh_series(s), fma(n, float(_LN2 - Fraction(coarse)), 2 * s_error))
    high = head + rest
    return exp(p * high) * (1 + fma(p, rest - (high - head), fma(p, high, -(p * high))))


def arctanh(x: Array) -> Expr:
    return copysign(0.5 * log1p(2 * np.abs(x) / (1 - np.abs(x))), x)


def arcsinh(x: Array) -> Expr:
    return copysign(log1p(np.abs(x) + x * x / (1 + np.sqrt(1 + x * x))), x)


def hypot(x: Expr, y: Expr) -> Array:
    return np.sqrt(fma(x, x, y * y))


def _angle(y: Array, x: Array) -> Expr:
    """Return arctan2(y, x) in the first quadrant, by a series from the nearest multiple of π/4."""
    steep, flat = y > (math.sqrt(2) + 1) * x, y < (math.sqrt(2) - 1) * x
    r = where(flat, y, where(steep, -x, y - x)) / where(flat, x, where(steep, y, y + x))
    eighths, (high, low) = where(flat, 0.0, where(steep, 2.0, 1.0)), _split(_HALF_PI / 2, r, 2)
    series = _series(r * r, lambda k: (-1) ** (k + 1) / (2 * k + 3), 0, 0.1716, (11, 5))
    return fma(eighths, high, r + fma(r * r * r, series, eighths * low))


def arctan(x: Expr) -> Expr:
    return copysign(_angle(np.abs(x), 1.0), x)


def arctan2(y: Expr, x: Expr) -> Expr:
    angle = _angle(np.abs(y), np.abs(x))
    return copysign(where(x < 0, math.pi - angle, angle), y)


def arcsin(x: Expr) -> Expr:
    return copysign(_angle(np.abs(x), np.sqrt(fma(-x, x, 1.0))), x)


def arccos(x: Expr) -> Expr:
    return arctan2(np.sqrt(fma(-x, x, 1.0)), x)


def _sine_and_cosine(r: Expr) -> tuple[Expr, Expr]:
    """Return the sine and the cosine of an angle within ±π/4."""

    def series(first: int, terms: tuple[int, int]) -> Expr:
        return _series(r * r, lambda k: (-1) ** (k + 1) / math.factorial(2 * k + first), 0, 0.62, terms)

    return fma(r * r * r, series(3, (6, 3)), r), fma(r * r, series(2, (7, 4)), 1)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """Return sin(x + quarter_turns · π/2), for 0 or 1 quarter turns."""
    n, r = _reduce(x, _HALF_PI, 3)
    sine, cosine = _sine_and_cosine(r)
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


def _is_far(x: Expr, double: float, single: float) -> Array:
    return np.abs(x) > _by_dtype(x, double, single)


def _is_extreme(x: Expr, y: Expr) -> Array:
    """Return where x² + y² may overflow or vanish."""
    size, limit = np.abs(x) + np.abs(y), _by_dtype(x, 1e100, 1e10)
    return ~((size < limit) & (size > 1 / limit))


def _is_special_power(x: Expr, p: Expr) -> Array:
    """Return where `power` does not hold, and where p is whole or half: users expect those exact if they can be."""
    return ~((x >= float(np.finfo(x.dtype).tiny)) & (x < np.inf) & (np.abs(p) < 64)) | (np.rint(2 * p) == 2 * p)


_LARGE_ANGLE, _LARGE_EXPONENT = partial(_is_far, double=1e9, single=1e4), partial(_is_far, double=700, single=80)
LIBM_FALLBACKS: dict[Any, Callable[..., Array]] = {
    sin: _LARGE_ANGLE,
    cos: _LARGE_ANGLE,
    tan: _LARGE_ANGLE,
    sinh: _LARGE_EXPONENT,
    cosh: _LARGE_EXPONENT,
    arcsinh: _LARGE_EXPONENT,
    hypot: _is_extreme,
    arctan2: _is_extreme,
    power: _is_special_power,
}


def _division(x: Expr, y: Expr) -> tuple[Expr, Expr, Expr]:
    """Return a divisor that cannot trap, C's remainder, and whether Python's differs from that by a divisor."""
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
