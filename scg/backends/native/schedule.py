"""Turns a region into a block of steps, and gives each value its place in memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from scg.backends.native.draws import Draw
from scg.backends.native.fusion import COMBINE, VIEWS, Fusion, Store, Task, core, fused_shape
from scg.backends.native.kernels import (
    Compute,
    Kernel,
    Lookup,
    Operand,
    Write,
    lanes_for,
    neutral,
    operands_of,
)
from scg.backends.native.layout import best_order, default_order
from scg.backends.native.memory import Area, Buffer, View, counter
from scg.backends.native.operations import cycles
from scg.backends.native.products import Product, better_transposed, suits_blas
from scg.backends.native.steps import Block, Fill, HostCall, SerialLoop, SharedLoop, Step
from scg.ir import elementwise as ew
from scg.ir.expr import ARGUMENT, BOOL, CONSTANT, Expr, Shape, constant
from scg.ir.lookup import GATHER, SCATTER
from scg.ir.loops import CARRY, LAST, STACK, STEP, STEPS, runs_in_full
from scg.ir.noise import NOISE
from scg.ir.reductions import MATMUL
from scg.ir.regions import LoopRun, Region
from scg.ir.shapes import (
    ASSEMBLE,
    BROADCAST,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    is_concatenation,
    scalar_of,
    squeezed,
)
from scg.ir.windows import OVERLAP_ADD, WINDOWS


@dataclass
class Shared:
    """What all blocks of a program share."""

    outside: Callable[[Expr], View]  # the place of an argument or a constant
    local_size: int = 0  # of the memory that each thread needs to itself
    uses_blas: bool = False
    stored: list[Expr] = field(default_factory=list)  # the values that have memory of their own


class Scheduler:
    def __init__(self, shared: Shared, area: Area, places: dict[Expr, View], may_split: bool) -> None:
        self.shared, self.area, self.places, self.may_split = shared, area, places, may_split
        self.block, self.fusion = Block(area), Fusion()
        self.direct: dict[Expr, Store] = {}  # products that can be computed straight into their store's target
        self.fills: dict[Buffer, Step] = {}  # each goes just before the first write to its buffer

    def schedule(self, region: Region, stores: Sequence[Store]) -> Block:
        readers = Counter(store.value for store in stores)
        for item in region.items:
            self._add(item)
            readers.update(item.inputs if isinstance(item, LoopRun) else item.args)
        for store in stores:
            if store.add and store.value.op is SCATTER and readers[store.value] == 1 and store.value not in self.places:
                self.places[store.value] = store.target
            else:
                self._add_store(store)
        for group in self.fusion.groups():
            what = group[0].what
            if group[0].shape is not None:
                self._kernel(group)
            else:
                self.block.steps.append(self._loop(what) if isinstance(what, LoopRun) else self._alone(what))
        self.block.finish()
        self.shared.stored += [e for e in self.places if e.op not in VIEWS and e.op is not CONSTANT]
        return self.block

    # --- tasks

    def _add(self, item: Expr | LoopRun) -> None:
        fusion = self.fusion
        if isinstance(item, LoopRun):
            starts = []
            for variable, init, _ in item.triples:
                rows = self.places[variable] = self._new_rows(2, variable)
                starts += self._add_store(Store(init, rows.row(0), overwritten=True))
            task = fusion.add(item, [item.count, *item.body.captures], after=starts)
            fusion.makers.update((result, [task]) for result in item.results)
        elif item.op in VIEWS:
            fusion.makers[item] = fusion.makers.get(item.args[0], [])
        elif item.op is ASSEMBLE:
            whole = self.places[item] = View.new(self.area, item.dtype, item.shape, default_order(item.shape))
            add = not is_concatenation(item)
            if add:
                self.fills[whole.buffer] = Fill(whole, 0)
            stores = (Store(piece, whole.window(window), add) for piece, window in zip(item.args, item.attr[1]))
            fusion.makers[item] = [task for store in stores for task in self._add_store(store)]
            if not fusion.makers[item] and add:
                self.block.steps.append(self.fills.pop(whole.buffer))
        elif item.op is OVERLAP_ADD:
            whole = self._result(item, default_order(item.shape))
            self.fills[whole.buffer] = Fill(whole, 0)
            fusion.makers[item] = self._add_store(Store(item.args[0], whole.sliding(*item.attr), add=True))
        elif item.op not in (ARGUMENT, CONSTANT, STEP, CARRY):
            fusion.makers[item] = [fusion.add(item, item.args, fused_shape(item))]

    def _add_store(self, store: Store) -> list[Task]:
        if 0 in store.target.shape:
            return []
        if store.value.op is MATMUL and store.keeps_value and store.value not in self.direct:
            own = self.fusion.makers.get(store.value)
            if own and store.value.shape == store.target.shape and 1 in store.target.strides[-2:]:
                self.direct[store.value] = store
                return own
        return [self.fusion.add(store, [store.value], store.target.shape)]

    def _new_rows(self, rows: int, e: Expr) -> View:
        return View.new(self.area, e.dtype, (rows, *e.shape), [0, *(a + 1 for a in default_order(e.shape))])

    # --- places

    def view(self, e: Expr) -> View:
        chain = []
        while e not in self.places and e.op in VIEWS:
            chain.append(e)
            e = e.args[0]
        view = self.places.get(e) or self.shared.outside(e)
        for e in reversed(chain):
            if e.op is RESHAPE:
                view = view.reshaped(e.shape) or self._copy(view, e.shape)
            elif e.op is TRANSPOSE:
                view = view.picked(e.attr)
            elif e.op is WINDOWS:
                view = view.sliding(*e.attr)
            elif e.op is BROADCAST:
                view = view.broadcast(e.shape)
            else:
                view = view.window(e.attr) if e.op is SLICE else view.row(self.view(e.args[1]).buffer)
            self.places[e] = view
        return view

    def _copy(self, view: View, shape: Shape) -> View:
        source = view.squeezed()
        copy = View.new(self.area, view.dtype, source.shape)
        order = best_order(source.shape, lanes_for([view.dtype]), [source.strides, copy.strides], [], 0)
        self._append(Kernel(source.shape, order, [], [Write(source, copy)]))
        return View.dense(copy.buffer, view.dtype, shape)

    def _append(self, kernel: Kernel) -> None:
        self.block.steps += [self.fills.pop(w.target.buffer) for w in kernel.writes if w.target.buffer in self.fills]
        self.block.steps += kernel.split(self.area) if self.may_split else [kernel]

    # --- steps

    def _kernel(self, group: Sequence[Task]) -> None:
        assert group[0].shape is not None
        shape, members = squeezed(group[0].shape), {task.what for task in group if task.is_map}

        def operand(e: Expr, task: Task) -> Operand:
            assert task.shape is not None
            if core(e) in members and squeezed(e.shape) == shape:
                return core(e)
            if (number := scalar_of(e)) is not None:
                return constant(number, e.dtype)
            return self.view(e).broadcast(task.shape).squeezed()

        def indexed(table: View, axis: int, task: Task) -> tuple[View, Lookup]:
            assert task.shape is not None
            lookup = Lookup(operand(task.inputs[1], task), table.strides[axis], table.shape[axis])
            return table.window((range(1), *map(range, table.shape[axis:][1:]))).broadcast(
                task.shape
            ).squeezed(), lookup

        computes: list[Compute] = []
        writes: list[Write] = []
        reductions: list[tuple[Task, Operand]] = []
        for task in group:
            e = task.what
            if isinstance(e, Store):
                value = operand(e.value, task)
                writes.append(Write(value, e.target.squeezed(), ew.add if e.add else None))
                if value in members and e.keeps_value and isinstance(value, Expr) and value not in self.places:
                    self.places[value] = e.target.reshaped(value.shape)  # type: ignore[assignment]
            elif e.op is GATHER:
                table, lookup = indexed(self.view(e.args[0]), e.attr, task)
                computes.append(Compute(e, [table], lookup))
            elif e.op is SCATTER:
                table, lookup = indexed(self.places.get(e) or self._result(e, None), e.attr[0], task)
                writes.append(Write(operand(e.args[0], task), table, ew.add, lookup))
            elif e.op in COMBINE:
                reductions.append((task, operand(e.args[0], task)))
            else:
                computes.append(Compute(e, [operand(arg, task) for arg in e.args]))

        # What has no place yet is laid out in the order of the loops.
        views = [
            *dict.fromkeys([*operands_of(computes, writes), *(x for _, x in reductions)]),
            *(w.target for w in writes),
        ]
        kept = [[a for a, size in enumerate(task.shape or ()) if size != 1] for task, _ in reductions]
        reduced = [
            {k for k, a in enumerate(axes) if task.what.shape[a] == 1} for axes, (task, _) in zip(kept, reductions)
        ]
        fixed = [x.strides for x in views if isinstance(x, View)]
        lanes = lanes_for([x.dtype for x in views])
        order = best_order(shape, lanes, fixed, reduced, sum(cycles(c.expr) for c in computes) / 2)

        def result(task: Task) -> View:
            assert task.shape is not None
            axes = [a for a, size in enumerate(task.shape) if size != 1]
            return self._result(task.what, [axes[k] for k in order]).broadcast(task.shape).squeezed()

        writes += [Write(value, result(task), COMBINE[task.what.op]) for task, value in reductions]
        stored = (task for task in group if task.is_map and task.in_memory and task.what not in self.places)
        writes += [Write(task.what, result(task)) for task in stored]
        self._append(Kernel(shape, order, computes, writes))

    def _result(self, e: Expr, order: Sequence[int] | None) -> View:
        view = self.places[e] = View.new(self.area, e.dtype, e.shape, order)
        if e.op in COMBINE:
            self.fills[view.buffer] = Fill(view, neutral(COMBINE[e.op], e.dtype))
        return view

    def _alone(self, e: Expr) -> Step:
        args = [self.view(arg) for arg in e.args]
        if e.op is NOISE:
            return Draw(e, args[0], args[1], self._result(e, None))
        native_product = e.op is MATMUL and not suits_blas(e)
        if e in self.direct:
            result = self.places[e] = self.direct[e].target
        else:
            turned = native_product and better_transposed(*args)
            result = self._result(e, [*range(e.ndim - 2), e.ndim - 1, e.ndim - 2] if turned else None)
        if native_product:
            return Product(args[0], args[1], result)
        self.shared.uses_blas |= e.op is MATMUL
        return HostCall(e, args, result)

    def _loop(self, run: LoopRun) -> Step:
        label = run.label
        assert not label.parallel or all(result.op is STACK for result in run.results), "threads would race"
        area = Area("%local") if label.parallel else Area(within=Buffer(0, self.area))
        step, now, then, taken = Buffer(8, area), *(Buffer(8, self.area) for _ in range(3))
        area.pinned.append(step)
        places = {e: self.view(e) for e in run.body.captures if scalar_of(e) is None} | {run.step: counter(step)}
        stores, zero_filled = [], []
        for variable, _, update in run.triples:
            places[variable] = self.places[variable].row(now)
            stores.append(Store(update, self.places[variable].row(then)))
        for result in run.results:
            y = result.args[1]
            if result.op is LAST or result.op is STEPS:
                self.places[result] = places[y] if result.op is LAST else counter(taken)
            elif result.op is STACK:
                rows = self.places[result] = self._new_rows(label.length, y)
                stores.append(Store(y, rows.row(step)))
                zero_filled += [rows] if result.attr and not runs_in_full(run.loop) else []
            else:
                total = self._result(result, default_order(y.shape))
                self.block.steps.append(Fill(total, 0))
                stores.append(Store(y, total, add=True))
        go = None if scalar_of(run.go) else View.new(self.area, BOOL, ())
        stores += [] if go is None else [Store(run.go, go)]

        body = Scheduler(self.shared, area, places, self.may_split and not label.parallel).schedule(run.body, stores)
        if area.within is None:
            self.shared.local_size = max(self.shared.local_size, area.size)
            return SharedLoop(body, step, label.length)
        area.within.size = area.size
        return SerialLoop(
            body, step, label.length, label.reverse, self.view(run.count), go, now, then, taken, zero_filled
        )
