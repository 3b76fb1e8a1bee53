"""Distributions on positive numbers, whose quantiles have closed forms."""

import math

import numpy as np
from scipy import special

from scg.distributions.base import HALF_LINE, FromLogSurvival, TwoTailed, where_positive
from scg.ir.decompose.formulas import polynomial, smooth, standardised, upcast
from scg.ir.expr import Array, Shape
from scg.ir.ops.elementwise import absorbing_mul, where
from scg.ir.ops.noise import Noise
from scg.ir.ops.special import LOG_SQRT_2PI
from scg.ir.ops.tails import log_rise


class _Positive(TwoTailed):
    def bounds(self) -> tuple[Array, Array]:
        return HALF_LINE


class _FromExponential(FromLogSurvival, _Positive):
    """A distribution whose draw is an increasing function of a standard exponential draw."""

    def of_exponential(self, e: Array) -> Array:
        """Map a standard exponential draw to a draw of this distribution."""
        raise NotImplementedError

    def to_exponential(self, value: Array) -> Array:
        """Invert `of_exponential`. The result is the cumulative hazard, −log P(X > value)."""
        raise NotImplementedError

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(self.of_exponential(-np.log(noise.uniform(shape))))

    def _log_survival(self, value: Array) -> Array:
        return -self.to_exponential(value)

    def _icdf(self, u: Array) -> Array:
        return self.of_exponential(-np.log1p(-u))


class Exponential(_FromExponential):
    """The exponential distribution: the waiting time for an event of constant rate.

    Density: rate · exp(−rate · x), for x ≥ 0.

    Args:
        rate: The inverse of the mean, above 0.
    """

    entropy_pays = "unless pathwise"
    regular_at_ends = True

    def __init__(self, rate: Array) -> None:
        self.rate = self.argument("rate", rate, "positive")

    def of_exponential(self, e: Array) -> Array:
        return e / self.rate

    def to_exponential(self, value: Array) -> Array:
        return self.rate * value

    def log_density(self, value: Array) -> Array:
        return np.log(self.rate) - self.rate * value

    def _mean(self) -> Array:
        return 1 / self.rate

    def _variance(self) -> Array:
        return np.square(1 / self.rate)

    def _entropy(self) -> Array:
        return 1 - np.log(self.rate)


class Weibull(_FromExponential):
    """The Weibull distribution: a waiting time whose hazard is a power of time.

    Density: (k / scale) (x / scale)^(k − 1) exp(−(x / scale)^k), for x ≥ 0.

    Args:
        scale: The scale, at least 0. At 0, the draw is 0.
        concentration: The shape k > 0. At 1, the distribution is exponential.
    """

    entropy_pays = "always"

    def __init__(self, scale: Array, concentration: Array) -> None:
        self.scale = self._dispersion_argument("scale", scale)
        self.concentration = self.argument("concentration", concentration, "positive")

    def of_exponential(self, e: Array) -> Array:
        return self.scale * np.exp(np.log(e) / self.concentration)

    def to_exponential(self, value: Array) -> Array:
        return np.exp(self.concentration * _log_ratio(value, self.scale))

    def log_density(self, value: Array) -> Array:
        k = self.concentration
        log_rate = np.log(k / self.scale) + absorbing_mul(k - 1, _log_ratio(value, self.scale))
        return self._mask_point_masses(value, log_rate - self.to_exponential(value))

    def _log_cdf(self, value: Array) -> Array:
        return log_rise(self.concentration * _log_ratio(value, self.scale))

    def _mean(self) -> Array:
        return self.scale * np.exp(special.gammaln(1 + 1 / upcast(self.concentration)))

    def _variance(self) -> Array:
        return np.square(self._mean()) * _weibull_relative_variance(1 / upcast(self.concentration))

    def _entropy(self) -> Array:
        return np.euler_gamma * (1 - 1 / self.concentration) + np.log(self.scale / self.concentration) + 1


@smooth
def _weibull_relative_variance(r: Array) -> Array:
    """Return variance / mean² = Γ(1 + 2r) / Γ(1 + r)² − 1, by a series for a small r, where the terms cancel."""
    series = polynomial(r, [0, 0, *((-1) ** k * special.zeta(k) * (2**k - 2) / k for k in range(2, 10))])
    return np.expm1(where(r < 0.005, series, special.gammaln(1 + 2 * r) - 2 * special.gammaln(1 + r)))


def _log_ratio(value: Array, scale: Array) -> Array:
    return np.log(standardised(value, None, scale))


