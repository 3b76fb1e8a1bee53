"""Rewrites a multivariate normal draw as a function of independent standard normal ones, which can carry a jump."""

import dataclasses
from collections.abc import Collection

import numpy as np

from scg.distributions.base import family
from scg.distributions.location_scale import Normal
from scg.distributions.multivariate_normal import MultivariateNormal
from scg.graph.declarations import Stochastic
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import transformed, with_nodes
from scg.ir.expr import Expr, constant, derived_from, rewrite, topological_order
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.noise import NOISE


def can_be_whitened(node: Stochastic) -> bool:
    is_normal = family(node.distribution) is MultivariateNormal and not node.distribution.is_users_own
    return is_normal and node.is_left_to_compiler


def whitened(graph: FrozenGraph, nodes: Collection[Stochastic]) -> FrozenGraph:
    """Return the graph in which each of these nodes is its own noise. The samples stay the same."""
    replaced, white, standard = dict[Expr, Expr](), [], Normal(0.0, 1.0)
    for node in nodes:
        with derived_from(node.expr):
            draw = node.expr.args[0]
            parts = topological_order([draw], lambda e: () if e.op is STOCHASTIC else e.args)
            (noise,) = (e for e in parts if e.op is NOISE)
            z = STOCHASTIC.make(noise, *(constant(end, noise.dtype) for end in (-np.inf, np.inf)), attr=node.name)
            earlier = {e: e for e in parts if e.op is STOCHASTIC}
            (replaced[node.expr],) = rewrite([draw], replaced=earlier | {noise: z})
            log_prob = standard.log_prob(z)
        white.append(dataclasses.replace(node, expr=z, distribution=standard, log_prob=log_prob, log_density=log_prob))
    return transformed(with_nodes(graph, *white), {}, replaced=replaced)
