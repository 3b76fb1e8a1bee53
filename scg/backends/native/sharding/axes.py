"""Follows one axis through a program."""

import heapq
import itertools
import math
from typing import NamedTuple

from scg.backends.native.codegen.elementwise import has_vector_lowering
from scg.backends.native.schedule.fusion import COMBINE, VIEWS
from scg.ir.expr import Expr, Shape
from scg.ir.flow import Flow
from scg.ir.ops.lookup import GATHER, SCATTER
from scg.ir.ops.loops import CARRY, STEP, LoopResult
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import MATMUL
from scg.ir.ops.shapes import ASSEMBLE, RESHAPE, aligned_axes
from scg.ir.ops.windows import OVERLAP_ADD

_COMPILED = {*VIEWS, *COMBINE, ASSEMBLE, OVERLAP_ADD, GATHER, MATMUL, NOISE, STEP, CARRY}


class Sharded(NamedTuple):
    """Where an array has the sharded axis: within its own `axis`.

    A reshape may have merged it with other axes. `inner` is then the product of the sizes of those that follow it.
    """

    axis: int
    inner: int = 1

    def stride(self, shape: Shape) -> int:
        """Return the sharded axis's stride in a C-ordered array of this shape."""
        return self.inner * math.prod(shape[self.axis + 1 :])


def is_compiled(e: Expr) -> bool:
    """Return whether e runs as native code. Any other cannot be sharded, as only one thread calls Python."""
    return e.op in _COMPILED or isinstance(e.op, LoopResult) or has_vector_lowering(e)


def _links(e: Expr, i: int) -> dict[int, int]:
    """Return, for each axis of argument i that passes through e index by index, the result's axis."""
    if e.op is SCATTER:
        return {a: b for a, b in aligned_axes(e.args[i].shape, e.shape).items() if b - e.ndim != e.attr.axis}
    return e.op.axes(e, i) if is_compiled(e) else {}


class ShardedAxis:
    """One axis of one array, with its `placements`: where it lies in all arrays that it reaches, up or down.

    A table of all pairs has the axis twice. Large arrays are followed first, so that all such tables take the same one.
    """

    def __init__(self, flow: Flow, start: Expr, axis: int) -> None:
        self.size, self.placements = start.shape[axis], dict[Expr, Sharded]()
        self.unmerged: list[Expr] = []  # the arrays in which a reshape has split it over several axes
        pending, ties = [(0, 0, start, Sharded(axis))], itertools.count(1)
        while pending:
            *_, e, sharded = heapq.heappop(pending)
            if self.placements.setdefault(e, sharded) is not sharded:
                continue
            steps = [(x, e, self.in_argument(e, i, sharded)) for i, x in flow.edges[e] if x not in self.placements]
            steps += [(x, x, self.in_result(x, i, sharded)) for i, x in flow.users[e] if x not in self.placements]
            for other, operation, found in steps:
                if found is not None:
                    heapq.heappush(pending, (-min(e.size, other.size), next(ties), other, found))
                elif operation.op is RESHAPE:
                    self.unmerged.append(other)

    def in_argument(self, e: Expr, i: int, sharded: Sharded) -> Sharded | None:
        """Return where argument i has the axis, given where e does; None if each shard of e needs all of it."""
        if e.op is RESHAPE:
            return self._at(sharded.stride(e.shape), e.args[0].shape)
        return next((Sharded(a, sharded.inner) for a, b in _links(e, i).items() if b == sharded.axis), None)

    def in_result(self, e: Expr, i: int, sharded: Sharded) -> Sharded | None:
        """Return where e has the axis, given where argument i does; None if it does not pass through."""
        if e.op is RESHAPE:
            return self._at(sharded.stride(e.args[0].shape), e.shape)
        axis = _links(e, i).get(sharded.axis)
        return None if axis is None else Sharded(axis, sharded.inner)

    def _at(self, stride: int, shape: Shape) -> Sharded | None:
        """Return where an array of this shape has the axis with this C-order stride; None if across two axes."""
        for axis in reversed(range(len(shape))):
            if shape[axis] % (stride * self.size) == 0:
                return Sharded(axis, stride)
            if stride % shape[axis]:
                break
            stride //= shape[axis]
        return None
