"""Batching, as by `vmap`: gives expressions a leading axis of samples, or of the values of one expression.

Samples are batched before differentiating, so that a weight's gradient is one matrix product.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np

from scg.compiler.transforms.sampling import Sampling
from scg.ir.expr import Expr, rewrite
from scg.ir.flow import Flow, IsLeaf
from scg.ir.ops.linalg import SOLVE
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import AT_STEP, CARRY, LOOP, STEP, Loop, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.reductions import MATMUL
from scg.ir.ops.samples import PerSample
from scg.ir.ops.shapes import broadcast, full

_PerSampleRule = Callable[[Expr, list[Expr], list[bool]], Expr]


def _batching_rule(
    batched: Collection[Expr],
    copied: Iterable[LoopId],
    count: int,
    per_sample: _PerSampleRule,
    any_continues: Callable[[Expr], Expr] = np.any,
) -> Callable[[Expr, list[Expr]], Expr]:
    """Return the rewrite rule that gives the `batched` expressions a leading axis of size `count`.

    The `copied` loops get new ids, as one id must stand for one loop. `per_sample` batches the `PerSample` operations,
    and `any_continues` reduces a batched continue condition to one flag.
    """
    loop_ids = {loop_id: dataclasses.replace(loop_id) for loop_id in copied}

    def rule(e: Expr, args: list[Expr]) -> Expr:
        if e.op is STEP and e.attr.loop_id in loop_ids:
            return step_number(loop_ids[e.attr.loop_id], e.context)
        if e.op is CARRY and e.attr.loop_id in loop_ids:
            shape = (count, *e.shape) if e in batched else e.shape
            return carry(loop_ids[e.attr.loop_id], e.attr.position, shape, e.dtype, e.context)
        if e.op is LOOP and e.attr in loop_ids:
            step, steps, proceed, *rest = args
            triples = [[broadcast(x, rest[k].shape) for x in rest[k : k + 3]] for k in range(0, len(rest), 3)]
            return make_loop(step, triples, steps, any_continues(proceed) if Loop.of(e).proceed in batched else proceed)
        flags = [arg in batched for arg in e.args]
        if isinstance(e.op, PerSample):
            return per_sample(e, args, flags)
        return e.op.batch(e, args, flags) if e in batched else e.with_args(args)

    return rule


class Batcher:
    """Batches the roots over the samples of a tile, with noise from the given sampling scheme."""

    def __init__(self, roots: Sequence[Expr], sampling: Sampling, watched: Expr | None = None) -> None:
        """A loop goes on while any sample from `watched[0]` to before `watched[1]` does; by default, any at all."""
        self.roots, self.flow, self.sampling, self.watched = roots, Flow(roots), sampling, watched
        self.batched = self.flow.per_sample()

    def tile(self, first: Expr, count: int) -> list[Expr]:
        """Return the roots for `count` samples, from number `first`. A root that they all share gains no axis."""
        results = dict(zip(self.roots, self._rewritten(self.roots, first, count, shared=False)))
        # Such a root may come from a loop that also has random carries. Without them, it is the same in all tiles.
        stuck = [root for root, e in results.items() if e.loops and root not in self.batched]
        results.update(zip(stuck, self._rewritten(stuck, first, count, shared=True)))
        return [results[root] for root in self.roots]

    def _rewritten(self, roots: Sequence[Expr], first: Expr, count: int, shared: bool) -> list[Expr]:
        """Batch the roots. With `shared`, loops drop whatever differs between samples, which these do not need."""

        def any_continues(proceed: Expr) -> Expr:
            if self.watched is not None:
                numbers = first + positions(count, -1)
                proceed = proceed & (self.watched[0] <= numbers) & (numbers < self.watched[1])
            return proceed.any()

        per_sample = partial(self.sampling.for_samples, first=first, count=count)
        batch = _batching_rule(self.batched, self.flow.loops, count, per_sample, any_continues)

        def rule(e: Expr, args: list[Expr]) -> Expr:
            if e.op in (MATMUL, SOLVE):  # always refolded, so that a matrix's gradient is one product and not many
                return e.op.batch(e, args, ())
            if e.op is LOOP and shared:
                variables = set(Loop.of(e).carries)
                unused = (old in self.batched and old not in variables for old in e.args)
                args = [full(x.shape, 1, x.dtype) if drop else x for x, drop in zip(args, unused)]
            return batch(e, args)

        return rewrite(roots, rule)


def for_each_value(roots: Sequence[Expr], source: Expr, values: Expr, is_leaf: IsLeaf) -> list[Expr]:
    """Return the roots as `source` takes each of the `values` in turn, on a leading axis, with the same noise.

    That axis has size 1 for a root that the source does not reach.
    """
    flow, count = Flow(roots, is_leaf), values.shape[0]
    batched = flow.downstream([source])

    def in_turn(e: Expr, args: list[Expr], flags: list[bool]) -> Expr:
        """Batch a black box by a loop that calls it for one value after another."""
        if not any(flags):
            return e.with_args(args)
        step = step_number(LoopId(count), e.context)
        return stack(make_loop(step), e.with_args([AT_STEP.make(x, step) if f else x for x, f in zip(args, flags)]))

    rule = _batching_rule(batched, changed_loops(flow, [source]), count, in_turn)
    results = rewrite(roots, rule, {e: e for e in flow.leaves} | {source: values})
    return [new if root in batched else new[None] for root, new in zip(roots, results)]


def changed_loops(flow: Flow, sources: Collection[Expr]) -> set[LoopId]:
    """Return the ids of the loops that replacing the sources would change, directly or through another such loop."""
    loop_ids: set[LoopId] = set()
    while flow.loops:
        changed = set(sources)
        for e in flow.order:
            if e not in flow.leaves and (not changed.isdisjoint(e.args) or not loop_ids.isdisjoint(e.loops)):
                changed.add(e)
        found = {loop_id for loop_id, loop in flow.loops.items() if loop in changed}
        if found == loop_ids:
            break
        loop_ids = found
    return loop_ids
