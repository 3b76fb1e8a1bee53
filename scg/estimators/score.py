"""The score-function estimator, or REINFORCE."""

from scg.estimators.base import Estimator
from scg.estimators.site import SampleSite
from scg.ir.expr import Array


class Score(Estimator):
    """The score-function (REINFORCE) estimator, log p(w | DEPS) · (Q̂ − b). It is `estimator="score"`.

    It needs no derivative of the costs, so they may jump or be black boxes. The support must not move.
    """

    name, order, notation = "score", 2, "score"

    def loss(self, node: SampleSite) -> Array:
        return node.term(node.log_prob, node.advantage)
