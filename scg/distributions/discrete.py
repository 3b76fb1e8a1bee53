"""Distributions on two outcomes, and on classes."""

import math
from typing import NamedTuple

import numpy as np

from scg.distributions.base import Distribution, TwoTailed, is_infinite, log_tail_probability, off_simplex
from scg.errors import GraphError
from scg.frontend.functions import log_softmax, logsumexp
from scg.ir.decompose.formulas import Formula, downcast, quiet, smooth, upcast
from scg.ir.expr import FLOAT64, INT, Array, Expr, Shape
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.ops.elementwise import (
    Elementwise,
    absorbing_mul,
    as_expr,
    cast,
    less,
    outcome_mul,
    promote,
    sigmoid,
    softplus,
    where,
)
from scg.ir.ops.lookup import gather
from scg.ir.ops.noise import Noise
from scg.ir.ops.shapes import pad_rank
from scg.ir.ops.sorting import bisect
from scg.ir.smoothness import SMOOTH

_BELOW_INFINITY = Interval((-np.inf, 0), (np.inf, -1))
_FEW_CLASSES, _GROUP = 128, 16


def _check_probs_or_logits(distribution: Distribution, probs: Array, logits: Array) -> None:
    if (probs is None) == (logits is None):
        raise GraphError(f"{type(distribution).__name__} needs exactly one of `probs=` and `logits=`.")


def not_whole(value: Array, largest: Array) -> Array:
    """Return where the value is not a whole number from 0 to `largest`."""
    wrong = (value < 0) | (np.floor(value) < value)
    return wrong if is_infinite(largest) else wrong | (value > largest)


class Odds(NamedTuple):
    """The probabilities p of success and q of failure, and their logarithms, each precise however small it is."""

    p: Array
    q: Array
    log_p: Array
    log_q: Array
    logit: Array


@quiet
def odds_of(
    distribution: Distribution, probs: Array, logits: Array, domain: Interval = UNIT, prepare: Formula = np.positive
) -> tuple[Odds, tuple[Array, ...]]:
    """Declare `probs` or `logits`, and return its `Odds` and the distribution's vanishing probabilities.

    `domain` is that of `probs`, and `prepare` converts the argument before any formula uses it.
    """
    _check_probs_or_logits(distribution, probs, logits)
    if isinstance(probs, Expr) and probs.op is sigmoid:  # which rounds to 1 long before its logit overflows
        probs, logits = None, probs.args[0]
    if probs is None:
        x = prepare(
            distribution.argument("logits", logits, Interval((-np.inf, domain.low[1]), (np.inf, domain.high[1])))
        )
        return Odds(sigmoid(x), sigmoid(-x), -softplus(-x), -softplus(x), x), ()
    p = prepare(distribution.argument("probs", probs, domain))
    odds = Odds(p, 1 - p, np.log(p), np.log1p(-p), np.log(p) - np.log1p(-p))
    return odds, tuple(probability for probability, end in zip(odds, domain) if not end[1])


def _bernoulli_residual(value: Array, logit: Array) -> Array:
    """Return value − sigmoid(logit), without rounding a small probability's complement to 1."""
    likely, small = logit >= 0, sigmoid(-np.abs(logit))
    return (value - likely) + where(likely, small, -small)


def _bernoulli_log_pmf(value: Array, logit: Array) -> Array:
    return absorbing_mul(value - (logit >= 0), logit) - np.log1p(np.exp(-np.abs(logit)))


# Primitives, as their formulas have steps at a logit of 0 that cancel, and that derivatives would miss.
_BERNOULLI_RESIDUAL = Elementwise(
    "bernoulli_residual",
    _bernoulli_residual,
    [lambda _, v, x: 1, lambda _, v, x: -sigmoid(x) * sigmoid(-x)],
    smoothness=SMOOTH,
    label="log_prob",
    lower=_bernoulli_residual,
)
_BERNOULLI_LOG_PMF = Elementwise(
    "bernoulli_log_pmf",
    _bernoulli_log_pmf,
    [lambda _, v, x: x, lambda _, v, x: _BERNOULLI_RESIDUAL(v, x)],
    smoothness=SMOOTH,
    label="log_prob",
    lower=_bernoulli_log_pmf,
)


