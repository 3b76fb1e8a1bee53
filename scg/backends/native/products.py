"""Matrix products, up to the size at which BLAS is better.

BLAS would need its own threads, which would fight ours, and a call costs more than a small product takes.
So these use the classic scheme: a panel of B is packed into the first-level cache, and a block of C stays
in registers while A streams past.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from scg.backends.native.interpreter import poll_in_loop
from scg.backends.native.lanes import Lanes
from scg.backends.native.llvm import VECTOR_BYTES, Function, Index, Module
from scg.backends.native.memory import PARAMS, View
from scg.backends.native.steps import Emission, Step
from scg.ir.expr import Expr

BLAS_FROM = 2**30  # multiplications in one product
_PANEL_BYTES = 32 * 1024
_CHUNK_CYCLES, _ENOUGH_CHUNKS, _MOST_ROWS = 20_000, 4, 768


def suits_blas(e: Expr) -> bool:
    return math.prod(e.shape[-2:]) * e.args[0].shape[-1] >= BLAS_FROM


def lane_use(size: int, lanes: int) -> float:
    return size / (math.ceil(size / lanes) * lanes)


def better_transposed(a: View, b: View) -> bool:
    """Whether to run the vectors down the result's columns, rather than along its rows."""
    rows, columns, lanes = a.shape[-2], b.shape[-1], VECTOR_BYTES // a.dtype.itemsize
    down, along = lane_use(rows, lanes), lane_use(columns, lanes)
    return down > 2 * along or (a.strides[-2] == 1 and rows >= columns and down > along)


