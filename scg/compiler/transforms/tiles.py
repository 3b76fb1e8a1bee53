"""Streams the samples through in tiles, so that memory does not grow with their number.

A tile is also the group within which leave-one-out works. Its size depends on the graph and on the number
of samples alone, and sums over tiles are in float64 and in a fixed order. So neither the back end nor the
number of threads changes a result.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from scg import limits
from scg.compiler.transforms.batch import Batcher
from scg.compiler.transforms.differentiate import Backward, is_zero, vjp
from scg.compiler.transforms.sampling import Sampling
from scg.compiler.transforms.singularities import Cotangent
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import FLOAT64, INT, Expr, argument, constant
from scg.ir.ops.elementwise import cast
from scg.ir.ops.loops import TOTAL, LoopId, make_loop, stack, step_number
from scg.ir.ops.reductions import SUM
from scg.ir.ops.samples import sum_samples
from scg.ir.ops.shapes import broadcast, concatenate, reshape
from scg.ir.regions import LoopRun

_CACHED_ELEMENTS, _MOST_ELEMENTS = 2**15, 2**25  # of all of a tile's values: what we aim for, and allow
_SMALLEST, _USUAL, _LARGEST = 8, 64, 1024  # tiles
_MOST_SHARDS, _MOST_SHARD_ELEMENTS = 32, 2**22


_FIRST, _WATCHED = ("first",), ("watched",)


def part_arguments(first: int, watched: range | None = None) -> dict[Hashable, Any]:
    """For the program of a part. If only some samples are `watched`, loops end when those have stopped."""
    return {_FIRST: first, _WATCHED: np.array((watched.start, watched.stop) if watched else (0, limits.SAMPLES))}


def tile_size(graph: FrozenGraph, extra: int) -> int:
    """`extra` is the elements that estimators add to each sample."""
    per_sample = extra + sum(
        e.size * math.prod(frame.loop_id.length for frame in graph.scope_of(e) if frame.loop_id) for e in graph.random
    )
    if per_sample * _USUAL > _MOST_ELEMENTS:
        return max(_MOST_ELEMENTS // per_sample // _SMALLEST, 1) * _SMALLEST
    return min(max(_CACHED_ELEMENTS // max(per_sample, 1) // _USUAL, 1) * _USUAL, _LARGEST)


class Objective(NamedTuple):
    """A loss for one sample, as a sum of scalars, and the parameters in which to differentiate its mean.

    With `along`, a direction for each parameter, it is the loss's slope in that direction that is differentiated.
    """

    parts: Sequence[Expr]
    wrt: Sequence[Expr]
    along: Sequence[Expr] | None = None

    def finished(self, shares: Sequence[Expr]) -> list[Expr]:
        """From the parts of some samples, after batching, so that a weight's gradient is one product."""
        if self.along is None or not shares:
            return list(shares)
        slopes = vjp(shares, [constant(1, e.dtype) for e in shares], self.wrt)
        return [(slope * direction).sum() for slope, direction in zip(slopes, self.along) if not is_zero(slope)]


