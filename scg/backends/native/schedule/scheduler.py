"""Turns a region into a block of statements."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from scg.backends.base import Item, inputs_of
from scg.backends.native.codegen.memory import Arena, Buffer, View, counter
from scg.backends.native.kernels.gemm import better_transposed, suits_blas
from scg.backends.native.kernels.loop_order import default_order
from scg.backends.native.kernels.noise import NoiseKernel
from scg.backends.native.kernels.sparse_gemm import SparseGemm
from scg.backends.native.kernels.statements import Block, Fill, HostCall, ParallelLoop, SerialLoop, Statement
from scg.backends.native.schedule.buffers import BufferAssignment
from scg.backends.native.schedule.destinations import Destinations
from scg.backends.native.schedule.fusion import VIEWS, Fusion, Store, fused_shape
from scg.backends.native.schedule.kernel_builder import build_kernel
from scg.ir.expr import ARGUMENT, BOOL, CONSTANT, Expr
from scg.ir.ops.loops import CARRY, LAST, STACK, STEP, STEPS, runs_in_full
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import MATMUL
from scg.ir.ops.shapes import ASSEMBLE, is_concatenation, scalar_of
from scg.ir.ops.windows import OVERLAP_ADD
from scg.ir.regions import LoopRun, Region

_FREE_FROM = 4  # uses of one copy


def _behind_new_axis(order: Sequence[int]) -> list[int]:
    """Return the same memory order for a stack of such arrays, with the new first axis outermost."""
    return [0, *(a + 1 for a in order)]


class Scheduler:
    """Schedules one region. Each loop in it gets a scheduler of its own for its body."""

    def __init__(self, buffers: BufferAssignment) -> None:
        self.buffers, self.arena, self.block, self.fusion = buffers, buffers.arena, buffers.block, Fusion()
        self.destinations = Destinations(buffers, self.fusion)

    def schedule(self, region: Region, stores: Sequence[Store]) -> Block:
        """Return the block that computes the region and carries out the stores."""
        assigned, readers = self.buffers.assigned, Counter(store.value for store in stores)
        self.destinations.pass_destinations(stores)
        for item in region.items:
            self._add(item)
            readers.update(inputs_of(item))
        for store in stores:
            self.destinations.add(store, is_only_reader=readers[store.value] == 1 and store.value not in assigned)
        for group in self.fusion.groups():
            what = group[0].what
            if group[0].shape is not None:
                self.buffers.append(build_kernel(group, self.buffers))
            else:
                statement = self._loop(what) if isinstance(what, LoopRun) else self._unfused(what)
                self.block.statements.append(statement)
        self.block.finish()
        self.buffers.info.stored += [e for e in assigned if e.op not in VIEWS and e.op is not CONSTANT]
        return self.block

    # --- tasks

    def _add(self, item: Item) -> None:
        """Add the tasks for one operation or loop. A view, an argument or a loop's variable needs none."""
        fusion, buffers = self.fusion, self.buffers
        if isinstance(item, LoopRun):
            starts = []
            for variable, init, _ in item.triples:
                order = _behind_new_axis(default_order(variable.shape))
                rows = buffers.assigned[variable] = View.new(self.arena, variable.dtype, (2, *variable.shape), order)
                starts += self.destinations.add(Store(init, rows.row(0), overwritten=True))
            task = fusion.add(item, [item.count, *item.body.captures], after=starts)
            fusion.producers.update((result, [task]) for result in item.results)
        elif item.op in VIEWS:
            fusion.producers[item] = [task for x in item.args for task in fusion.producers.get(x, ())]
        elif item.op is ASSEMBLE:
            parts = [(x, partial(View.window, window=window)) for x, window in zip(item.args, item.attr.windows)]
            self.destinations.assemble(item, parts, add=not is_concatenation(item))
        elif item.op is OVERLAP_ADD:
            self.destinations.assemble(item, [(item.args[0], lambda whole: whole.sliding(*item.attr))], add=True)
        elif item.op not in (ARGUMENT, CONSTANT, STEP, CARRY):
            fusion.producers[item] = [fusion.add(item, item.args, fused_shape(item))]

    # --- statements

    def _unfused(self, e: Expr) -> Statement:
        """Return the statement for an operation that cannot fuse: a draw, a matrix product, or a call to NumPy."""
        buffers = self.buffers
        args = [buffers.view(arg) for arg in e.args]
        if e.op is NOISE:
            return NoiseKernel(e, args[0], args[1], buffers.new(e, None))
        if e.op is MATMUL and not suits_blas(e):
            return self._gemm(e, *args)
        call = HostCall(e, args, self.destinations.view_for(e, range(e.ndim)))
        buffers.info.uses_blas |= call.uses_blas_threads
        return call

    def _gemm(self, e: Expr, a: View, b: View) -> Statement:
        """Return a matrix product, with the layouts that suit it.

        An operand that stays the same through a loop is transposed once, outside it.
        """
        buffers, rows_first = self.buffers, list(range(e.ndim))
        columns_first = [*rows_first[:-2], *rows_first[:-3:-1]]
        a_is_free, b_is_free = (buffers.reuse(arg) >= _FREE_FROM for arg in e.args)
        c = self.destinations.view_for(
            e, columns_first if better_transposed(a, b, (a_is_free, b_is_free), buffers.target) else rows_first
        )
        if c.strides[-1] == 1 != b.strides[-1] and b_is_free:
            b = buffers.copy(b, rows_first, e.args[1])
        elif c.strides[-1] != 1 != a.strides[-2] and a_is_free:
            a = buffers.copy(a, columns_first, e.args[0])
        return SparseGemm(a, b, c, e in self.destinations.direct and self.destinations.direct[e].add, buffers.target)

    def _loop(self, run: LoopRun) -> Statement:
        """Schedule a loop's body, with stores into its carries, stacks and totals, and return the loop."""
        loop_id, outer, assigned = run.loop_id, self.buffers, self.buffers.assigned
        assert not loop_id.parallel or all(result.op is STACK for result in run.results), "threads would race"
        outer.info.has_fixed_work &= runs_in_full(run.loop)
        arena = Arena("%local") if loop_id.parallel else Arena(within=Buffer(0, self.arena))
        step, read_row, write_row, taken = Buffer(8, arena), *(Buffer(8, self.arena) for _ in range(3))
        arena.pinned.append(step)
        captures = [e for e in run.body.captures if scalar_of(e) is None]
        steps = (
            loop_id.length // 2 if loop_id.parallel else loop_id.length
        )  # What is copied before it keeps threads waiting.
        inner = BufferAssignment(outer.info, arena, outer.may_split and not loop_id.parallel, outer, captures, steps)
        inner.assigned[run.step] = counter(step)

        def destination(result: Expr, order: Sequence[int]) -> View:
            """Return the view that one step writes for a stack or a total."""
            if result.op is STACK:
                assigned[result] = self.destinations.passed.get(result) or self.destinations.view_for(
                    result, _behind_new_axis(order)
                )
                return assigned[result].row(step)
            self.block.statements.append(Fill(self.destinations.view_for(result, order), 0))
            return assigned[result]

        stores = []
        for variable, _, update in run.triples:
            inner.assigned[variable] = assigned[variable].row(read_row)
            stores.append(Store(update, assigned[variable].row(write_row)))
        for result in run.results:
            if result.op is LAST or result.op is STEPS:
                assigned[result] = inner.assigned[result.args[1]] if result.op is LAST else counter(taken)
            else:
                has_one_order = result in self.destinations.passed or (result.op is STACK and result.ndim == 2)
                target = destination(result, [0]) if has_one_order else partial(destination, result)
                stores.append(Store(result.args[1], target, add=result.op is not STACK))
        proceed = None if scalar_of(run.proceed) else View.new(self.arena, BOOL, ())
        stores += [] if proceed is None else [Store(run.proceed, proceed)]

        body = Scheduler(inner).schedule(run.body, stores)
        for store in stores:  # an empty one has no view yet
            store.laid_out(range(store.value.ndim))
        if arena.within is None:
            outer.info.local_size = max(outer.info.local_size, arena.size)
            return ParallelLoop(body, step, loop_id.length)
        arena.within.size = arena.size
        stacks = (result for result in run.results if result.op is STACK)
        zero_filled = [assigned[result] for result in stacks if result.attr and not runs_in_full(run.loop)]
        return SerialLoop(
            body,
            step,
            loop_id.length,
            loop_id.reverse,
            outer.view(run.count),
            proceed,
            read_row,
            write_row,
            taken,
            zero_filled,
        )
