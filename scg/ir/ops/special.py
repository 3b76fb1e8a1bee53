"""Special functions as primitives. Their values are SciPy's, and a `_partial` is a partial derivative."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from scg.ir.decompose.formulas import Formula, differences, in_float64, polynomial, smooth
from scg.ir.expr import Array
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.ops.elementwise import Elementwise, absorbing_mul, increasing, where
from scg.ir.ops.routines import only_where
from scg.ir.protocol import HANDLERS
from scg.ir.smoothness import (
    SMOOTH,
    SMOOTH_IF_VALID,
    SmoothExcept,
    at_origin,
    at_zero,
)

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_ERF_SLOPE = 2 / math.sqrt(math.pi)

# B₂, B₄, ...: from this argument on, the asymptotic series that they give are exact to rounding.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
ASYMPTOTIC_FROM = 10.5


def stirling_remainder(x: Array, terms: int | None = None) -> Array:
    """Return log Γ(x) − (x − ½) log x + x − log √(2π), by the asymptotic series for a large x."""
    r = 1 / x
    return r * polynomial(r * r, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI[:terms], 1)])


def digamma_remainder(x: Array, terms: int | None = None) -> Array:
    """Return log x − ψ(x), by the asymptotic series for a large x."""
    r = 1 / x
    return r * (0.5 + r * polynomial(r * r, [b / (2 * k) for k, b in enumerate(BERNOULLI[:terms], 1)]))


@smooth
def log_minus_digamma(x: Array) -> Array:
    """Return log x − ψ(x), without the cancellation at a large x."""
    return where(x < ASYMPTOTIC_FROM, np.log(x) - digamma(x), digamma_remainder(x))


def _log1mexp(x: Array) -> Array:
    return where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def _log_ratio(a: Array, x: Array, log_x: Array) -> Array:
    return where(x > 0.5 * a, np.log1p((x - a) / a), log_x - np.log(a))


def _gamma_density_near_mode(a: Array, x: Array, log_x: Array) -> Array:
    """Return the gamma log-density by Stirling's series, arranged so that no large terms cancel (Loader 2000)."""
    return (a - 1) * _log_ratio(a, x, log_x) - (x - a) - (0.5 * np.log(a) + LOG_SQRT_2PI + stirling_remainder(a))


@in_float64
def _log_gamma_density(a: Array, x: Array, log_x: Array) -> Array:
    plain = absorbing_mul(a - 1, log_x) - x - gammaln(a)
    return where(x == np.inf, -np.inf, only_where(a > 100, _gamma_density_near_mode, plain, a, x, log_x))


def _shape_score_near_mode(a: Array, x: Array, log_x: Array) -> Array:
    return _log_ratio(a, x, log_x) + digamma_remainder(a)


@in_float64
def _shape_score(a: Array, x: Array, log_x: Array) -> Array:
    """Return log x − ψ(a), the derivative of the gamma log-density in its shape a."""
    return only_where(a > 1e4, _shape_score_near_mode, log_x - digamma(a), a, x, log_x)


def _digamma_rise_far_out(x: Array, step: Array) -> Array:
    return np.log1p(step / x) + step / x / (x + step) * (0.5 + (1 / x + 1 / (x + step)) / 12)


@in_float64
def _digamma_rise(x: Array, step: Array) -> Array:
    plain = where(step == 0, 0.0, digamma(x + step) - digamma(x))
    return only_where((x > 1e4) & (step > -0.5 * x), _digamma_rise_far_out, plain, x, step)


@in_float64
def _trigamma_rise(_: Array, x: Array, step: Array) -> Array:
    """Return ψ′(x + step) − ψ′(x), also where the step is far smaller than x."""
    r, s = 1 / x, 1 / (x + step)
    far_out = -step * r * s * (1 + 0.5 * (r + s) + (r * r + r * s + s * s) / 6)
    return where((x > 1e4) & (step > -0.5 * x), far_out, where(step == 0, 0.0, trigamma(x + step) - trigamma(x)))


