"""Location-scale families on the whole real line."""

import math

import numpy as np
from scipy import special

from scg.distributions.base import WHOLE_LINE, TwoTailed, log_tail_probability, where_positive
from scg.distributions.gamma_sampler import log_gamma_draw
from scg.ir.decompose.formulas import smooth, standardised, upcast
from scg.ir.expr import Array, Shape
from scg.ir.ops.elementwise import sigmoid, softplus, where
from scg.ir.ops.noise import Noise
from scg.ir.ops.special import LOG_SQRT_2PI, log1p_square, log_minus_digamma, log_student_density, log_student_peak
from scg.ir.ops.tails import log_rise, log_stdtr


class LocationScale(TwoTailed):
    """A family of x = loc + scale · z. A subclass describes the standard z, in the members that start with `z_`.

    The default tail formulas take z to be symmetric about 0.
    """

    z_mean: Array = 0.0
    z_variance: Array
    z_entropy: Array

    def __init__(self, loc: Array, scale: Array) -> None:
        self.loc = self.argument("loc", loc)
        self.scale = self._dispersion_argument("scale", scale)

    def z_draw(self, noise: Noise, shape: Shape) -> Array:
        """Return a standard draw; by default, by inversion."""
        return self.z_icdf(noise.uniform(shape))

    def z_log_density(self, z: Array) -> Array:
        """Return the standard log-density."""
        raise NotImplementedError

    def z_cdf(self, z: Array) -> Array:
        """Return P(Z ≤ z)."""
        raise NotImplementedError

    def z_log_cdf(self, z: Array) -> Array:
        """Return log P(Z ≤ z)."""
        return log_tail_probability(self.z_cdf(z), self.z_cdf(-z))

    def z_icdf(self, u: Array) -> Array:
        """Return the standard quantile."""
        raise NotImplementedError

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(self.loc + self.scale * self.z_draw(noise, shape))

    def log_density(self, value: Array) -> Array:
        log_density = self.z_log_density(standardised(value, self.loc, self.scale)) - np.log(self.scale)
        return self._mask_point_masses(value, log_density)

    def bounds(self) -> tuple[Array, Array]:
        return WHOLE_LINE

    def _location(self) -> Array:
        return self.loc

    def _mean(self) -> Array:
        return self.loc + self.scale * self.z_mean

    def _variance(self) -> Array:
        return np.square(self.scale) * self.z_variance

    def _entropy(self) -> Array:
        return np.log(self.scale) + self.z_entropy

    def _tail(self, value: Array, upper: bool) -> Array:
        z = standardised(value, self.loc, self.scale)
        return self.z_cdf(-z if upper else z)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        z = standardised(value, self.loc, self.scale)
        return self.z_log_cdf(-z if upper else z)

    def _icdf(self, u: Array) -> Array:
        return self.loc + self.scale * self.z_icdf(u)


class Normal(LocationScale):
    """The normal (Gaussian) distribution.

    Density: exp(−z² / 2) / (scale √(2π)), where z = (x − loc) / scale, for any real x.

    Args:
        loc: The mean.
        scale: The standard deviation, at least 0. At 0, the draw is `loc`.

    Example:
        >>> d = scg.Normal([0.0, 1.0], 2.0)
        >>> d.log_prob(1.0).round(3).tolist(), d.variance.tolist()
        ([-1.737, -1.612], [4.0, 4.0])
    """

    entropy_pays = "unless pathwise"
    z_variance, z_entropy = 1.0, 0.5 + LOG_SQRT_2PI

    def z_draw(self, noise: Noise, shape: Shape) -> Array:
        return noise.normal(shape)

    def z_log_density(self, z: Array) -> Array:
        return -0.5 * np.square(z) - LOG_SQRT_2PI

    def z_cdf(self, z: Array) -> Array:
        return special.ndtr(z)

    def z_log_cdf(self, z: Array) -> Array:
        return special.log_ndtr(z)

    def z_icdf(self, u: Array) -> Array:
        return special.ndtri(u)


@smooth
def _laplace_cdf(z: Array) -> Array:
    return where(z < 0, 0.5 * np.exp(z), 1 - 0.5 * np.exp(-z))


@smooth
def _laplace_log_cdf(z: Array) -> Array:
    return where(z < 0, z - math.log(2), np.log1p(-0.5 * np.exp(-z)))


@smooth
def _laplace_icdf(u: Array) -> Array:
    log_tail = np.log(2 * where(u < 0.5, u, 1 - u))
    return where(u < 0.5, log_tail, -log_tail)


class Laplace(LocationScale):
    """The Laplace (double exponential) distribution.

    Density: exp(−|x − loc| / scale) / (2 scale), for any real x.

    Args:
        loc: The mean.
        scale: The mean absolute deviation, at least 0. At 0, the draw is `loc`.
    """

    entropy_pays = "unless pathwise"
    z_variance, z_entropy = 2.0, 1 + math.log(2)

    def z_log_density(self, z: Array) -> Array:
        return -np.abs(z) - math.log(2)

    def z_cdf(self, z: Array) -> Array:
        return _laplace_cdf(z)

    def z_log_cdf(self, z: Array) -> Array:
        return _laplace_log_cdf(z)

    def z_icdf(self, u: Array) -> Array:
        return _laplace_icdf(u)


