"""REBAR (Tucker et al. 2017): the score function, with the cost of a relaxed draw as a control variate.

Its scale and temperature are tuned on earlier calls, to lower the mean square of the gradient in the node's logits.
That is the variance plus a constant, as the mean is the same for all their values.
"""

import math

import numpy as np

from scg.estimators.base import Estimator
from scg.estimators.concrete import FAMILIES, Concrete
from scg.estimators.site import SampleSite
from scg.ir.expr import Array, Expr
from scg.ir.ops.markers import detach

_FIRST_TEMPERATURE, _MOST_FACTOR = 0.5, 10.0  # The temperature stays within this factor of the first.
_MOST_SCALE = 4.0
_DECAY = 0.98  # of the moments from which the scale comes
_RATE, _MOST_SLOPE = 0.1, 3.0  # of the descent in the temperature's logarithm
_PROBE = 0.1  # the step in that logarithm, for a finite difference


class Rebar(Estimator):
    """The score function, with the cost of a concrete (Gumbel-softmax) relaxation as its control variate."""

    name, families = "rebar", FAMILIES
    reason = "as asked; its scale and temperature are tuned on earlier calls"

    def loss(self, node: SampleSite) -> Array:
        concrete = Concrete(node)
        moments, descent = node.memory(4, _DECAY), node.memory(1, 0.0)
        calls, covariance, variance, square = moments.value
        scale = np.where(variance > 0, np.clip(-covariance / variance, -_MOST_SCALE, _MOST_SCALE), 1.0)
        warmth = np.clip(descent.value[0], -math.log(_MOST_FACTOR), math.log(_MOST_FACTOR))
        temperature = _FIRST_TEMPERATURE * np.exp(warmth)

        cost, slope = node.relaxed(concrete.point(temperature))
        if not isinstance(cost, Expr):  # No cost is continuous in the node.
            return node.term(node.log_prob, node.advantage)
        advantage, cost = node.centred(detach(node.cost)), node.less_mean(cost)

        # The gradient in the logits is plain + scale · control, so the best scale is that of least squares.
        plain = concrete.by_score(advantage)
        control = concrete.by_motion(temperature, slope) - concrete.by_score(cost)
        gradient = plain + scale * control
        seen = np.stack([(plain * control).sum(), np.square(control).sum(), np.square(gradient).sum()])
        # In the first call, a moving average has not centred anything yet.
        moments.observe(np.concatenate([np.ones(1), np.where(calls > 0, seen, 0.0)]))
        change = _control(concrete, temperature * math.exp(_PROBE)) - control
        relative_slope = (gradient * change).sum() * (scale / _PROBE) * calls / square
        descent.observe(warmth - np.where(square > 0, _RATE * np.clip(relative_slope, -_MOST_SLOPE, _MOST_SLOPE), 0.0))

        return node.term(node.log_prob, advantage - scale * cost) + node.term(
            concrete.motion(temperature), slope, scale
        )


def _control(concrete: Concrete, temperature: Array) -> Array:
    """Return the control variate in the logits, at a scale of 1."""
    cost, slope = concrete.node.relaxed(concrete.point(temperature))
    return concrete.by_motion(temperature, slope) - concrete.by_score(concrete.node.less_mean(cost))
