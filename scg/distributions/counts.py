"""Distributions of counts. Draws are whole numbers, held as floats."""

from typing import Any

import numpy as np
from scipy import special

from scg.distributions.base import HALF_LINE, Distribution, FromLogSurvival, TwoTailed, as_count
from scg.distributions.count_samplers import binomial_draw, poisson_draw, poisson_log_pmf
from scg.distributions.discrete import Classes, Odds, not_whole, odds_of
from scg.distributions.gamma_sampler import log_gamma_draw
from scg.ir.decompose.formulas import downcast, in_float64, quiet, smooth, upcast
from scg.ir.expr import FLOAT64, Array, Expr, Shape
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import Elementwise, absorbing_mul, exclude, outcome_mul, softplus, where
from scg.ir.ops.noise import Noise
from scg.ir.ops.routines import only_where
from scg.ir.ops.special import digamma_rise, gammaln
from scg.ir.ops.tails import beta_tail, log_betainc, log_gammainc, log_gammaincc
from scg.ir.smoothness import SMOOTH_IF_VALID

_EXACT_COUNTS = Interval.closed(0.0, 1e15)  # float64 holds each whole number up to here


def _binomial_log_pmf(k: Array, n: Array, odds: Odds, failures: Array = None) -> Array:
    """Return a binomial's log P(k) as that of two Poisson counts given their sum, so that no large terms cancel."""
    rest = _poisson_term(n - k if failures is None else failures, n, odds.q, odds.log_q) - poisson_log_pmf(n, n)
    return _poisson_term(k, n, odds.p, odds.log_p) + rest


def _poisson_term(k: Array, n: Array, p: Array, log_p: Array) -> Array:
    """Return the Poisson log-probability of k at the rate n · p: one class's term of a binomial or a multinomial."""
    return poisson_log_pmf(k, n * p, np.log(n) + log_p)