def _hazard_partial(y: Array, x: Array) -> Array:
    """Return the derivative of y = φ(x) / Φ(x). Far to the left it uses a series, as x + y would cancel."""
    r = 1 / (x * x)
    return where(x < -100, polynomial(r, [-1, 1, -6, 50, -518]), absorbing_mul(-y, x + y))


def _normal_hazard(x: Array) -> Array:
    """Return φ(x) / Φ(x), the derivative of log Φ."""
    return math.sqrt(2 / math.pi) / erfcx(x * -math.sqrt(0.5))


def _log1p_square(z: Array) -> Array:
    small = np.abs(z) < 1e17
    log = np.log1p(where(small, z * z, np.abs(z)))
    return where(small, log, 2 * log)


def _log1p_square_partial(z: Array) -> Array:
    small = np.abs(z) < 1e17
    return 2 * where(small, z, 1) / where(small, 1 + z * z, z)


def _erfcx_partial(y: Array, x: Array) -> Array:
    r = 0.5 / (x * x)
    return where(x > 100, _ERF_SLOPE * r * polynomial(r, [-1, 3, -15, 105]), 2 * x * y - _ERF_SLOPE)


def _exprel_partial(y: Array, x: Array) -> Array:
    series = polynomial(x, [k / math.factorial(k + 1) for k in range(1, 13)])
    return where(np.abs(x) < 0.25, series, (np.exp(x) - y) / x)


def _over(y: Array, x: Array, scale: Array = 1.0) -> Array:
    """Return y / x for y = I₁(x) · scale, by a series near 0."""
    return where(np.abs(x) < 0.01, polynomial(x * x, [1 / 2, 1 / 16, 1 / 384, 1 / 18432]) * scale, y / x)


def _positive_if_so(*ranges: Interval) -> Interval:
    return POSITIVE if all(x.within(POSITIVE) for x in ranges) else REAL


def _scipy(ufunc: np.ufunc, partials: Sequence[Any], interval: Any = REAL, name: str = "", **rules: Any) -> Elementwise:
    """Return the primitive for one of SciPy's ufuncs, computed in float64, and make the ufunc work on nodes."""
    op = Elementwise(name or ufunc.__name__, in_float64(ufunc), partials, interval, label=ufunc.__name__, **rules)
    HANDLERS[ufunc] = op
    return op


def shape_differences(log_tail: Formula, args: Sequence[Array], k: int) -> Array:
    """Differentiate a tail in its shape parameter k numerically, as there is no closed form.

    The step moves the distribution by a small part of its width, which gives about 10 digits however far out. The
    arguments start with one or two shape parameters.
    """
    shapes = args[: min(len(args) - 1, 2)]
    return differences(log_tail, args, k, 2e-3 * args[k] * np.sqrt(sum(1 / (1 + a) for a in shapes) / len(shapes)))


def shape_partial(lower: Formula, upper: Formula, args: Sequence[Array], k: int) -> Array:
    """Return the derivative of the lower tail in its shape parameter k.

    It differences the logarithm of the smaller tail, or that tail itself where it underflows.
    """
    is_lower = lower(*args) < 0.5

    def tail(*x: Array) -> Array:
        return where(is_lower, lower(*x), upper(*x))

    change = tail(*args) * shape_differences(lambda *x: np.log(tail(*x)), args, k)
    change = where(tail(*args) < 1e-300, shape_differences(tail, args, k), change)
    return where(is_lower, change, -change)


