"""Fills an array with noise."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from scg.backends.native.lanes import Lanes
from scg.backends.native.llvm import Function, Module, literal, ramp
from scg.backends.native.memory import PARAMS, View
from scg.backends.native.operations import Operations, traced
from scg.backends.native.steps import Emission, Step
from scg.ir import elementwise as ew
from scg.ir.expr import BITS, FLOAT32, FLOAT64, INT, Expr
from scg.ir.noise import LANES, per_block, variates

_CHUNK = 8192  # numbers that are worth a thread's while
_VARIATES = {
    (kind, dtype): functools.partial(variates, kind, dtype)
    for kind in ("uniform", "normal")
    for dtype in (FLOAT32, FLOAT64)
}


@dataclass(eq=False)
class Draw(Step):
    """A kernel of its own, as a block of the generator gives numbers for several vectors."""

    expr: Expr
    key: View
    start: View
    result: View

    def __post_init__(self) -> None:
        self.work = self.expr.size * (4 if self.expr.attr[0] == "normal" else 1.5)

    def views(self) -> Iterable[View]:
        return [self.key, self.start, self.result]

    def emit(self, f: Function, out: Emission) -> None:
        kind, stream, _, dtype = self.expr.attr
        size = self.expr.size
        length = max(math.ceil(size / _CHUNK / 32), 1) * _CHUNK
        chunks = math.ceil(size / length) if out.threaded else 1
        g = f if chunks == 1 else out.module.function(PARAMS)
        first = 0 if chunks == 1 else g.affine(("%chunk", length))
        count = size if chunks == 1 else g.least(g.affine((first, -1), plus=size), length)
        start = g.affine((first, 1), plus=self.start.read(g))
        numbers = [self.key.read(g), literal(stream, BITS), start, count]
        g.call(out.module.shared(_generator, kind, dtype), [self.result.address(g, (first, 1))], numbers)
        if chunks > 1:
            out.spread(f, g, chunks)


def _generator(module: Module, kind: str, dtype: np.dtype) -> Function:
    """Writes `count` numbers of a stream, from position `start`."""
    f = module.function("ptr %result, i64 %key, i64 %stream, i64 %start, i64 %count")
    n, row = min(2 * module.target.lanes(BITS), LANES), LANES * per_block(dtype)
    lanes, key, stream = Operations(f, n), *(f.splat(x, "i64", n) for x in ("%key", "%stream"))
    lanes.is_tame = True
    numbers = traced(_VARIATES[kind, dtype], dtype, BITS, BITS, BITS)
    end = f.affine(("%start", 1), plus="%count")
    with f.loop(f.pure(f"and i64 %start, {-row}"), end, row) as position, f.loop(0, LANES, n) as lane:
        first_block = f.splat(f.affine((f.pure(f"udiv i64 {position}, {per_block(dtype)}"), 1), plus=lane), "i64", n)
        for k, value in enumerate(
            lanes.replay(numbers, [lanes.binary(ew.add, first_block, ramp(n), BITS), stream, key])
        ):
            index = f.affine((position, 1), (lane, 1), ("%start", -1), plus=k * LANES)
            pointer = f.advance("%result", index, dtype.itemsize)
            # Unsigned comparisons are also false below zero.
            first, last = (f.pure(f"icmp ult i64 {f.affine((index, 1), plus=j)}, %count") for j in (0, n - 1))
            inside = f.pure(f"and i1 {first}, {last}")
            with f.when(inside):
                lanes.store(value, pointer, dtype)
            with f.when(f.pure(f"xor i1 {inside}, true")):
                indices, edge = lanes.binary(ew.add, f.splat(index, "i64", n), ramp(n), INT), Lanes(f, n)
                edge.mask = lanes.binary(ew.less, indices, f.splat("%count", "i64", n), BITS)
                with f.when(lanes.any(edge.mask)):
                    edge.store(value, pointer, dtype)
    return f