def _quadrature_counts(mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return 128 counts around the mean on a new last axis, and their spacing, to sum an expectation over."""
    spacing = np.maximum(np.ceil(np.sqrt(variance) / 5), 1)[..., None]
    return np.maximum(np.floor(mean)[..., None] - 50 * spacing, 0) + spacing * np.arange(128), spacing


@smooth
def _poisson_entropy(rate: Array) -> Array:
    counts, spacing = _quadrature_counts(rate, rate)
    log_pmf = poisson_log_pmf(counts, rate[..., None])
    return -(spacing * outcome_mul(np.exp(log_pmf), log_pmf)).sum(-1)


@smooth
def _expected_binomial_log_pmf(n: Array, *parts: Array, successes_only: bool) -> Array:
    """Return E[log P(k)] of a binomial, whose `Odds` are `parts`; or the mean of its successes' Poisson term."""
    odds = Odds(*parts)
    counts, spacing = _quadrature_counts(n * odds.p, n * odds.p * odds.q)
    n, odds = n[..., None], Odds(*(part[..., None] for part in odds))
    k = np.minimum(counts, n)
    log_pmf = exclude(counts > n, _binomial_log_pmf(k, n, odds))
    term = _poisson_term(k, n, odds.p, odds.log_p) if successes_only else log_pmf
    return (spacing * outcome_mul(np.exp(log_pmf), term)).sum(-1)


class _Counts(TwoTailed):
    """A distribution on the whole numbers from 0 up."""

    discrete = True

    def _as_value(self, value: Array) -> Any:
        return as_count(value)

    def bounds(self) -> tuple[Array, Array]:
        return HALF_LINE

    def outside(self, value: Array) -> Array:
        return not_whole(value, self.bounds()[1])


def _total_count_argument(distribution: Distribution, total_count: Array) -> Any:
    """Declare `total_count`, which must be a whole number."""
    n = distribution.argument("total_count", as_count(total_count), _EXACT_COUNTS)
    what = f"`total_count` of {type(distribution).__name__} must be a whole number"
    return np.floor(n) + distribution.forbid(np.floor(n) < n, what)


class Poisson(_Counts):
    """The Poisson distribution: the number of independent events in an interval.

    Probability: rate^k exp(−rate) / k!, for k = 0, 1, 2, …

    Args:
        rate: The mean, from 0 to 10¹⁵.
    """

    def __init__(self, rate: Array) -> None:
        self.rate = self.argument("rate", rate, _EXACT_COUNTS)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return poisson_draw(self.rate, noise.uniform(shape, FLOAT64))

    def log_density(self, value: Array) -> Array:
        return poisson_log_pmf(upcast(value), upcast(self.rate))

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        return (self.rate,)

    def _mean(self) -> Array:
        return self.rate

    _variance = _mean

    def _entropy(self) -> Array:
        return _poisson_entropy(upcast(self.rate))

    def _tail(self, value: Array, upper: bool) -> Array:
        return (special.gammainc if upper else special.gammaincc)(value + 1, self.rate)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        return (log_gammainc if upper else log_gammaincc)(value + 1, self.rate)


class _Trials(_Counts):
    """A count in a run of independent trials, each of which succeeds with `probs`."""

    def __init__(self, probs: Array, logits: Array, domain: Interval) -> None:
        self.odds, self._vanishing = odds_of(self, probs, logits, domain, upcast)
        self.probs, self.logits = downcast(self.odds.p), downcast(self.odds.logit)

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        return self._vanishing

    def _beta_shapes(self, value: Array) -> tuple[Array, Array]:
        """Return (a, b) such that P(count > value) = P(x < probs) for x ~ Beta(a, b)."""
        raise NotImplementedError

    def _beta_arguments(self, value: Array, upper: bool) -> tuple[Array, ...]:
        (a, b), p, q = self._beta_shapes(value), self.odds.p, self.odds.q
        return (a, b, p, q) if upper else (b, a, q, p)

    def _tail(self, value: Array, upper: bool) -> Array:
        return beta_tail(*self._beta_arguments(value, upper))

    def _log_tail(self, value: Array, upper: bool) -> Array:
        return log_betainc(*self._beta_arguments(value, upper))


class Binomial(_Trials):
    """The binomial distribution: the number of successes in independent trials.

    Probability: C(n, k) p^k (1 − p)^(n − k), for k = 0, 1, …, n.

    Args:
        total_count: The number of trials n, a whole number from 0 to 10¹⁵.
        probs: The probability p of success, in [0, 1]. Give either this or `logits`.
        logits: The log-odds, log(p / (1 − p)).
    """

    def __init__(self, total_count: Array = 1, *, probs: Array = None, logits: Array = None) -> None:
        self.total_count = _total_count_argument(self, total_count)
        super().__init__(probs, logits, Interval.closed(0.0, 1.0))

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return binomial_draw(self.total_count, self.odds.p, self.odds.q, noise.uniform(shape, FLOAT64))

    def log_density(self, value: Array) -> Array:
        return _binomial_log_pmf(upcast(value), upcast(self.total_count), self.odds)

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, self.total_count

    def _mean(self) -> Array:
        return self.total_count * self.odds.p

    def _variance(self) -> Array:
        return self.total_count * self.odds.p * self.odds.q

    def _entropy(self) -> Array:
        return -_expected_binomial_log_pmf(upcast(self.total_count), *self.odds, successes_only=False)

    def _beta_shapes(self, value: Array) -> tuple[Array, Array]:
        return value + 1, self.total_count - value


@smooth
def geometric_failure_term(logit: Array, other: Array) -> Array:
    """Return exp(−logit) · softplus(other): one geometric's mean, times −log of another's failure probability."""
    rare = np.exp(other - logit) * (1 - 0.5 * np.exp(other))
    return where(other < -30, rare, outcome_mul(np.exp(-logit), softplus(other)))


class Geometric(FromLogSurvival, _Trials):
    """The geometric distribution: the number of failures before the first success.

    Probability: (1 − p)^k p, for k = 0, 1, 2, …

    Args:
        probs: The probability p of success, in (0, 1]. Give either this or `logits`.
        logits: The log-odds, log(p / (1 − p)).
    """

    entropy_pays = "always"

    def __init__(self, *, probs: Array = None, logits: Array = None) -> None:
        super().__init__(probs, logits, Interval((0.0, 1), (1.0, 0)))

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return np.floor(np.log(noise.uniform(shape, FLOAT64)) / self.odds.log_q)

    def log_density(self, value: Array) -> Array:
        return absorbing_mul(value, self.odds.log_q) + self.odds.log_p

    def _mean(self) -> Array:
        return self.odds.q / self.odds.p

    def _variance(self) -> Array:
        return self._mean() / self.odds.p

    def _entropy(self) -> Array:
        return geometric_failure_term(self.odds.logit, self.odds.logit) - self.odds.log_p

    def _log_survival(self, value: Array) -> Array:
        return (value + 1) * self.odds.log_q


def _stable_negative_binomial_log_pmf(k: Array, r: Array, log_p: Array, log_q: Array) -> Array:
    """Return the log-probability through a binomial's, in which no large terms cancel."""
    odds = Odds(np.exp(log_p), np.exp(log_q), log_p, log_q, log_p - log_q)
    return where(r == 0, exclude(k > 0, 0.0), _binomial_log_pmf(k, k + r, odds, r) - np.log1p(k / r))


@in_float64
def _negative_binomial_log_pmf(k: Array, r: Array, log_p: Array, log_q: Array) -> Array:
    """Return the log-probability of k successes before r failures.

    The plain formula is off by about n log n roundings for n = k + r, so large counts use the stable one.
    """
    n = k + r
    plain = absorbing_mul(k, log_p) + r * log_q + (gammaln(n) - gammaln(r) - gammaln(k + 1))
    is_large = n > (1e6 if isinstance(n, Expr) and n.context.dtype != FLOAT64 else 300)
    return only_where(is_large | (r == 0), _stable_negative_binomial_log_pmf, plain, k, r, log_p, log_q)


NEGATIVE_BINOMIAL_LOG_PMF = Elementwise(
    "negative_binomial_log_pmf",
    _negative_binomial_log_pmf,
    [
        lambda _, k, r, log_p, log_q: log_p + digamma_rise(k + 1, r - 1),
        lambda _, k, r, log_p, log_q: log_q + digamma_rise(r, k),
        lambda _, k, r, log_p, log_q: k,
        lambda _, k, r, log_p, log_q: r,
    ],
    smoothness=SMOOTH_IF_VALID,
    label="log_prob",
    masks=(2,),
    lower=_negative_binomial_log_pmf,
)


class NegativeBinomial(_Trials):
    """The negative binomial distribution: the number of successes before `total_count` failures.

    Probability: Γ(k + r) / (Γ(r) k!) p^k (1 − p)^r, for k = 0, 1, 2, …

    As in PyTorch, p belongs to the outcome that is counted. SciPy's `nbinom` takes 1 − p.

    Args:
        total_count: The number of failures r ≥ 0, which need not be a whole number.
        probs: The probability p of success, in [0, 1). Give either this or `logits`.
        logits: The log-odds, log(p / (1 − p)).
    """

    def __init__(self, total_count: Array, *, probs: Array = None, logits: Array = None) -> None:
        self.total_count = self.argument("total_count", as_count(total_count), "nonnegative")
        super().__init__(probs, logits, Interval((0.0, 0), (1.0, -1)))
        self._vanishing += (self.total_count,)

    def draw(self, noise: Noise, shape: Shape) -> Array:
        rate = np.exp(log_gamma_draw(self.total_count, noise, shape) + self.odds.logit)
        return poisson_draw(rate, noise.uniform(shape, FLOAT64))

    def log_density(self, value: Array) -> Array:
        return NEGATIVE_BINOMIAL_LOG_PMF(upcast(value), upcast(self.total_count), self.odds.log_p, self.odds.log_q)

    def _mean(self) -> Array:
        return self.total_count * self.odds.p / self.odds.q

    def _variance(self) -> Array:
        return self._mean() / self.odds.q

    def _beta_shapes(self, value: Array) -> tuple[Array, Array]:
        return value + 1, self.total_count


class Multinomial(Classes):
    """The multinomial distribution: how many of n independent trials fall in each class.

    Probability: n! ∏ pᵢ^kᵢ / kᵢ!, for vectors of whole numbers kᵢ ≥ 0 that sum to n.

    Args:
        total_count: The number of trials n, a whole number from 0 to 10¹⁵.
        probs: Non-negative weights of the classes on the last axis. p is them divided by their sum.
        logits: Instead of `probs`, with p = softmax(logits). A logit of −∞ masks a class.
    """

    @quiet
    def __init__(self, total_count: Array = 1, *, probs: Array = None, logits: Array = None) -> None:
        self.total_count = _total_count_argument(self, total_count)
        super().__init__(probs=probs, logits=logits)
        self.event_shape = (self.classes,)
        # The probabilities must sum to 1 far more exactly than float32 can, as the total multiplies the error.
        total = upcast(self.probs).sum(-1, keepdims=True)
        self._p, self._log_p = upcast(self.probs) / total, upcast(self.logits) - np.log(total)
        self._n = upcast(self.total_count)[..., None]

    def draw(self, noise: Noise, shape: Shape) -> Array:
        """Split the total between two halves of the classes by a binomial draw, and so on within each half."""
        levels = (self.classes - 1).bit_length()
        padding = np.zeros((*self._p.shape[:-1], 2**levels - self.classes))
        padded = np.concatenate([self._p, padding], -1)
        counts = np.broadcast_to(self._n, (*shape, 1))
        for level in range(levels):
            halves = padded.reshape(*padded.shape[:-1], 2**level, 2, 2 ** (levels - level - 1)).sum(-1)
            first = binomial_draw(counts, halves[..., 0], halves[..., 1], noise.uniform(counts.shape, FLOAT64))
            counts = np.stack([first, counts - first], -1).reshape(*shape, 2 ** (level + 1))
        return counts[..., : self.classes]

    def log_density(self, value: Array) -> Array:
        return _poisson_term(upcast(value), self._n, self._p, self._log_p).sum(-1) - self._log_pmf_of_total()

    def _as_value(self, value: Array) -> Any:
        return as_count(value)

    def _log_pmf_of_total(self) -> Array:
        return poisson_log_pmf(self._n, self._n)[..., 0]

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, self.total_count[..., None]

    def outside(self, value: Array) -> Array:
        return not_whole(value, np.inf).any(-1) | (upcast(value).sum(-1) != self.total_count)

    def _mean(self) -> Array:
        return self._n * self._p

    def _variance(self) -> Array:
        return self._n * self._p * (1 - self._p)

    def _entropy(self) -> Array:
        rest = 1 - self._p
        odds = Odds(self._p, rest, self._log_p, np.log(rest), self._log_p - np.log(rest))
        return self._log_pmf_of_total() - _expected_binomial_log_pmf(self._n, *odds, successes_only=True).sum(-1)