class Bernoulli(TwoTailed):
    """The Bernoulli distribution: one trial, drawn as the float 1 for success or 0 for failure.

    Probability: p^x (1 − p)^(1 − x), for x = 0 or 1.

    `log_prob` also takes values between, such as grey pixels, for which it is the negated cross-entropy.

    Args:
        probs: The probability p of 1, in [0, 1]. Give either this or `logits`.
        logits: The log-odds, log(p / (1 − p)).

    Example:
        >>> g = scg.Graph()
        >>> _ = g.cost("c", 3 * g.stochastic("b", scg.Bernoulli(probs=g.param("p", 0.25))))
        >>> round(float(scg.surrogate(g).grad()["p"]), 6)  # marginalised, so exact
        3.0
    """

    entropy_pays = "always"
    discrete = True

    def __init__(self, *, probs: Array = None, logits: Array = None) -> None:
        self.odds, self._vanishing = odds_of(self, probs, logits)
        self.probs, self.logits = self.odds.p, self.odds.logit

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return as_expr(noise.uniform(shape) < self.probs, "f")

    def log_density(self, value: Array) -> Array:
        if not self._vanishing:
            return _BERNOULLI_LOG_PMF(value, self.logits)
        return absorbing_mul(1 - value, self.odds.log_q) + absorbing_mul(value, self.odds.log_p)

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        return self._vanishing

    def _mean(self) -> Array:
        return self.probs

    def _variance(self) -> Array:
        return self.odds.p * self.odds.q

    def _entropy(self) -> Array:
        return -outcome_mul(self.odds.q, self.odds.log_q) - outcome_mul(self.odds.p, self.odds.log_p)

    def _tail(self, value: Array, upper: bool) -> Array:
        return self.odds.p if upper else self.odds.q

    def _log_tail(self, value: Array, upper: bool) -> Array:
        return self.odds.log_p if upper else self.odds.log_q

    def _icdf(self, u: Array) -> Array:
        return u > self.odds.q


def _linear_search(weights: Array, uniform: Expr) -> Array:
    """Draw a class by inversion. The threshold is above 0 and at most the total, so a weight of 0 is never drawn."""
    cumulative = np.cumsum(weights, -1)
    return np.sum(cumulative < uniform[..., None] * cumulative[..., -1:], -1)


def _binary_search(weights: Array, uniform: Expr) -> Expr:
    """Draw one of many classes by inversion, in float64, as float32 sums would be too coarse."""
    cumulative = as_expr(np.cumsum(upcast(weights), -1))
    return bisect(cumulative, uniform * cumulative[..., -1], less)


