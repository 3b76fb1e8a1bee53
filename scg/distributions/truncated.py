"""The truncated normal distribution: in float64 and in log space, so that it holds far out in a tail."""

import math

import numpy as np
from scipy import special

from scg.distributions.base import EXTENDED_REAL, TwoTailed, log_tail_probability
from scg.ir.decompose.formulas import polynomial, quiet, smooth, standardised, upcast
from scg.ir.expr import FLOAT64, Array, Shape
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import where, within
from scg.ir.ops.noise import Noise
from scg.ir.ops.special import LOG_SQRT_2PI, log1mexp

_FAR = 40.0  # standard deviations: beyond them lies less than the smallest float
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)


@smooth
def _standard_ends(loc: Array, scale: Array, low: Array, high: Array, which: int) -> Array:
    """Return the lower (`which` = 0) or upper end, in standard deviations from `loc`.

    An infinite end is replaced by a finite one that cuts nothing off. At a scale of 0, so is any end but `loc`.
    """
    gaps = (where(np.isinf(end), loc, end) - loc for end in (low, high))
    a, b = (where(scale == 0, _FAR * np.sign(gap), gap / scale) for gap in gaps)
    if which:
        return where(np.isinf(high), np.maximum(a, 0) + _FAR, b)
    return where(np.isinf(low), np.minimum(b, 0) - _FAR, a)


