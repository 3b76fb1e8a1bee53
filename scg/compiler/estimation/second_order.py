"""The terms of L for second derivatives: DiCE (Foerster et al. 2018), expanded to second order.

Each element c of a cost becomes c · exp(Σ scores). The sum is over the draws that reach c, so it is the transpose of
the sum that makes Q̂. A node's baseline covers the powers of its own score, and leave-one-out on c products of two.
"""

from collections.abc import Mapping, Sequence

from scg.compiler.estimation.contribution import Contribution
from scg.compiler.estimation.downstream import DownstreamCosts
from scg.compiler.estimation.sample_site import leave_one_out_mean, log_prob_weight, zero_with_slope_of
from scg.compiler.transforms.differentiate import is_zero, vjp
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr
from scg.ir.ops.markers import detach
from scg.ir.ops.shapes import sum_to


def dice_terms(costs: DownstreamCosts, contributions: Mapping[Stochastic, Contribution]) -> list[Expr]:
    """Return terms of value zero, which give the costs the first and second derivatives of their expectation."""
    scores, downstream, terms, has_baseline = [], [], [], False
    for node, x in contributions.items():
        if x.log_weight is not None and x.downstream and x.centring:
            scores.append(score := zero_with_slope_of(x.log_weight))
            downstream.append(x.downstream.cost)
            has_baseline |= x.centring.subtracted is not None
            for baseline in (x.centring.subtracted, log_prob_weight(costs.plan, node)):
                terms += [] if baseline is None else [-detach(baseline) * (score + 0.5 * score * score)]
    if not scores:
        return []

    def per_cost(values: Sequence[Expr]) -> list[Expr]:
        return vjp(downstream, [sum_to(x, cost.shape) for x, cost in zip(values, downstream)], costs.influence.terms)

    centres = has_baseline and costs.plan.sampling.can_leave_one_out
    for cost, summed, squares in zip(costs.influence.terms, per_cost(scores), per_cost([x * x for x in scores])):
        if not is_zero(summed):
            terms.append(cost * (summed + 0.5 * summed * summed))
            terms += [-0.5 * detach(leave_one_out_mean(cost)) * (summed * summed - squares)] if centres else []
    return terms
