"""Evaluates the costs again at other values of one node, for the estimators that compare outcomes."""

import functools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from scg import limits
from scg.compiler.analysis.influence import aligned
from scg.compiler.estimation.alternatives import Alternatives, PlateAxes, lane_count
from scg.compiler.estimation.contribution import Reevaluation
from scg.compiler.estimation.controls import continuous_in
from scg.compiler.estimation.counterfactuals import CHUNK_WORK, Counterfactuals, check_limit, entry
from scg.compiler.estimation.downstream import DownstreamCosts
from scg.compiler.transforms.differentiate import vjp
from scg.errors import BiasError, GraphError
from scg.graph.declarations import Stochastic, at_steps, stack_steps
from scg.ir.expr import INT, Array, Expr, constant
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import outcome_mul, where
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import Loop
from scg.ir.ops.markers import PIN, detach, placeholder
from scg.ir.ops.shapes import broadcast, full, move_axis, pad_rank, reshape, transpose


class Reevaluator:
    """The methods of `SampleSite` that need other values of the node. All other noise stays the same."""

    def __init__(self, costs: DownstreamCosts, node: Stochastic) -> None:
        self.costs, self.plan, self.node = costs, costs.plan, node
        self._failures: list[Expr] = []
        self._overruns: list[tuple[Expr, Expr]] = []
        self._expectations: list[tuple[Expr, Expr]] = []
        self._work = self._lanes = 0

    def summary(self) -> Reevaluation:
        return Reevaluation(self._failures, self._overruns, self._expectations, self._work, self._lanes)

    def change(self, point: Expr, jointly: bool, importance: Expr | None) -> Expr:
        node = self.node
        several, steps = point.ndim > node.expr.ndim, len(node.scope)
        points = point if several else pad_rank(point, node.expr.ndim)[None]
        groups: dict[frozenset[int], PlateAxes] = {}  # the terms, by the axes along which all elements can move at once
        for k, links in self._terms.items():
            groups.setdefault(frozenset(links), {})[k] = links
        changes = []
        for together, terms in groups.items():
            in_turn = [a for a in node.axes if a not in together and (a < steps or not jointly)]
            counterfactuals = self._counterfactuals(terms)
            if importance is not None and (count := lane_count(node, len(points), in_turn, counterfactuals)):
                graph, influence = self.plan.request.graph, self.costs.influence
                alternatives = Alternatives(graph, node, counterfactuals, influence, terms, in_turn, count)
                changes.append(self._estimated_changes(points, importance, alternatives))
            else:
                changes.append(self._changes(points, counterfactuals, terms, in_turn))
        total = sum(changes[1:], changes[0])
        return total if several else total[0]

    def expectation(self, probabilities: Expr, changes: Expr) -> Expr:
        node = self.node
        some_impossible = stack_steps((probabilities == 0).any(), node.scope).any()
        if probabilities.ndim > node.log_prob.ndim:
            probabilities = move_axis(stack_steps(probabilities, node.scope), len(node.scope), 0)
        else:
            probabilities = stack_steps(probabilities, node.scope)
        # What follows an impossible outcome need not meet its requirements. Its cost is then unknown.
        known = functools.reduce(lambda cost, failed: where(failed, np.nan, cost), self._failures, changes)
        self._failures = [failed & ~some_impossible for failed in self._failures]
        self._expectations.append((probabilities, known))
        return outcome_mul(probabilities, detach(changes)).sum()

    def relaxed(self, point: Expr) -> tuple[Array, Array]:
        node, terms, influence = self.node, self._continuous_terms(), self.costs.influence
        if not terms:
            return 0.0, 0.0
        nudge = placeholder(node.stacked_shape + node.distribution.event_shape, node.log_prob.dtype, point.context)
        roots = [influence.terms[k] for k in terms]
        counterfactuals = self.plan.ancestry.counterfactuals(roots, node)
        moved = counterfactuals.each(
            1, lambda k: PIN.make(point + at_steps(nudge, node.scope), k), within_support=False
        )
        self._refuse_state(counterfactuals, moved)
        bits = sum(1 << k for k in terms)
        reach = {region: found & bits for region, found in influence.regions(node, pool=False).items() if found & bits}
        cost = influence.cost_to_go(reach, node.stacked_shape)
        for new, old, links in zip(moved, roots, terms.values()):
            cost = cost + aligned(new[0] - old, links, node.stacked_ndim)
        (slope,) = vjp(moved, [full(e.shape, 1, e.dtype) for e in moved], [nudge])
        is_masked = stack_steps(point * (1 - point), node.scope) == 0  # The slope may be infinite there.
        return cost, where(is_masked, 0.0, slope)

    def check_work(self, points: int) -> None:
        check_limit(self.node, points, math.prod(self.node.stacked_shape), limits.COUNTERFACTUAL_MEMORY)

    @cached_property
    def _terms(self) -> PlateAxes:
        """The terms that the node reaches."""
        if self.node.name not in self.plan.ancestry.bits:
            raise GraphError(f"The {self.node} is pathwise, so its estimator cannot try other values.", self.node.site)
        return self.costs.influence.plate_axes(self.node, self.node.expr)

    def _changes(
        self, points: Expr, counterfactuals: Counterfactuals, terms: PlateAxes, in_turn: Sequence[int]
    ) -> Expr:
        """Return the change in some terms. Along the axes `in_turn` elements move one by one, and else together."""
        node = self.node
        sizes, ndim = [node.axes[a] for a in in_turn], node.stacked_ndim
        turns, place = math.prod(sizes), constant(0, INT)
        for a in in_turn:
            along = Loop.of(node.scope[a].loop).step if a < len(node.scope) else positions(node.axes[a], a - ndim)
            place = place * node.axes[a] + along
        place = reshape(place, place.shape + (1,) * len(node.distribution.event_shape))

        def value_at(k: Expr) -> Expr:
            point = entry(points, k // turns) if len(points) > 1 else points[0]
            if in_turn:
                return where(place == k % turns, point, node.expr)
            return PIN.make(broadcast(point, node.expr.shape), k)

        roots, count = counterfactuals.roots[: len(terms)], len(points) * turns
        check_limit(node, count, counterfactuals.work, limits.COUNTERFACTUAL_WORK)

        def summarise(results: list[Expr]) -> list[Expr]:
            self._refuse_state(counterfactuals, results)
            parts = [
                aligned(new - old, {0: 0} | {a + 1: b + 1 for a, b in links.items()}, ndim + 1)
                for new, old, links in zip(results, roots, terms.values())
            ]
            return [sum(parts[1:], parts[0]), *results[len(roots) :]]

        changes, *failures = counterfactuals.each(count, value_at, summarise)
        self._record(counterfactuals.roots[len(terms) :], failures)
        self._work += min(count * counterfactuals.work, max(counterfactuals.work, CHUNK_WORK)) + changes.size
        rest = [a for a in range(ndim) if a not in in_turn]
        changes = reshape(changes, (len(points), *sizes, *(changes.shape[a + 1] for a in rest)))
        return transpose(changes, [0, *(1 + np.argsort([*in_turn, *rest])).tolist()])

    def _estimated_changes(self, points: Expr, importance: Expr, alternatives: Alternatives) -> Expr:
        """Return an unbiased estimate of `_changes`, from a few coupled alternatives."""
        counterfactuals, self._lanes = alternatives.counterfactuals, alternatives.lanes
        check_limit(self.node, self._lanes, counterfactuals.work, limits.COUNTERFACTUAL_WORK)
        changes, failures = alternatives.changes(points, importance)
        self._refuse_state(counterfactuals, [changes, *failures])
        self._record(alternatives.flags, failures)
        self._work += self._lanes * counterfactuals.work + changes.size
        return changes

    def _counterfactuals(self, terms: PlateAxes) -> Counterfactuals:
        """Return these terms, and then the flags of the requirements, as a function of the node."""
        ancestry, roots = self.plan.ancestry, [self.costs.influence.terms[k] for k in terms]
        flags = [flag for flag in self.plan.facts.checks.violations if ancestry(flag) & ancestry.bits[self.node.name]]
        return ancestry.counterfactuals([*roots, *flags], self.node)

    def _record(self, flags: Sequence[Expr], failures: Sequence[Expr]) -> None:
        """Note where the requirements fail at the other values."""
        self._failures += [e.any() for e in failures]
        overruns = self.plan.facts.checks.overruns
        self._overruns += [(old, new.any()) for old, new in zip(flags, failures) if old in overruns]

    def _refuse_state(self, counterfactuals: Counterfactuals, results: Sequence[Expr]) -> None:
        for e in counterfactuals.copies_in(results)[1]:
            if e.op is BLACKBOX and e.attr.box.state:
                raise BiasError(
                    f"The estimator of the {self.node} evaluates the costs again, but a black box with `state=` "
                    'cannot be rewound. Use estimator="score", or keep the state in the graph.',
                    e.site,
                )

    def _continuous_terms(self) -> PlateAxes:
        """Return the terms that the node reaches by differentiable operations alone."""
        terms = self.costs.influence.terms
        flow = Flow([terms[k] for k in self._terms])
        continuous = continuous_in(flow, self.node.expr, lambda e: e.attr in self.plan.ancestry.bits)
        return {k: links for k, links in self._terms.items() if terms[k] in continuous}
