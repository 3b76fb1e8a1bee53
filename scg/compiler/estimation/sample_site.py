"""Runs one node's estimator and baseline, and collects what they ask for."""

from collections.abc import Callable, Collection
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from scg.compiler.estimation.contribution import Centring, Contribution
from scg.compiler.estimation.controls import control_at
from scg.compiler.estimation.discounting import discounted_cost, later_sum
from scg.compiler.estimation.downstream import DownstreamCost, DownstreamCosts
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.reevaluation import Reevaluator
from scg.compiler.estimation.running_state import DecayingSum, Remembered, decaying_sum
from scg.errors import GraphError
from scg.estimators import Estimator
from scg.estimators.baselines import Automatic
from scg.estimators.site import Memory, SampleSite
from scg.graph.declarations import Stochastic, stack_steps
from scg.ir.expr import Array, Expr, Shape, constant, rewrite, topological_order
from scg.ir.flow import differentiable
from scg.ir.ops.elementwise import absorbing_mul, as_expr, cast, where
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import CARRY, LoopResult
from scg.ir.ops.markers import STOCHASTIC, detach
from scg.ir.ops.noise import Noise
from scg.ir.ops.samples import LEAVE_ONE_OUT_SUM
from scg.ir.ops.shapes import broadcast, pad_rank, reshape, scalar_of, with_size


def contribution(costs: DownstreamCosts, node: Stochastic, varying: Collection[Expr]) -> Contribution | None:
    """Return what the node adds to L, or None for nothing. `varying` holds the expressions that the gradient passes."""
    plan = costs.plan
    estimator, order, moves = plan.choices[node].estimator, plan.request.order, node.log_density in varying
    if 0 in node.stacked_shape:
        return None
    site = _Site(costs, node, varying)
    if estimator.pathwise:
        is_wanted = (moves or estimator.is_trained) and order == 1 and node.expr in plan.facts.checks.needed
        terms = _terms_of(estimator, site) if is_wanted else []
        return site.finished(terms) if terms or (is_wanted and estimator.is_trained) else None
    if not ((moves or estimator.is_trained or node.baseline.is_trained) and costs.reaches_a_cost(node)):
        return None
    if order > 1 or not (moves or estimator.is_trained):
        site.centre()  # whatever the estimator: DiCE always takes the baseline, and a critic learns in any case
        return site.finished([], site.stacked(estimator.log_weight(site)) if moves else None)
    terms = _terms_of(estimator, site)
    if (weight := site.log_prob_weight) is not None:
        # The cost's own derivative, weight · ∇log p, has mean zero. This cancels it.
        terms.append(-detach(weight) * zero_with_slope_of(stack_steps(node.log_density, node.scope)))
    return site.finished(terms)


def site_of(costs: DownstreamCosts, node: Stochastic, varying: Collection[Expr]) -> SampleSite:
    """Return the node as an estimator would see it."""
    return _Site(costs, node, varying)


def _terms_of(estimator: Estimator, site: SampleSite) -> list[Expr]:
    term = estimator.loss(site)
    if not isinstance(term, Expr | Real):
        raise GraphError(f"`loss` of {type(estimator).__name__} must return its term of L, or 0: got {term!r}.")
    return [term] if isinstance(term, Expr) else []


def zero_with_slope_of(e: Expr) -> Expr:
    """Return zero, with all the derivatives of e."""
    return e - detach(e)


def log_prob_weight(plan: Plan, node: Stochastic) -> Expr | None:
    """Return the coefficient of the node's own log-probability in the costs, or None."""
    weights = [reshape(term.weight, node.stacked_shape) for term in plan.own_terms[node]]
    return sum(weights[1:], weights[0]) if weights else None


def leave_one_out_mean(x: Expr, active: Expr | None = None) -> Expr:
    """Return the mean of x over the tile's other independent samples, of those that are `active`."""
    active = constant(1, x.dtype) if active is None else active
    share = 1 / LEAVE_ONE_OUT_SUM.make(active, context=x.context)
    if scalar_of(active) == 1:
        return LEAVE_ONE_OUT_SUM.make(x) * share
    return absorbing_mul(LEAVE_ONE_OUT_SUM.make(absorbing_mul(active, x)), share)


