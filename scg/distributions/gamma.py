"""The gamma distribution, and those whose draws are made from its draws.

All work in float64, from logarithms of the draws, which the compiler reuses where a cost takes `log`.
"""

import numpy as np
from scipy import special

from scg.distributions.base import HALF_LINE, Distribution, TwoTailed, off_simplex, where_positive
from scg.distributions.degenerate import guard_moving_zero, is_draw, structural_zeros
from scg.distributions.gamma_sampler import log_gamma_draw
from scg.frontend.functions import softmax
from scg.ir.decompose.formulas import upcast
from scg.ir.expr import Array, Shape
from scg.ir.interval import POSITIVE
from scg.ir.ops.elementwise import sigmoid, where
from scg.ir.ops.noise import Noise
from scg.ir.ops.special import log_gamma_density, log_minus_digamma
from scg.ir.ops.tails import log_betainc, log_gammainc, log_gammaincc


def gamma_log_density(a: Array, rate: Array, x: Array) -> Array:
    """Return the log-density at x of a gamma with concentration a."""
    return log_gamma_density(a, rate * x, np.log(rate) + np.log(x)) + np.log(rate)


def _log_draw(concentration: Array, noise: Noise, shape: Shape) -> Array:
    """Return the log of a standard gamma draw, guarded at a concentration of 0, where no draw shows the gradient."""
    return guard_moving_zero(concentration, log_gamma_draw(concentration, noise, shape))


class _GammaArguments(TwoTailed):
    """The base of `Gamma` and `InverseGamma`."""

    concentration: Array
    rate: Array

    def bounds(self) -> tuple[Array, Array]:
        return HALF_LINE

    def _standard_entropy(self) -> Array:
        """Return the entropy of a gamma with this concentration and a rate of 1."""
        a = upcast(self.concentration)
        return (a - 1) * log_minus_digamma(a) - log_gamma_density(a, a, np.log(a))


class Gamma(_GammaArguments):
    """The gamma distribution, whose pathwise gradient is by implicit reparameterisation.

    Density: b^a x^(a − 1) exp(−b x) / Γ(a), for x ≥ 0.

    Args:
        concentration: The shape a ≥ 0. At 0, the draw is 0.
        rate: The inverse scale b > 0. The mean is a / b.
    """

    entropy_pays = "always"

    def __init__(self, concentration: Array, rate: Array) -> None:
        self.concentration = self._dispersion_argument("concentration", concentration)
        self.rate = self.argument("rate", rate, "positive")

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(np.exp(_log_draw(self.concentration, noise, shape) - np.log(upcast(self.rate))))

    def log_density(self, value: Array) -> Array:
        return self._mask_point_masses(
            value, gamma_log_density(upcast(self.concentration), upcast(self.rate), upcast(value))
        )

    def _mean(self) -> Array:
        return self.concentration / self.rate

    def _variance(self) -> Array:
        return self.concentration / self.rate / self.rate

    def _entropy(self) -> Array:
        return self._standard_entropy() - np.log(self.rate)

    def _tail(self, value: Array, upper: bool) -> Array:
        return (special.gammaincc if upper else special.gammainc)(self.concentration, upcast(self.rate) * value)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        return (log_gammaincc if upper else log_gammainc)(self.concentration, upcast(self.rate) * value)

    def _icdf(self, u: Array) -> Array:
        return special.gammaincinv(self.concentration, upcast(u)) / self.rate


class Chi2(Gamma):
    """The chi-squared distribution, which is Gamma(df / 2, 1 / 2).

    Density: x^(df/2 − 1) exp(−x / 2) / (2^(df/2) Γ(df / 2)), for x ≥ 0.

    Args:
        df: The degrees of freedom, at least 0 and not necessarily whole. At 0, the draw is 0.
    """

    def __init__(self, df: Array) -> None:
        self.df = self._dispersion_argument("df", df)
        self.concentration, self.rate = 0.5 * self.df, np.float64(0.5)


class InverseGamma(_GammaArguments):
    """The inverse gamma distribution: that of 1 / y for y ~ Gamma(concentration, rate).

    Density: b^a x^(−a − 1) exp(−b / x) / Γ(a), for x > 0.

    The mean is infinite for a ≤ 1, and the variance for a ≤ 2.

    Args:
        concentration: The shape a > 0.
        rate: The rate b ≥ 0 of y, which is the scale of x. At 0, the draw is 0.
    """

    entropy_pays = "always"

    def __init__(self, concentration: Array, rate: Array) -> None:
        self.concentration = self.argument("concentration", concentration, "positive")
        self.rate = self._dispersion_argument("rate", rate)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(np.exp(np.log(upcast(self.rate)) - log_gamma_draw(self.concentration, noise, shape)))

    def log_density(self, value: Array) -> Array:
        a, log_rate = upcast(self.concentration), np.log(upcast(self.rate))
        log_y = log_rate - np.log(upcast(value))
        log_density = log_gamma_density(a + 2, np.exp(log_y), log_y) + (np.log(a) + np.log1p(a) - log_rate)
        return self._mask_point_masses(value, log_density)

    def _mean(self) -> Array:
        return where_positive(self.concentration - 1, self.rate / (self.concentration - 1), np.inf)

    def _variance(self) -> Array:
        a = self.concentration
        return where_positive(a - 2, np.square(self.rate / (a - 1)) / (a - 2), np.inf)

    def _entropy(self) -> Array:
        return self._standard_entropy() + np.log(self.rate) - 2 * special.digamma(upcast(self.concentration))

    def _tail(self, value: Array, upper: bool) -> Array:
        return (special.gammainc if upper else special.gammaincc)(self.concentration, upcast(self.rate) / value)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        return (log_gammainc if upper else log_gammaincc)(self.concentration, upcast(self.rate) / value)

    def _icdf(self, u: Array) -> Array:
        return self.rate / special.gammainccinv(self.concentration, upcast(u))


