"""Buffer assignment: gives each value of a block a view, and makes the copies that give a kernel its layout."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from scg.backends.native.codegen.llvm import Target
from scg.backends.native.codegen.memory import Arena, Buffer, View
from scg.backends.native.kernels.fused import FusedKernel
from scg.backends.native.kernels.loop_nest import Write, reduction_identity
from scg.backends.native.kernels.loop_order import copy_loop_order, order_for_reshape
from scg.backends.native.kernels.statements import Block, Fill
from scg.backends.native.kernels.transpose import Transpose
from scg.backends.native.schedule.fusion import COMBINE, VIEWS, Store
from scg.ir.expr import Expr, Shape
from scg.ir.ops.shapes import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from scg.ir.ops.windows import WINDOWS


@dataclass
class ProgramInfo:
    """What all blocks of a program are given, and what they record as they are scheduled."""

    target: Target
    external_view: Callable[[Expr], View]  # that of an argument or a constant
    local_size: int = 0  # of the memory that each thread needs to itself
    uses_blas: bool = False
    has_fixed_work: bool = True  # whether every call takes the same steps
    stored: list[Expr] = field(default_factory=list)  # the values that have memory of their own


class BufferAssignment:
    """The views of one block's values, and the block as it grows.

    For a loop's body, `outer` belongs to the block around it, from which it reads the `captures` in each of so many
    `steps`. Kernels are split into chunks if `may_split`.
    """

    def __init__(
        self,
        info: ProgramInfo,
        arena: Arena,
        may_split: bool,
        outer: "BufferAssignment | None" = None,
        captures: Collection[Expr] = (),
        steps: int = 1,
    ) -> None:
        self.info, self.target, self.arena, self.may_split = info, info.target, arena, may_split
        self.outer, self.captures, self.steps = outer, set(captures), steps
        self.block = Block(arena)
        self.assigned: dict[Expr, View] = {e: outer.view(e) for e in captures} if outer else {}
        self.fills: dict[Buffer, list[Fill]] = {}  # pending until just before their buffer's first write
        self.reduced: set[Buffer] = set()  # those that hold the result of one reduction
        self.totals: dict[Expr, Store] = {}  # sums that add straight into their loop's total
        self._copies: dict[tuple[View, tuple[int, ...]], View] = {}

    def view(self, e: Expr) -> View:
        """Return where e lies. It must have a buffer already, or be a view of a value that has."""
        chain = []
        while e not in self.assigned and e.op in VIEWS:
            chain.append(e)
            e = e.args[0]
        view = self.assigned.get(e) or self.info.external_view(e)
        for e in reversed(chain):
            if e.op is RESHAPE:
                view = view.reshaped(e.shape) or self._reshaped_copy(view, e.shape)
            elif e.op is TRANSPOSE:
                view = view.select_axes(e.attr)
            elif e.op is WINDOWS:
                view = view.sliding(*e.attr)
            elif e.op is BROADCAST:
                view = view.broadcast(e.shape)
            else:
                view = view.window(e.attr) if e.op is SLICE else view.row(self.view(e.args[1]).buffer)
            self.assigned[e] = view
        return view

    def new(self, e: Expr, order: Sequence[int] | None) -> View:
        """Give e a new buffer with this memory order. For a reduction, arrange that it starts at the identity."""
        view = self.assigned[e] = View.new(self.arena, e.dtype, e.shape, order)
        if e.op in COMBINE:
            self.fill(view, reduction_identity(COMBINE[e.op], e.dtype))
            self.reduced.add(view.buffer)
        return view

    def fill(self, view: View, value: Any = 0) -> None:
        """Arrange that the view is filled with the value before anything writes its buffer."""
        self.fills.setdefault(view.buffer, []).append(Fill(view, value))

    def reuse(self, e: Expr) -> int:
        """Return how many runs of this block one copy of the value would serve."""
        return max(self.steps, 1) * self.outer.reuse(e) if self.outer and e in self.captures else 1

    def copy(self, view: View, order: Sequence[int], of: Expr) -> View:
        """Return a copy of a view `of` a value, in this memory order. It is hoisted out of loops where it can be."""
        if self.outer and of in self.captures:
            return self.outer.copy(view, order, of)
        once = view.with_axes((n if stride else 1 for n, stride in zip(view.shape, view.strides)), view.strides)
        return self._dense(once, order).broadcast(view.shape)

    def _reshaped_copy(self, view: View, shape: Shape) -> View:
        copy = self._dense(view, order_for_reshape(view, shape, self.target.lanes(view.dtype))).reshaped(shape)
        assert copy is not None
        return copy

    def _dense(self, view: View, order: Sequence[int]) -> View:
        """Append a statement that copies the view into this order, unless one has already. Return the copy."""
        key = view, tuple(order)
        if key not in self._copies:
            copy = self._copies[key] = View.new(self.arena, view.dtype, view.shape, order)
            source, target = view.squeezed(), copy.squeezed()
            if transpose := Transpose.matching(source, target, self.target):
                self.block.statements.append(transpose)
            else:
                loops = copy_loop_order(source, target, self.target.lanes(view.dtype))[1]
                self.append(FusedKernel(source.shape, loops, [], [Write(source, target)], self.target))
        return self._copies[key]

    def append(self, kernel: FusedKernel) -> None:
        """Append a kernel to the block, with the fills before it and the statements that combine its chunks."""
        statements = kernel.split(self.arena) if self.may_split else [kernel]
        for statement in statements:
            if isinstance(statement, FusedKernel):
                statement.writes = [self._initialised(statement, write) for write in statement.writes]
            self.block.statements.append(statement)

    def _initialised(self, kernel: FusedKernel, write: Write) -> Write:
        """Append the pending fills of the write's buffer, or drop them if the write sets every element itself."""
        buffer = write.target.buffer
        if buffer in self.reduced and kernel.writes_once(write):
            del self.fills[buffer]
            return write._replace(overwrites=True)
        self.block.statements += self.fills.pop(buffer, [])
        return write
