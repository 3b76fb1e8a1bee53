"""Estimators that are biased by design: they differentiate a smooth substitute for a discrete draw."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from scg.distributions.base import Distribution, as_float
from scg.distributions.discrete import Bernoulli, OneHotCategorical
from scg.estimators.base import Estimator
from scg.frontend.functions import sigmoid, softmax
from scg.ir.expr import Array, Expr, Shape
from scg.ir.interval import POSITIVE
from scg.ir.ops.elementwise import as_expr, where
from scg.ir.ops.markers import detach
from scg.ir.ops.noise import Noise


class Relaxation(Estimator):
    """An estimator that differentiates a smooth substitute for a discrete draw, and so is biased."""

    biased, pathwise, order, families = True, True, 2, (Bernoulli, OneHotCategorical)
    uses_baseline = False
    hard = True  # whether the draw's value is the discrete one


def _with_derivative_of(value: Array, smooth: Array) -> Array:
    """Return `value`, with the derivative of `smooth`."""
    return detach(as_expr(value, "f")) + (smooth - detach(smooth)) if isinstance(smooth, Expr) else value


class StraightThrough(Relaxation):
    """The straight-through estimator: the discrete draw, with the derivative of its probabilities. It is biased.

    It is for `Bernoulli` and `OneHotCategorical` nodes, as `estimator=scg.StraightThrough()`.
    """

    name = "straight_through"

    def draw(self, distribution: Distribution, noise: Noise, shape: Shape) -> Array:
        return _with_derivative_of(distribution.draw(noise, shape), distribution.mean)


@dataclass(eq=False)
class GumbelSoftmax(Relaxation):
    """The concrete relaxation, softmax((logits + Gumbel noise) / temperature).

    It is for `Bernoulli` and `OneHotCategorical` nodes, and is biased (Jang et al. 2017, Maddison et al. 2017).

    Args:
        temperature: A positive number or node. A lower one has less bias and more variance.
        hard: Whether the value is the discrete draw, so that only the derivative is the relaxed one.
    """

    temperature: Array
    hard: bool = False
    name = "gumbel_softmax"

    def draw(self, distribution: Array, noise: Noise, shape: Shape) -> Array:
        temperature = distribution.require("The temperature for the relaxation", as_float(self.temperature), POSITIVE)
        classes = distribution.event_shape
        u = noise.uniform(shape + classes)
        z = distribution.logits + (-np.log(-np.log(u)) if classes else special.logit(u))
        scaled = where(np.isinf(z), z, z / temperature)  # a masked class has no slope in the temperature
        soft = softmax(scaled) if classes else sigmoid(scaled)
        if not self.hard:
            return soft
        return _with_derivative_of(np.argmax(z, -1)[..., None] == np.arange(*classes) if classes else z > 0, soft)
