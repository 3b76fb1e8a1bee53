"""DisARM (Dong, Mnih and Tucker 2020): the cost of a Bernoulli draw, against that of its antithetic twin."""

import numpy as np

from scg.distributions.discrete import Bernoulli
from scg.estimators.base import Estimator
from scg.estimators.site import SampleSite
from scg.ir.expr import Array


class DisARM(Estimator):
    """Compares each Bernoulli draw with its antithetic twin, at one more evaluation of the costs."""

    name, families = "disarm", (Bernoulli,)
    uses_baseline = False

    def loss(self, node: SampleSite) -> Array:
        odds, drawn = node.distribution.odds, node.value
        # The twin is what 1 − u would have drawn. Given the draw, it differs with this probability.
        differs = node.uniform() * np.where(drawn > 0, odds.p, odds.q) < np.minimum(odds.p, odds.q)
        twin = np.where(differs, 1 - drawn, drawn)
        factor = 0.5 * (twin - drawn) * np.maximum(odds.p, odds.q)
        return node.term(odds.logit, node.change(twin, jointly=True, importance=factor), factor)
