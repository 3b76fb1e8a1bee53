"""Kullback-Leibler divergences in closed form."""

from collections.abc import Callable
from typing import Any

import numpy as np

from scg.distributions.base import Distribution
from scg.distributions.continuous import Exponential, Normal, Uniform
from scg.distributions.discrete import Bernoulli, Categorical, OneHotCategorical, Poisson
from scg.errors import GraphError
from scg.ir.elementwise import exclude, expect
from scg.ir.expr import Array, Expr
from scg.ir.markers import LOG_DENSITY


def _normals(q: Normal, p: Normal) -> Array:
    spread = np.square(q.scale / p.scale) + np.square((q.loc - p.loc) / p.scale)
    return 0.5 * (spread - 1) + (np.log(p.scale) - np.log(q.scale))


def _bernoullis(q: Bernoulli, p: Bernoulli) -> Array:
    return expect(q.complement, q.log_probs[0] - p.log_probs[0]) + expect(q.probs, q.log_probs[1] - p.log_probs[1])


def _classes(q: Categorical, p: Categorical) -> Array:
    if q.classes != p.classes:
        raise GraphError(f"`kl` needs the same number of classes on both sides: got {q.classes} and {p.classes}.")
    return expect(q.probs, q.logits - p.logits).sum(-1)


def _uniforms(q: Uniform, p: Uniform) -> Array:
    return -exclude((q.low < p.low) | (q.high > p.high), np.log(q.width) - np.log(p.width))


def _to_normal(q: Any, p: Normal) -> Array:
    return 0.5 * q.variance / p.variance - p.log_prob(q.mean) - q.entropy()


_PAIRS: dict[tuple[type, type], Callable[[Any, Any], Array]] = {
    (Normal, Normal): _normals,
    (Uniform, Uniform): _uniforms,
    (Uniform, Normal): _to_normal,
    (Exponential, Normal): _to_normal,
    (Exponential, Exponential): lambda q, p: np.log(q.rate) - np.log(p.rate) + p.rate / q.rate - 1,
    (Bernoulli, Bernoulli): _bernoullis,
    (Categorical, Categorical): _classes,
    (OneHotCategorical, OneHotCategorical): _classes,
    (Poisson, Poisson): lambda q, p: expect(q.rate, np.log(q.rate) - np.log(p.rate)) - q.rate + p.rate,
}


def kl(q: Distribution, p: Distribution) -> Any:
    """KL(q ‖ p) for each element."""
    formula = _PAIRS.get((type(q), type(p)))
    if formula is None:
        raise GraphError(
            f"There is no closed form for kl({type(q).__name__}, {type(p).__name__}). "
            'Sample it: `z = g.stochastic("z", q)`, then `q.log_prob(z) - p.log_prob(z)`.'
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        result = formula(q, p)
    return LOG_DENSITY.make(result) if isinstance(result, Expr) else result
