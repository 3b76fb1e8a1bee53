"""Matrix products (GEMM) of under 2³⁰ multiplications, with our own kernel and threads. Larger ones go to BLAS.

BLAS's threads would fight ours, and its call costs more than a small product takes. The threshold itself is not tuned.

The scheme is the classic one: a panel of B's columns stays in the first-level cache, and a block of C in registers,
while A streams past.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from scg.backends.native.codegen.cpython import poll_in_loop
from scg.backends.native.codegen.llvm import Function, Index, Target
from scg.backends.native.codegen.memory import PARAMS, View
from scg.backends.native.kernels.microkernels import microkernel, packer, panel_start
from scg.backends.native.kernels.statements import Emission, Statement
from scg.ir.expr import Expr

BLAS_FROM = 2**30  # multiplications in one product
_PANEL_BYTES = 24 * 1024
_CHUNK_CYCLES, _ENOUGH_CHUNKS, _MOST_ROWS = 8_000, 4, 768
_CYCLES_PER_RESULT, _CYCLES_TO_TRANSPOSE = 6, 4  # for a vector: to store and later use it; to transpose it


def suits_blas(e: Expr) -> bool:
    """Return whether each product of a `matmul`, as sharding has left it, is large enough for BLAS."""
    return math.prod(e.shape[-2:]) * e.args[0].shape[-1] >= BLAS_FROM


def better_transposed(a: View, b: View, free_to_transpose: tuple[bool, bool], target: Target) -> bool:
    """Return whether to compute cᵀ = bᵀ @ aᵀ, so that the vectors run down the result's columns.

    `free_to_transpose` says, for a and for b, whether a transposed copy would be made outside a loop.
    """
    (rows, inner), columns, lanes = a.shape[-2:], b.shape[-1], target.lanes(a.dtype)

    def cycles(height: int, width: int, is_ready: bool) -> float:
        vectors = math.ceil(width / min(lanes, 1 << width.bit_length() - 1))
        return vectors * (height * (inner / 2 + _CYCLES_PER_RESULT) + inner * _CYCLES_TO_TRANSPOSE * (not is_ready))

    down = cycles(columns, rows, a.strides[-2] == 1 or free_to_transpose[0])
    # Other operands of the kernel that reads the result are likely to lie as A does.
    return down < (1.05 if a.strides[-2] == 1 and rows > inner and columns < 8 * lanes else 0.75) * cycles(
        rows, columns, b.strides[-1] == 1 or free_to_transpose[1]
    )


class _Blocking(NamedTuple):
    """How C is divided into units of work. A unit is `block_rows` rows of one panel of columns."""

    panels: int
    block_rows: int
    units: int
    per_chunk: int  # units


@dataclass(eq=False)
class Gemm(Statement):
    """c = a @ b, or with `add` c += a @ b, for stacks of matrices. The rows or the columns of c are contiguous."""

    a: View
    b: View
    c: View
    add: bool
    target: Target

    def __post_init__(self) -> None:
        stack = self.c.shape[:-2]
        self.a, self.b = (x.broadcast(stack + x.shape[-2:]) for x in (self.a, self.b))
        self.is_transposed = self.c.strides[-1] != 1
        if self.is_transposed:  # cᵀ = bᵀ @ aᵀ
            swap = [*range(len(stack)), -1, -2]
            self.a, self.b, self.c = (x.select_axes(swap) for x in (self.b, self.a, self.c))
        self.lanes = min(self.target.lanes(self.c.dtype), 1 << self.c.shape[-1].bit_length() - 1)
        self.vectors = math.ceil(self.c.shape[-1] / self.lanes)
        self.work = math.prod(self.c.shape[:-1]) * (self.a.shape[-1] + 2) * self.vectors * 0.6

    def views(self) -> Iterable[View]:
        return [self.a, self.b, self.c]

    def _blocking(self, threaded: bool) -> _Blocking:
        *stack, rows, _ = self.c.shape
        panels = math.ceil(self.vectors / 4) if self.target.registers > 16 else max(self.vectors // 2, 1)
        height, columns_of_blocks = self._height(self.vectors // panels), math.prod(stack) * panels
        wanted = min(self.work // _CHUNK_CYCLES, _ENOUGH_CHUNKS) if threaded else 1
        splits = max(math.ceil(wanted / columns_of_blocks), math.ceil(rows / _MOST_ROWS))
        block_rows = math.ceil(rows / splits / height) * height
        units = columns_of_blocks * math.ceil(rows / block_rows)
        chunks = int(min(units, max(self.work // _CHUNK_CYCLES, 1), 64))
        return _Blocking(panels, block_rows, units, math.ceil(units / chunks))

    def chunks(self, threaded: bool) -> int:
        blocking = self._blocking(threaded)
        return math.ceil(blocking.units / blocking.per_chunk)

    def emit(self, f: Function, out: Emission) -> None:
        *stack, rows, _ = self.c.shape
        panels, block_rows, units, per_chunk = self._blocking(out.threaded)
        # Panels of nearly equal width, the wider ones last: the overlapping final vector must stay in its panel.
        (narrow, wider), row_blocks = divmod(self.vectors, panels), math.ceil(rows / block_rows)
        g = out.module.function(PARAMS)
        first = g.affine(("%chunk", per_chunk))
        with g.loop(first, g.smin(g.affine((first, 1), plus=per_chunk), units)) as unit:
            poll_in_loop(g, unit, units, self.work / units)
            *matrix, row_block, panel = g.unravel(unit, [*stack, row_blocks, panels])
            top = g.affine((row_block, block_rows))
            bottom = g.smin(g.affine((top, 1), plus=block_rows), rows)
            left = panel_start(g, panel, self.lanes, narrow, panels - wider)
            for width, test in [(narrow, "slt"), (narrow + 1, "sge")][: 1 + bool(wider)]:
                with g.when(g.pure(f"icmp {test} i64 {panel}, {panels - wider}")):
                    self._panel(g, matrix, top, bottom, block_rows, left, width)
        out.parallel_for(f, g, self.chunks(out.threaded))

    def _height(self, width: int) -> int:
        """Return the rows of a block of C that is `width` vectors wide and fills the registers.

        The rows are spread evenly over the blocks, as a very low one would wait on its own sums.
        """
        rows, most = self.c.shape[-2], min((self.target.registers - 1) // width - 1, 8)
        return math.ceil(rows / math.ceil(rows / most))

    def _panel(
        self, f: Function, matrix: list[Index], top: Index, bottom: Index, block_rows: int, left: Index, width: int
    ) -> None:
        """Emit rows `top` to `bottom` of one panel of C, which starts at column `left` and is `width` vectors wide.

        It takes as many rows of B at a time as fit the cache, and packs them first if they are scattered.
        """
        a, b, c, dtype, height = self.a, self.b, self.c, self.c.dtype, self._height(width)
        inner, (rows, columns), span = a.shape[-1], c.shape[-2:], width * self.lanes
        depth = math.ceil(inner / math.ceil(inner / (_PANEL_BYTES // (span * dtype.itemsize) - self.lanes)))
        last = f.smin(f.affine((left, -1), plus=columns - self.lanes), span - self.lanes)
        scattered = depth * abs(b.strides[-2]) * dtype.itemsize > _PANEL_BYTES and block_rows > 3 * height
        with f.loop(0, inner, depth) as k:
            terms = f.smin(f.affine((k, -1), plus=inner), depth)
            panel = b.address(f, *zip([*matrix, k, left], b.strides)), b.strides[-2], last
            if scattered or b.strides[-1] != 1:
                packed = f.variable(f"[{(depth + self.lanes) * span * dtype.itemsize} x i8]")
                pack = f.module.shared(packer, dtype, self.lanes, width, b.strides[-2] == 1, b.strides[-1])
                f.call(pack, [packed, panel[0]], [*panel[1:], terms])
                panel = packed, span, span - self.lanes
            blocks = f.pure(f"udiv i64 {f.affine((top, -1), plus=bottom)}, {height}")
            rest = f.affine((blocks, height), plus=top)

            def multiply(start: Index, block: int, count: Index) -> None:
                pointers = [
                    panel[0],
                    *(x.address(f, *zip([*matrix, start, j], x.strides)) for x, j in ((a, k), (c, left))),
                ]
                numbers = [*panel[1:], *a.strides[-2:], c.strides[-2], last, terms, count, 1 if self.add else k]
                f.call(f.module.shared(microkernel, dtype, self.lanes, block, width), pointers, numbers)

            multiply(top, height, blocks)
            for remainder in {block_rows % height * (block_rows < rows), ((rows - 1) % block_rows + 1) % height} - {0}:
                with f.when(f.pure(f"icmp eq i64 {f.affine((rest, -1), plus=bottom)}, {remainder}")):
                    multiply(rest, remainder, 1)
