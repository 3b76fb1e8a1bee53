"""Estimates the cycles that a phase takes, with and without shards. Only their ratios matter."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from scg.backends.base import Item
from scg.backends.native.codegen.elementwise import cycles
from scg.backends.native.codegen.llvm import Target
from scg.backends.native.schedule.fusion import COMBINE, VIEWS
from scg.backends.native.sharding.axes import Sharded
from scg.backends.native.sharding.propagation import Placement, ShardedOp
from scg.ir.expr import Expr, Shape
from scg.ir.ops.lookup import GATHER, SCATTER
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import MATMUL, SUM

_FUSED = 8  # operations in a usual kernel
_PARALLEL_FROM, _BARRIER = 24_000, 12_000  # cycles: of a kernel that two threads would share; of a barrier
_WHEN_PARALLEL, _TO_PASS = 0.52, 0.23  # of a kernel's time: on two threads; to pass its values between the cores
_TO_START = {MATMUL: 100, NOISE: 300}  # cycles; others take a few, beside the wait for their first result
TO_KEEP, TO_COPY, TO_GATHER = (
    1,
    2.5,
    10,
)  # cycles of a vector. Joined for other work, it loses the order that suited it.
_CACHED, _TO_FETCH = 2048, 0.3  # vectors of an array among many; cycles for each vector of one that is far larger
_WHEN_TRANSPOSED, _MOST_WORK = 1.3, 1.4  # times the plain work: of a transposed GEMM; of all shards together
_MOST_KEPT = 2**25  # bytes


class Sweep(NamedTuple):
    """A loop over all elements of a shape, of which shards shorten the axis `sharded`. A GEMM's ends in (M, K, N)."""

    shape: Shape
    lanes: int
    sharded: int | None
    is_gemm: bool = False

    def vectors(self, fraction: float = 1) -> float:
        """Return the vectors of work along the best axis, for this fraction of the sharded one.

        It counts some more for the start of each inner loop, and for what is not in the cache.
        """
        shape = [round(n * fraction) if a == self.sharded else n for a, n in enumerate(self.shape)]
        if not self.is_gemm:
            count = math.prod(shape) * min(((-(-n // self.lanes) + 1) / n for n in shape if n), default=1)
            return count + _fetched(count)
        *stack, rows, inner, columns = shape
        along, down = (-(-n // self.lanes) * ((m + 4) * inner + 4 * m) for m, n in ((rows, columns), (columns, rows)))
        count = math.prod(stack) * min(along, down * _WHEN_TRANSPOSED)
        return count + _FUSED * _fetched(math.prod(stack) * rows * (inner + columns) / self.lanes)


def _fetched(vectors: float) -> float:
    """Return the extra cost of the cache misses on an array of so many vectors."""
    return _TO_FETCH * vectors * vectors / (vectors + _CACHED)


def operations(item: Item, times: int = 1) -> Iterator[tuple[Expr, int]]:
    """Yield the operations in an item that take time, each with how often it runs."""
    if not isinstance(item, Expr):
        for inner in item.body.items:
            yield from operations(inner, times * item.loop_id.length)
    elif item.args and item.op not in VIEWS:
        yield item, times


def _sweep(e: Expr, placement: Placement, target: Target) -> Sweep:
    lanes = target.lanes(e.dtype if e.is_float else e.context.dtype)
    return Sweep(e.shape, lanes, placement.axis if isinstance(placement, Sharded) else None)


def _sweep_of(e: Expr, sharded_op: ShardedOp | None, target: Target) -> tuple[Sweep, float]:
    """Return the sweep that computes e, and its cycles for each vector."""
    placement, first = (sharded_op.placements[e], sharded_op.needs[e][0]) if sharded_op else (None, None)
    own = _sweep(e.args[0], first, target) if e.op in COMBINE else _sweep(e, placement, target)
    if e.op is MATMUL:
        sharded = first.axis if isinstance(first, Sharded) else e.ndim if own.sharded == e.ndim - 1 else own.sharded
        return Sweep((*e.shape[:-1], *e.args[1].shape[-2:]), own.lanes, sharded, is_gemm=True), 0.5
    if e.op is NOISE or e.op is GATHER or e.op is SCATTER:
        return own, own.lanes * (4 if e.op is NOISE else 0.5)
    return own, (cycles(e) + 1) / 2


def work(e: Expr, target: Target) -> float:
    """Return the cycles of one run of an operation, unsharded."""
    sweep, each = _sweep_of(e, None, target)
    return each * sweep.vectors()


class PhaseCosts:
    """The estimated time of one phase on two threads."""

    def __init__(self, size: int, total: float, target: Target) -> None:
        """`size` is the length of the sharded axis, and `total` the work of the whole region."""
        self.size, self.total, self.target = size, total, target
        self.heaviest = self._work = 0.0  # of one operation; of all
        self._parallel = self._looped = 0.0  # the work that threads would share anyway; that in loops
        self._starts = self._sharded_bytes = self._other_bytes = 0
        self._sweeps, self._masks = (defaultdict[Sweep, float](float) for _ in range(2))

    def add(self, sharded_op: ShardedOp, works: dict[Expr, float]) -> None:
        """Count an operation of the phase, given the unsharded work of all that it holds."""
        for e, times in operations(sharded_op.item):
            sweep, each = _sweep_of(e, sharded_op, self.target)
            start, once = times * _TO_START.get(e.op, 5 + cycles(e)), works[e] / max(times, 1)
            self._work += works[e]
            self._looped += works[e] * (times > 1)
            self._parallel += works[e] * (once * (1 if e.op is MATMUL else _FUSED) > _PARALLEL_FROM)
            self.heaviest = max(self.heaviest, once)
            self._sweeps[sweep] += times * each
            self._starts += start
            for x, need in zip(e.args, sharded_op.needs[e]) if sharded_op.placements[e] is SUM else ():
                if isinstance(need, Sharded):
                    self._masks[_sweep(x, need, self.target)] += times * (TO_COPY if e.op is MATMUL else 0.5)

    def keep(self, e: Expr, placement: Placement, each: float) -> None:
        """Count a value that passes between the phase and other work, at `each` cycles a vector if it is sharded."""
        is_sharded = isinstance(placement, Sharded)
        self._sharded_bytes += e.nbytes * (is_sharded and each > 0)
        self._other_bytes += e.nbytes * (not is_sharded)
        self._sweeps[_sweep(e, placement, self.target)] += each if is_sharded else TO_COPY

    @property
    def unsharded(self) -> float:
        """The time without shards.

        It includes passing values between cores, which shards save within loops, or if little else is done.
        """
        passing = _TO_PASS * max(self._work / self.total, self._looped / max(self._work, 1))
        return self._starts + self._work + self._parallel * (_WHEN_PARALLEL + passing - 1)

    def time(self, rows: int) -> float:
        """Return the time in shards of so many rows.

        It is infinite if one thread would lose much by them, or if they would store too much between phases.
        """
        count = math.ceil(self.size / rows)
        sweeps = [*self._sweeps.items(), *(self._masks.items() if self.size % rows else ())]
        per_shard = self._starts + sum(each * sweep.vectors(rows / self.size) for sweep, each in sweeps)
        is_wasteful = count * per_shard > _MOST_WORK * (self._starts + self._work)
        is_large = self._sharded_bytes + count * self._other_bytes > _MOST_KEPT
        return math.inf if is_wasteful or is_large else math.ceil(count / 2) * per_shard + _BARRIER