class _Site(SampleSite):
    """The compiler's side of `SampleSite`, which documents the public members. It lives for one estimator's run."""

    def __init__(self, costs: DownstreamCosts, node: Stochastic, varying: Collection[Expr]) -> None:
        self._costs, self._plan, self._node, self._varying = costs, costs.plan, node, varying
        self.distribution: Any = node.distribution
        self.value, self.log_prob = node.expr, node.log_density
        self._downstream: DownstreamCost | None = None
        self._centring: Centring | None = None
        self._sums: list[DecayingSum] = []
        self._auxiliary: list[Expr] = []
        self._noise: Noise | None = None
        self._is_masked = False
        self._reevaluator = Reevaluator(costs, node)

    def finished(self, terms: list[Expr], log_weight: Expr | None = None) -> Contribution:
        """Return the terms, with all that was asked for on the way."""
        terms = list(map(self._of_all_steps, terms))
        reevaluation = self._reevaluator.summary()
        has_own_noise = self._noise is not None or reevaluation.lanes > 0
        downstream = self._downstream or (None if self._plan.choices[self._node].estimator.pathwise else self._plain)
        return Contribution(
            terms,
            log_weight,
            downstream,
            self._centring,
            reevaluation,
            self._sums,
            self._auxiliary,
            has_own_noise,
            self._is_masked,
        )

    # --- at one step

    def uniform(self) -> Expr:
        return self._fresh_noise().uniform(self.value.shape)

    def normal(self) -> Expr:
        return self._fresh_noise().normal(self.value.shape)

    def _fresh_noise(self) -> Noise:
        self._noise = self._noise or Noise((self._node.name, "estimator"), self._node.key)
        return self._noise

    def moves(self, argument: Array) -> bool:
        declared = self._plan.request.graph.flow.users

        def inputs(e: Expr) -> list[Expr]:
            return [] if e in declared else [arg for i, arg in enumerate(e.args) if differentiable(e, i)]

        return isinstance(argument, Expr) and any(e in self._varying for e in topological_order([argument], inputs))

    # --- at all steps

    @cached_property
    def _plain(self) -> DownstreamCost:
        return self._costs.plain(self._node)

    @property
    def cost(self) -> Expr:
        self._downstream = self._downstream or self._plain
        return self._plain.cost

    @cached_property
    def advantage(self) -> Expr:
        advantage, kept = self.centre(), self._costs.kept(self._node)
        self._is_masked = kept is not None
        return advantage if kept is None else where(stack_steps(kept, self._node.scope), advantage, 0.0)

    def centre(self) -> Expr:
        """Record Q̂ and the node's baseline in the contribution, and return their difference."""
        self._downstream = self._costs.for_a_score(self._node)
        return self._less_baseline(self._downstream.cost, self._downstream.needs_baseline)

    def centred(self, cost: Expr, refine: Callable[[Expr], Expr] | None = None) -> Expr:
        if cost is self._plain.cost and refine is None:
            return self.advantage
        is_centred = self._downstream and cost is self._downstream.cost and not self._downstream.needs_baseline
        return self._less_baseline(cost, not is_centred, refine)

    def _less_baseline(self, cost: Expr, is_needed: bool, refine: Callable[[Expr], Expr] | None = None) -> Expr:
        baseline = self._node.baseline.resolved(self, is_needed)
        value = baseline.value(self, cost)
        subtracted = None if value is None else self._like_a_cost(value, "The baseline", cost.shape)
        self._centring = Centring(baseline, subtracted)
        error = cost if subtracted is None else cost - subtracted
        refined = error if refine is None else refine(error)
        baseline.fit(self, cost if refined is error else cost + (refined - error))
        return refined

    def less_mean(self, x: Expr) -> Expr:
        baseline = self._node.baseline
        if baseline.expr is not None or baseline.is_trained:  # It knows the mean of Q̂ alone.
            baseline = Automatic()
        mean = baseline.resolved(self, True).value(self, x)
        return x if mean is None else x - mean

    def discounted(self, discount: float) -> Expr:
        self._time_axis(self._node.stacked_ndim)
        own = self._downstream = self._costs.for_a_score(self._node)
        influence = own.influence or self._costs.influence
        return own.cost if discount == 1 else discounted_cost(self._node, influence, own.reach, self.active, discount)

    def later(self, x: Expr, decay: float) -> Expr:
        x = absorbing_mul(self.active, self._like_a_cost(x, "A sum over later steps"))
        axis = self._time_axis(x.ndim)
        return later_sum(broadcast(x, with_size(x.shape, axis, self._node.stacked_shape[axis])), axis, decay)

    def _time_axis(self, ndim: int) -> int:
        """Return the axis of the innermost loop's steps, counted from the end."""
        if not self._node.scope:
            raise GraphError(f"The estimator of the {self._node} needs the steps of a loop.", self._node.site)
        return len(self._node.scope) - 1 - ndim

    def _of_all_steps(self, e: Expr) -> Expr:
        if e.loops:
            raise GraphError(
                f"The estimator or the baseline of the {self._node} mixes an array of one step, such as the draw, with "
                "a cost, which covers all steps. Pass the former to `node.term` as its weight or `factor=`, or through "
                "`node.stacked`. Keep a node as an attribute of the estimator or the baseline itself.",
                self._node.site,
            )
        return e

    def _like_a_cost(self, x: Array, what: str, *others: Shape) -> Expr:
        """Refuse an array that would broadcast the node's elements against each other, and so count them many times."""
        e, shapes = self._of_all_steps(self._floats(x)), (self._node.stacked_shape, *others)
        if not any(e.ndim <= len(s) and all(m in (1, n) for m, n in zip(e.shape[::-1], s[::-1])) for s in shapes):
            raise GraphError(
                f"{what} of the {self._node} has shape {e.shape}, which does not broadcast to that of its elements at "
                f"all steps, {shapes[0]}.",
                self._node.site,
            )
        return e

    @property
    def score(self) -> Expr:
        return zero_with_slope_of(self.stacked(self.at_fixed_draws(self.log_prob)))

    def at_fixed_draws(self, x: Array) -> Array:
        graph = self._plan.request.graph

        def is_history(e: Expr) -> bool:  # A carry mixes parameters with earlier draws, and is fixed as a whole.
            return e.op in (STOCHASTIC, BLACKBOX, CARRY) or isinstance(e.op, LoopResult)

        if not isinstance(x, Expr):
            return x
        parts = topological_order([x], lambda e: () if is_history(e) else e.args)
        fixed = {e: detach(e) if e in graph.random else e for e in parts if is_history(e)}
        loops = {e for e in fixed if isinstance(e.op, LoopResult) and e in graph.random}
        # To fix a loop within the density itself would change its integral.
        if loops and loops.difference(topological_order([r.value for r in self._node.requirements])):
            raise GraphError(f"The {self._node} has a loop in its density, so its score cannot be taken apart.")
        return rewrite([x], replaced=fixed)[0]

    @property
    def log_prob_weight(self) -> Expr | None:
        return log_prob_weight(self._plan, self._node)

    @property
    def active(self) -> Expr:
        return self._active(self._node.stacked_ndim)

    def _active(self, ndim: int) -> Expr:
        scope = self._node.scope
        stops = any(frame.active is not None for frame in scope)
        active = stack_steps(constant(1, self.log_prob.dtype), scope if stops else ())
        return reshape(active, active.shape + (1,) * (ndim - active.ndim))

    def stacked(self, x: Array) -> Expr:
        return stack_steps(pad_rank(self._floats(x), self.log_prob.ndim), self._node.scope)

    def change(self, point: Array, jointly: bool = False, importance: Array = None) -> Expr:
        importance = None if importance is None else self._floats(importance)
        return self._reevaluator.change(cast(self._floats(point), self.value.dtype), jointly, importance)

    def relaxed(self, point: Expr) -> tuple[Array, Array]:
        return self._reevaluator.relaxed(point)

    def control(self, output: Expr, source: Expr, point: Expr) -> tuple[Expr, Expr]:
        value, slope = control_at(self._node, output, source, point)
        return self.stacked(value), self.stacked(slope)

    def check_work(self, points: int) -> None:
        self._reevaluator.check_work(points)

    # --- terms of L

    def term(self, weight: Array, cost: Array, factor: Array = None) -> Expr:
        scope = self._node.scope
        weight = self._floats(weight) if factor is None else absorbing_mul(detach(self._floats(factor)), weight)
        has_events = max(weight.ndim, np.ndim(cost) - len(scope)) > self.log_prob.ndim
        weight = broadcast(weight, (self.value if has_events else self.log_prob).shape)
        weights = stack_steps(weight, scope)
        return (weights * detach(self._like_a_cost(cost, "A cost in the estimator", weights.shape))).sum()

    def expectation(self, probabilities: Expr, changes: Expr) -> Expr:
        return self._reevaluator.expectation(probabilities, changes)

    # --- other samples, earlier calls and training

    @property
    def can_leave_one_out(self) -> bool:
        return self._plan.sampling.can_leave_one_out

    def leave_one_out_mean(self, x: Expr) -> Expr:
        if not self.can_leave_one_out:
            raise GraphError(
                f"The {self._node} has no independent samples to compare with. Draw more samples, or test "
                '`node.can_leave_one_out`. With sampling="sobol", its baseline must also set `compares_draws`.',
                self._node.site,
            )
        return leave_one_out_mean(x, self._active(x.ndim))

    def running_mean(self, x: Expr, decay: float) -> Expr:
        # A ratio of two decaying sums: of x, and of the weight behind it.
        active, context = self._active(x.ndim), self._plan.request.graph.context
        of_x, weighted = decaying_sum(absorbing_mul(active, self._of_all_steps(x)), decay, self._node.scope, context)
        of_weight, weight = decaying_sum(active, decay, self._node.scope, context)
        self._sums += [of_x, of_weight]
        return where(weight > 0, weighted / weight, 0.0)

    def memory(self, size: int, decay: float) -> Memory:
        return Remembered(size, decay, self._plan.request.graph.context, self._sums)

    def train(self, error: Expr) -> None:
        if not (self._plan.choices[self._node].estimator.is_trained or self._node.baseline.is_trained):
            raise GraphError(f"To train, the estimator or the baseline of the {self._node} must set `is_trained`.")
        self._auxiliary.append(absorbing_mul(self._active(error.ndim), self._of_all_steps(error)))

    def _floats(self, x: Array) -> Expr:
        return cast(as_expr(x), self.log_prob.dtype)
