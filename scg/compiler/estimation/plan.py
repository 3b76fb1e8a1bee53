"""The plan: each stochastic node's estimator, and the cost terms that the estimators are applied to."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from scg.compiler.analysis.facts import Facts
from scg.compiler.analysis.terms import Term, unstacked
from scg.compiler.estimation.chains import Weighted
from scg.compiler.estimation.counterfactuals import Ancestry
from scg.compiler.request import Request
from scg.compiler.thresholds.selection import Thresholds
from scg.compiler.transforms.sampling import Sampling
from scg.estimators import Estimator, Pathwise, Score
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr
from scg.ir.flow import differentiable
from scg.ir.ops.noise import NOISE

_LARGEST_SPLIT = 2**27  # elements


class Choice(NamedTuple):
    """A node's estimator, with the reason that `print(s)` gives."""

    estimator: Estimator
    reason: str


class Marginals(NamedTuple):
    """What marginalisation has made of the cost terms."""

    sums: Sequence[tuple[Stochastic, Weighted]] = ()  # each sum over a node's outcomes, last node first
    summed_out: Sequence[Stochastic] = ()  # of all their terms, so that they need no draw
    chains: Sequence[Stochastic] = ()  # that the forward algorithm sums
    work: int = 0  # the elements that the sums add to a sample


class ClosedForm(NamedTuple):
    """A cost term, and its mean over one draw, which has taken its place."""

    node: Stochastic
    sampled: Term
    exact: Term


@dataclass(frozen=True, eq=False)
class Plan:
    """How the expected cost is estimated. It is the same whichever parameters the gradient is taken in."""

    thresholds: Thresholds
    choices: Mapping[Stochastic, Choice]
    detached: Sequence[Stochastic]  # the nodes that are not pathwise: no derivative passes their draws
    ancestry: Ancestry  # which of those each expression depends on
    rewritten_terms: Sequence[Term] | None = None  # None while the costs are as declared
    marginals: Marginals = Marginals()
    closed_forms: Sequence[ClosedForm] = ()
    drawn_locally: Sequence[Stochastic] = ()  # whose projections each row of a cost draws for itself

    @property
    def facts(self) -> Facts:
        return self.thresholds.facts

    @property
    def request(self) -> Request:
        return self.facts.request

    def node(self, name: str) -> Stochastic:
        """Return a node of the plan's graph, which may be a rewritten copy of the declared one."""
        node = self.request.graph.nodes[name]
        assert isinstance(node, Stochastic)
        return node

    def estimator(self, name: str) -> Estimator:
        return self.choices[self.node(name)].estimator

    @property
    def is_rewritten(self) -> bool:
        return self.rewritten_terms is not None

    @property
    def terms(self) -> Sequence[Term]:
        """Terms whose sum has the same mean as that of the costs."""
        return self.facts.terms if self.rewritten_terms is None else self.rewritten_terms

    @property
    def costs(self) -> list[Expr]:
        """The Σ c of L, which is also what `value` averages."""
        return [term.value for term in self.terms] if self.is_rewritten else self.request.stacked_costs

    @cached_property
    def free_pathwise(self) -> list[Stochastic]:
        """The pathwise nodes that the costs need, and whose estimator the user has left to the compiler."""
        free = (node for node in self.choices if node.is_left_to_compiler)
        return [x for x in free if self.choices[x].estimator.pathwise and x.expr in self.facts.checks.needed]

    @cached_property
    def rewritable(self) -> list[Stochastic]:
        """Those of `free_pathwise` whose cost terms may be replaced by others with the same mean.

        A baseline of the user's own predicts the costs as declared. And the terms' weights are arrays too.
        """
        graph = self.request.graph
        has_baseline = any(node.baseline.expr is not None for node in self.detached)
        return [] if has_baseline or any(e.size > _LARGEST_SPLIT for e in graph.random) else self.free_pathwise

    @cached_property
    def own_terms(self) -> dict[Stochastic, list[Term]]:
        return own_terms(self.terms, self.choices)

    def for_request(self, request: Request) -> "Plan":
        """Return the plan for a request that differs only in its sampling scheme and its critics."""
        if (request.sampling, request.critics) == (self.request.sampling, self.request.critics):
            return self
        facts = replace(self.facts, request=replace(self.request, sampling=request.sampling, critics=request.critics))
        return replace(self, thresholds=replace(self.thresholds, facts=facts))

    @cached_property
    def sampling(self) -> Sampling:
        """How the samples of a call relate. A value and its gradient share it, so that one seed gives one noise."""
        request = self.request
        noises = [e for e in request.graph.flow.order if e.op is NOISE]
        return request.scheme(noises, request.samples, any(map(self._may_compare_samples, self.choices)))

    def _may_compare_samples(self, node: Stochastic) -> bool:
        """For second derivatives, any baseline brings in leave-one-out on the products of two scores."""
        estimator, baseline = self.choices[node].estimator, node.baseline
        if self.request.order > 1:
            return baseline.subtracts and not estimator.pathwise
        return baseline.compares_draws and estimator.uses_baseline


def own_terms(terms: Sequence[Term], nodes: Iterable[Stochastic]) -> dict[Stochastic, list[Term]]:
    """For each node, return the terms that are its own log-probability, with a weight that its draw cannot change."""
    by_expr: dict[tuple[Expr, int], list[Term]] = {}  # by size too: a loop around a term repeats it
    for term in terms:
        by_expr.setdefault((unstacked(term.expr), term.expr.size), []).append(term)
    found = {}
    for node in nodes:
        masks = {frame.active for frame in node.scope}
        candidates = by_expr.get((node.log_prob, math.prod(node.stacked_shape)), ())
        found[node] = [term for term in candidates if term.factors <= masks]
    return found


def select_estimators(thresholds: Thresholds) -> Plan:
    """Give each node the estimator that the user asked for. Else it is pathwise if it can be, or else the score."""
    facts, choices = thresholds.facts, {}
    graph, smoothness = facts.request.graph, facts.smoothness
    before_thresholds = graph.flow.upstream((x for jump in smoothness.solved for x in jump.args), differentiable)
    for node in graph.stochastic:
        if node.estimator is not None:
            choices[node] = Choice(node.estimator, node.estimator.reason)
        elif obstacle := smoothness.obstacle(node):
            choices[node] = Choice(Score(), obstacle)
        else:
            choices[node] = Choice(
                Pathwise(),
                "the jumps that follow it are solved" if node.expr in before_thresholds else "no jump follows it",
            )
    detached = [node for node, choice in choices.items() if not choice.estimator.pathwise]
    return Plan(thresholds, choices, detached, Ancestry(detached, graph.flow.users))
