"""Replaces a node's own log-probability in the costs by its mean, which is minus the entropy."""

import functools
import operator
from dataclasses import replace

from scg.compiler.analysis.terms import unstacked
from scg.compiler.estimation.plan import ClosedForm, Plan
from scg.distributions.base import family
from scg.graph.declarations import Stochastic, stack_steps
from scg.ir.expr import derived_from
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.markers import LOG_DENSITY
from scg.ir.ops.shapes import broadcast, reshape


def use_entropies(plan: Plan) -> Plan:
    """Use each closed-form entropy that lowers the variance.

    A score-function node in an ELBO keeps its sampled log q. That cancels most of log p, which is worth more.
    """
    candidates = [node for node in plan.choices if _gains_from_entropy(plan, node)]
    if not candidates:
        return plan
    own = {term for terms in plan.own_terms.values() for term in terms}
    densities = [term.value for term in plan.terms if term not in own and unstacked(term.expr).op is LOG_DENSITY]
    in_an_elbo = functools.reduce(operator.or_, map(plan.ancestry, densities), 0)
    analytic = [x for x in candidates if plan.own_terms[x] and not in_an_elbo & plan.ancestry.bits.get(x.name, 0)]
    found: list[ClosedForm] = []
    for node in analytic:
        with derived_from(node.expr):
            entropy = cast(as_expr(node.distribution.entropy()), node.log_prob.dtype)
            mean = stack_steps(-broadcast(entropy, node.log_prob.shape), node.scope)
        found += [ClosedForm(node, x, replace(x, expr=reshape(mean, x.expr.shape))) for x in plan.own_terms[node]]
    exact = {x.sampled: x.exact for x in found}
    terms = [exact.get(term, term) for term in plan.terms]
    return replace(plan, rewritten_terms=terms, closed_forms=[*plan.closed_forms, *found]) if found else plan


def _gains_from_entropy(plan: Plan, node: Stochastic) -> bool:
    estimator, pays = plan.choices[node].estimator, vars(family(node.distribution)).get("entropy_pays")
    gains = pays == "always" or (pays == "unless pathwise" and not estimator.pathwise)
    is_free_to_change = node.estimator is None and not estimator.marginalises
    return gains and is_free_to_change and node.log_prob in plan.facts.checks.needed