# A Dirichlet density is that of independent gammas with rate Σ a, over that of their sum at 1.
# Written so, no large terms cancel.


def _coordinate_term(a: Array, total: Array, x: Array, log_x: Array) -> Array:
    """Return one coordinate's term of a Dirichlet log-density: that of Gamma(a, total) at x."""
    return log_gamma_density(a, total * x, np.log(total) + log_x) + np.log(total)


def _expected_coordinate_term(a: Array, total: Array, q_a: Array, q_total: Array) -> Array:
    """Return the mean of `_coordinate_term` under a Dirichlet whose concentration there is `q_a`, of `q_total`."""
    below_log_mean = log_minus_digamma(q_a) - log_minus_digamma(q_total)
    return _coordinate_term(a, total, q_a / q_total, np.log(q_a) - np.log(q_total)) - (a - 1) * below_log_mean


def _total_term(total: Array) -> Array:
    """Return the log-density at 1 of the sum of the gammas."""
    return _coordinate_term(total, total, 1.0, 0.0)


class Beta(TwoTailed):
    """The beta distribution, whose pathwise gradient is by implicit reparameterisation.

    Density: x^(a − 1) (1 − x)^(b − 1) / B(a, b), for 0 ≤ x ≤ 1.

    Args:
        concentration1: The shape a ≥ 0. The mean is a / (a + b).
        concentration0: The shape b ≥ 0. If one of the two is 0, the draw is the mean. They cannot both be.
    """

    entropy_pays = "always"

    def __init__(self, concentration1: Array, concentration0: Array) -> None:
        self.concentration1 = self._dispersion_argument("concentration1", concentration1)
        self.concentration0 = self._dispersion_argument("concentration0", concentration0)
        self._a, self._b = upcast(self.concentration1), upcast(self.concentration0)
        self._total = self._a + self._b
        self.require("The sum of the concentrations", self._total, POSITIVE)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(sigmoid(_log_draw(self._a, noise, shape) - _log_draw(self._b, noise, shape)))

    def log_density(self, value: Array) -> Array:
        x, n = upcast(value), self._total
        terms = _coordinate_term(self._a, n, x, np.log(x)) + _coordinate_term(self._b, n, 1 - x, np.log1p(-x))
        return self._mask_point_masses(value, terms - _total_term(n))

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def cross_entropy(self, q: "Beta") -> Array:
        """Return −E[log p(x)], where p is this distribution.

        Args:
            q: The beta distribution of x.
        """
        ones, zeros = (
            _expected_coordinate_term(a, self._total, b, q._total) for a, b in ((self._a, q._a), (self._b, q._b))
        )
        return _total_term(self._total) - ones - zeros

    def _mean(self) -> Array:
        return self._a / self._total

    def _variance(self) -> Array:
        return self._mean() * (self._b / self._total) / (self._total + 1)

    def _entropy(self) -> Array:
        return self.cross_entropy(self)

    def _tail(self, value: Array, upper: bool) -> Array:
        return (special.betaincc if upper else special.betainc)(self._a, self._b, value)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        x = upcast(value)
        return log_betainc(self._b, self._a, 1 - x, x) if upper else log_betainc(self._a, self._b, x, 1 - x)

    def _icdf(self, u: Array) -> Array:
        return special.betaincinv(self._a, self._b, u)


class Dirichlet(Distribution):
    """The Dirichlet distribution of a vector of probabilities, on the last axis.

    Density: Γ(Σ aᵢ) ∏ xᵢ^(aᵢ − 1) / Γ(aᵢ), for xᵢ ≥ 0 that sum to 1.

    Args:
        concentration: The shapes aᵢ ≥ 0 on the last axis, with a positive sum. Where one is 0, so is the draw.
    """

    entropy_pays = "always"

    def __init__(self, concentration: Array) -> None:
        self.concentration = self._dispersion_argument("concentration", concentration, event_axes=1)
        self.event_shape = self.concentration.shape[-1:]
        self._a = upcast(self.concentration)
        self._total = self._a.sum(-1, keepdims=True)
        self.require("The sum of `concentration`", self._total, POSITIVE)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(softmax(_log_draw(self._a, noise, shape + self.event_shape)))

    def log_density(self, value: Array) -> Array:
        x, n = upcast(value), self._total
        excess = n * (x.sum(-1, keepdims=True) - 1)  # so that the derivative is (a − 1) / x in each coordinate
        terms, absent = (
            _coordinate_term(self._a, n, x, np.log(x)),
            structural_zeros(self._a) if is_draw(value) else None,
        )
        terms = terms if absent is None else where(absent, 0.0, terms)
        return terms.sum(-1) + (excess - _total_term(n))[..., 0]

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def outside(self, value: Array) -> Array:
        return off_simplex(value)

    def cross_entropy(self, q: "Dirichlet") -> Array:
        """Return −E[log p(x)], where p is this distribution.

        Args:
            q: The Dirichlet distribution of x.
        """
        return _total_term(self._total)[..., 0] - _expected_coordinate_term(self._a, self._total, q._a, q._total).sum(
            -1
        )

    def _mean(self) -> Array:
        return self._a / self._total

    def _variance(self) -> Array:
        return self._mean() * ((self._total - self._a) / self._total) / (self._total + 1)

    def _entropy(self) -> Array:
        return self.cross_entropy(self)