class Logistic(LocationScale):
    """The logistic distribution, whose CDF is a sigmoid.

    Density: exp(−z) / (scale (1 + exp(−z))²), where z = (x − loc) / scale, for any real x.

    Args:
        loc: The mean.
        scale: The standard deviation times √3 / π, at least 0. At 0, the draw is `loc`.
    """

    entropy_pays = "unless pathwise"
    z_variance, z_entropy = math.pi**2 / 3, 2.0

    def z_log_density(self, z: Array) -> Array:
        return -softplus(z) - softplus(-z)

    def z_cdf(self, z: Array) -> Array:
        return sigmoid(z)

    def z_log_cdf(self, z: Array) -> Array:
        return -softplus(-z)

    def z_icdf(self, u: Array) -> Array:
        return special.logit(u)


class Gumbel(LocationScale):
    """The Gumbel distribution of a maximum (type I extreme value).

    Density: exp(−z − exp(−z)) / scale, where z = (x − loc) / scale, for any real x.

    Args:
        loc: The mode.
        scale: The standard deviation times √6 / π, at least 0. At 0, the draw is `loc`.
    """

    entropy_pays = "unless pathwise"
    z_mean, z_variance, z_entropy = np.euler_gamma, math.pi**2 / 6, 1 + np.euler_gamma

    def z_log_density(self, z: Array) -> Array:
        return -z - np.exp(-z)

    def _tail(self, value: Array, upper: bool) -> Array:
        log_cdf = self._log_tail(value, upper=False)
        return -np.expm1(log_cdf) if upper else np.exp(log_cdf)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        z = standardised(value, self.loc, self.scale)
        return log_rise(-z) if upper else -np.exp(-z)

    def z_icdf(self, u: Array) -> Array:
        return -np.log(-np.log(u))


@smooth
def _cauchy_cdf(z: Array) -> Array:
    return np.arctan2(1.0, -z) / math.pi


@smooth
def _cauchy_icdf(u: Array) -> Array:
    """Return tan π(u − ½), as a quotient whose divisor is precise in both tails."""
    return np.sin(math.pi * (u - 0.5)) / np.sin(math.pi * where(u < 0.5, u, 1 - u))


class Cauchy(LocationScale):
    """The Cauchy distribution, whose mean is NaN and whose variance is infinite.

    Density: 1 / (π scale (1 + z²)), where z = (x − loc) / scale, for any real x.

    Args:
        loc: The median.
        scale: Half the interquartile range, at least 0. At 0, the draw is `loc`.
    """

    entropy_pays = "unless pathwise"
    z_mean, z_variance, z_entropy = np.nan, np.inf, math.log(4 * math.pi)

    def z_log_density(self, z: Array) -> Array:
        return -log1p_square(z) - math.log(math.pi)

    def z_cdf(self, z: Array) -> Array:
        return _cauchy_cdf(z)

    def z_icdf(self, u: Array) -> Array:
        return _cauchy_icdf(u)


class StudentT(LocationScale):
    """Student's t distribution, shifted and scaled.

    Density: (1 + z² / df)^(−(df + 1) / 2) / (scale √df B(df / 2, 1 / 2)), where z = (x − loc) / scale, for any real x.

    The mean and the variance are NaN for df ≤ 1, and the variance is infinite for 1 < df ≤ 2.

    Args:
        df: The degrees of freedom, above 0 and not necessarily whole.
        loc: The median.
        scale: The scale, at least 0. At 0, the draw is `loc`.
    """

    entropy_pays = "always"

    def __init__(self, df: Array, loc: Array = 0.0, scale: Array = 1.0) -> None:
        self.df = self.argument("df", df, "positive")
        super().__init__(loc, scale)

    def z_draw(self, noise: Noise, shape: Shape) -> Array:
        half = 0.5 * upcast(self.df)
        return noise.normal(shape) * np.exp(0.5 * (np.log(half) - log_gamma_draw(half, noise, shape)))

    def z_log_density(self, z: Array) -> Array:
        return log_student_density(upcast(self.df), z)

    def z_cdf(self, z: Array) -> Array:
        return special.stdtr(self.df, z)

    def z_log_cdf(self, z: Array) -> Array:
        return log_stdtr(self.df, z)

    def z_icdf(self, u: Array) -> Array:
        return special.stdtrit(self.df, u)

    def _mean(self) -> Array:
        return where_positive(self.df - 1, self.loc, np.nan)

    def _variance(self) -> Array:
        return where_positive(
            self.df - 1, where_positive(self.df - 2, self.scale**2 * self.df / (self.df - 2), np.inf), np.nan
        )

    def _entropy(self) -> Array:
        df = upcast(self.df)
        digammas = np.log1p(1 / df) - log_minus_digamma(0.5 * (df + 1)) + log_minus_digamma(0.5 * df)
        return np.log(self.scale) + 0.5 * (df + 1) * digammas - log_student_peak(df)
