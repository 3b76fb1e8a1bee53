"""The inner functions of a matrix product, which all products of a program share.

A panel is `width` vectors of n lanes wide. Its final vector starts at column `last`, and so may overlap the one before.
"""

import numpy as np

from scg.backends.native.codegen.llvm import Function, Index, Module
from scg.backends.native.codegen.vectors import VectorBuilder
from scg.backends.native.kernels.transpose import transposed_block

_AHEAD = 8  # terms


def panel_start(f: Function, panel: Index, n: int, narrow: int, narrow_panels: int) -> Index:
    """Emit a panel's first column. The first `narrow_panels` are `narrow` vectors wide, and the rest have one more."""
    return f.affine((panel, (narrow + 1) * n), (f.smin(panel, narrow_panels), -n))


def packer(module: Module, dtype: np.dtype, n: int, width: int, by_columns: bool, column_stride: int) -> Function:
    """Write the function that copies `rows` rows of a panel of B into contiguous memory, with room for n rows more."""
    f = module.function("ptr noalias %packed, ptr %b, i64 %row_stride, i64 %last, i64 %rows")
    vec, unmasked = VectorBuilder(f, n), VectorBuilder(f, n)

    def source(row: Index, v: Index, plus: int = 0) -> str:
        column = f.affine((f.smin(f.affine((v, n)), "%last"), 1), plus=plus)
        offset = f.affine((column, column_stride), plus=f.pure(f"mul nsw i64 {row}, %row_stride"))
        return f.advance("%b", offset, dtype.itemsize)

    def store(vector: str, row: Index, v: Index, below: int = 0) -> None:
        unmasked.store(
            vector, f.advance("%packed", f.affine((row, width), (v, 1), plus=below * width), n * dtype.itemsize), dtype
        )

    if by_columns:  # square blocks, transposed in registers
        with f.loop(0, width) as v, f.loop(0, "%rows", n) as k:
            vec.mask = f.first_lanes(f.affine((k, -1), plus="%rows"), n)
            block = [vec.load(source(k, v, j), dtype) for j in range(n)]
            for j, vector in enumerate(transposed_block(f, block, vec.type(dtype))):
                store(vector, k, v, j)
    else:
        with f.loop(0, "%rows") as k:
            for v in range(width):
                f.prefetch(source(f.affine((k, 1), plus=_AHEAD), v))
                store(vec.load(source(k, v), dtype, column_stride), k, v)
    return f


def microkernel(module: Module, dtype: np.dtype, n: int, height: int, width: int, listed: bool = False) -> Function:
    """Write the function that computes `blocks` blocks of C, one below the other, of `height` rows each.

    Unless its argument `add` is zero, it adds to what they hold. If `listed`, it takes only the terms whose numbers are
    in an array, which may be empty.
    """
    numbers = "b_row", "b_last", "a_row", "a_column", "c_row", "c_last", "terms", "blocks", "add"
    f = module.function(
        ", ".join(["ptr %b, ptr %a, ptr %c", *["ptr %list"] * listed, *(f"i64 %{name}" for name in numbers)])
    )
    vec, size = VectorBuilder(f, n), dtype.itemsize
    t = vec.type(dtype)

    def times(x: Index, y: str) -> str:
        return f.pure(f"mul nsw i64 {x}, {y}")

    def vector(start: str, v: int, last: str) -> str:
        return f.advance(start, last if v == width - 1 else v * n, size)

    with f.when(f.pure("icmp ne i64 %blocks, 0")), f.loop(0, "%blocks") as block:
        top = f.affine((block, height))
        a, c = (f.advance(x, times(top, f"{x}_row"), size) for x in ("%a", "%c"))
        sums = {(i, v): f.variable(t, "zeroinitializer") for i in range(height) for v in range(width)}

        def in_c(i: int, v: int) -> str:
            return vector(f.advance(c, f.affine(("%c_row", i)), size), v, "%c_last")

        with f.when(f.pure("icmp ne i64 %add, 0")):
            for (i, v), total in sums.items():
                f.do(f"store {t} {vec.load(in_c(i, v), dtype)}, ptr {total}")
        with f.when(f.pure("icmp ne i64 %terms, 0")), f.loop(0, "%terms") as term:
            k = f.fresh(f"load i64, ptr {f.advance('%list', term, 8)}") if listed else term
            row = [
                vec.load(vector(f.advance("%b", times(k, "%b_row"), size), v, "%b_last"), dtype) for v in range(width)
            ]
            column = f.advance(a, times(k, "%a_column"), size)
            if not listed:  # The CPU does not foresee long strides, as in a transposed A.
                f.prefetch(f.advance(column, f.affine(("%a_column", _AHEAD)), size))
            for i in range(height):
                factor = vec.load(f.advance(column, f.affine(("%a_row", i)), size), dtype, stride=0)
                for v in range(width):
                    total = vec.intrinsic("fma", dtype, factor, row[v], f.fresh(f"load {t}, ptr {sums[i, v]}"))
                    f.do(f"store {t} {total}, ptr {sums[i, v]}")
        for (i, v), total in sums.items():
            vec.store(f.fresh(f"load {t}, ptr {total}"), in_c(i, v), dtype)
    return f
