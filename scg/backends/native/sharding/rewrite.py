"""Rewrites a region by a sharding plan: each phase becomes a parallel loop over the shards."""

import dataclasses
import math

import numpy as np

from scg.backends.base import Item, results_of
from scg.backends.native.sharding.axes import Sharded
from scg.backends.native.sharding.planner import ShardingPlan
from scg.backends.native.sharding.propagation import Placement, ShardedOp
from scg.ir.expr import BOOL, INT, Expr, Shape, constant, derived_from, deriving_from, topological_order
from scg.ir.ops.elementwise import CAST, cast, where
from scg.ir.ops.lookup import SCATTER
from scg.ir.ops.loops import AT_STEP, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import SUM
from scg.ir.ops.shapes import concatenate, move_axis, reshape, resized, take_range, with_size
from scg.ir.ops.windows import WINDOWS
from scg.ir.regions import LoopRun


def apply_plan(plan: ShardingPlan) -> dict[Expr, Expr]:
    """Return the sharded expression to put in the place of each of the region's roots."""
    builder = _Builder(plan)
    with derived_from(None):
        for item in plan.region.items:
            builder.add(item)
        return {e: builder.whole(e) for e in plan.roots}


class _Phase:
    """One parallel loop over the shards.

    All shards have one size, as a second would double the code to compile. So the last may overlap the one before, and
    sums mask the repeated rows.
    """

    def __init__(self, plan: ShardingPlan) -> None:
        self.size, self.rows, self.count = plan.size, plan.rows, math.ceil(plan.size / plan.rows)
        self.step = step_number(LoopId(self.count, parallel=True), plan.context)
        self.loop, self.overlap = make_loop(self.step), self.count * self.rows - self.size
        self.start = np.minimum(self.step * self.rows, self.size - self.rows) if self.overlap else self.step * self.rows

    def shape(self, e: Expr, placement: Placement) -> Shape:
        """Return the shape of what one shard holds of e."""
        if not isinstance(placement, Sharded):
            return e.shape
        return with_size(e.shape, placement.axis - e.ndim, e.shape[placement.axis] // self.size * self.rows)

    def shard_of(self, x: Expr, placement: Placement) -> Expr:
        """Return what the current shard holds of the whole value x. As a partial sum, shard 0 holds all of it."""
        if not isinstance(placement, Sharded):
            return x if placement is None else where(self.step == 0, x, constant(0, x.dtype))
        unmerged, axis = _unmerged(x, placement, self.size)
        windows = move_axis(WINDOWS.make(unmerged, attr=(axis - unmerged.ndim, self.rows)), axis, 0)
        return reshape(move_axis(AT_STEP.make(windows, self.start), -1, axis), self.shape(x, placement))

    def gathered(self, part: Expr, placement: Placement, shape: Shape) -> Expr:
        """Return the whole value, of this shape, from the part that each shard holds."""
        if not isinstance(placement, Sharded):
            shards = stack(self.loop, part)
            return reshape(take_range(shards, 0, range(1)) if placement is None else placement.over(shards, [0]), shape)
        unmerged, axis = _unmerged(part, placement, self.rows)
        shards = move_axis(stack(self.loop, unmerged), 0, axis)
        if self.overlap:
            first, last = (take_range(shards, axis, x) for x in (range(self.count - 1), range(self.count)[-1:]))
            pieces = first, take_range(last, axis + 1, range(self.overlap, self.rows))
            shards = concatenate([x.reshape(with_size(unmerged.shape, axis - unmerged.ndim, -1)) for x in pieces], axis)
        return reshape(shards, shape)

    def operation(self, e: Expr, sharded_op: ShardedOp, args: list[Expr]) -> Expr:
        """Return e as one shard computes it, from that shard's parts of the arguments."""
        placement = sharded_op.placements[e]
        if placement is SUM and self.overlap:
            args = [
                self._mask_overlap(x, need) if isinstance(need, Sharded) else x
                for x, need in zip(args, sharded_op.needs[e])
            ]
        if not isinstance(placement, Sharded):
            return e.with_args(args)
        shape = self.shape(e, placement)
        if e.op is NOISE:
            return NOISE.make(
                args[0], args[1] + self.start * placement.stride(e.shape), attr=e.attr._replace(shape=shape)
            )
        if e.op is SCATTER:
            return SCATTER.make(*args, attr=e.attr._replace(shape=shape))
        return resized(e, args, {placement.axis: shape[placement.axis]})

    def _mask_overlap(self, x: Expr, sharded: Sharded) -> Expr:
        """Return x with zeros in the rows that belong to the shard before."""
        if x.op is CAST:  # A kernel is quicker to sum what it widens last.
            return cast(self._mask_overlap(x.args[0], sharded), x.dtype)
        rows = np.arange(x.shape[sharded.axis]) // sharded.inner % self.rows
        numbers = constant(rows.reshape(-1, *[1] * (x.ndim - 1 - sharded.axis)), INT)
        is_own = numbers >= self.step * self.rows - self.start
        return is_own & x if x.dtype == BOOL else where(is_own, x, constant(0, x.dtype))


def _unmerged(x: Expr, sharded: Sharded, size: int) -> tuple[Expr, int]:
    """Return x reshaped so that the sharded axis, of this size, is an axis of its own; and which axis that is."""
    outer = x.shape[sharded.axis] // (size * sharded.inner)
    before = x.shape[: sharded.axis] + (outer,) * (outer > 1)
    return reshape(x, (*before, size, *(sharded.inner,) * (sharded.inner > 1), *x.shape[sharded.axis + 1 :])), len(
        before
    )


class _Builder:
    """Rebuilds a region's items in order, each whole or within its phase's loop."""

    def __init__(self, plan: ShardingPlan) -> None:
        self.sharded_ops = plan.sharded_ops
        phases = {number: _Phase(plan) for number in set(plan.phases.values())}
        self.phases = {sharded_op: phases[number] for sharded_op, number in plan.phases.items()}
        self.wholes: dict[Expr, Expr] = {e: e for e in plan.region.captures}
        self.parts: dict[Expr, Expr] = {}  # one shard's part of each sharded result, within its own phase

    def add(self, item: Item) -> None:
        sharded_op = self.sharded_ops.get(results_of(item)[0])
        if sharded_op is None or not sharded_op.is_view:
            made: dict[Expr, Expr] = {}
            self._rebuild(item, sharded_op, made)
            (self.parts if sharded_op else self.wholes).update((e, made[e]) for e in results_of(item))

    def whole(self, e: Expr) -> Expr:
        """Return the rebuilt value of e outside any phase, gathered from the shards if need be."""

        def is_view(x: Expr) -> bool:
            return x not in self.wholes and self.sharded_ops[x].is_view

        for x in topological_order([e], lambda x: x.args if is_view(x) else ()) if e not in self.wholes else ():
            if is_view(x):
                self.wholes[x] = x.with_args([self.wholes[arg] for arg in x.args])
            elif x not in self.wholes:
                sharded_op = self.sharded_ops[x]
                self.wholes[x] = self.phases[sharded_op].gathered(self.parts[x], sharded_op.placements[x], x.shape)
        return self.wholes[e]

    def _part(self, e: Expr, placement: Placement, here: _Phase) -> Expr:
        """Return the current shard's part of e, in this placement, for use within the phase `here`."""
        views = []
        while (sharded_op := self.sharded_ops.get(e)) and sharded_op.is_view and sharded_op.placements[e] == placement:
            views.append((e, sharded_op))
            e, placement = sharded_op.reads[0]
        if sharded_op is None or sharded_op.placements[e] != placement:
            part = here.shard_of(self.whole(e), placement)
        elif self.phases[sharded_op] is here:
            part = self.parts[e]
        else:
            part = AT_STEP.make(stack(self.phases[sharded_op].loop, self.parts[e]), here.step)
        for view, sharded_op in reversed(views):
            part = here.operation(view, sharded_op, [part, *map(self.whole, view.args[1:])])
        return part

    def _rebuild(self, item: Item, sharded_op: ShardedOp | None, made: dict[Expr, Expr]) -> None:
        """Add the item's rebuilt values to `made`: in shards if it has a `sharded_op`, and else whole.

        A loop gets a new id, and loses its unused carries.
        """

        def operand(x: Expr, need: Placement) -> Expr:
            if sharded_op is None:
                return made[x] if x in made else self.whole(x)
            if x not in made:
                return self._part(x, need, self.phases[sharded_op])
            return made[x] if sharded_op.placements[x] == need else self.phases[sharded_op].shard_of(made[x], need)

        if isinstance(item, Expr):
            deriving_from.set(item.source)
            args = [operand(x, sharded_op.needs[item][i] if sharded_op else None) for i, x in enumerate(item.args)]
            made[item] = (
                self.phases[sharded_op].operation(item, sharded_op, args) if sharded_op else item.with_args(args)
            )
            return
        loop_id, context = dataclasses.replace(item.loop_id), item.loop.context
        made[item.step] = step_number(loop_id, context)
        for k, (x, _, _) in enumerate(item.triples):
            made[x] = carry(
                loop_id,
                k,
                self.phases[sharded_op].shape(x, sharded_op.placements[x]) if sharded_op else x.shape,
                x.dtype,
                context,
            )
        for inner in item.body.items:
            if isinstance(inner, LoopRun) or inner.args:
                self._rebuild(inner, sharded_op, made)
        triples = [
            [operand(x, sharded_op.placements[triple[0]] if sharded_op else None) for x in triple]
            for triple in item.triples
        ]
        loop = make_loop(made[item.step], triples, operand(item.count, None), operand(item.proceed, None))
        for e in item.results:
            made[e] = e.op.make(loop, operand(e.args[1], sharded_op.needs[e][1] if sharded_op else None), attr=e.attr)
