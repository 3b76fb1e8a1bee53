"""One stochastic node as its estimator sees it."""

import functools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from scg import limits
from scg.compiler.analysis.influence import DownstreamTerms, Influence, aligned
from scg.compiler.estimation.counterfactuals import CHUNK_WORK, Counterfactuals, check_limit, entry
from scg.compiler.transforms.differentiate import vjp
from scg.errors import BiasError
from scg.graph.declarations import Stochastic, at_steps, stack_steps
from scg.ir.expr import INT, Array, Expr, constant
from scg.ir.flow import Flow, differentiable
from scg.ir.ops.elementwise import absorbing_mul, as_expr, cast, exclude, outcome_mul, where
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import Loop
from scg.ir.ops.markers import PIN, STOCHASTIC, detach, placeholder
from scg.ir.ops.noise import Noise
from scg.ir.ops.shapes import broadcast, full, move_axis, pad_rank, reshape, transpose
from scg.ir.ranges import find_ranges

if TYPE_CHECKING:
    from scg.compiler.estimation.loss import Loss


class Credit:
    """`value`, `log_prob`, the distribution and the noise belong to one step of the node's loops.

    Costs cover all steps. Combine costs with costs, and join the two kinds with `term`.
    """

    def __init__(
        self, loss: "Loss", node: Stochastic, influence: Influence, reach: DownstreamTerms, cost: Expr
    ) -> None:
        self._loss, self.declared, self.influence, self.reach = loss, node, influence, reach
        self.distribution: Any = node.distribution
        self.value: Expr = node.expr
        self.log_prob: Expr = node.log_density
        self.cost = cost  # Q̂ of each element
        self.baseline: Expr | None = None  # what `centred` has subtracted
        self.has_draw_baselines = self.is_centred = False  # whether some, and all, of `cost` has VIMCO's already
        self.failures: list[Expr] = []  # of requirements, at the other values that `change` has tried
        self._dtype = node.log_prob.dtype

    def uniform(self) -> Expr:
        """Fresh noise, shaped like the value."""
        return self._noise.uniform(self.value.shape)

    def normal(self) -> Expr:
        return self._noise.normal(self.value.shape)

    def moves(self, argument: Array) -> bool:
        """Whether any gradient is wanted through an argument of the distribution."""
        return isinstance(argument, Expr) and self._loss.varies(argument)

    def term(self, weight: Array, cost: Array, factor: Array = None) -> Expr:
        """Σ weight · factor · cost, of which only the weight is differentiated."""
        weight = self._floats(weight) if factor is None else absorbing_mul(detach(self._floats(factor)), weight)
        has_events = max(weight.ndim, np.ndim(cost) - len(self.declared.scope)) > self.log_prob.ndim
        weight = broadcast(weight, (self.value if has_events else self.log_prob).shape)
        return (stack_steps(weight, self.declared.scope) * detach(self._floats(cost))).sum()

    def centred(self, cost: Expr) -> Expr:
        """Less the node's baseline. Only for a weight whose derivative has mean zero. Call it at most once."""
        self.baseline = self._loss.baselines.of(self.declared, cost, self.is_centred)
        return cost if self.baseline is None else cost - self.baseline

    def change(self, point: Array, jointly: bool = False) -> Expr:
        """For each element, how Q̂ would change if that element alone had its value from `point`.

        With `jointly`, all elements of a step move at once, which takes one evaluation. A point with an extra
        leading axis is several, and the result then has that axis too.
        """
        point = cast(self._floats(point), self.value.dtype)
        several = point.ndim > self.value.ndim
        points = point if several else pad_rank(point, self.value.ndim)[None]
        steps = len(self.declared.scope)
        changes = [
            self._changes(
                points, terms, [a for a in self.declared.axes if a not in together and (a < steps or not jointly)]
            )
            for together, terms in self._by_plate_axes(self._terms).items()
        ]
        total = sum(changes[1:], changes[0])
        return total if several else total[0]

    # --- for the library's estimators

    def expectation(self, probabilities: Expr, changes: Expr) -> Expr:
        """`term` for outcomes on a leading axis, some of which may be impossible and cost anything."""
        node = self.declared
        some_impossible = stack_steps((probabilities == 0).any(), node.scope).any()
        if probabilities.ndim > node.log_prob.ndim:
            probabilities = move_axis(stack_steps(probabilities, node.scope), len(node.scope), 0)
        else:
            probabilities = stack_steps(probabilities, node.scope)
        # What follows an impossible outcome need not meet its requirements. Its cost is then unknown.
        known = functools.reduce(lambda cost, failed: where(failed, np.nan, cost), self.failures, changes)
        self.failures = [failed & ~some_impossible for failed in self.failures]
        self._loss.unseen.append((node, probabilities, known))
        return outcome_mul(probabilities, detach(changes)).sum()

    def relaxed(self, point: Expr) -> tuple[Array, Array]:
        """Q̂ with all elements at a point between outcomes, and its derivative in each of them.

        It has only the terms that are continuous in the node.
        """
        node, terms = self.declared, self._continuous_terms()
        if not terms:
            return 0.0, 0.0
        shape = node.stacked_shape + self.distribution.event_shape
        nudge = placeholder(shape, self._dtype, point.context)
        roots = [self.influence.terms[k] for k in terms]
        counterfactuals = self._loss.plan.ancestry.counterfactuals(roots, node)
        moved = counterfactuals.each(
            1, lambda k: PIN.make(point + at_steps(nudge, node.scope), k), within_support=False
        )
        self._refuse_state(counterfactuals, moved)
        bits = sum(1 << k for k in terms)
        reach = {region: found & bits for region, found in self.reach.items() if found & bits}
        cost = self.influence.cost_to_go(reach, node.stacked_shape)
        for new, old, links in zip(moved, roots, terms.values()):
            cost = cost + aligned(new[0] - old, links, node.stacked_ndim)
        (slope,) = vjp(moved, [full(e.shape, 1, e.dtype) for e in moved], [nudge])
        return cost, where(
            stack_steps(point * (1 - point), node.scope) == 0, 0.0, slope
        )  # it may be infinite at a mask

    def check_work(self, points: int) -> None:
        """Refuses, before any of them is built, more points than `change` would take."""
        check_limit(self.declared, points, math.prod(self.declared.stacked_shape), limits.BRANCHES_HELD)

    # --- the parts

    @cached_property
    def _noise(self) -> Noise:
        return Noise((self.declared.name, "estimator"), self.declared.key)

    @cached_property
    def _terms(self) -> dict[int, dict[int, int]]:
        """For each term that the node reaches, by number, the axes on which each element meets its own."""
        return self.influence.plate_axes(self.declared, self.value)

    def _floats(self, x: Array) -> Expr:
        return cast(as_expr(x), self._dtype)

    @staticmethod
    def _by_plate_axes(terms: dict[int, dict[int, int]]) -> dict[frozenset[int], dict[int, dict[int, int]]]:
        groups: dict[Any, Any] = {}
        for k, links in terms.items():
            groups.setdefault(frozenset(links), {})[k] = links
        return groups

    def _changes(self, points: Expr, terms: dict[int, dict[int, int]], in_turn: Sequence[int]) -> Expr:
        """Along the axes `in_turn`, one element moves at a time. Along the others, all do."""
        node, plan = self.declared, self._loss.plan
        sizes, ndim = [node.axes[a] for a in in_turn], node.stacked_ndim
        turns, place = math.prod(sizes), constant(0, INT)
        for a in in_turn:
            along = Loop.of(node.scope[a].loop).step if a < len(node.scope) else positions(node.axes[a], a - ndim)
            place = place * node.axes[a] + along
        place = reshape(place, place.shape + (1,) * len(self.distribution.event_shape))

        def value_at(k: Expr) -> Expr:
            point = entry(points, k // turns) if len(points) > 1 else points[0]
            return (
                where(place == k % turns, point, self.value)
                if in_turn
                else PIN.make(broadcast(point, self.value.shape), k)
            )

        roots = [self.influence.terms[k] for k in terms]
        checks = [check for check in plan.checks.violations if plan.ancestry(check) & plan.ancestry.bits[node.name]]
        counterfactuals = plan.ancestry.counterfactuals([*roots, *checks], node)
        count = len(points) * turns
        check_limit(node, count, counterfactuals.work, limits.BRANCHES_WORK)

        def summarise(results: list[Expr]) -> list[Expr]:
            self._refuse_state(counterfactuals, results)
            parts = [
                aligned(new - old, {0: 0} | {a + 1: b + 1 for a, b in links.items()}, ndim + 1)
                for new, old, links in zip(results, roots, terms.values())
            ]
            return [sum(parts[1:], parts[0]), *results[len(roots) :]]

        changes, *failures = counterfactuals.each(count, value_at, summarise)
        self.failures += [e.any() for e in failures]
        self._loss.overruns += [(old, new.any()) for old, new in zip(checks, failures) if old in plan.checks.overruns]
        self._loss.work += min(count * counterfactuals.work, max(counterfactuals.work, CHUNK_WORK)) + changes.size
        rest = [a for a in range(ndim) if a not in in_turn]
        changes = reshape(changes, (len(points), *sizes, *(changes.shape[a + 1] for a in rest)))
        return transpose(changes, [0, *(1 + np.argsort([*in_turn, *rest])).tolist()])

    def _refuse_state(self, counterfactuals: Counterfactuals, results: Sequence[Expr]) -> None:
        for e in counterfactuals.copies_in(results)[1]:
            if e.op is BLACKBOX and e.attr[0].state:
                raise BiasError(
                    f"The estimator of the {self.declared} evaluates the costs again, but a black box with `state=` "
                    'cannot be rewound. Use estimator="score", or keep the state in the graph.',
                    e.site,
                )

    def _continuous_terms(self) -> dict[int, dict[int, int]]:
        flow = Flow([self.influence.terms[k] for k in self._terms])
        range_of = find_ranges(flow).__getitem__

        def along(e: Expr, i: int) -> bool:
            return e.op is not exclude or i == 1

        moved = flow.downstream([self.value], along)

        def breaks(e: Expr) -> bool:
            inputs = [i for i, source in flow.edges[e] if source in moved and along(e, i)]
            if not inputs or e.op is STOCHASTIC:
                return bool(inputs) and e.attr in self._loss.plan.ancestry.bits
            poles = [x for x in e.op.poles(e, range_of) if not range_of(x).excludes_zero]
            rough = not moved.isdisjoint([*e.op.jumps(e, range_of), *poles])
            return rough or not all(differentiable(e, i) for i in inputs)

        continuous = moved - flow.downstream(filter(breaks, moved), along)
        return {k: links for k, links in self._terms.items() if self.influence.terms[k] in continuous}
