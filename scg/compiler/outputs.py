"""What a call for the value or a derivative computes in each sample, and how its results are packed."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scg.compiler.analysis.terms import total
from scg.compiler.estimation.loss import Loss
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.zero_probabilities import ZeroProbability, exceeds_rounding
from scg.compiler.request import Request
from scg.compiler.sample_program import Averages, Objective, SampleProgram
from scg.compiler.status import status
from scg.compiler.transforms.tiles import Tiling, tile_size
from scg.distributions.base import family
from scg.errors import GraphError
from scg.estimators.enumeration import TABULATED
from scg.ir.expr import Expr, argument
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import cast

ALONG = "along"  # The arguments (ALONG, name) are the vector of a Hessian-vector product.
_OF_THE_GRADIENT = ("L", "auxiliary")  # the objectives whose gradients a call returns


def means(
    plan: Plan, tiling: Tiling, values: Mapping[str, Expr], objectives: Mapping[str, Objective] | None = None
) -> SampleProgram:
    """Return the program that averages these values, and differentiates the means of these objectives."""
    floats = {name: cast(e, plan.request.dtype) for name, e in values.items()}
    return SampleProgram(tiling, floats, objectives or {}, plan, hoists_for=plan.request.samples)


def value_outputs(plan: Plan, tiling: Tiling) -> SampleProgram:
    """Return the program of `value`, whose only result is the status."""
    cut_short = _numbered("cut short", plan.facts.checks.cut_short)
    values = {"cost": total_cost(plan), "failed": failed(plan), **cut_short}

    def layout(averages: Averages) -> list[Expr]:
        mean = averages.means
        return [status(mean["cost"], mean["failed"], cut_short=[mean[name] for name in cut_short])]

    return replace(means(plan, tiling, values), layout=layout)


def gradient_outputs(
    loss: Loss,
    tiling: Tiling | None = None,
    derivative: int | None = None,
    with_loss: bool = False,
    finite: bool = True,
) -> SampleProgram:
    """Return the program of a derivative.

    Its results are the status, the gradients, the new running state if there is any, and L if it is asked for.

    Args:
        loss: The surrogate loss.
        tiling: By default, that of all the samples of the request.
        derivative: With 2, a Hessian-vector product takes the gradients' place. By default it is the request's order.
        with_loss: Whether to return L too.
        finite: Whether the status requires the gradients to be finite.
    """
    plan, request, zeros, state = loss.plan, loss.plan.request, loss.zero_probabilities, loss.state
    tiling = tiling or Tiling(request.graph, request.samples, tile_size(request.graph, loss.work), plan.sampling)
    wanted = objectives(loss, derivative or request.order)
    cut_short = _numbered("cut short", _cut_short(loss))
    values = {
        "cost": total_cost(plan),
        "failed": failed(plan, loss),
        "zero probabilities": total([cast(x.is_zero, request.dtype) for x in zeros], request.dtype),
        **cut_short,
        **({"observed": state.observed} if state.size else {}),
        **({"value of L": total(wanted["L"].parts, request.dtype)} if with_loss else {}),
    }
    # Whether a zero probability has a derivative is usually left to a second run. But black boxes must run once.
    of_zeros = zero_probability_objectives(request, zeros) if zeros and request.graph.has_black_boxes else {}

    def layout(averages: Averages) -> list[Expr]:
        mean, gradients = averages.means, gradients_by_param(averages, request)
        count = mean["zero probabilities"]
        if of_zeros:  # The status then counts the zeros only if one of them has a derivative.
            slopes = (g for name in of_zeros for g in averages.gradients[name].values())
            count = count * (sum(exceeds_rounding(g, count) for g in slopes) > 0)
        shares = [mean[name] for name in cut_short]
        return [
            status(mean["cost"], mean["failed"], count, shares, gradients if finite else ()),
            *gradients,
            *([state.updated(mean["observed"])] if state.size else []),
            *([mean["value of L"]] if with_loss else []),
        ]

    return replace(means(plan, tiling, values, wanted | of_zeros), placeholders=state.placeholders, layout=layout)


def objectives(loss: Loss, derivative: int = 1) -> dict[str, Objective]:
    """Return L in the model's parameters, and the auxiliary objectives in those of the critics."""
    plan, request = loss.plan, loss.plan.request
    errors = [e for x in loss.contributions.values() for e in x.auxiliary]
    critics = set(request.wrt).difference(loss.model_params)
    parts = [*_summed_costs(plan, plan.costs), total(loss.terms, request.dtype)]
    model = Objective(parts, [param.expr for param in loss.model_params])
    auxiliary = Objective([total(errors, request.dtype)], [param.expr for param in request.wrt if param in critics])
    if derivative == 2:  # The expected cost does not depend on a critic.
        model, auxiliary = _along_vector(model), auxiliary._replace(parts=[])
    return dict(zip(_OF_THE_GRADIENT, (model, auxiliary)))


