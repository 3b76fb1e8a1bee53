"""Sticking the landing (Roeder, Wu and Duvenaud 2017): a pathwise ELBO gradient without the score of log q."""

from scg.errors import BiasError
from scg.estimators.pathwise import Pathwise
from scg.estimators.site import SampleSite
from scg.ir.expr import Array
from scg.ir.ops.markers import detach


class StickingTheLanding(Pathwise):
    """The pathwise estimator, less the direct derivative of the node's own `log_prob` in the costs.

    That derivative is a score, whose mean is zero. Without it, the gradient of an ELBO has no variance at all where q
    is the posterior. (Some stays if a parameter reaches q through a loop's random carry.) Far from there it may have
    more. A `log_prob` that is not an addend of a cost, as under a `logsumexp`, is left as it is.
    Second derivatives are plainly pathwise.

    >>> g = scg.Graph()
    >>> q = scg.Normal(g.param("loc", 1.0), 2.0)
    >>> z = g.stochastic("z", q, estimator=scg.StickingTheLanding())
    >>> _ = g.cost("negative elbo", q.log_prob(z) - scg.Normal(1.0, 2.0).log_prob(z))
    >>> bool(abs(scg.surrogate(g, samples=1).grad()["loc"]) < 1e-12)
    True
    """

    name = "sticking_the_landing"

    def loss(self, node: SampleSite) -> Array:
        weight = node.log_prob_weight
        if weight is None:
            return 0.0
        if any(node.moves(node.at_fixed_draws(end)) for end in node.distribution.bounds()):
            raise BiasError(
                f"Sticking the landing would be biased for {node.distribution}, whose support moves: its score does "
                'not have mean zero. Use estimator="pathwise".',
                node.value.site,
            )
        return -(detach(weight) * node.score).sum()
