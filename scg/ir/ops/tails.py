"""The logarithms of cumulative distribution functions, which stay accurate where those underflow or round to 1."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from scg.ir.decompose.formulas import Formula, in_float64
from scg.ir.expr import Array
from scg.ir.interval import NONNEGATIVE, UNIT
from scg.ir.ops.elementwise import Elementwise, absorbing_mul, where
from scg.ir.ops.markers import Marker
from scg.ir.ops.special import (
    beta_density,
    gamma_density,
    log1mexp,
    log_beta_density,
    log_gamma_density,
    log_student_density,
    log_student_df_partial,
    shape_differences,
    shape_partial,
)
from scg.ir.smoothness import (
    SMOOTH,
    SMOOTH_IF_VALID,
    SmoothExcept,
)

# TAILS(p, log p, 1 − p, log(1 − p)) is the probability p. It offers the rewrites each of the others without rounding.
TAILS = Marker("tails", "cdf")

_FAR = 1e-250  # Below this, a tail is taken from its continued fraction, which then needs few terms.
_TERMS = 60
_LOG_HALF = -math.log(2)
_LOG_PROBABILITY = NONNEGATIVE.negated()
_ON_UNIT = SmoothExcept(domain=UNIT, has_shape_parameters=True)


def _log_fraction(first: Any, term: Callable[[int], tuple[Any, Any]]) -> Any:
    """Return log(first + a₁ / (b₁ + a₂ / (b₂ + ...))), where term(n) is (aₙ, bₙ)."""
    rest = 0.0
    for n in range(_TERMS, 0, -1):
        a, b = term(n)
        rest = a / (b + rest)
    return np.log(first + rest)


def _patched(result: Any, places: Any, function: Formula, args: Sequence[Any]) -> Any:
    """Return the result with the function's values in these places. It is too slow to evaluate everywhere."""
    result = np.array(result)
    if places.any():
        *args, places = np.broadcast_arrays(*args, places)
        result[places] = function(*(x[places] for x in args))
    return result


def _log_tail(own: Formula, other: Formula, far: Formula) -> Formula:
    """Return the logarithm of the tail `own`: from the `other` tail near 1, and from `far` where it underflows."""

    @in_float64
    def log(*args: Any) -> Any:
        tail = own(*args)
        result = _patched(np.log(tail), tail > 0.99, lambda *x: np.log1p(-other(*x)), args)
        return _patched(result, tail < _FAR, far, args)

    return log


def _log_gamma_density(a: Array, x: Array) -> Array:
    return log_gamma_density(a, x, np.log(x))


