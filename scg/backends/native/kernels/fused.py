"""A fused kernel: a nest of loops, in chunks that threads can share."""

import math

from scg.backends.native.codegen.llvm import Function
from scg.backends.native.codegen.memory import PARAMS, Arena, View
from scg.backends.native.kernels.loop_nest import LoopNest, Write, reduction_identity
from scg.backends.native.kernels.nest_emitter import NestEmitter
from scg.backends.native.kernels.statements import Emission, Fill, Statement
from scg.ir.expr import Shape

_CHUNK_CYCLES, _MOST_CHUNKS = 12_000, 16
_CYCLES_PER_PARTIAL = 8  # of work, for each element that a chunk reduces into and that must be joined after


class FusedKernel(LoopNest):
    """A loop nest as a statement, whose outermost loop may be split into chunks."""

    def split(self, arena: Arena) -> list[Statement]:
        """Divide this kernel into chunks if it can be, and return it among the statements that its reductions need.

        The chunks depend on the program alone, so the number of threads changes no result.
        """
        targets = [write.target.buffer for write in self.writes if write.combine]
        if not self.loops or len(set(targets)) < len(targets):
            return [self]
        size, axis = self.loops[0]
        if any(0 < write.target.strides[axis] <= write.target.sliding_stride for write in self.writes):
            return [self]  # chunks would overlap
        if any(write.lookup and not write.target.strides[axis] for write in self.writes):
            return [self]
        unit = self.lanes if len(self.loops) == 1 else 1
        each = _CHUNK_CYCLES + _CYCLES_PER_PARTIAL * self.reduced_along(axis)
        wanted = 1 << int(min(max(self.work / each, 1), _MOST_CHUNKS)).bit_length() - 1
        chunk = math.ceil(size / wanted / unit) * unit
        while unit > 1 and chunk < size and 0 < size % chunk < self.lanes:  # the final vector must stay in its chunk
            chunk += unit
        if chunk >= size:
            return [self]
        self.chunk = chunk
        return self._with_partials(arena, axis, math.ceil(size / chunk))

    def _with_partials(self, arena: Arena, axis: int, chunks: int) -> list[Statement]:
        """Let each chunk reduce along the axis into a partial result of its own, which later kernels combine."""
        fills: list[Statement] = []
        joins: dict[Shape, list[Write]] = {}
        writes = list(self.writes)
        for k, write in enumerate(writes):
            target = write.target
            if write.combine and target.strides[axis] == 0:
                kept = [a for a in self.order if target.strides[a]]
                shape = tuple(self.shape[a] for a in kept)
                row = math.ceil(math.prod(shape) / 16) * 16  # so that no two chunks share a cache line
                partials = View.new(arena, target.dtype, (chunks, row)).window((range(math.prod(shape)),))
                partials = partials.with_axes(
                    (chunks, *shape), (row, *View.dense(partials.buffer, partials.dtype, shape).strides)
                )
                strides = dict(zip(kept, partials.strides[1:]))
                own = partials.with_axes(self.shape, (strides.get(a, 0) for a in range(len(self.shape))))
                writes[k] = write._replace(target=own, chunk_stride=row, overwrites=self.writes_once(write))
                fills += (
                    [] if writes[k].overwrites else [Fill(partials, reduction_identity(write.combine, target.dtype))]
                )
                joining = Write(partials, target.select_axes(kept).broadcast(partials.shape), write.combine)
                joins.setdefault(partials.shape, []).append(joining)
        self.writes = writes
        return [
            *fills,
            self,
            *(FusedKernel(shape, range(len(shape)), [], own, self.target) for shape, own in joins.items()),
        ]

    def chunks(self, threaded: bool) -> int:
        return math.ceil(self.loops[0][0] / self.chunk) if self.chunk else 1

    def emit(self, f: Function, out: Emission) -> None:
        g = out.module.function(PARAMS)
        NestEmitter(self, g).run()
        out.parallel_for(f, g, self.chunks(out.threaded))