class Classes(Distribution):
    """The base of distributions over the classes on the last axis of `probs` or `logits`, which it normalises."""

    discrete = True

    def __init__(self, *, probs: Array = None, logits: Array = None) -> None:
        _check_probs_or_logits(self, probs, logits)
        self._from_probs = probs is not None
        with np.errstate(divide="ignore"):
            if self._from_probs:
                weights = self._weights = self.argument("probs", probs, NONNEGATIVE, event_axes=1)
                self._total = self.require("The sum of `probs`", weights.sum(-1, keepdims=True), POSITIVE)
                self.probs = weights / self._total
                self.logits = np.log(self.probs)
            else:
                scores = self.argument("logits", logits, _BELOW_INFINITY, event_axes=1)
                self.require("The largest of `logits`", scores.max(-1, keepdims=True), REAL)
                self.logits = log_softmax(scores)
                self.probs = self._weights = np.exp(self.logits)
                self._total = 1.0
        self.classes = self.probs.shape[-1]

    def _draw_index(self, noise: Noise, shape: Shape) -> Array:
        if self.classes <= _FEW_CLASSES:
            return _linear_search(self.probs, noise.uniform(shape))
        if math.prod(shape) * _GROUP >= self.probs.size:
            return _binary_search(self.probs, noise.uniform(shape, FLOAT64))
        # Running sums are slow. For few draws, it takes fewer of them to draw a group and then a class within it.
        padded = np.pad(self._weights, [(0, 0)] * (self.probs.ndim - 1) + [(0, -self.classes % _GROUP)])
        groups = padded.reshape(*padded.shape[:-1], padded.shape[-1] // _GROUP, _GROUP)
        group = _binary_search(groups.sum(-1) / self._total, noise.uniform(shape, FLOAT64))
        within = gather(as_expr(groups), group[..., None, None], -2)[..., 0, :] / self._total
        return group * _GROUP + _linear_search(downcast(within), noise.uniform(shape))

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        return (self._weights,) if self._from_probs else ()

    def _entropy(self) -> Array:
        return -outcome_mul(self.probs, self.logits).sum(-1)


@smooth
def _log_weighted_sum(weights: Array, logs: Array) -> Array:
    """Return log Σ weights · exp(logs) over the last axis, without overflow."""
    peak = where(weights > 0, logs, -np.inf).max(-1, keepdims=True)
    peak = where(np.isfinite(peak), peak, 0.0)
    return peak[..., 0] + np.log(absorbing_mul(weights, np.exp(logs - peak)).sum(-1))


class Categorical(Classes, TwoTailed):
    """The categorical distribution: one of K classes, drawn as an integer that can index an array.

    Probability: pₖ, for k = 0, 1, …, K − 1.

    Args:
        probs: Non-negative weights of the classes on the last axis. p is them divided by their sum.
        logits: Instead of `probs`, with p = softmax(logits). A logit of −∞ masks a class.

    Example:
        >>> d = scg.Categorical(probs=[[1, 3], [1, 1]])
        >>> d.batch_shape, d.mean.tolist()
        ((2,), [0.75, 0.5])
    """

    entropy_pays = "always"

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._draw_index(noise, shape)

    def log_density(self, value: Array) -> Array:
        if not (isinstance(value, Expr) or isinstance(self.logits, Expr)):
            return absorbing_mul(value[..., None] == np.arange(self.classes), self.logits).sum(-1)
        table, value = promote([self.logits, value])
        ndim = max(table.ndim, value.ndim + 1)
        return gather(pad_rank(table, ndim), cast(value, INT)[..., None], -1)[..., 0]

    def bounds(self) -> tuple[Array, Array]:
        return 0, self.classes - 1

    def outside(self, value: Array) -> Array:
        return not_whole(value, self.classes - 1) | np.isnan(value)

    def _mean(self) -> Array:
        return (self.probs * np.arange(self.classes)).sum(-1)

    def _variance(self) -> Array:
        return (self.probs * np.square(np.arange(self.classes) - self.mean[..., None])).sum(-1)

    def _in_tail(self, value: Array, upper: bool) -> Array:
        return (np.greater if upper else np.less_equal)(np.arange(self.classes), value[..., None])

    def _tail(self, value: Array, upper: bool) -> Array:
        return where(self._in_tail(value, upper), self.probs, 0.0).sum(-1)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        log_tail = self.log_average(where(self._in_tail(value, upper), 0.0, -np.inf))
        return log_tail_probability(self._tail(value, upper), self._tail(value, not upper), log_tail)

    def log_average(self, logs: Array) -> Array:
        """Return log Σ probs · exp(logs). A probability of 0 keeps its derivative, which its logarithm would lose.

        Args:
            logs: A value for each class, on the last axis.
        """
        return _log_weighted_sum(self.probs, logs) if self._from_probs else logsumexp(self.logits + logs, -1)


class OneHotCategorical(Classes):
    """The categorical distribution, drawn as a vector of floats that is 1 at the class and 0 elsewhere.

    Probability: ∏ pₖ^xₖ, for one-hot vectors x.

    `log_prob` also takes any other point of the simplex, for which it is the negated cross-entropy.

    Args:
        probs: Non-negative weights of the classes on the last axis. p is them divided by their sum.
        logits: Instead of `probs`, with p = softmax(logits). A logit of −∞ masks a class.
    """

    entropy_pays = "always"

    @property
    def event_shape(self) -> Shape:  # type: ignore[override]
        return (self.classes,)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return as_expr(self._draw_index(noise, shape)[..., None] == np.arange(self.classes), "f")

    def log_density(self, value: Array) -> Array:
        return absorbing_mul(value, self.logits).sum(-1)

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, 1.0

    def outside(self, value: Array) -> Array:
        return off_simplex(value)

    def _mean(self) -> Array:
        return self.probs

    def _variance(self) -> Array:
        return self.probs * (1 - self.probs)
