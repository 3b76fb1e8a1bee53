"""Describes a nest of loops that loads, computes, and stores or reduces, and chooses how it is blocked."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scg.backends.native.codegen.elementwise import cycles
from scg.backends.native.codegen.llvm import Target
from scg.backends.native.codegen.memory import View
from scg.backends.native.kernels.loop_order import merged_axes, narrowest_float, vector_width
from scg.backends.native.kernels.statements import Statement
from scg.ir.expr import Expr, Primitive, Shape
from scg.ir.ops import elementwise as ew

_LONG_RUN = 32  # steps of the innermost loop from which the outer loops are reordered
JAM_STEPS = 16  # steps of an outer loop over which a vector of sums stays in registers

# An operand is an expression that the kernel computes, a scalar constant, or a view with the kernel's axes.
Operand = Expr | View


class Lookup(NamedTuple):
    """The offset of a gather or scatter: `stride` times an index, which is first clamped to below `size`."""

    index_: Operand
    stride: int
    size: int


class Compute(NamedTuple):
    """One value that the loop body computes in a register."""

    expr: Expr
    args: Sequence[Operand]
    lookup: Lookup | None = None  # if set, the result is the one argument, loaded at this offset


class Write(NamedTuple):
    """A store of a value. With `combine`, the value is added, say, to what is there.

    Along an axis on which the target's stride is 0, that is a reduction.
    """

    value: Operand
    target: View
    combine: Primitive | None = None
    lookup: Lookup | None = None
    chunk_stride: int = 0  # if set, each chunk reduces into a partial result of its own, this far from the last
    overwrites: bool = False  # whether the whole reduction is done in registers, and the target only stored


def reduction_identity(combine: Primitive | None, dtype: np.dtype) -> Any:
    """Return the value that a sum, maximum or minimum starts from."""
    if combine is ew.add:
        return 0
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (-(2**63), 2**63 - 1)
    return lowest if combine is ew.maximum else highest


def operands_of(computes: Sequence[Compute], writes: Sequence[Write]) -> list[Operand]:
    lookups = [c.lookup for c in computes] + [w.lookup for w in writes]
    return [
        *(arg for item in computes for arg in item.args),
        *(write.value for write in writes),
        *(x.index_ for x in lookups if x),
    ]


@dataclass(eq=False)
class LoopNest(Statement):
    """Loops over a shape, with a body that computes values and writes some of them. The innermost is vectorised."""

    shape: Shape
    order: Sequence[int]  # of the axes, from the outermost loop
    computes: Sequence[Compute]
    writes: Sequence[Write]
    target: Target

    def __post_init__(self) -> None:
        self.loads = [x for x in dict.fromkeys(operands_of(self.computes, self.writes)) if isinstance(x, View)]
        self.loops = merged_axes(self.order, self.shape, (view.strides for view in self.views()))
        if self.loops and self.loops[-1][0] >= _LONG_RUN:
            self.loops[:-1] = sorted(self.loops[:-1], key=lambda loop: self.reduced_along(loop[1]))
        dtype = self.dtype = narrowest_float(
            [view.dtype for view in self.views()] + [c.expr.dtype for c in self.computes]
        )
        self.lanes = vector_width(self.loops[-1][0], dtype, self.target) if self.loops else 1
        self.jammed_depth = self._jammed_depth()
        while self.lanes > self.target.lanes(dtype) and self._registers_held() > self.target.registers // 2:
            self.lanes //= 2
        per_vector = sum(cycles(c.expr) for c in self.computes) / 2 + len(self.loads) + 2 * len(self.writes)
        per_vector += self.lanes * sum(bool(x.lookup) for items in (self.computes, self.writes) for x in items)
        self.work = math.prod(self.shape) / min(self.lanes, self.target.lanes(dtype)) * per_vector + 10
        self.chunk = 0  # steps of the outermost loop in one chunk; 0 for no chunks

    def reduced_along(self, axis: int) -> int:
        """Return how many accumulators each step over this axis updates. They stay cached if its loop is innermost."""
        targets = (write.target for write in self.writes if write.combine and not write.target.strides[axis])
        return sum(math.prod(n for n, stride in zip(self.shape, target.strides) if stride) for target in targets)

    def _jammed_depth(self) -> int | None:
        """Return the depth of the outer loop to unroll and jam (register blocking), or None if that would not pay.

        Blocks of 16 of its steps run inside the vector loop. A sum over that outer axis then stays in registers for the
        16 steps, and is loaded and stored once for all of them.
        """
        axes = [axis for _, axis in self.loops]
        strides = [write.target.strides for write in self.writes if write.combine and not write.lookup]
        gains = {
            depth: sum(not s[axis] for s in strides if s[axes[-1]])
            for depth, axis in enumerate(axes[:-1])
            if not any(s[axis] for s in strides if not s[axes[-1]])  # such a sum would leave its register
        }
        return max((d for d in gains if gains[d]), key=lambda d: (gains[d], self.loops[d][0]), default=None)

    def is_jammed(self, write: Write) -> bool:
        """Return whether the write is a reduction that stays in registers through a block of the jammed loop."""
        if self.jammed_depth is None or write.lookup or not write.combine:
            return False
        return (
            bool(write.target.strides[self.loops[-1][1]]) and not write.target.strides[self.loops[self.jammed_depth][1]]
        )

    def writes_once(self, write: Write) -> bool:
        """Return whether a reduction stays in registers from its first term to its last."""
        moves = [bool(write.target.strides[axis]) for _, axis in self.loops]
        if write.lookup or not moves:
            return not write.lookup
        if moves[-1]:
            reduced = [size for (size, _), moving in zip(self.loops, moves) if not moving]
            return self.is_jammed(write) and len(reduced) == 1 and reduced[0] <= JAM_STEPS
        return moves == sorted(moves, reverse=True)

    def _registers_held(self) -> int:
        return sum(self.lanes // self.target.lanes(w.target.dtype) for w in self.writes if self.is_jammed(w))

    def views(self) -> Iterable[View]:
        return [*self.loads, *(write.target for write in self.writes)]
