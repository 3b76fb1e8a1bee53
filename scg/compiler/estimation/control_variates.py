"""Control variates for a variational guide's pathwise gradient. Each is a term of L whose derivative has mean zero.

A call passes their coefficients, which a pilot run has fitted. At 1 they give the textbook estimators, which are best
near the optimum, and can be far worse than none at a cold start.
"""

from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.influence import Influence, aligned
from scg.compiler.analysis.terms import Term, total
from scg.compiler.estimation.downstream import DownstreamCosts
from scg.compiler.estimation.plan import Plan, own_terms
from scg.compiler.estimation.sample_site import site_of, zero_with_slope_of
from scg.compiler.estimation.vimco import dominating_logsumexp
from scg.compiler.transforms.differentiate import vjp
from scg.distributions.degenerate import may_vanish
from scg.errors import GraphError
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr, argument, derived_from, rewrite
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import absorbing_mul
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.markers import LOG_DENSITY, detach
from scg.ir.ops.reductions import LOGSUMEXP
from scg.ir.ops.shapes import full, reshape

CONTROLS = ("coefficients", "controls")  # the name of their argument
DREG = "doubly reparameterised gradients (DReG)"
_MOST_COEFFICIENTS = 8  # The pilot takes a run for each, so further controls of a kind share one.
_MOST_WEIGHTED = 32  # nodes that get DReG. Each differentiates the log-weights, and compile time must stay linear.


class Control(NamedTuple):
    """A term of L, which is multiplied by `coefficients[slot]` already."""

    node: Stochastic
    method: str
    coefficients: Expr
    slot: int
    term: Expr


def control_variates(costs: DownstreamCosts, varying: Collection[Expr]) -> list[Control]:
    """Return the controls of the guides that are still drawn."""
    plan, found = costs.plan, list[tuple[Stochastic, str, Expr]]()
    nodes = [node for node in plan.free_pathwise if node.log_density in varying and _has_a_score(node)]
    densities = [e for e in plan.request.graph.flow.order if e.op is LOG_DENSITY and e in plan.facts.checks.needed]
    if plan.request.order > 1 or not nodes or not densities:
        return []
    flow, own = Flow([term.value for term in plan.terms]), own_terms(plan.facts.terms, nodes)
    in_kl = plan.request.graph.flow.upstream(e for e in densities if e.attr == "kl")
    in_bounds = flow.upstream(e for e in flow.order if e.op is LOGSUMEXP)
    weighted = [node for node in nodes if node.log_prob in in_bounds][:_MOST_WEIGHTED]
    for node in (node for node in nodes if node.expr in flow.users):
        with derived_from(node.expr):
            if own[node] or _is_guide_of_a_kl(node, in_kl):
                found += [(node, *x) for x in _landing(costs, node, own[node], varying)]
            elif node in weighted:
                found += [(node, *x) for x in _doubly_reparameterised(plan, flow, node)]
    keys = [(node if len(found) <= _MOST_COEFFICIENTS else None, method) for node, method, _ in found]
    slots = {key: k for k, key in enumerate(dict.fromkeys(keys))}
    vector = argument(plan.request.graph.context, CONTROLS, (len(slots),), plan.request.dtype)
    return [
        Control(node, method, vector, slots[key], absorbing_mul(vector[slots[key]], term))
        for key, (node, method, term) in zip(keys, found)
    ]


def _has_a_score(node: Stochastic) -> bool:
    """Whether its score is known to have mean zero."""
    ends_stay = not any(isinstance(end, Expr) for end in node.distribution.bounds())
    return ends_stay and bool(node.expr.size) and not node.distribution.is_users_own


def _is_guide_of_a_kl(node: Stochastic, in_kl: Container[Expr]) -> bool:
    """Whether a `kl` reads its arguments, and it has a density. An element with a scale of 0 would have no score."""
    is_read = any(x.value in in_kl for x in node.requirements)
    return is_read and not any(may_vanish(x, through_params=True) for x in node.distribution.dispersions)


def _landing(
    costs: DownstreamCosts, node: Stochastic, own: list[Term], varying: Collection[Expr]
) -> Iterator[tuple[str, Expr]]:
    """Yield sticking the landing (Roeder et al. 2017), and the sampled terms that closed forms have replaced.

    With both at 1, the gradient has no variance where the guide is the posterior.
    """
    try:
        score = site_of(costs, node, varying).score
    except GraphError:
        return
    weight = sum(reshape(term.weight, node.stacked_shape) for term in own) if own else 1.0
    yield "sticking the landing", -(score * (detach(weight) if isinstance(weight, Expr) else weight)).sum()
    if replaced := [x for x in costs.plan.closed_forms if x.node is node]:
        gaps = [zero_with_slope_of(x.sampled.value.sum() - x.exact.value.sum()) for x in replaced]
        yield "the sampled terms in place of their closed forms", total(gaps, score.dtype)


def _doubly_reparameterised(plan: Plan, flow: Flow, node: Stochastic) -> Iterator[tuple[str, Expr]]:
    """Yield DReG (Tucker et al. 2019), for a draw with one log-weight for each element under a `logsumexp`.

    For any function W of a draw z, E[W · score] = E[W′ · dz]. Here W is the bound's derivative in z's log-weight.
    """
    after, random = flow.downstream([node.expr]), flow.random()
    detached = {x.expr for x in plan.detached}
    declared = plan.request.graph.flow.downstream([node.expr])  # A rewritten term has copies of the jumps.
    if any(e.loops or e.op is BLACKBOX or e in detached or e in plan.facts.smoothness.breaks for e in declared):
        return
    for term in (term.value for term in plan.terms if term.value in after):
        bound, log_weights = dominating_logsumexp(term, random.__contains__) or (None, None)
        if bound is None or log_weights is None:
            continue
        (outer,) = vjp([term], [full(term.shape, 1, term.dtype)], [bound])
        links = Influence([log_weights]).plate_axes(node, node.expr).get(0, {})
        is_apart = all(size == 1 or a in links.values() for a, size in enumerate(log_weights.shape))
        if Flow([outer]).random() or not is_apart:
            continue
        shares = np.exp(log_weights - bound)
        (slope,) = vjp([log_weights], [outer * shares * (1 - shares)], [node.expr])
        (density,) = rewrite([node.log_density], replaced={node.expr: detach(node.expr)})
        by_score = detach(aligned(outer * shares, links, node.stacked_ndim)) * zero_with_slope_of(density)
        by_path = detach(slope) * zero_with_slope_of(node.expr)
        yield DREG, by_score.sum() - by_path.sum()
