"""Destination passing: computes values straight into results, carries, stacks and assemblies, to save a copy."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from scg.backends.native.codegen.memory import View
from scg.backends.native.kernels.gemm import suits_blas
from scg.backends.native.kernels.loop_order import default_order
from scg.backends.native.schedule.buffers import BufferAssignment
from scg.backends.native.schedule.fusion import Fusion, Store, Task
from scg.ir.expr import FLOAT32, Expr
from scg.ir.ops.lookup import SCATTER
from scg.ir.ops.loops import STACK, TOTAL
from scg.ir.ops.reductions import MATMUL, SUM
from scg.ir.ops.shapes import ASSEMBLE, RESHAPE, is_concatenation

_LARGE = 1024  # elements
_LARGE_TABLE = 2**19  # bytes; a smaller one may be better off in another order


class Destinations:
    """Turns the stores of one block into tasks, or into none where the producer can write the target itself."""

    def __init__(self, buffers: BufferAssignment, fusion: Fusion) -> None:
        self.buffers, self.fusion = buffers, fusion
        self.direct: dict[Expr, Store] = {}  # matrix products and loop results that write their store's target
        self.passed: dict[Expr, View] = {}  # values that are computed in a view passed down from their store

    def pass_destinations(self, stores: Sequence[Store]) -> None:
        """Pass each store's target down to the value behind it, through reshapes and concatenations.

        The samples of all tiles are then joined in place, and a large table's gradient is accumulated in place.
        """
        pending: list[tuple[Expr, object]] = [
            (store.value, store.target) for store in stores if store.keeps_value and store.shape == store.value.shape
        ]
        is_top = self.buffers.outer is None
        while pending:
            e, view = pending.pop()
            if not isinstance(view, View) or e in self.passed or e in self.buffers.assigned:
                continue
            if e.op is RESHAPE:
                pending.append((e.args[0], view.reshaped(e.args[0].shape)))
            elif e.op is SCATTER and view.is_dense and e.nbytes >= _LARGE_TABLE:
                self.passed[e] = self.buffers.assigned[e] = view
                self.buffers.fill(view)
            elif e.op is STACK and e.args[0].attr.parallel:
                self.passed[e] = view
            elif e.op is ASSEMBLE and is_concatenation(e) and len(e.attr.shape) == e.ndim and (is_top or e.ndim == 1):
                self.passed[e] = view
                pending += [(piece, view.window(window)) for piece, window in zip(e.args, e.attr.windows)]

    def _is_there(self, store: Store) -> bool:
        """Return whether `pass_destinations` has arranged for the value to be computed in the store's target."""
        e = store.value
        while e.op is RESHAPE:
            e = e.args[0]
        return (
            e in self.passed
            and isinstance(store.target, View)
            and store.target.reshaped(e.shape) == self.passed[e].reshaped(e.shape)
        )

    def assemble(self, e: Expr, parts: Sequence[tuple[Expr, Callable[[View], View]]], add: bool) -> None:
        """Add the tasks that store, or `add`, values into their parts of e.

        Each part comes with a function from e's view to its own. If one makes up most of e, the kernel that writes it
        chooses e's layout.
        """
        buffers, fusion = self.buffers, self.fusion

        def whole(order: Sequence[int]) -> View:
            if e not in buffers.assigned:
                view = buffers.assigned[e] = self.passed.get(e) or buffers.new(e, [a for a in order if a < e.ndim])
                if add:
                    buffers.fill(view)
            return buffers.assigned[e]

        def store(k: int) -> Store:
            x, part = parts[k]
            return Store(x, lambda order: part(whole(order)), add)

        sizes = [x.size for x, _ in parts]
        main = sizes.index(max(sizes))
        if e not in self.passed and e.ndim > 2 and sizes[main] >= _LARGE and 3 * sizes[main] > 2 * sum(sizes):
            first = [fusion.add(store(main), parts[main][:1], parts[main][0].shape)]
            others = (k for k, size in enumerate(sizes) if size and k != main)
            fusion.producers[e] = first + [fusion.add(store(k), parts[k][:1], parts[k][0].shape, first) for k in others]
            return
        view = whole(default_order(e.shape))
        fusion.producers[e] = [task for x, part in parts for task in self.add(Store(x, part(view), add))]
        if not fusion.producers[e] and add:
            buffers.block.statements += buffers.fills.pop(view.buffer)

    def add(self, store: Store, is_only_reader: bool = False) -> list[Task]:
        """Add a store, and return the tasks after which the value is in its target.

        If the store `is_only_reader` of a sum, a scatter or a matrix product, that may add into the target itself.
        """
        e, target = store.value, store.target
        if 0 in store.shape:
            return []
        if store.add and is_only_reader and e.op is SCATTER:
            self.buffers.assigned[e] = store.laid_out(range(e.ndim))
            return self.fusion.producers[e]
        if store.add and is_only_reader and e.op is SUM and e.dtype != FLOAT32:  # float32 needs its partial sums
            self.buffers.totals[e] = store
            return self.fusion.producers[e]
        if self._is_there(store):
            return self.fusion.producers[e]
        if e not in self.fusion.producers or e in self.direct or e.shape != store.shape:
            return [self.fusion.add(store, [e], store.shape)]
        if e.op is RESHAPE and isinstance(target, View) and target.is_dense:
            inner = target.reshaped(e.args[0].shape)
            assert inner is not None
            return self.add(replace(store, value=e.args[0], target=inner))
        if e.op in (TOTAL, STACK) and store.keeps_value and not isinstance(target, View):
            self.direct[e] = store
            return self.fusion.producers[e]
        if e.op is MATMUL:
            adds = store.add and is_only_reader and not suits_blas(e)
            if (store.keeps_value or adds) and (not isinstance(target, View) or 1 in target.strides[-2:]):
                self.direct[e] = store
                return self.fusion.producers[e]
        return [self.fusion.add(store, [e], store.shape)]

    def view_for(self, e: Expr, order: Sequence[int]) -> View:
        """Return the view to compute e into: its store's target if it has one, and else a new buffer in this order."""
        if e in self.direct:
            self.buffers.assigned[e] = self.direct[e].laid_out(order)
        return self.buffers.assigned.get(e) or self.buffers.new(e, order)
