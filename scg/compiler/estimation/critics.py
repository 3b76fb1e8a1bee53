"""Critics for the score function, made from the graph's own carries and draws (Weber et al. 2019).

A critic predicts Q̂ from the state before a step, and from each draw's surprise, which is the draw less its mean. The
state is known before the draw, and any other draw's surprise has mean zero given all that precedes it. So subtracting
them leaves the gradient's mean, whatever the coefficients. A draw's own surprise does not, but its share is known: the
coefficient times the derivative of the mean, which is added back.
"""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from scg.compiler.analysis.influence import DownstreamTerms, union
from scg.compiler.estimation.downstream import DownstreamCost, DownstreamCosts
from scg.compiler.estimation.features import Features, Surprise
from scg.compiler.estimation.images import has_compilers_choice
from scg.compiler.estimation.sample_site import zero_with_slope_of
from scg.graph.declarations import Scope, Stochastic, stack_steps
from scg.ir.expr import Array, Expr, argument, constant
from scg.ir.ops.elementwise import minimum, where
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.loops import AT_STEP, Loop
from scg.ir.ops.markers import detach
from scg.ir.ops.reductions import cumsum
from scg.ir.ops.shapes import broadcast

MOST_ROWS = 256  # of coefficients. In a longer loop, neighbouring steps share a row.
_MOST_CRITICS = 8
_MOST_PRODUCTS = 32  # of two states, and of a state and a surprise


def basis(states: Sequence[Array], surprises: int) -> tuple[list[Array], list[Array]]:
    """Return the functions of the states that the value is a sum of, and those for the slope in each surprise.

    The value is quadratic, and so the slopes are linear, unless that would take too many features.
    """
    pairs = list(itertools.combinations_with_replacement(states, 2))
    products = [x * y for x, y in pairs] if len(pairs) <= _MOST_PRODUCTS else [x * x for x in states]
    return [*states, *products], [1.0, *(states if len(states) * surprises <= _MOST_PRODUCTS else ())]


def confined(state: Array, low: Array, high: Array, centre: Array) -> Array:
    """Keep a state within the range that the pilot saw, even if it is NaN, so that no prediction runs wild."""
    return where(state > low, minimum(state, high), low) - centre


@dataclass(frozen=True, eq=False)
class Critic:
    """One regression, which the score-function nodes that share a Q̂ share too.

    A row of its coefficients has each state's low end, high end and centre, then a weight for each value function, and
    then those of the slope functions for each surprise.
    """

    number: int
    nodes: Sequence[Stochastic]
    downstream: DownstreamCost
    target: Expr  # the part of Q̂ that it predicts
    states: Sequence[Expr]
    surprises: Sequence[Surprise]

    @property
    def scope(self) -> Scope:
        return self.nodes[0].scope

    @property
    def steps(self) -> int:
        return self.scope[-1].loop.attr.planned_length if self.scope else 1

    @property
    def steps_per_row(self) -> int:
        return math.ceil(self.steps / MOST_ROWS)

    @functools.cached_property
    def deviations(self) -> list[Expr]:
        return [e for x in self.surprises for e in x.deviations]

    @functools.cached_property
    def coefficients(self) -> Expr:
        values, slopes = basis([0.0] * len(self.states), len(self.deviations))
        width = 3 * len(self.states) + len(values) + len(slopes) * len(self.deviations)
        cost = self.target
        shape = (math.ceil(self.steps / self.steps_per_row), width)
        return argument(cost.context, ("coefficients", "critic", str(self.number)), shape, cost.dtype)

    def stacked(self, x: Array) -> Expr:
        """Return the values at all steps of a feature, in the shape of the target."""
        cost = self.target
        x = x if isinstance(x, Expr) else constant(x, cost.dtype)
        return stack_steps(broadcast(x, cost.shape[len(self.scope) :]), self.scope)

    def applied(self) -> tuple[DownstreamCost, list[Expr]]:
        """Return Q̂ less its prediction, and the terms of L that add back the share of each node's own surprise."""
        row = self._row()
        entries = (row[k] for k in itertools.count())
        states = [confined(detach(x), *itertools.islice(entries, 3)) for x in self.states]
        values, functions = basis(states, len(self.deviations))
        value = sum(x * next(entries) for x in values)
        slopes = [sum(x * next(entries) for x in functions) for _ in self.deviations]
        explained = self.stacked(sum(slope * x for slope, x in zip(slopes, self.deviations)))
        later = cumsum(explained, len(self.scope) - 1, reverse=True) if self.scope else explained
        cost = self.downstream.cost - later - (self.stacked(value) if values else 0.0)
        means = [(x.node, mean) for x in self.surprises for mean in x.means]
        own = [slope * zero_with_slope_of(mean) for slope, (node, mean) in zip(slopes, means) if node in self.nodes]
        return self.downstream._replace(cost=cost), [self.stacked(sum(own)).sum()] if own else []

    def _row(self) -> Expr:
        """Return the coefficients of the current step. In a loop with no length, the last row serves all the rest."""
        if not self.scope:
            return self.coefficients[0]
        loop = self.scope[-1].loop
        rows = minimum(positions(loop.attr.length, -2) // self.steps_per_row, len(self.coefficients) - 1)
        return AT_STEP.make(gather(self.coefficients, rows, 0), Loop.of(loop).step)


def find_critics(costs: DownstreamCosts, varying: Collection[Expr]) -> list[Critic]:
    """Return a critic for each group of score-function nodes whose estimator and baseline are the compiler's."""
    plan, groups = costs.plan, dict[Any, list[Stochastic]]()
    if plan.request.order > 1:
        return []
    for node in plan.detached:
        is_drawn = not plan.choices[node].estimator.marginalises
        is_scored = is_drawn and has_compilers_choice(node) and node.log_density in varying
        if is_scored and 0 not in node.stacked_shape and costs.reaches_a_cost(node) and not plan.own_terms[node]:
            downstream = costs.for_a_score(node)
            cells = downstream.cost.shape[len(node.scope) :]
            terms = functools.reduce(operator.or_, downstream.reach.values(), 0)
            if not downstream.has_vimco:
                groups.setdefault((node.scope, terms, cells), []).append(node)
    critics = [_critic(costs, k, nodes) for k, nodes in enumerate(groups.values()) if len(groups) <= _MOST_CRITICS]
    return [critic for critic in critics if critic.states or critic.surprises]


def _critic(costs: DownstreamCosts, number: int, nodes: list[Stochastic]) -> Critic:
    first, steps = nodes[0], len(nodes[0].scope)

    def cost_of(reach: DownstreamTerms) -> Expr:
        cost = costs.influence.cost_to_go(reach, first.stacked_shape)
        assert cost is not None
        return broadcast(cost, first.stacked_shape[:steps] + cost.shape[steps:])

    reach = union(costs.influence.regions(node, pool=False) for node in nodes)
    # Agents that interact have costs of their own in the same step at most. The rest is common to them all.
    common = {region: bits for region, bits in reach.items() if all(link.axis < steps for link in region)}
    is_brief = all(any(x.axis == steps - 1 and not x.later for x in region) for region in reach.keys() - common)
    target = cost_of(common if common and is_brief else reach)
    features = Features(costs, nodes, target.shape[steps:])
    return Critic(number, nodes, DownstreamCost(cost_of(reach), reach), target, features.states(), features.surprises())
