"""Kullback-Leibler divergences in closed form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from scg.distributions.base import Distribution, family, is_infinite
from scg.distributions.bounded import Kumaraswamy, Uniform
from scg.distributions.counts import (
    Binomial,
    Geometric,
    Multinomial,
    NegativeBinomial,
    Poisson,
    geometric_failure_term,
)
from scg.distributions.discrete import Bernoulli, Categorical, OneHotCategorical
from scg.distributions.gamma import Beta, Dirichlet, Gamma, InverseGamma, gamma_log_density
from scg.distributions.location_scale import Cauchy, Gumbel, Laplace, Logistic, Normal, StudentT
from scg.distributions.mixture import Independent
from scg.distributions.multivariate_normal import MultivariateNormal
from scg.distributions.positive import Exponential, HalfNormal, LogNormal, Pareto, Weibull
from scg.distributions.transformed import TransformedDistribution
from scg.distributions.truncated import TruncatedNormal
from scg.distributions.von_mises import VonMises
from scg.errors import GraphError
from scg.ir.decompose.formulas import downcast, quiet, smooth, upcast
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import absorbing_mul, exclude, outcome_mul, where
from scg.ir.ops.markers import LOG_DENSITY
from scg.ir.ops.shapes import broadcast_shapes
from scg.ir.ops.special import log_minus_digamma

PairFormula = Callable[[Any, Any], Array]


@quiet
def kl(q: Distribution, p: Distribution) -> Any:
    """Return the Kullback-Leibler divergence KL(q ‖ p) = E[log q(x) − log p(x)] for x ~ q, in closed form.

    There is one value for each element of the two broadcast batches. It is infinite where q leaves the support of p.

    Args:
        q: The distribution under which the mean is taken.
        p: The distribution that it is compared with, of the same event shape.

    Raises:
        GraphError: If the pair has no closed form. The message shows how to estimate it from a draw.

    Example:
        >>> scg.kl(scg.Normal([0.0, 2.0], 1.0), scg.Normal(0.0, 1.0)).tolist()
        [0.0, 2.0]
    """
    if not (isinstance(q, Distribution) and isinstance(p, Distribution)):
        raise GraphError(f"`kl` takes two of scg's distributions: got {q!r} and {p!r}.")
    if q.event_shape != p.event_shape or len({d.classes for d in (q, p) if isinstance(d, Categorical)}) > 1:
        raise GraphError(f"`kl` needs the same number of classes or dimensions on both sides: got {q} and {p}.")
    result = _divergence(q, p)
    if result is None:
        raise GraphError(
            f"There is no closed form for kl({type(q).__name__}, {type(p).__name__}) with these arguments. "
            'Sample it: `z = g.stochastic("z", q)`, then `q.log_prob(z) - p.log_prob(z)`.'
        )
    result = downcast(result + np.zeros(broadcast_shapes(q.batch_shape, p.batch_shape), bool))
    return LOG_DENSITY.make(result, attr="kl") if isinstance(result, Expr) else result


def _divergence(q: Distribution, p: Distribution) -> Array:
    """Return KL(q ‖ p), or None if no formula fits the pair."""
    q_family, p_family = family(q), family(p)
    if q_family is p_family and q_family in _SAME_FAMILY:
        return _SAME_FAMILY[q_family](q, p)
    if (q_family, p_family) == (Bernoulli, Poisson):
        return -q.entropy() + p.rate - outcome_mul(q.probs, np.log(p.rate))  # type: ignore[attr-defined]
    if q.discrete or p.discrete or q.event_shape or VonMises in (q_family, p_family):
        return None
    (low, high), (lowest, highest) = q.bounds(), p.bounds()
    leaves = (False if is_infinite(lowest) else low < lowest) | (False if is_infinite(highest) else high > highest)
    if not isinstance(leaves, Expr) and np.all(leaves):
        return np.float64(np.inf)
    families, cross_entropy = _CROSS_ENTROPIES.get(p_family, ((), None))
    if q_family not in families or cross_entropy is None:
        return None
    return -exclude(leaves, q.entropy() - cross_entropy(q, p))


# --- two of one family


def _normals(q: Any, p: Any) -> Array:
    second_moment = np.square(q.scale / p.scale) + np.square((getattr(q, "loc", 0) - getattr(p, "loc", 0)) / p.scale)
    return 0.5 * (second_moment - 1) + (np.log(p.scale) - np.log(q.scale))


def _cauchys(q: Cauchy, p: Cauchy) -> Array:
    return np.log1p((np.square(q.scale - p.scale) + np.square(q.loc - p.loc)) / (4 * q.scale * p.scale))


def _gammas(q: Any, p: Any) -> Array:
    q, p = (Gamma(d.concentration, d.rate) for d in (q, p))
    return _to_gamma(q, p) - _to_gamma(q, q)


def _weibulls(q: Weibull, p: Weibull) -> Array:
    ratio, gap = p.concentration / q.concentration, p.concentration * np.log(q.scale / p.scale)
    return np.euler_gamma * (ratio - 1) - np.log(ratio) - gap + np.expm1(gap + special.gammaln(1 + ratio))


@smooth
def _relative_entropy(q: Array, log_q: Array, log_p: Array) -> Array:
    """Return q log(q / p). It is infinite where p is 0, even if q has underflowed to 0."""
    return where((log_p == -np.inf) & (log_q > -np.inf), np.inf, outcome_mul(q, log_q - log_p))


def _bernoullis(q: Any, p: Any) -> Array:
    return _relative_entropy(q.odds.p, q.odds.log_p, p.odds.log_p) + _relative_entropy(
        q.odds.q, q.odds.log_q, p.odds.log_q
    )


def _categoricals(q: Any, p: Any) -> Array:
    return _relative_entropy(q.probs, q.logits, p.logits).sum(-1)


def _geometrics(q: Any, p: Any) -> Array:
    own, other = (geometric_failure_term(q.odds.logit, d.odds.logit) for d in (q, p))
    return q.odds.log_p - p.odds.log_p + (other - own)


def _same(x: Array, y: Array) -> bool:
    """Whether x and y are known to be equal: the same node, or equal plain arrays."""
    return x is y if isinstance(x, Expr) or isinstance(y, Expr) else bool(np.all(x == y))


def _per_trial(formula: PairFormula) -> PairFormula:
    """Extend the divergence of one trial to `total_count` of them. It gives None unless the counts are the same."""
    return lambda q, p: absorbing_mul(q.total_count, formula(q, p)) if _same(q.total_count, p.total_count) else None


def _transformed(q: TransformedDistribution, p: TransformedDistribution) -> Array:
    """Return the divergence of the bases, which equal transforms preserve; None if the transforms differ."""
    alike = list(map(type, q.transforms)) == list(map(type, p.transforms)) and all(
        _same(vars(a)[name], vars(b)[name]) for a, b in zip(q.transforms, p.transforms) for name in vars(a)
    )
    return _divergence(q.base_dist, p.base_dist) if alike else None


def _independents(q: Independent, p: Independent) -> Array:
    return kl(q.base_dist, p.base_dist).sum(q.joined_axes)


def _by_cross_entropy(q: Any, p: Any) -> Array:
    return p.cross_entropy(q) - q.cross_entropy(q)


_SAME_FAMILY: dict[type, PairFormula] = {
    **dict.fromkeys((Normal, LogNormal, HalfNormal), _normals),
    **dict.fromkeys((Gamma, InverseGamma), _gammas),
    **dict.fromkeys((Beta, Dirichlet, VonMises), _by_cross_entropy),
    **dict.fromkeys((Categorical, OneHotCategorical), _categoricals),
    MultivariateNormal: lambda q, p: p.cross_entropy(q) - q.entropy(),
    Cauchy: _cauchys,
    Weibull: _weibulls,
    Bernoulli: _bernoullis,
    Geometric: _geometrics,
    Binomial: _per_trial(_bernoullis),
    Multinomial: _per_trial(_categoricals),
    NegativeBinomial: _per_trial(lambda q, p: _bernoullis(q, p) / q.odds.q),
    Poisson: lambda q, p: (
        _relative_entropy(upcast(q.rate), np.log(upcast(q.rate)), np.log(upcast(p.rate))) - q.rate + p.rate
    ),
    TransformedDistribution: _transformed,
    Independent: _independents,
}

# --- −E[log p(x)] for x ~ q, from the few means that p's log-density is made of


def _mean_log_between(low: Array, high: Array) -> Array:
    """Return E[log x] for x ~ Uniform(low, high)."""
    return (outcome_mul(high, np.log(high)) - outcome_mul(low, np.log(low))) / (high - low) - 1


# E[log x]
_MEAN_LOG: dict[type, Callable[[Any], Array]] = {
    Gamma: lambda q: special.digamma(upcast(q.concentration)) - np.log(upcast(q.rate)),
    InverseGamma: lambda q: np.log(upcast(q.rate)) - special.digamma(upcast(q.concentration)),
    Exponential: lambda q: -np.euler_gamma - np.log(q.rate),
    Weibull: lambda q: np.log(q.scale) - np.euler_gamma / q.concentration,
    Pareto: lambda q: np.log(q.scale) + 1 / q.alpha,
    LogNormal: lambda q: q.loc,
    HalfNormal: lambda q: np.log(q.scale) - 0.5 * (np.euler_gamma + math.log(2)),
    Uniform: lambda q: _mean_log_between(q.low, q.high),
    Beta: lambda q: (
        special.digamma(upcast(q.concentration1)) - special.digamma(upcast(q.concentration1) + q.concentration0)
    ),
    Kumaraswamy: lambda q: -(special.digamma(q.concentration0 + 1) + np.euler_gamma) / q.concentration1,
}
# log E[exp(−t (x − mean))], for t > 0
_LOG_MEAN_DECAY: dict[type, Callable[[Any, Array], Array]] = {
    Normal: lambda q, t: 0.5 * np.square(t * q.scale),
    Gumbel: lambda q, t: special.gammaln(1 + t * q.scale) + np.euler_gamma * t * q.scale,
    Exponential: lambda q, t: t / q.rate - np.log1p(t / q.rate),
    Gamma: lambda q, t: q.concentration * (t / q.rate - np.log1p(t / q.rate)),
    Uniform: lambda q, t: 0.5 * t * q.width + np.log(special.exprel(-t * q.width)),
}


@smooth
def _mean_distance(offset: Array, scale: Array, kind: type) -> Array:
    """Return E|x − c| for a normal or a Laplace x, whose mean is `offset` from c."""
    if kind is Laplace:
        distance = where(offset < 0, -offset, offset)  # `abs` has derivative 0 at 0, and would lose the curvature
        return distance + scale * np.exp(-distance / scale)
    z = offset / scale * math.sqrt(0.5)
    return scale * math.sqrt(2 / math.pi) * np.exp(-z * z) + offset * special.erf(z)


@smooth
def _infinite_with(moment: Array, value: Array) -> Array:
    """Return the value, or ∞ where the moment that it rests on does not exist."""
    return where(np.isfinite(moment), value, np.inf)


def _to_normal(q: Any, p: Any) -> Array:
    return _infinite_with(q.variance, 0.5 * q.variance / np.square(p.scale) - p.log_density(q.mean))


def _to_gamma(q: Any, p: Gamma) -> Array:
    a, mean = upcast(p.concentration), upcast(q.mean)
    if family(q) is Gamma:
        mean, gap = upcast(q.concentration) / upcast(q.rate), log_minus_digamma(upcast(q.concentration))
    else:
        gap = np.log(mean) - _MEAN_LOG[family(q)](q)
    return _infinite_with(mean, (a - 1) * gap - gamma_log_density(a, upcast(p.rate), mean))


def _to_gumbel(q: Any, p: Gumbel) -> Array:
    z = (q.mean - p.loc) / p.scale
    return np.log(p.scale) + z + np.exp(_LOG_MEAN_DECAY[family(q)](q, 1 / p.scale) - z)


def _to_laplace(q: Any, p: Laplace) -> Array:
    return np.log(2 * p.scale) + _mean_distance(q.loc - p.loc, q.scale, kind=family(q)) / p.scale


def _to_pareto(q: Any, p: Pareto) -> Array:
    return np.log(p.scale / p.alpha) + (p.alpha + 1) * (_MEAN_LOG[family(q)](q) - np.log(p.scale))


def _uniform_to_beta(q: Uniform, p: Beta) -> Array:
    ones, zeros = _mean_log_between(q.low, q.high), _mean_log_between(1 - q.high, 1 - q.low)
    a, b = p.concentration1, p.concentration0
    return special.betaln(a, b) - (a - 1) * ones - (b - 1) * zeros


_WITH_MOMENTS = (*_MEAN_LOG, Normal, Laplace, Logistic, Gumbel, Cauchy, StudentT, TruncatedNormal)
# For each p: the families of q, and the formula.
_CROSS_ENTROPIES: dict[type, tuple[Any, PairFormula | None]] = {
    Normal: (_WITH_MOMENTS, _to_normal),
    HalfNormal: (_WITH_MOMENTS, _to_normal),
    TruncatedNormal: (_WITH_MOMENTS, _to_normal),
    Uniform: (_WITH_MOMENTS, lambda q, p: np.log(p.width)),
    Exponential: (_WITH_MOMENTS, lambda q, p: -p.log_density(q.mean)),
    Gamma: (_MEAN_LOG, _to_gamma),
    Pareto: (_MEAN_LOG, _to_pareto),
    Gumbel: (_LOG_MEAN_DECAY, _to_gumbel),
    Laplace: ((Normal, Laplace), _to_laplace),
    Beta: ((Uniform,), _uniform_to_beta),
}
