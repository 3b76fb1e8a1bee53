"""Sums a Markov chain out of the cost terms, by the forward algorithm.

A node in a loop is a chain if all that it passes to the next step is a fixed function of its own value. A step
then depends on the past through the previous outcome alone, and K² pairs of outcomes cover every history.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.influence import Influence, on_term_axes
from scg.compiler.estimation.counterfactuals import Counterfactuals, entry, work
from scg.compiler.transforms.batch import changed_loops
from scg.estimators.enumeration import outcome_count
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr, constant, rewrite, topological_order
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import outcome_mul, where
from scg.ir.ops.loops import AT_STEP, LAST, LOOP, Loop, LoopId, carry, carry_parts, make_loop, stack, step_number
from scg.ir.ops.markers import PIN, placeholder
from scg.ir.ops.shapes import broadcast, move_axis, pad_batched


class Weighted(NamedTuple):
    """A term's mean is the sum of probabilities × costs over some leading axes."""

    probabilities: Expr
    costs: Expr
    axes: int


class Chain:
    """A node in a loop whose draws form a Markov chain."""

    def __init__(self, node: Stochastic, counterfactuals: Counterfactuals) -> None:
        self.node, self.loop, self.is_leaf = node, node.scope[0].loop, counterfactuals.is_leaf
        self.carries, self.step = counterfactuals.carries, Loop.of(self.loop).step
        self.work = work(
            counterfactuals.flow.downstream(self.carries, lambda e, i: e is not node.expr) & counterfactuals.affected
        )
        self.work += self.loop.attr.length * node.log_prob.size * (outcome_count(node.distribution) or 0)

    @classmethod
    def found(cls, node: Stochastic, counterfactuals: Counterfactuals) -> "Chain | None":
        """Return the chain, or None if the node is not one."""
        if len(node.scope) != 1 or node.scope[0].active is not None or not counterfactuals.carries:
            return None
        loop = node.scope[0].loop
        if not loop.attr.length or counterfactuals.flow.loops.get(loop.attr) is not loop:
            return None
        if changed_loops(counterfactuals.flow, counterfactuals.carries) != {loop.attr}:
            return None
        updates = [carry_parts(loop, e.attr.position)[2] for e in counterfactuals.carries]
        parts = topological_order(updates, lambda e: e.args if e.loops and e is not node.expr else ())
        fixed = all(e is node.expr or not e.loops or (e.args and e.op is not LOOP) for e in parts)
        return cls(node, counterfactuals) if fixed else None

    def sums(self, terms: Sequence[Expr], values: Expr, probabilities: Expr) -> dict[Expr, Weighted]:
        """For the terms in which each element sees one element's pair of outcomes, or its last outcome."""
        node = self.node
        *pair, last = (placeholder(node.expr.shape, node.expr.dtype, node.expr.context) for _ in range(3))
        previous, current = (PIN.make(x, self.step) for x in pair)
        transitions, *cut = self._cut(
            [stack(self.loop, move_axis(probabilities, 0, -1)), *terms], previous, current, last
        )

        flow = Flow([transitions, *cut], self.is_leaf)
        reach = flow.downstream([previous, current, last])
        influence = Influence([transitions, *cut], flow, reach)
        links = {x: influence.plate_axes(node, x) for x in (previous, current, last)}
        depends = {x: flow.downstream([x]) for x in links}
        if transitions in depends[previous] and links[previous][0] != {a: a for a in node.axes}:
            return {}

        def over(e: Expr, source: Expr) -> Expr:
            return Counterfactuals([e], source, self.is_leaf).each(len(values), lambda k: entry(values, k))[0]

        pairs, final = self._forward(over(transitions, previous), len(values))
        found = {}
        for k, (term, e) in enumerate(zip(terms, cut), 1):
            used = [x for x in links if e in depends[x]]
            own, expected = links[used[0]][k], node.axes.keys() - ({0} if used[0] is last else set())
            if own.keys() != expected or any(links[x][k] != own or x is last for x in used[1:]):
                continue
            if used[0] is last:
                found[term] = Weighted(on_term_axes(final[:, None], own, e.ndim, 1), over(e, last), 1)
            else:
                costs = over(over(e, current), previous)
                weights = pairs.sum(tuple(a for a in range(2) if costs.shape[a] == 1), keepdims=True)
                found[term] = Weighted(on_term_axes(weights, own, e.ndim, 2), costs, 2)
        return found

    def _cut(self, roots: Sequence[Expr], previous: Expr, current: Expr, last: Expr) -> list[Expr]:
        """Return the roots with the carries written in terms of outcomes, so that no step depends on another's draw."""
        replaced = {self.loop: self.loop, self.node.expr: current}
        for variable in self.carries:
            _, init, update = carry_parts(self.loop, variable.attr.position)
            outside = {e: e for e in topological_order([update], lambda e: e.args if e.loops else ()) if not e.loops}
            before, final = (rewrite([update], None, outside | {self.node.expr: x})[0] for x in (previous, last))
            replaced |= {variable: where(self.step == 0, init, before), LAST.make(self.loop, variable): final}
        return rewrite(roots, None, {e: e for e in Flow(roots, self.is_leaf).leaves} | replaced)

    def _forward(self, transitions: Expr, count: int) -> tuple[Expr, Expr]:
        """Return the probability of each pair, as (previous, current, step, ...), and of each last outcome.

        `transitions` is (previous, step, ..., current). The first step ignores the outcome before it.
        """
        context, elements = self.loop.context, self.node.log_prob.shape
        transitions = broadcast(move_axis(transitions, -1, 1), (count, count, *transitions.shape[1:-1]))
        loop_id = LoopId(self.loop.attr.length)
        step, before = step_number(loop_id, context), carry(loop_id, 0, (count, *elements), transitions.dtype, context)
        start = broadcast(pad_batched(constant(np.arange(count) == 0, transitions.dtype), len(elements)), before.shape)
        after = outcome_mul(before[:, None], AT_STEP.make(move_axis(transitions, 2, 0), step)).sum(0)
        loop = make_loop(step, [(before, start, after)])
        return outcome_mul(move_axis(stack(loop, before), 0, 1)[:, None], transitions), LAST.make(loop, before)
