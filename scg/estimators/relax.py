"""RELAX (Grathwohl et al. 2018): the score function, with a learned function of a relaxed draw as a control variate."""

import copy
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.estimators.base import Estimator
from scg.estimators.concrete import FAMILIES, Concrete
from scg.estimators.site import SampleSite
from scg.ir.expr import Array, Expr, argument
from scg.ir.interval import UNIT
from scg.ir.ops.elementwise import cast
from scg.ir.ops.markers import detach


class Relax(Estimator):
    """RELAX: the score function, with a network of your own as its control variate. It is unbiased for any network.

    It is for `Bernoulli` and `OneHotCategorical` nodes. It never evaluates the costs again, so they may jump or be
    black boxes. The control's parameters that no cost or distribution uses get the gradient of the mean square of the
    node's gradient in its logits. So the `grad` or `fit` that trains the model also lowers the variance.

    Args:
        control: A continuous function of the relaxed draw, which has the node's shape and lies between 0 and 1. It
            is called once, where the node is declared, and may read any earlier node. Its result is summed as a cost
            is, with credit per element.
        temperature: Of the relaxed draw, which is the sigmoid or the softmax of the perturbed logits over this.

    Example:
        >>> g = scg.Graph()
        >>> weight = g.param("weight", 0.0)
        >>> relax = scg.Relax(control=lambda z: weight * z)
        >>> _ = g.cost("c", 3 * g.stochastic("b", scg.Bernoulli(probs=g.param("p", 0.25)), estimator=relax))
        >>> round(float(scg.surrogate(g, samples=100_000, seed=0).grad({"weight": 2.0})["p"]), 1)
        3.0
    """

    name, families, is_trained = "relax", FAMILIES, True
    reason = "as asked; its control is trained to lower the variance"
    source: Expr  # stands for the relaxed draw
    output: Expr  # of the control

    def __init__(self, control: Callable[[Any], Array], temperature: float = 1.0) -> None:
        if isinstance(control, Expr) or not callable(control):
            raise GraphError(f"`control` of Relax must be a function of the relaxed draw: got {control!r}.")
        if not (isinstance(temperature, Real) and 0 < float(temperature) < math.inf):
            raise GraphError(f"`temperature` of Relax must be a positive, plain number: got {temperature!r}.")
        self.control: Callable[[Any], Array] = control
        self.temperature: float = float(temperature)

    def for_draw(self, draw: Expr) -> Estimator:
        declared: Any = draw.context
        traced, before, what = copy.copy(self), len(declared.nodes), f"The control of stochastic node {draw.attr!r}"
        traced.source = argument(declared, object(), draw.shape, declared.dtype, UNIT)
        output = self.control(traced.source)
        if not isinstance(output, Expr):
            raise GraphError(f"{what} must return one node, made from the relaxed draw: got {output!r}.")
        declared.check_visible(output, what)
        if added := [x for x in list(declared.nodes.values())[before:] if x.kind not in ("param", "input")]:
            raise GraphError(f"{what} declares the {added[0]}. It may declare only parameters and inputs.")
        traced.output = cast(output, declared.dtype)
        return traced

    def loss(self, node: SampleSite) -> Array:
        concrete = Concrete(node)
        control, slope = node.control(self.output, self.source, concrete.point(self.temperature))
        residual = detach(node.advantage) - control
        node.train(np.square(concrete.by_score(residual) + concrete.by_motion(self.temperature, slope)))
        return node.term(node.log_prob, residual) + node.term(concrete.motion(self.temperature), slope)
