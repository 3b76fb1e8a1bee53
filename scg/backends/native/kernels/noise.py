"""Fills an array with random numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from scg.backends.formulas import noise_formula, trace_formula
from scg.backends.native.codegen.elementwise import ElementwiseBuilder
from scg.backends.native.codegen.llvm import Function, Index, Module, literal, ramp
from scg.backends.native.codegen.memory import PARAMS, View
from scg.backends.native.kernels.statements import Emission, Statement
from scg.ir.expr import BITS, Expr
from scg.ir.ops import elementwise as ew
from scg.ir.ops.noise import LANES, box_muller, per_block

_CHUNK = 8192  # numbers that are worth a thread's while
_BATCH = 1024  # numbers that are made at a time, in the first-level cache


@dataclass(eq=False)
class NoiseKernel(Statement):
    """One draw, from position `start` of its stream. It is not fused, as a Philox block fills several vectors."""

    expr: Expr
    key: View
    start: View
    result: View

    def __post_init__(self) -> None:
        self.work = self.expr.size * (4 if self.expr.attr.kind == "normal" else 1.5)

    def views(self) -> Iterable[View]:
        return [self.key, self.start, self.result]

    @property
    def _chunk_length(self) -> int:
        return max(math.ceil(self.expr.size / _CHUNK / 32), 1) * _CHUNK

    def chunks(self, threaded: bool) -> int:
        return math.ceil(self.expr.size / self._chunk_length) if threaded else 1

    def emit(self, f: Function, out: Emission) -> None:
        kind, stream, _, dtype = self.expr.attr
        size = self.expr.size
        length, chunks = self._chunk_length, self.chunks(out.threaded)
        g = f if chunks == 1 else out.module.function(PARAMS)
        first = 0 if chunks == 1 else g.affine(("%chunk", length))
        count = size if chunks == 1 else g.smin(g.affine((first, -1), plus=size), length)
        start = g.affine((first, 1), plus=self.start.read(g))
        numbers = [self.key.read(g), literal(stream, BITS), start, count]
        g.call(out.module.shared(_generator, kind, dtype), [self.result.address(g, (first, 1))], numbers)
        if chunks > 1:
            out.parallel_for(f, g, chunks)


def _generator(module: Module, kind: str, dtype: np.dtype) -> Function:
    """Write the function that stores `count` numbers of a stream, from position `start`.

    Uniforms become normals in a second pass. In one, the chain of instructions is too long for the CPU to overlap.
    """
    f = module.function("ptr %result, i64 %key, i64 %stream, i64 %start, i64 %count")
    size, row = dtype.itemsize, LANES * per_block(dtype)
    batch, end = f.variable(f"[{_BATCH * size} x i8]"), f.affine(("%start", 1), plus="%count")
    n = min(4 * module.target.lanes(BITS), LANES)
    vec, key, stream = ElementwiseBuilder(f, n), *(f.splat(x, "i64", n) for x in ("%key", "%stream"))
    with f.loop(f.pure(f"and i64 %start, {-row}"), end, _BATCH) as first:

        def address(position: Index, lane: Index = 0, vector: int = 0) -> str:
            return f.advance(batch, f.affine((position, 1), (first, -1), (lane, 1), plus=vector * LANES), size)

        start, stop = f.smax(first, "%start"), f.smin(f.affine((first, 1), plus=_BATCH), end)
        with f.loop(first, stop, row) as position, f.loop(0, LANES, n) as lane:
            block = f.splat(f.affine((f.pure(f"udiv i64 {position}, {per_block(dtype)}"), 1), plus=lane), "i64", n)
            formula = noise_formula("uniform", dtype)
            for k, x in enumerate(vec.emit_formula(formula, [vec.binary(ew.add, block, ramp(n), BITS), stream, key])):
                vec.store(x, address(position, lane, k), dtype)
        if kind == "normal":
            vec = ElementwiseBuilder(f, min(2 * module.target.lanes(dtype), LANES))
            vec.finite_math = True
            pairs = f.loop(f.pure(f"and i64 {start}, {-2 * LANES}"), stop, 2 * LANES)
            with pairs as position, f.loop(0, LANES, vec.count) as lane:
                addresses = [address(position, lane, k) for k in range(2)]
                normals = vec.emit_formula(
                    trace_formula(box_muller, dtype, dtype, dtype), [vec.load(x, dtype) for x in addresses]
                )
                for x, pointer in zip(normals, addresses):
                    vec.store(x, pointer, dtype)
        target = f.advance("%result", f.affine((start, 1), ("%start", -1)), size)
        f.copy(target, address(start), f.affine((stop, size), (start, -size)))
    return f
