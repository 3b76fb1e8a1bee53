"""Finds which operations and loops can run in shards, and what each then needs of its arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from scg.backends.base import Item, results_of
from scg.backends.native.schedule.fusion import VIEWS
from scg.backends.native.sharding.axes import Sharded, ShardedAxis, is_compiled
from scg.ir.expr import Expr
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import SCATTER
from scg.ir.ops.loops import CARRY, LOOP, STACK, TOTAL
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import MATMUL, MAX, MIN, SUM, Reduction
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, aligned_axes, scalar_of
from scg.ir.regions import LoopRun, Region

# What each shard holds of a value: its own rows (Sharded); a partial result, which that Reduction over the shards
# completes; or all of it (None, replicated).
Placement = Sharded | Reduction | None

_SMALLER = 2  # A product must be so many times smaller than its operands, or gathering those costs less.


@dataclass(eq=False)
class ShardedOp:
    """An operation or a whole loop that each shard runs on its own rows."""

    item: Item
    placements: dict[Expr, Placement] = field(default_factory=dict)  # of all that it computes
    needs: dict[Expr, Sequence[Placement]] = field(default_factory=dict)  # of their arguments
    reads: list[tuple[Expr, Placement]] = field(default_factory=list)  # what it needs from outside

    @property
    def is_view(self) -> bool:
        """Whether it only changes strides. It then belongs to no phase, and is repeated wherever it is needed."""
        return isinstance(self.item, Expr) and self.item.op in VIEWS


def has_parallel_loop(item: Item) -> bool:
    """Return whether the item is or holds a loop that threads share already, such as that over tiles of samples."""
    return isinstance(item, LoopRun) and (item.loop_id.parallel or any(map(has_parallel_loop, item.body.items)))


def through_views(e: Expr, placement: Placement, sharded_ops: dict[Expr, ShardedOp]) -> tuple[Expr, Placement]:
    """Return the value that e is a view of, and the placement in which shards then read that."""
    while e in sharded_ops and sharded_ops[e].is_view:
        e, placement = sharded_ops[e].reads[0] if placement == sharded_ops[e].placements[e] else (e.args[0], None)
    return e, placement


def find_sharded_ops(region: Region, axis: ShardedAxis) -> dict[Expr, ShardedOp]:
    """Return the region's items that can be sharded along the axis, keyed by each of their results."""
    sharded_ops = {}
    for item in (item for item in region.items if not has_parallel_loop(item)):
        sharded_op = _sharded_loop(item, axis) if isinstance(item, LoopRun) else _sharded_expr(item, axis)
        if sharded_op is not None:
            sharded_ops.update(dict.fromkeys(results_of(item), sharded_op))
    return sharded_ops


def _sharded_expr(e: Expr, axis: ShardedAxis) -> ShardedOp | None:
    placement, needs = _rule(e, axis)
    is_large = placement is SUM and e.op is not SUM and _SMALLER * e.size > sum(x.size for x in e.args)
    if placement is None or e.op is CARRY or is_large:
        return None
    return ShardedOp(e, {e: placement}, {e: needs}, list(zip(e.args, needs)))


def _sharded_loop(run: LoopRun, axis: ShardedAxis) -> ShardedOp | None:
    """Return the loop as one sharded operation, or None if its shards would need each other's values.

    There is no barrier within a loop. So it may use a sum over the shards only in ways that are linear.
    """
    sharded_op, wanted = ShardedOp(run), list[tuple[Expr, Placement]]()
    for item in _unnested(run):
        if isinstance(item, LoopRun):
            wanted += [(item.count, None), (item.proceed, None)]
            wanted += [(x, axis.placements.get(variable)) for variable, *ends in item.triples for x in ends]
        elif not is_compiled(item):
            return None
        else:
            sharded_op.placements[item], sharded_op.needs[item] = _of_partial_sums(
                item, sharded_op.placements, run.loop_id.backward
            ) or _rule(item, axis)
            wanted += [(x, need) for x, need in zip(item.args, sharded_op.needs[item]) if x.op is not LOOP]
    if any(sharded_op.placements.get(x) not in (None, need) for x, need in wanted) or not any(
        sharded_op.placements.values()
    ):
        return None
    sharded_op.reads = [(x, need) for x, need in wanted if x not in sharded_op.placements]
    return sharded_op


