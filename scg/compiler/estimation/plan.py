"""Decides how each node is estimated, and rewrites the costs where an expectation can be had exactly."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from functools import cached_property

from scg.compiler.analysis.checks import Checks
from scg.compiler.analysis.repetition import refuse_repeated_log_probs
from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.analysis.terms import Term, split_terms, unstacked
from scg.compiler.estimation.counterfactuals import Ancestry
from scg.compiler.estimation.marginals import Marginals, is_candidate
from scg.distributions.base import family
from scg.graph.declarations import Cost, Stochastic, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, derived_from
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.markers import LOG_DENSITY
from scg.ir.ops.shapes import broadcast, reshape


class Plan:
    """The same whatever the gradient is taken in."""

    def __init__(self, graph: FrozenGraph, costs: Sequence[Cost], checks: Checks, samples: int, order: int) -> None:
        self.graph, self.checks, self.order = graph, checks, order
        refuse_repeated_log_probs(graph, costs)
        self.costs = [graph.lifted[cost] for cost in costs]
        self.smoothness = Smoothness(graph, costs, order)
        self.choices = dict(self.smoothness.choices)
        self.held = [node for node, choice in self.choices.items() if not choice.estimator.pathwise]
        self.ancestry = Ancestry(self.held, graph.flow.users)
        self.marginals: Marginals | None = None
        if any(map(is_candidate, self.held)):
            marginals = Marginals(self._split, self.choices, self.ancestry, checks.indices, checks.overruns, samples)
            self.choices, self.marginals = marginals.choices, marginals if marginals.sums else None
        self.analytic: list[Stochastic] = []  # whose entropy stands in for their own log-probability
        if any(self._has_free_entropy(node) for node in graph.stochastic):
            self._use_entropies()

    @cached_property
    def _split(self) -> list[Term]:
        return split_terms(self.costs, self.graph.random)

    @cached_property
    def terms(self) -> list[Term]:
        """Their sum has the mean of the costs'."""
        return self.marginals.terms if self.marginals else self._split

    @property
    def values(self) -> list[Expr]:
        """The costs to report."""
        return [term.value for term in self.marginals.terms] if self.marginals else self.costs

    @property
    def objective(self) -> list[Expr]:
        """The costs to differentiate."""
        return [term.value for term in self.terms] if self.is_rewritten else self.costs

    @property
    def work(self) -> int:
        """The elements that exact sums add to a sample."""
        return self.marginals.work if self.marginals else 0

    def may_use_other_samples(self, node: Stochastic) -> bool:
        """For second derivatives, any baseline brings in leave-one-out on the products of two scores."""
        if self.order > 1:
            return node.baseline is not None
        return isinstance(node.baseline, str) and self.choices[node].estimator.uses_baseline

    @property
    def is_rewritten(self) -> bool:
        return bool(self.marginals or self.analytic)

    @cached_property
    def own_terms(self) -> dict[Stochastic, list[Term]]:
        """Those that are a node's own log-probability, with a weight that its draw cannot change."""
        by_expr: dict[tuple[Expr, int], list[Term]] = {}  # by size too: a loop around a term repeats it
        for term in self.terms:
            by_expr.setdefault((unstacked(term.expr), term.expr.size), []).append(term)
        found = {}
        for node in self.graph.stochastic:
            masks = {frame.active for frame in node.scope}
            terms = by_expr.get((node.log_prob, math.prod(node.stacked_shape)), ())
            found[node] = [term for term in terms if term.factors <= masks]
        return found

    def _has_free_entropy(self, node: Stochastic) -> bool:
        estimator, pays = self.choices[node].estimator, vars(family(node.distribution)).get("entropy_pays")
        gains = pays == "always" or (pays == "unless pathwise" and not estimator.pathwise)
        return (
            gains and node.estimator is None and estimator.name != "enumerate" and node.log_prob in self.checks.needed
        )

    def _use_entropies(self) -> None:
        """Not for a scored node in an ELBO: there the sampled log q cancels most of log p, which is worth more."""
        own = {term for terms in self.own_terms.values() for term in terms}
        densities = [term.value for term in self.terms if term not in own and unstacked(term.expr).op is LOG_DENSITY]
        in_an_elbo = functools.reduce(operator.or_, map(self.ancestry, densities), 0)
        replaced: dict[Term, Term] = {}
        for node, terms in self.own_terms.items():
            if terms and self._has_free_entropy(node) and not in_an_elbo & self.ancestry.bits.get(node.name, 0):
                with derived_from(node.expr):
                    entropy = cast(as_expr(node.distribution.entropy()), node.log_prob.dtype)
                    mean = stack_steps(-broadcast(entropy, node.log_prob.shape), node.scope)
                replaced |= {term: dataclasses.replace(term, expr=reshape(mean, term.expr.shape)) for term in terms}
                self.analytic.append(node)
        self.terms = [replaced.get(term, term) for term in self.terms]
        del self.own_terms