def gradients_by_param(averages: Averages, request: Request) -> list[Expr]:
    """Return the gradients of `objectives` in the order of `wrt`, or nothing if the program has none."""
    found = {param: g for name in _OF_THE_GRADIENT for param, g in averages.gradients.get(name, {}).items()}
    return [found[param.expr] for param in request.wrt] if found else []


def zero_probability_objectives(request: Request, zeros: Sequence[ZeroProbability]) -> dict[str, Objective]:
    """Return objectives whose gradients are zero unless one of these probabilities moves away from 0.

    Second derivatives also miss a probability that has no slope at 0, but curves.
    """
    slope = Objective([total([x.scaled for x in zeros], request.dtype)], [param.expr for param in request.wrt])
    return {"zeros' slope": slope} | ({"zeros' curvature": _along_vector(slope)} if request.order > 1 else {})


def total_cost(plan: Plan) -> Expr:
    """Return the cost that a call reports, for one sample."""
    return total(_summed_costs(plan, plan.costs), plan.request.dtype)


def failed(plan: Plan, loss: Loss | None = None) -> Expr:
    """Return whether a requirement fails in a sample; with a loss, also at the other values that estimators try.

    A node that is summed out need not be drawn for its checks, as a bad argument makes its probabilities NaN.
    """
    unchecked = {node.expr for node in plan.marginals.summed_out if family(node.distribution) in TABULATED}
    elsewhere = [e for x in loss.contributions.values() for e in x.reevaluation.failures] if loss else []
    assumptions = plan.facts.checks.broken_assumptions if loss else []
    return _any([plan.facts.checks.failed(unchecked), *elsewhere, *assumptions])


def _cut_short(loss: Loss) -> list[Expr]:
    """Return whether each loop with `until` took all its steps: as sampled, or at a value that an estimator tried."""
    tried = [pair for x in loss.contributions.values() for pair in x.reevaluation.overruns]
    tried += [pair for x in loss.boundaries for pair in x.overruns]
    return [_any([flag, *(x for own, x in tried if own is flag)]) for flag in loss.plan.facts.checks.cut_short]


def _summed_costs(plan: Plan, costs: Sequence[Expr]) -> list[Expr]:
    """Return the total of the random costs, and apart from it that of the others, which all samples share."""
    if not plan.request.costs:
        raise GraphError("There is no cost. Declare one with `g.cost(name, expr)`, and keep it in `costs=`.")
    random = Flow(costs).random() if plan.is_rewritten else plan.request.graph.random
    groups = ([cost for cost in costs if (cost in random) == wanted] for wanted in (True, False))
    return [total(group, plan.request.dtype) for group in groups if group]


def _along_vector(objective: Objective) -> Objective:
    along = [argument(e.context, (ALONG, e.attr.name), e.shape, e.dtype) for e in objective.wrt]
    return objective._replace(along=along)


def _any(flags: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.or_, flags)


def _numbered(name: str, values: Sequence[Expr]) -> dict[str, Expr]:
    return {f"{name} {k}": e for k, e in enumerate(values)}
