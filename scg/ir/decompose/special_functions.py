"""The special functions that densities and samplers use most, as float64 arithmetic that vectorises.

Each is within 1e-13 of the true value: relative, or absolute next to a root of ψ.

For a float32 graph, `COARSE` has log Γ, ψ and ψ′ with shorter series, still in float64. They are within 1e-8, and exact
to rounding for the large arguments at which log-densities cancel.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from scg.ir.decompose.formulas import Formula
from scg.ir.decompose.machine import fma, fma_polynomial, lgamma
from scg.ir.expr import Array, Primitive
from scg.ir.ops import special as primitives
from scg.ir.ops.elementwise import where
from scg.ir.ops.routines import only_where
from scg.ir.ops.special import ASYMPTOTIC_FROM, BERNOULLI, LOG_SQRT_2PI, digamma_remainder, stirling_remainder

_ERFCX_CENTRE = 3.75
_SQRT_HALF = math.sqrt(0.5)
# A least-squares fit of −Φ⁻¹(p) / x, in x = √(−log p) − √(log 2), at 60 Chebyshev points of log √(−log p).
_QUANTILE_ABOVE = (
    2.0869049285023022, 8.090385270282775, 12.816790413531628, 10.866348858257217, 5.438536824397895,
    1.6657453286420811, 0.3087228633621859, 0.03250256044807224, 0.001732487145504457, 3.901905812053044e-05,
    2.5805787336486583e-07,
)  # fmt: skip
_QUANTILE_BELOW = (
    1.0, 4.108732188577854, 6.906769196704548, 6.202240447657314, 3.2714989147521187, 1.0494393831817965,
    0.2026351190506721, 0.02205731166865489, 0.001202861689477189, 2.7439036342743196e-05, 1.824740453829938e-07,
)  # fmt: skip

# --- the gamma function


class _Series(NamedTuple):
    """How far the series for the gamma functions are taken."""

    start: float  # the least argument for the asymptotic series
    asymptotic: int  # terms
    taylor: int  # terms


_FINE, _COARSE = _Series(ASYMPTOTIC_FROM, len(BERNOULLI), 26), _Series(5.5, 4, 13)


def gammaln(x: Array, series: _Series = _FINE) -> Array:
    """Return log |Γ(x)|. A small x is moved to 2 + t, where the Taylor series keeps the roots at 1 and 2 exact."""
    n, large = np.rint(x), x >= series.start
    t, product = x - n, where(n == 0, x * (1 + x), where(n == 1, x, 1.0))
    for j in range(2, math.floor(series.start)):
        product = where(n > j, product * (t + j), product)
    taylor = [1 - np.euler_gamma, *((-1) ** k * special.zetac(k) / k for k in range(2, series.taylor + 1))]
    log = np.log(where(large, x, product))
    small = fma(t, fma_polynomial(t, taylor), where(n < 2, -log, log))
    stirling = fma(x - 0.5, log - 1, LOG_SQRT_2PI - 0.5 + stirling_remainder(x, series.asymptotic))
    return only_where(x < 0, lgamma, where(large, stirling, small), x)


def _shifted(x: Array, power: int, series: _Series) -> tuple[Array, Array]:
    """Return x moved up by whole steps until the asymptotic series holds, and Σ 1 / (x + j)^power over those steps."""
    numerator, denominator, steps = 1.0, (x + 1) ** power, math.ceil(series.start)
    for j in range(2, steps):
        factor = (x + j) ** power
        numerator, denominator = fma(numerator, factor, denominator), denominator * factor
    small = x < series.start
    return where(small, x + steps, x), where(small, numerator / denominator + 1 / x**power, 0.0)


def _half_turns(x: Array) -> Array:
    return math.pi * (x - np.rint(x))


def _reflected_digamma(x: Array, mirrored: Array) -> Array:
    return where(x == np.rint(x), np.nan, mirrored - math.pi / np.tan(_half_turns(x)))


def _reflected_trigamma(x: Array, mirrored: Array) -> Array:
    return np.square(math.pi / np.sin(_half_turns(x))) - mirrored


def digamma(x: Array, series: _Series = _FINE) -> Array:
    far, steps = _shifted(where(x < 0, 1 - x, x), 1, series)
    value = np.log(far) - digamma_remainder(far, series.asymptotic) - steps
    return only_where(x < 0, _reflected_digamma, value, x, value)


def trigamma(x: Array, series: _Series = _FINE) -> Array:
    far, steps = _shifted(where(x < 0, 1 - x, x), 2, series)
    r = 1 / far
    value = steps + r * (1 + r * (0.5 + r * fma_polynomial(r * r, BERNOULLI[: series.asymptotic])))
    return only_where(x < 0, _reflected_trigamma, value, x, value)


COARSE = {formula: functools.partial(formula, series=_COARSE) for formula in (gammaln, digamma, trigamma)}

# --- the normal distribution


@functools.cache
def _erfcx_coefficients() -> Array:
    """Fit a polynomial to (1 + 2x) erfcx(x), in t = (x − c) / (x + c).

    That product is nearly constant, and smooth in t (Shepherd and Laframboise 1981).
    """

    def scaled(t: np.ndarray) -> np.ndarray:
        x = _ERFCX_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * special.erfcx(x)

    nodes = np.polynomial.chebyshev.chebpts1(200)
    return Chebyshev.fit(nodes, scaled(nodes), 22, [-1, 1]).convert(kind=Polynomial).coef.tolist()


def _erfcx_of_positive(x: Array) -> Array:
    return 0.5 * fma_polynomial(1 - 2 * _ERFCX_CENTRE / (x + _ERFCX_CENTRE), _erfcx_coefficients()) / (0.5 + x)


def _exp_of_square(x: Array, factor: float) -> Array:
    """Return exp(factor · x²), corrected for the rounding of the square. The factor is ± a power of two."""
    x = np.minimum(np.abs(x), 100.0)
    return np.exp(factor * (x * x)) * fma(fma(x, x, -(x * x)), factor, 1.0)


def erfcx(x: Array) -> Array:
    right = _erfcx_of_positive(np.abs(x))
    return where(x < 0, 2 * _exp_of_square(x, 1.0) - right, right)


def erfc(x: Array) -> Array:
    tail = _exp_of_square(x, -1.0) * _erfcx_of_positive(np.abs(x))
    return where(x < 0, 2 - tail, where(x == 0, 1.0, tail))


def erf(x: Array) -> Array:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(13)]
    return where(np.abs(x) < 0.5, x * fma_polynomial(x * x, taylor), np.sign(x) * (1 - erfc(np.abs(x))))


def _scaled_tail(x: Array) -> Array:
    """Return Φ(−|x|) exp(x² / 2)."""
    return where(x == 0, 0.5, 0.5 * _erfcx_of_positive(np.abs(x) * _SQRT_HALF))


def ndtr(x: Array) -> Array:
    tail = _exp_of_square(x, -0.5) * _scaled_tail(x)
    return where(x > 0, 1 - tail, tail)


def log_ndtr(x: Array) -> Array:
    scaled = _scaled_tail(x)
    return where(x > 0, np.log1p(-_exp_of_square(x, -0.5) * scaled), np.log(scaled) - 0.5 * x * x)


def _tail_quantile(log_tail: Array) -> Array:
    """Return the z ≥ 0 with log Φ(−z) = log_tail, by two Halley steps from Abramowitz and Stegun's 26.2.23."""
    t = math.sqrt(2) * np.sqrt(-log_tail)
    z = t - fma_polynomial(t, [2.515517, 0.802853, 0.010328]) / fma_polynomial(t, [1, 1.432788, 0.189269, 0.001308])
    for _ in range(2):
        scaled = 0.5 * _erfcx_of_positive(z * _SQRT_HALF)
        mills = math.sqrt(2 * math.pi) * scaled
        excess = np.log(scaled) - 0.5 * z * z - log_tail
        z = z + excess * mills / (1 + 0.5 * excess * (1 - z * mills))
    return where(t > 1e10, t, z)


