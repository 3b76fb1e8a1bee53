"""Builds the surrogate loss L = Σ log p(w | DEPS)·(Q̂ − b) + Σ c, for one sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from scg.compiler.estimation.contribution import Contribution
from scg.compiler.estimation.control_variates import Control, control_variates
from scg.compiler.estimation.critics import Critic, find_critics
from scg.compiler.estimation.downstream import DownstreamCosts
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.running_state import RunningState
from scg.compiler.estimation.sample_site import contribution
from scg.compiler.estimation.second_order import dice_terms
from scg.compiler.estimation.zero_probabilities import ZeroProbability, find_zero_probabilities, unseen_outcomes
from scg.compiler.thresholds.terms import BoundaryTerm, boundary_terms
from scg.graph.declarations import Param, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, derived_from
from scg.ir.flow import differentiable
from scg.ir.ops.markers import STOP_GRADIENT


@dataclass(frozen=True, eq=False)
class Loss:
    """The nodes' terms of L. Added to the plan's costs, they have the derivatives of the expected cost."""

    plan: Plan
    varying: set[Expr]  # the expressions that the gradient passes
    contributions: Mapping[Stochastic, Contribution]
    boundaries: Sequence[BoundaryTerm]
    controls: Sequence[Control]
    critics: Sequence[Critic]  # those that the graph allows. The request says whether they are used.
    terms: Sequence[Expr]  # of all these, and those between nodes

    @cached_property
    def coefficients(self) -> list[Expr]:
        """The arguments that pilot runs fit. Any values keep the gradient unbiased, and zeros have no effect."""
        critics = self.critics if self.plan.request.critics else ()
        return list(dict.fromkeys([*(x.coefficients for x in self.controls), *(x.coefficients for x in critics)]))

    @cached_property
    def model_params(self) -> list[Param]:
        """Those of `wrt` in which L is differentiated. Auxiliary objectives train the others."""
        request = self.plan.request
        critics = critic_params(request.graph) if any(x.auxiliary for x in self.contributions.values()) else set()
        return [param for param in request.wrt if param not in critics]

    @cached_property
    def state(self) -> RunningState:
        """What the estimators and baselines keep between calls."""
        sums = [x for own in self.contributions.values() for x in own.sums]
        return RunningState(self.plan.request.graph.context, sums)

    @property
    def work(self) -> int:
        """The elements that exact sums and estimators add to a sample."""
        reevaluations = (x.reevaluation for x in self.contributions.values())
        return self.plan.marginals.work + sum(x.work for x in reevaluations) + sum(x.work for x in self.boundaries)

    @cached_property
    def zero_probabilities(self) -> list[ZeroProbability]:
        """The places where an outcome of probability 0 would bias the gradient, which each call checks."""
        plan, needed = self.plan, self.plan.facts.checks.needed
        sums = [(node, *pair) for node, x in self.contributions.items() for pair in x.reevaluation.expectations]
        sums += [(node, x.probabilities, x.costs) for node, x in plan.marginals.sums]
        unseen = [
            unseen_outcomes(*x)
            for x in sums
            if x[0].distribution.vanishing_probabilities() and x[0].log_density in self.varying
        ]
        blind = [node for node in plan.detached if node.expr in needed and not self._sees_impossible_outcomes(node)]
        watched = [x for boundary in self.boundaries for x in boundary.watched]
        return unseen + watched + find_zero_probabilities(plan.request.graph, blind, needed, self.varying)

    def _sees_impossible_outcomes(self, node: Stochastic) -> bool:
        is_reweighted = self.plan.request.order > 1 and node in self.contributions
        return not is_reweighted and self.plan.choices[node].estimator.sees_impossible_outcomes(node.distribution)


def build_loss(plan: Plan) -> Loss:
    """Ask each node's estimator for its term. Raise `BiasError` if the gradient would be biased all the same."""
    request, detached = plan.request, {node.expr for node in plan.detached}
    if refusal := plan.facts.smoothness.refusal(request.wrt):
        raise refusal
    params = (param.expr for param in request.wrt)
    varying = request.graph.flow.downstream(params, lambda e, i: differentiable(e, i) and e not in detached)
    costs, contributions = DownstreamCosts(plan), {}
    critics, controls = find_critics(costs, varying), control_variates(costs, varying)
    fitted = [control.term for control in controls]
    for critic in critics if request.critics else ():
        downstream, added_back = critic.applied()
        costs.with_critic |= dict.fromkeys(critic.nodes, downstream)
        fitted += added_back
    for node in plan.choices:
        with derived_from(node.expr):
            if found := contribution(costs, node, varying):
                contributions[node] = found
    boundaries = list(boundary_terms(plan.thresholds, plan.detached, varying))
    terms = [*(e for x in contributions.values() for e in x.terms), *(e for x in boundaries for e in x.terms)]
    return Loss(
        plan, varying, contributions, boundaries, controls, critics, terms + fitted + dice_terms(costs, contributions)
    )


def critic_params(graph: FrozenGraph) -> set[Param]:
    """Return the parameters that no cost or distribution uses. Auxiliary objectives train these."""
    users = [graph.stacked[node] for node in (*graph.costs, *graph.stochastic)]
    used = graph.flow.upstream(users, lambda e, i: e.op is not STOP_GRADIENT)
    return {param for param in graph.params if param.expr not in used}
