"""A program as LLVM IR, and the memory that it needs."""

import itertools
from collections.abc import Sequence

from scg.backends.base import check_memory, scratch_bytes
from scg.backends.native.codegen import cpython
from scg.backends.native.codegen.llvm import Module, Target
from scg.backends.native.codegen.memory import PARAMS, Area, Buffer, View, padded
from scg.backends.native.kernels.noise import drawn_ahead
from scg.backends.native.kernels.statements import Emission, HostCall
from scg.backends.native.runtime.thread_pool import team
from scg.backends.native.schedule.buffers import Places, Shared
from scg.backends.native.schedule.fusion import Store
from scg.backends.native.schedule.scheduler import Scheduler
from scg.backends.native.sharding import in_slabs
from scg.compiler.rewrites.simplify import simplify
from scg.ir.expr import ARGUMENT, CONSTANT, Expr
from scg.ir.ops.reductions import MATMUL
from scg.ir.regions import region

_THREADS_FROM = 100_000  # cycles


class Code:
    def __init__(self, results: Sequence[Expr], target: Target) -> None:
        self.arrays: list[Expr] = []  # what each slot from FIRST_ARRAY on points to: the results come first
        self._places: dict[Expr, View] = {}
        results = in_slabs(simplify(drawn_ahead(results)), target)
        stores = [Store(e, self._slot(e)) for e in results]
        shared, area = Shared(target, self._outside), Area()
        block = Scheduler(Places(shared, area, may_split=True)).schedule(region(results), stores)
        self.results, self.size, self.local_size = len(results), area.size, padded(shared.local_size)
        self.threaded = block.work > _THREADS_FROM and not shared.uses_blas
        self.has_fixed_work = shared.has_fixed_work
        threads = team().size if self.threaded else 1
        self.result_bytes = sum(e.nbytes for e in results)
        needed = self.size + threads * self.local_size + self.result_bytes
        check_memory(needed, itertools.chain(results, shared.stored))
        self.header = padded(8 * (cpython.FIRST_ARRAY + len(self.arrays)))
        area.within = Buffer(area.size, Area(), offset=self.header)

        self.module = Module(target, block.work)
        self.host_calls: list[HostCall] = []
        body = self.module.function(PARAMS)
        block.emit(body, Emission(self.module, self.threaded, self.host_calls))
        cpython.entry(self.module, body)
        in_numpy = [call.expr for call in self.host_calls if call.expr.op is not MATMUL]  # which writes in place
        scratch = max((e.nbytes + scratch_bytes(e) for e in in_numpy), default=0)
        check_memory(needed + scratch, itertools.chain(results, shared.stored))

    def _slot(self, e: Expr) -> View:
        self.arrays.append(e)
        buffer = Buffer(e.nbytes, slot=cpython.FIRST_ARRAY + len(self.arrays) - 1)
        return View.dense(buffer, e.dtype, e.shape)

    def _outside(self, e: Expr) -> View:
        assert e.op is ARGUMENT or e.op is CONSTANT, e
        if e not in self._places:
            self._places[e] = self._slot(e)
        return self._places[e]
