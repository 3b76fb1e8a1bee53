"""The von Mises distribution of an angle."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from scg.distributions.base import Distribution
from scg.ir.decompose.formulas import Formula, differences, polynomial, smooth, upcast
from scg.ir.expr import FLOAT64, Array, Shape
from scg.ir.ops.elementwise import ONE_TURN, Elementwise, versine, where, wrap
from scg.ir.ops.noise import Noise, further_uniform
from scg.ir.ops.routines import Routine, repeat
from scg.ir.smoothness import SMOOTH_IF_VALID

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)


def _attempt(kappa: Array, u: Array, v: Array) -> tuple[Array, Array]:
    """Test a wrapped Cauchy proposal (Best and Fisher 1979). Return whether it is rejected, and tan(angle / 2)."""
    t = np.tan(math.pi * (u - 0.5)) / np.sqrt(1 + 4 * kappa)
    m = 0.5 + 2 * kappa * (t * t / (1 + t * t))
    return v > m * np.exp(1 - m), t


def _retry(_: Array, kappa: Array, u: Array, used: Array) -> Sequence[Array]:
    return *_attempt(kappa, further_uniform(u, used), further_uniform(u, used + 1)), kappa, u, used + 2


def _angle(kappa: Array, u: Array) -> Array:
    """Draw an angle about 0, by rejection."""
    return 2 * np.arctan(repeat(_retry, *_attempt(kappa, u, further_uniform(u, 0 * u)), kappa, u, 1.0))


# The series of E[cos(angle)] in κ, and of 1 less that in 1 / κ.
_NEAR_ZERO = (0, 1 / 2, 0, -1 / 16, 0, 1 / 96, 0, -11 / 6144)
_FAR_OUT = (0, 1 / 2, 1 / 8, 1 / 8, 25 / 128, 13 / 32, 1073 / 1024, 103 / 32)


@smooth
def _circular_variance(kappa: Array) -> Array:
    """Return 1 − E[cos(angle)]. Series replace the scaled Bessel functions near their kink at 0, and at a large κ."""
    mean_cos = where(kappa < 0.01, polynomial(kappa, _NEAR_ZERO), special.i1e(kappa) / special.i0e(kappa))
    return where(kappa > 200, polynomial(1 / kappa, _FAR_OUT), 1 - mean_cos)


def _log_normaliser(kappa: Array) -> Array:
    return np.log(2 * math.pi * special.i0e(kappa))


_LOG_NORMALISER = Elementwise(
    "von_mises_log_normaliser",
    _log_normaliser,
    [lambda _, kappa: -_circular_variance(kappa)],
    smoothness=SMOOTH_IF_VALID,
    label="log_prob",
    lower=_log_normaliser,
)


def _implicit_derivative(kappa: Array, angle: Array, variance: Array) -> Array:
    """Return d angle / dκ at a fixed cumulative probability F: −(∂F / ∂κ) / density, by quadrature."""
    own = versine(angle)
    heights = (versine(angle * (0.5 * (node + 1))) for node in _NODES)
    return angle * sum(0.5 * w * (h - variance) * np.exp(kappa * (own - h)) for w, h in zip(_WEIGHTS, heights))


def _second_derivative(k: int) -> Formula:
    """Return the rule that differentiates the implicit derivative in its argument k, by finite differences."""

    def partial(_: Array, *args: Array) -> Array:
        return differences(_DERIVATIVE, args, k, 1e-3 * (1 + args[0]) ** (1, -0.5, -1)[k])

    return partial


_DERIVATIVE: Routine = Routine(
    "von_mises_derivative",
    _implicit_derivative,
    [_second_derivative(k) for k in range(3)],
    smoothness=SMOOTH_IF_VALID,
    label="VonMises",
)
_ANGLE = Routine(
    "von_mises_angle",
    _angle,
    [lambda angle, kappa, _: _DERIVATIVE(kappa, angle, _circular_variance(kappa)), None],
    ONE_TURN,
    smoothness=SMOOTH_IF_VALID,
    label="VonMises",
)


class VonMises(Distribution):
    """The von Mises distribution of an angle, in radians.

    Density: exp(κ cos(x − loc)) / (2π I₀(κ)), for −π ≤ x ≤ π.

    `log_prob` takes any angle. `mean` is `loc`, and `variance` is the circular one, 1 − E[cos(x − loc)].
    A draw jumps by 2π at ±π, so it is pathwise only if `loc` is 0, or if costs take just its sine and cosine.

    Args:
        loc: The mean direction.
        concentration: κ ≥ 0. At 0, the distribution is uniform.
    """

    entropy_pays = "always"

    def __init__(self, loc: Array, concentration: Array) -> None:
        self.loc = self.argument("loc", loc)
        self.concentration = self.argument("concentration", concentration, "nonnegative")

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return wrap(self.loc + _ANGLE(self.concentration, noise.uniform(shape, FLOAT64)))

    def log_density(self, value: Array) -> Array:
        return -self.concentration * versine(upcast(value) - self.loc) - self.log_normaliser()

    def bounds(self) -> tuple[Array, Array]:
        return -math.pi, math.pi

    def outside(self, value: Array) -> Array:
        return None

    def log_normaliser(self) -> Array:
        """Return log(2π I₀(κ)) − κ, which normalises exp(κ (cos(x − loc) − 1))."""
        return _LOG_NORMALISER(upcast(self.concentration))

    def cross_entropy(self, q: "VonMises") -> Array:
        """Return −E[log p(x)], where p is this distribution.

        Args:
            q: The von Mises distribution of x.
        """
        variance = q._variance()
        return self.concentration * (variance + (1 - variance) * versine(q.loc - self.loc)) + self.log_normaliser()

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return _circular_variance(upcast(self.concentration))

    def _entropy(self) -> Array:
        return self.concentration * self._variance() + self.log_normaliser()
