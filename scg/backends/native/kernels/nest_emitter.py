"""Writes the code of a loop nest.

Loop remainders use an overlapping final vector, because masked stores are many times slower on some CPUs. Sums leave
out the lanes that it repeats.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from scg.backends.native.codegen.cpython import poll_in_loop
from scg.backends.native.codegen.elementwise import ElementwiseBuilder
from scg.backends.native.codegen.llvm import Function, Index
from scg.backends.native.codegen.memory import View
from scg.backends.native.codegen.vectors import VectorBuilder
from scg.backends.native.kernels.loop_nest import JAM_STEPS, Lookup, LoopNest, Operand, Write, reduction_identity
from scg.ir.expr import BOOL, CONSTANT, FLOAT32, FLOAT64, INT, Primitive, value_of
from scg.ir.ops import elementwise as ew

_NARROW_STEPS, _SHORT_RUN = 64, 8  # vectors


class NestEmitter:
    """Writes one chunk of a loop nest into a function. Its tables are keyed by a write's position in the kernel."""

    def __init__(self, kernel: LoopNest, f: Function) -> None:
        used = min(kernel.lanes, kernel.loops[-1][0]) if kernel.loops else 1
        self.kernel, self.f, self.vec = kernel, f, ElementwiseBuilder(f, kernel.lanes, used)
        self.bases = {view: view.base(f) for view in kernel.views()}
        # A reduction stays in a register from the loop within which its target no longer moves.
        self.register_depth = {
            k: self._depth(write.target) for k, write in enumerate(kernel.writes) if not write.lookup
        }
        self.jammed = [k for k, write in enumerate(kernel.writes) if kernel.is_jammed(write)]
        self.registers: dict[int, str] = {}
        # Widening each term of a sum is slow. So a few steps' worth of float32 or booleans is first added as it is.
        casts: dict[Operand, Operand] = {
            c.expr: c.args[0] for c in kernel.computes if c.expr.op is ew.CAST and c.expr.dtype in (FLOAT64, INT)
        }
        self.narrow_terms = {
            k: source
            for k, write in enumerate(kernel.writes)
            if write.combine is ew.add
            and kernel.dtype == FLOAT32
            and (self.register_depth.get(k, math.inf) < len(kernel.loops) or k in self.jammed)
            if (source := casts.get(write.value)) is not None
            and (source.dtype == BOOL or (source.dtype, write.value.dtype) == (FLOAT32, FLOAT64))
        }
        self.narrow_sums: dict[int, str] = {}
        self.new_lanes: str | None = None  # a mask of the lanes that do not repeat others, if some may
        self.is_last: str | None = None  # in a short loop, whether this is the overlapping final vector

    def _depth(self, view: View) -> int:
        """Return the number of outer loops that settle the view's address. Within the others it stays the same."""
        return max((d + 1 for d, (_, axis) in enumerate(self.kernel.loops) if view.strides[axis]), default=0)

    def _address(self, view: View, indices: Sequence[Index], chunk_stride: int = 0) -> str:
        f, (pointer, offset) = self.f, self.bases[view]
        terms = [(i, view.strides[axis]) for i, (_, axis) in zip(indices, self.kernel.loops)]
        return f.advance(f.advance(pointer, f.affine(("%chunk", chunk_stride), *terms), view.dtype.itemsize), offset)

    def _stride(self, view: View) -> int:
        """Return the view's stride along the vector axis."""
        return view.strides[self.kernel.loops[-1][1]] if self.kernel.loops else 0

    def run(self) -> None:
        """Emit the whole nest, for the range of its outermost loop that the chunk covers."""
        kernel, f = self.kernel, self.f
        self.spans: list[tuple[Index, Index]] = [(0, size) for size, _ in kernel.loops]
        if kernel.chunk:
            start = f.affine(("%chunk", kernel.chunk))
            self.spans[0] = start, f.smin(f.affine((start, 1), plus=kernel.chunk), kernel.loops[0][0])
        self.nest([])

    def nest(self, indices: list[Index]) -> None:
        """Emit the loops inside those whose indices are given, with the reductions that stay in registers over them."""
        kernel, f, vec, depth = self.kernel, self.f, self.vec, len(indices)
        if depth == len(kernel.loops):
            return self._body(indices)
        held = [(k, kernel.writes[k]) for k, start in self.register_depth.items() if start == depth]
        for k, (_, target, combine, *_) in held:
            assert combine is not None
            dtype = FLOAT64 if k in self.narrow_terms else target.dtype
            self.registers[k] = f.variable(vec.type(dtype), vec.number(reduction_identity(combine, dtype), dtype))

        if depth == len(kernel.loops) - 1:
            self._innermost(indices)
        else:
            step = JAM_STEPS if depth == kernel.jammed_depth else 1
            with f.loop(*self.spans[depth], step) as i:
                sizes = [size for size, _ in kernel.loops[: depth + 1]]
                poll_in_loop(f, i, sizes[-1], kernel.work / math.prod(sizes), step)
                self.nest([*indices, i])

        for k, write in held:
            assert write.combine is not None
            dtype, scalar = FLOAT64 if k in self.narrow_terms else write.target.dtype, VectorBuilder(f, 1)
            total = vec.reduce(write.combine, f.fresh(f"load {vec.type(dtype)}, ptr {self.registers[k]}"), dtype)
            pointer = self._address(write.target, indices, write.chunk_stride)
            self._write(scalar, write, scalar.convert(total, dtype, write.target.dtype), pointer)

    def _innermost(self, indices: list[Index]) -> None:
        """Emit the vector loop. After each block of it, float32 sums are widened to float64, to keep their digits."""
        f, vec, size, (start, stop) = self.f, self.vec, self.kernel.loops[-1][0], self.spans[-1]
        across = [k for k in self.narrow_terms if k not in self.jammed]
        block = vec.count * _NARROW_STEPS // (1 if self.kernel.jammed_depth is None else JAM_STEPS)
        block *= bool(across) and size > block
        with f.loop(start, stop, block) if block else contextlib.nullcontext(start) as first:
            self.narrow_sums = {k: f.variable(vec.type(FLOAT32), "zeroinitializer") for k in across}
            with f.loop(first, f.smin(f.affine((first, 1), plus=block), stop) if block else stop, vec.count) as i:
                if size < vec.count:
                    self.new_lanes = f.first_lanes(size, vec.count)
                elif size % vec.count:  # the final vector overlaps the one before
                    self.new_lanes = f.first_lanes(f.affine((i, -1), plus=size), vec.count, from_end=True)
                    if size < _SHORT_RUN * vec.count:
                        self.is_last = f.pure(f"icmp sgt i64 {i}, {size - vec.count}")
                    i = f.smin(i, size - vec.count)
                with self._jammed_block([*indices, i]) as inner:
                    self._body(inner)
            for k, short in self.narrow_sums.items():
                part = vec.convert(f.fresh(f"load {vec.type(FLOAT32)}, ptr {short}"), FLOAT32, FLOAT64)
                self._accumulate(self.registers[k], ew.add, part, FLOAT64)

    @contextlib.contextmanager
    def _jammed_block(self, indices: list[Index]) -> Iterator[list[Index]]:
        """Loop over the block of the jammed loop that starts at these indices, and then write what it has reduced."""
        f, vec, depth = self.f, self.vec, self.kernel.jammed_depth
        if depth is None:
            yield indices
            return
        held = [(k, self.kernel.writes[k]) for k in self.jammed]
        dtypes = {k: FLOAT32 if k in self.narrow_terms else write.target.dtype for k, write in held}
        for k, write in held:
            start = vec.number(reduction_identity(write.combine, dtypes[k]), dtypes[k])
            self.registers[k] = f.variable(vec.type(dtypes[k]), start)
        first = indices[depth]
        with f.loop(first, f.smin(f.affine((first, 1), plus=JAM_STEPS), self.spans[depth][1])) as i:
            yield [*indices[:depth], i, *indices[depth + 1 :]]
        for k, write in held:
            x = f.fresh(f"load {vec.type(dtypes[k])}, ptr {self.registers[k]}")
            x = vec.convert(
                x if write.overwrites else self._without_repeats(write, x, dtypes[k]), dtypes[k], write.target.dtype
            )
            self._write(vec, write, x, self._address(write.target, indices, write.chunk_stride))

    def _without_repeats(self, write: Write, x: str, dtype: np.dtype) -> str:
        """Return the terms of a sum, with zeros in the lanes that repeat others."""
        if write.combine is ew.add and self.new_lanes:
            return self.vec.select(self.new_lanes, x, self.vec.number(0, dtype), dtype)
        return x

    def _accumulate(self, register: str, combine: Primitive, x: str, dtype: np.dtype) -> None:
        f, t = self.f, self.vec.type(dtype)
        f.do(f"store {t} {self.vec.binary(combine, f.fresh(f'load {t}, ptr {register}'), x, dtype)}, ptr {register}")

    def _body(self, indices: list[Index]) -> None:
        """Emit the loads, operations and writes for one vector."""
        f, vec = self.f, self.vec
        values: dict[Operand, str] = {}

        def value(x: Operand) -> str:
            if x not in values:
                if isinstance(x, View):
                    values[x] = vec.load(self._address(x, indices), x.dtype, self._stride(x))
                else:
                    assert x.op is CONSTANT, x
                    values[x] = vec.number(value_of(x).item(), x.dtype)
            return values[x]

        def locate(view: View, lookup: Lookup) -> tuple[str, list[Index] | None]:
            """Return a lookup's address, and each lane's offset from it unless all lanes have one index."""
            index, pointer, scalar = lookup.index_, self._address(view, indices), VectorBuilder(f, 1)
            if isinstance(index, View):
                addresses = vec.addresses(self._address(index, indices), INT, self._stride(index))
                found = [scalar.load(x, INT) for x in dict.fromkeys(addresses)]
            else:
                found = vec.extract(value(index), INT)[: 1 if index.op is CONSTANT else None]
            inside = (f.smin(f.smax(x, 0), lookup.size - 1) for x in found)
            offsets = [f.affine((x, lookup.stride)) for x in inside]
            return (
                (pointer, offsets) if len(offsets) > 1 else (f.advance(pointer, offsets[0], view.dtype.itemsize), None)
            )

        # Each write follows its value at once, which keeps few registers in use.
        waiting: dict[Operand | None, list[int]] = {}
        computed = {compute.expr for compute in self.kernel.computes}
        for k, write in enumerate(self.kernel.writes):
            waiting.setdefault(write.value if write.value in computed and not write.lookup else None, []).append(k)

        def flush(ready: Operand | None) -> None:
            for k in waiting.get(ready, ()):
                write = self.kernel.writes[k]
                if k in self.narrow_terms:
                    x, dtype = vec.convert(value(self.narrow_terms[k]), self.narrow_terms[k].dtype, FLOAT32), FLOAT32
                else:
                    x, dtype = value(write.value), write.target.dtype
                x = x if k in self.jammed else self._without_repeats(write, x, dtype)
                if write.combine and k in self.registers:
                    self._accumulate(self.narrow_sums.get(k) or self.registers[k], write.combine, x, dtype)
                elif write.lookup:
                    self._write(vec, write, x, *locate(write.target, write.lookup))
                else:
                    self._write(vec, write, x, self._address(write.target, indices, write.chunk_stride))

        for e, args, lookup in self.kernel.computes:
            if lookup is None:
                values[e] = vec.apply(e, [value(arg) for arg in args])
            else:
                table = args[0]
                assert isinstance(table, View)
                pointer, offsets = locate(table, lookup)
                values[e] = vec.load(pointer, e.dtype, self._stride(table), offsets)
            flush(e)
        flush(None)

    def _write(
        self, vec: VectorBuilder, write: Write, x: str, pointer: str, offsets: Sequence[Index] | None = None
    ) -> None:
        """Store x at the pointer, or combine it with what is there."""
        dtype, stride = write.target.dtype, self._stride(write.target)
        if vec.count > 1 and (offsets or not stride):  # lanes may hit one element, so they go one by one
            for value, address in zip(vec.extract(x, dtype), vec.addresses(pointer, dtype, stride, offsets)):
                self._write(VectorBuilder(self.f, 1), write, value, address)
            return
        if write.combine is None or write.overwrites:
            return vec.store(x, pointer, dtype, stride)
        f, combine = self.f, write.combine

        def update(part: VectorBuilder, x: str, pointer: str) -> None:
            # The other way round, LLVM makes a maximum into a slow masked store.
            part.store(part.binary(combine, x, part.load(pointer, dtype, stride), dtype), pointer, dtype, stride)

        if vec.count == 1 or stride != 1 or self.is_last is None:
            return update(vec, x, pointer)
        # A load that overlaps a part of the store before it would stall. So the last vector takes its own lanes alone.
        rest = self.kernel.loops[-1][0] % vec.count
        with f.when(self.is_last):
            tail, skipped = VectorBuilder(f, 1 << (rest - 1).bit_length(), rest), vec.count - rest
            picks = [min(skipped + k, vec.count - 1) for k in range(tail.count)]
            own = f.shuffle(vec.type(dtype), x, "poison", picks) if rest > 1 else vec.extract(x, dtype)[-1]
            update(tail, own, f.advance(pointer, skipped, dtype.itemsize))
        with f.when(f.pure(f"xor i1 {self.is_last}, true")):
            update(vec, x, pointer)