@dataclass(eq=False)
class Product(Step):
    """c = a @ b, for stacks of matrices. The rows or the columns of c are contiguous."""

    a: View
    b: View
    c: View

    def __post_init__(self) -> None:
        stack = self.c.shape[:-2]
        self.a, self.b = (x.broadcast(stack + x.shape[-2:]) for x in (self.a, self.b))
        if self.c.strides[-1] != 1:
            swap = [*range(len(stack)), -1, -2]
            self.a, self.b, self.c = (x.picked(swap) for x in (self.b, self.a, self.c))
        self.lanes = VECTOR_BYTES // self.c.dtype.itemsize
        self.vectors = math.ceil(self.c.shape[-1] / self.lanes)
        self.work = math.prod(self.c.shape[:-1]) * self.a.shape[-1] * self.vectors * 0.6

    def views(self) -> Iterable[View]:
        return [self.a, self.b, self.c]

    def emit(self, f: Function, out: Emission) -> None:
        *stack, rows, _ = self.c.shape
        # Panels of nearly equal width, the wider ones first; and as many rows as fill the registers.
        panels = math.ceil(self.vectors / (4 if out.module.wide_registers else 1))
        narrow, wider = divmod(self.vectors, panels)
        height = 8 if out.module.wide_registers and narrow + bool(wider) < 4 else 6
        jobs = math.prod(stack) * panels
        wanted = min(self.work // _CHUNK_CYCLES, _ENOUGH_CHUNKS) if out.threaded else 1
        band = math.ceil(rows / max(math.ceil(wanted / jobs), math.ceil(rows / _MOST_ROWS)) / height) * height
        jobs *= (bands := math.ceil(rows / band))
        chunks = int(min(jobs, max(self.work // _CHUNK_CYCLES, 1), 256))

        g = out.module.function(PARAMS)
        packed = g.variable(f"[{_PANEL_BYTES} x i8]")
        per_chunk = math.ceil(jobs / chunks)
        first = g.affine(("%chunk", per_chunk))
        with g.loop(first, g.least(g.affine((first, 1), plus=per_chunk), jobs)) as job:
            poll_in_loop(g, job, jobs, self.work / jobs)
            *matrix, which_band, panel = _digits(g, job, [*stack, bands, panels])
            top = g.affine((which_band, band))
            bottom = g.least(g.affine((top, 1), plus=band), rows)
            left = g.affine((panel, narrow * self.lanes), (g.least(panel, wider), self.lanes))
            for width, test in [(narrow, "sge"), (narrow + 1, "slt")][: 1 + bool(wider)]:
                with g.when(g.pure(f"icmp {test} i64 {panel}, {wider}")):
                    self._panel(g, packed, matrix, top, bottom, left, width, height)
        out.spread(f, g, math.ceil(jobs / per_chunk))

    def _panel(
        self,
        f: Function,
        packed: str,
        matrix: list[Index],
        top: Index,
        bottom: Index,
        left: Index,
        width: int,
        height: int,
    ) -> None:
        a, b, c, dtype = self.a, self.b, self.c, self.c.dtype
        inner, (rows, columns) = a.shape[-1], c.shape[-2:]
        depth = math.ceil(inner / math.ceil(inner / (_PANEL_BYTES // (width * VECTOR_BYTES) - self.lanes)))
        remaining = f.affine((left, -1), plus=columns)
        with f.loop(0, inner, depth) as k:
            count = f.least(f.affine((k, -1), plus=inner), depth)
            source = b.address(f, *zip([*matrix, k, left], b.strides))
            pack = f.module.shared(_packer, dtype, width, *b.strides[-2:])
            f.do(f"call void {pack}(ptr {packed}, ptr {source}, i64 {count}, i64 {remaining})")
            with f.loop(top, bottom, height) as i:
                pointers = (
                    packed,
                    a.address(f, *zip([*matrix, i, k], a.strides)),
                    c.address(f, *zip([*matrix, i, left], c.strides)),
                )
                numbers = *a.strides[-2:], c.strides[-2], count, remaining, k
                operands = ", ".join([*(f"ptr {p}" for p in pointers), *(f"i64 {n}" for n in numbers)])
                for block, test in ((height * (rows >= height), "sle"), (rows % height, "sgt")):
                    if block:
                        with f.when(f.pure(f"icmp {test} i64 {i}, {rows - height}")):
                            f.do(f"call void {f.module.shared(_multiplier, dtype, block, width)}({operands})")


def _digits(f: Function, number: Index, sizes: list[int]) -> list[Index]:
    digits: list[Index] = []
    for size in reversed(sizes):
        digits.append(0 if size == 1 else f.pure(f"urem i64 {number}, {size}"))
        number = f.pure(f"udiv i64 {number}, {size}")
    return digits[::-1]


def _packer(module: Module, dtype: np.dtype, width: int, row_stride: int, column_stride: int) -> Function:
    """Copies `rows` rows of a panel of B, with zeros past the last column."""
    f = module.function("ptr noalias %packed, ptr %b, i64 %rows, i64 %columns")
    lanes, whole = (Lanes(f, VECTOR_BYTES // dtype.itemsize) for _ in range(2))
    n = lanes.count

    def source(row: Index, column: Index) -> str:
        return f.advance("%b", f.affine((row, row_stride), (column, column_stride)), dtype.itemsize)

    if row_stride == 1 != column_stride:  # square blocks, turned over in registers
        with f.loop(0, width) as v, f.loop(0, "%rows", n) as k:
            lanes.mask, last = (
                f.first_lanes(f.affine((k, -1), plus="%rows"), n),
                f.affine(("%columns", 1), plus=-1),
            )
            block = [lanes.load(source(k, f.least(f.affine((v, n), plus=j), last)), dtype) for j in range(n)]
            for j, vector in enumerate(_transposed(f, block, lanes.type(dtype))):
                whole.store(
                    vector,
                    f.advance("%packed", f.affine((k, width), (v, 1), plus=j * width), VECTOR_BYTES),
                    dtype,
                )
        return f
    with f.loop(0, "%rows") as k:
        for v in range(width):
            lanes.mask = f.first_lanes(f.affine(("%columns", 1), plus=-v * n), n) if v == width - 1 else None
            vector = lanes.load(source(k, v * n), dtype, column_stride)
            whole.store(vector, f.advance("%packed", f.affine((k, width), plus=v), VECTOR_BYTES), dtype)
    return f


def _transposed(f: Function, vectors: list[str], type_: str) -> list[str]:
    """Interleaving the first half with the second, log₂ n times, transposes n vectors of n."""
    n = len(vectors)
    picks = [", ".join(f"i32 {start + k // 2 + n * (k % 2)}" for k in range(n)) for start in (0, n // 2)]
    for _ in range(n.bit_length() - 1):
        pairs = zip(vectors[: n // 2], vectors[n // 2 :])
        vectors = [
            f.pure(f"shufflevector {type_} {x}, {type_} {y}, <{n} x i32> <{pick}>") for x, y in pairs for pick in picks
        ]
    return vectors


def _multiplier(module: Module, dtype: np.dtype, height: int, width: int) -> Function:
    """A block of C: `height` rows of `width` vectors. If `done` terms came before, it adds to them."""
    f = module.function(
        "ptr %packed, ptr %a, ptr %c, i64 %a_row, i64 %a_column, i64 %c_row, i64 %terms, i64 %columns, i64 %done"
    )
    lanes, edge = (Lanes(f, VECTOR_BYTES // dtype.itemsize) for _ in range(2))
    t, size = lanes.type(dtype), dtype.itemsize
    edge.mask = f.first_lanes(f.affine(("%columns", 1), plus=(1 - width) * lanes.count), lanes.count)
    sums = {(i, v): f.variable(t, "zeroinitializer") for i in range(height) for v in range(width)}

    def in_c(i: int, v: int) -> tuple[Lanes, str]:
        return edge if v == width - 1 else lanes, f.advance("%c", f.affine(("%c_row", i), plus=v * lanes.count), size)

    with f.when(f.pure("icmp ne i64 %done, 0")):
        for (i, v), total in sums.items():
            access, pointer = in_c(i, v)
            f.do(f"store {t} {access.load(pointer, dtype)}, ptr {total}")
    with f.loop(0, "%terms") as k:
        row = [
            lanes.load(f.advance("%packed", f.affine((k, width), plus=v), VECTOR_BYTES), dtype) for v in range(width)
        ]
        column = f.advance("%a", f.pure(f"mul nsw i64 {k}, %a_column"), size)
        for i in range(height):
            factor = lanes.load(f.advance(column, f.affine(("%a_row", i)), size), dtype, stride=0)
            for v in range(width):
                total = lanes.intrinsic("fma", dtype, factor, row[v], f.fresh(f"load {t}, ptr {sums[i, v]}"))
                f.do(f"store {t} {total}, ptr {sums[i, v]}")
    for (i, v), total in sums.items():
        access, pointer = in_c(i, v)
        access.store(f.fresh(f"load {t}, ptr {total}"), pointer, dtype)
    return f
