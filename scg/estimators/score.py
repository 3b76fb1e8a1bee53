"""The score-function estimator, or REINFORCE."""

from typing import TYPE_CHECKING

from scg.estimators.base import Estimator
from scg.ir.expr import Array

if TYPE_CHECKING:
    from scg.compiler.estimation.sample_site import Credit


class Score(Estimator):
    name, order = "score", 2

    def loss(self, node: "Credit") -> Array:
        return node.term(node.log_prob, node.centred(node.cost))
