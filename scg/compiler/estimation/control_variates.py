"""Control variates for a variational guide's pathwise gradient. Each is a term of L whose derivative has mean zero.

A call passes their coefficients, which a pilot run has fitted. At 1 they give the textbook estimators, which are best
near the optimum, and can be far worse than none at a cold start.
"""

import itertools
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
from scg.compiler.transforms.stable_derivatives import stable_vjp
from scg.distributions.degenerate import may_vanish
from scg.errors import GraphError
from scg.graph.declarations import Stochastic
from scg.ir.expr import Array, Expr, argument, derived_from, rewrite
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import absorbing_mul
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.markers import LOG_DENSITY, detach
from scg.ir.ops.shapes import full, reshape

CONTROLS = ("coefficients", "controls")  # the name of their argument
DREG = "doubly reparameterised gradients (DReG)"
_MOST_COEFFICIENTS = 8  # The pilot takes a run for each, so further controls of a kind share one.
_MOST_WEIGHTED = 32  # bounds, and controls for them. Each takes a walk, and compile time must stay linear.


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
    guides = dict.fromkeys(node for node in nodes if own[node] or _is_guide_of_a_kl(node, in_kl))
    for node in (node for node in guides if node.expr in flow.users):
        with derived_from(node.expr):
            found += [(node, *x) for x in _landing(costs, node, own[node], varying)]
    others = [node for node in nodes if node not in guides and node.log_prob in flow.users]
    found += itertools.islice(_doubly_reparameterised(plan, flow, others), _MOST_WEIGHTED if others else 0)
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


def _doubly_reparameterised(plan: Plan, flow: Flow, nodes: list[Stochastic]) -> Iterator[tuple[Stochastic, str, Expr]]:
    """Yield DReG (Tucker et al. 2019), for each draw with one log-weight for each element under a `logsumexp`.

    For any continuous function W of a draw z, E[W · score] = E[W′ · dz]. Here W is the bound's derivative in z's
    log-weight.
    """
    # The declared graph is searched, as a rewritten term has copies of the jumps.
    stops, random = {*(x.expr for x in plan.detached), *plan.facts.smoothness.breaks}, flow.random()
    blocked = plan.request.graph.flow.upstream(
        e for e in plan.facts.checks.needed if e.loops or e.op is BLACKBOX or e in stops
    )
    bounds = ((x.value, *pair) for x in plan.terms if (pair := dominating_logsumexp(x.value, random.__contains__)))
    for term, bound, log_weights in itertools.islice(bounds, _MOST_WEIGHTED):
        influence = Influence([log_weights])
        weighted = [node for node in nodes if node.log_prob in influence.reach and node.expr not in blocked]
        outer = vjp([term], [full(term.shape, 1, term.dtype)], [bound])[0] if weighted else None
        if outer is None or Flow([outer]).random():
            continue
        for node in weighted:
            links = influence.plate_axes(node, node.expr).get(0, {})
            if all(size == 1 or a in links.values() for a, size in enumerate(log_weights.shape)):
                with derived_from(node.expr):
                    control = _score_less_path(node, links, log_weights, np.exp(log_weights - bound), outer)
                yield node, DREG, control


def _score_less_path(node: Stochastic, links: dict[int, int], log_weights: Expr, shares: Array, outer: Expr) -> Expr:
    """Return W · score − W′ · dz, where W is `outer` times each log-weight's share of the sum."""
    (slope,) = stable_vjp([log_weights], [outer * shares * (1 - shares)], [node.expr])
    (density,) = rewrite([node.log_density], replaced={node.expr: detach(node.expr)})
    by_score = detach(aligned(outer * shares, links, node.stacked_ndim)) * zero_with_slope_of(density)
    by_path = detach(slope) * zero_with_slope_of(node.expr)
    return by_score.sum() - by_path.sum()
