"""Distributions that regroup another's elements: into the components of a mixture, or into one event."""

from typing import Any

import numpy as np

from scg.distributions.base import Distribution, TwoTailed, log_tail_probability
from scg.distributions.discrete import Categorical
from scg.errors import GraphError
from scg.frontend.functions import logsumexp
from scg.ir.expr import Array, Shape
from scg.ir.ops.elementwise import outcome_mul
from scg.ir.ops.noise import Noise
from scg.ir.ops.shapes import broadcast_shapes


class MixtureSameFamily(TwoTailed):
    """A finite mixture: a categorical draw picks one of K components of the same family.

    Density: Σ wₖ pₖ(x), on the union of the components' supports.

    The choice of component is discrete, so a draw is not pathwise in the weights.

    Args:
        mixture_distribution: A `Categorical` of K classes, whose probabilities are the weights wₖ.
        component_distribution: The components pₖ, on the last axis of its batch shape. For vectors of independent
            elements, wrap it in `Independent`.

    Example:
        >>> d = scg.MixtureSameFamily(scg.Categorical(probs=[0.25, 0.75]), scg.Normal([-2.0, 2.0], 1.0))
        >>> float(d.mean), float(d.variance)
        (1.0, 4.0)
    """

    def __init__(self, mixture_distribution: Categorical, component_distribution: Distribution) -> None:
        self.adopt(mixture_distribution, component_distribution)
        weights, components = self.mixture_distribution, self.component_distribution = (
            mixture_distribution,
            component_distribution,
        )
        if not isinstance(weights, Categorical) or components.batch_shape[-1:] != (weights.classes,):
            raise GraphError(
                "MixtureSameFamily takes a Categorical of K classes, and a distribution whose batch ends in an "
                f"axis of K components: got {weights} and {components}. For components that are vectors of "
                "independent elements, write `scg.Independent(components, 1)`."
            )
        self.batch_shape = broadcast_shapes(weights.batch_shape, components.batch_shape[:-1])
        self.event_shape, self.discrete = components.event_shape, components.discrete
        self.regular_at_ends = True  # the components see to their own ends
        self._axis = -1 - len(self.event_shape)  # of the components

    @property
    def pathwise(self) -> bool:
        return self.component_distribution.pathwise  # the choice of component is a discontinuity if the weights move

    def draw(self, noise: Noise, shape: Shape) -> Array:
        chosen = self.mixture_distribution.draw(noise, shape).reshape(shape + (1,) * -self._axis)
        draws = self.component_distribution.draw(noise, (*shape, self.mixture_distribution.classes))
        return np.squeeze(np.take_along_axis(draws, chosen, self._axis), self._axis)

    def log_density(self, value: Array) -> Array:
        each = self.component_distribution.log_prob_of_any_shape(np.expand_dims(value, self._axis))
        return logsumexp(self.mixture_distribution.logits + each, -1)

    def bounds(self) -> tuple[Array, Array]:
        def widest(end: Array, reduce: Array) -> Array:
            return end if np.ndim(end) < -self._axis else reduce(end, self._axis)

        low, high = self.component_distribution.bounds()
        return widest(low, np.min), widest(high, np.max)

    def outside(self, value: Array) -> Array:
        each = self.component_distribution.outside(np.expand_dims(value, self._axis))
        return None if each is None else each.all(-1)

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        return (
            *self.mixture_distribution.vanishing_probabilities(),
            *self.component_distribution.vanishing_probabilities(),
        )

    def _average(self, x: Array) -> Array:
        """Return the weighted mean of x over its axis of components."""
        probs = self.mixture_distribution.probs
        return outcome_mul(probs.reshape(probs.shape + (1,) * len(self.event_shape)), x).sum(self._axis)

    def _mean(self) -> Array:
        return self._average(self.component_distribution.mean)

    def _variance(self) -> Array:
        offsets = self.component_distribution.mean - np.expand_dims(self._mean(), self._axis)
        return self._average(self.component_distribution.variance + np.square(offsets))

    def _as_value(self, value: Array) -> Any:
        return self.component_distribution._as_value(value)

    def _tail(self, value: Array, upper: bool) -> Array:
        return self._average(self.component_distribution.plain_tail(value[..., None], upper, log=False))

    def _log_tail(self, value: Array, upper: bool) -> Array:
        each = self.component_distribution.plain_tail(value[..., None], upper, log=True)
        log_tail = self.mixture_distribution.log_average(each)
        return log_tail_probability(self._tail(value, upper), self._tail(value, not upper), log_tail)


class Independent(Distribution):
    """A distribution that takes the last batch axes of another as one event, over which `log_prob` sums.

    Density: ∏ pᵢ(xᵢ) over those axes, with each xᵢ in the support of the base.

    Only a mixture's components need this. Elsewhere it changes only shapes, such as that of `log_prob`.

    Args:
        base_distribution: The distribution of the elements.
        reinterpreted_batch_ndims: How many of its last batch axes join the event.

    Example:
        >>> d = scg.Independent(scg.Normal(np.zeros((5, 3)), 1.0), 1)
        >>> d.batch_shape, d.event_shape
        ((5,), (3,))
    """

    def __init__(self, base_distribution: Distribution, reinterpreted_batch_ndims: int) -> None:
        self.adopt(base_distribution)
        base = self.base_dist = base_distribution
        if reinterpreted_batch_ndims not in range(len(base.batch_shape) + 1):
            raise GraphError(f"{base} does not have {reinterpreted_batch_ndims!r} axes of independent elements.")
        batch_ndim = len(base.batch_shape) - reinterpreted_batch_ndims
        self.batch_shape, self._joined = base.batch_shape[:batch_ndim], base.batch_shape[batch_ndim:]
        self.event_shape, self.discrete = self._joined + base.event_shape, base.discrete
        self.dispersions = base.dispersions
        self.joined_axes = tuple(range(-reinterpreted_batch_ndims, 0))

    @property
    def pathwise(self) -> bool:
        return self.base_dist.pathwise

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self.base_dist.draw(noise, shape + self._joined)

    def log_density(self, value: Array) -> Array:
        return self.base_dist.log_density(value).sum(self.joined_axes)

    def bounds(self) -> tuple[Array, Array]:
        return self.base_dist.bounds()

    def outside(self, value: Array) -> Array:
        each = self.base_dist.outside(value)
        return None if each is None else each.any(self.joined_axes)

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        return self.base_dist.vanishing_probabilities()

    def _location(self) -> Array:
        return self.base_dist._location()

    def _as_value(self, value: Array) -> Any:
        return self.base_dist._as_value(value)

    def _mean(self) -> Array:
        return self.base_dist.mean

    def _variance(self) -> Array:
        return self.base_dist.variance

    def _entropy(self) -> Array:
        return self.base_dist.entropy().sum(self.joined_axes)
