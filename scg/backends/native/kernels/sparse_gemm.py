"""Matrix products whose left operand proves to be mostly zeros: binary images, word counts, one-hot codes.

Each call looks at 128 of its elements, and skips zeros if they are most of those. The product then costs what the
operand holds. The terms that remain are added in the usual order, and a zero is skipped only if what it multiplies is
finite. So the result has the same bits either way, also with NaN or ∞.
"""

import math

import numpy as np

from scg.backends.native.codegen.llvm import Function, Index, Module
from scg.backends.native.codegen.memory import PARAMS
from scg.backends.native.codegen.vectors import VectorBuilder
from scg.backends.native.kernels.gemm import Gemm
from scg.backends.native.kernels.microkernels import microkernel, panel_start
from scg.backends.native.kernels.statements import Emission
from scg.ir.expr import BOOL
from scg.ir.ops import elementwise as ew

_LEAST_WORK, _LEAST_DENSITY = 100_000, 0.04
_PROBES, _GOLDEN = 128, 79  # They lie on a lattice, which meets all rows and columns evenly.
_MOST_TERMS, _CACHED_BYTES = 256, 2**17  # of the rows of B that are used together
_WIDEST, _LEAST_ROWS = 12, 48  # vectors of a panel; rows that are worth a thread's look at all of B


