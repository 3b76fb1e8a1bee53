"""Streams the samples through in tiles, so that memory does not grow with their number.

A tile is also the group within which leave-one-out works. Its size depends on the graph and on the number
of samples alone, and sums over tiles are in float64 and in a fixed order. So neither the back end nor the
number of threads changes a result.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from scg import limits
from scg.compiler.transforms.batch import Batcher
from scg.compiler.transforms.sampling import Sampling
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import INT, Expr, argument, constant
from scg.ir.ops.loops import LoopId, make_loop, stack, step_number
from scg.ir.ops.shapes import broadcast, concatenate, reshape

_CACHED_ELEMENTS, _MOST_ELEMENTS = 2**15, 2**25  # of all of a tile's values: what we aim for, and allow
_SMALLEST, _USUAL, _LARGEST = 8, 64, 1024  # tiles
_FIRST, _WATCHED = ("first",), ("watched",)


def part_arguments(first: int, watched: range | None = None) -> dict[Hashable, Any]:
    """Return the arguments of a part's program. With `watched` samples, loops end when those have stopped."""
    return {_FIRST: first, _WATCHED: np.array((watched.start, watched.stop) if watched else (0, limits.SAMPLES))}


def tile_size(graph: FrozenGraph, extra: int) -> int:
    """Return how many samples fit the cache together. `extra` is the elements that estimators add to each."""
    per_sample = extra + sum(
        e.size * math.prod(frame.loop_id.length for frame in graph.scope_of(e) if frame.loop_id) for e in graph.random
    )
    if per_sample * _USUAL > _MOST_ELEMENTS:
        return max(_MOST_ELEMENTS // per_sample // _SMALLEST, 1) * _SMALLEST
    return min(max(_CACHED_ELEMENTS // max(per_sample, 1) // _USUAL, 1) * _USUAL, _LARGEST)


class Tiling:
    """How samples are grouped: `tiles` tiles of one `size`, which run in a loop, and then the `rest`."""

    def __init__(self, graph: FrozenGraph, samples: int, size: int, sampling: Sampling, is_part: bool = False) -> None:
        """If they are only a part of a call's samples, the arguments from `part_arguments` say which."""
        self.context, self.samples, self.size, self.sampling = graph.context, samples, size, sampling
        self.first = argument(self.context, _FIRST, (), INT) if is_part else constant(0, INT)
        self.watched = argument(self.context, _WATCHED, (2,), INT) if is_part and graph.has_black_boxes else None
        self.tiles, self.rest = divmod(samples, size)
        if self.tiles and 0 < self.rest < size // 2:  # a small last group would have a poor baseline
            self.tiles, self.rest = self.tiles - 1, self.rest + size
        if self.tiles <= 1:
            self.tiles, self.rest = 0, samples

    def parts(self, most: int) -> list[range]:
        """Split the samples into up to `most` runs and a rest, so that each has the same tiles when it runs alone."""
        tiled, length = self.tiles * self.size, max(-(-self.tiles // most), 1) * self.size
        runs = [range(start, min(start + length, tiled)) for start in range(0, tiled, length)]
        return runs + [range(tiled, self.samples)] * bool(self.rest)

    def collect(self, values: Sequence[Expr], flags: Sequence[Expr] = ()) -> list[Expr]:
        """Return the values of all samples, on a leading axis. Then, for each flag, whether it holds in any."""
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
