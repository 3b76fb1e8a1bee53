"""The pathwise, or reparameterisation, estimator."""

from scg.distributions.base import Distribution
from scg.estimators.base import Estimator


class Pathwise(Estimator):
    """The pathwise (reparameterisation) estimator, which differentiates the draw. It is `estimator="pathwise"`.

    It adds no term to L. A subclass may add a control variate, by defining `loss`.
    """

    name, pathwise, order = "pathwise", True, 2
    uses_baseline = False

    def refusal(self, distribution: Distribution) -> str | None:
        return super().refusal(distribution) if distribution.pathwise else f"a draw of {distribution} has no derivative"
