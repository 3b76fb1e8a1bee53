"""Distributions on an interval, whose quantiles have closed forms."""

import numpy as np
from scipy import special

from scg.distributions.base import FromLogSurvival, TwoTailed
from scg.ir.decompose.formulas import smooth, upcast
from scg.ir.expr import Array, Shape
from scg.ir.interval import NONNEGATIVE
from scg.ir.ops.elementwise import absorbing_mul, sigmoid, where, within
from scg.ir.ops.noise import Noise
from scg.ir.ops.special import log1mexp


@smooth
def _nan_if_nan(value: Array) -> Array:
    return where(np.isnan(value), value, 0.0)


class Uniform(TwoTailed):
    """The continuous uniform distribution on an interval.

    Density: 1 / (high − low), for low ≤ x ≤ high.

    The score-function estimator is refused if a parameter moves an end.

    Args:
        low: The lower end.
        high: The upper end, at least `low`. If they are equal, the draw is that constant.
    """

    regular_at_ends = True

    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = self.argument("low", low), self.argument("high", high)
        self.width = self._add_dispersion(self.require("`high - low`", self.high - self.low, NONNEGATIVE))

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(self._icdf(noise.uniform(shape)))

    def log_density(self, value: Array) -> Array:
        return self._mask_point_masses(value, _nan_if_nan(value) - np.log(self.width))

    def bounds(self) -> tuple[Array, Array]:
        return self.low, self.high

    def _location(self) -> Array:
        return self.low

    def _mean(self) -> Array:
        return self.low + 0.5 * self.width

    def _variance(self) -> Array:
        return np.square(self.width) / 12

    def _entropy(self) -> Array:
        return np.log(self.width)

    def _tail(self, value: Array, upper: bool) -> Array:
        return (self.high - value if upper else value - self.low) / self.width

    def _icdf(self, u: Array) -> Array:
        return within(self.low + self.width * u, self.low, self.high)


@smooth
def _log_one_minus_power(log_x: Array, log_complement: Array, power: Array) -> Array:
    """Return log(1 − x^power) from log x and log(1 − x), also where x is so near 1 that log x has underflowed."""
    return where(log_complement < -60, log_complement + np.log(power), log1mexp(power * log_x))


class Kumaraswamy(FromLogSurvival):
    """The Kumaraswamy distribution, which resembles a beta but has a closed-form quantile.

    Density: a b x^(a − 1) (1 − x^a)^(b − 1), for 0 ≤ x ≤ 1.

    Args:
        concentration1: The shape a > 0. A larger one moves draws towards 1.
        concentration0: The shape b > 0. A larger one moves draws towards 0.
    """

    entropy_pays = "always"

    def __init__(self, concentration1: Array, concentration0: Array) -> None:
        self.concentration1 = self.argument("concentration1", concentration1, "positive")
        self.concentration0 = self.argument("concentration0", concentration0, "positive")

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._icdf(noise.uniform(shape))

    def log_density(self, value: Array) -> Array:
        a, b = self.concentration1, self.concentration0
        return np.log(a) + np.log(b) + absorbing_mul(a - 1, np.log(value)) + absorbing_mul(b - 1, self._log_rest(value))

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def _log_rest(self, value: Array) -> Array:
        """Return log(1 − value^concentration1)."""
        return _log_one_minus_power(np.log(value), np.log1p(-value), self.concentration1)

    def _moment(self, n: int) -> Array:
        """Return E[xⁿ]."""
        b = upcast(self.concentration0)
        return b * special.beta(1 + n / upcast(self.concentration1), b)

    def _mean(self) -> Array:
        return self._moment(1)

    def _variance(self) -> Array:
        return self._moment(2) - np.square(self._moment(1))

    def _entropy(self) -> Array:
        a, b = upcast(self.concentration1), upcast(self.concentration0)
        return (1 - 1 / b) + (1 - 1 / a) * (special.digamma(b + 1) + np.euler_gamma) - np.log(a) - np.log(b)

    def _log_survival(self, value: Array) -> Array:
        return self.concentration0 * self._log_rest(value)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        if upper:
            return self._log_survival(value)
        return _log_one_minus_power(self._log_rest(value), self.concentration1 * np.log(value), self.concentration0)

    def _icdf(self, u: Array) -> Array:
        """Compute the quantile through its logit, which stays precise near both 0 and 1."""
        log_rest = np.log1p(-u) / self.concentration0
        log_power = log1mexp(log_rest)
        root = 1 / self.concentration1
        return sigmoid(log_power * root - _log_one_minus_power(log_power, log_rest, root))
