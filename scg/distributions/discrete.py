"""Distributions on whole numbers and classes."""

from typing import Any

import numpy as np
from scipy import special

from scg.distributions.base import EXTENDED_REAL, Distribution, as_float
from scg.errors import GraphError
from scg.frontend.functions import log_softmax
from scg.ir.elementwise import Elementwise, as_expr, cast, expect, promote, sigmoid, softplus, weigh, where
from scg.ir.expr import FLOAT64, INT, Array, Expr, Shape
from scg.ir.formulas import smooth
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.lookup import gather
from scg.ir.noise import Noise
from scg.ir.shapes import pad_rank

_BELOW_INFINITY = Interval((-np.inf, 0), (np.inf, -1))
_EXACT_COUNTS = Interval.closed(0.0, 1e15)  # float64 holds each whole number up to here


def _one_of(distribution: Distribution, probs: Array, logits: Array) -> None:
    if (probs is None) == (logits is None):
        raise GraphError(f"{type(distribution).__name__} needs exactly one of `probs=` and `logits=`.")


def _not_whole(value: Array, largest: float) -> Array:
    return (value < 0) | (value > largest) | (np.floor(value) < value)


def _surprise(value: Array, logit: Array) -> Array:
    """value − sigmoid(logit), without rounding a small probability's complement to 1."""
    likely, small = logit >= 0, sigmoid(-np.abs(logit))
    return (value - likely) + where(likely, small, -small)


def _coin_log_mass(value: Array, logit: Array) -> Array:
    return weigh(value - (logit >= 0), logit) - np.log1p(np.exp(-np.abs(logit)))


# Primitives, as their formulas have steps at a logit of 0 that cancel, and that derivatives would miss.
_SURPRISE = Elementwise(
    "log_prob", _surprise, [lambda _, v, x: 1, lambda _, v, x: -sigmoid(x) * sigmoid(-x)], lower=_surprise
)
_COIN_LOG_MASS = Elementwise(
    "log_prob", _coin_log_mass, [lambda _, v, x: x, lambda _, v, x: _SURPRISE(v, x)], lower=_coin_log_mass
)


class Bernoulli(Distribution):
    """Draws are the floats 0 and 1. `log_prob` also takes values between, such as grey pixels."""

    discrete = True

    def __init__(self, *, probs: Array = None, logits: Array = None) -> None:
        _one_of(self, probs, logits)
        if isinstance(probs, Expr) and probs.op is sigmoid:  # which rounds to 1 long before its logit overflows
            probs, logits = None, probs.args[0]
        self._from_probs = probs is not None
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._from_probs:
                self.probs = self.argument("probs", probs, UNIT)
                self.complement = 1 - self.probs
                self.log_probs = np.log1p(-self.probs), np.log(self.probs)
                self.logits = self.log_probs[1] - self.log_probs[0]
            else:
                self.logits = self.argument("logits", logits, EXTENDED_REAL)
                self.probs, self.complement = sigmoid(self.logits), sigmoid(-self.logits)
                self.log_probs = -softplus(self.logits), -softplus(-self.logits)

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        return as_expr(noise.uniform(shape) < self.probs, "f")

    def log_density(self, value: Array) -> Array:
        if not self._from_probs:
            return _COIN_LOG_MASS(value, self.logits)
        return weigh(1 - value, self.log_probs[0]) + weigh(value, self.log_probs[1])

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def edges(self) -> tuple[Array, ...]:
        return (self.probs, self.complement) if self._from_probs else ()

    @property
    def mean(self) -> Any:
        return self.probs

    @property
    def variance(self) -> Any:
        return self.probs * self.complement

    def entropy(self) -> Any:
        return -expect(self.complement, self.log_probs[0]) - expect(self.probs, self.log_probs[1])

    def cdf(self, value: Array) -> Any:
        value = as_float(value)
        return where(value < 0, 0.0, where(value < 1, self.complement, 1.0))


class _Classes(Distribution):
    """The classes lie on the last axis. `probs` is divided by its sum, and a logit of −∞ masks a class."""

    discrete = True

    def __init__(self, *, probs: Array = None, logits: Array = None) -> None:
        _one_of(self, probs, logits)
        self._from_probs = probs is not None
        with np.errstate(divide="ignore"):
            if self._from_probs:
                weights = self._weights = self.argument("probs", probs, NONNEGATIVE, event_axes=1)
                self.probs = weights / self.require("The sum of `probs`", weights.sum(-1, keepdims=True), POSITIVE)
                self.logits = np.log(self.probs)
            else:
                scores = self.argument("logits", logits, _BELOW_INFINITY, event_axes=1)
                self.require("The largest of `logits`", scores.max(-1, keepdims=True), REAL)
                self.logits = log_softmax(scores)
                self.probs = np.exp(self.logits)
        self.classes = self.probs.shape[-1]

    def _draw_index(self, noise: Noise, shape: Shape) -> Expr:
        # The threshold is above zero and at most the total, so a class of probability 0 is never drawn.
        running = np.cumsum(self.probs, -1)
        return np.sum(running < noise.uniform(shape)[..., None] * running[..., -1:], -1)

    def edges(self) -> tuple[Array, ...]:
        return (self._weights,) if self._from_probs else ()

    def entropy(self) -> Any:
        return -expect(self.probs, self.logits).sum(-1)