class SparseGemm(Gemm):
    """A matrix product that chooses between a sparse and a dense path in each call, if it is large enough."""

    def _sparse_blocking(self, threaded: bool) -> tuple[int, int, int]:
        """Return the panels of C, the rows of B that are used together, and the rows of C in a chunk."""
        rows, inner = self.a.shape[-2:]
        depth = min(max(_CACHED_BYTES // (self.c.shape[-1] * self.c.dtype.itemsize), _MOST_TERMS // 4), _MOST_TERMS)
        block_rows = math.ceil(rows / min(max(rows // _LEAST_ROWS, 2), 64)) if threaded else rows
        return math.ceil(self.vectors / _WIDEST), math.ceil(inner / math.ceil(inner / depth)), block_rows

    def _break_even_density(self, threaded: bool) -> float:
        """Return the fraction of nonzeros in A below which skipping the zeros is faster."""
        panels, depth, block_rows = self._sparse_blocking(threaded)
        # In cycles for each element of A: to list it, to look at B, and to start a row's panels.
        fixed = 2 + self.vectors / block_rows + (20 * panels + 2 * self.vectors) / depth
        return (0.5 * self.vectors - fixed) / (1.4 * self.vectors)

    def may_skip_zeros(self, threaded: bool) -> bool:
        """Return whether the product is one large enough matrix for a sparse path to be compiled too."""
        is_plain = math.prod(self.c.shape[:-2]) == 1 and self.b.strides[-1] == 1
        return is_plain and self.work >= _LEAST_WORK and self._break_even_density(threaded) >= _LEAST_DENSITY

    def emit(self, f: Function, out: Emission) -> None:
        if not self.may_skip_zeros(out.threaded):
            return super().emit(f, out)
        (rows, inner), columns, dtype = self.a.shape[-2:], self.c.shape[-1], self.c.dtype
        panels, depth, block_rows = self._sparse_blocking(out.threaded)
        density = self._break_even_density(out.threaded)
        g = out.module.function(PARAMS)
        top = g.affine(("%chunk", block_rows))
        a, c = (x.address(g, (top, x.strides[-2])) for x in (self.a, self.c))
        sizes = g.smin(g.affine((top, -1), plus=rows), block_rows), inner, depth
        g.call(
            out.module.shared(_sparse_rows, dtype, self.lanes, columns, panels),
            [a, self.b.address(g), c],
            [*self.a.strides[-2:], self.b.strides[-2], self.c.strides[-2], *sizes, int(self.add)],
        )
        is_sparse = f.fresh(f"icmp slt i64 {self._nonzero_probes(f)}, {math.ceil(density * _PROBES)}")
        with f.when(is_sparse):
            out.parallel_for(f, g, math.ceil(rows / block_rows))
        with f.when(f.fresh(f"xor i1 {is_sparse}, true")):
            super().emit(f, out)

    def _nonzero_probes(self, f: Function) -> str:
        """Emit a count of the nonzeros among the sampled elements of A."""
        a, scalar, count = self.a, VectorBuilder(f, 1), f.variable("i64", "0")
        with f.loop(0, _PROBES) as k:
            parts = k, f.pure(f"urem i64 {f.affine((k, _GOLDEN))}, {_PROBES}")
            place = (f.pure(f"udiv i64 {f.affine((x, n))}, {_PROBES}") for x, n in zip(parts, a.shape[-2:]))
            x = scalar.load(a.address(f, *zip(place, a.strides[-2:])), a.dtype)
            _increase(f, count, scalar.convert(x, a.dtype, BOOL))
        return f.fresh(f"load i64, ptr {count}")


def _increase(f: Function, count: str, flag: str) -> None:
    more = f.affine((f.fresh(f"load i64, ptr {count}"), 1), plus=f.fresh(f"zext i1 {flag} to i64"))
    f.do(f"store i64 {more}, ptr {count}")


def _sparse_rows(module: Module, dtype: np.dtype, n: int, columns: int, panels: int) -> Function:
    """Write the function that computes some rows of C.

    For `depth` rows of B at a time, it lists the nonzero terms of each row of A and then adds them.
    """
    numbers = "a_row", "a_column", "b_row", "c_row", "rows", "inner", "depth", "add"
    f = module.function(", ".join(["ptr %a, ptr %b, ptr %c", *(f"i64 %{name}" for name in numbers)]))
    vec, listed = VectorBuilder(f, n), f.variable(f"[{_MOST_TERMS} x i64]")
    narrow, wider = divmod(math.ceil(columns / n), panels)
    by_width = {narrow: range(panels - wider), narrow + 1: range(panels - wider, panels)}

    def step(pointer: str, count: Index, stride: str) -> str:
        return f.advance(pointer, f.pure(f"mul nsw i64 {count}, {stride}"), dtype.itemsize)

    with f.loop(0, "%inner", "%depth") as first:
        terms, b = f.smin(f.affine((first, -1), plus="%inner"), "%depth"), step("%b", first, "%b_row")
        not_finite = f.variable(vec.type(BOOL), "zeroinitializer")
        with f.loop(0, terms) as k, f.loop(0, columns, n) as j:
            x = vec.load(f.advance(step(b, k, "%b_row"), f.smin(j, columns - n), dtype.itemsize), dtype)
            is_bad = vec.convert(vec.binary(ew.subtract, x, x, dtype), dtype, BOOL)
            so_far = vec.binary(ew.bitwise_or, f.fresh(f"load {vec.type(BOOL)}, ptr {not_finite}"), is_bad, BOOL)
            f.do(f"store {vec.type(BOOL)} {so_far}, ptr {not_finite}")
        # Zeros are told by their bits without the sign, which is quicker. All terms are listed if B is not finite here.
        word, any_not_finite = f"i{8 * dtype.itemsize}", vec.any(f.fresh(f"load {vec.type(BOOL)}, ptr {not_finite}"))
        least = f.fresh(f"select i1 {any_not_finite}, {word} 0, {word} 1")
        with f.loop(0, "%rows") as i:
            a, count = step(step("%a", i, "%a_row"), first, "%a_column"), f.variable("i64", "0")
            with f.loop(0, terms) as k:
                f.do(f"store i64 {k}, ptr {f.advance(listed, f.fresh(f'load i64, ptr {count}'), 8)}")
                bits = f.fresh(f"load {word}, ptr {step(a, k, '%a_column')}")
                _increase(f, count, f.fresh(f"icmp uge {word} {f.fresh(f'shl {word} {bits}, 1')}, {least}"))
            found, add = f.fresh(f"load i64, ptr {count}"), f.affine((first, 1), plus="%add")
            for width, some in ((width, some) for width, some in by_width.items() if some):
                with f.loop(some.start, some.stop) as panel:
                    left = panel_start(f, panel, n, narrow, panels - wider)
                    last = f.smin(f.affine((left, -1), plus=columns - n), (width - 1) * n)
                    own_b, own_c = (f.advance(x, left, dtype.itemsize) for x in (b, step("%c", i, "%c_row")))
                    f.call(
                        module.shared(microkernel, dtype, n, 1, width, True),
                        [own_b, a, own_c, listed],
                        ["%b_row", last, 0, "%a_column", 0, last, found, 1, add],
                    )
    return f
