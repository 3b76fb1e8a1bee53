"""Special functions as primitives. Their values are SciPy's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from scg.ir.elementwise import Elementwise, rising, unless_within, weigh, where
from scg.ir.expr import Array
from scg.ir.formulas import Formula, differences, in_float64, polynomial, smooth
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.protocol import HANDLERS
from scg.ir.routines import only_where

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_ERF_SLOPE = 2 / math.sqrt(math.pi)

# B₂, B₄, ...: from this argument on, the asymptotic series that they give are exact to rounding.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
ASYMPTOTIC_FROM = 10.5


def stirling_remainder(x: Array, terms: int | None = None) -> Array:
    """log Γ(x) − (x − ½) log x + x − log √(2π), for a large x."""
    r = 1 / x
    return r * polynomial(r * r, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI[:terms], 1)])


def digamma_remainder(x: Array, terms: int | None = None) -> Array:
    """log x − ψ(x), for a large x."""
    r = 1 / x
    return r * (0.5 + r * polynomial(r * r, [b / (2 * k) for k, b in enumerate(BERNOULLI[:terms], 1)]))


@smooth
def log_minus_digamma(x: Array) -> Array:
    return where(x < ASYMPTOTIC_FROM, np.log(x) - digamma(x), digamma_remainder(x))


def _log1mexp(x: Array) -> Array:
    return where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def _gamma_density_near_mode(a: Array, x: Array, log_x: Array) -> Array:
    """Stirling's series, arranged so that no large terms cancel (Loader 2000)."""
    log_a = np.log(a)
    log_ratio = where(x > 0.5 * a, np.log1p((x - a) / a), log_x - log_a)
    return (a - 1) * log_ratio - (x - a) - (0.5 * log_a + LOG_SQRT_2PI + stirling_remainder(a))


@in_float64
def _log_gamma_density(a: Array, x: Array, log_x: Array) -> Array:
    plain = weigh(a - 1, log_x) - x - gammaln(a)
    return where(x == np.inf, -np.inf, only_where(a > 100, _gamma_density_near_mode, plain, a, x, log_x))


def _hazard(x: Array) -> Array:
    """φ(x) / Φ(x)."""
    return math.sqrt(2 / math.pi) / erfcx(x * -math.sqrt(0.5))


def _erfcx_slope(y: Array, x: Array) -> Array:
    r = 0.5 / (x * x)
    return where(x > 100, _ERF_SLOPE * r * polynomial(r, [-1, 3, -15, 105]), 2 * x * y - _ERF_SLOPE)


def _exprel_slope(y: Array, x: Array) -> Array:
    series = polynomial(x, [k / math.factorial(k + 1) for k in range(1, 13)])
    return where(np.abs(x) < 0.25, series, (np.exp(x) - y) / x)


def _over(y: Array, x: Array) -> Array:
    """I₁(x) / x."""
    return where(x == 0, 0.5, y / x)


def _positive_if_so(*ranges: Interval) -> Interval:
    return POSITIVE if all(x.within(POSITIVE) for x in ranges) else REAL


def _scipy(ufunc: np.ufunc, partials: Sequence[Any], interval: Any = REAL, **rules: Any) -> Elementwise:
    HANDLERS[ufunc] = op = Elementwise(ufunc.__name__, in_float64(ufunc), partials, interval, **rules)
    return op


def _slope_from_tail(tail: Formula, is_lower: Array, args: Sequence[Array], k: int, step: Array) -> Array:
    """A distribution function's derivative in a shape argument, which has no closed form.

    It is by differences of the logarithm of the smaller tail, good to about 10 digits however far out.
    """
    change = tail(*args) * differences(lambda *x: np.log(tail(*x)), args, k, step)
    return where(tail(*args) < 1e-300, 0.0, where(is_lower, change, -change))


def _tails(ufuncs: Sequence[np.ufunc], density: Formula, support: Interval) -> list[Elementwise]:
    """A distribution function and its complement, then their inverses. The last argument is the variable."""

    def slope(k: int, *args: Array) -> Array:
        is_lower, step = lower(*args) < 0.5, 2e-3 * args[k] / np.sqrt(1 + args[k])
        return _slope_from_tail(lambda *x: where(is_lower, lower(*x), upper(*x)), is_lower, args, k, step)

    def partial(k: int, sign: int, inverse: bool) -> Formula:
        @in_float64
        def of_tail(y: Array, *args: Array) -> Array:
            return sign * (density(*args) if k == last else slope(k, *args))

        @in_float64
        def of_inverse(y: Array, *args: Array) -> Array:
            at = (*args[:-1], y)
            return sign / density(*at) if k == last else weigh(-slope(k, *at), 1 / density(*at))

        return of_inverse if inverse else of_tail

    last = ufuncs[0].nin - 1
    kinds = [(1, False), (-1, False), (1, True), (-1, True)]
    ops = [
        _scipy(ufunc, [partial(k, *kind) for k in range(last + 1)], support if kind[1] else UNIT, partial_domain=True)
        for ufunc, kind in zip(ufuncs, kinds)
    ]
    lower, upper = ops[:2]
    return ops


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return np.exp(weigh(a - 1, np.log(x)) + weigh(b - 1, np.log1p(-x)) - betaln(a, b))


