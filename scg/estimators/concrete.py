"""A concrete (Gumbel-softmax) relaxation of a draw that has been made, which REBAR and RELAX share.

z are the perturbed logits whose winner is the draw. They are sampled given the draw, so the papers' z and z̃ have one
value here, and differ in their derivatives alone: one evaluation of a control serves both.
"""

import numpy as np
from scipy import special

from scg.distributions.discrete import Bernoulli, OneHotCategorical
from scg.estimators.site import SampleSite
from scg.frontend.functions import sigmoid, softmax, softplus
from scg.ir.expr import Array
from scg.ir.ops.elementwise import absorbing_mul
from scg.ir.ops.markers import detach

FAMILIES = (Bernoulli, OneHotCategorical)


class Concrete:
    """The relaxed draws of a Bernoulli or one-hot node, at any temperature."""

    def __init__(self, node: SampleSite) -> None:
        self.node, d, drawn = node, node.distribution, node.value
        self.has_classes = bool(d.event_shape)
        # `unseen` is the derivative of z in the logits, less that of z̃.
        if self.has_classes:
            log_waits = np.log(-np.log(node.uniform()))  # the class that waits least wins
            winner = (drawn * log_waits).sum(-1, keepdims=True)
            self.z = -np.where(drawn > 0, winner, np.logaddexp(winner, log_waits - d.logits))
            self.unseen = np.exp(winner + self.z)
        else:
            odds = special.logit(node.uniform()) - np.where(drawn > 0, d.odds.log_q, d.odds.log_p)
            self.z = softplus(odds) * (2 * drawn - 1)
            self.unseen = 1 - sigmoid(odds) * np.where(drawn > 0, d.odds.p, d.odds.q)

    def point(self, temperature: Array) -> Array:
        """Return the relaxed draw."""
        return detach((softmax if self.has_classes else sigmoid)(self.z / temperature))

    def motion(self, temperature: Array) -> Array:
        """Return a weight for L, whose derivative is that of the relaxed draw through z, less that through z̃."""
        point, gap = self.point(temperature), self.node.distribution.logits - self.z
        if not self.has_classes:
            return absorbing_mul(point * (1 - point), gap) / temperature
        pushes = absorbing_mul(point, gap) / temperature
        return pushes - point * pushes.sum(-1, keepdims=True)

    def by_score(self, cost: Array) -> Array:
        """Return the derivative of `node.term(node.log_prob, cost)` in the logits, at all steps."""
        score = self.node.stacked(detach(self.node.value - self.node.distribution.probs))
        return score * (cost[..., None] if self.has_classes else cost)

    def by_motion(self, temperature: Array, slope: Array) -> Array:
        """Return the derivative of `node.term(motion, slope)` in the logits, at all steps."""
        node, point = self.node, self.point(temperature)
        if not self.has_classes:
            return node.stacked(detach(self.unseen * point * (1 - point) / temperature)) * slope
        centred = slope - (node.stacked(point) * slope).sum(-1, keepdims=True)
        pulls = node.stacked(detach(self.unseen * point / temperature)) * centred
        return pulls - node.stacked(detach(node.distribution.probs)) * pulls.sum(-1, keepdims=True)