def _near_median(excess: Array, otherwise: Array) -> Array:
    """Return the quantile of ½ + excess by its series if the excess is too small for a logarithm; else `otherwise`."""
    w = math.sqrt(2 * math.pi) * excess
    return where(np.abs(w) < 0.03, w * fma_polynomial(w * w, [1, 1 / 6, 7 / 120, 127 / 5040, 4369 / 362880]), otherwise)


def ndtri(p: Array) -> Array:
    """A float's logarithm is above −745, so one rational function covers all tails, several times faster."""
    tail = np.minimum(p, 1 - p)
    x = np.sqrt(-np.log(tail)) - math.sqrt(math.log(2))
    z = where(tail == 0, np.inf, x * fma_polynomial(x, _QUANTILE_ABOVE) / fma_polynomial(x, _QUANTILE_BELOW))
    return _near_median(p - 0.5, where(p < 0.5, -z, z))


def ndtri_exp(log_p: Array) -> Array:
    lower, complement = log_p < -math.log(2), -np.expm1(log_p)
    z = _tail_quantile(where(lower, log_p, np.log(complement)))
    return _near_median(0.5 - complement, where(lower, -z, z))


# The formula for each primitive of the same name.
FORMULAS: dict[Primitive, Formula] = {
    getattr(primitives, formula.__name__): formula
    for formula in (gammaln, digamma, trigamma, erf, erfc, erfcx, ndtr, ndtri, log_ndtr, ndtri_exp)
}