def _tails(ufuncs: Sequence[np.ufunc], density: Formula, support: Interval) -> list[Elementwise]:
    """Return the primitives for a CDF, its complement, and their two inverses. The last argument is the variable."""

    def in_shape(k: int, *args: Array) -> Array:
        return shape_partial(lower, upper, args, k)

    def partial(k: int, sign: int, inverse: bool) -> Formula:
        @in_float64
        def of_tail(y: Array, *args: Array) -> Array:
            return sign * (density(*args) if k == last else in_shape(k, *args))

        @in_float64
        def of_inverse(y: Array, *args: Array) -> Array:
            at = (*args[:-1], y)
            return sign / density(*at) if k == last else absorbing_mul(-in_shape(k, *at), 1 / density(*at))

        return of_inverse if inverse else of_tail

    last = ufuncs[0].nin - 1
    kinds = [(1, False), (-1, False), (1, True), (-1, True)]
    ops = []
    for ufunc, (sign, inverse) in zip(ufuncs, kinds):
        domain, image = (UNIT, support) if inverse else (support, UNIT)
        partials = [partial(k, sign, inverse) for k in range(last + 1)]
        ops.append(_scipy(ufunc, partials, image, smoothness=SmoothExcept(domain=domain, has_shape_parameters=True)))
    lower, upper = ops[:2]
    return ops


def gamma_density(a: Array, x: Array, log_divisor: Array = 0.0) -> Array:
    """Return the gamma density over exp(log_divisor). At 0 it is written as a power, to keep its derivatives."""
    at_zero = x ** (a - 1) * np.exp(-x - gammaln(a) - log_divisor)
    return where(x == 0, at_zero, np.exp(log_gamma_density(a, x, np.log(x)) - log_divisor))