class Pareto(_FromExponential):
    """The Pareto (type I) distribution, whose upper tail is a power law.

    Density: alpha · scale^alpha / x^(alpha + 1), for x ≥ scale.

    The score-function estimator is refused if a parameter moves `scale`, an end of the support.

    Args:
        scale: The least value, at least 0. At 0, the draw is 0.
        alpha: The tail index, above 0. The mean is infinite for alpha ≤ 1, and the variance for alpha ≤ 2.
    """

    entropy_pays = "always"
    regular_at_ends = True

    def __init__(self, scale: Array, alpha: Array) -> None:
        self.scale = self._dispersion_argument("scale", scale)
        self.alpha = self.argument("alpha", alpha, "positive")

    def of_exponential(self, e: Array) -> Array:
        return self.scale * np.exp(e / self.alpha)

    def to_exponential(self, value: Array) -> Array:
        return self.alpha * _log_ratio(value, self.scale)

    def log_density(self, value: Array) -> Array:
        log_density = np.log(self.alpha / self.scale) - (self.alpha + 1) * _log_ratio(value, self.scale)
        return self._mask_point_masses(value, log_density)

    def bounds(self) -> tuple[Array, Array]:
        return self.scale, np.inf

    def _mean(self) -> Array:
        return where_positive(self.alpha - 1, self.scale * self.alpha / (self.alpha - 1), np.inf)

    def _variance(self) -> Array:
        a = self.alpha
        return where_positive(a - 2, np.square(self.scale / (a - 1)) * a / (a - 2), np.inf)

    def _entropy(self) -> Array:
        return np.log(self.scale / self.alpha) + 1 + 1 / self.alpha


@smooth
def _log_both_tails(z: Array) -> Array:
    """Return log P(|Z| > z) for a standard normal Z."""
    odds = special.erf(z * math.sqrt(0.5)) / special.erfc(z * math.sqrt(0.5))
    return where(z < 1, -np.log1p(odds), math.log(2) + special.log_ndtr(-z))


class HalfNormal(_Positive):
    """The half-normal distribution: that of |y| for y ~ Normal(0, scale).

    Density: √(2 / π) exp(−x² / (2 scale²)) / scale, for x ≥ 0.

    Args:
        scale: The standard deviation of y, at least 0. At 0, the draw is 0.
    """

    entropy_pays = "unless pathwise"
    regular_at_ends = True

    def __init__(self, scale: Array) -> None:
        self.scale = self._dispersion_argument("scale", scale)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(self.scale * np.abs(noise.normal(shape)))

    def log_density(self, value: Array) -> Array:
        z = standardised(value, None, self.scale)
        return self._mask_point_masses(value, -0.5 * np.square(z) - (np.log(self.scale) + (LOG_SQRT_2PI - math.log(2))))

    def _mean(self) -> Array:
        return self.scale * math.sqrt(2 / math.pi)

    def _variance(self) -> Array:
        return np.square(self.scale) * (1 - 2 / math.pi)

    def _entropy(self) -> Array:
        return np.log(self.scale) + (0.5 + LOG_SQRT_2PI - math.log(2))

    def _tail(self, value: Array, upper: bool) -> Array:
        return (special.erfc if upper else special.erf)(value / self.scale * math.sqrt(0.5))

    def _log_sf(self, value: Array) -> Array:
        return _log_both_tails(value / self.scale)

    def _icdf(self, u: Array) -> Array:
        return self.scale * math.sqrt(2) * special.erfinv(u)


class LogNormal(_Positive):
    """The log-normal distribution: that of exp(y) for y ~ Normal(loc, scale).

    Density: exp(−z² / 2) / (x · scale √(2π)), where z = (log x − loc) / scale, for x > 0.

    Args:
        loc: The mean of log x.
        scale: The standard deviation of log x, at least 0. At 0, the draw is exp(loc).
    """

    entropy_pays = "always"

    def __init__(self, loc: Array, scale: Array) -> None:
        self.loc = self.argument("loc", loc)
        self.scale = self._dispersion_argument("scale", scale)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return np.exp(self._with_atoms(self.loc + self.scale * noise.normal(shape)))

    def log_density(self, value: Array) -> Array:
        z = standardised(np.log(value), self.loc, self.scale)
        log_density = -z * (0.5 * z + self.scale) - (self.loc + np.log(self.scale) + LOG_SQRT_2PI)  # also right at 0
        return self._mask_point_masses(value, log_density)

    def _location(self) -> Array:
        return self.loc

    def _mean(self) -> Array:
        return np.exp(self.loc + 0.5 * np.square(self.scale))

    def _variance(self) -> Array:
        return np.expm1(np.square(self.scale)) * np.square(self._mean())

    def _entropy(self) -> Array:
        return self.loc + np.log(self.scale) + (0.5 + LOG_SQRT_2PI)

    def _tail(self, value: Array, upper: bool) -> Array:
        z = standardised(np.log(value), self.loc, self.scale)
        return special.ndtr(-z if upper else z)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        z = standardised(np.log(value), self.loc, self.scale)
        return special.log_ndtr(-z if upper else z)

    def _icdf(self, u: Array) -> Array:
        return np.exp(self.loc + self.scale * special.ndtri(u))