def _far_lower_gamma(a: Any, x: Any) -> Any:
    fraction = _log_fraction(a, lambda n: ((-(a + n // 2) if n % 2 else n // 2) * x, a + n))
    return _log_gamma_density(a + 1, x) + np.log(a) - fraction


def _far_upper_gamma(a: Any, x: Any) -> Any:
    fraction = _log_fraction(x + 1 - a, lambda n: (n * (a - n), x + 2 * n + 1 - a))
    return np.where(x == np.inf, -x, _log_gamma_density(a, x) + np.log(x) - fraction)


def _far_beta(a: Any, b: Any, x: Any, y: Any) -> Any:
    def term(n: int) -> tuple[Any, float]:
        m = n // 2
        return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / ((a + n - 1) * (a + n)), 1.0

    front = log_beta_density(a + 1, b + 1, x, y) + np.log(b / ((a + b) * (a + b + 1)))
    return np.where(x == 0, -np.inf, front - _log_fraction(1.0, term))


def _beta_tail(a: Any, b: Any, x: Any, y: Any) -> Any:
    return _patched(special.betainc(a, b, x), y < 0.01, special.betaincc, (b, a, y))


def _far_student(df: Any, t: Any) -> Any:
    """Return the log-CDF of Student's t far to the left. Where t² would overflow, the tail is a power of t."""
    power = log_student_density(df, t) + np.log(-t / df)
    by_beta = _LOG_HALF + _far_beta(0.5 * df, 0.5, df / (df + t * t), t * t / (df + t * t))
    return np.where(t == -np.inf, t, np.where(t < -1e100, power, by_beta))


def _in_shape(k: int, own: Formula, other: Formula) -> Formula:
    """Return the partial derivative of a log-tail in its shape parameter k, by differences of the smaller tail."""

    @in_float64
    def partial(y: Array, *args: Array) -> Array:
        is_smaller = y < _LOG_HALF
        change = shape_differences(lambda *x: where(is_smaller, own(*x), other(*x)), args, k)
        return where(is_smaller | (args[k] == 0), change, absorbing_mul(-np.exp(other(*args) - y), change))

    return partial


def _gamma_tail(tail: np.ufunc, other: np.ufunc, far: Formula, sign: int, in_shape: Formula) -> Elementwise:
    @in_float64
    def hazard(y: Array, a: Array, x: Array) -> Array:
        return sign * gamma_density(a, x, y)

    value = _log_tail(tail, other, far)
    smoothness = SmoothExcept(domain=NONNEGATIVE, has_shape_parameters=True)
    return Elementwise(f"log_{tail.__name__}", value, [in_shape, hazard], _LOG_PROBABILITY, smoothness=smoothness)


def _in_nearer_end(sign: int, is_log: bool) -> Formula:
    """Return the partial derivative of a beta tail in x (sign 1) or in y = 1 − x (sign −1).

    The two are one variable, so the whole derivative goes to the smaller, which has more digits.
    """

    @in_float64
    def partial(result: Array, a: Array, b: Array, x: Array, y: Array) -> Array:
        return where(x <= y if sign > 0 else x > y, sign * beta_density(a, b, x, y, result if is_log else 0.0), 0.0)

    return partial


def _swapped(tail: Formula) -> Formula:
    return lambda a, b, x, y: tail(b, a, y, x)


def _beta_in_shape(k: int) -> Formula:
    return in_float64(lambda _, *args: shape_partial(beta_tail, _swapped(beta_tail), args, k))


def _log_beta_in_shape(k: int) -> Formula:
    return _in_shape(k, lambda *args: log_betainc(*args), _swapped(lambda *args: log_betainc(*args)))


@in_float64
def _student_in_df(y: Array, df: Array, t: Array) -> Array:
    smaller = where(t < 0, t, -t)
    partial = log_student_df_partial(log_stdtr, df, smaller)
    return where(t < 0, partial, absorbing_mul(-np.exp(log_stdtr(df, smaller) - y), partial))


def _log_rise(u: Array) -> Array:
    return where(u < -40, u, log1mexp(-np.exp(u)))


def _log_rise_partial(y: Array, u: Array) -> Array:
    return where(u > 7, 0.0, np.exp(u - y - np.exp(u)))


# fmt: off
log_gammainc: Elementwise = _gamma_tail(special.gammainc, special.gammaincc, _far_lower_gamma, 1,
                                        _in_shape(0, lambda *x: log_gammainc(*x), lambda *x: log_gammaincc(*x)))
log_gammaincc: Elementwise = _gamma_tail(special.gammaincc, special.gammainc, _far_upper_gamma, -1,
                                         _in_shape(0, lambda *x: log_gammaincc(*x), log_gammainc))
# These two are of (a, b, x, 1 − x). The other tail is that of (b, a, 1 − x, x).
beta_tail: Elementwise = Elementwise(
    "beta_tail", in_float64(_beta_tail),
    [_beta_in_shape(0), _beta_in_shape(1), _in_nearer_end(1, False), _in_nearer_end(-1, False)],
    UNIT, label="betainc", smoothness=_ON_UNIT)
log_betainc: Elementwise = Elementwise(
    "log_betainc",
    _log_tail(_beta_tail, _swapped(_beta_tail), _far_beta),
    [_log_beta_in_shape(0), _log_beta_in_shape(1), _in_nearer_end(1, True), _in_nearer_end(-1, True)],
    _LOG_PROBABILITY, smoothness=_ON_UNIT)
log_stdtr: Elementwise = Elementwise(
    "log_stdtr", _log_tail(special.stdtr, lambda df, t: special.stdtr(df, -t), _far_student),
    [_student_in_df, in_float64(lambda y, df, t: np.exp(log_student_density(df, t) - y))], _LOG_PROBABILITY,
    smoothness=SMOOTH_IF_VALID)
# log(1 − exp(−exp(u))): the probability of an event at the rate exp(u).
log_rise = Elementwise("log_rise", _log_rise, [_log_rise_partial], _LOG_PROBABILITY, smoothness=SMOOTH, lower=_log_rise)
# fmt: on
