"""The stages that average a program over its samples, and differentiate those means.

Batching comes first, so that a weight's gradient is one matrix product, and not one for each sample.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from scg.compiler.sample_program import Averages, Objective, SampleProgram
from scg.compiler.transforms.batch import Batcher
from scg.compiler.transforms.differentiate import Backward, is_zero, vjp
from scg.compiler.transforms.singularities import Cotangent
from scg.compiler.transforms.tiles import Tiling
from scg.ir.expr import FLOAT64, Expr, constant
from scg.ir.ops.elementwise import cast
from scg.ir.ops.loops import TOTAL, LoopId, make_loop, stack, step_number
from scg.ir.ops.reductions import SUM
from scg.ir.ops.samples import sum_samples
from scg.ir.ops.shapes import broadcast, reshape
from scg.ir.regions import LoopRun

_MOST_SHARDS, _MOST_SHARD_ELEMENTS = 32, 2**22


class TileLoops:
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
        self.first = tiling.first + (shard * length + step) * tiling.size  # the number of a tile's first sample

    def sum(self, e: Expr) -> Expr:
        """Return the sum of e over all tiles."""
        per_shard = stack(self.outer, TOTAL.make(self.inner, cast(e, FLOAT64)))
        return cast(reshape(SUM.over(per_shard, [0]), e.shape), e.dtype)

    def pull_back(self, backward: Backward, losses: Sequence[Expr]) -> tuple[list[Expr], list[Cotangent]]:
        """Return the values that all tiles share, and their cotangents summed over the tiles.

        So a tile's backward pass follows its forward pass at once, and what they share runs only once.
        """
        if not losses:
            return [], []
        run = LoopRun(self.outer, [stack(self.outer, TOTAL.make(self.inner, e)) for e in losses])
        shared = [e for e in run.body.captures if e.is_float and e.context is self.context]
        cotangents = backward.run(losses, _ones(losses), shared)
        pairs = [(e, g.summed(self.sum)) for e, g in zip(shared, cotangents) if not g.is_zero]
        return [e for e, _ in pairs], [g for _, g in pairs]


@dataclass(frozen=True, eq=False)
class Batched:
    """A program over all its samples. Each root's mean is a sum of partial means, from the tiles and from the rest."""

    program: SampleProgram
    loops: TileLoops
    in_tiles: Mapping[Expr, Expr]  # by root, the partial mean of the tile that the loops are at
    in_rest: Mapping[Expr, Expr]  # that of the samples outside the loops; or the value that all samples share

    def mean(self, root: Expr) -> Expr:
        partial_means = [self.loops.sum(self.in_tiles[root])] if root in self.in_tiles else []
        partial_means += [self.in_rest[root]] if root in self.in_rest else []
        return sum(partial_means[1:], partial_means[0])


def batch(program: SampleProgram) -> Batched:
    """Give each value that differs between samples a leading axis of them, one tile at a time."""
    tiling, roots = program.tiling, program.roots
    batcher = Batcher(roots, tiling.sampling, tiling.watched)
    loops = TileLoops(tiling, sum(e.size for objective in program.objectives.values() for e in objective.wrt))

    def partial_mean(root: Expr, e: Expr, count: int) -> Expr:
        return sum_samples(broadcast(e, (count, *root.shape))) / tiling.samples

    in_tiles: dict[Expr, Expr] = {}
    in_rest: dict[Expr, Expr] = {}
    if tiling.tiles:
        for root, e in zip(roots, batcher.tile(loops.first, tiling.size)):
            if e.loops:
                in_tiles[root] = partial_mean(root, e, tiling.size)
            elif not tiling.rest:
                in_rest[root] = e
    if tiling.rest:
        for root, e in zip(roots, batcher.tile(tiling.first + tiling.tiles * tiling.size, tiling.rest)):
            in_rest[root] = partial_mean(root, e, tiling.rest) if root in in_tiles or root in batcher.batched else e
    return Batched(program, loops, in_tiles, in_rest)


def differentiate(batched: Batched) -> Averages:
    """Differentiate the mean of each objective, in reverse mode."""
    program = batched.program
    means = {name: batched.mean(root) for name, root in program.values.items()}
    return Averages(program, means, {name: _gradients(batched, x) for name, x in program.objectives.items()})


def _gradients(batched: Batched, objective: Objective) -> dict[Expr, Expr]:
    outputs, in_tiles = (
        _directional(objective, [partial_means[e] for e in objective.parts if e in partial_means])
        for partial_means in (batched.in_rest, batched.in_tiles)
    )
    backward = Backward([*outputs, *in_tiles], objective.wrt)
    shared, cotangents = batched.loops.pull_back(backward, in_tiles)
    gradients = backward.run(outputs + shared, _ones(outputs) + cotangents, objective.wrt)
    return {param: gradient.value for param, gradient in zip(objective.wrt, gradients)}


def _directional(objective: Objective, losses: list[Expr]) -> list[Expr]:
    """Return the losses' derivatives in the objective's direction, or the losses themselves if it has none."""
    if objective.along is None or not losses:
        return losses
    slopes = vjp(losses, [constant(1, e.dtype) for e in losses], objective.wrt)
    return [(slope * direction).sum() for slope, direction in zip(slopes, objective.along) if not is_zero(slope)]


def _ones(losses: Sequence[Expr]) -> list[Cotangent]:
    return [Cotangent(constant(1, e.dtype)) for e in losses]
