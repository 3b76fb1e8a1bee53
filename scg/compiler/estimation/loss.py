"""Emits the surrogate loss L = Σ log p(w | DEPS)·(Q̂ − b) + Σ c, for one sample."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from scg.compiler.analysis.influence import Influence, separate_axes
from scg.compiler.analysis.terms import split_terms
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.running_state import Baselines, leave_one_out_mean
from scg.compiler.estimation.sample_site import Credit
from scg.compiler.estimation.vimco import ImportanceBounds
from scg.compiler.rewrites.stabilise import stabilised
from scg.compiler.transforms.differentiate import is_zero, vjp
from scg.estimators import ESTIMATORS, Estimator
from scg.estimators.baselines import Learned
from scg.graph.declarations import Param, Stochastic, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, constant, derived_from, topological_order
from scg.ir.flow import differentiable
from scg.ir.ops.elementwise import log1p, where
from scg.ir.ops.markers import CONTINUOUS, FORMULA, FORMULA_INPUT, LOG_DENSITY, NAMED, STOCHASTIC, STOP_GRADIENT, detach
from scg.ir.ops.shapes import reshape, sum_to

_SCORE = ESTIMATORS["score"]


def total(parts: Sequence[Expr], dtype: np.dtype) -> Expr:
    """The sum of all elements of all parts."""
    sums = [part.sum() for part in parts]
    return sum(sums[1:], sums[0]) if sums else constant(0, dtype)


def drawn(e: Expr, args: list[Expr], pathwise: Collection[str], rounding: Collection[Expr] = ()) -> Expr:
    """A rewrite rule: a pathwise node becomes a square, and any other a draw that is held constant.

    The `rounding` logarithms get no slope at −∞.
    """
    if e.source in rounding and e.op is e.source.op and (log := stabilised(e.with_args(args))).op is e.op:
        (x,) = log.args
        return log.with_args([where(x == (-1 if e.op is log1p else 0), detach(x), x)])
    if e.op is STOP_GRADIENT:
        return detach(args[0])
    if e.op is STOCHASTIC:
        return args[0] if e.attr in pathwise else stabilised(detach(args[0]))
    return (
        args[0] if e.op in (NAMED, LOG_DENSITY, CONTINUOUS, FORMULA, FORMULA_INPUT) else stabilised(e.with_args(args))
    )


class Loss:
    """The nodes' terms of L. With the plan's costs, they have the gradient of the expected cost."""

    def __init__(self, plan: Plan, wrt: Sequence[Param], can_leave_one_out: bool) -> None:
        self.plan, graph = plan, plan.graph
        held = {node.expr for node in plan.held}
        self.varying = graph.flow.downstream((p.expr for p in wrt), lambda e, i: differentiable(e, i) and e not in held)
        self.baselines = Baselines(graph.context, can_leave_one_out)
        self.failures: list[Expr] = []  # of requirements, at the other values that estimators try
        self.overruns: list[tuple[Expr, Expr]] = []  # a loop's own flag in `Checks.overruns`, and that at such values
        self.unseen: list[tuple[Stochastic, Expr, Expr]] = []  # chances and costs of such values
        self.work = plan.work  # the elements that all this adds to a sample
        self.credits: dict[Stochastic, Credit] = {}
        self.terms: list[Expr] = []
        for node in plan.held:
            if 0 not in node.stacked_shape and (node.log_density in self.varying or isinstance(node.baseline, Learned)):
                with derived_from(node.expr):
                    self._add(node)
        if plan.order == 2 and self.credits:
            self.terms += self._second_order()

    def estimator(self, node: Stochastic) -> Estimator:
        """What is left of an enumerated node is scored for second derivatives."""
        return self.plan.choices[node].estimator if self.plan.order == 1 else _SCORE

    def varies(self, e: Expr) -> bool:
        known = self.plan.graph.flow.users
        parts = topological_order(
            [e], lambda x: () if x in known else [a for i, a in enumerate(x.args) if differentiable(x, i)]
        )
        return not self.varying.isdisjoint(parts)

    def own_weight(self, node: Stochastic) -> Expr | None:
        """With which the costs hold the node's own log-probability."""
        weights = [reshape(term.weight, node.stacked_shape) for term in self.plan.own_terms[node]]
        return sum(weights[1:], weights[0]) if weights else None

    def _add(self, node: Stochastic) -> None:
        credit = self._credit(node)
        if credit is None:
            return
        self.credits[node], own = credit, self.own_weight(node)
        if self.plan.order == 2 or node.log_density not in self.varying:  # the latter for its critic alone
            credit.centred(credit.cost)
            return
        term = self.estimator(node).loss(credit)
        self.failures += credit.failures
        self.terms += [term] if isinstance(term, Expr) else []
        if own is not None:  # The cost's own derivative, weight · ∇log p, has mean zero. This cancels it.
            self.terms.append(-detach(own) * _score(node))

    def _credit(self, node: Stochastic) -> Credit | None:
        scored = self.estimator(node) is _SCORE
        pool = scored and bool(self.plan.own_terms[node]) and node.baseline is not None
        influence, reach = self._split, self._split.regions(node, pool)
        if not reach:
            return None
        advantages: list[Expr] = []
        if scored and self.plan.order == 1 and isinstance(node.baseline, str):
            left, advantages = self._bounds.advantages(node, reach)
        elif scored and self.plan.order == 1 and node.given_baseline is not None and not self.plan.is_rewritten:
            # A user's baseline estimates the costs as declared. So they stay whole, unless that mixes an axis.
            coarse = self._whole.regions(node, pool=False)
            if coarse and separate_axes(coarse) >= separate_axes(reach):
                influence, reach = self._whole, coarse
        plain = influence.cost_to_go(left if advantages else reach, node.stacked_shape)
        parts = advantages if plain is None else [plain, *advantages]
        credit = Credit(self, node, influence, reach, sum(parts[1:], parts[0]))
        credit.has_draw_baselines, credit.is_centred = bool(advantages), plain is None
        return credit

    @cached_property
    def _split(self) -> Influence:
        terms = [term.value for term in self.plan.terms]
        # For second derivatives each term must be a leaf of its own, even if it is a part of another.
        return Influence(terms if self.plan.order == 1 else [NAMED.make(e, attr=k) for k, e in enumerate(terms)])

    @cached_property
    def _whole(self) -> Influence:
        return Influence([term.value for term in split_terms(self.plan.costs, self.plan.graph.random, True)])

    @cached_property
    def _bounds(self) -> ImportanceBounds:
        return ImportanceBounds(self._split, self._split.reach.keys().__contains__)

    def _second_order(self) -> list[Expr]:
        """DiCE (Foerster et al. 2018), to second order: each element c of a cost becomes c · exp(Σ scores).

        The sum is over the draws that reach c, so it is the transpose of what makes Q̂. A node's baseline
        covers its own powers, and leave-one-out on c the products of two draws' scores.
        """
        credits = [credit for node, credit in self.credits.items() if node.log_density in self.varying]
        scores, costs, terms = [_score(credit.declared) for credit in credits], self._split.terms, []

        def per_cost(values: Sequence[Expr]) -> list[Expr]:
            return vjp([c.cost for c in credits], [sum_to(x, c.cost.shape) for x, c in zip(values, credits)], costs)

        for credit, score in zip(credits, scores):
            for baseline in (credit.baseline, self.own_weight(credit.declared)):
                terms += [] if baseline is None else [-detach(baseline) * (score + 0.5 * score * score)]
        centre = self.baselines.can_leave_one_out and any(credit.baseline is not None for credit in credits)
        for cost, summed, squares in zip(costs, per_cost(scores), per_cost([x * x for x in scores])):
            if not is_zero(summed):
                terms.append(cost * (summed + 0.5 * summed * summed))
                terms += [-0.5 * detach(leave_one_out_mean(cost)) * (summed * summed - squares)] if centre else []
        return terms


def _score(node: Stochastic) -> Expr:
    """Zero, with the derivatives of the node's log-probability."""
    log_p = stack_steps(node.log_density, node.scope)
    return log_p - detach(log_p)


def critic_params(graph: FrozenGraph) -> set[Param]:
    """The parameters that no cost or distribution uses."""
    users = [graph.lifted[node] for node in (*graph.costs, *graph.stochastic)]
    used = graph.flow.upstream(users, lambda e, i: e.op is not STOP_GRADIENT)
    return {param for param in graph.params if param.expr not in used}
