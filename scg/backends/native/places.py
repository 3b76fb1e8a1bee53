"""Where each value of a block lies, and the copies that give a step the layout that it needs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from scg.backends.native.fusion import COMBINE, VIEWS, Store
from scg.backends.native.kernels import Kernel
from scg.backends.native.layout import access_cycles, best_order
from scg.backends.native.llvm import Target
from scg.backends.native.memory import Area, Buffer, View
from scg.backends.native.nests import Write, neutral
from scg.backends.native.steps import Block, Fill, Step
from scg.ir.expr import Expr
from scg.ir.shapes import BROADCAST, RESHAPE, SLICE, TRANSPOSE
from scg.ir.windows import WINDOWS


@dataclass
class Shared:
    """What all blocks of a program share."""

    target: Target
    outside: Callable[[Expr], View]  # the place of an argument or a constant
    local_size: int = 0  # of the memory that each thread needs to itself
    uses_blas: bool = False
    stored: list[Expr] = field(default_factory=list)  # the values that have memory of their own


class Places:
    """For a loop's body, `outer` is the block around it, from which it takes the `captures` for so many steps."""

    def __init__(
        self,
        shared: Shared,
        area: Area,
        may_split: bool,
        outer: "Places | None" = None,
        captures: Collection[Expr] = (),
        steps: int = 1,
    ) -> None:
        self.shared, self.target, self.area, self.may_split = shared, shared.target, area, may_split
        self.outer, self.captures, self.steps = outer, set(captures), steps
        self.block = Block(area)
        self.known: dict[Expr, View] = {e: outer.view(e) for e in captures} if outer else {}
        self.fills: dict[Buffer, Step] = {}  # each goes just before the first write to its buffer
        self.totals: dict[Expr, Store] = {}  # sums that add straight into their loop's total
        self._copies: dict[tuple[View, tuple[int, ...]], View] = {}

    def view(self, e: Expr) -> View:
        chain = []
        while e not in self.known and e.op in VIEWS:
            chain.append(e)
            e = e.args[0]
        view = self.known.get(e) or self.shared.outside(e)
        for e in reversed(chain):
            if e.op is RESHAPE:
                reshaped = view.reshaped(e.shape)
                view = reshaped or View.dense(self._dense(view, range(len(view.shape))).buffer, e.dtype, e.shape)
            elif e.op is TRANSPOSE:
                view = view.picked(e.attr)
            elif e.op is WINDOWS:
                view = view.sliding(*e.attr)
            elif e.op is BROADCAST:
                view = view.broadcast(e.shape)
            else:
                view = view.window(e.attr) if e.op is SLICE else view.row(self.view(e.args[1]).buffer)
            self.known[e] = view
        return view

    def new(self, e: Expr, order: Sequence[int] | None) -> View:
        view = self.known[e] = View.new(self.area, e.dtype, e.shape, order)
        if e.op in COMBINE:
            self.fills[view.buffer] = Fill(view, neutral(COMBINE[e.op], e.dtype))
        return view

    def reuse(self, e: Expr) -> int:
        """How many runs of this block one copy of the value would serve."""
        return max(self.steps, 1) * self.outer.reuse(e) if self.outer and e in self.captures else 1

    def copy(self, view: View, order: Sequence[int], of: Expr) -> View:
        """The same values with the axes in this order in memory, made outside the loops that they stay the same in."""
        if self.outer and of in self.captures:
            return self.outer.copy(view, order, of)
        key = view, tuple(order)
        if key not in self._copies:
            once = view.with_axes((n if stride else 1 for n, stride in zip(view.shape, view.strides)), view.strides)
            self._copies[key] = self._dense(once, order).broadcast(view.shape)
        return self._copies[key]

    def _dense(self, view: View, order: Sequence[int]) -> View:
        copy, lanes = View.new(self.area, view.dtype, view.shape, order), self.target.lanes(view.dtype)
        source, target = view.squeezed(), copy.squeezed()

        def cycles(inner: int) -> float:
            return access_cycles(source.strides[inner], lanes) + 1.5 * access_cycles(target.strides[inner], lanes)

        loops = best_order(source.shape, lanes, [source.strides, target.strides], [], cycles)
        self.append(Kernel(source.shape, loops, [], [Write(source, target)], self.target))
        return copy

    def append(self, kernel: Kernel) -> None:
        self.block.steps += [self.fills.pop(w.target.buffer) for w in kernel.writes if w.target.buffer in self.fills]
        self.block.steps += kernel.split(self.area) if self.may_split else [kernel]
