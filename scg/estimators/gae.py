"""Generalised advantage estimation (Schulman et al. 2016): the score function, with a discount and a λ."""

from dataclasses import dataclass
from numbers import Real

from scg.errors import GraphError
from scg.estimators.base import Estimator
from scg.estimators.site import SampleSite
from scg.ir.expr import Array, Expr


@dataclass(eq=False)
class GAE(Estimator):
    """Generalised advantage estimation, for a draw in a loop. It is biased, unless both arguments are 1.

    It is the score function with the advantage Σₗ (γλ)ˡ δ(t + l), where δ(t) = c(t) + γ V(t + 1) − V(t). V is the
    node's baseline, and `scg.Learned` is trained towards the λ-return. A cost counts at the step that declares it, and
    one after the loop at the last step taken. The objective that `value` reports is not discounted.

    Args:
        discount: γ, in [0, 1]: the factor by which a cost's credit shrinks with each step after the draw.
        trace_decay: λ, in [0, 1]. With 0, V stands in for all costs after the next step, and with 1 for none.

    Example:
        >>> g = scg.Graph()
        >>> push = scg.Bernoulli(probs=g.param("p", 0.5))
        >>> def step(x, _):
        ...     x = x + g.stochastic("push", push, estimator=scg.GAE(discount=0.5, trace_decay=1.0))
        ...     return g.cost("c", x), None
        >>> _ = g.scan(step, 0.0, length=2)
        >>> round(float(scg.surrogate(g, samples=100_000, seed=0).grad()["p"]), 1)  # with no discount, 3
        2.5
    """

    discount: float = 0.99
    trace_decay: float = 0.95
    name = "gae"
    is_trained = True  # so that a critic has the same target when it is trained alone

    def __post_init__(self) -> None:
        for name in ("discount", "trace_decay"):
            x = getattr(self, name)
            if not (isinstance(x, Real) and 0 <= float(x) <= 1):
                raise GraphError(f"`{name}` of GAE must be a plain number in [0, 1]: got {x!r}.")
            setattr(self, name, float(x))
        self.biased = self.discount < 1 or self.trace_decay < 1
        self.reason = f"as asked, with discount {self.discount:g} and trace decay {self.trace_decay:g}"

    def for_draw(self, draw: Expr) -> Estimator:
        if not draw.context.scope:
            raise GraphError(
                f"The stochastic node {draw.attr!r} cannot use GAE, as it is in no loop, and so has no steps to "
                'discount over. Draw it in the step of `g.scan`, or use estimator="score".'
            )
        return self

    def loss(self, node: SampleSite) -> Array:
        def advantage(error: Expr) -> Expr:
            """The sum of the δ, written in the errors of V against the discounted cost. Those telescope."""
            trusted = self.discount * (1 - self.trace_decay)
            return error - trusted * node.later(error, self.discount * self.trace_decay) if trusted else error

        return node.term(node.log_prob, node.centred(node.discounted(self.discount), advantage))
