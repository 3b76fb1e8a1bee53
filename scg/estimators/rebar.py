"""REBAR (Tucker et al. 2017): the score function, with the cost of a relaxed draw as a control variate.

z are the perturbed logits whose winner is the draw. They are sampled given the draw, so the paper's z and z̃
have one value here, and differ in their derivatives alone: one relaxed evaluation serves both.
"""

import numpy as np
from scipy import special

from scg.distributions.discrete import Bernoulli, OneHotCategorical
from scg.estimators.base import Estimator
from scg.estimators.site import SampleSite
from scg.frontend.functions import sigmoid, softmax, softplus
from scg.ir.expr import Array
from scg.ir.ops.elementwise import absorbing_mul
from scg.ir.ops.markers import detach

_TEMPERATURE = 0.5


def _coin(node: SampleSite, d: Bernoulli) -> tuple[Array, Array]:
    """Return a Bernoulli's relaxed draw, and a weight whose derivative is the draw's through z less that through z̃."""
    heads = node.value > 0
    z = softplus(special.logit(node.uniform()) - np.where(heads, d.odds.log_q, d.odds.log_p)) * (2 * node.value - 1)
    relaxed = detach(sigmoid(z / _TEMPERATURE))
    return relaxed, absorbing_mul(relaxed * (1 - relaxed), d.odds.logit - z) / _TEMPERATURE


def _classes(node: SampleSite, d: OneHotCategorical) -> tuple[Array, Array]:
    """Return the same as `_coin`, for a one-hot categorical draw."""
    log_waits = np.log(-np.log(node.uniform()))  # the class that waits least wins
    winner = (node.value * log_waits).sum(-1, keepdims=True)
    z = -np.where(node.value > 0, winner, np.logaddexp(winner, log_waits - d.logits))
    relaxed = detach(softmax(z / _TEMPERATURE))
    pushes = absorbing_mul(relaxed, d.logits - z) / _TEMPERATURE
    return relaxed, pushes - relaxed * pushes.sum(-1, keepdims=True)


class Rebar(Estimator):
    """The score function, with the cost of a concrete (Gumbel-softmax) relaxation as its control variate."""

    name, families = "rebar", (Bernoulli, OneHotCategorical)

    def loss(self, node: SampleSite) -> Array:
        d = node.distribution
        relaxed, motion = _classes(node, d) if d.event_shape else _coin(node, d)
        cost, slope = node.relaxed(relaxed)
        return node.term(node.log_prob, node.centred(node.cost - cost)) + node.term(motion, slope)
