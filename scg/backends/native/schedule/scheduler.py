"""Turns a region into a block of steps."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from scg.backends.native.codegen.memory import Area, Buffer, View, counter
from scg.backends.native.kernels.gemm import better_transposed, repays_turning, suits_blas
from scg.backends.native.kernels.loop_order import default_order
from scg.backends.native.kernels.noise import Draw
from scg.backends.native.kernels.sparse_gemm import SparseProduct
from scg.backends.native.kernels.statements import Block, Fill, HostCall, SerialLoop, SharedLoop, Step
from scg.backends.native.runtime.blas import wants_one_thread
from scg.backends.native.schedule.buffers import Places
from scg.backends.native.schedule.destinations import Stores
from scg.backends.native.schedule.fusion import VIEWS, Fusion, Store, fused_shape
from scg.backends.native.schedule.kernel_builder import form_kernel
from scg.ir.expr import ARGUMENT, BOOL, CONSTANT, Expr
from scg.ir.ops.loops import CARRY, LAST, STACK, STEP, STEPS, runs_in_full
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import MATMUL
from scg.ir.ops.shapes import ASSEMBLE, is_concatenation, scalar_of
from scg.ir.ops.windows import OVERLAP_ADD
from scg.ir.regions import LoopRun, Region

_FREE_FROM = 4  # uses of one copy


def _in_rows(order: Sequence[int]) -> list[int]:
    """Behind a new first axis."""
    return [0, *(a + 1 for a in order)]


class Scheduler:
    def __init__(self, places: Places) -> None:
        self.places, self.area, self.block, self.fusion = places, places.area, places.block, Fusion()
        self.stores = Stores(places, self.fusion)

    def schedule(self, region: Region, stores: Sequence[Store]) -> Block:
        known, readers = self.places.known, Counter(store.value for store in stores)
        self.stores.pass_back(stores)
        for item in region.items:
            self._add(item)
            readers.update(item.inputs if isinstance(item, LoopRun) else item.args)
        for store in stores:
            self.stores.add(store, is_only_reader=readers[store.value] == 1 and store.value not in known)
        for group in self.fusion.groups():
            what = group[0].what
            if group[0].shape is not None:
                self.places.append(form_kernel(group, self.places))
            else:
                step = self._loop(what) if isinstance(what, LoopRun) else self._alone(what)
                self.block.steps.append(step)
        self.block.finish()
        self.places.shared.stored += [e for e in known if e.op not in VIEWS and e.op is not CONSTANT]
        return self.block

    # --- tasks

    def _add(self, item: Expr | LoopRun) -> None:
        fusion, places = self.fusion, self.places
        if isinstance(item, LoopRun):
            starts = []
            for variable, init, _ in item.triples:
                order = _in_rows(default_order(variable.shape))
                rows = places.known[variable] = View.new(self.area, variable.dtype, (2, *variable.shape), order)
                starts += self.stores.add(Store(init, rows.row(0), overwritten=True))
            task = fusion.add(item, [item.count, *item.body.captures], after=starts)
            fusion.makers.update((result, [task]) for result in item.results)
        elif item.op in VIEWS:
            fusion.makers[item] = [task for x in item.args for task in fusion.makers.get(x, ())]
        elif item.op is ASSEMBLE:
            parts = [(x, partial(View.window, window=window)) for x, window in zip(item.args, item.attr[1])]
            self.stores.assemble(item, parts, add=not is_concatenation(item))
        elif item.op is OVERLAP_ADD:
            self.stores.assemble(item, [(item.args[0], lambda whole: whole.sliding(*item.attr))], add=True)
        elif item.op not in (ARGUMENT, CONSTANT, STEP, CARRY):
            fusion.makers[item] = [fusion.add(item, item.args, fused_shape(item))]

    # --- steps

    def _alone(self, e: Expr) -> Step:
        places = self.places
        args = [places.view(arg) for arg in e.args]
        if e.op is NOISE:
            return Draw(e, args[0], args[1], places.new(e, None))
        if e.op is MATMUL and not suits_blas(e):
            return self._product(e, *args)
        places.shared.uses_blas |= e.op is MATMUL or (e.op.calls_lapack and not wants_one_thread(e))
        return HostCall(e, args, self.stores.place(e, range(e.ndim)))

    def _product(self, e: Expr, a: View, b: View) -> Step:
        """An operand that stays the same through a loop is turned once, outside it."""
        places, rows_first = self.places, list(range(e.ndim))
        columns_first = [*rows_first[:-2], *rows_first[:-3:-1]]
        a_is_free, b_is_free = (places.reuse(arg) >= _FREE_FROM for arg in e.args)
        c = self.stores.place(
            e, columns_first if better_transposed(a, b, (a_is_free, b_is_free), places.target) else rows_first
        )
        if c.strides[-1] == 1 != b.strides[-1] and b_is_free:
            b = places.copy(b, rows_first, e.args[1])
        elif c.strides[-1] != 1 != a.strides[-2] and a_is_free:
            a = places.copy(a, columns_first, e.args[0])
        if c.strides[-1] == 1 and repays_turning(a, c.shape[-1]):
            a = places.copy(a, rows_first, e.args[0])
        elif c.strides[-1] != 1 and repays_turning(b.picked(columns_first), c.shape[-2]):
            b = places.copy(b, columns_first, e.args[1])
        return SparseProduct(a, b, c, e in self.stores.direct and self.stores.direct[e].add, places.target)

    def _loop(self, run: LoopRun) -> Step:
        loop_id, outer, known = run.loop_id, self.places, self.places.known
        assert not loop_id.parallel or all(result.op is STACK for result in run.results), "threads would race"
        outer.shared.has_fixed_work &= runs_in_full(run.loop)
        area = Area("%local") if loop_id.parallel else Area(within=Buffer(0, self.area))
        step, now, then, taken = Buffer(8, area), *(Buffer(8, self.area) for _ in range(3))
        area.pinned.append(step)
        captures = [e for e in run.body.captures if scalar_of(e) is None]
        steps = (
            loop_id.length // 2 if loop_id.parallel else loop_id.length
        )  # What is copied before it keeps threads waiting.
        inner = Places(outer.shared, area, outer.may_split and not loop_id.parallel, outer, captures, steps)
        inner.known[run.step] = counter(step)

        def place(result: Expr, order: Sequence[int]) -> View:
            if result.op is STACK:
                known[result] = self.stores.wanted.get(result) or self.stores.place(result, _in_rows(order))
                return known[result].row(step)
            self.block.steps.append(Fill(self.stores.place(result, order), 0))
            return known[result]

        stores = []
        for variable, _, update in run.triples:
            inner.known[variable] = known[variable].row(now)
            stores.append(Store(update, known[variable].row(then)))
        for result in run.results:
            if result.op is LAST or result.op is STEPS:
                known[result] = inner.known[result.args[1]] if result.op is LAST else counter(taken)
            else:
                has_one_order = result in self.stores.wanted or (result.op is STACK and result.ndim == 2)
                target = place(result, [0]) if has_one_order else partial(place, result)
                stores.append(Store(result.args[1], target, add=result.op is not STACK))
        proceed = None if scalar_of(run.proceed) else View.new(self.area, BOOL, ())
        stores += [] if proceed is None else [Store(run.proceed, proceed)]

        body = Scheduler(inner).schedule(run.body, stores)
        for store in stores:  # one that is empty has no place yet
            store.laid_out(range(store.value.ndim))
        if area.within is None:
            outer.shared.local_size = max(outer.shared.local_size, area.size)
            return SharedLoop(body, step, loop_id.length)
        area.within.size = area.size
        stacks = (result for result in run.results if result.op is STACK)
        zero_filled = [known[result] for result in stacks if result.attr and not runs_in_full(run.loop)]
        return SerialLoop(
            body, step, loop_id.length, loop_id.reverse, outer.view(run.count), proceed, now, then, taken, zero_filled
        )
