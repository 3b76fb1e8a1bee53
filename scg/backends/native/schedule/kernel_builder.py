"""Builds one kernel from a group of fused tasks: finds its operands, orders its loops and lays out its results.

A value is laid out by the kernel that writes it, in that kernel's loop order. The lanes then run over samples where
arrays are small, and over elements where samples are few.
"""

import math
from collections.abc import Sequence

from scg.backends.native.codegen.elementwise import cycles
from scg.backends.native.codegen.memory import View
from scg.backends.native.kernels.fused import FusedKernel
from scg.backends.native.kernels.loop_nest import Compute, Lookup, Operand, Write
from scg.backends.native.kernels.loop_order import access_cycles, best_loop_order, narrowest_float
from scg.backends.native.schedule.buffers import BufferAssignment
from scg.backends.native.schedule.fusion import COMBINE, Store, Task, without_unit_reshapes
from scg.ir.expr import Expr, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER, SCATTER
from scg.ir.ops.shapes import scalar_of, squeezed

_GATHER_CYCLES, _SCATTER_CYCLES, _COPY_CYCLES = 1.3, 2.5, 1.3  # per element
_TRANSPOSE_CYCLES, _TRANSPOSED_FROM = 0.6, 4096  # a copy of so many elements, in blocks


def build_kernel(group: Sequence[Task], buffers: BufferAssignment) -> FusedKernel:
    """Return the kernel for the group. Copies of operands that it needs are appended to the block first."""
    return _KernelBuilder(group, buffers).kernel()


def _axes(task: Task) -> list[int]:
    """Return the task's own axis for each of the kernel's, which has none of size one."""
    assert task.shape is not None
    return [a for a, size in enumerate(task.shape) if size != 1]


def _broadcast(view: View, task: Task) -> View:
    """Return the view of one of the task's operands, with the kernel's axes."""
    assert task.shape is not None
    return view.broadcast(task.shape).squeezed()


def _table(view: View, axis: int, task: Task) -> View:
    """Return the view of a gather's or scatter's table, with the indexed axis first and then the kernel's axes."""
    rest = _broadcast(view.window((range(1), *map(range, view.shape[axis:][1:]))), task)
    return rest.with_axes((view.shape[axis], *rest.shape), (view.strides[axis], *rest.strides))


