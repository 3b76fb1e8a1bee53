"""The interface of an estimator."""

from typing import TYPE_CHECKING

from scg.distributions.base import Distribution, family
from scg.ir.expr import Array, Shape
from scg.ir.ops.noise import Noise

if TYPE_CHECKING:
    from scg.compiler.estimation.sample_site import Credit


class Estimator:
    """How the gradient passes one stochastic node. A subclass sets `name` and defines `loss`.

    The compiler holds the draw constant, and checks the distribution's arguments for jumps. That the term
    from `loss` has the right mean is the subclass's own promise.
    """

    name = "custom"
    families: tuple[type, ...] = ()  # the distributions that it is for; none for all
    biased = False  # by design
    pathwise = False  # whether derivatives pass through the draw itself, so that `loss` is not called
    uses_baseline = True  # whether `loss` may call `centred`
    order = 1  # of the derivatives for which it is valid

    def refusal(self, distribution: Distribution) -> str | None:
        """Why it would be biased for this distribution, if it would."""
        if not self.families or family(distribution) in self.families:
            return None
        return f"it is only for {', '.join(cls.__name__ for cls in self.families)}"

    def sees_impossible_outcomes(self, distribution: Distribution) -> bool:
        """Whether it is right where a probability is exactly 0. If not, each call checks for that."""
        return False

    def draw(self, distribution: Distribution, noise: Noise, shape: Shape) -> Array:
        return distribution.draw(noise, shape)

    def loss(self, node: "Credit") -> Array:
        """The node's term of L: a sum of `node.term(...)`."""
        raise NotImplementedError(f"{type(self).__name__} must define `loss(node)`.")
