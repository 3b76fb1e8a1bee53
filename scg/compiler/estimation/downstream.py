"""Q̂, the downstream cost of each element of a stochastic node: the sum of the cost terms that it can influence."""

from functools import cached_property
from typing import NamedTuple

from scg.compiler.analysis.influence import DownstreamTerms, Influence, separate_axes
from scg.compiler.analysis.terms import split_terms
from scg.compiler.estimation.masks import kept_elements
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.vimco import ImportanceBounds
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr
from scg.ir.ops.markers import NAMED


class DownstreamCost(NamedTuple):
    """One node's Q̂, and what it is made from."""

    cost: Expr  # which broadcasts against the node's stacked log-probability
    reach: DownstreamTerms
    has_vimco: bool = False  # whether VIMCO's baselines are subtracted from some terms already
    needs_baseline: bool = True  # false if they are from all
    influence: Influence | None = None  # whose terms `reach` numbers, if not the plan's own


class DownstreamCosts:
    """Finds Q̂ for the nodes of one plan. They share the analysis of influence, and their partial sums."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.with_critic: dict[Stochastic, DownstreamCost] = {}  # Q̂ less a fitted prediction, for a score

    @cached_property
    def influence(self) -> Influence:
        """Of the plan's terms. For second derivatives each is a leaf of its own, even if it is a part of another."""
        terms = [term.value for term in self.plan.terms]
        is_first_order = self.plan.request.order == 1
        return Influence(terms if is_first_order else [NAMED.make(e, attr=k) for k, e in enumerate(terms)])

    def reaches_a_cost(self, node: Stochastic) -> bool:
        return bool(self.influence.reach.get(node.expr))

    def kept(self, node: Stochastic) -> Expr | None:
        """Return the mask of `kept_elements`, if the node's estimator is the compiler's choice."""
        if not node.is_left_to_compiler or self.plan.request.order > 1:
            return None
        return kept_elements(self.influence.flow, self._terms, self.plan.ancestry, node)

    @cached_property
    def _terms(self) -> set[Expr]:
        return set(self.influence.terms)

    def plain(self, node: Stochastic) -> DownstreamCost:
        """Return the sum of exactly the terms that each element can influence."""
        reach = self.influence.regions(node, pool=False)
        return DownstreamCost(self._sum(self.influence, reach, node), reach)

    def for_a_score(self, node: Stochastic) -> DownstreamCost:
        """Return the Q̂ that best suits a weight whose derivative has mean zero.

        It may differ from the plain one by anything that is independent of each element's own draw.
        """
        if node in self.with_critic:
            return self.with_critic[node]
        plan, baseline, influence = self.plan, node.baseline, self.influence
        reach = influence.regions(node, pool=bool(plan.own_terms[node]) and baseline.subtracts)
        if plan.request.order == 1 and baseline.compares_draws:
            rest, advantages = self._importance_bounds.advantages(node, reach)
            if advantages:
                parts = [self._sum(influence, rest, node), *advantages] if rest else advantages
                return DownstreamCost(sum(parts[1:], parts[0]), reach, True, bool(rest))
        elif plan.request.order == 1 and baseline.expr is not None and not plan.is_rewritten:
            # A user's baseline estimates the costs as declared. So they stay whole, unless that mixes an axis.
            coarse = self._of_whole_costs.regions(node, pool=False)
            if coarse and separate_axes(coarse) >= separate_axes(reach):
                influence, reach = self._of_whole_costs, coarse
        return DownstreamCost(self._sum(influence, reach, node), reach, influence=influence)

    @staticmethod
    def _sum(influence: Influence, reach: DownstreamTerms, node: Stochastic) -> Expr:
        cost = influence.cost_to_go(reach, node.stacked_shape)
        assert cost is not None
        return cost

    @cached_property
    def _of_whole_costs(self) -> Influence:
        request = self.plan.request
        terms = split_terms(request.stacked_costs, request.graph.random, steps_only=True)
        return Influence([term.value for term in terms])

    @cached_property
    def _importance_bounds(self) -> ImportanceBounds:
        return ImportanceBounds(self.influence, self.influence.reach.keys().__contains__)
