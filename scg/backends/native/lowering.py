"""A program as LLVM IR, and the memory that it needs."""

import itertools
from collections.abc import Sequence

from scg.backends.base import check_memory, scratch_bytes
from scg.backends.native.codegen import cpython
from scg.backends.native.codegen.llvm import Module, Target
from scg.backends.native.codegen.memory import PARAMS, Arena, Buffer, View, padded
from scg.backends.native.kernels.noise import hoist_noise
from scg.backends.native.kernels.statements import Emission, HostCall
from scg.backends.native.runtime.thread_pool import thread_pool
from scg.backends.native.schedule.buffers import BufferAssignment, ProgramInfo
from scg.backends.native.schedule.fusion import Store
from scg.backends.native.schedule.scheduler import Scheduler
from scg.backends.native.sharding import shard_program
from scg.compiler.rewrites.simplify import simplify
from scg.ir.expr import ARGUMENT, CONSTANT, Expr
from scg.ir.ops.reductions import MATMUL
from scg.ir.regions import region

_THREADS_FROM = 100_000  # cycles


class LoweredProgram:
    def __init__(self, results: Sequence[Expr], target: Target) -> None:
        self.arrays: list[Expr] = []  # what each slot from FIRST_ARRAY on points to: the results come first
        self._external_views: dict[Expr, View] = {}
        results = shard_program(simplify(hoist_noise(results)), target)
        stores = [Store(e, self._slot(e)) for e in results]
        info, arena = ProgramInfo(target, self._external_view), Arena()
        block = Scheduler(BufferAssignment(info, arena, may_split=True)).schedule(region(results), stores)
        self.results, self.size, self.local_size = len(results), arena.size, padded(info.local_size)
        self.threaded = block.work > _THREADS_FROM and not info.uses_blas
        self.has_fixed_work = info.has_fixed_work
        threads = thread_pool().size if self.threaded else 1
        self.result_bytes = sum(e.nbytes for e in results)
        needed = self.size + threads * self.local_size + self.result_bytes
        check_memory(needed, itertools.chain(results, info.stored))
        self.header = padded(8 * (cpython.FIRST_ARRAY + len(self.arrays)))
        arena.within = Buffer(arena.size, Arena(), offset=self.header)

        self.module = Module(target, block.work)
        self.host_calls: list[HostCall] = []
        body = self.module.function(PARAMS)
        block.emit(body, Emission(self.module, self.threaded, self.host_calls))
        cpython.entry(self.module, body)
        in_numpy = [call.expr for call in self.host_calls if call.expr.op is not MATMUL]  # which writes in place
        scratch = max((e.nbytes + scratch_bytes(e) for e in in_numpy), default=0)
        check_memory(needed + scratch, itertools.chain(results, info.stored))

    def _slot(self, e: Expr) -> View:
        self.arrays.append(e)
        buffer = Buffer(e.nbytes, slot=cpython.FIRST_ARRAY + len(self.arrays) - 1)
        return View.dense(buffer, e.dtype, e.shape)

    def _external_view(self, e: Expr) -> View:
        assert e.op is ARGUMENT or e.op is CONSTANT, e
        if e not in self._external_views:
            self._external_views[e] = self._slot(e)
        return self._external_views[e]
