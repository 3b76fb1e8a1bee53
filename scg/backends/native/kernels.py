"""A fused kernel: one nest of loops that loads, computes, and stores or reduces."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scg.backends.native.interpreter import poll_in_loop
from scg.backends.native.lanes import Lanes
from scg.backends.native.llvm import VECTOR_BYTES, Function, Index
from scg.backends.native.memory import PARAMS, Area, View
from scg.backends.native.operations import Operations, cycles
from scg.backends.native.steps import Emission, Fill, Step
from scg.ir import elementwise as ew
from scg.ir.expr import CONSTANT, INT, Expr, Primitive, Shape, value_of

_CHUNK_CYCLES, _MOST_CHUNKS = 12_000, 16
_STRIP, _STRIPS_FROM = 512, 8192  # steps of the innermost loop

# An operand is an expression that the kernel computes, a scalar constant, or a view with the kernel's axes.
Operand = Expr | View


class Lookup(NamedTuple):
    """An offset of `stride` times an index, which is first brought within `size`."""

    index_: Operand
    stride: int
    size: int


class Compute(NamedTuple):
    expr: Expr
    args: Sequence[Operand]
    lookup: Lookup | None = None  # if set, the result is the one argument, loaded at this offset


class Write(NamedTuple):
    """With `combine`, into what is already there. Along an axis of stride 0, that is a reduction."""

    value: Operand
    target: View
    combine: Primitive | None = None
    lookup: Lookup | None = None
    chunk_stride: int = 0  # if set, each chunk reduces into a part of its own


def neutral(combine: Primitive, dtype: np.dtype) -> Any:
    if combine is ew.add:
        return 0
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (-(2**63), 2**63 - 1)
    return lowest if combine is ew.maximum else highest


def lanes_for(dtypes: Sequence[np.dtype]) -> int:
    floats = [dtype.itemsize for dtype in dtypes if dtype.kind == "f"]
    return VECTOR_BYTES // min(floats, default=8)


def merged_axes(order: Sequence[int], shape: Shape, strides: Iterable[Shape]) -> list[tuple[int, int]]:
    """Loops, as (size, axis), for axes in this order. Neighbours that are one run in every view become one."""
    strides, loops = set(strides), []  # type: ignore[var-annotated]
    for axis in order:
        if loops and all(s[loops[-1][1]] == s[axis] * shape[axis] for s in strides):
            loops[-1] = (loops[-1][0] * shape[axis], axis)
        else:
            loops.append((shape[axis], axis))
    return loops


def operands_of(computes: Sequence[Compute], writes: Sequence[Write]) -> list[Operand]:
    lookups = [c.lookup for c in computes] + [w.lookup for w in writes]
    return [
        *(arg for item in computes for arg in item.args),
        *(write.value for write in writes),
        *(x.index_ for x in lookups if x),
    ]


@dataclass(eq=False)
class Kernel(Step):
    shape: Shape
    order: Sequence[int]  # of the axes, from the outermost loop
    computes: Sequence[Compute]
    writes: Sequence[Write]

    def __post_init__(self) -> None:
        self.loads = [x for x in dict.fromkeys(operands_of(self.computes, self.writes)) if isinstance(x, View)]
        self.loops = merged_axes(self.order, self.shape, (view.strides for view in self.views()))
        widest = lanes_for([view.dtype for view in self.views()] + [c.expr.dtype for c in self.computes])
        scalar = not self.loops or any(write.lookup for write in self.writes)  # lanes could hit one element
        self.lanes = 1 if scalar else min(widest, 1 << (self.loops[-1][0] - 1).bit_length())
        per_vector = sum(cycles(c.expr) for c in self.computes) / 2 + len(self.loads) + 2 * len(self.writes)
        self.work = math.prod(self.shape) / self.lanes * per_vector + 10
        # A long innermost loop is cut into strips, which go outermost. What the other loops reuse then stays cached.
        self.in_strips = len(self.loops) > 1 and self.loops[-1][0] >= _STRIPS_FROM
        self.chunk = 0  # steps of the outermost loop in one chunk; 0 for no chunks

    @property
    def outermost(self) -> tuple[int, int]:
        return self.loops[-self.in_strips]

    def views(self) -> Iterable[View]:
        return [*self.loads, *(write.target for write in self.writes)]

    def split(self, area: Area) -> list[Step]:
        """This kernel in chunks that threads can share, with the steps that its reductions then need."""
        targets = [write.target.buffer for write in self.writes if write.combine]
        if not self.loops or any(write.lookup for write in self.writes) or len(set(targets)) < len(targets):
            return [self]
        size, axis = self.outermost
        if any(0 < write.target.strides[axis] <= write.target.sliding_stride for write in self.writes):
            return [self]  # chunks would overlap
        unit = _STRIP if self.in_strips else self.lanes if len(self.loops) == 1 else 1
        wanted = 1 << int(min(max(self.work / _CHUNK_CYCLES, 1), _MOST_CHUNKS)).bit_length() - 1
        chunk = math.ceil(size / wanted / unit) * unit
        if chunk >= size:
            return [self]
        self.chunk, chunks = chunk, math.ceil(size / chunk)
        before: list[Step] = []
        after: list[Step] = []
        writes = list(self.writes)
        for k, write in enumerate(writes):
            target = write.target
            if write.combine and target.strides[axis] == 0:
                kept = [a for a in self.order if target.strides[a]]
                shape = tuple(self.shape[a] for a in kept)
                row = math.ceil(math.prod(shape) / 16) * 16  # so that no two chunks share a cache line
                parts = View.new(area, target.dtype, (chunks, row)).window((range(math.prod(shape)),))
                parts = parts.with_axes((chunks, *shape), (row, *View.dense(parts.buffer, parts.dtype, shape).strides))
                strides = dict(zip(kept, parts.strides[1:]))
                own = parts.with_axes(self.shape, (strides.get(a, 0) for a in range(len(self.shape))))
                writes[k] = write._replace(target=own, chunk_stride=row)
                final = target.picked(kept).broadcast(parts.shape)
                before.append(Fill(parts, neutral(write.combine, target.dtype)))
                after.append(Kernel(parts.shape, range(len(parts.shape)), [], [Write(parts, final, write.combine)]))
        self.writes = writes
        return [*before, self, *after]

    def emit(self, f: Function, out: Emission) -> None:
        g = out.module.function(PARAMS)
        _Emitter(self, g).run()
        out.spread(f, g, math.ceil(self.outermost[0] / self.chunk) if self.chunk else 1)


class _Emitter:
    def __init__(self, kernel: Kernel, f: Function) -> None:
        self.kernel, self.f, self.lanes = kernel, f, Operations(f, kernel.lanes)
        self.bases = {view: view.base(f) for view in kernel.views()}
        # A reduction stays in a register from the loop within which its target no longer moves.
        self.held_from = {k: self._depth(write.target) for k, write in enumerate(kernel.writes) if not write.lookup}
        self.registers: dict[int, str] = {}

    def _depth(self, view: View) -> int:
        return max((d + 1 for d, (_, axis) in enumerate(self.kernel.loops) if view.strides[axis]), default=0)

    def _address(self, view: View, indices: Sequence[Index], chunk_stride: int = 0) -> str:
        f, (pointer, offset) = self.f, self.bases[view]
        terms = [(i, view.strides[axis]) for i, (_, axis) in zip(indices, self.kernel.loops)]
        return f.advance(f.advance(pointer, f.affine(("%chunk", chunk_stride), *terms), view.dtype.itemsize), offset)

    def _stride(self, view: View) -> int:
        return view.strides[self.kernel.loops[-1][1]] if self.kernel.loops else 0

    def run(self) -> None:
        kernel, f = self.kernel, self.f
        self.spans: list[tuple[Index, Index]] = [(0, size) for size, _ in kernel.loops]
        if kernel.chunk:
            start = f.affine(("%chunk", kernel.chunk))
            self.spans[-kernel.in_strips] = start, f.least(f.affine((start, 1), plus=kernel.chunk), kernel.outermost[0])
        if not kernel.in_strips:
            return self.nest([])
        with f.loop(*self.spans[-1], _STRIP) as first:
            self.spans[-1] = first, f.least(f.affine((first, 1), plus=_STRIP), kernel.outermost[0])
            self.nest([])

    def nest(self, indices: list[Index]) -> None:
        kernel, f, lanes, depth = self.kernel, self.f, self.lanes, len(indices)
        if depth == len(kernel.loops):
            return self._body(indices)
        held = [(k, kernel.writes[k]) for k, start in self.held_from.items() if start == depth]
        for k, (_, target, combine, *_) in held:
            assert combine is not None
            self.registers[k] = f.variable(
                lanes.type(target.dtype), lanes.number(neutral(combine, target.dtype), target.dtype)
            )

        size, innermost = kernel.loops[depth][0], depth == len(kernel.loops) - 1
        with f.loop(*self.spans[depth], lanes.count if innermost else 1) as i:
            if not innermost:
                poll_in_loop(f, i, size, kernel.work / math.prod(n for n, _ in kernel.loops[: depth + 1]))
            if innermost and size % lanes.count:
                lanes.mask = f.first_lanes(f.affine((i, -1), plus=size), lanes.count)
            self.nest([*indices, i])

        for k, write in held:
            assert write.combine is not None
            total = f.fresh(f"load {lanes.type(write.target.dtype)}, ptr {self.registers[k]}")
            self._write(Lanes(f, 1), write, lanes.across(write.combine, total, write.target.dtype), indices)

    def _body(self, indices: list[Index]) -> None:
        f, lanes = self.f, self.lanes
        values: dict[Operand, str] = {}

        def value(x: Operand) -> str:
            if x not in values:
                if isinstance(x, View):
                    values[x] = lanes.load(self._address(x, indices), x.dtype, self._stride(x))
                else:
                    assert x.op is CONSTANT, x
                    values[x] = lanes.number(value_of(x).item(), x.dtype)
            return values[x]

        def offsets(lookup: Lookup) -> str:
            index = lanes.binary(ew.maximum, value(lookup.index_), lanes.number(0, INT), INT)
            index = lanes.binary(ew.minimum, index, lanes.number(lookup.size - 1, INT), INT)
            return lanes.binary(ew.multiply, index, lanes.number(lookup.stride, INT), INT)

        # Each write follows its value at once, which keeps few registers in use.
        waiting: dict[Operand | None, list[int]] = {}
        computed = {compute.expr for compute in self.kernel.computes}
        for k, write in enumerate(self.kernel.writes):
            waiting.setdefault(write.value if write.value in computed and not write.lookup else None, []).append(k)

        def flush(ready: Operand | None) -> None:
            for k in waiting.get(ready, ()):
                write = self.kernel.writes[k]
                x, dtype = value(write.value), write.target.dtype
                if k not in self.registers:
                    self._write(lanes, write, x, indices, offsets(write.lookup) if write.lookup else 0)
                    continue
                assert write.combine is not None
                before = f.fresh(f"load {lanes.type(dtype)}, ptr {self.registers[k]}")
                after = lanes.binary(write.combine, before, x, dtype)
                after = lanes.select(lanes.mask, after, before, dtype) if lanes.mask else after
                f.do(f"store {lanes.type(dtype)} {after}, ptr {self.registers[k]}")

        for e, args, lookup in self.kernel.computes:
            if lookup is None:
                values[e] = lanes.apply(e, [value(arg) for arg in args])
            else:
                table = args[0]
                assert isinstance(table, View)
                values[e] = lanes.load(self._address(table, indices), e.dtype, self._stride(table), offsets(lookup))
            flush(e)
        flush(None)

    def _write(self, lanes: Lanes, write: Write, x: str, indices: Sequence[Index], offset: Index = 0) -> None:
        target, stride = write.target, self._stride(write.target)
        pointer = self.f.advance(self._address(target, indices, write.chunk_stride), offset, target.dtype.itemsize)
        if write.combine is not None:
            x = lanes.binary(write.combine, lanes.load(pointer, target.dtype, stride), x, target.dtype)
        lanes.store(x, pointer, target.dtype, stride)
