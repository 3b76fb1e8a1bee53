"""Turns a region into a block of steps."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from scg.backends.native.blas import wants_one_thread
from scg.backends.native.draws import Draw
from scg.backends.native.forming import form_kernel
from scg.backends.native.fusion import VIEWS, Fusion, Store, Task, fused_shape
from scg.backends.native.layout import default_order
from scg.backends.native.memory import Area, Buffer, View, counter
from scg.backends.native.places import Places
from scg.backends.native.products import Product, better_transposed, suits_blas
from scg.backends.native.steps import Block, Fill, HostCall, SerialLoop, SharedLoop, Step
from scg.ir.expr import ARGUMENT, BOOL, CONSTANT, FLOAT32, Expr
from scg.ir.lookup import SCATTER
from scg.ir.loops import CARRY, LAST, STACK, STEP, STEPS, runs_in_full
from scg.ir.noise import NOISE
from scg.ir.reductions import MATMUL, SUM
from scg.ir.regions import LoopRun, Region
from scg.ir.shapes import ASSEMBLE, RESHAPE, is_concatenation, scalar_of
from scg.ir.windows import OVERLAP_ADD

_FREE_FROM = 4  # uses of one copy


class Scheduler:
    def __init__(self, places: Places) -> None:
        self.places, self.area, self.block, self.fusion = places, places.area, places.block, Fusion()
        self.direct: dict[Expr, Store] = {}  # products that go straight into their store's target
        self.wanted: dict[Expr, View] = {}  # other values that do

    def schedule(self, region: Region, stores: Sequence[Store]) -> Block:
        known, readers = self.places.known, Counter(store.value for store in stores)
        self._pass_back(stores)
        for item in region.items:
            self._add(item)
            readers.update(item.inputs if isinstance(item, LoopRun) else item.args)
        for store in stores:
            e, only_reader = store.value, readers[store.value] == 1 and store.value not in known
            if store.add and e.op is SCATTER and only_reader:
                known[e] = store.laid_out(range(e.ndim))
            elif store.add and e.op is SUM and e.dtype != FLOAT32 and only_reader:  # float32 needs its partial sums
                self.places.totals[e] = store
            else:
                self._add_store(store, may_add_directly=only_reader)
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

    def _pass_back(self, stores: Sequence[Store]) -> None:
        """Lets the samples of all tiles be joined where they are wanted, with no copy."""
        pending: list[tuple[Expr, object]] = [
            (store.value, store.target) for store in stores if store.keeps_value and store.shape == store.value.shape
        ]
        while pending:
            e, view = pending.pop()
            if not isinstance(view, View) or e in self.wanted or e in self.places.known:
                continue
            if e.op is RESHAPE:
                pending.append((e.args[0], view.reshaped(e.args[0].shape)))
            elif e.op is STACK and e.args[0].attr.parallel:
                self.wanted[e] = view
            elif e.op is ASSEMBLE and is_concatenation(e) and len(e.attr[0]) == e.ndim and self.places.outer is None:
                self.wanted[e] = view
                pending += [(piece, view.window(window)) for piece, window in zip(e.args, e.attr[1])]

    def _is_there(self, store: Store) -> bool:
        e = store.value
        while e.op is RESHAPE:
            e = e.args[0]
        return (
            e in self.wanted
            and isinstance(store.target, View)
            and store.target.reshaped(e.shape) == self.wanted[e].reshaped(e.shape)
        )

    # --- tasks

    def _add(self, item: Expr | LoopRun) -> None:
        fusion, places = self.fusion, self.places
        if isinstance(item, LoopRun):
            starts = []
            for variable, init, _ in item.triples:
                rows = places.known[variable] = self._new_rows(2, variable, default_order(variable.shape))
                starts += self._add_store(Store(init, rows.row(0), overwritten=True))
            task = fusion.add(item, [item.count, *item.body.captures], after=starts)
            fusion.makers.update((result, [task]) for result in item.results)
        elif item.op in VIEWS:
            fusion.makers[item] = fusion.makers.get(item.args[0], [])
        elif item.op is ASSEMBLE:
            whole = places.known[item] = self.wanted.get(item) or places.new(item, default_order(item.shape))
            add = not is_concatenation(item)
            if add:
                places.fills[whole.buffer] = Fill(whole, 0)
            stores = (Store(piece, whole.window(window), add) for piece, window in zip(item.args, item.attr[1]))
            fusion.makers[item] = [task for store in stores for task in self._add_store(store)]
            if not fusion.makers[item] and add:
                self.block.steps.append(places.fills.pop(whole.buffer))
        elif item.op is OVERLAP_ADD:
            whole = places.new(item, default_order(item.shape))
            places.fills[whole.buffer] = Fill(whole, 0)
            fusion.makers[item] = self._add_store(Store(item.args[0], whole.sliding(*item.attr), add=True))
        elif item.op not in (ARGUMENT, CONSTANT, STEP, CARRY):
            fusion.makers[item] = [fusion.add(item, item.args, fused_shape(item))]

    def _add_store(self, store: Store, may_add_directly: bool = False) -> list[Task]:
        e, target = store.value, store.target
        if 0 in store.shape:
            return []
        if self._is_there(store):
            return self.fusion.makers[e]
        if e.op is MATMUL and e not in self.direct and e in self.fusion.makers and e.shape == store.shape:
            adds = store.add and may_add_directly and not suits_blas(e)
            if (store.keeps_value or adds) and (not isinstance(target, View) or 1 in target.strides[-2:]):
                self.direct[e] = store
                return self.fusion.makers[e]
        return [self.fusion.add(store, [e], store.shape)]

    def _new_rows(self, rows: int, e: Expr, order: Sequence[int]) -> View:
        return View.new(self.area, e.dtype, (rows, *e.shape), [0, *(a + 1 for a in order)])

    # --- steps

    def _alone(self, e: Expr) -> Step:
        places = self.places
        args = [places.view(arg) for arg in e.args]
        if e.op is NOISE:
            return Draw(e, args[0], args[1], places.new(e, None))
        if e.op is MATMUL and not suits_blas(e):
            return self._product(e, *args)
        places.shared.uses_blas |= e.op is MATMUL or (e.op.calls_lapack and not wants_one_thread(e))
        return HostCall(e, args, self._place(e, range(e.ndim)))

    def _place(self, e: Expr, order: Sequence[int]) -> View:
        if e in self.direct:
            self.places.known[e] = self.direct[e].laid_out(order)
        return self.places.known.get(e) or self.places.new(e, order)

    def _product(self, e: Expr, a: View, b: View) -> Step:
        """An operand that stays the same through a loop is turned once, outside it."""
        places, rows_first = self.places, list(range(e.ndim))
        columns_first = [*rows_first[:-2], *rows_first[:-3:-1]]
        a_is_free, b_is_free = (places.reuse(arg) >= _FREE_FROM for arg in e.args)
        c = self._place(
            e, columns_first if better_transposed(a, b, (a_is_free, b_is_free), places.target) else rows_first
        )
        if c.strides[-1] == 1 != b.strides[-1] and b_is_free:
            b = places.copy(b, rows_first, e.args[1])
        elif c.strides[-1] != 1 != a.strides[-2] and a_is_free:
            a = places.copy(a, columns_first, e.args[0])
        return Product(a, b, c, e in self.direct and self.direct[e].add, places.target)

    def _loop(self, run: LoopRun) -> Step:
        label, outer, known = run.label, self.places, self.places.known
        assert not label.parallel or all(result.op is STACK for result in run.results), "threads would race"
        area = Area("%local") if label.parallel else Area(within=Buffer(0, self.area))
        step, now, then, taken = Buffer(8, area), *(Buffer(8, self.area) for _ in range(3))
        area.pinned.append(step)
        captures = [e for e in run.body.captures if scalar_of(e) is None]
        inner = Places(outer.shared, area, outer.may_split and not label.parallel, outer, captures, label.length)
        inner.known[run.step] = counter(step)

        def place(result: Expr, order: Sequence[int]) -> View:
            if result.op is STACK:
                known[result] = self.wanted.get(result) or self._new_rows(label.length, result.args[1], order)
                return known[result].row(step)
            self.block.steps.append(Fill(outer.new(result, order), 0))
            return known[result]

        stores = []
        for variable, _, update in run.triples:
            inner.known[variable] = known[variable].row(now)
            stores.append(Store(update, known[variable].row(then)))
        for result in run.results:
            if result.op is LAST or result.op is STEPS:
                known[result] = inner.known[result.args[1]] if result.op is LAST else counter(taken)
            else:
                target = place(result, ()) if result in self.wanted else partial(place, result)
                stores.append(Store(result.args[1], target, add=result.op is not STACK))
        go = None if scalar_of(run.go) else View.new(self.area, BOOL, ())
        stores += [] if go is None else [Store(run.go, go)]

        body = Scheduler(inner).schedule(run.body, stores)
        for store in stores:  # one that is empty has no place yet
            store.laid_out(range(store.value.ndim))
        if area.within is None:
            outer.shared.local_size = max(outer.shared.local_size, area.size)
            return SharedLoop(body, step, label.length)
        area.within.size = area.size
        stacks = (result for result in run.results if result.op is STACK)
        zero_filled = [known[result] for result in stacks if result.attr and not runs_in_full(run.loop)]
        return SerialLoop(
            body, step, label.length, label.reverse, outer.view(run.count), go, now, then, taken, zero_filled
        )