def log_beta_density(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Return the beta log-density at x = 1 − y, as that of two gammas given their sum, so no large terms cancel."""
    n = a + b
    first, second, total = (log_gamma_density(c, z, np.log(z)) for c, z in ((a, n * x), (b, n * y), (n, n)))
    return first + second - total + np.log(n)


def beta_density(a: Array, b: Array, x: Array, y: Array, log_divisor: Array = 0.0) -> Array:
    """Return the beta density at x = 1 − y, over exp(log_divisor)."""
    at_end = x ** (a - 1) * y ** (b - 1) * np.exp(gammaln(a + b) - gammaln(a) - gammaln(b) - log_divisor)
    return where((x == 0) | (y == 0), at_end, np.exp(log_beta_density(a, b, x, y) - log_divisor))


_LARGE_DF = 200.0  # From here on, the gamma functions would cancel, and the series in 1 / df is exact to rounding.
_PEAK_SERIES = np.polynomial.Polynomial([-LOG_SQRT_2PI, -1 / 4, 0, 1 / 24, 0, -1 / 20, 0, 17 / 112])


def _peak_series(df: Array, order: int) -> Array:
    """Return the series for Student's log-density at 0, differentiated `order` times in 1 / df."""
    return polynomial(1 / df, _PEAK_SERIES.deriv(order).coef.tolist())


@in_float64
def _log_student_peak(df: Array) -> Array:
    plain = gammaln(0.5 * df + 0.5) - gammaln(0.5 * df) - 0.5 * np.log(math.pi * df)
    return where(df > _LARGE_DF, _peak_series(df, 0), plain)


@in_float64
def _student_peak_partial(df: Array) -> Array:
    plain = 0.5 * (digamma(0.5 * df + 0.5) - digamma(0.5 * df) - 1 / df)
    return where(df > _LARGE_DF, -_peak_series(df, 1) / (df * df), plain)


@in_float64
def _student_peak_curvature(df: Array) -> Array:
    plain = 0.25 * (trigamma(0.5 * df + 0.5) - trigamma(0.5 * df)) + 0.5 / (df * df)
    return where(df > _LARGE_DF, (2 * _peak_series(df, 1) + _peak_series(df, 2) / df) / df**3, plain)


def log_student_density(df: Array, t: Array) -> Array:
    return log_student_peak(df) - 0.5 * (df + 1) * log1p_square(t / np.sqrt(df))


def _student_density(df: Array, t: Array) -> Array:
    return np.exp(log_student_density(df, t))


def log_student_df_partial(log_tail: Formula, df: Array, t: Array) -> Array:
    """Return the derivative of log P(T < t) in df, for t ≤ 0. A large df uses Fisher's series in 1 / df."""
    square = t * t
    first, second = t * (square + 1) / 4, t * polynomial(square, [-3, -5, -7, 3]) / 96
    shift = _hazard(t) / df
    series = shift * (first + 2 * second / df) / (df * (1 - shift * first))
    return where(df > 1e4 * (1 + square * square), series, differences(log_tail, (df, t), 0, 2e-3 * df))


@in_float64
def _student_df_partial(df: Array, t: Array) -> Array:
    smaller = where(t < 0, t, -t)
    change = stdtr(df, smaller) * log_student_df_partial(lambda *x: np.log(stdtr(*x)), df, smaller)
    return where(stdtr(df, smaller) < 1e-300, 0.0, where(t < 0, change, -change))


_BELOW_ZERO = NONNEGATIVE.negated()
_GAMMA_POLES = SmoothExcept(poles_outside=NONNEGATIVE)

# fmt: off
log1mexp = Elementwise("log1mexp", _log1mexp, [lambda y, x: -1 / np.expm1(-x)], _BELOW_ZERO,
                       smoothness=SmoothExcept(domain=_BELOW_ZERO), lower=_log1mexp)
# log(1 + z²), also where z² would overflow. As primitives, their derivatives need not pass through the cases.
_LOG1P_SQUARE_PARTIAL = Elementwise(
    "log1p_square_partial", _log1p_square_partial, [lambda y, z: 2 / (1 + z * z) - y * y],
    smoothness=SMOOTH, lower=_log1p_square_partial, label="log_prob")
log1p_square = Elementwise("log1p_square", _log1p_square, [lambda y, z: _LOG1P_SQUARE_PARTIAL(z)], NONNEGATIVE,
                           smoothness=SMOOTH, lower=_log1p_square, label="log_prob")
exprel = increasing(special.exprel, SMOOTH, _exprel_partial)

erf = increasing(special.erf, SMOOTH, lambda y, x: _ERF_SLOPE * np.exp(-x * x))
erfc = _scipy(special.erfc, [lambda y, x: -_ERF_SLOPE * np.exp(-x * x)], Interval.open(0.0, 2.0), smoothness=SMOOTH)
erfcx = _scipy(special.erfcx, [_erfcx_partial], POSITIVE, smoothness=SMOOTH)
erfinv = increasing(special.erfinv, SmoothExcept(domain=Interval.closed(-1.0, 1.0)),
                    lambda y, x: np.exp(y * y) / _ERF_SLOPE)
ndtr = increasing(special.ndtr, SMOOTH, lambda y, x: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
ndtri = increasing(special.ndtri, SmoothExcept(domain=UNIT), lambda y, x: math.sqrt(2 * math.pi) * np.exp(0.5 * y * y))
_hazard = Elementwise("hazard", _normal_hazard, [_hazard_partial], POSITIVE,
                      smoothness=SMOOTH, lower=_normal_hazard, label="log_ndtr")
log_ndtr = increasing(special.log_ndtr, SMOOTH, lambda y, x: _hazard(x))
ndtri_exp = increasing(special.ndtri_exp, SmoothExcept(domain=_BELOW_ZERO), lambda y, x: 1 / _hazard(y))

gammaln: Elementwise = _scipy(special.gammaln, [lambda y, x: digamma(x)],
                              smoothness=SmoothExcept(poles_outside=NONNEGATIVE, cusps=at_origin))
digamma: Elementwise = _scipy(special.psi, [lambda y, x: trigamma(x)], name="digamma", smoothness=_GAMMA_POLES)
# These two arise only as derivatives of functions that declare the same poles.
trigamma: Elementwise = Elementwise("trigamma", in_float64(lambda x: special.zeta(2, x)),
                                    [lambda y, x: -2 * zeta(3, x)], smoothness=SMOOTH_IF_VALID)
zeta: Elementwise = Elementwise("zeta", special.zeta, [None, lambda y, s, x: -s * zeta(s + 1, x)],
                                smoothness=SMOOTH_IF_VALID)
# ψ(x + step) − ψ(x), also where the step is far smaller than x.
digamma_rise = Elementwise("digamma_rise", _digamma_rise, [_trigamma_rise, lambda y, x, step: trigamma(x + step)],
                           smoothness=SMOOTH_IF_VALID, lower=_digamma_rise, label="digamma")
gamma = _scipy(special.gamma, [lambda y, x: y * digamma(x)], _positive_if_so, smoothness=_GAMMA_POLES)
betaln = _scipy(special.betaln, [lambda y, a, b: -digamma_rise(a, b), lambda y, a, b: -digamma_rise(b, a)],
                smoothness=_GAMMA_POLES)
beta = _scipy(special.beta, [lambda y, a, b: -y * digamma_rise(a, b), lambda y, a, b: -y * digamma_rise(b, a)],
              _positive_if_so, smoothness=_GAMMA_POLES)
binom = _scipy(special.binom, [lambda y, n, k: y * digamma_rise(n - k + 1, k),
                               lambda y, n, k: y * (digamma(n - k + 1) - digamma(k + 1))], smoothness=_GAMMA_POLES)
_SHAPE_SCORE = Elementwise("shape_score", _shape_score, [lambda y, a, *_: -trigamma(a), None, lambda *_: 1],
                           smoothness=SMOOTH_IF_VALID, lower=_shape_score, label="log_prob")
# (a − 1) log x − x − log Γ(a). The logarithm is an argument of its own, as x may have underflowed.
log_gamma_density: Elementwise = Elementwise(
    "log_gamma_density", _log_gamma_density,
    [lambda y, a, x, log_x: _SHAPE_SCORE(a, x, log_x), lambda y, a, x, log_x: -1, lambda y, a, x, log_x: a - 1],
    smoothness=SMOOTH_IF_VALID, lower=_log_gamma_density, label="log_prob", linear=(2,), masks=(2,))

# The log-density of Student's t at 0, and its derivative in the degrees of freedom.
_STUDENT_PEAK_PARTIAL = Elementwise(
    "student_peak_partial", _student_peak_partial, [lambda y, df: _student_peak_curvature(df)],
    smoothness=SMOOTH_IF_VALID, lower=_student_peak_partial, label="log_prob")
log_student_peak = Elementwise("log_student_peak", _log_student_peak, [lambda y, df: _STUDENT_PEAK_PARTIAL(df)],
                               smoothness=SMOOTH_IF_VALID, lower=_log_student_peak, label="log_prob")

gammainc, gammaincc, gammaincinv, gammainccinv = _tails(
    (special.gammainc, special.gammaincc, special.gammaincinv, special.gammainccinv),
    gamma_density, NONNEGATIVE)
betainc, betaincc, betaincinv, betainccinv = _tails(
    (special.betainc, special.betaincc, special.betaincinv, special.betainccinv),
    lambda a, b, x: beta_density(a, b, x, 1 - x), UNIT)
stdtr: Elementwise = _scipy(
    special.stdtr, [lambda y, df, t: _student_df_partial(df, t), lambda y, df, t: _student_density(df, t)], UNIT,
    smoothness=SmoothExcept(domain=POSITIVE))
stdtrit = _scipy(special.stdtrit, [lambda t, df, p: -_student_df_partial(df, t) / _student_density(df, t),
                                   lambda t, df, p: 1 / _student_density(df, t)],
                 smoothness=SmoothExcept(domain=UNIT, has_shape_parameters=True))

i0: Elementwise = _scipy(special.i0, [lambda y, x: i1(x)], Interval.closed(1.0, math.inf), smoothness=SMOOTH)
i1: Elementwise = _scipy(special.i1, [lambda y, x: i0(x) - _over(y, x)], smoothness=SMOOTH)
i0e: Elementwise = _scipy(special.i0e, [lambda y, x: i1e(x) - np.sign(x) * y], Interval((0.0, 1), (1.0, 0)),
                          smoothness=SmoothExcept(kinks=at_zero))
i1e: Elementwise = _scipy(special.i1e, [lambda y, x: i0e(x) - _over(y, x, np.exp(-np.abs(x))) - np.sign(x) * y],
                          Interval.open(-1.0, 1.0), smoothness=SmoothExcept(curvature_jumps=at_zero))
# fmt: on