def log_student_peak(df: Array) -> Array:
    """The log-density of Student's t at 0."""
    half = 0.5 * df
    at = half, np.log(half)
    return log_gamma_density(half, *at) - log_gamma_density(half + 0.5, *at) - LOG_SQRT_2PI


def _student_density(df: Array, t: Array) -> Array:
    return np.exp(log_student_peak(df) - 0.5 * (df + 1) * np.log1p(t * t / df))


@in_float64
def _student_df_slope(df: Array, t: Array) -> Array:
    return _slope_from_tail(stdtr, t < 0, (df, -np.abs(t)), 0, 2e-3 * df)


_BELOW_ZERO = NONNEGATIVE.negated()

# fmt: off
log1mexp = Elementwise("log1mexp", _log1mexp, [lambda y, x: -1 / np.expm1(-x)], _BELOW_ZERO, domain=_BELOW_ZERO,
                       lower=_log1mexp)
exprel = rising(special.exprel, _exprel_slope)

erf = rising(special.erf, lambda y, x: _ERF_SLOPE * np.exp(-x * x))
erfc = _scipy(special.erfc, [lambda y, x: -_ERF_SLOPE * np.exp(-x * x)], Interval.open(0.0, 2.0))
erfcx = _scipy(special.erfcx, [_erfcx_slope], POSITIVE)
erfinv = rising(special.erfinv, lambda y, x: np.exp(y * y) / _ERF_SLOPE, Interval.closed(-1.0, 1.0))
ndtr = rising(special.ndtr, lambda y, x: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
ndtri = rising(special.ndtri, lambda y, x: math.sqrt(2 * math.pi) * np.exp(0.5 * y * y), UNIT)
log_ndtr = rising(special.log_ndtr, lambda y, x: _hazard(x))
ndtri_exp = rising(special.ndtri_exp, lambda y, x: 1 / _hazard(y), _BELOW_ZERO)

gammaln: Elementwise = _scipy(special.gammaln, [lambda y, x: digamma(x)], jumps=unless_within(NONNEGATIVE))
digamma: Elementwise = _scipy(special.psi, [lambda y, x: trigamma(x)], jumps=unless_within(NONNEGATIVE))
trigamma: Elementwise = Elementwise("trigamma", in_float64(lambda x: special.zeta(2, x)),
                                    [lambda y, x: -2 * zeta(3, x)])
zeta: Elementwise = Elementwise("zeta", special.zeta, [None, lambda y, s, x: -s * zeta(s + 1, x)])
gamma = _scipy(special.gamma, [lambda y, x: y * digamma(x)], _positive_if_so, jumps=unless_within(NONNEGATIVE))
betaln = _scipy(special.betaln, [lambda y, a, b: digamma(a) - digamma(a + b),
                                 lambda y, a, b: digamma(b) - digamma(a + b)], jumps=unless_within(NONNEGATIVE))
beta = _scipy(special.beta, [lambda y, a, b: y * (digamma(a) - digamma(a + b)),
                             lambda y, a, b: y * (digamma(b) - digamma(a + b))],
              _positive_if_so, jumps=unless_within(NONNEGATIVE))
binom = _scipy(special.binom, [lambda y, n, k: y * (digamma(n + 1) - digamma(n - k + 1)),
                               lambda y, n, k: y * (digamma(n - k + 1) - digamma(k + 1))],
               jumps=unless_within(NONNEGATIVE))
# (a − 1) log x − x − log Γ(a). The logarithm is an argument of its own, as x may have underflowed.
log_gamma_density: Elementwise = Elementwise(
    "log_prob", _log_gamma_density, [lambda y, a, x, log_x: log_x - digamma(a), lambda y, a, x, log_x: -1,
                                     lambda y, a, x, log_x: a - 1],
    linear=(2,), masks=(2,), lower=_log_gamma_density)

gammainc, gammaincc, gammaincinv, gammainccinv = _tails(
    (special.gammainc, special.gammaincc, special.gammaincinv, special.gammainccinv),
    lambda a, x: np.exp(log_gamma_density(a, x, np.log(x))), NONNEGATIVE)
betainc, betaincc, betaincinv, betainccinv = _tails(
    (special.betainc, special.betaincc, special.betaincinv, special.betainccinv), _beta_density, UNIT)
stdtr: Elementwise = _scipy(
    special.stdtr, [lambda y, df, t: _student_df_slope(df, t), lambda y, df, t: _student_density(df, t)], UNIT,
    domain=POSITIVE)
stdtrit = _scipy(special.stdtrit, [lambda t, df, p: -_student_df_slope(df, t) / _student_density(df, t),
                                   lambda t, df, p: 1 / _student_density(df, t)], partial_domain=True)

i0: Elementwise = _scipy(special.i0, [lambda y, x: i1(x)], Interval.closed(1.0, math.inf))
i1: Elementwise = _scipy(special.i1, [lambda y, x: i0(x) - _over(y, x)])
i0e: Elementwise = _scipy(special.i0e, [lambda y, x: i1e(x) - np.sign(x) * y], Interval((0.0, 1), (1.0, 0)))
i1e: Elementwise = _scipy(special.i1e, [lambda y, x: i0e(x) - _over(y, x) - np.sign(x) * y], Interval.open(-1.0, 1.0))
# fmt: on