def _unnested(run: LoopRun) -> Iterator[Item]:
    """Yield a loop, all that its body holds at any depth, and its results."""
    yield run
    for item in run.body.items:
        yield from _unnested(item) if isinstance(item, LoopRun) else [item]
    yield from run.results


def _rule(e: Expr, axis: ShardedAxis) -> tuple[Placement, Sequence[Placement]]:
    """Return the placement of e's result and those that it needs of its arguments; all None if it is not sharded."""
    whole, sharded = [None] * len(e.args), axis.placements.get(e)
    if (across := _reduction_rule(e, axis)) or sharded is None:
        return across or (None, whole)
    needs = [axis.in_argument(e, i, sharded) for i in range(len(e.args))]
    if e.op is NOISE:  # A shard's numbers must be one run of the stream.
        works = sharded.stride(e.shape) * axis.size == e.size
    else:
        works = e.op is CARRY or e.op is BROADCAST or (all if e.op is ASSEMBLE else any)(needs)
    return (sharded, needs) if works else (None, whole)


def _reduction_rule(e: Expr, axis: ShardedAxis) -> tuple[Placement, Sequence[Placement]] | None:
    """Do as `_rule` for an operation that reduces over the sharded axis. For any other, return None."""
    if e.op is MATMUL:
        inner = e.ndim - 1, e.ndim - 2
        least = max(x.size for x in e.args) if e in axis.placements else 0  # with a table of all pairs, that decides
        candidates = (
            sharded
            for x, a in zip(e.args, inner)
            if (sharded := axis.placements.get(x)) and sharded.axis == a and x.size >= least
        )
        return next(((SUM, [Sharded(a, sharded.inner) for a in inner]) for sharded in candidates), None)
    sharded = axis.placements.get(e.args[0]) if e.op in (SUM, MAX, MIN, SCATTER) else None
    if sharded is None or axis.in_result(e, 0, sharded):
        return None
    if isinstance(e.op, Reduction):
        return e.op, [sharded]
    values, index = e.args
    return SUM, [sharded, sharded if sharded.axis in aligned_axes(index.shape, values.shape) else None]


def _is_guard(e: Expr) -> bool:
    """Return whether e is where(x == 0, 0, x · y), as the backward pass writes a product."""
    test, zero, product = e.args
    is_product = test.op is ew.equal and product.op is ew.multiply and any(x is test.args[0] for x in product.args)
    return is_product and scalar_of(zero) == 0


def _of_partial_sums(
    e: Expr, placements: dict[Expr, Placement], is_backward: bool
) -> tuple[Placement, Sequence[Placement]] | None:
    """Propagate per-shard partial sums through a linear operation in a loop. Return as `_rule` does, or None.

    Unsharded addends are added on shard 0 only. A partial sum may be scaled only by a finite constant: 0 · ∞ in one
    shard would make NaN of an infinite sum. A backward loop may scale it by anything, as a gradient is refused either
    way.
    """
    partial = [i for i, x in enumerate(e.args) if placements.get(x) is SUM]
    if not partial:
        return None
    if is_backward and e.op is ew.equal and scalar_of(e.args[1]) == 0:
        return MIN, [SUM, None]  # It holds for this shard alone, which nothing but a guard accepts.
    if e.op is ew.where and _is_guard(e) and placements.get(e.args[0]) is MIN:
        return SUM, [MIN, SUM, SUM]
    if e.op in (ew.add, ew.subtract, ASSEMBLE, ew.where):
        return SUM, [None if e.op is ew.where and i == 0 else SUM for i in range(len(e.args))]
    factors = (scalar_of(x) for i, x in enumerate(e.args) if i != partial[0])
    is_scaled = e.op.is_linear(e, partial[0]) and (is_backward or all(x and math.isfinite(x) for x in factors))
    if is_scaled or e.op in (*VIEWS, SUM, STACK, TOTAL) or (e.op is ew.CAST and e.is_float):
        return SUM, [SUM if i == partial[0] else None for i in range(len(e.args))]
    return None