class Categorical(_Classes):
    """Draws are integers."""

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        return self._draw_index(noise, shape)

    def log_density(self, value: Array) -> Array:
        if not (isinstance(value, Expr) or isinstance(self.logits, Expr)):
            return weigh(value[..., None] == np.arange(self.classes), self.logits).sum(-1)
        table, value = promote([self.logits, value])
        ndim = max(table.ndim, value.ndim + 1)
        return gather(pad_rank(table, ndim), cast(value, INT)[..., None], -1)[..., 0]

    def bounds(self) -> tuple[Array, Array]:
        return 0, self.classes - 1

    def outside(self, value: Array) -> Array:
        return _not_whole(value, self.classes - 1) | np.isnan(value)

    @property
    def mean(self) -> Any:
        return (self.probs * np.arange(self.classes)).sum(-1)

    @property
    def variance(self) -> Any:
        return (self.probs * np.square(np.arange(self.classes) - self.mean[..., None])).sum(-1)


class OneHotCategorical(_Classes):
    """Draws are floats, with a last axis that is one at the class and zero elsewhere."""

    @property
    def event_shape(self) -> Shape:  # type: ignore[override]
        return (self.classes,)

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        return as_expr(self._draw_index(noise, shape)[..., None] == np.arange(self.classes), "f")

    def log_density(self, value: Array) -> Array:
        return weigh(value, self.logits).sum(-1)

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def outside(self, value: Array) -> Array:
        return np.any(value < 0, -1) | (np.abs(value.sum(-1) - 1) > 1e-4)

    @property
    def mean(self) -> Any:
        return self.probs

    @property
    def variance(self) -> Any:
        return self.probs * (1 - self.probs)


def _poisson_quantile(u: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """The least k with P(X ≤ k) ≥ u: a Cornish-Fisher guess, then single steps until it is right."""
    shape, dtype = np.broadcast_shapes(u.shape, rate.shape), u.dtype
    u, rate = (np.broadcast_to(x, shape).astype(FLOAT64).ravel() for x in (u, rate))
    valid = _EXACT_COUNTS.contains(rate)
    z = special.ndtri(u)
    k = np.where(valid, np.maximum(np.rint(rate + np.sqrt(rate) * z + (z * z - 1) / 6), 0), np.nan)
    rising = np.flatnonzero(valid)
    falling = rising[k[rising] > 0]
    while (falling := falling[special.pdtr(k[falling] - 1, rate[falling]) >= u[falling]]).size:
        k[falling] -= 1
        falling = falling[k[falling] > 0]
    while (rising := rising[special.pdtr(k[rising], rate[rising]) < u[rising]]).size:
        k[rising] += 1
    return k.reshape(shape).astype(dtype)


_POISSON_QUANTILE = Elementwise("Poisson", _poisson_quantile, interval=NONNEGATIVE)


class Poisson(Distribution):
    """Draws are whole numbers, held as floats."""

    discrete = True

    def __init__(self, rate: Array) -> None:
        self.rate = self.argument("rate", rate, _EXACT_COUNTS)

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        return _POISSON_QUANTILE(noise.uniform(shape), self.rate)

    def log_density(self, value: Array) -> Array:
        # The three terms nearly cancel at large rates, which float32 would not survive.
        if isinstance(value, Expr) or isinstance(self.rate, Expr):
            value, rate = promote([value, self.rate])
            return cast(self._log_mass(cast(value, FLOAT64), cast(rate, FLOAT64)), value.dtype)
        return self._log_mass(value.astype(FLOAT64), self.rate.astype(FLOAT64))

    @staticmethod
    def _log_mass(value: Array, rate: Array) -> Array:
        return special.xlogy(value, rate) - rate - special.gammaln(np.abs(value) + 1)

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, np.inf

    def outside(self, value: Array) -> Array:
        return _not_whole(value, np.inf)

    def edges(self) -> tuple[Array, ...]:
        return (self.rate,)

    @property
    def mean(self) -> Any:
        return self.rate

    @property
    def variance(self) -> Any:
        return self.rate

    def entropy(self) -> Any:
        return _poisson_entropy(self.rate)


@smooth
def _poisson_entropy(mean: Array) -> Any:
    """There is no closed form: a sum over the outcomes for small rates, else the asymptotic series."""
    small, counts = mean < 200, np.arange(400.0)
    rate = where(small, mean, 1.0)[..., None]
    with np.errstate(divide="ignore", invalid="ignore"):
        log_mass = special.xlogy(counts, rate) - rate - special.gammaln(counts + 1)
    r = 1 / where(small, 1.0, mean)
    series = 0.5 * np.log(2 * np.pi * np.e / r) - r * (1 / 12 + r * (1 / 24 + r * (19 / 360 + r * 9 / 80)))
    return where(small, -expect(np.exp(log_mass), log_mass).sum(-1), series)
