"""Chooses the axis to shard, the rows of a shard, and the phases that are worth sharding."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scg.backends.native.codegen.elementwise import has_vector_lowering
from scg.backends.native.codegen.llvm import Target
from scg.backends.native.sharding.axes import Sharded, ShardedAxis
from scg.backends.native.sharding.costs import TO_COPY, TO_GATHER, TO_KEEP, PhaseCosts, operations, work
from scg.backends.native.sharding.phases import Phases, assign_phases
from scg.backends.native.sharding.propagation import ShardedOp, find_sharded_ops, has_parallel_loop, through_views
from scg.ir.expr import NO_CONTEXT, Context, Expr
from scg.ir.flow import Flow
from scg.ir.ops.loops import STACK
from scg.ir.regions import Region

_LEAST_WORK, _LEAST_GAIN = 100_000, 0.1  # cycles; a fraction of them
_MOST_AXES, _MOST_TRIES, _SHORTEST = 12, 3, 8
_COUNTS, _FEW, _MANY = [2, 4, 6, 8, 16, 32, 64, 128, 256], 8, 16  # of shards
_SMALL_SHARD, _CACHED_SHARD, _LARGE_OP = 50_000, 400_000, 4_000_000  # cycles
_NEARLY_BEST = 1.04


class ShardingPlan(NamedTuple):
    """How to shard one region, which is the whole program or the body of a loop."""

    region: Region
    roots: Sequence[Expr]
    context: Context
    size: int  # of the axis
    rows: int  # of a shard
    sharded_ops: dict[Expr, ShardedOp]
    phases: dict[ShardedOp, int]
    gain: float  # in cycles, on two threads


class Planner:
    """Searches for the plan that saves a region the most time."""

    def __init__(self, region: Region, roots: Sequence[Expr], target: Target) -> None:
        self.region, self.roots, self.target = region, roots, target
        self.works = {item: {e: work(e, target) * times for e, times in operations(item)} for item in region.items}
        self.totals = {item: sum(works.values()) for item, works in self.works.items()}
        self.total = sum(self.totals.values())

    def best(self) -> ShardingPlan | None:
        """Return the best plan for the region, or else for the body of a loop that has most of its work.

        Return None if shards would not pay.
        """
        if self.total <= _LEAST_WORK:
            return None
        plans = (plan for plan in map(self._plan, self._axes()) if plan and plan.gain > _LEAST_GAIN * self.total)
        plan, main = max(plans, key=lambda plan: plan.gain, default=None), max(self.totals, key=self.totals.__getitem__)
        if isinstance(main, Expr) or has_parallel_loop(main) or 2 * self.totals[main] < self.total:
            return plan
        is_covered = plan and main.results[0] in plan.sharded_ops
        return plan if is_covered else Planner(main.body, main.roots, self.target).best() or plan

    def _axes(self) -> Iterator[ShardedAxis]:
        """Yield the axes worth trying, which are those that reach much of the work.

        It starts from the heaviest operations, and goes on to the axes that reshapes merge into theirs.
        """
        works = Counter(
            {e: x for item, own in self.works.items() if not has_parallel_loop(item) for e, x in own.items()}
        )
        if 4 * works.total() < self.total:
            return
        flow, tried, pending = (
            Flow(self.roots),
            list[ShardedAxis](),
            [e for e, _ in works.most_common(_MOST_AXES)][::-1],
        )
        while pending and len(tried) < _MOST_AXES:
            e = pending.pop()
            for a, size in enumerate(e.shape):
                if size >= _SHORTEST and not any(x.size == size and x.placements.get(e) == Sharded(a) for x in tried):
                    tried.append(axis := ShardedAxis(flow, e, a))
                    pending += axis.unmerged[:1]
                    if 4 * sum(works[x] for x in axis.placements) > self.total:
                        yield axis

    def _plan(self, axis: ShardedAxis) -> ShardingPlan | None:
        """Return the plan for one axis, or None.

        Phases that lose time are dropped. That changes what the others take and give, so all is weighed again.
        """
        sharded_ops = find_sharded_ops(self.region, axis)
        for _ in range(_MOST_TRIES):
            phases = assign_phases(self.region, self.roots, sharded_ops)
            costs = self._costs(axis.size, sharded_ops, phases)
            if not costs or not (rows := _rows(max(costs.values(), key=lambda x: x.unsharded))):
                break
            gains = {k: x.unsharded - x.time(rows) for k, x in costs.items()}
            if min(gains.values()) > 0:
                context = next((e.context for e in axis.placements if e.context is not NO_CONTEXT), NO_CONTEXT)
                return ShardingPlan(
                    self.region, self.roots, context, axis.size, rows, sharded_ops, phases.numbers, sum(gains.values())
                )
            sharded_ops = {
                e: sharded_op
                for e, sharded_op in sharded_ops.items()
                if sharded_op.is_view or gains[phases.numbers[sharded_op]] > 0
            }
        return None

    def _costs(self, size: int, sharded_ops: dict[Expr, ShardedOp], phases: Phases) -> dict[int, PhaseCosts]:
        """Return the costs of each phase, with those of the values that enter and leave it."""
        costs = defaultdict[int, PhaseCosts](lambda: PhaseCosts(size, self.total, self.target))
        for sharded_op, number in phases.numbers.items():
            costs[number].add(sharded_op, self.works[sharded_op.item])
        ends = {through_views(e, None, sharded_ops)[0] for e in self.roots if not e.loops}
        for e, is_whole in phases.kept.items():
            each = TO_COPY if e in ends else TO_GATHER if is_whole else 0 if e.op is STACK else TO_KEEP
            costs[phases.numbers[sharded_ops[e]]].keep(e, sharded_ops[e].placements[e], each)
        reads = (
            (*through_views(*read, sharded_ops), number)
            for sharded_op, number in phases.numbers.items()
            for read in sharded_op.reads
        )
        for x, placement, number in dict.fromkeys(reads):
            if isinstance(placement, Sharded) and x in self.works and x not in sharded_ops and has_vector_lowering(x):
                costs[number].keep(x, placement, TO_GATHER)  # it could have stayed in a register
        return costs


def _rows(costs: PhaseCosts) -> int:
    """Return the rows of a shard, for the most shards that cost little more than the best number; 0 if none will do.

    A phase with a very large operation needs at least 8 shards, as that alone could keep many cores busy.
    """
    size, least = costs.size, _FEW if costs.heaviest > _LARGE_OP else 2
    counts = [n for n in _COUNTS if n == 2 or costs.unsharded > n * (_SMALL_SHARD if n <= _MANY else _CACHED_SHARD)]
    choices = {math.ceil(size / n / unit) * unit for n in counts for unit in (1, 8, 16)}
    times = {rows: costs.time(rows) for rows in choices if rows > 1 and math.ceil(size / rows) >= least}
    good = (rows for rows, time in times.items() if time <= _NEARLY_BEST * min(times.values()))
    return min(good, key=lambda rows: (-math.ceil(size / rows), times[rows], rows), default=0)
