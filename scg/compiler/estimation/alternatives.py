"""Coupled alternatives: what each step's other outcomes would change, estimated in time linear in the steps.

A *candidate* is one element of a node, at one step, moved to one point. A few *lanes* run beside the sampled path on
the same noise, and each follows one candidate. A lane keeps the total importance of the candidates that it was
offered, and restarts from a new one in proportion to that one's share (reservoir sampling). A path that has met the
sampled one changes no later cost, so its lane then forgets its total. These are the stochastic triples of Arya et al.
(2022). But a cost's change is credited to the candidate that was followed, over its chance of being followed, so one
reverse pass serves all parameters.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from scg.compiler.analysis.influence import Influence, aligned, on_term_axes
from scg.compiler.estimation.counterfactuals import Counterfactuals
from scg.compiler.transforms.batch import for_each_value
from scg.distributions.count_couplings import COUPLINGS
from scg.graph.declarations import Scope, Stochastic, at_steps, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, FLOAT64, INT, Expr, argument, constant, rewrite, topological_order
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import absorbing_mul, cast, where
from scg.ir.ops.lookup import SCATTER, gather, positions
from scg.ir.ops.loops import LAST, LOOP, STACK, Loop, LoopResult, carry, make_loop, stack
from scg.ir.ops.markers import VIOLATION, detach
from scg.ir.ops.noise import Noise
from scg.ir.ops.reductions import SUM, cumsum
from scg.ir.ops.shapes import broadcast, concatenate, full, move_axis, pad_batched, reshape, transpose

LANES = 4
MOST_EXACT = 32  # candidates, up to which it is cheap to try them all
_EVEN_SHARE = 0.1  # of the mean importance, which each candidate gets besides its own
_ROUNDING = 2.0**-50  # relative. It is less than one event in the largest count.

PlateAxes = dict[int, dict[int, int]]  # for each term by number, `Influence.plate_axes`


def lane_count(node: Stochastic, points: int, in_turn: Collection[int], counterfactuals: Counterfactuals) -> int:
    """Return how many lanes to run, or 0 to try each candidate from the start. The axes `in_turn` are no plates."""
    steps = math.prod(frame.loop.attr.planned_length for a, frame in enumerate(node.scope) if a in in_turn)
    candidates = points * steps * math.prod(node.axes[a] for a in in_turn if a >= len(node.scope))
    if candidates > MOST_EXACT:
        return LANES if steps > LANES else 0
    # A lane for each candidate gives the exact sum too, and only a lane keeps large counts close to the sampled ones.
    has_counts = any(e.op in COUPLINGS and e.loops for e in counterfactuals.affected)
    return candidates if has_counts and node.scope and 0 in in_turn else 0


class Alternatives:
    """The lanes for one node and some cost terms. They run beside the node's outermost loop.

    Each *cell*, which is an element along the plate axes, has lanes of its own. The roots of `counterfactuals` are the
    terms, and then the flags of the requirements.
    """

    def __init__(
        self,
        graph: FrozenGraph,
        node: Stochastic,
        counterfactuals: Counterfactuals,
        influence: Influence,
        terms: PlateAxes,
        in_turn: Collection[int],
        lanes: int,
    ) -> None:
        self.graph, self.node, self.counterfactuals, self.terms = graph, node, counterfactuals, terms
        self.loop, self.flow = node.scope[0].loop, counterfactuals.flow
        self.carries = [e for e in counterfactuals.carries if e.attr.loop_id is self.loop.attr]
        self.results = [e for e in self.flow.order if self._is_result(e)]
        self.costs, self.flags = counterfactuals.roots[: len(terms)], counterfactuals.roots[len(terms) :]
        self.step_axes = [self._step_axis(influence, k) for k in terms]
        self.of_whole_paths = [cost for cost, axis in zip(self.costs, self.step_axes) if axis is None]
        self.lanes, self.lane = lanes, argument(graph.context, object(), (), INT)
        self._sampled: dict[Expr, Expr] = {}  # the placeholder for each array of the sampled path

        # An axis is a plate only if the lanes can restart along it cell by cell.
        steps, shape = len(node.scope), node.stacked_shape
        restarted = [*self.carries, *(e.args[1] for e in self._histories([*self.of_whole_paths, *self._later_flags]))]
        stacks = [stack(self.loop, e) for e in restarted]
        links = Influence(stacks, Flow(stacks, counterfactuals.is_leaf)).plate_axes(node, node.expr)
        self.links = {e: links[k] for k, e in enumerate(restarted)}
        together = {a for a in node.axes if a >= steps and all(a in own for own in terms.values())}
        self.plates = sorted(a for a in together if all(a in own for own in links.values()))
        self.in_turn = sorted({*range(1, steps), *in_turn, *together} - {0, *self.plates})  # within a step
        self.turns = math.prod(shape[a] for a in self.in_turn)
        self.cells = tuple(size if a in self.plates else 1 for a, size in enumerate(shape))[steps:]

    def changes(self, points: Expr, importance: Expr) -> tuple[Expr, list[Expr]]:
        """Return an unbiased estimate of each candidate's change in the terms, and each flag in all lanes."""
        node, table = self.node, self._table(points, importance)
        (total, followed, totals, follows), costs, flags = self._run(points, table)
        weighted, owners = [], []
        for weight, owner, is_by_step in ((totals, follows, True), (total, followed, False)):
            parts = [
                self._by_cell(new - old, links, axis)
                for new, old, links, axis in zip(costs, self.costs, self.terms.values(), self.step_axes)
                if (axis is not None) == is_by_step
            ]
            if parts:
                change = cast(sum(parts[1:], parts[0]), FLOAT64)
                change = absorbing_mul(weight if is_by_step else weight[:, None], change)
                weighted.append(change.reshape(-1, *self.cells))
                owners.append(owner.reshape(-1, *self.cells))
        by_owner = (-1 - len(self.cells), (len(table) * table.shape[1], *self.cells))
        sums = reshape(SCATTER.make(concatenate(weighted, 0), concatenate(owners, 0), attr=by_owner), table.shape)
        changes = cast(where(table > 0, sums / table, 0.0), node.log_prob.dtype)
        shape, order = (len(points), *node.stacked_shape), self._order
        kept = [0, 1, *(a + 1 for a in (*self.in_turn, *self.plates))]
        changes = reshape(changes, tuple(shape[a] if a in kept else 1 for a in order))
        return transpose(changes, np.argsort(order).tolist()), flags

    # --- how the costs read the loop

    def _is_result(self, e: Expr) -> bool:
        return isinstance(e.op, LoopResult) and e.args[0] is self.loop and e not in self.flow.leaves

    def _results_in(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return the loop's results that the roots read and that a lane changes."""
        read = self.flow.upstream(roots, lambda e, i: not self._is_result(e))
        return [e for e in self.results if e in read and e in self.counterfactuals.affected]

    def _histories(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return those results that hold more than the last carry."""
        return [e for e in self._results_in(roots) if e.op is not LAST]

    def _step_axis(self, influence: Influence, k: int) -> int | None:
        """Return the axis along which each entry of term k reads its own step alone, if there is one."""
        term, axes = influence.terms[k], set[int | None]()
        parts = topological_order([term], lambda e: () if e in self.flow.leaves or self._is_result(e) else e.args)
        if any(e.op is LOOP for e in parts):  # A later loop runs once in a lane, and so on a whole path.
            return None
        for result in self._results_in([term]):
            for region in (region for region, bits in influence.reach[result].items() if bits >> k & 1):
                own = (x.term_axis for x in region if result.op is STACK and (x.axis, x.later, x.shift) == (0, 0, 0))
                axes.add(next((axis for axis in own if term.shape[axis] == len(result)), None))
        return axes.pop() if len(axes) == 1 else None

    def _is_within(self, flag: Expr) -> bool:
        """Return whether a flag gathers something from each step of the loop."""

        def gathers(e: Expr, i: int) -> bool:
            return e is flag or not (e.op is VIOLATION or isinstance(e.op, LoopResult))

        return any(map(self._is_result, self.flow.upstream([flag], gathers)))

    @cached_property
    def _later_flags(self) -> list[Expr]:
        """Those that judge a whole path: what follows the loop, and whether it ran out of room."""
        return [flag for flag in self.flags if flag.op is VIOLATION or not self._is_within(flag)]

    # --- the candidates, as (step, candidate within the step, *cells)

    @property
    def _order(self) -> list[int]:
        """That of the table, for an array that has the points' axis before the node's."""
        others = (a for a in range(1, self.node.stacked_ndim) if a not in self.in_turn)
        return [1, 0, *(a + 1 for a in (*self.in_turn, *others))]

    def _table(self, points: Expr, importance: Expr) -> Expr:
        """Return each candidate's importance. It is 0 only if the candidate is the draw, or its step is not taken."""
        node, shape = self.node, (len(points), *self.node.log_prob.shape)
        differs = points != node.expr
        differs = differs.any(-1) if node.distribution.event_shape else differs
        sizes = broadcast(where(differs, np.abs(cast(detach(importance), FLOAT64)) + 1e-100, 0.0), shape)
        sizes = move_axis(stack_steps(sizes, node.scope), len(node.scope), 0)
        jointly = [a + 1 for a in node.axes if a and a not in (*self.in_turn, *self.plates)]
        table = transpose(SUM.over(sizes, jointly), self._order).reshape(self.loop.attr.length, -1, *self.cells)
        # An importance is only a guess. Without a floor, a poor one would leave a mean that no sample shows.
        mean = SUM.over(table, [0, 1]) / SUM.over(cast(table > 0, FLOAT64), [0, 1])
        return where(table > 0, table + _EVEN_SHARE * mean, 0.0)

    def _by_cell(self, change: Expr, links: Mapping[int, int], step_axis: int | None) -> Expr:
        """Return a term's change as (lane, step or 1, *cells)."""
        axes = {0: 0} | {a - len(self.node.scope) + 2: links[a] + 1 for a in self.plates}
        return aligned(change, axes | ({} if step_axis is None else {1: step_axis + 1}), len(self.cells) + 2)

    def _cell_axes(self, e: Expr) -> dict[int, int]:
        """Map each plate axis of the cells to that of an array of one step."""
        return {a - len(self.node.scope): self.links[e][a] - 1 for a in self.plates}

    # --- one lane

    def _run(self, points: Expr, table: Expr) -> tuple[list[Expr], list[Expr], list[Expr]]:
        """Return, for all lanes: the total and the candidate, at the end and at each step; the terms; the flags."""
        twin, own, by_step = self._twin(points, table)
        ends = [LAST.make(twin, variable) for variable in own]
        books = [*ends, *(stack(twin, Loop.of(twin).updates[variable.attr.position]) for variable in own)]
        start = ends[1] // table.shape[1]
        histories = self._histories([*self.of_whole_paths, *self._later_flags])
        whole = by_step | {e: self._spliced(e, stack(twin, by_step[e].args[1]), start) for e in histories}

        def read(roots: Sequence[Expr], results: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
            return dict(zip(roots, rewrite(roots, replaced={**self._leaves, **results})))

        at_ends = read([*self.of_whole_paths, *self._later_flags], whole)
        at_each = read([e for e in self.costs if e not in at_ends] + list(filter(self._is_within, self.flags)), by_step)
        either = at_ends | at_each
        costs = [either[e] for e in self.costs]
        flags = [at_each[e] | at_ends[e] if e in at_each and e in at_ends else either[e] for e in self.flags]
        # Until now the twin has the id of the sampled loop. Batching gives it its own, so it can then read that loop.
        results = for_each_value(
            [*books, *costs, *flags], self.lane, positions(self.lanes, -1), self.counterfactuals.is_leaf
        )
        results = rewrite(results, replaced=self._leaves | {stand_in: e for e, stand_in in self._sampled.items()})
        return results[:4], results[4 : 4 + len(costs)], results[4 + len(costs) :]

    @cached_property
    def _leaves(self) -> dict[Expr, Expr]:
        return {e: e for e in self.flow.leaves}

    def _stand_in(self, e: Expr) -> Expr:
        return self._sampled.setdefault(e, argument(self.graph.context, object(), e.shape, e.dtype))

    def _as_sampled(self, e: Expr, scope: Scope) -> Expr:
        """Return, within a lane, the value that e has on the sampled path. It is 0 once that has stopped."""
        return at_steps(self._stand_in(stack_steps(e, scope)), scope)

    def _twin(self, points: Expr, table: Expr) -> tuple[Expr, list[Expr], dict[Expr, Expr]]:
        """Return a lane's loop, its carries for the total and the candidate, and its versions of the loop's results."""
        node, old, outermost = self.node, Loop.of(self.loop), self.node.scope[:1]
        total, followed = (
            carry(self.loop.attr, len(old.carries) + k, self.cells, dtype, self.graph.context)
            for k, dtype in enumerate((FLOAT64, INT))
        )
        is_taken = constant(True, BOOL) if outermost[0].active is None else self._as_sampled(old.proceed, outermost)
        sampled = {x: self._as_sampled(x, outermost) for x in self.carries}
        # A cost of the whole history may still differ once the carries have met.
        kept = total if self._histories(self.of_whole_paths) else where(is_taken & self._has_met(sampled), 0.0, total)
        new_total, picked = self._pick(at_steps(self._stand_in(table), outermost), kept)
        starts = picked < table.shape[1]
        point = points if not points.loops else self._as_sampled(points, node.scope)

        def rule(e: Expr, args: list[Expr]) -> Expr:
            if e.op in COUPLINGS and e in self.counterfactuals.affected and e.loops <= self.graph.scopes.keys():
                scope = self.graph.scope_of(e)
                return COUPLINGS[e.op].make(*args, *(self._as_sampled(x, scope) for x in (*e.args[:-1], e)))
            return self._moved(e.with_args(args), point, picked, starts) if e is node.expr else e.with_args(args)

        restarted = {
            x: where(on_term_axes(starts, self._cell_axes(x), x.ndim, 0), value, x) for x, value in sampled.items()
        }
        others = [e for e in self.results if e.op is not LAST]
        roots = [old.proceed, *old.updates, *(e.args[1] for e in others)]
        proceed, *body = rewrite(roots, rule, self._leaves | restarted)
        triples = [
            *zip(old.carries, old.inits, body),
            (total, full(self.cells, 0, FLOAT64), new_total),
            (followed, full(self.cells, 0, INT), where(starts, old.step * table.shape[1] + picked, followed)),
        ]
        twin = make_loop(old.step, triples, old.count_, None if outermost[0].active is None else proceed | is_taken)
        values = dict(zip(others, body[len(old.carries) :]))
        return twin, [total, followed], {e: e.with_args([twin, values.get(e, e.args[1])]) for e in self.results}

    def _has_met(self, sampled: Mapping[Expr, Expr]) -> Expr:
        """Return in which cells the lane's carries are those of the sampled path."""
        has_met = full(self.cells, True, BOOL)
        for x, value in sampled.items():
            # The two may have come by one formula, which a back end need not round alike in two loops.
            is_same = np.abs(x - value) < _ROUNDING * np.abs(value) if x.dtype == FLOAT64 else False
            has_met &= aligned(cast(~((x == value) | is_same), INT), self._cell_axes(x), len(self.cells)) == 0
        return has_met

    def _pick(self, importances: Expr, total: Expr) -> tuple[Expr, Expr]:
        """Offer the lane its share of a step's candidates. Return its new total, and its pick or else their count."""
        count, frame = len(importances), self.node.scope[0]
        # The lanes take turns at each of a step's candidates, unless there is a lane for each of all.
        stride = count if self.lanes >= self.loop.attr.planned_length * count else 1
        numbers = Loop.of(self.loop).step * stride + positions(count, -importances.ndim)
        offered = where(numbers % self.lanes == self.lane, importances, 0.0)
        running = cumsum(offered, 0) if count > 1 else offered
        total = total + running[-1]
        u = Noise((self.node.name, "alternatives"), frame.key).uniform(self.cells, FLOAT64)
        if count > 1:  # Several lanes may restart in one step, and should seldom do so together.
            u += cast(self.lane, FLOAT64) / self.lanes
            u = where(u < 1, u, u - 1)
        return total, (running <= u * total).sum(0)

    def _moved(self, draw: Expr, points: Expr, picked: Expr, starts: Expr) -> Expr:
        """Return the lane's draw, in which the picked candidate of each cell has moved."""
        node, events, place = self.node, (1,) * len(self.node.distribution.event_shape), constant(0, INT)
        for a in self.in_turn:
            size = node.stacked_shape[a]
            along = Loop.of(node.scope[a].loop).step if a < len(node.scope) else positions(size, a - node.stacked_ndim)
            place = place * size + along
        which = picked // self.turns if len(points) > 1 else constant(0, INT)
        is_moved = starts & (place == picked - which * self.turns)
        if len(points) > 1:
            points = gather(pad_batched(points, draw.ndim), reshape(which, (1, *self.cells, *events)), 0)
        return where(reshape(is_moved, is_moved.shape + events), points[0], draw)

    def _spliced(self, result: Expr, in_lane: Expr, start: Expr) -> Expr:
        """Return a result for the path that a lane follows at the end, which is the sampled one before its start."""
        value = result.args[1]
        has_started = positions(len(in_lane), -in_lane.ndim) >= on_term_axes(
            start, self._cell_axes(value), value.ndim, 0
        )
        steps = where(has_started, in_lane, self._stand_in(stack(self.loop, value)))
        return steps if result.op is STACK else cast(steps.sum(0), result.dtype)