class _KernelBuilder:
    def __init__(self, group: Sequence[Task], buffers: BufferAssignment) -> None:
        assert group[0].shape is not None
        self.group, self.buffers, self.shape = group, buffers, squeezed(group[0].shape)
        self.members = {task.what for task in group if task.is_map}
        self.operands = {task: self._operands(task) for task in group}
        dtypes = [x.dtype for task in group for x in (*task.inputs, *[task.what] * task.is_map)]
        self.lanes = buffers.target.lanes(narrowest_float(dtypes))
        self.loads = {x: e for task in group for x, e in zip(self.operands[task], task.inputs) if isinstance(x, View)}
        self.targets = [
            task.what.target.squeezed()
            for task in group
            if isinstance(task.what, Store) and isinstance(task.what.target, View)
        ]

    def _operands(self, task: Task) -> list[Operand]:
        """Return each input as a value that this kernel computes, a scalar constant, or a view to load."""

        def operand(e: Expr) -> Operand:
            if without_unit_reshapes(e) in self.members and squeezed(e.shape) == self.shape:
                return without_unit_reshapes(e)
            number = scalar_of(e)
            return _broadcast(self.buffers.view(e), task) if number is None else constant(number, e.dtype)

        if task.op is GATHER:
            return [_table(self.buffers.view(task.inputs[0]), task.what.attr, task), operand(task.inputs[1])]
        return [operand(e) for e in task.inputs]

    # --- the order of the loops

    def _load_cycles(self, view: View, inner: int) -> tuple[float, bool]:
        """Return the cost of loading a vector along axis `inner`, and whether that is by way of a copy.

        A strided load costs several plain ones. So an operand that is reused in another order is copied into the
        kernel's order, outside any loop in which it stays the same.
        """
        direct = access_cycles(view.strides[inner - len(self.shape)], self.lanes)
        size = math.prod(n for n, stride in zip(view.shape, view.strides) if stride)
        each = _TRANSPOSE_CYCLES if size >= _TRANSPOSED_FROM else _COPY_CYCLES
        copying = each * self.lanes * (size + 20) / math.prod(self.shape) / self.buffers.reuse(self.loads[view])
        return min((direct, False), (access_cycles(1, self.lanes) + copying, True))

    def _is_uniform(self, task: Task, inner: int) -> bool:
        """Return whether all lanes of a gather or scatter have the same index, with `inner` as the vector axis."""
        index = self.operands[task][1]
        return index.strides[inner] == 0 if isinstance(index, View) else index not in self.members

    def _cycles(self, inner: int) -> float:
        """Return the cost of the kernel's body for one vector, with `inner` as the vector axis."""
        total, tables = sum(access_cycles(view.strides[inner], self.lanes) for view in self.targets), set()
        for task in self.group:
            if task.op in (GATHER, SCATTER) and not self._is_uniform(task, inner):
                total += self.lanes * (_GATHER_CYCLES if task.op is GATHER else _SCATTER_CYCLES)
                tables |= {self.operands[task][0]} if task.op is GATHER else set()
            elif task.op is SCATTER and task.what in self.buffers.assigned:
                table = _table(self.buffers.assigned[task.what], task.what.attr.axis, task)
                total += 2 * access_cycles(table.strides[1 + inner], self.lanes)
            else:
                total += cycles(task.what) / 2 if task.is_map else 1
        return total + sum(self._load_cycles(view, inner)[0] for view in self.loads if view not in tables)

    def _order(self) -> list[int]:
        reduced = [
            {k for k, a in enumerate(_axes(task)) if task.what.shape[a] == 1}
            for task in self.group
            if task.op in COMBINE and task.op is not SCATTER
        ]
        fixed = [view.strides[len(view.shape) - len(self.shape) :] for view in (*self.loads, *self.targets)]
        return best_loop_order(self.shape, self.lanes, fixed, reduced, self._cycles)[1]

    # --- the kernel

    def kernel(self) -> FusedKernel:
        self.order = self._order()
        computes: list[Compute] = []
        writes: list[Write] = []
        for task in self.group:
            e, first = task.what, self.operands[task][0]
            if task.op is GATHER:
                assert isinstance(first, View)
                table = self._in_order(first) if self.order and self._is_uniform(task, self.order[-1]) else first
                assert isinstance(table, View)
                row, lookup = self._lookup(table, task)
                computes.append(Compute(e, [row], lookup))
            elif task.is_map:
                computes.append(Compute(e, [self._in_order(x) for x in self.operands[task]]))
            else:
                writes.append(self._write(task, self._in_order(first)))
        stored = (
            task for task in self.group if task.is_map and task.in_memory and task.what not in self.buffers.assigned
        )
        writes += [
            Write(task.what, _broadcast(self.buffers.new(task.what, self._own_order(task)), task)) for task in stored
        ]
        return FusedKernel(self.shape, self.order, computes, writes, self.buffers.target)

    def _own_order(self, task: Task) -> list[int]:
        """Return the loop order in the task's own axes, as the memory order for its result."""
        assert task.shape is not None
        axes = _axes(task)
        return [a for a in range(len(task.shape)) if a not in axes] + [axes[k] for k in self.order]

    def _in_order(self, x: Operand) -> Operand:
        """Return the operand, or a copy of it in the kernel's loop order if that pays."""
        if not (isinstance(x, View) and self.order and self._load_cycles(x, self.order[-1])[1]):
            return x
        extra = len(x.shape) - len(self.shape)  # a table's axis
        return self.buffers.copy(x, [*range(extra), *(extra + a for a in self.order)], self.loads[x])

    def _lookup(self, table: View, task: Task) -> tuple[View, Lookup]:
        return table.row(0), Lookup(self._in_order(self.operands[task][1]), table.strides[0], table.shape[0])

    def _write(self, task: Task, value: Operand) -> Write:
        """Return the write for a store, a scatter or a reduction."""
        e, buffers, order = task.what, self.buffers, self._own_order(task)
        if isinstance(e, Store):
            target = e.laid_out(order)
            if e.keeps_value and isinstance(value, Expr) and value in self.members and value not in buffers.assigned:
                buffers.assigned[value] = target.reshaped(value.shape)  # type: ignore[assignment]
            return Write(value, target.squeezed(), ew.add if e.add else None)
        if e.op is SCATTER:
            axis = e.attr.axis % e.ndim
            view = buffers.assigned.get(e) or buffers.new(e, sorted(order, key=lambda a: a != axis))
            table, lookup = self._lookup(_table(view, e.attr.axis, task), task)
            return Write(value, table, ew.add, lookup)
        target = buffers.totals[e].laid_out(order) if e in buffers.totals else buffers.new(e, order)
        return Write(value, _broadcast(target, task), COMBINE[e.op])