class Tiling:
    def __init__(self, graph: FrozenGraph, samples: int, size: int, sampling: Sampling, is_part: bool) -> None:
        self.context, self.samples, self.size, self.sampling = graph.context, samples, size, sampling
        self.first = argument(self.context, _FIRST, (), INT) if is_part else constant(0, INT)
        self.watched = argument(self.context, _WATCHED, (2,), INT) if is_part and self.context.black_boxes else None
        self.tiles, self.rest = divmod(samples, size)
        if self.tiles and 0 < self.rest < size // 2:  # a small last group would have a poor baseline
            self.tiles, self.rest = self.tiles - 1, self.rest + size
        if self.tiles <= 1:
            self.tiles, self.rest = 0, samples

    def parts(self, most: int) -> list[range]:
        """Runs of samples that fall into the same groups when each is tiled alone."""
        tiled, length = self.tiles * self.size, max(-(-self.tiles // most), 1) * self.size
        runs = [range(start, min(start + length, tiled)) for start in range(0, tiled, length)]
        return runs + [range(tiled, self.samples)] * bool(self.rest)

    def average(self, values: Sequence[Expr], objectives: Sequence[Objective] = ()) -> tuple[list[Expr], list[Expr]]:
        """The means of the values over all samples, and the gradients of the objectives' means."""
        roots = [*values, *(part for objective in objectives for part in objective.parts)]
        batcher = Batcher(roots, self.sampling, self.watched)
        loops = _TileLoops(self, sum(e.size for objective in objectives for e in objective.wrt))
        # Each root's mean is a sum of shares: one from each tile of the loops, and one from the rest.
        looped: dict[Expr, Expr] = {}
        once: dict[Expr, Expr] = {}
        if self.tiles:
            for root, e in zip(roots, batcher.tile(loops.first, self.size)):
                if e.loops:
                    looped[root] = self._share(root, e, self.size)
                elif not self.rest:
                    once[root] = e
        if self.rest:
            for root, e in zip(roots, batcher.tile(self.first + self.tiles * self.size, self.rest)):
                once[root] = self._share(root, e, self.rest) if root in looped or root in batcher.batched else e

        means = []
        for root in values:
            shares = [loops.sum(looped[root])] if root in looped else []
            shares += [once[root]] if root in once else []
            means.append(sum(shares[1:], shares[0]))
        gradients = []
        for objective in objectives:
            outputs, in_tiles = (objective.finished([d[e] for e in objective.parts if e in d]) for d in (once, looped))
            backward = Backward([*outputs, *in_tiles], objective.wrt)
            shared, cotangents = loops.pull_back(backward, in_tiles)
            gradients += [g.value for g in backward.run(outputs + shared, _ones(outputs) + cotangents, objective.wrt)]
        return means, gradients

    def _share(self, root: Expr, e: Expr, count: int) -> Expr:
        return sum_samples(broadcast(e, (count, *root.shape))) / self.samples

    def collect(self, values: Sequence[Expr], flags: Sequence[Expr] = ()) -> list[Expr]:
        """The values of all samples, on a leading axis. Then, for each flag, whether it holds in any."""
        batcher = Batcher([*values, *flags], self.sampling, self.watched)

        def rows(first: Expr, count: int) -> list[Expr]:
            batched = batcher.tile(first, count)
            whole = [broadcast(e, (count, *value.shape)) for value, e in zip(values, batched)]
            return whole + [reshape(e.any(), (1,)) for e in batched[len(values) :]]

        pieces = []
        if self.tiles:
            step = step_number(LoopId(self.tiles, parallel=True), self.context)
            stacks = (stack(make_loop(step), e) for e in rows(self.first + step * self.size, self.size))
            pieces.append([reshape(e, (self.tiles * e.shape[1], *e.shape[2:])) for e in stacks])
        if self.rest:
            pieces.append(rows(self.first + self.tiles * self.size, self.rest))
        joined = [concatenate(parts, 0) for parts in zip(*pieces)]
        return joined[: len(values)] + [e.any() for e in joined[len(values) :]]


class _TileLoops:
    """An outer loop over shards, which threads may share out, and an inner one over each shard's tiles."""

    def __init__(self, tiling: Tiling, result_size: int) -> None:
        self.context = tiling.context
        tiles = max(tiling.tiles, 1)
        shards = min(tiles, _MOST_SHARDS, max(_MOST_SHARD_ELEMENTS // max(result_size, 1), 2))
        length = -(-tiles // shards)
        shard = step_number(LoopId(-(-tiles // length), parallel=True), self.context)
        step = step_number(LoopId(length), self.context)
        self.outer = make_loop(shard)
        self.inner = make_loop(step, count=np.minimum(tiles - shard * length, length))
        self.first = tiling.first + (shard * length + step) * tiling.size

    def sum(self, e: Expr) -> Expr:
        per_shard = stack(self.outer, TOTAL.make(self.inner, cast(e, FLOAT64)))
        return cast(reshape(SUM.over(per_shard, [0]), e.shape), e.dtype)

    def pull_back(self, backward: Backward, losses: Sequence[Expr]) -> tuple[list[Expr], list[Cotangent]]:
        """The values that all tiles share, and their cotangents summed over the tiles.

        So a tile's backward pass follows its forward pass at once, and what they share runs only once.
        """
        if not losses:
            return [], []
        run = LoopRun(self.outer, [stack(self.outer, TOTAL.make(self.inner, e)) for e in losses])
        shared = [e for e in run.body.captures if e.is_float and e.context is self.context]
        cotangents = backward.run(losses, _ones(losses), shared)
        pairs = [(e, g.summed(self.sum)) for e, g in zip(shared, cotangents) if not g.is_zero]
        return [e for e, _ in pairs], [g for _, g in pairs]


def _ones(losses: Sequence[Expr]) -> list[Cotangent]:
    return [Cotangent(constant(1, e.dtype)) for e in losses]