def _mirrored(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Mirror [a, b] to lie mostly below 0, where Φ is precise. Return whether it was, and log Φ at its ends."""
    flip = a + b > 0
    return flip, special.log_ndtr(where(flip, -b, a)), special.log_ndtr(where(flip, -a, b))


@smooth
def _log_normal_probability(a: Array, b: Array) -> Array:
    """Return log(Φ(b) − Φ(a))."""
    _, lower, upper = _mirrored(a, b)
    return upper + log1mexp(lower - upper)


@smooth
def _standard_quantile(a: Array, b: Array, u: Array) -> Array:
    """Return the quantile u of a standard normal that is truncated to [a, b]."""
    flip, lower, upper = _mirrored(a, b)
    u, rest = where(flip, 1 - u, u), where(flip, u, 1 - u)
    z = special.ndtri_exp(upper + np.log(u + rest * np.exp(lower - upper)))
    return where(flip, -z, z)


@smooth
def _moment(a: Array, b: Array, which: str) -> Array:
    """Return the "mean", "variance" or "entropy" of a standard normal that is truncated to [a, b].

    It uses quadrature around the mode, as the closed forms cancel in a tail and on a narrow interval.
    """
    mode = np.clip(0.0, a, b)[..., None]
    reach = 2 * _FAR / (np.abs(mode) + np.sqrt(mode * mode + 2 * _FAR))  # where the density has fallen by e^40
    left, right = np.maximum(a[..., None] - mode, -reach), np.minimum(b[..., None] - mode, reach)
    offset = left + (right - left) * (0.5 * (_NODES + 1))
    log_drop = offset * (mode + 0.5 * offset)
    weights = (right - left) * (0.5 * _WEIGHTS) * np.exp(-log_drop)

    def mean(x: Array) -> Array:
        return (weights * x).sum(-1) / weights.sum(-1)

    if which == "entropy":
        return mean(log_drop) + np.log(weights.sum(-1))
    return mode[..., 0] + mean(offset) if which == "mean" else mean(np.square(offset - mean(offset)[..., None]))


class TruncatedNormal(TwoTailed):
    """A normal distribution, conditioned to lie in an interval.

    Density: φ(z(x)) / (scale (Φ(z(high)) − Φ(z(low)))), where z(x) = (x − loc) / scale, for low ≤ x ≤ high.

    φ and Φ are the standard normal density and CDF.
    The score-function estimator is refused if a parameter moves an end.

    Args:
        loc: The mean before truncation.
        scale: The standard deviation before truncation, at least 0. At 0, the draw is `loc`, which must be inside.
        low: The lower end, in the units of x, or None for −∞.
        high: The upper end, above `low`, or None for ∞.
    """

    regular_at_ends = True

    @quiet
    def __init__(self, loc: Array = 0.0, scale: Array = 1.0, low: Array = None, high: Array = None) -> None:
        self.loc = self.argument("loc", loc)
        self.scale = self._dispersion_argument("scale", scale)
        self.low = self.argument("low", -np.inf if low is None else low, EXTENDED_REAL)
        self.high = self.argument("high", np.inf if high is None else high, EXTENDED_REAL)
        self.require("`high - low`", self.high - self.low, Interval((0.0, 1), (math.inf, 0)))
        is_empty = (self.scale == 0) & ((self.loc < self.low) | (self.loc > self.high))
        loc = self.loc + self.forbid(is_empty, "At a `scale` of 0, `loc` of TruncatedNormal must lie between the ends")
        self._loc, self._scale, *ends = map(upcast, (loc, self.scale, self.low, self.high))
        self._ends = [_standard_ends(self._loc, self._scale, *ends, which=k) for k in range(2)]

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._with_atoms(self._at_quantile(noise.uniform(shape, FLOAT64)))

    def log_density(self, value: Array) -> Array:
        z = standardised(upcast(value), self._loc, self._scale)
        log_density = -0.5 * np.square(z) - (np.log(self._scale) + LOG_SQRT_2PI + _log_normal_probability(*self._ends))
        return self._mask_point_masses(value, log_density)

    def _location(self) -> Array:
        return self.loc

    def bounds(self) -> tuple[Array, Array]:
        return self.low, self.high

    def _at_quantile(self, u: Array) -> Array:
        return within(self._loc + self._scale * _standard_quantile(*self._ends, u), self.low, self.high)

    def _mean(self) -> Array:
        return self._loc + self._scale * _moment(*self._ends, which="mean")

    def _variance(self) -> Array:
        return np.square(self._scale) * _moment(*self._ends, which="variance")

    def _entropy(self) -> Array:
        return np.log(self._scale) + _moment(*self._ends, which="entropy")

    def _as_lower_tail(self, value: Array, upper: bool) -> tuple[Array, ...]:
        """Return the standard ends and value, mirrored to make the tail the lower one, and whether it is unbounded."""
        (a, b), z = self._ends, standardised(upcast(value), self._loc, self._scale)
        return (-b, -a, -z, np.isinf(self.high)) if upper else (a, b, z, np.isinf(self.low))

    def _tail(self, value: Array, upper: bool) -> Array:
        return _standard_cdf(*self._as_lower_tail(value, upper))

    def _log_tail(self, value: Array, upper: bool) -> Array:
        log_tail = _standard_log_cdf(*self._as_lower_tail(value, upper))
        return log_tail_probability(self._tail(value, upper), self._tail(value, not upper), log_tail)

    def _icdf(self, u: Array) -> Array:
        return _at_ends(u, self.low, self.high, self._at_quantile(upcast(u)))


@smooth
def _standard_log_cdf(a: Array, b: Array, z: Array, unbounded: Array) -> Array:
    """Return log P(Z ≤ z) for a standard normal that is truncated to [a, b]."""
    return where(unbounded, special.log_ndtr(z), _log_normal_probability(a, z)) - _log_normal_probability(a, b)


@smooth
def _standard_cdf(a: Array, b: Array, z: Array, unbounded: Array) -> Array:
    """Return P(Z ≤ z). Next to a, it uses a Taylor series, whose derivatives the logarithm would lose."""
    width = z - a
    series = width * polynomial(width, [1, -a / 2, (a * a - 1) / 6, a * (3 - a * a) / 24])
    near = series * np.exp(-0.5 * a * a - LOG_SQRT_2PI - _log_normal_probability(a, b))
    is_near = ~unbounded & (width * (1 + np.abs(a)) < 1e-3)
    return where(is_near, near, np.exp(_standard_log_cdf(a, b, z, unbounded)))


@smooth
def _at_ends(u: Array, low: Array, high: Array, between: Array) -> Array:
    return where(u == 0, low, where(u == 1, high, between))
