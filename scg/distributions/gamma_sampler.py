"""The logarithm of a standard gamma draw, and its derivative in the concentration.

The draw is by rejection (Marsaglia and Tsang 2000). Differentiating that would be biased, so the derivative is by
implicit reparameterisation (Figurnov et al. 2018): how the draw moves while its cumulative probability is fixed.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from scg.ir.decompose.formulas import Formula, differences, polynomial
from scg.ir.expr import FLOAT64, Array, Expr, Shape
from scg.ir.ops.elementwise import absorbing_mul, where
from scg.ir.ops.noise import Noise, box_muller, further_uniform
from scg.ir.ops.routines import Routine, only_where, repeat
from scg.ir.ops.shapes import sum_to
from scg.ir.ops.special import digamma
from scg.ir.smoothness import SMOOTH_IF_VALID

_ASYMPTOTIC_FROM, _ORDERS, _DEGREE = 12, 8, 24


def log_gamma_draw(concentration: Array, noise: Noise, shape: Shape) -> Expr:
    """Return the log of a Gamma(concentration, 1) draw, in float64. At 0.001, half the draws themselves underflow."""
    return LOG_GAMMA(concentration, noise.normal(shape, FLOAT64), noise.uniform(shape, FLOAT64))


def _attempt(d: Array, z: Array, v: Array) -> tuple[Array, Array]:
    """Test the proposal from a normal z and a uniform v. Return whether it is rejected, and log(draw / d)."""
    w = z / np.sqrt(9 * d)
    log_cube = 3 * np.log1p(w)
    return (w <= -1) | (np.log(v) > 0.5 * z * z + d * (log_cube - w * (3 + w * (3 + w)))), log_cube


def _retry(_: Array, d: Array, u: Array, used: Array) -> Sequence[Array]:
    """Make another attempt, with the next uniforms that u seeds."""
    first, second, third = (further_uniform(u, used + k) for k in range(3))
    return *_attempt(d, box_muller(first, second)[0], third), d, u, used + 3


def _log_gamma(a: Array, z: Array, u: Array) -> Array:
    """Return the log of a draw. For a < 1, it is a draw for a + 1 times a uniform to the power 1 / a."""
    d = where(a < 1, a + 1, a) - 1 / 3
    log_cube = repeat(_retry, *_attempt(d, z, u), d, u, 1.0)
    return np.log(d) + only_where(a < 1, _scaled_down, log_cube, log_cube, a, u)


def _scaled_down(log_cube: Array, a: Array, u: Array) -> Array:
    return log_cube + np.log(further_uniform(u, 0 * u)) / a


def _series_step(total: Array, term: Array, factor: Array, a: Array, x: Array) -> Sequence[Array]:
    """Add the next term of the series. The first result says whether to go on."""
    reciprocal = 1 / (a + 1)
    term, factor = term * (x * reciprocal), factor + reciprocal
    total = total + term * factor
    return term > 1e-14 * np.abs(total), total, term, factor, a + 1, x


def _derivative_by_series(a: Array, log_x: Array, wanted: Array) -> Array:
    """Return d log x / da = Σ xⁿ (ψ(a + n + 1) − log x) / (a (a + 1) … (a + n)), from the series of the CDF."""
    factor = digamma(a + 1) - log_x
    return repeat(_series_step, wanted > 0, factor, 1.0, factor, a, np.exp(log_x)) / a


@functools.cache
def _asymptotic_coefficients() -> list[list[float]]:
    """Return the coefficients of tʲ in each vₖ, where t = log(x / a) and d log x / da = v = Σ vₖ(t) / aᵏ⁺¹.

    Conservation of probability gives v · a (eᵗ − 1) = v′ + t + log a − ψ(a). So v₀ = t / (eᵗ − 1), and each
    later one is the derivative of the one before, less its value at 0, over eᵗ − 1.
    """
    first = [Fraction(1)]
    for n in range(1, _DEGREE + 2 * _ORDERS):
        first.append(-sum((c / math.factorial(n - j + 1) for j, c in enumerate(first)), Fraction(0)))
    rows = [np.array(first, float)]
    for _ in range(_ORDERS - 1):
        over_t = np.polynomial.polynomial.polyder(rows[-1])[1:]
        rows.append(np.convolve(over_t, rows[0])[: len(over_t)])
    return [row[: _DEGREE - 3 * k].tolist() for k, row in enumerate(rows)]


def _asymptotic_derivative(a: Array, t: Array) -> Array:
    return polynomial(1 / a, [polynomial(t, row) for row in _asymptotic_coefficients()]) / a


def _implicit_derivative(a: Array, log_x: Array) -> Array:
    """Return d log x / da at a fixed cumulative probability: asymptotically for a large a, else by the series."""
    t = log_x - np.log(a)
    large = (a >= _ASYMPTOTIC_FROM) & (t > -1.8)
    return only_where(large, _asymptotic_derivative, _derivative_by_series(a, log_x, where(large, 0.0, 1.0)), a, t)


class _Sampler(Routine):
    """The sampling primitive, whose gradient treats 0 · ∞ as 0."""

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        """Let a zero cotangent win: at a tiny concentration the draw underflows while its derivative overflows."""
        return sum_to(absorbing_mul(g, _DERIVATIVE(e.args[0], e)), e.args[0].shape)


def _second_derivative(k: int) -> Formula:
    """Return the rule that differentiates the implicit derivative in its argument k, by finite differences."""
    return lambda _, a, log_x: differences(_DERIVATIVE, (a, log_x), k, 4e-3 if k else 2e-3 * a)


_DERIVATIVE: Routine = Routine(
    "log_gamma_derivative",
    _implicit_derivative,
    [_second_derivative(k) for k in range(2)],
    smoothness=SMOOTH_IF_VALID,
    label="Gamma",
)
LOG_GAMMA = _Sampler(
    "log_gamma",
    _log_gamma,
    [lambda log_x, a, *_: _DERIVATIVE(a, log_x), None, None],
    smoothness=SMOOTH_IF_VALID,
    label="Gamma",
)
