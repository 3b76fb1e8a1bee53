"""The interface of an estimator. The built-in ones use nothing else."""

from typing import Literal

from scg.distributions.base import Distribution, family
from scg.estimators.site import SampleSite
from scg.ir.expr import Array, Expr, Shape
from scg.ir.ops.noise import Noise


class Estimator:
    """How the gradient passes one stochastic node. A subclass sets `name` and defines `loss`.

    Unless `pathwise` is set, the compiler holds the draw constant and checks the distribution's arguments for jumps.
    That the term from `loss` has the right mean is the subclass's own promise, which `scg.check` can test.

    Attributes:
        name: What `print(s)` calls it.
        families: The classes of distributions that it is for. If it is empty, it is for all.
        pathwise: Whether derivatives pass through the draw itself. `loss` then adds to that, as a control variate does.
        biased: Whether it is biased by design, which `print(s)` marks. Such a node may be followed by jumps.
        order: 2 if it also gives second derivatives, through `log_weight`.
        uses_baseline: Whether `loss` reads `node.advantage` or calls `node.centred`.
        is_trained: Whether `loss` calls `node.train`. It then runs even if no gradient is wanted through the draw.
        marginalises: Whether the compiler first sums the node out of the costs that allow it. `loss` gets the rest.
        notation: How `print(s)` writes its term: as log p · Q̂, as Σ p · Q̂, or under its name.

    The score-function estimator, written anew:

    >>> class Reinforce(scg.Estimator):
    ...     name = "reinforce"
    ...
    ...     def loss(self, node):
    ...         return node.term(node.log_prob, node.advantage)
    >>> g = scg.Graph()
    >>> _ = g.cost("c", g.stochastic("n", scg.Poisson(g.param("rate", 2.0)), estimator=Reinforce()))
    >>> round(float(scg.surrogate(g, samples=100_000, seed=0).grad()["rate"]), 1)
    1.0
    """

    name = "custom"
    reason = "as asked"  # why a node has it, for `print(s)`
    families: tuple[type, ...] = ()
    pathwise = False
    biased = False
    order = 1
    uses_baseline = True
    is_trained = False
    marginalises = False
    notation: Literal["score", "expectation", "named"] = "named"

    def loss(self, node: SampleSite) -> Array:
        """Return the node's term of L, usually a sum of `node.term(...)`."""
        if self.pathwise:
            return 0.0
        raise NotImplementedError(f"{type(self).__name__} must define `loss(node)`.")

    def log_weight(self, node: SampleSite) -> Array:
        """Return each element's log-weight for second derivatives, which takes the place of `loss` there.

        Each cost is multiplied by the likelihood ratios of the draws that reach it (DiCE), so that the terms between
        nodes come out right. It is not called for a pathwise node.
        """
        return node.log_prob

    def refusal(self, distribution: Distribution) -> str | None:
        """Return why it would be biased for this distribution, or None."""
        if not self.families or family(distribution) in self.families:
            return None
        return f"it is only for {', '.join(cls.__name__ for cls in self.families)}"

    def sees_impossible_outcomes(self, distribution: Distribution) -> bool:
        """Whether it is right where a probability is exactly 0. If not, each call checks for that."""
        return False

    def for_draw(self, draw: Expr) -> "Estimator":
        """Return the estimator that a node keeps. This is called once, as the node with this draw is declared."""
        return self

    def draw(self, distribution: Distribution, noise: Noise, shape: Shape) -> Array:
        """Return the node's value, for elements of this shape. Only a relaxation has a draw of its own."""
        return distribution.draw(noise, shape)

    @property
    def has_own_draw(self) -> bool:
        """Whether it overrides `draw`."""
        return type(self).draw is not Estimator.draw
