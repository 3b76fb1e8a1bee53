"""Gets values into results, carries, stacks and assemblies. Where it can, they are made there and not copied."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from scg.backends.native.codegen.memory import View
from scg.backends.native.kernels.gemm import suits_blas
from scg.backends.native.kernels.loop_order import default_order
from scg.backends.native.schedule.buffers import Places
from scg.backends.native.schedule.fusion import Fusion, Store, Task
from scg.ir.expr import FLOAT32, Expr
from scg.ir.ops.lookup import SCATTER
from scg.ir.ops.loops import STACK, TOTAL
from scg.ir.ops.reductions import MATMUL, SUM
from scg.ir.ops.shapes import ASSEMBLE, RESHAPE, is_concatenation

_LARGE = 1024  # elements
_LARGE_TABLE = 2**19  # bytes; a smaller one may be better off in another order


class Stores:
    def __init__(self, places: Places, fusion: Fusion) -> None:
        self.places, self.fusion = places, fusion
        self.direct: dict[Expr, Store] = {}  # products and loops' results that go straight into their store's target
        self.wanted: dict[Expr, View] = {}  # other values that do

    def pass_back(self, stores: Sequence[Store]) -> None:
        """Lets the samples of all tiles be joined, and a table's gradient be gathered, where they are wanted."""
        pending: list[tuple[Expr, object]] = [
            (store.value, store.target) for store in stores if store.keeps_value and store.shape == store.value.shape
        ]
        is_top = self.places.outer is None
        while pending:
            e, view = pending.pop()
            if not isinstance(view, View) or e in self.wanted or e in self.places.known:
                continue
            if e.op is RESHAPE:
                pending.append((e.args[0], view.reshaped(e.args[0].shape)))
            elif e.op is SCATTER and view.is_dense and e.nbytes >= _LARGE_TABLE:
                self.wanted[e] = self.places.known[e] = view
                self.places.fill(view)
            elif e.op is STACK and e.args[0].attr.parallel:
                self.wanted[e] = view
            elif e.op is ASSEMBLE and is_concatenation(e) and len(e.attr[0]) == e.ndim and (is_top or e.ndim == 1):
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

    def assemble(self, e: Expr, parts: Sequence[tuple[Expr, Callable[[View], View]]], add: bool) -> None:
        """Stores values into their parts of e. If one makes up most of it, the step that writes that lays it out."""
        places, fusion = self.places, self.fusion

        def whole(order: Sequence[int]) -> View:
            if e not in places.known:
                view = places.known[e] = self.wanted.get(e) or places.new(e, [a for a in order if a < e.ndim])
                if add:
                    places.fill(view)
            return places.known[e]

        def store(k: int) -> Store:
            x, part = parts[k]
            return Store(x, lambda order: part(whole(order)), add)

        sizes = [x.size for x, _ in parts]
        main = sizes.index(max(sizes))
        if e not in self.wanted and e.ndim > 2 and sizes[main] >= _LARGE and 3 * sizes[main] > 2 * sum(sizes):
            first = [fusion.add(store(main), parts[main][:1], parts[main][0].shape)]
            others = (k for k, size in enumerate(sizes) if size and k != main)
            fusion.makers[e] = first + [fusion.add(store(k), parts[k][:1], parts[k][0].shape, first) for k in others]
            return
        view = whole(default_order(e.shape))
        fusion.makers[e] = [task for x, part in parts for task in self.add(Store(x, part(view), add))]
        if not fusion.makers[e] and add:
            places.block.steps += places.fills.pop(view.buffer)

    def add(self, store: Store, is_only_reader: bool = False) -> list[Task]:
        """The tasks after which the value is in its target."""
        e, target = store.value, store.target
        if 0 in store.shape:
            return []
        if store.add and is_only_reader and e.op is SCATTER:
            self.places.known[e] = store.laid_out(range(e.ndim))
            return self.fusion.makers[e]
        if store.add and is_only_reader and e.op is SUM and e.dtype != FLOAT32:  # float32 needs its partial sums
            self.places.totals[e] = store
            return self.fusion.makers[e]
        if self._is_there(store):
            return self.fusion.makers[e]
        if e not in self.fusion.makers or e in self.direct or e.shape != store.shape:
            return [self.fusion.add(store, [e], store.shape)]
        if e.op is RESHAPE and isinstance(target, View) and target.is_dense:
            inner = target.reshaped(e.args[0].shape)
            assert inner is not None
            return self.add(replace(store, value=e.args[0], target=inner))
        if e.op in (TOTAL, STACK) and store.keeps_value and not isinstance(target, View):
            self.direct[e] = store
            return self.fusion.makers[e]
        if e.op is MATMUL:
            adds = store.add and is_only_reader and not suits_blas(e)
            if (store.keeps_value or adds) and (not isinstance(target, View) or 1 in target.strides[-2:]):
                self.direct[e] = store
                return self.fusion.makers[e]
        return [self.fusion.add(store, [e], store.shape)]

    def place(self, e: Expr, order: Sequence[int]) -> View:
        if e in self.direct:
            self.places.known[e] = self.direct[e].laid_out(order)
        return self.places.known.get(e) or self.places.new(e, order)
